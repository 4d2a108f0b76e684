"""Gives each node one relative speed: how far its worst benchmark falls short of its peers'."""

import math
from collections.abc import Collection, Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from preflight.analysis.node_selection import STRAGGLER_PENALTY
from preflight.analysis.stragglers.baselines import Series
from preflight.analysis.stragglers.cohorts import Cohort
from preflight.analysis.stragglers.columns import CohortTable
from preflight.analysis.stragglers.robust_statistics import Indices

AT, SPEED, NOISE, PREVIOUS = map(Series._fields.index, ("at", "speed", "noise", "previous_speed"))
BUSBW = "allreduce.busbw", "GB/s"
NOISE_Z_SCORE = 3
MEAN_DIFFERENCE_TO_SIGMA = math.sqrt(math.pi) / 2  # for the difference of two normal values


class RelativeSpeed(NamedTuple):
    """A node's speed relative to its peers, and when it was measured. NaN stands for unknown."""

    ran_at: float
    is_compared: bool  # it has peers in some benchmark
    shortfall: float  # as a share of the typical speed, and negative if it is ahead everywhere
    loss: float  # its largest shortfall beyond noise, plus a penalty if it is a straggler
    metric: str  # the one with the largest shortfall
    busbw: float  # GB/s
    busbw_at: float
    typical_busbw: float


NEVER_RAN = RelativeSpeed(math.nan, False, math.nan, math.nan, "", math.nan, math.nan, math.nan)


def summarise_series(rows: Collection[Sequence[float]]) -> tuple[float, float, float]:
    """Summarise one node's `Series` in a cohort: its latest time, slowest speed and noise."""
    differences = [abs(row[SPEED] - row[PREVIOUS]) for row in rows if not math.isnan(row[PREVIOUS])]
    noise_within_runs = fmean([row[NOISE] for row in rows])
    noise_between_runs = MEAN_DIFFERENCE_TO_SIGMA * fmean(differences or [0])
    noise = max(noise_within_runs, noise_between_runs)
    return max(row[AT] for row in rows), min(row[SPEED] for row in rows), noise


def compute_relative_speeds(
    summaries: Iterable[tuple[Cohort, CohortTable]],
) -> dict[str, RelativeSpeed]:
    """Return each node's relative speed, from tables that hold one summary for each node.

    Of several cohorts with the same metric, only the one in which a node ran last counts for it.
    """
    tables = [(cohort, table) for cohort, table in summaries if table.nodes]
    names, table_indices = _index_nodes([table for _, table in tables])
    ran_at, shortfall, loss, busbw, busbw_at, typical_busbw = np.full((6, len(names)), np.nan)
    worst_metric = np.full(len(names), "", object)
    for metric in sorted({cohort.metric for cohort, _ in tables}):
        metric_ran_at, metric_shortfall, metric_loss = np.full((3, len(names)), np.nan)
        for cohort, table in (pair for pair in tables if pair[0].metric == metric):
            indices, (at, speed, noise) = table_indices[table], table.columns
            typical = np.quantile(speed, 0.5, method="higher")
            is_latest = ~(metric_ran_at[indices] > at)  # also true where it is still NaN
            indices, at, speed = indices[is_latest], at[is_latest], speed[is_latest]
            gap = speed - typical if len(table.nodes) > 1 else np.full(len(speed), np.nan)
            metric_ran_at[indices], metric_shortfall[indices] = at, -np.expm1(gap)
            metric_loss[indices] = np.maximum(-np.expm1(gap + NOISE_Z_SCORE * np.median(noise)), 0)
            if (metric, cohort.unit) == BUSBW and cohort.better == "higher":
                busbw[indices], busbw_at[indices] = np.exp(speed), at
                typical_busbw[indices] = math.exp(typical)
        is_worst_so_far = ~np.isnan(metric_shortfall) & ~(metric_shortfall <= shortfall)
        worst_metric[is_worst_so_far] = metric
        ran_at, shortfall = np.fmax(ran_at, metric_ran_at), np.fmax(shortfall, metric_shortfall)
        loss = np.fmax(loss, metric_loss)
    busbw = busbw.round(9)  # a logarithm and back can leave 300 a hair under 300
    is_compared = ~np.isnan(loss)
    columns = ran_at, is_compared, shortfall, loss, worst_metric, busbw, busbw_at, typical_busbw
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return dict(zip(names, map(RelativeSpeed._make, rows), strict=True))


def penalise_stragglers(
    speeds: dict[str, RelativeSpeed], stragglers: Collection[str]
) -> dict[str, RelativeSpeed]:
    """Add a penalty to the loss of each straggler, so that node selection takes it last."""
    result = dict(speeds)
    for name in speeds.keys() & stragglers:
        result[name] = speeds[name]._replace(loss=STRAGGLER_PENALTY + speeds[name].loss)
    return result


def _index_nodes(tables: Iterable[CohortTable]) -> tuple[list[str], dict[CohortTable, Indices]]:
    """Return the nodes of all tables, and the indices of each table's nodes among them.

    Most tables list the same nodes, and then share one array.
    """
    name_indices, table_indices = dict[str, int](), dict[CohortTable, Indices]()
    previous = CohortTable()
    for table in tables:
        if table.nodes == previous.nodes:
            table_indices[table] = table_indices[previous]
        else:
            indices = [name_indices.setdefault(name, len(name_indices)) for name in table.nodes]
            table_indices[table], previous = np.array(indices, np.intp), table
    return list(name_indices), table_indices
