"""Applies the rules to the kernel's messages."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from preflight.kernel_log.records import Record
from preflight.kernel_log.rules import PROCESS, Driver, Rule, Severity, drivers
from preflight.model import WHOLE_NODE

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
