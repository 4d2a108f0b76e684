"""Prints text, tables and JSON, in the style that all commands share."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TypeVar

import click
from pydantic import BaseModel
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

STYLES = {
    **dict.fromkeys(("fail", "failed", "blocked"), "bold red"),
    **dict.fromkeys(("warn", "degraded"), "yellow"),
    **dict.fromkeys(("unknown", "incomplete"), "magenta"),
    **dict.fromkeys(("pass", "ok", "healthy"), "green"),
    **dict.fromkeys(("skip", "skipped"), "dim"),
}
PIPED_WIDTH = 1000  # a line that is not wrapped can be grepped
NARROW = 60  # below this, columns would break names into pieces
LABEL_WIDTH = 6

Answer = TypeVar("Answer", bound=BaseModel)


def say(content: RenderableType) -> None:
    """Print text or a table. On a narrow terminal, a table becomes plain lines."""
    is_terminal = sys.stdout is not None and sys.stdout.isatty()
    width = None if is_terminal or "COLUMNS" in os.environ else PIPED_WIDTH
    console = Console(width=width, markup=False, highlight=False, emoji=False)
    with console.capture() as captured:
        if isinstance(content, Table) and console.width < NARROW:
            for row in zip(*(column.cells for column in content.columns), strict=True):
                console.print(*filter(None, row), sep="  ", soft_wrap=True)
        else:
            console.print(content, soft_wrap=not isinstance(content, Table))
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)


def badge(word: str) -> Text:
    """Return a status or a state, in its colour."""
    return Text(word, STYLES[word])


def first_few(items: Sequence[str], count: int) -> list[str]:
    """Return the first few items, and then a count of the rest."""
    more = len(items[count:])
    return [*items[:count], f"and {more} more (see --json)"] if more else list(items)


def table(*headings: str, rows: Iterable[Sequence[RenderableType | None]] = ()) -> Table:
    """Return a table. Its last column takes the remaining width, and nothing is cut off."""
    result = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        max_width = None if heading is headings[-1] else 40
        result.add_column(heading, overflow="fold", max_width=max_width)
    for row in rows:
        result.add_row(*row)
    return result


def say_table(*headings: str, rows: Iterable[Sequence[RenderableType | None]]) -> None:
    """Print a table after a blank line, or nothing if it has no rows."""
    if rows := list(rows):
        say("")
        say(table(*headings, rows=rows))


def say_section(heading: str, detail: str = "") -> None:
    """Print a sentence in bold, with its detail indented below it."""
    say(Text(f"{heading}.", "bold"))
    if detail:
        say(f"  {detail}")


def say_labelled(rows: Iterable[tuple[RenderableType, RenderableType]]) -> None:
    """Print indented labels, each with text that wraps beside it. Rows with no text are omitted."""
    grid = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
    grid.add_column(min_width=LABEL_WIDTH, no_wrap=True, style="dim")
    grid.add_column(overflow="fold")
    for label, text in rows:
        if text:
            grid.add_row(label, text)
    say(grid)


@contextmanager
def working(on: str) -> Iterator[None]:
    """Show a spinner on a terminal while the block runs."""
    console = Console(stderr=True)
    with console.status(f"{on}...", spinner="line") if console.is_terminal else nullcontext():
        yield


def print_answer(
    answer: Answer, as_json: bool, show: Callable[[Answer], None], exclude: set[str] | None = None
) -> None:
    """Print an answer as JSON, without the fields in `exclude`, or else through `show`."""
    if as_json:
        click.echo(answer.model_dump_json(indent=2, exclude=exclude))
    else:
        show(answer)
