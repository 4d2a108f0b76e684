"""Formats and parses durations, sizes and counts, and works out what a metric's unit measures."""

import re
from collections.abc import Sequence
from datetime import datetime, timezone
from decimal import Decimal
from typing import NamedTuple

from preflight.model.report import Better, Measurement

MIB = 2**20
GIB = 2**30
# K, M and G alone are binary, as in rccl-tests.
_BYTES_PER_UNIT = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}

_SECONDS = {
    **dict.fromkeys(("ns", "nsec", "nanosecond"), 1e-9),
    **dict.fromkeys(("us", "usec", "\N{GREEK SMALL LETTER MU}s", "microsecond"), 1e-6),
    **dict.fromkeys(("ms", "msec", "millisecond"), 1e-3),
    **dict.fromkeys(("s", "sec", "second"), 1.0),
    **dict.fromkeys(("min", "minute"), 60.0),
    **dict.fromkeys(("h", "hr", "hour"), 3600.0),
}
_PER_SECOND = r"(?:/s(?:ec(?:ond)?)?|ps)"
_DATA_RATE = re.compile(rf"([kmgt]?)(i?)(b|bits?|bytes?){_PER_SECOND}", re.I)
_FLOPS = re.compile(rf"([kmgtp]?)flop(?:s|s?{_PER_SECOND})", re.I)
_TIME_WORD = re.compile(
    r"[num\N{GREEK SMALL LETTER MU}]s(?:ecs?)?|(?:nano|micro|milli)seconds?|(?:run|wall|step)?time"
    r"|lat|latency|duration|elapsed|delay|rtt|ttft"
)
_RATE_WORD = re.compile(
    r"\w*(?:bw|flops?|bps)|[kmgt]i?bs|bandwidth|throughput|iops|speedup|efficiency"
)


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


def format_number(value: float, digits: int = 4) -> str:
    """Format a result to some significant digits, but never round its whole part: `1,253`."""
    if not 1e-9 <= abs(value) < 1e15:  # zero, or too many digits to count
        return f"{value:.{digits}g}"
    rounded = Decimal(f"{value:.{digits}g}")
    return f"{value:,.0f}" if abs(rounded) >= 10**digits else f"{rounded:,f}"


def format_count(count: int, noun: str) -> str:
    """Format a count with its noun, such as `1 node` or `3 nodes`."""
    return f"{count} {noun}" if count == 1 else f"{count:,} {noun}s"


def gib(size: float) -> str:
    """Format a number of bytes in GiB, with one decimal."""
    return f"{size / GIB:.1f} GiB"


class UnitScale(NamedTuple):
    """What a unit measures, and how large it is."""

    kind: str  # units of one kind convert into each other
    factor: float  # to the base unit of its kind


def parse_unit(unit: str) -> UnitScale:
    """Parse a unit, such as `GB/s`, `TFLOPS` or `ms per step`."""
    # Read "time (ms)" as ms, and "ms per step" as ms/step.
    unit = re.sub(r"(?i)\s+per\s+", "/", re.sub(r".*[(\[](.+)[)\]]\s*$", r"\1", unit))
    unit = unit.replace(" ", "")
    if rate := _DATA_RATE.fullmatch(unit):
        prefix, binary, base_unit = rate.groups()
        factor = (1024 if binary else 1000) ** "_kmgt".index(prefix.lower() or "_")
        is_bits = base_unit == "b" or base_unit.lower().startswith("bit")
        return UnitScale("bytes/s", factor / 8 if is_bits else factor)
    if flops := _FLOPS.fullmatch(unit):
        return UnitScale("flop/s", 1000 ** "_kmgtp".index(flops[1].lower() or "_"))
    time, slash, per = unit.casefold().partition("/")
    if seconds := _SECONDS.get(time) or _SECONDS.get(time.removesuffix("s")):
        return UnitScale(f"time{slash}{per}", seconds)
    return UnitScale(f"other {unit.casefold()}", 1)


def infer_direction(unit: str, lower_is_better: bool = False, metric: str = "") -> Better:
    """Return which direction is better. The flag comes last, so a table can mix times and rates."""
    by_flag: Better = "lower" if lower_is_better else "higher"
    return direction_from_unit(unit) or direction_from_name(metric) or by_flag


def direction_from_unit(unit: str) -> Better | None:
    """Return `lower` for a unit of time, `higher` for a rate, and None for any other unit."""
    kind = parse_unit(unit).kind
    if kind.startswith("time"):
        return "lower"
    return "higher" if re.search(r"/s(ec(ond)?)?(/|$)", kind) else None


def direction_from_name(metric: str) -> Better | None:
    """Infer the better direction from a metric's name, such as `step_time_ms`, or return None.

    The last word that implies a direction decides. `sec` alone implies none, as `steps_sec` shows.
    """
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", metric.replace("/", " per "))
    words = ["", *re.findall(r"[^\W\d_]+", spaced.casefold()), ""]
    for before, word, after in reversed(list(zip(words, words[1:], words[2:], strict=False))):
        is_time_unit = word in (*_SECONDS, "day") or word.removesuffix("s") in _SECONDS
        if _RATE_WORD.fullmatch(word) or (is_time_unit and before == "per"):
            return "higher"
        if _TIME_WORD.fullmatch(word) or (is_time_unit and after == "per"):
            return "lower"
    return None


def with_direction(
    measurement: Measurement, lower_is_better: bool = False, metric: str = ""
) -> Measurement:
    """Return the measurement with `better` inferred, unless its sender has set that."""
    if "better" in measurement.model_fields_set:
        return measurement
    better = infer_direction(measurement.unit, lower_is_better, metric)
    return measurement.with_changes(better=better)


def align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return rows of cells as lines of plain text, with each column as wide as its longest cell."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
