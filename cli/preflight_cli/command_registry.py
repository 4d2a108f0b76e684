"""Finds the commands in `commands/`, and imports only the one that is run.

Commands import FastAPI, SQLAlchemy and numpy, which `preflight check` and `--help` must not wait
for. So their names and summaries are read from their source.
"""

import ast
import importlib
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

import click

FOLDER = Path(__file__).with_name("commands")


class Listing(NamedTuple):
    """What is known of a command without importing it."""

    section: str  # of `--help`; this and `order` are the module's HELP_SECTION
    order: int
    name: str
    function: str
    help: str


class LazyCommands(Mapping[str, click.Command]):
    """The commands by name. Looking one up imports its module."""

    def __getitem__(self, name: str) -> click.Command:
        for module in sorted(_modules(), key=lambda module: name not in _command_name(module)):
            for listing in _listings_in(module):
                if listing.name == name:
                    imported = importlib.import_module(f"{__package__}.commands.{module}")
                    command: click.Command = getattr(imported, listing.function)
                    return command
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return (listing.name for listing in listings())

    def __len__(self) -> int:
        return len(listings())


def listings() -> list[Listing]:
    """Return every command, in the order that `--help` has within a section."""
    found = (listing for module in _modules() for listing in _listings_in(module))
    return sorted(found, key=lambda listing: listing.order)


def _modules() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("[a-z]*.py"))


@cache
def _listings_in(module: str) -> list[Listing]:
    """List the functions that are decorated with `click.command` or `click.group`."""
    statements = ast.parse((FOLDER / f"{module}.py").read_bytes()).body
    ((section, order),) = (
        ast.literal_eval(statement.value)
        for statement in statements
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "HELP_SECTION"
    )
    return [
        Listing(section, order, _command_name(node.name), node.name, ast.get_docstring(node) or "")
        for node in statements
        if isinstance(node, ast.FunctionDef) and any(map(_makes_command, node.decorator_list))
    ]


def _makes_command(decorator: ast.expr) -> bool:
    return ast.unparse(decorator).startswith(("click.command(", "click.group("))


def _command_name(identifier: str) -> str:
    """Turn `burn_in` into `burn-in`, and `import_` into `import`."""
    return identifier.rstrip("_").replace("_", "-")
