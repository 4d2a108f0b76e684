"""Measures a cohort's healthy peers, and computes the speeds below which each part is slow.

`Thresholds.rules` lists them, in the order of the table in docs/reference/stragglers.md. Every
array has an entry for each part. NaN means that a rule does not apply, as no speed is below NaN.
"""

import math
from functools import cached_property
from statistics import NormalDist
from typing import Literal, NamedTuple

import numpy as np

from preflight.analysis.stragglers.baselines import MIN_CHANGE, SeriesColumns
from preflight.analysis.stragglers.cohorts import Cohort
from preflight.analysis.stragglers.robust_statistics import (
    HUGE_LOSS,
    Flags,
    Speeds,
    fit_healthy_parts,
    outlier_margin,
    to_shortfall,
)
from preflight.analysis.stragglers.version_effects import estimate_version_effects

# Measuring the spread takes this many nodes, or else this many parts.
MIN_NODES = 3
MIN_PARTS = 4
# From this many nodes on, the fast nodes that set the standard must be at least two, and at least
# this share of the cohort.
MIN_NODES_TO_DOUBT_ONE = 5
MIN_FAST_SHARE = 0.05
PRIOR_PEER_SIGMA = 0.02  # the widest spread of five public fleets
FALSE_WARNING_RATE = 0.0015  # the share of healthy nodes that may be degraded as clearly slower

LARGE_LOSS = to_shortfall(0.095)  # whatever is shown as 10% or more
KEEPING_UP_MARGIN = to_shortfall(0.03)  # a part keeps up if it is no further behind its peers
# The share of the baseline margin that applies to a version's loss. That loss is measured on a
# whole node, so it is less noisy than one part's run.
VERSION_MARGIN_SHARE = 0.7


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
    is_near = is_peer & (speeds >= fast_speed - HUGE_LOSS)
    has_lone_fast_node = node_speeds.max() > fast_speed + HUGE_LOSS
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


class Rule(NamedTuple):
    """One way in which a part can be slow."""

    reference: Literal["peers", "history", "floor"]  # what the part is compared with
    expected: Speeds  # the speed of that reference
    threshold: Speeds  # the rule applies to a part that is slower than this
    blocks: bool = False  # otherwise it only degrades
    blames_version: bool = False


class Thresholds:
    """The speeds that are expected of one cohort's parts, and the thresholds below them."""

    def __init__(
        self, cohort: Cohort, parts: SeriesColumns, is_blocked: Flags, min_loss: float
    ) -> None:
        self.parts = parts
        self.min_shortfall = to_shortfall(min_loss)
        self._floor = np.full(len(parts), cohort.speed(cohort.floor) if cohort.floor else np.nan)

        self.versions = estimate_version_effects(parts, ~is_blocked, min_loss)
        version_offset = self.versions.offset[parts.node]
        self.peers = measure_peers(parts, version_offset, is_blocked, min_loss)
        # The speed of each part's peers, if they had its software.
        self.peer_speed = self.peers.typical + version_offset

        # Other nodes' software is compared with that of the node whose offset is the median.
        nodes_by_offset = np.argsort(self.versions.offset, kind="stable")
        self.typical_node = int(nodes_by_offset[parts.node_count // 2])
        self.typical_speed = self.peers.typical + float(self.versions.offset[self.typical_node])

        # A version explains only the loss that it causes on other nodes too.
        excess_loss = self.versions.excess_loss[parts.node]
        self._unexplained_loss = np.minimum(excess_loss, parts.version_loss)
        self._explained_loss = parts.version_loss - self._unexplained_loss

    @cached_property
    def rules(self) -> list[Rule]:
        """The rules, the most severe first. A part is reported under the first that applies."""
        parts, baseline, peer_speed = self.parts, self.parts.baseline, self.peer_speed
        typical = np.full(len(parts), self.typical_speed)
        version_margin = VERSION_MARGIN_SHARE * parts.baseline_margin

        slowed_by_version = _only(self._explained_loss > version_margin, baseline - version_margin)
        below_baseline = _only(parts.has_baseline, baseline - parts.baseline_margin)
        not_upgraded = _only(self._lacks_faster_software(version_margin), typical)
        clearly_slower = _only(~self._is_outdated, peer_speed - self.peers.warning_margin)
        return [
            Rule("peers", peer_speed, self._peer_threshold(), blocks=True),
            Rule("floor", self._floor, self._floor, blocks=True),
            Rule("history", baseline, self._large_loss_threshold(), blocks=True),
            Rule("history", baseline, slowed_by_version, blames_version=True),
            Rule("history", baseline, below_baseline),
            Rule("peers", typical, not_upgraded, blames_version=True),
            Rule("peers", peer_speed, clearly_slower),
        ]

    def _peer_threshold(self) -> Speeds:
        """Return the speed below which a part is an outlier among its peers.

        It is the peers' speed, less their margin, less the part's own small losses. A warm aisle
        or an uneven upgrade takes a few percent off many parts, and would push the slowest healthy
        ones over the margin; so a loss of under `min_loss` is forgiven.

        A part that is 20% behind is always an outlier. No other threshold applies to the slower
        half of a split cohort, or to an outdated run.
        """
        parts = self.parts
        own_loss = self._adjusted_baseline - self._unexplained_loss - parts.speed
        # A part with no baseline takes the loss of its node, whose air it shares.
        node_loss = parts.median_by_node(np.nan_to_num(own_loss))[parts.node]
        own_loss = np.where(np.isnan(own_loss), node_loss, own_loss)
        accepted_loss = parts.accepted_loss - parts.median(parts.accepted_loss)
        losses = np.array([own_loss, accepted_loss, self.versions.excess_loss[parts.node]])
        is_small = (losses > 0) & (losses < self.min_shortfall)
        forgiven = np.where(is_small, losses, 0).sum(axis=0)

        far_behind = self.peer_speed - max(HUGE_LOSS, self.min_shortfall)
        outlier = np.maximum(self.peer_speed - self.peers.margin - forgiven, far_behind)
        is_exempt = self.peers.is_slower_half[parts.node] | self._is_outdated
        return np.where(is_exempt, far_behind, outlier)

    def _large_loss_threshold(self) -> Speeds:
        """Return the speed below which a part is blocked for its loss against its baseline.

        That takes a loss of 10% which also leaves it behind its peers, or a loss of 20%. No
        version excuses the latter, unless the fleet as a whole has lost about as much.
        """
        parts = self.parts
        large_loss = self._adjusted_baseline - max(LARGE_LOSS, parts.baseline_margin)
        large_loss_and_behind = np.minimum(large_loss, self.peer_speed - KEEPING_UP_MARGIN)

        fleet_loss = self._fleet_loss(parts.baseline, self.typical_speed)
        is_own_loss = fleet_loss < HUGE_LOSS - KEEPING_UP_MARGIN
        huge_loss = _only(is_own_loss, parts.baseline - max(HUGE_LOSS, self.min_shortfall))
        threshold: Speeds = np.fmax(large_loss_and_behind, huge_loss)
        return threshold

    def _lacks_faster_software(self, margin: float) -> Flags:
        """Flag the parts whose software is slower than the typical node's by more than `margin`.

        Nodes that came from the typical software are left out. They are reported as slower than
        their baselines instead, which `preflight rebaseline` can accept.
        """
        setups, node_setup = self.parts.software_setups
        names = self.versions.relevant_names
        typical_versions = list(map(setups[node_setup[self.typical_node]].now.get, names))
        came_from_typical = [
            bool(names) and list(map(setup.before.get, names)) == typical_versions
            for setup in setups
        ]
        is_slower: Flags = self.peer_speed < self.typical_speed - margin
        is_slower &= ~np.array(came_from_typical)[node_setup][self.parts.node]
        return is_slower

    @cached_property
    def _adjusted_baseline(self) -> Speeds:
        """Each part's baseline, less the losses that a version or the whole fleet explains."""
        parts = self.parts
        after_versions = _only(parts.has_baseline, parts.usual + self._unexplained_loss)
        adjusted: Speeds = after_versions - self._fleet_loss(after_versions, self.peer_speed)
        return adjusted

    def _fleet_loss(self, past_speed: Speeds, peer_speed: Speeds | float) -> Speeds:
        """Return, for each part, the loss since `past_speed` that it shares with the fleet.

        A loss is the fleet's if several nodes have slowed and they still keep up, for then their
        peers are as slow as they are. It is their median loss, and zero for the other nodes.
        """
        parts = self.parts
        losses = np.nan_to_num(past_speed - parts.speed)
        node_has_slowed = parts.median_by_node(losses) > parts.baseline_margin
        if np.count_nonzero(node_has_slowed) < max(min(MIN_NODES, parts.node_count), 2):
            return np.zeros(len(parts))
        on_slowed_node = node_has_slowed[parts.node]
        keep_up = parts.median(peer_speed - parts.speed, on_slowed_node) < KEEPING_UP_MARGIN
        return np.where(on_slowed_node & keep_up, parts.median(losses, on_slowed_node), 0)

    @cached_property
    def _is_outdated(self) -> Flags:
        """Whether each part last ran before most of the fleet became faster, as busy nodes have."""
        raised_at = self.parts.raised_at
        fleet_raised_at = self.parts.median(np.where(np.isnan(raised_at), -np.inf, raised_at))
        return self.parts.at < fleet_raised_at


def _only(applies: Flags, speeds: Speeds) -> Speeds:
    """Return the speeds where `applies` is true, and NaN elsewhere."""
    return np.where(applies, speeds, np.nan)
