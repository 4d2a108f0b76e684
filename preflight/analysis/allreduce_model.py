"""How long an all-reduce takes, at a size and on a group that were not measured."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from preflight.model.benchmarks import bus_factor

# MERGED: The alpha-beta model of a transfer: time = latency + bytes / bandwidth.


class AlphaBeta(NamedTuple):
    latency: float  # seconds
    bandwidth: float  # bytes per second


def fit_alpha_beta(points: Sequence[tuple[float, float]]) -> AlphaBeta | None:
    """From (bytes, seconds). None unless there are two sizes, and time grows with size.

    It minimises relative errors. With absolute ones the largest size would decide alone, and the
    latency would be that size's noise.
    """
    weighted = [(size, time, time**-2) for size, time in points if time > 0]
    if len({size for size, _, _ in weighted}) < 2:
        return None
    total = sum(weight for _, _, weight in weighted)
    mean_size = sum(weight * size for size, _, weight in weighted) / total
    mean_time = sum(weight * time for _, time, weight in weighted) / total
    covariance = sum(w * (size - mean_size) * (time - mean_time) for size, time, w in weighted)
    slope = covariance / sum(w * (size - mean_size) ** 2 for size, _, w in weighted)
    if slope <= 0:
        return None
    return AlphaBeta(max(mean_time - slope * mean_size, 0), 1 / slope)


class Curve:
    """Time against size: an alpha-beta line between each two measured sizes.

    One line for all sizes misses the middle ones, where the library changes protocol.
    """

    def __init__(self, points: Iterable[tuple[float, float]]) -> None:
        """From at least one (bytes, seconds)."""
        measured = dict(sorted(points))
        self.sizes = list(measured)
        # Noise only ever slows, so no size is taken to be slower than a larger one was.
        self._times = list(accumulate(reversed(measured.values()), min))[::-1]

    @property
    def latency(self) -> float:
        """0 if only one size was measured."""
        return self.seconds(0)

    @property
    def peak(self) -> float:
        """Bytes per second, at the largest size."""
        return self.sizes[-1] / self._times[-1]

    def seconds(self, size: float) -> float:
        above = min(max(bisect_left(self.sizes, size), 1), len(self.sizes) - 1)
        near = slice(max(above - 1, 0), above + 1)
        sizes, times = self.sizes[near], self._times[near]
        if len(sizes) == 1:
            return size / self.peak
        slope = (times[1] - times[0]) / (sizes[1] - sizes[0])
        if size > sizes[1]:
            return times[1] + (size - sizes[1]) * (slope or 1 / self.peak)
        if size < sizes[0]:
            latency = max(times[0] - sizes[0] * slope, 0)
            return latency + (times[0] - latency) * size / sizes[0]
        return times[0] + (size - sizes[0]) * slope


@dataclass(frozen=True)
class Group:
    """An all-reduce that was measured."""

    curve: Curve
    nodes: int
    ranks: int
    backend: str | None

    @property
    def bus_bandwidth(self) -> float:
        return self.curve.peak * bus_factor("allreduce", self.ranks)

    def ranks_on(self, nodes: int) -> int:
        return max(nodes, round(self.ranks * nodes / self.nodes))

    def like_size(self, size: float, nodes: int) -> float:
        """The size at which this group did what `nodes` would do with `size`."""
        return size * self.ranks / self.ranks_on(nodes) if self.backend == "gloo" else size

    def seconds(self, size: float, nodes: int, slowdown: float = 1) -> float:
        """On so many like nodes, whose narrowest link takes `slowdown` times as long for a byte."""
        ranks, curve = self.ranks_on(nodes), self.curve
        factor = bus_factor("allreduce", ranks)
        if self.backend == "gloo":
            # One ring: 2(n - 1) steps, each of which passes on an nth of the payload.
            time = curve.seconds(self.like_size(size, nodes)) * (ranks - 1) / (self.ranks - 1)
        else:
            # Pipelined rings for bandwidth, and trees wherever a ring's latency would show.
            transfer = curve.seconds(size) - curve.latency
            time = curve.latency * _depth(nodes) / _depth(self.nodes)
            time += transfer * factor / bus_factor("allreduce", self.ranks)
        on_the_wire = min(time, size * factor / self.bus_bandwidth)
        return time + on_the_wire * (slowdown - 1)


def _depth(nodes: int) -> float:
    """The chain within a node counts as one level of the tree."""
    return 1 + math.log2(nodes)
