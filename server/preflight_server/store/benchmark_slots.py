"""Limits how many nodes run benchmarks at once, since hundreds under load draw megawatts."""

from sqlalchemy import Connection, delete, func, insert, select

from preflight_server.store.tables import bench_slots


def has_room(connection: Connection, node: str, now: float, cap: int) -> bool:
    """Return whether fewer than `cap` other nodes have a slot."""
    is_taken = (bench_slots.c.expires_at > now) & (bench_slots.c.node != node)
    return connection.execute(select(func.count()).where(is_taken)).scalar_one() < cap


def has_slot(connection: Connection, node: str, now: float) -> bool:
    """Return whether the node has a slot."""
    is_held = (bench_slots.c.expires_at > now) & (bench_slots.c.node == node)
    return connection.scalar(select(bench_slots.c.node).where(is_held)) is not None


def acquire(connection: Connection, node: str, now: float, seconds: float, cap: int) -> bool:
    """Give a node a slot unless `cap` other nodes have one, and return whether it got it.

    A slot expires after `seconds`, so that a node which dies in its benchmark does not keep it.
    """
    connection.execute(delete(bench_slots).where(bench_slots.c.expires_at <= now))
    release(connection, node)
    if not has_room(connection, node, now, cap):
        return False
    connection.execute(insert(bench_slots), {"node": node, "expires_at": now + seconds})
    return True


def release(connection: Connection, node: str) -> None:
    """Free the node's slot, if it has one."""
    connection.execute(delete(bench_slots).where(bench_slots.c.node == node))
