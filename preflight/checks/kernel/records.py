"""One record of the kernel log, and the parsing of its time stamp."""

import math
import re
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import cached_property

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
    """Return a time stamp's clock, and the seconds on that clock.

    An unknown month counts as a clock of its own, so its lines are compared only with each other.
    """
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
