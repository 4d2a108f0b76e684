"""What a unit measures, and so whether more of it is better."""

import re
from typing import NamedTuple

from preflight.model import Better, Measurement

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
_TIME_UNIT = rf"(?:{'|'.join(_SECONDS)})s?"
_A_RATE = re.compile(
    rf"\bper {_TIME_UNIT}\b|(?:bw|bandwidth|throughput|flops?|bps)\b"
    rf"|\b(?:[kmgt]i?b|tok|tokens|img|images|samples|it|ops) {_TIME_UNIT}\b"
)
# Not s, min or h alone, which may be anything.
_A_TIME = re.compile(
    rf"\b(?:(?!(?:s|mins?|hs?)\b){_TIME_UNIT}|(?:run|wall|step)?time|lat|latency|duration|elapsed"
    r"|delay|rtt|ttft)\b|\bs per\b"
)


class Scale(NamedTuple):
    kind: str  # units of one kind convert into each other
    factor: float


def scale_of(unit: str) -> Scale:
    # "time (ms)" and "ms per step" are ms and ms/step.
    unit = re.sub(r"(?i)\s+per\s+", "/", re.sub(r".*[(\[](.+)[)\]]\s*$", r"\1", unit))
    unit = unit.replace(" ", "")
    if rate := _DATA_RATE.fullmatch(unit):
        prefix, binary, what = rate.groups()
        factor = (1024 if binary else 1000) ** "_kmgt".index(prefix.lower() or "_")
        is_bits = what == "b" or what.lower().startswith("bit")
        return Scale("bytes/s", factor / 8 if is_bits else factor)
    if flops := _FLOPS.fullmatch(unit):
        return Scale("flop/s", 1000 ** "_kmgtp".index(flops[1].lower() or "_"))
    time, slash, per = unit.casefold().partition("/")
    if seconds := _SECONDS.get(time) or _SECONDS.get(time.removesuffix("s")):
        return Scale(f"time{slash}{per}", seconds)
    return Scale(f"other {unit.casefold()}", 1)


def better_of(unit: str, lower_is_better: bool = False, metric: str = "") -> Better:
    """A time or a rate tells its own direction, so that one table can hold both."""
    return told_by(unit, metric) or ("lower" if lower_is_better else "higher")


def told_by(unit: str, metric: str) -> Better | None:
    """Which way is better by the unit, or else by the metric's name, as in step_time_ms."""
    kind = scale_of(unit).kind
    if kind.startswith("time"):
        return "lower"
    if re.search(r"/s(ec(ond)?)?$", kind):
        return "higher"
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", metric.replace("/", " per "))
    words = " ".join(re.findall(r"[^\W\d_]+", spaced)).casefold()
    return "higher" if _A_RATE.search(words) else "lower" if _A_TIME.search(words) else None


def directed(measurement: Measurement) -> Measurement:
    """Where a measurement does not say which way is better, its unit does."""
    if "better" in measurement.model_fields_set:
        return measurement
    return measurement.model_copy(update={"better": better_of(measurement.unit)})
