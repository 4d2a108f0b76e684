"""Counts a node's failures and passes, and says what a drained node still needs to return."""

from collections.abc import Collection, Iterable, Set

from preflight.model.problems import Problem
from preflight.model.report import Report, Status, checks_by_status
from preflight.model.settings import Settings
from preflight.policy.drain_state import Drain, DrainState, Failures, RequiredPasses
from preflight.policy.modes import is_enforced
from preflight.policy.problems import ANY_CHECKS, Assessment, measuring

FLAPS, FLAP_SECONDS = 3, 600  # a check that begins to fail this often is flapping
KEPT_FAILURES = 100
JUDGING_SECONDS = 5  # a benchmark is compared with its peers within this time of its arrival
JOB_STARTED = "(job)"  # stands among the tests for the sign that Slurm has the node in service


def tests_passed_in(report: Report, news: Set[str]) -> set[str]:
    """Return the tests in `news` that passed. A check that could not read one part has not."""
    checks = checks_by_status(report.findings)
    seen = (checks[Status.PASS] | checks[Status.WARN]) & news
    passed = seen - checks[Status.FAIL] - checks[Status.UNKNOWN]
    metrics = set(news).difference(*checks.values())
    if not all(map(is_benchmark, passed)):
        passed.add(ANY_CHECKS)
    if not report.backlog and any(each.event == "start" for each in report.jobs or ()):
        passed.add(JOB_STARTED)
    return passed | set(map(measuring, metrics))


def track(
    state: DrainState,
    assessment: Assessment,
    passed: Collection[str],
    now: float,
    settings: Settings,
) -> DrainState:
    """Bring a node's counts up to date with its problems, and the tests that it has just passed."""
    causes, drain = assessment.causes, state.drain
    if not (causes or drain or state.failures or state.is_released or state.obstacle):
        return state
    if drain and not drain.is_hold:
        drain = _count_passes(drain, assessment, passed, now, settings)
    return state.but(
        drain=drain,
        failures=_count_failures(state, assessment.faults, now),
        # A release is spent once nothing is left to wait for.
        is_released=state.is_released and bool(drain or assessment.faults),
        obstacle=state.obstacle if causes or drain else None,
    )


def flaps_of(failures: Failures, now: float) -> int:
    """Count how often the check has begun to fail lately. The clock may have stepped back."""
    return sum(abs(now - time) < FLAP_SECONDS for time in failures.times)


def required_for(faults: Iterable[Problem], old: Drain | None) -> tuple[RequiredPasses, ...]:
    """Return all that was required and all that fails now, each to be passed afresh."""
    tests = {fault.tests for fault in faults}
    tests |= {each.tests for each in old.required} if old else set()
    return tuple(RequiredPasses(tests=each) for each in sorted(tests))


def standing_faults(assessment: Assessment, check: str, settings: Settings) -> list[Problem]:
    """Return the faults that keep a node drained for `check`: that one, and the enforced ones."""
    return [f for f in assessment.faults if f.check == check or is_enforced(f.check, settings)]


def waiting_for(
    state: DrainState, drain: Drain, assessment: Assessment, now: float, settings: Settings
) -> str | None:
    """Say what keeps a drained node from returning, or None if nothing does. Not for a hold."""
    if any(problem.drain == "operator" for problem in assessment.problems):
        return "`preflight release` returns it"
    if faults := standing_faults(assessment, drain.check, settings):
        tests = ", ".join(dict.fromkeys(map(_test_of, faults)))
        if any(fault.code == "event" and not fault.wants_retest for fault in faults):
            return f"its fault has recurred: run `preflight release`, and then {tests} must pass"
        if state.is_released:
            return f"released, but it stays drained until {tests} passes"
        return f"it has yet to pass {tests}"
    if drain.required and assessment.is_silent:
        return "waiting for it to report"
    # A fault ends only when its test passes, and that is all that a release waits for.
    if state.is_released:
        return None
    passes = min((each.passes for each in drain.required), default=settings.return_passes)
    owed = {test for each in drain.required for test in each.tests}
    if any(problem.silence and owed.intersection(problem.tests) for problem in assessment.problems):
        return "its fault is only silenced: `preflight release` returns it"
    if drain.is_adopted:
        return "its cause is not on record: `preflight release` returns it"
    if not settings.auto_undrain or not is_enforced(drain.check, settings):
        return "repaired: `preflight release` returns it"
    if state.relapses >= settings.max_relapses:
        return f"relapsed {state.relapses} times: only `preflight release` returns it"
    if passes < settings.return_passes or abs(now - drain.benchmarked_at) < JUDGING_SECONDS:
        return f"recovering: {passes} of {settings.return_passes} passes"
    return None


def wants_retest(state: DrainState, assessment: Assessment, settings: Settings) -> bool:
    """Whether another benchmark could settle a problem, or bring the node nearer to returning."""
    if any(problem.wants_retest for problem in assessment.problems):
        return True
    owed = (each for each in _benchmarks_required(state) if each.passes < settings.return_passes)
    return not assessment.faults and any(owed)


def benchmarks_passed(state: DrainState) -> int:
    return sum(each.passes for each in _benchmarks_required(state))


def is_benchmark(test: str) -> bool:
    return test.startswith("bench.")


def _test_of(fault: Problem) -> str:
    return " or ".join(fault.tests) if fault.code == "event" else fault.metric or fault.check


def _benchmarks_required(state: DrainState) -> list[RequiredPasses]:
    required = state.drain.required if state.drain else ()
    return [each for each in required if any(map(is_benchmark, each.tests))]


def _count_passes(
    drain: Drain, assessment: Assessment, passed: Collection[str], now: float, settings: Settings
) -> Drain:
    if faults := standing_faults(assessment, drain.check, settings):
        return drain.but(required=required_for(faults, drain))
    # A test that is silenced, or was slow once more, has not passed.
    in_doubt = {t for p in assessment.problems if p.is_hold or p.silence for t in p.tests}

    def counted(each: RequiredPasses) -> RequiredPasses:
        passes = each.passes + any(test in passed for test in each.tests)
        return each.but(
            passes=min(passes, settings.return_passes) * in_doubt.isdisjoint(each.tests)
        )

    required = tuple(map(counted, drain.required))
    is_benchmarked = any(map(is_benchmark, passed)) and required != drain.required
    return drain.but(
        required=required, benchmarked_at=now if is_benchmarked else drain.benchmarked_at
    )


def _count_failures(
    state: DrainState, faults: Iterable[Problem], now: float
) -> dict[str, Failures]:
    counts = {
        check: each.but(is_failing=False)
        for check, each in state.failures.items()
        if flaps_of(each, now)
    }
    for fault in faults:
        before = state.failures.get(fault.check, Failures(times=(), is_failing=False))
        times = before.times if before.is_failing else (*before.times, now)[-KEPT_FAILURES:]
        counts[fault.check] = Failures(times=times, component=fault.component)
    return counts
