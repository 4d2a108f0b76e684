"""All that is known of one node, for the page that explains its state."""

from dataclasses import dataclass

from preflight.api import NodeDetail
from preflight.policy.evidence import Evidence
from preflight.policy.problems import Problem
from preflight_server.fleet import Fleet
from preflight_server.store import nodes, services, timeline, uptime


@dataclass(frozen=True)
class NodeView:
    node: NodeDetail
    evidence: Evidence
    problems: tuple[Problem, ...]  # all of them, where `node` has only the first

    @property
    def is_silent(self) -> bool:
        return any(problem.code == "silent" for problem in self.problems)


def node_view_of(fleet: Fleet, name: str) -> NodeView:
    node, wall_time = fleet.detail(name), fleet.clock()
    with fleet.database.read() as connection:
        evidence = nodes.load(connection, [name])[name].evidence
        record = services.load(connection, [name])[name]
        now = uptime.seconds_up(connection, wall_time)
    verdict = record.verdict(evidence.heard_at, now, wall_time, fleet.settings)
    return NodeView(node, evidence, verdict.problems)


def timeline_of(fleet: Fleet, name: str, limit: int, before: timeline.Cursor) -> timeline.Timeline:
    with fleet.database.read() as connection:
        return timeline.page(connection, name, limit, before)
