"""Opens a SQLite or PostgreSQL database, upgrades its schema, and provides transactions."""

import fcntl
import os
import sqlite3
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import URL, Connection, Engine, create_engine, event, exc, make_url

from preflight.machine.files import make_private_folder, open_private
from preflight.model.base_record import clip
from preflight.model.errors import PreflightError
from preflight.version import __version__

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

EXAMPLE_URLS = "sqlite:////var/lib/preflight/server.db or postgresql://preflight@db/preflight"
MIGRATIONS = "preflight_server:migrations"
BUG_ERRORS = (exc.DataError, exc.IntegrityError, exc.ProgrammingError)


class UnavailableError(PreflightError):
    """The database is down, full or busy. The request can be retried."""


class Database(ABC):
    """An open database: its transactions, its leader's lock and its clock."""

    name: str  # shown in messages, so it has no password
    engine: Engine
    begin_read: str
    size_query: str

    def __init__(self) -> None:
        # Queueing here is fairer than SQLite's sleep-and-retry, and ties up no connection.
        self._write_lock, self._leader_lock = threading.Lock(), threading.Lock()
        self._clock_offset = 0.0
        # When a write first failed, by `time.monotonic`. Only a test write clears it.
        self.failing_since: float | None = None

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """Open a read-only transaction, which sees one state and never waits for a writer."""
        with _translate_outages(), self.engine.begin() as connection:
            connection.exec_driver_sql(self.begin_read)
            yield connection

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """Open a write transaction: one at a time among all processes, and on disk once it ends."""
        try:
            with (
                lock_with_timeout(self._write_lock),
                _translate_outages(),
                self.engine.begin() as connection,
            ):
                self._begin_write(connection)
                yield connection
        except (UnavailableError, exc.DBAPIError):
            self.note_failed_write()
            raise

    def note_failed_write(self) -> None:
        """Start counting an outage, unless one is under way."""
        self.failing_since = self.failing_since or time.monotonic()

    def take_lead(self) -> bool:
        """Take or keep the lead, and return whether we have it. A leader must keep calling this."""
        with lock_with_timeout(self._leader_lock), _translate_outages():
            return self._take_lock()

    def give_up_lead(self) -> None:
        """Stop being the leader."""
        with lock_with_timeout(self._leader_lock):
            self._release_lock()

    def clock(self) -> float:
        """Return the time by the database's clock, on which servers on several machines agree."""
        return time.time() + self._clock_offset

    def sync_clock(self) -> None:  # noqa: B027
        """Measure how far the database's clock is from ours, if it has one of its own."""

    def size_bytes(self) -> int:
        """Return the size of the database."""
        with self.read() as connection:
            return int(connection.exec_driver_sql(self.size_query).scalar_one())

    def close(self) -> None:
        """Give up the lead and close all connections."""
        self.give_up_lead()
        self.engine.dispose()

    @abstractmethod
    def _begin_write(self, connection: Connection) -> None:
        """Begin a transaction, once no other process is writing."""

    @abstractmethod
    def _take_lock(self) -> bool:
        """Take or keep the leader's lock, which is released when the process ends."""

    @abstractmethod
    def _release_lock(self) -> None: ...


class Sqlite(Database):
    """A SQLite database: one file, on one machine."""

    begin_read = "BEGIN"
    size_query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"

    def __init__(self, url: URL, must_exist: bool) -> None:
        super().__init__()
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

    def _begin_write(self, connection: Connection) -> None:
        # SQLite's waiter only polls, so a process that writes again at once would starve it. So
        # the waiter holds a turnstile: a POSIX lock, which is independent of the leader's flock.
        deadline = time.monotonic() + LOCK_WAIT_SECONDS
        with ExitStack() as stack:
            with suppress(OSError):  # without the file, no server has run here
                turnstile = stack.enter_context(open(self._lock_path, "r+b", buffering=0))
                while not _try_lock(turnstile.fileno()) and time.monotonic() < deadline:
                    time.sleep(0.001)
            connection.exec_driver_sql("BEGIN IMMEDIATE")

    def _take_lock(self) -> bool:
        try:
            if self._lock < 0:
                self._lock = open_private(self._lock_path)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            raise PreflightError(f"cannot lock {self._lock_path}: {error.strerror}") from error
        return True

    def _release_lock(self) -> None:
        if self._lock >= 0:
            os.close(self._lock)
        self._lock = -1


class Postgres(Database):
    """A PostgreSQL database, which any number of server processes can share."""

    begin_read = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
    # One writer at a time, as in SQLite: the drain budget and the audit log's order depend on it.
    begin_write = f"""
        BEGIN ISOLATION LEVEL READ COMMITTED;
        SET LOCAL idle_in_transaction_session_timeout = '{FROZEN_SECONDS}s';
        SELECT pg_advisory_xact_lock({WRITER_LOCK})
    """
    size_query = "SELECT pg_database_size(current_database())"

    def __init__(self, url: URL) -> None:
        super().__init__()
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
        self._session: Connection | None = None  # the one that holds the leader's lock

    def check(self, connection: Connection) -> None:
        """Raise `PreflightError` if the database is set up in a way that we cannot use."""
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

    def _begin_write(self, connection: Connection) -> None:
        connection.exec_driver_sql(self.begin_write)

    def _take_lock(self) -> bool:
        """Take or keep the lock. It belongs to a session, which each call keeps alive."""
        try:
            if self._session is None:
                self._session = self.engine.connect()
                self._session.exec_driver_sql(f"SET idle_session_timeout = '{FROZEN_SECONDS}s'")
            query = f"SELECT pg_try_advisory_lock({LEADER_LOCK})"
            return bool(self._session.exec_driver_sql(query).scalar())
        except exc.DBAPIError:
            self._release_lock()
            raise

    def _release_lock(self) -> None:
        if self._session is not None:
            self._session.invalidate()  # or the pool would keep the session open
            self._session.close()
        self._session = None

    def sync_clock(self) -> None:
        query = "SELECT extract(epoch FROM clock_timestamp())"
        with self.read() as connection:
            before = time.time()
            theirs = float(connection.exec_driver_sql(query).scalar_one())
            # It was read between our two readings, so only an offset beyond them is certain.
            self._clock_offset = theirs - min(max(theirs, before), time.time())


@contextmanager
def lock_with_timeout(
    lock: threading.Lock, busy: str = "the database is busy", seconds: float = LOCK_WAIT_SECONDS
) -> Iterator[None]:
    """Hold a lock during the block, or raise `UnavailableError(busy)` after waiting too long."""
    if not lock.acquire(timeout=seconds):
        raise UnavailableError(busy)
    try:
        yield
    finally:
        lock.release()


@contextmanager
def open_database(url: str, must_exist: bool = False) -> Iterator[Database]:
    """Open a database, and create or upgrade its tables if needed."""
    with connect(url, must_exist) as database:
        if isinstance(database, Sqlite):  # let readers and a writer work at once; not for a backup
            with _translate_outages(), database.engine.connect() as connection:
                connection.exec_driver_sql("PRAGMA journal_mode=WAL")
        with database.read() as connection:
            is_behind = schema_revision(connection) != _scripts().get_current_head()
        if is_behind:
            with database.write() as connection:
                migrate(connection)
        yield database


@contextmanager
def connect(url: str | URL, must_exist: bool = False) -> Iterator[Database]:
    """Open a database without changing its tables. Refuse one written by a newer release."""
    with closing(database_at(url, must_exist)) as database:
        try:
            with database.read() as connection:
                if isinstance(database, Postgres):
                    database.check(connection)
                revision = schema_revision(connection)
            database.sync_clock()
        except (UnavailableError, exc.ProgrammingError) as error:
            cause = _driver_message(error.__cause__ or error)
            raise PreflightError(f"cannot open the database {database.name}: {cause}") from error
        if revision not in (None, *(script.revision for script in _scripts().walk_revisions())):
            raise PreflightError(
                f"{database.name} was written by a newer preflight than this one ({__version__}) "
                "and was not changed; upgrade, or restore a backup from before the upgrade"
            )
        yield database


def schema_revision(connection: Connection) -> str | None:
    """Return the schema's revision, or None if the database has no Preflight tables."""
    return MigrationContext.configure(connection).get_current_revision()


def migrate(connection: Connection, revision: str = "head") -> None:
    """Upgrade the schema in the caller's transaction, so that a failure changes nothing."""
    try:
        command.upgrade(_alembic_config(connection), revision)
    except exc.ProgrammingError as error:  # such as a role that may not create tables
        cause = _driver_message(error)
        raise PreflightError(f"cannot set up the database's tables: {cause}") from error


def database_at(url: str | URL, must_exist: bool) -> Database:
    """Return the database at a URL, without connecting to it yet."""
    try:
        parsed = make_url(url)
    except (exc.ArgumentError, ValueError):  # its message may contain the password
        raise PreflightError(f"the database setting is not a URL like {EXAMPLE_URLS}") from None
    if parsed.drivername in ("postgresql", "postgres", "postgresql+psycopg"):
        # The rest of the password would be parsed as the host name, and shown in errors.
        if str(url).partition("://")[2].partition(":")[2].count("@") > 1:
            raise PreflightError("the database's password contains an @; write it as %40")
        return Postgres(parsed)
    is_plain_file = parsed == URL.create("sqlite", database=parsed.database)  # no host or query
    if not is_plain_file or parsed.database in (None, "", ":memory:"):
        raise PreflightError(
            f"the database must be a SQLite file or PostgreSQL, as in {EXAMPLE_URLS}"
        )
    if str(parsed.database).startswith("~"):
        raise PreflightError(f"give the database's full path, without ~, as in {EXAMPLE_URLS}")
    return Sqlite(parsed, must_exist)


def _scripts() -> ScriptDirectory:
    return ScriptDirectory.from_config(_alembic_config())


def _alembic_config(connection: Connection | None = None) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", MIGRATIONS)
    return config


@contextmanager
def _translate_outages() -> Iterator[None]:
    """Turn the driver's errors into `UnavailableError`, except those that mean a bug."""
    try:
        yield
    except BUG_ERRORS:
        raise
    except exc.TimeoutError as error:
        raise UnavailableError("the database is busy") from error
    except exc.DBAPIError as error:
        raise UnavailableError(f"the database failed: {_driver_message(error)}") from error


def _driver_message(error: BaseException) -> str:
    """Return the driver's own message. SQLAlchemy's would add the statement and its values."""
    return clip(str(getattr(error, "orig", error)).partition("\n")[0])


def _try_lock(descriptor: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _configure_sqlite(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None  # `Database` begins transactions itself
    connection.execute("PRAGMA synchronous=FULL")
    # The write-ahead log grows during a backup, and would otherwise never shrink again.
    connection.execute(f"PRAGMA journal_size_limit={WAL_LIMIT_BYTES}")


def _configure_postgres(connection: Any, _: object) -> None:
    connection.execute(POSTGRES_SESSION_SETUP)
    connection.commit()
