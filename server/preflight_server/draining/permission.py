"""Answers an agent or a hook that asks for permission to drain its node."""

from preflight.model.api import Leave, LeaveRequest
from preflight.policy.drains import NodeInScheduler
from preflight.scheduler.factory import agent_scheduler_for
from preflight_server.draining.transaction import drain_transaction
from preflight_server.ingest.fleet import Fleet
from preflight_server.ingest.reports import ingest_report_in
from preflight_server.store import node_status, nodes


def decide_for_agent(fleet: Fleet, request: LeaveRequest) -> Leave:
    """Store the report that an agent or a hook sent, and decide whether it may drain its node."""
    name, wall_time = request.report.node, fleet.clock()
    actor = f"the hook of job {request.job}" if request.job else "the node's agent"
    with fleet.database.write() as connection:
        receipt, _ = ingest_report_in(fleet, connection, request.report)
        node: NodeInScheduler = "unread"
        if not nodes.may_be_in_slurm(connection, name):
            # The scheduler knows it by another name. We could neither count nor end that drain.
            node = "absent"
        elif request.slurm and not fleet.settings.slurm:
            scheduler = agent_scheduler_for(fleet.settings)
            node = scheduler.parse_node(name, request.slurm.state, request.slurm.reason)
        with drain_transaction(connection, fleet.settings, wall_time, actor) as drains:
            record = node_status.load(connection, [name])[name]
            decision = drains.decide(name, record, node, request.is_confirmed)
    return decision.reply(receipt)
