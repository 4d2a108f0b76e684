"""The faults of switches and fabrics that stand. There are few, so they are rewritten together."""

from collections.abc import Sequence

from sqlalchemy import Connection, delete, insert, select

from preflight.policy.fabric_alerts import LIFETIME_SECONDS, FabricAlert
from preflight_server.store.tables import fabric_alerts


def load(connection: Connection, wall_time: float) -> list[FabricAlert]:
    is_recent = fabric_alerts.c.raised_at > wall_time - LIFETIME_SECONDS
    query = select(fabric_alerts.c.body).where(is_recent).order_by(fabric_alerts.c.position)
    return [FabricAlert.model_validate_json(body) for body in connection.scalars(query)]


def save(connection: Connection, alerts: Sequence[FabricAlert]) -> None:
    connection.execute(delete(fabric_alerts))
    rows = [
        {"position": position, "raised_at": alert.raised_at, "body": alert.model_dump_json()}
        for position, alert in enumerate(alerts)
    ]
    if rows:
        connection.execute(insert(fabric_alerts), rows)
