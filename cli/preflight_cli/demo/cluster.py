"""The demo's simulated nodes and agents, and the server that they report to."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from uuid import uuid4

from sqlalchemy import update

from preflight.model.report import Report
from preflight.model.settings import Settings
from preflight.model.units import to_datetime
from preflight.simulate.benchmarks import BUS_BANDWIDTH
from preflight.simulate.fabric import SimulatedFabric, leaf_switches, node_names
from preflight.simulate.node import make_node
from preflight.simulate.node_files import NodeInMemory
from preflight.simulate.running_node import SLOTS, RunningNode
from preflight_server.ingest.fabric_runs import ingest_run
from preflight_server.ingest.fleet import Fleet
from preflight_server.ingest.reports import ingest_reports
from preflight_server.store import nodes
from preflight_server.store.cohorts import results
from preflight_server.store.database import Database
from preflight_server.store.reports import PreparedReport
from preflight_server.store.tables import uptime
from preflight_server.tasks.cohort_analysis import CohortAnalyser

NODES, NODES_PER_LEAF = node_names(64), 16
RAILS = [f"ionic_{slot}" for slot in SLOTS]
INTERVAL_SECONDS = 10  # shorter than a real agent's, so that an operator's action shows soon
STOP_SECONDS = 30

log = logging.getLogger(__name__)


class Cluster:
    """Simulated nodes and a real server, on a clock that starts in the past.

    Only reports and fabric runs go in, through the server's own ingest.
    """

    def __init__(self, database: Database, folder: Path, began: float, seed: int) -> None:
        self._began, self.seed = began, seed
        self._past: float | None = began
        # The defaults, whatever the site has set: observe mode, no Slurm and no webhook.
        self.fleet = Fleet(database, Settings(state_dir=folder), self.clock)
        self._analyser = CohortAnalyser(self.fleet)
        model = NodeInMemory.read(make_node(folder / "model"))
        self.nodes = {name: RunningNode(name, model, self.clock, seed) for name in NODES}
        self.rail_losses: dict[str | tuple[str, str], float] = {}
        self._fabric_runs = 0

    def clock(self) -> float:
        """Return the simulated time, or the real time once the history has been played."""
        return self._past or time.time()

    def move_to(self, when: float | None) -> None:
        """Set the clock, as if the server had been up all along. None is the present."""
        self._past = when
        with self.fleet.database.write() as connection:
            now = self.clock()
            connection.execute(update(uptime).values(beat_at=now, seconds_up=now - self._began))

    def check(self, names: Iterable[str]) -> None:
        """Check these nodes, and send their reports."""
        self._send([node.check() for node in self._reporting_nodes(names)])

    def benchmark(self, names: Iterable[str], only: Collection[str] = ()) -> None:
        """Benchmark these nodes, send their reports, and compare them with their peers."""
        self._send([node.benchmark(only) for node in self._reporting_nodes(names)])
        self._analyser.analyse()

    def test_fabric(self) -> None:
        """Run a fabric test among the idle nodes whose ports are up."""
        self._fabric_runs += 1
        idle = [node for node in self._reporting_nodes(NODES) if not node.is_busy]
        names = [node.name for node in idle if all(card.status == "UP" for card in node.cards)]
        leaves = leaf_switches(NODES, NODES_PER_LEAF)
        switches = {name: leaves[name] for name in names}
        seed = self.seed + self._fabric_runs
        fabric = SimulatedFabric(names, RAILS, switches, self.rail_losses, seed=seed)
        baseline = fabric.final_allreduce(len(names) - len(self.rail_losses), BUS_BANDWIDTH / 1e9)
        update = {"id": uuid4(), "time": to_datetime(self.clock()), "baseline": baseline}
        ingest_run(self.fleet, fabric.run().model_copy(update=update))

    def _reporting_nodes(self, names: Iterable[str]) -> list[RunningNode]:
        return [self.nodes[name] for name in names if not self.nodes[name].is_silent]

    def _send(self, reports: list[Report]) -> None:
        if drafts := [PreparedReport.from_report(report) for report in reports]:
            with self.fleet.database.write() as connection:
                ingest_reports(self.fleet, connection, drafts)


class Agents:
    """Acts as the nodes' agents while the demo runs: it sends reports and runs retests."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._lock = cluster, threading.Lock()
        self._newly_slow: set[str] = set()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Send every node's report each few seconds while the block runs."""
        stop = threading.Event()
        thread = threading.Thread(target=self._run, args=(stop,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join(STOP_SECONDS)

    def plant(self, name: str, fault: Callable[[RunningNode], object]) -> None:
        """Apply a fault to a node, and send its report."""
        node = self._cluster.nodes[name]
        with self._lock:
            losses = dict(node.bench.losses)
            fault(node)
            if node.bench.losses != losses:
                self._newly_slow.add(name)
        self.report([name])

    def report(self, names: list[str]) -> None:
        """Check these nodes now, and benchmark those that are due."""
        cluster = self._cluster
        with self._lock:
            cluster.check(names)
            if due := self._due_for_benchmark(names):
                cluster.benchmark(due)
                self._newly_slow = self._newly_slow.difference(due) | self._slow_once(due)
                if any(part[0] in due for part in cluster.rail_losses):
                    cluster.test_fabric()

    def _run(self, stop: threading.Event) -> None:
        for second in count():
            if stop.wait(1):
                return
            try:
                self.report(NODES[second % INTERVAL_SECONDS :: INTERVAL_SECONDS])
            except Exception:
                log.exception("the simulated nodes could not report, and will try again")

    def _due_for_benchmark(self, names: list[str]) -> list[str]:
        """Return the nodes that an operator has retested or released, or that were then slow once.

        Unlike real agents, these do not retest the scenario's own slow nodes, which stay on show.
        """
        candidates = (self._cluster.nodes[name] for name in names)
        idle = [node.name for node in candidates if not node.is_busy and not node.is_silent]
        with self._cluster.fleet.database.read() as connection:
            stored = nodes.load(connection, idle)
        return [
            name
            for name, record in stored.items()
            if record.evidence.overrides.wants_retest or name in self._newly_slow
        ]

    def _slow_once(self, names: list[str]) -> set[str]:
        with self._cluster.fleet.database.read() as connection:
            suspects = results.load_suspects(connection, names)
        return {name for name in names if any(not suspect.confirmed for suspect in suspects[name])}
