"""Runs the ordinary checks while the benchmarks do, since idle health proves little.

Their findings go under `bench.` and the check's own id, so that they clear no ordinary check.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from preflight.bench.outcome import passed, skipped
from preflight.checks.runner import Inspector
from preflight.machine.readings import known
from preflight.model.report import Finding, Report, Status

# These mean something only while the GPU is busy: just after the load, a sound one is hot.
CONDITIONS = {"gpu.throttling", "gpu.temperature", "pcie.speed", "pcie.width"}
COUNTERS = {"gpu.ecc", "gpu.pcie_replays", "xgmi.errors", "pcie.aer", "host.ecc", "rdma.errors"}
AREAS = {check.partition(".")[0] for check in CONDITIONS | COUNTERS}
BUSY_PCT = 50
PAUSE_SECONDS = 1.5

Key = tuple[str, str]


class LoadWatch:
    def __init__(self, inspector: Inspector, before: Report) -> None:
        self._inspector = inspector
        gpus = {gpu.pci for gpu in before.inventory.gpus} if before.inventory else set()
        self._before = {
            _key(f): f
            for f in before.findings
            if f.check in COUNTERS or (f.check in CONDITIONS and f.component in gpus)
        }
        self._worst: dict[Key, Finding] = {}
        self._lock = threading.Lock()

    @contextmanager
    def watching(self) -> Iterator[None]:
        over = threading.Event()

        def keep_reading() -> None:
            while not over.wait(PAUSE_SECONDS):
                self.read()

        threading.Thread(target=keep_reading, daemon=True).start()
        try:
            yield
        finally:
            over.set()  # not joined: a job that is starting must not wait for a reading

    def read(self) -> None:
        with self._lock:
            findings = self._inspector.inspect(AREAS).findings
            for finding in filter(self._counts, findings):
                finding = self._as_news(finding)
                earlier = self._worst.get(_key(finding))
                if earlier is None or finding.status.rank <= earlier.status.rank:
                    self._worst[_key(finding)] = finding

    def findings(self, was_loaded: bool) -> list[Finding]:
        """The worst that was seen of each part. With no load there is no pass to clear a fault."""
        unloaded = {
            key: skipped(f"bench.{key[0]}", "not read while the GPU was busy", key[1])
            for key in self._before
        }
        seen = {key: _renamed(finding) for key, finding in dict(self._worst).items()}
        return [f for f in (unloaded | seen).values() if was_loaded or f.status.is_problem]

    def _counts(self, finding: Finding) -> bool:
        if finding.check not in CONDITIONS:
            return finding.check in COUNTERS
        health = known(self._inspector.facts.gpu_health) if self._inspector.facts else None
        return bool(health and (known(health.busy_pct(finding.component)) or 0) >= BUSY_PCT)

    def _as_news(self, finding: Finding) -> Finding:
        """What the load did not bring about is the ordinary check's to tell.

        Told here too, an old error would fail the very test that is to release it.
        """
        before, check = self._before.get(_key(finding)), f"bench.{finding.check}"
        if before and finding.event and finding.event == before.event:
            return passed(check, "no new uncorrectable error", finding.component)
        if before and finding.status is before.status is Status.UNKNOWN:
            why = "unreadable without load too: see `preflight check`"
            return skipped(check, why, finding.component)
        return finding


def _key(finding: Finding) -> Key:
    return finding.check.removeprefix("bench."), finding.component


def _renamed(finding: Finding) -> Finding:
    return finding.model_copy(update={"check": f"bench.{_key(finding)[0]}"})
