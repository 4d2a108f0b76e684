"""Comparisons of nodes with their peers: stragglers, speed by message size, and drift."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

import numpy as np
from sqlalchemy import Connection

from preflight.analysis.drift import find_drift
from preflight.analysis.stragglers.baselines import History
from preflight.model import hostlist
from preflight.model.api import DriftPage, StragglerPage
from preflight.model.comparisons import (
    Alert,
    Drift,
    Straggler,
    StragglerAnalysis,
    UncountedCause,
    UncountedResult,
)
from preflight.model.units import to_datetime
from preflight_server.http.auth import FleetDep, readers_only
from preflight_server.http.routing import FeatureRouter, PageCursor, PageLimit, Tag, paginate
from preflight_server.ingest.server_context import Fleet
from preflight_server.store import benchmark_runs, fabric, node_status, nodes
from preflight_server.store.benchmark_runs import BenchmarkSummary, Curve, WorkloadResult
from preflight_server.store.cohorts import results as cohort_results

MAX_REPORTS = 120  # of one node: a month of benchmarks at the default interval
SAMPLED_NODES = 40  # enough for a median and a band, whatever the size of the fleet
SWEEP_PROBE_NODES = 3  # whose runs are read to learn whether a cohort measures several sizes
MAX_SLOW_CURVES = 5
MAX_SIZES = 64
QUANTILES = 0.1, 0.5, 0.9  # the low, typical and high speeds of a `SpeedRange`

COMPARISONS = Tag(60, "Comparisons", "Nodes compared with their peers.")
router = FeatureRouter(COMPARISONS, readers_only)

# One cohort's latest analysis. Pages take the type from here, since they may not import the store.
CohortResult = cohort_results.CohortResult


class SpeedRange(NamedTuple):
    """The speeds of the nodes that are not slow, at one message size."""

    size: float
    low: float
    typical: float
    high: float


@dataclass(frozen=True)
class Sweep:
    """A cohort's speed at each message size."""

    node_count: int  # how many nodes `ranges` is taken from
    ranges: list[SpeedRange]
    slow: dict[Straggler, Curve]  # the slowest part of each of the slowest nodes


class NodesLeftOut(NamedTuple):
    """The nodes about which the comparison of benchmarks does not tell the whole story."""

    uncounted: list[str]  # their last received run is not counted
    fabric: list[str]  # fabric runs blame them


class PastRun(NamedTuple):
    """One workload of one stored benchmark report."""

    node: str
    time: float  # when it was measured
    work: WorkloadResult
    uncounted: UncountedCause | None

    def as_uncounted(self) -> UncountedResult:
        """Summarise a run that is not counted."""
        cohort, values = self.work.cohort, self.work.medians.values()
        return UncountedResult(
            node=self.node,
            time=to_datetime(self.time),
            cause=self.uncounted or "discarded",
            metric=cohort.metric,
            workload=cohort.description,
            unit=cohort.unit,
            parts=len(values),
            lowest=min(values),
            highest=max(values),
        )


@router.get("/stragglers")
def list_stragglers(
    fleet: FleetDep, limit: PageLimit = 500, cursor: PageCursor = None
) -> StragglerPage:
    """List the slow parts, slowest first, with shared slowdowns and each peer group's summary."""
    analysis = load_straggler_analysis(fleet)
    stragglers, next_cursor = paginate(analysis.stragglers, limit, cursor)
    uncounted, blamed = map(hostlist.fold, load_left_out(fleet))
    left_out = {"uncounted_nodes": uncounted, "fabric_nodes": blamed}
    page = {"stragglers": stragglers, "next": next_cursor}
    return StragglerPage(**dict(analysis) | left_out | page)


@router.get("/drift")
def list_drift(fleet: FleetDep, limit: PageLimit = 500, cursor: PageCursor = None) -> DriftPage:
    """List the nodes whose versions, MTU or device counts differ from their group's."""
    drift, next_cursor = paginate(load_drift(fleet), limit, cursor)
    return DriftPage(drift=drift, next=next_cursor)


def load_straggler_analysis(fleet: Fleet) -> StragglerAnalysis:
    """Return the fleet's stragglers, with the alerts from benchmarks and from fabric runs."""
    with fleet.database.read() as connection:
        analysis = cohort_results.load_fleet_analysis(connection)
        records = fabric.load_alert_records(connection, fleet.clock())
    alerts = [*(record.alert for record in records), *analysis.alerts]
    simulated = analysis.simulated or any(record.trial.simulated for record in records)
    return analysis.model_copy(update={"alerts": alerts, "simulated": simulated})


def load_drift(fleet: Fleet) -> list[Drift]:
    """Return the nodes whose configuration differs from their group's. Simulated ones are apart."""
    with fleet.database.read() as connection:
        groups = list(nodes.group_by_configuration(connection))
        without_gpus = [name for names, inventory in groups if not inventory.gpus for name in names]
        missing = nodes.load_missing_parts(connection, without_gpus)
        simulated = node_status.load_simulated_among_real(connection)

    def among(is_simulated: bool) -> list[Drift]:
        kept = (([n for n in names if (n in simulated) is is_simulated], i) for names, i in groups)
        return find_drift(((names, inventory) for names, inventory in kept if names), missing)

    apart = (drift.with_changes(group=f"{drift.group}, simulated") for drift in among(True))
    return [*among(False), *apart]


def load_cohort_results(fleet: Fleet) -> list[CohortResult]:
    """Return the latest analysis of every cohort."""
    with fleet.database.read() as connection:
        return cohort_results.load_all_results(connection)


def load_node_results(fleet: Fleet, name: str) -> list[tuple[CohortResult, History]]:
    """Return the analysis of each cohort that a node is in, with its parts' speeds there."""
    with fleet.database.read() as connection:
        return cohort_results.load_node_results(connection, name)


def load_past_runs(fleet: Fleet, name: str) -> list[PastRun]:
    """Return the runs in a node's last `MAX_REPORTS` benchmark reports, oldest first."""
    with fleet.database.read() as connection:
        boots = [boot.id for boot in nodes.load(connection, [name])[name].evidence.order.boots]
        return _split(benchmark_runs.load_for_node(connection, name, MAX_REPORTS, boots))


def load_uncounted_results(fleet: Fleet, name: str) -> list[UncountedResult]:
    """Return the results that came since a node's last counted run, newest first."""
    with fleet.database.read() as connection:
        runs = _split(benchmark_runs.load_since_counted(connection, name, MAX_REPORTS))
    return [run.as_uncounted() for run in sorted(runs, key=lambda run: -run.time)]


def load_left_out(fleet: Fleet) -> NodesLeftOut:
    """Return the nodes with runs that are not counted, and those that fabric runs blame."""
    with fleet.database.read() as connection:
        blamed = nodes.list_blamed_by_fabric(connection)
        return NodesLeftOut(benchmark_runs.list_uncounted_nodes(connection), blamed)


def load_fabric_alerts(fleet: Fleet) -> list[Alert]:
    """Return the open alerts about switches, rails and the whole fabric."""
    with fleet.database.read() as connection:
        return fabric.load_alerts(connection, fleet.clock())


def cohorts_with_sweeps(fleet: Fleet, results: Sequence[CohortResult]) -> list[CohortResult]:
    """Return the cohorts whose runs measured several message sizes."""
    with fleet.database.read() as connection:
        return [result for result in results if _has_sweeps(connection, result)]


def load_sweep(fleet: Fleet, result: CohortResult) -> Sweep:
    """Return a cohort's normal speed at each message size, and the curves of its slowest nodes."""
    workload, slowest = (result.cohort.id, result.cohort.workload), result.worst_by_node
    slow_nodes = list(slowest)[:MAX_SLOW_CURVES]
    with fleet.database.read() as connection:
        sample = benchmark_runs.load_recent_runs(connection, *workload, SAMPLED_NODES)
        slow_runs = benchmark_runs.load_last_runs(connection, *workload, slow_nodes)
    normal_runs = [run for node, run in sample.items() if run.curves and node not in slowest]
    by_size = defaultdict(list)
    for run in normal_runs:  # each node counts once, however many parts it has
        for size in {size for curve in run.curves.values() for size in curve}:
            part_speeds = [curve[size] for curve in run.curves.values() if size in curve]
            by_size[size].append(median(part_speeds))
    # Keep the sizes that more than half of the nodes ran.
    sizes = sorted(size for size, speeds in by_size.items() if 2 * len(speeds) > len(normal_runs))
    return Sweep(
        node_count=len(normal_runs),
        ranges=[_speed_range(size, by_size[size]) for size in sizes[-MAX_SIZES:]],
        slow={
            slowest[node]: dict(sorted(curve.items())[-MAX_SIZES:])
            for node in slow_nodes
            if node in slow_runs and (curve := slow_runs[node].curves.get(slowest[node].component))
        },
    )


def _split(reports: Sequence[BenchmarkSummary]) -> list[PastRun]:
    return [
        PastRun(report.node, report.time, work, report.uncounted)
        for report in reports
        for work in report.workloads.values()
    ]


def _has_sweeps(connection: Connection, result: CohortResult) -> bool:
    workload = result.cohort.id, result.cohort.workload
    runs = benchmark_runs.load_recent_runs(connection, *workload, SWEEP_PROBE_NODES)
    return any(run.curves for run in runs.values())


def _speed_range(size: float, speeds: list[float]) -> SpeedRange:
    return SpeedRange(size, *np.quantile(speeds, QUANTILES).tolist())


_STRAGGLER = {
    "node": "n012",
    "component": "node",
    "metric": "allreduce.busbw",
    "loss_pct": 12.1,
    "value": 279.5,
    "expected": 318.0,
    "unit": "GB/s",
    "reference": "peers",
    "peers": 63,
    "confirmed": True,
}
_DRIFT = {"group": "MI300X", "subject": "ROCm", "expected": "6.4.1", "found": "6.3.2"}
_DRIFT_COUNTS = {"nodes": "n[031-032]", "expected_on": 62, "compared": 64}
router.examples = {
    StragglerPage: {"stragglers": [_STRAGGLER], "alerts": [], "comparisons": [], "next": None},
    DriftPage: {"drift": [_DRIFT | _DRIFT_COUNTS], "next": None},
}
