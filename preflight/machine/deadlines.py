"""Runs probes in threads with deadlines, so that one hung read cannot stall a check run.

A read from a wedged driver or a dead mount cannot be interrupted. When a probe stays in one read
for too long, its thread is abandoned, that path gives a `hung` gap until the read returns, and the
probe restarts in a new thread.
"""

import logging
import re
import threading
import time
from collections.abc import Callable, Iterable, Sequence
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

    thread: threading.Thread  # set when it starts

    def __init__(
        self, subject: str, function: Callable[[], T], seconds: float = PROBE_SECONDS
    ) -> None:
        self.subject, self.seconds = subject, seconds
        self._function = function
        self.result: Reading[T] = Gap("hung", subject, f"within {seconds:g} s")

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
            fix = "Please report it with a snapshot."
            result = Gap("unreadable", self.subject, reason, fix, action="none")
        if threading.current_thread() is self.thread:
            self.result = result


class Watchdog:
    """Runs probes, notices reads that hang, and remembers them between check runs."""

    def __init__(self) -> None:
        self._pending: dict[threading.Thread, _PendingRead] = {}
        self._stuck: dict[threading.Thread, str] = {}

    def read(self, path: str, operation: Callable[[str], Reading[T]]) -> Reading[T]:
        """Call `operation(path)`, unless this path or two others of its device already hang."""
        if self._stuck and (gap := self._known_hang(path)) is not None:
            return gap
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

    def _wait_for(self, probes: Sequence[Probe[Any]]) -> None:
        stopwatch = Stopwatch()
        while True:
            now = stopwatch.seconds()
            waiting = [probe for probe in probes if probe.thread.is_alive() and now < probe.seconds]
            if not waiting:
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

    def _known_hang(self, path: str) -> Gap | None:
        stuck_paths = self._stuck_paths_on_device(path)
        if path not in stuck_paths and len(stuck_paths) < 2:
            return None
        hung_path = path if path in stuck_paths else min(stuck_paths)
        return Gap("hung", hung_path, f"within {READ_SECONDS:g} s")

    def _stuck_paths_on_device(self, path: str) -> set[str]:
        device = _device_folder(path)
        return {stuck for stuck in self._stuck.copy().values() if _device_folder(stuck) == device}


class InlineWatchdog(Watchdog):
    """Runs probes in the caller's thread, which is faster, and leaves the deadline to the caller.

    It avoids the reads that `watchdog` has seen to hang.
    """

    def __init__(self, watchdog: Watchdog | None = None) -> None:
        self._stuck = watchdog._stuck if watchdog else {}

    def read(self, path: str, operation: Callable[[str], Reading[T]]) -> Reading[T]:
        if self._stuck and (gap := self._known_hang(path)) is not None:
            return gap
        return operation(path)

    def run(self, *probes: Probe[Any]) -> None:
        for probe in probes:
            probe.thread = threading.current_thread()
            probe.run_in_this_thread()


def _device_folder(path: str) -> str:
    match = _DEVICE.match(path)
    return match[0] if match else path.rpartition("/")[0]
