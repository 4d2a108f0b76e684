"""Past benchmark runs, which are kept only in the reports that brought them.

Pages ask for the same runs every few seconds, so each report is unpacked once and its medians are
remembered.
"""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, Select, bindparam, select, true

from preflight.analysis.stragglers.cohorts import by_cohort, judged_of, sweep_of, versions_of
from preflight.model.report import Report
from preflight_server.store.reports import PAGE_BYTES, unpack
from preflight_server.store.sql import among
from preflight_server.store.tables import members, reports

FIGURES_REMEMBERED = 250_000  # with versions; about a thousand reports of eight GPUs
# A report is known by when it was filed. Several can share that time, as in one batch.
REPORTS_AT_ONE_TIME = 4

Curve = dict[float, float]  # a figure for each message size, in bytes


class Work(NamedTuple):
    """One report's run of one workload."""

    figures: dict[str, float]  # by component
    curves: dict[str, Curve]  # of the components that ran several sizes
    versions: dict[str, str]


@dataclass(frozen=True)
class Benchmark:
    node: str
    time: float
    works: dict[str, Work]  # by workload
    size: int  # in figures


_IS_BENCHMARK = reports.c.is_benchmark == true()
_KEYS = select(reports.c.id, reports.c.received_at).where(_IS_BENCHMARK)
_NEWEST_FIRST = reports.c.stored_at.desc(), reports.c.position.desc()
_OF_NODE = _KEYS.where(reports.c.node == bindparam("name")).order_by(*_NEWEST_FIRST)
_BODY = select(reports.c.body).where(reports.c.id == bindparam("id"))
_IN_COHORT = select(members.c.node, members.c.newest_at).where(
    members.c.cohort == bindparam("cohort")
)


def _last_runs(chosen: Select[Any]) -> Select[Any]:
    theirs = chosen.subquery()
    is_its_last = (reports.c.node == theirs.c.node) & (reports.c.stored_at == theirs.c.newest_at)
    joined = _KEYS.join_from(theirs, reports, is_its_last)
    return joined.order_by(*_NEWEST_FIRST).limit(bindparam("most_reports"))


_OF_LATEST = _last_runs(_IN_COHORT.order_by(members.c.last_change.desc()).limit(bindparam("most")))
_OF_NAMED = _last_runs(
    select(members.c.node, members.c.newest_at).where(
        among(members.c.node),
        members.c.cohort + "" == bindparam("cohort"),  # or SQLite walks the whole cohort
    )
)


def of_node(connection: Connection, name: str, most: int) -> list[Benchmark]:
    """Its latest, oldest first."""
    keys = connection.execute(_OF_NODE.limit(most), {"name": name}).all()
    as_filed = list(_load(connection, keys))[::-1]
    return sorted(as_filed, key=lambda each: each.time)


def latest_in(connection: Connection, cohort: str, workload: str, most: int) -> dict[str, Work]:
    """The last run of each of the nodes that joined or ran in a cohort most recently."""
    values = {"cohort": cohort, "most": most, "most_reports": most * REPORTS_AT_ONE_TIME}
    return _by_node(connection, connection.execute(_OF_LATEST, values).all(), workload)


def last_of(
    connection: Connection, cohort: str, workload: str, names: Collection[str]
) -> dict[str, Work]:
    values = {"cohort": cohort, "names": names, "most_reports": len(names) * REPORTS_AT_ONE_TIME}
    return _by_node(connection, connection.execute(_OF_NAMED, values).all(), workload)


def _by_node(connection: Connection, keys: Iterable[Row[Any]], workload: str) -> dict[str, Work]:
    found: dict[str, Work] = {}
    for benchmark in _load(connection, keys):
        if workload in benchmark.works:
            found.setdefault(benchmark.node, benchmark.works[workload])
    return found


def _load(connection: Connection, keys: Iterable[Row[Any]]) -> Iterator[Benchmark]:
    """Among huge reports it ends early, and the next call gets further."""
    unpacked = 0
    for report_id, received_at in keys:
        if (benchmark := _remembered.get((report_id, received_at))) is None:
            if unpacked > PAGE_BYTES:
                return
            text = unpack(connection.execute(_BODY, {"id": report_id}).scalar_one())
            unpacked += len(text)
            benchmark = _boil_down(Report.model_validate_json(text), received_at)
            _remembered.put((report_id, received_at), benchmark)
        yield benchmark


def _boil_down(report: Report, received_at: float) -> Benchmark:
    sweeps = defaultdict[object, Curve](dict)
    for each in report.measurements:
        size = each.params.get("bytes", 0)
        if not isinstance(size, str) and size > 0:
            sweeps[sweep_of(each)][size] = median(each.samples)
    works: dict[str, Work] = {}
    cohorts = by_cohort(judged_of(report.measurements), report.inventory, report.simulated)
    for cohort, theirs in cohorts.items():
        versions = versions_of(theirs[0], report.inventory)
        work = works.setdefault(cohort.workload, Work({}, {}, versions))
        for each in theirs:
            work.figures[each.component] = median(each.samples)
            if len(curve := sweeps[sweep_of(each)]) > 1:
                work.curves[each.component] = curve
    # Only a report that was sent late is placed by its node's clock.
    time = min(report.time.timestamp(), received_at) if report.backlog else received_at
    kept = len(report.measurements) + sum(len(work.versions) for work in works.values())
    return Benchmark(report.node, time, works, kept)


class _Remembered:
    """The benchmarks that were asked for last, up to a total size."""

    def __init__(self) -> None:
        self._lock, self._size = threading.Lock(), 0
        self._kept = OrderedDict[tuple[str, float], Benchmark]()

    def get(self, key: tuple[str, float]) -> Benchmark | None:
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
            return self._kept.get(key)

    def put(self, key: tuple[str, float], benchmark: Benchmark) -> None:
        with self._lock:
            if self._kept.setdefault(key, benchmark) is benchmark:
                self._size += benchmark.size
            while self._size > FIGURES_REMEMBERED:
                self._size -= self._kept.popitem(last=False)[1].size


_remembered = _Remembered()
