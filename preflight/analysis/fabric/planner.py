"""Chooses each round's pairs from the evidence so far.

Every node is paired in every round. That takes no longer than pairing only the suspects, keeps the
load on the uplinks the same, and shows how often a healthy pair is slow.
"""

import random
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import islice, pairwise

from preflight.analysis.fabric.evidence import (
    BLAMED,
    LEAST_BAD_TESTS,
    SETTLED,
    RailEvidence,
    evidence_of,
    pair_of,
)
from preflight.analysis.fabric.fault_model import Cause
from preflight.model.fabric import FabricRun

Pair = tuple[str, str]
Pool = dict[str, None]  # nodes still to be paired, in order

LEAST_ROUNDS = 2
CANDIDATES = 8  # how many nodes are looked at for each partner


def next_round(run: FabricRun, max_rounds: int, min_loss_pct: float) -> dict[str, list[Pair]]:
    """The pairs for each rail. Empty once the evidence has decided, or the rounds are used up."""
    number = run.rounds + 1
    if number > max_rounds:
        return {}
    rails = [each for each in evidence_of(run, min_loss_pct) if len(run.present_on(each.rail)) > 1]
    if number > LEAST_ROUNDS and all(map(_is_decided, rails)):
        return {}
    return {each.rail.name: _pairs(each, number, is_last=number == max_rounds) for each in rails}


def _is_decided(evidence: RailEvidence) -> bool:
    nodes = evidence.run.present_on(evidence.rail)
    if len(nodes) == 2:  # no further test could tell the ends apart
        return evidence.meetings[pair_of(*nodes)] >= LEAST_ROUNDS
    if set(nodes).intersection(*evidence.meetings):  # were it slow, every test would be
        return False
    convicts = _convicts(evidence, nodes, SETTLED)
    acquitted = (evidence.of_node(node).is_cleared for node in set(nodes) - set(convicts))
    return all(acquitted) and not _fellow_pairs(evidence, convicts) and not _open_switches(evidence)


def _convicts(evidence: RailEvidence, nodes: list[str], odds: float) -> list[str]:
    accused = (node for node in nodes if node in evidence.accused_nodes)
    return [node for node in accused if evidence.holds(Cause("node", node), odds)]


def _fellow_pairs(evidence: RailEvidence, convicts: list[str]) -> list[Pair]:
    """Two faulty nodes are slow together too. Two behind one bad uplink, which the topology may
    not show, are not; and neighbours in the list are the likeliest to share one.
    """
    strangers, pairs = evidence.strangers_among(set(convicts)), list[Pair]()
    for pair in pairwise(convicts):
        if strangers.intersection(pair) and not (pairs and pair[0] in pairs[-1]):
            pairs.append(pair)
    return pairs


def _open_switches(evidence: RailEvidence) -> list[Cause]:
    return [
        cause
        for cause, standing in evidence.standings.items()
        if cause.kind != "node"
        and standing.bad
        and not (standing.is_cleared or evidence.holds(cause, SETTLED))
    ]


def _pairs(evidence: RailEvidence, number: int, is_last: bool) -> list[Pair]:
    nodes = evidence.run.present_on(evidence.rail)
    chance = random.Random(f"{evidence.run.id} {evidence.rail.name} {number}")
    standings = {node: evidence.of_node(node) for node in nodes}
    always_bad = [n for n, s in standings.items() if s.bad >= LEAST_BAD_TESTS and not s.good]
    convicts = _convicts(evidence, nodes, BLAMED if is_last else SETTLED)
    pairs = _fellow_pairs(evidence, always_bad if evidence.is_crowd(always_bad) else convicts)
    paired = {node for pair in pairs for node in pair}
    pool: Pool = {node: None for node in chance.sample(nodes, len(nodes)) if node not in paired}
    if len(pool) % 2:
        del pool[max(pool, key=lambda node: _can_sit_out(evidence, node))]
    if evidence.tests:
        pairs += _pair_suspects(evidence, pool)
    is_across = number % 2 == 0 or bool(_open_switches(evidence))
    return pairs + _pair_the_rest(evidence, pool, is_across, chance)


def _can_sit_out(evidence: RailEvidence, node: str) -> tuple[int, bool, float, float]:
    """They take turns. The one that is surest to be good may be a suspect's only new partner."""
    standing = evidence.of_node(node)
    return evidence.tests_per_node[node], standing.is_cleared, standing.good, standing.bad


def _pair_suspects(evidence: RailEvidence, pool: Pool) -> list[Pair]:
    """Each meets a new partner that is known to be good, by a path that is not in doubt."""
    layout, accused = evidence.layout, set(evidence.accused)
    doubt = {node: evidence.of_node(node) for node in pool}
    suspects = [node for node in pool if not doubt[node].is_cleared]
    suspects.sort(key=lambda node: (-doubt[node].odds, doubt[node].good))
    trusted: Pool = {node: None for node in pool if doubt[node].is_cleared}

    def cost(suspect: str, partner: str) -> tuple[bool, bool, int, float]:
        return (
            doubt[partner].is_accused
            or not accused.isdisjoint(layout.shared_causes(suspect, partner)),
            not doubt[partner].is_cleared,
            evidence.meetings[pair_of(suspect, partner)],
            doubt[partner].bad,
        )

    pairs = []
    for suspect in (node for node in suspects if node in pool):
        del pool[suspect]
        beside = (node for leaf in layout.path_of(suspect)[:1] for node in layout.below[leaf])
        candidates = [*_some(trusted or pool), *_some(node for node in beside if node in pool)]
        partner = _cheapest(suspect, candidates, cost)
        del pool[partner]
        trusted.pop(partner, None)
        pairs.append((suspect, partner))
    return pairs


def _pair_the_rest(
    evidence: RailEvidence, nodes: Pool, is_across: bool, chance: random.Random
) -> list[Pair]:
    layout, seen = evidence.layout, Counter[tuple[str, ...]]()

    def turn_of(node: str) -> float:
        """The leaves take turns, so that each uplink is tested, and against several others."""
        seen[layout.path_of(node)] += 1
        return seen[layout.path_of(node)] + chance.random()

    def cost(node: str, partner: str) -> tuple[int, int]:
        distance = layout.distance(node, partner)
        return -distance if is_across else distance, evidence.meetings[pair_of(node, partner)]

    by_leaf = sorted(nodes, key=lambda node: layout.path_of(node)[::-1])
    waiting = sorted(by_leaf, key=turn_of) if is_across else by_leaf
    pairs = []
    while waiting:
        node = waiting.pop(0)
        partner = _cheapest(node, waiting[:CANDIDATES], cost)
        waiting.remove(partner)
        pairs.append((node, partner))
    return pairs


def _some(nodes: Iterable[str]) -> Iterable[str]:
    return islice(nodes, CANDIDATES)


def _cheapest(
    node: str, candidates: list[str], cost: Callable[[str, str], tuple[float, ...]]
) -> str:
    return min(candidates, key=lambda partner: cost(node, partner))
