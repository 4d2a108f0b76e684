"""The parts that the last judgement of their cohort found slow, or computing wrong results."""

from collections.abc import Collection, Iterable, Mapping

from pydantic import TypeAdapter
from sqlalchemy import Connection, bindparam, delete, insert, select

from preflight.model.comparisons import Judged, Straggler, Suspect
from preflight_server.store.cohorts.spare_baselines import Part
from preflight_server.store.sql import among, upsert
from preflight_server.store.tables import nodes, suspects

SUSPECT: TypeAdapter[Suspect] = TypeAdapter(Suspect)
IS_LISTED = suspects.c.node.not_in(select(nodes.c.name).where(nodes.c.is_retired))

_IN_COHORT = suspects.c.cohort == bindparam("id")
_OF_COHORT = select(suspects.c.body, suspects.c.run_at).where(_IN_COHORT)
_OF_NODE = select(suspects).where(suspects.c.node == bindparam("name"))
_BEHIND = select(suspects.c.node).where(suspects.c.is_behind).distinct()
_CLEAR = delete(suspects).where(_IN_COHORT, among(suspects.c.node))
_DROP = delete(suspects).where(
    _IN_COHORT, suspects.c.node == bindparam("name"), suspects.c.component == bindparam("part")
)


def of_cohort(connection: Connection, cohort: str) -> list[Judged]:
    rows = connection.execute(_OF_COHORT, {"id": cohort}).all()
    return [Judged(SUSPECT.validate_json(body), run_at) for body, run_at in rows]


def of_node(connection: Connection, node: str) -> dict[Part, Suspect]:
    return {part: each.suspect for part, each in _judged(connection, node).items()}


def nodes_behind_peers(connection: Connection) -> set[str]:
    """Name the nodes with a part that is clearly slower than peers with the same software."""
    return set(connection.scalars(_BEHIND))


def replace(
    connection: Connection, cohort: str, names: Collection[str], found: Iterable[Judged]
) -> None:
    """Make `found` the only suspects of these nodes in a cohort."""
    connection.execute(_CLEAR, {"id": cohort, "names": names})
    if rows := [_row(cohort, each) for each in found]:
        connection.execute(insert(suspects), rows)


def drop(connection: Connection, node: str, parts: Iterable[Part]) -> None:
    if rows := [{"id": cohort, "name": node, "part": component} for cohort, component in parts]:
        connection.execute(_DROP, rows)


def carry_over(connection: Connection, node: str, successors: Mapping[Part, Part]) -> None:
    """Move each block to the part that now does its test, which must pass to end it."""
    if not successors:
        return
    found = _judged(connection, node)
    leaving, rows = [part for part in successors if part in found], []
    for part in leaving:
        (suspect, run_at), (cohort, component) = found[part], successors[part]
        if suspect.blocks:
            moved = suspect.model_copy(update={"component": component})
            rows.append(_row(cohort, Judged(moved, run_at)))
    drop(connection, node, leaving)
    upsert(connection, suspects, rows)


def _judged(connection: Connection, node: str) -> dict[Part, Judged]:
    return {
        (row.cohort, row.component): Judged(SUSPECT.validate_json(row.body), row.run_at)
        for row in connection.execute(_OF_NODE, {"name": node})
    }


def _row(cohort: str, judged: Judged) -> dict[str, object]:
    it = judged.suspect
    return {
        "cohort": cohort,
        "node": it.node,
        "component": it.component,
        "run_at": judged.run_at,
        "is_behind": isinstance(it, Straggler) and it.reference == "peers" and not it.version,
        "body": it.model_dump_json(),
    }
