"""The Drains page: the nodes that need work, by action, and the drain budget."""

from collections import Counter
from itertools import groupby

from fastapi import Response

from preflight_dashboard.rendering import (
    Offset,
    PageRouter,
    paginate,
    query_string,
    redirect,
    render,
)
from preflight_dashboard.session import OperatorForm, TheViewer
from preflight_server.features.drains import load_notices, load_work_list, reset_drains
from preflight_server.features.evidence import nodes_with_snapshots

ROWS = 200  # on one page

router = PageRouter("Maintenance")


@router.page("/drains", "Drains", order=50)
def drains_page(viewer: TheViewer, cursor: Offset = 0) -> Response:
    """Show the drain budget, and one page of the nodes that are drained or should be, by action."""
    page = load_work_list(viewer.fleet)
    shown = paginate(page.drains, cursor, ROWS)
    return render(
        viewer,
        "drains.html",
        page=page,
        groups=groupby(shown.rows, key=lambda drain: drain.action),
        counts=Counter(drain.action for drain in page.drains),
        with_evidence=nodes_with_snapshots(viewer.fleet),
        shown=shown,
        link=query_string,
    )


@router.post("/drains")
def reset_budget(viewer: TheViewer, _: OperatorForm) -> Response:
    """Reset the drain budget, unless someone has done that since the page was shown."""
    if not load_notices(viewer.fleet).is_budget_tripped:
        return redirect(viewer, "drains", "Nothing was done: the budget is not tripped.", False)
    reset_drains(viewer.fleet, viewer.bearer)
    return redirect(viewer, "drains", "The drain budget is reset, and draining resumes.")
