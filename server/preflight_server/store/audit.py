"""The audit log: every change of state, drain, alert and operator action, in order."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, bindparam, func, insert, select

from preflight.model.api import AuditEntry, AuditKind, AuditPage
from preflight.model.record import MAX_TEXT, Record, clip, strip_invisible
from preflight.model.units import to_datetime
from preflight_server.store import singletons
from preflight_server.store.tables import audit

SERVER_ACTOR = "server"
WEBHOOK_CURSOR_KEY = "webhook"
HOUR = 3600
MAX_PER_HOUR = 20  # for one node and kind; enough to replace all of its GPUs and NICs

_LATEST_TIMES = (
    select(audit.c.time)
    .where(audit.c.node == bindparam("node"), audit.c.kind == bindparam("kind"))
    .order_by(audit.c.position.desc())
    .limit(MAX_PER_HOUR)
)


class WebhookCursor(Record):
    """The audit entries that the webhook has sent so far."""

    position: int | None = None  # all entries up to here are sent; None if no webhook is set
    alert_position: int = 0  # the last alert sent; alerts are sent ahead of other entries


def format_actor(person: str | None, token: str) -> str:
    """Name who acted. The token is always included, since anyone can type any name."""
    return f"{person} ({token})" if person else token


def append(
    connection: Connection,
    wall_time: float,
    kind: AuditKind,
    node: str | None,
    message: str,
    actor: str = SERVER_ACTOR,
) -> None:
    """Add an entry, unless the node has reached its hourly limit for that kind.

    The limit keeps one agent from flooding the log and the webhook. Operator actions have none.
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


def load_page(
    connection: Connection, node: str | None, limit: int, before: int | None
) -> AuditPage:
    """Return a page of entries, newest first, for one node or for all."""
    query = select(audit).order_by(audit.c.position.desc()).limit(limit + 1)
    if node is not None:
        query = query.where(audit.c.node == node)
    if before is not None:
        query = query.where(audit.c.position < before)
    entries = [_to_entry(row) for row in connection.execute(query)]
    return AuditPage(audit=entries[:limit], next=entries[limit - 1].id if entries[limit:] else None)


def load_unsent(connection: Connection, limit: int) -> list[AuditEntry]:
    """Return the entries that the webhook has yet to send: alerts first, each group in order."""
    cursor = singletons.load(connection, WEBHOOK_CURSOR_KEY, WebhookCursor)
    is_routine = audit.c.kind != "alert"
    query = select(audit).where(
        audit.c.position > (cursor.position or 0),
        is_routine | (audit.c.position > cursor.alert_position),
    )
    rows = connection.execute(query.order_by(is_routine, audit.c.position).limit(limit))
    return [_to_entry(row) for row in rows]


def mark_sent(connection: Connection, entries: Sequence[AuditEntry]) -> None:
    """Move the webhook's cursor past these entries, which must be the first unsent ones."""
    cursor = singletons.load(connection, WEBHOOK_CURSOR_KEY, WebhookCursor)
    positions = {}
    for entry in entries:
        positions["alert_position" if entry.kind == "alert" else "position"] = entry.id
    singletons.save(connection, WEBHOOK_CURSOR_KEY, cursor.model_copy(update=positions))


def last_position(connection: Connection) -> int:
    """Return the position of the newest entry, or 0 if the log is empty."""
    return connection.scalar(select(func.max(audit.c.position))) or 0


def _to_entry(row: Row[Any]) -> AuditEntry:
    fields = {**row._mapping, "id": row.position, "time": to_datetime(row.time)}
    # Release 0.1 stored invisible characters.
    cleaned = {"actor": strip_invisible(row.actor), "message": strip_invisible(row.message)}
    return AuditEntry.model_validate(fields | cleaned)
