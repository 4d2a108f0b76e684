"""`preflight check`: checks this node.

To start quickly, it imports the code for tables and saved logs only when it needs them.
"""

from collections.abc import Callable
from pathlib import Path

import click

from preflight.checks.profile_loading import load_node_profile, load_profile
from preflight.checks.runner import Inspector
from preflight.machine import open_machine
from preflight.model.report import AREAS, Report, Status
from preflight_cli import options
from preflight_cli.settings import load_settings
from preflight_cli.views.progress import log

HELP_SECTION = "local", 10


@click.command()
@options.root
@options.profile
@click.option(
    "--kernel-log",
    type=options.PATH,
    metavar="FILE",
    help="Read this saved kmsg, dmesg, journal or syslog instead of the kernel's log.",
)
@click.option(
    "--only", multiple=True, metavar="AREA,...", help=f"Check only these: {', '.join(AREAS)}."
)
@options.node
@options.strict
@options.as_json
def check(
    root: Path | None,
    profile: Path | None,
    kernel_log: Path | None,
    only: tuple[str, ...],
    node: str | None,
    strict: bool,
    as_json: bool,
) -> int:
    """Check this node's host, GPUs, NICs and kernel log.

    It only reads, and needs no server. As root it can read more. Exits 1 if a check failed.
    """
    inspector = inspector_for(root, profile, node)
    machine = open_machine(root)
    if kernel_log:
        from preflight.checks.kernel.probe import with_kernel_log

        machine = with_kernel_log(machine, kernel_log)
    areas = [area.strip() for listed in only for area in listed.lower().split(",")]
    return print_report(inspector.inspect(areas, machine), strict, as_json)


def inspector_for(root: Path | None, profile: Path | None, node: str | None) -> Inspector:
    """Return an inspector of that root folder or snapshot, or of this machine."""
    settings = load_settings(profile=profile, node=node)
    if root:  # this machine's own profile and name do not apply to another machine
        return Inspector(root, load_profile(profile, root), node)
    return Inspector(None, load_node_profile(settings), settings.node, settings.scripts)


def print_report(
    report: Report, strict: bool, as_json: bool, show: Callable[[Report], None] | None = None
) -> int:
    """Print a report, and return the exit code for it."""
    if as_json:
        click.echo(report.to_json(indent=2))
    else:
        from preflight_cli.views.report import show_report

        (show or show_report)(report)
    if report.verdict is Status.FAIL or (strict and report.verdict.is_problem):
        return 1
    if cause := why_nothing_was_measured(report):
        log(f"nothing was measured: {cause}")
        return 2
    return 0


def why_nothing_was_measured(report: Report) -> str | None:
    """Return the cause and the remedy, if the report has benchmarks and all are `unknown`."""
    benchmarks = [f for f in report.findings if f.area == "bench" and f.status is not Status.SKIP]
    if benchmarks and all(finding.status is Status.UNKNOWN for finding in benchmarks):
        return "; ".join(filter(None, (benchmarks[0].message, benchmarks[0].remedy))) or "unknown"
    return None
