"""Chooses each round's pairs from the evidence so far.

Every node is paired in every round. That takes no longer than pairing only the suspects, keeps the
load on the uplinks the same, and shows how often a healthy pair is slow.
"""

import random
from collections import Counter
from functools import partial
from itertools import islice, pairwise

from preflight.analysis.fabric.evidence import (
    MIN_BAD_TESTS,
    PROVEN_ODDS,
    SETTLED_ODDS,
    RailEvidence,
    evaluate_rails,
    pair_key,
)
from preflight.analysis.fabric.fault_model import Cause
from preflight.model.fabric import FabricRun

Pair = tuple[str, str]
Pool = dict[str, None]  # nodes still to be paired, in order

MIN_ROUNDS = 2
MAX_CANDIDATES = 8  # how many nodes are considered for each partner


def plan_next_round(run: FabricRun, max_rounds: int, min_loss_pct: float) -> dict[str, list[Pair]]:
    """Return the pairs to test on each rail, or none once the result is clear or rounds run out."""
    round_number = run.rounds + 1
    if round_number > max_rounds:
        return {}
    rails = [e for e in evaluate_rails(run, min_loss_pct) if len(run.participants(e.rail)) > 1]
    if round_number > MIN_ROUNDS and all(map(_is_decided, rails)):
        return {}
    is_last = round_number == max_rounds
    return {evidence.rail.name: _plan_rail(evidence, round_number, is_last) for evidence in rails}


def _is_decided(evidence: RailEvidence) -> bool:
    """Return whether more tests on this rail could not change the verdict."""
    nodes = evidence.run.participants(evidence.rail)
    if len(nodes) == 2:  # no further test could tell the ends apart
        return evidence.tests_per_pair[pair_key(*nodes)] >= MIN_ROUNDS
    # If one node was in every test and is slow, the tests look normal.
    if set(nodes).intersection(*evidence.tests_per_pair):
        return False
    faulty = _proven_nodes(evidence, nodes, SETTLED_ODDS)
    if not all(evidence.node_posterior(node).is_cleared for node in set(nodes) - set(faulty)):
        return False
    return not (_pair_faulty_nodes(evidence, faulty) or _has_undecided_switch(evidence))


def _proven_nodes(evidence: RailEvidence, nodes: list[str], odds: float) -> list[str]:
    suspects = (node for node in nodes if node in evidence.suspect_nodes)
    return [node for node in suspects if evidence.is_proven(Cause("node", node), odds)]


def _pair_faulty_nodes(evidence: RailEvidence, faulty: list[str]) -> list[Pair]:
    """Pair faulty nodes with each other, to tell their own faults from a shared one.

    Two faulty nodes are slow together too. Two nodes behind one bad uplink, which the topology may
    not show, are not. Neighbours in the node list are the likeliest to share an uplink.
    """
    unpaired, pairs = evidence.unpaired_among(set(faulty)), list[Pair]()
    for pair in pairwise(faulty):
        is_taken = bool(pairs) and pair[0] in pairs[-1]
        if unpaired.intersection(pair) and not is_taken:
            pairs.append(pair)
    return pairs


def _has_undecided_switch(evidence: RailEvidence) -> bool:
    return any(
        posterior.bad and not (posterior.is_cleared or evidence.is_proven(cause, SETTLED_ODDS))
        for cause, posterior in evidence.posteriors.items()
        if cause.kind != "node"
    )


def _plan_rail(evidence: RailEvidence, round_number: int, is_last: bool) -> list[Pair]:
    """Choose one rail's pairs: the faulty nodes first, then the suspects, then the rest."""
    nodes = evidence.run.participants(evidence.rail)
    rng = random.Random(f"{evidence.run.id} {evidence.rail.name} {round_number}")
    posteriors = {node: evidence.node_posterior(node) for node in nodes}
    always_bad = [n for n, p in posteriors.items() if p.bad >= MIN_BAD_TESTS and not p.good]
    faulty = _proven_nodes(evidence, nodes, PROVEN_ODDS if is_last else SETTLED_ODDS)
    if evidence.is_large_group(always_bad):  # so many that the odds may single out none of them
        faulty = always_bad
    pairs = _pair_faulty_nodes(evidence, faulty)
    paired = {node for pair in pairs for node in pair}
    pool: Pool = {node: None for node in rng.sample(nodes, len(nodes)) if node not in paired}
    if len(pool) % 2:
        del pool[max(pool, key=lambda node: _sit_out_priority(evidence, node))]
    if evidence.tests:
        pairs += _pair_suspects(evidence, pool)
    is_across = round_number % 2 == 0 or _has_undecided_switch(evidence)
    return pairs + _pair_the_rest(evidence, pool, is_across, rng)


def _sit_out_priority(evidence: RailEvidence, node: str) -> tuple[int, bool, float, float]:
    """Rank a node for sitting out a round with an odd number of nodes.

    The number of its tests comes first, so that nodes take turns: the one that is surest to be good
    may be a suspect's only new partner.
    """
    posterior = evidence.node_posterior(node)
    return evidence.tests_per_node[node], posterior.is_cleared, posterior.good, posterior.bad


def _pair_suspects(evidence: RailEvidence, pool: Pool) -> list[Pair]:
    """Take from the pool each uncleared node and a new, good partner on an unsuspected path."""
    layout, suspect_causes = evidence.layout, set(evidence.suspects)
    posteriors = {node: evidence.node_posterior(node) for node in pool}
    suspects = [node for node in pool if not posteriors[node].is_cleared]
    suspects.sort(key=lambda node: (-posteriors[node].odds, posteriors[node].good))
    trusted: Pool = {node: None for node in pool if posteriors[node].is_cleared}

    def cost(suspect: str, partner: str) -> tuple[bool, bool, int, float]:
        return (
            posteriors[partner].is_suspect
            or not suspect_causes.isdisjoint(layout.causes_between(suspect, partner)),
            not posteriors[partner].is_cleared,
            evidence.tests_per_pair[pair_key(suspect, partner)],
            posteriors[partner].bad,
        )

    pairs = []
    for suspect in (node for node in suspects if node in pool):
        del pool[suspect]
        switches = layout.switches_above(suspect)
        same_leaf = layout.nodes_below[switches[0]] if switches else []
        candidates = list(islice(trusted or pool, MAX_CANDIDATES))
        candidates += islice((node for node in same_leaf if node in pool), MAX_CANDIDATES)
        partner = min(candidates, key=partial(cost, suspect))
        del pool[partner]
        trusted.pop(partner, None)
        pairs.append((suspect, partner))
    return pairs


def _pair_the_rest(
    evidence: RailEvidence, nodes: Pool, is_across: bool, rng: random.Random
) -> list[Pair]:
    """Pair the remaining nodes across as many uplinks as possible, or else across as few."""
    layout, leaf_counts = evidence.layout, Counter[tuple[str, ...]]()

    def interleaved_position(node: str) -> float:
        """Interleave the leaves, so that each uplink is tested, and against several others."""
        leaf_counts[layout.switches_above(node)] += 1
        return leaf_counts[layout.switches_above(node)] + rng.random()

    def cost(node: str, partner: str) -> tuple[int, int]:
        distance = layout.distance(node, partner)
        repeats = evidence.tests_per_pair[pair_key(node, partner)]
        return -distance if is_across else distance, repeats

    by_leaf = sorted(nodes, key=lambda node: layout.switches_above(node)[::-1])
    waiting = sorted(by_leaf, key=interleaved_position) if is_across else by_leaf
    pairs = []
    while waiting:
        node = waiting.pop(0)
        partner = min(waiting[:MAX_CANDIDATES], key=partial(cost, node))
        waiting.remove(partner)
        pairs.append((node, partner))
    return pairs
