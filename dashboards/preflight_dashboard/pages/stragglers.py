"""The Stragglers page: the slow nodes, and each benchmark's distribution across the fleet."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fastapi import Response

from preflight.model import hostlist
from preflight.model.comparisons import Straggler
from preflight_dashboard import charts
from preflight_dashboard.charts import Figure, Mark
from preflight_dashboard.rendering import Offset, PageRouter, paginate, query_string, render
from preflight_dashboard.session import TheViewer
from preflight_server.features import comparisons
from preflight_server.features.comparisons import CohortResult

NODES_PER_PAGE = 15
COHORTS_PER_PAGE = 18
MAX_NODES_PER_CARD = 8
MAX_ALERTS = 20
MAX_UNCOUNTED_PER_NODE = 4

router = PageRouter("Health")


class SlowNode(NamedTuple):
    """A node's worst result, and the cohort that it is in."""

    worst: Straggler
    cohort: str
    more_parts: int  # how many other parts are slow in the same cohort
    other_metrics: list[str]
    is_only_below_baseline: bool  # so `rebaseline` would clear it


class CohortCard(NamedTuple):
    """One cohort's histogram, with its slowest nodes."""

    result: CohortResult
    slowest: list[Straggler]  # the worst part of each of the slowest nodes
    more_slow: int
    figure: Figure


@router.page("/stragglers", "Stragglers", order=20)
def stragglers_page(
    viewer: TheViewer, slow: Offset = 0, metrics: Offset = 0, runs: Offset = 0, curve: str = ""
) -> Response:
    """Show the stragglers. `curve` is a cohort, and the other parameters are offsets in lists."""
    results = sorted(comparisons.load_cohort_results(viewer.fleet), key=_cohort_order)
    compared = paginate(list(filter(_has_enough_peers, results)), metrics, COHORTS_PER_PAGE)
    uncompared = [result for result in results if not _has_enough_peers(result)]
    shown = [*compared.rows, *uncompared[:COHORTS_PER_PAGE]]
    sweep_cohorts = comparisons.cohorts_with_sweeps(viewer.fleet, shown)
    # The cohort that `curve` names, or else the first.
    chosen = min(sweep_cohorts, key=lambda result: result.cohort.id != curve, default=None)
    sweep = comparisons.load_sweep(viewer.fleet, chosen) if chosen else None
    alerts = comparisons.load_fabric_alerts(viewer.fleet)
    alerts += [alert for result in results for alert in result.alerts]
    left_out = comparisons.load_left_out(viewer.fleet)
    uncounted = paginate(left_out.uncounted, runs, NODES_PER_PAGE)
    query = {"slow": slow, "metrics": metrics, "runs": runs, "curve": curve}
    return render(
        viewer,
        "stragglers.html",
        slow=paginate(_slow_nodes(results), slow, NODES_PER_PAGE),
        alerts=alerts[:MAX_ALERTS],
        more_alerts=len(alerts[MAX_ALERTS:]),
        fabric_nodes=hostlist.fold(left_out.fabric),
        uncounted=uncounted,
        uncounted_results=[
            comparisons.load_uncounted_results(viewer.fleet, name) for name in uncounted.rows
        ],
        max_per_node=MAX_UNCOUNTED_PER_NODE,
        compared=compared,
        cards=[_cohort_card(result) for result in compared.rows],
        uncompared=uncompared[:COHORTS_PER_PAGE],
        more_uncompared=len(uncompared[COHORTS_PER_PAGE:]),
        sweep_cohorts=sweep_cohorts,
        sweep_result=chosen,
        sweep=sweep,
        curves=chosen and sweep and charts.curves(chosen, sweep),
        link=lambda changes: query_string(query | changes),
    )


def _has_enough_peers(result: CohortResult) -> bool:
    return result.comparison.margin_pct is not None


def _cohort_order(result: CohortResult) -> tuple[bool, bool, str, int, str]:
    """Return a sort key that does not change with every report, so charts keep their places."""
    cohort, nodes = result.cohort, result.comparison.nodes
    return not result.stragglers, not result.alerts, cohort.metric, -nodes, cohort.id


def _straggler_order(straggler: Straggler) -> tuple[bool, float, str]:
    return not straggler.blocks, -straggler.loss_pct, straggler.node


def _slow_nodes(results: Sequence[CohortResult]) -> list[SlowNode]:
    by_node = defaultdict(list)
    for result in results:
        for straggler in result.stragglers:
            by_node[straggler.node].append((straggler, result.cohort.id))
    nodes = []
    for entries in by_node.values():
        worst, worst_cohort = min(entries, key=lambda entry: _straggler_order(entry[0]))
        more_parts = sum(cohort == worst_cohort for _, cohort in entries) - 1
        other_metrics = sorted({straggler.metric for straggler, _ in entries} - {worst.metric})
        by_baseline = all(straggler.reference == "history" for straggler, _ in entries)
        nodes.append(SlowNode(worst, worst_cohort, more_parts, other_metrics, by_baseline))
    return sorted(nodes, key=lambda node: _straggler_order(node.worst))


def _cohort_card(result: CohortResult) -> CohortCard:
    worst = result.worst_by_node
    slowest = list(worst.values())[:MAX_NODES_PER_CARD]
    marks = [Mark(straggler.node, straggler.value, straggler) for straggler in slowest]
    return CohortCard(result, slowest, len(worst) - len(slowest), charts.histogram(result, marks))
