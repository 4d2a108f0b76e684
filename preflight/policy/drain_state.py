"""What is remembered of one node's drain. Times are by the wall clock."""

from typing import Literal

from pydantic import Field

from preflight.model.problems import HOLDS, DrainKind, Problem
from preflight.model.report import WHOLE_NODE, Record, clip

OURS = "pf:"
HELD = f"{OURS}held "
MAX_REASON = 200
_HOLD_NAMES = {"boot": "booting", "liveness": "after a job", "retest": "for a retest"}

# Why a node that has a cause for a drain is not drained.
Obstacle = Literal[
    "observing", "tripped", "no-room", "switched-off", "maintenance", "not-in-slurm", "not-ours"
]
_OBSTACLES: dict[Obstacle, str] = {
    "observing": "observe mode",
    "tripped": "the drain budget has tripped",
    "no-room": "the drain budget has no room for a hold",
    "switched-off": "its kill switch is set",
    "maintenance": "it is being tested in a reservation",
    "not-in-slurm": "Slurm has no such node",
}


class RequiredPasses(Record):
    """A test that failed, and how often it has passed since."""

    tests: tuple[str, ...]  # any one of them will do
    passes: int = 0


class Drain(Record):
    kind: DrainKind
    check: str
    component: str = WHOLE_NODE
    reason: str  # as Slurm has it
    since: float
    is_counted: bool = False  # against the budget
    is_in_slurm: bool = False  # seen there, rather than only decided
    is_adopted: bool = False  # found there, so the test that failed is not known
    required: tuple[RequiredPasses, ...] = ()
    benchmarked_at: float = 0  # when a benchmark last counted as a pass
    idle_since: float | None = None

    @property
    def is_hold(self) -> bool:
        return self.kind in HOLDS


class Failures(Record):
    """When one check has lately begun to fail."""

    times: tuple[float, ...]  # the latest last
    component: str = WHOLE_NODE  # that failed last
    is_failing: bool = True


class DrainState(Record):
    drain: Drain | None = None
    obstacle: Obstacle | None = None
    # Set while somebody else controls the node in Slurm: what Slurm says of it.
    taken: str = ""
    is_out_of_service: bool = False  # by their doing
    is_released: bool = False  # an operator has said that it may return
    failures: dict[str, Failures] = Field(default_factory=dict)  # by check
    probation_until: float = 0
    relapses: int = 0
    no_retest_until: float = 0
    maintenance_until: float = 0

    @property
    def why_not_drained(self) -> str:
        """The obstacle in words, or nothing."""
        return _OBSTACLES.get(self.obstacle, self.taken) if self.obstacle else ""

    def with_drain(self, **changes: object) -> "DrainState":
        return self.but(drain=self.drain and self.drain.but(**changes))


def drain_reason(cause: Problem) -> str:
    """Word a problem for Slurm. `sinfo -R` shows 20 characters, and scontrol drops quotes."""
    start = f"{HELD}{_HOLD_NAMES[cause.drain]}: " if cause.drain in _HOLD_NAMES else OURS
    return clip(start + cause.summary.replace('"', "'"), MAX_REASON)
