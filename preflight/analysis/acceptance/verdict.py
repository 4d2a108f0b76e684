"""Combines the checks, benchmarks and fabric runs of a delivery into a verdict on each node."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from preflight.analysis.acceptance import coverage
from preflight.analysis.acceptance.speeds import BenchmarkEvaluator, BenchmarkResults
from preflight.analysis.drift import find_drift
from preflight.model import hostlist
from preflight.model.comparisons import Alert
from preflight.model.questions.acceptance import (
    Acceptance,
    AcceptanceBenchmark,
    AcceptanceFault,
    AcceptanceNode,
    AcceptanceOutcome,
    AcceptanceRemark,
    AcceptanceRun,
    RemarkKind,
)
from preflight.model.questions.common import build_basis, format_node_list
from preflight.model.report import Inventory
from preflight.model.units import format_duration, to_datetime
from preflight.version import __version__


@dataclass(frozen=True)
class DeliveredNode:
    """What is known about a delivered node, apart from its benchmarks and fabric runs."""

    inventory: Inventory | None
    last_report_at: float | None
    simulated: bool
    checks_passed: int
    remarks: Sequence[AcceptanceRemark]
    faults: Sequence[AcceptanceFault]


@dataclass(frozen=True)
class Delivery:
    """Everything that the acceptance of a set of nodes is decided from."""

    nodes: Mapping[str, DeliveredNode]
    results: Sequence[BenchmarkResults]
    fabric: coverage.FabricCoverage
    fabric_alerts: Sequence[Alert]
    time: float
    max_age: float


def evaluate_delivery(
    delivery: Delivery, min_loss_pct: float, give_way: Callable[[], None] = lambda: None
) -> Acceptance:
    """Evaluate every node, and return the acceptance report.

    `give_way` is called before each node, so that a server can pause for more urgent work.
    """
    node_evaluator, nodes = _NodeEvaluator(delivery, min_loss_pct), []
    for name in delivery.nodes:
        give_way()
        nodes.append(node_evaluator.evaluate(name))
    verdicts = {node.verdict for node in nodes}
    benchmarks = [evaluator.summary for evaluator in node_evaluator.evaluators]
    simulated = any(node.simulated for node in nodes)
    basis = build_basis(node_evaluator.evidence_times, _not_covered(nodes, benchmarks), simulated)
    return Acceptance(
        verdict=_outcome("failed" in verdicts, "incomplete" in verdicts),
        time=to_datetime(delivery.time),
        version=__version__,
        hostlist=hostlist.fold(delivery.nodes),
        max_age=delivery.max_age,
        benchmarks=benchmarks,
        nodes=nodes,
        drift=find_drift(([node.name], node.inventory) for node in nodes if node.inventory),
        basis=basis,
    )


class _NodeEvaluator:
    """Evaluates a delivery's nodes one by one, and collects the times of the evidence used."""

    def __init__(self, delivery: Delivery, min_loss_pct: float) -> None:
        self._delivery, self.evidence_times = delivery, list[float]()
        self.evaluators = [BenchmarkEvaluator(result, min_loss_pct) for result in delivery.results]
        self._alerts = defaultdict[str, list[AcceptanceRemark]](list)
        self._add_alerts("untested", delivery.fabric_alerts)
        for result in delivery.results:
            self._add_alerts("warning", result.alerts)
        # For each set of GPU models: the most parts on which any node measured each metric.
        self._peer_counts = defaultdict[object, dict[str, int]](dict)
        for name, node in delivery.nodes.items():
            counts = self._peer_counts[_gpu_models(node)]
            measured = coverage.count_measured_parts(name, self._recent_results(name))
            for metric, count in measured.items():
                counts[metric] = max(count, counts.get(metric, 0))

    def evaluate(self, name: str) -> AcceptanceNode:
        """Return one node's entry in the report."""
        node, fabric = self._delivery.nodes[name], self._delivery.fabric
        inventory, remarks = node.inventory or Inventory(), [*node.remarks, *self._alerts[name]]
        fabric_runs, rails, fabric_gaps = fabric.evaluate(name, inventory, node.simulated)
        runs = self._runs(name, remarks)
        if node.last_report_at is not None:  # otherwise one remark already says so
            if not (node.checks_passed and node.inventory):
                remedy = "Run `preflight agent` on the node."
                remarks.append(coverage.untested("checks", "its hardware was not checked", remedy))
            peer_counts = self._peer_counts[_gpu_models(node)]
            recent = self._recent_results(name)
            remarks += coverage.benchmark_gaps(name, inventory, recent, peer_counts)
            remarks += fabric_gaps
            self.evidence_times.append(node.last_report_at)
        self.evidence_times += (run.received.timestamp() for run in fabric_runs)
        kinds = {remark.kind for remark in remarks}
        return AcceptanceNode(
            name=name,
            verdict=_outcome("failed" in kinds, "untested" in kinds),
            simulated=node.simulated,
            last_report=None if node.last_report_at is None else to_datetime(node.last_report_at),
            inventory=node.inventory,
            checks_passed=node.checks_passed,
            rails_passed=rails,
            runs=runs,
            remarks=list(dict.fromkeys(remarks)),
            faults=list(node.faults),
        )

    def _runs(self, name: str, remarks: list[AcceptanceRemark]) -> list[AcceptanceRun]:
        """Return a node's benchmark runs, and append the remarks on them to `remarks`."""
        runs = []
        for index, result in enumerate(self._delivery.results):
            if not (run := result.delivered.get(name)):
                continue
            unpassed, run_remarks = self.evaluators[index].evaluate(name)
            remarks += run_remarks
            if self._is_old(run.at):
                unpassed = {part: unpassed.get(part, "incomplete") for part in run.speeds}
                message = f"its last run is more than {format_duration(self._delivery.max_age)} old"
                remarks.append(coverage.untested(result.cohort.metric, message))
            self.evidence_times.append(run.at)
            time, value = to_datetime(run.at), result.cohort.value
            values = {part: float(f"{value(speed):.6g}") for part, speed in run.speeds.items()}
            runs.append(AcceptanceRun(benchmark=index, time=time, values=values, unpassed=unpassed))
        return runs

    def _recent_results(self, name: str) -> list[BenchmarkResults]:
        theirs = (result for result in self._delivery.results if name in result.delivered)
        return [result for result in theirs if not self._is_old(result.delivered[name].at)]

    def _is_old(self, time: float) -> bool:
        return self._delivery.time - time > self._delivery.max_age

    def _add_alerts(self, kind: RemarkKind, alerts: Iterable[Alert]) -> None:
        for alert in alerts:
            remedy = f"Fix the cause, then run {coverage.BURN_IN}"
            remark = AcceptanceRemark(
                kind=kind, check=alert.metric, message=alert.message, remedy=remedy
            )
            for name in hostlist.expand(alert.nodes) if alert.nodes else ():
                self._alerts[name].append(remark)


def _gpu_models(node: DeliveredNode) -> frozenset[str | None]:
    return frozenset(gpu.model for gpu in node.inventory.gpus) if node.inventory else frozenset()


def _outcome(has_failed: bool, has_gaps: bool) -> AcceptanceOutcome:
    if has_failed:
        return "failed"
    return "incomplete" if has_gaps else "passed"


def _not_covered(
    nodes: Sequence[AcceptanceNode], benchmarks: Sequence[AcceptanceBenchmark]
) -> Iterator[str]:
    """Yield what no test of these nodes would show, and so does not hold up the verdict."""
    with_floor = {b.metric for b in benchmarks if b.floor is not None}
    if without_floor := sorted({b.metric for b in benchmarks} - with_floor):
        yield (
            f"A published floor for {', '.join(without_floor)}. None applies to these workloads, "
            "so they are compared only with peers."
        )
    if without_fleet := sorted({b.metric for b in benchmarks if b.rest_median is None}):
        yield (
            f"A comparison with other nodes in {', '.join(without_fleet)}. Too few ran the same "
            "workloads, so only a floor could show that the whole delivery is slow."
        )
    if without_serials := [n.name for n in nodes if n.inventory and _lacks_serials(n.inventory)]:
        yield f"The serial numbers of some GPUs or NICs, on {format_node_list(without_serials)}."
    yield "Storage speed, power supplies, and whether this is the hardware that was ordered."


def _lacks_serials(inventory: Inventory) -> bool:
    serials = [gpu.serial for gpu in inventory.gpus] + [nic.serial for nic in inventory.nics]
    return not all(serials)
