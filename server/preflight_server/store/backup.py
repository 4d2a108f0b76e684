"""Backs up and restores a database, as of one moment, while servers keep writing to it.

A backup is always a SQLite file, with the same schema revision as the database it was made from.
"""

import os
import tempfile
from pathlib import Path

from sqlalchemy import URL, Connection, MetaData, Table, delete, func, insert, select

from preflight.model.errors import PreflightError
from preflight_server.store.database import connect, migrate, schema_revision

BATCH_ROWS = 200
VERSION_TABLE = "alembic_version"

RowCounts = dict[str, int]  # by table


def back_up(url: str, path: Path) -> RowCounts:
    """Copy the database to a new file, which appears only once it is complete."""
    if path.exists():
        raise PreflightError(f"{path} exists; choose a new file name")
    try:
        with tempfile.TemporaryDirectory(prefix=".backup-", dir=path.parent) as folder:
            temporary = Path(folder) / "draft.db"
            counts = _copy(url, _sqlite_url(temporary))
            temporary.rename(path)
        directory = os.open(path.parent, os.O_RDONLY)
        os.fsync(directory)
        os.close(directory)
    except OSError as error:
        raise PreflightError(f"cannot write {path}: {error.strerror}") from error
    return counts


def restore(path: Path, url: str) -> RowCounts:
    """Copy a backup into an empty database, in one transaction."""
    return _copy(_sqlite_url(path), url)


def _sqlite_url(path: Path) -> URL:
    return URL.create("sqlite", database=str(path.resolve()))


def _copy(source_url: str | URL, target_url: str | URL) -> RowCounts:
    with connect(source_url, must_exist=True) as source, source.read() as reader:
        revision = schema_revision(reader)
        if revision is None:
            raise PreflightError(f"{source.name} is not a Preflight database")
        with connect(target_url) as target, target.write() as writer:
            if schema_revision(writer):
                raise PreflightError(f"{target.name} is in use; restore into a new database")
            migrate(writer, revision)  # no further, so that an older release can read it
            tables = MetaData()
            tables.reflect(writer, only=lambda name, _: name != VERSION_TABLE)
            return {
                name: _copy_rows(table, reader, writer) for name, table in tables.tables.items()
            }


def _copy_rows(table: Table, reader: Connection, writer: Connection) -> int:
    writer.execute(delete(table))  # what the migration put there
    count = 0
    query = select(table).execution_options(yield_per=BATCH_ROWS)
    for batch in reader.execute(query).mappings().partitions():
        writer.execute(insert(table), [dict(row) for row in batch])
        count += len(batch)
    serial = table.autoincrement_column
    if serial is not None and writer.dialect.name == "postgresql":
        sequence = func.pg_get_serial_sequence(table.name, serial.name)
        writer.execute(select(func.setval(sequence, func.max(serial))))
    return count
