"""The states that a node can be in, and the coded record of a problem that causes one."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Literal, get_args

from pydantic import Field

from preflight.model.base_record import Record
from preflight.model.parts import Part
from preflight.model.remedy import action_rank
from preflight.model.report import WHOLE_NODE, Action, Finding, benchmark_check_id

State = Literal["blocked", "unknown", "degraded", "healthy"]
STATES: tuple[State, ...] = get_args(State)  # worst first

# What a node can be drained for, the most severe first.
DrainKind = Literal[
    "operator", "fault", "out-of-service", "boot", "liveness", "retest", "benchmark"
]
DRAIN_KINDS: tuple[DrainKind, ...] = get_args(DrainKind)
# These drains end by themselves.
TEMPORARY_DRAIN_KINDS = ("out-of-service", "boot", "liveness", "retest", "benchmark")

# docs/reference/states.md explains each code.
_FindingCode = Literal[
    "condition", "event", "fabric", "missing", "unfinished", "warning", "unreadable", "flapping"
]
ProblemCode = Literal[
    _FindingCode,
    # From a comparison of benchmarks.
    "slow", "under-floor", "checksum",
    # About the agent.
    "silent", "unchecked", "name-conflict", "liveness", "benchmarking",
    # About operators and the scheduler.
    "blocked", "retired", "booting", "drained", "out-of-service",
]  # fmt: skip
_FINDING_CODES = get_args(_FindingCode)

# The check ids of problems that no check reports.
STRAGGLER_CHECK = "bench.straggler"
CHECKSUM_CHECK = "bench.checksum"
NOT_REPORTING_CHECK = "agent.silent"
BENCHMARK_DRAIN_CHECK = "gate.benchmark"
# A dead port fails both checks, and is shown under the second.
_SEEN_ALSO_BY = {"ainic.port": "rdma.link"}


class Symptom(Record):
    """What one check, comparison or rule has found wrong with a node."""

    code: ProblemCode
    check: str = Field(description="The id by which it is silenced, observed or enforced.")
    component: str = WHOLE_NODE
    severity: State = Field(
        description="The state that the node would have with only this problem."
    )
    message: str
    action: Action = Field("none", description="What to do, as a code.")
    remedy: str = Field("", description="What to do. Commands are between backticks.")
    cleared_by: str = Field("", description="What clears the problem.")
    drain: DrainKind | None = Field(
        None, description="The kind of drain that it calls for, if any."
    )
    tests: tuple[str, ...] = Field((), description="Checks or metrics, of which one must pass.")
    wants_retest: bool = Field(False, description="Whether another benchmark could settle it.")
    metric: str | None = None
    silence: str | None = Field(None, description="Who has silenced it, and until when.")

    @property
    def cause(self) -> str:
        """The name that people see it under: its check or, for a slow part, its metric."""
        return self.metric or self.check

    def matches(self, pattern: str) -> bool:
        """Return whether an id or a pattern covers it. A slow part also goes by its benchmark."""
        names = [self.check, _SEEN_ALSO_BY.get(self.check, self.check)]
        names += [self.metric, benchmark_check_id(self.metric)] if self.metric else []
        return any(name == pattern or fnmatchcase(name, pattern) for name in names)

    @property
    def summary(self) -> str:
        """The message, preceded by the check and the part unless it names them itself."""
        if self.is_finding:
            return _summary(self.check, self.component, self.message)
        return self.message

    @property
    def reason(self) -> str:
        """The summary, marked if the problem is silenced or only waits for a liveness test."""
        summary = f"held: {self.summary}" if self.code == "liveness" else self.summary
        return f"{summary} ({self.silence})" if self.silence else summary

    @property
    def is_finding(self) -> bool:
        """Whether it comes from a check's finding."""
        return self.code in _FINDING_CODES

    @property
    def is_temporary(self) -> bool:
        """Whether a drain for it would end by itself."""
        return self.drain in TEMPORARY_DRAIN_KINDS

    @property
    def may_be_brief(self) -> bool:
        """Whether the next check run could find it gone, so that it is debounced."""
        return self.code in ("condition", "missing") and not self.check.startswith("bench.")


class Problem(Symptom):
    """One reason why a node is not healthy, or cannot take a job."""

    part: Part | None = Field(None, description="The GPU, NIC, port or link at fault, if known.")
    symptoms: tuple[Symptom, ...] = Field(
        (), description="If several findings show this fault: each of them, this one's first."
    )

    @property
    def unmerged(self) -> list["Problem"]:
        """A problem for each of its symptoms, or just itself if only one finding shows it."""
        return [Problem(**dict(symptom), part=self.part) for symptom in self.symptoms] or [self]


def main_problem(problems: Iterable[Problem]) -> Problem | None:
    """Return the problem to deal with first: the most severe, and of those the first by action."""
    return min(
        problems, key=lambda p: (STATES.index(p.severity), action_rank(p.action)), default=None
    )


def next_action(problems: Iterable[Problem]) -> Action:
    """Return the action of the main problem."""
    return problem.action if (problem := main_problem(problems)) else "none"


def describe_finding(finding: Finding) -> str:
    """Return a finding as one line: `check part: message`."""
    return _summary(finding.check, finding.component, finding.message or finding.status.value)


def _summary(check: str, component: str, message: str) -> str:
    return f"{check}: {message}" if component == WHOLE_NODE else f"{check} {component}: {message}"
