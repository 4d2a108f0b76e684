"""Why is my job slow? With no job chosen, the recent ones."""

import re
from datetime import datetime, timezone
from typing import Annotated

from fastapi import Query, Response

from preflight.model.questions.question import QuestionError
from preflight.model.questions.slow_job import JOB_ID, JobQuestion
from preflight_dashboard.navigation import Entry
from preflight_dashboard.rendering import page_router, render
from preflight_dashboard.session import TheViewer
from preflight_server.features.slow_job import diagnosis_of, recent_jobs
from preflight_server.http.errors import explain
from preflight_server.http.routing import Position

NAVIGATION = Entry(60, "Jobs", "Slow job", path="slow-job")
router = page_router()


@router.get("/slow-job")
def slow_job_page(
    viewer: TheViewer,
    job: str = "",
    nodes: str = "",
    start: str = "",
    run: Annotated[int | None, Query(ge=1)] = None,
    cursor: Position = None,
) -> Response:
    job, diagnosis, mistake, status = job.strip(), None, "", 200
    try:
        if job:
            if not re.fullmatch(JOB_ID, job):
                raise QuestionError("job: write its number, like 4711")
            question = JobQuestion(nodes=nodes.strip() or None, start=_in_utc(start), run=run)
            diagnosis = diagnosis_of(viewer.fleet, job, question)
    except QuestionError as error:
        status, mistake, _ = explain(viewer.request, error)
    recent, following = ([], None) if job else recent_jobs(viewer.fleet, cursor)
    return render(
        viewer,
        "slow_job.html",
        status,
        job=job,
        nodes=nodes,
        start=start,
        mistake=mistake,
        diagnosis=diagnosis,
        recent=recent,
        following=following,
        is_first_page=cursor is None,
    )


def _in_utc(text: str) -> datetime | None:
    if not text:
        return None
    try:
        time = datetime.fromisoformat(text.replace("Z", "+00:00"))
    except ValueError as error:
        raise QuestionError("start: write it like 2026-01-05T10:00") from error
    return time if time.tzinfo else time.replace(tzinfo=timezone.utc)
