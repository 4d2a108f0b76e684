"""Folds the lines of a log into events: one per part and kind, however often it was logged."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from preflight.checks.kernel.records import Record
from preflight.checks.kernel.rules import (
    COMPLAINT,
    PROCESS,
    Driver,
    Rule,
    Severity,
    drivers,
    recoveries,
)
from preflight.model.report import WHOLE_NODE

# MERGED: Applies the rules to the kernel's messages.


BURST_SECONDS = 60
LONGEST_LINE = 8192

# Some lines begin with a process's name: 15 characters that any user can choose.
_BY_A_PROCESS = r".{0,15}(?:\[\d+\]| \(\d+\)[: ]| invoked oom-killer|: page allocation|: vmalloc)"
_LONGEST_TEXT = 300
_LINES_OF_CONTEXT = 16  # devices that report at once have their lines interleaved


@dataclass(frozen=True)
class Sighting:
    """A line that a rule matched."""

    record: Record
    rule: Rule
    area: str
    part: str
    meaning: str
    text: str  # cut off where the match ends, and without any process's name
    name: str | None = None  # the part's name beside its PCI address


def find_message(line: str, offset: int) -> int | None:
    """Return where, from `offset` on, the first message that a rule knows begins."""
    matches = (driver.pattern.search(line, offset) for driver in _drivers_named_in(line))
    return min((match.start() for match in matches if match), default=None)


@lru_cache(maxsize=4096)  # a flood repeats itself, and every pass sees the last one's lines
def classify(message: str) -> Sighting | None:
    if re.match(_BY_A_PROCESS, message):
        return None
    for driver in _drivers_named_in(message):
        if match := driver.pattern.match(message):
            rule, groups = driver.rule_of(match)
            part = groups.get("part", WHOLE_NODE)
            part = _pci_address(part) if part.count(":") == 2 else part
            text, meaning = re.sub(PROCESS, "", match[0]), rule.meaning.format(**groups)
            return Sighting(Record(text), rule, rule.area, part, meaning, text, groups.get("name"))
    return None


def sightings_in(records: list[Record]) -> list[Sighting]:
    found: list[Sighting] = []
    for record in records:
        if not (sighting := classify(record.text)):
            continue
        before = found[-1] if found else None
        if sighting.rule.severity is Severity.DETAIL:
            if before and before.area == sighting.area:
                found[-1] = _with_detail(before, sighting)
        elif not _is_excused(sighting.rule, record, found[-_LINES_OF_CONTEXT:]):
            found.append(replace(sighting, record=record))
    addresses = {(s.record.host, s.name): s.part for s in found if s.name}
    return [_renamed(s, addresses.get((s.record.host, s.part), s.part)) for s in found]


def _drivers_named_in(line: str) -> Iterator[Driver]:
    return (driver for driver in drivers() if any(map(line.__contains__, driver.words)))


def _is_excused(rule: Rule, record: Record, recent: list[Sighting]) -> bool:
    return rule.unless_after is not None and any(
        earlier.meaning == rule.unless_after
        and earlier.record.host == record.host
        and record.is_within(BURST_SECONDS, earlier.record)
        for earlier in recent
    )


def _with_detail(sighting: Sighting, detail: Sighting) -> Sighting:
    text = f"{sighting.text}, {detail.text.rpartition(']: ')[2].strip()}"[:_LONGEST_TEXT]
    if detail.part == WHOLE_NODE:
        return replace(sighting, text=text)
    return replace(sighting, text=text, area="pcie", part=detail.part)


def _renamed(sighting: Sighting, part: str) -> Sighting:
    if host := sighting.record.host:
        part = host if part == WHOLE_NODE else f"{host}/{part}"
    return sighting if part == sighting.part else replace(sighting, part=part)


def _pci_address(spelled: str) -> str:
    """NVIDIA's driver leaves out the function, and may pad the domain."""
    domain, _, rest = spelled.lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}" + ("" if "." in rest else ".0")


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
