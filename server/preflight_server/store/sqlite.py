"""SQLite: one file, for one server process."""

import fcntl
import os
import sqlite3
from pathlib import Path

from sqlalchemy import URL, Connection, create_engine, event

from preflight.errors import PreflightError
from preflight.private_files import make_private_folder, open_private
from preflight_server.store.backend import LOCK_WAIT_SECONDS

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
