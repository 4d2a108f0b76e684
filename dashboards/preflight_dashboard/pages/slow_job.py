"""The Slow job page: one job's diagnosis, or the recent jobs."""

import re
from datetime import datetime, timezone
from typing import Annotated
from urllib.parse import urlencode

from fastapi import Query, Response
from pydantic import Field

from preflight.model.base_record import Record
from preflight.model.questions.common import QuestionError
from preflight.model.questions.slow_job import JOB_ID, JobQuestion
from preflight_dashboard.rendering import PageRouter, redirect, render
from preflight_dashboard.session import TheViewer
from preflight_server.features.slow_job import diagnose_job, recent_jobs
from preflight_server.http.errors import describe_error
from preflight_server.http.routing import PageCursor

router = PageRouter("Jobs")


class SlowJobForm(Record):
    """The page's query. Its nodes and times override those on record."""

    job: str = ""
    nodes: str = ""
    start: str = ""
    end: str = ""
    run: Annotated[int, Field(ge=1)] | None = None
    cursor: PageCursor = None
    # The job and the overrides that the form showed, before it was edited.
    shown_job: str = ""
    shown_overrides: str = ""

    @property
    def overrides(self) -> str:
        """The nodes and times that are filled in, as a query."""
        fields = self.model_dump(include={"nodes", "start", "end"})
        return urlencode({name: text for name, text in fields.items() if text})

    @property
    def has_another_jobs_overrides(self) -> bool:
        """Whether only the id was edited, so that the nodes and times are the previous job's."""
        is_another_job = self.shown_job not in ("", self.job)
        return is_another_job and self.shown_overrides == self.overrides != ""


@router.page("/slow-job", "Slow job", order=120)
def slow_job_page(viewer: TheViewer, form: Annotated[SlowJobForm, Query()]) -> Response:
    """Show one job's diagnosis, or one page of recent jobs."""
    form = form.with_changes(job=form.job.strip(), nodes=form.nodes.strip())
    if form.has_another_jobs_overrides:
        return redirect(viewer, f"slow-job?{urlencode({'job': form.job})}")
    diagnosis, message, status = None, "", 200
    try:
        start, end = _parse_time("start", form.start), _parse_time("end", form.end)
        form = form.with_changes(start=_format_for_input(start), end=_format_for_input(end))
        if form.job:
            if not re.fullmatch(JOB_ID, form.job):
                raise QuestionError("job: enter the job's id, such as 4711")
            question = JobQuestion(nodes=form.nodes or None, start=start, end=end, run=form.run)
            diagnosis = diagnose_job(viewer.fleet, form.job, question)
    except QuestionError as error:
        status, message, _ = describe_error(viewer.request, error)
    recent, next_cursor = ([], None) if form.job else recent_jobs(viewer.fleet, form.cursor)
    return render(
        viewer,
        "slow_job.html",
        status,
        form=form,
        error=message,
        diagnosis=diagnosis,
        recent=recent,
        next_cursor=next_cursor,
    )


def _parse_time(field: str, text: str) -> datetime | None:
    """Parse an ISO 8601 time into UTC, which it is in unless it gives a zone."""
    if not text:
        return None
    try:
        time = datetime.fromisoformat(text.removesuffix(" UTC").replace("Z", "+00:00"))
        return time.replace(tzinfo=time.tzinfo or timezone.utc).astimezone(timezone.utc)
    except (ValueError, OverflowError) as error:
        raise QuestionError(f"{field}: enter a time such as 2026-01-05T10:00") from error


def _format_for_input(time: datetime | None) -> str:
    """Write a time as a `datetime-local` input sends it. Such an input shows none with a zone."""
    if time is None:
        return ""
    return time.replace(tzinfo=None).isoformat(timespec="seconds" if time.second else "minutes")
