"""`preflight pause`, `resume`, `off` and `on`: stop this node's benchmarks, or its whole gate."""

import os
from contextlib import suppress
from pathlib import Path

import click

from preflight.model.errors import PreflightError
from preflight_agent import switches
from preflight_agent import switches as pause_file
from preflight_agent.hooks.client import ask_agent
from preflight_cli import options
from preflight_cli.settings import load_settings

HELP_SECTION = "node", 40

STOP_SECONDS = 15


@click.command()
@click.option(
    "--for", "span", type=options.SPAN, help="Such as 90m, 4h or 2d.  [default: until resumed]"
)
def pause(span: int | None) -> None:
    """Stop the agent's benchmarks here, for maintenance or another scheduler.

    A running one has ended when this returns. Checks go on.
    """
    state_dir = load_settings().state_dir
    pause_file.pause(state_dir, span)
    try:
        _stop_benchmark(state_dir)
    except OSError as error:
        raise PreflightError(f"paused, but the agent did not answer ({error})") from error
    click.echo(f"Benchmarks are {pause_file.why_paused(state_dir)}.")


@click.command()
def resume() -> None:
    """Let the agent benchmark here again."""
    pause_file.resume(load_settings().state_dir)
    click.echo("Benchmarks may run again.")


@click.command()
@click.option("--reason", default="", metavar="TEXT", help="A note for whoever finds it off.")
def off(reason: str) -> None:
    """Switch the gate off on this node: admit every job, drain nothing, run no benchmark.

    It needs no server and no agent, and lasts through a reboot. Checks go on.
    """
    try:
        state_dir: Path | None = load_settings().state_dir
    except PreflightError as error:  # the switch must work when nothing else does
        click.echo(f"preflight: {error}", err=True)
        state_dir = None
    path = switches.switch_off(state_dir, reason)
    click.echo(f"The gate is off on this node until `preflight on` ({path}).")
    if os.geteuid():
        click.echo("You are not root, so root's hooks and agent may not see this.", err=True)
    if state_dir:
        with suppress(OSError):  # a stuck agent may be the very reason
            _stop_benchmark(state_dir)


@click.command()
def on() -> None:
    """Switch the gate on again on this node."""
    switches.switch_on(load_settings().state_dir)
    click.echo("The gate is on.")


def _stop_benchmark(state_dir: Path) -> None:
    with suppress(FileNotFoundError, ConnectionRefusedError):  # no agent, so no benchmark
        ask_agent(str(state_dir), "yield\n", STOP_SECONDS)
