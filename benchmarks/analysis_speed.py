"""How soon a slow report has its verdict in a large fleet, and what that costs the server.

    python benchmarks/analysis_speed.py [--nodes 10000] [--db URL]

The database must be empty. Every node has eight GPUs with three runs of eleven benchmarks, one GPU
in a thousand is slow, and there are three versions of the BIOS.
"""

import argparse
import statistics
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, timezone

import numpy as np
import psutil
from sqlalchemy import insert, select, update

from preflight.analysis.stragglers.baselines import Series
from preflight.analysis.stragglers.cohort_arrays import Member, Software
from preflight.analysis.stragglers.cohorts import build_cohort, summarise_samples
from preflight.model.report import Inventory, Measurement, Report
from preflight.model.settings import Settings
from preflight.simulate.benchmarks import GPUS_PER_NODE, Values, draw_samples, draw_true_speeds
from preflight_server.app import TASK_INTERVAL_SECONDS
from preflight_server.features.nodes import node_names
from preflight_server.ingest.reports import ingest_report
from preflight_server.ingest.server_context import Fleet
from preflight_server.store.cohorts import results
from preflight_server.store.cohorts.member_encoding import encode_member
from preflight_server.store.database import open_database
from preflight_server.store.tables import cohorts
from preflight_server.store.tables import members as members_table
from preflight_server.tasks.cohort_analysis import analyse_cohorts

METRICS = [f"benchmark.{number}" for number in range(11)]
GPUS = tuple(f"0000:{bus}5:00.0" for bus in range(GPUS_PER_NODE))
TYPICAL, SPREAD, SLOW = 650, 0.01, 0.8
POOL_NODES = 1000  # whose GPUs' histories are dealt out to the whole fleet
REPORT_SECONDS = 2

random = np.random.default_rng(0)


def software_of(number: int) -> dict[str, str]:
    others = {f"library_{index}": "6.12.12-2164967.22.04" for index in range(10)}
    return others | {"bios": f"2.{number % 3}"}


def report_of(number: int, speeds: Values) -> Report:
    """`speeds` has a row per metric."""
    gpus = [{"pci": address, "model": "MI300X"} for address in GPUS]
    measurements = [
        Measurement(metric=metric, component=gpu, unit="TFLOP/s", samples=samples)
        for metric, row in zip(METRICS, speeds, strict=True)
        for gpu, samples in zip(GPUS, draw_samples(random, row).tolist(), strict=True)
    ]
    return Report.model_validate(
        {"schema": 1, "id": uuid.uuid4(), "node": f"n{number}", "time": datetime.now(timezone.utc)}
        | {"inventory": Inventory.model_validate({"gpus": gpus, "software": software_of(number)})}
        | {"measurements": measurements}
    )


def histories() -> Values:
    cohort = build_cohort(Measurement(metric="any", samples=[TYPICAL]), None)
    speeds, rows = draw_true_speeds(random, POOL_NODES, TYPICAL, SPREAD), []
    speeds[::1000] *= SLOW
    for runs in np.stack([draw_samples(random, speeds) for _ in range(3)], axis=1).tolist():
        series = Series()
        for samples in runs:
            series = series.with_run(summarise_samples(cohort, samples, 0))
        rows.append(series)
    return np.array(rows)


def fill(fleet: Fleet, nodes: int) -> None:
    """One node reports, and the others are written after its pattern."""
    if node_names(fleet):
        sys.exit("the database is not empty")
    ingest_report(fleet, report_of(0, np.full((len(METRICS), len(GPUS)), TYPICAL)))
    pool = histories()
    with fleet.database.write() as connection:
        for pattern in connection.execute(select(members_table)).mappings().all():
            rows = []
            for number in range(1, nodes):
                software = Software(software_of(number))
                member = Member(f"n{number}", GPUS, software, random.choice(pool, len(GPUS)))
                own = {
                    "node": member.node,
                    "last_change": number + 1,
                    "body": encode_member(member),
                }
                rows.append({**pattern, **own})
            connection.execute(insert(members_table), rows)
        connection.execute(update(cohorts).values(changes=nodes))


def speeds_of(fleet: Fleet, number: int) -> Values:
    with fleet.database.read() as connection:
        latest_results = results.load_latest_results(connection, [f"n{number}"])[f"n{number}"]
    by_part = {(result.metric, result.component): result.value for result in latest_results}
    return np.array([[by_part[metric, gpu] for gpu in GPUS] for metric in METRICS])


def timed(work: Callable[[], object]) -> tuple[float, float]:
    """Seconds on the clock, and of this thread's CPU."""
    start, cpu = time.perf_counter(), time.thread_time()
    work()
    return time.perf_counter() - start, time.thread_time() - cpu


@contextmanager
def repeating(work: Callable[[], object], pause: float) -> Iterator[list[tuple[float, float]]]:
    """Yield a list of each repeat's seconds, including the pause before it, and its CPU time."""
    stop, turns = threading.Event(), list[tuple[float, float]]()

    def repeat() -> None:
        while not stop.is_set():
            turns.append(timed(lambda: stop.wait(pause) or work()))

    (thread := threading.Thread(target=repeat)).start()
    try:
        yield turns
    finally:
        stop.set()
        thread.join()


def seconds_to_verdict(fleet: Fleet, number: int) -> float:
    speeds, name = speeds_of(fleet, number), f"n{number}"
    speeds[-1, 3] *= SLOW
    report, start = report_of(number, speeds), time.perf_counter()
    ingest_report(fleet, report)
    while time.perf_counter() < start + 60:
        with fleet.database.read() as connection:
            suspects = results.load_suspects(connection, [name])[name]
        if any(each.reason.startswith(f"{METRICS[-1]} {GPUS[3]}") for each in suspects):
            return time.perf_counter() - start
        time.sleep(0.02)
    sys.exit(f"{name} had no verdict within a minute")


def measure(fleet: Fleet, reports: int) -> None:
    seconds, cpu = timed(lambda: analyse_cohorts(fleet))
    print(f"first round: {seconds:.1f} s, {cpu:.1f} s of CPU")

    verdicts, start = [], time.perf_counter()
    with repeating(lambda: analyse_cohorts(fleet), TASK_INTERVAL_SECONDS) as rounds:
        for index in range(reports):
            time.sleep(max(start + index * REPORT_SECONDS - time.perf_counter(), 0))
            verdicts.append(seconds_to_verdict(fleet, 1 + index))
        time.sleep(max(start + reports * REPORT_SECONDS - time.perf_counter(), 0))
    spent = sum(cpu for _, cpu in rounds)
    print(
        f"report to verdict: median {statistics.median(verdicts):.2f} s, most {max(verdicts):.2f} s"
    )
    print(f"analysis: {spent / reports * 1000:.0f} ms of CPU a round, ", end="")
    print(f"{spent / (time.perf_counter() - start):.1%} of a core")
    print(f"process: {psutil.Process().memory_info().rss / 1e6:.0f} MB resident")
    print(f"database: {fleet.database.size_bytes() / 1e6:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=10_000)
    parser.add_argument("--db", metavar="URL", help="by default, SQLite in a temporary folder")
    parser.add_argument("--reports", type=int, default=15, help="how many slow ones to time")
    arguments = parser.parse_args()
    if arguments.nodes <= arguments.reports:
        parser.error("--nodes must be more than --reports")
    with (
        tempfile.TemporaryDirectory() as folder,
        open_database(arguments.db or f"sqlite:///{folder}/server.db") as database,
    ):
        fleet = Fleet(database, Settings())
        fill(fleet, arguments.nodes)
        measure(fleet, arguments.reports)


if __name__ == "__main__":
    main()
