"""What is known of a job's nodes, and the clues that are drawn from it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from statistics import median_low
from typing import NamedTuple

from preflight.model.problems import Problem
from preflight.model.questions.slow_job import SignKind
from preflight.model.report import Finding, Inventory, Telemetry


class Look(NamedTuple):
    """One report of a node's checks."""

    time: float
    boot_id: str | None = None
    inventory: Inventory | None = None
    problems: Sequence[Finding] = ()
    telemetry: Telemetry | None = None
    simulated: bool = False
    booted_at: float | None = None


@dataclass(frozen=True)
class Watched:
    name: str
    before: Look | None  # the last before the job
    during: Sequence[Look]  # the oldest first: those that brought news, and the last few
    problems: Sequence[Problem] = ()  # that it has now

    @property
    def looks(self) -> list[Look]:
        return [self.before, *self.during] if self.before else [*self.during]


class Span(NamedTuple):
    start: float
    end: float | None
    silent_after: float  # a report is not fresh for longer

    def is_fresh(self, before: Look | None) -> bool:
        return before is not None and self.start - before.time <= self.silent_after


class Weight(IntEnum):
    """Nodes are ranked by their weightiest clue, and then by the next."""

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
        return self >= Weight.OLD_WARNING


class Clue(NamedTuple):
    node: str
    weight: Weight
    kind: SignKind
    check: str
    message: str
    size: float = 0  # orders clues of one weight


# MERGED: Tells apart the runs that share a job's id: it was requeued, or Slurm's numbers began
# again.


# One run's prologs are never this far apart, even by wrong clocks.
LONGEST_START_SECONDS = 86400


class Told(NamedTuple):
    time: float
    node: str
    event: str
    position: int


@dataclass
class Run:
    starts: dict[str, Told] = field(default_factory=dict)  # refusals too
    ends: dict[str, float] = field(default_factory=dict)

    @property
    def first(self) -> Told:
        return next(iter(self.starts.values()))

    @property
    def start(self) -> float:
        """The median, which one wrong clock cannot move."""
        return median_low(told.time for told in self.starts.values())

    @property
    def end(self) -> float | None:
        """A node that crashed tells of no end, and one that a job gave up ends early."""
        refusals = [told.time for told in self.starts.values() if told.event == "refused"]
        if 2 * len(self.ends) >= len(self.starts):
            return max(median_low(self.ends.values()), self.start)
        return max(*refusals, self.start) if refusals else None

    def is_over_by(self, start: Told) -> bool:
        """Slurm starts a job again only once its epilogs have run."""
        is_late = start.time - self.first.time > LONGEST_START_SECONDS
        return start.node in self.starts or bool(self.ends) or is_late


def runs_of(events: Iterable[Told]) -> list[Run]:
    """The oldest first. A run of which only the end was heard is left out."""
    runs: list[Run] = []
    latest: dict[str, Run] = {}
    for told in sorted(events):
        if told.event != "end":
            if not runs or runs[-1].is_over_by(told):
                runs.append(Run())
            runs[-1].starts[told.node], latest[told.node] = told, runs[-1]
        elif run := latest.pop(told.node, None):
            run.ends[told.node] = told.time
    return runs
