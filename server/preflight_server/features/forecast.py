"""Forecast: the all-reduce time, slowest parts and failure rate to expect from a set of nodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from sqlalchemy import Connection

from preflight.analysis import forecast
from preflight.analysis.allreduce_model import MeasuredAllReduce, TimeCurve
from preflight.analysis.forecast import (
    IN_NODE_METRIC,
    CommunicationForecast,
    FaultCount,
    SpeedSummary,
    estimate_reliability,
)
from preflight.analysis.stragglers import cohorts
from preflight.model import hostlist
from preflight.model.api import FabricRunSummary
from preflight.model.benchmarks import bus_factor
from preflight.model.questions.common import build_basis, format_node_list
from preflight.model.questions.forecast import Forecast, ForecastQuestion, Reliability
from preflight_server.features.admission import decide_admission
from preflight_server.http.auth import FleetDep, readers_only
from preflight_server.http.openapi import BASIS
from preflight_server.http.routing import FeatureRouter, Tag
from preflight_server.store import benchmark_runs, fabric, faults, node_status
from preflight_server.store.cohorts.cache import to_wall_times
from preflight_server.store.cohorts.results import LatestRun, load_speeds

MAX_SEARCHED_RUNS = 200
MAX_SEARCHED_NODES = 100_000  # in all those runs together
MAX_RANKS = 1_000_000
SPEED_COLUMN = cohorts.RunSummary._fields.index("speed")

router = FeatureRouter(
    Tag(20, "Forecast", "The speed and reliability to expect from nodes."), readers_only
)


@dataclass
class _BasisNotes:
    """What the forecast rests on, collected as it is made: evidence times and gaps."""

    times: list[float] = field(default_factory=list)
    unseen: list[str] = field(default_factory=list)
    simulated: bool = False


@router.question("/forecast")
def forecast_job(fleet: FleetDep, question: ForecastQuestion) -> Forecast:
    """Forecast a job's all-reduce time, slowest parts and failure rate on these nodes."""
    names, size = question.names(), question.bytes
    admission = decide_admission(fleet, names, admit_unknown=False)
    notes = _BasisNotes(simulated=any(decision.simulated for decision in admission.nodes.values()))
    with fleet.database.read() as connection:
        measured = load_speeds(connection, names, [IN_NODE_METRIC, *forecast.COMPUTE_METRICS])
        now, run_times = fleet.clock(), {run.time for runs in measured.values() for run in runs}
        notes.times += to_wall_times(connection, run_times, now).values()
        speeds = _speeds_by_metric(names, measured, notes)
        if len(names) == 1:
            network = _within_node(connection, measured.get(IN_NODE_METRIC, []), size)
        else:
            network = _between_nodes(connection, names, size, measured, speeds, notes)
        reliability = _reliability(connection, names, question.checkpoint_seconds, now, notes)
    slowest = [*forecast.slowest_compute_parts(speeds), *network.slowest]
    return Forecast(
        node_count=len(names),
        exclude=admission.exclude,
        bytes=size,
        allreduce=network.allreduce,
        slowest=sorted(slowest, key=lambda member: -member.cost_pct),
        reliability=reliability,
        basis=build_basis(notes.times, [*network.unseen, *notes.unseen], notes.simulated),
    )


def _speeds_by_metric(
    names: Sequence[str], measured: Mapping[str, list[LatestRun]], notes: _BasisNotes
) -> dict[str, SpeedSummary]:
    """Summarize the nodes' speeds in each metric, and note the nodes that have not run it."""
    speeds, missing_metrics = {}, dict[str, list[str]]()
    for metric in (*forecast.COMPUTE_METRICS, IN_NODE_METRIC):
        if runs := measured.get(metric, []):
            speeds[metric] = _summarize_speeds(runs)
        if missing := set(names) - {run.member.node for run in runs}:
            missing_metrics.setdefault(format_node_list(missing), []).append(metric)
    notes.unseen += (
        f"A comparable run of {', '.join(metrics)} on {nodes}."
        for nodes, metrics in missing_metrics.items()
    )
    return speeds


def _summarize_speeds(runs: Sequence[LatestRun]) -> SpeedSummary:
    cohort, members = runs[0].cohort, [run.member for run in runs]
    speeds = np.concatenate([member.numbers for member in members])[:, SPEED_COLUMN]
    parts = [(member.node, component) for member in members for component in member.components]
    slowest = forecast.PartValue(cohort.value(float(speeds.min())), *parts[int(speeds.argmin())])
    typical = cohort.value(float(np.quantile(speeds, 0.5, method="higher")))
    return SpeedSummary(cohort.metric, cohort.unit, len(parts), typical, slowest)


def _within_node(
    connection: Connection, measured: Sequence[LatestRun], size: int
) -> CommunicationForecast:
    """Forecast an all-reduce within one node, from its latest run at several sizes."""
    for cohort, _, member in measured:
        ranks = cohort.params.get("ranks")
        if not (isinstance(ranks, int) and 1 < ranks < MAX_RANKS and cohort.unit == "GB/s"):
            continue
        runs = benchmark_runs.load_last_runs(connection, cohort.id, cohort.workload, [member.node])
        curves = [curve for run in runs.values() for curve in run.curves.values()]
        if curves:
            factor = bus_factor("allreduce", ranks)
            points = [
                (nbytes, nbytes * factor / (gbs * forecast.GB))
                for nbytes, gbs in curves[0].items()
                if gbs > forecast.MIN_GBS
            ]
            if points:
                allreduce = MeasuredAllReduce(TimeCurve(points), 1, ranks, cohort.backend)
                return forecast.forecast_within_node(allreduce, size)
    gap = "An all-reduce within this node at several sizes. Run `preflight retest`."
    return CommunicationForecast(unseen=[gap])


def _between_nodes(
    connection: Connection,
    names: Sequence[str],
    size: int,
    measured: Mapping[str, list[LatestRun]],
    speeds: Mapping[str, SpeedSummary],
    notes: _BasisNotes,
) -> CommunicationForecast:
    """Forecast an all-reduce between nodes, from the latest fabric run that tested each."""
    runs, untested = list[forecast.PastFabricRun](), set(names)
    for summary, participants in _matching_fabric_runs(connection, names):
        if not (outcome := fabric.load_outcome(connection, summary.id)):
            continue
        _, verdict = outcome
        blamed = {culprit.node for culprit in verdict.culprits}
        tested = participants - (set(verdict.untested) - blamed)
        run = forecast.PastFabricRun(summary.backend, summary.bytes, verdict, tested & untested)
        if run.latest_for or forecast.choose_run([*runs, run], len(names)) is run:
            runs.append(run)
            notes.times.append(summary.received.timestamp())
            notes.simulated |= summary.simulated
        untested -= tested
    if not runs:
        gap = "The links between these nodes. Run `preflight fabric` on them."
        return CommunicationForecast(unseen=[gap])
    if untested:
        nodes = format_node_list(untested)
        notes.unseen.append(f"The links of {nodes}, which are assumed to be typical.")
    cohort = next((run.cohort for run in measured.get(IN_NODE_METRIC, [])), None)
    is_on_gpus = cohort is not None and cohort.backend != "gloo" and cohort.unit == "GB/s"
    if is_on_gpus and runs[0].backend == "gloo":
        notes.unseen.append("The links between their GPUs: only gloo has tested these nodes.")
    in_node = speeds[IN_NODE_METRIC] if is_on_gpus else None
    return forecast.forecast_between_nodes(len(names), size, runs, in_node)


def _matching_fabric_runs(
    connection: Connection, names: Sequence[str]
) -> list[tuple[FabricRunSummary, set[str]]]:
    """Return the runs that tested any of these nodes, newest first, each with the nodes it tested.

    Only runs of the best kind are returned: real before simulated, and on GPUs before gloo.
    """
    wanted, matches, searched_nodes = set(names), [], 0
    for summary in fabric.load_page(connection, MAX_SEARCHED_RUNS, None).runs:
        participants = hostlist.expand(summary.nodes)
        if shared := wanted.intersection(participants):
            matches.append((summary, shared))
        searched_nodes += len(participants)
        if searched_nodes >= MAX_SEARCHED_NODES:
            break
    kinds = [(summary.simulated, summary.backend) for summary, _ in matches]
    best = min(kinds, key=lambda kind: (kind[0], kind[1] == "gloo"), default=None)
    return [match for match, kind in zip(matches, kinds, strict=True) if kind == best]


def _reliability(
    connection: Connection,
    names: Sequence[str],
    checkpoint_seconds: float,
    now: float,
    notes: _BasisNotes,
) -> Reliability | None:
    """Estimate how often the nodes fail, or return None if they have too little history."""
    own = faults.load_exposure(connection, names, now)
    fleet = faults.load_exposure(connection, None, now)
    own_history = FaultCount(own.faults, own.node_seconds)
    fleet_history = FaultCount(fleet.faults, fleet.node_seconds)
    reliability = estimate_reliability(len(names), own_history, fleet_history, checkpoint_seconds)
    if not reliability:
        notes.unseen.append("How often these nodes fail: they have too little history for a rate.")
        return None
    notes.unseen.append(
        "Failures that are not on record, so expect more: crashes that left no failed check, "
        "faults that hit much of the fleet at once, and failures of the job's software or storage."
    )
    source_nodes = None if reliability.source == "fleet" else names
    notes.simulated |= node_status.is_any_simulated(connection, source_nodes)
    # Benchmark times come first: a year of fault history would hide how old the benchmarks are.
    since = now - faults.RETENTION_SECONDS
    notes.times = notes.times or faults.reporting_span(connection, source_nodes, since)
    return reliability


router.examples = {
    ForecastQuestion: {"nodes": "n[001-064]", "bytes": 2**30, "checkpoint_seconds": 300},
    Forecast: {
        "node_count": 64,
        "exclude": "n007",
        "bytes": 2**30,
        "allreduce": {
            "seconds": 0.0071,
            "busbw_gbs": 301.9,
            "latency_seconds": 0.00018,
            "ranks": 512,
            "backend": "rccl",
            "source": "an all-reduce on 63 nodes, at 2 KiB to 8 GiB",
            "cautions": [],
        },
        "slowest": [],
        "reliability": None,
        "basis": BASIS,
    },
}
