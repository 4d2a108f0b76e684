"""Stores the job events that the hooks report: which job ran where, and when."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, bindparam, func, insert, select

from preflight.analysis.slow_job.evidence import HookEvent
from preflight.model.api import JobEntry, JobPage
from preflight.model.report import JobEvent
from preflight.model.units import to_datetime
from preflight_server.store.sql import execute_each, is_in, select_page
from preflight_server.store.tables import job_events

EVENTS_SEARCHED = 20_000  # how many events are searched for one page of recent jobs

_SELECT_STORED = select(job_events.c.job, job_events.c.event, job_events.c.time).where(
    job_events.c.node == bindparam("node"), is_in(job_events.c.job, "jobs")
)


def append(
    connection: Connection, node: str, events: Sequence[JobEvent], wall_time: float, now: float
) -> None:
    """Store a node's new job events. An agent repeats them until a report is acknowledged."""
    new = {(event.job, event.event, event.time.timestamp()): event for event in events}
    stored = connection.execute(_SELECT_STORED, {"node": node, "jobs": {e.job for e in events}})
    for row in stored:
        new.pop(row._tuple(), None)
    rows = [
        {"node": node, "job": job, "event": kind, "time": time, "received_at": wall_time}
        | {"stored_at": now, "body": event.model_dump_json(exclude_none=True)}
        for (job, kind, time), event in new.items()
    ]
    execute_each(connection, insert(job_events), rows)


def load_page(
    connection: Connection, node: str | None, job: str | None, limit: int, before: int | None
) -> JobPage:
    """Return a page of job events, the last to arrive first."""
    filters = {key: value for key, value in (("node", node), ("job", job)) if value is not None}
    query = select(job_events).filter_by(**filters)
    rows, following = select_page(connection, query, limit, before)
    return JobPage(jobs=list(map(to_entry, rows)), next=following)


def to_entry(row: Row[Any]) -> JobEntry:
    """Convert a row of `job_events` to its form in the API."""
    event = JobEvent.model_validate_json(row.body)
    return JobEntry(**dict(event), node=row.node, received=to_datetime(row.received_at))


def load_events(connection: Connection, job: str) -> list[HookEvent]:
    """Return all events of a job. None is dated after it was received, whatever its node says."""
    columns = job_events.c
    query = select(columns.time, columns.received_at, columns.node, columns.event, columns.position)
    rows = connection.execute(query.where(columns.job == job)).all()
    return [HookEvent(min(time, received_at), *rest) for time, received_at, *rest in rows]


def load_event(connection: Connection, position: int) -> JobEvent:
    """Return the event that is stored at a position."""
    body = connection.execute(select(job_events.c.body).filter_by(position=position)).scalar_one()
    return JobEvent.model_validate_json(body)


def find_recent_jobs(connection: Connection, limit: int, before: int | None) -> dict[str, int]:
    """Return the jobs with events before a position, latest first, with each one's last."""
    events = select(job_events.c.job, job_events.c.position).order_by(job_events.c.position.desc())
    if before is not None:
        events = events.where(job_events.c.position < before)
    latest = events.limit(EVENTS_SEARCHED).subquery().c
    last = func.max(latest.position)
    query = select(latest.job, last).group_by(latest.job).order_by(last.desc()).limit(limit)
    return dict(connection.execute(query).tuples().all())
