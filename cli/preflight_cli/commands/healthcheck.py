"""`preflight healthcheck`: the gate for a node with no resident agent."""

import json
from pathlib import Path

import click

from preflight.model.errors import PreflightError
from preflight_agent.healthcheck import check_once, turn_taken
from preflight_agent.local_decider import NO_BUDGET
from preflight_agent.service import assembled
from preflight_cli import options
from preflight_cli.settings import load_settings

HELP_SECTION = "node", 20


@click.command()
@options.server
@options.node
@options.root
@options.profile
@options.as_json
def healthcheck(root: Path | None, as_json: bool, **flags: object) -> int:
    """Check once, and drain or return this node: for Slurm's HealthCheckProgram.

    With a token it asks the server for leave. With none it decides alone, with no drain budget.
    """
    settings = load_settings(**flags, bench=False)  # a test may outlast Slurm's patience
    settings = settings.model_copy(update={"local": settings.local or settings.token is None})
    with turn_taken(settings.state_dir) as excuse:
        if excuse:
            click.echo(json.dumps({"skipped": excuse}) if as_json else f"Nothing to do: {excuse}.")
            return 0
        with assembled(settings, root, is_resident=False) as agent:
            word = check_once(agent)
    if word is None:
        raise PreflightError("the node was checked, but with no answer there is no leave to drain")
    is_blocked = word.state == "blocked"
    if as_json:
        click.echo(word.model_dump_json(include={"state", "admit", "reasons", "simulated", "mode"}))
    else:  # the wrapper passes only standard error on to syslog
        click.echo("; ".join([word.state, *word.reasons[:3]]), err=is_blocked)
    if is_blocked and settings.local:
        click.echo(NO_BUDGET, err=True)
    return int(is_blocked)
