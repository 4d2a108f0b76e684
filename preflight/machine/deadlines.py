"""Deadlines for reads. A read from a wedged driver or a dead mount cannot be interrupted.

So each probe runs in a thread. When one sits in a single read for too long, the thread is left
there, that path answers "hung" from then on, and the probe starts again without it.
"""

import logging
import re
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from preflight.machine.readings import Gap, GapError, Reading

T = TypeVar("T")

TICK_SECONDS = 0.05
HEAD_START_SECONDS = 0.02
READ_SECONDS = 5.0
SECOND_READ_SECONDS = 1.0  # for a device that has already hung one read
DEVICE_SECONDS = 15.0
PROBE_SECONDS = 20.0
MOST_READERS = 16

# A path, and a test that reads it.
Step = tuple[str, Callable[[], bool]]

_DEVICE = re.compile(r"/sys/bus/pci/devices/[^/]+|/sys/class/\w+/[^/]+")
log = logging.getLogger(__name__)


class Stopwatch:
    """Counts only the time in which we were running, so that being stopped or swapped out
    ourselves is never taken for somebody else's hang. Read it at least every tick.
    """

    def __init__(self) -> None:
        self._read_at, self._total = time.monotonic(), 0.0

    def seconds(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        self._total += min(self._read_at - before, 5 * TICK_SECONDS)
        return self._total


@dataclass(slots=True)
class _Read:
    path: str
    first_seen: float | None = None


class Probe(Generic[T]):
    """Something to find out. `Watch.run` fills in `result`."""

    def __init__(self, subject: str, find: Callable[[], T], seconds: float = PROBE_SECONDS) -> None:
        self.subject, self.seconds = subject, seconds
        self._find = find
        self.result: Reading[T] = Gap("hung", subject, f"within {seconds:g} s")
        self.thread = threading.Thread()

    def start(self) -> None:
        self.thread = threading.Thread(target=self._attempt, daemon=True)
        self.thread.start()

    def _attempt(self) -> None:
        result: Reading[T]
        try:
            result = self._find()
        except GapError as error:
            result = error.gap
        except Exception as error:
            log.debug("probing %s", self.subject, exc_info=True)
            why = f"a bug in preflight ({error!r})"
            result = Gap("unreadable", self.subject, why, "Please report it, with a snapshot.")
        if threading.current_thread() is self.thread:
            self.result = result


class Watch:
    def __init__(self) -> None:
        self._reading: dict[threading.Thread, _Read] = {}
        self._stuck: dict[threading.Thread, str] = {}
        self.hangs = 0  # grows whenever a read or a probe is given up on

    def read(self, path: str, operation: Callable[[str], Reading[T]]) -> Reading[T]:
        if self._stuck:
            neighbours = self._stuck_beside(path)
            if path in neighbours or len(neighbours) > 1:
                culprit = path if path in neighbours else min(neighbours)
                self.hangs += 1
                return Gap("hung", culprit, f"within {READ_SECONDS:g} s")
        thread = threading.current_thread()
        self._reading[thread] = _Read(path)
        try:
            return operation(path)
        finally:
            del self._reading[thread]
            self._stuck.pop(thread, None)

    def run(self, *probes: Probe[Any]) -> None:
        """Run them side by side, until each has finished or is out of time."""
        for probe in probes:
            probe.start()
            # Most finish within this. Threads that all want the interpreter at once take longer.
            probe.thread.join(HEAD_START_SECONDS)
        self._wait_for(probes)

    def each(self, names: Iterable[str], find: Callable[[str], T]) -> dict[str, Reading[T]]:
        """Probe several devices side by side, so that their hangs do not add up."""
        probes = [Probe(name, partial(find, name), DEVICE_SECONDS) for name in names]
        self.run(*probes)
        return {probe.subject: probe.result for probe in probes}

    def all_hold(self, devices: Sequence[Sequence[Step]]) -> bool:
        """Whether every test passes. One that hangs does not, and its path is then known to hang.

        One thread is the quickest until reads are slow, so others join it only then.
        """
        waiting, passed = deque(devices), []
        probes: list[Probe[None]] = []

        def take_turns() -> None:
            with suppress(IndexError):  # none is left
                while self._each_holds(waiting.popleft()):
                    passed.append(True)
            waiting.clear()

        while waiting and not self._stuck and len(probes) < MOST_READERS:
            probes.append(probe := Probe("what was read before", take_turns))
            probe.start()
            probe.thread.join(HEAD_START_SECONDS)
        self._wait_for(probes)
        return len(passed) == len(devices)

    def _each_holds(self, steps: Sequence[Step]) -> bool:
        thread, reading = threading.current_thread(), self._reading
        try:
            for path, holds in steps:
                reading[thread] = _Read(path)
                if not holds() or self._stuck:
                    return False
            return True
        finally:
            reading.pop(thread, None)
            self._stuck.pop(thread, None)

    def _wait_for(self, probes: Sequence[Probe[Any]]) -> None:
        stopwatch = Stopwatch()
        while True:
            now = stopwatch.seconds()
            unfinished = [probe for probe in probes if probe.thread.is_alive()]
            waiting = [probe for probe in unfinished if now < probe.seconds]
            if not waiting:
                self.hangs += len(unfinished)
                return
            for probe in waiting:
                if self._give_up_on(probe.thread, now):
                    probe.start()
            waiting[0].thread.join(TICK_SECONDS)

    def _give_up_on(self, thread: threading.Thread, now: float) -> bool:
        read = self._reading.get(thread)
        if read is None:
            return False
        if read.first_seen is None:
            read.first_seen = now
        patience = SECOND_READ_SECONDS if self._stuck_beside(read.path) else READ_SECONDS
        if now - read.first_seen < patience:
            return False
        self._stuck[thread] = read.path
        if self._reading.get(thread) is not read:  # it came back at this very moment
            self._stuck.pop(thread, None)
        return True

    def _stuck_beside(self, path: str) -> set[str]:
        device = _device_of(path)
        return {stuck for stuck in self._stuck.copy().values() if _device_of(stuck) == device}


def by_device(steps: Iterable[Step]) -> list[list[Step]]:
    devices = defaultdict(list)
    for step in steps:
        devices[_device_of(step[0])].append(step)
    return list(devices.values())


def _device_of(path: str) -> str:
    match = _DEVICE.match(path)
    return match[0] if match else path.rpartition("/")[0]
