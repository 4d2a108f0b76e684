"""The baselines of parts that are out of their cohort: replaced, moved, or on a retired node."""

from collections.abc import Iterable, Mapping
from math import isnan

from sqlalchemy import Connection, bindparam, delete, select

from preflight.analysis.stragglers.baselines import History, Removed
from preflight.analysis.stragglers.cohorts import digest
from preflight_server.store.cohorts.member_encoding import from_text, to_text
from preflight_server.store.sql import among, upsert
from preflight_server.store.tables import baselines, members, stays

MOST_KEPT = 4096  # for one node; beyond it the oldest are forgotten

Part = tuple[str, str]  # cohort and component

_NODE = bindparam("name", type_=baselines.c.node.type)
_KEPT = select(baselines.c.cohort, baselines.c.body).where(
    among(baselines.c.part, "parts"), among(baselines.c.cohort + "", "ids")
)
# A part that was moved is still filed under its last node, until that node runs again.
_HAD_THEM = select(stays.c.node).where(among(stays.c.serial, "serials"), stays.c.node != _NODE)
_FILED = select(members.c.cohort, members.c.body).where(
    members.c.node.in_(_HAD_THEM), among(members.c.cohort + "", "ids")
)
_TAKE = delete(baselines).filter_by(node=_NODE, cohort=bindparam("id"), part=bindparam("key"))
_OLDEST_KEPT = (
    select(baselines.c.run_at)
    .where(baselines.c.node == _NODE)
    .order_by(baselines.c.run_at.desc())
    .offset(MOST_KEPT)
    .limit(1)
)
_PRUNE = delete(baselines).where(
    baselines.c.node == _NODE, baselines.c.run_at <= _OLDEST_KEPT.scalar_subquery()
)


def keep(connection: Connection, node: str, parts: Iterable[tuple[str, History]]) -> None:
    """Store histories of one part each, given with their cohorts."""
    rows = {}
    for cohort, history in parts:
        ((component, row),) = history.rows.items()
        key = {"node": node, "cohort": cohort}
        key["part"] = _key(node, component, history.serials.get(component))
        rows[cohort, key["part"]] = key | {
            "run_at": row[0],
            "body": to_text(history.as_member(node)),
        }
    if rows:
        upsert(connection, baselines, list(rows.values()))
        connection.execute(_PRUNE, {"name": node})


def find(
    connection: Connection,
    node: str,
    wanted: Mapping[Part, str | None],
    own: Mapping[str, History],
) -> dict[Part, Removed]:
    """Look up the past of parts by their serial numbers, or by their place if they have none.

    What is found is taken out of this table. `own` has the node's present parts by cohort,
    since one may have changed slots.
    """
    keys = {part: _key(node, part[1], serial) for part, serial in wanted.items()}
    places = {part: _key(node, part[1], None) for part in wanted}
    asked = {"name": node, "ids": {cohort for cohort, _ in wanted}}
    rows = [*connection.execute(_KEPT, asked | {"parts": {*keys.values(), *places.values()}})]
    if serials := {serial.partition("+")[0] for serial in wanted.values() if serial}:
        rows += connection.execute(_FILED, asked | {"serials": serials})
    members_found = ((cohort, from_text(body)) for cohort, body in rows)
    histories = [(cohort, each.node, History.of(each)) for cohort, each in members_found]
    histories += [(cohort, node, own[cohort]) for cohort in asked["ids"] if cohort in own]
    latest: dict[tuple[str, str], Removed] = {}
    for cohort, holder, history in histories:
        for component in history.rows:
            key = cohort, _key(holder, component, history.serials.get(component))
            series = history.series(component)
            if key not in latest or series.at >= latest[key].series.at:
                latest[key] = Removed(series, history.software)
    found = {
        part: latest.get((part[0], keys[part])) or latest.get((part[0], places[part]))
        for part in wanted
    }
    taken = [(part[0], key) for part in wanted if found[part] for key in {keys[part], places[part]}]
    if taken:
        connection.execute(_TAKE, [{"name": node, "id": id_, "key": key} for id_, key in taken])
    return {part: removed for part, removed in found.items() if removed}


def discard_dismissed(connection: Connection, node: str) -> None:
    """Discard the baselines of the node's parts that have not run since they were dismissed."""
    for row in connection.execute(select(baselines).filter_by(node=node)).all():
        history = History.of(from_text(row.body))
        if all(isnan(history.series(component).speed) for component in history.rows):
            connection.execute(_TAKE, {"name": node, "id": row.cohort, "key": row.part})


def _key(node: str, component: str, serial: str | None) -> str:
    return digest(serial or [node, component])
