"""Computes the posterior odds that each node, uplink and switch is faulty.

A faulty part spoils all or most of the tests that pass through it. Any other test is bad by chance,
at a rate that is estimated from the tests which did not involve the part. The likelihood ratio of
the part's own tests under these two hypotheses updates its prior odds. A bad test that another
suspect already explains does not count, so a faulty node's partners are not blamed with it.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from preflight.analysis.stragglers.robust_statistics import Flags, Indices

Numbers = NDArray[np.float64]

# A switch that is assumed above all others, since Slurm's blocks have none in common.
UNNAMED_TOP = ""

# For each kind of fault: the chance that it spoils a test, and its share of all faults.
FAULT_KINDS = ((0.999, 0.75), (0.8, 0.25))
# The beta prior on the rate of tests that are bad by chance: one in ten, with the weight of five.
PRIOR_BAD, PRIOR_GOOD = 0.5, 4.5
MAX_ITERATIONS = 100


class Cause(NamedTuple):
    """A part that could spoil a test.

    A faulty `uplink` slows the traffic that leaves the named switch, and a faulty `switch` slows
    all traffic that enters it.
    """

    kind: Literal["node", "uplink", "switch"]
    name: str


class SwitchLayout:
    """The switches above the nodes of one run."""

    def __init__(self, nodes: Sequence[str], switches: Mapping[str, Sequence[str]]) -> None:
        self._paths = {node: (*switches[node], UNNAMED_TOP) for node in nodes if switches.get(node)}
        self.nodes_below: dict[str, list[str]] = defaultdict(list)
        for node, path in self._paths.items():
            for switch in dict.fromkeys(path):
                self.nodes_below[switch].append(node)
        # Cached by path, which all the nodes of a leaf share.
        self._cached_causes = cache(self._causes_on_route)
        self._cached_distance = cache(lambda a, b: len(set(a) ^ set(b)) if a and b else 0)

    def switches_above(self, node: str) -> tuple[str, ...]:
        """Return the node's switches, its leaf first, or none if the topology lacks the node."""
        return self._paths.get(node, ())

    def distance(self, first: str, second: str) -> int:
        """Return the number of uplinks between two nodes."""
        return self._cached_distance(self.switches_above(first), self.switches_above(second))

    def causes_between(self, first: str, second: str) -> tuple[Cause, ...]:
        """Return the uplinks and switches that traffic between two nodes passes through."""
        return self._cached_causes(self.switches_above(first), self.switches_above(second))

    def _causes_on_route(self, ours: tuple[str, ...], theirs: tuple[str, ...]) -> tuple[Cause, ...]:
        if not ours or not theirs:
            return ()
        unshared = sorted(set(ours) ^ set(theirs))
        lowest_shared = next(switch for switch in ours if switch in theirs)
        causes = [Cause("uplink", switch) for switch in unshared]
        causes += [Cause("switch", switch) for switch in (*unshared, lowest_shared)]
        # A switch above a single node cannot be told from that node, whose fault is likelier.
        return tuple(cause for cause in causes if len(self.nodes_below[cause.name]) > 1)


class Observations(NamedTuple):
    """The outcome of each test, and the causes that it passed through.

    Tests and causes are numbered. Test `test[i]` passed through cause `cause[i]`.
    """

    test: Indices
    cause: Indices
    is_bad: Flags  # by test
    weight: Numbers  # by test
    prior_odds: Numbers  # by cause

    def sum_by_cause(self, values: Numbers) -> Numbers:
        """Add up values that are aligned with `cause`."""
        return np.asarray(np.bincount(self.cause, values, len(self.prior_odds)), np.float64)

    def count_suspects(self, is_suspect: Flags) -> Numbers:
        """Return how many suspects each test passed through."""
        counts = np.bincount(self.test, is_suspect[self.cause], len(self.is_bad))
        return np.asarray(counts, np.float64)


class Posteriors(NamedTuple):
    """The evidence on each cause, supposing that the other suspects are indeed faulty."""

    is_suspect: Flags  # more likely faulty than not
    log_odds: Numbers
    bad: Numbers  # the weight of its bad tests that no other suspect explains
    good: Numbers  # the weight of its good tests


def infer_faults(observations: Observations) -> Posteriors:
    """Find a set of suspects that explains the bad tests, by greedy search.

    Each step drops the suspects that others have made needless, or else adds the likeliest causes.
    """
    posteriors = _posteriors_given(observations, np.zeros(len(observations.prior_odds), bool))
    for _ in range(MAX_ITERATIONS):
        is_likely = (posteriors.log_odds > 0) & (posteriors.bad > posteriors.good)
        needless = posteriors.is_suspect & ~is_likely
        missing = is_likely & ~posteriors.is_suspect
        if needless.any():
            to_flip = _best_independent(observations, needless, -posteriors.log_odds)
        elif missing.any():
            to_flip = _best_independent(observations, missing, posteriors.log_odds)
        else:
            break
        posteriors = _posteriors_given(observations, posteriors.is_suspect ^ to_flip)
    return posteriors


def _posteriors_given(observations: Observations, is_suspect: Flags) -> Posteriors:
    """Compute each cause's odds of being faulty, given the other suspects."""
    test, cause = observations.test, observations.cause
    suspect_counts = observations.count_suspects(is_suspect)
    has_no_other_suspect = suspect_counts[test] == is_suspect[cause]
    bad_weight = observations.weight * observations.is_bad
    good_weight = observations.weight * ~observations.is_bad
    bad = observations.sum_by_cause(bad_weight[test] * has_no_other_suspect)
    good = observations.sum_by_cause(good_weight[test])
    own_good = observations.sum_by_cause(good_weight[test] * has_no_other_suspect)

    # The chance rate has a beta distribution, from the tests with neither a suspect nor this cause.
    alpha = PRIOR_BAD + bad_weight[suspect_counts == 0].sum() - bad * ~is_suspect
    beta = PRIOR_GOOD + good_weight[suspect_counts == 0].sum() - own_good * ~is_suspect
    log_likelihood_healthy = _log_beta(alpha + bad, beta + good) - _log_beta(alpha, beta)
    log_likelihood_faulty = np.logaddexp.reduce(
        [math.log(share) + bad * math.log(p) + good * math.log1p(-p) for p, share in FAULT_KINDS]
    )
    log_odds = np.log(observations.prior_odds) + log_likelihood_faulty - log_likelihood_healthy
    return Posteriors(is_suspect, log_odds, bad, good)


def _best_independent(observations: Observations, candidates: Flags, score: Numbers) -> Flags:
    """Flag the candidates that have the top score in every one of their bad tests.

    They share no bad test, so all of them can change in one step. Of equals, the first wins.
    """
    rank = np.empty(len(score), np.intp)
    rank[np.argsort(-score.round(6), kind="stable")] = np.arange(len(score))
    competes = candidates[observations.cause] & observations.is_bad[observations.test]
    tests, causes = observations.test[competes], observations.cause[competes]
    best_rank = np.full(len(observations.is_bad), len(score))
    np.minimum.at(best_rank, tests, rank[causes])
    winners = candidates.copy()
    winners[causes[rank[causes] > best_rank[tests]]] = False
    return winners


def _log_beta(first: Numbers, second: Numbers) -> Numbers:
    return _log_gamma(first) + _log_gamma(second) - _log_gamma(first + second)


def _log_gamma(values: Numbers) -> Numbers:
    """Apply `math.lgamma`, which numpy lacks, once to each distinct value."""
    distinct, indices = np.unique(values, return_inverse=True)
    return np.array([math.lgamma(value) for value in distinct], np.float64)[indices]
