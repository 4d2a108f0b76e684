"""Diagnoses a slow job from its nodes' stored reports, so that the job is not disturbed."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Annotated

from fastapi import Path
from sqlalchemy import Connection

from preflight.analysis.slow_job.congestion import ReportsByNode, compare_congestion
from preflight.analysis.slow_job.diagnosis import diagnose
from preflight.analysis.slow_job.evidence import JobAttempt, JobNode, JobSpan, split_into_runs
from preflight.analysis.slow_job.symptoms import MAX_SAMPLES
from preflight.model import hostlist
from preflight.model.questions.common import (
    NotOnRecordError,
    QuestionError,
    expand_host_list,
    format_node_list,
)
from preflight.model.questions.slow_job import JOB_ID, Diagnosis, JobQuestion, JobRun
from preflight.model.units import format_count, to_datetime
from preflight_server.features.nodes import NODES, load_verdicts, resolve_names
from preflight_server.http.auth import FleetDep, readers_only
from preflight_server.http.openapi import BASIS, REASON, TIME
from preflight_server.http.routing import FeatureRouter
from preflight_server.ingest.server_context import Fleet
from preflight_server.store import jobs, reports, topology
from preflight_server.store.nodes import all_names

MAX_NODES = 16_384
NODES_PER_BATCH = 200
# A large job has more GPUs to compare, so fewer samples are read from each node.
TOTAL_SAMPLES, MIN_SAMPLES = 2048, 5
OTHER_NODES = 64  # how many nodes outside the job its congestion is compared with
AFTERMATH_SECONDS = 30  # what ended a job is reported just after it
SAME_START_SECONDS = 60
JOBS_PER_PAGE = 25

JobId = Annotated[str, Path(pattern=JOB_ID, examples=["4121"])]

router = FeatureRouter(NODES, readers_only)


@router.question("/jobs/{job}/diagnosis")
def diagnose_job(fleet: FleetDep, job: JobId, question: JobQuestion) -> Diagnosis:
    """Diagnose a slow job: rank its nodes by the evidence that they are slowing it."""
    return fleet.runners.question(_diagnose, job, question)


def _diagnose(fleet: Fleet, job: str, question: JobQuestion) -> Diagnosis:
    if question.nodes:
        question = question.with_changes(nodes=resolve_names(fleet, question.nodes))
    with fleet.database.read() as connection:
        run, gaps = _resolve_job(connection, job, question, fleet.clock())
        start, end = run.start.timestamp(), run.end.timestamp() if run.end else None
        span, switches = JobSpan(start, end, fleet.settings.silent_after), topology.load(connection)
        until = float("inf") if end is None else end + AFTERMATH_SECONDS
        positions = [reports.position_at(connection, time) for time in (start, until)]
        names = expand_host_list(run.nodes)
        changes = reports.find_changes(connection, names, *positions)
        samples = samples_per_node(len(names))
        nodes: list[JobNode] = []
        for first in range(0, len(names), NODES_PER_BATCH):
            batch = names[first : first + NODES_PER_BATCH]
            nodes += _load_node_reports(connection, batch, span, positions, samples, changes)
        congestion, unread = compare_congestion(
            _load_counters(connection, names, start, until),
            _load_counters(connection, _sample_other_nodes(connection, names), start, until),
        )
    if truncated := sum(len(found) > reports.MAX_CHANGES for found in changes.values()):
        gaps.append(
            f"The earliest changes on {format_count(truncated, 'node')} with too many to read."
        )
    verdicts = load_verdicts(fleet, names)
    nodes = [replace(node, problems=verdicts[node.name].unmerged) for node in nodes]
    return diagnose(run, nodes, span, switches, [*gaps, *unread], congestion)


def samples_per_node(node_count: int) -> int:
    """Return how many telemetry samples to read from each node of a job."""
    return min(max(TOTAL_SAMPLES // node_count, MIN_SAMPLES), MAX_SAMPLES)


def recent_jobs(fleet: Fleet, before: int | None) -> tuple[list[JobRun], int | None]:
    """Return one page of jobs, each as its last run, and the cursor of the next page."""
    last_runs = []
    with fleet.database.read() as connection:
        latest = jobs.find_recent_jobs(connection, JOBS_PER_PAGE, before)
        for job_id, position in latest.items():
            events = jobs.load_events(connection, job_id)
            is_on_earlier_page = max(event.position for event in events) > position
            if not is_on_earlier_page and (runs := split_into_runs(events)):
                last_runs.append(_describe_run(connection, job_id, runs, len(runs)))
        last = min(latest.values(), default=0)
        if latest and len(latest) < JOBS_PER_PAGE:  # the events read hold no other job
            last = min(last, max(latest.values()) - jobs.EVENTS_SEARCHED + 1)
        return last_runs, last if jobs.find_recent_jobs(connection, 1, last) else None


def _resolve_job(
    connection: Connection, job_id: str, question: JobQuestion, now: float
) -> tuple[JobRun, list[str]]:
    """Return the run that the question means, and what is unknown about it.

    Nodes and times that the question gives override those that the hooks recorded.
    """
    runs, gaps = split_into_runs(jobs.load_events(connection, job_id)), []
    number = question.run or len(runs)
    if runs and number > len(runs):
        raise QuestionError(f"run: job {job_id} has {format_count(len(runs), 'run')} on record")
    if question.nodes and question.start and not question.run:
        number = _find_run_number(question.start.timestamp(), runs)
    if runs and number:
        fields = dict(_describe_run(connection, job_id, runs, number))
        if not question.nodes:
            gaps.append("Any node whose prolog failed to report this job.")
        elif others := set(runs[number - 1].starts).difference(expand_host_list(question.nodes)):
            gaps.append(f"{format_node_list(others)}, on which this job also ran.")
    elif question.nodes and question.start:
        fields = {"id": job_id, "user": None, "name": None, "end": None, "run": 1, "runs": 1}
    else:
        hint = "" if job_id.isdecimal() else " (an array task goes by its own SLURM_JOB_ID)"
        raise NotOnRecordError(
            f"job: no start of {job_id} is on record{hint}; give its nodes and start time"
        )
    names = expand_host_list(question.nodes or str(fields["nodes"]))
    if len(names) > MAX_NODES:
        raise QuestionError(f"nodes: more than the limit of {MAX_NODES:,}")
    times = question.model_dump(include={"start", "end"}, exclude_none=True)
    placement = {"nodes": hostlist.fold(names), "node_count": len(names)}
    job = JobRun.model_validate(fields | times | placement)
    if not 0 <= job.start.timestamp() <= now + AFTERMATH_SECONDS:
        raise QuestionError("start: must be in the past, by the server's clock, and after 1970")
    if job.end and job.end < job.start:
        raise QuestionError("end: must not be before the start")
    return job, gaps


def _find_run_number(start: float, runs: list[JobAttempt]) -> int:
    """Return the number of the run that began at `start`, or 0 if no hook reported one."""
    matches = (
        number
        for number, run in enumerate(runs, 1)
        if abs(run.start - start) <= SAME_START_SECONDS and (run.end is None or run.end >= start)
    )
    return max(matches, default=0)


def _describe_run(
    connection: Connection, job_id: str, runs: list[JobAttempt], number: int
) -> JobRun:
    run = runs[number - 1]
    event, end = jobs.load_event(connection, run.first.position), run.end
    return JobRun(
        id=job_id,
        user=event.user,
        name=event.name,
        nodes=hostlist.fold(run.starts),
        node_count=len(run.starts),
        start=to_datetime(max(run.start, 0)),
        end=None if end is None else to_datetime(max(end, 0)),
        run=number,
        runs=len(runs),
    )


def _load_node_reports(
    connection: Connection,
    names: Sequence[str],
    span: JobSpan,
    positions: Sequence[int],
    samples: int,
    changes: dict[str, list[int]],
) -> Iterator[JobNode]:
    """Yield each node's last report before the job, and its reports during the job."""
    at_start, at_end = positions
    selections = (
        reports.find_last(connection, names, at_start, 1),
        reports.find_last(connection, names, at_end, samples),
        changes,
    )
    wanted = (selection.get(name, ()) for selection in selections for name in names)
    by_node = reports.load_samples(connection, chain.from_iterable(wanted))

    def split(name: str) -> JobNode:
        node_reports = {report.time: report for report in by_node.get(name, ())}.values()
        until = float("inf") if span.end is None else span.end + AFTERMATH_SECONDS
        before = [report for report in node_reports if report.time <= span.start]
        during = [report for report in node_reports if span.start < report.time <= until]
        return JobNode(name, before[-1] if before else None, during)

    # The last report may be of a GPU test only, or too old to count errors from: read more.
    if stale := [name for name in names if not span.is_fresh(split(name).before)]:
        earlier = reports.find_last(connection, stale, at_start, 3).values()
        later = reports.find_first_after(connection, stale, at_start).values()
        more = reports.load_samples(connection, chain(*earlier, *later))
        for name, node_reports in more.items():
            merged = [*node_reports, *by_node.get(name, ())]
            by_node[name] = sorted(merged, key=lambda report: report.time)
    return map(split, names)


def _sample_other_nodes(connection: Connection, names: Sequence[str]) -> list[str]:
    """Return a few of the nodes outside the job, spread evenly over their names."""
    others = sorted(all_names(connection).difference(names))
    return others[:: math.ceil(len(others) / OTHER_NODES) or 1]


def _load_counters(
    connection: Connection, names: Sequence[str], start: float, until: float
) -> ReportsByNode:
    """Load the reports that give these nodes' congestion counters at each end of a job's run."""
    since = start - AFTERMATH_SECONDS  # a node may report the job's start before the others do
    positions = [reports.position_at(connection, time) for time in (since, until)]
    by_node = {}
    for first in range(0, len(names), NODES_PER_BATCH):
        ends = reports.find_ends(connection, names[first : first + NODES_PER_BATCH], *positions)
        for name, found in reports.load_samples(connection, chain(*ends.values())).items():
            by_node[name] = [report for report in found if report.time > since]  # not a backlog
    return by_node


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
                "signs": [{"kind": "changed", "check": "rdma.link", "message": REASON}],
            }
        ],
        "suspect_count": 1,
        "shared": [],
        "switch": None,
        "congestion": [
            {
                "counter": "tx_pauses",
                "rail": "ionic_3",
                "job": {"median": 2100, "worst": 910_000, "worst_node": "n007", "node_count": 64},
                "others": {"median": 1800, "worst": 5200, "worst_node": "n101", "node_count": 64},
                "outliers": "n007",
            }
        ],
        "basis": BASIS,
    },
}
