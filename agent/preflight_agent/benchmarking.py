"""Decides when the agent benchmarks, and gets out of a job's way."""

import logging
import random
import threading
import time
from collections.abc import Callable
from typing import Protocol

from preflight.model.report import Report, Status
from preflight.model.settings import Settings

# Covers the moment between a job's prolog and anything else showing that it is there.
QUIET_AFTER_JOB_SECONDS = 60
JITTER = 0.1
SETTLING_TRIES = 5
SETTLING_SECONDS = 1.0

log = logging.getLogger(__name__)


class Bench(Protocol):
    """What the benchmarker needs of the agent."""

    def why_busy(self) -> str | None: ...
    def why_claimed(self) -> str | None: ...
    def take_slot(self) -> bool: ...
    def give_back_slot(self) -> None: ...
    def bench(self, cancel: threading.Event) -> Report: ...
    def deliver(self, report: Report) -> None: ...


class Benchmarker:
    """Runs one benchmark at a time, in the background, so that checks go on meanwhile."""

    def __init__(
        self, settings: Settings, agent: Bench, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._settings, self._agent, self._clock = settings, agent, clock
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._cancel = threading.Event()
        # Agents that were all started at one moment do not all begin at once.
        self._due_at = clock() + random.uniform(0, settings.interval)
        self._finished_at = self._job_at = float("-inf")
        self._was_invalid = False
        self._retests = self._retests_passed = 0
        self._last_excuse: str | None = None

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start_if_due(self, retest: bool, retests_passed: int = 0) -> None:
        if self.is_running:
            if claim := self._agent.why_claimed():  # as where no prolog is installed
                log.info("stopping the benchmark: %s", claim)
                self._cancel.set()
            return
        wants_another = retest or self._was_invalid
        if not wants_another or retests_passed > self._retests_passed:  # those do settle something
            self._retests = 0
        self._retests_passed = retests_passed
        # A retest is spaced apart from the run that it confirms, so that the two do not share one
        # passing cause. Retests that settle nothing grow further apart.
        retest_at = self._finished_at + self._settings.retest_spacing * 4 ** min(self._retests, 10)
        if self._clock() < (min(self._due_at, retest_at) if wants_another else self._due_at):
            return
        excuse = self._excuse()
        if excuse and excuse != self._last_excuse:
            log.info("not benchmarking: %s", excuse)
        self._last_excuse = excuse
        if not excuse:
            self._retests += wants_another
            self._thread = threading.Thread(target=self._run_in_slot, daemon=True)
            self._thread.start()

    def run_now(self) -> Report:
        report = self._agent.bench(self._cancel)
        if not self._had_the_node_alone():
            # It may be slow through no fault of the node. A wrong result has no such excuse.
            if wrong := [finding for finding in report.findings if finding.event]:
                parts = {"findings": wrong, "measurements": [], "checksums": []}
                self._agent.deliver(report.model_copy(update=parts))
        else:
            self._finished_at = self._clock()
            spacing = self._settings.bench_interval * random.uniform(1 - JITTER, 1 + JITTER)
            self._due_at = self._finished_at + spacing
            self._was_invalid = report.verdict is Status.UNKNOWN
            self._agent.deliver(report)
        return report

    def make_way(self, timeout: float) -> None:
        """Stop any benchmark, and start none for a while."""
        with self._lock:
            self._job_at = self._clock()
            self._cancel.set()
        if self._thread and self._thread.is_alive():
            self._thread.join(timeout)

    def _had_the_node_alone(self) -> bool:
        """The driver may take a moment to let go of our own worker."""
        for _ in range(SETTLING_TRIES):
            if self._cancel.is_set() or not (busy := self._agent.why_busy()):
                return not self._cancel.is_set()
            self._cancel.wait(SETTLING_SECONDS)
        log.info("dropping the benchmark's figures: %s", busy)
        return False

    def _excuse(self) -> str | None:
        with self._lock:
            if self._clock() - self._job_at < QUIET_AFTER_JOB_SECONDS:
                return "a job has just started"
            self._cancel.clear()  # from here on, a prolog cancels the run even before it starts
        if busy := self._agent.why_busy():
            return busy
        return None if self._agent.take_slot() else "the server has not given leave"

    def _run_in_slot(self) -> None:
        try:
            self.run_now()
        finally:
            self._agent.give_back_slot()
