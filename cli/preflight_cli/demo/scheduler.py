"""The demo's stand-in for Slurm, which drains and reboots its simulated nodes."""

from collections.abc import Collection, Mapping

from preflight.policy.drain_state import SchedulerNode
from preflight.scheduler.topology import Switches
from preflight.simulate.running_node import RunningNode


class SimulatedScheduler:
    """A `Scheduler` and a `Rebooter`. A reboot is over at once."""

    def __init__(self, nodes: Mapping[str, RunningNode], switches: Switches) -> None:
        self._nodes, self._switches = nodes, switches
        self._reasons: dict[str, str] = {}

    def nodes(self, names: Collection[str] = ()) -> dict[str, SchedulerNode]:
        """Return the named nodes, or all of them."""
        return {name: self._describe(name) for name in names or self._nodes}

    def drain(self, names: Collection[str], reason: str) -> None:
        """Drain these nodes."""
        self._reasons |= dict.fromkeys(names, reason)

    def undrain(self, names: Collection[str]) -> None:
        """End these nodes' drains."""
        self._reasons = {name: why for name, why in self._reasons.items() if name not in names}

    def has_jobs(self, name: str) -> bool:
        """Return whether a job is on the node."""
        return self._nodes[name].is_busy

    def reboot(self, name: str, reason: str) -> None:
        """Reboot a node, which stays drained."""
        self._reasons[name] = reason
        self._nodes[name].reboot()

    def _describe(self, name: str) -> SchedulerNode:
        reason, is_busy = self._reasons.get(name, ""), self.has_jobs(name)
        return SchedulerNode(
            name,
            "simulated",
            reason,
            is_drained=bool(reason),
            is_out_of_service=bool(reason),
            is_busy=is_busy,
            is_idle=not is_busy,
            switches=tuple(self._switches[name]),
        )
