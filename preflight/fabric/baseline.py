"""One all-reduce across all the nodes that passed, as a job would run it."""

import math
from collections.abc import Sequence

from preflight.benchmarks import FLOOR_BYTES
from preflight.fabric.ledger import judge_group
from preflight.fabric.run import Baseline
from preflight.fabric.team import Results, Team
from preflight.hostlist import fold
from preflight.model import MAX_TEXT, clip
from preflight.units import MIB

ATTEMPTS = 2


def baseline_size(team: Team, nodes: Sequence[str], free_bytes: int | None) -> int:
    """Over TCP, 8 GiB would take minutes."""
    rails = team.ledger.roster.rails.values()
    if free_bytes is None or not any(rail[nodes[0]].is_rdma for rail in rails):
        return team.ledger.heading.bytes
    size = FLOOR_BYTES
    while size > max(free_bytes / 2, MIB):
        size //= 2
    return size


def measure_baseline(
    team: Team, nodes: Sequence[str], size: int, timeout: float
) -> Baseline | None:
    """One that a node drops out of says nothing about the fabric, and is done again without it."""
    for _ in range(ATTEMPTS):
        nodes = [node for node in nodes if team.ledger.is_present(node)]
        if len(nodes) > 1 and (baseline := _attempt(team, nodes, size, timeout)):
            return baseline
    return None


def _attempt(team: Team, nodes: Sequence[str], size: int, timeout: float) -> Baseline | None:
    ready = team.prepare(set(nodes), size, timeout, is_baseline=True)
    for node, results in ready.items():
        for result in results.values():
            if result.state != "ok":
                team.ledger.excuse(node, None, f"for the baseline, {result.error}")
    nodes = [node for node in nodes if team.ledger.is_present(node)]
    if len(nodes) < 2:
        return None
    group = [(node, worker) for node in nodes for worker in ready[node]]
    said = team.reduce([group], timeout * (1 + math.log2(len(group)) / 4), "during the baseline")
    if said.keys() != set(nodes):
        return None
    ranks = [said[node][worker] for node, worker in group]
    outcome, gbs = judge_group(ranks, size)
    error = _what_went_wrong(said)
    models = {team.hellos[node].gpu_model for node in nodes}
    return Baseline(
        nodes=len(nodes),
        ranks=len(group),
        bytes=size,
        gbs=gbs if outcome == "ok" else None,
        smaller=ranks[0].smaller if outcome == "ok" else [],  # the ranks agree on each time
        error=error and clip(error, MAX_TEXT),
        is_wrong=outcome == "wrong",
        gpu_model=models.pop() if len(models) == 1 and team.hellos[nodes[0]].gpus else None,
    )


def _what_went_wrong(said: Results) -> str | None:
    """The rarest complaint, since most ranks only suffer from another's fault."""
    nodes_by_error: dict[str, set[str]] = {}
    for node, results in said.items():
        for result in results.values():
            if result.state != "ok":
                error = "RCCL used TCP sockets" if result.state == "fallback" else result.error
                nodes_by_error.setdefault(error, set()).add(node)
    if not nodes_by_error:
        return None
    error, nodes = min(nodes_by_error.items(), key=lambda item: len(item[1]))
    return f"{error} (on {fold(nodes)})"
