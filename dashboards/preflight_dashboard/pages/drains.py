"""The Drains page: the nodes that need work, by action, and the drain budget."""

from collections import Counter
from itertools import groupby

from fastapi import Response

from preflight_dashboard.rendering import PageRouter, redirect, render
from preflight_dashboard.session import OperatorForm, TheViewer
from preflight_server.features.drains import load_notices, load_work_list, reset_drains
from preflight_server.features.evidence import nodes_with_snapshots
from preflight_server.http.routing import PageCursor

ROWS = 200  # on one page

router = PageRouter("Maintenance")


@router.page("/drains", "Drains", order=50)
def drains_page(viewer: TheViewer, cursor: PageCursor = None) -> Response:
    """Show the drain budget, and one page of the nodes that are drained or should be, by action."""
    page, start = load_work_list(viewer.fleet), cursor or 0
    start = start if start < len(page.drains) else 0  # nodes may have left since the link was made
    end = start + ROWS
    return render(
        viewer,
        "drains.html",
        page=page,
        groups=groupby(page.drains[start:end], key=lambda drain: drain.action),
        counts=Counter(drain.action for drain in page.drains),
        with_evidence=nodes_with_snapshots(viewer.fleet),
        start=start,
        next_cursor=end if page.drains[end:] else None,
    )


@router.post("/drains")
def reset_budget(viewer: TheViewer, _: OperatorForm) -> Response:
    """Reset the drain budget, unless someone has done that since the page was shown."""
    if not load_notices(viewer.fleet).is_budget_tripped:
        return redirect(viewer, "drains", "Nothing was done: the budget is not tripped.", False)
    reset_drains(viewer.fleet, viewer.bearer)
    return redirect(viewer, "drains", "The drain budget is reset, and draining resumes.")
