"""The section of a node's page that compares its benchmarks with peers, floors and baselines."""

import math
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from preflight.analysis.stragglers.baselines import History
from preflight.model.comparisons import Straggler
from preflight.model.units import to_datetime
from preflight_dashboard import charts
from preflight_dashboard.charts import Figure, Mark, PartSeries
from preflight_server.features import comparisons
from preflight_server.features.comparisons import CohortResult, PastRun
from preflight_server.http.auth import FleetDep

MAX_REPORTS = 120  # a month of benchmarks at the default interval
MAX_PARTS_CHARTED = 8
MAX_PARTS_LISTED = 64
MAX_CHANGES_LISTED = 12


class PartResult(NamedTuple):
    """One part's latest result in one benchmark."""

    component: str
    value: float
    # How much faster the part is than each reference. None if there is no such reference.
    vs_peers_pct: float | None
    vs_floor_pct: float | None
    vs_baseline_pct: float | None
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
    last_run: datetime | None
    changes: list[VersionChange]  # the newest first
    earlier_changes: int
    history: Figure | None
    among_peers: Figure | None


class Measurements(NamedTuple):
    """A row for each of the node's benchmarks, and the detail of one."""

    rows: list[BenchmarkRow]
    detail: BenchmarkDetail | None


def load_measurements(fleet: FleetDep, name: str, metric: str = "") -> Measurements:
    """Return a node's benchmarks, with charts for the cohort `metric` or else for the worst one."""
    rows = [_benchmark_row(*entry) for entry in comparisons.load_node_results(fleet, name)]
    if not rows:
        return Measurements([], None)
    rows.sort(key=lambda row: (row.result.cohort.metric, row.result.cohort.id))
    rows.sort(key=lambda row: _part_order(row.worst))
    worst = min(rows, key=lambda row: (_part_order(row.worst), row.worst.vs_peers_pct or 0))
    chosen = next((row for row in rows if row.result.cohort.id == metric), worst)
    runs = comparisons.load_past_runs(fleet, name, chosen.result, MAX_REPORTS)
    return Measurements(rows, _benchmark_detail(chosen, runs))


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
                vs_peers_pct=_gain_pct(speed, typical),
                vs_floor_pct=_gain_pct(speed, floor),
                vs_baseline_pct=_gain_pct(speed, series.baseline),
                straggler=straggler,
                is_low=not straggler and any(speed < limit for limit in limits),
            )
        )
    return BenchmarkRow(result, sorted(parts, key=_part_order))


def _gain_pct(speed: float, reference: float | None) -> float | None:
    """Return how much faster a speed is than a reference, in percent. Both are logarithms."""
    return None if reference is None else round(100 * math.expm1(speed - reference), 1)


def _part_order(part: PartResult) -> tuple[int, float]:
    if part.straggler:
        return 0 if part.straggler.blocks else 1, -part.straggler.loss_pct
    return 2 if part.is_low else 3, 0


def _benchmark_detail(row: BenchmarkRow, runs: Sequence[PastRun]) -> BenchmarkDetail:
    charted, changes = row.parts[:MAX_PARTS_CHARTED], _version_changes(runs)
    series_by_part = [
        PartSeries(part.component, points, part.straggler)
        for part in charted
        if (points := _points(runs, part.component))
    ]
    marks = [Mark(part.component, part.value, part.straggler) for part in charted]
    labels = _change_labels(changes[:MAX_CHANGES_LISTED])
    has_peers = bool(row.result.distribution.by_peers)
    return BenchmarkDetail(
        row=row,
        parts=row.parts[:MAX_PARTS_LISTED],
        parts_charted=len(charted),
        runs=len(runs),
        last_run=to_datetime(runs[-1].time) if runs else None,
        changes=changes[:MAX_CHANGES_LISTED],
        earlier_changes=len(changes[MAX_CHANGES_LISTED:]),
        history=charts.history(row.result, series_by_part, labels) if series_by_part else None,
        among_peers=charts.histogram(row.result, marks) if has_peers else None,
    )


def _points(runs: Sequence[PastRun], component: str) -> list[tuple[float, float]]:
    return [(run.time, run.values[component]) for run in runs if component in run.values]


def _version_changes(runs: Sequence[PastRun]) -> list[VersionChange]:
    """Return the changes of version, newest first. Omitting a version does not change it."""
    changes, known = [], dict[str, str]()
    for run in runs:
        for subject, version in sorted(run.versions.items(), reverse=True):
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
