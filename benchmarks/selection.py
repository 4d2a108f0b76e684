"""How long it takes to pick 1,024 of 10,000 benchmarked nodes, through the real route.

    python benchmarks/selection.py [--nodes 10000] [--count 1024] [--db URL]

The database must be empty. The fleet is simulated. Every node has eight GPUs with three runs of
eleven benchmarks, and there are 32 nodes to a leaf and 16 leaves to a spine. One node in fifty has
a warning, and one in a hundred a port that is down. The baseline is admission of the same nodes.
"""

import argparse
import statistics
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path

import httpx
import numpy as np
from analysis_speed import (
    GPUS,
    METRICS,
    REPORT_SECONDS,
    TYPICAL,
    histories,
    random,
    repeating,
    report_of,
    software_of,
    speeds_of,
)
from sqlalchemy import insert, select, update

from preflight.analysis.stragglers.cohort_arrays import Member, Software
from preflight.model import hostlist
from preflight.model.report import Finding, Report, Status
from preflight.model.settings import Settings
from preflight.scheduler.factory import read_topology
from preflight_server.app import create_app
from preflight_server.features.nodes import node_names
from preflight_server.http.serving import listen, serving
from preflight_server.ingest.reports import ingest_report, ingest_reports
from preflight_server.ingest.server_context import NODES_AT_ONCE, Fleet
from preflight_server.store import node_status, topology
from preflight_server.store.cohorts import results
from preflight_server.store.cohorts.member_encoding import encode_member, encode_summary
from preflight_server.store.database import open_database
from preflight_server.store.reports import PreparedReport
from preflight_server.store.tables import cohorts, members

LEAF, SPINE = 32, 16
REPEATS = 21
PAUSE_SECONDS = 0.25


def check_of(number: int, pattern: Report) -> Report:
    lot = random.integers(100)
    status = Status.FAIL if lot < 1 else Status.WARN if lot < 3 else Status.PASS
    finding = Finding(check="rdma.link", status=status, component="ionic_3", message="as found")
    assert pattern.inventory
    inventory = pattern.inventory.model_copy(update={"software": software_of(number)})
    own = {"id": uuid.uuid4(), "node": f"n{number}", "inventory": inventory, "findings": [finding]}
    return pattern.model_copy(update=own | {"measurements": []})


def wait_until_analysed(fleet: Fleet) -> None:
    """Wait until the new server has analysed every peer group and updated every node."""
    for _ in range(600):
        time.sleep(1)
        with fleet.database.read() as connection:
            if not (results.find_stale(connection) or node_status.find_due(connection, 0, 0, 1)):
                return
    sys.exit("the fleet was not analysed within ten minutes")


def fill(fleet: Fleet, nodes: int) -> None:
    """Every node reports a check. One reports benchmarks, and the others' follow its pattern."""
    if node_names(fleet):
        sys.exit("the database is not empty")
    first = report_of(0, np.full((len(METRICS), len(GPUS)), TYPICAL))
    ingest_report(fleet, first)
    for start in range(0, nodes, NODES_AT_ONCE):
        batch = range(start, min(start + NODES_AT_ONCE, nodes))
        with fleet.database.write() as connection:
            ingest_reports(
                fleet,
                connection,
                [PreparedReport.from_report(check_of(number, first)) for number in batch],
            )
    pool = histories()
    with fleet.database.write() as connection:
        for pattern in connection.execute(select(members)).mappings().all():
            rows = []
            for number in range(1, nodes):
                name, runs = f"n{number}", random.choice(pool, len(GPUS))
                software = Software(software_of(number), software_of(number))
                texts = (
                    encode_member(Member(name, GPUS, software, runs)),
                    encode_summary(name, runs.tolist()),
                )
                own = {"node": name, "last_change": number + 1, "body": texts[0], "gist": texts[1]}
                rows.append({**pattern, **own})
            connection.execute(insert(members), rows)
        connection.execute(update(cohorts).values(changes=nodes))


def write_topology(path: Path, nodes: int) -> None:
    leaves = range(0, nodes, LEAF)
    spines = range(0, len(leaves), SPINE)
    lines = [f"SwitchName=leaf{n // LEAF} Nodes=n[{n}-{min(n + LEAF, nodes) - 1}]" for n in leaves]
    lines += [
        f"SwitchName=spine{n // SPINE} Switches=leaf[{n}-{min(n + SPINE, len(leaves)) - 1}]"
        for n in spines
    ]
    path.write_text("\n".join([*lines, f"SwitchName=core Switches=spine[0-{len(spines) - 1}]"]))


def compare(
    requests: Mapping[str, Callable[[], object]], before: Callable[[], object] = lambda: None
) -> None:
    """They take turns, so that all meet the same machine. The first is the baseline."""
    spent = {name: list[tuple[float, float]]() for name in requests}
    for _ in range(REPEATS):
        for name, request in requests.items():
            before()
            start, cpu = time.perf_counter(), time.process_time()
            request()
            spent[name].append((time.perf_counter() - start, time.process_time() - cpu))
    baseline = statistics.median(seconds for seconds, _ in next(iter(spent.values())))
    for name, times in spent.items():
        (median, cpu), p90 = np.median(times, axis=0), np.quantile(times, 0.9, axis=0)[0]
        print(
            f"  {name}: median {median * 1000:.0f} ms, p90 {p90 * 1000:.0f} ms, "
            f"{cpu * 1000:.0f} ms of CPU; {median / baseline:.1f} times the baseline"
        )


def measure(fleet: Fleet, client: httpx.Client, nodes: int, count: int) -> None:
    def asking(path: str, **query: str | int) -> Callable[[], httpx.Response]:
        return lambda: client.get(f"/api/v1/{path}", params=query).raise_for_status()

    everything, job = f"n[0-{nodes - 1}]", f"n[0-{count - 1}]"
    pick = asking("selection", count=count, nodes=everything)
    start, answer = time.perf_counter(), pick().json()
    print(f"the first pick after a start: {time.perf_counter() - start:.1f} s")
    if len(hostlist.expand(answer["hostlist"] or sys.exit(answer["refusal"]))) != count:
        sys.exit("the host list is not of the size that was asked for")
    print(f"{count} of {answer['available']} good nodes, under {len(answer['switches'])} leaves")
    both = {f"admission of {nodes}": asking("admission", nodes=everything), f"pick {count}": pick}
    print("at rest:")
    compare(both)
    compare(
        {
            f"refusal of {count}": asking("admission", nodes=job),
            "with max_age": asking("admission", nodes=job, max_age=86400),
            "with replacements": asking("admission", nodes=job, replace="true"),
        }
    )

    def run_benchmarks() -> None:
        number = int(random.integers(nodes))
        ingest_report(fleet, report_of(number, speeds_of(fleet, number)))

    print(f"with a benchmark report every {REPORT_SECONDS} s, which the server analyses:")
    with repeating(run_benchmarks, REPORT_SECONDS):
        compare(both, before=lambda: time.sleep(PAUSE_SECONDS))
    print("straight after each benchmark report:")
    compare(both, before=run_benchmarks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=10_000)
    parser.add_argument("--count", type=int, default=1024)
    parser.add_argument("--db", metavar="URL", help="by default, SQLite in a temporary folder")
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        open_database(arguments.db or f"sqlite:///{folder}/server.db") as database,
    ):
        write_topology(found_topology := Path(folder, "topology.conf"), arguments.nodes)
        fleet = Fleet(database, Settings(topology=found_topology, silent_after=86400))
        fill(fleet, arguments.nodes)
        with database.write() as connection:
            topology.save_file(connection, read_topology(found_topology))
        with (
            serving(create_app(fleet, anyone_may_read=True), listen("127.0.0.1", 0)) as address,
            httpx.Client(base_url=address, trust_env=False, timeout=60) as client,
        ):
            wait_until_analysed(fleet)
            measure(fleet, client, arguments.nodes, arguments.count)


if __name__ == "__main__":
    main()
