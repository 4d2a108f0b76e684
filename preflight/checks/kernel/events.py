"""Parses the kernel log's records, matches them against the rules, and merges them into events.

There is one event for each part and kind of message, however often it was logged.
"""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from functools import cache, cached_property, lru_cache

from preflight.checks.kernel.rules import ERROR_WORD, PROCESS, Driver, Rule, Severity, drivers
from preflight.model.report import WHOLE_NODE

MAX_LINE_LENGTH = 8192
MAX_EVENTS = 500
BURST_SECONDS = 60  # lines this close together belong to one incident
STREAK_SECONDS = 3600
UNKNOWN_REPEATS = 10  # how often a message that no rule knows must repeat to be reported

# Some lines begin with a process's name: 15 characters that any user can choose.
_STARTS_WITH_PROCESS = (
    r".{0,15}(?:\[\d+\]| \(\d+\)[: ]| invoked oom-killer|: page allocation|: vmalloc)"
)
_MAX_TEXT_LENGTH = 300
_LINES_OF_CONTEXT = 16  # devices that report at the same time have their lines interleaved

KMSG = r"(?P<priority>\d{1,4}),(?P<number>\d{1,20}),(?P<microseconds>\d{1,20})(?:,[^;\s]*)?;"
KERNEL_PRIORITIES = range(8)  # what user space writes to /dev/kmsg gets a higher priority

_CLOCK = r"(?P<clock>\d\d:\d\d:\d\d)(?:[.,]\d{1,9})?"
ISO_DATE = rf"(?P<year>\d{{4}})[-/](?P<month>\d\d)[-/](?P<day>\d\d)[T _]{_CLOCK}"
ISO_DATE += r"(?P<zone>[+-]\d\d:?\d\d)?"
NAMED_DATE = (
    rf"(?<![^\s\[>:])(?P<month>[^\s\[\]>:]{{1,12}}) +(?P<day>\d\d?) {_CLOCK}"
    r"(?:(?: [A-Z]+)? (?P<year>\d{4})(?=\]|$))?"
)
# The start of each month's name in English, German, French, Spanish, Italian, Portuguese, Dutch and
# Russian. A match's group number is the month.
_MONTHS = re.compile(
    r"(?:(jan|ene|gen|янв)|(f[eé][bv]|фев)|(m[aä]r|mr[tz]|мар)|(a[bp]r|avri?|апр)|(ma[gijy]|mei|ма[йя])"
    r"|(jui?n|giu|июн)|(jui?l|lug|июл)|(aug|ago|aoû|авг)|(se[pt]|сен)|(o[cktu]t|окт)|(nov|ноя)"
    r"|(d[eéi][cz]|дек))\w?\.?"
)
_LEAP_YEAR, _YEAR_SECONDS = 2000, 366 * 86400
# The clocks that a time stamp can be on.
SINCE_BOOT, _DATED, _NO_YEAR = "since boot", "dated", "no year"

EventKey = tuple[str, str, str]  # area, part and meaning


@dataclass(frozen=True)
class Record:
    """One line of the kernel log."""

    text: str  # empty unless the kernel wrote it
    stamp: str = ""  # as the log gave it, or seconds since boot
    number: int | None = None  # only /dev/kmsg numbers its records
    host: str = ""  # set only in a saved log of several hosts

    @property
    def kmsg_key(self) -> str:
        """The text by which this record can be found in /dev/kmsg."""
        return f",{self.number},{int(self.stamp.replace('.', ''))},"

    @cached_property
    def time(self) -> tuple[str, float] | None:
        """The clock that stamped it, and the seconds on that clock."""
        return _parse_stamp(self.stamp)

    def seconds_since(self, other: "Record") -> float | None:
        """Return the seconds from `other` to this record, if the same clock stamped both."""
        ours, theirs = self.time, other.time
        if not (ours and theirs and ours[0] == theirs[0]):
            return None
        seconds = ours[1] - theirs[1]
        if ours[0] == _NO_YEAR:  # take the shorter way round the calendar
            half_year = _YEAR_SECONDS / 2
            return (seconds + half_year) % _YEAR_SECONDS - half_year
        return seconds

    def is_within(self, seconds: float, other: "Record") -> bool:
        """Return whether two records are close in time. Those that cannot be compared are."""
        return abs(self.seconds_since(other) or 0) <= seconds


def parse_kmsg_line(line: str) -> Record | None:
    """Parse a line of /dev/kmsg. Text that user space wrote is dropped."""
    if not (header := re.match(KMSG, line, re.ASCII)):
        return None
    seconds, fraction = divmod(int(header["microseconds"]), 10**6)
    text = line[header.end() :].rstrip() if int(header["priority"]) in KERNEL_PRIORITIES else ""
    return Record(text, f"{seconds}.{fraction:06}", int(header["number"]))


def _parse_stamp(stamp: str) -> tuple[str, float] | None:
    """Return a stamp's clock and its seconds. An unknown month counts as a clock of its own."""
    if re.fullmatch(r"[0-9]{1,20}[.,][0-9]{1,9}", stamp):
        return SINCE_BOOT, float(stamp.replace(",", "."))
    if not (date := re.match(ISO_DATE, stamp) or re.match(NAMED_DATE, stamp)):
        return None
    clock = _DATED if date["year"] else _NO_YEAR
    name = date["month"].lower()
    if number := re.match(r"\d+", name):
        month = int(number[0])
    elif named := _MONTHS.fullmatch(name):
        month = named.lastindex or 1
    else:
        clock, month = name, 1
    year, day = int(date["year"] or _LEAP_YEAR), int(date["day"])
    hour, minute, second = map(int, date["clock"].split(":"))
    try:
        moment = datetime(year, month, day, hour, minute, second, tzinfo=timezone.utc)
    except ValueError:
        return None
    zone = int((date.groupdict().get("zone") or "0").replace(":", ""))
    hours, minutes = divmod(abs(zone), 100)
    return clock, moment.timestamp() - math.copysign(3600 * hours + 60 * minutes, zone)


@dataclass(frozen=True)
class LogMatch:
    """A log line that a rule matched."""

    record: Record
    rule: Rule
    area: str
    part: str
    meaning: str
    text: str  # cut off where the match ends, and without any process's name
    name: str | None = None  # the part's other name, if the line gives one beside its PCI address


@dataclass(frozen=True)
class Event:
    """All the matches of one kind for one part."""

    latest: LogMatch
    count: int
    streak: int  # how many of the latest lines came within an hour of one another
    burst_start: Record  # the first line of the latest burst
    recovered: bool = False
    earlier_boot: bool = False  # only a saved log reaches back that far

    @property
    def severity(self) -> Severity:
        return self.latest.rule.severity

    @property
    def severity_rank(self) -> tuple[bool, int]:
        """A sort key that puts the most severe events first, and those that are over last."""
        return self.is_over, list(Severity).index(self.severity)

    @property
    def is_over(self) -> bool:
        return self.recovered or self.earlier_boot

    @property
    def is_rare_unknown(self) -> bool:
        """Whether no rule knows the message, and it has repeated too little to be reported."""
        return self.severity is Severity.UNKNOWN and self.streak < UNKNOWN_REPEATS

    @property
    def is_suspicious(self) -> bool:
        """Whether it is a reason to test that the device still responds."""
        is_mild = self.severity in (Severity.JOB, Severity.NOISE)
        return not (is_mild or self.is_rare_unknown or self.is_over)


def find_message(line: str, offset: int) -> int | None:
    """Return the position, at or after `offset`, of the first message that a rule matches."""
    matches = (driver.pattern.search(line, offset) for driver in _drivers_named_in(line))
    return min((match.start() for match in matches if match), default=None)


@lru_cache(maxsize=4096)  # a flood repeats itself, and each check run sees the earlier lines again
def classify(message: str) -> LogMatch | None:
    """Match one message against the rules. The result's record has no time or host."""
    if re.match(_STARTS_WITH_PROCESS, message):
        return None
    for driver in _drivers_named_in(message):
        if found := driver.pattern.match(message):
            rule, groups = driver.matched_rule(found)
            part = groups.get("part", WHOLE_NODE)
            if part.count(":") == 2:  # NVIDIA omits the PCI function, and may pad the domain
                domain, _, rest = part.lower().partition(":")
                part = f"{int(domain, 16):04x}:{rest}" + ("" if "." in rest else ".0")
            text = re.sub(PROCESS, "", found[0])
            meaning = rule.meaning.format(**groups)
            return LogMatch(Record(text), rule, rule.area, part, meaning, text, groups.get("name"))
    return None


def find_matches(records: list[Record]) -> list[LogMatch]:
    """Match records against the rules, taking the lines before each into account.

    A detail line is appended to the match before it. A device that is logged both by name and by
    PCI address is identified by its address.
    """
    matches: list[LogMatch] = []
    for record in records:
        if not (match := classify(record.text)):
            continue
        if match.rule.severity is Severity.DETAIL:
            if matches and matches[-1].area == match.area:
                matches[-1] = _with_detail(matches[-1], match)
        elif not _is_suppressed(match.rule, record, matches[-_LINES_OF_CONTEXT:]):
            matches.append(replace(match, record=record))
    addresses = {(match.record.host, match.name): match.part for match in matches if match.name}
    for index, match in enumerate(matches):
        part = addresses.get((host := match.record.host, match.part), match.part)
        if host:  # in a log of several hosts
            part = host if part == WHOLE_NODE else f"{host}/{part}"
        if part != match.part:
            matches[index] = replace(match, part=part)
    return matches


def merge_events(earlier: Iterable[Event], matches: Iterable[LogMatch]) -> tuple[Event, ...]:
    """Add new matches to the earlier events, and return all events, oldest first."""
    events = {_event_key(event.latest): event for event in earlier}
    for match in matches:
        if match.rule.severity is Severity.BOOT:
            if match.record.number is None:  # the ring buffer never outlives a boot
                for key, event in events.items():
                    if event.latest.record.host == match.record.host and not event.earlier_boot:
                        events[key] = replace(event, earlier_boot=True)
            continue
        if match.meaning in _recovery_meanings():
            for key, event in events.items():
                if match.meaning in event.latest.rule.until and event.latest.part == match.part:
                    events[key] = replace(event, recovered=True)
        if match.rule.severity is not Severity.HARMLESS:
            key = _event_key(match)
            events[key] = _add_match(events.pop(key, None), match)
            if len(events) > 2 * MAX_EVENTS:
                events = _keep_most_severe(events)
    return tuple(_keep_most_severe(events).values())


@cache
def _recovery_meanings() -> frozenset[str]:
    return frozenset(end for driver in drivers() for rule in driver.rules for end in rule.until)


def _drivers_named_in(line: str) -> Iterator[Driver]:
    return (driver for driver in drivers() if any(map(line.__contains__, driver.words)))


def _is_suppressed(rule: Rule, record: Record, recent: list[LogMatch]) -> bool:
    """Return whether the line that the rule's `unless_after` names came just before this one."""
    return rule.unless_after is not None and any(
        earlier.meaning == rule.unless_after
        and earlier.record.host == record.host
        and record.is_within(BURST_SECONDS, earlier.record)
        for earlier in recent
    )


def _with_detail(match: LogMatch, detail: LogMatch) -> LogMatch:
    """Append a detail line to a match. A PCI address in it makes this a PCIe event."""
    text = f"{match.text}, {detail.text.rpartition(']: ')[2].strip()}"[:_MAX_TEXT_LENGTH]
    if detail.part == WHOLE_NODE:
        return replace(match, text=text)
    return replace(match, text=text, area="pcie", part=detail.part)


def _event_key(match: LogMatch) -> EventKey:
    """Return what identifies a match's event. For an unknown message, numbers are ignored."""
    if match.rule.severity is Severity.UNKNOWN:
        return match.area, match.part, re.sub(r"\b[a-f]+\b|\w*\d\w*", "", match.text)
    return match.area, match.part, match.meaning


def _keep_most_severe(events: dict[EventKey, Event]) -> dict[EventKey, Event]:
    newest_first = reversed(events)
    kept = set(sorted(newest_first, key=lambda key: events[key].severity_rank)[:MAX_EVENTS])
    return {key: event for key, event in events.items() if key in kept}


def _add_match(event: Event | None, match: LogMatch) -> Event:
    if event is None or event.earlier_boot:
        return Event(match, count=1, streak=1, burst_start=match.record)
    previous, current = event.latest.record, match.record
    if match.rule.severity is Severity.UNKNOWN and _is_same_listing(event.latest, match):
        return event
    streak = event.streak + 1 if current.is_within(STREAK_SECONDS, previous) else 1
    burst_start = event.burst_start if current.is_within(BURST_SECONDS, previous) else current
    return Event(match, event.count + 1, streak, burst_start)


def _is_same_listing(first: LogMatch, later: LogMatch) -> bool:
    """Return whether both lines belong to one dump of rings or registers, which counts once."""
    if later.text == first.text:
        return False
    seconds = later.record.seconds_since(first.record)
    if seconds is None:  # without times, take any line that reports no error for part of a listing
        return not re.search(ERROR_WORD, later.text)
    return abs(seconds) < 1
