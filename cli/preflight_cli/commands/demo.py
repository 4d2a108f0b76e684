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
    with suppress(KeyboardInterrupt):
        run_demo(port)
