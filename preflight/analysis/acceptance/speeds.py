"""Compares one benchmark of a delivery with its floor, its peers and the rest of the fleet."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from preflight.analysis.stragglers.cohorts import Cohort, median_error
from preflight.analysis.stragglers.peers import MIN_NODES
from preflight.analysis.stragglers.robust_statistics import OUTLIER_Z_SCORE, to_loss_pct
from preflight.model.comparisons import Alert, Comparison, Straggler
from preflight.model.questions.acceptance import (
    AcceptanceBenchmark,
    AcceptanceOutcome,
    AcceptanceRemark,
)

RERUN = "Run it again: `preflight burn-in LIST`."
SHARED_CAUSE = "Check what the nodes share: firmware, BIOS settings, power caps and cooling."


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


class BenchmarkEvaluator:
    """Summarises one benchmark of a delivery, and evaluates each node's run of it."""

    def __init__(self, results: BenchmarkResults, min_loss_pct: float) -> None:
        self._results = results
        cohort, comparison, fleet_speeds = results.cohort, results.comparison, results.fleet_speeds
        runs = results.delivered.values()
        node_speeds = [median(run.speeds.values()) for run in runs]
        self._delivery_loss_pct = _delivery_loss_pct(node_speeds, fleet_speeds, min_loss_pct)
        self._stragglers: dict[str, dict[str, AcceptanceOutcome]] = {}
        for straggler in results.stragglers:
            # One that is only degraded is held to the stricter comparisons in `_remarks`.
            if straggler.blocks or not straggler.confirmed:
                outcome: AcceptanceOutcome = "failed" if straggler.blocks else "incomplete"
                self._stragglers.setdefault(straggler.node, {})[straggler.component] = outcome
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
                message = f"{value:.5g} {unit} is below the published floor of {summary.floor:g}"
                yield [part], remark("failed", message, f"{SHARED_CAUSE} {RERUN}", component=part)

        loss_pct, fleet_median = self._delivery_loss_pct, summary.rest_median
        if loss_pct and fleet_median and (slow := values_below(fleet_median, loss_pct / 2)):
            message = (
                f"the delivery is {loss_pct:.0f}% slower than {summary.rest_node_count} other "
                f"nodes ({summary.median:.4g} against {fleet_median:.4g} {unit})"
            )
            yield slow, remark("failed", message, SHARED_CAUSE)
        elif summary.typical and summary.margin_pct and run.is_analysed:
            slow = values_below(summary.typical, summary.margin_pct)
            for part in sorted(slow.keys() - self._stragglers.get(node, {}).keys()):
                message = f"{slow[part]:.4g} against its peers' {summary.typical:.4g} {unit}"
                # Among 100,000 values some always dip briefly, and no large delivery would pass.
                if run.at_best[part] >= threshold(summary.typical, summary.margin_pct):
                    message += ", in a run whose faster samples were normal"
                    yield [], remark("warning", message, RERUN, component=part)
                else:
                    message += ", which admission allows but acceptance does not"
                    remedy = f"{SHARED_CAUSE} {RERUN}"
                    yield [part], remark("untested", message, remedy, component=part)

        if not (run.is_analysed and self._results.comparison):
            message = "its latest run has not been compared with its peers yet"
            yield run.speeds, remark("untested", message, "Try again in a few seconds.")
        elif summary.typical is None and summary.floor is None:
            message = "too few peers to compare with, and no published floor"
            remedy = f"Run it on {MIN_NODES} or more nodes of this kind: `preflight burn-in LIST`."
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
