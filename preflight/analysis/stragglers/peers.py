"""Chooses the parts that the others are compared with, and finds their speed and spread."""

import math
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import numpy as np

from preflight.analysis.stragglers.baselines import BASELINE_RUNS, MIN_CHANGE, Series
from preflight.analysis.stragglers.columns import Column, Flags, Parts
from preflight.analysis.stragglers.robust_statistics import (
    MAX_LOSS,
    Speeds,
    cautious_sigma,
    margin_of,
    normal_among_nodes,
    shortfall_of,
)

# MERGED: A cohort's runs as columns, and how they compare with each part's own past.


RUN_SIGMA = 0.004  # assumed, until enough nodes say otherwise
OWN_SIGMAS = 4  # fewer than against peers, since a part is only degraded for it
MEDIAN_RANGE_OF_THREE = 1.588  # in standard deviations


def _column(name: str) -> Column:
    return Column(Series._fields.index(name))


class Runs(Parts):
    """The fields of `Series`, for every part of a cohort."""

    at, speed, at_best, noise = map(_column, ("at", "speed", "at_best", "noise"))
    previous_speed, previous_at_best = _column("previous_speed"), _column("previous_at_best")
    first, second, third, usual = map(_column, ("first", "second", "third", "usual"))
    version_loss, accepted_loss = _column("version_loss"), _column("accepted_loss")
    raised_at, all_steps, last_step = map(_column, ("raised_at", "all_steps", "last_step"))

    @cached_property
    def has_baseline(self) -> Flags:
        known: Flags = ~(np.isnan(self.third) & np.isnan(self.raised_at))
        return known

    @cached_property
    def baseline(self) -> Speeds:
        """Each part's baseline, or as much of one as its runs so far give."""
        return self.usual + self.version_loss

    @cached_property
    def typical_noise(self) -> float:
        return self.typical(self.noise)

    @cached_property
    def own_margin(self) -> float:
        """How far below its baseline a part may be, by the scatter of the cohort's first runs."""
        first = self.first, self.second, self.third
        is_known, ranges = ~np.isnan(self.third), np.max(first, axis=0) - np.min(first, axis=0)
        sigma = np.fmax(self.typical(ranges, is_known) / MEDIAN_RANGE_OF_THREE, self.typical_noise)
        sigma = cautious_sigma(sigma, 2 * int(np.count_nonzero(is_known)), RUN_SIGMA)
        margin = OWN_SIGMAS * sigma * math.sqrt(1 + 1.35 / BASELINE_RUNS)
        return min(max(margin, MIN_CHANGE), shortfall_of(MAX_LOSS))


MIN_NODES = 3  # with two, the spread cannot be measured
MIN_PARTS = 4  # unless they have enough parts between them
CAN_SPARE_A_NODE = 5  # from this many nodes, no single one sets the speed for the rest
FAST_SHARE = 0.05  # of the nodes, that must be fast for the others to be held to their speed
PEER_SIGMA = 0.02  # assumed until enough nodes say otherwise; the widest of five public fleets
NAMED_IN_ERROR = 0.0015  # the share of healthy nodes that may be degraded as clearly slower


@dataclass(frozen=True)
class Peers:
    typical: float  # with the commonest software
    sigma: float
    is_measured: bool  # there are enough of them to know the spread
    margin: float  # further behind than this, a part is slow
    warning_margin: float  # further behind than this, it is clearly slower than most
    is_slower_half: Flags  # by node: one of a group too large to block, behind all the rest
    lone_fast_node: int | None  # far ahead of the rest, but alone


def peers_of(parts: Runs, offset: Speeds, is_blocked: Flags, min_loss: float) -> Peers:
    """Measure the cohort by its sound parts. `offset` is what software adds to each one's speed."""
    # One fast run is not yet what the others are held to.
    has_gained = parts.has_baseline & (parts.speed > parts.usual + parts.own_margin)
    speeds = np.where(has_gained, parts.usual, parts.speed) - offset
    is_peer, is_fleet_slower = _without_losses(parts, speeds, is_blocked)
    is_peer, lone_fast_node = _near_the_fastest(parts, speeds, is_peer)
    is_slower_half: Flags = np.zeros(parts.nodes, bool)
    if not is_fleet_slower:
        is_slower_half = _slower_half(parts, speeds, is_peer, min_loss)
        is_peer &= ~is_slower_half[parts.node]

    normal = normal_among_nodes(speeds[is_peer], parts.node[is_peer], PEER_SIGMA)
    # Parts cannot truly be closer to each other than one run is to itself.
    sigma = max(normal.sigma, parts.typical_noise)
    votes = int(np.count_nonzero(parts.voters))
    is_measured, per_node = parts.nodes >= MIN_NODES or votes >= MIN_PARTS, votes / parts.nodes
    # A node's GPUs share its air and its power, so eight of them tell as much as three apart.
    independent = int(np.count_nonzero(is_peer)) * normal.share / (1 + (per_node - 1) / 4)
    margin = margin_of(sigma if is_measured else 1, max(independent, 1), PEER_SIGMA, min_loss)
    rare = -NormalDist().inv_cdf(NAMED_IN_ERROR / per_node) * sigma
    warning_margin = min(max(rare, shortfall_of(min_loss)), margin)
    return Peers(
        normal.centre, sigma, is_measured, margin, warning_margin, is_slower_half, lone_fast_node
    )


def _without_losses(parts: Runs, speeds: Speeds, is_blocked: Flags) -> tuple[Flags, bool]:
    """Leave out blocked parts and those that have lost speed, so that they lower no standard.

    Once two thirds of the cohort is slower than the parts that remain, the loss is the fleet's
    and counts. The second result says so.
    """
    has_lost = parts.has_baseline & (parts.speed < parts.usual - parts.own_margin)
    is_sound = parts.voters & ~is_blocked & ~has_lost
    with_losses = is_sound | (parts.voters & has_lost)
    if not with_losses.any():
        return parts.voters.copy(), False
    if not has_lost.any():
        return is_sound, False
    upper_third = np.quantile(speeds[with_losses], 2 / 3, method="higher")
    if parts.typical(speeds, is_sound) < upper_third + MIN_CHANGE / 2:
        return is_sound, False
    return with_losses, True


def _near_the_fastest(parts: Runs, speeds: Speeds, is_peer: Flags) -> tuple[Flags, int | None]:
    """Leave out parts that are over 20% behind the fastest nodes, even if they are the majority."""
    nodes = np.flatnonzero(parts.any_by_node(is_peer))
    by_node = parts.by_node(speeds, 0.75)[nodes]
    needed = max(2, math.ceil(FAST_SHARE * parts.nodes)) if parts.nodes >= CAN_SPARE_A_NODE else 1
    fast, reach = np.sort(by_node)[-needed:][0], shortfall_of(MAX_LOSS)
    is_near = is_peer & (speeds >= fast - reach)
    lone = int(nodes[by_node.argmax()]) if by_node.max() > fast + reach else None
    return is_near if is_near.any() else is_peer, lone


def _slower_half(parts: Runs, speeds: Speeds, is_peer: Flags, min_loss: float) -> Flags:
    """Flag the slower nodes, if they are at least half and a clear gap parts them from the rest.

    They would otherwise pass for typical.
    """
    by_node, has_peers = parts.by_node(speeds), parts.any_by_node(is_peer)
    rising = np.sort(by_node[has_peers])
    count = len(rising)
    fewest_fast = 1 if parts.nodes == 2 else max(2, math.ceil(count / 4))
    splits = np.arange(math.ceil(count / 2), count - fewest_fast + 1)
    splits = splits[rising[splits] - rising[splits - 1] > shortfall_of(min_loss)]
    is_slower: Flags = by_node < (rising[splits[0]] if len(splits) else -math.inf)
    return is_slower & has_peers
