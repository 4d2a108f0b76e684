"""The control channel: finds the leader, and carries messages to and from it in a TCPStore."""

import ipaddress
import socket
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from threading import Event, Lock, Thread
from typing import Any, TypeVar

from pydantic import ValidationError

from preflight.bench.fork_client import Child, ForkServer
from preflight.fabric.messages import LEADER_MESSAGE, Candidate, Finish, Heartbeat, LeaderMessage
from preflight.fabric.startup import RankInfo
from preflight.model.base_record import Record
from preflight.scheduler.protocol import BatchScheduler

LOOPBACK = "127.0.0.1"
CONNECT_SECONDS = 3
MAX_PAUSE_SECONDS = 2
HELLO, GOODBYE = "hello", "goodbye"
HEARTBEATS_PER_TIMEOUT = 5
POLL_SECONDS = 0.05

Reply = TypeVar("Reply", bound=Record)


class LeaderLostError(Exception):
    """The leader is gone. The message continues a sentence that begins with its name."""


@dataclass(frozen=True)
class LeaderContact:
    """The leader that was found, its address, and our own address on the route to it."""

    candidate: Candidate
    address: str
    own_address: str


def find_leader(
    candidates: Sequence[Candidate], rank_info: RankInfo, timeout: float, scheduler: BatchScheduler
) -> LeaderContact | None:
    """Return the first candidate that answers, or None if none does.

    Each has one timeout to appear before the next may take over. This node leads if its turn comes
    and no other node leads.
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
                later = [other for other in candidates if other.node_rank > rank_info.node_rank]
                ourselves = LeaderContact(candidate, LOOPBACK, LOOPBACK)
                return next(filter(None, map(try_connecting, later)), ourselves)
            if contact := try_connecting(candidate):
                return contact
        waited = time.monotonic() - start
        pause = 0.1 + rank_info.node_count / 1000 + waited / 10  # a large job backs off more
        time.sleep(min(pause, MAX_PAUSE_SECONDS, timeout / 8))
    return None


def resolve_node(host: str, scheduler: BatchScheduler | None) -> str | None:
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
    *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)  # IPv4 first
    return str(address[0])


def open_store(fork_server: ForkServer, port: int, timeout: float) -> tuple[Child, int | None]:
    """Serve a store on `port`, or any if 0. Return the child, and its port unless it failed."""
    child = fork_server.start("between_nodes.store_server", port=port)
    serving = child.next_message(timeout)
    return child, serving["port"] if serving else None


class MemberChannel:
    """A node's end of the control channel."""

    def __init__(
        self, fork_server: ForkServer, contact: LeaderContact, rank_info: RankInfo, timeout: float
    ) -> None:
        self._contact = contact
        self._node_rank = rank_info.node_rank
        self._timeout = timeout
        store = _store_connection(contact, rank_info)
        inbox, outbox = f"to/{rank_info.node_rank}", f"from/{rank_info.node_rank}"
        self._inbox = fork_server.start("between_nodes.store_listener", queue=inbox, **store)
        self._outbox = fork_server.start("between_nodes.store_client", client=outbox, **store)

    def close(self) -> None:
        """Kill the store's client processes."""
        self._inbox.kill()
        self._outbox.kill()

    def send(self, topic: object, message: Record) -> None:
        """Publish a message for the leader to fetch under `topic`."""
        self._outbox.send(publish=[(f"{topic}/{self._node_rank}", message.model_dump_json())])

    def receive(self) -> LeaderMessage:
        """Wait for the leader's next message, or raise `LeaderLostError`."""
        while not (message := self._inbox.next_message(4 * POLL_SECONDS)):
            self.check_leader()
        return _parse_leader_message(message["value"])

    def unread(self) -> Iterator[LeaderMessage]:
        """Yield the messages that have already arrived, without waiting."""
        while message := self._inbox.next_message(0):
            yield _parse_leader_message(message["value"])

    def check_leader(self) -> None:
        """Raise `LeaderLostError` if the connection closed or the heartbeats stopped."""
        if self._inbox.exit_reason or self._outbox.exit_reason:
            raise LeaderLostError("closed the connection")
        if self._is_silent():
            time.sleep(10 * POLL_SECONDS)  # if we were suspended, heartbeats are still queued
            if self._is_silent():
                raise LeaderLostError(f"was silent for {self._timeout:g} s")

    def say_goodbye(self) -> None:
        """Tell the leader that we are done, and wait for its store to close.

        Otherwise the job's next command could connect to this run's store. If the store outlasts
        the run, wait only until it has our goodbye.
        """
        self.send(GOODBYE, Heartbeat())
        deadline = time.monotonic() + self._timeout
        if self._contact.candidate.has_store:
            self._outbox.send(fetch=[f"{GOODBYE}/{self._node_rank}"])
            self._outbox.next_message(self._timeout)
        else:
            while self._inbox.next_message(deadline - time.monotonic()):
                pass

    def _is_silent(self) -> bool:
        return time.monotonic() - self._inbox.last_message_at > self._timeout


class LeaderChannel:
    """The leader's end of the control channel. It sends heartbeats until it is closed."""

    def __init__(
        self, fork_server: ForkServer, contact: LeaderContact, rank_info: RankInfo, timeout: float
    ) -> None:
        self._timeout = timeout
        self._server = None
        if not contact.candidate.has_store:
            self._server, port = open_store(fork_server, contact.candidate.port, timeout)
            if port is None:
                self._server.kill()
                cause = self._server.exit_reason or "it hangs"
                raise LeaderLostError(f"cannot listen on its port ({cause})")
        store = _store_connection(contact, rank_info)
        self._client = fork_server.start("between_nodes.store_client", client="leader", **store)
        self._sent = [0] * rank_info.node_count  # how many messages each node has been sent
        self._lock = Lock()
        self._closed = Event()
        self._last_heartbeat_at = time.monotonic()
        Thread(target=self._send_heartbeats, daemon=True).start()

    def close(self) -> None:
        """Stop the heartbeats, and the store if it is ours."""
        self._closed.set()
        self._client.kill()
        if self._server:
            self._server.kill()

    def send(self, messages: Mapping[int, LeaderMessage]) -> None:
        """Send each node its message, given by node rank."""
        with self._lock:
            entries = []
            for node_rank, message in messages.items():
                key = f"to/{node_rank}/{self._sent[node_rank]}"
                entries.append((key, message.model_dump_json()))
                self._sent[node_rank] += 1
            self._client.send(set=entries)

    def broadcast(self, message: Heartbeat | Finish) -> None:
        """Send a message to every node, even an absent one: it may only be late."""
        self.send(dict.fromkeys(range(len(self._sent)), message))

    def fetch(
        self, topic: object, senders: Collection[int], reply_type: type[Reply]
    ) -> dict[int, Reply | None]:
        """Return the messages that these nodes have published under `topic`, by node rank.

        An unreadable one is None. If there are none yet, pause briefly, so that callers can poll.
        """
        keys = {f"{topic}/{node_rank}": node_rank for node_rank in senders}
        self._client.send(fetch=list(keys))
        received: dict[int, Reply | None] = {}
        while (message := self._client.next_message(self._timeout)) and "key" in message:
            try:
                received[keys[message["key"]]] = reply_type.model_validate_json(message["value"])
            except ValidationError:
                received[keys[message["key"]]] = None
        if not message:  # otherwise it is the closing `fetched`
            raise LeaderLostError(f"lost its store ({self._client.exit_reason or 'it hangs'})")
        self.check_still_leader()
        if not received:
            time.sleep(POLL_SECONDS)
        return received

    def collect(
        self, topic: object, senders: Collection[int], reply_type: type[Reply], seconds: float
    ) -> dict[int, Reply | None]:
        """Fetch until every sender has published, or `seconds` have passed."""
        received: dict[int, Reply | None] = {}
        deadline = time.monotonic() + seconds
        is_last_try = False
        while len(received) < len(senders) and not is_last_try:
            is_last_try = time.monotonic() > deadline
            missing = [rank for rank in senders if rank not in received]
            received |= self.fetch(topic, missing, reply_type)
        return received

    def check_still_leader(self) -> None:
        """Raise `LeaderLostError` if we were suspended for so long that a successor took over."""
        if self._has_missed_heartbeats():
            raise LeaderLostError(f"was suspended for over {self._timeout:g} s")

    def _has_missed_heartbeats(self) -> bool:
        return time.monotonic() - self._last_heartbeat_at > self._timeout

    def _send_heartbeats(self) -> None:
        while not self._closed.is_set() and not self._has_missed_heartbeats():
            self._last_heartbeat_at = time.monotonic()
            self.broadcast(Heartbeat())
            self._closed.wait(self._timeout / HEARTBEATS_PER_TIMEOUT)


def _store_connection(contact: LeaderContact, rank_info: RankInfo) -> dict[str, Any]:
    prefix = f"{rank_info.prefix}/{contact.candidate.node_rank}"
    return {"host": contact.address, "port": contact.candidate.port, "prefix": prefix}


def _parse_leader_message(value: str) -> LeaderMessage:
    try:
        return LEADER_MESSAGE.validate_json(value)
    except ValidationError as error:
        raise LeaderLostError("sent an unreadable message (it may run another version)") from error
