"""Reserves and undrains nodes for a burn-in, so that no other job reaches them even if it dies.

A burn-in has two reservations, which are also its only record. The timed one holds the nodes and
their partners, and ends by itself. The guard holds the nodes that were undrained, and never ends.
So a burn-in that is killed frees its partners in time, but never the suspect nodes.
"""

import os
import re
import socket
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from preflight.model import hostlist
from preflight.model.api import NodeDetail
from preflight.model.errors import PreflightError
from preflight.policy.drain_state import REASON_PREFIX
from preflight.scheduler.protocol import Reservation, Reservations, Scheduler, SchedulerError
from preflight_agent.reporting.client import Client

NAME_PREFIX = "preflight-burn-in"
GUARD_SUFFIX = "-guard"
FALLBACK_REASON = f"{REASON_PREFIX}burn-in was interrupted"

_RESERVATION_NAME = re.compile(rf"{NAME_PREFIX}-(.+)-(\d{{1,9}})(?:{GUARD_SUFFIX})?")


@dataclass(frozen=True)
class Owner:
    """The process that runs a burn-in. Its reservations are named after it."""

    host: str
    pid: int

    @classmethod
    def this_process(cls) -> "Owner":
        """Return the owner of a burn-in that this process starts."""
        return cls(re.sub(r"[^\w.-]", "-", socket.gethostname(), flags=re.A), os.getpid())

    @classmethod
    def from_reservation(cls, reservation: Reservation) -> "Owner | None":
        """Return a reservation's owner, or None if it is not a burn-in's."""
        match = _RESERVATION_NAME.fullmatch(reservation.name)
        return cls(match[1], int(match[2])) if match else None

    @property
    def timed_reservation(self) -> str:
        return f"{NAME_PREFIX}-{self.host}-{self.pid}"

    @property
    def guard_reservation(self) -> str:
        return self.timed_reservation + GUARD_SUFFIX

    def is_dead(self, reservation_names: Collection[str]) -> bool:
        """Return whether the process is gone. On another host, its reservation must have ended."""
        this_process = Owner.this_process()
        if self.host != this_process.host:
            return self.timed_reservation not in reservation_names
        try:
            return self == this_process or "burn-in" not in psutil.Process(self.pid).cmdline()
        except psutil.NoSuchProcess:
            return True
        except psutil.AccessDenied:
            return False


def find_dead_owners(reservations: Mapping[str, Reservation]) -> list[Owner]:
    """Return the burn-ins that have died and left a reservation behind."""
    owners = dict.fromkeys(filter(None, map(Owner.from_reservation, reservations.values())))
    return [owner for owner in owners if owner.is_dead(reservations)]


@dataclass
class ReservedNodes:
    """Takes nodes for one burn-in and gives them back. It is safe to be killed at any step."""

    scheduler: Scheduler
    reservations: Reservations
    client: Client
    owner: Owner
    log: Callable[[str], None]
    drain_reasons: dict[str, str] = field(default_factory=dict)  # of the nodes that we undrained

    def acquire(self, names: Collection[str], partners: Collection[str], minutes: int) -> None:
        """Reserve the nodes and their partners, open maintenance windows, and undrain the nodes."""
        self.reservations.create(self.owner.timed_reservation, [*names, *partners], minutes)
        for name in names:
            path = f"nodes/{name}/trial"
            self.client.ask(NodeDetail, "PUT", path, params={"seconds": 60 * minutes})
        # Read only now, since outside a maintenance window the server may drain or undrain them.
        drained = [node for node in self.scheduler.nodes(names).values() if node.is_ours]
        self.drain_reasons = {node.name: node.reason for node in drained}
        if drained:
            self.reservations.create(self.owner.guard_reservation, self.drain_reasons, None)
            guard = self.reservations.by_name().get(self.owner.guard_reservation)
            if guard is None or not guard.nodes.issuperset(self.drain_reasons):
                raise SchedulerError("Slurm did not reserve every node, so none was undrained")
        nodes = self.scheduler.nodes(names).values()
        if taken := hostlist.fold(node.name for node in nodes if node.is_someone_elses):
            raise PreflightError(f"{taken}: someone else has just taken it out of service")
        if drained:
            self.scheduler.undrain(self.drain_reasons)

    def release(self, in_maintenance: Collection[str] | None = None) -> None:
        """Drain the nodes again, end their maintenance windows, and delete the reservations.

        It needs only what Slurm knows, so it can also clean up after a process that has died. In
        that case `in_maintenance` is None, which stands for all reserved nodes.
        """
        timed_name, guard_name = self.owner.timed_reservation, self.owner.guard_reservation
        existing = self.reservations.by_name()
        timed, guard = existing.get(timed_name), existing.get(guard_name)
        guarded = guard.nodes if guard else frozenset()
        self._drain_again(guarded)
        if timed:  # it cannot be deleted while a job uses it
            self.reservations.cancel_jobs(timed_name)
        # Once more, since an undrain that was interrupted may have reached Slurm late.
        not_drained = self._drain_again(guarded)
        reserved = guarded | (timed.nodes if timed else frozenset())
        if in_maintenance is not None:
            reserved = reserved.intersection(in_maintenance)
        self._end_maintenance(reserved)
        self.reservations.delete(timed_name)
        if not_drained:
            self.reservations.set_nodes(guard_name, not_drained)
            self.log(
                f"{hostlist.fold(not_drained)} went down or is rebooting, and Slurm might return "
                "it to service, so it stays reserved. Drain it, then run `scontrol delete "
                f"reservation={guard_name}`"
            )
        else:
            self.reservations.delete(guard_name)

    def _drain_again(self, names: Collection[str]) -> list[str]:
        """Drain the nodes. Return those for which that would overwrite someone else's reason."""
        by_reason, not_drained = defaultdict(list), []
        for node in self.scheduler.nodes(names).values() if names else ():
            if node.is_drained:
                continue
            if node.is_someone_elses:
                not_drained.append(node.name)
            else:
                by_reason[self._original_reason(node.name)].append(node.name)
        for reason, nodes in by_reason.items():
            self.scheduler.drain(nodes, reason)
        return not_drained

    def _original_reason(self, name: str) -> str:
        if name in self.drain_reasons:
            return self.drain_reasons[name]
        with suppress(PreflightError):
            drain = self.client.ask(NodeDetail, "GET", f"nodes/{name}", timeout=3).drain
            if drain and drain.reason.startswith(REASON_PREFIX):
                return drain.reason
        return FALLBACK_REASON

    def _end_maintenance(self, names: Collection[str]) -> None:
        try:
            for name in sorted(names):
                self.client.ask(NodeDetail, "DELETE", f"nodes/{name}/trial")
        except PreflightError as error:
            self.log(f"could not end the maintenance window, which will expire by itself: {error}")
