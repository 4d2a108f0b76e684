"""The fleet-wide cap on benchmarks: hundreds of nodes under load at once draw megawatts."""

from sqlalchemy import Connection, delete, func, insert, select

from preflight_server.store.tables import bench_slots


def take(connection: Connection, node: str, now: float, seconds: float, cap: int) -> bool:
    """A slot ends by itself, so that a node which dies in its benchmark does not keep it."""
    connection.execute(delete(bench_slots).where(bench_slots.c.expires_at <= now))
    give_back(connection, node)
    if connection.execute(select(func.count()).select_from(bench_slots)).scalar_one() >= cap:
        return False
    connection.execute(insert(bench_slots), {"node": node, "expires_at": now + seconds})
    return True


def give_back(connection: Connection, node: str) -> None:
    connection.execute(delete(bench_slots).where(bench_slots.c.node == node))
