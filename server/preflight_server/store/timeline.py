"""Merges one node's audit entries and job events into a single list."""

from heapq import merge
from itertools import islice
from typing import NamedTuple

from sqlalchemy import Connection, case, select

from preflight.model.api import AuditEntry, JobEntry
from preflight_server.store import audit, jobs
from preflight_server.store.tables import job_events


class Cursor(NamedTuple):
    """Where a page starts. It holds positions, so that new entries do not shift a page."""

    audit: int | None = None  # the page starts before this entry
    jobs: int | None = None  # and at this event


class Timeline(NamedTuple):
    """One page of a node's audit entries and job events."""

    entries: list[AuditEntry | JobEntry]
    next: Cursor | None


class _Item(NamedTuple):
    time: float
    position: int
    entry: AuditEntry | JobEntry


def load_page(connection: Connection, node: str, limit: int, before: Cursor) -> Timeline:
    """Return a page of the node's timeline, newest first."""
    logged = audit.load_page(connection, [node], limit + 1, before.audit).audit
    audit_items = [_Item(entry.time.timestamp(), entry.id, entry) for entry in logged]
    job_items = _load_job_events(connection, node, limit + 1, before.jobs)
    shown = list(islice(merge(audit_items, job_items, key=lambda item: -item.time), limit))
    # A position of 0 means that the source has nothing left.
    next_audit = next((item.position + 1 for item in audit_items if item not in shown), 0)
    next_job = next((item.position for item in job_items if item not in shown), 0)
    following = Cursor(next_audit, next_job) if next_audit or next_job else None
    return Timeline([item.entry for item in shown], following)


def _load_job_events(
    connection: Connection, node: str, limit: int, start: int | None
) -> list[_Item]:
    """Load a node's job events, newest first. None is dated after it was received."""
    columns, position = job_events.c, job_events.c.position
    happened = case((columns.time < columns.received_at, columns.time), else_=columns.received_at)
    query = select(job_events, happened.label("happened")).where(columns.node == node)
    if start is not None:
        if (time := connection.scalar(select(happened).where(position == start))) is None:
            return []
        query = query.where((happened < time) | ((happened == time) & (position <= start)))
    rows = connection.execute(query.order_by(happened.desc(), position.desc()).limit(limit))
    return [_Item(row.happened, row.position, jobs.to_entry(row)) for row in rows]
