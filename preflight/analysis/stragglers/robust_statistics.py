"""What is normal in a sample of which up to a third may be slow, and how far is too far."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from preflight.analysis.stragglers.cohorts import MAD_TO_SIGMA

Speeds = NDArray[np.float64]
Places = NDArray[np.intp]

SIGMAS = 4.75  # one healthy part in a million lies beyond, and a node has about a hundred
MAX_LOSS = 0.20  # however small or uneven the cohort, no margin is wider
PRIOR_COUNT = 2  # how much an assumed spread weighs against the one that is measured
MOST_SWAY = 1.5  # the factor by which one node may widen the spread
SWAYED_NODES = range(5, 25)  # fewer cannot spare a node, and among more no node has that weight


@dataclass(frozen=True)
class Normal:
    centre: float
    sigma: float
    share: float  # of the sample that was taken for healthy


def middle_of(rising: Speeds) -> float:
    return float(rising[(len(rising) - 1) // 2] + rising[len(rising) // 2]) / 2


def normal_of_sorted(speeds: Speeds) -> Normal:
    """Find the centre and spread of the healthy parts.

    Faults only ever slow a part. So the first guess at the spread is from the fast half, and the
    slow side is let in step by step, lest a large group of slow parts pass for a wide spread.
    """
    centre = middle_of(speeds)
    sigma = MAD_TO_SIGMA * (middle_of(speeds[speeds.searchsorted(centre) :]) - centre)
    healthy = speeds[:0]
    for below, above in (2, 3), (2.5, 4), (3, 4), (3, 4):
        # Readings that are rounded can agree exactly, and must not shut out all the others.
        unit = max(sigma, 0.005)
        start = speeds.searchsorted(centre - below * unit)
        end = speeds.searchsorted(centre + above * unit, "right")
        healthy = speeds[start:end] if start < end else healthy
        centre, deviations = middle_of(healthy), healthy - healthy.sum() / len(healthy)
        sigma = math.sqrt(np.square(deviations, out=deviations).sum() / max(len(healthy) - 1, 1))
    return Normal(centre, sigma, len(healthy) / len(speeds))


def normal_among_nodes(speeds: Speeds, node_of: Places, assumed_sigma: float) -> Normal:
    """One node of a few, with figures at the edge of what passes for healthy, could widen the
    spread until nothing is slow. So a spread above the assumed one needs more than one node.
    """
    normal = normal_of_sorted(np.sort(speeds))
    if normal.sigma <= assumed_sigma:
        return normal
    nodes = np.flatnonzero(np.bincount(node_of))
    if len(nodes) not in SWAYED_NODES:
        return normal
    least = min(normal_of_sorted(np.sort(speeds[node_of != node])).sigma for node in nodes)
    return replace(normal, sigma=min(normal.sigma, max(MOST_SWAY * least, assumed_sigma)))


def cautious_sigma(sigma: float, count: float, assumed: float) -> float:
    """A few figures can agree by luck, so their spread is raised toward the assumed one."""
    measured = max(count - 1, 0)
    pooled = (PRIOR_COUNT * assumed**2 + measured * sigma**2) / (PRIOR_COUNT + measured)
    return max(math.sqrt(pooled), sigma)


def margin_of(sigma: float, count: float, assumed_sigma: float, min_loss: float) -> float:
    """How far below the centre a part may be, as a logarithm.

    `count` is the number of independent values behind `sigma`. A few can agree by luck, so their
    spread is raised toward an assumed one, and the margin is widened.
    """
    widening = math.sqrt(1 + 1 / count) * (1 + 6 / (count + 12))
    margin = SIGMAS * widening * cautious_sigma(sigma, count, assumed_sigma)
    return max(min(margin, shortfall_of(MAX_LOSS)), shortfall_of(min_loss))


def shortfall_of(loss: float) -> float:
    """Convert a share of speed that is lost to a difference of logarithms."""
    return -math.log1p(-loss)


def loss_pct(shortfall: float) -> float:
    """From a difference of logarithms."""
    return round(-100 * math.expm1(-shortfall), 1)
