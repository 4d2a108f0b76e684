"""The rule for speed, as the speeds below which each part of a cohort is blocked or degraded.

docs/reference/stragglers.md gives it as a table.
"""

import math
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from preflight.analysis.stragglers.cohorts import Cohort
from preflight.analysis.stragglers.columns import Flags
from preflight.analysis.stragglers.peers import MIN_NODES, Runs, peers_of
from preflight.analysis.stragglers.robust_statistics import MAX_LOSS, Speeds, loss_pct, shortfall_of
from preflight.analysis.stragglers.version_effects import version_effects
from preflight.model.report import Record

LARGE_LOSS = shortfall_of(0.095)  # whatever is shown as 10% or more
HUGE_LOSS = shortfall_of(MAX_LOSS)
KEEPING_UP = shortfall_of(0.03)  # with peers, by being no further behind than this
VERSION_MARGIN = 0.7  # of the margin against a part's own past: a whole node's step is surer


class Limit(NamedTuple):
    """One row of the rule. The arrays have an entry per part, with NaN where it does not apply."""

    reference: Literal["peers", "history", "floor"]
    expected: Speeds
    speed: Speeds
    blocks: bool = False
    by_version: bool = False


class Limits:
    """What is expected of one cohort's parts."""

    def __init__(self, cohort: Cohort, parts: Runs, is_blocked: Flags, min_loss: float) -> None:
        self.parts, self.min_loss = parts, shortfall_of(min_loss)
        self._floor = np.full(len(parts), cohort.speed(cohort.floor) if cohort.floor else np.nan)
        self.versions = version_effects(parts, ~is_blocked, min_loss)
        self._offset = self.versions.offset[parts.node]
        self.peers = peers_of(parts, self._offset, is_blocked, min_loss)
        self.expected = self.peers.typical + self._offset  # by peers with the same software
        # The node whose software is of middling speed, which the others' is compared with.
        self.typical_node = int(np.argsort(self.versions.offset, kind="stable")[parts.nodes // 2])
        self.typical = self.peers.typical + float(self.versions.offset[self.typical_node])
        # A version answers only for the loss that it brings other nodes too.
        self._excess = np.minimum(self.versions.excess_loss[parts.node], parts.version_loss)
        self._version_loss = parts.version_loss - self._excess
        self._own = np.where(parts.has_baseline, parts.usual + self._excess, np.nan)

    @cached_property
    def rows(self) -> list[Limit]:
        """The gravest first. A part is named for the first that it is under."""
        parts, baseline, margin = self.parts, self.parts.baseline, self.parts.own_margin
        version_margin = VERSION_MARGIN * margin
        since_version = _where(self._version_loss > version_margin, baseline - version_margin)
        typical = np.full(len(parts), self.typical)
        slower_software = _where(self._has_slower_software(version_margin), typical)
        clearly_slower = self.expected - self.peers.warning_margin
        return [
            Limit("peers", self.expected, self._slow_against_peers(), blocks=True),
            Limit("floor", self._floor, self._floor, blocks=True),
            Limit("history", baseline, self._large_loss(), blocks=True),
            Limit("history", baseline, since_version, by_version=True),
            Limit("history", baseline, _where(parts.has_baseline, baseline - margin)),
            Limit("peers", typical, slower_software, by_version=True),
            Limit("peers", self.expected, _where(~self._is_outdated, clearly_slower)),
        ]

    def _slow_against_peers(self) -> Speeds:
        """Return the peers' speed less their margin and any small changes, but never past 20%.

        A warm aisle or an uneven upgrade takes a few percent off every part, and would tip the
        slowest healthy ones over the margin. So no change under `min_loss` blocks a part.
        """
        parts = self.parts
        loss = self._own_less_fleets_loss - self._excess - parts.speed
        # A part with no past of its own is in the same air as the rest of its node.
        loss = np.where(np.isnan(loss), parts.by_node(np.nan_to_num(loss))[parts.node], loss)
        accepted = parts.accepted_loss - parts.typical(parts.accepted_loss)
        changes = np.array([loss, accepted, self.versions.excess_loss[parts.node]])
        small = np.where((changes > 0) & (changes < self.min_loss), changes, 0).sum(axis=0)
        lowest = self.expected - max(HUGE_LOSS, self.min_loss)
        is_spared = self.peers.is_slower_half[parts.node] | self._is_outdated
        limit = np.maximum(self.expected - self.peers.margin - small, lowest)
        return np.where(is_spared, lowest, limit)

    def _large_loss(self) -> Speeds:
        """Return the speed at which a part has lost 10% and is behind, or has lost 20% alone."""
        parts = self.parts
        large = self._own_less_fleets_loss - max(LARGE_LOSS, parts.own_margin)
        large = np.minimum(large, self.expected - KEEPING_UP)
        # No version explains this much, unless the fleet as a whole has lost it too.
        is_alone = self._fleets_loss(parts.baseline, self.typical) < HUGE_LOSS - KEEPING_UP
        huge = _where(is_alone, parts.baseline - max(HUGE_LOSS, self.min_loss))
        limit: Speeds = np.fmax(large, huge)
        return limit

    def _has_slower_software(self, margin: float) -> Flags:
        """Flag the parts whose software is slower than most nodes', unless they chose to move.

        Those are slower than their own baselines instead, which `rebaseline` can accept.
        """
        (kinds, kind_of), subjects = self.parts.software, self.versions.subjects
        usual = list(map(kinds[kind_of[self.typical_node]].now.get, subjects))
        has_left = [bool(subjects) and list(map(k.before.get, subjects)) == usual for k in kinds]
        is_slower: Flags = self.expected < self.typical - margin
        is_slower &= ~np.array(has_left)[kind_of][self.parts.node]
        return is_slower

    @cached_property
    def _own_less_fleets_loss(self) -> Speeds:
        speeds: Speeds = self._own - self._fleets_loss(self._own, self.expected)
        return speeds

    def _fleets_loss(self, past: Speeds, expected: Speeds | float) -> Speeds:
        """Return the typical loss of the nodes that have lost speed, if they still keep up.

        Their peers are then as slow as they are. It is zero for the parts of other nodes.
        """
        parts, losses = self.parts, np.nan_to_num(past - self.parts.speed)
        has_lost = parts.by_node(losses) > parts.own_margin
        theirs = has_lost[parts.node]
        if np.count_nonzero(has_lost) < max(min(MIN_NODES, parts.nodes), 2):
            return np.zeros(len(parts))
        keep_up = parts.typical(expected - parts.speed, theirs) < KEEPING_UP
        return np.where(theirs & keep_up, parts.typical(losses, theirs), 0)

    @cached_property
    def _is_outdated(self) -> Flags:
        """Flag the parts that have been too busy to run since most of the fleet became faster."""
        parts = self.parts
        return parts.at < parts.typical(
            np.where(np.isnan(parts.raised_at), -np.inf, parts.raised_at)
        )


def _where(applies: Flags, speeds: Speeds) -> Speeds:
    return np.where(applies, speeds, np.nan)


# MERGED: A judged cohort in a few numbers, from which it can be drawn without reading its members.


BINS = 60
REACH = math.log(3)  # from the typical figure, so that an absurd one cannot squeeze the rest
LEAST_REACH = 0.01
MOST_THRESHOLDS = 4


class Threshold(Record):
    value: float
    parts: int  # that were held to it


class Distribution(Record):
    """Each part's latest figure, in even bins. The end bins also hold whatever is beyond them."""

    lowest: float
    highest: float
    counts: list[int]
    by_peers: list[Threshold]  # the commonest first; several if versions differ in speed
    own_margin_pct: float | None  # None until a part has a past


def distribution_of(cohort: Cohort, limits: Limits) -> Distribution:
    parts, peers, centre = limits.parts, limits.peers, limits.typical
    speeds = parts.speed
    by_peers = _thresholds(cohort, limits.expected - peers.margin) if peers.is_measured else []
    shown = [speeds.min(), speeds.max(), centre - LEAST_REACH, centre + LEAST_REACH]
    shown += [cohort.speed(threshold.value) for threshold in by_peers]
    ends = max(min(shown), centre - REACH), min(max(shown), centre + REACH)
    lowest, highest = sorted(map(cohort.value, ends))
    values = np.exp(speeds if cohort.better == "higher" else -speeds)
    bins = ((values - lowest) * (BINS / (highest - lowest))).clip(0, BINS - 1).astype(np.intp)
    return Distribution(
        lowest=lowest,
        highest=highest,
        counts=np.bincount(bins, minlength=BINS).tolist(),
        by_peers=by_peers,
        own_margin_pct=loss_pct(parts.own_margin) if parts.has_baseline.any() else None,
    )


def _thresholds(cohort: Cohort, speeds: Speeds) -> list[Threshold]:
    limits, counts = np.unique(speeds, return_counts=True)
    return [
        Threshold(value=cohort.value(limits[place]), parts=int(counts[place]))
        for place in np.argsort(-counts, kind="stable")[:MOST_THRESHOLDS]
    ]
