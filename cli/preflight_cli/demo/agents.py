"""Stands in for the nodes' agents while the demo runs: they report, and they answer retests."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count

from preflight.simulate.resident import Resident
from preflight_cli.demo.cluster import NODES, Cluster
from preflight_server.store import judgements, nodes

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
            suspects = judgements.suspects_of(connection, names)
        return {name for name in names if any(not each.confirmed for each in suspects[name])}
