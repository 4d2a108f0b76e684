"""The pages under Records: Audit log, Drains, Drift, Offenders and Acceptance."""

from collections import Counter
from itertools import groupby
from typing import Annotated, Literal

from fastapi import Query, Response

from preflight.model.base_record import Label
from preflight.model.questions.acceptance import AcceptanceQuestion
from preflight.model.questions.common import QuestionError
from preflight.model.questions.offenders import OffenderQuestion
from preflight_dashboard.acceptance_report import render_csv, render_html
from preflight_dashboard.forms import encode_query
from preflight_dashboard.rendering import PAGE_HEADERS, PageRouter, redirect, render
from preflight_dashboard.session import AnyForm, OperatorForm, TheViewer
from preflight_server.features.acceptance import evaluate_acceptance, evaluate_acceptance_cached
from preflight_server.features.comparisons import list_drift
from preflight_server.features.drains import list_audit, load_work_list, reset_drains
from preflight_server.features.offenders import rank_offenders
from preflight_server.http.routing import PageCursor
from preflight_server.ingest.server_context import Fleet

AUDIT_ROWS, DRAINS_ROWS, DRIFT_ROWS, OFFENDERS_ROWS = 100, 200, 100, 50  # on one page
DOWNLOAD_FORMATS = {"html": (render_html, "text/html"), "csv": (render_csv, "text/csv")}

router = PageRouter("Records")


@router.page("/audit", "Audit log", order=80)
def audit_page(
    viewer: TheViewer, node: Annotated[Label, Query()] = "", cursor: PageCursor = None
) -> Response:
    """Show one page of the audit log, for one node or for all."""
    page = list_audit(viewer.fleet, node.strip() or None, AUDIT_ROWS, cursor)
    return render(viewer, "audit.html", page=page, node=node.strip(), cursor=cursor)


@router.page("/drains", "Drains", order=90)
def drains_page(viewer: TheViewer, cursor: PageCursor = None) -> Response:
    """Show the drain budget, and one page of the nodes that are drained or should be, by action."""
    page, start = load_work_list(viewer.fleet), cursor or 0
    start = start if start < len(page.drains) else 0  # nodes may have left since the link was made
    end = start + DRAINS_ROWS
    return render(
        viewer,
        "drains.html",
        page=page,
        groups=groupby(page.drains[start:end], key=lambda drain: drain.action),
        counts=Counter(drain.action for drain in page.drains),
        next_cursor=end if page.drains[end:] else None,
    )


@router.post("/drains/reset")
def reset_budget(viewer: TheViewer, _: OperatorForm) -> Response:
    """Reset the drain budget."""
    reset_drains(viewer.fleet, viewer.bearer)
    return redirect(viewer, "drains")


@router.page("/drift", "Drift", order=100)
def drift_page(viewer: TheViewer, cursor: PageCursor = None) -> Response:
    """Show one page of the nodes whose configuration differs from most of their group."""
    page = list_drift(viewer.fleet, DRIFT_ROWS, cursor)
    return render(viewer, "drift.html", drift=page.drift, next_cursor=page.next)


@router.page("/offenders", "Offenders", order=110)
def offenders_page(viewer: TheViewer, nodes: str = "", cursor: PageCursor = None) -> Response:
    """Show one page of the nodes that keep failing, among some nodes or among all."""
    nodes = nodes.strip()
    try:
        question = OffenderQuestion(nodes=nodes or None)
        page = rank_offenders(viewer.fleet, question, OFFENDERS_ROWS, cursor)
    except QuestionError as error:
        return render(viewer, "offenders.html", 422, page=None, nodes=nodes, error=str(error))
    return render(viewer, "offenders.html", page=page, nodes=nodes, cursor=cursor, error="")


@router.page("/acceptance", "Acceptance", order=120)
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
            # It may be signed, so it never comes from the cache.
            return viewer.fleet.runners.question(
                _download, AcceptanceQuestion(nodes=nodes), download
            )
        if nodes:
            answer = evaluate_acceptance_cached(viewer.fleet, AcceptanceQuestion(nodes=nodes))
    except QuestionError as error:
        message = str(error)
    status = 422 if message else 200
    return render(viewer, "acceptance.html", status, nodes=nodes, error=message, answer=answer)


def _download(fleet: Fleet, question: AcceptanceQuestion, extension: str) -> Response:
    answer, (write, media_type) = evaluate_acceptance(fleet, question), DOWNLOAD_FORMATS[extension]
    prefix = "acceptance-simulated" if answer.basis.simulated else "acceptance"
    name = f"{prefix}-{answer.time:%Y%m%d-%H%M%S}"
    attachment = {"Content-Disposition": f'attachment; filename="{name}.{extension}"'}
    return Response(write(answer), headers=PAGE_HEADERS | attachment, media_type=media_type)
