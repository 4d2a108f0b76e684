"""GPU memory that no job owns, and which of it our own worker left behind."""

import math
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from preflight.checks.base import Check, Node, run_check
from preflight.checks.facts import Facts
from preflight.checks.gpu.common import gib
from preflight.checks.gpu.memory import processes, vram_leak
from preflight.checks.gpu.processes import Holder, Owner
from preflight.machine.readings import known
from preflight.model.profile import Profile
from preflight.model.report import Finding, Report, Status
from preflight.model.units import GIB, MIB

SLACK_BYTES = 256 * MIB
RECENT_SECONDS = 30


@dataclass(frozen=True)
class Clutter:
    """What stands in a job's way on one GPU."""

    size: int
    stray: int | None  # the process that holds it, if there is one

    def __str__(self) -> str:
        whose = (
            f"held by pid {self.stray}, which is in no running job"
            if self.stray
            else "with no owner"
        )
        return f"{gib(self.size)} of VRAM {whose}"


def clutter_in(facts: Facts, profile: Profile) -> dict[str, Clutter]:
    """By GPU. It goes by the checks' own thresholds, and is silent where they are turned off."""
    large = _large_bytes(profile)
    suspects = {gpu: size for gpu, size in _not_of_jobs(facts).items() if size > large}
    if not suspects:
        return {}
    # With no earlier facts, the check does not make allowance for a job that has just ended.
    judged = run_check(vram_leak, Node(facts, profile)) if _is_on(vram_leak, profile) else []
    found = {f.component: Clutter(suspects.get(f.component, 0), None) for f in judged if _is_bad(f)}
    strays = held_by(lambda holder: holder.owner in (Owner.STRAY, Owner.OURS), facts, profile)
    return found | {g: Clutter(suspects[g], strays[g].stray) for g in strays if g in suspects}


def held_by(
    is_counted: Callable[[Holder], bool], facts: Facts, profile: Profile
) -> dict[str, Clutter]:
    """By GPU, what some processes hold together, where that is enough to harm a job."""
    health, found = known(facts.gpu_health), {}
    for gpu in health.holders if health and _is_on(processes, profile) else ():
        holders = list(filter(is_counted, holders_of(facts, gpu)))
        if holders and (size := sum(h.size for h in holders)) > _large_bytes(profile):
            found[gpu] = Clutter(size, max(holders, key=lambda holder: holder.size).pid)
    return found


def holders_of(facts: Facts, gpu: str) -> list[Holder]:
    health = known(facts.gpu_health)
    return (known(health.holders.get(gpu, [])) if health else None) or []


class Leftovers:
    """Memory that our worker holds, or did and has not given back, is never the node's fault."""

    def __init__(self, profile: Profile) -> None:
        self.profile, self._lock = profile, threading.Lock()
        self._most: dict[str, float] = {}  # by GPU, how much may be ours
        self._ended_at = -math.inf

    @property
    def are_recent(self) -> bool:
        return time.monotonic() - self._ended_at < RECENT_SECONDS

    @contextmanager
    def working_on(self, gpus: Collection[str]) -> Iterator[None]:
        with self._lock:
            self._most, self._ended_at = self._most | dict.fromkeys(gpus, math.inf), math.inf
        try:
            yield
        finally:
            self._ended_at = time.monotonic()

    def gpus_in(self, facts: Facts, read_at: float) -> frozenset[str]:
        """Those on which all that no job owns is ours. Our share only ever shrinks, so a job's
        later leak is not taken for it.
        """
        if not self._most:
            return frozenset()
        sizes, large = _not_of_jobs(facts), _large_bytes(self.profile)
        with self._lock:
            if read_at > self._ended_at:
                least = {g: min(most, sizes.get(g, most)) for g, most in self._most.items()}
                self._most = {gpu: most for gpu, most in least.items() if most > large}
            most = self._most
        return frozenset(g for g in most if large < sizes.get(g, 0) <= most[g] + SLACK_BYTES)


def excusing(report: Report, ours: Collection[str], has_other_strays: bool) -> Report:
    def excused(finding: Finding) -> Finding:
        is_our_leak = finding.check == vram_leak.id and finding.component in ours
        is_our_stray = finding.check == processes.id and not has_other_strays
        if not (_is_bad(finding) and (is_our_leak or is_our_stray)):
            return finding
        message = f"left by preflight's own benchmark: {finding.message}"
        return finding.model_copy(update={"status": Status.WARN, "message": message})

    return report.model_copy(update={"findings": list(map(excused, report.findings))})


def _not_of_jobs(facts: Facts) -> dict[str, int]:
    """Bytes in use by GPU, less what jobs hold. A process that cannot be placed may be a job's."""
    health, sizes = known(facts.gpu_health), {}
    for gpu, reading in health.vitals.items() if health else ():
        if (vitals := known(reading)) and (used := known(vitals.vram_used)) is not None:
            holders = holders_of(facts, gpu)
            sizes[gpu] = used - sum(h.size for h in holders if known(h.owner) in (Owner.JOB, None))
    return sizes


def _large_bytes(profile: Profile) -> float:
    return vram_leak.thresholds_under(profile)["idle_gib"] * GIB


def _is_on(check: Check, profile: Profile) -> bool:
    """A site that has turned it down to advice wants no node kept from a job for it."""
    return profile.severity_of(check.id) not in ("off", "warn")


def _is_bad(finding: Finding) -> bool:
    return finding.status in (Status.FAIL, Status.WARN)
