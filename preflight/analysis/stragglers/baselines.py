"""What is remembered of a node's runs in one cohort: each part's last two, and its baseline."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import isnan, nan
from statistics import median, median_high
from typing import NamedTuple

import numpy as np

from preflight.analysis.stragglers.cohorts import Run
from preflight.analysis.stragglers.columns import Member, Software
from preflight.analysis.stragglers.robust_statistics import shortfall_of

BASELINE_RUNS = 3
MIN_CHANGE = shortfall_of(0.035)  # far enough under 5% that a loss of 5% is always seen
MIN_STEP = 0.01  # a smaller change of speed at an upgrade is taken for noise


class Series(NamedTuple):
    """One part's figures, as in `Run`, with NaN for none.

    Servers store them in this order, so a change needs a migration.
    """

    at: float = nan
    speed: float = nan
    at_best: float = nan
    noise: float = nan
    previous_speed: float = nan
    previous_at_best: float = nan
    # Its first runs and their median, moved by whatever version changes have done to its node.
    first: float = nan
    second: float = nan
    third: float = nan
    usual: float = nan
    version_loss: float = 0  # by which those changes have left `usual` below the baseline
    accepted_loss: float = 0  # that `rebaseline` has taken off it
    raised_at: float = nan  # when it last became faster with no change of version
    # The node's change of speed over all its version changes, and at the last of them.
    all_steps: float = 0
    last_step: float = nan

    @property
    def baseline(self) -> float | None:
        """The speed that it is held to, once it has run often enough to have one."""
        is_known = not (isnan(self.third) and isnan(self.raised_at))
        return self.usual + self.version_loss if is_known else None

    def after(self, run: Run) -> "Series":
        """Add a run. The baseline never falls, so that slow decay cannot become normal.

        It rises when two runs agree on a higher speed, as after a repair.
        """
        first: Sequence[float] = self.first, self.second, self.third
        usual, version_loss, raised_at = self.usual, self.version_loss, self.raised_at
        gain = min(run.speed, self.speed) - usual
        if gain > max(MIN_CHANGE, 2 * abs(run.speed - self.speed), 4 * run.noise):
            first, usual, raised_at = (self.speed, run.speed, nan), usual + gain, run.at
            version_loss = max(version_loss - gain, 0)
        elif isnan(self.third):
            speeds = [*(speed for speed in first if not isnan(speed)), run.speed]
            first, usual = (*speeds, nan, nan)[:BASELINE_RUNS], median_high(speeds)
        past = *first, usual, version_loss, self.accepted_loss, raised_at
        return Series._make((*run, self.speed, self.at_best, *past, *self[-2:]))

    def moved_by(self, step: float) -> "Series":
        """Expect another speed of it from now on, for the sake of a version."""
        return self._replace(
            first=self.first + step,
            second=self.second + step,
            third=self.third + step,
            usual=self.usual + step,
            version_loss=max(self.version_loss - step, 0),
        )

    def rebaselined(self) -> "Series":
        """Take the better of its last two runs for its baseline."""
        # After a sudden change the run before says nothing of the present.
        is_steady = abs(self.speed - self.previous_speed) < MIN_CHANGE
        step = (max(self.speed, self.previous_speed) if is_steady else self.speed) - self.usual
        accepted = max(self.accepted_loss - step, 0)
        return self.moved_by(step)._replace(version_loss=0, accepted_loss=accepted)

    def without_runs(self) -> "Series":
        """Forget its last two runs, and keep its baseline."""
        return Series._make((self.at, *Series()[1:6], *self[6:]))


class Removed(NamedTuple):
    """A part's figures, apart from the node that it was in."""

    series: Series
    software: Software


@dataclass
class History:
    """One node's parts in one cohort, by component."""

    software: Software = field(default_factory=Software)
    rows: dict[str, Sequence[float]] = field(default_factory=dict)  # the time of its run first
    serials: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, member: Member) -> "History":
        rows = dict(zip(member.components, member.numbers.tolist(), strict=True))
        serials = zip(member.components, member.serials, strict=False)
        return cls(member.software, rows, {part: serial for part, serial in serials if serial})

    def as_member(self, node: str) -> Member:
        serials = tuple(map(self.serials.get, self.rows)) if self.serials else ()
        numbers = np.array(list(self.rows.values()))
        return Member(node, tuple(self.rows), self.software, numbers, serials)

    def series(self, component: str) -> Series:
        row = self.rows[component]
        return row if isinstance(row, Series) else Series._make(row)

    def new_among(self, serials: Mapping[str, str | None]) -> list[str]:
        """List the components that are new or replaced. An unreadable serial is no replacement."""
        return [
            component
            for component, serial in serials.items()
            if component not in self.rows
            or (serial and self.serials.get(component, serial) != serial)
        ]

    def only(self, component: str) -> "History":
        serials = {component: self.serials[component]} if component in self.serials else {}
        return History(self.software, {component: self.rows[component]}, serials)

    def remove(self, components: Iterable[str]) -> None:
        for component in components:
            self.rows.pop(component, None)
            self.serials.pop(component, None)

    def add(
        self,
        runs: Mapping[str, Run],
        versions: Mapping[str, str],
        serials: Mapping[str, str | None] | None = None,
        known: Mapping[str, Removed] | None = None,
    ) -> None:
        """Add a run of the node. `known` has the past of any new component that has one."""
        serials = serials or dict.fromkeys(runs)
        if new := self.new_among(serials):
            self._fit(new, known or {})
        self.serials |= {component: serial for component, serial in serials.items() if serial}
        self._follow_versions(runs, versions)
        for component, run in runs.items():
            self.rows[component] = self.series(component).after(run)

    def rebaseline(self) -> None:
        self.rows = {component: self.series(component).rebaselined() for component in self.rows}
        self.software = replace(self.software, slowed={})

    def _fit(self, components: Collection[str], known: Mapping[str, Removed]) -> None:
        """Start the series of new parts, which share what versions have done to the node."""
        if self.rows:
            node = self.series(next(iter(self.rows)))
        else:
            node, self.software = next(iter(known.values()), (Series(), self.software))
        self.remove(components)
        for component in components:
            series, software = known.get(component, (Series(), self.software))
            if software.now != self.software.now:
                series = series.moved_by(node.all_steps - series.all_steps)
            self.rows[component] = series._replace(
                all_steps=node.all_steps, last_step=node.last_step
            )

    def _follow_versions(self, runs: Mapping[str, Run], versions: Mapping[str, str]) -> None:
        """Note what a change of versions did to the node's speed, which is its median part's."""
        was, node = self.software, self.series(next(iter(runs)))
        # A version that could not be read, or only now can, has not changed.
        changed = {name: new for name, new in versions.items() if was.now.get(name, new) != new}
        if changed or not versions.keys() <= was.now.keys():
            self.software = replace(was, now={**was.now, **versions})
        if changed:
            step = self._step_to(runs)
            self.software = replace(self.software, before=was.now)
            self._move(0 if isnan(step) else step, step, changed)
        elif node.last_step < 0 and (regained := self._step_to(runs)) > 0:
            # What comes back by itself was not the version's doing.
            regained = min(regained, -node.last_step)
            self._move(regained, node.last_step + regained, {})

    def _step_to(self, runs: Mapping[str, Run]) -> float:
        """Measure how far these runs are from both the last run and the usual speed.

        So a loss that was there before does not count, and neither does its end.
        """
        steps = []
        for component, run in runs.items():
            series = self.series(component)
            if not isnan(series.usual):
                last = series.usual if isnan(series.speed) else series.speed
                low, high = min(last, series.usual), max(last, series.usual)
                steps.append(run.speed - min(max(run.speed, low), high))
        step = median(steps) if steps else nan
        return 0 if abs(step) < MIN_STEP else step

    def _move(self, step: float, last_step: float, changed: Mapping[str, str]) -> None:
        for component in self.rows:
            series = self.series(component).moved_by(step)
            self.rows[component] = series._replace(
                all_steps=series.all_steps + step,
                last_step=last_step,
                at_best=series.at_best + max(step, 0),  # its last run is not slow in hindsight
            )
        if step:
            software = self.software
            is_slower = any(self.series(each).version_loss >= MIN_STEP for each in self.rows)
            slowed = {**software.slowed, **(changed if step < 0 else {})} if is_slower else {}
            changed_speed = {**software.changed_speed, **changed}
            self.software = replace(software, changed_speed=changed_speed, slowed=slowed)
