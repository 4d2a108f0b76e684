"""`preflight profile`: writes a profile from a good node."""

from pathlib import Path

import click

from preflight.checks.base import Node
from preflight.checks.profiles.learning import learn_profile
from preflight.model.report import Status
from preflight_cli import options
from preflight_cli.commands.check import inspector_for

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
    if faults := sorted(
        {f.check for f in report.findings if f.status in (Status.FAIL, Status.WARN)}
    ):
        warning = (
            f"this node has problems ({', '.join(faults)}), which the profile may record as normal"
        )
        click.echo(f"preflight: {warning}; see `preflight check`", err=True)
