"""Finds whoever leads. Each candidate has one deadline to turn up, and then the next may."""

import ipaddress
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass

from preflight.fabric.messages import Candidate
from preflight.fabric.rank_info import Place
from preflight.scheduler.protocol import Scheduler

LOOPBACK = "127.0.0.1"
KNOCK_SECONDS = 3
LONGEST_PAUSE_SECONDS = 2


class LeaderLostError(Exception):
    """Says what became of it."""


@dataclass(frozen=True)
class Contact:
    candidate: Candidate
    address: str
    own_address: str


def find_leader(
    line: Sequence[Candidate], place: Place, timeout: float, scheduler: Scheduler
) -> Contact | None:
    """Ourselves, if it is our turn and nobody else leads."""

    def knock(candidate: Candidate) -> Contact | None:
        address = address_of(candidate.host, scheduler if place.is_by_slurm else None)
        if address is None:
            return None
        try:
            with socket.create_connection((address, candidate.port), KNOCK_SECONDS) as door:
                # With nobody listening, a port in the ephemeral range can connect to itself.
                own, theirs = door.getsockname(), door.getpeername()
        except OSError:
            return None
        return Contact(candidate, address, own[0].partition("%")[0]) if own != theirs else None

    start = time.monotonic()
    while (turn := int((time.monotonic() - start) // timeout)) < len(line):
        for candidate in line[: turn + 1]:
            if candidate.index == place.index and not candidate.is_served:
                # If we are late, the others have given us up, and we join them.
                heirs = (knock(heir) for heir in line if heir.index > place.index)
                return next(filter(None, heirs), Contact(candidate, LOOPBACK, LOOPBACK))
            if contact := knock(candidate):
                return contact
        waited = time.monotonic() - start
        time.sleep(min(0.1 + place.count / 1000 + waited / 10, LONGEST_PAUSE_SECONDS, timeout / 8))
    return None


def address_of(host: str, scheduler: Scheduler | None) -> str | None:
    """A Slurm name need not be in DNS, and Debian gives a host's own name the address 127.0.1.1."""
    address = _resolve(host)
    if scheduler and (address is None or ipaddress.ip_address(address).is_loopback):
        listed = scheduler.node_address(host)
        return (_resolve(listed) if listed else None) or address
    return address


def _resolve(host: str) -> str | None:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return None
    return str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])
