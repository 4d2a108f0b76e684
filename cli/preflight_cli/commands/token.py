"""`preflight token`: the server's tokens. It opens the database, so it needs no token itself."""

import json
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import click
from sqlalchemy import Connection

from preflight.model import hostlist
from preflight.model.errors import PreflightError
from preflight.model.units import counted
from preflight_cli import options
from preflight_cli.options import whoami
from preflight_cli.settings import load_settings
from preflight_server.store import audit
from preflight_server.store.database import Database, open_database
from preflight_server.store.tokens import (
    ID_DIGITS,
    PREFIX,
    Issued,
    Role,
    create_tokens,
    id_of,
    list_tokens,
    names_in,
    revoke_ids,
)

HELP_SECTION = "server", 20

ROLES = click.Choice(["agent", "reader", "tester", "operator"])


@click.group()
def token() -> None:
    """Create, list and revoke the server's tokens.

    These open its database, so run them as the server's user, with its settings.
    """


@token.command()
@click.option(
    "--role",
    required=True,
    type=ROLES,
    help="An agent reports for --nodes, a reader reads, a tester also stores fabric runs, and an "
    "operator may do everything.",
)
@click.option("--nodes", metavar="LIST", help="The nodes that an agent's token may report for.")
@click.option("--each", is_flag=True, help="One token for each node, printed as NODE TOKEN lines.")
@click.option("--name", metavar="TEXT", help="What it is for, as `token list` will show.")
@options.db
@options.as_json
def create(
    role: Role, nodes: str | None, each: bool, name: str | None, db: str | None, as_json: bool
) -> None:
    """Print a new token. It cannot be shown again."""
    if each and not nodes:
        raise PreflightError("--each needs --role agent and --nodes LIST")
    names = hostlist.expand(nodes) if nodes else []
    folded = hostlist.fold(names) or None
    scopes: Sequence[str | None] = names if each else [folded]
    with _database(db, must_exist=False) as database, database.write() as connection:
        is_first = not list_tokens(connection)
        made = create_tokens(connection, role, scopes, name)
        if len(made) > 1:
            what = f"{counted(len(made), 'agent token')}{_named(name)}, one for each of {folded}"
        else:
            what = _describe(id_of(made[0]), role, name, folded)
        _record(connection, f"created {what}")
    if is_first:  # another user, or other settings, would have been given a new database
        note = f"the first token in {database.name}; the server must use that database"
        click.echo(f"preflight: this is {note}", err=True)
    if not each:
        click.echo(json.dumps({"token": made[0], "id": id_of(made[0])}) if as_json else made[0])
    elif as_json:
        rows = [{"node": n, "token": t, "id": id_of(t)} for n, t in zip(names, made, strict=True)]
        click.echo(json.dumps({"tokens": rows}, indent=2))
    else:
        click.echo("\n".join(map(" ".join, zip(names, made, strict=True))))


@token.command("list")
@click.option("--role", type=ROLES, help="Only those with this role.")
@click.option("--nodes", metavar="LIST", help="Only agents' tokens for any of these nodes.")
@click.option("--name", metavar="TEXT", help="Only those with this name.")
@options.db
@options.as_json
def list_(
    role: Role | None, nodes: str | None, name: str | None, db: str | None, as_json: bool
) -> None:
    """Show the tokens that are valid, the oldest first."""
    wanted = names_in(nodes)
    with _database(db) as database, database.read() as connection:
        issued = list_tokens(connection)
    chosen = [each for each in issued if role in (None, each.role) and name in (None, each.name)]
    chosen = [each for each in chosen if not wanted or wanted & names_in(each.nodes)]
    if as_json:
        _print_json("tokens", chosen)
    elif chosen:
        click.echo(_table(chosen))
    else:
        click.echo("No token matches." if issued else "This database has no tokens.")


@token.command()
@click.argument("words", metavar="ID...", nargs=-1, required=True)
@options.db
@options.as_json
def revoke(words: Sequence[str], db: str | None, as_json: bool) -> None:
    """Make tokens invalid.

    An ID is what `token list` and the audit log show. With `-`, ids or the tokens themselves are
    read from standard input. If one is unknown, none is revoked.
    """
    ids = dict.fromkeys(_ids(words))
    with _database(db) as database:
        with database.read() as connection:
            issued = {each.id: each for each in list_tokens(connection)}
        if unknown := [id for id in ids if id not in issued]:
            raise PreflightError(
                f"no valid token has the id {unknown[0]}, so none was revoked; "
                "see `preflight token list`"
            )
        gone = [issued[id] for id in ids]
        told = [_describe(each.id, each.role, each.name, each.nodes) for each in gone]
        with database.write() as connection:
            revoke_ids(connection, ids)
            count = f"{counted(len(gone), 'token')}: " if gone[1:] else ""
            _record(connection, f"revoked {count}{'; '.join(told)}")
    if as_json:
        _print_json("revoked", gone)
    else:
        click.echo("\n".join(f"Revoked {each}" for each in told))


def _ids(words: Sequence[str]) -> Iterator[str]:
    """What is neither is never echoed: it may be most of a token."""
    given = [word for word in words if word != "-"]
    if "-" in words:
        given += sys.stdin.buffer.read().decode(errors="replace").split()
    if not given:
        raise PreflightError("standard input holds no id and no token")
    for number, word in enumerate(given, 1):
        if word.startswith(PREFIX):
            yield id_of(word)
        elif re.fullmatch(f"[0-9a-f]{{{ID_DIGITS}}}", word.lower()):
            yield word.lower()
        else:
            raise PreflightError(
                f"word {number} is neither a token nor an id such as 3fa85f64; "
                "see `preflight token list`"
            )


@contextmanager
def _database(db: str | None, must_exist: bool = True) -> Iterator[Database]:
    with open_database(load_settings(db=db).database_url, must_exist) as database:
        yield database


def _record(connection: Connection, message: str) -> None:
    actor = audit.actor_of(whoami(), "database access")
    audit.append(connection, time.time(), "operator", None, message, actor)


def _describe(id: str, role: str, name: str | None, nodes: str | None) -> str:
    return f"{role} token {id}{_named(name)}" + (f" for {nodes}" if nodes else "")


def _named(name: str | None) -> str:
    return f" ({name})" if name else ""


def _print_json(key: str, issued: Sequence[Issued]) -> None:
    click.echo(json.dumps({key: [each.model_dump(mode="json") for each in issued]}, indent=2))


def _table(issued: Sequence[Issued]) -> str:
    """Laid out here, since `rich` takes many seconds over a fleet's worth of rows."""
    rows = [("ID", "ROLE", "CREATED", "NAME", "NODES")]
    for each in issued:
        created = f"{each.created.astimezone():%Y-%m-%d %H:%M}"
        rows.append((each.id, each.role, created, each.name or "-", each.nodes or "-"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([*map(str.ljust, row[:-1], widths), row[-1]]) for row in rows)
