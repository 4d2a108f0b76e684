"""Stores bearer tokens and the dashboard's sessions.

Only digests are stored, so a copy of the database lets nobody in. A browser sends its cookie to
every port of a host, so the cookie holds a session's secret rather than the token.
"""

import hashlib
import secrets
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Literal

from sqlalchemy import Connection, delete, insert, select

from preflight.model import hostlist
from preflight.model.base_record import Record
from preflight.model.errors import PreflightError
from preflight.model.units import to_datetime
from preflight_server.store.sql import is_in
from preflight_server.store.tables import sessions, tokens

Role = Literal["agent", "reader", "tester", "operator"]

PREFIX = "pf_"
ID_DIGITS = 8
MAX_NAME = 64

_SELECT_VALID = select(tokens.c.digest).where(is_in(tokens.c.digest, "digests"))
_SELECT_TAKEN_IDS = select(tokens.c.id).where(is_in(tokens.c.id, "ids"))

SESSION_SECONDS = 7 * 86400
MAX_SESSIONS_PER_TOKEN = 1000  # beyond this, the oldest are ended


@dataclass(frozen=True)
class Bearer:
    """The holder of a token: its role, and for an agent the nodes that it may report for."""

    role: Role
    nodes: frozenset[str] = frozenset()
    digest: str = ""
    is_stored: bool = True  # in our database, where it can be revoked

    @property
    def label(self) -> str:
        """Return a name for the audit log that identifies the token without revealing it."""
        return f"{self.role} token {self.digest[:ID_DIGITS]}"

    @property
    def may_read(self) -> bool:
        return self.role != "agent"

    def may_report_for(self, node: str) -> bool:
        """Return whether this token may send reports for the node."""
        return self.role == "operator" or (self.role == "agent" and node in self.nodes)

    def is_only_for(self, node: str) -> bool:
        """Return whether this is the node's own token, which may report for no other."""
        return self.role == "agent" and self.nodes == {node}


class TokenInfo(Record):
    """What is stored about a token. The token itself is not."""

    id: str
    role: Role
    name: str | None
    nodes: str | None
    created: datetime


def create_token(
    connection: Connection, role: Role, nodes: str | None = None, name: str | None = None
) -> str:
    """Create a token and return it. `nodes` is the host list of an agent's token."""
    folded = hostlist.fold(hostlist.expand(nodes)) if nodes else None
    return create_tokens(connection, role, [folded], name)[0]


def create_tokens(
    connection: Connection, role: Role, scopes: Sequence[str | None], name: str | None = None
) -> list[str]:
    """Create one token for each host list in `scopes`, and return them in that order."""
    if role == "agent" and not all(scopes):
        raise PreflightError("an agent's token needs --nodes: the nodes that it may report for")
    if role != "agent" and any(scopes):
        raise PreflightError("--nodes applies only to an agent's token")
    if name is not None and not (name.strip() and name.isprintable() and len(name) <= MAX_NAME):
        raise PreflightError(f"--name takes 1 to {MAX_NAME} printable characters")
    generated = _generate_tokens(connection, len(scopes))
    shared = {"role": role, "name": name, "created_at": time.time()}
    rows = [
        shared | {"id": token_id(token), "digest": token_digest(token), "nodes": nodes}
        for token, nodes in zip(generated, scopes, strict=True)
    ]
    connection.execute(insert(tokens), rows)
    return generated


def list_tokens(connection: Connection) -> list[TokenInfo]:
    """Return all tokens, oldest first."""
    query = select(tokens).order_by(tokens.c.created_at, tokens.c.nodes, tokens.c.id)
    return [
        TokenInfo.model_validate({**row._mapping, "created": to_datetime(row.created_at)})
        for row in connection.execute(query)
    ]


def revoke_token(connection: Connection, token: str) -> None:
    """Revoke a token, given the token itself."""
    connection.execute(delete(tokens).where(tokens.c.digest == token_digest(token)))


def revoke_ids(connection: Connection, ids: Collection[str]) -> None:
    """Revoke the tokens with these ids."""
    connection.execute(delete(tokens).where(is_in(tokens.c.id, "ids")), {"ids": ids})


def find_bearer(connection: Connection, token: str) -> Bearer | None:
    """Return the holder of a token, or None if it is unknown or revoked."""
    row = connection.execute(select(tokens).where(tokens.c.digest == token_digest(token))).first()
    return Bearer(row.role, expand_scope(row.nodes), row.digest) if row else None


def load_bearers(connection: Connection) -> dict[str, Bearer]:
    """Return the holder of every token, by its digest."""
    rows = connection.execute(select(*tokens.c["role", "nodes", "digest"])).all()
    return {digest: Bearer(role, expand_scope(nodes), digest) for role, nodes, digest in rows}


def filter_valid(connection: Connection, digests: Iterable[str]) -> set[str]:
    """Return those of the digests whose tokens have not been revoked."""
    return set(connection.scalars(_SELECT_VALID, {"digests": list(digests)}))


def token_digest(token: str) -> str:
    """Return the digest under which a token or a session's secret is stored."""
    # 256 random bits cannot be guessed, so a slow password hash would add nothing.
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def token_id(token: str) -> str:
    """Return a token's short public id."""
    return token_digest(token)[:ID_DIGITS]


@lru_cache(maxsize=64)
def expand_scope(nodes: str | None) -> frozenset[str]:
    """Expand a token's host list."""
    return frozenset(hostlist.expand(nodes) if nodes else ())


def create_session(connection: Connection, bearer: Bearer, wall_time: float) -> str:
    """Start a dashboard session, and return the secret for its cookie."""
    secret, is_of_token = secrets.token_urlsafe(32), sessions.c.token == bearer.digest
    newest_first = select(sessions.c.digest).where(is_of_token).order_by(sessions.c.ends_at.desc())
    is_surplus = sessions.c.digest.in_(newest_first.offset(MAX_SESSIONS_PER_TOKEN - 1))
    connection.execute(delete(sessions).where(is_surplus | (sessions.c.ends_at < wall_time)))
    row = {"digest": token_digest(secret), "token": bearer.digest}
    connection.execute(insert(sessions), row | {"ends_at": wall_time + SESSION_SECONDS})
    return secret


def find_session_bearer(connection: Connection, secret: str, wall_time: float) -> Bearer | None:
    """Return the holder of a session, or None if it has expired or its token was revoked."""
    query = (
        select(tokens.c.role, tokens.c.digest)
        .join(sessions, sessions.c.token == tokens.c.digest)
        .where(sessions.c.digest == token_digest(secret), sessions.c.ends_at >= wall_time)
    )
    row = connection.execute(query).first()
    return Bearer(row.role, digest=row.digest) if row else None


def delete_session(connection: Connection, secret: str) -> None:
    """End a dashboard session."""
    connection.execute(delete(sessions).where(sessions.c.digest == token_digest(secret)))


def _generate_tokens(connection: Connection, count: int) -> list[str]:
    """Generate tokens with unused ids. Short ids clash in about 1% of fleets of 10,000 nodes."""
    by_id: dict[str, str] = {}
    while missing := count - len(by_id):
        fresh = (PREFIX + secrets.token_urlsafe(32) for _ in range(missing))
        by_id |= {token_id(token): token for token in fresh}
        for taken in connection.scalars(_SELECT_TAKEN_IDS, {"ids": list(by_id)}):
            del by_id[taken]
    return list(by_id.values())
