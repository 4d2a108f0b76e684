"""Reports that the server has yet to hear: a compressed file each, or in memory if the disk fails.

All that is known of a report is in its file's name, and a file appears whole or not at all, so two
processes can share the folder with no lock. At worst both send a report, which is stored once.
"""

import logging
import os
import re
import threading
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path

from pydantic import ValidationError

from preflight.machine.private_files import make_private_folder, open_private
from preflight.model.report import Report
from preflight.model.units import MIB
from preflight_agent.log_once import Trouble

BLOCK_BYTES = 4096  # a file takes up whole ones
MEMORY_BYTES = MIB // 2
KEPT_REJECTED = 20
DRAFT = ".new"

_NAME = re.compile(r"(\d{10,20})-([0-9a-f]{32})-([0-3])-(\d{1,9})-([01])-(\d)\.z", re.A)

log = logging.getLogger(__name__)


class Worth(IntEnum):
    """When the spool is full, the least goes first."""

    REJECTED = 0
    ROUTINE = 1
    REPEATED_FAILURE = 2
    NEWS = 3  # a failure that the report before did not have, a benchmark, or job events


@dataclass(frozen=True, order=True, slots=True)
class Entry:
    number: int  # gives the order, which a clock could not: it may be set back
    id: str
    worth: Worth
    blocks: int
    is_provisional: bool  # judged before the agent knew whether it has a central profile
    strikes: int = 0  # how often the server failed on this report while it took others

    @property
    def name(self) -> str:
        marks = f"{self.worth:d}-{self.blocks}-{self.is_provisional:d}-{self.strikes}"
        return f"{self.number:010}-{self.id}-{marks}.z"


class Spool:
    """With no folder or no room, it writes nothing and keeps no routine report."""

    def __init__(self, folder: Path | None = None, limit_mib: float = 0) -> None:
        self._folder, self._limit = folder if limit_mib else None, int(limit_mib * MIB)
        self._in_memory: dict[Entry, bytes] = {}
        self._lock, self._is_dropping = threading.Lock(), False
        self._trouble = Trouble(f"write to {folder}")

    def put(self, report: Report, worth: Worth, is_provisional: bool = False) -> None:
        if self._folder is None and worth is not Worth.NEWS:
            return
        packed = zlib.compress(report.to_json().encode())
        with self._lock:
            on_disk = self._on_disk()
            number = max((entry.number for entry in [*on_disk, *self._in_memory]), default=0) + 1
            blocks = -(-len(packed) // BLOCK_BYTES)
            self._in_memory[Entry(number, report.id.hex, worth, blocks, is_provisional)] = packed
            self._write_out(on_disk)
            for entry in self._excess(self._in_memory, MEMORY_BYTES):
                del self._in_memory[entry]

    def waiting(self) -> list[Entry]:
        """Oldest first."""
        with self._lock:
            entries = [*self._on_disk(), *self._in_memory]
            waiting = sorted(entry for entry in entries if entry.worth is not Worth.REJECTED)
            self._is_dropping &= bool(waiting)
        return waiting

    def read(self, entry: Entry) -> Report | None:
        """None if it has gone meanwhile, or is damaged."""
        try:
            packed = self._in_memory.get(entry) or self._path(entry).read_bytes()
            return Report.model_validate_json(zlib.decompress(packed))  # which checks a checksum
        except FileNotFoundError:
            pass
        except OSError as error:  # which may pass, so the file stays
            log.warning("cannot read %s: %s", self._path(entry), error.strerror)
        except (zlib.error, ValidationError):
            log.warning("dropping %s: it is damaged", self._path(entry))
            self.remove(entry)
        return None

    def remove(self, entry: Entry) -> bool:
        """Whether it is gone."""
        with self._lock:
            return self._in_memory.pop(entry, None) is not None or self._unlink(entry)

    def set_aside(self, entry: Entry) -> bool:
        return self._rename(entry, replace(entry, worth=Worth.REJECTED))

    def strike(self, entry: Entry) -> bool:
        return self._rename(entry, replace(entry, strikes=entry.strikes + 1))

    def _rename(self, entry: Entry, changed: Entry) -> bool:
        """Whether that could be written down."""
        with self._lock, suppress(OSError):
            if entry in self._in_memory:
                self._in_memory[changed] = self._in_memory.pop(entry)
            else:
                self._path(entry).rename(self._path(changed))
            return True
        return False

    def _write_out(self, on_disk: list[Entry]) -> None:
        """Room is made first, so that the bound holds at every moment."""
        if self._folder is None:
            return
        for entry in self._excess([*on_disk, *self._in_memory], self._limit):
            if self._in_memory.pop(entry, None) is None:
                self._unlink(entry)
        try:
            make_private_folder(self._folder)
            for entry, packed in list(self._in_memory.items()):
                _write_whole(self._path(entry), packed)
                del self._in_memory[entry]
        except OSError as error:
            self._trouble.began(f"{error.strerror}; a few reports wait in memory instead")
        else:
            self._trouble.ended()

    def _excess(self, entries: Iterable[Entry], limit: int) -> list[Entry]:
        """Those that must go for the rest to fit."""
        by_worth = sorted(entries, key=lambda entry: (entry.worth, entry.number))
        surplus = sum(entry.worth is Worth.REJECTED for entry in by_worth) - KEPT_REJECTED
        over, going = sum(entry.blocks for entry in by_worth) - limit // BLOCK_BYTES, []
        for place, entry in enumerate(by_worth):
            if over <= 0 and place >= surplus:
                break
            going.append(entry)
            over -= entry.blocks
        if not self._is_dropping and any(entry.worth for entry in going):
            log.warning("the spool is full, so reports are dropped: routine and old ones first")
            self._is_dropping = True
        return going

    def _on_disk(self) -> list[Entry]:
        entries = []
        with suppress(OSError):
            for name in os.listdir(self._folder) if self._folder else ():
                if found := _NAME.fullmatch(name):
                    number, worth, blocks, provisional, strikes = map(
                        int, found.group(1, 3, 4, 5, 6)
                    )
                    entries.append(
                        Entry(number, found[2], Worth(worth), blocks, bool(provisional), strikes)
                    )
                elif self._folder and name.endswith(f".z{DRAFT}"):
                    # If another process is writing it still, that one will write it again.
                    with suppress(OSError):
                        (self._folder / name).unlink()
                        log.warning("dropping %s: it was never finished", self._folder / name)
        return entries

    def _unlink(self, entry: Entry) -> bool:
        try:
            self._path(entry).unlink(missing_ok=True)
        except OSError as error:
            self._trouble.began(error.strerror)
            return False
        return True

    def _path(self, entry: Entry) -> Path:
        if self._folder is None:
            raise FileNotFoundError(entry.name)
        return self._folder / entry.name


def _write_whole(path: Path, data: bytes) -> None:
    draft = path.with_name(path.name + DRAFT)
    try:
        with open(draft, "wb", opener=open_private) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()
    with suppress(OSError):  # the name too must outlast a power cut, where a folder can be synced
        folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
