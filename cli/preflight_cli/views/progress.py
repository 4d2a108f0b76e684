"""Prints a long command's progress. It loads no tables, since a spare task must exit at once."""

from contextlib import suppress

import click


def log(line: str) -> None:
    """Print one line on standard error. A closed terminal must not stop a test or its cleanup."""
    with suppress(OSError):
        click.echo(f"preflight: {line}", err=True)
