"""Decides whether to drain or undrain one node.

The server's reconciler, a hook's request and an agent with no server all call `decide`, and apply
what it returns. Two cases cannot, and their rules are here too: a server that does not read the
scheduler (`has_lapsed`), and an agent that cannot reach its server (`may_end_hold_without_server`).
"""

import re
from dataclasses import dataclass, field
from typing import Literal

from preflight.model.api import Leave, Receipt
from preflight.model.problems import Problem
from preflight.model.report import Report, Status
from preflight.model.settings import Settings
from preflight.model.units import duration
from preflight.policy.drain_budget import Budget
from preflight.policy.drain_state import (
    HELD,
    OURS,
    Drain,
    DrainState,
    Obstacle,
    RequiredPasses,
    drain_reason,
)
from preflight.policy.modes import gravest, is_enforced
from preflight.policy.problems import ANY_CHECKS, Assessment
from preflight.policy.recovery import FLAPS, flaps_of, required_for, standing_faults, waiting_for
from preflight.policy.scheduler_node import SchedulerNode

RETEST_PATIENCE_SECONDS = 3600
RETEST_PAUSE_SECONDS = 86400
OUTSIDE_BUDGET = ("operator", "boot")

LogKind = Literal["drained", "returned", "would have drained", "not drained", "alert"]
LogEntry = tuple[LogKind, str]

_BOOTING = Problem(
    code="booting",
    check="gate.boot",
    severity="degraded",
    message="no report since it booted",
    drain="boot",
)


# A hook asks before it reads the scheduler. "absent" is a name that the scheduler does not have.
NodeInScheduler = SchedulerNode | Literal["unread", "absent"]


@dataclass
class Decision:
    """What `decide` returns: the new state and budget to store, and any order to carry out."""

    state: DrainState
    budget: Budget | None
    cause: Problem | None = None  # the gravest that is due, whether or not it is acted on
    order: Literal["drain", "undrain"] | None = None  # for Slurm, if the node was read
    log: list[LogEntry] = field(default_factory=list)

    @property
    def is_granted(self) -> bool:
        """Whether the node is to be kept from jobs for `cause`."""
        return bool(self.cause and self.state.drain and not self.state.obstacle)

    @property
    def why_not(self) -> str:
        return self.state.why_not_drained if self.cause else "nothing is wrong"

    @property
    def reason(self) -> str:
        """The reason for Slurm. The drain on record may be for a fault that is over."""
        cause, drain = self.cause, self.state.drain
        if (
            drain
            and self.is_granted
            and (self.order or not cause or cause.is_hold == drain.is_hold)
        ):
            return drain.reason
        return drain_reason(cause) if cause else ""

    def reply(self, receipt: Receipt) -> Leave:
        """Return the reply that passes this decision on to an agent or its hook."""
        return Leave(
            **dict(receipt),
            granted=self.is_granted,
            reason=self.reason,
            why_not=self.why_not,
            may_undrain=self.order == "undrain",
        )


def decide(
    name: str,
    assessment: Assessment,
    state: DrainState,
    node: NodeInScheduler,
    budget: Budget | None,
    settings: Settings,
    now: float,
    *,
    is_confirmed: bool = False,
) -> Decision:
    """Decides on one node's drain, and changes nothing. With no budget, nothing limits drains.

    `is_confirmed` is for a caller that has seen the failures twice, so they are not debounced.
    """
    decision = Decision(state, budget)
    _Rules(name, assessment, settings, now, decision).apply(node, is_confirmed)
    decision.budget = decision.budget and decision.budget.with_drain(name, decision.state.drain)
    return decision


def end_drain(state: DrainState, settings: Settings, now: float) -> DrainState:
    """Return the state of a node that is no longer drained. After a fault it is on probation."""
    if state.drain and state.drain.kind == "fault" and settings.probation:
        state = state.but(probation_until=now + settings.probation)
    return state.but(drain=None, is_released=False)


def has_lapsed(state: DrainState, assessment: Assessment, has_job_started: bool) -> bool:
    """Whether a hook's drain is over, on a server that does not read Slurm.

    Unless the agent has seen the drain there, and so will report its end, that must be inferred.
    """
    drain = state.drain
    if drain is None or any(cause.is_hold == drain.is_hold for cause in assessment.causes):
        return False
    return has_job_started or (not drain.is_in_slurm and (drain.is_hold or state.is_released))


def may_end_hold_without_server(
    report: Report, server_reconciles: bool, silent_seconds: float, settings: Settings
) -> bool:
    """Returns whether an agent whose report got no reply may end its node's hold.

    A dead server must not keep a healthy node from jobs. A server that reconciles ends holds
    itself, so it is given `silent_after` seconds to come back. A fault's drain never ends this way.
    """
    is_healthy = report.verdict is not Status.FAIL and not (report.agent and report.agent.hold)
    return is_healthy and (not server_reconciles or silent_seconds > settings.silent_after)


@dataclass
class _Rules:
    """The steps of one decision, each of which amends it."""

    name: str
    assessment: Assessment
    settings: Settings
    now: float
    decision: Decision

    @property
    def state(self) -> DrainState:
        return self.decision.state

    def apply(self, node: NodeInScheduler, is_confirmed: bool) -> None:
        seen = None if isinstance(node, str) else node
        causes = self.assessment.causes + [_BOOTING] * self._is_booting(seen)
        worst = self.decision.cause = gravest(causes, self.settings)
        if node != "unread":
            self._note_owner(seen)
        if node == "absent":
            self._end("no longer ours: Slurm has no such node")
            self._withhold(worst, "not-in-slurm")
        elif seen and seen.is_someone_elses:
            self._stand_aside(seen, worst)
        elif self.state.maintenance_until > self.now:
            self._withhold(worst, "maintenance")
        else:
            has_reported = self.assessment.reported_at is not None
            if seen and seen.is_drained and has_reported and not self.state.drain:
                self._adopt(seen.reason)
            due = [cause for cause in causes if self._is_due(cause, seen, is_confirmed)]
            self.decision.cause = gravest(due, self.settings)
            if self.decision.cause:
                self._seek_drain(self.decision.cause)
            elif not (worst and worst.drain == "fault" and self.state.obstacle == "observing"):
                self._amend(obstacle=None)  # else a hook has logged the fault that is debounced
            if seen and self.state.drain:
                self._align_scheduler(seen, self.state.drain)

    def _is_booting(self, node: SchedulerNode | None) -> bool:
        """Whether Slurm knows of a boot that the node's agent has had no time to report."""
        booted, reported = node and node.boot_time, self.assessment.reported_at
        if not booted or reported is None or reported >= booted:
            return False
        return 0 <= self.now - booted < self.settings.boot_grace  # our clock may be behind Slurm's

    def _note_owner(self, node: SchedulerNode | None) -> None:
        if node and node.is_someone_elses:
            self._amend(taken=node.description, is_out_of_service=node.is_out_of_service)
        else:
            self._amend(taken="", is_out_of_service=False)

    def _stand_aside(self, node: SchedulerNode, cause: Problem | None) -> None:
        if self.state.drain and node.reason.startswith(OURS):
            self._amend(obstacle="not-ours")  # our drain outlasts a crash or a reboot
        else:
            self._end(f"no longer ours: {node.description}")
            self._withhold(cause, "not-ours")

    def _adopt(self, reason: str) -> None:
        """Take on a drain with our prefix that is not on record, as after a restore."""
        is_hold = reason.startswith(HELD)
        drain = Drain(
            kind="liveness" if is_hold else "fault",
            check="gate.operator",
            reason=reason,
            since=self.now,
            is_counted=bool(re.match(rf"{OURS}\w+\.\w", reason)),  # it starts with a check's id
            is_in_slurm=True,
            is_adopted=not is_hold,
            required=() if is_hold else (RequiredPasses(tests=(ANY_CHECKS,)),),
        )
        self._amend(drain=drain)
        self.decision.log.append(("drained", f"found in Slurm: {reason}"))

    def _is_due(self, cause: Problem, node: SchedulerNode | None, is_confirmed: bool) -> bool:
        state, drain = self.state, self.state.drain
        if cause.drain == "retest":  # an idle node is retested without a hold
            is_needed = node is not None and (node.is_busy or drain is not None)
            return self.settings.slurm and is_needed and self.now >= state.no_retest_until
        failures = state.failures.get(cause.check)
        if is_confirmed or cause.drain != "fault" or not cause.may_be_brief or not failures:
            return True
        # What outlasts a boot's grace has lasted. A blip during another hold is still a blip.
        return (
            (drain is not None and drain.kind not in ("liveness", "retest"))
            or abs(self.now - failures.times[-1]) >= self.settings.debounce
            or flaps_of(failures, self.now) >= FLAPS
            or self.now < state.probation_until
        )

    def _seek_drain(self, cause: Problem) -> None:
        drain, budget = self.state.drain, self.decision.budget
        if self.assessment.is_switched_off:
            return self._withhold(cause, "switched-off")
        if not is_enforced(cause.check, self.settings):
            return self._withhold(cause, "observing")
        if drain and self._still_serves(drain, cause):
            return self._amend(obstacle=None)
        if cause.drain in OUTSIDE_BUDGET:
            return self._begin(cause, is_counted=False)
        # A node that is out for a fault costs nothing more for another, nor a held one for a hold.
        if drain and (drain.kind == "fault" or (drain.is_counted and cause.is_hold)):
            return self._begin(cause, drain.is_counted)
        self.decision.budget, obstacle = budget.claim(self.name, cause) if budget else (None, None)
        return self._withhold(cause, obstacle) if obstacle else self._begin(cause, is_counted=True)

    def _still_serves(self, drain: Drain, cause: Problem) -> bool:
        """Whether the reason that Slurm has can stay. Its figures may move without a new call."""
        if cause.is_hold and not drain.is_hold:
            return True
        if drain.kind == "operator":
            return drain.reason == drain_reason(cause)
        return drain.kind == cause.drain and any(
            (each.drain, each.check, each.component) == (drain.kind, drain.check, drain.component)
            for each in (cause, *self.assessment.problems)
        )

    def _begin(self, cause: Problem, is_counted: bool) -> None:
        state, old, relapse = self.state, self.state.drain, ""
        if cause.drain == "fault" and not (old and old.kind == "fault"):
            self._amend(relapses=state.relapses + 1 if self.now < state.probation_until else 0)
            relapse = f" (relapse {self.state.relapses})" * bool(self.state.relapses)
        faults = [] if cause.is_hold else standing_faults(self.assessment, "", self.settings)
        drain = Drain(
            kind=cause.drain or "fault",
            check=cause.check,
            component=cause.component,
            reason=drain_reason(cause),
            since=old.since if old else self.now,
            is_counted=is_counted,
            is_adopted=bool(old and old.is_adopted),
            required=required_for(faults, old),
        )
        self._amend(drain=drain, obstacle=None)
        self.decision.log.append(("drained", drain.reason + relapse))

    def _withhold(self, cause: Problem | None, obstacle: Obstacle) -> None:
        """Leave the node as it is, and log that once for each obstacle."""
        is_new = obstacle != self.state.obstacle
        self._amend(obstacle=obstacle if cause else None)
        if not (cause and is_new):
            return
        if obstacle == "observing":
            self.decision.log.append(("would have drained", drain_reason(cause)))
        elif not cause.is_hold and obstacle != "tripped":  # which has had its one alert
            message = f"{self.state.why_not_drained}: {drain_reason(cause)}"
            self.decision.log.append(("not drained", message))

    def _align_scheduler(self, node: SchedulerNode, drain: Drain) -> None:
        """Order the drain that has been decided, or end it."""
        cause, is_wanted = self.decision.cause, self.decision.is_granted
        if not drain.is_hold and cause and cause.is_hold and not node.is_drained:
            is_wanted = False  # an administrator has returned it, and a hold must be sought afresh
        elif is_wanted and cause and cause.drain == "retest":
            is_wanted = self._keeps_waiting_for_retest(drain, node)
        elif drain.idle_since:
            self.decision.state = self.state.with_drain(idle_since=None)
        if is_wanted:
            is_done = node.is_drained and (drain.is_in_slurm or node.reason == drain.reason)
            self.decision.order = None if is_done else "drain"
            self.decision.state = self.state.with_drain(is_in_slurm=is_done)
        elif not node.is_drained:
            self._end("in service again" if drain.is_in_slurm else "no drain was needed")
        else:
            self.decision.state = self.state.with_drain(is_in_slurm=True)
            self.decision.order = "undrain" if self._may_return(drain) else None

    def _may_return(self, drain: Drain) -> bool:
        if drain.is_hold:  # it outlasts a failure that is being debounced, so that no job lands
            faults = standing_faults(self.assessment, "", self.settings)
            return not faults or self.decision.cause is not None
        return not waiting_for(self.state, drain, self.assessment, self.now, self.settings)

    def _keeps_waiting_for_retest(self, drain: Drain, node: SchedulerNode) -> bool:
        """Give up on a retest that never comes, so that the node is not kept from jobs for it."""
        idle_since = None if node.is_busy else drain.idle_since or self.now
        self.decision.state = self.state.with_drain(idle_since=idle_since)
        if idle_since is None or self.now - idle_since < RETEST_PATIENCE_SECONDS:
            return True
        self._amend(no_retest_until=self.now + RETEST_PAUSE_SECONDS)
        self.decision.log.append(("alert", f"no retest within {duration(RETEST_PATIENCE_SECONDS)}"))
        return False

    def _end(self, why: str) -> None:
        if self.state.drain:
            self.decision.state = end_drain(self.state, self.settings, self.now)
            self.decision.log.append(("returned", why))

    def _amend(self, **changes: object) -> None:
        self.decision.state = self.state.but(**changes)
