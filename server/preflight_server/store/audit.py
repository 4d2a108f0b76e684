"""Every change of state, drain and operator's action, in order."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, bindparam, func, insert, select

from preflight.model.api import AuditEntry, AuditKind, AuditPage
from preflight.model.report import MAX_TEXT, Record, clip, visible
from preflight.model.units import moment
from preflight_server.store import singletons
from preflight_server.store.tables import audit

SERVER = "server"
WEBHOOK_CURSOR = "webhook"
HOUR = 3600
MAX_PER_HOUR = 20  # of one kind, for one node: enough for all of its GPUs and NICs to be replaced

_LATEST_TIMES = (
    select(audit.c.time)
    .where(audit.c.node == bindparam("node"), audit.c.kind == bindparam("kind"))
    .order_by(audit.c.position.desc())
    .limit(MAX_PER_HOUR)
)


class WebhookCursor(Record):
    """How far the webhook has got."""

    position: int | None = None  # all up to here are sent; None while there is no webhook
    alert_position: int = 0  # of the last alert sent, since alerts go ahead


def actor_of(person: str | None, token: str) -> str:
    """A name is only what its bearer typed, so the token always stands beside it."""
    return f"{person} ({token})" if person else token


def append(
    connection: Connection,
    wall_time: float,
    kind: AuditKind,
    node: str | None,
    message: str,
    actor: str = SERVER,
) -> None:
    """Add an entry, unless the node has had its share of that kind in this hour of the clock.

    The limit keeps one agent from flooding the log and the webhook. Operators' actions have none.
    """
    row = {"time": wall_time, "kind": kind, "node": node}
    if node is not None and kind != "operator":
        times = connection.scalars(_LATEST_TIMES, {"node": node, "kind": kind})
        count = sum(time // HOUR == wall_time // HOUR for time in times)
        if count == MAX_PER_HOUR:
            return
        if count == MAX_PER_HOUR - 1:
            notice = f" (no more '{kind}' entries are logged for this node this hour)"
            message = clip(message, MAX_TEXT - len(notice)) + notice
    connection.execute(
        insert(audit), row | {"actor": clip(actor), "message": clip(message, MAX_TEXT)}
    )


def page(connection: Connection, node: str | None, limit: int, before: int | None) -> AuditPage:
    """Newest first."""
    query = select(audit).order_by(audit.c.position.desc()).limit(limit + 1)
    query = query if node is None else query.where(audit.c.node == node)
    query = query if before is None else query.where(audit.c.position < before)
    entries = [_entry(row) for row in connection.execute(query)]
    return AuditPage(audit=entries[:limit], next=entries[limit - 1].id if entries[limit:] else None)


def unsent(connection: Connection, limit: int) -> list[AuditEntry]:
    """Return the entries that the webhook has yet to send: alerts first, each group in order."""
    cursor = singletons.load(connection, WEBHOOK_CURSOR, WebhookCursor)
    is_routine = audit.c.kind != "alert"
    query = select(audit).where(
        audit.c.position > (cursor.position or 0),
        is_routine | (audit.c.position > cursor.alert_position),
    )
    rows = connection.execute(query.order_by(is_routine, audit.c.position).limit(limit))
    return [_entry(row) for row in rows]


def mark_sent(connection: Connection, entries: Sequence[AuditEntry]) -> None:
    """Move the webhook's cursor past entries that were the first of `unsent`."""
    cursor = singletons.load(connection, WEBHOOK_CURSOR, WebhookCursor)
    moved = {"alert_position" if e.kind == "alert" else "position": e.id for e in entries}
    singletons.save(connection, WEBHOOK_CURSOR, cursor.model_copy(update=moved))


def last_position(connection: Connection) -> int:
    return connection.scalar(select(func.max(audit.c.position))) or 0


def _entry(row: Row[Any]) -> AuditEntry:
    fields = {**row._mapping, "id": row.position, "time": moment(row.time)}
    # Release 0.1 stored invisible characters.
    return AuditEntry.model_validate(fields | {k: visible(fields[k]) for k in ("actor", "message")})
