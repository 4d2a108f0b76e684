"""Answers an agent that asks whether its node may be drained, for a hook or for itself."""

from preflight.model.api import Leave, LeaveRequest
from preflight.policy.drains import NodeInScheduler
from preflight.scheduler.factory import agent_scheduler_for
from preflight_server.draining.transaction import drain_transaction
from preflight_server.ingest.fleet import Fleet
from preflight_server.store import node_status, nodes


def decide_for_agent(fleet: Fleet, request: LeaveRequest) -> Leave:
    name, now = request.report.node, fleet.clock()
    actor = f"the hook of job {request.job}" if request.job else "the node's agent"
    with fleet.database.write() as connection:
        receipt, _ = fleet.take_in_one(connection, request.report)
        node: NodeInScheduler = "unread"
        if not nodes.may_be_in_slurm(connection, name):
            node = "absent"  # its hook would use Slurm's name, under which we count and end nothing
        elif request.slurm and not fleet.settings.slurm:
            scheduler = agent_scheduler_for(fleet.settings)
            node = scheduler.parse_node(name, request.slurm.state, request.slurm.reason)
        with drain_transaction(connection, fleet.settings, now, actor) as drains:
            record = node_status.load(connection, [name])[name]
            decision = drains.decide(name, record, node, request.is_confirmed)
    return decision.reply(receipt)
