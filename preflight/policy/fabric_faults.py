"""What fabric runs hold against a node. No report can reach it: only a like run, or an operator."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from math import inf

from preflight.model.fabric import FABRIC_CHECK, Culprit, FabricRun, Verdict
from preflight.model.report import MAX_TEXT, WHOLE_NODE, Finding, Record, Status, clip

TOLERANCE = 0.1  # how far short of the expected speed a repaired part may fall


class Trial(Record):
    """How and when a run tested."""

    backend: str
    simulated: bool
    time: float

    @classmethod
    def of(cls, run: FabricRun, received_at: float) -> "Trial":
        # A clock that is years ahead must not raise a fault that no run is late enough to clear.
        time = min(run.time.timestamp(), received_at)
        return cls(backend=run.backend, simulated=run.simulated, time=time)

    def is_like(self, other: "Trial") -> bool:
        """TCP works where RDMA does not, and a made-up run says nothing of a real one."""
        return (self.backend, self.simulated) == (other.backend, other.simulated)

    def may_clear(self, other: "Trial") -> bool:
        """A run that is posted late is no news of a repair."""
        return self.is_like(other) and self.time >= other.time

    def label(self, message: str) -> str:
        label = f" ({'simulated ' * self.simulated}{self.backend} run)"
        return clip(message, MAX_TEXT - len(label)) + label


class FabricFault(Record):
    finding: Finding
    trial: Trial
    # By the node's own device, since a rail's name depends on which other nodes took part.
    needs_gbs: dict[str, float]

    def renamed(self, new_name: Callable[[str], str | None]) -> "FabricFault | None":
        """Return the fault under its devices' new names, or None if they have all left."""
        needs_gbs = {name: gbs for old, gbs in self.needs_gbs.items() if (name := new_name(old))}
        finding = self.finding.but(component=new_name(self.finding.component) or WHOLE_NODE)
        return self.but(finding=finding, needs_gbs=needs_gbs) if needs_gbs else None


def speed_to_clear(culprit: Culprit, expected_gbs: float, slow_below_gbs: float = inf) -> float:
    """About what was expected, or as far below as the noise in that run allowed healthy parts
    to be. But always nearer to what was expected than to what was seen.
    """
    about = min(expected_gbs * (1 - TOLERANCE), slow_below_gbs)
    return max(about, expected_gbs * (1 - culprit.loss_pct / 100 / 2))


def speeds_by_node(
    run: FabricRun, verdict: Verdict, cleared: Mapping[tuple[str, str], float]
) -> dict[str, dict[str, float]]:
    """For each node's cleared devices, the speed to hold against `needs_gbs`."""
    rails = {rail.name: rail for rail in run.rails}
    typical = {rail.name: rail.typical_gbs or 0 for rail in verdict.rails}
    speeds: dict[str, dict[str, float]] = defaultdict(dict)
    for (node, rail), gbs in cleared.items():
        # The bar is a speed within a leaf, and this node's partners may have been on others.
        speeds[node][rails[rail].device_of(node)] = min(gbs * run.oversubscription, typical[rail])
    return dict(speeds)


def faults_by_node(run: FabricRun, verdict: Verdict, trial: Trial) -> dict[str, list[FabricFault]]:
    devices = {rail.name: rail.device_of for rail in run.rails}
    faults = defaultdict(list)
    for culprit in verdict.culprits:
        if culprit.node is None:
            continue
        # A culprit has one expected speed, but a node's rails need not be alike.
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


def revise_faults(
    old: Sequence[FabricFault],
    found: Sequence[FabricFault],
    cleared_gbs: Mapping[str, float],
    trial: Trial,
) -> tuple[FabricFault, ...]:
    """One node's faults after a run. A fault ends when the run cleared, or itself blamed, each
    of its devices.
    """
    blamed = {device for fault in found for device in fault.needs_gbs}

    def is_answered(fault: FabricFault, device: str) -> bool:
        if device in blamed:
            return trial.is_like(fault.trial)
        is_fast = device in cleared_gbs and cleared_gbs[device] >= fault.needs_gbs[device]
        return is_fast and trial.may_clear(fault.trial)

    standing = [f for f in old if not all(is_answered(f, device) for device in f.needs_gbs)]
    return (*(_no_easier_to_clear(fault, old) for fault in found), *standing)


def _no_easier_to_clear(fault: FabricFault, old: Sequence[FabricFault]) -> FabricFault:
    """Being blamed again, among slower partners or by an older run, must not lower the bar."""
    needs_gbs, trial = dict(fault.needs_gbs), fault.trial
    for earlier in old:
        if trial.is_like(earlier.trial):
            for device in needs_gbs.keys() & earlier.needs_gbs.keys():
                needs_gbs[device] = max(needs_gbs[device], earlier.needs_gbs[device])
                trial = max(trial, earlier.trial, key=lambda each: each.time)
    return FabricFault(finding=fault.finding, trial=trial, needs_gbs=needs_gbs)
