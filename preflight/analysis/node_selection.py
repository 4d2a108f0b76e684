"""Picks the best set of nodes for a job, exactly, by the objective in docs/reference/jobs.md.

Each node first gets one relative speed: how far its worst benchmark falls short of its peers'. The
hardware and the slowest member then rule some nodes out. The rest of the objective is a sum over
nodes and switches, so it becomes one integer cost and a knapsack over the tree of switches.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from operator import attrgetter
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from preflight.analysis.stragglers.baselines import Series
from preflight.analysis.stragglers.cohort_arrays import CohortTable
from preflight.analysis.stragglers.cohorts import Cohort
from preflight.analysis.stragglers.robust_statistics import Indices

AT, SPEED, NOISE, PREVIOUS = map(Series._fields.index, ("at", "speed", "noise", "previous_speed"))
BUSBW = "allreduce.busbw", "GB/s"
NOISE_Z_SCORE = 3
MEAN_DIFFERENCE_TO_SIGMA = math.sqrt(math.pi) / 2  # for the difference of two normal values

LOSS_TOLERANCE = 0.02  # the share of speed that may be given up for fewer doubts or switches
STRAGGLER_PENALTY = 1.0  # added to a straggler's loss, so that it exceeds any other node's
ROWS_AT_ONCE = 64  # of a merge, so that they stay in the processor's cache

Costs = NDArray[np.int64]
Path = tuple[str, ...]  # switches, from the top down
PricedNode = tuple[int, str]  # a cost, and the node that has it


class RelativeSpeed(NamedTuple):
    """A node's speed relative to its peers, and when it was measured. NaN stands for unknown."""

    ran_at: float
    is_compared: bool  # it has peers in some benchmark
    shortfall: float  # as a share of the typical speed, and negative if it is ahead everywhere
    loss: float  # its largest shortfall beyond noise, plus a penalty if it is a straggler
    metric: str  # the one with the largest shortfall
    busbw: float  # GB/s
    busbw_at: float
    typical_busbw: float


NEVER_RAN = RelativeSpeed(math.nan, False, math.nan, math.nan, "", math.nan, math.nan, math.nan)


def summarise_series(rows: Collection[Sequence[float]]) -> tuple[float, float, float]:
    """Summarise one node's `Series` in a cohort: its latest time, slowest speed and noise."""
    differences = [abs(row[SPEED] - row[PREVIOUS]) for row in rows if not math.isnan(row[PREVIOUS])]
    noise_within_runs = fmean([row[NOISE] for row in rows])
    noise_between_runs = MEAN_DIFFERENCE_TO_SIGMA * fmean(differences or [0])
    noise = max(noise_within_runs, noise_between_runs)
    return max(row[AT] for row in rows), min(row[SPEED] for row in rows), noise


def compute_relative_speeds(
    summaries: Iterable[tuple[Cohort, CohortTable]],
) -> dict[str, RelativeSpeed]:
    """Return each node's relative speed, from tables that hold one summary for each node.

    Of several cohorts with the same metric, only the one in which a node ran last counts for it.
    """
    tables = [(cohort, table) for cohort, table in summaries if table.nodes]
    names, table_indices = _index_nodes([table for _, table in tables])
    ran_at, shortfall, loss, busbw, busbw_at, typical_busbw = np.full((6, len(names)), np.nan)
    worst_metric = np.full(len(names), "", object)
    for metric in sorted({cohort.metric for cohort, _ in tables}):
        metric_ran_at, metric_shortfall, metric_loss = np.full((3, len(names)), np.nan)
        for cohort, table in (pair for pair in tables if pair[0].metric == metric):
            indices, (at, speed, noise) = table_indices[table], table.columns
            typical = np.quantile(speed, 0.5, method="higher")
            is_latest = ~(metric_ran_at[indices] > at)  # also true where it is still NaN
            indices, at, speed = indices[is_latest], at[is_latest], speed[is_latest]
            gap = speed - typical if len(table.nodes) > 1 else np.full(len(speed), np.nan)
            metric_ran_at[indices], metric_shortfall[indices] = at, -np.expm1(gap)
            metric_loss[indices] = np.maximum(-np.expm1(gap + NOISE_Z_SCORE * np.median(noise)), 0)
            if (metric, cohort.unit) == BUSBW and cohort.better == "higher":
                busbw[indices], busbw_at[indices] = np.exp(speed), at
                typical_busbw[indices] = math.exp(typical)
        is_worst_so_far = ~np.isnan(metric_shortfall) & ~(metric_shortfall <= shortfall)
        worst_metric[is_worst_so_far] = metric
        ran_at, shortfall = np.fmax(ran_at, metric_ran_at), np.fmax(shortfall, metric_shortfall)
        loss = np.fmax(loss, metric_loss)
    busbw = busbw.round(9)  # a logarithm and back can leave 300 a hair under 300
    is_compared = ~np.isnan(loss)
    columns = ran_at, is_compared, shortfall, loss, worst_metric, busbw, busbw_at, typical_busbw
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return dict(zip(names, map(RelativeSpeed._make, rows), strict=True))


def penalise_stragglers(
    speeds: dict[str, RelativeSpeed], stragglers: Collection[str]
) -> dict[str, RelativeSpeed]:
    """Add a penalty to the loss of each straggler, so that node selection takes it last."""
    slow = {name: speeds[name] for name in speeds.keys() & stragglers}
    return speeds | {name: s._replace(loss=STRAGGLER_PENALTY + s.loss) for name, s in slow.items()}


def _index_nodes(tables: Iterable[CohortTable]) -> tuple[list[str], dict[CohortTable, Indices]]:
    """Return all nodes, and each table's indices among them. Tables with equal nodes share one."""
    name_indices, table_indices = dict[str, int](), dict[CohortTable, Indices]()
    previous = CohortTable()
    for table in tables:
        if table.nodes == previous.nodes:
            table_indices[table] = table_indices[previous]
        else:
            indices = [name_indices.setdefault(name, len(name_indices)) for name in table.nodes]
            table_indices[table], previous = np.array(indices, np.intp), table
    return list(name_indices), table_indices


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
