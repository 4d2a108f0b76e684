"""Deletes history that is older than the site's retention periods. Current state is kept."""

from collections.abc import Callable, Collection
from itertools import takewhile
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, Table, delete, false, select, true

from preflight.model.settings import Settings
from preflight_server.ingest.server_context import Fleet
from preflight_server.store import reports, singletons, snapshots, tables, uptime_clock
from preflight_server.store.audit import WEBHOOK_CURSOR_KEY, WebhookCursor, last_position
from preflight_server.store.faults import RETENTION_SECONDS

DAY = 86400
THIN_AFTER_SECONDS = 2 * DAY
AUDIT_BATCH_SIZE = 500
UNSENT_EXTRA_SECONDS = 30 * DAY  # for an audit entry that the webhook has yet to send


class Rule(NamedTuple):
    """Which rows of a table expire, after how long, and how many are deleted at a time."""

    table: Table
    condition: ColumnElement[bool]
    seconds: float
    batch_size: int = 500
    keep_some: Callable[[Connection, Collection[int]], set[int]] | None = None  # returns those kept


def prune(fleet: Fleet) -> bool:
    """Delete one batch of expired rows, and return whether there may be more."""
    with fleet.database.read() as connection:
        now = uptime_clock.seconds_up(connection, fleet.clock())
    for table, condition, seconds, batch_size, keep_some in _rules(fleet.settings):
        is_old = condition & (table.c.stored_at < now - seconds)
        oldest = select(table.c.position).where(is_old).order_by(table.c.stored_at)
        with fleet.database.read() as connection:
            positions = connection.scalars(oldest.limit(batch_size)).all()
        if positions:
            with fleet.database.write() as connection:
                kept = keep_some(connection, positions) if keep_some else set()
                connection.execute(delete(table).where(table.c.position.in_(set(positions) - kept)))
        if len(positions) == batch_size:
            return True
    return _prune_audit(fleet, now)


def _prune_audit(fleet: Fleet, now: float) -> bool:
    """Delete the oldest audit entries, and return whether there may be more.

    They carry only a wall time, which may be wrong. So an entry must also be older than every
    report of the last `keep_days` on the uptime clock.
    """
    wall_time, keep = fleet.clock(), fleet.settings.keep_days * DAY
    if now < keep:
        return False
    report, audit = tables.reports.c, tables.audit
    is_kept = (report.is_routine == false()) & (report.stored_at >= now - keep)
    first_kept = select(report.received_at).where(is_kept).order_by(report.stored_at).limit(1)
    with fleet.database.read() as connection:
        cutoff = min(wall_time - keep, connection.scalar(first_kept) or wall_time)
        sent = singletons.load(connection, WEBHOOK_CURSOR_KEY, WebhookCursor).position
        # The last entry stays, or SQLite would reuse its id.
        oldest = select(audit.c.position, audit.c.time).where(
            audit.c.position < last_position(connection), audit.c.time <= wall_time
        )
        rows = connection.execute(oldest.order_by(audit.c.position).limit(AUDIT_BATCH_SIZE)).all()

    def is_old(row: Row[Any]) -> bool:
        is_unsent = sent is not None and row.position > sent
        return bool(row.time < cutoff - (UNSENT_EXTRA_SECONDS if is_unsent else 0))

    if expired := [row.position for row in takewhile(is_old, rows)]:
        with fleet.database.write() as connection:
            connection.execute(delete(audit).where(audit.c.position.in_(expired)))
    return len(expired) == AUDIT_BATCH_SIZE


def _rules(settings: Settings) -> list[Rule]:
    routine, seconds = settings.keep_routine_days * DAY, settings.keep_days * DAY
    base_seconds = max(seconds, routine + reports.BASE_SECONDS)
    is_routine, keep_last = tables.reports.c.is_routine, reports.keep_last_check_reports
    fault_history = tables.faults, tables.exposure_periods, tables.part_periods
    return [
        Rule(tables.reports, tables.reports.c.is_short_lived == true(), THIN_AFTER_SECONDS),
        # In this order, so that no report is deleted before those that are compressed against it.
        Rule(tables.reports, is_routine == true(), routine, keep_some=keep_last),
        Rule(tables.reports, is_routine == false(), base_seconds),
        Rule(tables.job_events, true(), seconds),
        Rule(tables.fabric_runs, true(), seconds, batch_size=4),  # each may be megabytes
        Rule(tables.snapshots, snapshots.IS_EXPENDABLE, seconds, batch_size=4),
        *(Rule(table, true(), RETENTION_SECONDS) for table in fault_history),
    ]
