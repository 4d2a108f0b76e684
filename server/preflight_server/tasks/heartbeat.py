"""Advances the uptime clock, and detects when the server cannot store reports.

The time since a node's last report is measured on that clock. It stops while reports cannot be
stored, so that no node is blamed for our outage. Every state is then frozen, and must not be served
as current.
"""

import os
from time import monotonic
from uuid import uuid4

from sqlalchemy import Connection, delete, insert

from preflight.model.record import Record
from preflight_server.ingest.fleet import Fleet
from preflight_server.store import singletons, uptime
from preflight_server.store.database import UnavailableError
from preflight_server.store.tables import reports
from preflight_server.tasks.leadership import Leadership

LONGEST_GRACE_SECONDS = 30  # longer than a change of leader takes
TEST_WRITE_BYTES = 1 << 20  # a whole batch of reports
WRITE_FAILURE_KEY = "write-failure"


class WriteFailure(Record):
    """The time of the last failed write.

    When it changes, every process tests its own writes, even one that receives no reports.
    """

    at: float = 0


class Heartbeat:
    """Tracks whether this process and the leader can write to the database."""

    def __init__(self, fleet: Fleet, leadership: Leadership) -> None:
        self._fleet, self._leadership = fleet, leadership
        self._grace = min(fleet.settings.silent_after / 2, LONGEST_GRACE_SECONDS)
        with fleet.database.read() as connection:
            self._last_beat = uptime.last_beat(connection)
            self._failure = singletons.load(connection, WRITE_FAILURE_KEY, WriteFailure)
        self._seen_at = monotonic() - max(fleet.clock() - self._last_beat, 0)

    @property
    def is_writable(self) -> bool:
        """False once this process's writes, or the leader's, have failed for too long."""
        now, failing_since = monotonic(), self._fleet.database.failing_since
        if failing_since is not None and now - failing_since > self._grace:
            return False
        return now - self._seen_at <= max(self._grace, uptime.LONGEST_COUNTED_GAP)

    def tick(self) -> None:
        """Advance the clock if this process leads, and note whether it has advanced."""
        database = self._fleet.database
        if database.failing_since is not None:
            self._retry_writing()
        if self._leadership.is_leader:
            with database.write() as connection:
                uptime.beat(connection, self._fleet.clock())
        with database.read() as connection:
            last_beat = uptime.last_beat(connection)
            failure = singletons.load(connection, WRITE_FAILURE_KEY, WriteFailure)
        if last_beat != self._last_beat:
            self._last_beat, self._seen_at = last_beat, monotonic()
        if failure != self._failure:
            self._failure, database.failing_since = failure, database.failing_since or monotonic()

    def _retry_writing(self) -> None:
        """End the outage if a test write works. If not, tell the other processes, if we can."""
        database = self._fleet.database
        try:
            with database.write() as connection:
                _test_write(connection)
        except UnavailableError:
            self._failure = WriteFailure(at=self._fleet.clock())
            with database.write() as connection:
                singletons.save(connection, WRITE_FAILURE_KEY, self._failure)
            raise
        database.failing_since = None


def _test_write(connection: Connection) -> None:
    """Store a large dummy report and delete it, to find out whether an outage is over.

    A heartbeat proves nothing: it overwrites one row, which a full disk may allow. Nor can we wait
    for a real report, since a load balancer sends none to a server whose /healthz fails.
    """
    row = {"id": str(uuid4()), "node": "", "body": os.urandom(TEST_WRITE_BYTES)}
    rest = {"received_at": 0, "stored_at": 0, "is_routine": False, "is_benchmark": False}
    connection.execute(insert(reports), row | rest)
    connection.execute(delete(reports).filter_by(id=row["id"]))
