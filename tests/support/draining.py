"""The real fleet and reconciler, with a Slurm that lives in memory and a clock that tests move."""

from contextlib import ExitStack

from preflight.model.api import DrainPermissionRequest
from preflight.model.settings import Settings
from preflight.policy.drain_state import DrainState
from preflight.scheduler.factory import server_scheduler_for
from preflight.scheduler.protocol import SchedulerError
from preflight.scheduler.slurm.node import SlurmNode
from preflight.scheduler.slurm.scheduler import to_scheduler_node
from preflight.simulate.fabric import node_names
from preflight_server.draining.decisions import decide_drain_request
from preflight_server.draining.overview import load_drain_page
from preflight_server.draining.reconciler import Reconciler
from preflight_server.draining.repairer import Repairer
from preflight_server.features.evidence import build_evidence
from preflight_server.features.nodes import node_detail
from preflight_server.ingest.operator_actions import OperatorActions
from preflight_server.ingest.reports import ingest_report
from preflight_server.ingest.server_context import Fleet
from preflight_server.ingest.status_updates import update_due_statuses, update_missing_statuses
from preflight_server.store import audit, tables, uptime_clock
from preflight_server.tasks.cohort_analysis import analyse_cohorts
from tests.support.reports import busbw, finding, report
from tests.support.server import open_test_database

IDLE = frozenset({"IDLE"})
REBOOTING = frozenset({"DOWN", "DRAIN", "REBOOT_ISSUED"})
PORT = "pf:rdma.link ionic_3: fail"
FAULT = {"findings": [finding("fail", "gpu.ecc", "0000:05:00.0", event="1")]}
LOAD_TEST = {"findings": [finding("pass", "bench.gemm", "node")]}


class MemorySlurm:
    """A scheduler that keeps Slurm's node states in memory, and records each update."""

    def __init__(self, names):
        self.state = {name: SlurmNode(name, IDLE) for name in names}
        self.reads, self.updates, self.trouble = 0, [], None
        self.reboots, self.suspended = [], set()

    def nodes(self, names=()):
        self.reads += 1
        if self.trouble:
            raise SchedulerError(self.trouble)
        return {name: to_scheduler_node(self.state[name]) for name in names or self.state}

    def drain(self, names, reason):
        self.updates.append((sorted(names), reason))
        for name in names:
            self.set(name, reason)

    def undrain(self, names):
        self.updates.append((sorted(names), None))
        for name in names:
            self.set(name, "")

    def reboot(self, name, reason):
        """Take a node down, and fail any test that reboots a busy node, or someone else's."""
        node = self.state[name]
        assert (node.flags, node.reason[:3]) == ({"IDLE", "DRAIN"}, "pf:")
        assert name not in self.suspended
        self.reboots.append(name)
        self.change(name, flags=REBOOTING, reason=f"{reason} : reboot issued")

    def has_jobs(self, name):
        return self.state[name].is_busy or name in self.suspended

    def is_rebooting(self, name):
        return "REBOOT_ISSUED" in self.state[name].flags

    def register(self, name):
        """Bring a node back, as Slurm does after a reboot or with `ReturnToService=2`."""
        node = self.state[name]
        reason = node.reason if node.is_drained else ""
        self.change(name, flags=IDLE | (node.flags & {"DRAIN"}), reason=reason)

    def time_out(self, name):
        """Let `ResumeTimeout` pass. Slurm 22.05 then drops the drain."""
        reason = f"{self.state[name].reason} : reboot timed out"
        self.change(name, flags=frozenset({"DOWN"}), reason=reason)

    def set(self, name, reason):
        """Drain a node, or with no reason undrain it, as an administrator or a hook would."""
        node = self.state[name]
        flags = node.flags | {"DRAIN"} if reason else node.flags - {"DRAIN"}
        self.state[name] = node._replace(flags=flags, reason=reason)

    def change(self, name, **changes):
        self.state[name] = self.state[name]._replace(**changes)

    def occupy(self, name, is_busy=True):
        kept = self.state[name].flags & {"DRAIN"}
        self.change(name, flags=kept | {"ALLOCATED" if is_busy else "IDLE"})

    @property
    def reasons(self):
        return {name: node.reason for name, node in self.state.items() if node.reason}


class DrainingCluster(ExitStack):
    """A fleet in enforce mode, whose nodes have each sent one passing report.

    With an `admin` from `tests.support.schedulers`, it drains nodes in that real scheduler.
    """

    def __init__(self, folder, size=4, simulated=False, admin=None, **settings):
        super().__init__()
        self.now, self.names, self._admin = 1.8e9, node_names(size), admin
        self.slurm = None if admin else MemorySlurm(self.names)
        self.database = self.enter_context(open_test_database(folder))
        self.restart(**settings)
        for name in self.names:
            self.post(name, "pass", simulated=simulated)

    def restart(self, **settings):
        """Start the server's side afresh on the same database."""
        usual = {"mode": "enforce", "silent_after": 1e7, "scontrol": "/bin/false"}
        usual |= self._admin.settings if self._admin else {"slurm": True}
        self.fleet = Fleet(self.database, Settings(**usual | settings), lambda: self.now)
        update_missing_statuses(self.fleet)
        scheduler = self.slurm or server_scheduler_for(self.fleet.settings)
        self.scheduler, self._reconciler = scheduler, Reconciler(self.fleet, scheduler)
        self.repairer = Repairer(self.fleet, scheduler, build_evidence)

    def post(self, name, *statuses, **fields):
        """Send one report for each status of one port, and return the last receipt."""
        for status in statuses:
            findings = [finding(status), finding("pass", "host.memory", "node")]
            receipt, _ = ingest_report(self.fleet, report(name, findings=findings, **fields))
        if not statuses:
            receipt, _ = ingest_report(self.fleet, report(name, **fields))
        analyse_cohorts(self.fleet)
        return receipt

    def ask_permission(self, name, status="fail", **fields):
        """Ask for drain permission, as the prolog of job 7."""
        request = DrainPermissionRequest(
            report=report(name, findings=[finding(status)], **fields), job="7"
        )
        return decide_drain_request(self.fleet, request)

    def wait(self, seconds=31):
        """Let time pass, run the background tasks, and return the drain reasons."""
        self.run_tasks(seconds)
        return (self._admin or self.slurm).reasons

    def run_tasks(self, seconds):
        """Let time pass, and run the background tasks twice."""
        with self.database.write() as connection:
            uptime_clock.beat(connection, self.now)
            self.now += seconds
            total = tables.uptime.c.seconds_up + seconds
            connection.execute(tables.uptime.update().values(beat_at=self.now, seconds_up=total))
        for _ in range(2):
            update_due_statuses(self.fleet)
            self._reconciler.reconcile()
            while self.repairer.repair():
                pass

    def operator(self, name):
        return OperatorActions(self.fleet, name, "ada")

    @property
    def page(self):
        return load_drain_page(self.fleet, "", 1000)

    def note(self, name):
        drain = node_detail(self.fleet, name).drain
        return drain and f"{drain.status}: {drain.note}"

    def audit(self, kind):
        with self.database.read() as connection:
            entries = audit.load_page(connection, None, 10_000, None).audit[::-1]
        return [(entry.node, entry.message) for entry in entries if entry.kind == kind]


def why_not(obstacle):
    """Return the sentence that the server gives for this obstacle to a drain."""
    return DrainState(obstacle=obstacle).why_not_drained


def drained(start_cluster, name="n002", **settings):
    """Start a cluster in which one node is drained for a failed port."""
    site = start_cluster(**settings)
    site.post(name, "fail")
    assert site.wait() == {name: PORT}
    return site


def boot(site, name, status, boot_id="second"):
    """Send a report from a node that booted a minute ago."""
    site.post(name, status, boot_id=boot_id, seq=int(site.now), uptime=60)


def with_straggler(start_cluster, **settings):
    """Start a cluster of eight nodes in which n005 has had one slow run."""
    site = start_cluster(size=8, **settings)
    for name in site.names:
        site.post(name, measurements=[busbw(280 if name == "n005" else 318)])
    return site
