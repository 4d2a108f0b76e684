"""Nodes beside their peers: stragglers, speed against message size, and drift."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

import numpy as np
from sqlalchemy import Connection

from preflight.analysis.drift import find_drift
from preflight.analysis.stragglers.baselines import History
from preflight.model.api import DriftPage, StragglerPage
from preflight.model.comparisons import Drift, Judgement, Straggler
from preflight_server.http.auth import TheFleet, readers_only
from preflight_server.http.routing import FeatureRouter, Limit, Position, Tag, page_of
from preflight_server.ingest.fleet import Fleet
from preflight_server.store import benchmark_runs, nodes
from preflight_server.store import fabric as fabric_alerts
from preflight_server.store.benchmark_runs import Curve
from preflight_server.store.benchmark_runs import Work as Work
from preflight_server.store.cohorts import queries
from preflight_server.store.cohorts import results as judgements
from preflight_server.store.cohorts.queries import Standing as Standing

SAMPLED_NODES = 40  # enough for a median and a band, whatever the size of the fleet
NODES_ASKED = 3  # whether a cohort's runs are sweeps
SLOW_CURVES = 5
MOST_SIZES = 64
BAND = 0.1, 0.9

COMPARISONS = Tag(60, "Comparisons", "Nodes beside their peers.")
router = FeatureRouter(COMPARISONS, readers_only)


class Usual(NamedTuple):
    size: float
    low: float
    typical: float
    high: float


@dataclass(frozen=True)
class Sweep:
    nodes: int  # behind `usual`
    usual: list[Usual]
    slow: dict[Straggler, Curve]  # the worst part of each of the slowest nodes


@router.get("/stragglers")
def list_stragglers(fleet: TheFleet, limit: Limit = 500, cursor: Position = None) -> StragglerPage:
    """Slow parts, the slowest first; losses that many nodes share; and how each was judged."""
    judgement = judgement_of(fleet)
    stragglers, following = page_of(judgement.stragglers, limit, cursor)
    return StragglerPage(**dict(judgement) | {"stragglers": stragglers, "next": following})


@router.get("/drift")
def list_drift(fleet: TheFleet, limit: Limit = 500, cursor: Position = None) -> DriftPage:
    """Nodes whose versions, MTU or device counts differ from most of their group."""
    drift, following = page_of(drift_of(fleet), limit, cursor)
    return DriftPage(drift=drift, next=following)


def judgement_of(fleet: Fleet) -> Judgement:
    """Returns the fleet's stragglers, with the alerts from benchmarks and from fabric runs."""
    with fleet.database.read() as connection:
        judgement = judgements.overall(connection)
        fabric = fabric_alerts.load(connection, fleet.clock())
    alerts = [*(each.alert for each in fabric), *judgement.alerts]
    simulated = judgement.simulated or any(each.trial.simulated for each in fabric)
    return judgement.model_copy(update={"alerts": alerts, "simulated": simulated})


def drift_of(fleet: Fleet) -> list[Drift]:
    """Returns the nodes whose configuration differs from most of their group."""
    with fleet.database.read() as connection:
        return find_drift(nodes.by_configuration(connection))


def cohort_results(fleet: Fleet) -> list[Standing]:
    """Returns the latest analysis of every cohort."""
    with fleet.database.read() as connection:
        return queries.of_fleet(connection)


def node_results(
    fleet: Fleet, name: str, reports: int
) -> tuple[list[tuple[Standing, History]], list[benchmark_runs.Benchmark]]:
    """Returns a node's place in each of its cohorts, and its last so many benchmark reports."""
    with fleet.database.read() as connection:
        results = queries.of_node(connection, name)
        return results, benchmark_runs.of_node(connection, name, reports) if results else []


def with_sweeps(fleet: Fleet, cohorts: Sequence[Standing]) -> list[Standing]:
    """Returns the cohorts whose runs measured several message sizes."""
    with fleet.database.read() as connection:
        return [each for each in cohorts if _is_sweep(connection, each)]


def sweep_of(fleet: Fleet, standing: Standing) -> Sweep:
    """Returns a cohort's usual speed at each message size, and the curves of its slowest nodes."""
    cohort, slowest = standing.cohort, standing.worst_by_node
    named = list(slowest)[:SLOW_CURVES]
    with fleet.database.read() as connection:
        sample = benchmark_runs.latest_in(connection, cohort.id, cohort.workload, SAMPLED_NODES)
        theirs = benchmark_runs.last_of(connection, cohort.id, cohort.workload, named)
    normal = [run for node, run in sample.items() if run.curves and node not in slowest]
    at_size = defaultdict(list)
    for run in normal:  # a node has one say, however many parts it has
        for size in {size for curve in run.curves.values() for size in curve}:
            at_size[size].append(median(c[size] for c in run.curves.values() if size in c))
    sizes = sorted(size for size, figures in at_size.items() if 2 * len(figures) > len(normal))
    return Sweep(
        nodes=len(normal),
        usual=[_usual(size, at_size[size]) for size in sizes[-MOST_SIZES:]],
        slow={
            slowest[node]: dict(sorted(curve.items())[-MOST_SIZES:])
            for node in named
            if node in theirs and (curve := theirs[node].curves.get(slowest[node].component))
        },
    )


def _is_sweep(connection: Connection, standing: Standing) -> bool:
    cohort = standing.cohort
    runs = benchmark_runs.latest_in(connection, cohort.id, cohort.workload, NODES_ASKED)
    return any(run.curves for run in runs.values())


def _usual(size: float, figures: list[float]) -> Usual:
    return Usual(size, *np.quantile(figures, [BAND[0], 0.5, BAND[1]]).tolist())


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
