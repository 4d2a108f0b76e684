"""Counts a node's failures and passes, and says what a drained node still needs to return."""

import math
from collections.abc import Collection, Iterable, Set

from preflight.model.problems import Problem
from preflight.model.repairs import RESTART_ACTIONS
from preflight.model.report import Report, Status, checks_by_status
from preflight.model.settings import Settings
from preflight.model.units import format_count
from preflight.policy.drain_state import Drain, DrainState, Failures, RequiredPasses
from preflight.policy.enforcement import is_enforced
from preflight.policy.problems import ANY_CHECKS, Assessment, metric_test_id

# A check that starts to fail this many times within this window is flapping.
FLAP_COUNT = 3
FLAP_SECONDS = 600
KEPT_FAILURES = 100
COMPARISON_SECONDS = 5  # a benchmark is compared with its peers within this time of its arrival
# A node's restarts are forgotten when it is healthy this long after the last, and off probation.
SAME_REPAIR_SECONDS = 86400
JOB_STARTED = "(job)"  # listed with the passed tests when a job's start shows the node in service


def passed_tests(report: Report, current: Set[str]) -> set[str]:
    """Return the tests that a report passes, of the checks and metrics in `current`.

    A check that could not read one of its parts has not passed.
    """
    checks = checks_by_status(report.findings)
    passed = (checks[Status.PASS] | checks[Status.WARN]) & current
    passed -= checks[Status.FAIL] | checks[Status.UNKNOWN]
    metrics = set(current).difference(*checks.values())
    if not all(map(is_benchmark, passed)):
        passed.add(ANY_CHECKS)
    if not report.backlog and any(job.event == "start" for job in report.jobs or ()):
        passed.add(JOB_STARTED)
    return passed | set(map(metric_test_id, metrics))


def update_counts(
    state: DrainState,
    assessment: Assessment,
    passed: Collection[str],
    now: float,
    settings: Settings,
) -> DrainState:
    """Update a node's counts of failures and passes, from its problems and the tests it passed."""
    causes, drain = assessment.causes, state.drain
    if state.repairs and not (causes or drain):
        ended_at = state.repairs[-1].ended_at or 0
        if now > max(state.probation_until, ended_at + SAME_REPAIR_SECONDS):
            state = state.with_changes(repairs=())
    if not (causes or drain or state.failures or state.is_released or state.obstacle):
        return state
    if drain and not drain.is_temporary:
        drain = _count_passes(drain, assessment, passed, now, settings)
    return state.with_changes(
        drain=drain,
        failures=_count_failures(state, assessment.faults, now),
        # A release expires once the node has neither a drain nor a fault.
        is_released=state.is_released and bool(drain or assessment.faults),
        obstacle=state.obstacle if causes or drain else None,
        repair_obstacle=state.repair_obstacle if causes else None,
    )


def count_flaps(failures: Failures, now: float) -> int:
    """Count how often a check has started to fail within `FLAP_SECONDS`."""
    return sum(abs(now - time) < FLAP_SECONDS for time in failures.times)  # clocks can step back


def required_passes(faults: Iterable[Problem], old: Drain | None) -> tuple[RequiredPasses, ...]:
    """Return the tests of these faults and of an earlier drain, each with no passes yet."""
    test_groups = {fault.tests for fault in faults}
    if old:
        test_groups |= {required.tests for required in old.required}
    return tuple(RequiredPasses(tests=tests) for tests in sorted(test_groups))


def open_faults(assessment: Assessment, settings: Settings, drained_for: str = "") -> list[Problem]:
    """Return the faults that keep a node drained: those enforced, or of the check `drained_for`."""
    return [
        fault
        for fault in assessment.faults
        if fault.check == drained_for or is_enforced(fault.check, assessment.node, settings)
    ]


def why_still_drained(
    state: DrainState, drain: Drain, assessment: Assessment, now: float, settings: Settings
) -> str | None:
    """Say what keeps a node drained, or return None if it may return. Not for a temporary drain."""
    if state.is_restarting:
        return f"waiting for its {state.repairs[-1].action}, and then for its tests to pass"
    if any(problem.drain == "operator" for problem in assessment.problems):
        return "an operator has blocked it: run `preflight release` to return it"
    if faults := open_faults(assessment, settings, drain.check):
        names = (" or ".join(f.tests) if f.code == "event" else f.metric or f.check for f in faults)
        tests = ", ".join(dict.fromkeys(names))
        if any(fault.code == "event" and not fault.wants_retest for fault in faults):
            return f"its fault has recurred: run `preflight release`, and then {tests} must pass"
        return f"{'released; ' if state.is_released else ''}waiting for {tests} to pass"
    if drain.required and assessment.is_silent:
        return "waiting for the node to report"
    if needs_benchmark(drain, assessment, now):
        return "waiting for a benchmark to pass, as it was restarted"
    # A fault ends only when its test passes, and a release waits for nothing more.
    if state.is_released:
        return None
    if why := why_release_needed(state, drain, assessment, settings):
        return why
    passes = min((required.passes for required in drain.required), default=settings.return_passes)
    if passes < settings.return_passes or abs(now - drain.benchmarked_at) < COMPARISON_SECONDS:
        return f"recovering: {passes} of {settings.return_passes} required passes"
    return None


def why_release_needed(
    state: DrainState, drain: Drain, assessment: Assessment, settings: Settings
) -> str | None:
    """Say why passing its tests would not return a node, or return None if it would."""
    tests_required = {test for required in drain.required for test in required.tests}
    if any(p.silence and not tests_required.isdisjoint(p.tests) for p in assessment.problems):
        return "its fault is silenced but not cleared: run `preflight release` to return it"
    if drain.is_adopted:
        return "the cause of its drain is not on record: run `preflight release` to return it"
    if state.awaits_inspection:
        return "its repair timed out: find out why, then run `preflight release` to return it"
    is_automatic = settings.auto_undrain or state.is_in_repair
    if not (is_automatic and is_enforced(drain.check, assessment.node, settings)):
        return "repaired: run `preflight release` to return it"
    if state.relapses >= settings.max_relapses:
        times = format_count(state.relapses, "time")
        return f"relapsed {times}: only `preflight release` returns it"
    return None


def wants_retest(state: DrainState, assessment: Assessment, settings: Settings) -> bool:
    """Return whether another benchmark could settle a problem, or count towards undraining."""
    if state.is_restarting:
        return False
    if any(problem.wants_retest for problem in assessment.problems):
        return True
    if assessment.faults or not state.drain:
        return False
    return needs_benchmark(state.drain, assessment, math.inf) or any(
        required.passes < settings.return_passes for required in _required_benchmarks(state)
    )


def benchmarks_passed(state: DrainState) -> int:
    """Return how many benchmark passes have counted towards undraining the node."""
    return sum(required.passes for required in _required_benchmarks(state))


def is_benchmark(test: str) -> bool:
    """Return whether a test is a benchmark, or one of a benchmark's metrics."""
    return test.startswith("bench.")


def needs_benchmark(drain: Drain, assessment: Assessment, now: float) -> bool:
    """Return whether a restarted node has yet to finish a benchmark, if its agent runs any."""
    if drain.benchmark_before_restart is None or not assessment.can_benchmark:
        return False
    problems = assessment.problems
    has_hung = any(is_benchmark(p.check) and p.action in RESTART_ACTIONS for p in problems)
    return has_hung or not has_new_benchmark(drain, assessment, now)


def has_new_benchmark(drain: Drain, assessment: Assessment, now: float) -> bool:
    """Return whether a benchmark has covered the node since its restart, and has been analysed."""
    ran_at = assessment.benchmarked_at or 0
    return ran_at != drain.benchmark_before_restart and abs(now - ran_at) >= COMPARISON_SECONDS


def _required_benchmarks(state: DrainState) -> list[RequiredPasses]:
    every = state.drain.required if state.drain else ()
    return [required for required in every if any(map(is_benchmark, required.tests))]


def _count_passes(
    drain: Drain, assessment: Assessment, passed: Collection[str], now: float, settings: Settings
) -> Drain:
    """Add the passed tests to the drain's counts. Any open fault resets all of them."""
    if faults := open_faults(assessment, settings, drain.check):
        return drain.with_changes(required=required_passes(faults, drain))
    # A test whose failure is silenced, or that was slow once more, has not passed.
    in_doubt = {t for p in assessment.problems if p.is_temporary or p.silence for t in p.tests}

    def recount(required: RequiredPasses) -> RequiredPasses:
        if not in_doubt.isdisjoint(required.tests):
            return required.with_changes(passes=0)
        passes = required.passes + any(test in passed for test in required.tests)
        return required.with_changes(passes=min(passes, settings.return_passes))

    counts = tuple(map(recount, drain.required))
    if counts != drain.required and any(map(is_benchmark, passed)):
        return drain.with_changes(required=counts, benchmarked_at=now)
    return drain.with_changes(required=counts)


def _count_failures(state: DrainState, faults: list[Problem], now: float) -> dict[str, Failures]:
    """Note each check that has just started to fail, and forget those with no recent failure."""
    by_check = {
        check: failures.with_changes(is_failing=False)
        for check, failures in state.failures.items()
        if count_flaps(failures, now)
    }
    for fault in faults:
        before = state.failures.get(fault.check, Failures(times=(), is_failing=False))
        times = before.times if before.is_failing else (*before.times, now)[-KEPT_FAILURES:]
        by_check[fault.check] = Failures(times=times, component=fault.component)
    return by_check
