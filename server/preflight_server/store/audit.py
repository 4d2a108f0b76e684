"""The audit log: every change of state, drain, alert and operator action, in order."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, bindparam, func, insert, select

from preflight.model.api import AuditEntry, AuditKind, AuditPage
from preflight.model.base_record import MAX_TEXT, Record, clip, strip_invisible
from preflight.model.report import Action
from preflight.model.units import to_datetime
from preflight_server.store import singletons
from preflight_server.store.sql import is_in, select_page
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
    action: Action | None = None,
) -> None:
    """Add an entry, unless the node has reached its hourly limit for that kind.

    The limit keeps one agent from flooding the log and the webhook. Operator actions have none.
    """
    row = {"time": wall_time, "kind": kind, "node": node, "actor": clip(actor), "action": action}
    if node is not None and kind != "operator":
        times = connection.scalars(_LATEST_TIMES, {"node": node, "kind": kind})
        count = sum(time // HOUR == wall_time // HOUR for time in times)
        if count == MAX_PER_HOUR:
            return
        if count == MAX_PER_HOUR - 1:
            notice = f" (no more '{kind}' entries are logged for this node this hour)"
            message = clip(message, MAX_TEXT - len(notice)) + notice
    connection.execute(insert(audit), row | {"message": clip(message, MAX_TEXT)})


def load_page(
    connection: Connection,
    nodes: Sequence[str] | None,
    limit: int,
    before: int | None,
    kind: AuditKind | None = None,
    since: float | None = None,
) -> AuditPage:
    """Return a page of entries, newest first, for some nodes or for all."""
    query = select(audit) if kind is None else select(audit).filter_by(kind=kind)
    if since is not None:
        query = query.where(audit.c.time >= since)
    if nodes and len(nodes) == 1:  # the index has one node's entries in order
        query = query.filter_by(node=nodes[0])
    elif nodes is not None:
        query = query.where(is_in(audit.c.node)).params(names=nodes)
    rows, following = select_page(connection, query, limit, before)
    return AuditPage(audit=list(map(_to_entry, rows)), next=following)


def is_repeat(connection: Connection, since: float, node: str, message: str, actor: str) -> bool:
    """Return whether this is the latest action on a node, and was taken after `since`."""
    latest = load_page(connection, [node], 1, None, "operator", since).audit
    return [(entry.message, entry.actor) for entry in latest] == [(message, actor)]


def load_unsent(connection: Connection, limit: int) -> list[AuditEntry]:
    """Return the entries that the webhook has yet to send: alerts first, each group in order.

    It is not sent the drains for benchmarks, which would drown out the others.
    """
    cursor = singletons.load(connection, WEBHOOK_CURSOR_KEY, WebhookCursor)
    is_routine = audit.c.kind != "alert"
    query = select(audit).where(
        audit.c.position > (cursor.position or 0),
        audit.c.kind != "benchmark",
        is_routine | (audit.c.position > cursor.alert_position),
    )
    rows = connection.execute(query.order_by(is_routine, audit.c.position).limit(limit))
    return [_to_entry(row) for row in rows]


def mark_sent(connection: Connection, entries: Sequence[AuditEntry]) -> None:
    """Move the webhook's cursor past these entries, which must be the first unsent ones."""
    cursor = singletons.load(connection, WEBHOOK_CURSOR_KEY, WebhookCursor)
    positions = {"alert_position" if e.kind == "alert" else "position": e.id for e in entries}
    singletons.save(connection, WEBHOOK_CURSOR_KEY, cursor.model_copy(update=positions))


def last_position(connection: Connection) -> int:
    """Return the position of the newest entry, or 0 if the log is empty."""
    return connection.scalar(select(func.max(audit.c.position))) or 0


def _to_entry(row: Row[Any]) -> AuditEntry:
    fields = {**row._mapping, "id": row.position, "time": to_datetime(row.time)}
    # Release 0.1 stored invisible characters.
    cleaned = {"actor": strip_invisible(row.actor), "message": strip_invisible(row.message)}
    return AuditEntry.model_validate(fields | cleaned)
