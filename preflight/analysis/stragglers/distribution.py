"""Summarises a cohort as a histogram, so that a page can draw it without reading every node."""

import math

import numpy as np

from preflight.analysis.stragglers.cohorts import Cohort
from preflight.analysis.stragglers.robust_statistics import Speeds, to_loss_pct
from preflight.analysis.stragglers.thresholds import Thresholds
from preflight.model.record import Record

BINS = 60
# How far the axis reaches on each side of the typical speed. Without a maximum, one absurd value
# would squeeze all the others into one bin.
MIN_AXIS_REACH = 0.01
MAX_AXIS_REACH = math.log(3)
MAX_THRESHOLDS = 4


class Threshold(Record):
    """A value beyond which a part is slow compared with its peers."""

    value: float
    parts: int  # how many are held to it


class Distribution(Record):
    """A histogram of the parts' latest values. The end bins also hold whatever is beyond them."""

    lowest: float
    highest: float
    counts: list[int]
    by_peers: list[Threshold]  # the commonest first; several if versions differ in speed
    own_margin_pct: float | None  # the margin below a baseline; None until a part has one


def build_distribution(cohort: Cohort, thresholds: Thresholds) -> Distribution:
    """Build the histogram of a cohort, on an axis that includes its thresholds."""
    parts, peers, centre = thresholds.parts, thresholds.peers, thresholds.typical_speed
    speeds = parts.speed
    by_peers = []
    if peers.is_measured:
        by_peers = _commonest_thresholds(cohort, thresholds.peer_speed - peers.margin)
    shown = [speeds.min(), speeds.max(), centre - MIN_AXIS_REACH, centre + MIN_AXIS_REACH]
    shown += [cohort.speed(threshold.value) for threshold in by_peers]
    ends = max(min(shown), centre - MAX_AXIS_REACH), min(max(shown), centre + MAX_AXIS_REACH)
    lowest, highest = sorted(map(cohort.value, ends))
    values = np.exp(speeds if cohort.better == "higher" else -speeds)
    bins = ((values - lowest) * (BINS / (highest - lowest))).clip(0, BINS - 1).astype(np.intp)
    return Distribution(
        lowest=lowest,
        highest=highest,
        counts=np.bincount(bins, minlength=BINS).tolist(),
        by_peers=by_peers,
        own_margin_pct=to_loss_pct(parts.baseline_margin) if parts.has_baseline.any() else None,
    )


def _commonest_thresholds(cohort: Cohort, speeds: Speeds) -> list[Threshold]:
    distinct, counts = np.unique(speeds, return_counts=True)
    return [
        Threshold(value=cohort.value(distinct[index]), parts=int(counts[index]))
        for index in np.argsort(-counts, kind="stable")[:MAX_THRESHOLDS]
    ]
