"""What has been drained in Slurm, what has not, and the budget."""

from fastapi import Response

from preflight_dashboard.navigation import Entry
from preflight_dashboard.rendering import go_to, page_router, render
from preflight_dashboard.session import OperatorsForm, TheViewer
from preflight_server.features.drains import list_drains, reset_drains
from preflight_server.http.routing import AnyName

ROWS = 200

NAVIGATION = Entry(90, "Records", "Drains", path="drains")
router = page_router()


@router.get("/drains")
def drains_page(viewer: TheViewer, cursor: AnyName = None) -> Response:
    return render(viewer, "drains.html", page=list_drains(viewer.fleet, ROWS, cursor))


@router.post("/drains/reset")
def reset(viewer: TheViewer, _: OperatorsForm) -> Response:
    assert viewer.bearer
    reset_drains(viewer.fleet, viewer.bearer)
    return go_to(viewer, "drains")
