"""Puts a node's reports in order, and notices when two machines report under one name.

The order comes from the boot id and the sequence number, never from the node's clock.
"""

from enum import Enum, auto

from preflight.model.record import Record
from preflight.model.report import Report

KEPT_BOOTS = 16
# A late report from before a reboot arrives at once or not at all. An old boot that still reports
# after this long is a second machine.
LATE_WINDOW_SECONDS = 120


class Recency(Enum):
    """How a report compares with those that arrived before it."""

    NEWEST = auto()
    OVERTAKEN = auto()  # it is from the current boot, but a later report arrived first
    OBSOLETE = auto()  # it is from a boot that has ended


class Boot(Record):
    """One boot of a node, and its latest report."""

    id: str
    machine_id: str | None = None
    seq: int = -1
    heard_at: float = 0  # when that report arrived
    stirred_at: float | None = None  # when it first reported after another boot had replaced it


class BootHistory(Record):
    """The latest boots that have reported under one node's name."""

    boots: tuple[Boot, ...] = ()  # the current one last
    contested_at: float | None = None  # when two machines were last seen to use this name

    @property
    def boot_id(self) -> str | None:
        """The id of the current boot."""
        return self.boots[-1].id if self.boots else None


def order_report(
    history: BootHistory, report: Report, now: float, silent_after: float
) -> tuple[BootHistory, Recency]:
    """Return the boot history after a report, and how recent that report is."""
    current = history.boots[-1] if history.boots else None
    if report.backlog:  # if its boot is unknown, that is an old boot and not a new one
        is_current = current and report.seq is not None and report.boot_id == current.id
        return history, Recency.OVERTAKEN if is_current else Recency.OBSOLETE
    if report.boot_id is None or report.seq is None:
        return history, Recency.NEWEST
    known = next((boot for boot in history.boots if boot.id == report.boot_id), None)
    if known and report.seq <= known.seq:
        return history, Recency.OVERTAKEN if known is current else Recency.OBSOLETE

    updated = Boot(id=report.boot_id, machine_id=report.machine_id, seq=report.seq, heard_at=now)
    others = [boot for boot in history.boots if boot is not known][-KEPT_BOOTS:]
    if current and known is not current:
        machine_ids = {current.machine_id, report.machine_id} - {None}
        is_other_machine = len(machine_ids) == 2 or (known and _is_running(known, current, now))
        if known and not is_other_machine:
            updated = updated.with_changes(
                stirred_at=now if known.stirred_at is None else known.stirred_at
            )
            return history.with_changes(boots=(updated, *others)), Recency.OBSOLETE
        if is_other_machine and now - current.heard_at < silent_after:
            history = history.with_changes(contested_at=now)
    return history.with_changes(boots=(*others, updated)), Recency.NEWEST


def has_name_conflict(contested_at: float | None, now: float, silent_after: float) -> bool:
    """Return whether two machines have reported under one name within `silent_after`."""
    return contested_at is not None and now - contested_at < silent_after


def _is_running(replaced: Boot, current: Boot, now: float) -> bool:
    """Return whether a boot that seemed to have ended is another machine, still running."""
    if replaced.stirred_at is None:
        return False
    reports_alternate = current.heard_at > replaced.heard_at
    return reports_alternate or now - replaced.stirred_at > LATE_WINDOW_SECONDS
