"""A cohort's runs as columns, and how they compare with each part's own past."""

import math
from functools import cached_property

import numpy as np

from preflight.analysis.baselines import BASELINE_RUNS, MIN_CHANGE, Series
from preflight.analysis.columns import Column, Flags, Parts
from preflight.analysis.robust import MAX_LOSS, Speeds, cautious_sigma, shortfall_of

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
