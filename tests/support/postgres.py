"""A real PostgreSQL of the tests' own, on loopback."""

import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psycopg
import pytest

from preflight_server.store.database import open_database
from tests.support.processes import Processes, free_port, run, wait_for

USER, PASSWORD = "preflight", "a-password-for-tests"
FAST_SETTINGS = ("fsync=off", "full_page_writes=off")
# It refuses to run as root.
UNPRIVILEGED = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}


def program(name):
    """Return the path of a PostgreSQL program. Debian keeps the server's off the PATH."""
    found = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}")) or [shutil.which(name)]
    return found[-1] or pytest.skip("needs PostgreSQL; .ci/run lists the packages")


class Postgres(ExitStack):
    """A running PostgreSQL server in a temporary folder."""

    def __init__(self, settings=FAST_SETTINGS):
        super().__init__()
        initdb = program("initdb")
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="postgres-")))
        self.port, self._settings, self._numbers = free_port(), settings, itertools.count()
        self._processes = self.enter_context(Processes(self.folder / "logs"))
        (self.folder / "password").write_text(PASSWORD)
        if UNPRIVILEGED:
            os.chown(self.folder, UNPRIVILEGED["user"], UNPRIVILEGED["group"])
        # A site's usual collation, which orders names differently from SQLite.
        locale = "--locale=C.UTF-8", "--locale-provider=icu", "--icu-locale=en"
        access = f"--username={USER}", "--pwfile=password", "--auth=scram-sha-256"
        made = run(initdb, "data", "--no-sync", *locale, *access, cwd=self.folder, **UNPRIVILEGED)
        assert made.returncode == 0, made.stderr
        self.start()
        self.callback(self.stop)
        with open_database(self.empty_database("migrated")):
            pass

    def url(self, name):
        return f"postgresql://{USER}:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def empty_database(self, name=None, options=""):
        name = name or f"test{next(self._numbers)}"
        self.execute(f"CREATE DATABASE {name} {options}")
        return self.url(name)

    def new_database(self):
        return self.empty_database(options="TEMPLATE migrated")

    def drop(self, url):
        self.execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def execute(self, statement):
        with psycopg.connect(self.url("postgres"), autocommit=True, connect_timeout=10) as session:
            session.execute(statement)

    def start(self):
        settings = (f"port={self.port}", "listen_addresses=127.0.0.1", "unix_socket_directories=")
        flags = (f"--{setting}" for setting in (*settings, *self._settings))
        command = program("postgres"), "-D", "data", *flags
        self._server = self._processes.start("postgres", *command, cwd=self.folder, **UNPRIVILEGED)
        wait_for(self._is_ready, "PostgreSQL to start", timeout=60)

    def stop(self):
        """Stop as in a crash: it writes nothing more, and must recover from its log."""
        if self._server.process.poll() is None:
            self._server.process.send_signal(signal.SIGQUIT)
            self._server.process.wait(30)

    def _is_ready(self):
        assert self._server.process.poll() is None, self._server.output
        ready = program("pg_isready"), "--quiet", "--host=127.0.0.1", f"--port={self.port}"
        return subprocess.call(ready, timeout=30) == 0
