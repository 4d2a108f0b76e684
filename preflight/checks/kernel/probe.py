"""What the kernel has logged about hardware since this boot began."""

import math
import time
from dataclasses import dataclass, replace

from preflight.checks.kernel.events import Event, Sighting, fold, sightings_in
from preflight.checks.kernel.excerpt import hardware_lines, records_in
from preflight.checks.kernel.records import SINCE_BOOT, Record
from preflight.machine import Machine
from preflight.machine.files import KERNEL_LOG
from preflight.machine.readings import Gap, known, parsed
from preflight.machine.saved_kernel_log import LOG_CLOCK

LOG_SECONDS = 120.0  # for the largest saved log; a read that hangs has its own, shorter deadline
_NOT_A_LOG = Gap(
    "unreadable",
    "the kernel log",
    "no line of it could be recognised as the kernel's",
    "Save it with `dmesg` or `journalctl -k`, uncompressed and with its time stamps.",
)


@dataclass(frozen=True)
class KernelLog:
    events: tuple[Event, ...] = ()
    gap: Gap | None = None  # why this pass could not add to them
    missed: int = 0  # records that the ring buffer overwrote before they were read
    cursor: Record | None = None  # the last line that has been counted
    ends: tuple[Record, ...] = ()  # each host's last record
    clock: float | None = None  # seconds since boot; a saved log has no "now" but its end

    def age(self, record: Record) -> float | None:
        ages = [end.since(record) for end in self.ends if end.host == record.host]
        if self.clock is not None and record.time and record.time[0] == SINCE_BOOT:
            ages.append(self.clock - record.time[1])
        return max((max(age, 0) for age in ages if age is not None), default=None)


def probe_kernel_log(machine: Machine, so_far: KernelLog | None) -> KernelLog:
    """Adds what is new to `so_far`, which outlasts both the ring buffer and a failed read."""
    log = so_far or KernelLog()
    excerpt = machine.excerpt(KERNEL_LOG, lambda text: hardware_lines(text, log.cursor))
    records = parsed(excerpt, records_in, KERNEL_LOG)
    if isinstance(records, Gap) or not records:
        return replace(log, gap=records if isinstance(records, Gap) else _NOT_A_LOG)
    new = _after(log.cursor, sightings_in(records))
    next_number = max((end.number + 1 for end in log.ends if end.number is not None), default=0)
    return KernelLog(
        events=fold(log.events, new),
        missed=log.missed + max((records[0].number or 0) - next_number, 0),
        cursor=new[-1].record if new else log.cursor,
        ends=tuple({record.host: record for record in records}.values()),
        clock=_clock(machine) if records[-1].number is not None else None,
    )


def _after(cursor: Record | None, sightings: list[Sighting]) -> list[Sighting]:
    """The oldest records are overwritten first, so once the cursor is gone, all are new."""
    for index in reversed(range(len(sightings))):
        if sightings[index].record == cursor:
            return sightings[index + 1 :]
    return sightings


def _clock(machine: Machine) -> float | None:
    """Like the log's stamps, and unlike the uptime, it stands still while a machine sleeps."""
    seconds = known(machine.ask_for(LOG_CLOCK, time.monotonic, float))
    return seconds if seconds is not None and math.isfinite(seconds) else None
