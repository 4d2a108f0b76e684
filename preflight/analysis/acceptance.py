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
from preflight.analysis.published_floors import floor_for_gpus
from preflight.analysis.stragglers.cohorts import Cohort, median_error
from preflight.analysis.stragglers.robust_statistics import OUTLIER_Z_SCORE, to_loss_pct
from preflight.analysis.stragglers.thresholds import MIN_NODES
from preflight.model import hostlist
from preflight.model.api import FabricRunSummary
from preflight.model.benchmarks import BENCHMARKS
from preflight.model.comparisons import Alert, Comparison, Straggler
from preflight.model.fabric import FABRIC_CHECK, FabricVerdict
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
from preflight.model.units import format_duration, format_number, format_size, to_datetime
from preflight.version import __version__

BURN_IN = "`preflight burn-in LIST`"
FABRIC_TEST = f"{BURN_IN}, or `srun preflight fabric`"
BURN_IN_STEPS = "`preflight bench --level sustained --send` on each node, and `preflight fabric`"
RERUN = f"Run it again: {BURN_IN}."
SHARED_CAUSE = "Check what the nodes share: firmware, BIOS settings, power caps and cooling."
HEATING_METRIC = "gemm.bf16"

PartCounts = Mapping[str, int]  # by metric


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

    def __init__(self, results: BenchmarkResults, min_loss_pct: float) -> None:
        self._results = results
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
        unit = summary.unit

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
                yield [part], remark("failed", message, f"{SHARED_CAUSE} {RERUN}", component=part)

        loss_pct, fleet_median = self._delivery_loss_pct, summary.rest_median
        if loss_pct and fleet_median and (slow := values_below(fleet_median, loss_pct / 2)):
            figures = f"{format_number(summary.median)} against {format_number(fleet_median)}"
            message = (
                f"the delivery is {loss_pct:.0f}% slower than {summary.rest_node_count} other "
                f"nodes ({figures} {unit})"
            )
            yield slow, remark("failed", message, SHARED_CAUSE)
        elif summary.typical and summary.margin_pct and run.is_analysed:
            slow = values_below(summary.typical, summary.margin_pct)
            for part in sorted(slow.keys() - self._stragglers.get(node, {}).keys()):
                seen, typical = format_number(slow[part]), format_number(summary.typical)
                message = f"{seen} against its peers' {typical} {unit}"
                # Among 100,000 values some always dip briefly, and no large delivery would pass.
                if run.at_best[part] >= threshold(summary.typical, summary.margin_pct):
                    message += ", in a run whose faster samples were normal"
                    yield [], remark("warning", message, RERUN, component=part)
                else:
                    message += ", which admission allows but acceptance does not"
                    kind = "failed" if (node, part) in self._slow_twice else "untested"
                    yield [part], remark(kind, message, f"{SHARED_CAUSE} {RERUN}", component=part)

        if not (run.is_analysed and self._results.comparison):
            message = "its latest run has not been compared with its peers yet"
            yield run.speeds, remark("untested", message, "Try again in a few seconds.")
        elif summary.typical is None and summary.floor is None:
            message = "too few peers to compare with, and no published floor"
            remedy = f"Run it on {MIN_NODES} or more nodes of this kind: {BURN_IN}."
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


def _untested(check: str, message: str, remedy: str = BURN_IN) -> AcceptanceRemark:
    return AcceptanceRemark(kind="untested", check=check, message=message, remedy=remedy)


def _count_measured_parts(name: str, results: Iterable[BenchmarkResults]) -> PartCounts:
    parts = defaultdict[str, set[str]](set)
    for result in results:
        parts[result.cohort.metric].update(result.delivered[name].speeds)
    return {metric: len(names) for metric, names in parts.items()}


def _benchmark_gaps(
    name: str, inventory: Inventory, results: Sequence[BenchmarkResults], peer_counts: PartCounts
) -> Iterator[AcceptanceRemark]:
    """Yield a remark for each benchmark that a node lacks, or ran on too few parts.

    `results` are those in which the node has a recent run. `peer_counts` is the most that any
    delivered node with the same GPU model ran.
    """
    if not results:
        yield _untested("benchmarks", "no recent benchmark run")
        return
    counts, expected = _count_measured_parts(name, results), dict(peer_counts)
    for metric, count in _required_counts(len(inventory.gpus)).items():
        expected[metric] = max(expected.get(metric, 0), count)
    for metric, count in sorted(expected.items()):
        if metric not in counts:
            yield _untested(metric, "no recent run of this benchmark")
        elif counts[metric] < count:
            yield _untested(metric, f"ran on {counts[metric]} parts, expected {count}")
    sustained = {result.cohort.metric for result in results if result.cohort.is_sustained}
    if not (HEATING_METRIC in sustained if inventory.gpus else sustained):
        yield _untested("benchmarks", "no sustained benchmark has run")
    yield from _floors_not_run(inventory, {t.cohort.metric for t in results if t.cohort.floor})


class _NodeFabricRun(NamedTuple):
    summary: FabricRunSummary
    rails: set[str]
    why_not_passed: str  # empty if the node passed


class FabricCoverage:
    """The recent fabric runs of a delivery's nodes."""

    def __init__(self, names: Iterable[str]) -> None:
        self._runs: dict[str, list[_NodeFabricRun]] = {name: [] for name in names}

    def add(self, summary: FabricRunSummary, verdict: FabricVerdict) -> None:
        """Add a run, which must be older than all that were added before.

        Runs are many and large, so a node keeps none that a newer run of the same kind covers.
        """
        if not (names := self._runs.keys() & _expand(summary.nodes)):
            return
        rails, passing = {rail.name for rail in verdict.rails}, _expand(verdict.passing)
        for name in names:
            runs = self._runs[name]
            if not any(rails <= run.rails and _is_same_kind(run.summary, summary) for run in runs):
                runs.append(_NodeFabricRun(summary, rails, _why_not_passed(name, verdict, passing)))

    def evaluate(
        self, name: str, inventory: Inventory, is_simulated: bool
    ) -> tuple[list[FabricRunSummary], list[str], list[AcceptanceRemark]]:
        """Return the runs that count for a node, the rails that passed, and what is untested.

        The newest run that tested a rail decides whether it passed.
        """
        used_runs: list[FabricRunSummary] = []
        rail_passed: dict[str, bool] = {}
        gap, why_no_run = "", "no recent fabric run"
        for summary, rails, why_not_passed in self._runs[name]:
            if summary.simulated and not is_simulated:
                continue
            if summary.backend == "gloo" and inventory.gpus:
                why_no_run = "its fabric runs used gloo, which tests neither RDMA nor the GPUs"
                continue
            if new_rails := rails - rail_passed.keys():
                used_runs.append(summary)
                rail_passed |= dict.fromkeys(new_rails, not why_not_passed)
                gap = gap or why_not_passed
        passed = sorted(rail for rail, has_passed in rail_passed.items() if has_passed)
        # A node may have more NICs than rails, for storage, but seldom more rails than GPUs.
        expected = min(len(inventory.nics), len(inventory.gpus))
        if not rail_passed:
            gap = why_no_run
        elif not gap and len(passed) < expected:
            gap = f"tested on {len(passed)} rails, expected {expected}"
        remedy = f"{FABRIC_TEST} on it together with healthy nodes"
        return used_runs, passed, [_untested(FABRIC_CHECK, gap, remedy)] if gap else []


def _required_counts(gpus: int) -> PartCounts:
    """Return on how many parts acceptance needs each metric. A collective needs two GPUs."""
    return {
        metric: 1 if spec.is_collective else gpus
        for spec in BENCHMARKS.values()
        if spec.needed_for_acceptance and gpus >= (2 if spec.is_collective else 1)
        for metric in spec.metrics
    }


def _floors_not_run(inventory: Inventory, compared: set[str]) -> Iterator[AcceptanceRemark]:
    """Yield a remark for each of the node's floors whose metric is not in `compared`."""
    for spec in BENCHMARKS.values():
        floor = spec.floor
        if floor and len(inventory.gpus) == floor.gpus and floor_for_gpus(floor, inventory.gpus):
            workload = f"{spec.rccl_program} at {format_size(floor.size)}"
            message = f"the workload of the published floor was not run ({workload})"
            remedy = f"Install rccl-tests on the node, then run {BURN_IN}"
            for metric in sorted(spec.metrics.keys() - compared):
                yield _untested(metric, message, remedy)


def _is_same_kind(one: FabricRunSummary, other: FabricRunSummary) -> bool:
    return (one.backend, one.simulated) == (other.backend, other.simulated)


def _why_not_passed(name: str, verdict: FabricVerdict, passing: set[str]) -> str:
    if any(fallback.node == name for fallback in verdict.fallbacks):
        return "its fabric run fell back to TCP"
    if name in passing:
        return ""
    reason = verdict.why_untested.get(name, "it was slow, or the result was inconclusive")
    return f"it did not pass its fabric run: {reason}"


def _expand(nodes: str) -> set[str]:
    return set(hostlist.expand(nodes)) if nodes else set()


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
    fabric: FabricCoverage
    fabric_alerts: Sequence[Alert]
    time: float
    max_age: float
    has_slurm: bool = True  # which `preflight burn-in` needs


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
        self.evaluators = [_BenchmarkEvaluator(result, min_loss_pct) for result in delivery.results]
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
        fabric_runs, rails, fabric_gaps = fabric.evaluate(name, inventory, node.simulated)
        runs = self._runs(name, remarks)
        if node.last_report_at is not None:  # otherwise one remark already says so
            if not (node.checks_passed and node.inventory):
                remedy = "Run `preflight agent` on the node."
                remarks.append(_untested("checks", "its hardware was not checked", remedy))
            recent, peer_counts = self._recent_results(name), self._peer_counts[_gpu_models(node)]
            remarks += _benchmark_gaps(name, inventory, recent, peer_counts)
            remarks += fabric_gaps
            self.evidence_times.append(node.last_report_at)
        self.evidence_times += (run.received.timestamp() for run in fabric_runs)
        if not self._delivery.has_slurm:
            remarks = list(map(_without_slurm, remarks))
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
                remarks.append(_untested(result.cohort.metric, message))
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
        remedy = f"Fix the cause, then run {BURN_IN}"
        for a in alerts:
            remark = AcceptanceRemark(kind=kind, check=a.metric, message=a.message, remedy=remedy)
            for name in _expand(a.nodes):
                self._alerts[name].append(remark)


def _without_slurm(remark: AcceptanceRemark) -> AcceptanceRemark:
    remedy = remark.remedy.replace(FABRIC_TEST, "`preflight fabric`")
    return remark.with_changes(remedy=remedy.replace(BURN_IN, BURN_IN_STEPS))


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
