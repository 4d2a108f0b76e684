"""Answers the prolog (may this job start here?) and the epilog (is the node still fit?)."""

import _thread
import logging
import threading
import time
from collections.abc import Callable, Collection, Hashable, Iterable
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, Literal, TypeVar

from preflight.checks.gpu.memory_checks import vram_leak
from preflight.checks.gpu.probe import ProcessOwner
from preflight.model.api import DrainCause, DrainPermission
from preflight.model.errors import PreflightError
from preflight.model.problems import describe_finding
from preflight.model.report import Status
from preflight.policy.latched_faults import FindingKey, finding_key, is_event
from preflight_agent.loop.agent import Agent
from preflight_agent.loop.check_runs import CheckRun
from preflight_agent.loop.jobs import Job, TrackedJob
from preflight_agent.loop.leaked_vram import Leak, vram_held_by, vram_holders

# The prolog waits 3 s. The first two limits count from its request, and the third from their end.
STOP_TESTS_SECONDS = 0.8
RECHECK_SECONDS = 1.8
PERMISSION_SECONDS = 1.0
RECHECK_PAUSE_SECONDS = 0.2
MAX_RECHECKS = 8
ANNOUNCEMENT_SECONDS = 0.2  # an older one is from a prolog that was held up, or never asked
KEEPALIVE_SECONDS = 0.5
PASSING = (Status.PASS, Status.WARN)

T = TypeVar("T")
Keepalive = Callable[[], None]  # tells a waiting hook that the agent is still working
ProblemFilter = Callable[[str, str], bool]  # takes a check and a component

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HookReply:
    """The agent's answer to a hook.

    On `refuse`, the hook drains its node with `reason`, which starts with `pf:`, and a prolog then
    exits 1. On `admit`, a reason is only logged.
    """

    action: Literal["admit", "refuse"]
    reason: str = ""


ADMIT = HookReply("admit")


class Gate:
    """Rechecks the node around each job, and decides on the hook's reply."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        # An array job starts many hooks at once, and all would be late if each did its own work.
        self._rechecks = SingleFlight[CheckRun]()
        self._drain_requests = SingleFlight[DrainPermission]()
        self._benchmark_starts = SingleFlight[DrainPermission | None]()
        self._gpu_lookups = SingleFlight[set[str]]()
        self._leak_lookups = SingleFlight[dict[str, Leak]]()
        self._announced: tuple[str, float, futures.Future[CheckRun]] | None = None

    def announce(self, job_id: str) -> None:
        """Start a prolog's recheck while its Python starts, which takes about as long."""
        if not (self._agent.benchmarker.is_running or self._agent.liveness.is_running):
            self._announced = job_id, time.monotonic(), self._start_recheck(with_library=False)

    def before_job(self, job: Job) -> HookReply:
        """Answer a prolog, and record that the job started or was refused."""
        agent, reply = self._agent, ADMIT
        tracked = agent.jobs.start(job)  # first, so that no test of ours starts on its GPUs
        try:
            reply = self._check_before_job(tracked)
        finally:
            if reply.action == "refuse":
                agent.jobs.end(job)
            agent.jobs.record_event(job, "refused" if reply.action == "refuse" else "start")
            agent.schedule.report_jobs_soon()
        return reply

    def after_job(self, job: Job, keepalive: Keepalive) -> HookReply:
        """Answer an epilog, and record that the job ended."""
        agent = self._agent
        tracked = agent.jobs.end(job)
        agent.jobs.record_event(job, "end")
        try:
            return self._check_after_job(tracked, keepalive)
        finally:
            agent.schedule.report_jobs_soon()

    def _check_before_job(self, tracked: TrackedJob) -> HookReply:
        agent, job, pending = self._agent, tracked.job, self._agent.pending_tests
        deadline = time.monotonic() + RECHECK_SECONDS
        agent.stop_tests(STOP_TESTS_SECONDS)
        unfit_gpus = set[str]()  # those of the job's GPUs that have a leak or await a test
        if run := self._first_recheck(job, deadline):
            run, unfit_gpus = self._wait_for_vram(tracked, run, deadline)
            run = self._confirm_new_failures(run, deadline)
            pending.add_resets(run)
        elif run := agent.checks.last_full_run:
            log.warning("the recheck timed out, so the last full check run is used instead")
        else:
            return HookReply("admit", "admitted unchecked: the agent's first checks have not ended")
        tracked.failures_at_start = frozenset(self._describe_failures(run))
        tracked.leaks_at_start = frozenset(run.leaks)
        if unfit_gpus:
            pending.add_leaks({gpu: run.leaks[gpu] for gpu in unfit_gpus})
        has_reset = any(test.is_reset for test in pending.by_gpu.values())
        if pending.by_gpu and not (unfit_gpus or has_reset):
            freed_but_untested = pending.by_gpu.keys() - run.leaks.keys()
            unfit_gpus = self._certain_overlap(job, freed_but_untested, run, deadline)

        def affects_job(check: str, component: str) -> bool:
            """Return False for a leak on a GPU that the job does not have."""
            if check == "gate.liveness":
                return has_reset or bool(unfit_gpus)
            return check != vram_leak.id or component in unfit_gpus

        receipt, passed = agent.receipt, _passed_parts(run)
        causes = receipt.concerns if receipt else ()
        remaining = (c for c in causes if c.is_lasting or (c.check, c.component) not in passed)
        problems = [why for part, why in self._describe_failures(run).items() if affects_job(*part)]
        problems += _describe_causes(remaining, affects_job)
        if (has_reset or unfit_gpus) and (reason := pending.reason):
            problems.append(reason)
        return self._refuse_if_permitted(job, run, problems[0], affects_job) if problems else ADMIT

    def _check_after_job(self, tracked: TrackedJob, keepalive: Keepalive) -> HookReply:
        agent, pending = self._agent, self._agent.pending_tests
        settled_at = time.monotonic() + agent.settings.settle
        # A recheck may outlast the settling time a little, or `settle = 0` would allow none.
        deadline = max(settled_at, time.monotonic() + RECHECK_SECONDS)
        run, leaking_gpus = None, set[str]()
        while newer := self._recheck(deadline, with_library=True, keepalive=keepalive):
            run = self._with_job_leaks(tracked, newer, time.monotonic() + PERMISSION_SECONDS)
            leaking_gpus = self._gpus_leaked_by(tracked, run)
            has_new_leak = bool(leaking_gpus - tracked.leaks_at_start)  # an old one will not clear
            if not has_new_leak or time.monotonic() + KEEPALIVE_SECONDS > settled_at:
                break
            keepalive()
            time.sleep(KEEPALIVE_SECONDS)
        if run is None:
            agent.schedule.check_now()
            return HookReply("admit", "not checked after the job: the recheck timed out")
        keepalive()
        run = self._confirm_new_failures(run, time.monotonic() + RECHECK_SECONDS / 2)
        pending.add_resets(run)
        pending.add_leaks({gpu: run.leaks[gpu] for gpu in leaking_gpus & run.leaks.keys()})
        failures = self._describe_failures(run)
        problems = [why for part, why in failures.items() if part not in tracked.failures_at_start]
        if reason := pending.reason:
            problems.append(reason)
        keepalive()
        if not problems:
            return self._drain_for_benchmark(tracked.job, run)
        return self._refuse_if_permitted(tracked.job, run, problems[0], lambda *_: True)

    def _drain_for_benchmark(self, job: Job, run: CheckRun) -> HookReply:
        """Start a benchmark that is due, and keep the next job off the node if that is permitted.

        Without permission the benchmark still runs, unless a job comes first.
        """
        agent = self._agent
        if not agent.wants_gap_for_benchmark():
            return ADMIT

        def start_and_ask() -> DrainPermission | None:
            agent.benchmarker.start_after_job()
            with suppress(PreflightError):  # the loop logs why the server does not answer
                if agent.benchmarker.wants_drain:
                    return agent.request_drain(run, job.id, PERMISSION_SECONDS)
            return None

        deadline = time.monotonic() + 2 * PERMISSION_SECONDS
        permission = self._benchmark_starts.call(start_and_ask, deadline)
        return (
            HookReply("refuse", permission.reason) if permission and permission.granted else ADMIT
        )

    def _wait_for_vram(
        self, tracked: TrackedJob, run: CheckRun, deadline: float
    ) -> tuple[CheckRun, set[str]]:
        """Wait for VRAM to be freed. Return the last recheck, and the job's GPUs with a leak."""
        agent = self._agent
        run = first_run = self._with_job_leaks(tracked, run, deadline)
        if not run.leaks and not run.worker_gpus:
            return run, set()
        rechecks = 0
        while True:
            leaking = self._certain_overlap(tracked.job, run.leaks.keys(), run, deadline)
            # Until it is called again, the library's reading may be a minute old.
            is_stale = not rechecks and run.reads_vram_by_library
            is_known = leaking <= agent.pending_tests.by_gpu.keys() and not (leaking and is_stale)
            # VRAM that our worker has held for long will not be freed while this job waits.
            awaits_worker = run.worker_gpus and agent.checks.worker_vram.is_recent
            if is_known and not awaits_worker:
                return run, leaking
            if rechecks == MAX_RECHECKS or time.monotonic() + 2 * RECHECK_PAUSE_SECONDS > deadline:
                break
            if not is_stale:
                time.sleep(RECHECK_PAUSE_SECONDS)
            if not (newer := self._recheck(deadline, with_library=True)):
                break
            run = self._with_job_leaks(tracked, newer, deadline)
            rechecks += 1
        # One reading is not enough, and VRAM use that is still falling is being freed.
        before, after = first_run.leaks, run.leaks
        has_stayed = all(gpu in before and after[gpu].size >= before[gpu].size for gpu in leaking)
        return run, leaking if rechecks and has_stayed else set()

    def _with_job_leaks(self, tracked: TrackedJob, run: CheckRun, deadline: float) -> CheckRun:
        """Return the run with the leaks added that only this job's start or end reveals."""
        agent, profile = self._agent, self._agent.checks.inspector.profile
        if not vram_held_by(lambda holder: holder.owner is ProcessOwner.JOB, run.facts, profile):
            return run
        lookup = partial(agent.job_gpus.leaks_from_ended_jobs, tracked, run, agent.jobs)
        leaks = self._leak_lookups.call(lookup, deadline, (tracked.job, tracked.has_ended))
        return replace(run, leaks=run.leaks | leaks) if leaks else run

    def _gpus_leaked_by(self, tracked: TrackedJob, run: CheckRun) -> set[str]:
        """Return the GPUs with a leak that the ended job had, or probably had."""
        if not run.leaks:
            return set()
        job, deadline = tracked.job, time.monotonic() + PERMISSION_SECONDS
        # Where Slurm's indexes do not identify the GPUs, a new leak is taken to be this job's.
        gpus = {gpu for gpu, leak in run.leaks.items() if not leak.pid} - tracked.leaks_at_start
        if gpus:
            lookup = partial(self._agent.job_gpus.possible, job, run)
            gpus &= self._gpu_lookups.call(lookup, deadline, job.gpus) or set()
        gpus |= self._certain_overlap(job, run.leaks.keys(), run, deadline)
        for gpu in run.leaks:
            if job.id and any(holder.job == job.id for holder in vram_holders(run.facts, gpu)):
                gpus.add(gpu)
        return gpus

    def _certain_overlap(
        self, job: Job, gpus: Collection[str], run: CheckRun, deadline: float
    ) -> set[str]:
        """Call `JobGpus.certain_overlap`, and return no GPU if it is late."""
        if not gpus:
            return set()
        lookup = partial(self._agent.job_gpus.certain_overlap, job, gpus, run)
        return self._gpu_lookups.call(lookup, deadline, (job.gpus, frozenset(gpus))) or set()

    def _confirm_new_failures(self, run: CheckRun, deadline: float) -> CheckRun:
        """Recheck if a condition fails for the first time, and drop any that fails only once."""
        reported = self._agent.reported_failures
        if not (new := _failed_conditions(run) - reported):
            return run
        time.sleep(max(0, min(RECHECK_PAUSE_SECONDS, (deadline - time.monotonic()) / 2)))
        second = self._recheck(deadline)
        if second is None:
            failure = describe_finding(run.failures[min(new)])
            log.warning("not acting on [%s]: the recheck to confirm it timed out", failure)
            self._agent.schedule.check_now()
            return run.without(new)
        seen_once = _failed_conditions(second) - reported - run.failures.keys()
        # The leaks stay those of the first run, on which the caller has based its conclusions.
        return replace(run, report=second.report).without(seen_once)

    def _first_recheck(self, job: Job, deadline: float) -> CheckRun | None:
        """Return the recheck that this job's prolog has just announced, or else a new one."""
        if announced := self._announced:
            job_id, started_at, call = announced
            if job_id == job.id and time.monotonic() - started_at < ANNOUNCEMENT_SECONDS:
                self._announced = None
                return _result_by(deadline, call)
        return self._recheck(deadline)

    def _recheck(
        self, deadline: float, with_library: bool = False, keepalive: Keepalive | None = None
    ) -> CheckRun | None:
        """Recheck the node. Return None if that is not done by the deadline."""
        return _result_by(deadline, self._start_recheck(with_library), keepalive)

    def _start_recheck(self, with_library: bool) -> futures.Future[CheckRun]:
        agent = self._agent
        receipt, last_run = agent.receipt, agent.checks.last_full_run
        # Any check that has failed must be reported even if it passes, to clear that failure.
        failed = agent.reported_failures.union(last_run.failures if last_run else ())
        suspects = {check for check, _ in failed}
        suspects.update(cause.check for cause in (receipt.concerns if receipt else ()))
        recheck = partial(agent.checks.recheck, with_library, suspects)
        return self._rechecks.start(recheck, with_library)

    def _describe_failures(self, run: CheckRun) -> dict[FindingKey, str]:
        """Describe the run's failures, and those of the last full run that it has not disproved."""
        last_run, failures = self._agent.checks.last_full_run, run.failures
        if last_run and last_run.failures:
            passed = _passed_parts(run)
            earlier = {part: f for part, f in last_run.failures.items() if part not in passed}
            failures = earlier | failures
        return {part: describe_finding(finding) for part, finding in failures.items()}

    def _refuse_if_permitted(
        self, job: Job, run: CheckRun, problem: str, affects_job: ProblemFilter
    ) -> HookReply:
        """Refuse the job if the backend permits a drain right now, and otherwise admit it."""
        agent = self._agent
        request = partial(agent.request_drain, run, job.id, PERMISSION_SECONDS)
        key = agent.pending_tests.reason, frozenset(run.failures)
        deadline = time.monotonic() + PERMISSION_SECONDS
        try:
            if (permission := self._drain_requests.call(request, deadline, key)) is None:
                raise PreflightError(f"no permission to drain came within {PERMISSION_SECONDS:g} s")
        except PreflightError as error:
            return HookReply("admit", f"admitted despite [{problem}]: {error}")
        if not (causes := _describe_causes(permission.concerns, affects_job)):
            return ADMIT
        if permission.granted:
            return HookReply("refuse", permission.reason)
        why_not = permission.why_not or "no permission to drain"
        return HookReply("admit", f"{why_not}: would have refused for {causes[0]}")


class SingleFlight(Generic[T]):
    """Runs a function in a thread. Callers with the same key share the call that is running."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: dict[Hashable, futures.Future[T]] = {}

    def call(self, function: Callable[[], T], deadline: float, key: Hashable = None) -> T | None:
        """Return the function's result, or None at the deadline. A late call keeps running."""
        return _result_by(deadline, self.start(function, key))

    def start(self, function: Callable[[], T], key: Hashable) -> futures.Future[T]:
        """Start the function, unless a call with this key is running. Return that call."""
        with self._lock:
            if (call := self._running.get(key)) is None:
                call = futures.Future()
                # `Thread.start` waits for the thread to run, which would slow every prolog.
                _thread.start_new_thread(self._run, (function, key, call))
                self._running[key] = call
        return call

    def _run(self, function: Callable[[], T], key: Hashable, call: futures.Future[T]) -> None:
        try:
            finish = partial(call.set_result, function())
        except Exception as error:
            finish = partial(call.set_exception, error)
        with self._lock:  # first, so that a caller that has this result gets a fresh one next time
            del self._running[key]
        finish()


def _result_by(
    deadline: float, call: futures.Future[T], keepalive: Keepalive | None = None
) -> T | None:
    """Wait for a call's result, and return None if it has none by the deadline."""
    while not futures.wait([call], min(deadline - time.monotonic(), KEEPALIVE_SECONDS)).done:
        if time.monotonic() >= deadline:
            return None
        if keepalive:
            keepalive()
    return call.result()


def _passed_parts(run: CheckRun) -> set[FindingKey]:
    return {finding_key(f) for f in run.report.findings if f.status in PASSING}


def _failed_conditions(run: CheckRun) -> set[FindingKey]:
    """Return the failures that a recheck could show to be gone, which a logged event never is."""
    return {part for part, finding in run.failures.items() if not is_event(finding)}


def _describe_causes(causes: Iterable[DrainCause], affects_job: ProblemFilter) -> list[str]:
    """Describe the drain causes that affect this job. No job is refused for a benchmark."""
    harmful = (cause for cause in causes if cause.kind not in ("retest", "benchmark"))
    return [cause.why for cause in harmful if affects_job(cause.check, cause.component)]
