"""Opens the database, brings its schema up to date, and hands out transactions."""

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
from preflight.model.report import clip
from preflight.version import __version__
from preflight_server.store.backends import LOCK_WAIT_SECONDS, Backend, Postgres, Sqlite

EXAMPLES = "sqlite:////var/lib/preflight/server.db or postgresql://preflight@db/preflight"
MIGRATIONS = "preflight_server:migrations"
OUR_BUGS = (exc.DataError, exc.IntegrityError, exc.ProgrammingError)


class UnavailableError(PreflightError):
    """The database is down, full or busy. What was asked may be asked again."""


@contextmanager
def holding(
    lock: threading.Lock, busy: str = "the database is busy", seconds: float = LOCK_WAIT_SECONDS
) -> Iterator[None]:
    if not lock.acquire(timeout=seconds):
        raise UnavailableError(busy)
    try:
        yield
    finally:
        lock.release()


class Database:
    def __init__(self, backend: Backend) -> None:
        self.name, self._backend = backend.name, backend
        # Queueing here is fairer than SQLite's sleep-and-retry, and ties up no connection.
        self._writer, self._leading = threading.Lock(), threading.Lock()
        self._clock_offset = 0.0
        # When a write first failed, by `time.monotonic`. Only the heartbeat's test write clears it.
        self.failing_since: float | None = None

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """One consistent view, which never waits for a writer."""
        with _outages(), self._backend.engine.begin() as connection:
            connection.exec_driver_sql(self._backend.begin_read)
            yield connection

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """One at a time, among all processes. On disk once the block ends."""
        try:
            with holding(self._writer), _outages(), self._backend.engine.begin() as connection:
                connection.exec_driver_sql(self._backend.begin_write)
                yield connection
        except (UnavailableError, exc.DBAPIError):
            self.failing_since = self.failing_since or time.monotonic()
            raise

    def prepare(self) -> None:
        with _outages():
            self._backend.prepare()

    def take_lead(self) -> bool:
        """Whether this process is the one that leads. To go on leading, it must keep asking."""
        with holding(self._leading), _outages():
            return self._backend.take_lead()

    def give_up_lead(self) -> None:
        with holding(self._leading):
            self._backend.give_up_lead()

    def clock(self) -> float:
        """The database's time, on which servers on several machines agree."""
        return time.time() + self._clock_offset

    def set_clock(self) -> None:
        with self.read() as connection:
            self._clock_offset = self._backend.clock_offset(connection)

    def size_bytes(self) -> int:
        with self.read() as connection:
            return self._backend.size_bytes(connection)

    def close(self) -> None:
        self.give_up_lead()
        self._backend.engine.dispose()


@contextmanager
def open_database(url: str, must_exist: bool = False) -> Iterator[Database]:
    """Creates or upgrades the tables, if need be."""
    with connect(url, must_exist) as database:
        database.prepare()
        with database.read() as connection:
            is_behind = revision_of(connection) != _scripts().get_current_head()
        if is_behind:
            with database.write() as connection:
                migrate(connection)
        yield database


@contextmanager
def connect(url: str | URL, must_exist: bool = False) -> Iterator[Database]:
    """Leaves the tables as they are."""
    backend = _backend_for(url, must_exist)
    with closing(Database(backend)) as database:
        try:
            with database.read() as connection:
                backend.check(connection)
                revision = revision_of(connection)
            database.set_clock()
        except (UnavailableError, exc.ProgrammingError) as error:
            cause = _cause(error.__cause__ or error)
            raise PreflightError(f"cannot open the database {backend.name}: {cause}") from error
        if revision not in (None, *(script.revision for script in _scripts().walk_revisions())):
            raise PreflightError(
                f"{backend.name} was written by a newer preflight than this {__version__}, and is "
                "left as it is; upgrade, or restore the backup that was made before"
            )
        yield database


def revision_of(connection: Connection) -> str | None:
    """None for a database that is not yet ours."""
    return MigrationContext.configure(connection).get_current_revision()


def migrate(connection: Connection, revision: str = "head") -> None:
    """Within the caller's transaction, so a failure leaves the database as it was."""
    try:
        command.upgrade(_migrations(connection), revision)
    except exc.ProgrammingError as error:  # such as a role that may not create tables
        raise PreflightError(f"cannot set up the database's tables: {_cause(error)}") from error


def _backend_for(url: str | URL, must_exist: bool) -> Backend:
    try:
        parsed = make_url(url)
    except (exc.ArgumentError, ValueError):  # whose text may hold the password
        raise PreflightError(f"the database setting is not a URL like {EXAMPLES}") from None
    if parsed.drivername in ("postgresql", "postgres", "postgresql+psycopg"):
        # What follows the first would be taken for the host and the database, and be shown.
        if str(url).partition("://")[2].partition(":")[2].count("@") > 1:
            raise PreflightError("the database's password holds an @; write that as %40")
        return Postgres(parsed)
    is_a_file = parsed == URL.create("sqlite", database=parsed.database)  # no host, no parameters
    if not is_a_file or parsed.database in (None, "", ":memory:"):
        raise PreflightError(f"the database must be a SQLite file or PostgreSQL, as in {EXAMPLES}")
    if str(parsed.database).startswith("~"):
        raise PreflightError(f"write the database's whole path, without ~, as in {EXAMPLES}")
    return Sqlite(parsed, must_exist)


def _scripts() -> ScriptDirectory:
    return ScriptDirectory.from_config(_migrations())


def _migrations(connection: Connection | None = None) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", MIGRATIONS)
    return config


@contextmanager
def _outages() -> Iterator[None]:
    try:
        yield
    except OUR_BUGS:
        raise
    except exc.TimeoutError as error:
        raise UnavailableError("the database is busy") from error
    except exc.DBAPIError as error:
        raise UnavailableError(f"the database failed: {_cause(error)}") from error


def _cause(error: BaseException) -> str:
    """The driver's own words. SQLAlchemy's would add the statement and its values."""
    return clip(str(getattr(error, "orig", error)).partition("\n")[0])
