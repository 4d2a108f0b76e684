"""Runs the checks on this node, and schedules the next run."""

import math
import random
import threading
import time
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

from preflight.checks.facts import Facts
from preflight.checks.gpu.probe import GpuHealth, probe_gpu_health
from preflight.checks.gpu.readings import Gpu
from preflight.checks.gpu.vendors import get_vendor
from preflight.checks.runner import Inspector
from preflight.machine import ProbeState, open_machine
from preflight.machine.missing_readings import Reading, known, need, replace_lazily
from preflight.model.report import Finding, Report, Status
from preflight.policy.latched_faults import FindingKey, finding_key
from preflight_agent.loop.leaked_vram import Leak, WorkerVram, downgrade_worker_leaks, find_leaks

SHORT_INTERVAL_SECONDS = 4.0
MAX_EXTRA_RUNS_PER_HOUR = 200  # a boot's grace period takes 150; a flapping part gets no more
JOB_REPORT_DELAY_SECONDS = 2.0
JOB_REPORT_SPACING_SECONDS = 20.0
# Ranges of factors on the interval, so that agents that were started together drift apart.
FIRST_JITTER = (0.5, 1.0)
LATER_JITTER = (0.9, 1.1)


@dataclass(frozen=True)
class CheckRun:
    """The result of running the checks once, with the details that the hooks need."""

    report: Report
    facts: Facts
    leaks: dict[str, Leak]  # by GPU address, without our own worker's VRAM
    worker_gpus: frozenset[str]  # the GPUs on which our worker still holds VRAM

    @cached_property
    def failures(self) -> dict[FindingKey, Finding]:
        """The failed findings, by check and component."""
        return {finding_key(f): f for f in self.report.findings if f.status is Status.FAIL}

    @property
    def gpus(self) -> list[Gpu]:
        gpus = known(self.facts.gpus)
        return gpus.devices if gpus else []

    @property
    def reads_vram_by_library(self) -> bool:
        """Whether VRAM use comes from a vendor's library, which a plain recheck does not call."""
        return any(get_vendor(gpu).reads_vram_by_library for gpu in self.gpus)

    def without(self, parts: set[FindingKey]) -> "CheckRun":
        """Return a copy without the findings about `parts`."""
        kept = [f for f in self.report.findings if finding_key(f) not in parts]
        return replace(self, report=self.report.with_changes(findings=kept))


class CheckRunner:
    """Runs all checks for the loop, and quick rechecks for the hooks."""

    def __init__(self, inspector: Inspector) -> None:
        self.inspector = inspector
        self.worker_vram = WorkerVram()
        self.last_full_run: CheckRun | None = None
        # When the vendor's library was last called, and what it returned.
        self._library_health: tuple[float, Reading[GpuHealth]] | None = None
        # Not shared with full runs, which would find the library busy and report that as unknown.
        self._recheck_state = ProbeState(watchdog=inspector.probe_state.watchdog)

    def run_all(self) -> CheckRun:
        """Run every check."""
        read_at = time.monotonic()
        report = self.inspector.inspect()
        facts = self.inspector.facts
        assert facts
        self._library_health = read_at, facts.gpu_health
        self.last_full_run = self._make_run(report, facts, read_at)
        return self.last_full_run

    def recheck(self, with_library: bool = False, suspects: Collection[str] = ()) -> CheckRun:
        """Call `Inspector.recheck`. Start no command, unless `with_library` and VRAM needs one."""
        read_at = time.monotonic()
        report, facts = self.inspector.recheck(suspects)
        last_run = self.last_full_run
        if self._library_health and last_run and last_run.reads_vram_by_library:
            if with_library:
                machine = open_machine(self.inspector.root, self._recheck_state)
                self._library_health = read_at, probe_gpu_health(machine, need(last_run.facts.gpus))
            read_at, health = self._library_health
            facts = replace_lazily(facts, gpu_health=health)
        return self._make_run(report, facts, read_at)

    def _make_run(self, report: Report, facts: Facts, read_at: float) -> CheckRun:
        profile = self.inspector.profile
        leaks = find_leaks(facts, profile)
        if worker_gpus := self.worker_vram.gpus_still_held(facts, profile, read_at):
            leaks = {gpu: leak for gpu, leak in leaks.items() if gpu not in worker_gpus}
            has_other_strays = any(leak.pid for leak in leaks.values())
            report = downgrade_worker_leaks(report, worker_gpus, has_other_strays)
        return CheckRun(report, facts, leaks, worker_gpus)


class CheckSchedule:
    """Decides when the next check run is due. Any thread may bring it forward."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._delay = interval * random.uniform(*FIRST_JITTER)
        self._changed = threading.Condition()
        self._extra_runs: deque[float] = deque(maxlen=MAX_EXTRA_RUNS_PER_HOUR)
        self._short_until = self._jobs_reported_at = -math.inf
        self._requested_at = self._jobs_due_at = math.inf

    def check_often(self, seconds: float) -> None:
        """Use the short interval for this many seconds."""
        with self._changed:
            self._short_until = max(self._short_until, time.monotonic() + seconds)
            self._changed.notify()

    def check_now(self) -> None:
        """Make the next run due at once."""
        with self._changed:
            self._requested_at = -math.inf
            self._changed.notify()

    def report_jobs_soon(self) -> None:
        """Schedule a run to carry job events, late enough that an array job's hooks share it."""
        with self._changed:
            if self._jobs_due_at == math.inf:
                soon = time.monotonic() + JOB_REPORT_DELAY_SECONDS
                self._jobs_due_at = max(soon, self._jobs_reported_at + JOB_REPORT_SPACING_SECONDS)
                self._changed.notify()

    def wait(self) -> None:
        """Block from the end of one run until the next is due."""
        start = time.monotonic()
        with self._changed:
            while (remaining := self._due_at(start) - time.monotonic()) > 0:
                self._changed.wait(remaining)
            now = time.monotonic()
            if self._uses_short_interval(start):
                self._extra_runs.append(now)
            else:
                self._delay = self._interval * random.uniform(*LATER_JITTER)
            if self._jobs_due_at < math.inf:
                self._jobs_reported_at = now
            self._requested_at = self._jobs_due_at = math.inf

    def _due_at(self, start: float) -> float:
        short_delay = min(self._interval, SHORT_INTERVAL_SECONDS)
        delay = short_delay if self._uses_short_interval(start) else self._delay
        return min(start + delay, self._requested_at, self._jobs_due_at)

    def _uses_short_interval(self, now: float) -> bool:
        runs = self._extra_runs
        is_at_limit = len(runs) == runs.maxlen and now - runs[0] < 3600
        return now < self._short_until and not is_at_limit
