"""Chooses and reserves a burn-in's nodes, so that no other job reaches them even if it dies.

A burn-in has two reservations, which are also its only record. The timed one holds the nodes and
their partners, and ends by itself. The guard holds the nodes that were undrained, and never ends.
So a burn-in that is killed frees its partners in time, but never the suspect nodes.
"""

import os
import re
import socket
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

import psutil

from preflight.model import hostlist
from preflight.model.api import NodeDetail, NodeSummary
from preflight.model.base_record import clip
from preflight.model.errors import PreflightError
from preflight.model.toml_files import suggest
from preflight.model.units import format_count
from preflight.policy.drain_state import REASON_PREFIX, SchedulerNode
from preflight.scheduler.protocol import Reservation, Reservations, Scheduler, SchedulerError
from preflight_agent.reporting.client import Client

NAME_PREFIX = "preflight-burn-in"
GUARD_SUFFIX = "-guard"
FALLBACK_REASON = f"{REASON_PREFIX}burn-in was interrupted"
DEFAULT_PARTNERS = 3
MIN_PARTNERS = 2  # with one, a slow pair does not show which end is slow
# Problems in these areas do not make a node a worse partner.
NON_FABRIC_AREAS = {"host", "numa", "software", "site"}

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


def require_ready(names: Sequence[str], slurm_nodes: Mapping[str, SchedulerNode]) -> None:
    """Raise PreflightError unless each node is up, has no job, and has no drain but ours."""
    if missing := [name for name in names if name not in slurm_nodes]:
        hint = clip(suggest(missing[0], slurm_nodes), 80)
        raise PreflightError(f"Slurm has no node {hostlist.fold(missing)}; {hint}")
    nodes = [slurm_nodes[name] for name in names]
    drained = [node for node in nodes if node.is_drained and node.reason]
    if foreign := [node for node in drained if not node.reason.startswith(REASON_PREFIX)]:
        listed = _fold(foreign)
        raise PreflightError(
            f"{listed}: drained by someone else for '{clip(foreign[0].reason, 60)}'. To hand it "
            f"over to Preflight, run `preflight block '{listed}'`, then `scontrol update "
            f"nodename='{listed}' state=drain reason={REASON_PREFIX}burn-in`"
        )
    if down := [node for node in nodes if node.is_someone_elses or not node.is_responding]:
        raise PreflightError(
            f"{_fold(down)}: {down[0].state} in Slurm; bring it up first. If that needs `scontrol "
            "update state=resume`, run `preflight block` first, so that it is drained again"
        )
    if busy := [node for node in nodes if node.is_busy]:
        raise PreflightError(
            f"{_fold(busy)}: a job is running; run `preflight block` to keep the next one off, "
            "and wait for the job to end"
        )


def require_unreserved(names: Sequence[str], reservations: Iterable[Reservation]) -> None:
    """Raise PreflightError if one of the nodes is in one of the reservations."""
    for reservation in reservations:
        if shared := hostlist.fold(reservation.nodes.intersection(names)):
            advice = "wait until it ends, or remove the node from it"
            if owner := Owner.from_reservation(reservation):
                advice = (
                    f"it belongs to a burn-in by process {owner.pid} on {owner.host}. If that has "
                    "died, run this command there"
                )
            raise PreflightError(f"{shared}: in the reservation {clip(reservation.name)}; {advice}")


def shared_partitions(nodes: Iterable[SchedulerNode]) -> frozenset[str]:
    """Return the partitions that hold all of the nodes. Raise PreflightError if there is none."""
    if shared := frozenset.intersection(*(node.partitions for node in nodes)):
        return shared
    raise PreflightError("a job needs all of these nodes in one partition; add them to one")


def choose_partners(
    names: Sequence[str],
    wanted: int | None,
    slurm_nodes: Mapping[str, SchedulerNode],
    reserved: frozenset[str],
    server_nodes: Mapping[str, NodeSummary],
    fetch_detail: Callable[[str], NodeDetail],
) -> list[str]:
    """Choose idle nodes with the same hardware as `names`.

    Healthy ones come before degraded ones, and then the nearest in Slurm's list, which are the
    likeliest to share a switch.
    """
    hardware = {server_nodes[name].hardware for name in names if name in server_nodes} - {""}
    position = {name: index for index, name in enumerate(slurm_nodes)}
    idle = [
        server_nodes[name]
        for name, node in slurm_nodes.items()
        if node.is_available and name in server_nodes and name not in reserved and name not in names
    ]
    idle = [node for node in idle if node.admit and (not hardware or node.hardware in hardware)]
    idle.sort(key=lambda n: (n.state != "healthy", abs(position[n.name] - position[names[0]])))
    # An even number in all, so that no node sits out a round.
    count = DEFAULT_PARTNERS + (len(names) + DEFAULT_PARTNERS) % 2 if wanted is None else wanted
    best: list[str] = []
    for partition in sorted(shared_partitions(slurm_nodes[name] for name in names)):
        if len(best) < count:
            candidates = (n.name for n in idle if partition in slurm_nodes[n.name].partitions)
            good = (name for name in candidates if _is_good_partner(fetch_detail(name)))
            best = max(best, list(islice(good, count)), key=len)
    if len(best) < (needed := MIN_PARTNERS if wanted is None else wanted):
        raise PreflightError(
            f"found {format_count(len(best), 'partner')} and need {needed}: idle, unreserved, "
            "healthy, with the same hardware and in the same partition; "
            f"try later, or give --partners {len(best)}"
        )
    return best


def _is_good_partner(node: NodeDetail) -> bool:
    areas = {finding.area for finding in node.findings if finding.status.is_problem}
    return areas <= NON_FABRIC_AREAS and not (node.stragglers or node.drain or node.silences)


def _fold(nodes: Iterable[SchedulerNode]) -> str:
    return hostlist.fold(node.name for node in nodes)
