"""Copies Slurm's topology file into the database, so that every server process knows the same."""

import logging
import time
from pathlib import Path

from preflight.errors import PreflightError
from preflight.scheduler.factory import read_topology
from preflight_server.background.file_stamps import stamp_of
from preflight_server.store import switches
from preflight_server.store.database import Database

# Even if it looks the same: a file that it includes may have changed, or another process have led.
REREAD_SECONDS = 60.0

log = logging.getLogger(__name__)


class TopologyPublisher:
    """The file is Slurm's and no verdict rests on it, so a broken one stops no server."""

    def __init__(self, database: Database, path: Path | None) -> None:
        self._database, self._path = database, path
        self._stamp, self._due_at = stamp_of(path), float("-inf")
        self._trouble = ""

    def publish(self) -> None:
        """Only the leader calls it."""
        before, self._stamp = self._stamp, stamp_of(self._path)
        if self._stamp != before:
            # Half of a file can be valid, so it is read only once it has stood still.
            self._due_at = float("-inf")
        elif time.monotonic() >= self._due_at:
            self._copy()
            self._due_at = time.monotonic() + REREAD_SECONDS

    def _copy(self) -> None:
        try:
            found = read_topology(self._path) if self._path else {}
        except PreflightError as error:
            if str(error) != self._trouble:
                log.error("the last good topology stays in force: %s", error)
            self._trouble = str(error)
            return
        self._trouble = ""
        with self._database.read() as connection:
            is_news = found != switches.load_file(connection)
        if is_news and stamp_of(self._path) == self._stamp:
            with self._database.write() as connection:
                switches.save_file(connection, found)
