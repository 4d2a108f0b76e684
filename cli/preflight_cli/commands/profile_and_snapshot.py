"""`preflight profile` records what a good node has, and `preflight snapshot` what checks read."""

from pathlib import Path

import click

from preflight.checks.base import Node
from preflight.checks.profile_learning import learn_profile
from preflight.checks.snapshot import save_snapshot
from preflight.model.report import Status
from preflight_cli import options
from preflight_cli.commands.check import inspector_for
from preflight_cli.views.progress import log

HELP_SECTION = "local", 30


@click.group()
def profile() -> None:
    """Write a profile, which says what a node should have."""


@profile.command()
@options.root
@click.option("--group", metavar="NAME", help="Write it as this group, for the server's profiles.")
def learn(root: Path | None, group: str | None) -> None:
    """Print what this node has as a TOML profile. Run it on a good node."""
    inspector = inspector_for(root, None, None)
    report = inspector.inspect()
    assert inspector.facts
    click.echo(learn_profile(Node(inspector.facts, inspector.profile), group))
    faults = {f.check for f in report.findings if f.status in (Status.FAIL, Status.WARN)}
    if checks := ", ".join(sorted(faults)):
        warning = f"this node has problems ({checks}), which the profile may record as normal"
        log(f"{warning}; see `preflight check`")


@click.command()
@click.argument("file", type=options.PATH)
@options.root
@options.profile
@options.node
def snapshot(file: Path, root: Path | None, profile: Path | None, node: str | None) -> None:
    """Save what the checks read as FILE, a .tar.gz archive.

    It also holds what a vendor asks for: serial and part numbers, slots, firmware versions, CPER
    records, and a summary.txt to paste into a ticket. Run it as root, before any reboot.

    `preflight check --root FILE` then gives the same findings on any machine.
    """
    report = save_snapshot(inspector_for(root, profile, node), file)
    click.echo(f"Saved {report.node} ({report.verdict.value}) as {file}")
