"""The Drains page: the drain budget, drained nodes, and faulty nodes that are not drained."""

from fastapi import Response

from preflight_dashboard.pages import NavigationEntry
from preflight_dashboard.rendering import page_router, redirect, render
from preflight_dashboard.session import OperatorForm, TheViewer
from preflight_server.features.drains import list_drains, reset_drain_budget
from preflight_server.http.routing import OptionalNodeName

PAGE_SIZE = 200

NAVIGATION = NavigationEntry(90, "Records", "Drains", path="drains")
router = page_router()


@router.get("/drains")
def drains_page(viewer: TheViewer, cursor: OptionalNodeName = None) -> Response:
    """Show the budget and one page of nodes."""
    return render(viewer, "drains.html", page=list_drains(viewer.fleet, PAGE_SIZE, cursor))


@router.post("/drains/reset")
def reset_budget(viewer: TheViewer, _: OperatorForm) -> Response:
    """Reset the drain budget."""
    reset_drain_budget(viewer.fleet, viewer.token_label)
    return redirect(viewer, "drains")
