"""Names a burn-in's two reservations, which are also its only record.

One holds the nodes and their partners, and ends by itself. The other, the guard, holds the nodes
that were undrained, and does not. So a burn-in that is killed gives the partners back in time, and
never the suspects.
"""

import os
import re
import socket
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import psutil

from preflight.scheduler.protocol import Reservation

PREFIX = "preflight-burn-in"
GUARD = "-guard"
_OURS = re.compile(rf"{PREFIX}-(.+)-(\d{{1,9}})(?:{GUARD})?")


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


def abandoned(existing: Mapping[str, Reservation]) -> list[Owner]:
    """The burn-ins that have died and left a reservation."""
    owners = dict.fromkeys(filter(None, map(Owner.of, existing.values())))
    return [owner for owner in owners if owner.is_gone(existing)]
