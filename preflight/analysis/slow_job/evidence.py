"""The records that a slow job is diagnosed from: its runs, its nodes' reports, and symptoms."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from statistics import median_low
from typing import NamedTuple

from preflight.model.problems import Problem
from preflight.model.questions.slow_job import JobEvidenceKind
from preflight.model.report import Finding, Inventory, Telemetry

# One run's prologs are never this far apart, even by wrong clocks.
MAX_START_SPREAD_SECONDS = 86400


class CheckReport(NamedTuple):
    """One report of a node's checks."""

    time: float
    boot_id: str | None = None
    inventory: Inventory | None = None
    problems: Sequence[Finding] = ()
    telemetry: Telemetry | None = None
    simulated: bool = False
    booted_at: float | None = None


@dataclass(frozen=True)
class JobNode:
    """A node of the job, and what it reported."""

    name: str
    before: CheckReport | None  # its last report before the job
    during: Sequence[CheckReport]  # oldest first: those that changed something, and the last few
    problems: Sequence[Problem] = ()  # the problems that it has now

    @property
    def reports(self) -> list[CheckReport]:
        return [self.before, *self.during] if self.before else [*self.during]

    def recent_reports(self, span: "JobSpan") -> Sequence[CheckReport]:
        """Return its reports during the job, and the one before the job if that is fresh."""
        return self.reports if span.is_fresh(self.before) else self.during


class JobSpan(NamedTuple):
    """The period in which the job ran. It has no end while the job is running."""

    start: float
    end: float | None
    silent_after: float  # a report is fresh for this many seconds

    def is_fresh(self, before: CheckReport | None) -> bool:
        """Return whether a report from before the job shows the node's state at its start."""
        return before is not None and self.start - before.time <= self.silent_after


class Severity(IntEnum):
    """How strongly a symptom points at a node. Nodes rank by their worst, and then by the next."""

    ADVICE = 1
    HINT = 2
    OLD_WARNING = 3  # from here on, a node is worth excluding
    LOW_CLOCK = 4
    OLD_FAILURE = 5
    ERRORS = 6
    NEW_WARNING = 7
    THROTTLING = 8
    NEW_FAILURE = 9
    GONE = 10

    @property
    def excludes(self) -> bool:
        return self >= Severity.OLD_WARNING


class Symptom(NamedTuple):
    """One sign that a node may be slowing the job."""

    node: str
    severity: Severity
    kind: JobEvidenceKind
    check: str
    message: str
    magnitude: float = 0  # orders symptoms of one severity


class HookEvent(NamedTuple):
    """A prolog's or an epilog's report of the job."""

    time: float
    node: str
    kind: str  # "start", "refused" or "end"
    position: int  # of the event in the server's table


@dataclass
class JobAttempt:
    """One run under a job id. There are several if it was requeued, or Slurm reused the id."""

    starts: dict[str, HookEvent] = field(default_factory=dict)  # by node; includes refusals
    ends: dict[str, float] = field(default_factory=dict)

    @property
    def first(self) -> HookEvent:
        return next(iter(self.starts.values()))

    @property
    def start(self) -> float:
        """The median of the nodes' start times, which one wrong clock cannot move."""
        return median_low(event.time for event in self.starts.values())

    @property
    def end(self) -> float | None:
        """The median end time once half of the nodes have one, else the time of a refusal, if any.

        A node that crashed reports no end, and one that the job gave up ends early.
        """
        refusals = [event.time for event in self.starts.values() if event.kind == "refused"]
        if 2 * len(self.ends) >= len(self.starts):
            return max(median_low(self.ends.values()), self.start)
        return max(*refusals, self.start) if refusals else None

    def is_ended_by(self, start: HookEvent) -> bool:
        """Return whether this start is a later run's. A job restarts only after its epilogs."""
        is_late = start.time - self.first.time > MAX_START_SPREAD_SECONDS
        return start.node in self.starts or bool(self.ends) or is_late


def split_into_runs(events: Iterable[HookEvent]) -> list[JobAttempt]:
    """Split a job id's events into runs, the oldest first. A run with no start is left out."""
    runs: list[JobAttempt] = []
    latest: dict[str, JobAttempt] = {}
    for event in sorted(events):
        if event.kind != "end":
            if not runs or runs[-1].is_ended_by(event):
                runs.append(JobAttempt())
            runs[-1].starts[event.node], latest[event.node] = event, runs[-1]
        elif run := latest.pop(event.node, None):
            run.ends[event.node] = event.time
    return runs
