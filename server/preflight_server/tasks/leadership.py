"""Elects one leader among the server processes of a database, and checks that they can write.

Only the leader runs the background tasks, sends orders to the scheduler and advances the uptime
clock. That clock stops while reports cannot be stored, so that no node is blamed for our outage.
Every state is then frozen, and must not be served as current.
"""

import logging
import os
from time import monotonic
from typing import Any
from uuid import uuid4

from pydantic import Field
from sqlalchemy import Connection, delete, insert

from preflight.model.base_record import Record
from preflight.model.errors import PreflightError
from preflight.model.settings import Settings
from preflight_server.ingest.server_context import Fleet
from preflight_server.store import node_status, nodes, singletons, uptime_clock
from preflight_server.store.cohorts import results
from preflight_server.store.database import UnavailableError, schema_revision
from preflight_server.store.tables import reports

SHARED_SETTINGS_KEY = "policy"
# The settings that affect an answer or an action.
SHARED_SETTINGS = {
    *("mode", "observe", "enforce", "silent_after", "min_loss_pct", "max_benchmarks"),
    *("slurm", "debounce", "boot_grace", "auto_undrain", "return_passes", "probation"),
    *("max_relapses", "drain_window", "drain_window_pct", "drain_total_pct", "drain_at_least"),
    *("keep_days", "keep_routine_days", "overdue_after", "repair", "max_repairs", "reboot_timeout"),
    *("kubernetes", "node_selector", "topology_labels", "enforce_nodes"),
}

LONGEST_GRACE_SECONDS = 30  # longer than a change of leader takes
TEST_WRITE_BYTES = 1 << 20  # a whole batch of reports
WRITE_FAILURE_KEY = "write-failure"

log = logging.getLogger(__name__)


class SharedSettings(Record):
    """The leader's settings, which every other process must match."""

    settings: dict[str, Any] = Field(default_factory=dict)

    @classmethod
    def from_settings(cls, settings: Settings) -> "SharedSettings":
        """Pick the shared settings out of all of them."""
        shared = settings.model_dump(mode="json", include=SHARED_SETTINGS)
        # Only their presence is shared: one is a secret, and the other a path that may differ.
        for key in ("webhook", "profiles"):
            shared[key] = "set" if getattr(settings, key) else "unset"
        return cls(settings=shared)


class Leadership:
    """This process's part in the election.

    Creating it raises `PreflightError` if the process has different settings from the leader.
    """

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._shared_settings = fleet, SharedSettings.from_settings(fleet.settings)
        self.is_leader = False
        self.conflict: str | None = None  # why this process must not serve requests
        with fleet.database.write() as connection:  # waits for a new leader to store its settings
            self._revision = schema_revision(connection)
            if fleet.database.take_lead():
                self._become_leader(connection)
                self.is_leader = True
            elif conflict := self._find_settings_conflict(connection):
                raise PreflightError(conflict)

    def renew(self) -> None:
        """Keep the lead, or take it if the leader is gone. Call it once a second."""
        try:
            self.is_leader, conflict = self._run_election()
        except PreflightError:
            self.is_leader = False
            raise
        if conflict and conflict != self.conflict:
            log.error("%s", conflict)
        self.conflict = conflict

    def confirm(self) -> bool:
        """Ask the database whether we still lead, since a frozen process may have been replaced."""
        return self.is_leader and self._fleet.database.take_lead()

    def _run_election(self) -> tuple[bool, str | None]:
        """Return whether this process leads, and any reason why it must not serve requests."""
        database = self._fleet.database
        database.sync_clock()
        with database.read() as connection:
            is_outdated = schema_revision(connection) != self._revision
            difference = None if is_outdated else self._find_settings_conflict(connection)
        if is_outdated:
            database.give_up_lead()
            return False, "a newer preflight has upgraded the database; upgrade this server too"
        if not database.take_lead():
            return False, difference
        if not self.is_leader:
            with database.write() as connection:
                self._become_leader(connection)
            log.warning("this server process is now the leader")
        return True, None

    def _become_leader(self, connection: Connection) -> None:
        singletons.save(connection, SHARED_SETTINGS_KEY, self._shared_settings)
        uptime_clock.resume(connection, self._fleet.clock())
        results.mark_all_stale(connection)
        node_status.mark_all_due(connection)
        if not self._fleet.settings.scheduler:
            nodes.set_in_scheduler(connection, ())

    def _find_settings_conflict(self, connection: Connection) -> str | None:
        leader_settings = singletons.load(connection, SHARED_SETTINGS_KEY, SharedSettings).settings
        for key, value in self._shared_settings.settings.items():
            if leader_settings.get(key, value) != value:
                return (
                    f"the leading server on this database has {key} = {leader_settings[key]}, but "
                    f"this one has {value}; give every server the same settings, and stop them "
                    "all before changing one"
                )
        return None


class WriteFailure(Record):
    """When a write last failed. On a change, every process tests its own, even an idle one."""

    at: float = 0


class WriteMonitor:
    """Tracks whether this process and the leader can write to the database."""

    def __init__(self, fleet: Fleet, leadership: Leadership) -> None:
        self._fleet, self._leadership = fleet, leadership
        self._grace = min(fleet.settings.silent_after / 2, LONGEST_GRACE_SECONDS)
        with fleet.database.read() as connection:
            self._last_beat = uptime_clock.last_beat(connection)
            self._failure = singletons.load(connection, WRITE_FAILURE_KEY, WriteFailure)
        self._seen_at = monotonic() - max(fleet.clock() - self._last_beat, 0)

    @property
    def is_writable(self) -> bool:
        """False once this process's writes, or the leader's, have failed for too long."""
        now, failing_since = monotonic(), self._fleet.database.failing_since
        if failing_since is not None and now - failing_since > self._grace:
            return False
        return now - self._seen_at <= max(self._grace, uptime_clock.LONGEST_COUNTED_GAP)

    def tick(self) -> None:
        """Advance the clock if this process leads, and note whether it has advanced."""
        database = self._fleet.database
        if database.failing_since is not None:
            self._retry_writing()
        if self._leadership.is_leader:
            with database.write() as connection:
                uptime_clock.beat(connection, self._fleet.clock())
        with database.read() as connection:
            last_beat = uptime_clock.last_beat(connection)
            failure = singletons.load(connection, WRITE_FAILURE_KEY, WriteFailure)
        if last_beat != self._last_beat:
            self._last_beat, self._seen_at = last_beat, monotonic()
        if failure != self._failure:
            self._failure = failure
            database.note_failed_write()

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

    The clock's beat proves nothing: it overwrites one row, which a full disk may allow. Nor can we
    wait for a real report, since a load balancer sends none to a server whose /healthz fails.
    """
    row = {"id": str(uuid4()), "node": "", "body": os.urandom(TEST_WRITE_BYTES)}
    rest = {"received_at": 0, "stored_at": 0, "is_routine": False, "is_benchmark": False}
    connection.execute(insert(reports), row | rest)
    connection.execute(delete(reports).filter_by(id=row["id"]))
