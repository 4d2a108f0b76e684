"""Which job ran where and when, as the hooks saw it."""

from collections.abc import Sequence

from sqlalchemy import Connection, bindparam, func, insert, select

from preflight.analysis.slow_job.evidence import Told
from preflight.model.api import JobEntry, JobPage
from preflight.model.report import JobEvent
from preflight.model.units import moment
from preflight_server.store.sql import among
from preflight_server.store.tables import job_events

LATEST_EVENTS = 20_000  # among which a page of recent jobs is sought

_KNOWN = select(job_events.c.job, job_events.c.event, job_events.c.time).where(
    job_events.c.node == bindparam("node"), among(job_events.c.job, "jobs")
)


def append(
    connection: Connection, node: str, events: Sequence[JobEvent], wall_time: float, now: float
) -> None:
    """An agent tells of an event again until one of its reports is acknowledged."""
    told = {(each.job, each.event, each.time.timestamp()): each for each in events}
    for known in connection.execute(_KNOWN, {"node": node, "jobs": {e.job for e in events}}):
        told.pop(known._tuple(), None)
    shared = {"node": node, "received_at": wall_time, "stored_at": now}
    rows = [
        shared
        | {"job": job, "event": kind, "time": time, "body": each.model_dump_json(exclude_none=True)}
        for (job, kind, time), each in told.items()
    ]
    if rows:
        connection.execute(insert(job_events), rows)


def page(
    connection: Connection, node: str | None, job: str | None, limit: int, before: int | None
) -> JobPage:
    """The last to arrive first."""
    wanted = {key: value for key, value in (("node", node), ("job", job)) if value is not None}
    query = select(job_events).filter_by(**wanted).order_by(job_events.c.position.desc())
    query = query if before is None else query.where(job_events.c.position < before)
    rows = connection.execute(query.limit(limit + 1)).all()
    entries = [
        JobEntry(
            **dict(JobEvent.model_validate_json(row.body)),
            node=row.node,
            received=moment(row.received_at),
        )
        for row in rows[:limit]
    ]
    return JobPage(jobs=entries, next=rows[limit - 1].position if rows[limit:] else None)


def told_of(connection: Connection, job: str) -> list[Told]:
    """An event may be told of late, but not early, whatever the node's clock says."""
    told = job_events.c
    query = select(told.time, told.received_at, told.node, told.event, told.position)
    rows = connection.execute(query.where(told.job == job)).all()
    return [Told(min(time, received_at), *rest) for time, received_at, *rest in rows]


def event_at(connection: Connection, position: int) -> JobEvent:
    body = connection.execute(select(job_events.c.body).filter_by(position=position)).scalar_one()
    return JobEvent.model_validate_json(body)


def last_heard_of(connection: Connection, limit: int, before: int | None) -> dict[str, int]:
    """Jobs, the latest first, each with the position of its last event before that one."""
    events = select(job_events.c.job, job_events.c.position).order_by(job_events.c.position.desc())
    events = events if before is None else events.where(job_events.c.position < before)
    latest = events.limit(LATEST_EVENTS).subquery().c
    last = func.max(latest.position)
    query = select(latest.job, last).group_by(latest.job).order_by(last.desc()).limit(limit)
    return dict(connection.execute(query).tuples().all())
