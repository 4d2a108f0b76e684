"""Tracks which GPUs need a liveness test, and runs it.

After a reset or a VRAM leak, a GPU's test is pending, and jobs are kept away until it passes. A GPU
that only logged a suspicious kernel line is tested too, but no job waits for that.
"""

import logging
import threading
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Protocol

from pydantic import Field

from preflight.bench.gpu_liveness import check_gpu_liveness
from preflight.checks.gpu.availability_checks import responsive
from preflight.checks.gpu.probe import ProcessOwner
from preflight.checks.kernel import checks
from preflight.checks.kernel.events import Event
from preflight.checks.kernel.rules import RESETS
from preflight.checks.report_builder import make_report
from preflight.machine.missing_readings import known
from preflight.model.base_record import Record, clip
from preflight.model.report import WHOLE_NODE, Report, Status
from preflight.model.settings import Settings
from preflight_agent.loop.check_runs import CheckRun, CheckRunner
from preflight_agent.loop.leaked_vram import FLAGGED, Leak, vram_held_by, vram_holders
from preflight_agent.reporting import backend
from preflight_agent.state_file import StateFile

FIRST_RETRY_SECONDS = 60.0  # doubles with each failure
MAX_RETRY_SECONDS = 1800.0
SUSPECT_INTERVAL_SECONDS = 600.0  # between tests for suspicious lines, which may never stop coming

log = logging.getLogger(__name__)


class PendingTest(Record):
    """Why one GPU must pass a liveness test, and how many times."""

    why: str
    is_reset: bool = False  # a reset may affect any job, whichever GPUs it has
    passes_owed: int = 1
    pid: int | None = None  # a process outside any running job, whose VRAM keeps the test waiting


class PendingTestsState(Record):
    """The contents of `hold.json`."""

    boot_id: str | None = None
    causes: dict[str, PendingTest] = Field(default_factory=dict)  # by GPU
    # By GPU, the kernel log's line number of the last reset that was handled.
    resets: dict[str, int] = Field(default_factory=dict)


class PendingTests:
    """The GPUs that must pass a liveness test before the next job.

    The hooks change it in memory only, so that they never wait for the disk. The loop saves it.
    """

    def __init__(self, state_dir: Path | None) -> None:
        self._file = StateFile(state_dir, "hold.json", PendingTestsState())
        self._state = self._file.load()
        self._lock = threading.Lock()
        self._keep_until = 0.0
        self.last_added_at = time.monotonic()

    @property
    def by_gpu(self) -> Mapping[str, PendingTest]:
        return self._state.causes

    @property
    def reason(self) -> str | None:
        """One line that names a GPU with a pending test, a reset one first. None if none has."""
        if not (tests := self.by_gpu):
            return None
        gpu, test = max(tests.items(), key=lambda item: item[1].is_reset)
        more = f" (and {len(tests) - 1} more)" if len(tests) > 1 else ""
        return clip(f"GPU {gpu} {test.why}{more}")

    @property
    def blocking_pid(self) -> int | None:
        """A process that someone must end, since a test cannot run while it holds VRAM."""
        return next((test.pid for test in self.by_gpu.values() if test.pid), None)

    @property
    def may_clear(self) -> bool:
        """Whether any hook that was about to drain the node has had time to do so."""
        return time.monotonic() >= self._keep_until

    def wait_for_hook(self) -> None:
        """Clear no test for a moment, so that an undrain cannot overtake a hook's drain."""
        self._keep_until = time.monotonic() + backend.HOOK_SECONDS

    def add_resets(self, run: CheckRun) -> None:
        """Require a test of each GPU that was newly reset. After a reboot, forget all tests."""
        if run.report.boot_id not in (None, self._state.boot_id):
            with self._lock:
                self._state = PendingTestsState(boot_id=run.report.boot_id)
        if not (resets := _last_log_lines(run, lambda event: event.latest.meaning in RESETS)):
            return
        test = PendingTest(why="was reset, and must pass a liveness test", is_reset=True)
        with self._lock:
            handled = self._state.resets
            if new := {gpu: line for gpu, line in resets.items() if line > handled.get(gpu, -1)}:
                self._add(dict.fromkeys(new, test), resets=handled | new)

    def add_leaks(self, leaks: Mapping[str, Leak]) -> None:
        """Require a test of each GPU with leaked VRAM that has none pending yet."""
        with self._lock:
            if new := sorted(leaks.keys() - self.by_gpu.keys()):
                self._add({gpu: _test_after(leaks[gpu]) for gpu in new})

    def update_blocking_pids(self, run: CheckRun) -> None:
        """Record which process each pending test now waits for, if any."""
        with self._lock:
            changed = {}
            for gpu, test in self.by_gpu.items():
                # Only a hook recognises a container that was left behind, so `leaks` lacks those.
                holders = vram_holders(run.facts, gpu)
                is_alive = any(h.pid == test.pid and h.owner is ProcessOwner.JOB for h in holders)
                pid = test.pid if is_alive else leak.pid if (leak := run.leaks.get(gpu)) else None
                if pid != test.pid:
                    changed[gpu] = test.with_changes(pid=pid)
            if changed:
                self._state = self._state.with_changes(causes={**self.by_gpu, **changed})

    def add_failures(self, gpus: Collection[str], passes: int) -> None:
        """Require several passes from GPUs that have failed the test."""
        test = PendingTest(why="failed its liveness test", is_reset=True, passes_owed=passes)
        with self._lock:
            self._add(dict.fromkeys(gpus, test))

    def record_pass(self, gpu: str, test: PendingTest | None, why: str, last: bool = False) -> None:
        """Count a pass of `test`, or the `last` one, unless a newer cause has replaced the test."""
        with self._lock:
            if test is None or self.by_gpu.get(gpu) is not test:
                return
            remaining = {other: pending for other, pending in self.by_gpu.items() if other != gpu}
            if test.passes_owed > 1 and not last:
                remaining[gpu] = test.with_changes(passes_owed=test.passes_owed - 1)
            else:
                log.warning("GPU %s may take jobs again: %s", gpu, why)
            self._state = self._state.with_changes(causes=remaining)

    def save(self) -> None:
        """Write the state to disk. A node that never needed a test writes nothing."""
        state = self._state
        self._file.save(state if state.causes or state.resets else PendingTestsState())

    def _add(self, tests: dict[str, PendingTest], **changes: object) -> None:
        for gpu, test in tests.items():
            if self.by_gpu.get(gpu) != test:
                log.warning("keeping jobs away until a test passes: GPU %s %s", gpu, test.why)
        self._state = self._state.with_changes(causes={**self.by_gpu, **tests}, **changes)
        self.last_added_at = time.monotonic()
        self.wait_for_hook()


class LivenessHost(Protocol):
    """The parts of `Agent` that the liveness tester uses."""

    pending_tests: PendingTests
    checks: CheckRunner

    def why_tests_disabled(self) -> str | None: ...
    def free_gpus(self, run: CheckRun) -> set[str]: ...
    def send_test_report(self, report: Report) -> None: ...


class LivenessTester:
    """Runs one liveness test at a time, in a thread."""

    def __init__(
        self, settings: Settings, agent: LivenessHost, on_finish: Callable[[], None]
    ) -> None:
        self._settings, self._agent, self._on_finish = settings, agent, on_finish
        self._thread: threading.Thread | None = None
        self._cancel = threading.Event()
        self._retry_at = self._suspects_due_at = 0.0
        self._retry_seconds = FIRST_RETRY_SECONDS
        self._tested_lines: dict[str, int] = {}  # by GPU, the last suspicious line that had a test

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start_if_due(self, run: CheckRun) -> None:
        """Start the pending tests or, if there are none, test the GPUs with suspicious lines."""
        if self.is_running:
            return
        if not self._agent.pending_tests.by_gpu:
            self._test_suspects(run)
        elif self._agent.pending_tests.may_clear:
            self._test_pending(run)

    def stop(self, timeout: float) -> None:
        """Stop any running test."""
        self._cancel.set()
        if self._thread and self._thread.is_alive():
            self._thread.join(timeout)

    def _test_suspects(self, run: CheckRun) -> None:
        """Test GPUs with suspicious lines. No job waits, since jobs cause them on good GPUs too."""
        if time.monotonic() < self._suspects_due_at:
            return
        if (lines := self._untested_lines(run)) and not self._agent.why_tests_disabled():
            self._start(run, dict.fromkeys(gpu for gpu in lines if _is_testable(gpu, run)))

    def _test_pending(self, run: CheckRun) -> None:
        """Test the GPUs whose VRAM is free again, or clear them if no test is possible."""
        agent = self._agent
        # Only a hook can recognise a container that was left behind, so here any process counts.
        profile = agent.checks.inspector.profile
        in_use = vram_held_by(lambda holder: holder.owner is ProcessOwner.JOB, run.facts, profile)
        ready = {
            gpu: test
            for gpu, test in agent.pending_tests.by_gpu.items()
            if _is_testable(gpu, run) and (test.is_reset or gpu not in in_use)
        }
        why_disabled = agent.why_tests_disabled()
        present = {gpu.address for gpu in run.gpus}
        for gpu, test in ready.items():
            if why_disabled or gpu not in present:
                self._clear_untested(gpu, test, why_disabled or "the GPU was not found")
        if not why_disabled and ready.keys() & present and time.monotonic() >= self._retry_at:
            self._start(run, ready)

    def _start(self, run: CheckRun, tests: Mapping[str, PendingTest | None]) -> None:
        self._cancel.clear()  # from here on, a prolog cancels the test even before it starts
        free = self._agent.free_gpus(run)
        if testable := {gpu: test for gpu, test in tests.items() if gpu in free}:
            self._thread = threading.Thread(target=self._test, args=(run, testable), daemon=True)
            self._thread.start()

    def _test(self, run: CheckRun, tests: Mapping[str, PendingTest | None]) -> None:
        agent, gpus, python = self._agent, sorted(tests), self._settings.bench_python
        try:
            with agent.checks.worker_vram.using(gpus):
                findings = check_gpu_liveness(run.facts, gpus, python, self._cancel)
        except Exception as error:
            log.exception("the liveness test could not run")
            self._mark_tested(run, gpus)
            for gpu, test in tests.items():
                self._clear_untested(gpu, test, f"a bug in Preflight: {error!r}")
            return
        if not findings:  # the test was cancelled
            return
        self._mark_tested(run, gpus)
        for finding in findings:
            gpu = finding.component
            if finding.status is Status.PASS:
                agent.pending_tests.record_pass(gpu, tests[gpu], "it passed the liveness test")
            elif finding.status is Status.SKIP:
                self._clear_untested(gpu, tests[gpu], finding.message)
        if failed := [finding.component for finding in findings if finding.status is Status.FAIL]:
            agent.pending_tests.add_failures(failed, self._settings.return_passes)
            self._retry_at = time.monotonic() + self._retry_seconds
            self._retry_seconds = min(2 * self._retry_seconds, MAX_RETRY_SECONDS)
        else:
            self._retry_seconds = FIRST_RETRY_SECONDS
        agent.send_test_report(make_report(run.facts, run.report.node, findings))
        self._on_finish()

    def _untested_lines(self, run: CheckRun) -> dict[str, int]:
        lines = _last_log_lines(run, lambda event: event.is_suspicious)
        return {gpu: line for gpu, line in lines.items() if line != self._tested_lines.get(gpu)}

    def _mark_tested(self, run: CheckRun, gpus: list[str]) -> None:
        lines = self._untested_lines(run)
        self._tested_lines |= {gpu: lines[gpu] for gpu in gpus if gpu in lines}
        self._suspects_due_at = time.monotonic() + SUSPECT_INTERVAL_SECONDS

    def _clear_untested(self, gpu: str, test: PendingTest | None, why: str) -> None:
        note = f"its checks pass, but the liveness test was skipped: {why}"
        self._agent.pending_tests.record_pass(gpu, test, note, last=True)


def _test_after(leak: Leak) -> PendingTest:
    return PendingTest(why=f"has {leak}, expected none", pid=leak.pid)


def _is_testable(gpu: str, run: CheckRun) -> bool:
    """Return whether a GPU responds and has no leak. Other failures block the node on their own."""
    vitals = run.facts.known_vitals(gpu)
    is_stuck = (responsive.id, WHOLE_NODE) in run.failures or bool(vitals and vitals.in_reset)
    return gpu not in run.leaks and not is_stuck


def _last_log_lines(run: CheckRun, matches: Callable[[Event], bool]) -> dict[str, int]:
    """Return, by GPU, the number of its last matching line in the kernel log.

    A line counts for as long as `kernel.gpu` warns of it, so neither an old one nor one that the
    profile ignores does. One that names no GPU counts for all.
    """
    kernel_log, by_part = known(run.facts.kernel_log), dict[str, int]()
    for event in kernel_log.events if kernel_log else ():
        line = event.latest
        if line.area == "gpu" and matches(event) and not event.earlier_boot:
            by_part[line.part] = max(by_part.get(line.part, 0), line.record.number or event.count)
    if not by_part:
        return {}
    findings = [finding for finding in run.report.findings if finding.check == checks.gpu.id]
    flagged = by_part.keys() & {f.component for f in findings if f.status in FLAGGED}
    # Only compute GPUs are in `run.gpus`. The reset of a display adapter harms no job.
    by_gpu = {
        gpu.address: [by_part[part] for part in (gpu.address, WHOLE_NODE) if part in flagged]
        for gpu in run.gpus
    }
    return {address: max(numbers) for address, numbers in by_gpu.items() if numbers}
