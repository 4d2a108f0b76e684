"""Reads a few of each node's reports from around a job, however long the job ran."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

from pydantic import AwareDatetime, ValidationError
from sqlalchemy import Connection, Row, Select, false, func, select

from preflight.analysis.slow_job.evidence import CheckReport
from preflight.model.record import Record
from preflight.model.report import Finding, Inventory, Telemetry
from preflight_server.store.reports import decompress, decompressor_for
from preflight_server.store.sql import is_in
from preflight_server.store.tables import nodes, reports

# Of the reports in which something changed, only a node's last few are read.
MAX_CHANGES = 8

# Hundreds of findings are parsed only if one of them matters. A quote within a text is escaped.
_HAS_A_CHECK = re.compile(rb'"check"\s*:\s*"(?!bench\.)')
_HAS_A_PROBLEM = re.compile(rb'status"\s*:\s*"(?!pass"|skip")')

_SELECT_CHECK_REPORTS = select(reports.c.position).where(
    reports.c.node == nodes.c.name, ~reports.c.is_benchmark
)


class _Readings(Record):
    """The fields in which a routine report can differ from its base."""

    time: AwareDatetime
    backlog: bool = False
    telemetry: Telemetry | None = None


class _ReportHeader(_Readings):
    """A report without its findings."""

    boot_id: str | None = None
    uptime: float | None = None
    imported: bool = False
    simulated: bool = False
    inventory: Inventory | None = None


class _Findings(Record):
    findings: Sequence[Finding] = ()


def position_at(connection: Connection, wall_time: float) -> int:
    """Return the position of the last report that had arrived by `wall_time`.

    This is a binary search, which spares ingest the cost of an index on the time.
    """
    position = reports.c.position
    low, high = 0, connection.scalar(select(func.max(position))) or 0
    while low < high:
        middle = (low + high + 1) // 2
        following = select(reports.c.received_at).where(position >= middle).order_by(position)
        if connection.execute(following.limit(1)).scalar_one() <= wall_time:
            low = middle
        else:
            high = middle - 1
    return low


def find_last(
    connection: Connection, names: Collection[str], position: int, count: int
) -> dict[str, list[int]]:
    """Return the positions of each node's last `count` check reports up to `position`."""
    earlier = _SELECT_CHECK_REPORTS.where(reports.c.position <= position)
    newest_first = earlier.order_by(reports.c.position.desc())
    queries = [newest_first.offset(offset).limit(1) for offset in range(count)]
    return _positions_by_node(connection, names, queries)


def find_first_after(
    connection: Connection, names: Collection[str], position: int
) -> dict[str, list[int]]:
    """Return the position of each node's first check report after `position`."""
    query = _SELECT_CHECK_REPORTS.where(reports.c.position > position).order_by(reports.c.position)
    return _positions_by_node(connection, names, [query.limit(1)])


def find_changes(
    connection: Connection, names: Collection[str], after: int, up_to: int
) -> dict[str, list[int]]:
    """Return the positions of each node's non-routine check reports in a range, newest first.

    A node with more than the limit has one extra, so that the caller can tell.
    """
    position, stored_at = reports.c.position, reports.c.stored_at
    first = select(stored_at).where(position > after).order_by(position).limit(1)
    last = select(stored_at).where(position <= up_to).order_by(position.desc()).limit(1)
    times = connection.scalar(first), connection.scalar(last)
    if None in times:
        return {}
    # `+ ""` and `+ 0` make the database use the index by age. The index by node would lead through
    # all of the nodes' routine reports.
    rank = func.row_number().over(partition_by=reports.c.node + "", order_by=position.desc())
    changes = select(reports.c.node, position, rank.label("rank")).where(
        reports.c.is_routine == false(),
        stored_at.between(*times),
        ~reports.c.is_benchmark,
        is_in(reports.c.node + ""),
        (position + 0).between(after + 1, up_to),
    )
    ranked = changes.subquery().c
    query = select(ranked.node, ranked.position).where(ranked.rank <= MAX_CHANGES + 1)
    by_node = defaultdict(list)
    for name, report_position in connection.execute(query.order_by(ranked.rank), {"names": names}):
        by_node[name].append(report_position)
    return by_node


def load_samples(connection: Connection, positions: Iterable[int]) -> dict[str, list[CheckReport]]:
    """Load reports as samples, by node and oldest first. Skip imported logs and liveness tests."""
    rows = _load_rows(connection, positions)
    missing_bases = {row.base for row in rows.values() if row.base} - rows.keys()
    bases, by_base = rows | _load_rows(connection, missing_bases), defaultdict(list)
    for row in rows.values():
        by_base[row.base or row.position].append(row)
    by_node = defaultdict[str, list[CheckReport]](list)
    for base, group in by_base.items():
        by_node[bases[base].node] += _parse_samples(bases[base], group)
    return {
        name: sorted(samples, key=lambda sample: sample.time) for name, samples in by_node.items()
    }


def _positions_by_node(
    connection: Connection, names: Collection[str], queries: Iterable[Select[Any]]
) -> dict[str, list[int]]:
    """Run each one-row query for each node, all in one statement."""
    columns = [query.scalar_subquery() for query in queries]
    query = select(nodes.c.name, *columns).where(is_in(nodes.c.name))
    rows = connection.execute(query, {"names": names})
    return {
        name: [position for position in positions if position is not None]
        for name, *positions in rows
    }


def _load_rows(connection: Connection, positions: Iterable[int]) -> dict[int, Row[Any]]:
    columns = reports.c.position, reports.c.node, reports.c.received_at, reports.c.base
    query = select(*columns, reports.c.body).where(reports.c.position.in_(set(positions)))
    return {row.position: row for row in connection.execute(query.order_by(columns[0])).all()}


def _parse_samples(base: Row[Any], rows: list[Row[Any]]) -> list[CheckReport]:
    """Parse reports that share a base. Its boot, inventory and problems are parsed only once."""
    text = decompress(base.body)
    header, unpack_routine = _ReportHeader.model_validate_json(text), decompressor_for(text)
    if header.imported or not _HAS_A_CHECK.search(text):
        return []
    texts = [unpack_routine(row.body) if row.base else text for row in rows]
    problems = []
    if _HAS_A_PROBLEM.search(text):
        latest = _Findings.model_validate_json(texts[-1])  # it has the newest messages
        problems = [finding for finding in latest.findings if finding.status.is_problem]
    booted_at = None if header.uptime is None else _sample_time(header, base) - header.uptime
    samples = []
    for row, row_text in zip(rows, texts, strict=True):
        readings = _parse_readings(row_text) if row.base else header
        time, shared = _sample_time(readings, row), (header.boot_id, header.inventory, problems)
        samples.append(CheckReport(time, *shared, readings.telemetry, header.simulated, booted_at))
    return samples


def _parse_readings(text: bytes) -> _Readings:
    """Parse a report's readings, skipping the bulk of it between `inventory` and `telemetry`."""
    first, last = text.find(b',"inventory":'), text.rfind(b',"telemetry":')
    if 0 < first < last and text.find(b"backlog", first, last) < 0:
        with suppress(ValidationError):  # raised if a key belonged to a nested object
            readings = _Readings.model_validate_json(text[:first] + text[last:])
            if readings.telemetry:
                return readings
    return _Readings.model_validate_json(text)


def _sample_time(report: _Readings, row: Row[Any]) -> float:
    """Return when a report was received, or for one that was sent late, when it was made."""
    received_at: float = row.received_at
    return min(report.time.timestamp(), received_at) if report.backlog else received_at
