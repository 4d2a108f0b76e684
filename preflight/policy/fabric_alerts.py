"""Faults of a switch or of the whole fabric. They block no node."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from statistics import median

from preflight.model import hostlist
from preflight.model.comparisons import Alert
from preflight.model.fabric import FABRIC_CHECK, Culprit, FabricRun, Kind, Verdict
from preflight.model.report import Record
from preflight.policy.fabric_faults import Trial, speed_to_clear

LIFETIME_SECONDS = 7 * 24 * 3600
UNNAMED_SWITCH = "unknown"


class FabricAlert(Record):
    alert: Alert
    kind: Kind
    topic: str
    trial: Trial
    raised_at: float  # by the server's clock
    rails: frozenset[str]  # none for the all-reduce across all nodes
    # The nodes affected. A test crosses the switch if it joins one to another side, or to none.
    sides: dict[str, str]
    crossers: int  # how many of them had such a test
    needs_gbs: float


class Coverage:
    """Whom each node met on each rail, and how fast."""

    def __init__(self, run: FabricRun) -> None:
        self._in_baseline = run.baseline.nodes if run.baseline else 0
        self._present = set(run.nodes) - {absence.node for absence in run.absences}
        self._met: dict[tuple[str, str], list[tuple[str, float]]] = defaultdict(list)
        for rail in run.rails:
            for test in rail.tests:
                gbs = test.gbs if test.outcome == "ok" else 0
                self._met[rail.name, test.first].append((test.second, gbs))
                self._met[rail.name, test.second].append((test.first, gbs))

    def has_most_of(self, alert: FabricAlert) -> bool:
        nodes = alert.sides.keys()
        if not alert.rails:
            return min(self._in_baseline, len(nodes & self._present)) > len(nodes) / 2
        tested = ([node for node in nodes if (rail, node) in self._met] for rail in alert.rails)
        return all(_is_most(some, nodes) for some in tested)

    def crossings(self, sides: Mapping[str, str], rail: str) -> list[tuple[str, float]]:
        """Each with the affected node, and the speed."""
        return [
            (node, gbs)
            for node, side in sides.items()
            for partner, gbs in self._met.get((rail, node), ())
            if sides.get(partner) != side
        ]

    def crossers(self, sides: Mapping[str, str], rails: Collection[str]) -> int:
        return min((len(dict(self.crossings(sides, rail))) for rail in rails), default=0)


def alerts_in(
    run: FabricRun, verdict: Verdict, coverage: Coverage, trial: Trial, now: float
) -> list[FabricAlert]:
    shared = [culprit for culprit in verdict.culprits if culprit.node is None]
    return [_alert_for(culprit, run, coverage, trial, now) for culprit in shared]


def revise_alerts(
    old: Sequence[FabricAlert],
    found: Sequence[FabricAlert],
    verdict: Verdict,
    coverage: Coverage,
    trial: Trial,
) -> list[FabricAlert]:
    """The alerts after a run."""
    shown = {_topic(each) for each in (*verdict.culprits, *verdict.inconclusive) if not each.node}
    standing, fresh = [], list(found)
    for alert in old:
        is_covered = coverage.has_most_of(alert)
        repeats = (i for i, new in enumerate(fresh) if _is_repeat(new, alert, is_covered))
        if (index := next(repeats, None)) is not None:
            fresh[index] = fresh[index] if is_covered else _widened(fresh[index], alert)
            continue
        may_end = is_covered and trial.may_clear(alert.trial) and alert.topic not in shown
        if not (may_end and _was_crossed_at_speed(alert, coverage)):
            standing.append(alert)
    return [*fresh, *standing]


def _alert_for(
    culprit: Culprit, run: FabricRun, coverage: Coverage, trial: Trial, now: float
) -> FabricAlert:
    sides = dict.fromkeys(hostlist.expand(culprit.nodes) if culprit.nodes else (), "")
    is_switch = culprit.kind == "switch"
    if is_switch and not coverage.crossers(sides, culprit.rails):  # it lies between their leaves
        sides = {node: next(iter(run.switches.get(node, ())), "") for node in sides}
    message = f"{trial.label(str(culprit))}. {culprit.remedy}".removesuffix(".")
    return FabricAlert(
        alert=Alert(
            metric=FABRIC_CHECK, nodes=culprit.nodes, loss_pct=culprit.loss_pct, message=message
        ),
        kind=culprit.kind,
        topic=_topic(culprit),
        trial=trial,
        raised_at=now,
        rails=frozenset(culprit.rails),
        sides=sides,
        crossers=coverage.crossers(sides, culprit.rails) if is_switch else 0,
        needs_gbs=speed_to_clear(culprit, culprit.expected_gbs),
    )


def _topic(culprit: Culprit) -> str:
    """A fabric can be at fault in several ways at once, and each has its own remedy."""
    return culprit.component + (f": {culprit.remedy}" if culprit.kind == "fabric" else "")


def _is_repeat(new: FabricAlert, old: FabricAlert, is_covered: bool) -> bool:
    if new.kind != old.kind or not new.trial.is_like(old.trial):
        return False
    shared = new.sides.keys() & old.sides.keys()
    if new.topic != old.topic:  # one switch, seen with a topology and without
        is_unnamed = UNNAMED_SWITCH in (new.topic, old.topic)
        return is_unnamed and _is_most(shared, new.sides) and _is_most(shared, old.sides)
    # Without a name, the same fault among other nodes may be another fault.
    is_named = new.kind == "switch" and new.topic != UNNAMED_SWITCH
    return is_named or is_covered or _is_most(shared, new.sides)


def _widened(new: FabricAlert, old: FabricAlert) -> FabricAlert:
    """A small run that sees part of a fault does not make it a small fault."""
    sides = new.sides | old.sides
    changes = {
        "alert": new.alert.model_copy(update={"nodes": hostlist.fold(sides)}),
        "rails": new.rails | old.rails,
        "sides": sides,
        "crossers": max(new.crossers, old.crossers),
    }
    return new.model_copy(update=changes)


def _was_crossed_at_speed(alert: FabricAlert, coverage: Coverage) -> bool:
    """A job on one leaf covers its nodes and never uses its uplink, and a run that was given no
    topology cannot name a switch however slow it is. So the crossings themselves must be fast.
    """
    if not alert.crossers:
        return True
    return coverage.crossers(alert.sides, alert.rails) > alert.crossers / 2 and all(
        median(gbs for _, gbs in coverage.crossings(alert.sides, rail)) >= alert.needs_gbs
        for rail in alert.rails
    )


def _is_most(some: Collection[str], whole: Collection[str]) -> bool:
    return len(some) > len(whole) / 2
