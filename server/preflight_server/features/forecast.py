"""What will this set of nodes give a job? Gathers the evidence, and notes what is missing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from sqlalchemy import Connection

from preflight.analysis import forecast
from preflight.analysis.allreduce_model import Curve, Group
from preflight.analysis.forecast import COMPUTING, GB, WITHIN, Outlook, Part, Run, Speeds
from preflight.analysis.reliability import History, reliability_of
from preflight.analysis.stragglers import cohorts
from preflight.model import hostlist
from preflight.model.api import FabricRunSummary
from preflight.model.benchmarks import bus_factor
from preflight.model.questions.basis import basis_of, listed
from preflight.model.questions.forecast import Forecast, ForecastQuestion, Reliability
from preflight_server.features.admission import admission_of
from preflight_server.http.auth import TheFleet, readers_only
from preflight_server.http.examples import BASIS
from preflight_server.http.routing import FeatureRouter, Tag
from preflight_server.store import benchmark_runs, fabric, faults, node_status
from preflight_server.store.cohorts.cache import dates_of
from preflight_server.store.cohorts.queries import Measured, speeds_of

RUNS_SEARCHED = 200
NODES_SEARCHED = 100_000  # in all those runs together
MOST_RANKS = 1_000_000
SPEED = cohorts.Run._fields.index("speed")

router = FeatureRouter(Tag(20, "Forecast", "What a set of nodes will give a job."), readers_only)


@dataclass
class Notes:
    times: list[float] = field(default_factory=list)
    unseen: list[str] = field(default_factory=list)
    simulated: bool = False


@router.question("/forecast")
def forecast_of(fleet: TheFleet, question: ForecastQuestion) -> Forecast:
    """What these nodes will give a job: all-reduce time, the slowest member, and reliability."""
    names, size = question.names(), question.bytes
    admission = admission_of(fleet, names, admit_unknown=False)
    notes = Notes(simulated=any(each.simulated for each in admission.nodes.values()))
    with fleet.database.read() as connection:
        measured = speeds_of(connection, names, [WITHIN, *COMPUTING])
        now, filed_at = fleet.clock(), {run.time for runs in measured.values() for run in runs}
        notes.times += dates_of(connection, filed_at, now).values()
        speeds = _speeds(names, measured, notes)
        if len(names) == 1:
            outlook = _alone(connection, measured.get(WITHIN, []), size)
        else:
            outlook = _together(connection, names, size, measured, speeds, notes)
        reliability = _reliability(connection, names, question.checkpoint_seconds, now, notes)
    slowest = [*forecast.slowest_at_computing(speeds), *outlook.slowest]
    return Forecast(
        node_count=len(names),
        exclude=admission.exclude,
        bytes=size,
        allreduce=outlook.allreduce,
        slowest=sorted(slowest, key=lambda each: -each.cost_pct),
        reliability=reliability,
        basis=basis_of(notes.times, [*outlook.unseen, *notes.unseen], notes.simulated),
    )


def _speeds(
    names: Sequence[str], measured: Mapping[str, list[Measured]], notes: Notes
) -> dict[str, Speeds]:
    speeds, lacking = {}, dict[str, list[str]]()
    for metric in (*COMPUTING, WITHIN):
        runs = measured.get(metric, [])
        if runs:
            speeds[metric] = _summed_up(runs)
        if missing := set(names) - {run.member.node for run in runs}:
            lacking.setdefault(listed(missing), []).append(metric)
    notes.unseen += (
        f"A comparable run of {', '.join(metrics)} on {nodes}."
        for nodes, metrics in lacking.items()
    )
    return speeds


def _summed_up(runs: Sequence[Measured]) -> Speeds:
    cohort, members = runs[0].cohort, [run.member for run in runs]
    speeds = np.concatenate([member.numbers for member in members])[:, SPEED]
    parts = [(member.node, component) for member in members for component in member.components]
    least = Part(cohort.value(float(speeds.min())), *parts[int(speeds.argmin())])
    typical = cohort.value(float(np.quantile(speeds, 0.5, method="higher")))
    return Speeds(cohort.metric, cohort.unit, len(parts), typical, least)


def _alone(connection: Connection, measured: Sequence[Measured], size: int) -> Outlook:
    for cohort, _, member in measured:
        ranks = cohort.params.get("ranks")
        if not (isinstance(ranks, int) and 1 < ranks < MOST_RANKS and cohort.unit == "GB/s"):
            continue
        works = benchmark_runs.last_of(connection, cohort.id, cohort.workload, [member.node])
        curves = [curve for work in works.values() for curve in work.curves.values()]
        if curves:
            factor = bus_factor("allreduce", ranks)
            moving = {count: gbs for count, gbs in curves[0].items() if gbs > forecast.LEAST_GBS}
            if points := [(count, count * factor / (gbs * GB)) for count, gbs in moving.items()]:
                return forecast.within_a_node(Group(Curve(points), 1, ranks, cohort.backend), size)
    return Outlook(
        unseen=["An all-reduce within this node at several sizes; `preflight retest` it."]
    )


def _together(
    connection: Connection,
    names: Sequence[str],
    size: int,
    measured: Mapping[str, list[Measured]],
    speeds: Mapping[str, Speeds],
    notes: Notes,
) -> Outlook:
    runs, untested = list[Run](), set(names)
    for summary, theirs in _like_runs(connection, names):
        if not (outcome := fabric.outcome_of(connection, summary.id)):
            continue
        _, verdict = outcome
        blamed = {each.node for each in verdict.culprits}
        tested = theirs - (set(verdict.untested) - blamed)
        run = Run(summary.backend, summary.bytes, verdict, tested & untested)
        if run.latest_for or forecast.nearest([*runs, run], len(names)) is run:
            runs.append(run)
            notes.times.append(summary.received.timestamp())
            notes.simulated |= summary.simulated
        untested -= tested
    if not runs:
        return Outlook(unseen=["The links between these nodes; store a `preflight fabric` run."])
    if untested:
        notes.unseen.append(f"The links of {listed(untested)}, which are taken to be typical.")
    own = next((run.cohort for run in measured.get(WITHIN, [])), None)
    is_on_gpus = own is not None and own.backend != "gloo" and own.unit == "GB/s"
    if is_on_gpus and runs[0].backend == "gloo":
        notes.unseen.append("The links between their GPUs: only gloo has tested these nodes.")
    return forecast.between_nodes(len(names), size, runs, speeds[WITHIN] if is_on_gpus else None)


def _like_runs(
    connection: Connection, names: Sequence[str]
) -> list[tuple[FabricRunSummary, set[str]]]:
    """Those that tested any of the nodes, newest first, with which. Real ones on GPUs, if any."""
    asked, found, searched = set(names), [], 0
    for summary in fabric.page(connection, RUNS_SEARCHED, None).runs:
        took_part = hostlist.expand(summary.nodes)
        if theirs := asked.intersection(took_part):
            found.append((summary, theirs))
        if (searched := searched + len(took_part)) >= NODES_SEARCHED:
            break
    kinds = [(summary.simulated, summary.backend) for summary, _ in found]
    best = min(kinds, key=lambda kind: (kind[0], kind[1] == "gloo"), default=None)
    return [each for each, kind in zip(found, kinds, strict=True) if kind == best]


def _reliability(
    connection: Connection, names: Sequence[str], checkpoint: float, now: float, notes: Notes
) -> Reliability | None:
    own, fleet = (faults.exposure(connection, whose, now) for whose in (names, None))
    theirs, everyones = (History(each.faults, each.node_seconds) for each in (own, fleet))
    found = reliability_of(len(names), theirs, everyones, checkpoint)
    if not found:
        notes.unseen.append("How often these nodes fail: they have too little history for a rate.")
        return None
    notes.unseen.append(
        "Failures that are not on record, so expect more: crashes that left no failed check, "
        "faults that struck much of the fleet at once, and those of the job's software or storage."
    )
    whose = None if found.source == "fleet" else names
    notes.simulated |= node_status.is_any_simulated(connection, whose)
    # Beside benchmarks, a year of watching would only hide how old they are.
    notes.times = notes.times or faults.span(connection, whose, now - faults.KEPT_SECONDS)
    return found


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
