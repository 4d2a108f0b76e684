"""`preflight token`: creates, lists and revokes the server's tokens.

It opens the database directly, so it needs no token itself.
"""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

import click

from preflight.model import hostlist
from preflight.model.errors import PreflightError
from preflight.model.units import format_count
from preflight_cli import options
from preflight_cli.server_database import (
    describe_token,
    issue_tokens,
    log_action,
    open_server_database,
)
from preflight_cli.settings import load_server_settings
from preflight_server.store import tokens
from preflight_server.store.database import Database, open_database
from preflight_server.store.tokens import Role, TokenInfo, token_id

HELP_SECTION = "server", 20

ROLES = click.Choice(["agent", "reader", "tester", "operator"])


@click.group()
def token() -> None:
    """Create, list and revoke the server's tokens.

    These open its database, so run them on the server's machine, as root or as its user.
    """


@token.command()
@click.option(
    "--role",
    required=True,
    type=ROLES,
    help="An agent reports for --nodes, a reader reads, a tester also stores test runs, and an "
    "operator may do everything.",
)
@click.option("--nodes", metavar="LIST", help="The nodes that an agent's token may report for.")
@click.option("--each", is_flag=True, help="Print a NODE TOKEN line for each node.")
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
    scopes: Sequence[str | None] = names if each else [hostlist.fold(names) or None]
    with _database(db, must_exist=False) as database, database.write() as connection:
        is_first = not tokens.list_tokens(connection)
        created = issue_tokens(connection, role, scopes, name)
    if is_first:  # another user, or other settings, would have been given a new database
        note = "the token works only on a server that uses this database"
        click.echo(f"preflight: stored in {database.name}; {note}", err=True)
    rows = [{"token": token, "id": token_id(token)} for token in created]
    if not each:
        click.echo(json.dumps(rows[0]) if as_json else created[0])
    elif as_json:
        rows = [{"node": node} | row for node, row in zip(names, rows, strict=True)]
        click.echo(json.dumps({"tokens": rows}, indent=2))
    else:
        click.echo("\n".join(map(" ".join, zip(names, created, strict=True))))


@token.command("list")
@click.option("--role", type=ROLES, help="Show only tokens with this role.")
@click.option("--nodes", metavar="LIST", help="Show only agent tokens for any of these nodes.")
@click.option("--name", metavar="TEXT", help="Show only tokens with this name.")
@options.db
@options.as_json
def list_(
    role: Role | None, nodes: str | None, name: str | None, db: str | None, as_json: bool
) -> None:
    """Show the tokens that are valid, the oldest first."""
    wanted = tokens.expand_scope(nodes)
    with _database(db) as database, database.read() as connection:
        issued = tokens.list_tokens(connection)
    chosen = [t for t in issued if role in (None, t.role) and name in (None, t.name)]
    chosen = [entry for entry in chosen if not wanted or wanted & tokens.expand_scope(entry.nodes)]
    if as_json:
        _print_json("tokens", chosen)
    elif chosen:
        click.echo(_table(chosen))
    else:
        click.echo("No token matches." if issued else "This database has no tokens.")


@token.command()
@click.argument("arguments", metavar="ID...", nargs=-1, required=True)
@options.db
@options.as_json
def revoke(arguments: Sequence[str], db: str | None, as_json: bool) -> None:
    """Revoke tokens.

    An ID is what `token list` and the audit log show. With `-`, ids or the tokens themselves are
    read from standard input. If one is unknown, none is revoked.
    """
    ids = dict.fromkeys(_ids(arguments))
    with _database(db) as database:
        with database.read() as connection:
            issued = {entry.id: entry for entry in tokens.list_tokens(connection)}
        if unknown := [id for id in ids if id not in issued]:
            raise PreflightError(
                f"no valid token has the id {unknown[0]}, so none was revoked; "
                "see `preflight token list`"
            )
        revoked = [issued[id] for id in ids]
        descriptions = [describe_token(t.id, t.role, t.name, t.nodes) for t in revoked]
        with database.write() as connection:
            tokens.revoke_ids(connection, ids)
            count = f"{format_count(len(revoked), 'token')}: " if revoked[1:] else ""
            log_action(connection, f"revoked {count}{'; '.join(descriptions)}")
    if as_json:
        _print_json("revoked", revoked)
    else:
        click.echo("\n".join(f"Revoked {entry}" for entry in descriptions))


def _ids(arguments: Sequence[str]) -> Iterator[str]:
    """Yield the id of each id or token given.

    Anything else is an error that does not repeat the input, which may be most of a token.
    """
    given = [argument for argument in arguments if argument != "-"]
    if "-" in arguments:
        given += sys.stdin.buffer.read().decode(errors="replace").split()
    if not given:
        raise PreflightError("standard input holds no id and no token")
    for number, argument in enumerate(given, 1):
        if argument.startswith(tokens.PREFIX):
            yield token_id(argument)
        elif re.fullmatch(f"[0-9a-f]{{{tokens.ID_DIGITS}}}", argument.lower()):
            yield argument.lower()
        else:
            raise PreflightError(
                f"argument {number} is neither a token nor an id such as 3fa85f64; "
                "see `preflight token list`"
            )


def _database(db: str | None, must_exist: bool = True) -> AbstractContextManager[Database]:
    if db:
        return open_database(db, must_exist)
    return open_server_database(load_server_settings(), must_exist)


def _print_json(key: str, issued: Sequence[TokenInfo]) -> None:
    click.echo(json.dumps({key: [entry.model_dump(mode="json") for entry in issued]}, indent=2))


def _table(issued: Sequence[TokenInfo]) -> str:
    """Format the tokens as a table. `rich` would take many seconds over a whole fleet's tokens."""
    rows = [("ID", "ROLE", "CREATED", "NAME", "NODES")]
    for entry in issued:
        created = f"{entry.created.astimezone():%Y-%m-%d %H:%M}"
        rows.append((entry.id, entry.role, created, entry.name or "-", entry.nodes or "-"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([*map(str.ljust, row[:-1], widths), row[-1]]) for row in rows)
