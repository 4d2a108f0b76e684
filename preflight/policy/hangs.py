"""Counts the runs of each benchmark that hang or crash.

One such run says nothing of a node. Several in a row, while its peers finish, mean that a job would
hang there too.
"""

from collections.abc import Iterable, Mapping

from preflight.bench.levels import BENCHMARKS
from preflight.model import UNFINISHED, Finding, Record, Report, Status

RUNS_TO_BLOCK = 3
MIN_PEERS = 2

_CHECKS = frozenset(f"bench.{name}" for name in BENCHMARKS)


class Attempts(Record):
    """How one benchmark has ended on one node."""

    finished_at: float | None = None
    unfinished: int = 0  # runs in a row since then
    since: float = 0  # the first of those
    finding: Finding | None = None  # the last of those
    is_fault: bool = False  # its peers have shown that the node is at fault

    @property
    def is_in_doubt(self) -> bool:
        return self.unfinished >= RUNS_TO_BLOCK and not self.is_fault


ByCheck = Mapping[str, Attempts]


def count_attempts(
    old: ByCheck, report: Report, news: set[str], now: float, has_measured: bool, may_clear: bool
) -> dict[str, Attempts]:
    """Add the benchmarks in a report. `news` has the checks and metrics on which it is current."""
    findings = [f for f in report.findings if f.check in _CHECKS and f.check in news]
    finished = {f.check for f in findings if f.status is Status.PASS}
    finished |= _CHECKS & {each.check for each in report.measurements if each.metric in news}
    unknown = [finding for finding in findings if finding.status is Status.UNKNOWN]
    finished -= {finding.check for finding in unknown}
    # A sender that gives no code may lack PyTorch, unless this node has run benchmarks before.
    codes = (UNFINISHED, None) if has_measured else (UNFINISHED,)
    new = {check: Attempts(finished_at=now) for check in finished if may_clear}
    for finding in (each for each in unknown if each.code in codes):
        before = old.get(finding.check, Attempts())
        since = before.since if before.unfinished else now
        new[finding.check] = before.but(
            unfinished=before.unfinished + 1, since=since, finding=finding
        )
    return {**old, **new}


def confirm_by_peers(own: ByCheck, peers: Iterable[ByCheck]) -> dict[str, Attempts]:
    """Mark as faults the benchmarks that peers with the same hardware and software do finish."""
    peers = list(peers)

    def is_fault(check: str, since: float) -> bool:
        theirs = [peer[check] for peer in peers if check in peer]
        finished = [each.finished_at or 0 for each in theirs if not each.unfinished]
        # Where several hang, older results may predate a cause that all of them share.
        recent = sum(time >= since for time in finished)
        return len(finished) >= MIN_PEERS and len(theirs) - len(finished) < max(recent, MIN_PEERS)

    return {
        check: each.but(is_fault=True) if each.is_in_doubt and is_fault(check, each.since) else each
        for check, each in own.items()
    }
