"""Puts all that is known of a delivery together, node by node."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from preflight.analysis.acceptance import coverage
from preflight.analysis.acceptance.speeds import Judge, Trial
from preflight.analysis.drift import find_drift
from preflight.model import hostlist
from preflight.model.comparisons import Alert
from preflight.model.questions.acceptance import (
    Acceptance,
    AcceptanceBenchmark,
    AcceptanceFault,
    AcceptanceNode,
    AcceptanceRemark,
    AcceptanceRun,
    Outcome,
    RemarkKind,
)
from preflight.model.questions.basis import basis_of, listed
from preflight.model.report import Inventory
from preflight.model.units import duration, moment
from preflight.version import __version__


@dataclass(frozen=True)
class Delivered:
    """A node, apart from its speeds and its fabric runs."""

    inventory: Inventory | None
    last_report_at: float | None
    simulated: bool
    checks_passed: int
    remarks: Sequence[AcceptanceRemark]
    faults: Sequence[AcceptanceFault]


@dataclass(frozen=True)
class Delivery:
    nodes: Mapping[str, Delivered]
    trials: Sequence[Trial]
    fabric: coverage.FabricCoverage  # by the recent runs
    fabric_alerts: Sequence[Alert]
    time: float
    max_age: float


def judge_delivery(
    delivery: Delivery, min_loss_pct: float, give_way: Callable[[], None] = lambda: None
) -> Acceptance:
    assessor, nodes = _Assessor(delivery, min_loss_pct), []
    for name in delivery.nodes:
        give_way()
        nodes.append(assessor.node(name))
    verdicts = {node.verdict for node in nodes}
    benchmarks = [judge.benchmark for judge in assessor.judges]
    simulated = any(node.simulated for node in nodes)
    return Acceptance(
        verdict=_outcome("failed" in verdicts, "incomplete" in verdicts),
        time=moment(delivery.time),
        version=__version__,
        hostlist=hostlist.fold(delivery.nodes),
        max_age=delivery.max_age,
        benchmarks=benchmarks,
        nodes=nodes,
        drift=find_drift(([node.name], node.inventory) for node in nodes if node.inventory),
        basis=basis_of(assessor.times, _unseen(nodes, benchmarks), simulated),
    )


class _Assessor:
    def __init__(self, delivery: Delivery, min_loss_pct: float) -> None:
        self._delivery, self.times = delivery, list[float]()
        self.judges = [Judge(trial, min_loss_pct) for trial in delivery.trials]
        self._alerts = defaultdict[str, list[AcceptanceRemark]](list)
        self._add_alerts("untested", delivery.fabric_alerts)
        self._add_alerts("warning", (alert for trial in delivery.trials for alert in trial.alerts))
        self._most_ran = defaultdict[object, dict[str, int]](dict)
        for name, node in delivery.nodes.items():
            most = self._most_ran[_kind(node)]
            for metric, count in coverage.parts_measured(name, self._recent(name)).items():
                most[metric] = max(count, most.get(metric, 0))

    def node(self, name: str) -> AcceptanceNode:
        node = self._delivery.nodes[name]
        has, remarks = node.inventory or Inventory(), [*node.remarks, *self._alerts[name]]
        fabric_runs, rails, fabric_gaps = self._delivery.fabric.of(name, has, node.simulated)
        runs = self._runs(name, remarks)
        if node.last_report_at is not None:  # or else that says it all
            if not (node.checks_passed and node.inventory):
                remedy = "Run `preflight agent` there."
                remarks.append(coverage.untested("checks", "its hardware was not checked", remedy))
            others_ran = self._most_ran[_kind(node)]
            remarks += coverage.benchmark_gaps(name, has, self._recent(name), others_ran)
            remarks += fabric_gaps
            self.times.append(node.last_report_at)
        self.times += (each.received.timestamp() for each in fabric_runs)
        kinds = {remark.kind for remark in remarks}
        return AcceptanceNode(
            name=name,
            verdict=_outcome("failed" in kinds, "untested" in kinds),
            simulated=node.simulated,
            last_report=None if node.last_report_at is None else moment(node.last_report_at),
            inventory=node.inventory,
            checks_passed=node.checks_passed,
            rails_passed=rails,
            runs=runs,
            remarks=list(dict.fromkeys(remarks)),
            faults=list(node.faults),
        )

    def _runs(self, name: str, remarks: list[AcceptanceRemark]) -> list[AcceptanceRun]:
        runs = []
        for place, trial in enumerate(self._delivery.trials):
            if not (run := trial.ours.get(name)):
                continue
            unpassed, objections = self.judges[place].of(name)
            remarks += objections
            if self._is_old(run.at):
                unpassed = {part: unpassed.get(part, "incomplete") for part in run.speeds}
                said = f"its last run is more than {duration(self._delivery.max_age)} old"
                remarks.append(coverage.untested(trial.cohort.metric, said))
            self.times.append(run.at)
            values = {part: float(f"{trial.cohort.value(s):.6g}") for part, s in run.speeds.items()}
            runs.append(
                AcceptanceRun(
                    benchmark=place, time=moment(run.at), values=values, unpassed=unpassed
                )
            )
        return runs

    def _recent(self, name: str) -> list[Trial]:
        theirs = (trial for trial in self._delivery.trials if name in trial.ours)
        return [trial for trial in theirs if not self._is_old(trial.ours[name].at)]

    def _is_old(self, time: float) -> bool:
        return self._delivery.time - time > self._delivery.max_age

    def _add_alerts(self, kind: RemarkKind, alerts: Iterable[Alert]) -> None:
        for alert in alerts:
            remedy = f"Mend the cause, then {coverage.BURN_IN}"
            it = AcceptanceRemark(
                kind=kind, check=alert.metric, message=alert.message, remedy=remedy
            )
            for name in hostlist.expand(alert.nodes) if alert.nodes else ():
                self._alerts[name].append(it)


def _kind(node: Delivered) -> frozenset[str | None]:
    return frozenset(gpu.model for gpu in node.inventory.gpus) if node.inventory else frozenset()


def _outcome(has_failed: bool, has_gaps: bool) -> Outcome:
    return "failed" if has_failed else "incomplete" if has_gaps else "passed"


def _unseen(
    nodes: Sequence[AcceptanceNode], benchmarks: Sequence[AcceptanceBenchmark]
) -> Iterator[str]:
    """What no test of these nodes would show, and so does not hold up the verdict."""
    floored = {each.metric for each in benchmarks if each.floor is not None}
    if unfloored := sorted({each.metric for each in benchmarks} - floored):
        yield f"A published floor for {', '.join(unfloored)} as run, so only peers judge them."
    if alone := sorted({each.metric for each in benchmarks if each.rest_median is None}):
        yield (
            f"Enough other nodes that ran {', '.join(alone)} alike, so a loss that the whole "
            "delivery shares there would show only against a floor."
        )
    unnumbered = [
        node.name
        for node in nodes
        if (has := node.inventory)
        and not (all(gpu.serial for gpu in has.gpus) and all(nic.serial for nic in has.nics))
    ]
    if unnumbered:
        yield f"The serial numbers of some GPUs or NICs, on {listed(unnumbered)}."
    yield "Storage speed, power supplies, and whether this is the hardware that was ordered."
