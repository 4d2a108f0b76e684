"""One benchmark of a delivery, against its floor, its peers and the rest of the fleet."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from preflight.analysis.stragglers.cohorts import MAD_TO_SIGMA, MEDIAN_ERROR, Cohort
from preflight.analysis.stragglers.peers import MIN_NODES
from preflight.analysis.stragglers.robust_statistics import SIGMAS, loss_pct
from preflight.model.comparisons import Alert, Comparison, Straggler
from preflight.model.questions.acceptance import AcceptanceBenchmark, AcceptanceRemark, Outcome

RERUN = "Run it again: `preflight burn-in LIST`."
SHARED_CAUSE = "Look for what the nodes share: firmware, BIOS settings, power caps and cooling."


class Measured(NamedTuple):
    at: float  # of its oldest part, by the wall clock
    speeds: Mapping[str, float]  # by part; logarithms, as in `Run`
    at_best: Mapping[str, float]
    is_judged: bool


@dataclass(frozen=True)
class Trial:
    cohort: Cohort
    comparison: Comparison | None  # None until it has been judged
    ours: Mapping[str, Measured]
    rest: Sequence[float]  # each other node's median speed
    stragglers: Collection[Straggler] = ()
    alerts: Collection[Alert] = ()

    @property
    def is_sustained(self) -> bool:
        return self.cohort.is_sustained


class Judge:
    def __init__(self, trial: Trial, min_loss_pct: float) -> None:
        self._trial, cohort, compared = trial, trial.cohort, trial.comparison
        ours = [median(each.speeds.values()) for each in trial.ours.values()]
        has_rest = len(trial.rest) >= MIN_NODES
        self._batch_loss = _batch_loss(ours, trial.rest, min_loss_pct)
        self._slow: dict[str, dict[str, Outcome]] = {}
        for each in trial.stragglers:
            # One that is only degraded is held to the stricter comparisons below.
            if each.blocks or not each.confirmed:
                outcome: Outcome = "failed" if each.blocks else "incomplete"
                self._slow.setdefault(each.node, {})[each.component] = outcome
        self.benchmark = AcceptanceBenchmark(
            metric=cohort.metric,
            workload=cohort.description,
            unit=cohort.unit,
            better=cohort.better,
            node_count=len(ours),
            median=cohort.value(median(ours)),
            slowest=cohort.value(min(min(each.speeds.values()) for each in trial.ours.values())),
            floor=cohort.floor,
            typical=compared.typical if compared and compared.margin_pct is not None else None,
            margin_pct=compared.margin_pct if compared else None,
            rest_node_count=len(trial.rest),
            rest_median=cohort.value(median(trial.rest)) if has_rest else None,
            simulated=cohort.simulated,
        )

    def of(self, node: str) -> tuple[dict[str, Outcome], list[AcceptanceRemark]]:
        """The parts that did not pass, and why. A straggler's reason is among its node's own."""
        unpassed, remarks = dict(self._slow.get(node, {})), []
        for parts, remark in self._objections(node):
            remarks.append(remark)
            for part in parts:
                if unpassed.get(part) != "failed":
                    unpassed[part] = "failed" if remark.kind == "failed" else "incomplete"
        return unpassed, remarks

    def _objections(self, node: str) -> Iterator[tuple[Collection[str], AcceptanceRemark]]:
        it, cohort, run = self.benchmark, self._trial.cohort, self._trial.ours[node]

        def remark(kind: str, message: str, remedy: str, **part: str) -> AcceptanceRemark:
            said = {"kind": kind, "check": it.metric, "message": message, "remedy": remedy}
            return AcceptanceRemark.model_validate(said | part)

        def limit_of(reference: float, margin_pct: float) -> float:
            return cohort.speed(reference) + math.log1p(-margin_pct / 100)

        def below(reference: float, margin_pct: float = 0) -> dict[str, float]:
            limit = limit_of(reference, margin_pct)
            return {part: cohort.value(s) for part, s in run.speeds.items() if s < limit}

        # For a buyer, one run under the floor is enough.
        for part, value in below(it.floor).items() if it.floor else ():
            said = f"{value:.5g} {it.unit} is below the published floor of {it.floor:g}"
            yield [part], remark("failed", said, f"{SHARED_CAUSE} {RERUN}", component=part)
        if (
            self._batch_loss
            and it.rest_median
            and (slow := below(it.rest_median, self._batch_loss / 2))
        ):
            said = (
                f"the delivery is {self._batch_loss:.0f}% slower than {it.rest_node_count} other "
                f"nodes ({it.median:.4g} against {it.rest_median:.4g} {it.unit})"
            )
            yield slow, remark("failed", said, SHARED_CAUSE)
        elif it.typical and it.margin_pct and run.is_judged:
            slow = below(it.typical, it.margin_pct)
            for part in sorted(slow.keys() - self._slow.get(node, {}).keys()):
                said = f"{slow[part]:.4g} against its peers' {it.typical:.4g} {it.unit}"
                # Among 100,000 figures some always hiccup, and no large delivery would pass.
                if run.at_best[part] >= limit_of(it.typical, it.margin_pct):
                    said += ", in a run whose faster samples were normal"
                    yield [], remark("warning", said, RERUN, component=part)
                else:
                    said += ", which admission excuses"
                    remedy = f"{SHARED_CAUSE} {RERUN}"
                    yield [part], remark("untested", said, remedy, component=part)
        if not (run.is_judged and self._trial.comparison):
            said = "its latest run has not been judged yet"
            yield run.speeds, remark("untested", said, "Ask again in a few seconds.")
        elif it.typical is None and it.floor is None:
            remedy = f"Run the same on {MIN_NODES} like nodes or more: `preflight burn-in LIST`."
            yield run.speeds, remark("untested", "too few peers, and no published floor", remedy)


def _batch_loss(ours: Sequence[float], rest: Sequence[float], min_loss_pct: float) -> float | None:
    """A delivery that outnumbers the fleet sets what is typical, so none of it is a straggler."""
    if min(len(ours), len(rest)) < MIN_NODES:
        return None
    shortfall = median(rest) - median(ours)
    is_real = shortfall > SIGMAS * math.hypot(_error(ours), _error(rest))
    return loss_pct(shortfall) if is_real and loss_pct(shortfall) >= min_loss_pct else None


def _error(speeds: Sequence[float]) -> float:
    middle = median(speeds)
    sigma = MAD_TO_SIGMA * median(abs(speed - middle) for speed in speeds)
    return MEDIAN_ERROR * sigma / math.sqrt(len(speeds))
