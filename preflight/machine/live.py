"""Reads the live machine on which this process runs."""

import os
import socket
import time
from collections.abc import Callable
from datetime import datetime, timezone
from typing import TypeVar, cast

from preflight.machine.base import VARIABLES_QUERY, Machine, Memory
from preflight.machine.files import KERNEL_LOG, gap_from, list_folder, read_file
from preflight.machine.read_log import Trail
from preflight.machine.readings import Gap, Reading

T = TypeVar("T")


class LiveMachine(Machine):
    """The machine on which this process runs. With `quick`, queries reuse their last results."""

    def __init__(self, memory: Memory, quick: bool) -> None:
        self.memory = memory
        self._quick = quick

    def leave_trail(self) -> None:
        self.trail = Trail()

    def read_bytes(self, path: str) -> Reading[bytes]:
        flags = os.O_NONBLOCK if path == KERNEL_LOG else 0
        trail = self.trail
        if trail and path == KERNEL_LOG:
            trail.follow_log(path)
        data = self.memory.watch.read(path, lambda _: read_file(path, path, flags))
        if trail:
            trail.note_file(path, path, data)
        return data

    def list_dir(self, path: str) -> Reading[list[str]]:
        names = self.memory.watch.read(path, lambda _: list_folder(path, path))
        if trail := self.trail:
            trail.note_folder(path, path, names)
        return names

    def resolve(self, path: str) -> Reading[str]:
        return self.memory.watch.read(path, self._resolve)

    def ask(self, name: str, query: Callable[[], Reading[T]]) -> Reading[T]:
        if not self._quick or name == VARIABLES_QUERY:  # reading the environment is free
            self.memory.answers[name] = query()
        not_yet = Gap("unreadable", name, "not queried yet", "Wait for the next full check run.")
        return cast(Reading[T], self.memory.answers.get(name, not_yet))

    def now(self) -> datetime:
        return datetime.now(timezone.utc)

    def sequence(self) -> int:
        # This clock needs no stored counter, and is not affected when the wall clock is set.
        return time.clock_gettime_ns(time.CLOCK_BOOTTIME) // 1000

    def fallback_name(self) -> str:
        return socket.gethostname()

    def _resolve(self, path: str) -> Reading[str]:
        if trail := self.trail:
            trail.note_link(path, path)
        try:
            os.lstat(path)
            return os.path.realpath(path)
        except OSError as error:
            return gap_from(error, path)
