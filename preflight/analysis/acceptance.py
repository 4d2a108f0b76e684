"""Evaluates a delivery of nodes for acceptance, by the rules in docs/reference/jobs.md.

A node fails on its checks, or on a benchmark that is under its floor or behind its peers or the
rest of the fleet. It is incomplete while any part, benchmark or rail is untested.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from preflight.analysis.drift import find_drift
from preflight.analysis.fabric.coverage import FabricCoverage
from preflight.analysis.published_floors import floor_for_gpus
from preflight.analysis.stragglers.cohorts import Cohort, median_error
from preflight.analysis.stragglers.robust_statistics import OUTLIER_Z_SCORE, to_loss_pct
from preflight.analysis.stragglers.thresholds import MIN_NODES
from preflight.model import hostlist
from preflight.model.benchmarks import BENCHMARKS
from preflight.model.comparisons import Alert, Comparison, Slowdown, Straggler
from preflight.model.fabric import FABRIC_CHECK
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
from preflight.model.units import (
    format_count,
    format_duration,
    format_number,
    format_size,
    to_datetime,
)
from preflight.version import __version__

SHARED_CAUSE = "Check what the nodes share: firmware, BIOS settings, power caps and cooling."
HEATING_METRIC = "gemm.bf16"

PartCounts = Mapping[str, int]  # by metric


class Remedies(NamedTuple):
    """The commands that test delivered nodes under one scheduler. LIST stands for the nodes."""

    all_tests: str
    fabric_test: str
    with_peers: str  # benchmarks them and {count} other nodes

    @property
    def rerun(self) -> str:
        """The remedy for a result that a second run would settle."""
        return f"Run it again: {self.all_tests}."


SLURM_REMEDIES = Remedies(
    all_tests="`preflight burn-in LIST`",
    fabric_test="`preflight burn-in LIST`, or `srun preflight fabric` on it with healthy nodes",
    with_peers="`preflight burn-in LIST --partners {count}`",
)
KUBERNETES_REMEDIES = Remedies(
    all_tests="`preflight bench --level sustained --send` on each node, and `preflight fabric`",
    fabric_test="`preflight fabric` on it together with healthy nodes",
    with_peers="`preflight bench --level sustained --send` on each node, and on {count} more",
)


class DeliveredRun(NamedTuple):
    """One delivered node's latest run of one benchmark."""

    at: float  # of its oldest part, by the wall clock
    speeds: Mapping[str, float]  # by part; logarithms, as in the straggler analysis
    at_best: Mapping[str, float]  # the same, for a fast sample of each part
    is_analysed: bool  # the straggler analysis has seen this run


@dataclass(frozen=True)
class BenchmarkResults:
    """The results of one benchmark, on the delivery and on the rest of the fleet."""

    cohort: Cohort
    comparison: Comparison | None  # None until the cohort has been analysed
    delivered: Mapping[str, DeliveredRun]
    fleet_speeds: Sequence[float]  # the median speed of each node outside the delivery
    stragglers: Collection[Straggler] = ()
    alerts: Collection[Alert] = ()


class _BenchmarkEvaluator:
    """Summarises one benchmark of a delivery, and evaluates each node's run of it."""

    def __init__(self, results: BenchmarkResults, min_loss_pct: float, remedies: Remedies) -> None:
        self._results, self._remedies = results, remedies
        cohort, comparison, fleet_speeds = results.cohort, results.comparison, results.fleet_speeds
        runs = results.delivered.values()
        node_speeds = [median(run.speeds.values()) for run in runs]
        self._delivery_loss_pct = _delivery_loss_pct(node_speeds, fleet_speeds, min_loss_pct)
        self._stragglers: dict[str, dict[str, AcceptanceOutcome]] = {}
        self._slow_twice = set[tuple[str, str]]()  # nodes and parts, where no version explains it
        for straggler in results.stragglers:
            # One that is only degraded is held to the stricter comparisons in `_remarks`.
            if straggler.blocks or not straggler.confirmed:
                outcome: AcceptanceOutcome = "failed" if straggler.blocks else "incomplete"
                self._stragglers.setdefault(straggler.node, {})[straggler.component] = outcome
            elif not straggler.version:
                self._slow_twice.add((straggler.node, straggler.component))
        margin_pct = comparison.margin_pct if comparison else None
        has_fleet = len(fleet_speeds) >= MIN_NODES
        self.summary = AcceptanceBenchmark(
            metric=cohort.metric,
            workload=cohort.description,
            unit=cohort.unit,
            better=cohort.better,
            node_count=len(node_speeds),
            median=cohort.value(median(node_speeds)),
            slowest=cohort.value(min(min(run.speeds.values()) for run in runs)),
            floor=cohort.floor,
            typical=comparison.typical if comparison and margin_pct is not None else None,
            margin_pct=margin_pct,
            rest_node_count=len(fleet_speeds),
            rest_median=cohort.value(median(fleet_speeds)) if has_fleet else None,
            simulated=cohort.simulated,
        )

    @property
    def has_no_reference(self) -> bool:
        """Whether there are neither peers nor a floor to compare a result with."""
        return self.summary.typical is None and self.summary.floor is None

    def evaluate(self, node: str) -> tuple[dict[str, AcceptanceOutcome], list[AcceptanceRemark]]:
        """Return the node's parts that did not pass, and the remarks on its run.

        A straggler gets no remark here, since it is already one of its node's problems.
        """
        unpassed, remarks = dict(self._stragglers.get(node, {})), []
        for parts, remark in self._remarks(node):
            remarks.append(remark)
            for part in parts:
                if unpassed.get(part) != "failed":
                    unpassed[part] = "failed" if remark.kind == "failed" else "incomplete"
        return unpassed, remarks

    def _remarks(self, node: str) -> Iterator[tuple[Collection[str], AcceptanceRemark]]:
        """Yield each remark on a node's run, with the parts that it keeps from passing."""
        summary, cohort, run = self.summary, self._results.cohort, self._results.delivered[node]
        unit, rerun = summary.unit, self._remedies.rerun

        def remark(kind: str, message: str, remedy: str, **component: str) -> AcceptanceRemark:
            fields = {"kind": kind, "check": summary.metric, "message": message, "remedy": remedy}
            return AcceptanceRemark.model_validate(fields | component)

        def threshold(reference: float, margin_pct: float) -> float:
            return cohort.speed(reference) + math.log1p(-margin_pct / 100)

        def values_below(reference: float, margin_pct: float = 0) -> dict[str, float]:
            lowest = threshold(reference, margin_pct)
            return {part: cohort.value(s) for part, s in run.speeds.items() if s < lowest}

        if summary.floor:  # for a buyer, one run under the floor is enough
            for part, value in values_below(summary.floor).items():
                seen = f"{format_number(value, 5)} {unit}"
                message = f"{seen} is below the published floor of {summary.floor:g}"
                yield [part], remark("failed", message, f"{SHARED_CAUSE} {rerun}", component=part)

        loss_pct, fleet_median = self._delivery_loss_pct, summary.rest_median
        if loss_pct and fleet_median and (slow := values_below(fleet_median, loss_pct / 2)):
            figures = f"{format_number(summary.median)} against {format_number(fleet_median)}"
            slowdown = Slowdown.of(summary.metric, unit, summary.median, fleet_median, loss_pct)
            others = format_count(summary.rest_node_count, "other node")
            message = f"the delivery {slowdown.predicate(others)} ({figures} {unit})"
            yield slow, remark("failed", message, SHARED_CAUSE)
        elif summary.typical and summary.margin_pct and run.is_analysed:
            slow = values_below(summary.typical, summary.margin_pct)
            for part in sorted(slow.keys() - self._stragglers.get(node, {}).keys()):
                seen, typical = format_number(slow[part]), format_number(summary.typical)
                message = f"{seen} against its peers' {typical} {unit}"
                # Among 100,000 values some always dip briefly, and no large delivery would pass.
                if run.at_best[part] >= threshold(summary.typical, summary.margin_pct):
                    message += ", in a run whose faster samples were normal"
                    yield [], remark("warning", message, rerun, component=part)
                else:
                    message += ", which admission allows but acceptance does not"
                    kind = "failed" if (node, part) in self._slow_twice else "untested"
                    yield [part], remark(kind, message, f"{SHARED_CAUSE} {rerun}", component=part)

        if not (run.is_analysed and self._results.comparison):
            message = "its latest run has not been compared with its peers yet"
            yield run.speeds, remark("untested", message, "Try again in a few seconds.")
        elif self.has_no_reference:
            message = "too few peers to compare with, and no published floor"
            missing = max(MIN_NODES - summary.node_count, 1)
            remedy = (
                f"A comparison needs {MIN_NODES} nodes with the same hardware. With "
                f"{missing} more idle, run {self._remedies.with_peers.format(count=missing)}."
            )
            yield run.speeds, remark("untested", message, remedy)


def _delivery_loss_pct(
    delivered: Sequence[float], fleet: Sequence[float], min_loss_pct: float
) -> float | None:
    """Return how much slower the delivery is than the fleet, if the difference is significant.

    A delivery that outnumbers the fleet sets the typical speed, so none of it would be a straggler.
    """
    if min(len(delivered), len(fleet)) < MIN_NODES:
        return None
    delivered_median, fleet_median = median(delivered), median(fleet)
    shortfall = fleet_median - delivered_median
    error = math.hypot(median_error(delivered, delivered_median), median_error(fleet, fleet_median))
    if shortfall > OUTLIER_Z_SCORE * error and to_loss_pct(shortfall) >= min_loss_pct:
        return to_loss_pct(shortfall)
    return None


def _untested(check: str, message: str, remedy: str) -> AcceptanceRemark:
    return AcceptanceRemark(kind="untested", check=check, message=message, remedy=remedy)


def _count_measured_parts(name: str, results: Iterable[BenchmarkResults]) -> PartCounts:
    parts = defaultdict[str, set[str]](set)
    for result in results:
        parts[result.cohort.metric].update(result.delivered[name].speeds)
    return {metric: len(names) for metric, names in parts.items()}


def _benchmark_gaps(
    name: str,
    inventory: Inventory,
    results: Sequence[BenchmarkResults],
    peer_counts: PartCounts,
    remedy: str,
) -> Iterator[AcceptanceRemark]:
    """Yield a remark for each benchmark that a node lacks, or ran on too few parts.

    `results` are those in which the node has a recent run. `peer_counts` is the most that any
    delivered node with the same GPU model ran.
    """
    if not results:
        yield _untested("benchmarks", "no recent benchmark run", remedy)
        return
    counts, expected = _count_measured_parts(name, results), dict(peer_counts)
    for metric, count in _required_counts(len(inventory.gpus)).items():
        expected[metric] = max(expected.get(metric, 0), count)
    for metric, count in sorted(expected.items()):
        if metric not in counts:
            yield _untested(metric, "no recent run of this benchmark", remedy)
        elif counts[metric] < count:
            yield _untested(metric, f"ran on {counts[metric]} parts, expected {count}", remedy)
    sustained = {result.cohort.metric for result in results if result.cohort.is_sustained}
    if not (HEATING_METRIC in sustained if inventory.gpus else sustained):
        yield _untested("benchmarks", "no sustained benchmark has run", remedy)
    with_floor = {result.cohort.metric for result in results if result.cohort.floor}
    yield from _floors_not_run(inventory, with_floor, remedy)


def _required_counts(gpus: int) -> PartCounts:
    """Return on how many parts acceptance needs each metric. A collective needs two GPUs."""
    return {
        metric: 1 if spec.is_collective else gpus
        for spec in BENCHMARKS.values()
        if spec.needed_for_acceptance and gpus >= (2 if spec.is_collective else 1)
        for metric in spec.metrics
    }


def _floors_not_run(
    inventory: Inventory, compared: set[str], tests: str
) -> Iterator[AcceptanceRemark]:
    """Yield a remark for each of the node's floors whose metric is not in `compared`."""
    for spec in BENCHMARKS.values():
        floor = spec.floor
        if floor and len(inventory.gpus) == floor.gpus and floor_for_gpus(floor, inventory.gpus):
            workload = f"{spec.rccl_program} at {format_size(floor.size)}"
            message = f"the workload of the published floor was not run ({workload})"
            remedy = f"Install rccl-tests on the node, then run {tests}"
            for metric in sorted(spec.metrics.keys() - compared):
                yield _untested(metric, message, remedy)


@dataclass(frozen=True)
class DeliveredNode:
    """What is known about a delivered node, apart from its benchmarks and fabric runs."""

    inventory: Inventory | None
    last_report_at: float | None
    simulated: bool
    checks_passed: int
    remarks: Sequence[AcceptanceRemark]
    faults: Sequence[AcceptanceFault]
    faulty_devices: Collection[str]  # the parts that fail a check now


@dataclass(frozen=True)
class Delivery:
    """Everything that the acceptance of a set of nodes is decided from."""

    nodes: Mapping[str, DeliveredNode]
    results: Sequence[BenchmarkResults]
    fabric: FabricCoverage
    fabric_alerts: Sequence[Alert]
    time: float
    max_age: float
    remedies: Remedies


def evaluate_delivery(delivery: Delivery, min_loss_pct: float) -> Acceptance:
    """Evaluate every node, and return the acceptance report."""
    node_evaluator = _NodeEvaluator(delivery, min_loss_pct)
    nodes = [node_evaluator.evaluate(name) for name in delivery.nodes]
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
        self._remedies = remedies = delivery.remedies
        self.evaluators = [_BenchmarkEvaluator(r, min_loss_pct, remedies) for r in delivery.results]
        self._alerts = defaultdict[str, list[AcceptanceRemark]](list)
        self._add_alerts("untested", delivery.fabric_alerts)
        for result in delivery.results:
            self._add_alerts("warning", result.alerts)
        # For each set of GPU models: the most parts on which any node measured each metric.
        self._peer_counts = defaultdict[object, dict[str, int]](dict)
        for name, node in delivery.nodes.items():
            counts = self._peer_counts[_gpu_models(node)]
            measured = _count_measured_parts(name, self._recent_results(name))
            for metric, count in measured.items():
                counts[metric] = max(count, counts.get(metric, 0))

    def evaluate(self, name: str) -> AcceptanceNode:
        """Return the node's outcome, with a remark for each failure and each gap in its tests."""
        node, fabric = self._delivery.nodes[name], self._delivery.fabric
        inventory, remarks = node.inventory or Inventory(), [*node.remarks, *self._alerts[name]]
        fabric_runs, rails, fabric_gap = fabric.evaluate(name, inventory, node.simulated)
        runs = self._runs(name, remarks)
        if node.last_report_at is not None:  # otherwise one remark already says so
            if not (node.checks_passed and node.inventory):
                remedy = "Run `preflight agent` on the node."
                remarks.append(_untested("checks", "its hardware was not checked", remedy))
            recent, peer_counts = self._recent_results(name), self._peer_counts[_gpu_models(node)]
            remarks += _benchmark_gaps(
                name, inventory, recent, peer_counts, self._remedies.all_tests
            )
            if fabric_gap:
                remarks.append(_untested(FABRIC_CHECK, fabric_gap, self._remedies.fabric_test))
            self.evidence_times.append(node.last_report_at)
        self.evidence_times += (run.measured_at.timestamp() for run in fabric_runs)
        kinds = {remark.kind for remark in remarks}
        return AcceptanceNode(
            name=name,
            verdict=_outcome("failed" in kinds, "untested" in kinds),
            simulated=node.simulated,
            last_report=None if node.last_report_at is None else to_datetime(node.last_report_at),
            inventory=node.inventory,
            checks_passed=node.checks_passed,
            # A rail of several NICs is named after them all.
            rails_passed=[r for r in rails if set(r.split("+")).isdisjoint(node.faulty_devices)],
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
            is_unusable = self._is_old(run.at) or self.evaluators[index].has_no_reference
            if is_unusable and self._has_later_sustained_run(name, result):
                continue  # no burn-in would repeat it, so it would keep the node incomplete
            unpassed, run_remarks = self.evaluators[index].evaluate(name)
            remarks += run_remarks
            if self._is_old(run.at):
                unpassed = {part: unpassed.get(part, "incomplete") for part in run.speeds}
                message = f"its last run is more than {format_duration(self._delivery.max_age)} old"
                remarks.append(_untested(result.cohort.metric, message, self._remedies.all_tests))
            self.evidence_times.append(run.at)
            time, value = to_datetime(run.at), result.cohort.value
            values = {part: float(f"{value(speed):.6g}") for part, speed in run.speeds.items()}
            runs.append(AcceptanceRun(benchmark=index, time=time, values=values, unpassed=unpassed))
        return runs

    def _has_later_sustained_run(self, name: str, result: BenchmarkResults) -> bool:
        return any(
            other.cohort.metric == result.cohort.metric
            and other.cohort.is_sustained
            and other.delivered[name].at > result.delivered[name].at
            for other in self._recent_results(name)
        )

    def _recent_results(self, name: str) -> list[BenchmarkResults]:
        theirs = (result for result in self._delivery.results if name in result.delivered)
        return [result for result in theirs if not self._is_old(result.delivered[name].at)]

    def _is_old(self, time: float) -> bool:
        return self._delivery.time - time > self._delivery.max_age

    def _add_alerts(self, kind: RemarkKind, alerts: Iterable[Alert]) -> None:
        remedy = f"Fix the cause, then run {self._remedies.all_tests}"
        for a in alerts:
            remark = AcceptanceRemark(kind=kind, check=a.metric, message=a.message, remedy=remedy)
            for name in a.names:
                self._alerts[name].append(remark)


def _gpu_models(node: DeliveredNode) -> frozenset[str | None]:
    return frozenset(gpu.model for gpu in node.inventory.gpus) if node.inventory else frozenset()


def _outcome(has_failed: bool, has_gaps: bool) -> AcceptanceOutcome:
    return "failed" if has_failed else "incomplete" if has_gaps else "passed"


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
