"""Chooses the parts of a cohort that serve as peers, and estimates their speed and spread."""

import math
from typing import NamedTuple
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from preflight.analysis.stragglers.baselines import MIN_CHANGE, SeriesColumns
from preflight.analysis.stragglers.robust_statistics import (
    MAX_LOSS,
    Flags,
    Speeds,
    fit_healthy_parts,
    outlier_margin,
    to_shortfall,
)

# Measuring the spread takes this many nodes, or else this many parts.
MIN_NODES = 3
MIN_PARTS = 4
# From this many nodes on, the fast nodes that set the standard must be at least two, and at least
# this share of the cohort.
MIN_NODES_TO_DOUBT_ONE = 5
MIN_FAST_SHARE = 0.05
PRIOR_PEER_SIGMA = 0.02  # the widest spread of five public fleets
FALSE_WARNING_RATE = 0.0015  # the share of healthy nodes that may be degraded as clearly slower


class Peers(NamedTuple):
    """The speed and spread of a cohort's healthy parts, and the margins that follow from them."""

    typical: float  # their median speed, with the commonest software
    sigma: float
    is_measured: bool  # there are enough of them to know the spread
    margin: float  # a part that is further behind than this is slow
    warning_margin: float  # a part that is further behind than this is clearly slower than most
    is_slower_half: Flags  # by node: it is in a slow group that is too large to block
    lone_fast_node: int | None  # the node that alone is far ahead of the rest


def measure_peers(
    parts: SeriesColumns, version_offset: Speeds, is_blocked: Flags, min_loss: float
) -> Peers:
    """Estimate the speed and spread of the cohort's healthy parts.

    `version_offset` is what its software adds to each part's speed. It is taken off first, so that
    parts with different software can be pooled.
    """
    # One fast run does not raise the standard: the part counts with its usual speed.
    has_gained = parts.has_baseline & (parts.speed > parts.usual + parts.baseline_margin)
    speeds = np.where(has_gained, parts.usual, parts.speed) - version_offset
    is_peer, is_fleet_slower = _exclude_slowed_parts(parts, speeds, is_blocked)
    is_peer, lone_fast_node = _exclude_far_behind(parts, speeds, is_peer)
    is_slower_half: Flags = np.zeros(parts.node_count, bool)
    if not is_fleet_slower:
        is_slower_half = _find_slower_half(parts, speeds, is_peer, min_loss)
        is_peer &= ~is_slower_half[parts.node]

    fit = fit_healthy_parts(speeds[is_peer], parts.node[is_peer], PRIOR_PEER_SIGMA)
    # Parts cannot truly be closer to each other than a run's own noise.
    sigma = max(fit.sigma, parts.typical_noise)
    voter_count = int(np.count_nonzero(parts.is_voter))
    is_measured = parts.node_count >= MIN_NODES or voter_count >= MIN_PARTS

    # A node's GPUs share its air and its power, so eight of them count as three independent values.
    parts_per_node = voter_count / parts.node_count
    design_effect = 1 + (parts_per_node - 1) / 4
    sample_size = max(int(np.count_nonzero(is_peer)) * fit.healthy_share / design_effect, 1)
    # An unknown spread is taken to be huge, which gives the widest margin.
    margin = outlier_margin(sigma if is_measured else 1, sample_size, PRIOR_PEER_SIGMA, min_loss)
    warning_z_score = -NormalDist().inv_cdf(FALSE_WARNING_RATE / parts_per_node)
    warning_margin = min(max(warning_z_score * sigma, to_shortfall(min_loss)), margin)
    return Peers(
        fit.centre, sigma, is_measured, margin, warning_margin, is_slower_half, lone_fast_node
    )


def _exclude_slowed_parts(
    parts: SeriesColumns, speeds: Speeds, is_blocked: Flags
) -> tuple[Flags, bool]:
    """Return which parts are peers, and whether the fleet as a whole has become slower.

    Blocked parts and parts that have lost speed are left out, so that they do not lower the
    standard. But once two thirds of the cohort is slower than the parts that remain, the loss is
    the fleet's, and the slowed parts are peers again.
    """
    has_slowed = parts.has_baseline & (parts.speed < parts.usual - parts.baseline_margin)
    is_healthy = parts.is_voter & ~is_blocked & ~has_slowed
    is_healthy_or_slowed = is_healthy | (parts.is_voter & has_slowed)
    if not is_healthy_or_slowed.any():
        return parts.is_voter.copy(), False
    if not has_slowed.any():
        return is_healthy, False
    upper_tercile = np.quantile(speeds[is_healthy_or_slowed], 2 / 3, method="higher")
    if parts.median(speeds, is_healthy) < upper_tercile + MIN_CHANGE / 2:
        return is_healthy, False
    return is_healthy_or_slowed, True


def _exclude_far_behind(
    parts: SeriesColumns, speeds: Speeds, is_peer: Flags
) -> tuple[Flags, int | None]:
    """Leave out the parts that are over 20% behind the fast nodes, even if they are the majority.

    Return the remaining peers, and the node that is over 20% ahead of the fast ones, if any.
    """
    nodes = np.flatnonzero(parts.any_by_node(is_peer))
    node_speeds = parts.quantile_by_node(speeds, 0.75)[nodes]
    fast_count = 1
    if parts.node_count >= MIN_NODES_TO_DOUBT_ONE:
        fast_count = max(2, math.ceil(MIN_FAST_SHARE * parts.node_count))
    fast_speed = np.sort(node_speeds)[-fast_count:][0]
    max_gap = to_shortfall(MAX_LOSS)
    is_near = is_peer & (speeds >= fast_speed - max_gap)
    has_lone_fast_node = node_speeds.max() > fast_speed + max_gap
    lone_fast_node = int(nodes[node_speeds.argmax()]) if has_lone_fast_node else None
    return is_near if is_near.any() else is_peer, lone_fast_node


def _find_slower_half(
    parts: SeriesColumns, speeds: Speeds, is_peer: Flags, min_loss: float
) -> Flags:
    """Flag the slower nodes, if they are at least half and a clear gap divides them from the rest.

    The median would otherwise lie among them.
    """
    node_speeds, has_peer_part = parts.median_by_node(speeds), parts.any_by_node(is_peer)
    ascending = np.sort(node_speeds[has_peer_part])
    count = len(ascending)
    min_fast_count = 1 if parts.node_count == 2 else max(2, math.ceil(count / 4))
    # A split is the index of the slowest node on the fast side of a gap.
    splits = np.arange(math.ceil(count / 2), count - min_fast_count + 1)
    splits = splits[ascending[splits] - ascending[splits - 1] > to_shortfall(min_loss)]
    is_slower: Flags = node_speeds < (ascending[splits[0]] if len(splits) else -math.inf)
    return is_slower & has_peer_part
