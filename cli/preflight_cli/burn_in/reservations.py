"""A burn-in's two reservations, which are also its only record.

One holds the nodes and their partners, and ends by itself. The other, the guard, holds the nodes
that were undrained, and does not. So a burn-in that is killed gives the partners back in time, and
never the suspects.
"""

import os
import pwd
import re
import socket
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import psutil

from preflight import hostlist
from preflight.scheduler.slurm import Slurm, SlurmError

PREFIX = "preflight-burn-in"
GUARD = "-guard"
_OURS = re.compile(rf"{PREFIX}-(.+)-(\d{{1,9}})(?:{GUARD})?")
_FIELDS = re.compile(
    r"^ReservationName=(.+?) StartTime=(\d+) EndTime=(\d+) .*?\sNodes=(\S*)", re.M | re.S
)


@dataclass(frozen=True)
class Reservation:
    name: str
    start: float
    end: float
    nodes: frozenset[str]


@dataclass(frozen=True)
class Owner:
    """The process that runs a burn-in. Its reservations are named after it."""

    host: str
    pid: int

    @classmethod
    def this_process(cls) -> "Owner":
        return cls(re.sub(r"[^\w.-]", "-", socket.gethostname(), flags=re.A), os.getpid())

    @classmethod
    def of(cls, reservation: Reservation) -> "Owner | None":
        found = _OURS.fullmatch(reservation.name)
        return cls(found[1], int(found[2])) if found else None

    @property
    def reservation(self) -> str:
        return f"{PREFIX}-{self.host}-{self.pid}"

    @property
    def guard(self) -> str:
        return self.reservation + GUARD

    def is_gone(self, existing: Collection[str]) -> bool:
        """Of a process on another machine, only the end of its reservation tells."""
        me = Owner.this_process()
        if self.host != me.host:
            return self.reservation not in existing
        try:
            return self == me or "burn-in" not in psutil.Process(self.pid).cmdline()
        except psutil.NoSuchProcess:
            return True
        except psutil.AccessDenied:
            return False


def list_reservations(slurm: Slurm) -> dict[str, Reservation]:
    shown = slurm.run("show", "reservation")
    found = {
        name: Reservation(name, float(start), float(end), _expand(nodes))
        for name, start, end, nodes in _FIELDS.findall(shown)
    }
    # One that was overlooked could let a job in.
    if len(found) != len(re.findall("^ReservationName=", shown, re.M)):
        raise SlurmError("cannot read what `scontrol show reservation` printed")
    return found


def abandoned(existing: Mapping[str, Reservation]) -> list[Owner]:
    """The burn-ins that have died and left a reservation."""
    owners = dict.fromkeys(filter(None, map(Owner.of, existing.values())))
    return [owner for owner in owners if owner.is_gone(existing)]


def reserve(slurm: Slurm, name: str, nodes: Collection[str], minutes: int | None) -> None:
    """MAINT lets it overlap others, never swaps a drained node for another, and stops the agents'
    own benchmarks. Slurm refuses if a job is running on any of the nodes.
    """
    slurm.run(
        *("create", "reservation", f"ReservationName={name}", "StartTime=now", "Flags=MAINT"),
        f"Duration={minutes or 'UNLIMITED'}",
        f"Users={pwd.getpwuid(os.geteuid()).pw_name}",
        f"Nodes={hostlist.fold(nodes)}",
    )


def narrow(slurm: Slurm, name: str, nodes: Collection[str]) -> None:
    slurm.run("update", f"ReservationName={name}", f"Nodes={hostlist.fold(nodes)}")


def delete(slurm: Slurm, name: str) -> None:
    if name in list_reservations(slurm):
        slurm.run("delete", f"ReservationName={name}")


def _expand(nodes: str) -> frozenset[str]:
    return frozenset(() if nodes in ("", "(null)") else hostlist.expand(nodes))
