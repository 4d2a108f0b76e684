"""Formats and parses durations, times, sizes and counts."""

import re
from datetime import datetime, timezone

MIB = 2**20
GIB = 2**30
# K, M and G alone are binary, as in rccl-tests.
_BYTES_PER_UNIT = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}


def format_duration(seconds: float) -> str:
    """Format a duration in whole units, such as `90 s` or `3 h`."""
    for unit, unit_seconds in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def to_datetime(timestamp: float) -> datetime:
    """Convert seconds since the epoch to a time in UTC."""
    return datetime.fromtimestamp(timestamp, timezone.utc)


def format_age(time: datetime | None) -> str:
    """Format a past time by its age, such as `5 min ago`, or None as `never`."""
    if time is None:
        return "never"
    return f"{format_duration((datetime.now(timezone.utc) - time).total_seconds())} ago"


def format_size(count: float) -> str:
    """Format a number of bytes in binary units, such as `1.5 GiB`."""
    if count == float("inf"):
        return "any amount"
    for unit, unit_bytes in (("TiB", 2**40), ("GiB", GIB), ("MiB", MIB)):
        if count >= unit_bytes:
            return f"{count / unit_bytes:.4g} {unit}"
    return f"{count / 1024:.4g} KiB" if count >= 1024 else f"{count:.0f} B"


def parse_size(text: str) -> int:
    """Parse a size such as `4MiB` into bytes. Return 0 if the text is not a size."""
    found = re.fullmatch(r"\s*([0-9]{1,15}(?:\.[0-9]+)?)\s*([a-z]*)\s*", text.lower())
    return int(float(found[1]) * _BYTES_PER_UNIT.get(found[2], 0)) if found else 0


def format_count(count: int, noun: str) -> str:
    """Format a count with its noun, such as `1 node` or `3 nodes`."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def gib(size: float) -> str:
    """Format a number of bytes in GiB, with one decimal."""
    return f"{size / GIB:.1f} GiB"
