"""Tracks GPUs and NICs by serial number: which node had each and when, and its latched fault.

A latched fault is stored under the serial number, so that it follows the part to another node.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, bindparam, delete, func, insert, select, update

from preflight.analysis.offenders import Stay, Whereabouts, whereabouts_of
from preflight.model.serial_numbers import Part
from preflight.policy.evidence import Evidence
from preflight.policy.latched_faults import Latch, with_latches
from preflight.policy.part_tracking import devices_in, names_of
from preflight_server.store.sql import is_in, upsert
from preflight_server.store.tables import nodes, part_faults, stays

# Ended periods kept for each node. Years of repairs fit, and a node whose serial numbers keep
# changing cannot fill the table.
MAX_ENDED = 128

_BY_END = stays.c.ended_at.nulls_last(), stays.c.position
_SELECT_BY_NODE = select(stays).where(is_in(stays.c.node)).order_by(*_BY_END)
_LAST_AT = func.coalesce(stays.c.ended_at, nodes.c.last_report_at)
_SELECT_MOVED = (
    select(stays.c.serial)
    .where(is_in(stays.c.serial, "serials"))
    .group_by(stays.c.serial)
    .having((func.count() > 1) | (func.count().filter(stays.c.is_replaced) > 0))
)
_SELECT_BY_SERIAL = (
    select(stays.c.serial, stays.c.node, stays.c.began_at, _LAST_AT, stays.c.is_replaced)
    .join_from(stays, nodes, stays.c.node == nodes.c.name)
    .where(stays.c.serial.in_(_SELECT_MOVED.correlate(None)))
    .order_by(stays.c.position)
)
_UPDATE = update(stays).where(stays.c.position == bindparam("row"))
_SELECT_SURPLUS = (
    select(stays.c.position)
    .where(stays.c.node == bindparam("name"), stays.c.ended_at.is_not(None))
    .order_by(stays.c.ended_at.desc(), stays.c.position.desc())
    .offset(MAX_ENDED)
)
_DELETE_SURPLUS = delete(stays).where(stays.c.position.in_(_SELECT_SURPLUS.correlate(None)))


class PartList(NamedTuple):
    """A node's new list of parts, with the times of this report and of the one before."""

    parts: Collection[Part]
    listed_at: float
    previous_at: float


class Replacement(NamedTuple):
    """A part that has taken another's place in a node."""

    node: str
    old: Part
    new: Part


def record_changes(
    connection: Connection, part_lists: Mapping[str, PartList], now: float
) -> list[Replacement]:
    """Record the parts that have come to or left each node, and return the replacements."""
    known, replacements = _load_by_node(connection, part_lists), []
    begun, ends, replaced = [], list[dict[str, float | None]](), []
    for name, (parts, listed_at, previous_at) in part_lists.items():
        # A part that was missing or unreadable, and is back, has been there all along.
        unreplaced = {_to_part(row): row for row in known[name] if not row.is_replaced}
        for part, row in unreplaced.items():
            if part in parts and row.ended_at is not None:
                ends.append({"row": row.position, "ended_at": None, "stored_at": None})
            elif part not in parts and row.ended_at is None:
                ends.append({"row": row.position, "ended_at": previous_at, "stored_at": now})
        begun += [
            part._asdict() | {"node": name, "began_at": listed_at, "is_replaced": False}
            for part in parts
            if part not in unreplaced
        ]
        for row, part in _find_replaced(known[name], parts):
            replaced.append({"row": row.position, "is_replaced": True})
            replacements.append(Replacement(name, _to_part(row), part))
    over_limit = [{"name": name} for name in part_lists if len(known[name]) > MAX_ENDED]
    steps = (
        (_UPDATE, ends),
        (_UPDATE, replaced),
        (insert(stays), begun),
        (_DELETE_SURPLUS, over_limit),
    )
    for statement, rows in steps:
        if rows:
            connection.execute(statement, rows)
    return replacements


def load_serials(connection: Connection, names: Collection[str]) -> dict[str, dict[str, str]]:
    """Return each node's serial numbers, by every name that a finding may give the part.

    A part that has gone missing is included.
    """
    return {
        name: {key: row.serial for row in rows for key in (row.component, row.address)}
        for name, rows in _load_by_node(connection, names).items()
    }


def locate_parts(connection: Connection, serials: Collection[str]) -> dict[str, Whereabouts]:
    """Return where these parts are now, for those that were replaced or have moved."""
    by_serial = defaultdict(list)
    for serial, *fields in connection.execute(_SELECT_BY_SERIAL, {"serials": serials}).all():
        by_serial[serial].append(Stay(*fields))
    return {serial: whereabouts_of(periods) for serial, periods in by_serial.items()}


def sync_latched_faults(connection: Connection, before: Evidence, after: Evidence) -> Evidence:
    """Store the faults that were latched or cleared, and latch those that new parts bring.

    Return `after` with those faults added.
    """
    if before.events.latched or after.events.latched:
        _store_latch_changes(connection, before, after)
    if before.inventory is after.inventory:
        return after
    new = {part.serial: names_of(part)[1] for part in devices_in(after.inventory) if part.serial}
    for part in devices_in(before.inventory):
        new.pop(part.serial or "", None)
    if not new:
        return after
    query = select(part_faults.c.body).where(
        is_in(part_faults.c.serial), part_faults.c.is_simulated == after.simulated
    )
    inherited = [
        latch.but(finding=latch.finding.but(component=new[latch.serial or ""]))
        for latch in map(Latch.model_validate_json, connection.scalars(query, {"names": list(new)}))
        if latch.serial not in _latches_by_serial(after)
    ]
    return after.but(events=with_latches(after.events, inherited))


def _find_replaced(
    known: Sequence[Row[Any]], parts: Collection[Part]
) -> Iterator[tuple[Row[Any], Part]]:
    """Yield each part that has gone, with the new part at its address.

    A part that the node already had is no replacement: a neighbour may take the address of one that
    has fallen off the bus.
    """
    last = {row.serial: row for row in known}
    listed = {part.serial for part in parts}
    gone = [row for serial, row in last.items() if serial not in listed and not row.is_replaced]
    new = {
        part.address: part
        for part in parts
        if part.serial not in last or last[part.serial].is_replaced
    }
    return ((row, new[row.address]) for row in gone if row.address in new)


def _load_by_node(connection: Connection, names: Collection[str]) -> dict[str, list[Row[Any]]]:
    by_node: dict[str, list[Row[Any]]] = {name: [] for name in names}
    for row in connection.execute(_SELECT_BY_NODE, {"names": list(names)}).all():
        by_node[row.node].append(row)
    return by_node


def _to_part(row: Row[Any]) -> Part:
    return Part(row.component, row.address, row.serial)


def _store_latch_changes(connection: Connection, before: Evidence, after: Evidence) -> None:
    old, new = _latches_by_serial(before), _latches_by_serial(after)
    rows = [
        {"serial": serial, "is_simulated": after.simulated, "body": latch.model_dump_json()}
        for serial, latch in new.items()
        if serial not in old
    ]
    upsert(connection, part_faults, rows)
    # A test that the replacement passes clears the node, but not the part that was taken out.
    installed = {part.serial for part in devices_in(after.inventory)}
    if cleared := [serial for serial in old.keys() - new.keys() if serial in installed]:
        is_cleared = is_in(part_faults.c.serial) & (part_faults.c.is_simulated == after.simulated)
        connection.execute(delete(part_faults).where(is_cleared), {"names": cleared})


def _latches_by_serial(evidence: Evidence) -> dict[str, Latch]:
    return {latch.serial: latch for latch in evidence.events.latched if latch.serial}
