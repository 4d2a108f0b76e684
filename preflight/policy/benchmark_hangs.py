"""Counts the runs of each benchmark that hang or crash.

One such run says nothing of a node. Several in a row, while its peers finish, mean that a job would
hang there too.
"""

from collections.abc import Iterable, Mapping

from preflight.model.benchmarks import BENCHMARKS
from preflight.model.report import (
    UNFINISHED,
    WHOLE_NODE,
    Finding,
    Inventory,
    Record,
    Report,
    Status,
)
from preflight.policy.part_tracking import devices_in, names_of

RUNS_TO_BLOCK = 3
MIN_PEERS = 2

_CHECKS = frozenset(spec.check for spec in BENCHMARKS.values())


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


def count_unfinished(
    old: ByCheck, report: Report, news: set[str], now: float, has_measured: bool
) -> dict[str, Attempts]:
    """Add the benchmarks that did not finish. `news` has the checks on which it is current."""
    # A sender that gives no code may lack PyTorch, unless this node has run benchmarks before.
    codes, new = (UNFINISHED, None) if has_measured else (UNFINISHED,), dict(old)
    for finding in report.findings:
        check = finding.check
        if finding.status is Status.UNKNOWN and check in _CHECKS & news and finding.code in codes:
            before = old.get(check, Attempts())
            since = before.since if before.unfinished else now
            new[check] = before.but(unfinished=before.unfinished + 1, since=since, finding=finding)
    return new


def note_finished(
    old: ByCheck,
    report: Report,
    news: set[str],
    now: float,
    on_cpus: set[str],
    has: Inventory | None,
) -> dict[str, Attempts]:
    """End the count of each benchmark that has finished, on the part where it did not."""
    findings = [f for f in report.findings if f.check in _CHECKS and f.check in news]
    ran = {(f.check, f.component) for f in findings if f.status is Status.PASS}
    ran |= {(m.check, m.component) for m in report.measurements if m.metric in news}
    finished = _CHECKS & {check for check, _ in ran} - on_cpus
    finished -= {finding.check for finding in findings if finding.status is Status.UNKNOWN}

    def has_skipped_its_part(check: str) -> bool:
        part = hung.component if (hung := old.get(check, Attempts()).finding) else WHOLE_NODE
        is_fitted = any(part in names_of(device) for device in devices_in(has))
        return is_fitted and ran.isdisjoint({(check, part), (check, WHOLE_NODE)})

    return {**old} | {c: Attempts(finished_at=now) for c in finished if not has_skipped_its_part(c)}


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
