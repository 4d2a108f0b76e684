"""Reads past benchmark runs out of the stored reports, which are their only record.

Pages ask for the same runs every few seconds, so each report is decompressed once and its medians
are cached.
"""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from math import inf
from statistics import median
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, Select, bindparam, exists, func, select, true

from preflight.analysis.stragglers.cohorts import (
    Cohort,
    group_by_cohort,
    select_measurements,
    software_versions,
    sweep_key,
)
from preflight.model.comparisons import UncountedCause
from preflight.model.hardware import component_serial
from preflight.model.report import Inventory, Report
from preflight_server.store.reports import PAGE_BYTES, decompress, load_inventory_before
from preflight_server.store.sql import is_in
from preflight_server.store.tables import members, nodes, reports

MAX_CACHED_VALUES = 250_000  # values and versions; about a thousand reports of eight GPUs
# A member's report is found by when it was stored. Reports of one batch share that time.
MAX_REPORTS_PER_TIMESTAMP = 4

Curve = dict[float, float]  # the measured value at each message size, in bytes


class MeasuredPart(NamedTuple):
    """What was at a component's address when it was measured. Either field may be unknown."""

    cohort: str | None  # which stands for the model of the hardware
    serial: str | None


class WorkloadResult(NamedTuple):
    """The results of one workload in one report."""

    cohort: Cohort  # of its first part
    parts: dict[str, MeasuredPart]
    medians: dict[str, float]  # by component
    curves: dict[str, Curve]  # of the components that ran several sizes
    versions: dict[str, str]


@dataclass(frozen=True)
class BenchmarkSummary:
    """The medians of one benchmark report."""

    node: str
    time: float  # when it was measured
    stored_at: float
    boot_id: str | None  # None, too, if the report was not numbered within its boot
    uncounted: UncountedCause | None
    workloads: dict[str, WorkloadResult]
    size: int  # the number of values, for the cache's limit


_IS_BENCHMARK = reports.c.is_benchmark == true()
_SELECT_KEYS = select(*reports.c["id", "position", "received_at", "stored_at"]).where(_IS_BENCHMARK)
_NEWEST_FIRST = reports.c.stored_at.desc(), reports.c.position.desc()
_SELECT_BY_NODE = _SELECT_KEYS.where(reports.c.node == bindparam("name")).order_by(*_NEWEST_FIRST)
_SELECT_BODY = select(reports.c.body).where(reports.c.id == bindparam("id"))
_SELECT_MEMBERS = select(members.c.node, members.c.newest_at)
_SELECT_LAST_COUNTED = select(func.max(members.c.newest_at)).where(
    members.c.node == bindparam("name")
)


def _select_uncounted_nodes() -> Select[Any]:
    """Build the query for the nodes whose last stored benchmark is newer than their counted runs.

    It steps through the index from node to node, as `DISTINCT` would read every report's entry.
    """
    first = select(func.min(reports.c.node).label("node")).where(_IS_BENCHMARK)
    walk = first.cte(recursive=True)
    following = first.where(reports.c.node > walk.c.node).scalar_subquery()
    node = walk.union_all(select(following).where(walk.c.node.is_not(None))).c.node
    last_stored = select(func.max(reports.c.stored_at)).where(_IS_BENCHMARK, reports.c.node == node)
    last = select(node, last_stored.scalar_subquery().label("stored_at")).subquery().c
    is_counted = exists().where(members.c.node == last.node, members.c.newest_at >= last.stored_at)
    is_retired = exists().where(nodes.c.name == last.node, nodes.c.is_retired)
    return select(last.node).where(last.node.is_not(None), ~is_counted, ~is_retired)


_SELECT_UNCOUNTED_NODES = _select_uncounted_nodes()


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


def load_for_node(
    connection: Connection, name: str, limit: int, boots: Collection[str] = ()
) -> list[BenchmarkSummary]:
    """Return a node's last stored benchmark reports, in the order in which they were measured.

    `boots` has the ids of the node's known boots. A report that was sent late is counted only if
    it is from one of those, and replaces nothing newer.
    """
    keys = connection.execute(_SELECT_BY_NODE.limit(limit), {"name": name}).all()
    last_counted = connection.scalar(_SELECT_LAST_COUNTED, {"name": name})
    benchmarks, newest = [], -inf
    for benchmark in reversed(list(_load(connection, keys))):
        if last_counted is None or benchmark.stored_at > last_counted:
            benchmark = _as_uncounted(benchmark)
        elif benchmark.uncounted == "backlog" and benchmark.boot_id in boots:
            benchmark = replace(benchmark, uncounted="backlog" if benchmark.time < newest else None)
        newest = newest if benchmark.uncounted else benchmark.time
        benchmarks.append(benchmark)
    return sorted(benchmarks, key=lambda benchmark: benchmark.time)


def load_since_counted(connection: Connection, name: str, limit: int) -> list[BenchmarkSummary]:
    """Return the benchmark reports stored since a node's last counted one, ordered likewise."""
    last_counted = func.coalesce(_SELECT_LAST_COUNTED.scalar_subquery(), -1)
    query = _SELECT_BY_NODE.where(reports.c.stored_at > last_counted).limit(limit)
    benchmarks = list(_load(connection, connection.execute(query, {"name": name}).all()))
    return sorted(map(_as_uncounted, benchmarks[::-1]), key=lambda benchmark: benchmark.time)


def list_uncounted_nodes(connection: Connection) -> list[str]:
    """Return the nodes whose last stored benchmark is not counted, apart from retired ones."""
    return sorted(connection.scalars(_SELECT_UNCOUNTED_NODES))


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


def _as_uncounted(benchmark: BenchmarkSummary) -> BenchmarkSummary:
    return replace(benchmark, uncounted=benchmark.uncounted or "discarded")


def _load_by_node(
    connection: Connection, query: Select[Any], workload: str, limit: int, **values: object
) -> dict[str, WorkloadResult]:
    values |= {"limit": limit, "max_reports": limit * MAX_REPORTS_PER_TIMESTAMP}
    runs: dict[str, WorkloadResult] = {}
    for benchmark in _load(connection, connection.execute(query, values).all()):
        if workload in benchmark.workloads and benchmark.uncounted != "imported":
            runs.setdefault(benchmark.node, benchmark.workloads[workload])
    return runs


def _load(connection: Connection, keys: Iterable[Row[Any]]) -> Iterator[BenchmarkSummary]:
    """Yield the reports' medians, from the cache where possible.

    It stops early once it has decompressed `PAGE_BYTES`. The next call gets further, by the cache.
    """
    unpacked = 0
    for report_id, position, received_at, stored_at in keys:
        if (benchmark := _cache.get((report_id, received_at))) is None:
            if unpacked > PAGE_BYTES:
                return
            text = decompress(connection.execute(_SELECT_BODY, {"id": report_id}).scalar_one())
            unpacked += len(text)
            report = Report.model_validate_json(text)
            inventory = report.inventory
            if not (inventory or report.imported):
                node, simulated = report.node, report.simulated
                inventory = load_inventory_before(connection, node, position, simulated)
            benchmark = _summarise(report, inventory, received_at, stored_at)
            _cache.put((report_id, received_at), benchmark)
        yield benchmark


def _summarise(
    report: Report, inventory: Inventory | None, received_at: float, stored_at: float
) -> BenchmarkSummary:
    sweeps = defaultdict[object, Curve](dict)
    for measurement in report.measurements:
        size = measurement.params.get("bytes", 0)
        if not isinstance(size, str) and size > 0:
            sweeps[sweep_key(measurement)][size] = median(measurement.samples)
    workloads: dict[str, WorkloadResult] = {}
    compared = select_measurements(report.measurements)
    for cohort, group in group_by_cohort(compared, inventory, report.simulated).items():
        versions = software_versions(group[0], report.inventory)
        work = workloads.setdefault(cohort.workload, WorkloadResult(cohort, {}, {}, {}, versions))
        for measurement in group:
            serial = component_serial(measurement.component, inventory)
            known_cohort = cohort.id if inventory else None
            work.parts[measurement.component] = MeasuredPart(known_cohort, serial)
            work.medians[measurement.component] = median(measurement.samples)
            if len(curve := sweeps[sweep_key(measurement)]) > 1:
                work.curves[measurement.component] = curve
    cause: UncountedCause | None = None
    if report.imported or report.backlog:
        cause = "imported" if report.imported else "backlog"
    # The report's own time is trusted only if it did not come at once.
    time = min(report.time.timestamp(), received_at) if cause else received_at
    boot_id = None if report.seq is None else report.boot_id
    value_count = len(report.measurements) + sum(len(work.versions) for work in workloads.values())
    return BenchmarkSummary(report.node, time, stored_at, boot_id, cause, workloads, value_count)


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
