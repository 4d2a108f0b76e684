"""One node's audit entries and job events, as one list."""

from dataclasses import dataclass
from heapq import merge
from itertools import islice
from typing import NamedTuple

from sqlalchemy import Connection, case, select

from preflight.model.api import AuditEntry, JobEntry
from preflight.model.report import JobEvent
from preflight.model.units import moment
from preflight_server.store import audit
from preflight_server.store.tables import job_events


class Cursor(NamedTuple):
    """By position, so that nothing that arrives meanwhile shifts a page."""

    audit: int | None = None  # the page starts before this entry
    jobs: int | None = None  # and at this event


@dataclass(frozen=True)
class Timeline:
    entries: list[AuditEntry | JobEntry]
    next: Cursor | None


class _Placed(NamedTuple):
    time: float
    position: int
    entry: AuditEntry | JobEntry


def page(connection: Connection, node: str, limit: int, before: Cursor) -> Timeline:
    """Newest first."""
    logged = audit.page(connection, node, limit + 1, before.audit).audit
    sources = (
        [_Placed(entry.time.timestamp(), entry.id, entry) for entry in logged],
        _jobs(connection, node, limit + 1, before.jobs),
    )
    shown = list(islice(merge(*sources, key=lambda each: -each.time), limit))
    entry, job = (next((e.position for e in each if e not in shown), 0) for each in sources)
    following = Cursor(entry and entry + 1, job) if entry or job else None
    return Timeline([each.entry for each in shown], following)


def _jobs(connection: Connection, node: str, limit: int, start: int | None) -> list[_Placed]:
    """An event may be told of late, but not early, whatever the node's clock says."""
    told, position = job_events.c, job_events.c.position
    happened = case((told.time < told.received_at, told.time), else_=told.received_at)
    query = select(job_events, happened.label("happened")).where(told.node == node)
    if start is not None:
        if (time := connection.scalar(select(happened).where(position == start))) is None:
            return []
        query = query.where((happened < time) | ((happened == time) & (position <= start)))
    found = []
    for row in connection.execute(query.order_by(happened.desc(), position.desc()).limit(limit)):
        event = JobEvent.model_validate_json(row.body)
        entry = JobEntry(**dict(event), node=node, received=moment(row.received_at))
        found.append(_Placed(row.happened, row.position, entry))
    return found
