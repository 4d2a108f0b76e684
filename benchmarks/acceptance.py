"""What an acceptance report costs, and what it does to admission meanwhile.

    python benchmarks/acceptance.py [--nodes 1000] [--keep FOLDER]

The nodes are simulated, and each ran eleven benchmarks on eight GPUs.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import httpx
import numpy as np
from analysis_speed import GPUS, METRICS, SLOW, SPREAD, TYPICAL, random, report_of

from preflight.model.questions.acceptance import AcceptanceQuestion
from preflight.model.settings import Settings
from preflight_dashboard.acceptance_report import render_csv, render_html
from preflight_dashboard.app import add_dashboard
from preflight_server.app import create_app
from preflight_server.features.acceptance import evaluate_acceptance
from preflight_server.features.nodes import node_names
from preflight_server.http.serving import listen, serving
from preflight_server.ingest.reports import ingest_report
from preflight_server.ingest.server_context import Fleet
from preflight_server.store.database import open_database
from preflight_server.tasks.cohort_analysis import analyse_cohorts
from preflight_server.tasks.worker import fork_workers

T = TypeVar("T")
PAUSE_SECONDS = 0.02


def timed(name: str, work: Callable[[], T]) -> T:
    wall, cpu = time.perf_counter(), time.process_time()
    result = work()
    print(f"{name}: {time.perf_counter() - wall:.2f} s, {time.process_time() - cpu:.2f} s of CPU")
    return result


def fill(fleet: Fleet, nodes: int) -> None:
    for number in range(nodes):
        speeds = random.normal(TYPICAL, TYPICAL * SPREAD, (len(METRICS), len(GPUS)))
        speeds[0, 0] *= 1 if number % 100 else SLOW
        ingest_report(fleet, report_of(number, speeds).model_copy(update={"simulated": True}))
    analyse_cohorts(fleet)


def admissions(client: httpx.Client, goes_on: Callable[[int], bool]) -> str:
    spent = list[float]()
    while goes_on(len(spent)):
        start = time.perf_counter()
        client.get("/api/v1/admission?nodes=n[0-63]").raise_for_status()
        spent.append(1000 * (time.perf_counter() - start))
        time.sleep(PAUSE_SECONDS)
    return f"median {statistics.median(spent):.0f} ms, p95 {np.percentile(spent, 95):.0f} ms"


def measure(fleet: Fleet, nodes: int, folder: Path) -> None:
    answer = timed(
        "evaluation",
        lambda: evaluate_acceptance(fleet, AcceptanceQuestion(nodes=node_names(fleet))),
    )
    sizes = [
        (folder / "report.html").write_bytes(timed("HTML", lambda: render_html(answer))),
        (folder / "report.csv").write_bytes(timed("CSV", lambda: render_csv(answer))),
    ]
    print("their sizes:", " and ".join(f"{size / 1e6:.1f} MB" for size in sizes))
    app, asked = add_dashboard(create_app(fleet, anyone_may_read=True)), f"nodes=n[0-{nodes - 1}]"
    with (
        serving(app, listen("127.0.0.1", 0)) as address,
        httpx.Client(base_url=address, trust_env=False, timeout=120) as client,
        ThreadPoolExecutor() as pool,
    ):
        timed("the page", lambda: client.get(f"/acceptance?{asked}").raise_for_status())
        print("admission alone:", admissions(client, lambda count: count < 50))
        busy = pool.submit(client.get, f"/acceptance?{asked}&download=csv")
        print("during a download:", admissions(client, lambda count: not (count and busy.done())))
        busy.result().raise_for_status()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="write the two files there")
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        fork_workers(settings := Settings(state_dir=Path(folder))) as runners,
        open_database(settings.database_url) as database,
    ):
        fill(fleet := Fleet(database, settings, runners=runners), arguments.nodes)
        measure(fleet, arguments.nodes, arguments.keep or Path(folder))


if __name__ == "__main__":
    main()
