"""How often `preflight job` blames a healthy node, what it finds, and how long it takes.

    python benchmarks/slow_job.py accuracy [--nodes-in-all 20000]
    python benchmarks/slow_job.py congestion [--nodes-in-all 20000]
    python benchmarks/slow_job.py speed [--nodes 1024] [--db URL]

Everything is simulated. The database must be empty.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable

from load_fleet import Reports, name_of

from preflight.analysis.slow_job.congestion import compare_congestion
from preflight.analysis.slow_job.diagnosis import diagnose
from preflight.analysis.slow_job.evidence import CheckReport
from preflight.model.questions.slow_job import JobQuestion, JobRun
from preflight.model.report import JobEvent, PortTelemetry, Report, Telemetry
from preflight.model.settings import Settings
from preflight.model.units import to_datetime
from preflight.simulate.congestion import SimulatedCongestion
from preflight.simulate.job_telemetry import PORTS, SPAN, simulate_job
from preflight_server.features.slow_job import diagnose_job, samples_per_node
from preflight_server.ingest.reports import ingest_reports
from preflight_server.ingest.server_context import Fleet
from preflight_server.store import jobs, reports
from preflight_server.store.database import open_database

JOB = JobRun(id="7", user=None, name=None, nodes="", node_count=0, start=0, end=None, run=1, runs=1)
ROUNDS, REPEATS = 8, 3


def accuracy(nodes_in_all: int) -> None:
    luck = random.Random(9)
    for size in (2, 8, 64, 1024):
        count, samples = min(max(nodes_in_all // size, 20), 500), samples_per_node(size)

        def excluded(loss: float, times: int, size: int = size, n: int = samples) -> list[str]:
            made = (simulate_job(luck, size, n, loss) for _ in range(times))
            return [diagnose(JOB, nodes, SPAN, {}).exclude for nodes in made]

        line = (
            f"{size:5} nodes: {sum(map(bool, excluded(0, count)))} of {count} healthy jobs blamed"
        )
        for loss in (0.15, 0.25):
            found = excluded(loss, max(count // 5, 5))
            alone = sum(each.lstrip("n0") == "1" for each in found)
            line += f"; a clock {loss:.0%} low named alone in {alone} of {len(found)}"
        print(line, flush=True)


def congestion(nodes_in_all: int) -> None:
    luck, idle = random.Random(9), Telemetry(ports=PortTelemetry(names=PORTS))

    def outliers(size: int, factor: float) -> set[str]:
        nodes = [SimulatedCongestion(luck, len(PORTS)) for _ in range(size)]
        nodes[0].per_second["tx_pauses"][0] *= factor
        job = {
            name_of(number): [CheckReport(t, telemetry=node.add_to(idle, t)) for t in (0, 3600)]
            for number, node in enumerate(nodes)
        }
        return {row.outliers for row in compare_congestion(job, {})[0] if row.outliers}

    for size in (2, 8, 64, 1024):
        count = min(max(nodes_in_all // size, 20), 500)
        wrong = sum(bool(outliers(size, 1)) for _ in range(count))
        line = f"{size:5} nodes: a port pointed out in {wrong} of {count} healthy jobs"
        for factor in (100, 1000):
            found = [outliers(size, factor) == {name_of(0)} for _ in range(max(count // 5, 5))]
            line += f"; one with {factor} times the pauses in {sum(found)} of {len(found)}"
        print(line, flush=True)


def speed(count: int, url: str) -> None:
    stored_reports, names = Reports(), [name_of(number) for number in range(count)]
    with open_database(url) as database:
        fleet = Fleet(database, Settings())
        for minute in range(ROUNDS):
            with database.write() as connection:
                texts = [stored_reports.checks(number) for number in range(count)]
                drafts = (
                    reports.PreparedReport.from_report(Report.model_validate_json(t), t)
                    for t in texts
                )
                for draft in drafts:
                    ingest_reports(fleet, connection, [draft])
                now = fleet.clock()
                for name in () if minute else names:
                    start = JobEvent(job="7", event="start", time=to_datetime(now))
                    jobs.append(connection, name, [start], now, 0)

        def last_reports() -> None:
            with database.read() as connection:
                for name in names:
                    reports.load_page(connection, name, 1, None)

        ours = _time("diagnosis", lambda: diagnose_job(fleet, "7", JobQuestion()))
        print(f"ratio {ours / _time('reading one whole report of each node', last_reports):.2f}")


def _time(what: str, work: Callable[[], object]) -> float:
    walls, cpus = [], []
    for _ in range(REPEATS):
        wall, cpu = time.perf_counter(), time.process_time()
        work()
        walls.append(time.perf_counter() - wall)
        cpus.append(time.process_time() - cpu)
    print(f"{what}: {statistics.median(walls):.2f} s, {statistics.median(cpus):.2f} s of CPU")
    return statistics.median(cpus)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["accuracy", "congestion", "speed"])
    parser.add_argument("--nodes", type=int, default=1024)
    parser.add_argument("--nodes-in-all", type=int, default=20_000)
    parser.add_argument("--db")
    asked = parser.parse_args()
    if asked.what == "accuracy":
        accuracy(asked.nodes_in_all)
    elif asked.what == "congestion":
        congestion(asked.nodes_in_all)
    else:
        with tempfile.TemporaryDirectory() as folder:
            speed(asked.nodes, asked.db or f"sqlite:///{folder}/server.db")
