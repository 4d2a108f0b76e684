"""The Drift page: nodes whose configuration differs from most of their group."""

from fastapi import Response

from preflight_dashboard.pages import NavigationEntry
from preflight_dashboard.rendering import page_router, render
from preflight_dashboard.session import TheViewer
from preflight_server.features.comparisons import list_drift
from preflight_server.http.routing import PageCursor

PAGE_SIZE = 100

NAVIGATION = NavigationEntry(100, "Records", "Drift", path="drift")
router = page_router()


@router.get("/drift")
def drift_page(viewer: TheViewer, cursor: PageCursor = None) -> Response:
    """Show one page of differences."""
    page = list_drift(viewer.fleet, PAGE_SIZE, cursor)
    return render(viewer, "drift.html", drift=page.drift, next_cursor=page.next)
