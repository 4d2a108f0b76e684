"""What will this set of nodes give a job?"""

from typing import Literal

from pydantic import Field

from preflight.model.errors import PreflightError
from preflight.model.questions.basis import Basis
from preflight.model.questions.question import HostList, names_in
from preflight.model.report import Record, clip
from preflight.model.units import GIB, bytes_in, counted

MOST_BYTES = 2**40
MOST_CHECKPOINT_SECONDS = 86400


class ForecastQuestion(Record):
    nodes: HostList
    bytes: int = Field(GIB, strict=True, ge=1, le=MOST_BYTES)
    checkpoint_seconds: int = Field(300, strict=True, ge=1, le=MOST_CHECKPOINT_SECONDS)

    def names(self) -> list[str]:
        return names_in(self.nodes)


class AllReduceForecast(Record):
    seconds: float
    busbw_gbs: float = Field(description="Bus bandwidth, as rccl-tests defines it.")
    latency_seconds: float | None = Field(description="Of the smallest; null if not measured.")
    ranks: int
    backend: str | None
    source: str = Field(description="What was measured.")
    cautions: list[str] = Field(description="Where it strays far from that. Empty is best.")


class SlowestMember(Record):
    """Every other rank waits for this part."""

    work: Literal["compute", "memory", "communication"]
    node: str
    component: str
    metric: str
    value: float
    typical: float = Field(description="Of the set's parts; for a rail, of its fabric run.")
    unit: str
    cost_pct: float = Field(description="How much longer that work takes than with typical parts.")


class Estimate(Record):
    """With its 95% interval. Until there is a fault, only `low` is known."""

    seconds: float | None
    low: float
    high: float | None


class Reliability(Record):
    mtbf: Estimate = Field(description="Mean time between faults, anywhere in the set.")
    source: Literal["set", "fleet"] = Field(description="Whose record gave the rate.")
    faults: int = Field(description="In that record.")
    node_days: float
    own_faults: int = Field(description="In the set's own.")
    checkpoint_seconds: float
    checkpoint_every: Estimate = Field(description="Young-Daly: the work between checkpoints.")
    overhead_pct: float = Field(
        description="Time lost to checkpoints and redone work. With no fault yet, an upper bound."
    )


class Forecast(Record):
    node_count: int
    exclude: str = Field(description="A host list of those that admission would refuse now.")
    bytes: int
    allreduce: AllReduceForecast | None = Field(description="Null if nothing measured it.")
    slowest: list[SlowestMember] = Field(description="For each kind of work, the costliest first.")
    reliability: Reliability | None = Field(description="Null if the nodes have no history.")
    basis: Basis


def payload_in(text: str) -> int:
    """Parses the size of an all-reduce, such as `256MiB`, into bytes."""
    if not 1 <= (count := bytes_in(text)) <= MOST_BYTES:
        raise PreflightError(f"the size is '{clip(text, 40)}'; give up to 1TiB, like 256MiB")
    return count


# MERGED: A forecast in sentences, which the command and the page share.


_UNITS = (("d", 2 * 86400, 86400), ("h", 7200, 3600), ("min", 120, 60), ("s", 1, 1))
_FRACTIONS = (("ms", 1e-3, 1e-3), ("us", 0, 1e-6))


def span(seconds: float) -> str:
    """Three digits at any scale, where `duration` has whole units."""
    unit, _, length = next(each for each in (*_UNITS, *_FRACTIONS) if seconds >= each[1])
    count = seconds / length
    return f"{count:,.0f} {unit}" if count >= 100 else f"{count:.3g} {unit}"


def allreduce_detail(it: AllReduceForecast) -> str:
    over = f" over {it.backend}" if it.backend else ""
    latency = "" if it.latency_seconds is None else f", {span(it.latency_seconds)} latency"
    speed = f"{it.busbw_gbs:.3g} GB/s bus bandwidth"
    return f"{it.ranks:,} ranks{over}, {speed}{latency}. From {it.source}."


def shortfall(it: SlowestMember) -> str:
    return f"{it.metric} {it.value:.4g} against {it.typical:.4g} {it.unit}"


def failures_heading(it: Reliability) -> str:
    if it.mtbf.seconds is None:
        return f"No fault yet: at least {span(it.mtbf.low)} between faults"
    return f"A fault every {span(it.mtbf.seconds)}"


def failures_detail(it: Reliability) -> str:
    watched = f"{it.node_days:,.0f}" if it.node_days >= 10 else f"{it.node_days:.2g}"
    record = f"{counted(it.faults, 'fault')} in {watched} node-days"
    if it.source == "fleet":
        record = f"the whole fleet's {record}, as the set's own {it.own_faults} is too few"
    if it.mtbf.high is None:
        return f"That is only a bound, from {record}; it rises with each day without one."
    return (
        f"95% interval {span(it.mtbf.low)} to {span(it.mtbf.high)}, from {record}. "
        "Real faults come in clusters, so the true range is wider."
    )


def checkpoint_heading(it: Reliability) -> str:
    every = it.checkpoint_every
    if every.seconds is None:
        return f"No need to checkpoint more often than every {span(every.low)}"
    return f"Checkpoint every {span(every.seconds)}"


def checkpoint_detail(it: Reliability) -> str:
    every = it.checkpoint_every
    lost = f"{'at most ' * (every.high is None)}{it.overhead_pct:.1f}%"
    cost = (
        f"With {span(it.checkpoint_seconds)} for each, checkpoints and redone work take {lost} of "
        "the job's time, before restarts."
    )
    if every.high is None:
        return cost
    return f"95% interval {span(every.low)} to {span(every.high)}. {cost}"
