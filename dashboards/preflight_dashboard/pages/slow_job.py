"""The Slow job page: why a job is slow or, with no job chosen, the recent jobs."""

import re
from datetime import datetime, timezone
from typing import Annotated

from fastapi import Query, Response

from preflight.model.questions.common import QuestionError
from preflight.model.questions.slow_job import JOB_ID, JobQuestion
from preflight_dashboard.pages import NavigationEntry
from preflight_dashboard.rendering import page_router, render
from preflight_dashboard.session import TheViewer
from preflight_server.features.slow_job import diagnose_job, recent_jobs
from preflight_server.http.errors import describe_error
from preflight_server.http.routing import PageCursor

NAVIGATION = NavigationEntry(60, "Jobs", "Slow job", path="slow-job")
router = page_router()


@router.get("/slow-job")
def slow_job_page(
    viewer: TheViewer,
    job: str = "",
    nodes: str = "",
    start: str = "",
    run: Annotated[int | None, Query(ge=1)] = None,
    cursor: PageCursor = None,
) -> Response:
    """Show one job's diagnosis, or one page of recent jobs."""
    job, diagnosis, message, status = job.strip(), None, "", 200
    try:
        if job:
            if not re.fullmatch(JOB_ID, job):
                raise QuestionError("job: enter the job's id, such as 4711")
            question = JobQuestion(nodes=nodes.strip() or None, start=_parse_start(start), run=run)
            diagnosis = diagnose_job(viewer.fleet, job, question)
    except QuestionError as error:
        status, message, _ = describe_error(viewer.request, error)
    recent, next_cursor = ([], None) if job else recent_jobs(viewer.fleet, cursor)
    return render(
        viewer,
        "slow_job.html",
        status,
        job=job,
        nodes=nodes,
        start=start,
        error=message,
        diagnosis=diagnosis,
        recent=recent,
        next_cursor=next_cursor,
        is_first_page=cursor is None,
    )


def _parse_start(text: str) -> datetime | None:
    """Parse an ISO 8601 time, which is in UTC unless it gives a zone."""
    if not text:
        return None
    try:
        time = datetime.fromisoformat(text.replace("Z", "+00:00"))
    except ValueError as error:
        raise QuestionError("start: enter a time such as 2026-01-05T10:00") from error
    return time if time.tzinfo else time.replace(tzinfo=timezone.utc)
