"""Ends a hold: once the memory is back, it tests the GPUs, or says why it cannot."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from typing import Protocol

from preflight.bench.liveness import try_gpus
from preflight.checks.gpu import responsive
from preflight.model import WHOLE_NODE, Report, Status
from preflight.probes.gpu_processes import Owner
from preflight.readings import known
from preflight.reporting import make_report
from preflight.settings import Settings
from preflight_agent.hold import Cause, Hold
from preflight_agent.looks import Look, Lookout
from preflight_agent.vram import held_by

RETRY_SECONDS = 60.0  # doubled with each failure
LONGEST_RETRY_SECONDS = 1800.0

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

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def advance(self, look: Look) -> None:
        agent = self._agent
        if self.is_running or not agent.hold.causes or not agent.hold.may_end:
            return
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
        if excuse or not ready.keys() & present or time.monotonic() < self._retry_at:
            return
        self._cancel.clear()  # from here on, a prolog cancels the test even before it starts
        free = agent.free_gpus(look)
        if testable := {gpu: cause for gpu, cause in ready.items() if gpu in free}:
            self._thread = threading.Thread(target=self._test, args=(look, testable), daemon=True)
            self._thread.start()

    def make_way(self, timeout: float) -> None:
        self._cancel.set()
        if self._thread and self._thread.is_alive():
            self._thread.join(timeout)

    def _test(self, look: Look, causes: Mapping[str, Cause]) -> None:
        agent, gpus = self._agent, sorted(causes)
        try:
            with agent.lookout.leftovers.working_on(gpus):
                findings = try_gpus(look.facts, gpus, self._settings.bench_python, self._cancel)
        except Exception as error:
            log.exception("the liveness test could not run")
            for gpu, cause in causes.items():
                self._end_untested(gpu, cause, f"a bug in preflight: {error!r}")
            return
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

    def _end_untested(self, gpu: str, cause: Cause, why: str) -> None:
        how = f"its checks pass, but it had no liveness test: {why}"
        self._agent.hold.count_pass(gpu, cause, how, is_enough=True)


def _is_ready(gpu: str, look: Look) -> bool:
    """Any other failure is a fault in its own right, and needs no hold to keep jobs away."""
    health = known(look.facts.gpu_health)
    vitals = known(health.vitals[gpu]) if health and gpu in health.vitals else None
    is_stuck = (responsive.id, WHOLE_NODE) in look.failures or bool(vitals and vitals.in_reset)
    return gpu not in look.clutter and not is_stuck
