"""Finds the leader. Each candidate has one timeout to appear, and then the next may take over."""

import ipaddress
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass

from preflight.fabric.messages import Candidate
from preflight.fabric.rank_info import RankInfo
from preflight.scheduler.protocol import Scheduler

LOOPBACK = "127.0.0.1"
CONNECT_SECONDS = 3
MAX_PAUSE_SECONDS = 2


class LeaderLostError(Exception):
    """The leader is gone. The message continues a sentence that begins with its name."""


@dataclass(frozen=True)
class LeaderContact:
    """The leader that was found, its address, and our own address on the route to it."""

    candidate: Candidate
    address: str
    own_address: str


def find_leader(
    candidates: Sequence[Candidate], rank_info: RankInfo, timeout: float, scheduler: Scheduler
) -> LeaderContact | None:
    """Return the first candidate that answers, or None if none does in its time.

    This node leads if its turn comes and no other node leads.
    """

    def try_connecting(candidate: Candidate) -> LeaderContact | None:
        address = resolve_node(candidate.host, scheduler if rank_info.from_slurm else None)
        if address is None:
            return None
        try:
            with socket.create_connection((address, candidate.port), CONNECT_SECONDS) as connection:
                own, peer = connection.getsockname(), connection.getpeername()
        except OSError:
            return None
        if own == peer:  # with no listener, a port in the ephemeral range can connect to itself
            return None
        return LeaderContact(candidate, address, own[0].partition("%")[0])

    start = time.monotonic()
    while (turn := int((time.monotonic() - start) // timeout)) < len(candidates):
        for candidate in candidates[: turn + 1]:
            if candidate.node_rank == rank_info.node_rank and not candidate.has_store:
                # If we are late, a successor already leads, and we follow it.
                successors = (
                    try_connecting(successor)
                    for successor in candidates
                    if successor.node_rank > rank_info.node_rank
                )
                return next(filter(None, successors), LeaderContact(candidate, LOOPBACK, LOOPBACK))
            if contact := try_connecting(candidate):
                return contact
        waited = time.monotonic() - start
        pause = 0.1 + rank_info.node_count / 1000 + waited / 10  # a large job backs off more
        time.sleep(min(pause, MAX_PAUSE_SECONDS, timeout / 8))
    return None


def resolve_node(host: str, scheduler: Scheduler | None) -> str | None:
    """Return a host's IP address, and ask the scheduler if DNS gives no useful one.

    A Slurm name need not be in DNS, and Debian gives a host's own name the address 127.0.1.1.
    """
    address = _resolve(host)
    if scheduler and (address is None or ipaddress.ip_address(address).is_loopback):
        node_address = scheduler.node_address(host)
        return (_resolve(node_address) if node_address else None) or address
    return address


def _resolve(host: str) -> str | None:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return None
    ipv4 = [entry for entry in found if entry[0] == socket.AF_INET]
    *_, socket_address = (ipv4 or found)[0]
    return str(socket_address[0])
