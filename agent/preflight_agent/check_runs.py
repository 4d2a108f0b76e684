"""The agent's looks at its node: a report, and what the gate needs to know besides."""

import math
import random
import threading
import time
from collections import deque
from dataclasses import dataclass, replace
from functools import cached_property

from preflight.checks.facts import Facts
from preflight.checks.gpu.probe import GpuHealth, probe_gpu_health
from preflight.checks.gpu.readings import Gpu
from preflight.checks.gpu.vendors import vendor_of
from preflight.checks.runner import Inspector
from preflight.machine import Memory, open_machine
from preflight.machine.readings import Reading, known, need
from preflight.model.profile import Profile
from preflight.model.report import Finding, Report, Status
from preflight.policy.latched_faults import Part
from preflight_agent.leaked_vram import Clutter, Leftovers, clutter_in, excusing


@dataclass(frozen=True)
class Look:
    report: Report
    facts: Facts
    clutter: dict[str, Clutter]  # by GPU, without our own
    ours: frozenset[str]  # the GPUs on which our worker still holds memory

    @cached_property
    def failures(self) -> dict[Part, Finding]:
        fail = Status.FAIL
        return {(f.check, f.component): f for f in self.report.findings if f.status is fail}

    @property
    def gpus(self) -> list[Gpu]:
        gpus = known(self.facts.gpus)
        return gpus.devices if gpus else []

    @property
    def reads_vram_by_library(self) -> bool:
        """Whether VRAM use comes from a vendor's library, which a recheck does not run."""
        return any(vendor_of(gpu).reads_vram_by_library for gpu in self.gpus)

    def without(self, failures: set[Part]) -> "Look":
        kept = [f for f in self.report.findings if (f.check, f.component) not in failures]
        return replace(self, report=self.report.model_copy(update={"findings": kept}))


class Lookout:
    def __init__(self, inspector: Inspector) -> None:
        self.inspector, self.leftovers = inspector, Leftovers(inspector.profile)
        self.last_pass: Look | None = None
        # When the vendor's library was last asked, and what was read then.
        self._library_health: tuple[float, Reading[GpuHealth]] | None = None
        # Apart from the passes', which would find the library busy and call that unknown.
        self._memory = Memory(watch=inspector.memory.watch)

    def go_by(self, profile: Profile) -> None:
        self.inspector.profile = self.leftovers.profile = profile

    def full_pass(self) -> Look:
        began = time.monotonic()
        report = self.inspector.inspect()
        facts = self.inspector.facts
        assert facts
        self._library_health = began, facts.gpu_health
        self.last_pass = self._look(report, facts, began)
        return self.last_pass

    def recheck(self, with_library: bool = False) -> Look:
        """Rechecks the node. Runs no command unless `with_library` is set and VRAM needs one."""
        began = time.monotonic()
        report = self.inspector.recheck()
        facts = self.inspector.latest_facts
        assert facts
        if self._library_health and self.last_pass and self.last_pass.reads_vram_by_library:
            if with_library:
                machine = open_machine(self.inspector.root, self._memory)
                self._library_health = (
                    began,
                    probe_gpu_health(machine, need(self.last_pass.facts.gpus)),
                )
            began, health = self._library_health
            facts = replace(facts, gpu_health=health)
        return self._look(report, facts, began)

    def _look(self, report: Report, facts: Facts, read_at: float) -> Look:
        found = clutter_in(facts, self.inspector.profile)
        if ours := self.leftovers.gpus_in(facts, read_at):
            found = {gpu: clutter for gpu, clutter in found.items() if gpu not in ours}
            report = excusing(report, ours, any(clutter.stray for clutter in found.values()))
        return Look(report, facts, found, ours)


# MERGED: When the agent's next pass is due.


HURRIED_SECONDS = 4.0
# The last of these looks comes after the server's debounce, 10 s by default, has run out.
AFTER_FAILURE_SECONDS = 13.0
WHILE_HELD_SECONDS = 120.0
HURRIED_PER_HOUR = 200  # a boot's grace takes 150; a part that flaps must not take more
JOBS_DELAY_SECONDS = 2.0
JOBS_SPACING_SECONDS = 20.0
# In intervals. Agents that were all started at one moment must not report at one moment for ever.
FIRST_PAUSE, LATER_PAUSES = (0.5, 1.0), (0.9, 1.1)


class Pace:
    def __init__(self, interval: float) -> None:
        self._interval, self._changed = interval, threading.Condition()
        self._hurried: deque[float] = deque(maxlen=HURRIED_PER_HOUR)
        self._hurry_until = self._told_jobs_at = -math.inf
        self._asked_for = self._jobs_due = math.inf
        self._pause = interval * random.uniform(*FIRST_PAUSE)

    def hurry(self, seconds: float) -> None:
        """Passes come close together for this long."""
        with self._changed:
            self._hurry_until = max(self._hurry_until, time.monotonic() + seconds)
            self._changed.notify()

    def look_now(self) -> None:
        with self._changed:
            self._asked_for = -math.inf
            self._changed.notify()

    def tell_of_jobs(self) -> None:
        """Soon, but an array job's many hooks share one report."""
        with self._changed:
            if self._jobs_due == math.inf:
                soon = time.monotonic() + JOBS_DELAY_SECONDS
                self._jobs_due = max(soon, self._told_jobs_at + JOBS_SPACING_SECONDS)
                self._changed.notify()

    def wait(self) -> None:
        """From the end of one pass until the next is due."""
        began = time.monotonic()
        with self._changed:
            while (left := self._due(began) - time.monotonic()) > 0:
                self._changed.wait(left)
            now = time.monotonic()
            if self._is_hurried(began):
                self._hurried.append(now)
            else:
                self._pause = self._interval * random.uniform(*LATER_PAUSES)
            if self._jobs_due < math.inf:
                self._told_jobs_at = now
            self._asked_for = self._jobs_due = math.inf

    def _due(self, began: float) -> float:
        pause = min(self._interval, HURRIED_SECONDS) if self._is_hurried(began) else self._pause
        return min(began + pause, self._asked_for, self._jobs_due)

    def _is_hurried(self, now: float) -> bool:
        is_spent = len(self._hurried) == self._hurried.maxlen and now - self._hurried[0] < 3600
        return now < self._hurry_until and not is_spent
