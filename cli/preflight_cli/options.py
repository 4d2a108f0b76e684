"""Options that several commands share. An option that is not given comes from the settings."""

import getpass
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import click

SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}

Command = TypeVar("Command", bound=Callable[..., object])


class Span(click.ParamType):  # type: ignore[type-arg]  # generic only in newer releases
    """A length of time such as `90m`, converted to seconds."""

    name = "time"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> int:
        """Parse the value, and return it in seconds."""
        match = re.fullmatch(r"([1-9][0-9]{0,5})([smhd])", value.strip().lower())
        if not match:
            self.fail(f"'{value}' is not a time; write it like 90m, 4h or 2d", param, ctx)
        return int(match[1]) * SECONDS[match[2]]


SPAN = Span()
PATH = click.Path(path_type=Path, readable=False)

nodes = click.argument(
    "nodes", metavar="LIST", nargs=-1, required=True, callback=lambda _, __, lists: ",".join(lists)
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
strict = click.option(
    "--strict", is_flag=True, help="Also exit 1 if any finding is warn or unknown."
)
root = click.option(
    "--root",
    type=PATH,
    metavar="DIR|SNAPSHOT",
    help="Read a snapshot or folder instead of this machine.",
)
profile = click.option(
    "--profile",
    type=PATH,
    metavar="FILE",
    help="The hardware and versions to expect. `preflight profile learn` writes one.",
)
node = click.option(
    "--node", metavar="NAME", help="The node's name in the scheduler.  [default: host name]"
)
server = click.option(
    "--server",
    metavar="URL",
    help="The server's URL, or set PREFLIGHT_SERVER. Put the token in PREFLIGHT_TOKEN.  "
    "[default: http://127.0.0.1:8420]",
)
port = click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="N",
    help="The port to listen on; 0 picks a free one.  [default: 8420]",
)
db = click.option(
    "--db",
    metavar="URL",
    help="The database, as sqlite:////PATH or postgresql://USER@HOST/NAME.  "
    "[default: SQLite, in the state folder]",
)
no_bench = click.option("--no-bench", is_flag=True, help="Never run benchmarks.")
max_age = click.option(
    "--max-age", type=SPAN, help="Require a benchmark no older than this, such as 12h or 2d."
)
checkpoint = click.option(
    "--checkpoint",
    "checkpoint_seconds",
    type=SPAN,
    default="5m",
    show_default=True,
    help="How long the job takes to write a checkpoint.",
)
min_busbw = click.option(
    "--min-busbw",
    type=float,
    metavar="GB/S",
    help="Require at least this bus bandwidth in each node's latest all-reduce.",
)


def _not_empty(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    """Refuse an empty list, which `sinfo` prints if no node is idle. It must not mean all nodes."""
    if value is not None and not value.strip():
        raise click.BadParameter("the list is empty; if a command made it, no node matched")
    return value


def offered(field: str) -> Callable[[Command], Command]:
    """Return the option `--from`, which fills that field of the request."""
    return click.option(
        "--from",
        field,
        metavar="LIST",
        callback=_not_empty,
        help="The nodes to pick from, such as the idle ones.  [default: the whole fleet]",
    )


def limit(default: int, noun: str) -> Callable[[Command], Command]:
    """Return the option `--limit`, for the length of a list."""
    return click.option(
        "--limit",
        type=click.IntRange(1, 1000),
        default=default,
        show_default=True,
        metavar="N",
        help=f"How many {noun} to show.",
    )


def whoami() -> str | None:
    """Return the name of the person who is running the command, for the audit log."""
    with suppress(KeyError, OSError):  # a container's user may have no name
        return (os.environ.get("SUDO_USER") or getpass.getuser())[:64]
    return None
