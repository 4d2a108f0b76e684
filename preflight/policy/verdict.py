"""A node's verdict: its problems and its drain as one list, from which all answers follow."""

from collections.abc import Iterator

from preflight.model.problems import STATES, Problem, State
from preflight.model.report import Record
from preflight.model.settings import Settings
from preflight.model.units import duration
from preflight.policy.drain_state import OURS, Drain, DrainState
from preflight.policy.problems import Assessment, silence_problem, worst_first
from preflight.policy.recovery import FLAP_SECONDS, FLAPS, flaps_of, waiting_for

MAX_REASONS = 32  # of each severity


class Verdict(Record):
    problems: tuple[Problem, ...] = ()  # worst first
    omitted: int = 0  # problems that a brief verdict leaves out
    simulated: bool = False

    @property
    def state(self) -> State:
        return self.problems[0].severity if self.problems else "healthy"

    @property
    def reasons(self) -> list[str]:
        more = [f"and {self.omitted} more"] if self.omitted else []
        return [problem.reason for problem in self.problems] + more

    def admits(self, unknown: bool = False) -> bool:
        """Whether a job may run on the node. `unknown` admits one of which nothing is known."""
        refused = ("blocked",) if unknown else ("blocked", "unknown")
        return self.state not in refused and all(p.code != "out-of-service" for p in self.problems)

    def at(self, now: float, heard_at: float | None, silent_after: float) -> "Verdict":
        """Add the node's silence, the one problem that time alone brings about."""
        if (silence := silence_problem(now, heard_at, silent_after)) is None:
            return self
        rest = [problem for problem in self.problems if problem.code != "unchecked"]
        return self.but(problems=tuple(worst_first([*rest, silence])))

    def brief(self) -> "Verdict":
        """Keep the first problems of each severity, so that no node can make an answer long."""
        if len(self.problems) <= MAX_REASONS:
            return self
        alike = ([p for p in self.problems if p.severity == state] for state in STATES)
        kept = tuple(problem for problems in alike for problem in problems[:MAX_REASONS])
        return self.but(problems=kept, omitted=self.omitted + len(self.problems) - len(kept))


def verdict_of(
    assessment: Assessment, state: DrainState, wall_time: float, settings: Settings
) -> Verdict:
    problems = [*assessment.problems, *_flapping(state, wall_time)]
    # Where something else blocks the node, its drain is no further problem.
    if state.drain and not any(problem.severity == "blocked" for problem in problems):
        way = way_back(state, state.drain, assessment, wall_time, settings)
        problems.append(_drained(state.drain, way))
    if state.is_out_of_service and settings.slurm:
        problems.append(_out_of_service(state.taken))
    return Verdict(problems=tuple(worst_first(problems)), simulated=assessment.simulated)


def way_back(
    state: DrainState, drain: Drain, assessment: Assessment, wall_time: float, settings: Settings
) -> str:
    """Say what returns a node that we have drained."""
    if state.obstacle in ("not-ours", "maintenance"):
        return state.why_not_drained
    if settings.slurm and not drain.is_in_slurm and assessment.causes:
        return "not yet seen in Slurm"
    if drain.is_hold:
        return "it returns by itself"
    if settings.local and not settings.auto_undrain:
        return "once it is repaired, resume it with `scontrol`"
    if not (settings.slurm or drain.is_in_slurm or assessment.causes):
        return "repaired: undrain it with `scontrol`, and run `preflight release`"
    holds = (f"it returns once {cause.check} passes" for cause in assessment.causes)
    return waiting_for(state, drain, assessment, wall_time, settings) or next(holds, "returning")


def _drained(drain: Drain, way: str) -> Problem:
    return Problem(
        code="drained",
        check="gate.drain",
        severity="blocked",
        message=f"drained in Slurm: {drain.reason.removeprefix(OURS) if drain.is_hold else way}",
        remedy="Nothing: it returns by itself." if drain.is_hold else f"{way[0].upper()}{way[1:]}.",
        cleared_by="" if drain.is_hold else "`preflight release --force` returns it at once.",
    )


def _out_of_service(description: str) -> Problem:
    return Problem(
        code="out-of-service",
        check="slurm.state",
        severity="healthy",
        message=description,
        remedy="That is not Preflight's doing. Resume it with `scontrol` when it is ready.",
    )


def _flapping(state: DrainState, now: float) -> Iterator[Problem]:
    for check, failures in state.failures.items():
        if not failures.is_failing and (count := flaps_of(failures, now)) >= FLAPS:
            span = duration(FLAP_SECONDS)
            yield Problem(
                code="flapping",
                check=check,
                component=failures.component,
                severity="degraded",
                message=f"passes now, but failed {count} times in the last {span}",
                remedy="`preflight audit NODE` shows each failure. Look for a loose cable or part.",
                cleared_by=f"It clears after {span} without a failure.",
            )
