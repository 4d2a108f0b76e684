"""Tests node selection against every subset, scored by the rules in docs/reference/jobs.md."""

import random
from itertools import combinations

import pytest

from preflight.analysis import node_selection
from preflight.analysis.node_selection import Candidate, choose_best_nodes

LOSSES = 0, 0, 0, 0, 0.005, 0.015, 0.02, 0.03, 0.06, 0.3


def random_fleet(rng):
    """Return nodes under trees of up to three levels: some uneven, split, or lacking nodes."""
    spines = [rng.choice([(), (f"s{i}",), (f"s{i}", "core"), (f"s{i}", "core")]) for i in range(3)]
    paths = [(f"leaf{i}", *rng.choice(spines)) for i in range(rng.randint(0, 6))]
    paths += [()] * (not paths or rng.random() < 0.3)
    kinds = rng.choice(["a", "a", "aab", "abc"])
    return [
        Candidate(
            name=f"n{number}",
            hardware=rng.choice(kinds),
            loss=(loss := rng.choice(LOSSES)),
            shortfall=loss + rng.choice([-0.01, 0, 0.004]),
            doubts=rng.choice([0, 0, 0, 0, 0, 1, 2, 3]),
            risk=rng.choice([0, 0, 0, 0.5, 2]),
            rarity=rng.choice([0, 0, 0, 1]),
            switches=rng.choice(paths),
        )
        for number in range(rng.randint(1, 12))
    ]


def brute_force(offered, count, strength, kept):
    """Return every set that no other beats."""
    sets = [s for s in combinations(offered, count) if len({n.hardware for n in s}) == 1]
    strongest = max((strength[s[0].hardware] for s in sets), default=None)
    sets = [s for s in sets if strength[s[0].hardware] == strongest]
    slowest = {s: max(n.loss for n in (*s, *kept)) for s in sets}
    fastest = min(slowest.values(), default=None)
    sets = [s for s in sets if slowest[s] <= fastest + 0.02]
    levels = max(len(n.switches) for n in (*offered, *kept))
    queue = sorted(offered, key=lambda n: (n.risk, n.rarity, n.shortfall, n.name))

    def switch_at(node, level):
        downwards = node.switches[::-1] or [f"{node.name}'s own"]
        return downwards[min(level, len(downwards) - 1)]

    def score(nodes):
        switches = [len({switch_at(n, level) for n in (*nodes, *kept)}) for level in range(levels)]
        return sum(n.doubts for n in nodes), switches, sum(map(queue.index, nodes))

    scores = {frozenset(s): score(s) for s in sets}
    best = min(scores.values(), default=None)
    return [nodes for nodes in scores if scores[nodes] == best] or [frozenset()]


@pytest.mark.parametrize("rows_at_once", [2, node_selection.ROWS_AT_ONCE])
def test_the_selection_matches_brute_force(rows_at_once, monkeypatch):
    monkeypatch.setattr(node_selection, "ROWS_AT_ONCE", rows_at_once)
    rng, answered = random.Random(rows_at_once), 0
    for _ in range(600):
        fleet = random_fleet(rng)
        split = min(rng.choice([0, 0, 1, 3]), len(fleet) - 1)
        kept, offered = fleet[:split], fleet[split:]
        count, strength = rng.randint(1, len(offered)), {k: rng.choice([1, 2]) for k in "abc"}
        chosen = frozenset(choose_best_nodes(offered, count, strength, kept))
        assert chosen in brute_force(offered, count, strength, kept), (fleet, count, split)
        answered += bool(chosen)
    assert 400 < answered < 600


def test_costs_too_large_for_64_bits_are_still_exact():
    def node(tree, number):
        switches = tuple(f"{tree}.{level}" for level in range(8))
        return Candidate(0, 0, 0, f"n{tree}.{number}", 0, 0, "a", switches)

    fleet = [node(tree, 0) for tree in range(300)] + [node(300, n) for n in range(150)]
    chosen = choose_best_nodes(fleet, 200, {"a": 1})
    assert (len(chosen), len({candidate.switches for candidate in chosen})) == (200, 51)
