"""One record of the kernel's log, and its time."""

import math
import re
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import cached_property

KMSG = r"(?P<priority>\d{1,4}),(?P<number>\d{1,20}),(?P<microseconds>\d{1,20})(?:,[^;\s]*)?;"
KERNEL_PRIORITIES = range(8)  # whatever user space writes to /dev/kmsg gets a higher one

_CLOCK = r"(?P<clock>\d\d:\d\d:\d\d)(?:[.,]\d{1,9})?"
ISO_DATE = rf"(?P<year>\d{{4}})[-/](?P<month>\d\d)[-/](?P<day>\d\d)[T _]{_CLOCK}"
ISO_DATE += r"(?P<zone>[+-]\d\d:?\d\d)?"
NAMED_DATE = (
    rf"(?<![^\s\[>:])(?P<month>[^\s\[\]>:]{{1,12}}) +(?P<day>\d\d?) {_CLOCK}"
    r"(?:(?: [A-Z]+)? (?P<year>\d{4})(?=\]|$))?"
)
# How each begins in English, German, French, Spanish, Italian, Portuguese, Dutch and Russian.
_MONTHS = re.compile(
    r"(?:(jan|ene|gen|янв)|(f[eé][bv]|фев)|(m[aä]r|mr[tz]|мар)|(a[bp]r|avri?|апр)|(ma[gijy]|mei|ма[йя])"
    r"|(jui?n|giu|июн)|(jui?l|lug|июл)|(aug|ago|aoû|авг)|(se[pt]|сен)|(o[cktu]t|окт)|(nov|ноя)"
    r"|(d[eéi][cz]|дек))\w?\.?"
)
_LEAP_YEAR, _YEAR_SECONDS = 2000, 366 * 86400
SINCE_BOOT, _DATED, _NO_YEAR = "since boot", "dated", "no year"


@dataclass(frozen=True)
class Record:
    text: str  # empty unless the kernel wrote it
    stamp: str = ""  # as the log gave it, or seconds since boot
    number: int | None = None  # only /dev/kmsg counts its records
    host: str = ""  # only in a saved log of several

    @property
    def mark(self) -> str:
        """What finds a numbered record in the text of /dev/kmsg."""
        return f",{self.number},{int(self.stamp.replace('.', ''))},"

    @cached_property
    def time(self) -> tuple[str, float] | None:
        """The clock that stamped it, and the seconds on that clock."""
        return _time_of(self.stamp)

    def since(self, other: "Record") -> float | None:
        """Return the seconds from `other` to this, if one clock stamped both."""
        ours, theirs = self.time, other.time
        if not (ours and theirs and ours[0] == theirs[0]):
            return None
        seconds, half = ours[1] - theirs[1], _YEAR_SECONDS / 2
        return (seconds + half) % _YEAR_SECONDS - half if ours[0] == _NO_YEAR else seconds

    def is_within(self, seconds: float, other: "Record") -> bool:
        """Lines that cannot be dated count as close together."""
        return abs(self.since(other) or 0) <= seconds


def from_kmsg(line: str) -> Record | None:
    if not (header := re.match(KMSG, line, re.ASCII)):
        return None
    whole, fraction = divmod(int(header["microseconds"]), 10**6)
    text = line[header.end() :].rstrip() if int(header["priority"]) in KERNEL_PRIORITIES else ""
    return Record(text, f"{whole}.{fraction:06}", int(header["number"]))


def _time_of(stamp: str) -> tuple[str, float] | None:
    """A month that is not known is a clock of its own, whose lines compare with no others."""
    if re.fullmatch(r"[0-9]{1,20}[.,][0-9]{1,9}", stamp):
        return SINCE_BOOT, float(stamp.replace(",", "."))
    if not (date := re.match(ISO_DATE, stamp) or re.match(NAMED_DATE, stamp)):
        return None
    clock, month, name = _DATED if date["year"] else _NO_YEAR, 1, date["month"].lower()
    if number := re.match(r"\d+", name):
        month = int(number[0])
    elif named := _MONTHS.fullmatch(name):
        month = named.lastindex or 1
    else:
        clock = name
    year, day = int(date["year"] or _LEAP_YEAR), int(date["day"])
    hour, minute, second = map(int, date["clock"].split(":"))
    try:
        moment = datetime(year, month, day, hour, minute, second, tzinfo=timezone.utc)
    except ValueError:
        return None
    zone = int((date.groupdict().get("zone") or "0").replace(":", ""))
    hours, minutes = divmod(abs(zone), 100)
    return clock, moment.timestamp() - math.copysign(3600 * hours + 60 * minutes, zone)
