"""Reads the kernel log, and collects its hardware events over the current boot."""

import math
import time
from dataclasses import dataclass, replace

from preflight.checks.kernel.events import Event, LogMatch, find_matches, merge_events
from preflight.checks.kernel.excerpt import log_excerpt, parse_excerpt
from preflight.checks.kernel.records import SINCE_BOOT, Record
from preflight.machine import Machine
from preflight.machine.files import KERNEL_LOG
from preflight.machine.readings import Gap, known, parsed
from preflight.machine.saved_kernel_log import LOG_CLOCK

LOG_SECONDS = 120.0  # for the largest saved log; a read that hangs has its own, shorter deadline
_NOT_A_LOG = Gap(
    "unreadable",
    "the kernel log",
    "none of its lines is a kernel message",
    "Save it with `dmesg` or `journalctl -k`, uncompressed and with its time stamps.",
)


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
    """Read the log and add its new events to `previous`.

    Events thus outlast both the ring buffer and a failed read.
    """
    log = previous or KernelLog()
    excerpt = machine.excerpt(KERNEL_LOG, lambda text: log_excerpt(text, log.cursor))
    records = parsed(excerpt, parse_excerpt, KERNEL_LOG)
    if isinstance(records, Gap):
        return replace(log, gap=records)
    if not records:
        return replace(log, gap=_NOT_A_LOG)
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
