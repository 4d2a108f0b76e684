"""The result of a benchmark, whichever engine ran it, and constructors for its findings."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from preflight.checks.facts import Facts
from preflight.model.base_record import MAX_TEXT, clip
from preflight.model.remedy import Remedy, action_rank
from preflight.model.report import (
    INCONCLUSIVE,
    UNFINISHED,
    WHOLE_NODE,
    Checksum,
    Finding,
    Measurement,
    Status,
)
from preflight.policy.latched_faults import WORK_SEPARATOR

RUN_CHECKS = Remedy("inspect", "Run `preflight check`.")
REBOOT_AND_RETEST = Remedy(
    "reboot",
    "Save the kernel log, reboot, and run `preflight bench`. If it recurs, contact the vendor.",
)
RUN_DIAGNOSTICS = Remedy(
    "inspect", "This node corrupts data. Keep it out of service and run the vendor's diagnostics."
)


@dataclass(frozen=True)
class Outcome:
    """The findings, measurements and checksums of one or more benchmarks."""

    findings: Sequence[Finding] = ()
    measurements: Sequence[Measurement] = ()
    checksums: Sequence[Checksum] = ()


def combine(outcomes: Iterable[Outcome]) -> Outcome:
    """Join several outcomes into one, in order."""
    outcomes = list(outcomes)
    return Outcome(
        [finding for outcome in outcomes for finding in outcome.findings],
        [measurement for outcome in outcomes for measurement in outcome.measurements],
        [checksum for outcome in outcomes for checksum in outcome.checksums],
    )


def merge_findings_by_part(outcome: Outcome) -> Outcome:
    """Merge the findings about each part of one benchmark: the worst, with all their messages."""
    by_part = defaultdict(list)
    for finding in outcome.findings:
        by_part[finding.component].append(finding)
    merged = []
    for findings in by_part.values():
        findings.sort(key=lambda finding: (finding.status.rank, action_rank(finding.action)))
        message = clip("; ".join(finding.message for finding in findings), MAX_TEXT)
        merged.append(findings[0].with_changes(message=message))
    return replace(outcome, findings=merged)


def passed(check: str, message: str, component: str = WHOLE_NODE) -> Finding:
    """Report a benchmark that ran and gave a valid result."""
    return _finding(check, Status.PASS, message, component)


def skipped(check: str, message: str, component: str = WHOLE_NODE) -> Finding:
    """Report a benchmark that does not apply here."""
    return _finding(check, Status.SKIP, message, component)


def unknown(check: str, message: str, remedy: Remedy, component: str = WHOLE_NODE) -> Finding:
    """Report a run with no result through no fault of the node, as when it could not start."""
    return _finding(check, Status.UNKNOWN, message, component, remedy, code=INCONCLUSIVE)


def unfinished(check: str, message: str, remedy: Remedy) -> Finding:
    """Report a run that hung or crashed. It says nothing about speed, so it is never `slow`."""
    return unknown(check, message, remedy).with_changes(code=UNFINISHED)


def corrupted(
    check: str, message: str, facts: Facts, component: str = WHOLE_NODE, work: Iterable[str] = ()
) -> Finding:
    """Report wrong results. They latch as an event, since the next run may well come out right.

    `work` names the computations that a later run must get right to clear the fault.
    """
    event = WORK_SEPARATOR.join([f"{facts.identity.boot_id}:{facts.sequence}", *work])
    return _finding(check, Status.FAIL, message, component, RUN_DIAGNOSTICS, event=event)


def failed(check: str, message: str, remedy: Remedy, component: str) -> Finding:
    """Report a part that does not work."""
    return _finding(check, Status.FAIL, message, component, remedy)


def _finding(
    check: str,
    status: Status,
    message: str,
    component: str,
    remedy: Remedy | None = None,
    **fields: str,
) -> Finding:
    return Finding(
        check=check,
        status=status,
        component=component,
        message=clip(message, MAX_TEXT),
        remedy=remedy.text if remedy else None,
        action=remedy.action if remedy else None,
        **fields,
    )
