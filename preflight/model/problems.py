"""A node's states, and the record of one problem that puts it in such a state."""

from typing import Literal, get_args

from pydantic import Field

from preflight.model.report import WHOLE_NODE, Finding, Record

State = Literal["blocked", "unknown", "degraded", "healthy"]
STATES: tuple[State, ...] = get_args(State)  # worst first
# Gravest first. The last three are holds, which end by themselves.
DrainKind = Literal["operator", "fault", "boot", "liveness", "retest"]
DRAIN_KINDS: tuple[DrainKind, ...] = get_args(DrainKind)
HOLDS = DRAIN_KINDS[2:]
Code = Literal[
    # From a finding.
    "condition", "event", "fabric", "missing", "unfinished", "warning", "unreadable", "flapping",
    # From a comparison of benchmarks.
    "slow", "under-floor", "checksum",
    # About the agent.
    "silent", "unchecked", "name-conflict", "liveness",
    # About operators and Slurm.
    "blocked", "retired", "booting", "drained", "out-of-service",
]  # fmt: skip
_FINDINGS = get_args(Code)[:8]
STRAGGLER, CHECKSUM, SILENT = "bench.straggler", "bench.checksum", "agent.silent"


class Problem(Record):
    """One reason why a node is not healthy, or cannot take a job."""

    code: Code
    check: str = Field(description="The id by which it is silenced, observed or enforced.")
    component: str = WHOLE_NODE
    severity: State = Field(description="The state in which it alone leaves the node.")
    message: str
    remedy: str = Field("", description="What to do. Commands stand between backticks.")
    cleared_by: str = Field("", description="What ends it.")
    drain: DrainKind | None = Field(None, description="How the node is drained for it, if at all.")
    tests: tuple[str, ...] = Field((), description="Checks or metrics, of which one must pass.")
    wants_retest: bool = Field(False, description="Whether another benchmark could settle it.")
    metric: str | None = None
    silence: str | None = Field(None, description="Who has silenced it, and until when.")

    @property
    def summary(self) -> str:
        """The message, after the check and the part unless it names them itself."""
        return (
            _summary(self.check, self.component, self.message) if self.is_finding else self.message
        )

    @property
    def reason(self) -> str:
        """The summary, with what keeps it from blocking the node."""
        held = "held: " * (self.code == "liveness")
        return held + self.summary + (f" ({self.silence})" if self.silence else "")

    @property
    def is_finding(self) -> bool:
        return self.code in _FINDINGS

    @property
    def is_hold(self) -> bool:
        return self.drain in HOLDS

    @property
    def may_be_brief(self) -> bool:
        """Whether the next check run could find it gone, so that it is debounced."""
        return self.code in ("condition", "missing") and not self.check.startswith("bench.")


def describe(finding: Finding) -> str:
    return _summary(finding.check, finding.component, finding.message or finding.status.value)


def _summary(check: str, component: str, message: str) -> str:
    return f"{check}: {message}" if component == WHOLE_NODE else f"{check} {component}: {message}"
