"""Counts the runs of each benchmark that hang or crash.

One such run proves nothing about a node. Several in a row, while its peers finish, mean that a job
would hang there too.
"""

from collections.abc import Iterable, Mapping

from preflight.model.base_record import Record
from preflight.model.benchmarks import BENCHMARKS
from preflight.model.report import UNFINISHED, WHOLE_NODE, Finding, Inventory, Report, Status
from preflight.policy.latched_faults import skipped_on_gpus
from preflight.policy.part_tracking import device_names, list_devices

RUNS_TO_BLOCK = 3
MIN_PEERS = 2

_BENCHMARK_CHECKS = frozenset(spec.check for spec in BENCHMARKS.values())


class BenchmarkAttempts(Record):
    """How the latest runs of one benchmark on one node have ended."""

    finished_at: float | None = None  # when a run last finished
    unfinished: int = 0  # how many runs in a row have hung or crashed since then
    since: float = 0  # when the first of those was reported
    finding: Finding | None = None  # from the last of those
    is_fault: bool = False  # its peers finish the benchmark, so the node is at fault

    @property
    def is_in_doubt(self) -> bool:
        """Whether it has hung often enough to block, but its peers have not yet confirmed that."""
        return self.unfinished >= RUNS_TO_BLOCK and not self.is_fault


AttemptsByCheck = Mapping[str, BenchmarkAttempts]


def count_unfinished(
    attempts: AttemptsByCheck, report: Report, current: set[str], now: float, has_measured: bool
) -> dict[str, BenchmarkAttempts]:
    """Count the benchmarks in a report that hung or crashed.

    `current` names the checks and metrics for which this is the node's newest report.
    """
    # A sender that gives no code may only lack PyTorch, unless the node has run benchmarks before.
    codes = (UNFINISHED, None) if has_measured else (UNFINISHED,)
    checks, updated = _BENCHMARK_CHECKS & current, dict(attempts)
    for finding in report.findings:
        if finding.status is Status.UNKNOWN and finding.check in checks and finding.code in codes:
            before = attempts.get(finding.check, BenchmarkAttempts())
            updated[finding.check] = before.with_changes(
                unfinished=before.unfinished + 1,
                since=before.since if before.unfinished else now,
                finding=finding,
            )
    return updated


def reset_finished(
    attempts: AttemptsByCheck,
    report: Report,
    current: set[str],
    now: float,
    ran_on_cpus: set[str],
    inventory: Inventory | None,
) -> dict[str, BenchmarkAttempts]:
    """Reset the count of each benchmark that has now finished on the part where it hung."""
    findings = [f for f in report.findings if f.check in _BENCHMARK_CHECKS and f.check in current]
    ran = {(f.check, f.component) for f in findings if f.status is Status.PASS}
    ran |= {(m.check, m.component) for m in report.measurements if m.metric in current}
    finished = _BENCHMARK_CHECKS & {check for check, _ in ran} - ran_on_cpus
    finished -= {finding.check for finding in findings if finding.status is Status.UNKNOWN}
    finished -= skipped_on_gpus(report, inventory)

    def skipped_hung_part(check: str) -> bool:
        hang = attempts.get(check, BenchmarkAttempts()).finding
        part = hang.component if hang else WHOLE_NODE
        is_fitted = any(part in device_names(device) for device in list_devices(inventory))
        return is_fitted and ran.isdisjoint({(check, part), (check, WHOLE_NODE)})

    reset = (check for check in finished if not skipped_hung_part(check))
    return {**attempts, **dict.fromkeys(reset, BenchmarkAttempts(finished_at=now))}


def confirm_by_peers(
    own: AttemptsByCheck, peers: Iterable[AttemptsByCheck]
) -> dict[str, BenchmarkAttempts]:
    """Mark a repeated hang as a fault if peers with the same hardware and software finish."""
    peers = list(peers)

    def peers_finish(check: str, since: float) -> bool:
        tried = [peer[check] for peer in peers if check in peer]
        finish_times = [attempts.finished_at or 0 for attempts in tried if not attempts.unfinished]
        hanging = len(tried) - len(finish_times)
        # Where several peers hang, older results may predate a cause that all the nodes share.
        finished_since = sum(time >= since for time in finish_times)
        return len(finish_times) >= MIN_PEERS and hanging < max(finished_since, MIN_PEERS)

    confirmed = {
        check: attempts.with_changes(is_fault=True)
        for check, attempts in own.items()
        if attempts.is_in_doubt and peers_finish(check, attempts.since)
    }
    return {**own, **confirmed}
