"""The Audit log page: what changed, and who changed it."""

from typing import Annotated

from fastapi import Query, Response

from preflight.model.record import Label
from preflight_dashboard.pages import NavigationEntry
from preflight_dashboard.rendering import page_router, render
from preflight_dashboard.session import TheViewer
from preflight_server.features.drains import list_audit
from preflight_server.http.routing import PageCursor

PAGE_SIZE = 100

NAVIGATION = NavigationEntry(80, "Records", "Audit log", path="audit")
router = page_router()


@router.get("/audit")
def audit_page(
    viewer: TheViewer, node: Annotated[Label, Query()] = "", cursor: PageCursor = None
) -> Response:
    """Show one page of the audit log, for one node or for all."""
    page = list_audit(viewer.fleet, node.strip() or None, PAGE_SIZE, cursor)
    return render(viewer, "audit.html", page=page, node=node.strip(), cursor=cursor)
