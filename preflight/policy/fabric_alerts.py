"""Raises and ends alerts for faults of a switch or of the whole fabric, which block no node."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from statistics import median

from preflight.model import hostlist
from preflight.model.comparisons import Alert
from preflight.model.fabric import FABRIC_CHECK, FabricRun, FabricVerdict, FaultKind, FaultyPart
from preflight.model.record import Record
from preflight.policy.fabric_faults import FabricRunInfo, speed_to_clear

ALERT_LIFETIME_SECONDS = 7 * 24 * 3600
UNNAMED_SWITCH = "unknown"


class FabricAlert(Record):
    """An open alert, and what a later run must test to end it."""

    alert: Alert
    kind: FaultKind
    topic: str  # the switch, or the kind of fault, by which a later run's alert is matched
    trial: FabricRunInfo  # the run that last found it
    raised_at: float  # by the server's clock
    rails: frozenset[str]  # empty for the all-reduce across all nodes
    # Each affected node, and which side of the switch it is on. A test crosses the switch if it
    # pairs such a node with one on another side, or with one that is not affected.
    sides: dict[str, str]
    crossers: int  # how many of the affected nodes had such a test
    needs_gbs: float  # the speed that those tests must reach to end the alert


class RunCoverage:
    """Which pairs of nodes a fabric run tested on each rail, and how fast they were."""

    def __init__(self, run: FabricRun) -> None:
        self._nodes_in_allreduce = run.baseline.nodes if run.baseline else 0
        self._present = set(run.nodes) - {absence.node for absence in run.absences}
        # By rail and node: each partner, and the speed with it.
        self._partners: dict[tuple[str, str], list[tuple[str, float]]] = defaultdict(list)
        for rail in run.rails:
            for test in rail.tests:
                gbs = test.gbs if test.outcome == "ok" else 0
                self._partners[rail.name, test.first].append((test.second, gbs))
                self._partners[rail.name, test.second].append((test.first, gbs))

    def covers_most_of(self, alert: FabricAlert) -> bool:
        """Return whether the run repeated the alert's test on more than half of its nodes."""
        nodes = alert.sides.keys()
        if not alert.rails:
            return min(self._nodes_in_allreduce, len(nodes & self._present)) > len(nodes) / 2
        tested = (
            [node for node in nodes if (rail, node) in self._partners] for rail in alert.rails
        )
        return all(_is_most(members, nodes) for members in tested)

    def crossings(self, sides: Mapping[str, str], rail: str) -> list[tuple[str, float]]:
        """Return the affected node and the speed of each test that crossed the switch."""
        return [
            (node, gbs)
            for node, side in sides.items()
            for partner, gbs in self._partners.get((rail, node), ())
            if sides.get(partner) != side
        ]

    def count_crossing_nodes(self, sides: Mapping[str, str], rails: Collection[str]) -> int:
        """Count the nodes whose tests crossed the switch, on the rail where the fewest did."""
        return min((len(dict(self.crossings(sides, rail))) for rail in rails), default=0)


def find_alerts(
    run: FabricRun, verdict: FabricVerdict, coverage: RunCoverage, trial: FabricRunInfo, now: float
) -> list[FabricAlert]:
    """Return an alert for each fault in a run that belongs to no single node."""
    shared = [culprit for culprit in verdict.culprits if culprit.node is None]
    return [_build_alert(culprit, run, coverage, trial, now) for culprit in shared]


def update_alerts(
    old: Sequence[FabricAlert],
    found: Sequence[FabricAlert],
    verdict: FabricVerdict,
    coverage: RunCoverage,
    trial: FabricRunInfo,
) -> list[FabricAlert]:
    """Return the alerts after a run: those that it found, and the old ones that it did not end."""
    suspects = (*verdict.culprits, *verdict.inconclusive)
    topics_seen = {_topic(suspect) for suspect in suspects if not suspect.node}
    still_open, new_alerts = [], list(found)
    for alert in old:
        is_covered = coverage.covers_most_of(alert)
        repeats = (i for i, new in enumerate(new_alerts) if _is_repeat(new, alert, is_covered))
        if (index := next(repeats, None)) is not None:
            if not is_covered:
                new_alerts[index] = _merge_alerts(new_alerts[index], alert)
            continue
        may_end = is_covered and trial.may_clear(alert.trial) and alert.topic not in topics_seen
        if not (may_end and _was_crossed_at_speed(alert, coverage)):
            still_open.append(alert)
    return [*new_alerts, *still_open]


def _build_alert(
    culprit: FaultyPart, run: FabricRun, coverage: RunCoverage, trial: FabricRunInfo, now: float
) -> FabricAlert:
    sides = dict.fromkeys(hostlist.expand(culprit.nodes) if culprit.nodes else (), "")
    is_switch = culprit.kind == "switch"
    if is_switch and not coverage.count_crossing_nodes(sides, culprit.rails):
        # No test left the group, so the switch lies between the nodes' own leaves.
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
        crossers=coverage.count_crossing_nodes(sides, culprit.rails) if is_switch else 0,
        needs_gbs=speed_to_clear(culprit, culprit.expected_gbs),
    )


def _topic(culprit: FaultyPart) -> str:
    """Return the name by which alerts for one fault are matched.

    The whole fabric can be at fault in several ways at once, and each has its own remedy.
    """
    return culprit.component + (f": {culprit.remedy}" if culprit.kind == "fabric" else "")


def _is_repeat(new: FabricAlert, old: FabricAlert, is_covered: bool) -> bool:
    """Return whether a new alert is for the same fault as an old one."""
    if new.kind != old.kind or not new.trial.is_comparable(old.trial):
        return False
    shared = new.sides.keys() & old.sides.keys()
    if new.topic != old.topic:  # it may be one switch, seen with a topology and without
        is_unnamed = UNNAMED_SWITCH in (new.topic, old.topic)
        return is_unnamed and _is_most(shared, new.sides) and _is_most(shared, old.sides)
    # Without a name, the same fault among other nodes may be another fault.
    is_named = new.kind == "switch" and new.topic != UNNAMED_SWITCH
    return is_named or is_covered or _is_most(shared, new.sides)


def _merge_alerts(new: FabricAlert, old: FabricAlert) -> FabricAlert:
    """Extend a new alert to the old one's nodes and rails, which a small run may have missed."""
    sides = new.sides | old.sides
    return new.with_changes(
        alert=new.alert.with_changes(nodes=hostlist.fold(sides)),
        rails=new.rails | old.rails,
        sides=sides,
        crossers=max(new.crossers, old.crossers),
    )


def _was_crossed_at_speed(alert: FabricAlert, coverage: RunCoverage) -> bool:
    """Return whether enough tests crossed the alert's switch at normal speed.

    That the switch was not blamed again is no proof. A job on one leaf never uses its uplink, and a
    run with no topology cannot name a switch however slow it is.
    """
    if not alert.crossers:
        return True
    crossing_nodes = coverage.count_crossing_nodes(alert.sides, alert.rails)
    return crossing_nodes > alert.crossers / 2 and all(
        median(gbs for _, gbs in coverage.crossings(alert.sides, rail)) >= alert.needs_gbs
        for rail in alert.rails
    )


def _is_most(members: Collection[str], group: Collection[str]) -> bool:
    """Return whether `members` are more than half of `group`."""
    return len(members) > len(group) / 2
