"""What one rail's tests say about each node and switch. Rails are judged apart."""

import math
from collections import Counter, defaultdict
from collections.abc import Set, Sized
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain, compress

import numpy as np

from preflight.analysis.fabric.fault_model import (
    Cause,
    Flags,
    Indices,
    Layout,
    Numbers,
    Trials,
    weigh,
)
from preflight.analysis.stragglers.cohorts import MAD_TO_SIGMA
from preflight.analysis.stragglers.robust_statistics import Speeds, cautious_sigma
from preflight.model.fabric import FabricRun, PairTest, Rail

# MERGED: What a healthy pair achieves on one rail, and how far below that is slow.


# One slow node of four spoils half of the pairs, and a slow uplink even more. So the healthy
# pairs are looked for at the top. Real ones span a fifth, as some have a shorter path.
TOP_QUANTILE = 0.9
HEALTHY_SPAN = 0.8
# A slow test convicts nobody by itself, so this is far less than a straggler's margin.
SIGMAS = 3.5
ASSUMED_SIGMA = 0.03
# Healthy fabrics have two speeds a tenth apart, and either may be the more common. A speed near
# the top that this many pairs have is one of them.
USUAL_QUANTILE = 0.4
LEAST_MARGIN, MAX_MARGIN = 0.1, 0.25


@dataclass(frozen=True)
class Reference:
    typical_gbs: float
    slow_below_gbs: float


def references_of(
    within: Speeds, across: Speeds, oversubscription: float, min_loss_pct: float
) -> tuple[Reference, Reference] | None:
    """For pairs within a leaf, and pairs across leaves. None if no test succeeded.

    Each kind sets its own standard, unless it is far below what the other kind leads one to expect.
    """
    own = _reference_of(within, min_loss_pct), _reference_of(across, min_loss_pct)
    best = max((each.typical_gbs for each in own if each), default=None)
    if best is None:
        return None

    def held_to(reference: Reference | None, gbs: float) -> Reference:
        if reference is None or reference.typical_gbs < HEALTHY_SPAN * gbs:
            return Reference(gbs, gbs * min(HEALTHY_SPAN, 1 - min_loss_pct / 100))
        scale = min(1, gbs / reference.typical_gbs)
        return Reference(reference.typical_gbs * scale, reference.slow_below_gbs * scale)

    return held_to(own[0], best), held_to(own[1], best / oversubscription)


def _reference_of(speeds: Speeds, min_loss_pct: float) -> Reference | None:
    if not len(speeds):
        return None
    top = np.quantile(speeds, TOP_QUANTILE, method="higher")
    healthy = np.log(speeds[speeds >= HEALTHY_SPAN * top])
    centre = float(np.median(healthy))
    sigma = MAD_TO_SIGMA * float(np.median(np.abs(healthy - centre)))
    spread = -math.expm1(-SIGMAS * cautious_sigma(sigma, len(healthy), ASSUMED_SIGMA))
    margin = max(min(spread, MAX_MARGIN), LEAST_MARGIN, min_loss_pct / 100)
    usual = min(centre, float(np.quantile(healthy, USUAL_QUANTILE, method="higher")))
    return Reference(math.exp(centre), math.exp(usual) * (1 - margin))


# Odds of a fault at which a part is cleared, is blamed, and needs no more tests.
CLEARED, BLAMED, SETTLED = 1 / 100, 30, 1000
FAULTY_SHARE = 0.02
LEAST_BAD_TESTS = 3
CROWD_SHARE = 0.25
MOSTLY = 0.65
# A pair that is slow once tends to stay so, as its route is fixed: a repeat says less.
REPEAT_WEIGHT, MOST_PER_PAIR = 0.5, 2.0


@dataclass(frozen=True)
class Standing:
    """One cause. `bad` leaves out the tests that another accused part explains."""

    odds: float
    is_accused: bool
    bad: float
    good: float

    @property
    def is_cleared(self) -> bool:
        return self.good > 0 and (self.bad == 0 or self.odds < CLEARED)


UNTESTED = Standing(FAULTY_SHARE, False, 0, 0)


class RailEvidence:
    def __init__(self, run: FabricRun, rail: Rail, layout: Layout, min_loss_pct: float) -> None:
        self.run, self.rail, self.layout, self.tests = run, rail, layout, rail.tests
        self.gbs: Numbers = np.array([test.gbs * (test.outcome == "ok") for test in self.tests])
        is_across = np.array([layout.distance(t.first, t.second) > 0 for t in self.tests], bool)
        speeds = self._speed_of_each_pair(~is_across), self._speed_of_each_pair(is_across)
        references = references_of(*speeds, run.oversubscription, min_loss_pct)
        within, across = references or (Reference(0, math.inf),) * 2
        self.reference = references and (across if is_across.all() else within)
        self.expected_gbs: Numbers = np.where(is_across, across.typical_gbs, within.typical_gbs)
        least = np.where(is_across, across.slow_below_gbs, within.slow_below_gbs)
        self.is_bad: Flags = self.gbs < least
        self.meetings = Counter(pair_of(test.first, test.second) for test in self.tests)
        self.tests_per_node = Counter(node for t in self.tests for node in (t.first, t.second))
        self.weight = self._weights()
        self._numbers, self._trials = self._number_causes()
        weighed = weigh(self._trials)
        self.is_stray: Flags = self.is_bad & ~self._explained_by(weighed.accused)
        odds = np.exp(np.minimum(weighed.log_odds, 100))
        columns = (odds, weighed.accused, weighed.bad, weighed.good)
        rows = zip(*(column.tolist() for column in columns), strict=True)
        self.standings = dict(zip(self._numbers, (Standing(*row) for row in rows), strict=True))
        self.accused = [cause for cause, each in self.standings.items() if each.is_accused]
        self.accused_nodes = {cause.name for cause in self.accused if cause.kind == "node"}

    def of_node(self, node: str) -> Standing:
        return self.standings.get(Cause("node", node), UNTESTED)

    def never_good(self) -> list[Cause]:
        """Nodes that nothing speaks for. Where most tests are bad, the odds accuse none of them."""
        good = {node for t in compress(self.tests, ~self.is_bad) for node in (t.first, t.second)}
        others = (n for n in self.tests_per_node if n not in good and n not in self.accused_nodes)
        return [Cause("node", node) for node in others if self.of_node(node).bad]

    def tests_through(self, cause: Cause) -> list[int]:
        places: list[int] = self._tests_by_cause[self._numbers[cause]].tolist()
        return places

    def bad_tests_through(self, cause: Cause) -> list[PairTest]:
        return [self.tests[place] for place in self.tests_through(cause) if self.is_bad[place]]

    def tests_among(self, nodes: Set[str]) -> list[int]:
        theirs = {place for node in nodes for place in self.tests_through(Cause("node", node))}
        return [p for p in sorted(theirs) if {self.tests[p].first, self.tests[p].second} <= nodes]

    def strangers_among(self, nodes: Set[str]) -> set[str]:
        """Those that have met none of the others."""
        met = (self.tests[place] for place in self.tests_among(nodes))
        return set(nodes) - {node for test in met for node in (test.first, test.second)}

    def is_crowd(self, nodes: Sized) -> bool:
        """So many that one shared fault is likelier than a fault in each."""
        return len(nodes) >= max(2, CROWD_SHARE * len(self.run.nodes))

    def twins_of(self, cause: Cause) -> list[Cause]:
        """The causes that exactly the same tests passed through, itself included."""
        ours = self.tests_through(cause)
        _, first, second, _, _ = self.tests[ours[0]]
        rivals = (
            Cause("node", first),
            Cause("node", second),
            *self.layout.shared_causes(first, second),
        )
        return [rival for rival in rivals if self.tests_through(rival) == ours]

    def holds(self, cause: Cause, odds: float) -> bool:
        """Whether the case against it has these odds, and rests on more than one mishap."""
        standing = self.standings[cause]
        if not standing.is_accused or standing.odds < odds or standing.bad < LEAST_BAD_TESTS:
            return False
        if cause.kind == "node":
            return len({pair_of(t.first, t.second) for t in self.bad_tests_through(cause)}) > 1
        # One burst of other jobs' traffic can slow all the pairs of a round.
        rounds = {test.round for test in self.bad_tests_through(cause)}
        return len(rounds) > 1 or self._is_one_batch

    @cached_property
    def _is_one_batch(self) -> bool:
        """As with imported logs, whose rounds are not known."""
        return max(self.tests_per_node.values()) > len({test.round for test in self.tests})

    @cached_property
    def _tests_by_cause(self) -> list[Indices]:
        order = np.argsort(self._trials.cause, kind="stable")
        ends = np.cumsum(np.bincount(self._trials.cause))
        return np.split(self._trials.test[order], ends[:-1])

    def _explained_by(self, accused: Flags) -> Flags:
        return self._trials.accused_in_each_test(accused) > 0

    def _speed_of_each_pair(self, chosen: Flags) -> Numbers:
        """Suspects are tested again and again, which must not make their speed the usual one."""
        speeds = defaultdict(list)
        for test in compress(self.tests, chosen & (self.gbs > 0)):
            speeds[pair_of(test.first, test.second)].append(test.gbs)
        return np.array([sum(each) / len(each) for each in speeds.values()])

    def _weights(self) -> Numbers:
        counts = np.array([self.meetings[pair_of(test.first, test.second)] for test in self.tests])
        weights: Numbers = np.minimum(1 + REPEAT_WEIGHT * (counts - 1), MOST_PER_PAIR) / counts
        # Two nodes that are mostly slow, but not together, do not clear each other. With no
        # topology to name their uplink, their fault would otherwise pass for chance.
        ends = [(test.first, test.second) for test in self.tests]
        bad = Counter(chain.from_iterable(compress(ends, self.is_bad)))
        slow = {n for n in bad if bad[n] >= max(LEAST_BAD_TESTS, MOSTLY * self.tests_per_node[n])}
        slow = {node for node in slow if not self.layout.path_of(node)}
        is_among_slow = np.array([a in slow and b in slow for a, b in ends], bool)
        weights[is_among_slow & ~self.is_bad] = 0
        return weights

    def _number_causes(self) -> tuple[dict[Cause, int], Trials]:
        numbers: dict[Cause, int] = {}

        @cache
        def number_of(node: str) -> int:
            return numbers.setdefault(Cause("node", node), len(numbers))

        tests, causes = list[int](), list[int]()
        for place, (_, first, second, _, _) in enumerate(self.tests):
            shared = self.layout.shared_causes(first, second)
            tests += [place] * (2 + len(shared))
            causes += number_of(first), number_of(second)
            causes += [numbers.setdefault(cause, len(numbers)) for cause in shared]
        is_node = np.array([cause.kind == "node" for cause in numbers], bool)
        alike = np.where(is_node, is_node.sum(), (~is_node).sum())
        # Whoever tests a handful of nodes has cause to: about even odds that one is faulty.
        share = np.maximum(FAULTY_SHARE, 1 / np.maximum(2 * alike - 3, 3)) / len(self.run.rails)
        trials = Trials(
            test=np.array(tests, np.intp),
            cause=np.array(causes, np.intp),
            is_bad=self.is_bad,
            weight=self.weight,
            prior_odds=share / (1 - share),
        )
        return numbers, trials


def pair_of(first: str, second: str) -> tuple[str, str]:
    return (first, second) if first < second else (second, first)


def evidence_of(run: FabricRun, min_loss_pct: float) -> list[RailEvidence]:
    layout = Layout(run.nodes, run.switches)
    return [RailEvidence(run, rail, layout, min_loss_pct) for rail in run.rails]
