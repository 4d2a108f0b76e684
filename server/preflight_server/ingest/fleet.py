"""The server's context, as routes, tasks and commands are given it."""

from collections.abc import Sequence

from sqlalchemy import Connection

from preflight.model.report import Report
from preflight_server.ingest.context import Context
from preflight_server.ingest.node_status import update_due_statuses
from preflight_server.ingest.reports import (
    Ingested,
    ReusedIdError,
    ingest_report,
    ingest_report_in,
    ingest_reports,
)
from preflight_server.store import reports

NODES_AT_ONCE = 200


class Fleet(Context):
    """A server's context, with shortcuts for callers that run the server in their own process."""

    def ingest(self, report: Report) -> Ingested:
        """Store and apply one report."""
        return ingest_report(self, report)

    def take_in(
        self, connection: Connection, drafts: Sequence[reports.Draft]
    ) -> list[Ingested | ReusedIdError]:
        """Store and apply a batch of reports."""
        return ingest_reports(self, connection, drafts)

    def take_in_one(self, connection: Connection, report: Report) -> Ingested:
        """Store and apply one report in the caller's transaction."""
        return ingest_report_in(self, connection, report)

    def review_due(self) -> bool:
        """Update the nodes whose status has changed with time."""
        return update_due_statuses(self)
