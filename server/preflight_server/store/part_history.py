"""Tracks GPUs and NICs by serial number: which node had each and when, and its latched fault.

A latched fault is stored under the serial number, so that it follows the part to another node.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, bindparam, delete, func, insert, select, update

from preflight.analysis.offenders import PartHistory, PartPeriod, build_part_history
from preflight.model.hardware import IdentifiedPart
from preflight.policy.latched_faults import LatchedFault, with_latches
from preflight.policy.node_evidence import Evidence
from preflight.policy.part_tracking import device_names, list_devices
from preflight_server.store.sql import execute_each, is_in, select_page, upsert
from preflight_server.store.tables import nodes, part_faults, part_periods

# Ended periods kept for each node. Years of repairs fit, and a node whose serial numbers keep
# changing cannot fill the table.
MAX_ENDED_PERIODS = 128

_PERIOD = part_periods.c
_BY_END = _PERIOD.ended_at.nulls_last(), _PERIOD.position
_SELECT_BY_NODE = select(part_periods).where(is_in(_PERIOD.node)).order_by(*_BY_END)
_LAST_AT = func.coalesce(_PERIOD.ended_at, nodes.c.last_report_at)
_SELECT_MOVED = (
    select(_PERIOD.serial)
    .where(is_in(_PERIOD.serial, "serials"))
    .group_by(_PERIOD.serial)
    .having((func.count() > 1) | (func.count().filter(_PERIOD.is_replaced) > 0))
)
_SELECT_BY_SERIAL = (
    select(*part_periods.c["serial", "node", "began_at"], _LAST_AT, _PERIOD.is_replaced)
    .join_from(part_periods, nodes, _PERIOD.node == nodes.c.name)
    .where(_PERIOD.serial.in_(_SELECT_MOVED.correlate(None)))
    .order_by(_PERIOD.position)
)
_UPDATE = update(part_periods).where(_PERIOD.position == bindparam("row"))
_SELECT_SURPLUS = (
    select(_PERIOD.position)
    .where(_PERIOD.node == bindparam("name"), _PERIOD.ended_at.is_not(None))
    .order_by(_PERIOD.ended_at.desc(), _PERIOD.position.desc())
    .offset(MAX_ENDED_PERIODS)
)
_DELETE_SURPLUS = delete(part_periods).where(_PERIOD.position.in_(_SELECT_SURPLUS.correlate(None)))


class PartList(NamedTuple):
    """A node's new list of parts, with the times of this report and of the one before."""

    parts: Collection[IdentifiedPart]
    listed_at: float
    previous_at: float


def record_changes(
    connection: Connection, part_lists: Mapping[str, PartList], now: float
) -> list[tuple[str, IdentifiedPart, IdentifiedPart]]:
    """Record the parts that came to or left each node. Return replacements: (node, old, new)."""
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
            replacements.append((name, _to_part(row), part))
    over_limit = [{"name": name} for name in part_lists if len(known[name]) > MAX_ENDED_PERIODS]
    execute_each(connection, _UPDATE, ends)
    execute_each(connection, _UPDATE, replaced)
    execute_each(connection, insert(part_periods), begun)
    execute_each(connection, _DELETE_SURPLUS, over_limit)
    return replacements


def load_serials(connection: Connection, names: Collection[str]) -> dict[str, dict[str, str]]:
    """Return each node's serial numbers, even of missing parts, by each name a finding may use."""
    return {
        name: {key: row.serial for row in rows for key in (row.component, row.address)}
        for name, rows in _load_by_node(connection, names).items()
    }


def load_parts_at(connection: Connection, node: str, wall_time: float) -> list[IdentifiedPart]:
    """Return the last part that had been fitted at each of a node's addresses by that time."""
    query = select(part_periods).where(_PERIOD.node == node, _PERIOD.began_at <= wall_time)
    rows = connection.execute(query.order_by(_PERIOD.position))
    return sorted({row.address: _to_part(row) for row in rows}.values())


def load_periods(
    connection: Connection, serials: Collection[str], limit: int
) -> Sequence[Row[Any]]:
    """Return the latest periods that these parts spent in any node, oldest first."""
    query = select(part_periods).where(_PERIOD.serial.in_(serials))
    return select_page(connection, query, limit, None)[0][::-1]


def locate_parts(connection: Connection, serials: Collection[str]) -> dict[str, PartHistory]:
    """Return where these parts are now, for those that were replaced or have moved."""
    by_serial = defaultdict(list)
    for serial, *fields in connection.execute(_SELECT_BY_SERIAL, {"serials": serials}).all():
        by_serial[serial].append(PartPeriod(*fields))
    return {serial: build_part_history(periods) for serial, periods in by_serial.items()}


def load_replacement_times(connection: Connection) -> dict[str, float]:
    """Return when each node last lost a part that has since been replaced, on the uptime clock."""
    has_ended = _PERIOD.stored_at >= 0  # which has an index
    query = select(_PERIOD.node, _PERIOD.stored_at).where(has_ended, _PERIOD.is_replaced)
    return dict(connection.execute(query.order_by(_PERIOD.stored_at)).tuples().all())


def sync_latched_faults(connection: Connection, before: Evidence, after: Evidence) -> Evidence:
    """Store the faults that were latched or cleared, and latch those that new parts bring.

    Return `after` with those faults added.
    """
    if before.events.latched or after.events.latched:
        _store_latch_changes(connection, before, after)
    if before.inventory is after.inventory:
        return after
    new = {p.serial: device_names(p)[1] for p in list_devices(after.inventory) if p.serial}
    for part in list_devices(before.inventory):
        new.pop(part.serial or "", None)
    if not new:
        return after
    query = select(part_faults.c.body).where(
        is_in(part_faults.c.serial), part_faults.c.is_simulated == after.simulated
    )
    bodies = connection.scalars(query, {"names": list(new)})
    inherited = [
        latch.with_changes(finding=latch.finding.with_changes(component=new[latch.serial or ""]))
        for latch in map(LatchedFault.model_validate_json, bodies)
        if latch.serial not in _latches_by_serial(after)
    ]
    return after.with_changes(events=with_latches(after.events, inherited))


def _find_replaced(
    known: Sequence[Row[Any]], parts: Collection[IdentifiedPart]
) -> Iterator[tuple[Row[Any], IdentifiedPart]]:
    """Yield each part that has gone, with the new part at its address.

    A part that the node already had is no replacement: a neighbour may take the address of one that
    has fallen off the bus.
    """
    last = {row.serial: row for row in known}
    listed = {part.serial for part in parts}
    gone = [row for serial, row in last.items() if serial not in listed and not row.is_replaced]
    new = {p.address: p for p in parts if p.serial not in last or last[p.serial].is_replaced}
    return ((row, new[row.address]) for row in gone if row.address in new)


def _load_by_node(connection: Connection, names: Collection[str]) -> dict[str, list[Row[Any]]]:
    by_node: dict[str, list[Row[Any]]] = {name: [] for name in names}
    for row in connection.execute(_SELECT_BY_NODE, {"names": list(names)}).all():
        by_node[row.node].append(row)
    return by_node


def _to_part(row: Row[Any]) -> IdentifiedPart:
    return IdentifiedPart(row.component, row.address, row.serial)


def _store_latch_changes(connection: Connection, before: Evidence, after: Evidence) -> None:
    old, new = _latches_by_serial(before), _latches_by_serial(after)
    rows = [
        {"serial": serial, "is_simulated": after.simulated, "body": latch.model_dump_json()}
        for serial, latch in new.items()
        if serial not in old
    ]
    upsert(connection, part_faults, rows)
    # A test that the replacement passes clears the node, but not the part that was taken out.
    installed = {part.serial for part in list_devices(after.inventory)}
    if cleared := [serial for serial in old.keys() - new.keys() if serial in installed]:
        is_cleared = is_in(part_faults.c.serial) & (part_faults.c.is_simulated == after.simulated)
        connection.execute(delete(part_faults).where(is_cleared), {"names": cleared})


def _latches_by_serial(evidence: Evidence) -> dict[str, LatchedFault]:
    return {latch.serial: latch for latch in evidence.events.latched if latch.serial}
