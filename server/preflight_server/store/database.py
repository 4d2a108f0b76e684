"""Opens the database, brings its schema up to date, and provides transactions."""

import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import URL, Connection, exc, make_url

from preflight.model.errors import PreflightError
from preflight.model.record import clip
from preflight.version import __version__
from preflight_server.store.backends import LOCK_WAIT_SECONDS, Backend, Postgres, Sqlite

EXAMPLE_URLS = "sqlite:////var/lib/preflight/server.db or postgresql://preflight@db/preflight"
MIGRATIONS = "preflight_server:migrations"
BUG_ERRORS = (exc.DataError, exc.IntegrityError, exc.ProgrammingError)


class UnavailableError(PreflightError):
    """The database is down, full or busy. The request can be retried."""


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


class Database:
    """An open database: its transactions, its leader's lock and its clock."""

    def __init__(self, backend: Backend) -> None:
        self.name, self._backend = backend.name, backend
        # Queueing here is fairer than SQLite's sleep-and-retry, and ties up no connection.
        self._write_lock, self._leader_lock = threading.Lock(), threading.Lock()
        self._clock_offset = 0.0
        # When a write first failed, by `time.monotonic`. Only the heartbeat's test write clears it.
        self.failing_since: float | None = None

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """Open a read-only transaction, which sees one state and never waits for a writer."""
        with _translate_outages(), self._backend.engine.begin() as connection:
            connection.exec_driver_sql(self._backend.begin_read)
            yield connection

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """Open a write transaction. Its changes are on disk once the block ends.

        Only one runs at a time, among all processes.
        """
        try:
            with (
                lock_with_timeout(self._write_lock),
                _translate_outages(),
                self._backend.engine.begin() as connection,
            ):
                connection.exec_driver_sql(self._backend.begin_write)
                yield connection
        except (UnavailableError, exc.DBAPIError):
            self.failing_since = self.failing_since or time.monotonic()
            raise

    def prepare(self) -> None:
        """Let readers and a writer work at once."""
        with _translate_outages():
            self._backend.prepare()

    def take_lead(self) -> bool:
        """Try to become or stay the leader, and return whether this process leads.

        A leader must keep calling this, or it may lose the lead.
        """
        with lock_with_timeout(self._leader_lock), _translate_outages():
            return self._backend.take_lead()

    def give_up_lead(self) -> None:
        """Stop being the leader."""
        with lock_with_timeout(self._leader_lock):
            self._backend.give_up_lead()

    def clock(self) -> float:
        """Return the time by the database's clock, on which servers on several machines agree."""
        return time.time() + self._clock_offset

    def sync_clock(self) -> None:
        """Measure how far the database's clock is from ours."""
        with self.read() as connection:
            self._clock_offset = self._backend.clock_offset(connection)

    def size_bytes(self) -> int:
        """Return the size of the database."""
        with self.read() as connection:
            return self._backend.size_bytes(connection)

    def close(self) -> None:
        """Give up the lead and close all connections."""
        self.give_up_lead()
        self._backend.engine.dispose()


@contextmanager
def open_database(url: str, must_exist: bool = False) -> Iterator[Database]:
    """Open a database, and create or upgrade its tables if needed."""
    with connect(url, must_exist) as database:
        database.prepare()
        with database.read() as connection:
            is_behind = schema_revision(connection) != _scripts().get_current_head()
        if is_behind:
            with database.write() as connection:
                migrate(connection)
        yield database


@contextmanager
def connect(url: str | URL, must_exist: bool = False) -> Iterator[Database]:
    """Open a database without changing its tables. Refuse one written by a newer release."""
    backend = _create_backend(url, must_exist)
    with closing(Database(backend)) as database:
        try:
            with database.read() as connection:
                backend.check(connection)
                revision = schema_revision(connection)
            database.sync_clock()
        except (UnavailableError, exc.ProgrammingError) as error:
            cause = _driver_message(error.__cause__ or error)
            raise PreflightError(f"cannot open the database {backend.name}: {cause}") from error
        if revision not in (None, *(script.revision for script in _scripts().walk_revisions())):
            raise PreflightError(
                f"{backend.name} was written by a newer preflight than this one ({__version__}) "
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
        raise PreflightError(
            f"cannot set up the database's tables: {_driver_message(error)}"
        ) from error


def _create_backend(url: str | URL, must_exist: bool) -> Backend:
    try:
        parsed = make_url(url)
    except (exc.ArgumentError, ValueError):  # its message may contain the password
        raise PreflightError(f"the database setting is not a URL like {EXAMPLE_URLS}") from None
    if parsed.drivername in ("postgresql", "postgres", "postgresql+psycopg"):
        # The rest of the password would be parsed as the host name, and shown in errors.
        if str(url).partition("://")[2].partition(":")[2].count("@") > 1:
            raise PreflightError("the database's password contains an @; write it as %40")
        return Postgres(parsed)
    is_plain_file = parsed == URL.create(
        "sqlite", database=parsed.database
    )  # no host, no parameters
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
