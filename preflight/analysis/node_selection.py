"""Picks the best set of nodes for a job, exactly, by the objective in docs/reference/jobs.md.

The hardware and the slowest member each rule some nodes out. The rest of the objective is a sum
over nodes and switches, so it becomes one integer cost and a knapsack over the tree of switches.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

LOSS_TOLERANCE = 0.02  # the share of speed that may be given up for fewer doubts or switches
STRAGGLER_PENALTY = 1.0  # added to a straggler's loss, so that it exceeds any other node's
ROWS_AT_ONCE = 64  # of a merge, so that they stay in the processor's cache

Costs = NDArray[np.int64]
Path = tuple[str, ...]  # switches, from the top down
PricedNode = tuple[int, str]  # a cost, and the node that has it


class Candidate(NamedTuple):
    """A node that could be picked."""

    risk: float  # of failing; this and the next three fields rank it, in that order
    rarity: int  # of its versions and settings; 0 for the commonest
    shortfall: float  # the share by which it is slower than its peers
    name: str
    loss: float  # the part of its shortfall that noise does not explain
    doubts: int  # how many reasons there are to prefer another node
    hardware: str
    switches: tuple[str, ...]  # its leaf first; none if they are not known


def choose_best_nodes(
    candidates: Iterable[Candidate],
    count: int,
    strength: Mapping[str, float],
    kept: Sequence[Candidate] = (),
) -> list[Candidate]:
    """Return the best `count` nodes of one kind of hardware, or none if no kind has that many.

    `strength` orders the kinds. The job has the `kept` nodes anyway, so their switches cost nothing
    and their slowest member already sets its speed.
    """
    ranked = list(candidates)
    # If the job needs some stragglers, it still gets as few as it can.
    if any(node.loss >= STRAGGLER_PENALTY for node in ranked):
        extra = max(node.doubts for node in ranked) + 1
        ranked = [
            node._replace(doubts=node.doubts + extra) if node.loss >= STRAGGLER_PENALTY else node
            for node in ranked
        ]
    for key in ("name", "shortfall", "rarity", "risk"):  # several times quicker than by tuples
        ranked.sort(key=attrgetter(key))
    by_hardware = defaultdict(list)
    for node in ranked:
        by_hardware[node.hardware].append(node)
    sufficient = [hardware for hardware, nodes in by_hardware.items() if len(nodes) >= count]
    if not sufficient:
        return []
    strongest = max(strength[hardware] for hardware in sufficient)
    kinds = [by_hardware[hardware] for hardware in sufficient if strength[hardware] == strongest]
    # The slowest member sets the job's speed. Find how fast it can be, and rule out slower nodes.
    lowest_loss = min(sorted(map(attrgetter("loss"), nodes))[count - 1] for nodes in kinds)
    kept_losses = (node.loss % STRAGGLER_PENALTY for node in kept)
    max_loss = max([lowest_loss, *kept_losses]) + LOSS_TOLERANCE
    pools = [[node for node in nodes if node.loss <= max_loss] for nodes in kinds]
    knapsack = _Knapsack(ranked, count, kept)
    choices = (knapsack.solve(pool) for pool in pools if len(pool) >= count)
    chosen = set(min(choices, key=lambda choice: choice.costs[count]).take(count))
    return [node for node in ranked if node.name in chosen]


class _Choice(NamedTuple):
    """The cheapest way to take each number of nodes from a list, or from two other choices."""

    costs: Costs  # by that number
    names: Sequence[str] = ()  # the cheapest first
    halves: "tuple[_Choice, _Choice] | None" = None

    def take(self, count: int) -> Iterator[str]:
        """Yield the names in the cheapest choice of `count` nodes."""
        if not (count and self.halves):
            yield from self.names[:count]
            return
        left, right = self.halves
        fewest, most = max(count - len(right.costs) + 1, 0), min(count, len(left.costs) - 1)
        splits = np.arange(fewest, most + 1)
        left_count = int(splits[np.argmin(left.costs[splits] + right.costs[count - splits])])
        yield from left.take(left_count)
        yield from right.take(count - left_count)


class _Knapsack:
    """Finds the cheapest set of nodes.

    The criteria are doubts, then the switches used at each level from the top down, then the nodes'
    ranks. They are priced so that one unit of each outweighs all the later ones together.
    """

    def __init__(self, ranked: Sequence[Candidate], count: int, kept: Sequence[Candidate]) -> None:
        self._count, self._ranks = count, {node.name: rank for rank, node in enumerate(ranked)}
        known = {node.switches for node in (*ranked, *kept)} - {()}
        depth = max(map(len, known), default=0)
        # In a branch with fewer levels than the others, the leaf stands for those that it lacks.
        self._paths = {
            switches: switches[::-1] + switches[:1] * (depth - len(switches)) for switches in known
        }
        kept_paths = {self._paths[node.switches] for node in kept if node.switches}
        self._paid_switches = {path[: level + 1] for path in kept_paths for level in range(depth)}
        unplaced = sum(not node.switches for node in ranked)
        price, self._switch_prices = count * len(ranked), list[int]()
        for level in reversed(range(depth)):
            self._switch_prices.insert(0, price)
            at_level = {path[: level + 1] for path in self._paths.values()}
            price *= min(len(at_level) + unplaced, count) + 1
        self._doubt_price = price
        self._infinity = price * (count * max(node.doubts for node in ranked) + 1)
        # Python's own integers are slower, and only a deep and huge fabric needs them.
        self._dtype = np.int64 if 2 * self._infinity < 2**63 else object

    def solve(self, pool: Iterable[Candidate]) -> _Choice:
        """Merge the choices up the tree, adding a switch's price if a node below it is used."""
        leaves = defaultdict[tuple[str, ...], list[PricedNode]](list)
        for node in pool:
            cost = node.doubts * self._doubt_price + self._ranks[node.name]
            leaves[node.switches].append((cost, node.name))
        own_switches_price = sum(self._switch_prices)
        # A node whose switches are not known is taken to have switches of its own.
        unplaced = [(cost + own_switches_price, name) for cost, name in leaves.pop((), ())]
        choices_below = defaultdict[Path, list[_Choice]](list, {(): [self._from_nodes(unplaced)]})
        for switches, priced in leaves.items():
            choices_below[self._paths[switches]].append(self._from_nodes(priced))
        for level, price in reversed(list(enumerate(self._switch_prices, 1))):
            for path in sorted(path for path in choices_below if len(path) == level):
                choice = self._merge_all(choices_below.pop(path))
                choice.costs[1:] += 0 if path in self._paid_switches else price
                choices_below[path[:-1]].append(choice)
        return self._merge_all(choices_below[()])

    def _from_nodes(self, priced: Iterable[PricedNode]) -> _Choice:
        cheapest = sorted(priced)[: self._count]
        costs = np.array([0, *(cost for cost, _ in cheapest)], self._dtype).cumsum()
        return _Choice(costs, [name for _, name in cheapest])

    def _merge_all(self, choices: Sequence[_Choice]) -> _Choice:
        """Merge choices by halves, which keeps less in memory than adding one at a time."""
        if len(choices) <= 2:
            return reduce(self._merge, choices)
        middle = len(choices) // 2
        return self._merge(self._merge_all(choices[:middle]), self._merge_all(choices[middle:]))

    def _merge(self, left: _Choice, right: _Choice) -> _Choice:
        """Find the cheapest split between two choices for each count: a min-plus convolution."""
        shorter, longer = sorted((left.costs, right.costs), key=len)
        size = min(len(shorter) + len(longer) - 1, self._count + 1)
        rows = min(len(shorter), ROWS_AT_ONCE)
        costs = np.full(size, self._infinity, self._dtype)
        padded = np.full(len(longer) + 2 * (rows - 1), self._infinity, self._dtype)
        padded[rows - 1 : rows - 1 + len(longer)] = longer
        # Row k is `longer`, shifted right by k places.
        shifted = sliding_window_view(padded, len(longer) + rows - 1)[::-1]
        for start in range(0, len(shorter), rows):
            block, best = shorter[start : start + rows], costs[start : start + shifted.shape[1]]
            totals = shifted[: len(block), : len(best)] + block[:, None]
            np.minimum(best, totals.min(axis=0), out=best)
        return _Choice(costs, halves=(left, right))
