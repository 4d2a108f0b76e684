"""The measurements of a fabric run, and the verdict that is drawn from them.

A run holds no conclusions, so that the server can draw its own. The statistics are in `analysis`,
so that reading a verdict needs no numpy.
"""

from typing import Annotated, Literal, NamedTuple
from uuid import UUID

from pydantic import (
    AwareDatetime,
    ConfigDict,
    Field,
    StrictInt,
    ValidationInfo,
    computed_field,
    field_validator,
    model_validator,
)

from preflight.model import hostlist
from preflight.model.base_record import FailFast, Label, NodeName, Number, Record, Text
from preflight.model.report import Sample
from preflight.model.units import format_count

FABRIC_CHECK = "bench.fabric"
MAX_NODES = 16_384
MAX_RAILS = 64
MAX_ROUNDS = 64
DEFAULT_ROUNDS = 6
MAX_SIZES = 64
MAX_FAULTS_IN_HEADLINE = 3
IMPORTED_BACKEND = "logs"  # of a run read from logs, whose rails are different workloads

Name = Annotated[Label, Field(min_length=1)]
Count = Annotated[StrictInt, Field(ge=1, lt=2**63)]
Outcome = Literal["ok", "failed", "wrong"]  # failed: an error or a hang; wrong: a wrong sum
FaultKind = Literal["node", "rail", "switch", "fabric"]  # what can be at fault
SwitchesByNode = FailFast[dict[NodeName, Annotated[list[Name], Field(max_length=8)]]]
Timings = Annotated[
    FailFast[list[tuple[Count, Annotated[Number, Field(ge=1e-9, le=1e6)]]]],
    Field(max_length=MAX_SIZES),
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
    devices: FailFast[dict[NodeName, Name]] = Field(
        {}, description="The NIC's name on each node where it differs from `name`."
    )
    transports: FailFast[dict[Name, Count]] = Field(
        {}, description="How many nodes used each transport."
    )
    errors: FailFast[dict[NodeName, Text]] = Field(
        {}, description="The error from each node's last failed test."
    )
    tests: FailFast[list[PairTest]] = Field([], max_length=MAX_NODES * MAX_ROUNDS)

    def device_name(self, node: str) -> str:
        """Return the name that a node has for its NIC on this rail."""
        return self.devices.get(node, self.name)


class Absence(Record):
    """A node, or one of its rails, that could not take part in the run or dropped out."""

    node: NodeName
    rail: Name | None = None
    reason: Text
    is_fallback: bool = Field(False, description="RCCL used TCP sockets instead of this rail.")
    is_fault: bool = Field(default=False, description="It died, hung or lacks a working NIC.")


class CollectiveResult(Record):
    """The result of one collective across many nodes."""

    nodes: Count
    ranks: Count
    bytes: Count
    gbs: Sample | None = Field(description="Bus bandwidth; null if it failed.")
    smaller: Timings = Field([], description="The bytes and seconds of each smaller size.")
    error: Text | None = None
    is_wrong: bool = Field(default=False, description="Whether a value was wrong.")


class FinalAllReduce(CollectiveResult):
    """The final all-reduce across the nodes not at fault themselves, and the all-to-all."""

    gpu_model: Label | None = Field(
        None, description="Set if all GPUs are of one model, and none is partitioned."
    )
    all_to_all: CollectiveResult | None = Field(default=None, description="Null if none was run.")


class FabricRun(Record):
    """Everything that one run of `preflight fabric` measured."""

    model_config = ConfigDict(serialize_by_alias=True)

    schema_version: Literal[1] = Field(alias="schema")
    id: UUID
    time: AwareDatetime
    job: Label | None = None
    simulated: bool = False
    backend: Name
    bytes: Count
    nodes: list[NodeName] = Field(
        min_length=1, max_length=MAX_NODES, description="All nodes, including absent ones."
    )
    switches: SwitchesByNode = Field(
        {}, description="The switches above each node, its leaf first."
    )
    oversubscription: Number = Field(
        1, ge=1, le=64, description="How many times slower traffic between leaves is by design."
    )
    rails: FailFast[list[Rail]] = Field(max_length=MAX_RAILS)
    absences: FailFast[list[Absence]] = Field([], max_length=MAX_NODES * MAX_RAILS)
    baseline: FinalAllReduce | None = None

    @model_validator(mode="after")
    def _validate_names(self) -> "FabricRun":
        nodes, rails = set(self.nodes), {rail.name for rail in self.rails}
        if len(nodes) < len(self.nodes) or len(rails) < len(self.rails):
            raise ValueError("a node or a rail is listed twice")
        tests = [test for rail in self.rails for test in rail.tests]
        if any(test.first == test.second for test in tests):
            raise ValueError("rails: a test pairs a node with itself")
        named = {name for test in tests for name in (test.first, test.second)}
        if extra := (named | {absence.node for absence in self.absences}) - nodes:
            raise ValueError(f"nodes: {min(extra)} is in a test or an absence, but is not listed")
        return self

    @property
    def rounds(self) -> int:
        """How many rounds of tests were run."""
        return max((test.round for rail in self.rails for test in rail.tests), default=0)

    def participants(self, rail: Rail) -> list[str]:
        """Return the nodes that took part on a rail to the end."""
        absent = {absence.node for absence in self.absences if absence.rail in (None, rail.name)}
        return [node for node in self.nodes if node not in absent]

    def to_json(self) -> str:
        """Return the run as JSON, with its null fields."""
        return self.model_dump_json()


class FaultyPart(Record):
    """A node, rail, switch or fabric that a run found at fault.

    A `node` is at fault on most of the rails that it was tested on, and a `rail` on that one alone.
    """

    kind: FaultKind
    node: str | None = Field(None, description="Set if `kind` is `node` or `rail`.")
    component: str = Field(description="The node's device, `node`, the switch, or `fabric`.")
    rails: list[str]
    nodes: str = Field(description="A host list: the node, or those that the fault affects.")
    loss_pct: float = Field(description="The loss in the median bad test; 100 is a failure.")
    gbs: float
    expected_gbs: float
    bad_tests: int
    tests: int
    partners: str = Field(
        "",
        description="A host list: the nodes with which it was slow or failed. For a switch, those "
        "that were in all its bad tests.",
    )
    odds: float | None = Field(
        None, description="The odds that it is at fault, rather than unlucky."
    )
    message: str = Field(description="What was seen, without the part's name.")
    remedy: str

    @property
    def subject(self) -> str:
        """The faulty part, in words."""
        return {
            "node": f"{self.node}",
            "rail": f"{self.node}, rail {self.component}",
            "switch": f"switch {self.component}",
            "fabric": "the fabric, no single node",
        }[self.kind]

    @property
    def affected_nodes(self) -> set[str]:
        """The nodes that this finding keeps from passing."""
        # A node that was in all of a switch's bad tests may itself be the cause.
        return _names(self.nodes) | _names(self.partners if self.kind == "switch" else "")

    def __str__(self) -> str:
        return f"{self.subject}: {self.message}"


class RailSummary(Record):
    """The typical speed of one rail, and the speed below which a test on it counts as slow."""

    name: str
    tests: int
    typical_gbs: float | None = Field(description="Null if no test succeeded.")
    slow_below_gbs: float | None
    link_gbps: float | None
    transports: dict[str, int]
    stray_tests: int = Field(description="Slow or failed tests that no faulty part explains.")
    devices: dict[str, str] = Field(
        {}, description="The NIC's name on each node where it differs from `name`."
    )


class Fallback(Record):
    """A NIC for which RCCL used TCP sockets instead of RDMA."""

    node: str
    component: str


class FabricVerdict(Record):
    """What a fabric run shows: which parts are at fault, and which nodes passed."""

    rounds: int
    culprits: list[FaultyPart] = Field(description="The parts that are at fault.")
    inconclusive: list[FaultyPart] = Field(
        description="Suspects for which the evidence is too weak."
    )
    untested: list[str] = Field(description="Nodes that were not tested on every rail to the end.")
    why_untested: dict[str, str]
    fallbacks: list[Fallback] = Field(description="Where RCCL used TCP sockets instead of RDMA.")
    passing: str = Field(
        description="A host list for `--nodelist`: the tested nodes that no finding affects."
    )
    failing: str = Field(description="A host list of the faulty and the untested nodes.")
    rails: list[RailSummary]
    baseline: FinalAllReduce | None
    floor_gbs: float | None = Field(description="The published floor for the final all-reduce.")
    notes: list[str]
    simulated: bool

    @field_validator("passing")
    @classmethod
    def _leave_out_affected(cls, passing: str, info: ValidationInfo) -> str:
        """Keep the list from offering a node that a finding affects, in stored verdicts too."""
        parts = *info.data.get("culprits", ()), *info.data.get("inconclusive", ())
        if not parts:
            return passing
        return hostlist.fold(_names(passing).difference(*(part.affected_nodes for part in parts)))

    @computed_field  # type: ignore[prop-decorator]
    @property
    def exclude(self) -> str:
        """A host list for `--exclude`: every node that is not in `passing`."""
        parts = *self.culprits, *self.inconclusive
        return hostlist.fold(_names(self.failing).union(*(part.affected_nodes for part in parts)))

    @property
    def excluded_groups(self) -> list[tuple[str, str]]:
        """The nodes of `exclude` as host lists, each with the gravest reason for leaving it out."""
        groups: dict[str, set[str]] = {"faulty": set()}
        for label, parts in (("faulty", self.culprits), ("suspect", self.inconclusive)):
            for part in parts:
                shared = "fabric" if part.kind == "fabric" else part.subject
                reason = label if part.node else f"affected by the {label} {shared}"
                groups.setdefault(reason, set()).update(part.affected_nodes)
            groups.setdefault("untested", set(self.untested))
        listed, result = set[str](), []
        for reason, nodes in groups.items():
            if nodes - listed:
                result.append((hostlist.fold(nodes - listed), reason))
            listed |= nodes
        return result

    @property
    def has_tested_links(self) -> bool:
        """Whether any pair of nodes was tested."""
        return any(rail.tests for rail in self.rails)

    @property
    def status(self) -> Literal["fail", "warn", "pass"]:
        """The run's result as a code. It passes only if it leaves nothing in doubt."""
        if self.culprits:
            return "fail"
        return "warn" if self.inconclusive or self.untested or not self.has_tested_links else "pass"

    @property
    def headline(self) -> str:
        """The run's result in a few words."""
        sentences = []
        if len(self.culprits) > MAX_FAULTS_IN_HEADLINE:
            sentences.append(format_count(len(self.culprits), "faulty part"))
        elif self.culprits:
            subjects = dict.fromkeys(culprit.subject for culprit in self.culprits)
            sentences.append(f"Faulty: {'; '.join(subjects)}")
        if self.inconclusive:
            sentences.append(format_count(len(self.inconclusive), "suspect"))
        if self.untested:
            sentences.append(f"{format_count(len(self.untested), 'node')} untested")
        if sentences:
            return ". ".join(sentences)
        nodes = format_count(len(_names(self.passing)), "node")
        return f"No fault found among {nodes}" if self.has_tested_links else "No link was tested"

    @property
    def is_clean(self) -> bool:
        """Whether every node was tested, and nothing is at fault."""
        return not self.culprits and not self.untested


def _names(nodes: str) -> set[str]:
    return set(hostlist.expand(nodes)) if nodes else set()
