"""The requests and replies of the server's API, which the agent and the commands use too.

Those of the larger questions, such as admission and forecasts, are in `questions`.
"""

from datetime import datetime
from math import inf
from typing import Any, Literal
from uuid import UUID

from pydantic import Field

from preflight.model.base_record import Label, Record, Text
from preflight.model.comparisons import Alert, Drift, Straggler, StragglerAnalysis, UncountedResult
from preflight.model.fabric import FabricRun, FabricVerdict, FinalAllReduce
from preflight.model.operator_overrides import Silence
from preflight.model.parts import Part
from preflight.model.problems import DrainKind, Problem, State
from preflight.model.remedy import action_rank
from preflight.model.repairs import RepairAttempt
from preflight.model.report import WHOLE_NODE, Action, Finding, Inventory, JobEvent, Report
from preflight.model.settings import Mode, SchedulerName

MAX_SLOT_SECONDS = 4 * 3600


class AdmissionDecision(Record):
    """A node's state, whether it may take a job, and why."""

    state: State
    admit: bool
    reasons: list[str]
    simulated: bool = False


class LatestResult(Record):
    """A part's latest result for one metric, beside that of its typical peer."""

    metric: str
    component: str
    unit: str
    backend: str | None
    value: float
    typical: float | None


class DrainStatus(Record):
    """A node that is drained, should be drained, or is on probation."""

    node: str
    status: Literal["drained", "held", "undrained", "probation"] = Field(
        description="`held` is a temporary drain, which needs no release. `undrained` means that "
        "the node has a fault but is not drained."
    )
    reason: str
    note: str = Field(description="What the node is waiting for, or why it is not drained.")
    since: datetime | None = None
    first_seen: datetime | None = Field(
        None, description="When its drain or its oldest open fault began, whichever was first."
    )
    relapses: int
    action: Action = Field("none", description="What the node needs next.")
    remedy: str = Field("", description="How to carry out `action`.")
    parts: list[Part] = Field([], description="The parts at fault. That of `action` comes first.")
    repairs: list[RepairAttempt] = Field([], description="What has been tried, oldest first.")

    @property
    def label(self) -> str:
        """The status, as pages and commands word it."""
        labels = {"undrained": "not drained", "probation": "on probation"}
        return labels.get(self.status, self.status)


class NodeSummary(AdmissionDecision):
    """One node in the list of nodes."""

    name: str
    last_report: datetime | None
    hardware: str
    problems: list[Problem] = Field(
        [], description="The `reasons` as coded records, one for each broken part."
    )
    drain: DrainStatus | None = None
    last_benchmark: datetime | None = None
    benchmark_overdue: bool = Field(False, description="It has had none within `overdue_after`.")
    benchmark_due: bool = Field(False, description="It has had none within half of that.")


class NodeDetail(NodeSummary):
    """One node, with its findings, benchmark results, inventory and silences."""

    results: list[LatestResult]
    uncounted: list[UncountedResult] = Field(
        [], description="The results that came since its last counted run, newest first."
    )
    inventory: Inventory | None
    findings: list[Finding]
    stragglers: list[Straggler]
    retest: bool = Field(description="Whether the node is waiting for a benchmark.")
    silences: list[Silence]
    retired: bool


class ActionResult(NodeDetail):
    """A node after an operator's action, and what the action did to it."""

    outcome: str = Field("done", description="What happened, and what has yet to happen.")
    has_effect: bool = Field(True, description="False if the action changes nothing for now.")


class OperationResult(Record):
    """The nodes that an operator's action applied to, as they are afterwards."""

    nodes: list[ActionResult]


class MatchedNames(Record):
    """The nodes that a typed host list refers to."""

    nodes: list[str]
    unknown: dict[str, str | None] = Field(
        description="The names that match no node, each with a node that may have been meant."
    )

    @property
    def names(self) -> list[str]:
        """The nodes, followed by the names that match none."""
        return [*self.nodes, *self.unknown]


class Enforcement(Record):
    """The server's mode, and what it enforces in observe mode too."""

    mode: Mode
    enforce: list[str] = Field([], description="The checks that are enforced in observe mode too.")
    enforce_nodes: str = Field(
        "", description="A host list: the nodes that are in enforce mode, whatever `mode` is."
    )
    unknown_enforce_nodes: str = Field(
        "", description="A host list: the names in `enforce_nodes` that no node has."
    )

    @property
    def exceptions(self) -> str:
        """The clause that ends a sentence about observe mode, if anything is enforced in it."""
        clauses = [f"for {', '.join(self.enforce)}"] if self.enforce else []
        if self.enforce_nodes:
            clauses.append(f"on {self.enforce_nodes}")
        return f", except {' and '.join(clauses)}" if clauses else ""

    @property
    def warning(self) -> str:
        """A sentence about any names in `enforce_nodes` that enforce nothing."""
        names = self.unknown_enforce_nodes
        return names and f"`enforce_nodes` lists {names}, but no node of such a name is known."


class NodePage(Enforcement):
    """One page of the list of nodes."""

    budget_tripped: bool
    scheduler_error: str | None = Field(None, description="Why no node can be drained just now.")
    alerts: list[Alert] = Field([], description="What many nodes share. On the first page only.")
    nodes: list[NodeSummary]
    next: str | None


class HistoryEntry(Record):
    """A stored report, and when the server received it."""

    received: datetime
    report: Report
    same_as: UUID | None = Field(
        None, description="If it came as a heartbeat, the report that its messages are from."
    )


class HistoryPage(Record):
    """One page of a node's stored reports."""

    history: list[HistoryEntry]
    next: int | None


class StragglerPage(StragglerAnalysis):
    """One page of stragglers, with the alerts and the peer groups that were compared."""

    next: int | None


class DriftPage(Record):
    """One page of the differences in versions and settings between peers."""

    drift: list[Drift]
    next: int | None


class BenchmarkSlot(Record):
    """The reply to an agent's request for a benchmark slot."""

    granted: bool
    why_not: str = ""
    renew_after: float | None = Field(
        None,
        description="If the node is drained for it: ask again every so many seconds, and stop the "
        "benchmark if refused.",
    )


class DrainCause(Record):
    """A problem for which the node could be drained, as it is sent to the node's agent."""

    kind: DrainKind
    check: str
    component: str = WHOLE_NODE
    part: Part | None = None
    why: str = Field(description="The check, the part and what was seen.")
    is_lasting: bool = Field(True, description="False if the next check run could find it gone.")
    tests: tuple[str, ...] = Field((), description="Checks or metrics, of which one must pass.")

    @classmethod
    def from_problem(cls, cause: Problem) -> "DrainCause":
        """Return the parts of a problem that an agent needs."""
        return cls(
            kind=cause.drain or "fault",
            check=cause.check,
            component=cause.component,
            part=cause.part,
            why=cause.summary,
            is_lasting=not cause.may_be_brief,
            tests=cause.tests,
        )


class Receipt(AdmissionDecision):
    """The server's reply to a report. It never contains a command for the agent to run."""

    id: UUID
    mode: Mode = Field(description="This node's own mode.")
    retest: bool = Field(description="Whether the server wants the node to be benchmarked.")
    retests_passed: int = Field(0, description="Benchmark passes counted toward undraining.")
    may_drain_for_benchmark: bool = Field(
        False, description="Whether a benchmark is due, and may keep the next job off the node."
    )
    concerns: list[DrainCause] = Field(
        [], description="The problems that the node could be drained for."
    )
    drained: bool = Field(False, description="Whether a drain of the node is on record.")
    reconciles: bool = Field(False, description="Whether the server drains and undrains nodes.")
    scheduler: SchedulerName | None = Field(None, description="Where it does that.")
    profile: Label | None = Field(
        None, description="The digest of the profile that the server has for the node."
    )


class NodeProfile(Record):
    """The profile that the server has for a node. If it has none, `digest` is null."""

    group: Label | None = Field(None, description="Null where only the common values apply.")
    digest: Label | None = Field(None, description="Changes when the profile or the group does.")
    profile: dict[str, Any] = Field({}, description="The tables of a profile's TOML file.")


class SlurmNodeState(Record):
    """A node's state and drain reason, as its agent has read them from Slurm."""

    state: Label = Field(description="Such as `IDLE+DRAIN`.")
    reason: Text = ""


class DrainPermissionRequest(Record):
    """An agent's request for permission to drain or undrain its node."""

    report: Report
    job: Label | None = None
    slurm: SlurmNodeState | None = Field(
        None, description="The node's state, for a server that does not read Slurm."
    )
    is_confirmed: bool = Field(
        True, description="Whether the failures were seen twice, and so need no debouncing."
    )


class DrainPermission(Receipt):
    """The server's reply to a request for permission to drain or undrain a node."""

    granted: bool = Field(description="Whether the node may be drained.")
    reason: str = Field(
        description="The drain reason, which starts with `pf:`. Empty if nothing is wrong."
    )
    why_not: str = Field(default="", description="Why permission was not granted.")
    may_undrain: bool = Field(False, description="Can be true only if the request had `slurm`.")


class NodeCheckup(AdmissionDecision):
    """What the server knows of one node and of the caller's token, for `preflight doctor`."""

    last_report: datetime | None
    time: datetime = Field(description="The present time, by the server's clock.")
    role: str = Field(description="The role of the caller's token.")
    may_report: bool
    mode: Mode = Field(description="This node's own mode.")
    reconciles: bool
    scheduler: SchedulerName | None = None
    is_in_scheduler: bool | None = Field(
        None, description="Whether the server finds the node there. Null if it cannot tell."
    )
    is_own_token: bool = Field(False, description="The caller's token is for this node alone.")
    repair: list[Action] = Field([], description="The server's setting, like the next.")
    reboot_timeout: float = 0
    can_run_repair_command: bool | None = Field(
        None, description="Null if no action needs that command, and for an agent's token."
    )
    profiles_error: str | None = Field(None, description="Why the `profiles` file is not in use.")


class BudgetStatus(Record):
    """How much of the drain budget is used, and whether it has tripped."""

    tripped_at: datetime | None
    cause: str | None
    window_seconds: float
    in_window: int = Field(description="Nodes drained for faults within `window_seconds`.")
    window_limit: int
    in_all: int = Field(description="Nodes that are drained for faults now.")
    total_limit: int


class DrainPage(Enforcement):
    """One page of the list of drains, with the mode and the drain budget."""

    time: datetime
    reconciles: bool
    scheduler: SchedulerName | None = None
    slurm_trouble: str | None = Field(
        description="The server's last error from the scheduler, if it is still failing."
    )
    budget: BudgetStatus
    alerts: list[Alert] = Field([], description="The switches and fabrics that need work.")
    drains: list[DrainStatus]
    next: str | None

    def as_work_list(self) -> "DrainPage":
        """Return it sorted by action and then oldest first, with the nodes on probation last."""

        def order(drain: DrainStatus) -> tuple[int, bool, float]:
            first_seen = drain.first_seen.timestamp() if drain.first_seen else inf
            return action_rank(drain.action), drain.status == "probation", first_seen

        return self.with_changes(drains=sorted(self.drains, key=order))


AuditKind = Literal[
    "state", "drained", "returned", "would have drained", "not drained", "benchmark",
    "operator", "alert", "part", "repair", "would have repaired",
]  # fmt: skip


class AuditEntry(Record):
    """One entry of the audit log."""

    id: int
    time: datetime
    kind: AuditKind
    node: str | None
    actor: str
    message: str
    action: Action | None = Field(None, description="What the node needed at that time.")


class AuditPage(Record):
    """One page of the audit log."""

    audit: list[AuditEntry]
    next: int | None


class JobEntry(JobEvent):
    """A job's start, end or refusal on one node."""

    node: str
    received: datetime


class JobPage(Record):
    """One page of the job events that the hooks have reported."""

    jobs: list[JobEntry]
    next: int | None


class FabricReceipt(Record):
    """The server's reply to a fabric run, with the verdict by the server's own `min_loss_pct`."""

    id: UUID
    blocked: str = Field(description="A host list: the nodes that this run blocked.")
    verdict: FabricVerdict


class FabricRunSummary(Record):
    """One fabric run in the list of runs."""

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
    suspect_count: int | None = Field(None, description="Null for a run that 0.1.0 stored.")
    untested_count: int
    blocked: str = Field(description="A host list: the nodes that this run blocked.")
    baseline: FinalAllReduce | None = Field(description="The final all-reduce across many nodes.")

    @property
    def measured_at(self) -> datetime:
        """When the run was measured. A clock that is ahead cannot date it after its arrival."""
        return min(self.time, self.received)

    def __hash__(self) -> int:
        """Hash by id, so that a summary can be a cache key although it contains a list."""
        return hash(self.id)


class FabricRunPage(Record):
    """One page of the list of fabric runs."""

    runs: list[FabricRunSummary]
    next: int | None


class FabricRunDetail(Record):
    """A stored fabric run, with its verdict and all of its measurements."""

    summary: FabricRunSummary
    verdict: FabricVerdict
    run: FabricRun
