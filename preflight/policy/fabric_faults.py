"""Raises and clears the faults that fabric runs find.

A fault of a node or its rail blocks the node. No report from the node clears it: only a comparable
fabric run or an operator does. A fault of a switch or of the whole fabric blocks no node, and
raises an alert.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from math import inf
from statistics import median

from preflight.model import hostlist
from preflight.model.base_record import MAX_TEXT, Record, clip
from preflight.model.comparisons import Alert
from preflight.model.fabric import FABRIC_CHECK, FabricRun, FabricVerdict, FaultKind, FaultyPart
from preflight.model.report import WHOLE_NODE, Finding, Status

TOLERANCE = 0.1  # how far short of the expected speed a repaired part may fall

ALERT_LIFETIME_SECONDS = 7 * 24 * 3600
UNNAMED_SWITCH = "unknown"


class FabricRunInfo(Record):
    """The backend and time of a fabric run, which decide what the run can clear."""

    backend: str
    simulated: bool
    time: float

    @classmethod
    def from_run(cls, run: FabricRun, received_at: float) -> "FabricRunInfo":
        """Describe a run that arrived at `received_at`."""
        # A clock that is years ahead must not raise a fault that no run is late enough to clear.
        time = min(run.time.timestamp(), received_at)
        return cls(backend=run.backend, simulated=run.simulated, time=time)

    def is_comparable(self, other: "FabricRunInfo") -> bool:
        """Return whether two runs used the same backend, and both are real or both simulated.

        TCP can work where RDMA does not, and a simulated run proves nothing about a real one.
        """
        return (self.backend, self.simulated) == (other.backend, other.simulated)

    def may_clear(self, other: "FabricRunInfo") -> bool:
        """Return whether this run can clear what `other` found: it is comparable, and no older."""
        return self.is_comparable(other) and self.time >= other.time

    def label(self, message: str) -> str:
        """Return the message with the kind of run added, as in `(rccl run)`."""
        label = f" (simulated {self.backend} run)" if self.simulated else f" ({self.backend} run)"
        return clip(message, MAX_TEXT - len(label)) + label


class FabricFault(Record):
    """A rail or a whole node that a fabric run found at fault."""

    finding: Finding
    trial: FabricRunInfo  # the run that found it
    # The speed that each device must reach to clear the fault. The keys are the node's own device
    # names, since a rail's name depends on which other nodes took part.
    needs_gbs: dict[str, float]

    def with_new_names(self, new_name: Callable[[str], str | None]) -> "FabricFault | None":
        """Return the fault under its devices' new names, or None if they have all left."""
        needs_gbs = {name: gbs for old, gbs in self.needs_gbs.items() if (name := new_name(old))}
        component = new_name(self.finding.component) or WHOLE_NODE
        finding = self.finding.with_changes(component=component)
        return self.with_changes(finding=finding, needs_gbs=needs_gbs) if needs_gbs else None


def speed_to_clear(culprit: FaultyPart, expected_gbs: float, slow_below_gbs: float = inf) -> float:
    """Return the speed that a faulty part must reach to count as repaired.

    That is close to the expected speed, or as far below it as healthy parts were allowed to be in
    that run. The part must always recover at least half of its loss.
    """
    near_expected = min(expected_gbs * (1 - TOLERANCE), slow_below_gbs)
    half_recovered = expected_gbs * (1 - culprit.loss_pct / 100 / 2)
    return max(near_expected, half_recovered)


def speeds_by_node(
    run: FabricRun, verdict: FabricVerdict, cleared_gbs: Mapping[tuple[str, str], float]
) -> dict[str, dict[str, float]]:
    """Return the speed of each device that a run cleared, by node, to compare with `needs_gbs`."""
    rails = {rail.name: rail for rail in run.rails}
    typical = {rail.name: rail.typical_gbs or 0 for rail in verdict.rails}
    speeds: dict[str, dict[str, float]] = defaultdict(dict)
    for (node, rail), gbs in cleared_gbs.items():
        # The speed needed is one within a leaf, but the node's partners may have been on others.
        speeds[node][rails[rail].device_name(node)] = min(gbs * run.oversubscription, typical[rail])
    return dict(speeds)


def faults_by_node(
    run: FabricRun, verdict: FabricVerdict, run_info: FabricRunInfo
) -> dict[str, list[FabricFault]]:
    """Return the faults that a run found on rails and nodes, by node."""
    devices = {rail.name: rail.device_name for rail in run.rails}
    faults = defaultdict(list)
    for culprit in verdict.culprits:
        if culprit.node is None:
            continue
        # The verdict gives one expected speed for the node, but its rails may differ in speed.
        needs_gbs = {
            devices[rail.name](culprit.node): speed_to_clear(
                culprit, rail.typical_gbs or 0, rail.slow_below_gbs or 0
            )
            for rail in verdict.rails
            if rail.name in culprit.rails
        }
        finding = Finding(
            check=FABRIC_CHECK,
            status=Status.FAIL,
            component=culprit.component,
            message=run_info.label(culprit.message),
            remedy=clip(culprit.remedy, MAX_TEXT),
            action="inspect",
        )
        faults[culprit.node].append(
            FabricFault(finding=finding, trial=run_info, needs_gbs=needs_gbs)
        )
    return dict(faults)


def update_faults(
    old: Sequence[FabricFault],
    found: Sequence[FabricFault],
    cleared_gbs: Mapping[str, float],
    run_info: FabricRunInfo,
) -> tuple[FabricFault, ...]:
    """Return a node's faults after a run. One ends once each device is cleared or blamed anew."""
    blamed = {device for fault in found for device in fault.needs_gbs}

    def is_settled(fault: FabricFault, device: str) -> bool:
        if device in blamed:
            return run_info.is_comparable(fault.trial)
        is_fast = device in cleared_gbs and cleared_gbs[device] >= fault.needs_gbs[device]
        return is_fast and run_info.may_clear(fault.trial)

    still_open = [f for f in old if not all(is_settled(f, device) for device in f.needs_gbs)]
    return (*(_keep_strictest(fault, old) for fault in found), *still_open)


def _keep_strictest(fault: FabricFault, old: Sequence[FabricFault]) -> FabricFault:
    """Give a new fault the highest speeds and the latest time of the faults that it replaces.

    Being blamed again, among slower partners or by an older run, must not make it easier to clear.
    """
    needs_gbs, run_info = dict(fault.needs_gbs), fault.trial
    for earlier in old:
        if run_info.is_comparable(earlier.trial):
            for device in needs_gbs.keys() & earlier.needs_gbs.keys():
                needs_gbs[device] = max(needs_gbs[device], earlier.needs_gbs[device])
                run_info = max(run_info, earlier.trial, key=lambda run: run.time)
    return FabricFault(finding=fault.finding, trial=run_info, needs_gbs=needs_gbs)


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
        tested = ([n for n in nodes if (rail, n) in self._partners] for rail in alert.rails)
        return all(is_most(members, nodes) for members in tested)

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
    run: FabricRun,
    verdict: FabricVerdict,
    coverage: RunCoverage,
    run_info: FabricRunInfo,
    now: float,
) -> list[FabricAlert]:
    """Return an alert for each fault in a run that belongs to no single node."""
    shared = [culprit for culprit in verdict.culprits if culprit.node is None]
    return [_build_alert(culprit, run, coverage, run_info, now) for culprit in shared]


def update_alerts(
    old: Sequence[FabricAlert],
    found: Sequence[FabricAlert],
    verdict: FabricVerdict,
    coverage: RunCoverage,
    run_info: FabricRunInfo,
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
        may_end = is_covered and run_info.may_clear(alert.trial) and alert.topic not in topics_seen
        if not (may_end and _was_crossed_at_speed(alert, coverage)):
            still_open.append(alert)
    return [*new_alerts, *still_open]


def _build_alert(
    culprit: FaultyPart, run: FabricRun, coverage: RunCoverage, run_info: FabricRunInfo, now: float
) -> FabricAlert:
    sides = dict.fromkeys(hostlist.expand(culprit.nodes) if culprit.nodes else (), "")
    is_switch = culprit.kind == "switch"
    if is_switch and not coverage.count_crossing_nodes(sides, culprit.rails):
        # No test left the group, so the switch lies between the nodes' own leaves.
        sides = {node: next(iter(run.switches.get(node, ())), "") for node in sides}
    text = f"{run_info.label(str(culprit))}. {culprit.remedy}".removesuffix(".")
    alert = Alert(metric=FABRIC_CHECK, nodes=culprit.nodes, loss_pct=culprit.loss_pct, message=text)
    return FabricAlert(
        alert=alert,
        kind=culprit.kind,
        topic=_topic(culprit),
        trial=run_info,
        raised_at=now,
        rails=frozenset(culprit.rails),
        sides=sides,
        crossers=coverage.count_crossing_nodes(sides, culprit.rails) if is_switch else 0,
        needs_gbs=speed_to_clear(culprit, culprit.expected_gbs),
    )


def _topic(culprit: FaultyPart) -> str:
    """Return the name that matches alerts for one fault. A fabric can have several at once."""
    return culprit.component + (f": {culprit.remedy}" if culprit.kind == "fabric" else "")


def _is_repeat(new: FabricAlert, old: FabricAlert, is_covered: bool) -> bool:
    """Return whether a new alert is for the same fault as an old one."""
    if new.kind != old.kind or not new.trial.is_comparable(old.trial):
        return False
    shared = new.sides.keys() & old.sides.keys()
    if new.topic != old.topic:  # it may be one switch, seen with a topology and without
        is_unnamed = UNNAMED_SWITCH in (new.topic, old.topic)
        return is_unnamed and is_most(shared, new.sides) and is_most(shared, old.sides)
    # Without a name, the same fault among other nodes may be another fault.
    is_named = new.kind == "switch" and new.topic != UNNAMED_SWITCH
    return is_named or is_covered or is_most(shared, new.sides)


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


def is_most(members: Collection[str], group: Collection[str]) -> bool:
    """Return whether these members make up more than half of a group."""
    return len(members) > len(group) / 2
