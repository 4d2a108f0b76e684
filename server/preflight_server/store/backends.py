"""What differs between the two supported databases, SQLite and PostgreSQL."""

import fcntl
import os
import sqlite3
import time
from pathlib import Path
from typing import Any, Protocol

from sqlalchemy import URL, Connection, Engine, create_engine, event
from sqlalchemy.exc import DBAPIError

from preflight.machine.private_files import make_private_folder, open_private
from preflight.model.errors import PreflightError

LOCK_WAIT_SECONDS = 10

WAL_LIMIT_BYTES = 64 << 20

MIN_POSTGRES_VERSION = 14  # the first with idle_session_timeout
WRITER_LOCK, LEADER_LOCK = 0x7066_0001, 0x7066_0002
# A process that is frozen or cut off loses its locks after this long.
FROZEN_SECONDS = 15
STATEMENT_SECONDS = 60
POOL_SIZE = 16
# Used unless the URL sets them. Without these, dropped packets would hang the server for hours.
CONNECTION_DEFAULTS = {
    "application_name": "preflight",
    "client_encoding": "utf8",
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "tcp_user_timeout": str(FROZEN_SECONDS * 1000),
}
POSTGRES_SESSION_SETUP = f"""
    SET lock_timeout = '{LOCK_WAIT_SECONDS}s';
    SET statement_timeout = '{STATEMENT_SECONDS}s';
    SET jit = off;
    SELECT set_config('synchronous_commit', 'on', false)
    WHERE current_setting('synchronous_commit') = 'off'
"""


class Backend(Protocol):
    """The operations that `Database` needs from one kind of database."""

    name: str  # shown in messages, so it has no password
    engine: Engine
    begin_read: str
    begin_write: str

    def check(self, connection: Connection) -> None:
        """Raise `PreflightError` if the database is set up in a way that we cannot use."""

    def prepare(self) -> None:
        """Let readers and a writer work at once. This is not applied to a backup file."""

    def take_lead(self) -> bool:
        """Take or keep the leader's lock, and return whether this process holds it.

        The lock is released when the process ends.
        """

    def give_up_lead(self) -> None:
        """Release the leader's lock, if this process holds it."""

    def clock_offset(self, connection: Connection) -> float:
        """Return how many seconds the database's clock is ahead of ours."""

    def size_bytes(self, connection: Connection) -> int:
        """Return the size of the database."""


class Sqlite:
    """A SQLite database: one file, on one machine."""

    begin_read, begin_write = "BEGIN", "BEGIN IMMEDIATE"

    def __init__(self, url: URL, must_exist: bool) -> None:
        self.name = url.database or ""
        path = Path(self.name)
        if must_exist and not os.path.isfile(path):
            raise PreflightError(f"there is no database at {path}")
        try:
            make_private_folder(path.parent)
            if not path.exists():
                os.close(open_private(path))
        except OSError as error:
            raise PreflightError(f"cannot create the database {path}: {error.strerror}") from error
        connect_args = {"timeout": LOCK_WAIT_SECONDS}
        self.engine = create_engine(url, connect_args=connect_args, max_overflow=-1)
        event.listen(self.engine, "connect", _configure_sqlite)
        self._lock_path, self._lock = f"{path.resolve()}.lock", -1

    def check(self, connection: Connection) -> None:
        pass

    def prepare(self) -> None:
        with self.engine.connect() as connection:
            connection.exec_driver_sql("PRAGMA journal_mode=WAL")

    def take_lead(self) -> bool:
        try:
            if self._lock < 0:
                self._lock = open_private(self._lock_path)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            raise PreflightError(f"cannot lock {self._lock_path}: {error.strerror}") from error
        return True

    def give_up_lead(self) -> None:
        if self._lock >= 0:
            os.close(self._lock)
        self._lock = -1

    def clock_offset(self, connection: Connection) -> float:
        return 0

    def size_bytes(self, connection: Connection) -> int:
        query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        return int(connection.exec_driver_sql(query).scalar_one())


class Postgres:
    """A PostgreSQL database, which any number of server processes can share."""

    begin_read = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
    # One writer at a time, as in SQLite: the drain budget and the audit log's order depend on it.
    begin_write = f"""
        BEGIN ISOLATION LEVEL READ COMMITTED;
        SET LOCAL idle_in_transaction_session_timeout = '{FROZEN_SECONDS}s';
        SELECT pg_advisory_xact_lock({WRITER_LOCK})
    """

    def __init__(self, url: URL) -> None:
        self.name = URL.create("postgresql", url.username, None, *url[3:6]).render_as_string()
        url = url.set(drivername="postgresql+psycopg", query={**CONNECTION_DEFAULTS, **url.query})
        try:
            self.engine = create_engine(
                url,
                isolation_level="AUTOCOMMIT",  # `Database` begins transactions itself
                pool_size=POOL_SIZE,
                max_overflow=0,
                pool_timeout=LOCK_WAIT_SECONDS,
                pool_use_lifo=True,
                use_native_hstore=False,
            )
        except ImportError as error:
            fix = "pip install 'cluster-preflight[postgres]'"
            raise PreflightError(f"PostgreSQL needs psycopg; run {fix}") from error
        event.listen(self.engine, "connect", _configure_postgres)
        self._leader_connection: Connection | None = None

    def check(self, connection: Connection) -> None:
        version = connection.dialect.server_version_info or (0,)
        if version < (MIN_POSTGRES_VERSION,):
            raise PreflightError(
                f"{self.name} is PostgreSQL {version[0]}; "
                f"upgrade to {MIN_POSTGRES_VERSION} or later"
            )
        encoding = connection.exec_driver_sql("SHOW server_encoding").scalar()
        if encoding != "UTF8":
            raise PreflightError(
                f"{self.name} has the encoding {encoding}; "
                "create one with `createdb --encoding UTF8 --template template0`"
            )

    def prepare(self) -> None:
        pass

    def take_lead(self) -> bool:
        """Take or keep the lock. It belongs to a session, which each call keeps alive."""
        try:
            if self._leader_connection is None:
                self._leader_connection = self.engine.connect()
                self._leader_connection.exec_driver_sql(
                    f"SET idle_session_timeout = '{FROZEN_SECONDS}s'"
                )
            query = f"SELECT pg_try_advisory_lock({LEADER_LOCK})"
            return bool(self._leader_connection.exec_driver_sql(query).scalar())
        except DBAPIError:
            self.give_up_lead()
            raise

    def give_up_lead(self) -> None:
        if self._leader_connection is not None:
            self._leader_connection.invalidate()  # or the pool would keep the session open
            self._leader_connection.close()
        self._leader_connection = None

    def clock_offset(self, connection: Connection) -> float:
        before = time.time()
        query = "SELECT extract(epoch FROM clock_timestamp())"
        database_time = float(connection.exec_driver_sql(query).scalar_one())
        # The clock was read between our two readings, so only an offset beyond them is certain.
        return database_time - min(max(database_time, before), time.time())

    def size_bytes(self, connection: Connection) -> int:
        query = "SELECT pg_database_size(current_database())"
        return int(connection.exec_driver_sql(query).scalar_one())


def _configure_sqlite(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None  # `Database` begins transactions itself
    connection.execute("PRAGMA synchronous=FULL")
    # The write-ahead log grows during a backup, and would otherwise never shrink again.
    connection.execute(f"PRAGMA journal_size_limit={WAL_LIMIT_BYTES}")


def _configure_postgres(connection: Any, _: object) -> None:
    connection.execute(POSTGRES_SESSION_SETUP)
    connection.commit()
