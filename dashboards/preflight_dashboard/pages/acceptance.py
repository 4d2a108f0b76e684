"""Can I sign for this delivery?"""

from typing import Literal

from fastapi import Response

from preflight.model.questions.acceptance import AcceptanceQuestion
from preflight.model.questions.question import QuestionError
from preflight_dashboard.acceptance_csv import as_csv
from preflight_dashboard.acceptance_html import as_html
from preflight_dashboard.forms import query_for
from preflight_dashboard.navigation import Entry
from preflight_dashboard.rendering import HEADERS, go_to, page_router, render
from preflight_dashboard.session import AnyForm, TheViewer
from preflight_server.features.acceptance import acceptance_of, recent_acceptance_of

FILES = {"html": (as_html, "text/html"), "csv": (as_csv, "text/csv")}

NAVIGATION = Entry(120, "Records", "Acceptance", path="acceptance")
router = page_router()


@router.get("/acceptance")
def acceptance_page(
    viewer: TheViewer, nodes: str = "", download: Literal["", "html", "csv"] = ""
) -> Response:
    return _answer(viewer, nodes, download)


@router.post("/acceptance")
def ask(viewer: TheViewer, form: AnyForm) -> Response:
    nodes, download = form.get("nodes", ""), form.get("download", "")
    if download or not (query := query_for({"nodes": nodes})):
        return _answer(viewer, nodes, download)
    return go_to(viewer, f"acceptance?{query}")


def _answer(viewer: TheViewer, nodes: str, download: str) -> Response:
    answer, mistake = None, ""
    try:
        # A file may be signed, so it is never a minute old.
        read = acceptance_of if download else recent_acceptance_of
        answer = read(viewer.fleet, AcceptanceQuestion(nodes=nodes)) if nodes else None
    except QuestionError as error:
        mistake = str(error)
    if answer is None or download not in FILES:
        status = 422 if mistake else 200
        return render(
            viewer, "acceptance.html", status, nodes=nodes, mistake=mistake, answer=answer
        )
    write, media_type = FILES[download]
    name = f"acceptance-{'simulated-' * answer.basis.simulated}{answer.time:%Y%m%d-%H%M%S}"
    attached = {"Content-Disposition": f'attachment; filename="{name}.{download}"'}
    content = write(answer, viewer.fleet.priority.give_way)
    return Response(content, headers=HEADERS | attached, media_type=media_type)
