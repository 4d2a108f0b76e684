"""`preflight snapshot`: saves what the checks read."""

from pathlib import Path

import click

from preflight.checks.snapshot import save_snapshot
from preflight_cli import options
from preflight_cli.commands.check import inspector_for

HELP_SECTION = "local", 40


@click.command()
@click.argument("file", type=options.PATH)
@options.root
@options.profile
@options.node
def snapshot(file: Path, root: Path | None, profile: Path | None, node: str | None) -> None:
    """Save what the checks read as FILE, a .tar.gz archive.

    `preflight check --root FILE` then gives the same findings on any machine.
    """
    report = save_snapshot(inspector_for(root, profile, node), file)
    click.echo(f"Saved {report.node} ({report.verdict.value}) as {file}")
