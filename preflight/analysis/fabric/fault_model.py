"""Which causes explain the bad tests, and how surely.

A faulty part spoils all or most of the tests that pass through it. Any other test is bad by chance,
at a rate that is learnt from the tests that the part had no share in. A part's odds are those of
its own tests under the first story against the second. A bad test that another suspect already
explains counts for nothing, so a faulty node's partners are not blamed with it.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

# MERGED: The parts that a pair's traffic passes through, each of which could slow it.


# Stands above trees that have no switch in common, as Slurm's blocks have none.
UNNAMED_TOP = ""


class Cause(NamedTuple):
    """An `uplink` slows the traffic that leaves a switch; a `switch`, all that enters it."""

    kind: Literal["node", "uplink", "switch"]
    name: str


class Layout:
    """Where the nodes of one run sit."""

    def __init__(self, nodes: Sequence[str], switches: Mapping[str, Sequence[str]]) -> None:
        self._paths = {node: (*switches[node], UNNAMED_TOP) for node in nodes if switches.get(node)}
        self.below: dict[str, list[str]] = defaultdict(list)
        for node, path in self._paths.items():
            for switch in dict.fromkeys(path):
                self.below[switch].append(node)
        self._shared = cache(self._shared_between)
        self._distance = cache(lambda a, b: len(set(a) ^ set(b)) if a and b else 0)

    def path_of(self, node: str) -> tuple[str, ...]:
        """Its leaf first. Empty if the topology does not have it."""
        return self._paths.get(node, ())

    def distance(self, first: str, second: str) -> int:
        """How many uplinks lie between them."""
        return self._distance(self.path_of(first), self.path_of(second))

    def shared_causes(self, first: str, second: str) -> tuple[Cause, ...]:
        return self._shared(self.path_of(first), self.path_of(second))

    def _shared_between(self, ours: tuple[str, ...], theirs: tuple[str, ...]) -> tuple[Cause, ...]:
        if not ours or not theirs:
            return ()
        left = sorted(set(ours) ^ set(theirs))
        turning_point = next(switch for switch in ours if switch in theirs)
        causes = [Cause("uplink", switch) for switch in left]
        causes += [Cause("switch", switch) for switch in (*left, turning_point)]
        # A switch above a single node cannot be told from that node, whose fault is likelier.
        return tuple(cause for cause in causes if len(self.below[cause.name]) > 1)


Flags = NDArray[np.bool_]
Numbers = NDArray[np.float64]
Indices = NDArray[np.intp]

# The share of its tests that a faulty part spoils, and how many faulty parts are like that.
FAULTS = ((0.999, 0.75), (0.8, 0.25))
# Before any test: one in ten is bad by chance, a belief that weighs as much as five tests.
CHANCE_BAD, CHANCE_GOOD = 0.5, 4.5
MOST_PASSES = 100


@dataclass(frozen=True)
class Trials:
    """Tests and causes are numbered. Test `test[i]` passed through cause `cause[i]`."""

    test: Indices
    cause: Indices
    is_bad: Flags  # for each test
    weight: Numbers  # for each test
    prior_odds: Numbers  # for each cause

    def per_cause(self, values: Numbers) -> Numbers:
        return np.asarray(np.bincount(self.cause, values, len(self.prior_odds)), np.float64)

    def accused_in_each_test(self, accused: Flags) -> Numbers:
        return np.asarray(np.bincount(self.test, accused[self.cause], len(self.is_bad)), np.float64)


@dataclass(frozen=True)
class Weighed:
    """For each cause, supposing that the others accused are indeed faulty."""

    accused: Flags  # likelier faulty than not
    log_odds: Numbers
    bad: Numbers  # the weight of the bad tests that nothing else explains
    good: Numbers


def weigh(trials: Trials) -> Weighed:
    """Accuses the likeliest causes, and acquits those that later ones make needless."""
    weighed = _given(trials, np.zeros(len(trials.prior_odds), bool))
    for _ in range(MOST_PASSES):
        is_likely = (weighed.log_odds > 0) & (weighed.bad > weighed.good)
        needless, missing = weighed.accused & ~is_likely, is_likely & ~weighed.accused
        if needless.any():
            changing = _best_in_all_its_bad_tests(trials, needless, -weighed.log_odds)
        elif missing.any():
            changing = _best_in_all_its_bad_tests(trials, missing, weighed.log_odds)
        else:
            break
        weighed = _given(trials, weighed.accused ^ changing)
    return weighed


def _given(trials: Trials, accused: Flags) -> Weighed:
    accusers = trials.accused_in_each_test(accused)
    is_own = accusers[trials.test] == accused[trials.cause]  # no other accused had a share in it
    bad_weight, good_weight = trials.weight * trials.is_bad, trials.weight * ~trials.is_bad
    bad = trials.per_cause(bad_weight[trials.test] * is_own)
    good = trials.per_cause(good_weight[trials.test])
    own_good = trials.per_cause(good_weight[trials.test] * is_own)

    others_bad = CHANCE_BAD + bad_weight[accusers == 0].sum() - bad * ~accused
    others_good = CHANCE_GOOD + good_weight[accusers == 0].sum() - own_good * ~accused
    by_chance = _log_beta(others_bad + bad, others_good + good) - _log_beta(others_bad, others_good)
    by_fault = np.logaddexp.reduce(
        [math.log(share) + bad * math.log(p) + good * math.log1p(-p) for p, share in FAULTS]
    )
    return Weighed(accused, np.log(trials.prior_odds) + by_fault - by_chance, bad, good)


def _best_in_all_its_bad_tests(trials: Trials, among: Flags, score: Numbers) -> Flags:
    """Causes that share no bad test can change in one pass. Of equals, the first wins."""
    place = np.empty(len(score), np.intp)
    place[np.argsort(-score.round(6), kind="stable")] = np.arange(len(score))
    competes = among[trials.cause] & trials.is_bad[trials.test]
    tests, causes = trials.test[competes], trials.cause[competes]
    best = np.full(len(trials.is_bad), len(score))
    np.minimum.at(best, tests, place[causes])
    winners = among.copy()
    winners[causes[place[causes] > best[tests]]] = False
    return winners


def _log_beta(first: Numbers, second: Numbers) -> Numbers:
    return _log_gamma(first) + _log_gamma(second) - _log_gamma(first + second)


def _log_gamma(values: Numbers) -> Numbers:
    distinct, places = np.unique(values, return_inverse=True)
    return np.array([math.lgamma(value) for value in distinct], np.float64)[places]
