"""Decides which tests on one rail are bad, and what they say about each node and switch."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Set, Sized
from functools import cache, cached_property
from itertools import chain, compress
from typing import NamedTuple

import numpy as np

from preflight.analysis.fabric.fault_model import (
    Cause,
    Numbers,
    Observations,
    SwitchLayout,
    infer_faults,
)
from preflight.analysis.stragglers.cohorts import MAD_TO_SIGMA
from preflight.analysis.stragglers.robust_statistics import Flags, Indices, pooled_sigma
from preflight.model.fabric import FabricRun, PairTest, Rail

# One slow node of four spoils half of the pairs, and a slow uplink even more. So the healthy pairs
# are those near the top. On real fabrics they span a fifth, as some have a shorter path.
TOP_QUANTILE = 0.9
HEALTHY_SHARE_OF_TOP = 0.8
# One slow test blames nobody, so this is far less than a straggler's z-score.
SLOW_Z_SCORE = 3.5
PRIOR_SIGMA = 0.03
# Healthy fabrics have two speeds a tenth apart, and either may be the more common. The margin is
# counted from this quantile of the healthy pairs, so that neither speed is slow.
USUAL_QUANTILE = 0.4
MIN_MARGIN, MAX_MARGIN = 0.1, 0.25

# The odds of a fault at which a part is cleared, is reported, and needs no more tests.
CLEARED_ODDS, PROVEN_ODDS, SETTLED_ODDS = 1 / 100, 30, 1000
PRIOR_FAULT_RATE = 0.02
MIN_BAD_TESTS = 3
LARGE_GROUP_SHARE = 0.25  # of a run's nodes
MOSTLY_BAD_SHARE = 0.65  # of a node's tests
# A pair that is slow once tends to stay slow, as its route is fixed. So a repeat weighs less.
REPEAT_WEIGHT, MAX_PAIR_WEIGHT = 0.5, 2.0


class Reference(NamedTuple):
    """What a healthy pair achieves, and the threshold below which a pair is slow."""

    typical_gbs: float
    slow_below_gbs: float


class Posterior(NamedTuple):
    """The odds that one part is faulty, and the weight of the tests behind them."""

    odds: float
    is_suspect: bool
    bad: float  # without the tests that another suspect explains
    good: float

    @property
    def is_cleared(self) -> bool:
        return self.good > 0 and (self.bad == 0 or self.odds < CLEARED_ODDS)


UNTESTED = Posterior(PRIOR_FAULT_RATE, False, 0, 0)


class RailEvidence:
    """One rail's tests, and the posterior of each part that they passed through.

    Arrays have an entry for each test, and methods refer to tests by that index.
    """

    def __init__(
        self, run: FabricRun, rail: Rail, layout: SwitchLayout, min_loss_pct: float
    ) -> None:
        self.run, self.rail, self.layout, self.tests = run, rail, layout, rail.tests
        self.tests_per_pair = Counter(pair_key(test.first, test.second) for test in self.tests)
        self.tests_per_node = Counter(node for t in self.tests for node in (t.first, t.second))

        # Pairs within one leaf and pairs across leaves each have a reference speed.
        self.gbs: Numbers = np.array([t.gbs if t.outcome == "ok" else 0.0 for t in self.tests])
        is_across = np.array([layout.distance(t.first, t.second) > 0 for t in self.tests], bool)
        speeds = self._mean_speed_by_pair(~is_across), self._mean_speed_by_pair(is_across)
        references = _references(*speeds, run.oversubscription, min_loss_pct)
        within, across = references or (Reference(0, math.inf),) * 2
        self.reference = references and (across if is_across.all() else within)
        self.expected_gbs: Numbers = np.where(is_across, across.typical_gbs, within.typical_gbs)
        threshold = np.where(is_across, across.slow_below_gbs, within.slow_below_gbs)
        self.is_bad: Flags = self.gbs < threshold
        self.weight = self._test_weights()

        self._cause_indices, self._observations = self._build_observations()
        inferred = infer_faults(self._observations)
        is_explained = self._observations.count_suspects(inferred.is_suspect) > 0
        self.is_stray: Flags = self.is_bad & ~is_explained
        odds = np.exp(np.minimum(inferred.log_odds, 100))
        columns = odds, inferred.is_suspect, inferred.bad, inferred.good
        posteriors = map(Posterior, *(column.tolist() for column in columns))
        self.posteriors = dict(zip(self._cause_indices, posteriors, strict=True))
        self.suspects = [cause for cause, result in self.posteriors.items() if result.is_suspect]
        self.suspect_nodes = {cause.name for cause in self.suspects if cause.kind == "node"}

    def node_posterior(self, node: str) -> Posterior:
        """Return the posterior of a node, which may not have been tested on this rail."""
        return self.posteriors.get(Cause("node", node), UNTESTED)

    def nodes_without_good_tests(self) -> list[Cause]:
        """List the nodes that are not suspects, although all their tests were bad.

        Where most tests on a rail are bad, the odds single out no node.
        """
        good = nodes_in(compress(self.tests, ~self.is_bad))
        others = (n for n in self.tests_per_node if n not in good and n not in self.suspect_nodes)
        return [Cause("node", node) for node in others if self.node_posterior(node).bad]

    def tests_through(self, cause: Cause) -> list[int]:
        """List the tests that passed through a part."""
        indices: list[int] = self._tests_by_cause[self._cause_indices[cause]].tolist()
        return indices

    def tests_among(self, nodes: Set[str]) -> list[int]:
        """List the tests that had both ends among these nodes."""
        indices = {index for node in nodes for index in self.tests_through(Cause("node", node))}
        return [i for i in sorted(indices) if {self.tests[i].first, self.tests[i].second} <= nodes]

    def unpaired_among(self, nodes: Set[str]) -> set[str]:
        """Return those of the nodes that have not been tested with any of the others."""
        return set(nodes) - nodes_in(self.tests[index] for index in self.tests_among(nodes))

    def is_large_group(self, nodes: Sized) -> bool:
        """Return whether they are so many that one shared fault is likelier than one in each."""
        return len(nodes) >= max(2, LARGE_GROUP_SHARE * len(self.run.nodes))

    def indistinguishable_from(self, cause: Cause) -> list[Cause]:
        """List the causes that exactly the same tests passed through, this one included."""
        tests = self.tests_through(cause)
        _, first, second, _, _ = self.tests[tests[0]]
        ends = Cause("node", first), Cause("node", second)
        candidates = *ends, *self.layout.causes_between(first, second)
        return [candidate for candidate in candidates if self.tests_through(candidate) == tests]

    def is_proven(self, cause: Cause, min_odds: float) -> bool:
        """Return whether a fault has these odds, and rests on more than one pair or round."""
        posterior = self.posteriors[cause]
        if not posterior.is_suspect or posterior.odds < min_odds or posterior.bad < MIN_BAD_TESTS:
            return False
        bad_tests = [self.tests[index] for index in self.tests_through(cause) if self.is_bad[index]]
        if cause.kind == "node":
            return len({pair_key(test.first, test.second) for test in bad_tests}) > 1
        # One burst of other jobs' traffic can slow all the pairs of a round.
        return len({test.round for test in bad_tests}) > 1 or self._has_unknown_rounds

    @cached_property
    def _has_unknown_rounds(self) -> bool:
        """Whether a node has more tests than there are rounds, as in imported logs."""
        return max(self.tests_per_node.values()) > len({test.round for test in self.tests})

    @cached_property
    def _tests_by_cause(self) -> list[Indices]:
        order = np.argsort(self._observations.cause, kind="stable")
        ends = np.cumsum(np.bincount(self._observations.cause))
        return np.split(self._observations.test[order], ends[:-1])

    def _mean_speed_by_pair(self, is_included: Flags) -> Numbers:
        """Return one speed for each pair, so that retests of suspects do not skew the sample."""
        speeds_by_pair = defaultdict(list)
        for test in compress(self.tests, is_included & (self.gbs > 0)):
            speeds_by_pair[pair_key(test.first, test.second)].append(test.gbs)
        return np.array([sum(speeds) / len(speeds) for speeds in speeds_by_pair.values()])

    def _test_weights(self) -> Numbers:
        """Return how much each test counts as evidence. A pair's tests share the pair's weight."""
        pairs = [(test.first, test.second) for test in self.tests]
        counts = np.array([self.tests_per_pair[pair_key(*pair)] for pair in pairs])
        weights: Numbers = np.minimum(1 + REPEAT_WEIGHT * (counts - 1), MAX_PAIR_WEIGHT) / counts
        # Two nodes that are mostly slow, but not together, do not clear each other. With no
        # topology to name their uplink, their fault would otherwise be put down to chance.
        bad_counts = Counter(chain.from_iterable(compress(pairs, self.is_bad)))
        mostly_slow = {
            node
            for node, count in bad_counts.items()
            if count >= max(MIN_BAD_TESTS, MOSTLY_BAD_SHARE * self.tests_per_node[node])
            and not self.layout.switches_above(node)
        }
        is_among_slow = np.array([a in mostly_slow and b in mostly_slow for a, b in pairs], bool)
        weights[is_among_slow & ~self.is_bad] = 0
        return weights

    def _build_observations(self) -> tuple[dict[Cause, int], Observations]:
        """Number the causes, and express the tests in those numbers for the fault model."""
        indices: dict[Cause, int] = {}

        @cache
        def node_index(node: str) -> int:
            return indices.setdefault(Cause("node", node), len(indices))

        tests, causes = list[int](), list[int]()
        for test_index, (_, first, second, _, _) in enumerate(self.tests):
            between = self.layout.causes_between(first, second)
            tests += [test_index] * (2 + len(between))
            causes += node_index(first), node_index(second)
            causes += [indices.setdefault(cause, len(indices)) for cause in between]
        is_node = np.array([cause.kind == "node" for cause in indices], bool)
        same_kind_count = np.where(is_node, is_node.sum(), (~is_node).sum())
        # Whoever tests a handful of nodes has a reason to: about even odds that one is faulty.
        small_run_rate = 1 / np.maximum(2 * same_kind_count - 3, 3)
        prior = np.maximum(PRIOR_FAULT_RATE, small_run_rate) / len(self.run.rails)
        test, cause = np.array(tests, np.intp), np.array(causes, np.intp)
        return indices, Observations(test, cause, self.is_bad, self.weight, prior / (1 - prior))


def evaluate_rails(run: FabricRun, min_loss_pct: float) -> list[RailEvidence]:
    """Evaluate each rail of a run."""
    layout = SwitchLayout(run.nodes, run.switches)
    return [RailEvidence(run, rail, layout, min_loss_pct) for rail in run.rails]


def nodes_in(tests: Iterable[PairTest]) -> set[str]:
    """Return the nodes that took part in these tests."""
    return {node for test in tests for node in (test.first, test.second)}


def pair_key(first: str, second: str) -> tuple[str, str]:
    """Return two nodes in a fixed order."""
    return (first, second) if first < second else (second, first)


def _references(
    within_gbs: Numbers, across_gbs: Numbers, oversubscription: float, min_loss_pct: float
) -> tuple[Reference, Reference] | None:
    """Return the references for pairs within a leaf and across leaves; None if all tests failed.

    Each kind is measured by its own pairs, unless they are far slower than the faster kind implies.
    """
    within = _estimate_reference(within_gbs, min_loss_pct)
    across = _estimate_reference(across_gbs, min_loss_pct)
    best_gbs = max((kind.typical_gbs for kind in (within, across) if kind), default=None)
    if best_gbs is None:
        return None

    def reconcile(measured: Reference | None, implied_gbs: float) -> Reference:
        if measured is None or measured.typical_gbs < HEALTHY_SHARE_OF_TOP * implied_gbs:
            slow_share = min(HEALTHY_SHARE_OF_TOP, 1 - min_loss_pct / 100)
            return Reference(implied_gbs, implied_gbs * slow_share)
        scale = min(1, implied_gbs / measured.typical_gbs)
        return Reference(measured.typical_gbs * scale, measured.slow_below_gbs * scale)

    return reconcile(within, best_gbs), reconcile(across, best_gbs / oversubscription)


def _estimate_reference(gbs: Numbers, min_loss_pct: float) -> Reference | None:
    """Estimate the median and a robust threshold from the pairs that are near the fastest."""
    if not len(gbs):
        return None
    top = np.quantile(gbs, TOP_QUANTILE, method="higher")
    healthy = np.log(gbs[gbs >= HEALTHY_SHARE_OF_TOP * top])
    centre = float(np.median(healthy))
    sigma = MAD_TO_SIGMA * float(np.median(np.abs(healthy - centre)))
    outlier_loss = -math.expm1(-SLOW_Z_SCORE * pooled_sigma(sigma, len(healthy), PRIOR_SIGMA))
    margin = max(min(outlier_loss, MAX_MARGIN), MIN_MARGIN, min_loss_pct / 100)
    usual = min(centre, float(np.quantile(healthy, USUAL_QUANTILE, method="higher")))
    return Reference(math.exp(centre), math.exp(usual) * (1 - margin))
