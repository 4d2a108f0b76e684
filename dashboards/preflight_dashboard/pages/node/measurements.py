"""The section of a node's page that compares its benchmarks with peers, floors and baselines."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from preflight.analysis.stragglers.baselines import History
from preflight.analysis.stragglers.cohorts import Cohort
from preflight.model.comparisons import Slowdown, Straggler, UncountedResult, measures_time
from preflight.model.units import to_datetime
from preflight_dashboard import charts
from preflight_dashboard.charts import Figure, Mark, PartSeries
from preflight_server.features import comparisons
from preflight_server.features.comparisons import CohortResult, PastRun
from preflight_server.http.auth import FleetDep

MAX_PARTS_CHARTED = 8
MAX_PARTS_LISTED = 64
MAX_CHANGES_LISTED = 12
MAX_UNCOUNTED_LISTED = 60


class PartResult(NamedTuple):
    """One part's latest result in one benchmark."""

    component: str
    value: float
    lead: float  # over the typical peer, as a difference of speeds
    # How the part differs from each reference, in words. None if there is no such reference.
    vs_peers: str | None
    vs_floor: str | None
    vs_baseline: str | None
    straggler: Straggler | None
    is_low: bool  # past a threshold or the floor, but not counted as a straggler


class BenchmarkRow(NamedTuple):
    """The node's results in one cohort."""

    result: CohortResult
    parts: list[PartResult]  # stragglers first, then the slowest

    @property
    def worst(self) -> PartResult:
        return self.parts[0]


class VersionChange(NamedTuple):
    """A version that differs from the one in the previous run."""

    time: datetime
    subject: str
    old: str
    new: str


class BenchmarkDetail(NamedTuple):
    """The charts and tables for the selected benchmark."""

    row: BenchmarkRow
    parts: list[PartResult]
    parts_charted: int
    runs: int
    unlike_runs: int  # those left out of the chart, as of other hardware
    last_run: datetime | None
    changes: list[VersionChange]  # the newest first
    earlier_changes: int
    history: Figure | None
    among_peers: Figure | None


class UncountedRuns(NamedTuple):
    """The runs that are not counted, and a chart of those of one cohort."""

    listed: list[tuple[str, UncountedResult]]  # each with its cohort's id, the newest first
    earlier: int
    cohort: Cohort
    history: Figure


class Measurements(NamedTuple):
    """A row for each of the node's benchmarks, the detail of one, and the uncounted runs."""

    rows: list[BenchmarkRow]
    detail: BenchmarkDetail | None
    uncounted: UncountedRuns | None


def load_measurements(fleet: FleetDep, name: str, metric: str = "") -> Measurements:
    """Return a node's benchmarks, with charts for the cohort `metric` or else for the worst one."""
    rows = [_benchmark_row(*entry) for entry in comparisons.load_node_results(fleet, name)]
    runs = comparisons.load_past_runs(fleet, name)
    uncounted = _uncounted_runs([run for run in runs if run.uncounted], metric)
    if not rows:
        return Measurements([], None, uncounted)
    rows.sort(key=lambda row: (row.result.cohort.metric, row.result.cohort.id))
    rows.sort(key=lambda row: _part_order(row.worst))
    worst = min(rows, key=lambda row: (_part_order(row.worst), round(row.worst.lead, 3)))
    chosen = next((row for row in rows if row.result.cohort.id == metric), worst)
    workload = chosen.result.cohort.workload
    counted = [run for run in runs if not run.uncounted and run.work.cohort.workload == workload]
    return Measurements(rows, _benchmark_detail(chosen, counted), uncounted)


def _uncounted_runs(runs: Sequence[PastRun], chosen: str) -> UncountedRuns | None:
    if not runs:
        return None
    newest_first = sorted(runs, key=lambda run: -run.time)
    latest = min(newest_first, key=lambda run: run.work.cohort.id != chosen).work
    alike = [run for run in runs if run.work.cohort.id == latest.cohort.id]
    slowest = sorted(latest.medians, key=lambda part: latest.cohort.speed(latest.medians[part]))
    series = [
        PartSeries(part, _points(_runs_of_part(alike, part), part), None)
        for part in slowest[:MAX_PARTS_CHARTED]
    ]
    listed = newest_first[:MAX_UNCOUNTED_LISTED]
    return UncountedRuns(
        listed=[(run.work.cohort.id, run.as_uncounted()) for run in listed],
        earlier=len(runs) - len(listed),
        cohort=latest.cohort,
        history=charts.history(latest.cohort.unit, series, {}),
    )


def _benchmark_row(result: CohortResult, history: History) -> BenchmarkRow:
    cohort, by_peers = result.cohort, result.distribution.by_peers
    slow = {straggler.component: straggler for straggler in result.stragglers}
    typical = cohort.speed(result.comparison.typical) if by_peers else None
    floor = None if cohort.floor is None else cohort.speed(cohort.floor)
    limits = [cohort.speed(threshold.value) for threshold in by_peers]
    if floor is not None:
        limits.append(floor)
    parts = []
    for component in sorted(history.rows, key=lambda name: history.series(name).speed):
        series, straggler = history.series(component), slow.get(component)
        speed = series.speed
        parts.append(
            PartResult(
                component=component,
                value=cohort.value(speed),
                lead=0 if typical is None else speed - typical,
                vs_peers=_describe_difference(cohort, speed, typical),
                vs_floor=_describe_difference(cohort, speed, floor),
                vs_baseline=_describe_difference(cohort, speed, series.baseline),
                straggler=straggler,
                is_low=not straggler and any(speed < limit for limit in limits),
            )
        )
    return BenchmarkRow(result, sorted(parts, key=_part_order))


def _describe_difference(cohort: Cohort, speed: float, reference: float | None) -> str | None:
    """Say how a speed differs from a reference: `+1.2%` for a rate, `3.0% longer` for a time."""
    if reference is None or not (expected := cohort.value(reference)):
        return None
    value = cohort.value(speed)
    if not (change := round(100 * (value / expected - 1), 1)):
        return "0.0%"
    if cohort.better == "higher":
        return f"{change:+,.1f}%".replace("-", "\N{MINUS SIGN}")
    if change >= 10:
        return Slowdown.of(cohort.metric, cohort.unit, value, expected, 0).amount
    is_time = measures_time(cohort.metric, cohort.unit)
    less, more = ("shorter", "longer") if is_time else ("lower", "higher")
    return f"{abs(change):.1f}% {more if change > 0 else less}"


def _part_order(part: PartResult) -> tuple[int, float]:
    if part.straggler:
        return 0 if part.straggler.blocks else 1, -part.straggler.loss_pct
    return 2 if part.is_low else 3, 0


def _benchmark_detail(row: BenchmarkRow, all_runs: Sequence[PastRun]) -> BenchmarkDetail:
    cohort, charted = row.result.cohort, row.parts[:MAX_PARTS_CHARTED]
    candidates = [run for run in all_runs if run.work.cohort.simulated == cohort.simulated]
    by_part = {part: _runs_of_part(candidates, part.component) for part in charted}
    series_by_part = [
        PartSeries(part.component, _points(runs, part.component), part.straggler)
        for part, runs in by_part.items()
        if runs
    ]
    in_chart = {id(run) for runs in by_part.values() for run in runs}
    runs = [run for run in candidates if id(run) in in_chart]
    changes = _version_changes(runs)
    marks = [Mark(part.component, part.value, part.straggler) for part in charted]
    labels = _change_labels(changes[:MAX_CHANGES_LISTED])
    history = charts.history(cohort.unit, series_by_part, labels, row.result) if runs else None
    has_peers = bool(row.result.distribution.by_peers)
    return BenchmarkDetail(
        row=row,
        parts=row.parts[:MAX_PARTS_LISTED],
        parts_charted=len(charted),
        runs=len(runs),
        unlike_runs=len(all_runs) - len(runs),
        last_run=to_datetime(runs[-1].time) if runs else None,
        changes=changes[:MAX_CHANGES_LISTED],
        earlier_changes=len(changes[MAX_CHANGES_LISTED:]),
        history=history,
        among_peers=charts.histogram(row.result, marks) if has_peers else None,
    )


def _runs_of_part(runs: Sequence[PastRun], component: str) -> list[PastRun]:
    """Return the runs of the part that was last at this address, but none of an earlier one.

    A part is told by its cohort and its serial number. Runs that lack them are kept.
    """
    measured = [(run, run.work.parts[component]) for run in runs if component in run.work.parts]
    cohort = next((part.cohort for _, part in reversed(measured) if part.cohort), None)
    serial = next((part.serial for _, part in reversed(measured) if part.serial), None)
    return [
        run
        for run, part in measured
        if part.cohort in (None, cohort) and part.serial in (None, serial)
    ]


def _points(runs: Sequence[PastRun], component: str) -> list[tuple[float, float]]:
    return [(run.time, run.work.medians[component]) for run in runs]


def _version_changes(runs: Sequence[PastRun]) -> list[VersionChange]:
    """Return the changes of version, newest first. Omitting a version does not change it."""
    changes, known = [], dict[str, str]()
    for run in runs:
        for subject, version in sorted(run.work.versions.items(), reverse=True):
            if (old := known.setdefault(subject, version)) != version:
                changes.append(VersionChange(to_datetime(run.time), subject, old, version))
                known[subject] = version
    return changes[::-1]


def _change_labels(changes: Sequence[VersionChange]) -> dict[float, str]:
    by_time = defaultdict(list)
    for change in changes:
        by_time[change.time.timestamp()].append(change)
    return {time: _change_label(group) for time, group in by_time.items()}


def _change_label(group: Sequence[VersionChange]) -> str:
    if len(group) == 1:
        return f"{group[0].subject} {group[0].new}"
    return "new " + ", ".join(change.subject for change in group)
