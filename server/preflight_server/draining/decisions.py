"""Makes drain decisions inside a database transaction, and stores their results.

The reconciler decides here for the whole fleet. An agent or a hook asks here for its own node.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from sqlalchemy import Connection

from preflight.model.api import DrainPermission, DrainPermissionRequest
from preflight.model.problems import next_action
from preflight.model.settings import Settings
from preflight.policy.drain_budget import BudgetUsage, DrainBudget
from preflight.policy.drain_state import DrainState, LogEntry
from preflight.policy.drains import DrainDecision, NodeInScheduler, decide
from preflight.policy.repairs import escalate
from preflight.scheduler.factory import agent_scheduler_for
from preflight_server.ingest.reports import ingest_report_in
from preflight_server.ingest.server_context import Fleet
from preflight_server.ingest.status_updates import update_status
from preflight_server.store import audit, node_status, nodes, singletons
from preflight_server.store.node_status import NodeRecord

BUDGET_KEY = "budget"

log = logging.getLogger(__name__)


@dataclass
class DrainTransaction:
    """A series of drain decisions that share one budget. Open it with `drain_transaction`."""

    connection: Connection
    settings: Settings
    wall_time: float
    actor: str
    budget: DrainBudget
    changed: list[str] = field(default_factory=list)

    def decide(
        self, name: str, record: NodeRecord, node: NodeInScheduler, is_confirmed: bool = False
    ) -> DrainDecision:
        """Decide what to do with one node, and store its new drain state."""
        inputs = record.assessment, record.drain_state, node, self.budget, self.settings
        decision = decide(name, *inputs, self.wall_time, is_confirmed=is_confirmed)
        self.budget = decision.budget or self.budget
        self.save(name, record, decision.state, decision.log)
        return decision

    def save(self, name: str, record: NodeRecord, state: DrainState, log: list[LogEntry]) -> None:
        """Store a node's drain state if it has changed, and add the entries to the audit log."""
        if state != record.drain_state:
            node_status.save(self.connection, name, record.with_changes(drain_state=state))
            self.changed.append(name)
        for kind, message in log:
            action = next_action(escalate(record.assessment, state).causes)
            audit.append(self.connection, self.wall_time, kind, name, message, self.actor, action)


def is_budget_tripped(connection: Connection) -> bool:
    """Return whether the drain budget has tripped, which stops all draining."""
    return singletons.load(connection, BUDGET_KEY, BudgetUsage).tripped_at is not None


def load_budget(connection: Connection, settings: Settings, wall_time: float) -> DrainBudget:
    """Load the drain budget with the drains that count against it."""
    usage = singletons.load(connection, BUDGET_KEY, BudgetUsage)
    drains = node_status.load_counted_drains(connection)
    return DrainBudget(usage, drains, nodes.count_reporting(connection), settings, wall_time)


@contextmanager
def drain_transaction(
    connection: Connection, settings: Settings, wall_time: float, actor: str = audit.SERVER_ACTOR
) -> Iterator[DrainTransaction]:
    """Yield a `DrainTransaction`, then store the budget and update the nodes that changed."""
    budget = load_budget(connection, settings, wall_time)
    before = budget.usage
    transaction = DrainTransaction(connection, settings, wall_time, actor, budget)
    yield transaction
    update_status(connection, transaction.changed, settings, wall_time)
    if (usage := transaction.budget.usage) != before:
        singletons.save(connection, BUDGET_KEY, usage)
    if before.tripped_at is None and usage.tripped_at is not None:
        alert = (
            f"The drain budget has tripped, and no more nodes will be drained: {usage.cause}. "
            "Review the drains with `preflight drains`, then run `preflight drains --reset`."
        )
        log.error("%s", alert)
        audit.append(connection, wall_time, "alert", None, alert)


def decide_drain_request(
    fleet: Fleet, request: DrainPermissionRequest, is_token_shared: bool = False
) -> DrainPermission:
    """Store the report that an agent or a hook sent, and decide whether it may drain its node."""
    name, wall_time = request.report.node, fleet.clock()
    actor = f"the hook of job {request.job}" if request.job else "the node's agent"
    with fleet.database.write() as connection:
        receipt, _ = ingest_report_in(fleet, connection, request.report, is_token_shared)
        if fleet.settings.kubernetes:  # we could never end a drain that a hook makes in Slurm
            why_not = "the server drains nodes in Kubernetes; Slurm's hooks need `slurm = true`"
            return DrainPermission(**dict(receipt), granted=False, reason="", why_not=why_not)
        node: NodeInScheduler = "unread"
        if nodes.find_not_in_scheduler(connection, [name]):
            # The scheduler knows it by another name. We could neither count nor end that drain.
            node = "absent"
        elif request.slurm and not fleet.settings.scheduler:
            scheduler = agent_scheduler_for(fleet.settings)
            node = scheduler.parse_node(name, request.slurm.state, request.slurm.reason)
        with drain_transaction(connection, fleet.settings, wall_time, actor) as drains:
            record = node_status.load(connection, [name])[name]
            decision = drains.decide(name, record, node, request.is_confirmed)
    return decision.reply(receipt)
