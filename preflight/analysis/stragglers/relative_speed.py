"""One figure for each node's speed: how far its worst benchmark falls short of its peers'."""

import math
from collections.abc import Collection, Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from preflight.analysis.node_selection import LAST
from preflight.analysis.stragglers.cohorts import Cohort
from preflight.analysis.stragglers.columns import Table
from preflight.analysis.stragglers.robust_statistics import Places

BUSBW = "allreduce.busbw", "GB/s"
NOISE_SIGMAS = 3
MEAN_STEP_TO_SIGMA = math.sqrt(math.pi) / 2


class Pace(NamedTuple):
    """Times are those of the runs. What is not known is NaN."""

    ran_at: float
    is_compared: bool  # with peers, in any benchmark
    shortfall: float  # as a share of the typical speed, and negative if it is ahead everywhere
    loss: float  # what noise does not explain of any shortfall; see also `with_stragglers`
    metric: str  # of its shortfall
    busbw: float  # GB/s
    busbw_at: float
    typical_busbw: float


NEVER_RAN = Pace(math.nan, False, math.nan, math.nan, "", math.nan, math.nan, math.nan)


def gist_of(rows: Collection[Sequence[float]]) -> tuple[float, float, float]:
    """Of one node's `Series` in one cohort: when, its slowest part's speed, and a run's noise."""
    steps = [abs(row[1] - row[4]) for row in rows if not math.isnan(row[4])]
    within, between = fmean([row[3] for row in rows]), MEAN_STEP_TO_SIGMA * fmean(steps or [0])
    return max(row[0] for row in rows), min(row[1] for row in rows), max(within, between)


def paces_of(gists: Iterable[tuple[Cohort, Table]]) -> dict[str, Pace]:
    """Each table has a `gist_of` for each node. Of a metric, only a node's latest cohort counts."""
    tables = [(cohort, table) for cohort, table in gists if table.nodes]
    names, places_in = _places_of([table for _, table in tables])
    ran_at, shortfall, loss, busbw, busbw_at, typical_busbw = np.full((6, len(names)), np.nan)
    worst_metric = np.full(len(names), "", object)
    for metric in sorted({cohort.metric for cohort, _ in tables}):
        latest, behind, lost = np.full((3, len(names)), np.nan)
        for cohort, table in (each for each in tables if each[0].metric == metric):
            places, (at, speed, noise) = places_in[table], table.columns
            typical = np.quantile(speed, 0.5, method="higher")
            is_latest = ~(latest[places] > at)
            places, at, speed = places[is_latest], at[is_latest], speed[is_latest]
            gap = speed - typical if len(table.nodes) > 1 else np.full(len(speed), np.nan)
            latest[places], behind[places] = at, -np.expm1(gap)
            lost[places] = np.maximum(-np.expm1(gap + NOISE_SIGMAS * np.median(noise)), 0)
            if (metric, cohort.unit) == BUSBW and cohort.better == "higher":
                busbw[places], busbw_at[places] = np.exp(speed), at
                typical_busbw[places] = math.exp(typical)
        worst_metric[~np.isnan(behind) & ~(behind <= shortfall)] = metric
        ran_at, shortfall = np.fmax(ran_at, latest), np.fmax(shortfall, behind)
        loss = np.fmax(loss, lost)
    busbw = busbw.round(9)  # a logarithm and back can leave 300 a hair under 300
    is_compared = ~np.isnan(loss)
    columns = ran_at, is_compared, shortfall, loss, worst_metric, busbw, busbw_at, typical_busbw
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return dict(zip(names, map(Pace._make, rows), strict=True))


def with_stragglers(paces: dict[str, Pace], stragglers: Collection[str]) -> dict[str, Pace]:
    """Mark the nodes that are clearly slower than most, so that `best_set` takes them last."""
    marked = {name: paces[name] for name in stragglers if name in paces}
    return paces | {name: pace._replace(loss=LAST + pace.loss) for name, pace in marked.items()}


def _places_of(tables: Iterable[Table]) -> tuple[list[str], dict[Table, Places]]:
    """All their nodes, and where each table's are among those. Most tables list the same."""
    place_of, places_in, last = dict[str, int](), dict[Table, Places](), Table()
    for table in tables:
        if table.nodes == last.nodes:
            places_in[table] = places_in[last]
        else:
            places = [place_of.setdefault(name, len(place_of)) for name in table.nodes]
            places_in[table], last = np.array(places, np.intp), table
    return list(place_of), places_in
