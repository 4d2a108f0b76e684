"""The agent takes one snapshot for each fault and boot, keeps it, and uploads it."""

import gzip
import os
import stat
from contextlib import closing
from types import SimpleNamespace
from uuid import uuid4

import pytest
from pydantic import SecretStr

from preflight.checks.runner import Inspector
from preflight.model.api import DrainCause, Receipt
from preflight.model.profile import Profile
from preflight.model.snapshots import MAX_SNAPSHOTS
from preflight_agent.loop import fault_snapshots
from preflight_agent.loop.fault_snapshots import MAX_RETRY_SECONDS, FaultSnapshots
from preflight_agent.loop.fault_tracking import FORGET_SECONDS
from preflight_agent.reporting.client import Client
from tests.support.disks import small_disk
from tests.support.reports import finding, report

PORT = DrainCause(kind="fault", check="rdma.link", component="ionic_3", why="", is_lasting=False)
LATCHED = DrainCause(kind="fault", check="gpu.ecc", component="0000:05:00.0", why="")
STRAGGLER = LATCHED.with_changes(check="bench.straggler")


class Node:
    """Drives `FaultSnapshots` on its own clock. Each snapshot holds only its number."""

    def __init__(self, state_dir):
        self.state_dir, self.boot, self.now, self.attempts = state_dir, "a", 1e9, 0
        self.client, self.padding = None, b""
        self.restart()

    def restart(self, boot=None):
        self.boot = boot or self.boot
        self.snapshots = FaultSnapshots(Inspector(None, Profile()), self.state_dir, self.client)

    def save_snapshot(self, _, destination, faults):
        self.attempts += 1
        destination.write_bytes(gzip.compress(b"%d" % self.attempts) + self.padding)
        return report(boot_id=self.boot)

    def report(self, *causes, failing=(), is_answered=True):
        """Note one report and its receipt. Return the numbers of the snapshots on disk."""
        findings = [finding("fail", cause.check, cause.component) for cause in failing]
        fields = {"state": "blocked", "admit": False, "reasons": [], "retest": False}
        receipt = Receipt(id=uuid4(), mode="observe", concerns=causes, **fields)
        sent = report(boot_id=self.boot, findings=findings)
        self.snapshots.note(sent, receipt if is_answered else None)
        self.snapshots.catch_up()
        files = self.state_dir.glob("snapshots/*")
        return sorted(int(gzip.decompress(file.read_bytes())) for file in files)


@pytest.fixture
def node(tmp_path, monkeypatch):
    made = Node(tmp_path / "state")
    monkeypatch.setattr("preflight.checks.snapshot.save_snapshot", made.save_snapshot)
    clock = SimpleNamespace(time=lambda: made.now, monotonic=lambda: made.now)
    monkeypatch.setattr(fault_snapshots, "time", clock)
    return made


@pytest.fixture
def uploads(node, server):
    """Connect the node to a server. Return a function that counts the snapshots there."""
    server.post()
    with closing(Client(server.url, SecretStr(server.token("agent", "n001")))) as node.client:
        node.restart()
        yield lambda: len(server.get("nodes/n001/snapshots")["snapshots"])


@pytest.mark.parametrize("kind", ["fault", "boot"])
def test_one_private_snapshot_for_each_fault_and_boot(node, kind):
    port = PORT.with_changes(kind=kind)
    assert node.report() == []
    assert node.report(port) == node.report(port) == [1]
    node.restart()
    assert node.report(port) == [1]
    assert node.report(port, STRAGGLER) == [1, 2]
    node.restart(boot="b")
    assert node.report(port, STRAGGLER) == [1, 2, 3]
    folder = node.state_dir / "snapshots"
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_what_is_no_blocking_fault_gets_none(node):
    others = [PORT.with_changes(kind=kind) for kind in ("operator", "liveness", "retest")]
    assert node.report(*others) == []
    assert node.report(failing=[PORT]) == []  # it is silenced


def test_without_an_answer_the_nodes_own_failures_count(node):
    assert node.report(failing=[PORT], is_answered=False) == [1]
    assert node.report(PORT, failing=[PORT]) == [1]


def test_a_fault_from_an_earlier_boot_is_new_only_if_it_shows_again(node):
    assert node.report(LATCHED, STRAGGLER) == []  # as on a node whose state a reboot erases
    node.restart()
    assert node.report(LATCHED, STRAGGLER) == []
    assert node.report(LATCHED, STRAGGLER, failing=[LATCHED]) == [1]
    node.report(LATCHED)
    assert node.report(LATCHED, STRAGGLER) == [1, 2]


def test_a_flapping_check_gets_one_until_it_has_passed_for_long(node):
    for _ in range(5):
        assert node.report(PORT) == node.report() == [1]
        node.now += FORGET_SECONDS / 2
    node.now += FORGET_SECONDS
    assert node.report(PORT) == [1, 2]


def test_other_faults_never_push_out_the_first_snapshot_of_one_that_stands(node):
    node.report(PORT)
    node.restart(boot="b")
    node.report(PORT)
    for number in range(20):
        kept = node.report(PORT, PORT.with_changes(component=f"eth{number}"))
    assert kept == [1, *range(24 - MAX_SNAPSHOTS, 23)]


def test_the_limit_holds_when_every_fault_stands(node):
    ports = [PORT.with_changes(component=f"eth{number}") for number in range(12)]
    for count in range(1, 13):
        kept = node.report(*ports[:count])
    assert kept == [*range(1, MAX_SNAPSHOTS), 12]


def test_a_snapshot_that_is_too_large_is_dropped_and_tried_again_later(node, monkeypatch, caplog):
    monkeypatch.setattr(fault_snapshots, "MAX_SNAPSHOT_BYTES", 100)
    node.padding = bytes(100)
    assert (node.report(PORT), node.report(PORT), node.attempts) == ([], [], 1)
    assert [record.levelname for record in caplog.records] == ["ERROR"]
    node.padding, node.now = b"", node.now + 60
    assert node.report(PORT) == [2]


@pytest.mark.slow
def test_a_full_disk_only_puts_it_off(node):
    node.state_dir.mkdir()
    with small_disk(node.state_dir) as fill:
        filler = fill()
        assert node.report(PORT) == []
        filler.unlink()
        node.now += 60
        assert node.report(PORT) == [2]


def test_a_snapshot_from_an_outage_is_uploaded_after_the_reboot(node, uploads):
    node.report(failing=[PORT], is_answered=False)
    node.restart(boot="b")
    assert uploads() == 0
    assert (node.report(), uploads()) == ([1], 1)


def test_a_server_without_the_route_is_asked_less_and_less_often(node, uploads, monkeypatch):
    request, calls = Client.request, []

    def to_older_server(client, method, path, **options):
        calls.append(node.now)
        return request(client, method, f"{path}/absent", **options)

    with monkeypatch.context() as patch:
        patch.setattr(Client, "request", to_older_server)
        for _ in range(60):
            assert node.report(PORT) == [1]
            node.now += 60
    assert 8 <= len(calls) <= 13
    node.now += MAX_RETRY_SECONDS
    assert (node.report(PORT), uploads()) == ([1], 1)


def test_a_lost_file_does_not_hold_up_the_next(node, uploads):
    node.report(failing=[PORT], is_answered=False)
    os.unlink(*node.state_dir.glob("snapshots/*"))
    assert (node.report(PORT, LATCHED, failing=[LATCHED]), uploads()) == ([2], 1)
