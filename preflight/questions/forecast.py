"""What will this set of nodes give a job?"""

from typing import Literal

from pydantic import Field

from preflight.errors import PreflightError
from preflight.model import Record, clip
from preflight.questions.basis import Basis
from preflight.questions.question import HostList, names_in
from preflight.units import GIB, bytes_in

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
