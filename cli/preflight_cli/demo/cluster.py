"""The demo's simulated nodes, and the server that they report to."""

import time
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any
from uuid import uuid4

from sqlalchemy import update

from preflight.checks.runner import Inspector
from preflight.checks.snapshot import save_snapshot
from preflight.model.problems import describe_finding
from preflight.model.profile import Profile
from preflight.model.report import Report, Status
from preflight.model.settings import Settings
from preflight.model.snapshots import SnapshotFault, SnapshotUpload
from preflight.model.units import to_datetime
from preflight.simulate.benchmarks import BUS_BANDWIDTH
from preflight.simulate.fabric import SimulatedFabric, leaf_switches, node_names
from preflight.simulate.node import make_node
from preflight.simulate.node_files import NodeInMemory
from preflight.simulate.running_node import SLOTS, RunningNode
from preflight_cli.demo.scheduler import SimulatedScheduler
from preflight_server.draining.reconciler import Reconciler
from preflight_server.draining.repairer import Repairer
from preflight_server.features.evidence import build_evidence
from preflight_server.ingest.fabric_runs import ingest_run
from preflight_server.ingest.reports import ingest_reports
from preflight_server.ingest.server_context import Fleet
from preflight_server.store import snapshots
from preflight_server.store.database import Database
from preflight_server.store.reports import PreparedReport
from preflight_server.store.tables import uptime
from preflight_server.tasks.cohort_analysis import analyse_cohorts

SEED = 1
NODES, NODES_PER_LEAF = node_names(64), 16
RAILS = [f"ionic_{slot}" for slot in SLOTS]
SWITCHES = leaf_switches(NODES, NODES_PER_LEAF)
# Whatever the site has set. As in a careful rollout, only the driver's errors are acted on.
SETTINGS: dict[str, Any] = {"slurm": True, "enforce": ["kernel.gpu"], "repair": ["reboot"]}


class Cluster:
    """Simulated nodes and a real server, on a clock that starts in the past.

    Only reports, fabric runs and a snapshot go in, through the server's own ingest.
    """

    def __init__(self, database: Database, folder: Path, began: float) -> None:
        self._began = began
        self._past: float | None = began
        self.fleet = Fleet(database, Settings(state_dir=folder, **SETTINGS), self.clock)
        self._on_disk = make_node(folder / "model")
        model = NodeInMemory.read(self._on_disk)
        self._written = model.files  # what `_on_disk` holds
        self.nodes = {name: RunningNode(name, model, self.clock, SEED) for name in NODES}
        self.rail_losses: dict[str | tuple[str, str], float] = {}
        self._fabric_runs = 0
        self.scheduler = SimulatedScheduler(self.nodes, SWITCHES)
        self._reconciler = Reconciler(self.fleet, self.scheduler)
        self._repairer = Repairer(self.fleet, self.scheduler, build_evidence)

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
        analyse_cohorts(self.fleet)

    def drain_and_repair(self) -> None:
        """Do what a running server does every second."""
        self._reconciler.reconcile()
        self._repairer.repair()

    def test_fabric(self) -> None:
        """Run a fabric test among the idle nodes whose ports are up."""
        self._fabric_runs += 1
        idle = [node for node in self._reporting_nodes(NODES) if not node.is_busy]
        names = [node.name for node in idle if all(card.status == "UP" for card in node.cards)]
        switches = {name: SWITCHES[name] for name in names}
        seed = SEED + self._fabric_runs
        fabric = SimulatedFabric(names, RAILS, switches, self.rail_losses, seed=seed)
        baseline = fabric.final_allreduce(len(names) - len(self.rail_losses), BUS_BANDWIDTH / 1e9)
        update = {"id": uuid4(), "time": to_datetime(self.clock()), "baseline": baseline}
        ingest_run(self.fleet, fabric.run().model_copy(update=update))

    def upload_snapshot(self, name: str) -> None:
        """Store a snapshot for a node's faults."""
        files = self.nodes[name].root.files
        self._on_disk.write("", dict(files.items() - self._written.items()))
        self._written = dict(files)
        file = self._on_disk.root.with_name(f"{name}.tar.gz")
        report, now = save_snapshot(Inspector(self._on_disk.root, Profile()), file), self.clock()
        upload = SnapshotUpload(
            id=uuid4(),
            time=to_datetime(now),
            boot_id=report.boot_id,
            simulated=True,
            faults=[
                SnapshotFault(check=f.check, component=f.component, why=describe_finding(f))
                for f in report.findings
                if f.status is Status.FAIL
            ],
            archive=file.read_bytes(),
        )
        with self.fleet.database.write() as connection:
            snapshots.add(connection, name, upload, now, now - self._began)

    def _reporting_nodes(self, names: Iterable[str]) -> list[RunningNode]:
        return [self.nodes[name] for name in names if not self.nodes[name].is_silent]

    def _send(self, reports: list[Report]) -> None:
        if drafts := [PreparedReport.from_report(report) for report in reports]:
            with self.fleet.database.write() as connection:
                ingest_reports(self.fleet, connection, drafts)
