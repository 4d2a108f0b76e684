"""Other tools' ways to find a slow node by pairs, reimplemented by us from their source.

Each gets its best shot: all-reduce speed alone, and a pass mark that is exactly right.
"""

import random
from collections.abc import Callable
from statistics import median

from preflight.simulate.fabric import SimulatedFabric

PASS_MARK = 0.9  # of the true speed: between every healthy test and every slow one

Blame = tuple[set[str], int]  # the nodes, and how many rounds it took


def dlrover(fabric: SimulatedFabric) -> Blame:
    """As shipped: a node's better time of the two rounds is over twice the median."""
    best, rounds = _dlrover_speeds(fabric)
    least = median(best.values()) / 2
    return {node for node in best if best[node] < least}, rounds


def dlrover_tuned(fabric: SimulatedFabric) -> Blame:
    best, rounds = _dlrover_speeds(fabric)
    return {node for node in best if best[node] < PASS_MARK * fabric.gbs}, rounds


def health_scanner(fabric: SimulatedFabric) -> Blame:
    """Random pairs; each node of a failed pair is tested once more, with one that passed."""
    chance, least = random.Random(fabric.seed), PASS_MARK * fabric.gbs
    nodes = chance.sample(fabric.nodes, len(fabric.nodes))
    first = _measure(fabric, nodes[::2], nodes[1::2], 1)
    passed = [node for node in nodes if first[node] >= least]
    suspects = [node for node in nodes if first[node] < least]
    if not suspects or not passed:
        return set(suspects), 1
    partners = [passed[place % len(passed)] for place in range(len(suspects))]
    second = _measure(fabric, suspects, partners, 2)
    return {node for node in suspects if second[node] < least}, 2


def _dlrover_speeds(fabric: SimulatedFabric) -> tuple[dict[str, float], int]:
    """Neighbours first, then the fastest with the slowest."""
    first = _measure(fabric, fabric.nodes[::2], fabric.nodes[1::2], 1)
    ranked, half = sorted(first, key=first.__getitem__), len(first) // 2
    second = _measure(fabric, ranked[:half], ranked[half:][::-1], 2)
    return {node: max(first[node], second[node]) for node in first}, 2


def _measure(
    fabric: SimulatedFabric, these: list[str], those: list[str], number: int
) -> dict[str, float]:
    pairs = zip(these, those, strict=True)
    tests = [fabric.measure(fabric.rails[0], *pair, number) for pair in pairs]
    return {node: test.gbs for test in tests for node in (test.first, test.second)}


RULES: dict[str, Callable[[SimulatedFabric], Blame]] = {
    "DLRover": dlrover,
    "DLRover, tuned": dlrover_tuned,
    "cluster-health-scanner": health_scanner,
}
