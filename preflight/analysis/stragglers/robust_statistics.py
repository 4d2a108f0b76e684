"""Estimates the median and spread of a sample of which up to a third may be slow outliers."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from preflight.analysis.stragglers.cohorts import MAD_TO_SIGMA

Speeds = NDArray[np.float64]
Indices = NDArray[np.intp]
Flags = NDArray[np.bool_]

# One healthy part in a million has a larger z-score, and a node has about a hundred parts.
OUTLIER_Z_SCORE = 4.75
HUGE_LOSS = -math.log1p(-0.20)  # 20%; no margin is wider, however small or uneven the cohort
PRIOR_WEIGHT = 2  # an assumed spread counts for as much as this many measured values

# Each step of the fit keeps the values within so many sigmas below and above the centre.
CLIPPING_STEPS = (2, 3), (2.5, 4), (3, 4), (3, 4)
MIN_CLIPPING_SIGMA = 0.005  # rounded readings can agree exactly, and would exclude all others

MAX_NODE_INFLUENCE = 1.5  # the factor by which one node may widen the spread
# With fewer nodes none can be left out, and with more no single node has that much influence.
LEAVE_ONE_OUT_SIZES = range(5, 25)


class NormalFit(NamedTuple):
    """The normal distribution that describes the healthy parts of a sample."""

    centre: float
    sigma: float
    healthy_share: float  # of the sample; the rest are outliers


def fit_healthy_parts(speeds: Speeds, part_nodes: Indices, prior_sigma: float) -> NormalFit:
    """Fit a normal distribution to the speeds, ignoring outliers and limiting each node's effect.

    In a small cohort, one node with speeds at the edge of normal could widen the spread until
    nothing is an outlier. So a spread above `prior_sigma` must survive leaving out any one node.
    """
    fit = _fit_sorted(np.sort(speeds))
    if fit.sigma <= prior_sigma:
        return fit
    nodes = np.flatnonzero(np.bincount(part_nodes))
    if len(nodes) not in LEAVE_ONE_OUT_SIZES:
        return fit
    narrowest = min(_fit_sorted(np.sort(speeds[part_nodes != node])).sigma for node in nodes)
    max_sigma = max(MAX_NODE_INFLUENCE * narrowest, prior_sigma)
    return fit._replace(sigma=min(fit.sigma, max_sigma))


def pooled_sigma(sigma: float, count: float, prior_sigma: float) -> float:
    """Raise a spread toward the prior, since a few values can agree by chance. Never lower it."""
    degrees_of_freedom = max(count - 1, 0)
    sum_of_squares = PRIOR_WEIGHT * prior_sigma**2 + degrees_of_freedom * sigma**2
    return max(math.sqrt(sum_of_squares / (PRIOR_WEIGHT + degrees_of_freedom)), sigma)


def outlier_margin(sigma: float, count: float, prior_sigma: float, min_loss: float) -> float:
    """Return the shortfall beyond which a part is an outlier: between `min_loss` and 20%.

    `count` is the number of independent values behind `sigma`. The fewer they are, the less
    certain the centre and the spread, and the wider the margin.
    """
    small_sample_factor = math.sqrt(1 + 1 / count) * (1 + 6 / (count + 12))
    margin = OUTLIER_Z_SCORE * small_sample_factor * pooled_sigma(sigma, count, prior_sigma)
    return max(min(margin, HUGE_LOSS), to_shortfall(min_loss))


def median_of_sorted(values: Speeds) -> float:
    """Return the median of values that are in ascending order."""
    return float(values[(len(values) - 1) // 2] + values[len(values) // 2]) / 2


def to_shortfall(loss: float) -> float:
    """Convert a share of speed that is lost, such as 0.1, to a difference of logarithms."""
    return -math.log1p(-loss)


def to_loss_pct(shortfall: float) -> float:
    """Convert a difference of logarithms to the percentage lost, rounded to one decimal."""
    return round(-100 * math.expm1(-shortfall), 1)


def _fit_sorted(speeds: Speeds) -> NormalFit:
    """Fit a normal distribution to ascending speeds by sigma clipping.

    Faults only ever slow a part, so the first estimate of the spread uses the fast half alone.
    The slow side is let in step by step, or a large group of slow parts would widen the spread.
    """
    centre = median_of_sorted(speeds)
    fast_half = speeds[speeds.searchsorted(centre) :]
    sigma = MAD_TO_SIGMA * (median_of_sorted(fast_half) - centre)
    healthy = speeds[:0]
    for sigmas_below, sigmas_above in CLIPPING_STEPS:
        clipping_sigma = max(sigma, MIN_CLIPPING_SIGMA)
        start = speeds.searchsorted(centre - sigmas_below * clipping_sigma)
        end = speeds.searchsorted(centre + sigmas_above * clipping_sigma, "right")
        if start < end:
            healthy = speeds[start:end]
        centre = median_of_sorted(healthy)
        deviations = healthy - healthy.sum() / len(healthy)
        sigma = math.sqrt(np.square(deviations, out=deviations).sum() / max(len(healthy) - 1, 1))
    return NormalFit(centre, sigma, len(healthy) / len(speeds))
