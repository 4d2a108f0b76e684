"""The Acceptance page: whether a delivery can be signed for, with its report to download."""

from typing import Literal

from fastapi import Response

from preflight.model.questions.acceptance import AcceptanceQuestion
from preflight.model.questions.common import QuestionError
from preflight_dashboard.acceptance_csv import render_csv
from preflight_dashboard.acceptance_html import render_html
from preflight_dashboard.forms import encode_query
from preflight_dashboard.pages import NavigationEntry
from preflight_dashboard.rendering import PAGE_HEADERS, page_router, redirect, render
from preflight_dashboard.session import AnyForm, TheViewer
from preflight_server.features.acceptance import evaluate_acceptance, evaluate_acceptance_cached

DOWNLOAD_FORMATS = {"html": (render_html, "text/html"), "csv": (render_csv, "text/csv")}

NAVIGATION = NavigationEntry(120, "Records", "Acceptance", path="acceptance")
router = page_router()


@router.get("/acceptance")
def acceptance_page(
    viewer: TheViewer, nodes: str = "", download: Literal["", "html", "csv"] = ""
) -> Response:
    """Show a delivery's verdict, or send its report as a file."""
    return _respond(viewer, nodes, download)


@router.post("/acceptance")
def submit_form(viewer: TheViewer, form: AnyForm) -> Response:
    """Redirect a posted form to its URL, or answer it here if it is a download or too long."""
    nodes, download = form.get("nodes", ""), form.get("download", "")
    if download or not (query := encode_query({"nodes": nodes})):
        return _respond(viewer, nodes, download)
    return redirect(viewer, f"acceptance?{query}")


def _respond(viewer: TheViewer, nodes: str, download: str) -> Response:
    answer, message = None, ""
    try:
        # A downloaded report may be signed, so it never comes from the cache.
        evaluate = evaluate_acceptance if download else evaluate_acceptance_cached
        answer = evaluate(viewer.fleet, AcceptanceQuestion(nodes=nodes)) if nodes else None
    except QuestionError as error:
        message = str(error)
    if answer is None or download not in DOWNLOAD_FORMATS:
        status = 422 if message else 200
        return render(viewer, "acceptance.html", status, nodes=nodes, error=message, answer=answer)
    write, media_type = DOWNLOAD_FORMATS[download]
    prefix = "acceptance-simulated" if answer.basis.simulated else "acceptance"
    name = f"{prefix}-{answer.time:%Y%m%d-%H%M%S}"
    attachment = {"Content-Disposition": f'attachment; filename="{name}.{download}"'}
    content = write(answer, viewer.fleet.priority.give_way)
    return Response(content, headers=PAGE_HEADERS | attachment, media_type=media_type)
