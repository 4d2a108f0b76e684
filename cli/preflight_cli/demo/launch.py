"""Starts the demo, for the command and for tests."""

import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from preflight.model.settings import DEFAULT_PORT
from preflight.simulate.running_node import RunningNode
from preflight_cli.demo.cluster import NODES, Agents, Cluster
from preflight_cli.demo.scenario import LENGTH, PLANTED, Planted, Scenario
from preflight_cli.local_server import (
    LOOPBACK,
    listen_or_fall_back,
    program,
    serving_locally,
    show_links,
)
from preflight_cli.views.console import say, working
from preflight_server.http.serving import listen, tune_interpreter
from preflight_server.ingest.fleet import Fleet
from preflight_server.store.database import open_database

SEED = 1
COMMANDS_TO_TRY = (
    "status",
    "node n012",
    "admit 'n[001-016]'",
    "pick 24",
    "job 4711",
    "forecast 'n[001-032]'",
    "stragglers",
    "drift",
    "offenders",
    "report 'n[049-064]'",
    "retest n030",
)


@dataclass(frozen=True)
class Demo:
    """A running demo, which tests can give faults."""

    address: str
    token: str  # an operator's
    fleet: Fleet
    _agents: Agents
    planted: Sequence[Planted] = PLANTED

    def plant(self, node: str, fault: Callable[[RunningNode], object]) -> None:
        """Apply a function from `preflight.simulate.fault_injection` to a node, and report."""
        self._agents.plant(node, fault)

    def report(self, *nodes: str) -> None:
        """Send these nodes' reports now, and run any retests that are due."""
        self._agents.report(list(nodes))


@contextmanager
def start_demo(listener: socket.socket | None = None, seed: int = SEED) -> Iterator[Demo]:
    """Serve the demo, on a free port unless given one. It reads no settings, and keeps nothing."""
    with (
        listener or listen(LOOPBACK, 0) as listener,
        tempfile.TemporaryDirectory(prefix="preflight-demo-") as folder,
        open_database(f"sqlite:///{folder}/demo.db") as database,
    ):
        present = time.time()
        cluster = Cluster(database, Path(folder), present - LENGTH, seed)
        with working("Simulating two weeks"):
            Scenario(cluster, present).play()
        agents = Agents(cluster)
        with serving_locally(cluster.fleet, listener) as (address, token), agents.running():
            yield Demo(address, token, cluster.fleet, agents)


def run_demo(port: int | None) -> None:
    """Serve the demo and print commands to try, until interrupted."""
    listener = listen_or_fall_back(DEFAULT_PORT) if port is None else listen(LOOPBACK, port)
    say(f"A simulated fleet: {len(NODES)} MI300X nodes, two weeks of history and some faults.")
    tune_interpreter()
    with start_demo(listener) as demo:
        show_links(demo.address, demo.token)
        say("\nFrom another shell, try:")
        # With its own token, or a site's would be sent here and refused.
        say(f"  export PREFLIGHT_SERVER={demo.address} PREFLIGHT_TOKEN={demo.token}")
        for command in COMMANDS_TO_TRY:
            say(f"  {program()} {command}")
        say("\nPress Ctrl-C to stop. Nothing is kept.")
        threading.Event().wait()
