"""What drift, the switches and the Fabric page cost on a large simulated fleet.

python benchmarks/fleet_views.py [--db URL]     # an empty database; SQLite by default

Drift and the page are given beside what they take when nothing is kept.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import httpx
from load_fleet import Reports, name_of

from preflight import Report
from preflight.analysis.drift import find_drift
from preflight.model.comparisons import Drift
from preflight.model.report import Inventory
from preflight.model.settings import Settings
from preflight.simulate.fabric import SimulatedFabric, leaf_switches
from preflight_dashboard.app import add_dashboard
from preflight_server.app import create_app
from preflight_server.features.comparisons import load_drift
from preflight_server.features.nodes import node_names
from preflight_server.http.serving import listen, serving
from preflight_server.ingest.fabric_runs import ingest_run
from preflight_server.ingest.reports import ingest_reports
from preflight_server.ingest.server_context import NODES_AT_ONCE, Fleet
from preflight_server.store import nodes, topology
from preflight_server.store.database import open_database
from preflight_server.store.reports import PreparedReport

ODD_SHARE = 0.02  # of the nodes, for each piece of software
RUN_NODES, RAILS, LEAF = 4096, 8, 32


def milliseconds(call: Callable[[], object], times: int = 7) -> float:
    def once() -> float:
        began = time.perf_counter()
        call()
        return 1000 * (time.perf_counter() - began)

    return median(once() for _ in range(times))


def populate(fleet: Fleet, count: int) -> None:
    """No two whole inventories are the same."""
    reports, chance = Reports(), random.Random(0)

    def draft(number: int) -> PreparedReport:
        report = json.loads(reports.checks(number))
        inventory = report["inventory"]
        inventory["numa_nodes"][0]["memory_bytes"] = 2**40 + number
        inventory["software"] |= {
            name: "other" for name in inventory["software"] if chance.random() < ODD_SHARE
        }
        return PreparedReport.from_report(Report.model_validate(report))

    for start in range(0, count, 50):
        drafts = [draft(number) for number in range(start, min(start + 50, count))]
        with fleet.database.write() as connection:
            ingest_reports(fleet, connection, drafts)


def drift_from_every_node(fleet: Fleet) -> list[Drift]:
    def inventories(names: list[str]) -> Iterator[tuple[list[str], Inventory]]:
        for start in range(0, len(names), NODES_AT_ONCE):
            with fleet.database.read() as connection:
                stored = nodes.load(connection, names[start : start + NODES_AT_ONCE])
            yield from (([n], has) for n in stored if (has := stored[n].evidence.inventory))

    return find_drift(inventories(node_names(fleet)))


def measure_drift(fleet: Fleet) -> None:
    if load_drift(fleet) != drift_from_every_node(fleet):
        sys.exit("the two ways of finding drift disagree")
    with fleet.database.read() as connection:
        kinds = len(list(nodes.group_by_configuration(connection)))
    ours, baseline = (
        milliseconds(lambda: load_drift(fleet)),
        milliseconds(lambda: drift_from_every_node(fleet), 3),
    )
    print(
        f"drift among {kinds} configurations: {ours:.0f} ms, {baseline / ours:.0f} times as fast "
        f"as from every node's evidence ({baseline:.0f} ms)"
    )


def measure_switches(fleet: Fleet) -> None:
    with fleet.database.write() as connection:
        topology.save_file(connection, leaf_switches(nodes.list_names(connection), LEAF))
    with fleet.database.read() as connection:
        print(f"every node's switches: {milliseconds(lambda: topology.load(connection)):.0f} ms")


def measure_fabric_page(fleet: Fleet) -> None:
    names, rails = node_names(fleet, limit=RUN_NODES), [f"ionic_{rail}" for rail in range(RAILS)]
    losses: dict[str | tuple[str, str], float] = {(name_of(40), rails[3]): 0.5, name_of(70): 1}
    run = SimulatedFabric(names, rails, leaf_switches(names, LEAF), losses, stray_share=0.02).run()
    ingest_run(fleet, run)
    print(f"a run of {len(names):,} nodes, with {sum(len(r.tests) for r in run.rails):,} tests:")
    app = add_dashboard(create_app(fleet, anyone_may_read=True))
    with (
        serving(app, listen("127.0.0.1", 0)) as url,
        httpx.Client(base_url=url, timeout=60, trust_env=False) as client,
    ):

        def view(query: str = "") -> bytes:
            return client.get(f"/fabric{query}").raise_for_status().content

        first, again = milliseconds(view, 1), milliseconds(view)
        other = median(milliseconds(partial(view, f"?rail={rail}"), 1) for rail in rails)
        print(
            f"  its page of {len(view()) // 1024} KiB: {again:.0f} ms, {first / again:.0f} times "
            f"as fast as its first view ({first:.0f} ms); another rail's first, {other:.0f} ms"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--db")
    parser.add_argument("--nodes", type=int, default=10_000)
    flags = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        open_database(flags.db or f"sqlite:///{folder}/server.db") as database,
    ):
        fleet = Fleet(database, Settings(silent_after=86400, rate_limit=0))
        if node_names(fleet, limit=1):
            sys.exit(f"{database.name} is in use; name an empty database")
        populate(fleet, flags.nodes)
        print(f"{flags.nodes:,} nodes")
        measure_drift(fleet)
        measure_switches(fleet)
        measure_fabric_page(fleet)


if __name__ == "__main__":
    main()
