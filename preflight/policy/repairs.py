"""Decides whether to repair one node, and follows each attempt.

An attempt that returns the node ends with the node's drain, by the usual rules of `recovery`.
"""

import hashlib
from dataclasses import dataclass, field
from typing import NamedTuple

from preflight.model.base_record import clip
from preflight.model.problems import Problem, main_problem
from preflight.model.repairs import MAX_RESTARTS, RESTART_ACTIONS, RepairAttempt, RepairStatus
from preflight.model.settings import Settings
from preflight.model.units import format_duration
from preflight.policy.drain_state import (
    MAX_REASON,
    REASON_PREFIX,
    DrainState,
    LogEntry,
    RepairObstacle,
    SchedulerNode,
    drain_reason,
)
from preflight.policy.enforcement import is_enforced
from preflight.policy.problems import Assessment
from preflight.policy.recovery import (
    has_new_benchmark,
    needs_benchmark,
    open_faults,
    why_release_needed,
)

EVIDENCE_WAIT_SECONDS = 120  # the agent also keeps its snapshot, and can send it after the reboot
TESTING_SECONDS = 2 * 3600
_INSPECT_REMEDY = (
    "Automatic repair has not helped; `preflight drains` says what was tried. Inspect the node, "
    "and send the vendor the file from `preflight evidence NODE FILE`."
)


class RepairContext(NamedTuple):
    """What a decision needs to know, beyond the node's own state."""

    settings: Settings
    now: float  # by the wall clock
    uptime: float  # the server's. Deadlines use it, so that our own outage fails no repair
    in_repair: int = 0  # how many nodes have a restart under way, or its tests
    is_budget_tripped: bool = False
    has_evidence: bool = False  # the server has a snapshot of the node's fault


@dataclass
class RepairDecision:
    """The result of a decision: a new state to store, and then any attempt to carry out."""

    state: DrainState
    order: RepairAttempt | None = None
    needs_node: bool = False  # the rest depends on what the scheduler says about the node
    log: list[LogEntry] = field(default_factory=list)  # for the audit log


def decide_repair(
    assessment: Assessment, state: DrainState, node: SchedulerNode | None, context: RepairContext
) -> RepairDecision:
    """Take a node's repair one step further. `node` is None if the scheduler was not read."""
    rules = _RepairRules(assessment, context, RepairDecision(state))
    if attempt := state.active_repair:
        rules.follow(attempt, node)
    else:
        rules.try_start(node)
    return rules.decision


def record_order(
    assessment: Assessment,
    state: DrainState,
    attempt: RepairAttempt,
    error: str | None,
    context: RepairContext,
) -> RepairDecision:
    """Record that the scheduler or the site's command has accepted an attempt, or has failed."""
    rules = _RepairRules(assessment, context, RepairDecision(state))
    if error:
        rules.end(attempt, "aborted", error)
    elif not attempt.is_restart:
        rules.end(attempt, "done", "the site's command succeeded")
    elif attempt.action == "reset":
        rules.start_testing(attempt)
    else:
        rules.update(attempt.with_changes(status="started"), "accepted; waiting for a new boot id")
    return rules.decision


def fault_to_repair(assessment: Assessment, settings: Settings) -> Problem | None:
    """Return the node's main fault, if the site has asked for its action to be carried out."""
    fault = main_problem(open_faults(assessment, settings) or assessment.faults)
    return fault if fault and fault.action in settings.repair else None


def escalate(assessment: Assessment, state: DrainState) -> Assessment:
    """Change the action of a node's faults to `inspect`, once restarting it has proved futile."""
    if not _is_restart_futile(state) or state.is_in_repair:
        return assessment
    futile = (*RESTART_ACTIONS, "none") if state.awaits_inspection else RESTART_ACTIONS
    problems = (
        problem.with_changes(action="inspect", remedy=_INSPECT_REMEDY)
        if problem.drain in ("fault", "boot") and problem.action in futile
        else problem
        for problem in assessment.problems
    )
    return assessment.with_changes(problems=tuple(problems))


def reboot_reason(attempt: RepairAttempt, fault: Problem) -> str:
    """Return the drain reason to reboot a node under. Its id shows that the order has arrived."""
    summary = drain_reason(fault).removeprefix(REASON_PREFIX)
    return clip(f"{REASON_PREFIX}reboot {attempt.id}: {summary}", MAX_REASON)


def _is_restart_futile(state: DrainState) -> bool:
    statuses = [attempt.status for attempt in state.restarts]
    return len(statuses) >= MAX_RESTARTS or "timed-out" in statuses


@dataclass
class _RepairRules:
    """The steps of a decision. Each of them updates `decision`."""

    assessment: Assessment
    context: RepairContext
    decision: RepairDecision

    @property
    def state(self) -> DrainState:
        return self.decision.state

    def try_start(self, node: SchedulerNode | None) -> None:
        """Start an attempt, if the node's fault calls for one and nothing stands in the way."""
        fault = fault_to_repair(self.assessment, self.context.settings)
        if fault is None or not self._is_called_for(fault):
            self._wait(None)
        elif obstacle := self._find_obstacle(fault):
            self._wait(obstacle, fault)
        elif fault.action not in RESTART_ACTIONS:
            self._start(fault)
        elif node is None:
            self.decision.needs_node = True
        elif not (node.is_ours and node.is_responding):
            self._wait("not-ours", fault)
        elif not node.is_idle:
            self._wait("busy", fault)
        else:
            self._start(fault)

    def follow(self, attempt: RepairAttempt, node: SchedulerNode | None) -> None:
        """Move an attempt on, if the node has restarted, its fault is back, or time has run out."""
        is_overdue = self.context.uptime > attempt.deadline
        if attempt.status == "testing":
            if fault := self._find_remaining_fault(attempt):
                self.end(attempt, "failed", fault.summary)
            elif self._waits_only_for_operator():
                self.end(attempt, "done", "the node passed, but only an operator can return it")
            elif is_overdue:
                limit = format_duration(TESTING_SECONDS)
                self.end(attempt, "timed-out", f"the node did not pass its tests within {limit}")
        elif attempt.is_restart and self.assessment.boot_id != attempt.boot_id:
            self.start_testing(attempt)
        elif attempt.status == "requested":
            self._recover_order(attempt, node)
        elif is_overdue and attempt.action in ("reboot", "power-cycle"):
            limit = format_duration(self.context.settings.reboot_timeout)
            self.end(attempt, "timed-out", f"the node reported no new boot id within {limit}")
        elif is_overdue:
            self.end(attempt, "aborted", "the server stopped before the site's command had ended")

    def start_testing(self, attempt: RepairAttempt) -> None:
        """Record that the node has restarted, and must now pass its tests."""
        now, deadline = self.context.now, self.context.uptime + TESTING_SECONDS
        tests = "a benchmark" if self.assessment.can_benchmark else "no benchmark, as it runs none"
        testing = attempt.with_changes(status="testing", restarted_at=now, deadline=deadline)
        self.update(testing, f"restarted; waiting for the failed test, and {tests}")
        self._require_benchmark()

    def end(self, attempt: RepairAttempt, status: RepairStatus, message: str) -> None:
        """End an attempt that has not returned the node to service."""
        self.update(attempt.ended(status, message, self.context.now), f"{status}: {message}")
        if attempt.action == "reboot":  # Slurm's reboot replaces the drain reason
            self.decision.state = self.state.with_drain(is_in_slurm=False)

    def update(self, attempt: RepairAttempt, message: str) -> None:
        """Store an attempt's new status, and log it."""
        self.decision.state = self.state.with_repair(attempt)
        self.decision.log.append(("repair", f"{attempt}: {message}"))

    def _is_called_for(self, fault: Problem) -> bool:
        """Return whether the node is out of service for its fault, and the action is not spent."""
        state, drain = self.state, self.state.drain
        is_blocked = any(cause.drain == "operator" for cause in self.assessment.causes)
        if is_blocked or state.maintenance_until > self.context.now:
            return False
        if not (drain and drain.kind == "fault") and state.obstacle != "observing":
            return False
        if fault.action not in RESTART_ACTIONS:  # one ticket is enough
            return all(attempt.action != fault.action for attempt in state.repairs)
        return not _is_restart_futile(state)

    def _find_obstacle(self, fault: Problem) -> RepairObstacle | None:
        """Return why the attempt must not start now, as far as the server alone can tell."""
        assessment, context, drain = self.assessment, self.context, self.state.drain
        is_restart = fault.action in RESTART_ACTIONS
        obstacles: dict[RepairObstacle, bool] = {
            "aborted": is_restart and any(a.status == "aborted" for a in self.state.restarts),
            "switched-off": assessment.is_switched_off,
            "shared-token": assessment.has_shared_reports,
            "name-conflict": any(p.code == "name-conflict" for p in assessment.problems),
            "observing": not is_enforced(fault.check, assessment.node, context.settings),
            "tripped": context.is_budget_tripped,
            "not-ours": not drain or drain.is_adopted or (is_restart and not drain.is_in_slurm),
            "silent": is_restart and (assessment.is_silent or not assessment.boot_id),
            "evidence": not context.has_evidence and self._is_fresh(fault),
            "no-room": is_restart and context.in_repair >= context.settings.max_repairs,
        }
        return next((obstacle for obstacle, applies in obstacles.items() if applies), None)

    def _is_fresh(self, fault: Problem) -> bool:
        """Return whether a fault began so recently that its snapshot may still arrive."""
        failures = self.state.failures.get(fault.check)
        return bool(failures and abs(self.context.now - failures.times[-1]) < EVIDENCE_WAIT_SECONDS)

    def _wait(self, obstacle: RepairObstacle | None, fault: Problem | None = None) -> None:
        """Start nothing, and log once an obstacle that will not go away by itself."""
        is_new = obstacle != self.state.repair_obstacle
        self.decision.state = self.state.with_changes(repair_obstacle=obstacle)
        if fault and is_new and obstacle == "observing":
            self.decision.log.append(("would have repaired", f"{fault.action}: {fault.summary}"))
        elif fault and is_new and obstacle in ("shared-token", "name-conflict", "tripped"):
            why_not = self.state.why_not_repaired
            self.decision.log.append(("repair", f"no {fault.action}: {why_not}"))

    def _start(self, fault: Problem) -> None:
        """Order an attempt. Only the scheduler can say later whether an order has reached it.

        So the site's command counts as started from here on, and a crash never runs it twice.
        """
        settings, now, state = self.context.settings, self.context.now, self.state
        is_command = fault.action in settings.command_actions
        seconds = settings.repair_command_timeout if is_command else 0
        if fault.action in ("reboot", "power-cycle"):
            seconds += settings.reboot_timeout
        seed = f"{self.assessment.node} {now} {state.repairs}"
        attempt = self.decision.order = RepairAttempt(
            id=hashlib.blake2b(seed.encode(), digest_size=6).hexdigest(),
            action=fault.action,
            status="started" if is_command else "requested",
            started_at=now,
            boot_id=self.assessment.boot_id,
            deadline=self.context.uptime + seconds,
        )
        repairs = (*state.repairs, attempt)
        self.decision.state = state.with_changes(repairs=repairs, repair_obstacle=None)
        if attempt.is_restart:
            self.decision.state = self.state.with_changes(is_released=False)
            self._require_benchmark()
        count = f" ({len(self.state.restarts)} of {MAX_RESTARTS})" if attempt.is_restart else ""
        self.decision.log.append(("repair", f"{attempt}{count}: requested for {fault.summary}"))

    def _require_benchmark(self) -> None:
        last = self.assessment.benchmarked_at or 0
        self.decision.state = self.state.with_drain(benchmark_before_restart=last)

    def _waits_only_for_operator(self) -> bool:
        """Return whether a restarted node has passed, but is blocked or needs a release."""
        assessment, settings, drain = self.assessment, self.context.settings, self.state.drain
        assert drain  # its end would have ended the attempt
        is_failing = any(cause.drain in ("fault", "boot") for cause in assessment.causes)
        if is_failing or needs_benchmark(drain, assessment, self.context.now):
            return False
        is_blocked = drain.kind == "operator"
        return is_blocked or bool(why_release_needed(self.state, drain, assessment, settings))

    def _recover_order(self, attempt: RepairAttempt, node: SchedulerNode | None) -> None:
        """Find out whether an order got through before a crash or timeout. In doubt, it did."""
        if node is None:
            self.decision.needs_node = True
            return
        has_booted = (node.boot_time or 0) > attempt.started_at
        if attempt.id in node.reason or has_booted or not node.is_ours:
            self.update(attempt.with_changes(status="started"), "found under way in the scheduler")
        else:
            self.decision.state = self.state.with_changes(repairs=self.state.repairs[:-1])
            self.decision.log.append(("repair", f"{attempt}: never reached the scheduler"))

    def _find_remaining_fault(self, attempt: RepairAttempt) -> Problem | None:
        """Return a fault that has outlasted the restart, as opposed to one that awaits its test."""
        assessment, settings = self.assessment, self.context.settings
        if (assessment.reported_at or 0) < (attempt.restarted_at or 0) + settings.debounce:
            return None
        drain = self.state.drain
        is_tested = drain and has_new_benchmark(drain, assessment, self.context.now)
        # A fault from before a boot asks for no restart, so one that does is new.
        new_actions = RESTART_ACTIONS if assessment.boot_id != attempt.boot_id else ()
        return main_problem(
            fault
            for fault in open_faults(assessment, settings)
            if is_tested
            or fault.action in new_actions
            or not (fault.wants_retest or fault.action == "none")
        )
