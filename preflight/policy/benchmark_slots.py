"""Decides whether a node may benchmark, under a scheduler that has no prolog.

There, nothing stops a benchmark when a job arrives, so the node must be drained for every run.
"""

from dataclasses import dataclass, replace

from preflight.model.settings import Settings
from preflight.policy import coverage
from preflight.policy.drain_budget import DrainBudget
from preflight.policy.drain_state import DrainState, SchedulerNode
from preflight.policy.drains import DrainDecision, decide
from preflight.policy.problems import Assessment

BUSY = "a job is using the node"
NO_SLOT = "`max_benchmarks` nodes are benchmarking"


@dataclass(frozen=True)
class SlotRequest:
    """An agent's request to benchmark its node."""

    name: str
    seconds: float
    is_waiting: bool  # every GPU is in use, and the agent would benchmark once they are free


def decide_slot(
    request: SlotRequest,
    assessment: Assessment,
    state: DrainState,
    node: SchedulerNode | None,
    budget: DrainBudget,
    settings: Settings,
    now: float,
) -> DrainDecision | str:
    """Return the decision that drains the node for a benchmark, or else why it cannot be.

    A busy node is drained only to keep the next job off it. With no `node`, this refuses only what
    it can without reading the scheduler.
    """
    if node and node.is_someone_elses:
        return node.description
    if request.is_waiting:
        if not _is_worth_waiting(assessment, state, node, settings, now):
            return BUSY
    elif node and node.is_busy:
        return BUSY
    else:
        budget = _without_waiting_nodes(budget)
    # The drain ends soon after a dead agent's last request.
    state = state.with_changes(benchmark_until=now + min(request.seconds, settings.silent_after))
    decision = decide(request.name, assessment, state, node or "unread", budget, settings, now)
    if decision.state.drain and decision.order != "undrain":
        return decision
    why = decision.state.why_not_drained or "its last benchmark did not end in time"
    return f"the node cannot be drained for it: {why}"


def _is_worth_waiting(
    assessment: Assessment,
    state: DrainState,
    node: SchedulerNode | None,
    settings: Settings,
    now: float,
) -> bool:
    """Return whether to drain a busy node. With one job on all its GPUs, that leaves none idle."""
    return (
        settings.max_benchmarks > 0
        and coverage.is_due(assessment.benchmarked_at, now, settings)
        and (node is None or node.has_one_job)
        and now >= state.no_wait_until
    )


def _without_waiting_nodes(budget: DrainBudget) -> DrainBudget:
    """Leave out the nodes that wait for a job to end, so that they starve no idle node."""
    drains = budget.drains.items()
    return replace(budget, drains={n: d for n, d in drains if d.idle_since or not d.is_routine})
