"""Caches the cohorts' members in memory, so that only the nodes that have run since are read."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Column, Connection, Row, bindparam, false, func, select

from preflight.analysis.node_selection import (
    RelativeSpeed,
    compute_relative_speeds,
    penalise_stragglers,
)
from preflight.analysis.stragglers.cohort_arrays import CohortTable, Member
from preflight_server.store import uptime_clock
from preflight_server.store.cohorts import suspects
from preflight_server.store.cohorts.member_encoding import decode_member
from preflight_server.store.cohorts.members import COHORT
from preflight_server.store.database import Database, lock_with_timeout
from preflight_server.store.tables import cohorts, members, reports

# The members are joined into one row. SQLite's driver releases the GIL at each row, and in a busy
# server waits a long time to get it back.
MEMBERS_PER_QUERY = 250
SAME_LAG_SECONDS = 5

_IN_COHORT = members.c.cohort == bindparam("id")
_SELECT_NAMES = select(func.aggregate_strings(members.c.node, " ")).where(_IN_COHORT)
_SELECT_SPEED_COHORTS = (
    select(*cohorts.c["id", "birth", "changes", "last_removal", "definition"])
    .where(cohorts.c.definition.is_not(None))
    .order_by(cohorts.c.id)
)
_SELECT_LAG = (
    select(reports.c.received_at - reports.c.stored_at)
    .where(reports.c.is_routine == false(), reports.c.stored_at >= bindparam("at"))
    .order_by(reports.c.stored_at)
    .limit(1)
)


@dataclass
class _Cached:
    birth: str
    changes: int
    table: CohortTable


class CohortCache:
    """Each cohort's members, parsed from one text column of `members`."""

    def __init__(self, texts: Column[str] = members.c.body) -> None:
        page = (
            select(members.c.last_change, texts.label("text"))
            .where(_IN_COHORT, members.c.last_change > bindparam("after"))
            .order_by(members.c.last_change)
            .limit(bindparam("limit"))
        ).subquery()
        joined = func.aggregate_strings(page.c.text, "\n")
        self._query = select(func.max(page.c.last_change), joined)
        self._cached: dict[str, _Cached] = {}

    def load_table(self, connection: Connection, cohort: Row[Any]) -> CohortTable:
        """Return a cohort's current members. `cohort` must be read in the same transaction."""
        cached = self._cached.pop(cohort.id, None)  # so that a failure leaves no partial entry
        if cached is None or cached.birth != cohort.birth or cached.changes > cohort.changes:
            cached = _Cached(cohort.birth, 0, CohortTable())
        table = cached.table
        if table.nodes and cohort.last_removal > cached.changes:
            present = connection.execute(_SELECT_NAMES, {"id": cohort.id}).scalar_one().split()
            table.remove(set(table.nodes).difference(present))
        # No two members of a cohort have the same `last_change`, so it can be the page cursor.
        after, changed = cached.changes, list[Member]()
        while after is not None and after < cohort.changes:
            page = {"id": cohort.id, "after": after, "limit": MEMBERS_PER_QUERY}
            after, lines = connection.execute(self._query, page).one()
            changed += map(decode_member, lines.split("\n") if lines else ())
        table.update(changed)
        self._cached[cohort.id] = _Cached(cohort.birth, cohort.changes, table)
        return table

    def drop_deleted(self, connection: Connection) -> None:
        """Forget the cohorts that are no longer in the database."""
        if len(self._cached) > connection.execute(select(func.count(cohorts.c.id))).scalar_one():
            for deleted in self._cached.keys() - connection.scalars(select(cohorts.c.id)).all():
                del self._cached[deleted]


class RelativeSpeedCache:
    """Each node's speed relative to its peers, recomputed only when a cohort has changed."""

    def __init__(self, database: Database) -> None:
        self._database, self._lock = database, threading.Lock()
        self._summaries = CohortCache(members.c.gist)
        self._cohorts: Sequence[Row[Any]] = []
        self._behind: set[str] = set()
        self._speeds: Mapping[str, RelativeSpeed] = {}

    def by_node(self) -> Mapping[str, RelativeSpeed]:
        """Return the relative speed of each benchmarked node. Times are on the uptime clock."""
        with lock_with_timeout(self._lock, "the server is busy reading the fleet's benchmarks"):
            # The transaction starts under the lock, or it could be older than the cache.
            with self._database.read() as connection:
                cohort_rows = connection.execute(_SELECT_SPEED_COHORTS).all()
                behind = suspects.nodes_behind_peers(connection)
                if (cohort_rows, behind) != (self._cohorts, self._behind):
                    self._summaries.drop_deleted(connection)
                    definitions = (COHORT.validate_json(row.definition) for row in cohort_rows)
                    tables = (self._summaries.load_table(connection, row) for row in cohort_rows)
                    speeds = compute_relative_speeds(zip(definitions, tables, strict=True))
                    self._speeds = penalise_stragglers(speeds, behind)
                    self._cohorts, self._behind = cohort_rows, behind
            return self._speeds


def to_wall_times(
    connection: Connection, times: set[float], wall_time: float
) -> dict[float, float]:
    """Map the uptime-clock times of stored reports to wall times.

    Evidence also ages while the server is down, so its age must be measured in wall time. The
    uptime clock only ever falls further behind, so a range of times with the same lag at both ends
    needs no more queries.
    """
    lag_now = wall_time - uptime_clock.seconds_up(connection, wall_time)

    def lag_at(time: float) -> float:
        lag = connection.scalar(_SELECT_LAG, {"at": time})
        return lag_now if lag is None else float(lag)

    spans, dates = [sorted(times)] if times else [], dict[float, float]()
    while spans:
        span = spans.pop()
        if abs((lag := lag_at(span[0])) - lag_at(span[-1])) <= SAME_LAG_SECONDS:
            dates |= {time: time + lag for time in span}
        else:
            spans += span[: len(span) // 2], span[len(span) // 2 :]
    return dates
