"""The best set of nodes for a job, exactly, by the objective in docs/reference/jobs.md.

The hardware and the slowest member each rule nodes out. What is left of the objective adds up over
nodes and switches, so it is one integer cost, and a knapsack over the tree of switches.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

TOLERANCE = 0.02  # of speed, that a set may give up for fewer doubts or fewer switches
LAST = 1.0  # added to the loss of a straggler, which is then more than any other node's
ROWS_AT_ONCE = 64  # of a merge, so that they stay in the processor's cache

Costs = NDArray[np.int64]
Path = tuple[str, ...]  # switches, from the top down
Priced = tuple[int, str]  # a cost, and the node that has it


class Candidate(NamedTuple):
    risk: float  # these four rank it
    rarity: int  # of its versions and settings; 0 for the commonest
    shortfall: float
    name: str
    loss: float  # the part of its shortfall that noise does not explain
    doubts: int
    hardware: str
    switches: tuple[str, ...]  # its leaf first; none if they are not known


def best_set(
    candidates: Iterable[Candidate],
    count: int,
    strength: Mapping[str, float],
    kept: Sequence[Candidate] = (),
) -> list[Candidate]:
    """Empty if no one kind of hardware has `count` nodes. `strength` orders the kinds.

    The job has the `kept` nodes anyway, so it has their switches and their slowest member too.
    """
    ranked = list(candidates)
    # If the job needs some stragglers, it still gets as few as it can.
    if any(each.loss >= LAST for each in ranked):
        extra = max(each.doubts for each in ranked) + 1
        ranked = [c._replace(doubts=c.doubts + extra) if c.loss >= LAST else c for c in ranked]
    for key in ("name", "shortfall", "rarity", "risk"):  # several times quicker than by tuples
        ranked.sort(key=attrgetter(key))
    kinds = defaultdict(list)
    for each in ranked:
        kinds[each.hardware].append(each)
    enough = [hardware for hardware, theirs in kinds.items() if len(theirs) >= count]
    if not enough:
        return []
    strongest = max(strength[hardware] for hardware in enough)
    rivals = [kinds[hardware] for hardware in enough if strength[hardware] == strongest]
    least = min(sorted(map(attrgetter("loss"), theirs))[count - 1] for theirs in rivals)
    limit = max([least, *(each.loss % LAST for each in kept)]) + TOLERANCE
    pools = [[each for each in theirs if each.loss <= limit] for theirs in rivals]
    tariff = _Tariff(ranked, count, kept)
    best = min(
        (tariff.choice_among(pool) for pool in pools if len(pool) >= count),
        key=lambda choice: choice.costs[count],
    )
    chosen = set(best.take(count))
    return [each for each in ranked if each.name in chosen]


class _Choice(NamedTuple):
    """The cheapest way to take each number of nodes from a list, or from two other choices."""

    costs: Costs  # by that number
    names: Sequence[str] = ()  # the cheapest first
    halves: "tuple[_Choice, _Choice] | None" = None

    def take(self, count: int) -> Iterator[str]:
        if not (count and self.halves):
            yield from self.names[:count]
            return
        left, right = self.halves
        shares = np.arange(max(count - len(right.costs) + 1, 0), min(count + 1, len(left.costs)))
        share = int(shares[np.argmin(left.costs[shares] + right.costs[count - shares])])
        yield from left.take(share)
        yield from right.take(count - share)


class _Tariff:
    """Prices by which one unit of each criterion outweighs all of the later ones together."""

    def __init__(self, ranked: Sequence[Candidate], count: int, kept: Sequence[Candidate]) -> None:
        self._count, self._ranks = count, {each.name: rank for rank, each in enumerate(ranked)}
        known = {each.switches for each in (*ranked, *kept)} - {()}
        depth = max(map(len, known), default=0)
        # In a branch with fewer levels than the others, the leaf stands for those that it lacks.
        self._paths = {above: above[::-1] + above[:1] * (depth - len(above)) for above in known}
        theirs = {self._paths[each.switches] for each in kept if each.switches}
        self._free = {path[: level + 1] for path in theirs for level in range(depth)}
        unplaced = sum(not each.switches for each in ranked)
        price, self._switch_prices = count * len(ranked), list[int]()
        for level in reversed(range(depth)):
            self._switch_prices.insert(0, price)
            switches = len({path[: level + 1] for path in self._paths.values()}) + unplaced
            price *= min(switches, count) + 1
        self._doubt_price = price
        self._never = price * (count * max(each.doubts for each in ranked) + 1)
        # Python's own integers are slower, and only a deep and huge fabric needs them.
        self._type = np.int64 if 2 * self._never < 2**63 else object

    def choice_among(self, pool: Iterable[Candidate]) -> _Choice:
        leaves = defaultdict[tuple[str, ...], list[Priced]](list)
        for each in pool:
            cost = each.doubts * self._doubt_price + self._ranks[each.name]
            leaves[each.switches].append((cost, each.name))
        alone = sum(self._switch_prices)
        unplaced = [(cost + alone, name) for cost, name in leaves.pop((), ())]
        below = defaultdict[Path, list[_Choice]](list, {(): [self._listed(unplaced)]})
        for above, priced in leaves.items():
            below[self._paths[above]].append(self._listed(priced))
        for level, price in reversed(list(enumerate(self._switch_prices, 1))):
            for path in sorted(path for path in below if len(path) == level):
                choice = self._merged(below.pop(path))
                choice.costs[1:] += 0 if path in self._free else price
                below[path[:-1]].append(choice)
        return self._merged(below[()])

    def _listed(self, priced: Iterable[Priced]) -> _Choice:
        cheapest = sorted(priced)[: self._count]
        costs = np.array([0, *(cost for cost, _ in cheapest)], self._type).cumsum()
        return _Choice(costs, [name for _, name in cheapest])

    def _merged(self, choices: Sequence[_Choice]) -> _Choice:
        """By halves, which keeps less in memory than adding one at a time."""
        if len(choices) <= 2:
            return reduce(self._either, choices)
        middle = len(choices) // 2
        return self._either(self._merged(choices[:middle]), self._merged(choices[middle:]))

    def _either(self, left: _Choice, right: _Choice) -> _Choice:
        few, many = sorted((left.costs, right.costs), key=len)
        size, margin = min(len(few) + len(many) - 1, self._count + 1), min(len(few), ROWS_AT_ONCE)
        costs = np.full(size, self._never, self._type)
        padded = np.full(len(many) + 2 * (margin - 1), self._never, self._type)
        padded[margin - 1 : margin - 1 + len(many)] = many
        shifted = sliding_window_view(padded, len(many) + margin - 1)[::-1]  # row k, by k places
        for start in range(0, len(few), margin):
            taken, reached = few[start : start + margin], costs[start : start + shifted.shape[1]]
            totals = shifted[: len(taken), : len(reached)] + taken[:, None]
            np.minimum(reached, totals.min(axis=0), out=reached)
        return _Choice(costs, halves=(left, right))
