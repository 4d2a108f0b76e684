"""Each node's problems and verdict as last derived, and its drain state."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from sqlalchemy import (
    Connection,
    Double,
    Result,
    bindparam,
    case,
    column,
    func,
    select,
    true,
    update,
)

from preflight.model.problems import STATES, State
from preflight.model.report import Record
from preflight.model.settings import Settings
from preflight.policy.drain_state import Drain, DrainState
from preflight.policy.problems import Assessment
from preflight.policy.verdict import Verdict, verdict_of
from preflight_server.store.sql import among, upsert
from preflight_server.store.tables import nodes, services

_BODIES = select(services.c.node, services.c.body)
_NAMED = _BODIES.where(among(services.c.node))
_NAMED_AND_OPEN = _NAMED.where(services.c.is_open)
_SINCE = bindparam("since", type_=Double)
_HEARD_AT = case((services.c.heard_at >= _SINCE, _SINCE), else_=services.c.heard_at).label("heard")
# Most nodes have the same to say, and so share a row.
_ASSESSED = (
    select(services.c.assessment, _HEARD_AT, func.aggregate_strings(services.c.node, " "))
    .where(among(services.c.node), services.c.assessment.is_not(None))
    .group_by(services.c.assessment, column("heard"))
)
_SIMULATED = select(services.c.node).where(services.c.is_simulated)


class NodeRecord(Record):
    state: State = "unknown"
    assessment: Assessment = Assessment()
    drain_state: DrainState = DrainState()
    # For the record of faults.
    has_fault: bool = False  # one that has not ended
    is_watched: bool = False  # its time counts as time without a fault
    serials: str = ""  # a digest of those on record

    def verdict(
        self, heard_at: float | None, now: float, wall_time: float, settings: Settings
    ) -> Verdict:
        """Return the verdict with all of its problems. The first two times are of uptime."""
        verdict = verdict_of(self.assessment, self.drain_state, wall_time, settings)
        return verdict.at(now, heard_at, settings.silent_after)


class Reviewed(NamedTuple):
    record: NodeRecord
    verdict: Verdict  # brief, and without the node's silence
    heard_at: float | None
    review_at: float | None  # when time alone could next change anything


def load(connection: Connection, names: Collection[str]) -> dict[str, NodeRecord]:
    found = load_known(connection, names)
    return {name: found.get(name) or NodeRecord() for name in names}


def load_known(connection: Connection, names: Collection[str]) -> dict[str, NodeRecord]:
    return _parse(connection.execute(_NAMED, {"names": names}))


def load_open_among(connection: Connection, names: Collection[str]) -> dict[str, NodeRecord]:
    return _parse(connection.execute(_NAMED_AND_OPEN, {"names": names}))


def load_open(connection: Connection) -> dict[str, NodeRecord]:
    return _parse(connection.execute(_BODIES.where(services.c.is_open).order_by(services.c.node)))


def load_taken(connection: Connection) -> dict[str, NodeRecord]:
    """Load the nodes that somebody else controlled when Slurm was last read."""
    return _parse(connection.execute(_BODIES.where(services.c.is_taken)))


def counted_drains(connection: Connection) -> dict[str, Drain]:
    records = _parse(connection.execute(_BODIES.where(services.c.is_counted == true())))
    return {name: drain for name, each in records.items() if (drain := each.drain_state.drain)}


def load_open_or_on_probation(
    connection: Connection, wall_time: float, after: str, limit: int
) -> dict[str, NodeRecord]:
    is_listed = services.c.is_open | (services.c.probation_until > wall_time)
    query = _BODIES.where(is_listed, services.c.node > after)
    return _parse(connection.execute(query.order_by(services.c.node).limit(limit)))


def verdicts(
    connection: Connection, names: Collection[str], since: float
) -> list[tuple[Verdict, float | None, list[str]]]:
    """Load each brief verdict, its nodes' last report or `since` if later, and their names."""
    rows = connection.execute(_ASSESSED, {"names": names, "since": since}).all()
    return [(Verdict.model_validate_json(t), heard, theirs.split()) for t, heard, theirs in rows]


def save(connection: Connection, name: str, record: NodeRecord) -> None:
    """Store a record. Its verdict is out of date until the node is reviewed."""
    upsert(connection, services, [_row(name, record)])


def save_reviewed(connection: Connection, reviewed: Mapping[str, Reviewed]) -> None:
    rows = [
        _row(name, record)
        | {"assessment": verdict.model_dump_json(exclude_defaults=True)}
        | {"is_simulated": verdict.simulated, "heard_at": heard_at, "review_at": review_at}
        for name, (record, verdict, heard_at, review_at) in reviewed.items()
    ]
    upsert(connection, services, rows)


def count_by_state(connection: Connection) -> dict[State, int]:
    """Of the nodes that are listed."""
    is_listed = services.c.node.in_(select(nodes.c.name).where(~nodes.c.is_retired))
    query = select(services.c.state, func.count()).where(is_listed).group_by(services.c.state)
    counts = dict(connection.execute(query).tuples().all())
    return {state: counts.get(state, 0) for state in STATES}


def count_simulated(connection: Connection) -> tuple[int, int]:
    """The nodes that have been assessed, and those of them whose evidence is made up."""
    total, simulated = connection.execute(
        select(func.count(services.c.assessment), func.count().filter(services.c.is_simulated))
    ).one()
    return total, simulated


def is_any_simulated(connection: Connection, names: Collection[str] | None) -> bool:
    """`names=None` is the whole fleet."""
    query = _SIMULATED if names is None else _SIMULATED.where(among(services.c.node))
    return connection.scalar(query.limit(1), {"names": names}) is not None


def unknown(connection: Connection, names: Collection[str] | None) -> set[str]:
    """Those whose state is `unknown`, as is that of a name never heard of."""
    query, is_unknown = select(services.c.node), services.c.state == "unknown"
    if names is None:
        return set(connection.scalars(query.where(is_unknown)))
    known = connection.scalars(query.where(among(services.c.node), ~is_unknown), {"names": names})
    return set(names).difference(known)


def due_for_review(connection: Connection, now: float, limit: int) -> list[str]:
    query = select(services.c.node).where(services.c.review_at <= now).limit(limit)
    return list(connection.scalars(query))


def without_verdict(connection: Connection) -> list[str]:
    return list(connection.scalars(select(services.c.node).where(services.c.assessment.is_(None))))


def review_all(connection: Connection) -> None:
    """Have every node reviewed soon, as after a change of the settings or of the clock."""
    connection.execute(update(services).values(review_at=0))


def _row(name: str, record: NodeRecord) -> dict[str, Any]:
    state = record.drain_state
    return {
        "node": name,
        "is_open": bool(record.assessment.causes or state.drain or state.obstacle),
        "is_taken": bool(state.taken),
        "is_counted": bool(state.drain and state.drain.is_counted),
        "probation_until": state.probation_until,
        "state": record.state,
        "body": record.model_dump_json(exclude_defaults=True),
    }


def _parse(rows: Result[tuple[str, str]]) -> dict[str, NodeRecord]:
    return {name: NodeRecord.model_validate_json(body) for name, body in rows}
