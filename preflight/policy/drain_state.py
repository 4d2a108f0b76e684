"""The state of one node's drain, as it is stored and as the scheduler shows it.

Times are by the wall clock.
"""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from preflight.model.base_record import Record, clip
from preflight.model.problems import TEMPORARY_DRAIN_KINDS, DrainKind, Problem
from preflight.model.repairs import RepairAttempt
from preflight.model.report import WHOLE_NODE

# A drain reason that starts with the first prefix is Preflight's. With the second, it is temporary.
REASON_PREFIX = "pf:"
TEMPORARY_PREFIX = f"{REASON_PREFIX}held "
MAX_REASON = 200
_TEMPORARY_LABELS = {
    "out-of-service": "while out of service",
    "boot": "booting",
    "liveness": "after a job",
    "retest": "for a retest",
    "benchmark": "for a benchmark",
}

LogKind = Literal[
    "drained", "returned", "would have drained", "not drained", "benchmark", "alert",
    "repair", "would have repaired",
]  # fmt: skip
LogEntry = tuple[LogKind, str]

# Why a node that has a drain cause is not drained.
Obstacle = Literal[
    "observing", "tripped", "no-room", "switched-off", "maintenance", "not-in-slurm", "not-ours"
]
# For `not-ours`, the scheduler supplies the message.
_OBSTACLE_MESSAGES: dict[Obstacle, str] = {
    "observing": "observe mode",
    "tripped": "the drain budget has tripped",
    "no-room": "the drain budget has no room for another temporary drain",
    "switched-off": "Preflight is switched off on this node",
    "maintenance": "a burn-in is testing the node",
    "not-in-slurm": "the scheduler has no node of this name",
}

# Why a repair that is called for has not started.
RepairObstacle = Literal[
    "aborted", "switched-off", "shared-token", "name-conflict", "observing", "tripped", "not-ours",
    "silent", "evidence", "no-room", "busy",
]  # fmt: skip
_REPAIR_OBSTACLE_MESSAGES: dict[RepairObstacle, str] = {
    "aborted": "an attempt was aborted, and only `preflight release` allows another",
    "switched-off": _OBSTACLE_MESSAGES["switched-off"],
    "shared-token": "a report came with a token that is not this node's alone",
    "name-conflict": "two machines report under this name",
    "observing": _OBSTACLE_MESSAGES["observing"],
    "tripped": _OBSTACLE_MESSAGES["tripped"],
    "not-ours": "it is down, or its drain is not one that Preflight made",
    "silent": "it is not reporting its boot id",
    "evidence": "its snapshot has not arrived yet",
    "no-room": "`max_repairs` nodes are in repair",
    "busy": "it is not idle yet",
}


class RequiredPasses(Record):
    """A test that failed, and how often it has passed since."""

    tests: tuple[str, ...]  # a pass of any one of them counts
    passes: int = 0


class Drain(Record):
    """A drain that Preflight has decided on, and what the node must pass to end it."""

    kind: DrainKind
    check: str
    component: str = WHOLE_NODE
    reason: str  # as given to the scheduler
    since: float
    is_counted: bool = False  # against the drain budget
    is_in_slurm: bool = False  # the scheduler has shown it, so it is more than a decision
    is_adopted: bool = False  # it was found in the scheduler, so the test that failed is not known
    required: tuple[RequiredPasses, ...] = ()
    benchmarked_at: float = 0  # when a benchmark last counted as a pass
    idle_since: float | None = None  # since when the node has been idle, waiting for a benchmark
    # Set once a restart is ordered: when the node's last benchmark ran, or 0. Another must pass.
    benchmark_before_restart: float | None = None

    @property
    def is_temporary(self) -> bool:
        """Whether the drain ends by itself."""
        return self.kind in TEMPORARY_DRAIN_KINDS

    @property
    def is_routine(self) -> bool:
        """Whether it only makes time for a benchmark, on a node with nothing wrong."""
        return self.kind == "benchmark"

    def log_entry(self, kind: LogKind, message: str) -> LogEntry:
        """Return the audit entry for its start or end. Routine ones have a kind of their own."""
        return "benchmark" if self.is_routine else kind, message


class Failures(Record):
    """The recent times at which one check went from passing to failing."""

    times: tuple[float, ...]  # the oldest first
    component: str = WHOLE_NODE  # the part that failed last
    is_failing: bool = True


class DrainState(Record):
    """All that the drain rules remember about a node from one decision to the next."""

    drain: Drain | None = None
    obstacle: Obstacle | None = None
    taken: str = ""  # while someone else controls the node: the scheduler's description of that
    is_out_of_service: bool = False  # someone else has it drained or down
    is_released: bool = False  # an operator has run `preflight release`
    failures: dict[str, Failures] = Field(default_factory=dict)  # by check
    probation_until: float = 0
    relapses: int = 0  # faults in a row that began on probation
    no_retest_until: float = 0  # until then, it is not drained for a benchmark or a retest
    no_wait_until: float = 0  # the same, but only while it is busy
    benchmark_until: float = 0  # until then, its agent's request to benchmark drains it
    maintenance_until: float = 0  # until then, a burn-in controls its drain
    repairs: tuple[RepairAttempt, ...] = ()  # for its present or last fault, the oldest first
    repair_obstacle: RepairObstacle | None = None

    @property
    def why_not_drained(self) -> str:
        """The obstacle in words, or an empty string if there is none."""
        return _OBSTACLE_MESSAGES.get(self.obstacle, self.taken) if self.obstacle else ""

    @property
    def why_not_repaired(self) -> str:
        """The obstacle to a repair in words, or an empty string if there is none."""
        return _REPAIR_OBSTACLE_MESSAGES[self.repair_obstacle] if self.repair_obstacle else ""

    @property
    def restarts(self) -> tuple[RepairAttempt, ...]:
        """The repairs other than tickets."""
        return tuple(attempt for attempt in self.repairs if attempt.is_restart)

    @property
    def active_repair(self) -> RepairAttempt | None:
        """The attempt that has not ended, if there is one."""
        return self.repairs[-1] if self.repairs and self.repairs[-1].is_active else None

    @property
    def is_in_repair(self) -> bool:
        """Whether the node is being restarted, or tested after that."""
        return bool(self.active_repair and self.active_repair.is_restart)

    @property
    def is_restarting(self) -> bool:
        """Whether a restart has been ordered, and the node is not back yet."""
        return self.is_in_repair and self.repairs[-1].status != "testing"

    @property
    def awaits_inspection(self) -> bool:
        """Whether a restart under this drain has timed out, with no release since."""
        if not self.drain or self.drain.benchmark_before_restart is None or self.is_released:
            return False
        return any(attempt.status == "timed-out" for attempt in self.restarts)

    def released(self) -> "DrainState":
        """Return the state after an operator's release. An aborted repair may be tried again."""
        repairs = tuple(attempt for attempt in self.repairs if attempt.status != "aborted")
        return self.with_changes(is_released=True, relapses=0, repairs=repairs)

    def with_repair(self, attempt: RepairAttempt) -> "DrainState":
        """Return the state with an attempt updated, unless the end of the drain has ended it."""
        if not (self.active_repair and self.active_repair.id == attempt.id):
            return self
        return self.with_changes(repairs=(*self.repairs[:-1], attempt))

    def with_drain(self, **changes: object) -> "DrainState":
        """Return the state with these fields of its drain changed, if it has a drain."""
        return self.with_changes(drain=self.drain and self.drain.with_changes(**changes))


def drain_reason(cause: Problem) -> str:
    """Return the reason to give the scheduler when a node is drained for a problem.

    The prefix is short because `sinfo -R` shows 20 characters. `scontrol` drops double quotes.
    """
    label = _TEMPORARY_LABELS.get(cause.drain or "")
    prefix = f"{TEMPORARY_PREFIX}{label}: " if label else REASON_PREFIX
    return clip(prefix + cause.summary.replace('"', "'"), MAX_REASON)


@dataclass(frozen=True)
class SchedulerNode:
    """What the scheduler has just reported about one node.

    `state` and `description` are in the scheduler's own words, for people. No rule reads them.
    """

    name: str
    state: str
    reason: str = ""  # the drain reason, whoever set it
    boot_time: float | None = None
    is_drained: bool = False  # by anybody, unless our drain is separate
    is_drain_separate: bool = False  # ours can start and end beside others', as a taint can
    is_out_of_service: bool = False  # drained or down, so that no job will start on it
    is_someone_elses: bool = False  # someone else has it drained, down, rebooting or powering off
    description: str = ""  # what someone else has done with it
    is_busy: bool = False  # it has a job

    # The drain rules read none of the rest.
    is_idle: bool = False  # it has no job and is not in maintenance, but may be drained
    is_about_to_idle: bool = False  # the same, except that its last job's epilog is still running
    is_available: bool = False  # a job could start on it now
    is_fully_allocated: bool = False
    has_one_job: bool = False  # exactly one, if the scheduler says how many
    is_responding: bool = True
    gpus: int = 0  # how many the scheduler can allocate
    host_name: str = ""
    partitions: frozenset[str] = frozenset()
    switches: tuple[str, ...] = ()  # those above it, its leaf first, if nodes are listed with them

    @property
    def is_ours(self) -> bool:
        """Whether it is drained, and Preflight may undrain it."""
        return self.is_drained and not self.is_someone_elses

    @property
    def has_leftover_reason(self) -> bool:
        """Whether our reason has outlasted our drain, as when a taint is removed by hand."""
        return self.is_drain_separate and bool(self.reason) and not self.is_drained

    @property
    def is_temporarily_drained(self) -> bool:
        """Whether it is under one of Preflight's temporary drains, as for a retest."""
        return self.is_ours and self.reason.startswith(TEMPORARY_PREFIX)
