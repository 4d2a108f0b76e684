"""Prints progress, warnings and errors. It does not import rich, which is slow to load."""

from contextlib import suppress

import click


def log(line: str) -> None:
    """Print one line on standard error. A closed terminal must not stop a test or its cleanup."""
    with suppress(OSError):
        click.echo(f"preflight: {line}", err=True)
