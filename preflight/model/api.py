"""What the server answers. The agent and the command line read the same shapes."""

from datetime import datetime
from typing import Any, Literal
from uuid import UUID

from pydantic import Field

from preflight.model.comparisons import Drift, Judgement, Straggler
from preflight.model.fabric import Baseline, FabricRun, Verdict
from preflight.model.overrides import Silence
from preflight.model.problems import DrainKind, Problem, State
from preflight.model.report import (
    WHOLE_NODE,
    Finding,
    Inventory,
    JobEvent,
    Label,
    Record,
    Report,
    Text,
)
from preflight.model.settings import Mode

MAX_SLOT_SECONDS = 4 * 3600


class Decision(Record):
    state: State
    admit: bool
    reasons: list[str]
    simulated: bool = False


class LatestResult(Record):
    """The latest run of one benchmark, beside what is typical of like nodes."""

    metric: str
    component: str
    unit: str
    backend: str | None
    value: float
    typical: float | None


class DrainStatus(Record):
    """`undrained` is a fault that is not acted on; `held` is a drain that ends by itself."""

    node: str
    status: Literal["drained", "held", "undrained", "probation"]
    reason: str
    note: str = Field(description="What it is waiting for, or why it is not drained.")
    since: datetime | None = None
    relapses: int


class NodeSummary(Decision):
    name: str
    last_report: datetime | None
    hardware: str
    problems: list[Problem] = Field([], description="The `reasons`, as coded records.")
    drain: DrainStatus | None = None


class NodeDetail(NodeSummary):
    results: list[LatestResult]
    inventory: Inventory | None
    findings: list[Finding]
    stragglers: list[Straggler]
    retest: bool
    silences: list[Silence]
    retired: bool


class ActedOn(Record):
    nodes: list[NodeDetail]


class MatchedNames(Record):
    nodes: list[str]
    unknown: dict[str, str | None] = Field(
        description="The names that match no node, each with a node that may have been meant."
    )


class NodePage(Record):
    mode: Mode
    budget_tripped: bool
    nodes: list[NodeSummary]
    next: str | None


class HistoryEntry(Record):
    received: datetime
    report: Report


class HistoryPage(Record):
    history: list[HistoryEntry]
    next: int | None


class StragglerPage(Judgement):
    next: int | None


class DriftPage(Record):
    drift: list[Drift]
    next: int | None


class Slot(Record):
    granted: bool


class Concern(Record):
    """A problem for which the node could be drained, as its agent needs it."""

    kind: DrainKind
    check: str
    component: str = WHOLE_NODE
    why: str
    is_lasting: bool = Field(True, description="If not, the next check run may find it gone.")
    tests: tuple[str, ...] = Field((), description="Checks or metrics, of which one must pass.")

    @classmethod
    def of(cls, cause: Problem) -> "Concern":
        return cls(
            kind=cause.drain or "fault",
            check=cause.check,
            component=cause.component,
            why=cause.summary,
            is_lasting=not cause.may_be_brief,
            tests=cause.tests,
        )


class Receipt(Decision):
    """The answer to a report. Nothing that the server tells an agent is ever a command."""

    id: UUID
    mode: Mode
    retest: bool
    retests_passed: int = Field(0, description="Benchmark passes counted toward undraining.")
    concerns: list[Concern] = Field([], description="What the node could be drained for.")
    drained: bool = Field(False, description="Whether a drain of the node is on record.")
    reconciles: bool = Field(False, description="Whether the server drains and undrains nodes.")
    profile: Label | None = Field(None, description="The digest of the node's central profile.")


class NodeProfile(Record):
    """With no `digest`, the server has no profile for the node."""

    group: Label | None = Field(None, description="Null where only the common values apply.")
    digest: Label | None = Field(None, description="Changes when the profile or the group does.")
    profile: dict[str, Any] = Field({}, description="The tables of a profile's TOML file.")


class SeenInSlurm(Record):
    state: Label = Field(description="Such as `IDLE+DRAIN`.")
    reason: Text = ""


class LeaveRequest(Record):
    """An agent asks whether its node may be drained, or undrained."""

    report: Report
    job: Label | None = None
    slurm: SeenInSlurm | None = Field(None, description="For a server that does not read Slurm.")
    is_confirmed: bool = Field(True, description="Whether its failures need no debouncing.")


class Leave(Receipt):
    granted: bool
    reason: str = Field(description="For Slurm, starting with `pf:`. Empty if nothing is wrong.")
    why_not: str = ""
    may_undrain: bool = Field(False, description="Only in answer to a request with `slurm`.")


class NodeStanding(Decision):
    last_report: datetime | None
    time: datetime = Field(description="By the server's clock.")
    role: str = Field(description="Of the token that asked.")
    may_report: bool
    mode: Mode
    reconciles: bool


class BudgetStatus(Record):
    tripped_at: datetime | None
    cause: str | None
    window_seconds: float
    in_window: int
    window_limit: int
    in_all: int
    total_limit: int


class DrainPage(Record):
    time: datetime
    mode: Mode
    reconciles: bool
    slurm_trouble: str | None
    budget: BudgetStatus
    drains: list[DrainStatus]
    next: str | None


AuditKind = Literal[
    "state", "drained", "returned", "would have drained", "not drained", "operator", "alert", "part"
]


class AuditEntry(Record):
    id: int
    time: datetime
    kind: AuditKind
    node: str | None
    actor: str
    message: str


class AuditPage(Record):
    audit: list[AuditEntry]
    next: int | None


class JobEntry(JobEvent):
    node: str
    received: datetime


class JobPage(Record):
    jobs: list[JobEntry]
    next: int | None


class FabricReceipt(Record):
    """The answer to a fabric run. The verdict is the server's own, by its `min_loss_pct`."""

    id: UUID
    blocked: str = Field(description="A host list: the nodes that this run blocked.")
    verdict: Verdict


class FabricRunSummary(Record):
    id: UUID
    received: datetime
    time: datetime
    job: str | None
    simulated: bool
    backend: str
    bytes: int
    nodes: str = Field(description="A host list.")
    rounds: int
    culprit_count: int
    untested_count: int
    blocked: str = Field(description="A host list: the nodes that this run blocked.")
    baseline: Baseline | None

    def __hash__(self) -> int:
        """It is the key under which a run's views are cached, and it holds a list."""
        return hash(self.id)


class FabricRunPage(Record):
    runs: list[FabricRunSummary]
    next: int | None


class FabricRunDetail(Record):
    summary: FabricRunSummary
    verdict: Verdict
    run: FabricRun
