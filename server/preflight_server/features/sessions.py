"""The sessions of those who have signed in to the dashboard."""

from preflight_server.ingest.fleet import Fleet
from preflight_server.store import tokens
from preflight_server.store.tokens import LIFE_SECONDS as LIFE_SECONDS
from preflight_server.store.tokens import Bearer as Bearer


def begin_session(fleet: Fleet, bearer: Bearer) -> str:
    """Starts a session with a token's rights, and returns its secret."""
    with fleet.database.write() as connection:
        return tokens.begin(connection, bearer, fleet.clock())


def find_session(fleet: Fleet, secret: str) -> Bearer | None:
    """Returns whose session this is, or None if it has ended."""
    with fleet.database.read() as connection:
        return tokens.find(connection, secret, fleet.clock())


def end_session(fleet: Fleet, secret: str) -> None:
    """Ends a session, if it exists."""
    with fleet.database.write() as connection:
        tokens.end(connection, secret)
