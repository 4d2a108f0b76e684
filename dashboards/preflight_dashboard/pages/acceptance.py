"""The Acceptance page: a delivery's verdict, and its report to download."""

from typing import Literal

from fastapi import Response

from preflight.model.questions.acceptance import REMARK_HEADINGS, AcceptanceQuestion
from preflight.model.questions.common import QuestionError
from preflight_dashboard.acceptance_report import render_csv, render_html
from preflight_dashboard.forms import encode_query
from preflight_dashboard.rendering import PAGE_HEADERS, PageRouter, redirect, render
from preflight_dashboard.session import AnyForm, TheViewer
from preflight_server.features.acceptance import evaluate_acceptance
from preflight_server.ingest.server_context import Fleet

DOWNLOAD_FORMATS = {"html": (render_html, "text/html"), "csv": (render_csv, "text/csv")}

router = PageRouter("Maintenance")


@router.page("/acceptance", "Acceptance", order=60)
def acceptance_page(
    viewer: TheViewer, nodes: str = "", download: Literal["", "html", "csv"] = ""
) -> Response:
    """Show a delivery's verdict, or send its report as a file."""
    return _acceptance_response(viewer, nodes, download)


@router.post("/acceptance")
def submit_acceptance(viewer: TheViewer, form: AnyForm) -> Response:
    """Redirect a posted form to its URL, or answer it here if it is a download or too long."""
    nodes, download = form.get("nodes", ""), form.get("download", "")
    if download or not (query := encode_query({"nodes": nodes})):
        return _acceptance_response(viewer, nodes, download)
    return redirect(viewer, f"acceptance?{query}")


def _acceptance_response(viewer: TheViewer, nodes: str, download: str) -> Response:
    answer, message = None, ""
    try:
        if nodes and download in DOWNLOAD_FORMATS:
            return viewer.fleet.runners.question(
                _download, AcceptanceQuestion(nodes=nodes), download
            )
        if nodes:
            answer = evaluate_acceptance(viewer.fleet, AcceptanceQuestion(nodes=nodes))
    except QuestionError as error:
        message = str(error)
    status = 422 if message else 200
    values = {"nodes": nodes, "error": message, "answer": answer, "headings": REMARK_HEADINGS}
    return render(viewer, "acceptance.html", status, **values)


def _download(fleet: Fleet, question: AcceptanceQuestion, extension: str) -> Response:
    answer, (write, media_type) = evaluate_acceptance(fleet, question), DOWNLOAD_FORMATS[extension]
    prefix = "acceptance-simulated" if answer.basis.simulated else "acceptance"
    name = f"{prefix}-{answer.time:%Y%m%d-%H%M%S}"
    attachment = {"Content-Disposition": f'attachment; filename="{name}.{extension}"'}
    return Response(write(answer), headers=PAGE_HEADERS | attachment, media_type=media_type)
