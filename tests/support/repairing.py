"""A simulated site whose server repairs nodes, and whose nodes lose GPUs and reboot."""

import json

from preflight.model.snapshots import SnapshotUpload
from preflight_server.features.nodes import node_detail
from preflight_server.store import snapshots
from tests.support.lifecycle import Site, address
from tests.support.reports import snapshot_json

SETTINGS = {"repair": ["reboot"], "boot_grace": 0, "drain_at_least": 10}
PAST_EVIDENCE_WAIT = 121  # these nodes send no snapshot by themselves


class Crash(BaseException):
    """Ends the server's task as `kill -9` would, with nothing more stored."""


class RepairingSite(Site):
    def __init__(self, folder, size=4, **settings):
        self.settings, self.lost = SETTINGS | settings, {}
        super().__init__(folder, size, spread=0, runs=1, gpus=2, **self.settings)

    def lose_gpu(self, *names):
        for name in names:
            gpus = self[name].gpus
            self.lost[name] = self.lost.get(name) or gpus.pop(address(1))
            self.check(name)

    def boot(self, name, is_cured=True):
        """Bring a node up under a new boot id, with or without its lost GPU."""
        if is_cured and name in self.lost:
            self[name].gpus[address(1)] = self.lost.pop(name)
        self[name].reboot()
        self.check(name)
        self.slurm.register(name)

    def settle(self, *names):
        """Let the server drain nodes, hear from these again, and start what repairs it may."""
        self.wait()
        self.now += self.fleet.settings.debounce
        for name in names:
            self.check(name)
        self.wait(1)
        return self.wait(PAST_EVIDENCE_WAIT)

    def pass_tests(self, name, benchmarks=1):
        """Send all that a restarted node needs to return. Return Slurm's drain reasons."""
        self.wait()
        for _ in range(3):
            self.check(name)
        self.bench(name, times=benchmarks)
        return self.wait()

    def crash_at_reboot(self, is_delivered):
        """Kill the server as it orders its next reboot, if it soon does, and start another."""
        reboot = self.slurm.reboot

        def crash(name, reason):
            if is_delivered:
                reboot(name, reason)
            raise Crash

        self.slurm.reboot = crash
        try:
            self.settle()
        except Crash:
            self.restart(**self.settings)
        finally:
            self.slurm.reboot = reboot

    def upload_snapshot(self, name, check, component="node", **fields):
        """Store a snapshot, by default of the node's present boot."""
        fields = {"boot_id": self[name].boot_id} | fields
        body = json.dumps(snapshot_json(check, component, **fields))
        with self.database.write() as connection:
            snapshots.add(connection, name, SnapshotUpload.model_validate_json(body), self.now, 0)

    def detail(self, name):
        return node_detail(self.fleet, name)

    def action(self, name):
        return self.detail(name).drain.action

    def tried(self, name):
        drain = self.detail(name).drain
        return [(attempt.action, attempt.status) for attempt in drain.repairs] if drain else []
