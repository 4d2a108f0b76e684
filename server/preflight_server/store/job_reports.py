"""A few of each node's reports from around a job, whatever its length."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

from pydantic import AwareDatetime, ValidationError
from sqlalchemy import Connection, Row, Select, false, func, select

from preflight.analysis.slow_job.evidence import Look
from preflight.model.report import Finding, Inventory, Record, Telemetry
from preflight_server.store.reports import unpack, unpacker
from preflight_server.store.sql import among
from preflight_server.store.tables import nodes, reports

# Of the reports that brought news, only a node's last few are read.
MOST_NEWS = 8

# Hundreds of findings are parsed only if one of them matters. A quote within a text is escaped.
_HAS_A_CHECK = re.compile(rb'"check"\s*:\s*"(?!bench\.)')
_HAS_A_PROBLEM = re.compile(rb'status"\s*:\s*"(?!pass"|skip")')

_CHECKS = select(reports.c.position).where(reports.c.node == nodes.c.name, ~reports.c.is_benchmark)


class _Figures(Record):
    """All that a routine report does not share with its base."""

    time: AwareDatetime
    backlog: bool = False
    telemetry: Telemetry | None = None


class _Outline(_Figures):
    boot_id: str | None = None
    uptime: float | None = None
    imported: bool = False
    simulated: bool = False
    inventory: Inventory | None = None


class _Findings(Record):
    findings: Sequence[Finding] = ()


def position_at(connection: Connection, wall_time: float) -> int:
    """Reports up to this position had arrived by then. It bisects, so ingest needs no index."""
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


def last_up_to(
    connection: Connection, names: Collection[str], position: int, count: int
) -> dict[str, list[int]]:
    theirs = _CHECKS.where(reports.c.position <= position).order_by(reports.c.position.desc())
    return _of_each(connection, names, [theirs.offset(k).limit(1) for k in range(count)])


def first_after(
    connection: Connection, names: Collection[str], position: int
) -> dict[str, list[int]]:
    theirs = _CHECKS.where(reports.c.position > position).order_by(reports.c.position)
    return _of_each(connection, names, [theirs.limit(1)])


def news_between(
    connection: Connection, names: Collection[str], after: int, up_to: int
) -> dict[str, list[int]]:
    """Those that were not routine, the newest first, and one more than MOST_NEWS if it has more."""
    position, stored_at = reports.c.position, reports.c.stored_at
    first = select(stored_at).where(position > after).order_by(position).limit(1)
    last = select(stored_at).where(position <= up_to).order_by(position.desc()).limit(1)
    times = connection.scalar(first), connection.scalar(last)
    if None in times:
        return {}
    # By age, and not by the index of nodes, which would lead through all their routine reports.
    rank = func.row_number().over(partition_by=reports.c.node + "", order_by=position.desc())
    news = select(reports.c.node, position, rank.label("rank")).where(
        reports.c.is_routine == false(),
        stored_at.between(*times),
        ~reports.c.is_benchmark,
        among(reports.c.node + ""),
        (position + 0).between(after + 1, up_to),
    )
    ranked = news.subquery().c
    query = select(ranked.node, ranked.position).where(ranked.rank <= MOST_NEWS + 1)
    found = defaultdict(list)
    for name, each in connection.execute(query.order_by(ranked.rank), {"names": names}):
        found[name].append(each)
    return found


def read(connection: Connection, positions: Iterable[int]) -> dict[str, list[Look]]:
    """By node, the oldest first. Imported logs and liveness tests are left out."""
    rows = _rows(connection, positions)
    lacking = {row.base for row in rows.values() if row.base} - rows.keys()
    bases, by_base = rows | _rows(connection, lacking), defaultdict(list)
    for row in rows.values():
        by_base[row.base or row.position].append(row)
    found = defaultdict[str, list[Look]](list)
    for base, theirs in by_base.items():
        found[bases[base].node] += _looks(bases[base], theirs)
    return {name: sorted(looks, key=lambda look: look.time) for name, looks in found.items()}


def _of_each(
    connection: Connection, names: Collection[str], queries: Iterable[Select[Any]]
) -> dict[str, list[int]]:
    columns = [query.scalar_subquery() for query in queries]
    query = select(nodes.c.name, *columns).where(among(nodes.c.name))
    rows = connection.execute(query, {"names": names})
    return {name: [each for each in found if each is not None] for name, *found in rows}


def _rows(connection: Connection, positions: Iterable[int]) -> dict[int, Row[Any]]:
    wanted = reports.c.position, reports.c.node, reports.c.received_at, reports.c.base
    query = select(*wanted, reports.c.body).where(reports.c.position.in_(set(positions)))
    return {row.position: row for row in connection.execute(query.order_by(wanted[0])).all()}


def _looks(base: Row[Any], rows: list[Row[Any]]) -> list[Look]:
    """A routine report has its base's boot, inventory and problems, so they are parsed once."""
    text = unpack(base.body)
    outline, unpack_routine = _Outline.model_validate_json(text), unpacker(text)
    if outline.imported or not _HAS_A_CHECK.search(text):
        return []
    texts = [unpack_routine(row.body) if row.base else text for row in rows]
    problems = []
    if _HAS_A_PROBLEM.search(text):
        latest = _Findings.model_validate_json(texts[-1])  # whose messages are the freshest
        problems = [finding for finding in latest.findings if finding.status.is_problem]
    booted_at = None if outline.uptime is None else _time(outline, base) - outline.uptime
    looks = []
    for row, each in zip(rows, texts, strict=True):
        own = _figures(each) if row.base else outline
        shared = outline.boot_id, outline.inventory, problems
        looks.append(Look(_time(own, row), *shared, own.telemetry, outline.simulated, booted_at))
    return looks


def _figures(text: bytes) -> _Figures:
    """Nearly all of an agent's report lies between these two keys, and need not be parsed."""
    first, last = text.find(b',"inventory":'), text.rfind(b',"telemetry":')
    if 0 < first < last and text.find(b"backlog", first, last) < 0:
        with suppress(ValidationError):  # as it is if either key is not the report's own
            figures = _Figures.model_validate_json(text[:first] + text[last:])
            if figures.telemetry:
                return figures
    return _Figures.model_validate_json(text)


def _time(report: _Figures, row: Row[Any]) -> float:
    """By the server's clock, unless it was sent after the fact."""
    received_at: float = row.received_at
    return min(report.time.timestamp(), received_at) if report.backlog else received_at
