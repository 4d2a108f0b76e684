"""Commands about the machine that they run on, or about a root. None needs a server."""

import json
from pathlib import Path

import click

from preflight.checks.base import Node
from preflight.checks.catalogue import CATALOGUE
from preflight.inspection import Inspector
from preflight.machine import open_machine
from preflight.model import AREAS, Status
from preflight.profile.loading import load_profile, own_profile
from preflight.settings import load_settings
from preflight_cli.commands import options
from preflight_cli.commands.outcome import conclude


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
    inspector = _inspector(root, profile, node)
    machine = open_machine(root)
    if kernel_log:
        from preflight.machine.imported_log import with_kernel_log

        machine = with_kernel_log(machine, kernel_log)
    areas = [area.strip() for listed in only for area in listed.lower().split(",")]
    return conclude(inspector.inspect(areas, machine), strict, as_json)


@click.command()
@options.as_json
def checks(as_json: bool) -> None:
    """List every check, with what it reads and why it matters."""
    if as_json:
        listed = [
            {"id": c.id, "reads": c.reads, "why": c.why, "thresholds": c.thresholds}
            | {"tested_on": c.tested.value}
            for c in CATALOGUE
        ]
        click.echo(json.dumps({"checks": listed}, indent=2))
    else:
        from preflight_cli.views.catalogue import show_catalogue

        show_catalogue(CATALOGUE)


@click.group()
def profile() -> None:
    """Write a profile, which says what a node should have."""


@profile.command()
@options.root
@click.option("--group", metavar="NAME", help="Write it as this group, for the server's profiles.")
def learn(root: Path | None, group: str | None) -> None:
    """Print what this node has as a TOML profile. Run it on a good node."""
    from preflight.learning.document import learn_profile

    inspector = _inspector(root, None, None)
    report = inspector.inspect()
    assert inspector.facts
    click.echo(learn_profile(Node(inspector.facts, inspector.profile), group))
    if faults := sorted(
        {f.check for f in report.findings if f.status in (Status.FAIL, Status.WARN)}
    ):
        warning = f"this node has problems ({', '.join(faults)}), which the profile may enshrine"
        click.echo(f"preflight: {warning}; see `preflight check`", err=True)


@click.command()
@click.argument("file", type=options.PATH)
@options.root
@options.profile
@options.node
def snapshot(file: Path, root: Path | None, profile: Path | None, node: str | None) -> None:
    """Save what the checks read as FILE, a .tar.gz archive.

    `preflight check --root FILE` then gives the same findings on any machine.
    """
    from preflight.snapshot import save_snapshot

    report = save_snapshot(_inspector(root, profile, node), file)
    click.echo(f"Saved {report.node} ({report.verdict.value}) as {file}")


def _inspector(root: Path | None, profile: Path | None, node: str | None) -> Inspector:
    settings = load_settings(profile=profile, node=node)
    if root:  # this machine's own profile and name say nothing about another's root
        return Inspector(root, load_profile(profile, root), node)
    return Inspector(None, own_profile(settings), settings.node, settings.scripts)
