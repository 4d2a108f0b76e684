"""Every node's pace, kept in memory. Only the nodes that have run since are read again."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Column, Connection, Row, Select, bindparam, false, func, select

from preflight.analysis.stragglers.columns import Member, Table
from preflight.analysis.stragglers.relative_speed import Pace, paces_of, with_stragglers
from preflight_server.store import uptime
from preflight_server.store.cohorts import suspects
from preflight_server.store.cohorts.member_encoding import from_text
from preflight_server.store.cohorts.members import COHORT
from preflight_server.store.database import Database, holding
from preflight_server.store.tables import cohorts, members, reports

# MERGED: Keeps each cohort's members in memory, and reads only those that have changed.


# Joined into one answer: SQLite's driver gives up the interpreter at each row, and in a busy
# server waits long to get it back.
MEMBERS_PER_QUERY = 250

_IS_ITS = members.c.cohort == bindparam("id")
_NAMES = select(func.aggregate_strings(members.c.node, " ")).where(_IS_ITS)


@dataclass
class _Cached:
    birth: str
    changes: int
    table: Table


class CohortCache:
    def __init__(self, texts: Column[str] = members.c.body) -> None:
        self._page = _page_of(texts)
        self._cached: dict[str, _Cached] = {}

    def table_of(self, connection: Connection, cohort: Row[Any]) -> Table:
        """`cohort` is its row, read in this same transaction."""
        cached = self._cached.pop(cohort.id, None)  # and not put back if this fails halfway
        if cached is None or cached.birth != cohort.birth or cached.changes > cohort.changes:
            cached = _Cached(cohort.birth, 0, Table())
        table = cached.table
        if table.nodes and cohort.last_removal > cached.changes:
            present = connection.execute(_NAMES, {"id": cohort.id}).scalar_one().split()
            table.remove(set(table.nodes).difference(present))
        table.update(_changed(connection, self._page, cohort, cached.changes))
        self._cached[cohort.id] = _Cached(cohort.birth, cohort.changes, table)
        return table

    def drop_the_gone(self, connection: Connection) -> None:
        if len(self._cached) > connection.execute(select(func.count(cohorts.c.id))).scalar_one():
            for gone in self._cached.keys() - connection.scalars(select(cohorts.c.id)).all():
                del self._cached[gone]


def _page_of(texts: Column[str]) -> Select[Any]:
    changed = (
        select(members.c.last_change, texts.label("text"))
        .where(_IS_ITS, members.c.last_change > bindparam("after"))
        .order_by(members.c.last_change)
        .limit(bindparam("most"))
        .subquery()
    )
    return select(func.max(changed.c.last_change), func.aggregate_strings(changed.c.text, "\n"))


def _changed(
    connection: Connection, query: Select[Any], cohort: Row[Any], after: int | None
) -> list[Member]:
    """No two members of a cohort have the same last change, so it can mark a page's end."""
    found: list[Member] = []
    while after is not None and after < cohort.changes:
        page = {"id": cohort.id, "after": after, "most": MEMBERS_PER_QUERY}
        after, lines = connection.execute(query, page).one()
        found += map(from_text, lines.split("\n") if lines else ())
    return found


SAME_LAG_SECONDS = 5

_SPEED_COHORTS = (
    select(*cohorts.c["id", "birth", "changes", "last_removal", "definition"])
    .where(cohorts.c.definition.is_not(None))
    .order_by(cohorts.c.id)
)
_LAG = (
    select(reports.c.received_at - reports.c.stored_at)
    .where(reports.c.is_routine == false(), reports.c.stored_at >= bindparam("at"))
    .order_by(reports.c.stored_at)
    .limit(1)
)


class Paces:
    def __init__(self, database: Database) -> None:
        self._database, self._turn = database, threading.Lock()
        self._gists = CohortCache(members.c.gist)
        self._cohorts: Sequence[Row[Any]] = []
        self._behind: set[str] = set()
        self._paces: Mapping[str, Pace] = {}

    def by_node(self) -> Mapping[str, Pace]:
        """Of those that have been benchmarked. Times are on the uptime clock."""
        with holding(self._turn, "the server is busy reading the fleet's benchmarks"):
            # Begun in its turn, or it could see an older database than the cache has.
            with self._database.read() as connection:
                found = connection.execute(_SPEED_COHORTS).all()
                behind = suspects.nodes_behind_peers(connection)
                if (found, behind) != (self._cohorts, self._behind):
                    self._paces = with_stragglers(self._read(connection, found), behind)
                    self._cohorts, self._behind = found, behind
            return self._paces

    def _read(self, connection: Connection, found: Sequence[Row[Any]]) -> dict[str, Pace]:
        self._gists.drop_the_gone(connection)
        return paces_of(
            (COHORT.validate_json(row.definition), self._gists.table_of(connection, row))
            for row in found
        )


def dates_of(connection: Connection, times: set[float], wall_time: float) -> dict[float, float]:
    """When runs were filed, by the wall clock: evidence ages while the server is down, too.

    The uptime clock only ever falls further behind, so most times need no query of their own.
    """
    lag_now, dates = wall_time - uptime.seconds_up(connection, wall_time), dict[float, float]()

    def lag_at(time: float) -> float:
        lag = connection.scalar(_LAG, {"at": time})
        return lag_now if lag is None else float(lag)

    spans = [sorted(times)] if times else []
    while spans:
        span = spans.pop()
        if abs((lag := lag_at(span[0])) - lag_at(span[-1])) <= SAME_LAG_SECONDS:
            dates |= {time: time + lag for time in span}
        else:
            spans += span[: len(span) // 2], span[len(span) // 2 :]
    return dates
