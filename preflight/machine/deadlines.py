"""Runs probes in threads with deadlines, so that one hung read cannot stall a check run.

A read from a wedged driver or a dead mount cannot be interrupted. When a probe stays in one read
for too long, its thread is abandoned, that path gives a `hung` gap until the read returns, and the
probe restarts in a new thread.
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

from preflight.machine.missing_readings import Gap, GapError, Reading

T = TypeVar("T")

TICK_SECONDS = 0.05
HEAD_START_SECONDS = 0.02  # how long a thread runs alone before the next one starts
READ_SECONDS = 5.0
SECOND_READ_SECONDS = 1.0  # on a device where one read already hangs
DEVICE_SECONDS = 15.0
PROBE_SECONDS = 20.0
MAX_VERIFY_THREADS = 16

# A path, and a test that reads it again and returns whether it is unchanged.
ReadTest = tuple[str, Callable[[], bool]]

_DEVICE = re.compile(r"/sys/bus/pci/devices/[^/]+|/sys/class/\w+/[^/]+")
log = logging.getLogger(__name__)


class Stopwatch:
    """Measures elapsed time, leaving out the time for which this process was not running.

    Being stopped or swapped out is thus never mistaken for a hang. Read it at least once a tick.
    """

    def __init__(self) -> None:
        self._read_at, self._total = time.monotonic(), 0.0

    def seconds(self) -> float:
        """Return the time counted so far."""
        previous, self._read_at = self._read_at, time.monotonic()
        self._total += min(self._read_at - previous, 5 * TICK_SECONDS)
        return self._total


@dataclass(slots=True)
class _PendingRead:
    path: str
    noticed_at: float | None = None


class Probe(Generic[T]):
    """A function that reads one subject, and its deadline. `result` is set when it has run."""

    def __init__(
        self, subject: str, function: Callable[[], T], seconds: float = PROBE_SECONDS
    ) -> None:
        self.subject, self.seconds = subject, seconds
        self._function = function
        self.result: Reading[T] = Gap("hung", subject, f"within {seconds:g} s")
        self.thread = threading.Thread()

    def start(self) -> None:
        """Run the probe in a new thread. The result of any earlier thread is discarded."""
        self.thread = threading.Thread(target=self.run_in_this_thread, daemon=True)
        self.thread.start()

    def run_in_this_thread(self) -> None:
        """Call the function and store its result. An exception becomes a gap."""
        result: Reading[T]
        try:
            result = self._function()
        except GapError as error:
            result = error.gap
        except Exception as error:
            log.debug("probing %s", self.subject, exc_info=True)
            reason = f"a bug in preflight ({error!r})"
            result = Gap("unreadable", self.subject, reason, "Please report it with a snapshot.")
        if threading.current_thread() is self.thread:
            self.result = result


class Watchdog:
    """Runs probes, notices reads that hang, and remembers them between check runs."""

    def __init__(self) -> None:
        self._pending: dict[threading.Thread, _PendingRead] = {}
        self._stuck: dict[threading.Thread, str] = {}
        self.hangs = 0  # the number of reads and probes that have timed out

    def read(self, path: str, operation: Callable[[str], Reading[T]]) -> Reading[T]:
        """Call `operation(path)`, unless this path or two others of its device already hang."""
        if self._stuck:
            stuck_paths = self._stuck_paths_on_device(path)
            if path in stuck_paths or len(stuck_paths) > 1:
                hung_path = path if path in stuck_paths else min(stuck_paths)
                self.hangs += 1
                return Gap("hung", hung_path, f"within {READ_SECONDS:g} s")
        thread = threading.current_thread()
        self._pending[thread] = _PendingRead(path)
        try:
            return operation(path)
        finally:
            del self._pending[thread]
            self._stuck.pop(thread, None)

    def run(self, *probes: Probe[Any]) -> None:
        """Run probes concurrently until each has finished or timed out."""
        for probe in probes:
            probe.start()
            # Most probes finish within this time, and would be slower if they competed for the GIL.
            probe.thread.join(HEAD_START_SECONDS)
        self._wait_for(probes)

    def probe_each(
        self, names: Iterable[str], function: Callable[[str], T]
    ) -> dict[str, Reading[T]]:
        """Probe several devices concurrently, so that their timeouts do not add up."""
        probes = [Probe(name, partial(function, name), DEVICE_SECONDS) for name in names]
        self.run(*probes)
        return {probe.subject: probe.result for probe in probes}

    def all_pass(self, devices: Sequence[Sequence[ReadTest]]) -> bool:
        """Return whether every step passes. A step that hangs fails, and its path is remembered.

        One thread is fastest unless reads are slow, so more are started only then.
        """
        waiting, passed = deque(devices), []
        probes: list[Probe[None]] = []

        def verify_devices() -> None:
            with suppress(IndexError):  # no device is left
                while self._steps_pass(waiting.popleft()):
                    passed.append(True)
            waiting.clear()

        while waiting and not self._stuck and len(probes) < MAX_VERIFY_THREADS:
            probes.append(probe := Probe("the files of the last check run", verify_devices))
            probe.start()
            probe.thread.join(HEAD_START_SECONDS)
        self._wait_for(probes)
        return len(passed) == len(devices)

    def _steps_pass(self, steps: Sequence[ReadTest]) -> bool:
        thread, pending = threading.current_thread(), self._pending
        try:
            for path, test in steps:
                pending[thread] = _PendingRead(path)
                if not test() or self._stuck:
                    return False
            return True
        finally:
            pending.pop(thread, None)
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
                if self._abandon_if_stuck(probe.thread, now):
                    probe.start()
            waiting[0].thread.join(TICK_SECONDS)

    def _abandon_if_stuck(self, thread: threading.Thread, now: float) -> bool:
        """Mark a thread as stuck if its current read is overdue, and return whether it was."""
        read = self._pending.get(thread)
        if read is None:
            return False
        if read.noticed_at is None:
            read.noticed_at = now
        timeout = SECOND_READ_SECONDS if self._stuck_paths_on_device(read.path) else READ_SECONDS
        if now - read.noticed_at < timeout:
            return False
        self._stuck[thread] = read.path
        if self._pending.get(thread) is not read:  # the read has just returned
            self._stuck.pop(thread, None)
        return True

    def _stuck_paths_on_device(self, path: str) -> set[str]:
        device = _device_folder(path)
        return {stuck for stuck in self._stuck.copy().values() if _device_folder(stuck) == device}


def group_by_device(steps: Iterable[ReadTest]) -> list[list[ReadTest]]:
    """Group steps by the device that their paths belong to."""
    devices = defaultdict(list)
    for step in steps:
        devices[_device_folder(step[0])].append(step)
    return list(devices.values())


def _device_folder(path: str) -> str:
    match = _DEVICE.match(path)
    return match[0] if match else path.rpartition("/")[0]
