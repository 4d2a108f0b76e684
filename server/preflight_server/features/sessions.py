"""Dashboard sessions: signing in with a token, and finding out who is signed in."""

from typing import NamedTuple

from fastapi import Request

from preflight_server.http.auth import identify
from preflight_server.ingest.fleet import Fleet
from preflight_server.store import tokens


class Identity(NamedTuple):
    """The token whose rights a viewer has."""

    role: str
    label: str  # names the token in the audit log


class NewSession(NamedTuple):
    """What the browser's cookie holds, and how long it is valid."""

    secret: str
    lifetime_seconds: int


def begin_session(fleet: Fleet, request: Request, token: str) -> NewSession | None:
    """Start a session with a token's rights. Return None if the token may not read."""
    bearer = identify(request, token)
    if not (bearer and bearer.may_read):
        return None
    with fleet.database.write() as connection:
        return NewSession(
            tokens.create_session(connection, bearer, fleet.clock()), tokens.SESSION_SECONDS
        )


def find_session(fleet: Fleet, secret: str) -> Identity | None:
    """Return whose session this is, or None if it has ended."""
    with fleet.database.read() as connection:
        bearer = tokens.find_session_bearer(connection, secret, fleet.clock())
    return Identity(bearer.role, bearer.label) if bearer else None


def end_session(fleet: Fleet, secret: str) -> None:
    """End a session, if it exists."""
    with fleet.database.write() as connection:
        tokens.delete_session(connection, secret)


def anonymous_identity(request: Request) -> Identity | None:
    """Return the rights of a viewer who has not signed in, or None if reading needs a token."""
    bearer = identify(request, None)
    return Identity(bearer.role, bearer.label) if bearer else None
