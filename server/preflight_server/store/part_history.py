"""Which node has listed which serial number, and when."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, bindparam, delete, func, insert, select, update

from preflight.analysis.offenders import Stay, Whereabouts, whereabouts_of
from preflight.model.serial_numbers import Part
from preflight.policy.evidence import Evidence
from preflight.policy.latched_faults import Latch, with_latches
from preflight.policy.part_tracking import devices_in, names_of
from preflight_server.store.sql import among, upsert
from preflight_server.store.tables import nodes, part_faults, stays

# For each node. Years of repairs fit, and a node whose serial numbers churn cannot fill the table.
MAX_ENDED = 128

_BY_END = stays.c.ended_at.nulls_last(), stays.c.position
_OF_NODES = select(stays).where(among(stays.c.node)).order_by(*_BY_END)
_LAST_AT = func.coalesce(stays.c.ended_at, nodes.c.last_report_at)
_TRAVELLED = (
    select(stays.c.serial)
    .where(among(stays.c.serial, "serials"))
    .group_by(stays.c.serial)
    .having((func.count() > 1) | (func.count().filter(stays.c.is_replaced) > 0))
)
_OF_SERIALS = (
    select(stays.c.serial, stays.c.node, stays.c.began_at, _LAST_AT, stays.c.is_replaced)
    .join_from(stays, nodes, stays.c.node == nodes.c.name)
    .where(stays.c.serial.in_(_TRAVELLED.correlate(None)))
    .order_by(stays.c.position)
)
_UPDATE = update(stays).where(stays.c.position == bindparam("which"))
_SURPLUS = (
    select(stays.c.position)
    .where(stays.c.node == bindparam("name"), stays.c.ended_at.is_not(None))
    .order_by(stays.c.ended_at.desc(), stays.c.position.desc())
    .offset(MAX_ENDED)
)
_TRIM = delete(stays).where(stays.c.position.in_(_SURPLUS.correlate(None)))


class Listing(NamedTuple):
    """A node's parts, when they differ from those that it listed before."""

    parts: Collection[Part]
    listed_at: float
    before_at: float


class Replacement(NamedTuple):
    node: str
    old: Part
    new: Part


def revise(
    connection: Connection, listings: Mapping[str, Listing], now: float
) -> list[Replacement]:
    known, replacements = _of_nodes(connection, listings), []
    begun, ends, replaced = [], list[dict[str, float | None]](), []
    for name, (parts, listed_at, before_at) in listings.items():
        # A part that was missing or unreadable, and is back, has been there all along.
        stayed = {_part(row): row for row in known[name] if not row.is_replaced}
        for part, row in stayed.items():
            if part in parts and row.ended_at is not None:
                ends.append({"which": row.position, "ended_at": None, "stored_at": None})
            elif part not in parts and row.ended_at is None:
                ends.append({"which": row.position, "ended_at": before_at, "stored_at": now})
        begun += [
            part._asdict() | {"node": name, "began_at": listed_at, "is_replaced": False}
            for part in parts
            if part not in stayed
        ]
        for row, part in _displaced(known[name], parts):
            replaced.append({"which": row.position, "is_replaced": True})
            replacements.append(Replacement(name, _part(row), part))
    crowded = [{"name": name} for name in listings if len(known[name]) > MAX_ENDED]
    steps = (_UPDATE, ends), (_UPDATE, replaced), (insert(stays), begun), (_TRIM, crowded)
    for statement, rows in steps:
        if rows:
            connection.execute(statement, rows)
    return replacements


def last_serials(connection: Connection, names: Collection[str]) -> dict[str, dict[str, str]]:
    """By each name that a finding may give the part. One that has gone missing is included."""
    return {
        name: {key: row.serial for row in rows for key in (row.component, row.address)}
        for name, rows in _of_nodes(connection, names).items()
    }


def whereabouts(connection: Connection, serials: Collection[str]) -> dict[str, Whereabouts]:
    """Of those that have been replaced, or listed more than once: the rest are where they were."""
    found = defaultdict(list)
    for serial, *stay in connection.execute(_OF_SERIALS, {"serials": serials}).all():
        found[serial].append(Stay(*stay))
    return {serial: whereabouts_of(theirs) for serial, theirs in found.items()}


def _displaced(
    known: Sequence[Row[Any]], parts: Collection[Part]
) -> Iterator[tuple[Row[Any], Part]]:
    """Not by a neighbour, which may take the address of a part that has fallen off the bus."""
    last = {row.serial: row for row in known}
    listed = {part.serial for part in parts}
    gone = [row for serial, row in last.items() if serial not in listed and not row.is_replaced]
    new = {p.address: p for p in parts if p.serial not in last or last[p.serial].is_replaced}
    return ((row, new[row.address]) for row in gone if row.address in new)


def _of_nodes(connection: Connection, names: Collection[str]) -> dict[str, list[Row[Any]]]:
    found: dict[str, list[Row[Any]]] = {name: [] for name in names}
    for row in connection.execute(_OF_NODES, {"names": list(names)}).all():
        found[row.node].append(row)
    return found


def _part(row: Row[Any]) -> Part:
    return Part(row.component, row.address, row.serial)


# MERGED: Keeps each latched event under its part's serial number, for the node that the part goes
# to.


def carry(connection: Connection, before: Evidence, after: Evidence) -> Evidence:
    """Record the events that began or were cleared, and latch those that new parts bring along."""
    if before.events.latched or after.events.latched:
        _record(connection, before, after)
    if before.inventory is after.inventory:
        return after
    new = {part.serial: names_of(part)[1] for part in devices_in(after.inventory) if part.serial}
    for part in devices_in(before.inventory):
        new.pop(part.serial or "", None)
    if not new:
        return after
    query = select(part_faults.c.body).where(
        among(part_faults.c.serial), part_faults.c.is_simulated == after.simulated
    )
    brought = [
        entry.but(finding=entry.finding.but(component=new[entry.serial or ""]))
        for entry in map(Latch.model_validate_json, connection.scalars(query, {"names": list(new)}))
        if entry.serial not in _by_serial(after)
    ]
    return after.but(events=with_latches(after.events, brought))


def _record(connection: Connection, before: Evidence, after: Evidence) -> None:
    old, new = _by_serial(before), _by_serial(after)
    rows = [
        {"serial": serial, "is_simulated": after.simulated, "body": entry.model_dump_json()}
        for serial, entry in new.items()
        if serial not in old
    ]
    upsert(connection, part_faults, rows)
    # What a replacement passes clears the node, and not the part that has left it.
    fitted = {part.serial for part in devices_in(after.inventory)}
    if cleared := [serial for serial in old.keys() - new.keys() if serial in fitted]:
        theirs = among(part_faults.c.serial) & (part_faults.c.is_simulated == after.simulated)
        connection.execute(delete(part_faults).where(theirs), {"names": cleared})


def _by_serial(evidence: Evidence) -> dict[str, Latch]:
    return {entry.serial: entry for entry in evidence.events.latched if entry.serial}
