"""What a fabric run measured. It holds no conclusions: whoever reads it draws their own."""

from typing import Annotated, Literal, NamedTuple
from uuid import UUID

from pydantic import AwareDatetime, ConfigDict, Field, StrictInt, model_validator

from preflight.model.report import (
    Bulk,
    Label,
    NodeName,
    Number,
    Record,
    Sample,
    Text,
)

MAX_NODES = 16_384
MAX_RAILS = 64
MAX_ROUNDS = 64
USUAL_ROUNDS = 6
MAX_SIZES = 64
IMPORTED = "logs"  # the backend of a run whose rails stand for unlike workloads

Name = Annotated[Label, Field(min_length=1)]
Count = Annotated[StrictInt, Field(ge=1, lt=2**63)]
Outcome = Literal["ok", "failed", "wrong"]  # failed: an error or a hang; wrong: a wrong sum
Timings = Annotated[
    Bulk[list[tuple[Count, Annotated[Number, Field(ge=1e-9, le=1e6)]]]], Field(max_length=MAX_SIZES)
]


class PairTest(NamedTuple):
    """One all-reduce between two nodes. A run may have 100,000, so in JSON each is an array."""

    round: Annotated[StrictInt, Field(ge=1, le=MAX_ROUNDS)]
    first: NodeName
    second: NodeName
    outcome: Outcome
    gbs: Sample  # bus bandwidth; 0 unless the outcome is ok


class Rail(Record):
    """One NIC of each node, and the tests between those NICs."""

    name: Name
    link_gbps: Number | None = Field(None, description="The rate that most of its ports have.")
    devices: Bulk[dict[NodeName, Name]] = Field(
        {}, description="Where a node has another name for it."
    )
    transports: Bulk[dict[Name, Count]] = Field({}, description="How many nodes chose each.")
    errors: Bulk[dict[NodeName, Text]] = Field({}, description="From each node's last failed test.")
    tests: Bulk[list[PairTest]] = Field([], max_length=MAX_NODES * MAX_ROUNDS)

    def device_of(self, node: str) -> str:
        return self.devices.get(node, self.name)


class Absence(Record):
    """A node, or one rail of it, that could not take part, or stopped doing so."""

    node: NodeName
    rail: Name | None = None
    reason: Text
    is_fallback: bool = Field(False, description="RCCL used TCP sockets instead of this rail.")


class Baseline(Record):
    """One all-reduce across all the nodes that passed."""

    nodes: Count
    ranks: Count
    bytes: Count
    gbs: Sample | None = Field(description="Bus bandwidth; null if it failed.")
    smaller: Timings = Field([], description="Bytes and seconds, of smaller all-reduces.")
    error: Text | None = None
    is_wrong: bool = False
    gpu_model: Label | None = Field(None, description="If all GPUs are whole, and of one model.")


class FabricRun(Record):
    model_config = ConfigDict(serialize_by_alias=True)

    schema_version: Literal[1] = Field(alias="schema")
    id: UUID
    time: AwareDatetime
    job: Label | None = None
    simulated: bool = False
    backend: Name
    bytes: Count
    nodes: list[NodeName] = Field(min_length=1, max_length=MAX_NODES, description="Absent or not.")
    switches: Bulk[dict[NodeName, Annotated[list[Name], Field(max_length=8)]]] = Field(
        {}, description="The switches above each node, its leaf first."
    )
    oversubscription: Number = Field(
        1, ge=1, le=64, description="How many times slower traffic between leaves is by design."
    )
    rails: Bulk[list[Rail]] = Field(max_length=MAX_RAILS)
    absences: Bulk[list[Absence]] = Field([], max_length=MAX_NODES * MAX_RAILS)
    baseline: Baseline | None = None

    @model_validator(mode="after")
    def _names_agree(self) -> "FabricRun":
        nodes, rails = set(self.nodes), {rail.name for rail in self.rails}
        if len(nodes) < len(self.nodes) or len(rails) < len(self.rails):
            raise ValueError("nodes and rails must each be named once")
        tests = [test for rail in self.rails for test in rail.tests]
        if any(test.first == test.second for test in tests):
            raise ValueError("rails: a test pairs a node with itself")
        named = {name for test in tests for name in (test.first, test.second)}
        if strangers := (named | {absence.node for absence in self.absences}) - nodes:
            raise ValueError(f"nodes: {min(strangers)} is named elsewhere, but not listed")
        return self

    @property
    def rounds(self) -> int:
        return max((test.round for rail in self.rails for test in rail.tests), default=0)

    def present_on(self, rail: Rail) -> list[str]:
        absent = {each.node for each in self.absences if each.rail in (None, rail.name)}
        return [node for node in self.nodes if node not in absent]

    def to_json(self) -> str:
        return self.model_dump_json(exclude_none=False)


# MERGED: What a fabric run shows. Apart from the statistics, so that reading one needs no numpy.


Kind = Literal["node", "rail", "switch", "fabric"]


class Culprit(Record):
    """A `node` is at fault on most of the rails that it was tested on; a `rail` on that one."""

    kind: Kind
    node: str | None = Field(None, description="For a node or a rail.")
    component: str = Field(description="The node's device, `node`, the switch, or `fabric`.")
    rails: list[str]
    nodes: str = Field(description="A host list: the node, or those that the fault affects.")
    loss_pct: float = Field(description="In the median bad test; 100 is a failure.")
    gbs: float
    expected_gbs: float
    bad_tests: int
    tests: int
    partners: str = Field("", description="A host list: those with which it was slow or failed.")
    odds: float | None = Field(None, description="That it is at fault, rather than unlucky.")
    message: str = Field(description="What was seen, without the subject.")
    remedy: str

    @property
    def subject(self) -> str:
        return {
            "node": f"{self.node}",
            "rail": f"{self.node}, rail {self.component}",
            "switch": f"switch {self.component}",
            "fabric": "the fabric, no single node",
        }[self.kind]

    def __str__(self) -> str:
        return f"{self.subject}: {self.message}"


class RailSummary(Record):
    name: str
    tests: int
    typical_gbs: float | None = Field(description="Null if no test succeeded.")
    slow_below_gbs: float | None
    link_gbps: float | None
    transports: dict[str, int]
    stray_tests: int = Field(description="Slow or failed through no named part's fault.")


class Fallback(Record):
    node: str
    component: str


class Verdict(Record):
    rounds: int
    culprits: list[Culprit]
    inconclusive: list[Culprit] = Field(description="Suspects. The evidence did not decide.")
    untested: list[str] = Field(description="Nodes that were not tested on every rail to the end.")
    why_untested: dict[str, str]
    fallbacks: list[Fallback] = Field(description="Where RCCL used TCP sockets instead of RDMA.")
    passing: str = Field(description="A host list, for `--nodelist`.")
    failing: str = Field(description="Culprits and untested nodes, for `--exclude`.")
    rails: list[RailSummary]
    baseline: Baseline | None
    floor_gbs: float | None = Field(description="Published for the baseline's workload.")
    notes: list[str]
    simulated: bool

    @property
    def is_clean(self) -> bool:
        return not self.culprits and not self.untested


FABRIC_CHECK = "bench.fabric"
