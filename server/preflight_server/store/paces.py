"""Every node's pace, kept in memory. Only the nodes that have run since are read again."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Row, bindparam, false, select

from preflight.analysis.paces import Pace, paces_of, with_stragglers
from preflight_server.store import suspects, uptime
from preflight_server.store.cohort_cache import CohortCache
from preflight_server.store.database import Database, holding
from preflight_server.store.members import COHORT
from preflight_server.store.tables import cohorts, members, reports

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
