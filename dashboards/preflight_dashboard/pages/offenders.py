"""The nodes that keep failing."""

from fastapi import Response

from preflight.model.questions.offenders import OffenderQuestion
from preflight.model.questions.question import QuestionError
from preflight_dashboard.navigation import Entry
from preflight_dashboard.rendering import page_router, render
from preflight_dashboard.session import TheViewer
from preflight_server.features.offenders import offenders_of
from preflight_server.http.routing import Position

ROWS = 50

NAVIGATION = Entry(110, "Records", "Offenders", path="offenders")
router = page_router()


@router.get("/offenders")
def offenders_page(viewer: TheViewer, nodes: str = "", cursor: Position = None) -> Response:
    nodes = nodes.strip()
    try:
        page = offenders_of(viewer.fleet, OffenderQuestion(nodes=nodes or None), ROWS, cursor)
    except QuestionError as error:
        return render(viewer, "offenders.html", 422, page=None, nodes=nodes, error=str(error))
    return render(viewer, "offenders.html", page=page, nodes=nodes, cursor=cursor, error="")
