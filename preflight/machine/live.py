"""Reads the live machine on which this process runs."""

import os
import socket
import time
from collections.abc import Callable
from datetime import datetime, timezone
from typing import TypeVar, cast

from preflight.machine.base import VARIABLES_QUERY, Machine, ProbeState
from preflight.machine.files import KERNEL_LOG, gap_from_error, list_folder, read_file
from preflight.machine.missing_readings import Gap, Reading
from preflight.machine.read_tracker import ReadTracker

T = TypeVar("T")


class LiveMachine(Machine):
    """The machine on which this process runs. With `quick`, queries reuse their last results."""

    def __init__(self, probe_state: ProbeState, quick: bool) -> None:
        self.probe_state = probe_state
        self._quick = quick

    def track_reads(self) -> None:
        self.read_tracker = ReadTracker()

    def read_bytes(self, path: str) -> Reading[bytes]:
        flags = os.O_NONBLOCK if path == KERNEL_LOG else 0
        if (read_tracker := self.read_tracker) and path == KERNEL_LOG:
            read_tracker.follow_log(path)
        data = self.probe_state.watchdog.read(path, lambda _: read_file(path, path, flags))
        if read_tracker:
            read_tracker.note_file(path, path, data)
        return data

    def list_dir(self, path: str) -> Reading[list[str]]:
        names = self.probe_state.watchdog.read(path, lambda _: list_folder(path, path))
        if read_tracker := self.read_tracker:
            read_tracker.note_folder(path, path, names)
        return names

    def resolve(self, path: str) -> Reading[str]:
        return self.probe_state.watchdog.read(path, self._resolve)

    def ask(self, name: str, query: Callable[[], Reading[T]]) -> Reading[T]:
        if not self._quick or name == VARIABLES_QUERY:  # reading the environment is free
            self.probe_state.answers[name] = query()
        not_yet = Gap("unreadable", name, "not queried yet", "Wait for the next full check run.")
        return cast(Reading[T], self.probe_state.answers.get(name, not_yet))

    def now(self) -> datetime:
        return datetime.now(timezone.utc)

    def sequence(self) -> int:
        # This clock needs no stored counter, and is not affected when the wall clock is set.
        return time.clock_gettime_ns(time.CLOCK_BOOTTIME) // 1000

    def fallback_name(self) -> str:
        return socket.gethostname()

    def _resolve(self, path: str) -> Reading[str]:
        if read_tracker := self.read_tracker:
            read_tracker.note_link(path, path)
        try:
            os.lstat(path)
            return os.path.realpath(path)
        except OSError as error:
            return gap_from_error(error, path)
