"""Reads what is on record about particular parts, by serial number, for their evidence."""

from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import Any

from sqlalchemy import Connection, Row, select, true

from preflight.model.hardware import IdentifiedPart
from preflight.model.report import Report
from preflight_server.store.reports import decompress
from preflight_server.store.tables import faults, part_periods, reports

MAX_ROWS = 200
MAX_BENCHMARKS = 10  # of each node

_PERIOD = part_periods.c


def parts_at(connection: Connection, node: str, wall_time: float) -> list[IdentifiedPart]:
    """Return the last part that had been fitted at each of a node's addresses by that time."""
    query = select(*_PERIOD["component", "address", "serial"]).filter_by(node=node)
    query = query.where(_PERIOD.began_at <= wall_time).order_by(_PERIOD.position)
    return sorted({row.address: IdentifiedPart(*row) for row in connection.execute(query)}.values())


def load_periods(connection: Connection, serials: Collection[str]) -> Sequence[Row[Any]]:
    """Return the latest periods that these parts spent in any node, oldest first."""
    query = select(part_periods).where(_PERIOD.serial.in_(serials))
    return connection.execute(query.order_by(_PERIOD.position.desc()).limit(MAX_ROWS)).all()[::-1]


def load_faults(connection: Connection, node: str, serials: Collection[str]) -> Sequence[Row[Any]]:
    """Return the latest faults of a node, and of these parts in any node, oldest first."""
    query = select(faults).where((faults.c.node == node) | faults.c.serial.in_(serials))
    return connection.execute(query.order_by(faults.c.position.desc()).limit(MAX_ROWS)).all()[::-1]


def load_benchmarks(connection: Connection, node: str) -> Iterator[Report]:
    """Yield a node's latest benchmark reports, newest first, apart from imported ones."""
    query = select(reports.c.body).where(reports.c.node == node, reports.c.is_benchmark == true())
    query = query.order_by(reports.c.stored_at.desc(), reports.c.position.desc())
    bodies = connection.scalars(query.limit(MAX_ROWS)).all()
    found = (Report.model_validate_json(decompress(body)) for body in bodies)
    yield from islice((report for report in found if not report.imported), MAX_BENCHMARKS)
