"""Decides when the agent benchmarks: only when one is due and the node is known to be idle."""

import logging
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

from preflight.checks.facts import Facts
from preflight.checks.gpu.probe import ProcessOwner
from preflight.checks.gpu.vendors import get_vendors
from preflight.machine import Machine
from preflight.machine.missing_readings import GapError, need
from preflight.model.api import BenchmarkSlot
from preflight.model.report import Report, Status
from preflight.model.settings import Settings
from preflight.policy.drain_state import SchedulerNode
from preflight.scheduler.factory import agent_scheduler_for
from preflight.scheduler.protocol import SchedulerError
from preflight_agent.kill_switch import why_off_or_paused
from preflight_agent.loop.check_runs import CheckRun
from preflight_agent.loop.jobs import JobGpus, JobTracker
from preflight_agent.loop.leaked_vram import vram_holders

# Covers the gap between a job's prolog and the first other sign that the job is there.
QUIET_AFTER_JOB_SECONDS = 60
INTERVAL_JITTER = 0.1
# The nodes of a large job take turns with the slots, and the next large job may be waiting for all
# of them. So they ask often, and give up after a while.
SLOT_RETRY_SECONDS = (5, 10)
SLOT_WAIT_SECONDS = 1800
GAP_SPACING_SECONDS = 86400  # between two runs that keep a job waiting
# After a benchmark, the driver may take a moment to notice that our worker has gone.
IDLE_CHECK_TRIES = 5
EPILOG_TRIES = 60  # for the site's other epilogs to end, and Slurm to show the node idle
IDLE_CHECK_SECONDS = 1.0
SCHEDULER_SECONDS = 10
# A stray process that holds much VRAM counts as a leak, which the liveness test waits out anyway.
NON_JOB_OWNERS = (ProcessOwner.DEAD, ProcessOwner.OURS, ProcessOwner.STRAY)

log = logging.getLogger(__name__)


class BenchmarkHost(Protocol):
    """The methods of `Agent` that the benchmarker calls."""

    def why_busy(self) -> str | None: ...
    def why_unavailable(self) -> str | None: ...
    def acquire_slot(self) -> BenchmarkSlot: ...
    def request_slot_after_job(self) -> None: ...
    def release_slot(self) -> None: ...
    def run_benchmarks(self, cancel: threading.Event) -> Report: ...
    def send_test_report(self, report: Report) -> None: ...


class Benchmarker:
    """Runs one benchmark at a time, in a thread, so that checks go on meanwhile."""

    def __init__(
        self,
        settings: Settings,
        agent: BenchmarkHost,
        clock: Callable[[], float] = time.monotonic,
        on_drain_change: Callable[[], None] = lambda: None,
    ) -> None:
        self._settings, self._agent, self._clock = settings, agent, clock
        self._on_drain_change = on_drain_change
        self._lock = threading.Lock()
        self._start_lock = threading.Lock()  # the loop and an epilog may both start a benchmark
        self._thread: threading.Thread | None = None
        self._cancel = threading.Event()
        # Random, so that agents that were started together do not all benchmark at once.
        self._due_at = clock() + random.uniform(0, settings.interval)
        self._finished_at = self._stopped_at = self._next_gap_at = float("-inf")
        self._last_was_invalid = self._has_slot_between_jobs = False
        self._retests_without_progress = self._retests_passed = 0
        self._last_skip_reason: str | None = None
        self._slot = BenchmarkSlot(granted=False)

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @property
    def wants_drain(self) -> bool:
        """Whether the next job should wait for a benchmark."""
        return self._has_slot_between_jobs and not self._cancel.is_set()

    @property
    def keeps_jobs_waiting(self) -> bool:
        """Whether the node is drained for this benchmark, at our request or the server's."""
        return self.wants_drain or self._slot.renew_after is not None

    def start_if_due(self, retest: bool, retests_passed: int = 0) -> None:
        """Start a benchmark if one is due, or cancel the running one if the node is needed."""
        if self.is_running:
            if reason := self._agent.why_unavailable():  # without a prolog, only this stops it
                log.info("stopping the benchmark: %s", reason)
                self._cancel.set()
            return
        needs_retest = retest or self._last_was_invalid
        if not needs_retest or retests_passed > self._retests_passed:
            self._retests_without_progress = 0
        self._retests_passed = retests_passed
        # A retest waits, so that it does not share a transient cause with the run that it confirms.
        backoff = 4 ** min(self._retests_without_progress, 10)
        retest_at = self._finished_at + self._settings.retest_spacing * backoff
        if self._clock() < (min(self._due_at, retest_at) if needs_retest else self._due_at):
            return
        with self._start_lock:
            if skip_reason := self._why_not_start(self._agent.why_busy):
                self._agent.request_slot_after_job()
            elif not self._acquire_slot():
                skip_reason = self._slot.why_not or "the server granted no benchmark slot"
            else:
                self._retests_without_progress += needs_retest
                self._start(lambda: self._run_in_slot(self.run_now))
        if skip_reason and skip_reason != self._last_skip_reason:
            log.info("not benchmarking: %s", skip_reason)
        self._last_skip_reason = skip_reason

    def start_after_job(self) -> None:
        """Start a benchmark from an epilog, if one is due and no other job is on the node.

        If it gets a slot at once, `wants_drain` is set when this returns.
        """
        with self._start_lock:
            self._stopped_at = float("-inf")  # the job whose prolog stopped us is over
            is_due = self._clock() >= max(self._due_at, self._next_gap_at)
            if not is_due or self._why_not_start(self._agent.why_unavailable):
                return
            self._set_slot_between_jobs(self._acquire_slot())
            self._start(self._run_between_jobs)

    def run_now(self) -> Report:
        """Run the benchmarks in this thread, and send the results that can be trusted."""
        report = self._agent.run_benchmarks(self._cancel)
        if self._ran_undisturbed():
            self._finished_at = self._clock()
            jitter = random.uniform(1 - INTERVAL_JITTER, 1 + INTERVAL_JITTER)
            self._due_at = self._finished_at + self._settings.bench_interval * jitter
            self._last_was_invalid = report.verdict is Status.UNKNOWN
            self._agent.send_test_report(report)
        elif wrong_results := [finding for finding in report.findings if finding.event]:
            # Other work on the node can explain a slow result, but not a wrong one.
            kept = report.with_changes(findings=wrong_results, measurements=[], checksums=[])
            self._agent.send_test_report(kept)
        return report

    def stop(self, timeout: float) -> None:
        """Stop any benchmark, and start none for a while."""
        with self._lock:
            self._stopped_at = self._clock()
            self._cancel.set()
        if self._thread and self._thread.is_alive():
            self._thread.join(timeout)

    def _ran_undisturbed(self) -> bool:
        return self._wait_until_idle(IDLE_CHECK_TRIES, "discarding the benchmark's speeds")

    def _wait_until_idle(self, tries: int, otherwise: str) -> bool:
        """Return whether the node is soon idle, with the benchmark not cancelled."""
        for _ in range(tries):
            if self._cancel.is_set() or not (reason := self._agent.why_busy()):
                return not self._cancel.is_set()
            self._cancel.wait(IDLE_CHECK_SECONDS)
        log.info("%s: %s", otherwise, reason)
        return False

    def _why_not_start(self, why_not_free: Callable[[], str | None]) -> str | None:
        if self.is_running:
            return "a benchmark is running"
        with self._lock:
            if self._clock() - self._stopped_at < QUIET_AFTER_JOB_SECONDS:
                return "a job has just started"
            self._cancel.clear()  # from here on, a prolog cancels the run even before it starts
        return why_not_free()

    def _start(self, work: Callable[[], object]) -> None:
        self._thread = threading.Thread(target=work, daemon=True)
        self._thread.start()

    def _acquire_slot(self) -> bool:
        self._slot = self._agent.acquire_slot()
        return self._slot.granted

    def _run_in_slot(self, work: Callable[[], object]) -> None:
        try:
            with self._renewing_slot():
                work()
        finally:
            self._agent.release_slot()
            self._set_slot_between_jobs(False)

    @contextmanager
    def _renewing_slot(self) -> Iterator[None]:
        """Renew the slot as often as the server asks, and stop the benchmark if it refuses."""

        def renew() -> None:
            try:
                while not is_done.wait(self._slot.renew_after):
                    if not self._acquire_slot():
                        log.info("stopping the benchmark: %s", self._slot.why_not)
                        return
            finally:
                if not is_done.is_set():
                    self._cancel.set()

        is_done, renewer = threading.Event(), threading.Thread(target=renew, daemon=True)
        renewer.start()
        try:
            yield
        finally:
            is_done.set()
            renewer.join()  # so that no renewal follows the release

    def _run_between_jobs(self) -> None:
        """Wait for a slot, and run the benchmarks in it."""
        deadline = self._clock() + SLOT_WAIT_SECONDS
        while not self._has_slot_between_jobs:
            if self._cancel.wait(random.uniform(*SLOT_RETRY_SECONDS)) or self._clock() > deadline:
                return
            self._set_slot_between_jobs(self._acquire_slot())
        self._run_in_slot(self._run_after_epilog)

    def _run_after_epilog(self) -> None:
        try:
            if self._wait_until_idle(EPILOG_TRIES, "not benchmarking"):
                self.run_now()
        finally:
            if not self._cancel.is_set():  # a run that gives no figure must not delay every job
                self._next_gap_at = self._clock() + GAP_SPACING_SECONDS

    def _set_slot_between_jobs(self, has_slot: bool) -> None:
        if has_slot != self._has_slot_between_jobs:
            self._has_slot_between_jobs = has_slot
            self._on_drain_change()


def why_busy(machine: Machine, facts: Facts, node: str, settings: Settings) -> str | None:
    """Return why the node is not idle, or None if it is. When in doubt, it is busy."""
    if reason := why_unavailable(node, settings, allows_epilog=False):
        return reason
    try:
        gpus = need(facts.gpus)
        reasons = (vendor.describe_gpu_use(machine, gpus) for vendor in get_vendors(gpus.devices))
        return next(filter(None, reasons), None)
    except GapError as error:
        return f"cannot tell whether GPUs are in use: {error}"


def why_unavailable(name: str, settings: Settings, allows_epilog: bool = True) -> str | None:
    """Return why an administrator or the scheduler rules out a benchmark, even a running one."""
    if reason := why_off_or_paused(settings.state_dir):
        return reason
    try:
        node = _read_node(name, settings)
    except SchedulerError as error:
        return f"cannot ask Slurm whether {name} is allocated: {error}"
    if node is None or node.is_idle or (allows_epilog and node.is_about_to_idle):
        return None
    return f"the node is {node.state} in Slurm"


def free_gpus(run: CheckRun, jobs: JobTracker, job_gpus: JobGpus, settings: Settings) -> set[str]:
    """Return the GPUs that no job is using or has been given, on a node that may be busy."""
    asked_at, node = time.monotonic(), None
    with suppress(SchedulerError):  # then we rely on the hooks and the driver alone
        node = _read_node(run.report.node, settings)
    if node and not node.is_busy:
        for tracked in jobs.running():
            if tracked.started_at < asked_at:  # it ended without an epilog
                jobs.end(tracked.job)
    running = jobs.running()
    if node and node.is_busy and not running:
        return set()
    allocated = set[str]().union(*(job_gpus.possible(tracked.job, run) for tracked in running))
    return {
        gpu.address
        for gpu in run.gpus
        if gpu.address not in allocated
        and all(holder.owner in NON_JOB_OWNERS for holder in vram_holders(run.facts, gpu.address))
    }


def _read_node(name: str, settings: Settings) -> SchedulerNode | None:
    """Return the node's status in the scheduler, or None if the scheduler runs no jobs here.

    Only the controller knows: between two steps, a job has no process on most of its nodes.
    """
    scheduler = agent_scheduler_for(settings, SCHEDULER_SECONDS)
    if not scheduler.runs_jobs_here():
        return None
    if node := scheduler.nodes([name]).get(name):
        return node
    raise SchedulerError("it does not list that node")
