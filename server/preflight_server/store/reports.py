"""Every report that was accepted, as it was sent, in order of arrival.

One that differs from its node's last only in its figures is routine, and is stored as the
difference from the last one that was not.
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
from preflight.model.units import moment
from preflight_server.store.sql import among, upsert
from preflight_server.store.tables import bases, reports

# MERGED: A report on disk: a Zstandard frame of its JSON.  A routine report has an earlier one's
# JSON as its dictionary, as with `zstd --patch-from`. It then takes up only what has changed, and
# nothing is lost. The dictionary is the bytes that were stored, never a model written out again,
# so any release can unpack it.


LEVEL = 3


def pack(text: bytes, base: bytes | None = None) -> bytes:
    """`base` is a report that was packed without one."""
    return ZstdCompressor(LEVEL, _dictionary(base), write_checksum=True).compress(text)


def unpack(packed: bytes, base: bytes | None = None) -> bytes:
    return ZstdDecompressor(_dictionary(base)).decompress(packed)


def unpacker(base_text: bytes) -> Callable[[bytes], bytes]:
    """For several that were packed against one base, which is already unpacked."""
    return ZstdDecompressor(ZstdCompressionDict(base_text, DICT_TYPE_RAWCONTENT)).decompress


def _dictionary(base: bytes | None) -> ZstdCompressionDict | None:
    return ZstdCompressionDict(unpack(base), DICT_TYPE_RAWCONTENT) if base else None


BASE_SECONDS = 86400  # how long one report serves as a base, and so must outlive the routine ones
PAGE_BYTES = 16 << 20
READ_AT_ONCE = 16

_SENDERS = select(reports.c.id, reports.c.node).where(among(reports.c.id, "ids"))
_BASES = (
    select(bases.c.node, bases.c.outline, reports.c.position, reports.c.stored_at, reports.c.body)
    .join_from(bases, reports, bases.c.report == reports.c.id)
    .where(among(bases.c.node))
)
_base = reports.alias("base")
_PACKED = select(reports, _base.c.body.label("base_body")).outerjoin(
    _base, reports.c.base == _base.c.position
)
_later = reports.alias("later")
_IS_NODES_LAST = ~exists().where(
    _later.c.node == reports.c.node, _later.c.position > reports.c.position, ~_later.c.is_benchmark
)
_INSERT = insert(reports)


@dataclass(frozen=True)
class Draft:
    """All that can be worked out before the write lock is taken."""

    report: Report
    text: bytes
    outline: str | None  # alike for reports that differ only in their figures

    @classmethod
    def of(cls, report: Report, as_sent: bytes | None = None) -> "Draft":
        is_unique = report.measurements or report.checksums or report.imported
        text = as_sent or report.to_json().encode()
        return cls(report, text, None if is_unique else _outline(report))


def senders(connection: Connection, ids: Collection[UUID]) -> dict[UUID, str]:
    """The node under which each of these ids is already stored, if it is."""
    rows = connection.execute(_SENDERS, {"ids": [str(each) for each in ids]})
    return {UUID(each): node for each, node in rows}


def append(connection: Connection, drafts: Sequence[Draft], wall_time: float, now: float) -> None:
    """At most one of each node."""
    names = [draft.report.node for draft in drafts]
    known = {row.node: row for row in connection.execute(_BASES, {"names": names})}
    rows, new_bases = [], []
    for draft in drafts:
        node, report, base = draft.report.node, str(draft.report.id), known.get(draft.report.node)
        row: dict[str, Any] = {"id": report, "node": node}
        row |= {"received_at": wall_time, "stored_at": now}
        row["is_benchmark"] = bool(draft.report.measurements) and not draft.report.imported
        if base and base.outline == draft.outline and now - base.stored_at < BASE_SECONDS:
            row |= {"is_routine": True, "base": base.position, "body": pack(draft.text, base.body)}
        else:
            row |= {"is_routine": False, "base": None, "body": pack(draft.text)}
            if draft.outline:
                new_bases.append({"node": node, "report": report, "outline": draft.outline})
        rows.append(row)
    connection.execute(_INSERT, rows)
    upsert(connection, bases, new_bases)


def keep_last_checks(connection: Connection, positions: Collection[int]) -> set[int]:
    """Of these routine reports, each that is its node's last is stored whole, and is routine no
    longer: it is what the node said before it fell silent. Gives their positions.
    """
    rows = connection.execute(
        _PACKED.where(reports.c.position.in_(positions), _IS_NODES_LAST)
    ).all()
    for row in rows:
        whole = {"is_routine": False, "base": None, "body": pack(unpack(row.body, row.base_body))}
        connection.execute(update(reports).filter_by(position=row.position), whole)
    return {row.position for row in rows}


def load(connection: Connection, ids: Collection[UUID]) -> dict[UUID, Report]:
    """Those that are still kept."""
    rows = connection.execute(_PACKED.where(reports.c.id.in_(map(str, ids))))
    found = (Report.model_validate_json(unpack(row.body, row.base_body)) for row in rows)
    return {report.id: report for report in found}


def page(connection: Connection, node: str, limit: int, before: int | None) -> HistoryPage:
    """Newest first. A page of large reports ends early."""
    entries, size = list[HistoryEntry](), 0
    for row in _rows_of(connection, node, before):
        if len(entries) == limit or size > PAGE_BYTES:
            return HistoryPage(history=entries, next=row.position + 1)
        text = unpack(row.body, row.base_body)
        report, size = Report.model_validate_json(text), size + len(text)
        entries.append(HistoryEntry(received=moment(row.received_at), report=report))
    return HistoryPage(history=entries, next=None)


def _rows_of(connection: Connection, node: str, before: int | None) -> Iterator[Row[Any]]:
    theirs = _PACKED.where(reports.c.node == node).order_by(reports.c.position.desc())
    while True:
        query = theirs if before is None else theirs.where(reports.c.position < before)
        rows = connection.execute(query.limit(READ_AT_ONCE)).all()
        yield from rows
        if len(rows) < READ_AT_ONCE:
            return
        before = rows[-1].position


def _outline(report: Report) -> str:
    passing = Status.PASS
    others = [
        (f.check, f.component, f.status, f.event)
        for f in report.findings
        if f.status is not passing
    ]
    gist = report.boot_id, report.inventory, report.agent, len(report.findings), others
    return hashlib.blake2b(to_json(gist), digest_size=16).hexdigest()
