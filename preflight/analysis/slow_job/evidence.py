"""What is known of a job's nodes, and the clues that are drawn from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from preflight.model import Finding, Inventory, Telemetry
from preflight.policy.problems import Problem
from preflight.questions.slow_job import SignKind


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
