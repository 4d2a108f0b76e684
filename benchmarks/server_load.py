"""The server under a fleet's load, on loopback, beside a route that only parses the same reports.

python benchmarks/server_load.py [--db URL]     # an empty database; SQLite by default
"""

import argparse
import asyncio
import itertools
import random
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import psutil
from gated_node import PREFLIGHT, Lab
from load_client import Tally, flat_out, http, on_schedule
from load_fleet import Reports, name_of
from sqlalchemy import func, insert, select

from preflight import Report
from preflight.model.settings import Settings
from preflight_server.features.nodes import node_names
from preflight_server.ingest.reports import ingest_reports
from preflight_server.ingest.server_context import Fleet
from preflight_server.store import tables
from preflight_server.store.database import Database, open_database
from preflight_server.store.reports import PreparedReport
from preflight_server.store.tokens import create_token, create_tokens

INTERVAL, BENCH_INTERVAL = 60, 6 * 3600
ASKED_NODES, ADMISSIONS_PER_SECOND = 1024, 5
HISTORY = 10  # reports of each node, before it is made ten times as long
SENDERS, TURNS, TURN_SECONDS = 64, 3, 3


class Site:
    """One database, and a fleet that grows in it."""

    def __init__(self, lab: Lab, url: str, database: Database) -> None:
        self._lab, self._url, self.database = lab, url, database
        self._fleet, self.reports = Fleet(database, Settings()), Reports()
        self._chance, self._turns = random.Random(0), itertools.count()
        self.tokens = list[str]()
        with database.write() as connection:
            self.reader = create_token(connection, "reader")
        if node_names(self._fleet, limit=1):
            sys.exit(f"{database.name} is in use; name an empty database")

    def grow_to(self, nodes: int, with_benchmarks: bool) -> None:
        new = range(len(self.tokens), nodes)
        with self.database.write() as connection:
            self.tokens += create_tokens(connection, "agent", [name_of(n) for n in new])
        for make in [self.reports.benchmark] * with_benchmarks + [self.reports.checks] * 2:
            self._take_in(make, new)

    def lengthen_history(self, reports_each: int) -> float:
        """With copies of each node's last routine report. Gives the bytes that one takes up."""
        reports, before = tables.reports, self.database.size_bytes()
        last = select(func.max(reports.c.position)).where(reports.c.is_routine)
        columns = (column for column in reports.c if column.name != "position")
        query = select(*columns).where(reports.c.position.in_(last.group_by(reports.c.node)))
        with self.database.read() as connection:
            rows = connection.execute(query).mappings().all()
        rounds = max(reports_each - self.history // len(rows), 1)
        for _ in range(rounds):
            copies = [{**row, "id": str(uuid.uuid4())} for row in rows]
            with self.database.write() as connection:
                connection.execute(insert(reports), copies)
        return (self.database.size_bytes() - before) / (rounds * len(rows))

    @property
    def history(self) -> int:
        with self.database.read() as connection:
            return connection.scalar(select(func.count()).select_from(tables.reports)) or 0

    def start_server(self) -> tuple[psutil.Process, int]:
        """Returns once it has finished its start-up tasks."""
        command = [PREFLIGHT, "server", "--port", "0", "--db", self._url]
        server, port = self._lab.start("server", command, r"on \S+:(\d+),")
        time.sleep(3)
        while server.cpu_percent(2) > 10:
            pass
        return server, int(port)

    @contextmanager
    def serving(self) -> Iterator[tuple[psutil.Process, int]]:
        """Once it has seen each token."""
        server, port = self.start_server()
        tally, waiting = Tally(), iter(self.tokens)

        async def sender() -> None:
            for _ in waiting:
                await tally.send(port, self.report(), time.monotonic())

        async def everybody() -> None:
            await asyncio.gather(*(sender() for _ in range(SENDERS)))

        asyncio.run(everybody())
        yield server, port
        server.terminate()
        server.wait(30)

    def report(self) -> bytes:
        node = next(self._turns) % len(self.tokens)
        return http("POST", "/api/v1/reports", self.tokens[node], self.reports.checks(node))

    def benchmark(self) -> bytes:
        node = self._chance.randrange(len(self.tokens))
        return http("POST", "/api/v1/reports", self.tokens[node], self.reports.benchmark(node))

    def admission(self, count: int = ASKED_NODES) -> bytes:
        first = self._chance.randint(1, max(len(self.tokens) - count, 0) + 1)
        nodes = f"n[{first:05}-{first + count - 1:05}]"
        return http("GET", f"/api/v1/admission?nodes={nodes}", self.reader)

    def arrivals(self, per_second: float, seconds: float) -> list[float]:
        """At random, and so in bursts."""
        return sorted(self._chance.uniform(0, seconds) for _ in range(round(per_second * seconds)))

    def _take_in(self, make: Callable[[int], bytes], nodes: range) -> None:
        for start in range(0, len(nodes), 50):
            texts = map(make, nodes[start : start + 50])
            drafts = [
                PreparedReport.from_report(Report.model_validate_json(text)) for text in texts
            ]
            with self.database.write() as connection:
                ingest_reports(self._fleet, connection, drafts)


def unit_costs(site: Site, port: int, bare: int) -> tuple[float, float]:
    """The time of one report and of one admission, with nothing else going on. They are given in
    the bare route's, since a machine's own speed drifts over the minutes between two calls.
    """
    asked = min(1000, len(site.tokens))
    loads = (port, site.report), (port, lambda: site.admission(asked)), (bare, site.report)
    turns = [[asyncio.run(flat_out(*load, 1, 2)).median_ms for load in loads] for _ in range(TURNS)]
    report, admission, baseline = map(median, zip(*turns, strict=True))
    print(
        f"{len(site.tokens):>6,} nodes, {site.history:>9,} reports stored: a report "
        f"{report:.2f} ms, admission of {asked:,} {admission:.2f} ms (bare: {baseline:.2f} ms)"
    )
    return report / baseline, admission / baseline


def peak(site: Site, port: int, bare: int) -> None:
    def rate(target: int) -> float:
        start = time.monotonic()
        tally = asyncio.run(flat_out(target, site.report, SENDERS, TURN_SECONDS))
        return len(tally.seconds) / (time.monotonic() - start)

    ours, theirs = map(median, zip(*((rate(port), rate(bare)) for _ in range(TURNS)), strict=True))
    print(f"Peak: {ours:.0f} reports/s, bare {theirs:.0f}/s: {ours / theirs:.2f} of it")


def steady(site: Site, server: psutil.Process, port: int, seconds: int, benchmarks: bool) -> None:
    nodes = len(site.tokens)
    loads = (
        (site.report, nodes / INTERVAL),
        (site.admission, ADMISSIONS_PER_SECOND),
        (site.benchmark, benchmarks * nodes / BENCH_INTERVAL),
    )

    async def together() -> list[Tally]:
        sending = (on_schedule(port, load, site.arrivals(rate, seconds)) for load, rate in loads)
        return await asyncio.gather(*sending)

    server.cpu_percent()
    psutil.cpu_times_percent()
    reports, admissions, measured = tallies = asyncio.run(together())
    print(
        f"Steady, {seconds} s: {len(reports.seconds):,} reports, p99 {reports.p99_ms:.0f} ms; "
        f"{len(measured.seconds)} benchmarks; {sum(each.refused for each in tallies)} refused\n"
        f"  {len(admissions.seconds)} admissions of {ASKED_NODES:,}: median "
        f"{admissions.median_ms:.1f} ms, p99 {admissions.p99_ms:.1f} ms\n"
        f"  the server: {server.cpu_percent():.0f}% of a core, {server.memory_info().rss >> 20} MiB"
    )
    machine = psutil.cpu_times_percent()
    print(f"  the machine: {machine.idle:.0f}% idle, {machine.steal:.0f}% taken by its host")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--db", metavar="URL")
    parser.add_argument("--nodes", type=int, default=10_000)
    parser.add_argument("--seconds", type=int, default=120, help="of steady load")
    parser.add_argument("--no-bench", action="store_true", help="nodes send checks alone")
    flags = parser.parse_args()
    with Lab() as lab:
        url = flags.db or f"sqlite:///{lab.folder}/server.db"
        site = Site(lab, url, lab.enter_context(open_database(url)))
        command = [sys.executable, str(Path(__file__).with_name("bare_server.py"))]
        bare = int(lab.start("bare", command, r"on \S+:(\d+),")[1])
        print(
            f"{len(site.reports.checks(0)):,} bytes a report; {site.reports.figures} figures change"
        )

        site.grow_to(flags.nodes // 10, not flags.no_bench)
        site.lengthen_history(HISTORY)
        with site.serving() as (_, port):
            small = unit_costs(site, port, bare)
        site.grow_to(flags.nodes, not flags.no_bench)
        site.lengthen_history(HISTORY)
        with site.serving() as (server, port):
            large = unit_costs(site, port, bare)
            each = site.lengthen_history(10 * site.history // flags.nodes)
            long = unit_costs(site, port, bare)
            peak(site, port, bare)
            steady(site, server, port, flags.seconds, not flags.no_bench)
        for what, before, after in (("nodes", small, large), ("history", large, long)):
            report, admission = (new / old for old, new in zip(before, after, strict=True))
            print(f"Ten times the {what}: a report x{report:.2f}, an admission x{admission:.2f}")
        print(f"Disk: {each:.0f} bytes a report, {each * 86400 / INTERVAL / 1e6:.2f} MB a node-day")


if __name__ == "__main__":
    main()
