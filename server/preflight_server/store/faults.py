"""Each fault that a node has had. Those that were silenced or widespread count for nothing."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, case, func, insert, select, update

from preflight.analysis.offenders import DAY, WINDOW, Charges, Whereabouts, rank
from preflight.analysis.offenders import Fault as Fault
from preflight.policy.incidents import SAME_FAULT_SECONDS, Excuse
from preflight_server.store import part_history
from preflight_server.store.sql import among
from preflight_server.store.tables import faults, nodes, watches

# MERGED: When each node could have been seen to fail: it reported, had no fault and was not
# blocked.


_END = update(watches).where(watches.c.node == bindparam("name"), watches.c.ended_at.is_(None))


def begin(connection: Connection, times: Mapping[str, float]) -> None:
    if times:
        rows = [{"node": name, "began_at": time} for name, time in times.items()]
        connection.execute(insert(watches), rows)


def end(connection: Connection, times: Mapping[str, float], now: float) -> None:
    if times:
        rows = [{"name": name, "ended_at": time, "stored_at": now} for name, time in times.items()]
        connection.execute(_END, rows)


def total(
    connection: Connection, names: Collection[str] | None, since: float
) -> tuple[float, float | None]:
    """The seconds watched since then, and when the first of them was."""
    began = case((watches.c.began_at > since, watches.c.began_at), else_=since)
    ended = func.coalesce(watches.c.ended_at, nodes.c.last_report_at)
    query = select(func.sum(ended - began), func.min(began)).where(ended >= began)
    query = query.join_from(watches, nodes, watches.c.node == nodes.c.name)
    query = query if names is None else query.where(among(watches.c.node))
    seconds, first = connection.execute(query, {"names": names}).one()
    return seconds or 0.0, first


def span(connection: Connection, names: Collection[str] | None, since: float) -> list[float]:
    """The first and the last time since then that any of them was heard from, if one was."""
    first, last = select(func.min(watches.c.began_at)), select(func.max(nodes.c.last_report_at))
    if names is not None:
        first, last = first.where(among(watches.c.node)), last.where(among(nodes.c.name))
    times = (connection.scalar(query, {"names": names}) for query in (first, last))
    return [max(time, since) for time in times if time is not None]


KEPT_SECONDS = 365 * DAY


class Exposure(NamedTuple):
    faults: int
    node_seconds: float  # reporting, with no fault and no operator's block
    since: float | None


_COUNTS = faults.c.excuse.is_(None)
_COUNTED = select(*(faults.c[name] for name in Fault._fields)).where(_COUNTS)
_LASTED_UNTIL = faults.c.ended_at.is_(None) | (faults.c.ended_at >= bindparam("since"))
_IN_ORDER = _COUNTED.where(_LASTED_UNTIL).order_by(faults.c.began_at, faults.c.position)


def ranked(
    connection: Connection, wall_time: float
) -> tuple[list[Charges], dict[str, Whereabouts]]:
    """With the whereabouts of the faulty parts that have moved."""
    recent = of_nodes(connection, None, wall_time - WINDOW)
    parts = part_history.whereabouts(connection, {fault.serial for fault in recent if fault.serial})
    return rank(recent, parts, wall_time), parts


def count_excused(
    connection: Connection, names: Collection[str] | None, since: float
) -> list[tuple[Excuse, str, int]]:
    """By excuse and check, the most first."""
    kind = faults.c.excuse, faults.c.check
    query = select(*kind, func.count()).where(~_COUNTS, _LASTED_UNTIL).group_by(*kind)
    query = query if names is None else query.where(among(faults.c.node))
    query = query.order_by(func.count().desc(), *kind)
    return list(connection.execute(query, {"names": names, "since": since}).tuples())


def exposure(connection: Connection, names: Collection[str] | None, wall_time: float) -> Exposure:
    """Over the last year. A fault counts where it happened, even if its part has since left."""
    start = wall_time - KEPT_SECONDS
    query = select(func.count()).where(_COUNTS, faults.c.began_at >= start)
    query = query if names is None else query.where(among(faults.c.node))
    count = connection.execute(query, {"names": names}).scalar_one()
    return Exposure(count, *total(connection, names, start))


def of_nodes(connection: Connection, names: Collection[str] | None, since: float) -> list[Fault]:
    """Those that had not ended by then, oldest first. `names=None` is the whole fleet."""
    query = _IN_ORDER if names is None else _IN_ORDER.where(among(faults.c.node))
    rows = connection.execute(query, {"names": names, "since": since}).all()
    return [Fault(*row) for row in rows]


def begin_faults(
    connection: Connection, begun: Mapping[str, Fault], wall_time: float
) -> list[Fault]:
    """Gives those that are new. A node's fault that has only just ended goes on instead."""
    is_recent = faults.c.ended_at >= wall_time - SAME_FAULT_SECONDS
    # An excuse covers only the check that it was made for.
    recent = select(faults).where(among(faults.c.node), is_recent).order_by(faults.c.position)
    resumed = {
        row.node: row.position
        for row in connection.execute(recent, {"names": list(begun)})
        if row.excuse is None or (row.excuse, row.check) == ("widespread", begun[row.node].check)
    }
    if resumed:
        again = update(faults).where(faults.c.position.in_(resumed.values()))
        connection.execute(again.values(ended_at=None, stored_at=None))
    if new := [fault for name, fault in begun.items() if name not in resumed]:
        connection.execute(insert(faults), [fault._asdict() for fault in new])
    return new


def end_faults(
    connection: Connection,
    names: Collection[str],
    wall_time: float,
    now: float,
    excuse: Excuse | None = None,
) -> None:
    lasting = update(faults).where(among(faults.c.node), faults.c.ended_at.is_(None))
    values = {"ended_at": wall_time, "stored_at": now}
    excused = {"excuse": func.coalesce(faults.c.excuse, excuse)} if excuse else {}
    connection.execute(lasting.values(**values, **excused), {"names": names})


def count_begun(connection: Connection, check: str, since: float) -> int:
    query = select(func.count()).where(faults.c.check == check, faults.c.began_at >= since)
    return connection.execute(query).scalar_one()


def excuse_as_widespread(connection: Connection, check: str, since: float) -> None:
    theirs = update(faults).where(faults.c.check == check, faults.c.began_at >= since, _COUNTS)
    connection.execute(theirs.values(excuse="widespread"))
