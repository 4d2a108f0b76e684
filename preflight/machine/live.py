"""Reads the live machine on which this process runs."""

import os
import socket
import threading
import time
import weakref
from collections.abc import Callable
from datetime import datetime, timezone
from typing import TypeVar

from preflight.machine.base import ExcerptFilter, Machine, ProbeState
from preflight.machine.files import KERNEL_LOG, gap_from_error, list_folder, read_file, read_to_end
from preflight.machine.missing_readings import Gap, Reading, parsed

T = TypeVar("T")


class KernelLogReader:
    """Keeps /dev/kmsg open, and reads only the new records. Each costs a system call."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._descriptor: int | None = None
        self._text = ""

    def read_new_records(self, path: str) -> Gap | None:
        """Add the records that were logged since the last read. Return the gap if that fails."""
        with self._lock:
            if self._descriptor is None:
                try:
                    self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                except OSError as error:
                    return gap_from_error(error, path)
                weakref.finalize(self, os.close, self._descriptor)
            if isinstance(records := read_to_end(self._descriptor, path), Gap):
                return records
            self._text += records.decode(errors="replace")
            return None

    def excerpt(self, path: str, keep: ExcerptFilter) -> Reading[str]:
        """Return what `keep` selects of the last excerpt and of the records read since."""
        with self._lock:
            if isinstance(excerpt := parsed(self._text, keep, path), Gap):
                return Gap("unreadable", path, "unexpected content")
            self._text = excerpt
            return excerpt


class LiveMachine(Machine):
    """The machine on which this process runs."""

    def __init__(self, probe_state: ProbeState, log: KernelLogReader) -> None:
        self.probe_state, self._log = probe_state, log

    def read_bytes(self, path: str) -> Reading[bytes]:
        return self.probe_state.watchdog.read(path, lambda _: read_file(path, path))

    def excerpt(self, path: str, keep: ExcerptFilter) -> Reading[str]:
        if path != KERNEL_LOG:
            return super().excerpt(path, keep)
        # Only the read has a deadline. Filtering a long log on a busy machine is slow, not hung.
        gap = self.probe_state.watchdog.read(path, self._log.read_new_records)
        return self._log.excerpt(path, keep) if gap is None else gap

    def list_dir(self, path: str) -> Reading[list[str]]:
        return self.probe_state.watchdog.read(path, lambda _: list_folder(path, path))

    def resolve(self, path: str) -> Reading[str]:
        return self.probe_state.watchdog.read(path, self._resolve)

    def ask(self, name: str, query: Callable[[], Reading[T]]) -> Reading[T]:
        return query()

    def now(self) -> datetime:
        return datetime.now(timezone.utc)

    def sequence(self) -> int:
        # This clock needs no stored counter, and is not affected when the wall clock is set.
        return time.clock_gettime_ns(time.CLOCK_BOOTTIME) // 1000

    def fallback_name(self) -> str:
        return socket.gethostname()

    def _resolve(self, path: str) -> Reading[str]:
        try:
            os.lstat(path)
            return os.path.realpath(path)
        except OSError as error:
            return gap_from_error(error, path)
