"""The simulated nodes, and the server that they report to, on a clock that starts in the past."""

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
from preflight.model.units import moment
from preflight.simulate.benchmarks import BUS_BANDWIDTH
from preflight.simulate.fabric import MadeUpFabric, leaves_of, node_names
from preflight.simulate.in_memory_root import NodeInMemory
from preflight.simulate.node import make_node
from preflight.simulate.running_node import SLOTS, Resident
from preflight_server.ingest.fabric_runs import ingest_run
from preflight_server.ingest.fleet import Fleet
from preflight_server.store import nodes
from preflight_server.store.cohorts import results
from preflight_server.store.database import Database
from preflight_server.store.reports import Draft
from preflight_server.store.tables import uptime
from preflight_server.tasks.analysis import Analyst

NODES, NODES_PER_LEAF = node_names(64), 16
RAILS = [f"ionic_{slot}" for slot in SLOTS]


class Cluster:
    """Only reports and fabric runs go in, and they go through the server's own ingest."""

    def __init__(self, database: Database, folder: Path, began: float, seed: int) -> None:
        self._began, self.seed = began, seed
        self._past: float | None = began
        # The defaults, whatever the site has set: observe mode, no Slurm and no webhook.
        self.fleet = Fleet(database, Settings(state_dir=folder), self.clock)
        self._analyst = Analyst(self.fleet)
        model = NodeInMemory.read(make_node(folder / "model"))
        self.nodes = {name: Resident(name, model, self.clock, seed) for name in NODES}
        self.rail_losses: dict[str | tuple[str, str], float] = {}
        self._fabric_runs = 0

    def clock(self) -> float:
        return self._past or time.time()

    def move_to(self, when: float | None) -> None:
        """None is the present. It is as if the server had been up all along."""
        self._past = when
        with self.fleet.database.write() as connection:
            now = self.clock()
            connection.execute(update(uptime).values(beat_at=now, seconds_up=now - self._began))

    def check(self, names: Iterable[str]) -> None:
        self._send([node.check() for node in self._heard(names)])

    def benchmark(self, names: Iterable[str], only: Collection[str] = ()) -> None:
        self._send([node.benchmark(only) for node in self._heard(names)])
        self._analyst.judge()

    def test_fabric(self) -> None:
        """Among the nodes that a scheduler could give it."""
        self._fabric_runs += 1
        idle = [node for node in self._heard(NODES) if not node.is_busy]
        names = [node.name for node in idle if all(card.status == "UP" for card in node.cards)]
        leaves = leaves_of(NODES, NODES_PER_LEAF)
        switches = {name: leaves[name] for name in names}
        luck = self.seed + self._fabric_runs
        fabric = MadeUpFabric(names, RAILS, switches, self.rail_losses, seed=luck)
        baseline = fabric.closing(len(names) - len(self.rail_losses), BUS_BANDWIDTH / 1e9)
        update = {"id": uuid4(), "time": moment(self.clock()), "baseline": baseline}
        ingest_run(self.fleet, fabric.run().model_copy(update=update))

    def _heard(self, names: Iterable[str]) -> list[Resident]:
        return [self.nodes[name] for name in names if not self.nodes[name].is_silent]

    def _send(self, reports: list[Report]) -> None:
        if drafts := [Draft.of(report) for report in reports]:
            with self.fleet.database.write() as connection:
                self.fleet.take_in(connection, drafts)


# MERGED: Stands in for the nodes' agents while the demo runs: they report, and they answer
# retests.


INTERVAL_SECONDS = 10  # shorter than a real agent's, so that what an operator does soon shows
STOP_SECONDS = 30

log = logging.getLogger(__name__)


class Agents:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._turn = cluster, threading.Lock()
        self._newly_slow: set[str] = set()

    @contextmanager
    def running(self) -> Iterator[None]:
        stop = threading.Event()
        thread = threading.Thread(target=self._run, args=(stop,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join(STOP_SECONDS)

    def plant(self, name: str, mishap: Callable[[Resident], object]) -> None:
        node = self._cluster.nodes[name]
        with self._turn:
            losses = dict(node.bench.losses)
            mishap(node)
            if node.bench.losses != losses:
                self._newly_slow.add(name)
        self.report([name])

    def report(self, names: list[str]) -> None:
        cluster = self._cluster
        with self._turn:
            cluster.check(names)
            if owing := self._owing_a_benchmark(names):
                cluster.benchmark(owing)
                self._newly_slow = self._newly_slow.difference(owing) | self._in_doubt(owing)
                if any(part[0] in owing for part in cluster.rail_losses):
                    cluster.test_fabric()

    def _run(self, stop: threading.Event) -> None:
        for second in count():
            if stop.wait(1):
                return
            try:
                self.report(NODES[second % INTERVAL_SECONDS :: INTERVAL_SECONDS])
            except Exception:
                log.exception("the simulated nodes could not report, and will try again")

    def _owing_a_benchmark(self, names: list[str]) -> list[str]:
        """Those that an operator has retested or released, and those that were then slow once.

        Unlike real agents, these leave the story's own doubts unsettled, to keep them on show.
        """
        theirs = (self._cluster.nodes[name] for name in names)
        able = [node.name for node in theirs if not node.is_busy and not node.is_silent]
        with self._cluster.fleet.database.read() as connection:
            stored = nodes.load(connection, able)
        return [
            name
            for name, each in stored.items()
            if each.evidence.overrides.wants_retest or name in self._newly_slow
        ]

    def _in_doubt(self, names: list[str]) -> set[str]:
        with self._cluster.fleet.database.read() as connection:
            suspects = results.suspects_of(connection, names)
        return {name for name in names if any(not each.confirmed for each in suspects[name])}
