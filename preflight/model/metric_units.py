"""Works out what a metric's unit measures, and so whether higher or lower is better."""

import re
from typing import NamedTuple

from preflight.model.report import Better, Measurement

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
    """Return which direction is better: by the unit, else by the metric's name, else by the flag.

    The flag comes last so that one table can hold both times and rates.
    """
    return (
        direction_from_unit(unit)
        or direction_from_name(metric)
        or ("lower" if lower_is_better else "higher")
    )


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
    return measurement.model_copy(update={"better": better})
