"""PostgreSQL: one database, for any number of server processes."""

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

# MERGED: What SQLite and PostgreSQL each do in their own way.


LOCK_WAIT_SECONDS = 10


class Backend(Protocol):
    name: str  # for people, and so without the password
    engine: Engine
    begin_read: str
    begin_write: str

    def check(self, connection: Connection) -> None:
        """Refuses a database that is set up in a way that we cannot work with."""

    def prepare(self) -> None:
        """For readers and a writer at once. A backup is spared this."""

    def take_lead(self) -> bool:
        """Whether this process holds the lock that only one can. It ends with the process."""

    def give_up_lead(self) -> None: ...

    def clock_offset(self, connection: Connection) -> float:
        """How far the database's clock is ahead of ours."""

    def size_bytes(self, connection: Connection) -> int: ...


# MERGED: SQLite: one file, for one server process.


LOG_LIMIT_BYTES = 64 << 20


class Sqlite:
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
        patience = {"timeout": LOCK_WAIT_SECONDS}
        self.engine = create_engine(url, connect_args=patience, max_overflow=-1)
        event.listen(self.engine, "connect", _configure)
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


def _configure(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None  # `Database` begins transactions itself
    connection.execute("PRAGMA synchronous=FULL")
    # A backup keeps the log from being reused, and it would otherwise stay that large.
    connection.execute(f"PRAGMA journal_size_limit={LOG_LIMIT_BYTES}")


OLDEST_VERSION = 14  # the first with idle_session_timeout
WRITER_LOCK, LEADER_LOCK = 0x7066_0001, 0x7066_0002
# A process that is frozen or cut off loses its locks after this long.
FROZEN_SECONDS = 15
STATEMENT_SECONDS = 60
CONNECTIONS = 16
# What the URL does not say. Without these, a network that drops packets would hang us for hours.
CONNECTION_DEFAULTS = {
    "application_name": "preflight",
    "client_encoding": "utf8",
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "tcp_user_timeout": str(FROZEN_SECONDS * 1000),
}
SESSION = f"""
    SET lock_timeout = '{LOCK_WAIT_SECONDS}s';
    SET statement_timeout = '{STATEMENT_SECONDS}s';
    SET jit = off;
    SELECT set_config('synchronous_commit', 'on', false)
    WHERE current_setting('synchronous_commit') = 'off'
"""


class Postgres:
    begin_read = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
    # One writer at a time, as in SQLite: the drain budget and the audit log's order rest on it.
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
                pool_size=CONNECTIONS,
                max_overflow=0,
                pool_timeout=LOCK_WAIT_SECONDS,
                pool_use_lifo=True,
                use_native_hstore=False,
            )
        except ImportError as error:
            fix = "pip install 'cluster-preflight[postgres]'"
            raise PreflightError(f"PostgreSQL needs psycopg; run {fix}") from error
        event.listen(self.engine, "connect", _configure_postgres)
        self._leading: Connection | None = None

    def check(self, connection: Connection) -> None:
        version = connection.dialect.server_version_info or (0,)
        if version < (OLDEST_VERSION,):
            raise PreflightError(
                f"{self.name} is PostgreSQL {version[0]}; upgrade to {OLDEST_VERSION} or later"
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
        """The lock is a session's, and asking again keeps that session alive."""
        try:
            if self._leading is None:
                self._leading = self.engine.connect()
                self._leading.exec_driver_sql(f"SET idle_session_timeout = '{FROZEN_SECONDS}s'")
            held = f"SELECT pg_try_advisory_lock({LEADER_LOCK})"
            return bool(self._leading.exec_driver_sql(held).scalar())
        except DBAPIError:
            self.give_up_lead()
            raise

    def give_up_lead(self) -> None:
        if self._leading is not None:
            self._leading.invalidate()  # closes the session, which the pool would keep open
            self._leading.close()
        self._leading = None

    def clock_offset(self, connection: Connection) -> float:
        before = time.time()
        query = "SELECT extract(epoch FROM clock_timestamp())"
        theirs = float(connection.exec_driver_sql(query).scalar_one())
        # It was read at some moment between these two, so only what lies outside is certain.
        return theirs - min(max(theirs, before), time.time())

    def size_bytes(self, connection: Connection) -> int:
        query = "SELECT pg_database_size(current_database())"
        return int(connection.exec_driver_sql(query).scalar_one())


def _configure_postgres(connection: Any, _: object) -> None:
    connection.execute(SESSION)
    connection.commit()
