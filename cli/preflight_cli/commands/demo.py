"""`preflight demo`: serves a simulated fleet."""

from contextlib import suppress

import click

from preflight_cli import options
from preflight_cli.demo.running import run_demo

HELP_SECTION = "try", 20


@click.command()
@options.port
def demo(port: int | None) -> None:
    """Serve a simulated fleet with planted faults.

    It needs no GPU, listens on 127.0.0.1, prints commands to try, and keeps nothing.
    """
    if port is not None and not 0 <= port <= 65535:
        raise click.BadParameter("it must be from 0 to 65535", param_hint="--port")
    with suppress(KeyboardInterrupt):
        run_demo(port)
