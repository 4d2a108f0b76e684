"""Prints a report as a table: problems first and in full, then passes and skips in brief."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence

from rich.text import Text

from preflight.model.parts import NodeParts
from preflight.model.remedy import action_rank
from preflight.model.report import WHOLE_NODE, Action, Finding, Report, Status
from preflight_cli.views.console import badge, say, table

LISTED_SKIPS = 3  # more are given by area; --json has them all
NAMED_PARTS = 2  # if more share a problem, it is hardly the fault of each

Row = tuple[str, str, Text]  # check, part, finding


def show_report(report: Report, unfolded: Collection[str] = ()) -> None:
    """Print a report. The checks in `unfolded` get a row for each part that passed."""
    counts = Counter(finding.status for finding in report.findings)
    tally = ", ".join(f"{counts[status]} {status.value}" for status in Status if counts[status])
    name = report.node + (" (simulated)" if report.simulated else "")
    verdict = badge(report.verdict.value)
    say(Text.assemble((name, "bold"), ": ", verdict, f" ({tally or 'nothing was checked'})\n"))
    show_findings(report.findings, unfolded, NodeParts.from_report(report))


def show_findings(
    findings: Sequence[Finding], unfolded: Collection[str] = (), parts: NodeParts | None = None
) -> None:
    """Print findings as a table, the most severe first."""
    rows = table("STATUS", "CHECK", "PART", "FINDING")
    for status in Status:
        chosen = [finding for finding in findings if finding.status is status]
        if status.is_problem:
            made = _problem_rows(chosen, parts or NodeParts(None))
        else:
            made = _pass_rows(chosen, unfolded) if status is Status.PASS else _skip_rows(chosen)
        for row in made:
            rows.add_row(badge(status.value), *row)
    if rows.row_count:
        say(rows)


def _problem_rows(findings: Sequence[Finding], parts: NodeParts) -> Iterator[Row]:
    """Yield the problems' rows by action. Parts or benchmarks with the same problem share one."""
    groups = defaultdict(list)
    for finding in sorted(findings, key=lambda finding: action_rank(finding.action)):
        subject = finding.area if finding.area == "bench" else finding.check
        groups[subject, finding.message, finding.action, finding.remedy].append(finding)
    for (_, message, action, remedy), group in groups.items():
        components = dict.fromkeys(map(_part, group))
        named = filter(None, map(parts.find, components)) if len(components) <= NAMED_PARTS else ()
        lines = [Text(message), advice(action or "inspect", remedy), *map(Text, map(str, named))]
        checks = dict.fromkeys(finding.check for finding in group)
        yield "\n".join(checks), "\n".join(components), Text("\n").join(lines)


def advice(action: Action, remedy: str | None) -> Text:
    """Return what to do about a problem: its action, and then its remedy."""
    return Text.assemble((f"[{action}]", "bold"), f" {remedy}" if remedy else "", style="cyan")


def _pass_rows(findings: Sequence[Finding], unfolded: Collection[str]) -> Iterator[Row]:
    """Yield one row for each check that passed, or for each part if the check is in `unfolded`."""
    by_check = defaultdict(list)
    for finding in findings:
        by_check[finding.check, finding.check in unfolded and finding.component].append(finding)
    for (check, _), (first, *others) in by_check.items():
        is_same = all(other.message == first.message for other in others)
        message = first.message if is_same else f"{first.component}: {first.message}; ..."
        yield check, f"{len(others) + 1} parts" if others else _part(first), Text(message)


def _skip_rows(findings: Sequence[Finding]) -> Iterator[Row]:
    """Yield one row for each reason why checks were skipped."""
    checks: dict[str, dict[str, None]] = defaultdict(dict)
    for finding in findings:
        checks[finding.message][finding.check] = None
    for reason, skipped in checks.items():
        if len(skipped) == 1:
            yield next(iter(skipped)), "", Text(reason, "dim")
        else:
            areas = dict.fromkeys(check.partition(".")[0] for check in skipped)
            named = skipped if len(skipped) <= LISTED_SKIPS else areas
            yield f"{len(skipped)} checks", "", Text(f"{reason} ({', '.join(named)})", "dim")


def _part(finding: Finding) -> str:
    return "" if finding.component == WHOLE_NODE else finding.component
