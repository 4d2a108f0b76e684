"""Folds the lines of a log into events: one per part and kind, however often it was logged."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from preflight.kernel_log.classify import BURST_SECONDS, Sighting
from preflight.kernel_log.records import Record
from preflight.kernel_log.rules import COMPLAINT, Severity, recoveries

MAX_EVENTS = 500
STREAK_SECONDS = 3600
UNKNOWN_REPEATS = 10

Kind = tuple[str, str, str]  # area, part and meaning


@dataclass(frozen=True)
class Event:
    latest: Sighting
    count: int
    streak: int  # how many came with less than an hour between one and the next
    burst: Record  # the line that began its latest burst
    recovered: bool = False
    earlier_boot: bool = False  # only a saved log reaches back that far

    @property
    def severity(self) -> Severity:
        return self.latest.rule.severity

    @property
    def gravity(self) -> tuple[bool, int]:
        """A sort key that puts the gravest first."""
        return self.is_over, list(Severity).index(self.severity)

    @property
    def is_over(self) -> bool:
        return self.recovered or self.earlier_boot

    @property
    def is_chatter(self) -> bool:
        """Whether no rule knows it, and it has not come often enough to be worth telling."""
        return self.severity is Severity.UNKNOWN and self.streak < UNKNOWN_REPEATS

    @property
    def is_suspicious(self) -> bool:
        """Whether it is a reason to test that the device still answers."""
        is_mild = self.severity in (Severity.JOB, Severity.NOISE)
        return not (is_mild or self.is_chatter or self.is_over)


def fold(so_far: Iterable[Event], sightings: Iterable[Sighting]) -> tuple[Event, ...]:
    """Oldest first."""
    events = {_kind(event.latest): event for event in so_far}
    for sighting in sightings:
        if sighting.rule.severity is Severity.BOOT:
            if sighting.record.number is None:  # the ring buffer never outlives a boot
                events = {kind: _after_boot(event, sighting) for kind, event in events.items()}
            continue
        if sighting.meaning in recoveries():
            for kind, event in events.items():
                if sighting.meaning in event.latest.rule.until and kind[1] == sighting.part:
                    events[kind] = replace(event, recovered=True)
        if sighting.rule.severity is not Severity.HARMLESS:
            kind = _kind(sighting)
            events[kind] = _counted(events.pop(kind, None), sighting)
            if len(events) > 2 * MAX_EVENTS:
                events = _gravest(events)
    return tuple(_gravest(events).values())


def _kind(sighting: Sighting) -> Kind:
    """Unknown messages are of one kind if they differ only in their numbers."""
    if sighting.rule.severity is Severity.UNKNOWN:
        return sighting.area, sighting.part, re.sub(r"\b[a-f]+\b|\w*\d\w*", "", sighting.text)
    return sighting.area, sighting.part, sighting.meaning


def _gravest(events: dict[Kind, Event]) -> dict[Kind, Event]:
    newest_first = reversed(events)
    kept = set(sorted(newest_first, key=lambda kind: events[kind].gravity)[:MAX_EVENTS])
    return {kind: event for kind, event in events.items() if kind in kept}


def _after_boot(event: Event, boot: Sighting) -> Event:
    is_that_hosts = event.latest.record.host == boot.record.host
    return replace(event, earlier_boot=True) if is_that_hosts and not event.earlier_boot else event


def _counted(event: Event | None, sighting: Sighting) -> Event:
    if event is None or event.earlier_boot:
        return Event(sighting, count=1, streak=1, burst=sighting.record)
    before, now = event.latest.record, sighting.record
    if sighting.rule.severity is Severity.UNKNOWN and _is_one_list(event.latest, sighting):
        return event
    return Event(
        sighting,
        count=event.count + 1,
        streak=event.streak + 1 if now.is_within(STREAK_SECONDS, before) else 1,
        burst=event.burst if now.is_within(BURST_SECONDS, before) else now,
    )


def _is_one_list(first: Sighting, later: Sighting) -> bool:
    """Whether they are lines of one list of rings or registers, which counts as one message."""
    seconds = later.record.since(first.record)
    is_at_once = not re.search(COMPLAINT, later.text) if seconds is None else abs(seconds) < 1
    return is_at_once and later.text != first.text
