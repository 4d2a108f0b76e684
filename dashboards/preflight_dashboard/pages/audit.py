"""The audit log: what changed, and who changed it."""

from typing import Annotated, Literal, get_args

from fastapi import Query, Response

from preflight.model.api import AuditKind
from preflight.model.questions.common import QuestionError
from preflight.model.units import to_datetime
from preflight_dashboard.rendering import PageRouter, render
from preflight_dashboard.session import TheViewer
from preflight_server.features.drains import list_audit
from preflight_server.http.routing import PageCursor

ROWS = 100  # on one page

router = PageRouter("Maintenance")


@router.page("/audit", "Audit log", order=70)
def audit_page(
    viewer: TheViewer,
    node: str = "",
    kind: Literal["", AuditKind] = "",
    days: Annotated[int, Query(ge=0, le=3650)] = 0,
    cursor: PageCursor = None,
) -> Response:
    """Show one page of the audit log. `node` may be a host list, and 0 `days` means all."""
    since = to_datetime(viewer.fleet.clock() - days * 86400) if days else None
    page, message = None, ""
    try:
        page = list_audit(viewer.fleet, node.strip() or None, ROWS, cursor, kind or None, since)
    except QuestionError as error:
        message = str(error)
    return render(
        viewer,
        "audit.html",
        422 if message else 200,
        page=page,
        error=message,
        query={"node": node.strip(), "kind": kind, "days": days},
        kinds=get_args(AuditKind),
        cursor=cursor,
    )
