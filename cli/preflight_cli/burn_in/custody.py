"""Undrains nodes and drains them again. Whichever step is the last, no other job reaches them."""

from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field

from preflight.model import hostlist
from preflight.model.api import NodeDetail
from preflight.model.errors import PreflightError
from preflight.policy.drain_state import OURS
from preflight.scheduler.protocol import Reservations, Scheduler, SchedulerError
from preflight_agent.server_client import Client
from preflight_cli.burn_in.reservations import Owner

LOST_REASON = f"{OURS}burn-in was interrupted"


@dataclass
class Custody:
    scheduler: Scheduler
    reservations: Reservations
    client: Client
    owner: Owner
    say: Callable[[str], None]
    reasons: dict[str, str] = field(default_factory=dict)

    def take(self, names: Collection[str], partners: Collection[str], minutes: int) -> None:
        self.reservations.create(self.owner.reservation, [*names, *partners], minutes)
        for name in names:
            self.client.ask(
                NodeDetail, "PUT", f"nodes/{name}/trial", params={"seconds": 60 * minutes}
            )
        # Read only now, since until the trial the server could drain or return any of them.
        ours = [node for node in self.scheduler.nodes(names).values() if node.is_ours]
        self.reasons = {node.name: node.reason for node in ours}
        if ours:
            self.reservations.create(self.owner.guard, self.reasons, None)
            guard = self.reservations.by_name().get(self.owner.guard)
            if guard is None or not guard.nodes.issuperset(self.reasons):
                raise SchedulerError("Slurm did not reserve every node, so none was undrained")
        now = self.scheduler.nodes(names).values()
        if taken := hostlist.fold(node.name for node in now if node.is_someone_elses):
            raise PreflightError(f"{taken}: somebody else has just taken it out of service")
        if ours:
            self.scheduler.undrain(self.reasons)

    def give_back(self, on_trial: Collection[str] | None = None) -> None:
        """It needs only what Slurm knows, so it also cleans up after a process that has died."""
        existing = self.reservations.by_name()
        guard, timed = existing.get(self.owner.guard), existing.get(self.owner.reservation)
        guarded = guard.nodes if guard else frozenset()
        self._drain_again(guarded)
        if timed:  # it cannot be deleted while a job uses it
            self.reservations.cancel_jobs(self.owner.reservation)
        # Once more, since an undrain that was interrupted may have reached Slurm late.
        exposed = self._drain_again(guarded)
        reserved = guarded | (timed.nodes if timed else frozenset())
        self._end_trials(reserved if on_trial is None else reserved.intersection(on_trial))
        self.reservations.delete(self.owner.reservation)
        if exposed:
            self.reservations.set_nodes(self.owner.guard, exposed)
            self.say(
                f"{hostlist.fold(exposed)} went down or is rebooting, and Slurm might return it "
                f"to service, so it stays reserved. Drain it, then run `scontrol delete "
                f"reservation={self.owner.guard}`"
            )
        else:
            self.reservations.delete(self.owner.guard)

    def _drain_again(self, names: Collection[str]) -> list[str]:
        """Gives those that cannot be drained without overwriting somebody else's reason."""
        by_reason, exposed = defaultdict(list), []
        for node in self.scheduler.nodes(names).values() if names else ():
            if node.is_drained:
                continue
            if node.is_someone_elses:
                exposed.append(node.name)
            else:
                by_reason[self._reason_of(node.name)].append(node.name)
        for reason, nodes in by_reason.items():
            self.scheduler.drain(nodes, reason)
        return exposed

    def _reason_of(self, name: str) -> str:
        if name in self.reasons:
            return self.reasons[name]
        with suppress(PreflightError):
            drain = self.client.ask(NodeDetail, "GET", f"nodes/{name}", timeout=3).drain
            if drain and drain.reason.startswith(OURS):
                return drain.reason
        return LOST_REASON

    def _end_trials(self, names: Collection[str]) -> None:
        try:
            for name in sorted(names):
                self.client.ask(NodeDetail, "DELETE", f"nodes/{name}/trial")
        except PreflightError as error:
            self.say(f"the trial will end only when its time is up: {error}")
