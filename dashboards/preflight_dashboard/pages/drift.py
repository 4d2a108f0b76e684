"""Nodes that differ from most of their group."""

from fastapi import Response

from preflight_dashboard.navigation import Entry
from preflight_dashboard.rendering import page_router, render
from preflight_dashboard.session import TheViewer
from preflight_server.features.comparisons import list_drift
from preflight_server.http.routing import Position

ROWS = 100

NAVIGATION = Entry(100, "Records", "Drift", path="drift")
router = page_router()


@router.get("/drift")
def drift_page(viewer: TheViewer, cursor: Position = None) -> Response:
    page = list_drift(viewer.fleet, ROWS, cursor)
    return render(viewer, "drift.html", drift=page.drift, following=page.next)
