"""Raises and clears the faults that fabric runs find on a node.

No report from the node clears one. Only a comparable fabric run or an operator does.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from math import inf

from preflight.model.fabric import FABRIC_CHECK, FabricRun, FabricVerdict, FaultyPart
from preflight.model.record import MAX_TEXT, Record, clip
from preflight.model.report import WHOLE_NODE, Finding, Status

TOLERANCE = 0.1  # how far short of the expected speed a repaired part may fall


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
        finding = self.finding.with_changes(
            component=new_name(self.finding.component) or WHOLE_NODE
        )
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
    run: FabricRun, verdict: FabricVerdict, trial: FabricRunInfo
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
            message=trial.label(culprit.message),
            remedy=clip(culprit.remedy, MAX_TEXT),
        )
        faults[culprit.node].append(FabricFault(finding=finding, trial=trial, needs_gbs=needs_gbs))
    return dict(faults)


def update_faults(
    old: Sequence[FabricFault],
    found: Sequence[FabricFault],
    cleared_gbs: Mapping[str, float],
    trial: FabricRunInfo,
) -> tuple[FabricFault, ...]:
    """Return one node's fabric faults after a run.

    An old fault ends when the run has either cleared each of its devices or blamed it anew.
    """
    blamed = {device for fault in found for device in fault.needs_gbs}

    def is_settled(fault: FabricFault, device: str) -> bool:
        if device in blamed:
            return trial.is_comparable(fault.trial)
        is_fast = device in cleared_gbs and cleared_gbs[device] >= fault.needs_gbs[device]
        return is_fast and trial.may_clear(fault.trial)

    still_open = [f for f in old if not all(is_settled(f, device) for device in f.needs_gbs)]
    return (*(_keep_strictest(fault, old) for fault in found), *still_open)


def _keep_strictest(fault: FabricFault, old: Sequence[FabricFault]) -> FabricFault:
    """Give a new fault the highest speeds and the latest time of the faults that it replaces.

    Being blamed again, among slower partners or by an older run, must not make it easier to clear.
    """
    needs_gbs, trial = dict(fault.needs_gbs), fault.trial
    for earlier in old:
        if trial.is_comparable(earlier.trial):
            for device in needs_gbs.keys() & earlier.needs_gbs.keys():
                needs_gbs[device] = max(needs_gbs[device], earlier.needs_gbs[device])
                trial = max(trial, earlier.trial, key=lambda run: run.time)
    return FabricFault(finding=fault.finding, trial=trial, needs_gbs=needs_gbs)
