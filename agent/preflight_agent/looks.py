"""The agent's looks at its node: a report, and what the gate needs to know besides."""

import time
from dataclasses import dataclass, replace
from functools import cached_property

from preflight.checks.gpu.probe import GpuHealth, probe_gpu_health
from preflight.checks.gpu.vendors import vendor_of
from preflight.facts import Facts
from preflight.inspection import Inspector
from preflight.machine import Memory, open_machine
from preflight.model import Finding, Report, Status
from preflight.policy.events import Part
from preflight.probes.gpu import Gpu
from preflight.profile import Profile
from preflight.readings import Reading, known, need
from preflight_agent.vram import Clutter, Leftovers, clutter_in, excusing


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
