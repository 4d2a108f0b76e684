"""Reads the kernel log, live or saved, and collects its hardware events over the current boot.

The log is first reduced to an excerpt, the text that the rules match. A snapshot stores only that.
"""

import json
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import TypeVar

from preflight.checks.kernel.events import (
    MAX_LINE_LENGTH,
    SINCE_BOOT,
    Event,
    LogMatch,
    Record,
    classify,
    find_matches,
    merge_events,
    parse_kmsg_line,
)
from preflight.checks.kernel.log_formats import parse_saved_log
from preflight.checks.kernel.rules import drivers
from preflight.machine import Machine
from preflight.machine.files import KERNEL_LOG, read_file
from preflight.machine.missing_readings import Gap, Reading, known, parsed
from preflight.model.errors import PreflightError
from preflight.model.text_decoding import MAX_FILE_LINES, decode, strip_colours

T = TypeVar("T")

LOG_CLOCK = "kernel log clock"  # the query for the time on the clock that stamps the records
LOG_SECONDS = 120.0  # for the largest saved log; a read that hangs has its own, shorter deadline
_SAVED_HEADER = "# host, time and text of a saved log's lines about hardware\n"
# A line in another format. No user can add one to /dev/kmsg, which escapes newlines in messages.
_NOT_KMSG = re.compile(r"\n(?!\d{1,4},\d{1,20},\d{1,20}[,;]| |\n|\Z)")
_END_CHARACTERS = 1 << 16


@dataclass(frozen=True)
class KernelLog:
    """The events found in the kernel log so far, and how far it has been read."""

    events: tuple[Event, ...] = ()
    gap: Gap | None = None  # why this check run could not read the log
    missed: int = 0  # records that the ring buffer overwrote before they were read
    cursor: Record | None = None  # the last line that has been counted
    ends: tuple[Record, ...] = ()  # each host's last record
    clock: float | None = None  # now, in seconds since boot; None for a saved log

    def age(self, record: Record) -> float | None:
        """Return a record's age in seconds, if known. In a saved log, now is the last record."""
        ages = [end.seconds_since(record) for end in self.ends if end.host == record.host]
        if self.clock is not None and record.time and record.time[0] == SINCE_BOOT:
            ages.append(self.clock - record.time[1])
        return max((max(age, 0) for age in ages if age is not None), default=None)


def probe_kernel_log(machine: Machine, previous: KernelLog | None) -> KernelLog:
    """Add the log's new events to `previous`, so they outlast the ring buffer or a failed read."""
    log = previous or KernelLog()
    skip_to = None if machine.is_recording else log.cursor
    excerpt = machine.excerpt(KERNEL_LOG, lambda text: log_excerpt(text, skip_to))
    records = parsed(excerpt, parse_excerpt, KERNEL_LOG)
    if isinstance(records, Gap):
        return replace(log, gap=records)
    if not records:
        why = "none of its lines is a kernel message"
        fix = "Save it with `dmesg` or `journalctl -k`, uncompressed and with its time stamps."
        return replace(log, gap=Gap("unreadable", "the kernel log", why, fix, action="none"))
    new = _matches_after(log.cursor, find_matches(records))
    next_number = max((end.number + 1 for end in log.ends if end.number is not None), default=0)
    return KernelLog(
        events=merge_events(log.events, new),
        missed=log.missed + max((records[0].number or 0) - next_number, 0),
        cursor=new[-1].record if new else log.cursor,
        ends=tuple({record.host: record for record in records}.values()),
        clock=_read_clock(machine) if records[-1].number is not None else None,
    )


def _matches_after(cursor: Record | None, matches: list[LogMatch]) -> list[LogMatch]:
    """Return the matches after the cursor. If it has been overwritten, all of them are new."""
    for index in reversed(range(len(matches))):
        if matches[index].record == cursor:
            return matches[index + 1 :]
    return matches


def _read_clock(machine: Machine) -> float | None:
    """Read the monotonic clock. Like the log's stamps, and unlike uptime, it stops in suspend."""
    seconds = known(machine.ask_and_parse(LOG_CLOCK, time.monotonic, float))
    return seconds if seconds is not None and math.isfinite(seconds) else None


def log_excerpt(log: str, cursor: Record | None = None) -> str:
    """Return the excerpt of a log: the matched part of each line that a rule matches.

    The first and last records are kept too, without their text. Of /dev/kmsg, lines well before
    `cursor` are skipped, so that an old flood costs nothing.
    """
    if log.startswith(_SAVED_HEADER):
        return log
    # Undo what terminals, web pages and crashes do to a log. /dev/kmsg escapes all of these.
    for stray in "\0\ufeff\x1e":
        log = log.replace(stray, "")
    log = strip_colours(log.replace("\xa0", " ").replace("\r\n", "\n").replace("\r", "\n"))
    read_up_to = log.find(cursor.kmsg_key) if cursor and cursor.number is not None else 0
    offset = max(read_up_to - MAX_LINE_LENGTH, 0)
    if parse_kmsg_line(log[:_END_CHARACTERS].lstrip("\n")) and not _NOT_KMSG.search(log, offset):
        return _kmsg_excerpt(log, offset)
    return _saved_log_excerpt(log)


def parse_excerpt(excerpt: str) -> list[Record]:
    """Parse an excerpt into records."""
    if not excerpt.startswith(_SAVED_HEADER):
        return _parse_kmsg(excerpt.split("\n"))
    rows = (map(str, json.loads(line)) for line in excerpt.split("\n")[1:-1])
    return [Record(text, stamp, host=host) for host, stamp, text in rows]


def _kmsg_excerpt(log: str, offset: int) -> str:
    # A few lines at each end are parsed to find the first and the last record.
    first_lines = log[:_END_CHARACTERS].split("\n")[:9]
    last_lines = log[-_END_CHARACTERS:].split("\n")[-99:]
    ends = [replace(record, text="") for record in _parse_kmsg([*first_lines, *last_lines])]
    records = [*ends, *_parse_kmsg(_candidate_lines(log, offset))]
    kept = _matched_parts(sorted(records, key=lambda record: record.number or 0))
    return "".join(f"6{record.kmsg_key}-;{record.text}\n" for record in kept)


def _saved_log_excerpt(log: str) -> str:
    hosts = groupby(parse_saved_log(log), key=lambda record: record.host)
    kept = [record for _, records in hosts for record in _matched_parts(list(records))]
    rows = ([record.host, record.stamp, record.text] for record in kept)
    return _SAVED_HEADER + "".join(f"{json.dumps(row)}\n" for row in rows)


def _parse_kmsg(lines: Iterable[str]) -> list[Record]:
    return [record for line in lines if (record := parse_kmsg_line(line))]


def _matched_parts(records: list[Record]) -> list[Record]:
    """Return the matched part of each record, between blanked copies of the first and last."""
    matches = ((record, classify(record.text)) for record in records if record.text)
    kept = [replace(record, text=match.text) for record, match in matches if match]
    return [replace(records[0], text=""), *kept, replace(records[-1], text="")]


def _candidate_lines(log: str, offset: int) -> Iterator[str]:
    """Return the lines with a driver's keyword. Going line by line would be many times slower."""
    spans = set()
    for word in {word for driver in drivers() for word in driver.words}:
        end = offset
        while (position := log.find(word, end)) >= 0:
            end = log.find("\n", position)
            end = len(log) if end < 0 else end
            spans.add((log.rfind("\n", 0, position) + 1, end))
    return (log[start:end] for start, end in sorted(spans) if end - start <= MAX_LINE_LENGTH)


def with_kernel_log(machine: Machine, path: Path) -> Machine:
    """Return a view of `machine` whose kernel log is the file at `path`, for `--kernel-log`."""
    log = read_file(str(path), KERNEL_LOG)
    if isinstance(log, Gap):
        raise PreflightError(f"cannot read the kernel log {path}: {log.why or 'no such file'}")
    if log.count(b"\n") > MAX_FILE_LINES:
        raise PreflightError(f"{path} exceeds the limit of {MAX_FILE_LINES:,} lines; split it")
    return MachineWithLog(machine, decode(log).encode())


class MachineWithLog(Machine):
    """Another machine, with the given text as its kernel log."""

    def __init__(self, machine: Machine, log: bytes) -> None:
        self.probe_state = machine.probe_state
        self._machine, self._log = machine, log

    def read_bytes(self, path: str) -> Reading[bytes]:
        return self._log if path == KERNEL_LOG else self._machine.read_bytes(path)

    def ask(self, name: str, query: Callable[[], Reading[T]]) -> Reading[T]:
        if name == LOG_CLOCK:
            return Gap("absent", name, "does not apply to a saved log")
        return self._machine.ask(name, query)

    def list_dir(self, path: str) -> Reading[list[str]]:
        return self._machine.list_dir(path)

    def resolve(self, path: str) -> Reading[str]:
        return self._machine.resolve(path)

    def unrecorded(self) -> Machine:
        return self._machine

    def now(self) -> datetime:
        return self._machine.now()

    def sequence(self) -> int:
        return self._machine.sequence()

    def fallback_name(self) -> str:
        return self._machine.fallback_name()

    def recorded_name(self) -> str | None:
        return self._machine.recorded_name()
