"""`preflight checks`: lists the checks."""

import json

import click
from rich.text import Text

from preflight.checks.catalogue import CATALOGUE
from preflight_cli import options
from preflight_cli.views.console import say, table

HELP_SECTION = "local", 20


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
        return
    rows = table("CHECK", "WHY IT MATTERS")
    for check in CATALOGUE:
        details = f"\nReads {check.reads}. Tested on {check.tested.value}."
        if check.thresholds:
            details += "\n" + ", ".join(f"{k} = {v:g}" for k, v in check.thresholds.items())
        rows.add_row(check.id, Text.assemble(check.why, (details, "dim")))
    say(rows)
