"""The request and the answer of `preflight forecast`: what can a job expect of these nodes?"""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from preflight.model import hostlist
from preflight.model.base_record import Record, clip
from preflight.model.comparisons import Alert
from preflight.model.errors import PreflightError
from preflight.model.questions.common import Basis, HostList, format_node_list
from preflight.model.questions.selection import NodeGroup
from preflight.model.units import GIB, format_count, format_number, parse_size

MAX_BYTES = 2**40
MAX_CHECKPOINT_SECONDS = 86400
SHOWN_REASONS = 8  # for refused nodes, and again for degraded ones
# The least duration for which each unit is used, its name, and its length, in seconds.
_TIME_UNITS = (
    (2 * 86400, "d", 86400),
    (7200, "h", 3600),
    (120, "min", 60),
    (1, "s", 1),
    (1e-3, "ms", 1e-3),
    (0, "us", 1e-6),
)

CheckpointSeconds = Annotated[
    int,
    Field(
        strict=True,
        ge=1,
        le=MAX_CHECKPOINT_SECONDS,
        description="How long saving one checkpoint takes.",
    ),
]


class ForecastQuestion(Record):
    """A request for the speed and the reliability to expect of a set of nodes."""

    nodes: HostList
    bytes: int = Field(
        GIB, strict=True, ge=1, le=MAX_BYTES, description="The size of the all-reduce."
    )
    checkpoint_seconds: CheckpointSeconds = 300


class AllReduceForecast(Record):
    """The expected speed of an all-reduce across the set."""

    seconds: float
    busbw_gbs: float = Field(description="Bus bandwidth, as rccl-tests defines it.")
    latency_seconds: float | None = Field(
        description="The time of the smallest all-reduce. Null if it was not measured."
    )
    ranks: int
    backend: str | None
    source: str = Field(description="The measurement that the forecast is based on.")
    cautions: list[str] = Field(
        description="The ways in which the question differs greatly from that measurement."
    )


class SlowestMember(Record):
    """The slowest part for one kind of work. Every other rank waits for it."""

    work: Literal["compute", "memory", "communication"]
    node: str
    component: str
    metric: str
    value: float
    typical: float = Field(
        description="The typical value in the set; for a rail, in its fabric run."
    )
    unit: str
    cost_pct: float = Field(description="How much longer that work takes than with typical parts.")

    @property
    def cost(self) -> str:
        """That cost in words. A part that measured nothing would stop the job."""
        return f"{self.cost_pct:,.1f}%" if self.value else "no progress"


class Estimate(Record):
    """A time with its 95% interval. Until there has been a fault, only `low` is known."""

    seconds: float | None
    low: float
    high: float | None


class Reliability(Record):
    """How often the set is expected to have a fault, and so how often to checkpoint."""

    mtbf: Estimate = Field(description="Mean time between faults, anywhere in the set.")
    source: Literal["set", "fleet"] = Field(description="Whose history of faults gave the rate.")
    faults: int = Field(description="The number of faults in that history.")
    node_days: float
    own_faults: int = Field(description="The number of faults in the set's own history.")
    checkpoint_seconds: float
    checkpoint_every: Estimate = Field(
        description="The best time between checkpoints, by the Young-Daly formula."
    )
    overhead_pct: float = Field(
        description="Time lost to checkpoints and redone work. With no fault yet, an upper bound."
    )


class SetHealth(Record):
    """What is wrong with a set's nodes now, which their earlier benchmarks may not show."""

    exclude: str = Field(
        "", description="A host list of the nodes that admission would refuse now."
    )
    refused: list[NodeGroup] = Field([], description="Those nodes, by their main reason.")
    alerts: list[Alert] = Field([], description="Of fabric runs, about these nodes.")
    degraded: list[NodeGroup] = Field(
        [], description="Each warning on the set's other nodes, the rarest first."
    )

    @property
    def health_notes(self) -> list[str]:
        """Lines that name the refused and the degraded nodes, for the command and the page."""
        refused = _describe_groups("not admitted now", self.refused)
        shared = (f"Shared by many nodes: {alert.message}" for alert in self.alerts)
        return [*refused, *_describe_groups("degraded", self.degraded), *shared]


class Forecast(SetHealth):
    """The speed and the reliability to expect of a set of nodes."""

    node_count: int
    bytes: int
    allreduce: AllReduceForecast | None = Field(description="Null if nothing measured it.")
    slowest: list[SlowestMember] = Field(description="For each kind of work, the costliest first.")
    reliability: Reliability | None = Field(description="Null if the nodes have no history.")
    basis: Basis


def parse_allreduce_size(text: str) -> int:
    """Parse the size of an all-reduce, such as `256MiB`, into bytes."""
    if 1 <= (count := parse_size(text)) <= MAX_BYTES:
        return count
    raise PreflightError(f"'{clip(text, 40)}' is not a size of up to 1TiB; write it like 256MiB")


# The sentences below are shared by the command and the page.


def format_precise_duration(seconds: float) -> str:
    """Format a duration with three digits at any scale, such as `2.83 h` or `41.5 ms`."""
    unit, length = next((unit, length) for least, unit, length in _TIME_UNITS if seconds >= least)
    return f"{format_number(seconds / length, 3)} {unit}"


def allreduce_detail(allreduce: AllReduceForecast) -> str:
    """Describe the forecast all-reduce, and the measurement that it is based on."""
    backend = f" over {allreduce.backend}" if allreduce.backend else ""
    speed = f"{format_number(allreduce.busbw_gbs, 3)} GB/s bus bandwidth"
    if allreduce.latency_seconds is not None:
        speed += f", {format_precise_duration(allreduce.latency_seconds)} latency"
    return f"{allreduce.ranks:,} ranks{backend}, {speed}. Based on {allreduce.source}."


def slowest_part_detail(part: SlowestMember) -> str:
    """Compare the slowest part's result with the typical one."""
    value, typical = format_number(part.value), format_number(part.typical)
    return f"{part.metric} {value}, typically {typical} {part.unit}"


def failures_heading(reliability: Reliability) -> str:
    """Say how often a fault is to be expected."""
    mtbf = reliability.mtbf
    if mtbf.seconds is None:
        return f"No fault yet: at least {format_precise_duration(mtbf.low)} between faults"
    return f"A fault every {format_precise_duration(mtbf.seconds)}"


def failures_detail(reliability: Reliability) -> str:
    """Say how certain the rate of faults is, and what history it comes from."""
    mtbf, days = reliability.mtbf, reliability.node_days
    node_days = format_number(days, 2)
    history = f"{format_count(reliability.faults, 'fault')} in {node_days} node-days"
    if reliability.source == "fleet":
        own = reliability.own_faults
        history = f"the whole fleet's {history}, since these nodes have had too few ({own})"
    if mtbf.high is None:
        return f"That is a lower bound, from {history}. It rises with each day without a fault."
    return (
        f"{_format_interval(mtbf.low, mtbf.high)}, from {history}. "
        "Real faults come in clusters, so the true range is wider."
    )


def checkpoint_heading(reliability: Reliability) -> str:
    """Say how often to save a checkpoint."""
    every = reliability.checkpoint_every
    if every.seconds is None:
        return f"No need to checkpoint more often than every {format_precise_duration(every.low)}"
    return f"Checkpoint every {format_precise_duration(every.seconds)}"


def checkpoint_detail(reliability: Reliability) -> str:
    """Say how certain the checkpoint interval is, and what checkpoints and faults cost."""
    interval = reliability.checkpoint_every
    save_time = format_precise_duration(reliability.checkpoint_seconds)
    bound = "at most " if interval.high is None else ""
    cost = (
        f"At {save_time} each, checkpoints and redone work take "
        f"{bound}{reliability.overhead_pct:.1f}% of the job's time, not counting restarts."
    )
    if interval.high is None:
        return cost
    return f"{_format_interval(interval.low, interval.high)}. {cost}"


def _describe_groups(state: str, groups: list[NodeGroup]) -> Iterator[str]:
    def line(groups: list[NodeGroup], why: str) -> str:
        names = {name for group in groups for name in hostlist.expand(group.nodes)}
        return f"{format_node_list(names)} {'is' if len(names) == 1 else 'are'} {state}: {why}"

    yield from (line([group], group.reason) for group in groups[:SHOWN_REASONS])
    if more := groups[SHOWN_REASONS:]:
        yield line(more, format_count(len(more), "other reason"))


def _format_interval(low: float, high: float) -> str:
    return f"95% interval {format_precise_duration(low)} to {format_precise_duration(high)}"
