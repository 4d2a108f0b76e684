"""Decides whether to drain or undrain one node.

The server's reconciler, a hook's request and an agent with no server all call `decide`, and apply
what it returns. Two callers lack its inputs, and have simpler rules here: a server that does not
read the scheduler, and an agent that cannot reach its server.
"""

import re
from dataclasses import dataclass, field
from typing import Literal

from preflight.model.api import DrainPermission, Receipt
from preflight.model.problems import Problem
from preflight.model.report import Report, Status
from preflight.model.settings import Settings
from preflight.model.units import format_duration
from preflight.policy import coverage
from preflight.policy.drain_budget import DrainBudget
from preflight.policy.drain_state import (
    REASON_PREFIX,
    TEMPORARY_PREFIX,
    Drain,
    DrainState,
    LogEntry,
    LogKind,
    Obstacle,
    RequiredPasses,
    SchedulerNode,
    drain_reason,
)
from preflight.policy.enforcement import is_enforced, most_severe_cause
from preflight.policy.problems import ANY_CHECKS, BENCHMARKING, Assessment
from preflight.policy.recovery import (
    FLAP_COUNT,
    count_flaps,
    needs_benchmark,
    open_faults,
    required_passes,
    why_still_drained,
)

# How long an idle node stays drained for a benchmark, by the kind of drain.
BENCHMARK_WAIT_SECONDS = {"retest": 3600, "benchmark": 600}
POD_WAIT_SECONDS = 86400  # the same for a busy node on Kubernetes, where a pod has no time limit
RETEST_PAUSE_SECONDS = 86400  # after either, how long it is not drained for another
# A routine drain outlasts its benchmark by this much. In that time the result is compared with its
# peers', and any node that was waiting for its slot is drained before the next job can start.
ROUTINE_LINGER_SECONDS = 15
KINDS_OUTSIDE_BUDGET = ("operator", "out-of-service", "boot")

# "unread": a hook asks before it reads the scheduler. "absent": the scheduler has no such node.
NodeInScheduler = SchedulerNode | Literal["unread", "absent"]

_BOOTING = Problem(
    code="booting",
    check="gate.boot",
    severity="degraded",
    message="no report since it booted",
    drain="boot",
)


@dataclass
class DrainDecision:
    """The result of `decide`: a new state and budget to store, and any order to carry out."""

    state: DrainState
    budget: DrainBudget | None
    cause: Problem | None = None  # the most severe one that is due, whether or not it is acted on
    order: Literal["drain", "undrain"] | None = None  # only if the scheduler was read
    log: list[LogEntry] = field(default_factory=list)  # for the audit log

    @property
    def is_granted(self) -> bool:
        """Whether the node is to be drained, or stay drained, for `cause`."""
        return bool(self.cause and self.state.drain and not self.state.obstacle)

    @property
    def why_not(self) -> str:
        """Why the node is not to be drained, or an empty string if it is."""
        return self.state.why_not_drained if self.cause else "nothing is wrong"

    @property
    def reason(self) -> str:
        """The drain reason to give the scheduler, or an empty string if nothing is wrong."""
        cause, drain = self.cause, self.state.drain
        if drain and self.order == "drain":
            return drain.reason
        if cause is None:
            return ""
        # The drain on record may be for a fault that is over, while the cause is a temporary one.
        if drain and self.is_granted and cause.is_temporary == drain.is_temporary:
            return drain.reason
        return drain_reason(cause)

    def reply(self, receipt: Receipt) -> DrainPermission:
        """Return the reply that passes this decision on to an agent or its hook."""
        return DrainPermission(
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
    budget: DrainBudget | None,
    settings: Settings,
    now: float,
    *,
    is_confirmed: bool = False,
) -> DrainDecision:
    """Decide whether to drain or undrain a node. The caller stores and applies the result.

    With no budget, nothing limits drains. `is_confirmed` skips debouncing, for a caller that has
    already seen the failures twice.
    """
    decision = DrainDecision(state, budget)
    _DrainRules(name, assessment, settings, now, is_confirmed, decision).apply(node)
    if decision.budget:
        decision.budget = decision.budget.with_drain(name, decision.state.drain)
    return decision


def end_drain(state: DrainState, settings: Settings, now: float) -> DrainState:
    """Return the state of a node that is no longer drained. After a fault it is on probation."""
    if state.drain and state.drain.kind == "fault" and settings.probation:
        state = state.with_changes(probation_until=now + settings.probation)
    if attempt := state.active_repair:
        state = state.with_repair(attempt.ended("done", "the node returned to service", now))
    # Restarts count against a relapse, unless an operator has dealt with the node since.
    repairs = () if state.is_released else state.restarts
    return state.with_changes(drain=None, is_released=False, repairs=repairs)


def is_hook_drain_over(state: DrainState, assessment: Assessment, has_job_started: bool) -> bool:
    """Infer whether a hook's drain is over, on a server that does not read the scheduler.

    A job's start proves it. If the agent has seen the drain in the scheduler, the server otherwise
    waits for the agent to report its end.
    """
    drain, causes = state.drain, assessment.causes
    if drain is None or any(cause.is_temporary == drain.is_temporary for cause in causes):
        return False
    return has_job_started or (not drain.is_in_slurm and (drain.is_temporary or state.is_released))


def may_undrain_without_server(
    report: Report, server_reconciles: bool, silent_seconds: float, settings: Settings
) -> bool:
    """Return whether an agent whose report got no reply may end its node's temporary drain.

    A dead server must not keep a healthy node from jobs. A server that reconciles ends such drains
    itself, so it is given `silent_after` seconds to come back. A fault's drain never ends this way.
    """
    is_healthy = report.verdict is not Status.FAIL and not (report.agent and report.agent.hold)
    return is_healthy and (not server_reconciles or silent_seconds > settings.silent_after)


@dataclass
class _DrainRules:
    """The steps of `decide`. Each of them updates `decision`."""

    name: str
    assessment: Assessment
    settings: Settings
    now: float
    is_confirmed: bool
    decision: DrainDecision

    @property
    def state(self) -> DrainState:
        return self.decision.state

    @property
    def _has_asked_to_benchmark(self) -> bool:
        return self.now < self.state.benchmark_until

    def apply(self, in_scheduler: NodeInScheduler) -> None:
        """Decide on the node, unless it is not Preflight's to drain."""
        node = None if isinstance(in_scheduler, str) else in_scheduler
        causes = self._find_causes(node)
        worst = self.decision.cause = most_severe_cause(causes, self.name, self.settings)
        if node and node.is_someone_elses:
            self._update_state(taken=node.description, is_out_of_service=node.is_out_of_service)
        elif in_scheduler != "unread":
            self._update_state(taken="", is_out_of_service=False)

        if in_scheduler == "absent":
            self._give_up_drain("the scheduler has no node of this name")
            self._skip_drain(worst, "not-in-slurm")
        elif node and node.is_someone_elses and not node.is_drain_separate:
            if self.state.drain and node.reason.startswith(REASON_PREFIX):
                self._update_state(obstacle="not-ours")  # our drain outlasts a crash or a reboot
                if self.state.restarts and not node.is_drained:
                    self.decision.order = "drain"  # Slurm before 23.11 drops it at `ResumeTimeout`
            else:
                self._give_up_drain(node.description)
                self._skip_drain(worst, "not-ours")
        elif self.state.maintenance_until > self.now:
            self._skip_drain(worst, "maintenance")
        else:
            self._manage_drain(node, causes)

    def _find_causes(self, node: SchedulerNode | None) -> list[Problem]:
        """Return what the node could be drained for, the most severe first."""
        causes = self.assessment.causes
        if node and self._is_booting(node):
            causes = [*causes, _BOOTING]
        if self._has_asked_to_benchmark:
            causes = [*causes, BENCHMARKING]
        if not (node and node.is_someone_elses and node.is_drain_separate):
            return causes
        # Work on cordoned nodes breaks checks, and must not trip the budget. But a node that is
        # still faulty must be drained already when it is uncordoned, as no prolog would catch it.
        return [
            cause.with_changes(drain="out-of-service") if cause.drain == "fault" else cause
            for cause in causes
            if cause.drain not in BENCHMARK_WAIT_SECONDS
        ]

    def _manage_drain(self, node: SchedulerNode | None, causes: list[Problem]) -> None:
        """Start, keep or end our own drain, where that changes nobody else's."""
        has_reported = self.assessment.reported_at is not None
        if node and node.is_drained and has_reported and not self.state.drain:
            self._adopt_drain(node.reason)
        worst = self.decision.cause
        due = [cause for cause in causes if self._is_due(cause, node)]
        self.decision.cause = most_severe_cause(due, self.name, self.settings)
        # A hook may have logged a fault that is still debounced here. Keeping the obstacle keeps
        # that fault from being logged twice.
        is_logged = worst and worst.drain == "fault" and self.state.obstacle == "observing"
        if self.decision.cause:
            self._try_drain(self.decision.cause)
        elif not is_logged:
            self._update_state(obstacle=None)
        if node and self.state.drain:
            self._sync_scheduler(node, self.state.drain)
        if node and node.has_leftover_reason and not self.state.drain:
            self.decision.order = "undrain"

    def _is_booting(self, node: SchedulerNode) -> bool:
        """Return whether the node has booted so recently that its agent has not yet reported."""
        booted_at, reported_at = node.boot_time, self.assessment.reported_at
        if not booted_at or reported_at is None or reported_at >= booted_at:
            return False
        # Our clock may be behind the scheduler's.
        return 0 <= self.now - booted_at < self.settings.boot_grace

    def _adopt_drain(self, reason: str) -> None:
        """Take over a drain that has our prefix but is not on record, as after a restore."""
        is_temporary = reason.startswith(TEMPORARY_PREFIX)
        drain = Drain(
            kind="liveness" if is_temporary else "fault",
            check="gate.operator",
            reason=reason,
            since=self.now,
            is_counted=bool(re.match(rf"{REASON_PREFIX}\w+\.\w", reason)),  # if it names a check
            is_in_slurm=True,
            is_adopted=not is_temporary,
            required=() if is_temporary else (RequiredPasses(tests=(ANY_CHECKS,)),),
        )
        self._update_state(drain=drain)
        self._log("drained", f"adopted a drain that was not on record: {reason}")

    def _is_due(self, cause: Problem, node: SchedulerNode | None) -> bool:
        """Return whether to act on a cause now, rather than wait to see if it lasts."""
        state, drain = self.state, self.state.drain
        paused_until = max(
            state.no_retest_until, state.no_wait_until if node and node.is_busy else 0
        )
        if cause.drain == "retest":  # an idle node can be retested without a drain
            if drain and drain.is_routine and self._has_asked_to_benchmark:
                return False  # the benchmark that it is drained for is the retest
            is_needed = node is not None and (node.is_busy or drain is not None)
            # Without the reconciler, only a drain for a benchmark can be kept on for a retest.
            is_possible = self.settings.scheduler or bool(
                drain and drain.kind in BENCHMARK_WAIT_SECONDS
            )
            return is_possible and is_needed and self.now >= paused_until
        if cause.drain == "benchmark":  # if a job has got there first, the gap is over
            is_in_gap = node is None or not node.is_busy or drain is not None
            is_needed = coverage.is_due(self.assessment.benchmarked_at, self.now, self.settings)
            is_wanted = self._has_asked_to_benchmark or (is_in_gap and is_needed)
            return is_wanted and self.now >= paused_until
        failures = state.failures.get(cause.check)
        if self.is_confirmed or cause.drain != "fault" or not cause.may_be_brief or not failures:
            return True
        # A failure that outlasts `boot_grace` has lasted. During the other temporary drains, a
        # brief failure is debounced as usual.
        return (
            (drain is not None and (drain.kind == "boot" or not drain.is_temporary))
            or abs(self.now - failures.times[-1]) >= self.settings.debounce
            or count_flaps(failures, self.now) >= FLAP_COUNT
            or self.now < state.probation_until
        )

    def _try_drain(self, cause: Problem) -> None:
        """Drain the node for a cause, if the kill switch, the mode and the budget allow it."""
        drain = self.state.drain
        if self.assessment.is_switched_off:
            self._skip_drain(cause, "switched-off")
        elif not is_enforced(cause.check, self.name, self.settings):
            self._skip_drain(cause, "observing")
        elif drain and self._covers(drain, cause):
            self._update_state(obstacle=None)
        elif cause.drain in KINDS_OUTSIDE_BUDGET:
            self._start_drain(cause, is_counted=False)
        elif drain and self._shares_budget(drain, cause):
            self._start_drain(cause, drain.is_counted)
        elif obstacle := self._claim_budget(cause):
            self._skip_drain(cause, obstacle)
        else:
            self._start_drain(cause, is_counted=True)

    def _claim_budget(self, cause: Problem) -> Obstacle | None:
        if self.decision.budget is None:
            return None
        self.decision.budget, obstacle = self.decision.budget.claim(self.name, cause)
        return obstacle

    def _shares_budget(self, drain: Drain, cause: Problem) -> bool:
        """Return whether a cause takes no more from the budget than the present drain has."""
        is_second_temporary = drain.is_counted and cause.is_temporary and not drain.is_routine
        return drain.kind == "fault" or is_second_temporary

    def _covers(self, drain: Drain, cause: Problem) -> bool:
        """Return whether the present drain can keep its reason, whose figures may be outdated."""
        if cause.is_temporary and not drain.is_temporary:
            return True
        if drain.kind == "operator":
            return drain.reason == drain_reason(cause)
        drained_for = drain.kind, drain.check, drain.component
        return drain.kind == cause.drain and any(
            (problem.drain, problem.check, problem.component) == drained_for
            for problem in (cause, *self.assessment.problems)
        )

    def _start_drain(self, cause: Problem, is_counted: bool) -> None:
        """Record a new drain in place of any old one, and count a relapse."""
        old, relapses = self.state.drain, 0
        if cause.drain == "fault" and not (old and old.kind == "fault"):
            relapses = self.state.relapses + 1 if self.now < self.state.probation_until else 0
            self._update_state(relapses=relapses)
        faults = [] if cause.is_temporary else open_faults(self.assessment, self.settings)
        drain = Drain(
            kind=cause.drain or "fault",
            check=cause.check,
            component=cause.component,
            reason=drain_reason(cause),
            since=old.since if old else self.now,
            is_counted=is_counted,
            is_adopted=bool(old and old.is_adopted),
            required=required_passes(faults, old),
            benchmark_before_restart=old.benchmark_before_restart if old else None,
        )
        self._update_state(drain=drain, obstacle=None)
        message = f"{drain.reason} (relapse {relapses})" if relapses else drain.reason
        self._log(*drain.log_entry("drained", message))

    def _skip_drain(self, cause: Problem | None, obstacle: Obstacle) -> None:
        """Leave the node as it is, and log that once for each obstacle."""
        is_new = obstacle != self.state.obstacle
        self._update_state(obstacle=obstacle if cause else None)
        if not (cause and is_new):
            return
        if obstacle == "observing":
            self._log("would have drained", drain_reason(cause))
        elif not cause.is_temporary and obstacle != "tripped":  # a tripped budget has its own alert
            self._log("not drained", f"{self.state.why_not_drained}: {drain_reason(cause)}")

    def _sync_scheduler(self, node: SchedulerNode, drain: Drain) -> None:
        """Give the order, if any, that makes the scheduler agree with the decision."""
        cause, is_wanted = self.decision.cause, self.decision.is_granted
        if not drain.is_temporary and cause and cause.is_temporary and not node.is_drained:
            # An administrator has undrained it, so a temporary drain must be decided afresh.
            is_wanted = False
        elif is_wanted and cause and cause.drain in BENCHMARK_WAIT_SECONDS:
            is_wanted = self._wait_for_benchmark(drain, node, cause.drain)
        elif drain.idle_since:
            self._update_drain(idle_since=None)

        if is_wanted:
            is_applied = node.is_drained and (drain.is_in_slurm or node.reason == drain.reason)
            self.decision.order = None if is_applied else "drain"
            self._update_drain(is_in_slurm=is_applied)
        elif not node.is_drained and self._awaits_tests(drain):
            self.decision.order = "drain"  # a late or cancelled reboot, or a resume, has dropped it
        elif not node.is_drained:
            self._end_drain("back in service" if drain.is_in_slurm else "no drain was needed")
        else:
            self._update_drain(is_in_slurm=True)
            self.decision.order = "undrain" if self._may_undrain(drain) else None

    def _awaits_tests(self, drain: Drain) -> bool:
        """Return whether a restart has been ordered, and the node has yet to pass its tests."""
        if self.state.is_in_repair:
            return not self._may_undrain(drain)
        # A dead agent would never run the benchmark, and is no reason to undo a resume.
        return needs_benchmark(drain, self.assessment, self.now) and not self.assessment.is_silent

    def _may_undrain(self, drain: Drain) -> bool:
        since_benchmark = abs(self.now - (self.assessment.benchmarked_at or 0))
        if drain.is_routine and since_benchmark < ROUTINE_LINGER_SECONDS:
            return False
        if drain.is_temporary:  # it outlasts a failure that is being debounced, so no job lands
            faults = open_faults(self.assessment, self.settings)
            return not faults or self.decision.cause is not None
        return not why_still_drained(self.state, drain, self.assessment, self.now, self.settings)

    def _wait_for_benchmark(self, drain: Drain, node: SchedulerNode, kind: str) -> bool:
        """Return whether to go on waiting. A result that never comes must not keep jobs away."""
        idle_since = None if node.is_busy else drain.idle_since or self.now
        self._update_drain(idle_since=idle_since)
        if idle_since is None:
            has_time_limit = self.settings.kubernetes and drain.is_temporary
            return self._wait_for_pods(drain) if has_time_limit else True
        if self.now - idle_since < BENCHMARK_WAIT_SECONDS[kind]:
            return True
        self._update_state(no_retest_until=self.now + RETEST_PAUSE_SECONDS)
        waited = format_duration(BENCHMARK_WAIT_SECONDS[kind])
        self._log("alert", f"no {kind} ended within {waited}, so the node returns without one")
        return False

    def _wait_for_pods(self, drain: Drain) -> bool:
        """Return whether to go on waiting for a node's pods to end, which they may never do."""
        if self.now - drain.since < POD_WAIT_SECONDS:
            return True
        self._update_state(no_wait_until=self.now + RETEST_PAUSE_SECONDS)
        message = f"its pods did not end within {format_duration(POD_WAIT_SECONDS)}"
        self._log(*drain.log_entry("alert", f"{message}, so it returns without a {drain.kind}"))
        return False

    def _give_up_drain(self, why: str) -> None:
        """End the drain and any repair, since the node is no longer Preflight's to manage."""
        if attempt := self.state.active_repair:
            self.decision.state = self.state.with_repair(attempt.ended("aborted", why, self.now))
            self._log("repair", f"{attempt}: aborted: {why}")
        if self.state.drain:
            self._update_state(is_released=False)  # it has not returned, so restarts still count
        self._end_drain(f"Preflight's drain has ended: {why}")

    def _end_drain(self, message: str) -> None:
        if drain := self.state.drain:
            self.decision.state = end_drain(self.state, self.settings, self.now)
            self._log(*drain.log_entry("returned", message))

    def _update_state(self, **changes: object) -> None:
        self.decision.state = self.state.with_changes(**changes)

    def _update_drain(self, **changes: object) -> None:
        self.decision.state = self.state.with_drain(**changes)

    def _log(self, kind: LogKind, message: str) -> None:
        self.decision.log.append((kind, message))
