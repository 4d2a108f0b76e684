"""Makes drain decisions within one database transaction, and stores what they come to."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import Connection

from preflight.model.settings import Settings
from preflight.policy.drain_budget import Budget, Usage
from preflight.policy.drain_state import DrainState
from preflight.policy.drains import Decision, LogEntry, NodeInScheduler, decide
from preflight_server.ingest.node_status import review
from preflight_server.store import audit, node_status, nodes, singletons
from preflight_server.store.node_status import NodeRecord

BUDGET = "budget"

log = logging.getLogger(__name__)


def load_budget(connection: Connection, settings: Settings, now: float) -> Budget:
    usage, drains = (
        singletons.load(connection, BUDGET, Usage),
        node_status.counted_drains(connection),
    )
    return Budget(usage, drains, nodes.count_reporting(connection), settings, now)


class DrainTransaction:
    def __init__(self, connection: Connection, settings: Settings, now: float, actor: str) -> None:
        self._connection, self._settings, self._now, self._actor = connection, settings, now, actor
        self.budget = load_budget(connection, settings, now)
        self.changed: list[str] = []

    def decide(
        self, name: str, record: NodeRecord, node: NodeInScheduler, is_confirmed: bool = False
    ) -> Decision:
        decision = decide(
            name,
            record.assessment,
            record.drain_state,
            node,
            self.budget,
            self._settings,
            self._now,
            is_confirmed=is_confirmed,
        )
        self.budget = decision.budget or self.budget
        self.save(name, record, decision.state, decision.log)
        return decision

    def save(self, name: str, record: NodeRecord, state: DrainState, log: list[LogEntry]) -> None:
        if state != record.drain_state:
            node_status.save(self._connection, name, record.but(drain_state=state))
            self.changed.append(name)
        for kind, message in log:
            audit.append(self._connection, self._now, kind, name, message, self._actor)


@contextmanager
def drain_transaction(
    connection: Connection, settings: Settings, now: float, actor: str = audit.SERVER
) -> Iterator[DrainTransaction]:
    """At its end, store the budget, and revise the verdict of each node whose drain has changed."""
    transaction = DrainTransaction(connection, settings, now, actor)
    before = transaction.budget.usage
    yield transaction
    review(connection, transaction.changed, settings, now)
    if (usage := transaction.budget.usage) != before:
        singletons.save(connection, BUDGET, usage)
    if before.tripped_at is None and usage.tripped_at is not None:
        alert = (
            f"The drain budget has tripped, and no more nodes will be drained: {usage.cause}. "
            "See `preflight drains`, then `preflight drains --reset`."
        )
        log.error("%s", alert)
        audit.append(connection, now, "alert", None, alert)
