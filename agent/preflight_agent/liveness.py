"""Tests that GPUs still work: those that the node is held for, and those that logged an error."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from typing import Protocol

from preflight.bench.liveness import try_gpus
from preflight.checks.gpu.availability import responsive
from preflight.checks.gpu.processes import Owner
from preflight.checks.reporting import make_report
from preflight.machine.readings import known
from preflight.model.report import WHOLE_NODE, Report, Status
from preflight.model.settings import Settings
from preflight_agent.check_runs import Look, Lookout
from preflight_agent.leaked_vram import held_by
from preflight_agent.pending_gpu_test import Cause, Hold, last_lines

RETRY_SECONDS = 60.0  # doubled with each failure
LONGEST_RETRY_SECONDS = 1800.0
SUSPECT_SECONDS = 600.0  # between two tests for lines in the log, which may never stop

log = logging.getLogger(__name__)


class Tester(Protocol):
    """What this needs of the agent."""

    hold: Hold
    lookout: Lookout

    def why_no_test(self) -> str | None: ...
    def free_gpus(self, look: Look) -> set[str]: ...
    def deliver(self, report: Report) -> None: ...


class Liveness:
    """Runs one test at a time, in the background."""

    def __init__(self, settings: Settings, agent: Tester, on_end: Callable[[], None]) -> None:
        self._settings, self._agent, self._on_end = settings, agent, on_end
        self._thread: threading.Thread | None = None
        self._cancel = threading.Event()
        self._retry_at, self._retry_seconds = 0.0, RETRY_SECONDS
        self._tested_line: dict[str, int] = {}  # by GPU
        self._suspects_at = 0.0

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def advance(self, look: Look) -> None:
        if self.is_running:
            return
        if not self._agent.hold.causes:
            self._test_suspects(look)
        elif self._agent.hold.may_end:
            self._end_hold(look)

    def _test_suspects(self, look: Look) -> None:
        """No job waits for this test, since a job can cause such a line on a healthy GPU."""
        if time.monotonic() < self._suspects_at:
            return
        if (lines := self._untested_lines(look)) and not self._agent.why_no_test():
            self._start(look, dict.fromkeys(gpu for gpu in lines if _is_ready(gpu, look)))

    def _untested_lines(self, look: Look) -> dict[str, int]:
        lines = last_lines(look, lambda event: event.is_suspicious)
        return {gpu: line for gpu, line in lines.items() if line != self._tested_line.get(gpu)}

    def _end_hold(self, look: Look) -> None:
        """Once the memory is back, test the GPUs, or say why that cannot be done."""
        agent = self._agent
        # Only a hook can tell a container that was left behind, so here any process counts.
        profile = agent.lookout.inspector.profile
        in_use = held_by(lambda holder: holder.owner is Owner.JOB, look.facts, profile)
        ready = {
            gpu: cause
            for gpu, cause in agent.hold.causes.items()
            if _is_ready(gpu, look) and (cause.is_reset or gpu not in in_use)
        }
        excuse, present = agent.why_no_test(), {gpu.address for gpu in look.gpus}
        for gpu, cause in ready.items():
            if why := excuse or (None if gpu in present else "it cannot be found"):
                self._end_untested(gpu, cause, why)
        if not excuse and ready.keys() & present and time.monotonic() >= self._retry_at:
            self._start(look, ready)

    def _start(self, look: Look, causes: Mapping[str, Cause | None]) -> None:
        self._cancel.clear()  # from here on, a prolog cancels the test even before it starts
        free = self._agent.free_gpus(look)
        if testable := {gpu: cause for gpu, cause in causes.items() if gpu in free}:
            self._thread = threading.Thread(target=self._test, args=(look, testable), daemon=True)
            self._thread.start()

    def make_way(self, timeout: float) -> None:
        self._cancel.set()
        if self._thread and self._thread.is_alive():
            self._thread.join(timeout)

    def _test(self, look: Look, causes: Mapping[str, Cause | None]) -> None:
        agent, gpus = self._agent, sorted(causes)
        try:
            with agent.lookout.leftovers.working_on(gpus):
                findings = try_gpus(look.facts, gpus, self._settings.bench_python, self._cancel)
        except Exception as error:
            log.exception("the liveness test could not run")
            self._note_tested(look, gpus)
            for gpu, cause in causes.items():
                self._end_untested(gpu, cause, f"a bug in preflight: {error!r}")
            return
        if findings:
            self._note_tested(look, gpus)
        for finding in findings:
            gpu = finding.component
            if finding.status is Status.PASS:
                agent.hold.count_pass(gpu, causes[gpu], "it passed the liveness test")
            elif finding.status is Status.SKIP:
                self._end_untested(gpu, causes[gpu], finding.message)
        if failed := [finding.component for finding in findings if finding.status is Status.FAIL]:
            agent.hold.for_failed_test(failed, self._settings.return_passes)
            self._retry_at = time.monotonic() + self._retry_seconds
            self._retry_seconds = min(2 * self._retry_seconds, LONGEST_RETRY_SECONDS)
        elif findings:
            self._retry_seconds = RETRY_SECONDS
        if findings:
            agent.deliver(make_report(look.facts, look.report.node, findings))
            self._on_end()

    def _note_tested(self, look: Look, gpus: list[str]) -> None:
        lines = self._untested_lines(look)
        self._tested_line |= {gpu: lines[gpu] for gpu in gpus if gpu in lines}
        self._suspects_at = time.monotonic() + SUSPECT_SECONDS

    def _end_untested(self, gpu: str, cause: Cause | None, why: str) -> None:
        how = f"its checks pass, but it had no liveness test: {why}"
        self._agent.hold.count_pass(gpu, cause, how, is_enough=True)


def _is_ready(gpu: str, look: Look) -> bool:
    """Any other failure is a fault in its own right, and needs no hold to keep jobs away."""
    health = known(look.facts.gpu_health)
    vitals = known(health.vitals[gpu]) if health and gpu in health.vitals else None
    is_stuck = (responsive.id, WHOLE_NODE) in look.failures or bool(vitals and vitals.in_reset)
    return gpu not in look.clutter and not is_stuck
