"""The Offenders page: the nodes that keep failing."""

from fastapi import Response

from preflight.model.questions.common import QuestionError
from preflight.model.questions.offenders import OffenderQuestion
from preflight_dashboard.rendering import PageRouter, render
from preflight_dashboard.session import TheViewer
from preflight_server.features.offenders import rank_offenders
from preflight_server.http.routing import PageCursor

ROWS = 50  # on one page

router = PageRouter("Health")


@router.page("/offenders", "Offenders", order=45)
def offenders_page(viewer: TheViewer, nodes: str = "", cursor: PageCursor = None) -> Response:
    """Show one page of the nodes that keep failing, among some nodes or among all."""
    nodes = nodes.strip()
    try:
        question = OffenderQuestion(nodes=nodes or None)
        page = rank_offenders(viewer.fleet, question, ROWS, cursor)
    except QuestionError as error:
        return render(viewer, "offenders.html", 422, page=None, nodes=nodes, error=str(error))
    return render(viewer, "offenders.html", page=page, nodes=nodes, cursor=cursor, error="")
