"""Stores each node's status: its state, problems and drain state, as they were last derived.

A node is "open" if it has a cause to be drained, a drain, or an obstacle to one.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from pydantic import Field
from sqlalchemy import Connection, Double, Select, bindparam, case, func, select, true, update
from sqlalchemy.sql import column

from preflight.model.base_record import Record
from preflight.model.problems import STATES, State
from preflight.model.settings import Settings
from preflight.policy.drain_state import Drain, DrainState
from preflight.policy.problems import Assessment
from preflight.policy.verdict import NodeVerdict, build_verdict
from preflight_server.store.sql import execute_each, is_in, is_in_or_all, upsert
from preflight_server.store.tables import node_statuses, nodes

_STATUS = node_statuses.c
_SELECT_RECORDS = select(_STATUS.node, _STATUS.body)
_SELECT_NAMES = select(_STATUS.node)
_SELECT_NAMED = _SELECT_RECORDS.where(is_in(_STATUS.node))
_SELECT_NAMED_AND_OPEN = _SELECT_NAMED.where(_STATUS.is_open)
_UPDATE = update(node_statuses).where(_STATUS.node == bindparam("name"))
_SINCE = bindparam("since", type_=Double)
_HEARD_AT = case((_STATUS.heard_at >= _SINCE, _SINCE), else_=_STATUS.heard_at).label("heard")
# Most nodes have the same verdict, and so share a row.
_SELECT_VERDICTS = (
    select(_STATUS.assessment, _HEARD_AT, func.aggregate_strings(_STATUS.node, " "))
    .where(is_in(_STATUS.node), _STATUS.assessment.is_not(None))
    .group_by(_STATUS.assessment, column("heard"))
)


class NodeRecord(Record):
    """One node's stored status."""

    state: State = "unknown"
    assessment: Assessment = Assessment()
    drain_state: DrainState = Field(default_factory=DrainState)  # a default would be deep-copied
    is_retest_requested: bool = False
    # For the history of faults.
    has_fault: bool = False  # one that has not ended
    is_watched: bool = False  # its time counts as exposure; see `faults`
    serials: str = ""  # a digest of its parts' serial numbers

    def verdict(
        self, heard_at: float | None, now: float, wall_time: float, settings: Settings
    ) -> NodeVerdict:
        """Return the verdict with all its problems. `heard_at` and `now` are uptime times."""
        verdict = build_verdict(self.assessment, self.drain_state, wall_time, settings)
        return verdict.at(now, heard_at, settings.silent_after)


class DerivedStatus(NamedTuple):
    """A node's newly derived status, ready to be stored."""

    record: NodeRecord
    verdict: NodeVerdict  # brief, and as if the node were still reporting
    heard_at: float | None
    review_at: float | None  # when time alone could next change it, while the node reports


def load(connection: Connection, names: Collection[str]) -> dict[str, NodeRecord]:
    """Load these nodes' records. An unknown node gets an empty one."""
    known = load_known(connection, names)
    return {name: known.get(name) or NodeRecord() for name in names}


def load_known(connection: Connection, names: Collection[str]) -> dict[str, NodeRecord]:
    """Load the records of those of these nodes that have one."""
    return _load(connection, _SELECT_NAMED, names=names)


def load_open_among(connection: Connection, names: Collection[str]) -> dict[str, NodeRecord]:
    """Load the records of those of these nodes that are open."""
    return _load(connection, _SELECT_NAMED_AND_OPEN, names=names)


def load_open(connection: Connection) -> dict[str, NodeRecord]:
    """Load the records of all open nodes, in order of name."""
    return _load(connection, _SELECT_RECORDS.where(_STATUS.is_open).order_by(_STATUS.node))


def load_drained_by_others(connection: Connection) -> dict[str, NodeRecord]:
    """Load the nodes that someone else had taken out of service when Slurm was last read."""
    return _load(connection, _SELECT_RECORDS.where(_STATUS.is_taken))


def load_counted_drains(connection: Connection) -> dict[str, Drain]:
    """Return the drains that count against the budget, by node."""
    records = _load(connection, _SELECT_RECORDS.where(_STATUS.is_counted == true()))
    return {name: drain for name, record in records.items() if (drain := record.drain_state.drain)}


def load_open_or_on_probation(
    connection: Connection, wall_time: float, after: str, limit: int
) -> dict[str, NodeRecord]:
    """Load a page of the nodes that are open or on probation, in order of name."""
    is_listed = _STATUS.is_open | (_STATUS.probation_until > wall_time)
    query = _SELECT_RECORDS.where(is_listed, _STATUS.node > after)
    return _load(connection, query.order_by(_STATUS.node).limit(limit))


def load_verdicts(
    connection: Connection, names: Collection[str], since: float
) -> list[tuple[NodeVerdict, float | None, list[str]]]:
    """Load the nodes' brief verdicts as (verdict, time of last report, names).

    The time is capped at `since`, so that the nodes that are still reporting can share a row.
    """
    rows = connection.execute(_SELECT_VERDICTS, {"names": names, "since": since}).all()
    return [(NodeVerdict.model_validate_json(text), at, group.split()) for text, at, group in rows]


def save(connection: Connection, name: str, record: NodeRecord) -> None:
    """Store a record. The node's verdict is out of date until its status is next updated."""
    upsert(connection, node_statuses, [_to_row(name, record)])


def save_derived(connection: Connection, statuses: Mapping[str, DerivedStatus]) -> None:
    """Store newly derived statuses, with their verdicts."""
    rows = [
        _to_row(name, record)
        | {"assessment": verdict.model_dump_json(exclude_defaults=True)}
        | {"is_simulated": verdict.simulated, "heard_at": heard_at, "review_at": review_at}
        for name, (record, verdict, heard_at, review_at) in statuses.items()
    ]
    upsert(connection, node_statuses, rows)


def save_heartbeats(
    connection: Connection, records: Mapping[str, NodeRecord], wall_time: float, now: float
) -> None:
    """Record that nodes have been heard from, and that their statuses have not changed."""
    rows = []
    for name, record in records.items():
        assessment = record.assessment.with_changes(reported_at=wall_time)
        body = record.with_changes(assessment=assessment).model_dump_json(exclude_defaults=True)
        rows.append({"name": name, "heard_at": now, "body": body})
    execute_each(connection, _UPDATE, rows)


def count_by_state(connection: Connection, without: Collection[str]) -> dict[State, int]:
    """Count the nodes in each state, leaving out these and retired ones."""
    is_listed = _STATUS.node.in_(select(nodes.c.name).where(~nodes.c.is_retired))
    query = select(_STATUS.state, func.count()).where(is_listed, ~is_in(_STATUS.node))
    rows = connection.execute(query.group_by(_STATUS.state), {"names": without})
    counts = dict(rows.tuples().all())
    return {state: counts.get(state, 0) for state in STATES}


def count_simulated(connection: Connection) -> tuple[int, int]:
    """Return how many nodes have a verdict, and how many of those have simulated evidence."""
    query = select(func.count(_STATUS.assessment), func.count().filter(_STATUS.is_simulated))
    return connection.execute(query).tuples().one()


def load_simulated_among_real(connection: Connection) -> set[str]:
    """Return the nodes that have simulated evidence, or none if every node has."""
    nodes, simulated = count_simulated(connection)
    query = _SELECT_NAMES.where(_STATUS.is_simulated)
    return set(connection.scalars(query)) if 0 < simulated < nodes else set()


def is_any_simulated(connection: Connection, names: Collection[str] | None) -> bool:
    """Return whether any of the nodes has simulated evidence. `names=None` means all nodes."""
    query = _SELECT_NAMES.where(_STATUS.is_simulated, is_in_or_all(_STATUS.node, names))
    return connection.scalar(query.limit(1), {"names": names}) is not None


def find_unknown(connection: Connection, names: Collection[str] | None) -> set[str]:
    """Return those of the nodes that are `unknown` or not on record. `names=None` means all."""
    if names is None:
        return set(connection.scalars(_SELECT_NAMES.where(_STATUS.state == "unknown")))
    known = _SELECT_NAMES.where(is_in(_STATUS.node), _STATUS.state != "unknown")
    return set(names).difference(connection.scalars(known, {"names": names}))


def find_due(connection: Connection, now: float, silent_after: float, limit: int) -> list[str]:
    """Return nodes whose status may have changed through time alone."""
    has_stopped = ~_STATUS.is_silent & (_STATUS.heard_at < now - silent_after)
    query = _SELECT_NAMES.where(has_stopped | (_STATUS.review_at <= now))
    return list(connection.scalars(query.limit(limit)))


def find_without_verdict(connection: Connection) -> list[str]:
    """Return the nodes whose verdict has not been derived yet."""
    return list(connection.scalars(_SELECT_NAMES.where(_STATUS.assessment.is_(None))))


def mark_all_due(connection: Connection) -> None:
    """Have every node's status updated soon, as after a change of settings or of the clock."""
    connection.execute(update(node_statuses).values(review_at=0))


def _to_row(name: str, record: NodeRecord) -> dict[str, Any]:
    state = record.drain_state
    return {
        "node": name,
        "is_open": bool(record.assessment.causes or state.drain or state.obstacle),
        "is_taken": bool(state.taken),
        "is_silent": record.assessment.is_silent,
        "is_counted": bool(state.drain and state.drain.is_counted),
        "probation_until": state.probation_until,
        "state": record.state,
        "body": record.model_dump_json(exclude_defaults=True),
    }


def _load(connection: Connection, query: Select[Any], **values: object) -> dict[str, NodeRecord]:
    rows = connection.execute(query, values)
    return {name: NodeRecord.model_validate_json(body) for name, body in rows}
