"""Deletes what is older than the site keeps. Current state is never deleted."""

from collections.abc import Callable, Collection
from itertools import takewhile
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, Table, delete, false, select, true

from preflight.model.settings import Settings
from preflight_server.ingest.fleet import Fleet
from preflight_server.store import reports as history
from preflight_server.store import singletons, uptime
from preflight_server.store.audit import WEBHOOK_CURSOR, WebhookCursor, last_position
from preflight_server.store.faults import KEPT_SECONDS
from preflight_server.store.tables import (
    audit,
    fabric_runs,
    faults,
    job_events,
    reports,
    stays,
    watches,
)

DAY = 86400
AUDIT_AT_ONCE = 500
UNSENT_EXTRA_SECONDS = 30 * DAY  # for an audit entry that the webhook has yet to send


class Rule(NamedTuple):
    table: Table
    which: ColumnElement[bool]
    seconds: float
    at_once: int = 500
    spare: Callable[[Connection, Collection[int]], set[int]] | None = None  # gives those that stay


def prune(fleet: Fleet) -> bool:
    """One short step. Says whether there may be more."""
    with fleet.database.read() as connection:
        now = uptime.seconds_up(connection, fleet.clock())
    for table, which, seconds, at_once, spare in _rules(fleet.settings):
        is_old = which & (table.c.stored_at < now - seconds)
        oldest = select(table.c.position).where(is_old).order_by(table.c.stored_at).limit(at_once)
        with fleet.database.read() as connection:
            positions = connection.scalars(oldest).all()
        if positions:
            with fleet.database.write() as connection:
                gone = set(positions) - (spare(connection, positions) if spare else set())
                connection.execute(delete(table).where(table.c.position.in_(gone)))
        if len(positions) == at_once:
            return True
    return _prune_audit(fleet, now)


def _prune_audit(fleet: Fleet, now: float) -> bool:
    """Delete the oldest audit entries, and say whether there may be more.

    They carry only a date, which may be wrong. So an entry must also be older than every report
    of the last `keep_days` on the uptime clock.
    """
    wall_time, keep = fleet.clock(), fleet.settings.keep_days * DAY
    if now < keep:
        return False
    kept = (reports.c.is_routine == false()) & (reports.c.stored_at >= now - keep)
    first_kept = select(reports.c.received_at).where(kept).order_by(reports.c.stored_at).limit(1)
    with fleet.database.read() as connection:
        cutoff = min(wall_time - keep, connection.scalar(first_kept) or wall_time)
        sent = singletons.load(connection, WEBHOOK_CURSOR, WebhookCursor).position
        # The last one stays, or SQLite would give out its id again.
        oldest = select(audit.c.position, audit.c.time).where(
            audit.c.position < last_position(connection), audit.c.time <= wall_time
        )
        rows = connection.execute(oldest.order_by(audit.c.position).limit(AUDIT_AT_ONCE)).all()

    def is_old(row: Row[Any]) -> bool:
        is_unsent = sent is not None and row.position > sent
        return bool(row.time < cutoff - (UNSENT_EXTRA_SECONDS if is_unsent else 0))

    if gone := [row.position for row in takewhile(is_old, rows)]:
        with fleet.database.write() as connection:
            connection.execute(delete(audit).where(audit.c.position.in_(gone)))
    return len(gone) == AUDIT_AT_ONCE


def _rules(settings: Settings) -> list[Rule]:
    routine, rest = settings.keep_routine_days * DAY, settings.keep_days * DAY
    return [
        # In this order, so that no report goes before those that are packed against it.
        Rule(reports, reports.c.is_routine == true(), routine, spare=history.keep_last_checks),
        Rule(reports, reports.c.is_routine == false(), max(rest, routine + history.BASE_SECONDS)),
        Rule(job_events, true(), rest),
        Rule(fabric_runs, true(), rest, at_once=4),  # each may be megabytes
        *(Rule(table, true(), KEPT_SECONDS) for table in (faults, watches, stays)),
    ]
