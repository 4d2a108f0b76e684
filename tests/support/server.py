"""The real application on uvicorn, inside the test's process, with a clock that tests move."""

import ssl
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import httpx

from preflight.model.settings import Settings
from preflight_dashboard.app import add_dashboard
from preflight_server.app import create_app
from preflight_server.http.serving import listen, serving
from preflight_server.ingest.server_context import Fleet
from preflight_server.store import uptime_clock
from preflight_server.store.database import open_database
from preflight_server.store.tokens import create_token
from preflight_server.tasks.cohort_analysis import analyse_cohorts
from tests.support.reports import report_json

# Plain HTTP needs no certificates, and httpx would load all of the system's for each client.
NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def database_url(folder):
    """Return a SQLite URL in `folder`, unless the `db` fixture has named another database."""
    named = folder / "database-url"
    return named.read_text() if named.exists() else f"sqlite:///{folder}/server.db"


def open_test_database(folder):
    """Open the folder's database. A new one is copied, which is quicker than migrating it."""
    url, path = database_url(folder), folder / "server.db"
    if url == f"sqlite:///{path}" and folder.is_dir() and not path.exists():
        path.touch(mode=0o600)
        path.write_bytes(_empty_database())
    return open_database(url)


@cache
def _empty_database():
    with tempfile.TemporaryDirectory() as folder:
        with open_database(f"sqlite:///{folder}/server.db"):
            pass
        return Path(folder, "server.db").read_bytes()


class Server(ExitStack):
    """A running server with an operator's client. Use it as a context manager."""

    def __init__(self, folder, anyone_may_read=False, now=1_800_000_000.0, **settings):
        super().__init__()
        self._now = now
        self.database = self.enter_context(open_test_database(folder))
        self.fleet = Fleet(self.database, Settings(**settings), clock=self._tick)
        app = add_dashboard(create_app(self.fleet, anyone_may_read=anyone_may_read))
        self.url = self.enter_context(serving(app, listen("127.0.0.1", 0)))
        self.operator = self.client(self.token("operator"))

    def _tick(self):
        self._now += 1e-3
        return self._now

    def run_for(self, seconds):
        """Advance both the wall clock and the uptime clock."""
        with self.database.write() as connection:
            for _ in range(seconds // uptime_clock.BEAT_SECONDS):
                self._now += uptime_clock.BEAT_SECONDS
                uptime_clock.beat(connection, self._now)

    def set_date_ahead(self, seconds):
        """Advance only the wall clock."""
        self._now += seconds

    def token(self, role, nodes=None):
        with self.database.write() as connection:
            return create_token(connection, role, nodes)

    def client(self, token=None):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        client = httpx.Client(
            base_url=self.url, headers=headers, trust_env=False, timeout=60, verify=NO_CERTIFICATES
        )
        return self.enter_context(client)

    def post(self, node="n001", **fields):
        """Send a report and return its receipt. For a benchmark, wait for the analysis first."""
        report = report_json(node, **fields)
        response = self.operator.post("/api/v1/reports", json=report)
        assert response.status_code == 201, response.text
        if fields.get("measurements") or fields.get("checksums"):
            self.analyse()
            response = self.operator.post("/api/v1/reports", json=report)
        return response.json()

    def analyse(self):
        """Analyse the cohorts now, rather than within the next second."""
        analyse_cohorts(self.fleet)

    def get(self, path, **params):
        response = self.operator.get(f"/api/v1/{path}", params=params)
        assert response.status_code == 200, response.text
        return response.json()

    def state(self, node="n001"):
        return self.get(f"nodes/{node}")["state"]
