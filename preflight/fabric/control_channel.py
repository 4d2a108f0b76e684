"""Mailboxes in the leader's store. Every message is between the leader and one node."""

import time
from collections.abc import Collection, Iterator, Mapping
from threading import Event, Lock, Thread
from typing import Any, TypeVar

from pydantic import ValidationError

from preflight.bench.fork_client import Child, ForkServer
from preflight.fabric.failover import Contact, LeaderLostError
from preflight.fabric.messages import ORDER, Beat, Order, Release
from preflight.fabric.rank_info import Place
from preflight.model.report import Record

HELLO, GOODBYE = "hello", "goodbye"
BEATS_PER_DEADLINE = 5
TICK_SECONDS = 0.05

Shape = TypeVar("Shape", bound=Record)


def open_store(workers: ForkServer, port: int, timeout: float) -> tuple[Child, int | None]:
    """The child that serves it, and its port if it does. Port 0 picks a free one."""
    child = workers.start("stores.serve", port=port)
    serving = child.next(timeout)
    return child, serving["port"] if serving else None


def _store(contact: Contact, place: Place) -> dict[str, Any]:
    prefix = f"{place.prefix}/{contact.candidate.index}"
    return {"host": contact.address, "port": contact.candidate.port, "prefix": prefix}


class Line:
    """One node's end."""

    def __init__(self, workers: ForkServer, contact: Contact, place: Place, timeout: float) -> None:
        self._contact, self._index, self._timeout = contact, place.index, timeout
        store, box = _store(contact, place), f"to/{place.index}"
        self._inbox = workers.start("stores.listen", box=box, visitor=box, **store)
        self._outbox = workers.start("stores.clerk", visitor=f"from/{place.index}", **store)

    def close(self) -> None:
        self._inbox.kill()
        self._outbox.kill()

    def send(self, subject: object, message: Record) -> None:
        self._outbox.tell(leave=[(f"{subject}/{self._index}", message.model_dump_json())])

    def receive(self) -> Order:
        while not (message := self._inbox.next(4 * TICK_SECONDS)):
            self.check()
        return _order(message["value"])

    def unread(self) -> Iterator[Order]:
        while message := self._inbox.next(0):
            yield _order(message["value"])

    def check(self) -> None:
        if self._inbox.ending or self._outbox.ending:
            raise LeaderLostError("closed the connection")
        if self._is_silent():
            time.sleep(10 * TICK_SECONDS)  # if it is we who were stopped, its beats are on the way
            if self._is_silent():
                raise LeaderLostError(f"was silent for {self._timeout:g} s")

    def sign_off(self) -> None:
        """Waits for the store to close, or the job's next command could connect to ours."""
        self.send(GOODBYE, Beat())
        deadline = time.monotonic() + self._timeout
        if self._contact.candidate.is_served:
            self._outbox.tell(fetch=[f"{GOODBYE}/{self._index}"])
            self._outbox.next(self._timeout)
        else:
            while self._inbox.next(deadline - time.monotonic()):
                pass

    def _is_silent(self) -> bool:
        return time.monotonic() - self._inbox.heard_at > self._timeout


class Hub:
    """The leader's end. From now until it is closed, every mailbox gets heartbeats."""

    def __init__(self, workers: ForkServer, contact: Contact, place: Place, timeout: float) -> None:
        self._timeout, self._server = timeout, None
        if not contact.candidate.is_served:
            self._server, port = open_store(workers, contact.candidate.port, timeout)
            if port is None:
                self._server.kill()
                raise LeaderLostError(f"cannot listen there ({self._server.ending or 'it hangs'})")
        self._clerk = workers.start("stores.clerk", visitor="leader", **_store(contact, place))
        self._sent, self._lock = [0] * place.count, Lock()
        self._closed, self._beat_at = Event(), time.monotonic()
        Thread(target=self._beat, daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._clerk.kill()
        if self._server:
            self._server.kill()

    def send(self, orders: Mapping[int, Order]) -> None:
        with self._lock:
            letters = []
            for index, order in orders.items():
                letters.append((f"to/{index}/{self._sent[index]}", order.model_dump_json()))
                self._sent[index] += 1
            self._clerk.tell(put=letters)

    def tell_all(self, order: Beat | Release) -> None:
        """Absent nodes too, since one that is only late must not leave before the others."""
        self.send(dict.fromkeys(range(len(self._sent)), order))

    def fetch(
        self, subject: object, senders: Collection[int], shape: type[Shape]
    ) -> dict[int, Shape | None]:
        """What has come so far, after a short wait if nothing has. None if it is unreadable."""
        keys = {f"{subject}/{index}": index for index in senders}
        self._clerk.tell(fetch=list(keys))
        found = {keys[key]: _read(value, shape) for key, value in self._fetched()}
        self.check()
        if not found:
            time.sleep(TICK_SECONDS)
        return found

    def collect(
        self, subject: object, senders: Collection[int], shape: type[Shape], seconds: float
    ) -> dict[int, Shape | None]:
        found: dict[int, Shape | None] = {}
        deadline, is_last_look = time.monotonic() + seconds, False
        while len(found) < len(senders) and not is_last_look:
            is_last_look = time.monotonic() > deadline
            found |= self.fetch(subject, [i for i in senders if i not in found], shape)
        return found

    def check(self) -> None:
        """A leader that was stopped for a whole deadline has been replaced, and must not speak."""
        if self._has_lapsed():
            raise LeaderLostError(f"was stopped for over {self._timeout:g} s")

    def _has_lapsed(self) -> bool:
        return time.monotonic() - self._beat_at > self._timeout

    def _fetched(self) -> Iterator[tuple[str, str]]:
        while message := self._clerk.next(self._timeout):
            if message["kind"] == "fetched":
                return
            yield message["key"], message["value"]
        raise LeaderLostError(f"lost its store ({self._clerk.ending or 'it hangs'})")

    def _beat(self) -> None:
        while not self._closed.is_set() and not self._has_lapsed():
            self._beat_at = time.monotonic()
            self.tell_all(Beat())
            self._closed.wait(self._timeout / BEATS_PER_DEADLINE)


def _order(value: str) -> Order:
    try:
        return ORDER.validate_json(value)
    except ValidationError as error:
        raise LeaderLostError("cannot be understood (is it another version?)") from error


def _read(value: str, shape: type[Shape]) -> Shape | None:
    try:
        return shape.model_validate_json(value)
    except ValidationError:
        return None
