"""`preflight evidence`, from a fault on a simulated node to its replay after the reboot."""

import io
import json
import os
import re
import stat
import tarfile
from pathlib import Path

import pytest

from preflight import check_node
from preflight.checks.pcie.probe import PCI_DEVICES
from preflight.model.parts import NodeParts, Part
from preflight.simulate.node import gpu_address
from preflight_cli.main import run as run_command
from tests.support.processes import PREFLIGHT, preflight, run, wait_for
from tests.support.reports import finding, snapshot_json
from tests.support.server import Server


def failures(report):
    return [finding for finding in report["findings"] if finding["status"] == "fail"]


def reboot(node, boot_id):
    node.write("/proc/sys/kernel/random", {"boot_id": boot_id})


@pytest.mark.slow
def test_a_fault_replays_after_two_reboots_and_with_the_node_dead(node, tmp_path, processes):
    server = processes.enter_context(Server(tmp_path))
    env = {"PREFLIGHT_SERVER": server.url, "PREFLIGHT_TOKEN": server.token("agent", "n001")}

    def run_agent_until(condition):
        command = PREFLIGHT, "agent", "--root", node.root, "--interval", 1
        agent = processes.start("agent", *command, env=env)
        wait_for(condition, f"the agent; see {agent.log}", 60)
        agent.stop()

    def count():
        return len(server.get("nodes/n001/snapshots")["snapshots"])

    node.set_port("ionic_3", up=False)
    node.write(f"{PCI_DEVICES}/{gpu_address(2)}", {"current_link_width": 8})
    seen = failures(json.loads(check_node(root=node.root).to_json()))
    assert {finding["check"] for finding in seen} >= {"rdma.link", "pcie.width"}
    run_agent_until(lambda: count() == 1)
    (on_node,) = Path(os.environ["PREFLIGHT_STATE_DIR"]).glob("snapshots/*")
    node.write(f"{PCI_DEVICES}/{gpu_address(2)}", {"current_link_width": 16})
    reboot(node, "second")
    run_agent_until(lambda: count() == 2)
    node.set_port("ionic_3", up=True)
    reboot(node, "third")
    run_agent_until(lambda: server.state() == "healthy")

    file, reader = tmp_path / "n001.tar.gz", env | {"PREFLIGHT_TOKEN": server.token("reader")}
    assert preflight("evidence", "n001", file, env=reader).returncode == 0
    replay = preflight("check", "--root", file, "--json")
    assert (replay.returncode, failures(json.loads(replay.stdout))) == (1, seen)
    listed = run("tar", "-tzf", file)
    assert (listed.returncode, listed.stderr, count()) == (0, "", 2)
    assert listed.stdout == "history.txt\n" + run("tar", "-tzf", on_node).stdout


@pytest.mark.slow
def test_the_evidence_of_a_lost_gpu_names_it_as_the_server_does(node, tmp_path, processes):
    server = processes.enter_context(Server(tmp_path))
    env = {"PREFLIGHT_SERVER": server.url, "PREFLIGHT_TOKEN": server.token("agent", "n001")}
    processes.start("agent", PREFLIGHT, "agent", "--root", node.root, "--interval", 1, env=env)
    wait_for(lambda: server.state() == "healthy", "a first report", 60)
    gpus = server.get("nodes/n001")["inventory"]["gpus"]
    node.path(f"{PCI_DEVICES}/{gpu_address(2)}").rename(tmp_path / "lost")
    wait_for(lambda: server.get("nodes/n001/snapshots")["snapshots"], "the snapshot", 60)

    evidence = server.operator.get("/api/v1/nodes/n001/evidence").content
    with tarfile.open(fileobj=io.BytesIO(evidence)) as archive:
        summary, history = (
            archive.extractfile(name).read().decode() for name in ("summary.txt", "history.txt")
        )
    part = Part(**server.get("nodes/n001")["problems"][0]["part"])
    assert (part.index, part.serial) == (2, gpus[2]["board_serial"])
    assert str(part) in summary
    assert str(part) in history
    assert [gpu["pci"] in history for gpu in gpus] == [slot == 2 for slot in range(8)]
    # Only the agent's earlier runs know of the lost GPU, and so of the others' indexes.
    rows = re.findall(r"^  GPU (\d)( MISSING)? +MI300X +(\S+)", summary, re.M)
    assert rows == [(str(n), " MISSING" * (n == 2), gpu_address(n)) for n in range(8)]
    assert NodeParts.from_report(check_node(root=node.root)).find(gpu_address(5)).index is None


@pytest.mark.slow
def test_a_health_check_with_no_server_keeps_its_snapshot_on_the_node(node):
    node.set_port("ionic_3", up=False)
    env = {"PREFLIGHT_DEBOUNCE": 0, "PREFLIGHT_SCONTROL": "/bin/false"}
    for _ in range(2):
        assert preflight("healthcheck", "--root", node.root, env=env).returncode == 1
    (file,) = Path(os.environ["PREFLIGHT_STATE_DIR"]).glob("snapshots/*")
    replayed = json.loads(check_node(root=file).to_json())
    assert "rdma.link" in {finding["check"] for finding in failures(replayed)}


def test_the_file_is_private_and_new_and_another_snapshot_can_be_named(
    server, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("PREFLIGHT_SERVER", server.url)
    monkeypatch.setenv("PREFLIGHT_TOKEN", server.token("reader"))
    file = tmp_path / "evidence.tar.gz"

    def fetch(path, *flags):
        return run_command(["evidence", "n001", str(path), *flags])

    server.post(findings=[finding("fail")], boot_id="a")
    assert (fetch(file), file.exists()) == (2, False)
    assert "preflight snapshot" in capsys.readouterr().err
    archives = {"a": b"\x1f\x8bfirst", "b": b"\x1f\x8bsecond"}
    first, second = (snapshot_json(boot_id=boot, archive=data) for boot, data in archives.items())
    for body in (first, second):
        server.operator.post("/api/v1/nodes/n001/snapshots", json=body)
    assert fetch(file) == 0
    assert second["id"][:8] in capsys.readouterr().out
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert fetch(file, "--snapshot", second["id"]) == 2
    assert file.read_bytes().endswith(archives["a"])
    assert fetch(tmp_path / "absent/file") == fetch(tmp_path / "other", "--snapshot", "zz") == 2
    assert fetch(tmp_path / "other", "--snapshot", second["id"][:8]) == 0
    assert (tmp_path / "other").read_bytes().endswith(archives["b"])
