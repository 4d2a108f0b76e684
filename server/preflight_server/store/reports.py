"""Stores every accepted report as it was sent, compressed, in order of arrival.

A report that differs from its node's previous one only in its readings is "routine". It is
compressed with the JSON of the node's last non-routine report (its "base") as the Zstandard
dictionary, as with `zstd --patch-from`. It then takes up only what has changed, and nothing is
lost. The dictionary is the stored bytes, never a model serialised again, so any release can
decompress it.
"""

import hashlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from pydantic_core import to_json
from sqlalchemy import Connection, Row, exists, insert, select, update
from zstandard import DICT_TYPE_RAWCONTENT, ZstdCompressionDict, ZstdCompressor, ZstdDecompressor

from preflight.model.api import HistoryEntry, HistoryPage
from preflight.model.report import Report, Status
from preflight.model.units import to_datetime
from preflight_server.store.sql import is_in, upsert
from preflight_server.store.tables import report_bases, reports

COMPRESSION_LEVEL = 3

BASE_SECONDS = 86400  # how long one report is used as a base
PAGE_BYTES = 16 << 20
ROWS_PER_QUERY = 16

_SELECT_SENDERS = select(reports.c.id, reports.c.node).where(is_in(reports.c.id, "ids"))
_SELECT_BASES = (
    select(
        report_bases.c.node,
        report_bases.c.outline,
        reports.c.position,
        reports.c.stored_at,
        reports.c.body,
    )
    .join_from(report_bases, reports, report_bases.c.report == reports.c.id)
    .where(is_in(report_bases.c.node))
)
_base = reports.alias("base")
_SELECT_WITH_BASE = select(reports, _base.c.body.label("base_body")).outerjoin(
    _base, reports.c.base == _base.c.position
)
_later = reports.alias("later")
_IS_LAST_CHECK_REPORT = ~exists().where(
    _later.c.node == reports.c.node, _later.c.position > reports.c.position, ~_later.c.is_benchmark
)
_INSERT = insert(reports)


@dataclass(frozen=True)
class PreparedReport:
    """A report that is ready to be stored. It is prepared before the write lock is taken."""

    report: Report
    text: bytes
    outline: str | None  # the same for reports that differ only in their readings

    @classmethod
    def from_report(cls, report: Report, as_sent: bytes | None = None) -> "PreparedReport":
        """Prepare a report. `as_sent` is its original JSON, which spares serialising it again."""
        is_unique = report.measurements or report.checksums or report.imported
        text = as_sent or report.to_json().encode()
        return cls(report, text, None if is_unique else _digest_outline(report))


def compress(text: bytes, base: bytes | None = None) -> bytes:
    """Compress a report's JSON. `base` is a report that was compressed without one."""
    return ZstdCompressor(COMPRESSION_LEVEL, _dictionary(base), write_checksum=True).compress(text)


def decompress(packed: bytes, base: bytes | None = None) -> bytes:
    """Decompress a report's JSON, given the compressed base if it has one."""
    return ZstdDecompressor(_dictionary(base)).decompress(packed)


def decompressor_for(base_text: bytes) -> Callable[[bytes], bytes]:
    """Return a function that decompresses the reports of one base, given that base's JSON."""
    return ZstdDecompressor(ZstdCompressionDict(base_text, DICT_TYPE_RAWCONTENT)).decompress


def find_senders(connection: Connection, ids: Collection[UUID]) -> dict[UUID, str]:
    """Return the node of each of these report ids that is already stored."""
    rows = connection.execute(_SELECT_SENDERS, {"ids": [str(report_id) for report_id in ids]})
    return {UUID(report_id): node for report_id, node in rows}


def append(
    connection: Connection, batch: Sequence[PreparedReport], wall_time: float, now: float
) -> None:
    """Store a batch that has at most one report of each node."""
    names = [prepared.report.node for prepared in batch]
    current_bases = {row.node: row for row in connection.execute(_SELECT_BASES, {"names": names})}
    rows, new_bases = [], []
    for prepared in batch:
        report = prepared.report
        node, report_id = report.node, str(report.id)
        base = current_bases.get(node)
        row: dict[str, Any] = {"id": report_id, "node": node}
        row |= {"received_at": wall_time, "stored_at": now}
        row["is_benchmark"] = bool(report.measurements) and not report.imported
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


def keep_last_check_reports(connection: Connection, positions: Collection[int]) -> set[int]:
    """Make each of these routine reports non-routine if it is its node's last check report.

    It is then kept for longer, as the last evidence from a node that stopped reporting. Return the
    positions of those reports.
    """
    rows = connection.execute(
        _SELECT_WITH_BASE.where(reports.c.position.in_(positions), _IS_LAST_CHECK_REPORT)
    ).all()
    for row in rows:
        body = compress(decompress(row.body, row.base_body))
        standalone = {"is_routine": False, "base": None, "body": body}
        connection.execute(update(reports).filter_by(position=row.position), standalone)
    return {row.position for row in rows}


def load(connection: Connection, ids: Collection[UUID]) -> dict[UUID, Report]:
    """Return those of these reports that are still stored."""
    rows = connection.execute(_SELECT_WITH_BASE.where(reports.c.id.in_(map(str, ids))))
    parsed = (Report.model_validate_json(decompress(row.body, row.base_body)) for row in rows)
    return {report.id: report for report in parsed}


def load_page(connection: Connection, node: str, limit: int, before: int | None) -> HistoryPage:
    """Return a page of a node's reports, newest first. A page of large reports ends early."""
    entries, size = list[HistoryEntry](), 0
    for row in _iterate_rows(connection, node, before):
        if len(entries) == limit or size > PAGE_BYTES:
            return HistoryPage(history=entries, next=row.position + 1)
        text = decompress(row.body, row.base_body)
        report, size = Report.model_validate_json(text), size + len(text)
        entries.append(HistoryEntry(received=to_datetime(row.received_at), report=report))
    return HistoryPage(history=entries, next=None)


def _dictionary(base: bytes | None) -> ZstdCompressionDict | None:
    return ZstdCompressionDict(decompress(base), DICT_TYPE_RAWCONTENT) if base else None


def _iterate_rows(connection: Connection, node: str, before: int | None) -> Iterator[Row[Any]]:
    newest_first = _SELECT_WITH_BASE.where(reports.c.node == node).order_by(
        reports.c.position.desc()
    )
    while True:
        query = newest_first if before is None else newest_first.where(reports.c.position < before)
        rows = connection.execute(query.limit(ROWS_PER_QUERY)).all()
        yield from rows
        if len(rows) < ROWS_PER_QUERY:
            return
        before = rows[-1].position


def _digest_outline(report: Report) -> str:
    """Return a digest that is the same for reports that differ only in their readings."""
    passing = Status.PASS
    not_passed = [
        (finding.check, finding.component, finding.status, finding.event)
        for finding in report.findings
        if finding.status is not passing
    ]
    outline = report.boot_id, report.inventory, report.agent, len(report.findings), not_passed
    return hashlib.blake2b(to_json(outline), digest_size=16).hexdigest()
