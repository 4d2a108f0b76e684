"""What one server process works with, and the updates that every part of it may start."""

from collections.abc import Callable, Sequence

from sqlalchemy import Connection

from preflight.model.report import Report
from preflight.model.settings import Settings
from preflight_server.ingest.admission_priority import AdmissionPriority
from preflight_server.ingest.node_status import review
from preflight_server.ingest.reports import Context, ReusedIdError, Taken, take_in
from preflight_server.store import node_status, reports, uptime
from preflight_server.store.cohorts.cache import Paces
from preflight_server.store.database import Database
from preflight_server.store.profiles import Directory

NODES_AT_ONCE = 200
CLOCK_STEP_SECONDS = 5


class Fleet:
    """The database, settings and clock of one server process. `features` answers questions."""

    def __init__(
        self, database: Database, settings: Settings, clock: Callable[[], float] | None = None
    ) -> None:
        self.database, self.settings, self.clock = database, settings, clock or database.clock
        self.profiles, self.priority = Directory(), AdmissionPriority()
        self.paces = Paces(database)
        self._reviewed_at = 0.0

    def start(self) -> None:
        """Derive the verdicts that a migration has left out, before any is asked for."""
        with self.database.write() as connection:
            review(connection, node_status.without_verdict(connection), self.settings, self.clock())

    def ingest(self, report: Report) -> Taken:
        with self.database.write() as connection:
            return self.take_in_one(connection, report)

    def take_in(
        self, connection: Connection, drafts: Sequence[reports.Draft]
    ) -> list[Taken | ReusedIdError]:
        context = Context(self.settings, self.profiles, self.clock(), self.priority.give_way)
        return take_in(connection, drafts, context)

    def take_in_one(self, connection: Connection, report: Report) -> Taken:
        (outcome,) = self.take_in(connection, [reports.Draft.of(report)])
        if isinstance(outcome, ReusedIdError):
            raise outcome
        return outcome

    def review_due(self) -> bool:
        """Time alone makes a node unknown, and ends a silence or a boot's grace.

        Says whether more nodes are waiting.
        """
        before, self._reviewed_at = self._reviewed_at, self.clock()
        if self._reviewed_at < before - CLOCK_STEP_SECONDS:  # silences may have ended too soon
            with self.database.write() as connection:
                node_status.review_all(connection)
        with self.database.read() as connection:
            now = uptime.seconds_up(connection, self.clock())
            due = node_status.due_for_review(connection, now, NODES_AT_ONCE)
        if due:
            with self.database.write() as connection:
                review(connection, due, self.settings, self.clock())
        return len(due) == NODES_AT_ONCE
