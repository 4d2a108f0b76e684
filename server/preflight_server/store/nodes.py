"""Each node's current evidence."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from pydantic import Field, TypeAdapter
from sqlalchemy import Connection, delete, func, insert, select, true, update

from preflight.analysis.drift import configuration_id
from preflight.model.report import Inventory, Record
from preflight.policy.benchmark_hangs import Attempts
from preflight.policy.evidence import Evidence
from preflight.policy.fabric_faults import FabricFault
from preflight_server.store.sql import among, upsert
from preflight_server.store.tables import nodes

Faults = tuple[FabricFault, ...]
FAULTS = TypeAdapter(Faults)
APART = {"fabric_faults"}


@dataclass(frozen=True)
class StoredNode:
    evidence: Evidence
    last_report_at: float | None


class _Equipped(Record):
    """As much of the evidence as drift needs."""

    inventory: Inventory


class _Benchmarked(Record):
    attempts: dict[str, Attempts] = Field(default_factory=dict)
    simulated: bool = False


PEERS_READ = 64
NEVER_SEEN = StoredNode(Evidence(), None)

_NAMED = select(nodes).where(among(nodes.c.name))
_NAMES = select(nodes.c.name).where(among(nodes.c.name))
_ALIKE = (
    select(
        func.min(nodes.c.name).label("first"),
        func.aggregate_strings(nodes.c.name, " ").label("names"),
    )
    .where(nodes.c.configuration.is_not(None), ~nodes.c.is_retired)
    .group_by(nodes.c.configuration)
    .subquery()
)
_CONFIGURATIONS = select(_ALIKE.c.names, nodes.c.evidence).where(nodes.c.name == _ALIKE.c.first)
# A node that has never reported is listed only while Slurm has it or something blocks it.
_DROP_BLANK = delete(nodes).where(
    among(nodes.c.name),
    nodes.c.last_report_at.is_(None),
    nodes.c.fabric_faults.is_(None),
    nodes.c.evidence == "{}",
    ~nodes.c.in_slurm,
)


def load(connection: Connection, names: Collection[str]) -> dict[str, StoredNode]:
    found = {}
    for row in connection.execute(_NAMED, {"names": names}):
        evidence = Evidence.model_validate_json(row.evidence)
        if row.fabric_faults:
            faults = FAULTS.validate_json(row.fabric_faults)
            evidence = evidence.model_copy(update={"fabric_faults": faults})
        found[row.name] = StoredNode(evidence, row.last_report_at)
    return {name: found.get(name, NEVER_SEEN) for name in names}


def save(connection: Connection, changed: Mapping[str, StoredNode]) -> None:
    rows = [
        {
            "name": name,
            "last_report_at": node.last_report_at,
            "is_retired": node.evidence.overrides.is_retired,
            "configuration": node.evidence.inventory and configuration_id(node.evidence.inventory),
            "fabric_faults": _text_of(node.evidence.fabric_faults),
            "evidence": node.evidence.model_dump_json(exclude_defaults=True, exclude=APART),
        }
        for name, node in changed.items()
    ]
    upsert(connection, nodes, rows)
    if unheard := [name for name, node in changed.items() if node.last_report_at is None]:
        connection.execute(_DROP_BLANK, {"names": unheard})


def by_configuration(connection: Connection) -> Iterator[tuple[list[str], Inventory]]:
    """The nodes that are configured alike, with the inventory of just one of them."""
    for alike, evidence in connection.execute(_CONFIGURATIONS):
        yield alike.split(), _Equipped.model_validate_json(evidence).inventory


def load_fabric_faults(connection: Connection) -> dict[str, Faults]:
    query = select(nodes.c.name, nodes.c.fabric_faults).where(nodes.c.fabric_faults.is_not(None))
    return {name: FAULTS.validate_json(text) for name, text in connection.execute(query)}


def save_fabric_faults(connection: Connection, name: str, faults: Faults) -> None:
    values = {"fabric_faults": _text_of(faults)}
    if not connection.execute(update(nodes).where(nodes.c.name == name), values).rowcount:
        connection.execute(insert(nodes), _blank(name) | values)
    if not faults:
        connection.execute(_DROP_BLANK, {"names": [name]})


def names(connection: Connection, after: str = "", limit: int | None = None) -> list[str]:
    query = select(nodes.c.name).where(nodes.c.name > after, ~nodes.c.is_retired)
    return list(connection.scalars(query.order_by(nodes.c.name).limit(limit)))


def all_names(connection: Connection) -> set[str]:
    """Like `names`, but as one row and from the indexes alone, which a large fleet needs."""
    every = select(func.aggregate_strings(nodes.c.name, " "))
    retired = connection.scalar(every.where(nodes.c.is_retired == true())) or ""
    return set((connection.scalar(every) or "").split()).difference(retired.split())


def retired(connection: Connection) -> set[str]:
    return set(connection.scalars(select(nodes.c.name).where(nodes.c.is_retired)))


def count_reporting(connection: Connection) -> int:
    """Count the nodes that have reported and are not retired."""
    is_member = ~nodes.c.is_retired & nodes.c.last_report_at.is_not(None)
    return connection.execute(select(func.count()).select_from(nodes).where(is_member)).scalar_one()


def attempts_of_peers(
    connection: Connection, name: str, own: Evidence
) -> list[dict[str, Attempts]]:
    """Load how benchmarks have ended on some nodes with the same hardware and software."""
    alike = own.inventory and configuration_id(own.inventory)
    query = select(nodes.c.evidence).where(
        nodes.c.configuration.is_not_distinct_from(alike), nodes.c.name != name, ~nodes.c.is_retired
    )
    found = connection.scalars(
        query.order_by(nodes.c.last_report_at.desc().nulls_last()).limit(PEERS_READ)
    )
    peers = map(_Benchmarked.model_validate_json, found)
    return [peer.attempts for peer in peers if peer.simulated == own.simulated]


def set_in_slurm(connection: Connection, names: Collection[str]) -> list[str]:
    """Record which nodes Slurm has, and return those that are listed only for that, and new."""
    before = set(connection.scalars(select(nodes.c.name).where(nodes.c.in_slurm)))
    gone, added = before.difference(names), set(names) - before
    new = added.difference(connection.scalars(_NAMES, {"names": added})) if added else set()
    if new:
        connection.execute(insert(nodes), [_blank(name) for name in new])
    for theirs, in_slurm in ((added, True), (gone, False)):
        if theirs:
            marked = update(nodes).where(among(nodes.c.name)).values(in_slurm=in_slurm)
            connection.execute(marked, {"names": theirs})
    if gone:
        connection.execute(_DROP_BLANK, {"names": gone})
    return sorted(new)


def may_be_in_slurm(connection: Connection, name: str) -> bool:
    """Whether Slurm has this node, or has not been read."""
    in_slurm = select(nodes.c.name).where(nodes.c.in_slurm).limit(1)
    return bool(connection.scalar(in_slurm.where(nodes.c.name == name))) or not connection.scalar(
        in_slurm
    )


def span_of_last_reports(connection: Connection, names: Collection[str]) -> list[float]:
    """The earliest and the latest, unless none of them has reported."""
    query = select(func.min(nodes.c.last_report_at), func.max(nodes.c.last_report_at))
    span = connection.execute(query.where(among(nodes.c.name)), {"names": names}).one()
    return [time for time in span if time is not None]


def exists(connection: Connection, name: str) -> bool:
    return connection.scalar(select(nodes.c.name).where(nodes.c.name == name)) is not None


def _blank(name: str) -> dict[str, object]:
    return {"name": name, "evidence": "{}", "is_retired": False}


def _text_of(faults: Faults) -> str | None:
    return FAULTS.dump_json(faults).decode() if faults else None
