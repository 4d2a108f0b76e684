"""Stores unsent reports, each in a compressed file, or in memory if the disk fails.

A report's metadata is all in its file name, and a file appears complete or not at all, so two
processes can share the folder with no lock. At worst both send a report, which is stored once.
"""

import logging
import math
import os
import re
import threading
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from preflight.machine.files import make_private_folder
from preflight.model.report import Report
from preflight.model.units import MIB
from preflight_agent.log_once import RecurringError
from preflight_agent.state_file import TEMP_SUFFIX, write_atomically

BLOCK_BYTES = 4096  # a file takes up whole blocks
MAX_MEMORY_BYTES = MIB // 2
MAX_REJECTED = 20

_FILE_NAME = re.compile(r"(\d{10,20})-([0-9a-f]{32})-([0-3])-(\d{1,9})-([01])-(\d)\.z", re.A)

log = logging.getLogger(__name__)


class Priority(IntEnum):
    """How much a report matters. When the spool is full, the lowest is dropped first."""

    REJECTED = 0
    ROUTINE = 1
    REPEATED_FAILURE = 2
    NEWS = 3  # has a new failure, a benchmark result or job events


@dataclass(frozen=True, order=True, slots=True)
class Entry:
    """A spooled report's metadata, which is also its file name."""

    number: int  # gives the order; a timestamp would not, since the clock may be set back
    id: str
    priority: Priority
    blocks: int
    is_provisional: bool  # checked before the agent knew whether the server has a profile for it
    failed_attempts: int = 0  # how often the server failed on this report while it accepted others

    @classmethod
    def parse(cls, name: str) -> "Entry | None":
        """Return the entry that a file name encodes, or None for any other file."""
        if not (match := _FILE_NAME.fullmatch(name)):
            return None
        number, priority, blocks, provisional, attempts = map(int, match.group(1, 3, 4, 5, 6))
        return cls(number, match[2], Priority(priority), blocks, bool(provisional), attempts)

    @property
    def name(self) -> str:
        fields = f"{self.priority:d}-{self.blocks}-{self.is_provisional:d}-{self.failed_attempts}"
        return f"{self.number:010}-{self.id}-{fields}.z"


class Spool:
    """A size-limited queue of reports. With no folder or no room, it keeps only news, in RAM."""

    def __init__(self, folder: Path | None = None, limit_mib: float = 0) -> None:
        self._folder = folder if limit_mib else None
        self._limit = int(limit_mib * MIB)
        self._in_memory: dict[Entry, bytes] = {}
        self._lock = threading.Lock()
        self._has_logged_drop = False
        self._write_error = RecurringError(f"write to {folder}")

    def put(self, report: Report, priority: Priority, is_provisional: bool = False) -> None:
        """Add a report, and drop others if that makes the spool too large."""
        if self._folder is None and priority is not Priority.NEWS:
            return
        compressed = zlib.compress(report.to_json().encode())
        with self._lock:
            on_disk = self._list_files()
            number = max((entry.number for entry in [*on_disk, *self._in_memory]), default=0) + 1
            blocks = math.ceil(len(compressed) / BLOCK_BYTES)
            entry = Entry(number, report.id.hex, priority, blocks, is_provisional)
            self._in_memory[entry] = compressed
            self._flush(on_disk)
            for dropped in self._entries_to_drop(self._in_memory, MAX_MEMORY_BYTES):
                del self._in_memory[dropped]

    def waiting(self) -> list[Entry]:
        """Return the reports that are still to be sent, oldest first."""
        with self._lock:
            entries = [*self._list_files(), *self._in_memory]
            waiting = sorted(entry for entry in entries if entry.priority is not Priority.REJECTED)
            self._has_logged_drop &= bool(waiting)
        return waiting

    def read(self, entry: Entry) -> Report | None:
        """Return an entry's report, or None if it is gone, unreadable or damaged."""
        try:
            compressed = self._in_memory.get(entry) or self._path(entry).read_bytes()
            return Report.model_validate_json(zlib.decompress(compressed))  # zlib has a checksum
        except FileNotFoundError:
            pass
        except OSError as error:  # it may be temporary, so the file stays
            log.warning("cannot read %s: %s", self._path(entry), error.strerror)
        except (zlib.error, ValidationError):
            log.warning("dropping %s: it is damaged", self._path(entry))
            self.remove(entry)
        return None

    def remove(self, entry: Entry) -> bool:
        """Delete a report, and return whether that worked."""
        with self._lock:
            return self._in_memory.pop(entry, None) is not None or self._unlink(entry)

    def update(self, entry: Entry, **changes: Any) -> bool:
        """Change an entry's metadata, and return whether that worked."""
        changed = replace(entry, **changes)
        with self._lock, suppress(OSError):
            if entry in self._in_memory:
                self._in_memory[changed] = self._in_memory.pop(entry)
            else:
                self._path(entry).rename(self._path(changed))
            return True
        return False

    def _flush(self, on_disk: list[Entry]) -> None:
        """Move reports from memory to disk. Make room first, so that the limit always holds."""
        if self._folder is None:
            return
        for entry in self._entries_to_drop([*on_disk, *self._in_memory], self._limit):
            if self._in_memory.pop(entry, None) is None:
                self._unlink(entry)
        try:
            make_private_folder(self._folder)
            for entry, compressed in list(self._in_memory.items()):
                write_atomically(self._path(entry), compressed)
                del self._in_memory[entry]
        except OSError as error:
            self._write_error.log(f"{error.strerror}; keeping a few reports in memory instead")
        else:
            self._write_error.clear()

    def _entries_to_drop(self, entries: Iterable[Entry], limit: int) -> list[Entry]:
        """Return the entries that must be dropped for the rest to fit in `limit` bytes."""
        by_priority = sorted(entries, key=lambda entry: (entry.priority, entry.number))
        rejected = sum(entry.priority is Priority.REJECTED for entry in by_priority)
        excess_blocks = sum(entry.blocks for entry in by_priority) - limit // BLOCK_BYTES
        dropped = []
        for index, entry in enumerate(by_priority):
            if excess_blocks <= 0 and index >= rejected - MAX_REJECTED:
                break
            dropped.append(entry)
            excess_blocks -= entry.blocks
        drops_unsent = any(entry.priority is not Priority.REJECTED for entry in dropped)
        if not self._has_logged_drop and drops_unsent:
            log.warning("the spool is full; dropping reports, routine and old ones first")
            self._has_logged_drop = True
        return dropped

    def _list_files(self) -> list[Entry]:
        """Return the entries on disk, and delete partly written files."""
        entries = []
        with suppress(OSError):
            for name in os.listdir(self._folder) if self._folder else ():
                if entry := Entry.parse(name):
                    entries.append(entry)
                elif self._folder and name.endswith(f".z{TEMP_SUFFIX}"):
                    # If another process is still writing it, that process will retry.
                    with suppress(OSError):
                        (self._folder / name).unlink()
                        log.warning("dropping %s: it was only partly written", self._folder / name)
        return entries

    def _unlink(self, entry: Entry) -> bool:
        try:
            self._path(entry).unlink(missing_ok=True)
        except OSError as error:
            self._write_error.log(error.strerror)
            return False
        return True

    def _path(self, entry: Entry) -> Path:
        if self._folder is None:
            raise FileNotFoundError(entry.name)
        return self._folder / entry.name
