"""Comparisons of nodes with their peers: stragglers, speed by message size, and drift."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

import numpy as np
from sqlalchemy import Connection

from preflight.analysis.drift import find_drift
from preflight.analysis.stragglers.baselines import History
from preflight.model.api import DriftPage, StragglerPage
from preflight.model.comparisons import Drift, Straggler, StragglerAnalysis
from preflight_server.http.auth import FleetDep, readers_only
from preflight_server.http.routing import FeatureRouter, PageCursor, PageLimit, Tag, paginate
from preflight_server.ingest.server_context import Fleet
from preflight_server.store import benchmark_runs, fabric, nodes
from preflight_server.store.benchmark_runs import Curve
from preflight_server.store.cohorts import results as cohort_results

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


class PastRun(NamedTuple):
    """One benchmark run of one node."""

    time: float
    values: Mapping[str, float]  # by part
    versions: Mapping[str, str]


@router.get("/stragglers")
def list_stragglers(
    fleet: FleetDep, limit: PageLimit = 500, cursor: PageCursor = None
) -> StragglerPage:
    """List the slow parts, slowest first, with shared slowdowns and each peer group's summary."""
    analysis = load_straggler_analysis(fleet)
    stragglers, next_cursor = paginate(analysis.stragglers, limit, cursor)
    return StragglerPage(**dict(analysis) | {"stragglers": stragglers, "next": next_cursor})


@router.get("/drift")
def list_drift(fleet: FleetDep, limit: PageLimit = 500, cursor: PageCursor = None) -> DriftPage:
    """List the nodes whose versions, MTU or device counts differ from most of their group."""
    drift, next_cursor = paginate(load_drift(fleet), limit, cursor)
    return DriftPage(drift=drift, next=next_cursor)


def load_straggler_analysis(fleet: Fleet) -> StragglerAnalysis:
    """Return the fleet's stragglers, with the alerts from benchmarks and from fabric runs."""
    with fleet.database.read() as connection:
        analysis = cohort_results.load_fleet_analysis(connection)
        records = fabric.load_alerts(connection, fleet.clock())
    alerts = [*(record.alert for record in records), *analysis.alerts]
    simulated = analysis.simulated or any(record.trial.simulated for record in records)
    return analysis.model_copy(update={"alerts": alerts, "simulated": simulated})


def load_drift(fleet: Fleet) -> list[Drift]:
    """Return the nodes whose configuration differs from most of their group."""
    with fleet.database.read() as connection:
        return find_drift(nodes.group_by_configuration(connection))


def load_cohort_results(fleet: Fleet) -> list[CohortResult]:
    """Return the latest analysis of every cohort."""
    with fleet.database.read() as connection:
        return cohort_results.load_all_results(connection)


def load_node_results(fleet: Fleet, name: str) -> list[tuple[CohortResult, History]]:
    """Return the analysis of each cohort that a node is in, with its parts' speeds there."""
    with fleet.database.read() as connection:
        return cohort_results.load_node_results(connection, name)


def load_past_runs(
    fleet: Fleet, name: str, result: CohortResult, max_reports: int
) -> list[PastRun]:
    """Return a node's runs of one cohort's workload among its latest reports, oldest first."""
    with fleet.database.read() as connection:
        reports = benchmark_runs.load_for_node(connection, name, max_reports)
    return [
        PastRun(report.time, run.medians, run.versions)
        for report in reports
        if (run := report.workloads.get(result.cohort.workload)) is not None
    ]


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
_DRIFT = {"group": "8 x MI300X", "subject": "ROCm", "expected": "6.4.1", "found": "6.3.2"}
router.examples = {
    StragglerPage: {"stragglers": [_STRAGGLER], "alerts": [], "comparisons": [], "next": None},
    DriftPage: {"drift": [_DRIFT | {"nodes": "n[031-032]"}], "next": None},
}
