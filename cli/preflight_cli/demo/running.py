"""Runs the demo, for the command and for tests."""

import logging
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from preflight.model.settings import DEFAULT_PORT
from preflight.simulate.running_node import RunningNode
from preflight_cli.demo.cluster import NODES, Cluster
from preflight_cli.demo.scenario import LENGTH, PLANTED, Scenario
from preflight_cli.local_server import listen_locally, program, serving_locally, show_links
from preflight_cli.views.console import say, working
from preflight_server.store import node_status, nodes
from preflight_server.store.cohorts import results
from preflight_server.store.database import open_database

INTERVAL_SECONDS = 10  # shorter than a real agent's, so that an operator's action shows soon
STOP_SECONDS = 30
COMMANDS_TO_TRY = (
    "status",
    "node n012",
    "admit 'n[001-016]'",
    "pick 24",
    "job 4711",
    "forecast 'n[001-032]'",
    "stragglers",
    "drains",
    "drift",
    "offenders",
    "report 'n[049-064]'",
    "retest n030",
)


log = logging.getLogger(__name__)


class Demo:
    """A running demo. It acts as the nodes' agents, sending reports and running retests."""

    planted = PLANTED

    def __init__(self, cluster: Cluster, address: str, token: str) -> None:
        self.address, self.token, self.fleet = address, token, cluster.fleet  # an operator's token
        self._cluster, self._lock = cluster, threading.Lock()
        self._unsettled: set[str] = set()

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
        """Apply a function from `preflight.simulate.mishaps` to a node, and report."""
        node = self._cluster.nodes[name]
        with self._lock:
            losses = dict(node.bench.losses)
            fault(node)
            if node.bench.losses != losses:
                self._unsettled.add(name)
        self.report(name)

    def report(self, *names: str) -> None:
        """Check these nodes now, and benchmark those that are due."""
        cluster = self._cluster
        with self._lock:
            cluster.check(names)
            if due := self._due_for_benchmark(names):
                cluster.benchmark(due)
                self._unsettled = self._unsettled.difference(due) | self._need_another_run(due)
                if any(part[0] in due for part in cluster.rail_losses):
                    cluster.test_fabric()

    def _run(self, stop: threading.Event) -> None:
        for second in count():
            if stop.wait(1):
                return
            try:
                self.report(*NODES[second % INTERVAL_SECONDS :: INTERVAL_SECONDS])
            except Exception:
                log.exception("the simulated nodes could not report, and will try again")

    def _due_for_benchmark(self, names: Iterable[str]) -> list[str]:
        """Return the nodes that an operator has retested or released, and that are not settled.

        Unlike real agents, these do not retest the scenario's own slow nodes, which stay on show.
        """
        candidates = (self._cluster.nodes[name] for name in names)
        idle = [node.name for node in candidates if not node.is_busy and not node.is_silent]
        with self.fleet.database.read() as connection:
            stored = nodes.load(connection, idle)
        return [
            name
            for name, record in stored.items()
            if record.evidence.overrides.wants_retest or name in self._unsettled
        ]

    def _need_another_run(self, names: list[str]) -> set[str]:
        """Return those of the nodes that were slow once, or must pass again to end a repair."""
        with self.fleet.database.read() as connection:
            suspects = results.load_suspects(connection, names)
            records = node_status.load(connection, names)
        slow_once = {name for name in names if not all(s.confirmed for s in suspects[name])}
        return slow_once | {name for name in names if records[name].drain_state.is_in_repair}


@contextmanager
def start_demo(listener: socket.socket | None = None) -> Iterator[Demo]:
    """Serve the demo, on a free port unless given one. It reads no settings, and keeps nothing."""
    with (
        listener or listen_locally(0) as listener,
        tempfile.TemporaryDirectory(prefix="preflight-demo-") as folder,
        open_database(f"sqlite:///{folder}/demo.db") as database,
    ):
        present = time.time()
        cluster = Cluster(database, Path(folder), present - LENGTH)
        with working("Simulating two weeks"):
            Scenario(cluster, present).play()
        with serving_locally(cluster.fleet, listener, cluster.scheduler) as (address, token):
            demo = Demo(cluster, address, token)
            with demo.running():
                yield demo


def run_demo(port: int | None) -> None:
    """Serve the demo and print commands to try, until interrupted."""
    listener = listen_locally(DEFAULT_PORT if port is None else port, may_move=port is None)
    say(f"A simulated fleet: {len(NODES)} MI300X nodes, two weeks of history and some faults.")
    with start_demo(listener) as demo:
        show_links(demo.address, demo.token)
        say("\nFrom another shell, try:")
        # With its own token, or a site's would be sent here and refused.
        say(f"  export PREFLIGHT_SERVER={demo.address} PREFLIGHT_TOKEN={demo.token}")
        for command in COMMANDS_TO_TRY:
            say(f"  {program()} {command}")
        say("\nPress Ctrl-C to stop. Nothing is kept.")
        threading.Event().wait()
