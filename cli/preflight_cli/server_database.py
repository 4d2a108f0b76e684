"""Opens the server's database from a command, and issues tokens in it."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import Connection

from preflight.model import hostlist
from preflight.model.settings import Settings
from preflight_cli.options import whoami
from preflight_server.store import audit, tokens
from preflight_server.store.database import Database, open_database


@contextmanager
def open_server_database(settings: Settings, must_exist: bool = False) -> Iterator[Database]:
    """Open the database. Root does so as the owner of `state_dir`, which is the server's user.

    The server can then write any file that this makes, and PostgreSQL sees the user that it knows.
    """
    user, group = os.geteuid(), os.getegid()
    if user == 0 and settings.state_dir.is_dir():
        owner = settings.state_dir.stat()
        os.setegid(owner.st_gid)
        os.seteuid(owner.st_uid)
    try:
        with open_database(settings.database_url, must_exist) as database:
            yield database
    finally:
        os.seteuid(user)
        os.setegid(group)


def sqlite_file(settings: Settings) -> Path | None:
    """Return the database's file, or None for PostgreSQL."""
    scheme, _, path = settings.database_url.partition(":///")
    return Path(path) if scheme.startswith("sqlite") else None


def issue_tokens(
    connection: Connection, role: tokens.Role, scopes: Sequence[str | None], name: str | None
) -> list[str]:
    """Create a token for each host list in `scopes`, and log that."""
    created = tokens.create_tokens(connection, role, scopes, name)
    if len(created) > 1:
        nodes = hostlist.fold(filter(None, scopes))
        what = f"{len(created)} agent tokens{_named(name)}, one for each of {nodes}"
    else:
        what = describe_token(tokens.token_id(created[0]), role, name, scopes[0])
    log_action(connection, f"created {what}")
    return created


def log_action(connection: Connection, message: str) -> None:
    """Add an entry to the audit log, in the name of whoever runs this command."""
    actor = audit.format_actor(whoami(), "database access")
    audit.append(connection, time.time(), "operator", None, message, actor)


def describe_token(id: str, role: str, name: str | None, nodes: str | None) -> str:
    """Return the words for a token in the audit log."""
    return f"{role} token {id}{_named(name)}" + (f" for {nodes}" if nodes else "")


def _named(name: str | None) -> str:
    return f" ({name})" if name else ""
