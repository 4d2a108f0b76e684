"""`preflight healthcheck`: checks and drains a node on which no agent runs."""

import json
from pathlib import Path

import click

from preflight.model.errors import PreflightError
from preflight_agent.healthcheck import check_once, exclusive_run
from preflight_agent.reporting.local_backend import NO_BUDGET_WARNING
from preflight_agent.service import open_agent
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
    """Check once, and drain or undrain this node (Slurm's HealthCheckProgram).

    With a token, it asks the server before it drains. With none, there is no drain budget.
    """
    settings = load_settings(**flags, bench=False)  # a test may exceed Slurm's time limit
    settings = settings.model_copy(update={"local": settings.local or settings.token is None})
    with exclusive_run(settings.state_dir) as skip_reason:
        if skip_reason:
            text = f"Nothing to do: {skip_reason}."
            click.echo(json.dumps({"skipped": skip_reason}) if as_json else text)
            return 0
        with open_agent(settings, root, is_daemon=False) as agent:
            receipt = check_once(agent)
    if receipt is None:
        raise PreflightError(
            "the node was checked, but cannot be drained with no answer from the server"
        )
    is_blocked = receipt.state == "blocked"
    if as_json:
        fields = {"state", "admit", "reasons", "simulated", "mode"}
        click.echo(receipt.model_dump_json(include=fields))
    else:  # the wrapper passes only standard error on to syslog
        click.echo("; ".join([receipt.state, *receipt.reasons[:3]]), err=is_blocked)
    if is_blocked and settings.local:
        click.echo(NO_BUDGET_WARNING, err=True)
    return int(is_blocked)
