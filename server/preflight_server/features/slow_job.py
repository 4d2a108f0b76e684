"""Why is a job slow? Answered from stored reports, so the job is not disturbed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated

from fastapi import Path
from sqlalchemy import Connection

from preflight.analysis.slow_job.diagnosis import diagnose
from preflight.analysis.slow_job.evidence import Run, Span, Watched, runs_of
from preflight.analysis.slow_job.telemetry import MOST_SAMPLES
from preflight.model import hostlist
from preflight.model.questions.question import NotOnRecordError, QuestionError, names_in
from preflight.model.questions.slow_job import JOB_ID, Diagnosis, JobQuestion, JobRun
from preflight.model.units import counted, moment
from preflight_server.features.nodes import NODES, verdicts_of
from preflight_server.http.auth import TheFleet, readers_only
from preflight_server.http.examples import BASIS, TIME, WHY
from preflight_server.http.routing import FeatureRouter
from preflight_server.ingest.fleet import Fleet
from preflight_server.store import job_reports, jobs, topology

MOST_NODES = 16_384
NODES_AT_ONCE = 200
# A large job has more GPUs to compare, and fewer samples of each are read.
SAMPLES_IN_ALL, FEWEST_SAMPLES = 2048, 5
AFTERMATH_SECONDS = 30  # what ended a job is reported just after it
SAME_START_SECONDS = 60
JOBS_PER_PAGE = 25

JobId = Annotated[str, Path(pattern=JOB_ID, examples=["4121"])]

router = FeatureRouter(NODES, readers_only)


@router.question("/jobs/{job}/diagnosis")
def diagnosis_of(fleet: TheFleet, job: JobId, question: JobQuestion) -> Diagnosis:
    """Why is this job slow? Its nodes, ranked by the signs against them."""
    with fleet.database.read() as connection:
        run, unseen = _job_asked_about(connection, job, question, fleet.clock())
        start, end = run.start.timestamp(), run.end.timestamp() if run.end else None
        span, above = Span(start, end, fleet.settings.silent_after), topology.load(connection)
        until = float("inf") if end is None else end + AFTERMATH_SECONDS
        marks = (
            job_reports.position_at(connection, start),
            job_reports.position_at(connection, until),
        )
        names = names_in(run.nodes)
        news = job_reports.news_between(connection, names, *marks)
        samples = samples_for(len(names))
        nodes: list[Watched] = []
        for first in range(0, len(names), NODES_AT_ONCE):
            fleet.priority.give_way()
            batch = names[first : first + NODES_AT_ONCE]
            nodes += _watched(connection, batch, span, marks, samples, news)
    if restless := [name for name, theirs in news.items() if len(theirs) > job_reports.MOST_NEWS]:
        unseen.append(f"The earlier changes of {counted(len(restless), 'node')} that had many.")
    verdicts = verdicts_of(fleet, names)
    nodes = [replace(node, problems=verdicts[node.name].problems) for node in nodes]
    return diagnose(run, nodes, span, above, unseen)


def samples_for(node_count: int) -> int:
    return min(max(SAMPLES_IN_ALL // node_count, FEWEST_SAMPLES), MOST_SAMPLES)


def recent_jobs(fleet: Fleet, before: int | None) -> tuple[list[JobRun], int | None]:
    """Each job's last run, and where the next page starts."""
    found = []
    with fleet.database.read() as connection:
        latest = jobs.last_heard_of(connection, JOBS_PER_PAGE, before)
        for job_id, position in latest.items():
            events = jobs.told_of(connection, job_id)
            is_on_earlier_page = max(event.position for event in events) > position
            if not is_on_earlier_page and (runs := runs_of(events)):
                found.append(_described(connection, job_id, runs, len(runs)))
        last = min(latest.values(), default=0)
        if latest and len(latest) < JOBS_PER_PAGE:  # no other job is among the events looked at
            last = min(last, max(latest.values()) - jobs.LATEST_EVENTS + 1)
        return found, last if jobs.last_heard_of(connection, 1, last) else None


def _job_asked_about(
    connection: Connection, job_id: str, question: JobQuestion, now: float
) -> tuple[JobRun, list[str]]:
    runs, unseen = runs_of(jobs.told_of(connection, job_id)), []
    number = question.run or len(runs)
    if runs and number > len(runs):
        raise QuestionError(f"run: job {job_id} has {counted(len(runs), 'run')} on record")
    if question.nodes and question.start and not question.run:
        number = _run_begun_at(question.start.timestamp(), runs)
    if runs and number:
        known = dict(_described(connection, job_id, runs, number))
        unseen += [] if question.nodes else ["Any node of the job whose prolog was not heard."]
    elif question.nodes and question.start:
        known = {"id": job_id, "user": None, "name": None, "end": None, "run": 1, "runs": 1}
    else:
        why = "" if job_id.isdecimal() else ", since hooks know a task by its own SLURM_JOB_ID"
        raise NotOnRecordError(
            f"job: no start of {job_id} is on record{why}; give its nodes and its start"
        )
    names = names_in(question.nodes or str(known["nodes"]))
    if len(names) > MOST_NODES:
        raise QuestionError(f"nodes: more than the limit of {MOST_NODES:,}")
    times = question.model_dump(include={"start", "end"}, exclude_none=True)
    where = {"nodes": hostlist.fold(names), "node_count": len(names)}
    job = JobRun.model_validate(known | times | where)
    if not 0 <= job.start.timestamp() <= now + AFTERMATH_SECONDS:
        raise QuestionError("start: must be in the past, by the server's clock, and after 1970")
    if job.end and job.end < job.start:
        raise QuestionError("end: must not be before the start")
    return job, unseen


def _run_begun_at(start: float, runs: list[Run]) -> int:
    """Its number, or 0 if this is a run that no hook told of."""
    near = (
        number
        for number, run in enumerate(runs, 1)
        if abs(run.start - start) <= SAME_START_SECONDS and (run.end is None or run.end >= start)
    )
    return max(near, default=0)


def _described(connection: Connection, job_id: str, runs: list[Run], number: int) -> JobRun:
    run = runs[number - 1]
    event, end = jobs.event_at(connection, run.first.position), run.end
    return JobRun(
        id=job_id,
        user=event.user,
        name=event.name,
        nodes=hostlist.fold(run.starts),
        node_count=len(run.starts),
        start=moment(max(run.start, 0)),
        end=None if end is None else moment(max(end, 0)),
        run=number,
        runs=len(runs),
    )


def _watched(
    connection: Connection,
    names: Sequence[str],
    span: Span,
    marks: tuple[int, int],
    samples: int,
    news: dict[str, list[int]],
) -> Iterator[Watched]:
    at_start, at_end = marks
    chosen = (
        job_reports.last_up_to(connection, names, at_start, 1),
        job_reports.last_up_to(connection, names, at_end, samples),
        news,
    )
    found = job_reports.read(
        connection, (p for each in chosen for n in names for p in each.get(n, ()))
    )

    def split(name: str) -> Watched:
        theirs = {look.time: look for look in found.get(name, ())}.values()
        until = float("inf") if span.end is None else span.end + AFTERMATH_SECONDS
        before = [look for look in theirs if look.time <= span.start]
        during = [look for look in theirs if span.start < look.time <= until]
        return Watched(name, before[-1] if before else None, during)

    # The last report may have been of a liveness test, or be too old to count errors from.
    if lacking := [name for name in names if not span.is_fresh(split(name).before)]:
        earlier = job_reports.last_up_to(connection, lacking, at_start, 3).values()
        later = job_reports.first_after(connection, lacking, at_start).values()
        more = job_reports.read(connection, (p for each in (*earlier, *later) for p in each))
        for name, theirs in more.items():
            found[name] = sorted([*theirs, *found.get(name, ())], key=lambda look: look.time)
    return map(split, names)


router.examples = {
    JobQuestion: {"nodes": "n[001-064]", "start": TIME},
    Diagnosis: {
        "job": {"id": "4121", "user": "alice", "name": "train", "start": TIME, "end": None}
        | {"nodes": "n[001-064]", "node_count": 64, "run": 1, "runs": 1},
        "summary": "n007 stands out.",
        "stands_out": True,
        "exclude": "n007",
        "suspects": [
            {
                "node": "n007",
                "excluded": True,
                "signs": [{"kind": "changed", "check": "rdma.link", "message": WHY}],
            }
        ],
        "suspect_count": 1,
        "shared": [],
        "switch": None,
        "basis": BASIS,
    },
}
