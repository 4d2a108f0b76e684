"""The Offenders page: the nodes that keep failing."""

from fastapi import Response

from preflight.model.questions.common import QuestionError
from preflight.model.questions.offenders import OffenderQuestion
from preflight_dashboard.pages import NavigationEntry
from preflight_dashboard.rendering import page_router, render
from preflight_dashboard.session import TheViewer
from preflight_server.features.offenders import rank_offenders
from preflight_server.http.routing import PageCursor

PAGE_SIZE = 50

NAVIGATION = NavigationEntry(110, "Records", "Offenders", path="offenders")
router = page_router()


@router.get("/offenders")
def offenders_page(viewer: TheViewer, nodes: str = "", cursor: PageCursor = None) -> Response:
    """Show one page of the ranking, for some nodes or for all."""
    nodes = nodes.strip()
    try:
        question = OffenderQuestion(nodes=nodes or None)
        page = rank_offenders(viewer.fleet, question, PAGE_SIZE, cursor)
    except QuestionError as error:
        return render(viewer, "offenders.html", 422, page=None, nodes=nodes, error=str(error))
    return render(viewer, "offenders.html", page=page, nodes=nodes, cursor=cursor, error="")
