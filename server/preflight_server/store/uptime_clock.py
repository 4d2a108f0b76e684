"""The uptime clock, which runs only while a server does.

The time since a node's last report is measured on it, so that the server's own downtime does not
make nodes `unknown`.
"""

from sqlalchemy import Connection, select, update

from preflight_server.store.tables import uptime

BEAT_SECONDS = 2
# A longer gap between beats is downtime, or a step of the wall clock.
LONGEST_COUNTED_GAP = 3 * BEAT_SECONDS

_LAST_BEAT = select(uptime.c.beat_at, uptime.c.seconds_up)


def seconds_up(connection: Connection, wall_time: float) -> float:
    """Return the current time on the uptime clock."""
    beat_at, total = connection.execute(_LAST_BEAT).one()
    return float(total + min(max(wall_time - beat_at, 0), LONGEST_COUNTED_GAP))


def last_beat(connection: Connection) -> float:
    """Return the wall time of the last beat."""
    return float(connection.execute(_LAST_BEAT).one().beat_at)


def beat(connection: Connection, wall_time: float) -> None:
    """Advance the clock to this wall time. The leader does so every second."""
    total = seconds_up(connection, wall_time)
    connection.execute(update(uptime).values(beat_at=wall_time, seconds_up=total))


def resume(connection: Connection, wall_time: float) -> None:
    """Start counting again. One beat is added for the time between the last beat and the stop."""
    total = uptime.c.seconds_up + BEAT_SECONDS
    connection.execute(update(uptime).values(beat_at=wall_time, seconds_up=total))
