"""The part of a node's page that sets its benchmarks against peers, floor and its own past."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from preflight.analysis.stragglers.baselines import History
from preflight.model.comparisons import Straggler
from preflight.model.units import moment
from preflight_dashboard import speed_figures
from preflight_dashboard.speed_figures import Figure, Mark, Track
from preflight_server.features.comparisons import Standing, Work, node_results
from preflight_server.ingest.fleet import Fleet

REPORTS = 120  # a month, at the usual interval
PARTS_DRAWN = 8
PARTS_LISTED = 64
CHANGES_LISTED = 12


class Part(NamedTuple):
    component: str
    value: float
    # How much faster it is, in percent. None where there is nothing to compare it with.
    than_peers: float | None
    than_floor: float | None
    than_baseline: float | None
    straggler: Straggler | None
    is_low: bool  # beyond a threshold or the floor, and yet no straggler


class Row(NamedTuple):
    standing: Standing
    parts: list[Part]  # stragglers first, then the slowest

    @property
    def worst(self) -> Part:
        return self.parts[0]


class Change(NamedTuple):
    """A version that differs from the one at the run before."""

    time: datetime
    subject: str
    was: str
    now: str


@dataclass(frozen=True)
class Detail:
    row: Row
    parts: list[Part]
    parts_drawn: int
    runs: int
    last_run: datetime | None
    changes: list[Change]  # the newest first
    earlier_changes: int
    history: Figure | None
    among_peers: Figure | None


@dataclass(frozen=True)
class Measurements:
    rows: list[Row]
    detail: Detail | None


def measurements_of(fleet: Fleet, name: str, metric: str = "") -> Measurements:
    """`metric` is the address's choice of a cohort to chart. Failing that, it is the worst."""
    results, past = node_results(fleet, name, REPORTS)
    rows = [_row(*each) for each in results]
    if not rows:
        return Measurements([], None)
    rows.sort(key=lambda row: (row.standing.cohort.metric, row.standing.cohort.id))
    rows.sort(key=lambda row: _urgency(row.worst))
    worst = min(rows, key=lambda row: (_urgency(row.worst), row.worst.than_peers or 0))
    chosen = next((row for row in rows if row.standing.cohort.id == metric), worst)
    workload = chosen.standing.cohort.workload
    runs = [(each.time, each.works[workload]) for each in past if workload in each.works]
    return Measurements(rows, _detail(chosen, runs))


def _row(standing: Standing, history: History) -> Row:
    cohort, by_peers = standing.cohort, standing.distribution.by_peers
    slow = {each.component: each for each in standing.stragglers}
    typical = cohort.speed(standing.comparison.typical) if by_peers else None
    floor = None if cohort.floor is None else cohort.speed(cohort.floor)
    limits = [cohort.speed(each.value) for each in by_peers] + ([] if floor is None else [floor])
    parts = []
    for component in sorted(history.rows, key=lambda each: history.series(each).speed):
        series, straggler = history.series(component), slow.get(component)
        speed = series.speed
        parts.append(
            Part(
                component=component,
                value=cohort.value(speed),
                than_peers=_gain_pct(speed, typical),
                than_floor=_gain_pct(speed, floor),
                than_baseline=_gain_pct(speed, series.baseline),
                straggler=straggler,
                is_low=not straggler and any(speed < limit for limit in limits),
            )
        )
    return Row(standing, sorted(parts, key=_urgency))


def _gain_pct(speed: float, reference: float | None) -> float | None:
    return None if reference is None else round(100 * math.expm1(speed - reference), 1)


def _urgency(part: Part) -> tuple[int, float]:
    if part.straggler:
        return 0 if part.straggler.blocks else 1, -part.straggler.loss_pct
    return 2 if part.is_low else 3, 0


def _detail(row: Row, runs: Sequence[tuple[float, Work]]) -> Detail:
    drawn, changes = row.parts[:PARTS_DRAWN], _changes(runs)
    tracks = [
        Track(part.component, points, part.straggler)
        for part in drawn
        if (points := _points(runs, part.component))
    ]
    marks = [Mark(part.component, part.value, part.straggler) for part in drawn]
    labels = _labels(changes[:CHANGES_LISTED])
    has_peers = bool(row.standing.distribution.by_peers)
    return Detail(
        row=row,
        parts=row.parts[:PARTS_LISTED],
        parts_drawn=len(drawn),
        runs=len(runs),
        last_run=moment(runs[-1][0]) if runs else None,
        changes=changes[:CHANGES_LISTED],
        earlier_changes=len(changes[CHANGES_LISTED:]),
        history=speed_figures.history(row.standing, tracks, labels) if tracks else None,
        among_peers=speed_figures.histogram(row.standing, marks) if has_peers else None,
    )


def _points(runs: Sequence[tuple[float, Work]], component: str) -> list[tuple[float, float]]:
    return [(time, work.figures[component]) for time, work in runs if component in work.figures]


def _changes(runs: Sequence[tuple[float, Work]]) -> list[Change]:
    """A run that leaves a version out, as one without an inventory does, has not changed it."""
    changes, known = [], dict[str, str]()
    for time, work in runs:
        for subject, version in sorted(work.versions.items(), reverse=True):
            if known.setdefault(subject, version) != version:
                changes.append(Change(moment(time), subject, known[subject], version))
                known[subject] = version
    return changes[::-1]


def _labels(changes: Sequence[Change]) -> dict[float, str]:
    at_once = defaultdict(list)
    for change in changes:
        at_once[change.time.timestamp()].append(change)
    return {time: _label(together) for time, together in at_once.items()}


def _label(together: Sequence[Change]) -> str:
    if len(together) == 1:
        return f"{together[0].subject} {together[0].now}"
    return "new " + ", ".join(change.subject for change in together)
