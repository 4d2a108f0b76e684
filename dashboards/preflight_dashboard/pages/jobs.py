"""The pages under Jobs: Admission, Pick, Slow job, Forecast and Projection."""

import re
from collections import defaultdict
from datetime import datetime, timezone
from typing import Annotated

from fastapi import Query, Response

from preflight.model import hostlist
from preflight.model.questions.admission import AdmissionQuestion
from preflight.model.questions.common import QuestionError
from preflight.model.questions.forecast import ForecastQuestion, parse_allreduce_size
from preflight.model.questions.projection import ProjectionQuestion, parse_config
from preflight.model.questions.selection import SelectionQuestion
from preflight.model.questions.slow_job import JOB_ID, JobQuestion
from preflight_dashboard.forms import ConvertedInput, add_question_page
from preflight_dashboard.pages.fleet import group_problems
from preflight_dashboard.rendering import PageRouter, Tab, render
from preflight_dashboard.session import TheViewer
from preflight_server.features.admission import admit
from preflight_server.features.forecast import forecast_job
from preflight_server.features.nodes import load_verdicts
from preflight_server.features.projection import project_job
from preflight_server.features.selection import select_nodes, unmet_requirements
from preflight_server.features.slow_job import diagnose_job, recent_jobs
from preflight_server.http.auth import FleetDep
from preflight_server.http.errors import describe_error
from preflight_server.http.routing import PageCursor

MAX_PROBLEMS_SHOWN = 100
MAX_AGE_INPUT = {
    "max_hours": ConvertedInput(
        "max_age", lambda hours: 3600 * float(hours), "enter a number above 0, such as 24"
    )
}
CHECKPOINT_INPUT = {
    "minutes": ConvertedInput(
        "checkpoint_seconds",
        lambda minutes: round(60 * float(minutes)),
        "enter the minutes that a checkpoint takes, such as 5, up to one day",
        default="5",
    ),
}
FORECAST_INPUTS = CHECKPOINT_INPUT | {
    "size": ConvertedInput(
        "bytes", parse_allreduce_size, "enter at most 1TiB, such as 256MiB", default="1GiB"
    ),
}
PROJECTION_INPUTS = CHECKPOINT_INPUT | {
    "model": ConvertedInput("config", parse_config, "paste the whole of a config.json"),
}

router = PageRouter("Jobs")


@router.page("/slow-job", "Slow job", order=120)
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


def _explain_admission(fleet: FleetDep, question: AdmissionQuestion) -> dict[str, object]:
    """Return the admission decision, with the nodes' problems grouped by check."""
    admission = admit(fleet, question.with_changes(unknown="refuse", replace=True))
    names, replacements = list(admission.nodes), admission.replacements
    fit = [name for name, decision in admission.nodes.items() if decision.admit]
    unmet_by_reason = defaultdict[str, dict[str, str]](dict)
    for name, unmet in unmet_requirements(fleet, names, question).items():
        unmet_by_reason[unmet.reason][name] = unmet.message
    return {
        "node_count": len(names),
        "refused": len(names) - len(fit),
        "exclude": admission.exclude,
        "fit": hostlist.fold(fit),
        "problems": group_problems(load_verdicts(fleet, names))[:MAX_PROBLEMS_SHOWN],
        "unmet": [(messages, hostlist.fold(messages)) for messages in unmet_by_reason.values()],
        "replacements": replacements,
        "with_replacements": replacements and hostlist.fold([*fit, *replacements.nodes]),
    }


add_question_page(
    router, Tab(80, "Admission", "admission"), AdmissionQuestion, _explain_admission, MAX_AGE_INPUT
)
add_question_page(router, Tab(90, "Pick", "pick"), SelectionQuestion, select_nodes, MAX_AGE_INPUT)
add_question_page(
    router, Tab(100, "Forecast", "forecast"), ForecastQuestion, forecast_job, FORECAST_INPUTS
)
add_question_page(
    router, Tab(110, "Projection", "projection"), ProjectionQuestion, project_job, PROJECTION_INPUTS
)
