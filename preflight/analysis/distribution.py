"""A judged cohort in a few numbers, from which it can be drawn without reading its members."""

import math

import numpy as np

from preflight.analysis.limits import Limits
from preflight.analysis.robust import Speeds, loss_pct
from preflight.analysis.series import Cohort
from preflight.model import Record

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
