"""Keeps each part's history in a cohort: its last two runs and its baseline.

A part has two reference speeds. Its *usual* speed is what it should reach with its node's present
software, so it moves with every change of version that changes the node's speed. Its *baseline*
does not follow those changes down:

    baseline = usual + version_loss

Only an operator lowers a baseline, so that slow decay cannot become normal.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import isnan, nan, sqrt
from statistics import median, median_high
from typing import NamedTuple

import numpy as np

from preflight.analysis.stragglers.cohort_arrays import Column, Member, Parts, Software
from preflight.analysis.stragglers.cohorts import RunSummary
from preflight.analysis.stragglers.robust_statistics import (
    HUGE_LOSS,
    Flags,
    Speeds,
    pooled_sigma,
    to_shortfall,
)

BASELINE_RUNS = 3
MIN_CHANGE = to_shortfall(0.035)  # far enough under 5% that a loss of 5% is always seen
MIN_STEP = 0.01  # a smaller change of speed at an upgrade is taken for noise

BASELINE_Z_SCORE = 4  # lower than against peers, since it only degrades a part
PRIOR_RUN_SIGMA = 0.004  # the spread between one part's runs, until enough parts have shown it
MEDIAN_RANGE_OF_THREE = 1.588  # of three normal values, in standard deviations
MEDIAN_VARIANCE_FACTOR = 1.35  # the variance of a median of three values, over that of their mean


class Series(NamedTuple):
    """One part's history in one cohort. NaN stands for what is not known yet.

    A *step* is the change in a node's speed that came with a change of version. Servers store the
    fields in this order, so a change needs a migration.
    """

    # The latest run, as in `RunSummary`, and the run before it.
    at: float = nan
    speed: float = nan
    at_best: float = nan
    noise: float = nan
    previous_speed: float = nan
    previous_at_best: float = nan
    # The speeds of the first three runs and their median, each shifted by the steps since.
    first: float = nan
    second: float = nan
    third: float = nan
    usual: float = nan
    version_loss: float = 0  # how far the steps have left `usual` below the baseline
    accepted_loss: float = 0  # how far `preflight rebaseline` has lowered `usual`
    raised_at: float = nan  # when the part last became faster with no change of version
    all_steps: float = 0  # the sum of its node's steps
    last_step: float = nan

    @property
    def baseline(self) -> float | None:
        """The speed that the part is held to, or None until it has run often enough."""
        is_known = not (isnan(self.third) and isnan(self.raised_at))
        return self.usual + self.version_loss if is_known else None

    def with_run(self, run: RunSummary) -> "Series":
        """Return the series with one more run.

        The first three runs set the usual speed. Later runs never lower it. They raise it when two
        in a row agree on a clearly higher speed, as after a repair.
        """
        first_runs: Sequence[float] = self.first, self.second, self.third
        usual, version_loss, raised_at = self.usual, self.version_loss, self.raised_at
        gain = min(run.speed, self.speed) - usual
        disagreement = abs(run.speed - self.speed)
        if gain > max(MIN_CHANGE, 2 * disagreement, 4 * run.noise):
            first_runs = self.speed, run.speed, nan
            usual += gain
            version_loss = max(version_loss - gain, 0)
            raised_at = run.at
        elif isnan(self.third):
            speeds = [*(speed for speed in first_runs if not isnan(speed)), run.speed]
            first_runs = (*speeds, nan, nan)[:BASELINE_RUNS]
            usual = median_high(speeds)
        # By position, since `_replace` is slower and this runs for every part of every report.
        previous_run = self.speed, self.at_best
        reference = *first_runs, usual, version_loss, self.accepted_loss, raised_at
        return Series._make((*run, *previous_run, *reference, self.all_steps, self.last_step))

    def shifted(self, step: float) -> "Series":
        """Return the series with its usual speed moved by `step`. The baseline does not fall."""
        if isnan(self.usual):  # a part that has not yet run has lost nothing to a version
            return self
        return self._replace(
            first=self.first + step,
            second=self.second + step,
            third=self.third + step,
            usual=self.usual + step,
            version_loss=max(self.version_loss - step, 0),
        )

    def rebaselined(self) -> "Series":
        """Return the series with the better of its last two runs as its baseline."""
        # After a sudden change, the earlier run says nothing about the present.
        is_steady = abs(self.speed - self.previous_speed) < MIN_CHANGE
        present_speed = max(self.speed, self.previous_speed) if is_steady else self.speed
        change = present_speed - self.usual
        accepted_loss = max(self.accepted_loss - change, 0)
        return self.shifted(change)._replace(version_loss=0, accepted_loss=accepted_loss)

    def without_runs(self) -> "Series":
        """Return the series with its baseline, but without the speeds of its last two runs."""
        return self._replace(
            speed=nan, at_best=nan, noise=nan, previous_speed=nan, previous_at_best=nan
        )


class RemovedPart(NamedTuple):
    """The history of a part that was taken out of a node, and the software that the node ran."""

    series: Series
    software: Software


@dataclass
class History:
    """The histories of one node's parts in one cohort, by component."""

    software: Software = field(default_factory=Software)
    # A `Series` for each part, or a row of checksums. Either begins with the time of the run.
    rows: dict[str, Sequence[float]] = field(default_factory=dict)
    serials: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_member(cls, member: Member) -> "History":
        """Convert a node's arrays to a history that can be updated."""
        rows = dict(zip(member.components, member.numbers.tolist(), strict=True))
        serials = zip(member.components, member.serials, strict=False)
        return cls(member.software, rows, {part: serial for part, serial in serials if serial})

    def as_member(self, node: str) -> Member:
        """Convert the history to arrays, for storage or analysis."""
        serials = tuple(map(self.serials.get, self.rows)) if self.serials else ()
        numbers = np.array(list(self.rows.values()))
        return Member(node, tuple(self.rows), self.software, numbers, serials)

    def series(self, component: str) -> Series:
        """Return one part's history."""
        row = self.rows[component]
        return row if isinstance(row, Series) else Series._make(row)

    def new_components(self, serials: Mapping[str, str | None]) -> list[str]:
        """List the components that are new or replaced. An unreadable serial is no replacement."""
        return [
            component
            for component, serial in serials.items()
            if component not in self.rows
            or (serial and self.serials.get(component, serial) != serial)
        ]

    def only(self, component: str) -> "History":
        """Return a history that holds just this component."""
        serials = {component: self.serials[component]} if component in self.serials else {}
        return History(self.software, {component: self.rows[component]}, serials)

    def remove(self, components: Iterable[str]) -> None:
        """Forget these components."""
        for component in components:
            self.rows.pop(component, None)
            self.serials.pop(component, None)

    def add(
        self,
        runs: Mapping[str, RunSummary],
        versions: Mapping[str, str],
        serials: Mapping[str, str | None] | None = None,
        earlier: Mapping[str, RemovedPart] | None = None,
    ) -> None:
        """Record one benchmark of the node, given as a run for each component.

        `earlier` holds the history that a newly installed part brings with it, if it has one.
        """
        serials = serials or dict.fromkeys(runs)
        if new_components := self.new_components(serials):
            self._install(new_components, earlier or {})
        self.serials |= {component: serial for component, serial in serials.items() if serial}
        self._track_versions(runs, versions)
        for component, run in runs.items():
            self.rows[component] = self.series(component).with_run(run)

    def rebaseline(self) -> None:
        """Accept each part's present speed as its baseline."""
        self.rows = {component: self.series(component).rebaselined() for component in self.rows}
        self.software = replace(self.software, slowed={})

    def _install(self, components: Collection[str], earlier: Mapping[str, RemovedPart]) -> None:
        """Start the series of new parts, which take on the steps that their node has made."""
        # Every series holds its node's steps, so any one of them will do.
        if self.rows:
            sibling = self.series(next(iter(self.rows)))
        else:
            sibling, self.software = next(iter(earlier.values()), (Series(), self.software))
        self.remove(components)
        for component in components:
            series, its_software = earlier.get(component, (Series(), self.software))
            if its_software.now != self.software.now:
                series = series.shifted(sibling.all_steps - series.all_steps)
            self.rows[component] = series._replace(
                all_steps=sibling.all_steps, last_step=sibling.last_step
            )

    def _track_versions(self, runs: Mapping[str, RunSummary], versions: Mapping[str, str]) -> None:
        """Record the node's versions and, if they have changed, the step that came with them."""
        old_versions = self.software.now
        last_step = self.series(next(iter(runs))).last_step
        # A version that could not be read, or only now can, has not changed.
        changed = {name: v for name, v in versions.items() if old_versions.get(name, v) != v}
        if changed or not versions.keys() <= old_versions.keys():
            self.software = replace(self.software, now={**old_versions, **versions})
        if changed:
            step = self._measure_step(runs)
            self.software = replace(self.software, before=old_versions)
            self._apply_step(0 if isnan(step) else step, step, changed)
        elif last_step < 0 and (regained := self._measure_step(runs)) > 0:
            # Speed that comes back by itself was not lost to the version.
            regained = min(regained, -last_step)
            self._apply_step(regained, last_step + regained, {}, self._not_regaining(runs))

    def _measure_step(self, runs: Mapping[str, RunSummary]) -> float:
        """Return the median change of speed over the node's parts, or NaN if none has run before.

        A part has changed only as far as its run lies outside the range between its last speed and
        its usual one. So neither an earlier loss nor the end of one is put down to a version.
        """
        changes = []
        for component, run in runs.items():
            series = self.series(component)
            if not isnan(series.usual):
                last_speed = series.usual if isnan(series.speed) else series.speed
                low, high = min(last_speed, series.usual), max(last_speed, series.usual)
                nearest_in_range = min(max(run.speed, low), high)
                changes.append(run.speed - nearest_in_range)
        step = median(changes) if changes else nan
        return 0 if abs(step) < MIN_STEP else step

    def _not_regaining(self, runs: Mapping[str, RunSummary]) -> set[str]:
        """Return the parts that neither lost speed to a version nor have now become faster."""
        return {
            component
            for component, run in runs.items()
            if not (series := self.series(component)).version_loss
            and run.speed < series.usual + MIN_STEP
        }

    def _apply_step(
        self, step: float, last_step: float, changed: Mapping[str, str], skip: Collection[str] = ()
    ) -> None:
        """Shift every part's usual speed by `step`, and record which versions it came with."""
        for component in self.rows:
            shift = 0 if component in skip else step
            series = self.series(component).shifted(shift)
            self.rows[component] = series._replace(
                all_steps=series.all_steps + step,
                last_step=last_step,
                at_best=series.at_best + max(shift, 0),  # a gain must not make the last run slow
            )
        if not step:
            return
        slowed: dict[str, str] = {}
        if any(self.series(component).version_loss >= MIN_STEP for component in self.rows):
            slowed = {**self.software.slowed, **(changed if step < 0 else {})}
        changed_speed = {**self.software.changed_speed, **changed}
        self.software = replace(self.software, changed_speed=changed_speed, slowed=slowed)


def _column(name: str) -> Column:
    return Column(Series._fields.index(name))


class SeriesColumns(Parts):
    """The fields of `Series` as arrays, with an entry for every part of a cohort."""

    at, speed, at_best, noise = map(_column, ("at", "speed", "at_best", "noise"))
    previous_speed, previous_at_best = _column("previous_speed"), _column("previous_at_best")
    first, second, third, usual = map(_column, ("first", "second", "third", "usual"))
    version_loss, accepted_loss = _column("version_loss"), _column("accepted_loss")
    raised_at, all_steps, last_step = map(_column, ("raised_at", "all_steps", "last_step"))

    @cached_property
    def has_baseline(self) -> Flags:
        """Whether each part has run often enough to be held to its baseline."""
        is_known: Flags = ~(np.isnan(self.third) & np.isnan(self.raised_at))
        return is_known

    @cached_property
    def baseline(self) -> Speeds:
        """Each part's baseline, which is provisional where `has_baseline` is false."""
        return self.usual + self.version_loss

    @cached_property
    def typical_noise(self) -> float:
        """The median standard error of the latest runs."""
        return self.median(self.noise)

    @cached_property
    def baseline_margin(self) -> float:
        """How far below its baseline a part may run. Three runs are few, so parts pool theirs."""
        first_runs = self.first, self.second, self.third
        has_three_runs = ~np.isnan(self.third)
        ranges = np.max(first_runs, axis=0) - np.min(first_runs, axis=0)
        sigma = self.median(ranges, has_three_runs) / MEDIAN_RANGE_OF_THREE
        sample_size = 2 * int(np.count_nonzero(has_three_runs))  # two degrees of freedom each
        sigma = pooled_sigma(np.fmax(sigma, self.typical_noise), sample_size, PRIOR_RUN_SIGMA)
        # The baseline has an error of its own, which adds to the run's.
        margin = BASELINE_Z_SCORE * sigma * sqrt(1 + MEDIAN_VARIANCE_FACTOR / BASELINE_RUNS)
        return min(max(margin, MIN_CHANGE), HUGE_LOSS)
