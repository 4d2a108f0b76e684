"""Runs the ordinary checks while the benchmarks run, since some faults show only under load.

The findings get `bench.` before the check's id, so that they clear no ordinary check.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from preflight.bench.outcome import passed, skipped
from preflight.checks.runner import Inspector
from preflight.machine.readings import known
from preflight.model.report import Finding, Report, Status

# These checks count only while the GPU is busy: just after the load, a healthy GPU is still hot.
CONDITION_CHECKS = {"gpu.throttling", "gpu.temperature", "pcie.speed", "pcie.width"}
COUNTER_CHECKS = {
    "gpu.ecc",
    "gpu.pcie_replays",
    "xgmi.errors",
    "pcie.aer",
    "host.ecc",
    "rdma.errors",
}
AREAS = {check.partition(".")[0] for check in CONDITION_CHECKS | COUNTER_CHECKS}
BUSY_PCT = 50
POLL_SECONDS = 1.5

Key = tuple[str, str]  # a check id without `bench.`, and a part


class LoadMonitor:
    """Polls the checks during a benchmark run, and keeps the worst finding for each part."""

    def __init__(self, inspector: Inspector, before: Report) -> None:
        self._inspector = inspector
        gpus = {gpu.pci for gpu in before.inventory.gpus} if before.inventory else set()
        self._before = {
            _key(finding): finding
            for finding in before.findings
            if finding.check in COUNTER_CHECKS
            or (finding.check in CONDITION_CHECKS and finding.component in gpus)
        }
        self._worst: dict[Key, Finding] = {}
        self._lock = threading.Lock()

    @contextmanager
    def polling(self) -> Iterator[None]:
        """Poll in a background thread for as long as the block runs."""
        stop = threading.Event()

        def keep_polling() -> None:
            while not stop.wait(POLL_SECONDS):
                self.poll()

        threading.Thread(target=keep_polling, daemon=True).start()
        try:
            yield
        finally:
            stop.set()  # the thread is not joined, so that a starting job does not wait for it

    def poll(self) -> None:
        """Run the checks once, and keep each finding that is the worst so far."""
        with self._lock:
            findings = self._inspector.inspect(AREAS).findings
            for finding in filter(self._is_relevant, findings):
                finding = self._without_old_problems(finding)
                earlier = self._worst.get(_key(finding))
                if earlier is None or finding.status.rank <= earlier.status.rank:
                    self._worst[_key(finding)] = finding

    def findings(self, was_loaded: bool) -> list[Finding]:
        """Return the worst finding of each check and part.

        If no load ran, only problems are returned: a pass without load must not clear a fault.
        """
        unread = {
            (check, part): skipped(f"bench.{check}", "not read while the GPU was busy", part)
            for check, part in self._before
        }
        seen = {key: _as_bench_finding(finding) for key, finding in dict(self._worst).items()}
        return [
            finding
            for finding in (unread | seen).values()
            if was_loaded or finding.status.is_problem
        ]

    def _is_relevant(self, finding: Finding) -> bool:
        if finding.check not in CONDITION_CHECKS:
            return finding.check in COUNTER_CHECKS
        facts = self._inspector.facts
        health = known(facts.gpu_health) if facts else None
        busy_pct = known(health.busy_pct(finding.component)) if health else None
        return (busy_pct or 0) >= BUSY_PCT

    def _without_old_problems(self, finding: Finding) -> Finding:
        """Replace a problem that was there before the load, which the ordinary check reports.

        Otherwise an old error would fail the very benchmark that has to pass to clear it.
        """
        before = self._before.get(_key(finding))
        check = f"bench.{finding.check}"
        if before and finding.event and finding.event == before.event:
            return passed(check, "no new uncorrectable error", finding.component)
        if before and finding.status is before.status is Status.UNKNOWN:
            reason = "unreadable when idle too; see `preflight check`"
            return skipped(check, reason, finding.component)
        return finding


def _key(finding: Finding) -> Key:
    return finding.check.removeprefix("bench."), finding.component


def _as_bench_finding(finding: Finding) -> Finding:
    return finding.model_copy(update={"check": f"bench.{_key(finding)[0]}"})
