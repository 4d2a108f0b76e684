"""Combines a node's problems and its drain into the verdict that gives its state and admission."""

from collections.abc import Iterator

from preflight.model.base_record import Record
from preflight.model.problems import STATES, Problem, State
from preflight.model.report import Action
from preflight.model.settings import SchedulerName, Settings
from preflight.model.units import format_duration
from preflight.policy.drain_state import TEMPORARY_PREFIX, Drain, DrainState
from preflight.policy.problem_merging import merge_by_part
from preflight.policy.problems import Assessment, not_reporting_problem, worst_first
from preflight.policy.recovery import FLAP_COUNT, FLAP_SECONDS, count_flaps, why_still_drained

MAX_REASONS = 32  # of each severity


class NodeVerdict(Record):
    """All of a node's problems, including those that come from its drain."""

    problems: tuple[Problem, ...] = ()  # worst first
    omitted: int = 0  # how many problems `brief` has left out
    simulated: bool = False

    @property
    def state(self) -> State:
        """The severity of the worst problem."""
        return self.problems[0].severity if self.problems else "healthy"

    @property
    def reasons(self) -> list[str]:
        """One line for each problem. Parts that went missing together share theirs."""
        more = [f"and {self.omitted} more"] if self.omitted else []
        return [*dict.fromkeys(problem.reason for problem in self.problems), *more]

    @property
    def unmerged(self) -> tuple[Problem, ...]:
        """The problems as each check saw them, worst first."""
        symptoms = {(s.check, s.reason): s for problem in self.problems for s in problem.unmerged}
        return tuple(worst_first(list(symptoms.values())))

    def admits(self, unknown: bool = False) -> bool:
        """Return whether a job may run on the node. `unknown` also admits the state `unknown`."""
        refused = ("blocked",) if unknown else ("blocked", "unknown")
        return self.state not in refused and all(p.code != "out-of-service" for p in self.problems)

    def at(self, now: float, heard_at: float | None, silent_after: float) -> "NodeVerdict":
        """Return the verdict at a given time, by which the node may have stopped reporting."""
        if (not_reporting := not_reporting_problem(now, heard_at, silent_after)) is None:
            return self
        others = [problem for problem in self.problems if problem.code != "unchecked"]
        return self.with_changes(problems=tuple(worst_first([*others, not_reporting])))

    def brief(self) -> "NodeVerdict":
        """Keep only the first problems of each severity, so that no node makes an answer long."""
        if sum(len(problem.symptoms) or 1 for problem in self.problems) <= MAX_REASONS:
            return self
        by_severity = ([p for p in self.problems if p.severity == state] for state in STATES)
        kept = tuple(problem for problems in by_severity for problem in problems[:MAX_REASONS])
        share = max(MAX_REASONS // len(kept), 2)
        kept = tuple(problem.with_changes(symptoms=problem.symptoms[:share]) for problem in kept)
        omitted = self.omitted + len(self.problems) - len(kept)
        return self.with_changes(problems=kept, omitted=omitted)


def build_verdict(
    assessment: Assessment, state: DrainState, wall_time: float, settings: Settings
) -> NodeVerdict:
    """Return a node's problems, one for each broken part, with any flapping, drain or outage."""
    problems = [*merge_by_part(assessment.problems), *_flapping_problems(state, wall_time)]
    # If something else blocks the node, its drain is no further problem. Nor is a routine one.
    is_blocked = any(problem.severity == "blocked" for problem in problems)
    if state.drain and not (is_blocked or state.drain.is_routine):
        steps = recovery_steps(state, state.drain, assessment, wall_time, settings)
        action: Action = "inspect" if state.awaits_inspection else "none"
        problem = _drain_problem(state.drain, steps).with_changes(action=action)
        if state.drain.is_temporary and (stray := assessment.stray_process):
            message = f"{problem.message}; {steps}"
            problem = problem.with_changes(
                message=message, action=stray.action, remedy=stray.remedy
            )
        problems.append(problem)
    if state.is_out_of_service and settings.scheduler and not state.is_restarting:
        problems.append(_out_of_service_problem(state.taken, settings.scheduler))
    return NodeVerdict(problems=tuple(worst_first(problems)), simulated=assessment.simulated)


def recovery_steps(
    state: DrainState, drain: Drain, assessment: Assessment, wall_time: float, settings: Settings
) -> str:
    """Say what it takes to return a node that Preflight has drained."""
    if state.obstacle in ("not-ours", "maintenance") and not state.is_restarting:
        return state.why_not_drained
    causes = assessment.causes
    if settings.scheduler and not drain.is_in_slurm and causes:
        return f"drain pending: {settings.scheduler.title()} does not show it yet"
    if drain.is_temporary and assessment.stray_process:
        return "it stays drained until someone ends the process that holds GPU memory"
    if drain.is_temporary:
        return "the drain is temporary, and ends by itself"
    if settings.local and not settings.auto_undrain:
        return "once the node is repaired, resume it with `scontrol`"
    if not (settings.scheduler or drain.is_in_slurm or causes):
        return "repaired: undrain it with `scontrol`, and run `preflight release`"
    if obstacle := why_still_drained(state, drain, assessment, wall_time, settings):
        why_not = state.why_not_repaired
        return f"no repair starts, as {why_not}; {obstacle}" if why_not else obstacle
    return f"waiting for {causes[0].cause} to pass" if causes else "about to return to service"


def _drain_problem(drain: Drain, steps: str) -> Problem:
    """Describe the drain of a node that nothing else blocks."""
    if drain.is_temporary:
        message = f"temporarily drained: {drain.reason.removeprefix(TEMPORARY_PREFIX)}"
        remedy, cleared_by = "Nothing to do: the drain ends by itself.", ""
    else:
        message = f"still drained; {steps}"
        remedy = f"{steps[0].upper()}{steps[1:]}."
        cleared_by = (
            "`preflight release NODE` returns the node once its failed tests have passed; "
            "`--force` returns it at once."
        )
    return Problem(
        code="drained",
        check="gate.drain",
        severity="blocked",
        message=message,
        remedy=remedy,
        cleared_by=cleared_by,
    )


def _out_of_service_problem(description: str, scheduler: SchedulerName) -> Problem:
    remedy = {
        "slurm": "Resume it with `scontrol` when it is ready.",
        "kubernetes": "Uncordon it if it is cordoned, or check its kubelet if it is not ready.",
    }[scheduler]
    return Problem(
        code="out-of-service",
        check=f"{scheduler}.state",
        severity="healthy",  # it leaves the state as it is, but the node is not admitted
        message=description,
        remedy=f"Preflight never returns such a node. {remedy}",
    )


def _flapping_problems(state: DrainState, now: float) -> Iterator[Problem]:
    for check, failures in state.failures.items():
        if not failures.is_failing and (count := count_flaps(failures, now)) >= FLAP_COUNT:
            window = format_duration(FLAP_SECONDS)
            yield Problem(
                code="flapping",
                check=check,
                component=failures.component,
                severity="degraded",
                message=f"passes now, but failed {count} times in the last {window}",
                action="inspect",
                remedy="Look for a loose cable or part. `preflight audit NODE` shows each failure.",
                cleared_by=f"It clears after {window} without a failure.",
            )
