"""Reads past benchmark runs out of the stored reports, which are their only record.

Pages ask for the same runs every few seconds, so each report is decompressed once and its medians
are cached.
"""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, Select, bindparam, select, true

from preflight.analysis.stragglers.cohorts import (
    group_by_cohort,
    select_measurements,
    software_versions,
    sweep_key,
)
from preflight.model.report import Report
from preflight_server.store.reports import PAGE_BYTES, decompress
from preflight_server.store.sql import is_in
from preflight_server.store.tables import members, reports

MAX_CACHED_VALUES = 250_000  # values and versions; about a thousand reports of eight GPUs
# A member's report is found by when it was stored. Reports of one batch share that time.
MAX_REPORTS_PER_TIMESTAMP = 4

Curve = dict[float, float]  # the measured value at each message size, in bytes


class WorkloadResult(NamedTuple):
    """The results of one workload in one report."""

    medians: dict[str, float]  # by component
    curves: dict[str, Curve]  # of the components that ran several sizes
    versions: dict[str, str]


@dataclass(frozen=True)
class BenchmarkSummary:
    """The medians of one benchmark report."""

    node: str
    time: float
    workloads: dict[str, WorkloadResult]
    size: int  # the number of values, for the cache's limit


_SELECT_KEYS = select(reports.c.id, reports.c.received_at).where(reports.c.is_benchmark == true())
_NEWEST_FIRST = reports.c.stored_at.desc(), reports.c.position.desc()
_SELECT_BY_NODE = _SELECT_KEYS.where(reports.c.node == bindparam("name")).order_by(*_NEWEST_FIRST)
_SELECT_BODY = select(reports.c.body).where(reports.c.id == bindparam("id"))
_SELECT_MEMBERS = select(members.c.node, members.c.newest_at)


def _select_last_runs(member_query: Select[Any]) -> Select[Any]:
    """Build the query for the report of each selected member's last run."""
    member = member_query.subquery()
    is_last_run = (reports.c.node == member.c.node) & (reports.c.stored_at == member.c.newest_at)
    joined = _SELECT_KEYS.join_from(member, reports, is_last_run)
    return joined.order_by(*_NEWEST_FIRST).limit(bindparam("max_reports"))


_SELECT_RECENT_MEMBERS = _select_last_runs(
    _SELECT_MEMBERS.where(members.c.cohort == bindparam("cohort"))
    .order_by(members.c.last_change.desc())
    .limit(bindparam("limit"))
)
_SELECT_NAMED_MEMBERS = _select_last_runs(  # without `+ ""`, SQLite walks the whole cohort
    _SELECT_MEMBERS.where(is_in(members.c.node), members.c.cohort + "" == bindparam("cohort"))
)


def load_for_node(connection: Connection, name: str, limit: int) -> list[BenchmarkSummary]:
    """Return a node's latest benchmark reports, oldest first."""
    keys = connection.execute(_SELECT_BY_NODE.limit(limit), {"name": name}).all()
    in_stored_order = list(_load(connection, keys))[::-1]
    return sorted(in_stored_order, key=lambda benchmark: benchmark.time)


def load_recent_runs(
    connection: Connection, cohort: str, workload: str, limit: int
) -> dict[str, WorkloadResult]:
    """Return, by node, the last run of the nodes that most recently ran in a cohort."""
    return _load_by_node(connection, _SELECT_RECENT_MEMBERS, workload, limit, cohort=cohort)


def load_last_runs(
    connection: Connection, cohort: str, workload: str, names: Collection[str]
) -> dict[str, WorkloadResult]:
    """Return, by node, the last run of these nodes in a cohort."""
    query = _SELECT_NAMED_MEMBERS
    return _load_by_node(connection, query, workload, len(names), cohort=cohort, names=names)


def _load_by_node(
    connection: Connection, query: Select[Any], workload: str, limit: int, **values: object
) -> dict[str, WorkloadResult]:
    values |= {"limit": limit, "max_reports": limit * MAX_REPORTS_PER_TIMESTAMP}
    runs: dict[str, WorkloadResult] = {}
    for benchmark in _load(connection, connection.execute(query, values).all()):
        if workload in benchmark.workloads:
            runs.setdefault(benchmark.node, benchmark.workloads[workload])
    return runs


def _load(connection: Connection, keys: Iterable[Row[Any]]) -> Iterator[BenchmarkSummary]:
    """Yield the reports' medians, from the cache where possible.

    It stops early once it has decompressed `PAGE_BYTES`. The next call gets further, by the cache.
    """
    unpacked = 0
    for report_id, received_at in keys:
        if (benchmark := _cache.get((report_id, received_at))) is None:
            if unpacked > PAGE_BYTES:
                return
            text = decompress(connection.execute(_SELECT_BODY, {"id": report_id}).scalar_one())
            unpacked += len(text)
            benchmark = _summarise(Report.model_validate_json(text), received_at)
            _cache.put((report_id, received_at), benchmark)
        yield benchmark


def _summarise(report: Report, received_at: float) -> BenchmarkSummary:
    sweeps = defaultdict[object, Curve](dict)
    for measurement in report.measurements:
        size = measurement.params.get("bytes", 0)
        if not isinstance(size, str) and size > 0:
            sweeps[sweep_key(measurement)][size] = median(measurement.samples)
    workloads: dict[str, WorkloadResult] = {}
    compared = select_measurements(report.measurements)
    for cohort, group in group_by_cohort(compared, report.inventory, report.simulated).items():
        versions = software_versions(group[0], report.inventory)
        work = workloads.setdefault(cohort.workload, WorkloadResult({}, {}, versions))
        for measurement in group:
            work.medians[measurement.component] = median(measurement.samples)
            if len(curve := sweeps[sweep_key(measurement)]) > 1:
                work.curves[measurement.component] = curve
    # The node's clock is trusted only for a report that was sent late.
    time = min(report.time.timestamp(), received_at) if report.backlog else received_at
    value_count = len(report.measurements) + sum(len(work.versions) for work in workloads.values())
    return BenchmarkSummary(report.node, time, workloads, value_count)


class _BenchmarkCache:
    """A cache of benchmarks, limited by total size, that evicts the least recently used."""

    def __init__(self) -> None:
        self._lock, self._size = threading.Lock(), 0
        self._entries = OrderedDict[tuple[str, float], BenchmarkSummary]()

    def get(self, key: tuple[str, float]) -> BenchmarkSummary | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: tuple[str, float], benchmark: BenchmarkSummary) -> None:
        with self._lock:
            if self._entries.setdefault(key, benchmark) is benchmark:
                self._size += benchmark.size
            while self._size > MAX_CACHED_VALUES:
                self._size -= self._entries.popitem(last=False)[1].size


_cache = _BenchmarkCache()
