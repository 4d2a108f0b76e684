"""Computes the speeds below which each part of a cohort is blocked or degraded.

`Thresholds.rules` lists them, in the order of the table in docs/reference/stragglers.md. Every
array has an entry for each part. NaN means that a rule does not apply, as no speed is below NaN.
"""

from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from preflight.analysis.stragglers.baselines import SeriesColumns
from preflight.analysis.stragglers.cohorts import Cohort
from preflight.analysis.stragglers.peers import MIN_NODES, measure_peers
from preflight.analysis.stragglers.robust_statistics import MAX_LOSS, Flags, Speeds, to_shortfall
from preflight.analysis.stragglers.version_effects import estimate_version_effects

LARGE_LOSS = to_shortfall(0.095)  # whatever is shown as 10% or more
HUGE_LOSS = to_shortfall(MAX_LOSS)
KEEPING_UP_MARGIN = to_shortfall(0.03)  # a part keeps up if it is no further behind its peers
# The share of the baseline margin that applies to a version's loss. That loss is measured on a
# whole node, so it is less noisy than one part's run.
VERSION_MARGIN_SHARE = 0.7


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
