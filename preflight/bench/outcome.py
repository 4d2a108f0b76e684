"""What one benchmark gives back, whichever engine ran it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from preflight.checks.facts import Facts
from preflight.model.report import (
    INCONCLUSIVE,
    MAX_TEXT,
    UNFINISHED,
    WHOLE_NODE,
    Checksum,
    Finding,
    Measurement,
    Status,
    clip,
)


@dataclass(frozen=True)
class Outcome:
    findings: Sequence[Finding] = ()
    measurements: Sequence[Measurement] = ()
    checksums: Sequence[Checksum] = ()


def combine(outcomes: Iterable[Outcome]) -> Outcome:
    parts = list(outcomes)
    return Outcome(
        [finding for part in parts for finding in part.findings],
        [measurement for part in parts for measurement in part.measurements],
        [checksum for part in parts for checksum in part.checksums],
    )


def passed(check: str, message: str, component: str = WHOLE_NODE) -> Finding:
    return _finding(check, Status.PASS, message, component)


def skipped(check: str, message: str, component: str = WHOLE_NODE) -> Finding:
    return _finding(check, Status.SKIP, message, component)


def unknown(check: str, message: str, remedy: str, component: str = WHOLE_NODE) -> Finding:
    """Report a run with no result that is no fault of the node, as when it could not start."""
    return _finding(check, Status.UNKNOWN, message, component, remedy).but(code=INCONCLUSIVE)


def unfinished(check: str, message: str, remedy: str) -> Finding:
    """Report a run that hung or crashed. It says nothing about speed, so it is never `slow`."""
    return unknown(check, message, remedy).but(code=UNFINISHED)


def corrupted(check: str, message: str, facts: Facts, component: str = WHOLE_NODE) -> Finding:
    """Wrong results are an event: they latch, since the next run may well come out right."""
    remedy = "This node corrupts data. Keep it out of service and run the vendor's diagnostics."
    event = f"{facts.identity.boot_id}:{facts.sequence}"
    return _finding(check, Status.FAIL, message, component, remedy, event)


def _finding(
    check: str,
    status: Status,
    message: str,
    component: str,
    remedy: str | None = None,
    event: str | None = None,
) -> Finding:
    return Finding(
        check=check,
        status=status,
        component=component,
        message=clip(message, MAX_TEXT),
        remedy=remedy,
        event=event,
    )
