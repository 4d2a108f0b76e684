"""Keeps the baselines of parts that have left their cohort: replaced, moved or retired."""

from collections.abc import Iterable, Mapping
from math import isnan

from sqlalchemy import Connection, bindparam, delete, select

from preflight.analysis.stragglers.baselines import History, RemovedPart
from preflight.analysis.stragglers.cohorts import digest
from preflight_server.store.cohorts.member_encoding import decode_member, encode_member
from preflight_server.store.sql import execute_each, is_in, upsert
from preflight_server.store.tables import baselines, members, part_periods

MAX_PER_NODE = 4096  # beyond this, the oldest are forgotten

PartKey = tuple[str, str]  # a cohort's id and a component

_NODE = bindparam("name", type_=baselines.c.node.type)
_SELECT_SPARE = select(baselines.c.cohort, baselines.c.body).where(
    is_in(baselines.c.part, "parts"), is_in(baselines.c.cohort + "", "ids")
)
# A part that was moved is still a member under its former node, until that node runs again.
_SELECT_FORMER_NODES = select(part_periods.c.node).where(
    is_in(part_periods.c.serial, "serials"), part_periods.c.node != _NODE
)
_SELECT_FROM_FORMER_NODES = select(members.c.cohort, members.c.body).where(
    members.c.node.in_(_SELECT_FORMER_NODES), is_in(members.c.cohort + "", "ids")
)
_DELETE = delete(baselines).filter_by(node=_NODE, cohort=bindparam("id"), part=bindparam("key"))
_SELECT_CUTOFF = (
    select(baselines.c.run_at)
    .where(baselines.c.node == _NODE)
    .order_by(baselines.c.run_at.desc())
    .offset(MAX_PER_NODE)
    .limit(1)
)
_PRUNE = delete(baselines).where(
    baselines.c.node == _NODE, baselines.c.run_at <= _SELECT_CUTOFF.scalar_subquery()
)


def save(connection: Connection, node: str, parts: Iterable[tuple[str, History]]) -> None:
    """Store baselines, each given as a cohort id and the history of one part."""
    rows = {}
    for cohort, history in parts:
        ((component, row),) = history.rows.items()
        part = _part_key(node, component, history.serials.get(component))
        key, body = {"node": node, "cohort": cohort}, encode_member(history.as_member(node))
        rows[cohort, part] = key | {"part": part, "run_at": row[0], "body": body}
    if rows:
        upsert(connection, baselines, list(rows.values()))
        connection.execute(_PRUNE, {"name": node})


def take(
    connection: Connection,
    node: str,
    wanted: Mapping[PartKey, str | None],
    current: Mapping[str, History],
) -> dict[PartKey, RemovedPart]:
    """Look up the history of parts by serial number, or by node and slot if they have none.

    What is found is deleted from this table. `current` has the node's present parts by cohort,
    since one of them may have changed slots.
    """
    if not wanted:
        return {}
    keys = {part: _part_key(node, part[1], serial) for part, serial in wanted.items()}
    slot_keys = {part: _part_key(node, part[1], None) for part in wanted}
    ids, all_keys = {cohort for cohort, _ in wanted}, {*keys.values(), *slot_keys.values()}
    rows = list(connection.execute(_SELECT_SPARE, {"ids": ids, "parts": all_keys}))
    if serials := {serial.partition("+")[0] for serial in wanted.values() if serial}:
        values = {"name": node, "ids": ids, "serials": serials}
        rows += connection.execute(_SELECT_FROM_FORMER_NODES, values)
    decoded = ((cohort, decode_member(body)) for cohort, body in rows)
    histories = [(cohort, member.node, History.from_member(member)) for cohort, member in decoded]
    histories += [(cohort, node, current[cohort]) for cohort in ids if cohort in current]
    latest: dict[tuple[str, str], RemovedPart] = {}
    for cohort, owner, history in histories:
        for component in history.rows:
            key = cohort, _part_key(owner, component, history.serials.get(component))
            series = history.series(component)
            if key not in latest or series.at >= latest[key].series.at:
                latest[key] = RemovedPart(series, history.software)
    found, to_delete = {}, []
    for part in wanted:
        cohort, _ = part
        if baseline := latest.get((cohort, keys[part])) or latest.get((cohort, slot_keys[part])):
            found[part] = baseline
            for part_key in {keys[part], slot_keys[part]}:
                to_delete.append({"name": node, "id": cohort, "key": part_key})
    execute_each(connection, _DELETE, to_delete)
    return found


def discard_cleared(connection: Connection, node: str) -> None:
    """Discard the baselines of the node's parts that have not run since `release --force`."""
    for row in connection.execute(select(baselines).filter_by(node=node)).all():
        history = History.from_member(decode_member(row.body))
        if all(isnan(history.series(component).speed) for component in history.rows):
            connection.execute(_DELETE, {"name": node, "id": row.cohort, "key": row.part})


def _part_key(node: str, component: str, serial: str | None) -> str:
    """Identify a part by its serial number, or else by its node and slot."""
    return digest(serial or [node, component])
