"""What the Stragglers page and a node's measurements cost the server in a large fleet.

    python benchmarks/stragglers_page.py [--nodes 10000] [--db URL]

The database must be empty. The fleet is that of analysis_speed.py. Its last sixty nodes to run
also swept four collectives, and one of them has a month of runs.
"""

import argparse
import cProfile
import pstats
import statistics
import tempfile
import time
from collections.abc import Callable

import httpx
from analysis_speed import fill, report_of, speeds_of

from preflight.analysis.stragglers.detection import build_distribution
from preflight.model.report import Measurement
from preflight.model.settings import Settings
from preflight_dashboard.app import add_dashboard
from preflight_dashboard.pages.node.measurements import load_measurements
from preflight_server.app import create_app
from preflight_server.features.comparisons import MAX_REPORTS, load_straggler_analysis
from preflight_server.http.serving import listen, serving
from preflight_server.ingest.reports import ingest_report
from preflight_server.ingest.server_context import Fleet
from preflight_server.store import uptime_clock
from preflight_server.store.database import open_database
from preflight_server.tasks.cohort_analysis import analyse_cohorts

SWEPT_NODES = 60
REPEATS = 21
SWEEPS = [
    Measurement(metric=name, unit="GB/s", samples=[1.0 + step] * 5, params={"bytes": 4**step})
    for name in ("allreduce", "allgather", "reducescatter", "alltoall")
    for step in range(5, 16)
]


def run(fleet: Fleet, number: int) -> None:
    with fleet.database.write() as connection:
        uptime_clock.beat(connection, fleet.clock())
    report = report_of(number, speeds_of(fleet, number))
    ingest_report(fleet, report.model_copy(update={"measurements": report.measurements + SWEEPS}))


def share_of_binning(fleet: Fleet) -> float:
    with cProfile.Profile() as profile:
        analyse_cohorts(fleet)
    spent = pstats.Stats(profile).get_stats_profile().func_profiles
    return spent[build_distribution.__name__].cumtime / spent[analyse_cohorts.__name__].cumtime


def timed(name: str, work: Callable[[], object]) -> float:
    spent = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        work()
        spent.append(1000 * (time.perf_counter() - start))
    print(f"{name}: {spent[0]:.0f} ms at first, then {statistics.median(spent[1:]):.0f} ms")
    return statistics.median(spent[1:])


def measure(fleet: Fleet) -> None:
    analyse_cohorts(fleet)
    for number in [*range(SWEPT_NODES), *[0] * MAX_REPORTS]:
        run(fleet, number)
    print(f"working out the bins: {share_of_binning(fleet):.0%} of one analysis")
    print(f"slow parts: {len(load_straggler_analysis(fleet).stragglers):,}")
    app = add_dashboard(create_app(fleet, anyone_may_read=True))
    with (
        serving(app, listen("127.0.0.1", 0)) as address,
        httpx.Client(base_url=address, trust_env=False, timeout=60) as client,
    ):
        listed = timed("the REST list", lambda: client.get("/api/v1/stragglers").raise_for_status())
        page = timed("the page", lambda: client.get("/stragglers").raise_for_status())
        kilobytes = len(client.get("/stragglers").content) / 1000
    print(f"the page is {kilobytes:.0f} kB, and takes {page / listed:.1f} times the list's time")
    timed(f"a node's {MAX_REPORTS} runs", lambda: load_measurements(fleet, "n0"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=10_000)
    parser.add_argument("--db", metavar="URL", help="by default, SQLite in a temporary folder")
    arguments = parser.parse_args()
    if arguments.nodes < SWEPT_NODES:
        parser.error(f"--nodes must be at least {SWEPT_NODES}")
    with (
        tempfile.TemporaryDirectory() as folder,
        open_database(arguments.db or f"sqlite:///{folder}/server.db") as database,
    ):
        fleet = Fleet(database, Settings())
        fill(fleet, arguments.nodes)
        measure(fleet)


if __name__ == "__main__":
    main()
