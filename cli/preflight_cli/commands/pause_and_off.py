"""`preflight pause`, `resume`, `off` and `on`: stop this node's benchmarks, or all its drains."""

import os
from contextlib import suppress
from pathlib import Path

import click

from preflight.model.errors import PreflightError
from preflight_agent import kill_switch
from preflight_agent.hooks.client import ask_agent
from preflight_cli import options
from preflight_cli.settings import load_settings
from preflight_cli.views.progress import log

HELP_SECTION = "node", 40

STOP_SECONDS = 15


@click.command()
@click.option(
    "--for",
    "seconds",
    type=options.SPAN,
    help="How long to pause, such as 90m, 4h or 2d.  [default: until resumed]",
)
def pause(seconds: int | None) -> None:
    """Pause this node's benchmarks, for maintenance or another scheduler.

    It waits for a running benchmark to stop. Checks continue.
    """
    state_dir = load_settings().state_dir
    kill_switch.pause(state_dir, seconds)
    try:
        _stop_benchmark(state_dir)
    except OSError as error:
        raise PreflightError(f"paused, but the agent did not answer ({error})") from error
    click.echo(f"Benchmarks are {kill_switch.why_paused(state_dir)}.")


@click.command()
def resume() -> None:
    """Let this node's benchmarks run again."""
    kill_switch.resume(load_settings().state_dir)
    click.echo("Benchmarks may run again.")


@click.command()
@click.option(
    "--reason", default="", metavar="TEXT", help="Why it is off, for other administrators."
)
def off(reason: str) -> None:
    """Switch Preflight off on this node: it refuses no job, and starts no drain.

    Benchmarks stop, and checks continue. It needs no server or agent, and lasts through a reboot.
    """
    try:
        state_dir: Path | None = load_settings().state_dir
    except PreflightError as error:  # the switch must work when nothing else does
        log(str(error))
        state_dir = None
    path = kill_switch.switch_off(state_dir, reason)
    click.echo(
        "Preflight is switched off on this node: it refuses no job, and starts no drain. "
        "A drain that stands needs `preflight release --force`. "
        f"Run `preflight on` to undo this ({path})."
    )
    if os.geteuid():
        click.echo("You are not root, so root's hooks and agent may not see the switch.", err=True)
    if state_dir:
        with suppress(OSError):  # a stuck agent may be why it is switched off
            _stop_benchmark(state_dir)


@click.command()
def on() -> None:
    """Switch Preflight on again on this node."""
    kill_switch.switch_on(load_settings().state_dir)
    click.echo("Preflight is switched on.")


def _stop_benchmark(state_dir: Path) -> None:
    with suppress(FileNotFoundError, ConnectionRefusedError):  # no agent, so no benchmark
        ask_agent(str(state_dir), "yield\n", STOP_SECONDS)
