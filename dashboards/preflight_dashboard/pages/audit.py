"""What changed, and who changed it."""

from typing import Annotated

from fastapi import Query, Response

from preflight.model.report import Label
from preflight_dashboard.navigation import Entry
from preflight_dashboard.rendering import page_router, render
from preflight_dashboard.session import TheViewer
from preflight_server.features.drains import list_audit
from preflight_server.http.routing import Position

ROWS = 100

NAVIGATION = Entry(80, "Records", "Audit log", path="audit")
router = page_router()


@router.get("/audit")
def audit_page(
    viewer: TheViewer, node: Annotated[Label, Query()] = "", cursor: Position = None
) -> Response:
    page = list_audit(viewer.fleet, node.strip() or None, ROWS, cursor)
    return render(viewer, "audit.html", page=page, node=node.strip(), cursor=cursor)
