"""Where a node's passing findings are to be found.

They are most of every report, and decide no state. So the evidence only names the reports that
hold them, and stays small enough to read and write at every report.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from uuid import UUID

from preflight.model import Finding, Record, Report, Status

KEPT_SIGHTINGS = 16
KEPT_CHECKS = 1000


class Sighting(Record):
    """The checks on which one report is the latest word."""

    report: UUID
    passed: frozenset[str] = frozenset()  # for at least one part
    skipped: frozenset[str] = frozenset()


def revise_sightings(
    old: Sequence[Sighting], report: UUID, checks: Mapping[Status, set[str]]
) -> tuple[Sighting, ...]:
    """`checks` are those on which the report is news."""
    covered = set().union(*checks.values())
    revised = [
        Sighting(report=each.report, passed=each.passed - covered, skipped=each.skipped - covered)
        for each in old
        if not (each.passed <= covered and each.skipped <= covered)
    ]
    passed, skipped = (
        frozenset(islice(checks[status], KEPT_CHECKS)) for status in (Status.PASS, Status.SKIP)
    )
    revised.append(Sighting(report=report, passed=passed, skipped=skipped))
    return tuple(each for each in revised if each.passed or each.skipped)[-KEPT_SIGHTINGS:]


def with_passes(
    problems: Sequence[Finding], sightings: Iterable[Sighting], reports: Mapping[UUID, Report]
) -> list[Finding]:
    """Every finding, worst first. A report that is no longer kept adds none."""
    rest = {
        (finding.check, finding.component): finding
        for each in sightings
        if each.report in reports
        for status, checks in ((Status.SKIP, each.skipped), (Status.PASS, each.passed))
        for finding in reports[each.report].findings
        if finding.status is status and finding.check in checks
    }
    for problem in problems:
        rest.pop((problem.check, problem.component), None)
    return [*problems, *sorted((rest[key] for key in sorted(rest)), key=lambda f: f.status.rank)]
