"""Stores every accepted report and heartbeat, compressed, in order of arrival, and reads them.

A report that differs from its node's previous one only in its readings is "routine". It is
compressed with the JSON of the node's last non-routine report (its "base") as the Zstandard
dictionary, as with `zstd --patch-from`. It then takes up only what has changed, and nothing is
lost. The dictionary is the stored bytes, never a model serialised again, so any release can
decompress it. A heartbeat is routine too, and has the base of the report that it repeats.

Congestion counters would double a heartbeat's size, so short-lived heartbeats are stored without.

For a job's diagnosis, only a few of each node's reports are read, however long the job ran.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from uuid import UUID

from pydantic import AwareDatetime
from sqlalchemy import Connection, Row, Select, exists, false, func, insert, select, update
from zstandard import DICT_TYPE_RAWCONTENT, ZstdCompressionDict, ZstdCompressor, ZstdDecompressor

from preflight.analysis.slow_job.evidence import CheckReport
from preflight.model.api import HistoryEntry, HistoryPage
from preflight.model.base_record import Record
from preflight.model.heartbeat import Heartbeat, digest_outline
from preflight.model.report import (
    CONGESTION_COUNTERS,
    AgentStatus,
    Finding,
    Inventory,
    Report,
    Telemetry,
)
from preflight.model.units import to_datetime
from preflight_server.store.sql import execute_each, is_in, select_page, upsert
from preflight_server.store.tables import nodes, report_bases, reports

COMPRESSION_LEVEL = 3

BASE_SECONDS = 86400  # how long one report is used as a base
PAGE_BYTES = 16 << 20
ROWS_PER_QUERY = 16
# Of the reports in which something changed, only a node's last few are read.
MAX_CHANGES = 8

# Hundreds of findings are parsed only if one of them matters. A quote within a text is escaped.
_HAS_A_CHECK = re.compile(rb'"check"\s*:\s*"(?!bench\.)')
_HAS_A_PROBLEM = re.compile(rb'status"\s*:\s*"(?!pass"|skip")')

# Heartbeats are compressed against this text, so it can never change.
_HEARTBEAT_DICTIONARY = ZstdCompressionDict(
    b'{"id":"","node":"","time":"","seq":,"same_as":"","uptime":,"telemetry":{"gpus":{"names":['
    b'"0000:05:00.0","0000:"],"mhz":[],"watts":[],"celsius":[],"busy_pct":[],"ecc_errors":[],'
    b'"xgmi_errors":[],"pcie_replays":[0,0,0,0,0,0,0,0]},"ports":{"names":["ionic_0","mlx5_0"],'
    b'"flaps":[],"damaged":[],"timeouts":[],"lost":[0,0,0,0,0,0,0,0]}}}',
    DICT_TYPE_RAWCONTENT,
)
_CONGESTION_FIELDS = {"telemetry": {"ports": set(CONGESTION_COUNTERS)}}

_SELECT_BY_ID = select(
    *reports.c["id", "node"],
    func.coalesce(reports.c.base, reports.c.position),
    ~(reports.c.is_heartbeat | reports.c.is_benchmark),
).where(is_in(reports.c.id, "ids"))
_SELECT_BASES = (
    select(*report_bases.c["node", "outline"], *reports.c["position", "stored_at", "body"])
    .join_from(report_bases, reports, report_bases.c.report == reports.c.id)
    .where(is_in(report_bases.c.node))
)
_base = reports.alias("base")
_SELECT_WITH_BASE = select(reports, _base.c.body.label("base_body")).outerjoin(
    _base, reports.c.base == _base.c.position
)
_SELECT_WHOLE = _SELECT_WITH_BASE.where(is_in(reports.c.id, "ids"), ~reports.c.is_heartbeat)
_later = reports.alias("later")
_IS_LAST_CHECK_REPORT = ~reports.c.is_heartbeat & ~exists().where(
    _later.c.node == reports.c.node,
    _later.c.position > reports.c.position,
    ~(_later.c.is_benchmark | _later.c.is_heartbeat),
)
_INSERT = insert(reports)
_SELECT_CHECK_REPORTS = select(reports.c.position).where(
    reports.c.node == nodes.c.name, ~reports.c.is_benchmark
)


@dataclass(frozen=True)
class PreparedReport:
    """A report that is ready to be stored. It is prepared before the write lock is taken."""

    report: Report
    text: bytes
    outline: str | None  # the same for reports that differ only in their readings
    is_from_tester: bool = False

    @classmethod
    def from_report(
        cls, report: Report, as_sent: bytes | None = None, is_from_tester: bool = False
    ) -> "PreparedReport":
        """Prepare a report. `as_sent` is its original JSON, which spares serialising it again."""
        return cls(
            report, as_sent or report.to_json().encode(), digest_outline(report), is_from_tester
        )


class StoredId(NamedTuple):
    """What is stored under an id."""

    node: str
    base: int  # the position of its base, or its own
    is_check_report: bool  # as opposed to a heartbeat or a benchmark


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
    agent: AgentStatus | None = None


class _Findings(Record):
    findings: Sequence[Finding] = ()


def compress(text: bytes, base: bytes | None = None) -> bytes:
    """Compress a report's JSON. `base` is a report that was compressed without one."""
    return ZstdCompressor(COMPRESSION_LEVEL, _dictionary(base), write_checksum=True).compress(text)


def decompress(packed: bytes, base: bytes | None = None) -> bytes:
    """Decompress a report's JSON, given the compressed base if it has one."""
    return ZstdDecompressor(_dictionary(base)).decompress(packed)


def find_ids(connection: Connection, ids: Collection[UUID]) -> dict[UUID, StoredId]:
    """Return what is stored under each of these ids, if anything is."""
    rows = connection.execute(_SELECT_BY_ID, {"ids": list(map(str, ids))})
    return {UUID(report_id): StoredId(*fields) for report_id, *fields in rows}


def append(
    connection: Connection, batch: Sequence[PreparedReport], wall_time: float, now: float
) -> None:
    """Store a batch that has at most one report of each node."""
    names = [prepared.report.node for prepared in batch]
    current_bases = {row.node: row for row in connection.execute(_SELECT_BASES, {"names": names})}
    rows, new_bases = [], []
    for prepared in batch:
        report, base = prepared.report, current_bases.get(prepared.report.node)
        node, report_id = report.node, str(report.id)
        row = {"id": report_id, "node": node, "received_at": wall_time, "stored_at": now}
        row["is_benchmark"] = bool(report.measurements)
        if base and base.outline == prepared.outline and now - base.stored_at < BASE_SECONDS:
            body = compress(prepared.text, base.body)
            row |= {"is_routine": True, "base": base.position, "body": body}
        else:
            row |= {"is_routine": False, "base": None, "body": compress(prepared.text)}
            if prepared.outline:
                new_bases.append({"node": node, "report": report_id, "outline": prepared.outline})
        rows.append(row)
    connection.execute(_INSERT, rows)
    upsert(connection, report_bases, new_bases)


def append_heartbeats(
    connection: Connection,
    batch: Iterable[Heartbeat],
    stored: Mapping[UUID, StoredId],
    short_lived: Collection[str],
    wall_time: float,
    now: float,
) -> None:
    """Store heartbeats that repeat `stored` reports. Those of `short_lived` nodes are thinned."""
    compressor = ZstdCompressor(COMPRESSION_LEVEL, _HEARTBEAT_DICTIONARY, write_checksum=True)
    rows = []
    for beat in batch:
        is_short_lived = beat.node in short_lived and not beat.backlog
        left_out = _CONGESTION_FIELDS if is_short_lived else None
        text = beat.model_dump_json(exclude_defaults=True, exclude=left_out)
        rows.append(
            {"id": str(beat.id), "node": beat.node, "received_at": wall_time, "stored_at": now}
            | {"is_routine": True, "is_heartbeat": True, "is_benchmark": False}
            | {"is_short_lived": is_short_lived, "base": stored[beat.same_as].base}
            | {"body": compressor.compress(text.encode())}
        )
    execute_each(connection, _INSERT, rows)


def keep_last_check_reports(connection: Connection, positions: Collection[int]) -> set[int]:
    """Make each of these routine reports non-routine if it is its node's last check report.

    It is then kept for longer, as the last evidence from a node that stopped reporting. Return the
    positions of those reports.
    """
    query = _SELECT_WITH_BASE.where(reports.c.position.in_(positions), _IS_LAST_CHECK_REPORT)
    rows = connection.execute(query).all()
    for row in rows:
        body = compress(decompress(row.body, row.base_body))
        standalone = {"is_routine": False, "base": None, "body": body}
        connection.execute(update(reports).filter_by(position=row.position), standalone)
    return {row.position for row in rows}


def load(connection: Connection, ids: Collection[UUID]) -> dict[UUID, Report]:
    """Return those of these whole reports that are still stored."""
    rows = connection.execute(_SELECT_WHOLE, {"ids": list(map(str, ids))})
    parsed = (Report.model_validate_json(decompress(row.body, row.base_body)) for row in rows)
    return {report.id: report for report in parsed}


def load_page(connection: Connection, node: str, limit: int, before: int | None) -> HistoryPage:
    """Return a page of a node's reports, newest first. A page of large reports ends early.

    A heartbeat is given as the report that it replaced, unless the one that it repeats is gone.
    """
    entries, size = list[HistoryEntry](), 0
    for row in _iterate_rows(connection, node, before):
        if len(entries) == limit or size > PAGE_BYTES:
            return HistoryPage(history=entries, next=row.position + 1)
        beat = Heartbeat.model_validate_json(_decompress_beat(row)) if row.is_heartbeat else None
        whole = connection.execute(_SELECT_WHOLE, {"ids": [str(beat.same_as)]}) if beat else [row]
        for text in [decompress(found.body, found.base_body) for found in whole]:
            report, size = Report.model_validate_json(text), size + len(text)
            entry = HistoryEntry(received=to_datetime(row.received_at), report=report)
            if beat:
                entry = entry.with_changes(report=beat.to_report(report), same_as=beat.same_as)
            entries.append(entry)
    return HistoryPage(history=entries, next=None)


def load_inventory_before(
    connection: Connection, node: str, position: int, simulated: bool
) -> Inventory | None:
    """Return the last inventory that a node reported shortly before a position, if there is one."""
    query = select(reports.c.body).filter_by(node=node, is_routine=False)
    query = query.where(reports.c.position < position).order_by(reports.c.position.desc())
    for body in connection.scalars(query.limit(MAX_CHANGES)).all():
        header = _ReportHeader.model_validate_json(decompress(body))
        is_live = not (header.imported or header.backlog)
        if header.inventory and is_live and header.simulated == simulated:
            return header.inventory
    return None


def position_at(connection: Connection, wall_time: float) -> int:
    """Return the position of the last report by `wall_time`. Bisecting spares ingest an index."""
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


def find_ends(
    connection: Connection, names: Collection[str], after: int, up_to: int
) -> dict[str, list[int]]:
    """Return the positions of each node's first two and last two check reports in a range.

    Short-lived heartbeats are passed over, since they have no congestion counters.
    """
    position = reports.c.position
    kept = _SELECT_CHECK_REPORTS.where(
        position.between(after + 1, up_to), ~reports.c.is_short_lived
    )
    queries = [
        kept.order_by(order).offset(offset).limit(1)
        for order in (position.asc(), position.desc())
        for offset in range(2)
    ]
    return _positions_by_node(connection, names, queries)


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
    """Load reports as samples, by node and oldest first. Skip any that is no full check run."""
    rows = _load_rows(connection, positions)
    missing_bases = {row.base for row in rows.values() if row.base} - rows.keys()
    bases, by_base = rows | _load_rows(connection, missing_bases), defaultdict(list)
    for row in rows.values():
        by_base[row.base or row.position].append(row)
    by_node = defaultdict[str, list[CheckReport]](list)
    for base in by_base.keys() & bases.keys():  # a heartbeat can outlive its base
        by_node[bases[base].node] += _parse_samples(bases[base], by_base[base])
    return {name: sorted(samples, key=lambda s: s.time) for name, samples in by_node.items()}


def _dictionary(base: bytes | None) -> ZstdCompressionDict | None:
    return ZstdCompressionDict(decompress(base), DICT_TYPE_RAWCONTENT) if base else None


def _decompress_beat(row: Row[Any]) -> bytes:
    return ZstdDecompressor(_HEARTBEAT_DICTIONARY).decompress(row.body)


def _iterate_rows(connection: Connection, node: str, before: int | None) -> Iterator[Row[Any]]:
    query = _SELECT_WITH_BASE.where(reports.c.node == node)
    while True:
        rows, before = select_page(connection, query, ROWS_PER_QUERY, before)
        yield from rows
        if before is None:
            return


def _positions_by_node(
    connection: Connection, names: Collection[str], queries: Iterable[Select[Any]]
) -> dict[str, list[int]]:
    """Run each one-row query for each node, all in one statement."""
    columns = [query.scalar_subquery() for query in queries]
    query = select(nodes.c.name, *columns).where(is_in(nodes.c.name))
    rows = connection.execute(query, {"names": names})
    return {name: [p for p in positions if p is not None] for name, *positions in rows}


def _load_rows(connection: Connection, positions: Iterable[int]) -> dict[int, Row[Any]]:
    query = select(reports).where(reports.c.position.in_(set(positions)))
    return {row.position: row for row in connection.execute(query.order_by("position")).all()}


def _parse_samples(base: Row[Any], rows: list[Row[Any]]) -> list[CheckReport]:
    """Parse reports that share a base. Its boot, inventory and problems are parsed only once."""
    text = decompress(base.body)
    header = _ReportHeader.model_validate_json(text)
    is_from_hook = header.agent and not header.inventory
    if header.imported or is_from_hook or not _HAS_A_CHECK.search(text):
        return []
    decompressor = ZstdDecompressor(ZstdCompressionDict(text, DICT_TYPE_RAWCONTENT))
    texts, latest = [], text
    for row in rows:
        if row.base and not row.is_heartbeat:
            latest = decompressor.decompress(row.body)  # it has the newest messages
        texts.append(_decompress_beat(row) if row.is_heartbeat else latest)
    findings = _Findings.model_validate_json(latest).findings if _HAS_A_PROBLEM.search(text) else ()
    problems = [finding for finding in findings if finding.status.is_problem]
    booted_at = None if header.uptime is None else _sample_time(header, base) - header.uptime
    samples = []
    for row, row_text in zip(rows, texts, strict=True):
        readings = _Readings.model_validate_json(row_text) if row.base else header
        time, shared = _sample_time(readings, row), (header.boot_id, header.inventory, problems)
        samples.append(CheckReport(time, *shared, readings.telemetry, header.simulated, booted_at))
    return samples


def _sample_time(report: _Readings, row: Row[Any]) -> float:
    """Return when a report was received, or for one that was sent late, when it was made."""
    received_at: float = row.received_at
    return min(report.time.timestamp(), received_at) if report.backlog else received_at
