"""Copies a database whole, as of one moment, while servers go on writing to it.

A backup is itself a SQLite database of the same release, whichever kind it was made of.
"""

import os
import tempfile
from pathlib import Path

from sqlalchemy import URL, Connection, MetaData, Table, delete, func, insert, select

from preflight.model.errors import PreflightError
from preflight_server.store.database import connect, migrate, revision_of

ROWS_AT_ONCE = 200
VERSION_TABLE = "alembic_version"

Counts = dict[str, int]  # of rows, by table


def back_up(url: str, path: Path) -> Counts:
    """The file appears only once it is complete."""
    if path.exists():
        raise PreflightError(f"{path} exists; name a new file")
    try:
        with tempfile.TemporaryDirectory(prefix=".backup-", dir=path.parent) as folder:
            draft = Path(folder) / "draft.db"
            counts = _copy(url, _url_of(draft))
            draft.rename(path)
        directory = os.open(path.parent, os.O_RDONLY)
        os.fsync(directory)
        os.close(directory)
    except OSError as error:
        raise PreflightError(f"cannot write {path}: {error.strerror}") from error
    return counts


def restore(path: Path, url: str) -> Counts:
    """Into an empty database, in one transaction."""
    return _copy(_url_of(path), url)


def _url_of(path: Path) -> URL:
    return URL.create("sqlite", database=str(path.resolve()))


def _copy(source_url: str | URL, target_url: str | URL) -> Counts:
    with connect(source_url, must_exist=True) as source, source.read() as reading:
        revision = revision_of(reading)
        if revision is None:
            raise PreflightError(f"{source.name} is not a Preflight database")
        with connect(target_url) as target, target.write() as writing:
            if revision_of(writing):
                raise PreflightError(f"{target.name} is in use; restore into a new database")
            migrate(writing, revision)  # and no further: an older release must be able to read it
            tables = MetaData()
            tables.reflect(writing, only=lambda name, _: name != VERSION_TABLE)
            return {name: _fill(table, reading, writing) for name, table in tables.tables.items()}


def _fill(table: Table, reading: Connection, writing: Connection) -> int:
    writing.execute(delete(table))  # what the migration put there
    count = 0
    rows = reading.execute(select(table).execution_options(yield_per=ROWS_AT_ONCE)).mappings()
    for some in rows.partitions():
        writing.execute(insert(table), [dict(row) for row in some])
        count += len(some)
    serial = table.autoincrement_column
    if serial is not None and writing.dialect.name == "postgresql":
        sequence = func.pg_get_serial_sequence(table.name, serial.name)
        writing.execute(select(func.setval(sequence, func.max(serial))))
    return count
