"""Finds VRAM that no job owns, and tells it from what our own benchmark worker left behind."""

import math
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from preflight.checks.base import Check, Node, run_check
from preflight.checks.facts import Facts
from preflight.checks.gpu.memory_checks import processes, vram_leak
from preflight.checks.gpu.probe import ProcessOwner, VramHolder
from preflight.machine.missing_readings import known
from preflight.model.profile import Profile
from preflight.model.report import Finding, Report, Status
from preflight.model.units import GIB, MIB, gib

TOLERANCE_BYTES = 256 * MIB
RECENT_SECONDS = 30
FLAGGED = (Status.FAIL, Status.WARN)
STRAY_OWNERS = (ProcessOwner.STRAY, ProcessOwner.OURS)


@dataclass(frozen=True)
class Leak:
    """VRAM on one GPU that is in a job's way."""

    size: int  # bytes
    pid: int | None  # the process that holds it, if there is one

    def __str__(self) -> str:
        if self.pid:
            return f"{gib(self.size)} of VRAM held by pid {self.pid}, which is in no running job"
        return f"{gib(self.size)} of VRAM with no owner"


class WorkerVram:
    """Tracks the VRAM that our own worker holds or has not freed, which is no fault of the node."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._max_bytes: dict[str, float] = {}  # by GPU, the most that may be the worker's
        self._ended_at = -math.inf

    @property
    def is_recent(self) -> bool:
        """Whether the worker is running, or ended so recently that its VRAM may yet be freed."""
        return time.monotonic() - self._ended_at < RECENT_SECONDS

    @contextmanager
    def using(self, gpus: Collection[str]) -> Iterator[None]:
        """Mark `gpus` as used by our worker while the block runs."""
        with self._lock:
            self._max_bytes = self._max_bytes | dict.fromkeys(gpus, math.inf)
            self._ended_at = math.inf
        try:
            yield
        finally:
            self._ended_at = time.monotonic()

    def gpus_still_held(self, facts: Facts, profile: Profile, read_at: float) -> frozenset[str]:
        """Return the GPUs on which all VRAM outside jobs is our worker's.

        The worker's share only ever shrinks, so that a job's later leak is not mistaken for it.
        """
        if not self._max_bytes:
            return frozenset()
        used, threshold = _bytes_outside_jobs(facts), _threshold_bytes(profile)
        with self._lock:
            if read_at > self._ended_at:
                shrunk = {gpu: min(n, used.get(gpu, n)) for gpu, n in self._max_bytes.items()}
                self._max_bytes = {gpu: limit for gpu, limit in shrunk.items() if limit > threshold}
            limits = self._max_bytes
        return frozenset(
            gpu for gpu in limits if threshold < used.get(gpu, 0) <= limits[gpu] + TOLERANCE_BYTES
        )


def find_leaks(facts: Facts, profile: Profile) -> dict[str, Leak]:
    """Return the leaks by GPU, using the checks' thresholds. A disabled check finds none."""
    threshold = _threshold_bytes(profile)
    suspects = {gpu: size for gpu, size in _bytes_outside_jobs(facts).items() if size > threshold}
    if not suspects:
        return {}
    # Given no earlier facts, the check makes no allowance for a job that has just ended.
    findings = run_check(vram_leak, Node(facts, profile)) if _may_block(vram_leak, profile) else []
    flagged = [finding.component for finding in findings if finding.status in FLAGGED]
    leaks = {gpu: Leak(suspects.get(gpu, 0), None) for gpu in flagged}
    strays = vram_held_by(lambda holder: holder.owner in STRAY_OWNERS, facts, profile)
    return leaks | {gpu: Leak(suspects[gpu], strays[gpu].pid) for gpu in strays if gpu in suspects}


def vram_held_by(
    matches: Callable[[VramHolder], bool], facts: Facts, profile: Profile
) -> dict[str, Leak]:
    """Return, by GPU, what the matching processes hold together, if that could harm a job."""
    health = known(facts.gpu_health)
    if not (health and _may_block(processes, profile)):
        return {}
    leaks = {}
    for gpu in health.holders:
        holders = list(filter(matches, vram_holders(facts, gpu)))
        size = sum(holder.size for holder in holders)
        if holders and size > _threshold_bytes(profile):
            leaks[gpu] = Leak(size, max(holders, key=lambda holder: holder.size).pid)
    return leaks


def vram_holders(facts: Facts, gpu: str) -> list[VramHolder]:
    """Return the processes that are known to hold VRAM on a GPU."""
    health = known(facts.gpu_health)
    return (known(health.holders.get(gpu, [])) or []) if health else []


def downgrade_worker_leaks(
    report: Report, worker_gpus: Collection[str], has_other_strays: bool
) -> Report:
    """Return the report with the findings about our own worker's VRAM turned into warnings."""

    def downgrade(finding: Finding) -> Finding:
        is_our_leak = finding.check == vram_leak.id and finding.component in worker_gpus
        is_our_stray = finding.check == processes.id and not has_other_strays
        if finding.status not in FLAGGED or not (is_our_leak or is_our_stray):
            return finding
        message = f"left by Preflight's own benchmark: {finding.message}"
        return finding.with_changes(status=Status.WARN, message=message)

    return report.with_changes(findings=list(map(downgrade, report.findings)))


def _bytes_outside_jobs(facts: Facts) -> dict[str, int]:
    """Return, by GPU, the VRAM in use less what jobs hold. An unknown owner counts as a job."""
    health, sizes = known(facts.gpu_health), {}
    for gpu, reading in health.vitals.items() if health else ():
        if (vitals := known(reading)) and (used := known(vitals.vram_used)) is not None:
            holders = vram_holders(facts, gpu)
            in_jobs = sum(h.size for h in holders if known(h.owner) in (ProcessOwner.JOB, None))
            sizes[gpu] = used - in_jobs
    return sizes


def _threshold_bytes(profile: Profile) -> float:
    return vram_leak.thresholds_for(profile)["idle_gib"] * GIB


def _may_block(check: Check, profile: Profile) -> bool:
    """Return False if the profile turns a check off or down to a warning."""
    return profile.severity_for(check.id) not in ("off", "warn")
