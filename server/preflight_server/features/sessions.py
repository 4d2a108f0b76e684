"""Dashboard sessions: signing in with a token, and finding out who is signed in."""

from fastapi import Request

from preflight_server.http.auth import identify
from preflight_server.ingest.server_context import Fleet
from preflight_server.store import tokens

# The token whose rights a viewer has. Pages take these from here, as they may not import the store.
Identity = tokens.Bearer
SESSION_SECONDS = tokens.SESSION_SECONDS


def begin_session(fleet: Fleet, request: Request, token: str) -> str | None:
    """Start a session with a token's rights, and return its secret, or None if it may not read."""
    bearer = identify(request, token)
    if not (bearer and bearer.may_read):
        return None
    with fleet.database.write() as connection:
        return tokens.create_session(connection, bearer, fleet.clock())


def find_session(fleet: Fleet, secret: str) -> Identity | None:
    """Return whose session this is, or None if it has ended."""
    with fleet.database.read() as connection:
        return tokens.find_session_bearer(connection, secret, fleet.clock())


def end_session(fleet: Fleet, secret: str) -> None:
    """End a session, if it exists."""
    with fleet.database.write() as connection:
        tokens.delete_session(connection, secret)
