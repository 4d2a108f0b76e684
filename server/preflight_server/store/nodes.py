"""Stores each node's current evidence: what its reports, fabric runs and operators have said."""

from collections.abc import Collection, Iterator, Mapping, Set
from dataclasses import dataclass
from uuid import UUID

from pydantic import Field, TypeAdapter
from sqlalchemy import Connection, bindparam, delete, false, func, insert, select, true, update

from preflight.analysis.drift import configuration_id
from preflight.model.base_record import Record
from preflight.model.report import Inventory
from preflight.policy.benchmark_hangs import BenchmarkAttempts
from preflight.policy.fabric_faults import FabricFault
from preflight.policy.node_evidence import Evidence, apply_heartbeat
from preflight_server.store.sql import execute_each, is_in, upsert
from preflight_server.store.tables import nodes

Faults = tuple[FabricFault, ...]
FAULTS = TypeAdapter(Faults)
_OWN_COLUMNS = {"fabric_faults"}  # of the evidence

MAX_PEERS = 64

_SELECT_NAMED = select(nodes).where(is_in(nodes.c.name))
_SELECT_NAMES = select(nodes.c.name).where(is_in(nodes.c.name))
_SELECT_REPEATABLE = select(*nodes.c["name", "repeatable_report", "seq"]).where(
    is_in(nodes.c.name), nodes.c.repeatable_report.is_not(None)
)
_UPDATE = update(nodes).where(nodes.c.name == bindparam("node"))
_IN_SCHEDULER = select(nodes.c.name).where(nodes.c.in_slurm == true()).correlate(None)
_NOT_IN_SCHEDULER = select(nodes.c.name).where(nodes.c.in_slurm == false()).correlate(None)
_ALL_NAMES = func.aggregate_strings(nodes.c.name, " ")
_GROUPS = (
    select(func.min(nodes.c.name).label("first"), _ALL_NAMES.label("names"))
    .where(nodes.c.configuration.is_not(None), ~nodes.c.is_retired)
    .group_by(nodes.c.configuration)
).subquery()
_SELECT_GROUPS = select(_GROUPS.c.names, nodes.c.evidence).where(nodes.c.name == _GROUPS.c.first)
# A node that has never reported is listed only while the scheduler has it or something blocks it.
_DELETE_EMPTY = delete(nodes).where(
    is_in(nodes.c.name),
    nodes.c.last_report_at.is_(None),
    nodes.c.fabric_faults.is_(None),
    nodes.c.evidence == "{}",
    ~nodes.c.in_slurm,
)


@dataclass(frozen=True)
class StoredNode:
    """A node's evidence, and the wall times of its last report and its last benchmark."""

    evidence: Evidence
    last_report_at: float | None
    benchmarked_at: float | None = None


class _InventoryOnly(Record):
    """The part of the evidence that describes the hardware."""

    inventory: Inventory


class _AttemptsOnly(Record):
    """The part of the evidence that says how the node's benchmarks ended."""

    attempts: dict[str, BenchmarkAttempts] = Field(default_factory=dict)
    simulated: bool = False


def load(connection: Connection, names: Collection[str]) -> dict[str, StoredNode]:
    """Load these nodes. An unknown one gets empty evidence."""
    known = {}
    for row in connection.execute(_SELECT_NAMED, {"names": names}):
        evidence = Evidence.model_validate_json(row.evidence)
        if row.heartbeat_at is not None:
            evidence = apply_heartbeat(evidence, row.seq, row.heartbeat_at)
        faults = FAULTS.validate_json(row.fabric_faults) if row.fabric_faults else ()
        evidence = evidence.with_changes(node=row.name, fabric_faults=faults)
        known[row.name] = StoredNode(evidence, row.last_report_at, row.benchmarked_at)
    return {name: known.get(name) or StoredNode(Evidence(node=name), None) for name in names}


def save(
    connection: Connection,
    changed: Mapping[str, StoredNode],
    repeatable: Mapping[str, UUID] | None = None,
) -> None:
    """Store the nodes, and delete any that has never reported and has nothing on record.

    `repeatable` has the id of a node's report, if one made this change and `is_repeatable`.
    """
    report_ids = {name: str(report_id) for name, report_id in (repeatable or {}).items()}
    rows = [
        {
            "name": name,
            "last_report_at": node.last_report_at,
            "benchmarked_at": node.benchmarked_at,
            "is_retired": node.evidence.overrides.is_retired,
            "configuration": node.evidence.inventory and configuration_id(node.evidence.inventory),
            "fabric_faults": _serialise_faults(node.evidence.fabric_faults),
            "evidence": node.evidence.model_dump_json(exclude_defaults=True, exclude=_OWN_COLUMNS),
            "repeatable_report": report_ids.get(name),
            "seq": node.evidence.order.boots[-1].seq if name in report_ids else None,
            "heartbeat_at": None,
        }
        for name, node in changed.items()
    ]
    upsert(connection, nodes, rows)
    if never_reported := [name for name, node in changed.items() if node.last_report_at is None]:
        connection.execute(_DELETE_EMPTY, {"names": never_reported})


def load_repeatable(connection: Connection, names: Collection[str]) -> dict[str, tuple[UUID, int]]:
    """Return the id of each node's repeatable report, if it has one, and its latest `seq`."""
    rows = connection.execute(_SELECT_REPEATABLE, {"names": names})
    return {name: (UUID(report_id), seq) for name, report_id, seq in rows}


def save_heartbeats(
    connection: Connection, seqs: Mapping[str, int], wall_time: float, now: float
) -> None:
    """Record that nodes have repeated their reports. `load` applies that to their evidence."""
    times = {"last_report_at": wall_time, "heartbeat_at": now}
    execute_each(connection, _UPDATE, [{"node": n, "seq": seq, **times} for n, seq in seqs.items()])


def load_inventories(connection: Connection, names: Collection[str]) -> dict[str, Inventory]:
    """Return the inventories of those of these nodes that have one."""
    query = select(nodes.c.name, nodes.c.evidence).where(
        is_in(nodes.c.name), nodes.c.configuration.is_not(None)
    )
    rows = connection.execute(query.order_by(nodes.c.name), {"names": names})
    return {name: _InventoryOnly.model_validate_json(text).inventory for name, text in rows}


def group_by_configuration(connection: Connection) -> Iterator[tuple[list[str], Inventory]]:
    """Yield each group of identically configured nodes, with the inventory of one of them."""
    for group, evidence in connection.execute(_SELECT_GROUPS):
        yield group.split(), _InventoryOnly.model_validate_json(evidence).inventory


def load_missing_parts(connection: Connection, names: Collection[str]) -> dict[str, Inventory]:
    """Return the parts that these nodes have lost. Those that lost none are not even parsed."""
    query = _SELECT_NAMES.where(nodes.c.evidence.contains('"missing":'))
    found = load(connection, connection.scalars(query, {"names": names}).all())
    return {name: node.evidence.missing for name, node in found.items()}


def load_fabric_faults(connection: Connection) -> dict[str, Faults]:
    """Return the fabric faults of every node that has any."""
    query = select(nodes.c.name, nodes.c.fabric_faults).where(nodes.c.fabric_faults.is_not(None))
    return {name: FAULTS.validate_json(text) for name, text in connection.execute(query)}


def list_blamed_by_fabric(connection: Connection) -> list[str]:
    """Return the nodes that have a fabric fault and are not retired, in order."""
    query = select(nodes.c.name).where(nodes.c.fabric_faults.is_not(None), ~nodes.c.is_retired)
    return list(connection.scalars(query.order_by(nodes.c.name)))


def save_fabric_faults(connection: Connection, name: str, faults: Faults) -> None:
    """Replace a node's fabric faults, adding the node if it has never reported."""
    values = {"fabric_faults": _serialise_faults(faults)}
    if not connection.execute(update(nodes).where(nodes.c.name == name), values).rowcount:
        connection.execute(insert(nodes), _empty_row(name) | values)
    if not faults:
        connection.execute(_DELETE_EMPTY, {"names": [name]})


def list_names(connection: Connection, after: str = "", limit: int | None = None) -> list[str]:
    """Return a page of the names of the nodes that are not retired, in order."""
    query = select(nodes.c.name).where(nodes.c.name > after, ~nodes.c.is_retired)
    return list(connection.scalars(query.order_by(nodes.c.name).limit(limit)))


def all_names(connection: Connection) -> set[str]:
    """Return the nodes that are not retired, as one row from the indexes, as large fleets need."""
    query = select(_ALL_NAMES)
    retired = connection.scalar(query.where(nodes.c.is_retired == true())) or ""
    return set((connection.scalar(query) or "").split()).difference(retired.split())


def load_benchmark_times(connection: Connection) -> dict[str, float | None]:
    """Return when each node that is not retired was last benchmarked, if ever."""
    query = select(nodes.c.name, nodes.c.benchmarked_at).where(~nodes.c.is_retired)
    return dict(connection.execute(query).tuples().all())


def retired_names(connection: Connection) -> set[str]:
    """Return the names of the retired nodes."""
    return set(connection.scalars(select(nodes.c.name).where(nodes.c.is_retired)))


def deleted_names(connection: Connection, silent_since: float, is_just_read: bool) -> set[str]:
    """Return the nodes that have left the scheduler and stopped reporting, as in a scale-down.

    A scheduler with no nodes on record may never have been read, unless `is_just_read`.
    """
    query = _NOT_IN_SCHEDULER.where(nodes.c.last_report_at < silent_since)
    return set(connection.scalars(query if is_just_read else query.where(_IN_SCHEDULER.exists())))


def count_reporting(connection: Connection) -> int:
    """Count the nodes that have reported, except those that are retired or not in the scheduler."""
    is_member = ~nodes.c.is_retired & nodes.c.last_report_at.is_not(None)
    is_member &= nodes.c.name.not_in(_NOT_IN_SCHEDULER.where(_IN_SCHEDULER.exists()))
    return connection.execute(select(func.count()).select_from(nodes).where(is_member)).scalar_one()


def load_peer_attempts(
    connection: Connection, name: str, evidence: Evidence
) -> list[dict[str, BenchmarkAttempts]]:
    """Load how benchmarks have ended on some nodes with the same hardware and software."""
    configuration = evidence.inventory and configuration_id(evidence.inventory)
    query = select(nodes.c.evidence).where(
        nodes.c.configuration.is_not_distinct_from(configuration),
        nodes.c.name != name,
        ~nodes.c.is_retired,
    )
    query = query.order_by(nodes.c.last_report_at.desc().nulls_last()).limit(MAX_PEERS)
    peers = map(_AttemptsOnly.model_validate_json, connection.scalars(query))
    return [peer.attempts for peer in peers if peer.simulated == evidence.simulated]


def set_in_scheduler(connection: Connection, names: Collection[str]) -> list[str]:
    """Record which nodes the scheduler has, and return those that were not on record before."""
    before = set(connection.scalars(_IN_SCHEDULER))
    gone, added = before.difference(names), set(names) - before
    new = find_unrecorded(connection, added)
    execute_each(connection, insert(nodes), [_empty_row(name) for name in new])
    for group, in_slurm in ((added, True), (gone, False)):
        if group:
            statement = update(nodes).where(is_in(nodes.c.name)).values(in_slurm=in_slurm)
            connection.execute(statement, {"names": group})
    if gone:
        connection.execute(_DELETE_EMPTY, {"names": gone})
    return sorted(new)


def find_not_in_scheduler(connection: Connection, names: Collection[str]) -> set[str]:
    """Return those of these names that the scheduler lacks, or none if it has not been read."""
    found = connection.scalars(_IN_SCHEDULER.where(is_in(nodes.c.name)), {"names": names})
    absent = set(names).difference(found)
    return absent if absent and connection.scalar(_IN_SCHEDULER.limit(1)) else set()


def last_report_span(connection: Connection, names: Collection[str]) -> list[float]:
    """Return the earliest and latest of the nodes' last report times, or an empty list."""
    query = select(func.min(nodes.c.last_report_at), func.max(nodes.c.last_report_at))
    span = connection.execute(query.where(is_in(nodes.c.name)), {"names": names}).one()
    return [time for time in span if time is not None]


def exists(connection: Connection, name: str) -> bool:
    """Return whether the node is on record, even if it is retired."""
    return connection.scalar(select(nodes.c.name).where(nodes.c.name == name)) is not None


def find_unrecorded(connection: Connection, names: Set[str]) -> Set[str]:
    """Return those of these names that no node on record has."""
    return names and names - set(connection.scalars(_SELECT_NAMES, {"names": names}))


def _empty_row(name: str) -> dict[str, object]:
    return {"name": name, "evidence": "{}", "is_retired": False}


def _serialise_faults(faults: Faults) -> str | None:
    return FAULTS.dump_json(faults).decode() if faults else None
