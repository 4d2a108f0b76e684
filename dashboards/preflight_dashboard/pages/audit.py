"""The audit log: what changed, and who changed it."""

from typing import Annotated

from fastapi import Query, Response

from preflight.model.base_record import Label
from preflight_dashboard.rendering import PageRouter, render
from preflight_dashboard.session import TheViewer
from preflight_server.features.drains import list_audit
from preflight_server.http.routing import PageCursor

ROWS = 100  # on one page

router = PageRouter("Maintenance")


@router.page("/audit", "Audit log", order=70)
def audit_page(
    viewer: TheViewer, node: Annotated[Label, Query()] = "", cursor: PageCursor = None
) -> Response:
    """Show one page of the audit log, for one node or for all."""
    page = list_audit(viewer.fleet, node.strip() or None, ROWS, cursor)
    return render(viewer, "audit.html", page=page, node=node.strip(), cursor=cursor)
