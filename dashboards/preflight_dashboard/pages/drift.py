"""The Drift page: nodes whose configuration differs from their peers'."""

from fastapi import Response

from preflight_dashboard.rendering import PageRouter, render
from preflight_dashboard.session import TheViewer
from preflight_server.features.comparisons import list_drift
from preflight_server.http.routing import PageCursor

ROWS = 100  # on one page

router = PageRouter("Health")


@router.page("/drift", "Drift", order=40)
def drift_page(viewer: TheViewer, cursor: PageCursor = None) -> Response:
    """Show one page of the nodes whose configuration differs from their group's."""
    page = list_drift(viewer.fleet, ROWS, cursor)
    return render(viewer, "drift.html", drift=page.drift, cursor=cursor, next_cursor=page.next)
