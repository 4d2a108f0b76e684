"""Stores the parts that their cohort's last analysis found slow, or computing wrong results."""

from collections.abc import Collection, Iterable, Mapping

from pydantic import TypeAdapter
from sqlalchemy import Connection, bindparam, delete, insert, select

from preflight.model.comparisons import DatedSuspect, Straggler, Suspect
from preflight_server.store.cohorts.removed_part_baselines import PartKey
from preflight_server.store.sql import execute_each, is_in, upsert
from preflight_server.store.tables import nodes, suspects

SUSPECT: TypeAdapter[Suspect] = TypeAdapter(Suspect)
IS_LISTED = suspects.c.node.not_in(select(nodes.c.name).where(nodes.c.is_retired))

_IN_COHORT = suspects.c.cohort == bindparam("id")
_SELECT_BY_COHORT = select(suspects.c.body, suspects.c.run_at).where(_IN_COHORT)
_SELECT_BY_NODE = select(suspects).where(suspects.c.node == bindparam("name"))
_SELECT_BEHIND = select(suspects.c.node).where(suspects.c.is_behind).distinct()
_DELETE_NODES = delete(suspects).where(_IN_COHORT, is_in(suspects.c.node))
_DELETE_PART = delete(suspects).where(
    _IN_COHORT, suspects.c.node == bindparam("name"), suspects.c.component == bindparam("part")
)


def load_for_cohort(connection: Connection, cohort: str) -> list[DatedSuspect]:
    """Return a cohort's suspects, each with the time of the run that it is based on."""
    rows = connection.execute(_SELECT_BY_COHORT, {"id": cohort}).all()
    return [DatedSuspect(SUSPECT.validate_json(body), run_at) for body, run_at in rows]


def load_for_node(connection: Connection, node: str) -> dict[PartKey, Suspect]:
    """Return a node's suspects, by cohort and component."""
    return {part: result.suspect for part, result in _load_with_times(connection, node).items()}


def nodes_behind_peers(connection: Connection) -> set[str]:
    """Return the nodes with a part that is clearly slower than peers with the same software."""
    return set(connection.scalars(_SELECT_BEHIND))


def replace_suspects(
    connection: Connection, cohort: str, names: Collection[str], found: Iterable[DatedSuspect]
) -> None:
    """Make `found` the only suspects of these nodes in a cohort."""
    connection.execute(_DELETE_NODES, {"id": cohort, "names": names})
    execute_each(connection, insert(suspects), [_to_row(cohort, *dated) for dated in found])


def drop(connection: Connection, node: str, parts: Iterable[PartKey]) -> None:
    """Delete these parts of a node from the suspects."""
    rows = [{"id": cohort, "name": node, "part": component} for cohort, component in parts]
    execute_each(connection, _DELETE_PART, rows)


def move_to_successors(
    connection: Connection, node: str, successors: Mapping[PartKey, PartKey]
) -> None:
    """Move each block to the part that now runs its test. That part must pass to clear it."""
    if not successors:
        return
    current = _load_with_times(connection, node)
    leaving, rows = [part for part in successors if part in current], []
    for part in leaving:
        (suspect, run_at), (cohort, component) = current[part], successors[part]
        if suspect.blocks:
            moved = suspect.model_copy(update={"component": component})
            rows.append(_to_row(cohort, moved, run_at))
    drop(connection, node, leaving)
    upsert(connection, suspects, rows)


def _load_with_times(connection: Connection, node: str) -> dict[PartKey, DatedSuspect]:
    return {
        (row.cohort, row.component): DatedSuspect(SUSPECT.validate_json(row.body), row.run_at)
        for row in connection.execute(_SELECT_BY_NODE, {"name": node})
    }


def _to_row(cohort: str, suspect: Suspect, run_at: float) -> dict[str, object]:
    behind = isinstance(suspect, Straggler) and suspect.reference == "peers" and not suspect.version
    return {
        "cohort": cohort,
        "node": suspect.node,
        "component": suspect.component,
        "run_at": run_at,
        "is_behind": behind,
        "body": suspect.model_dump_json(),
    }
