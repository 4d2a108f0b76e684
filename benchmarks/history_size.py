"""The disk that a week's history takes, beside that of agents that send every report whole.

python benchmarks/history_size.py [--db URL]     # an empty database; SQLite by default
"""

import argparse
import tempfile
import time

from load_fleet import INTERVAL, Reports, SimulatedAgent
from sqlalchemy import update

from preflight.model.settings import Settings
from preflight_server.ingest.reports import Message, ingest_reports
from preflight_server.ingest.server_context import Fleet
from preflight_server.store.database import Database, Postgres, open_database
from preflight_server.store.tables import uptime
from preflight_server.tasks.retention import DAY, prune

NODES = 25


class History:
    """A fleet that reports to the server's own ingest, on a clock that this moves."""

    def __init__(self, database: Database) -> None:
        self._began = self._now = time.time()
        # One day more than the default, or the week would reuse the space of the first fleet.
        self._fleet = Fleet(database, Settings(keep_routine_days=8), lambda: self._now)

    def bytes_per_node_day(self, agents: list[SimulatedAgent], days: float) -> float:
        database = self._fleet.database
        self._ingest(
            [each.parse() for agent in agents for each in (agent.benchmark(), agent.checks())]
        )
        before = database.size_bytes()
        for turn in range(round(days * DAY / INTERVAL)):
            requests = [request for agent in agents for request in agent.next_requests()]
            if turn * INTERVAL % Settings().bench_interval == 0:
                requests += [agent.benchmark() for agent in agents]
            self._ingest([request.parse() for request in requests])
            while turn % 60 == 0 and prune(self._fleet):
                pass
            if turn % 120 == 0 and isinstance(database, Postgres):
                with database.engine.connect() as connection:  # as autovacuum would
                    connection.exec_driver_sql("VACUUM")
        return (database.size_bytes() - before) / len(agents) / days

    def _ingest(self, batch: list[Message]) -> None:
        self._now += INTERVAL
        with self._fleet.database.write() as connection:
            clock = {"beat_at": self._now, "seconds_up": self._now - self._began}
            connection.execute(update(uptime), clock)
            ingest_reports(self._fleet, connection, batch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--db", metavar="URL")
    url, reports = parser.parse_args().db, Reports()
    with (
        tempfile.TemporaryDirectory() as folder,
        open_database(url or f"sqlite:///{folder}/server.db") as database,
    ):
        history = History(database)
        old = [SimulatedAgent(reports, number, sends_heartbeats=False) for number in range(NODES)]
        whole = history.bytes_per_node_day(old, days=0.25)  # none of these is ever thinned
        new = [SimulatedAgent(reports, NODES + number) for number in range(NODES)]
        week = history.bytes_per_node_day(new, days=7)
    print(f"Whole reports: {whole / 1e6:.2f} MB for each node and day")
    print(f"Heartbeats, over a week: {week / 1e6:.2f} MB, which is {week / whole:.2f} of that")


if __name__ == "__main__":
    main()
