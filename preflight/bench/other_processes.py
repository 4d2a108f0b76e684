"""Notices other processes on the GPUs during a benchmark run, whose figures are then invalid."""

import os
import re
from collections.abc import Sequence

from preflight.bench.outcome import Outcome, unknown
from preflight.bench.worker.boot import own_marker
from preflight.checks.facts import Facts
from preflight.checks.gpu.probe import ProcessOwner
from preflight.checks.gpu.readings import Gpu
from preflight.machine import Machine
from preflight.machine.missing_readings import known
from preflight.model.remedy import Remedy
from preflight.model.report import UNFINISHED, Status
from preflight.model.units import MIB

IGNORED_BYTES = 64 * MIB  # a monitoring daemon or a display server holds less
MAX_ANCESTORS = 32
REMEDY = Remedy("none", "Run it again when nothing else uses the GPUs.")


def running_holders(facts: Facts, gpus: Sequence[Gpu]) -> dict[int, str]:
    """Return the running processes that hold memory on these GPUs, each with one GPU's address."""
    health = known(facts.gpu_health)
    return {
        holder.pid: gpu.address
        for gpu in gpus
        for holder in (health and known(health.holders.get(gpu.address))) or []
        if holder.size > IGNORED_BYTES and holder.owner is not ProcessOwner.DEAD
    }


class OtherProcesses:
    """Tells the processes on some GPUs apart from our own. That needs no root."""

    def __init__(self, machine: Machine, gpus: Sequence[Gpu], before: Facts) -> None:
        self.seen: str | None = None  # the first sign of another process, in words
        self.max_workers: float = len(gpus)  # how many of our processes may use the GPUs now
        self._machine, self._gpus = machine, gpus
        self._earlier = set(running_holders(before, gpus))
        self._ours: set[int] = set()  # remembered, since one that is exiting has lost its parent

    def observe(self, facts: Facts) -> None:
        """Record any process that is not ours, of those on the GPUs when these facts were read."""
        holders = running_holders(facts, self._gpus)
        for pid in sorted(holders.keys() - self._ours):
            is_ours = False if pid in self._earlier else self._is_ours(pid)
            if is_ours:
                self._ours.add(pid)
            elif is_ours is False:
                self.seen = self.seen or f"process {pid} used {holders[pid]}"
            elif len(holders) > self.max_workers:  # hidden processes can only be counted
                self.seen = self.seen or f"{len(holders)} processes used the GPUs"

    def invalidate(self, outcome: Outcome) -> Outcome:
        """Drop the run's figures if another process was seen. Wrong results still count.

        All of them go, since the GPUs share power, links and the host. A hang is then no fault.
        """
        if not self.seen:
            return outcome
        measured = {measurement.check for measurement in outcome.measurements}
        message = f"the result is invalid, since {self.seen} during the run"
        findings = [
            unknown(f.check, message, REMEDY, f.component)
            if f.code == UNFINISHED or (f.status is Status.PASS and f.check in measured)
            else f
            for f in outcome.findings
        ]
        return Outcome(findings, (), outcome.checksums)

    def _is_ours(self, pid: int) -> bool | None:
        """Return whether we started a process, or None if it is hidden or has gone.

        Docker's daemon starts a worker for us, so then only its command line tells.
        """
        if known(self._machine.read(f"/proc/{pid}/status", str)) is None:
            return None
        for _ in range(MAX_ANCESTORS):
            command = known(self._machine.read(f"/proc/{pid}/cmdline", str)) or ""
            if pid == os.getpid() or own_marker() in command:
                return True
            status = known(self._machine.read(f"/proc/{pid}/status", str)) or ""
            if not (parent := re.search(r"^PPid:\s*(\d+)", status, re.M)):
                break
            pid = int(parent[1])
        return False
