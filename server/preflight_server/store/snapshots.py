"""Stores the snapshots that agents took at faults, as they were sent and within limits."""

from uuid import UUID

from sqlalchemy import Connection, delete, func, insert, select

from preflight.model.errors import PreflightError
from preflight.model.problems import main_problem
from preflight.model.snapshots import SnapshotList, SnapshotUpload, StoredSnapshot
from preflight.model.units import GIB, format_size, to_datetime
from preflight.policy.snapshots import FaultStart, first_snapshots, surplus_snapshots
from preflight_server.store import node_status
from preflight_server.store.tables import faults, snapshots

MAX_TOTAL_BYTES = GIB

# Neither age nor another node's upload deletes the snapshots of a node that has a fault.
IS_EXPENDABLE = snapshots.c.node.not_in(select(faults.c.node).where(faults.c.ended_at.is_(None)))


class NoRoomError(PreflightError):
    """The snapshots of faulty nodes take up all the room. The transaction must be rolled back."""


def has_snapshot(connection: Connection, node: str, boot_id: str | None, check: str) -> bool:
    """Return whether a snapshot of that boot is stored, taken for a fault of that check."""
    same_boot = (snapshot for snapshot in _load(connection, node) if snapshot.boot_id == boot_id)
    return any(fault.check == check for snapshot in same_boot for fault in snapshot.faults)


def add(
    connection: Connection, node: str, upload: SnapshotUpload, wall_time: float, now: float
) -> tuple[StoredSnapshot, bool]:
    """Store a snapshot unless its id is stored. Return its record, and whether it is new."""
    stored = _load(connection, node)
    if repeated := next((snapshot for snapshot in stored if snapshot.id == upload.id), None):
        return repeated, False
    new = StoredSnapshot(**dict(upload), received=to_datetime(wall_time), bytes=len(upload.archive))
    stored.append(new)
    firsts = {snapshot.id for snapshot in _first_snapshots(connection, node, stored)[0]}
    for id in surplus_snapshots([snapshot.id for snapshot in stored], firsts):
        connection.execute(delete(snapshots).filter_by(node=node, id=str(id)))
    _make_room(connection, new.bytes)
    row = {"node": node, "id": str(new.id), "stored_at": now, "size": new.bytes}
    body = {"info": new.model_dump_json(), "archive": upload.archive}
    connection.execute(insert(snapshots), row | body)
    return new, True


def load_list(connection: Connection, node: str, boot_grace: float) -> SnapshotList:
    """Return a node's snapshots, and the one from when its present or latest fault appeared."""
    stored = _load(connection, node)
    firsts, has_fault = _first_snapshots(connection, node, stored)
    if not (firsts or has_fault):
        # It came and went while the server was down. A link that trains after a boot is no fault.
        settled = [s for s in stored if s.uptime is None or s.uptime >= boot_grace]
        firsts = (settled or stored)[-1:]
    return SnapshotList(snapshots=stored, default=firsts[0].id if firsts else None)


def load_nodes(connection: Connection) -> set[str]:
    """Return the nodes that have a snapshot."""
    return set(connection.scalars(select(snapshots.c.node).distinct()))


def load_archive(connection: Connection, node: str, id: UUID) -> bytes:
    """Return the file of a snapshot that is stored."""
    query = select(snapshots.c.archive).filter_by(node=node, id=str(id))
    return bytes(connection.execute(query).scalar_one())


def _load(connection: Connection, node: str) -> list[StoredSnapshot]:
    query = select(snapshots.c.info).filter_by(node=node).order_by(snapshots.c.position)
    return list(map(StoredSnapshot.model_validate_json, connection.scalars(query).all()))


def _first_snapshots(
    connection: Connection, node: str, stored: list[StoredSnapshot]
) -> tuple[list[StoredSnapshot], bool]:
    """Return the first snapshots of the present faults, or else of the latest one.

    Also return whether the node has a fault now.
    """
    present = node_status.load(connection, [node])[node].assessment.faults
    main = main_problem(present)
    keys = [(fault.check, fault.component) for fault in sorted(present, key=lambda f: f != main)]
    newest_first = select(faults).filter_by(node=node).order_by(faults.c.position.desc())
    latest, start = connection.execute(newest_first.limit(1)).first(), None
    # A fault that begins while an operator has the node blocked is not in the history.
    if latest and (latest.ended_at is None or not present):
        keys.append((latest.check, latest.component))
        start = FaultStart(latest.began_at, latest.boot_id)
    return first_snapshots(stored, keys, start), bool(present)


def _make_room(connection: Connection, size: int) -> None:
    """Delete the oldest snapshots of nodes with no fault, until `size` more bytes fit."""
    excess = (connection.scalar(select(func.sum(snapshots.c.size))) or 0) + size - MAX_TOTAL_BYTES
    oldest = select(*snapshots.c["position", "size"]).where(IS_EXPENDABLE).order_by("position")
    while excess > 0:
        if (row := connection.execute(oldest.limit(1)).first()) is None:
            limit = format_size(MAX_TOTAL_BYTES)
            raise NoRoomError(f"the snapshots of faulty nodes fill the limit of {limit}")
        connection.execute(delete(snapshots).filter_by(position=row.position))
        excess -= row.size
