"""The demo: the real analysis finds what was planted, and the fleet answers an operator."""

import os
import re
import signal
import socket
import subprocess
from collections import Counter
from datetime import datetime, timedelta, timezone
from types import SimpleNamespace

import httpx
import pytest
from click.testing import CliRunner

from preflight.analysis.allreduce_model import fit_alpha_beta
from preflight.model import hostlist
from preflight.simulate import mishaps
from preflight.simulate.node import gpu_address
from preflight_cli.commands.demo import demo as demo_command
from preflight_cli.demo.running import start_demo
from preflight_cli.demo.scenario import (
    FIRST_WAVE,
    OFFENDER,
    OLD_HOST,
    PLANTED,
    RUNNING_JOB,
    RUNNING_ON,
    UPGRADED,
)
from preflight_server.features.comparisons import load_drift, load_straggler_analysis
from preflight_server.features.nodes import node_detail, node_details, node_names
from preflight_server.store import jobs, reports
from tests.support.messages import mentions
from tests.support.processes import PREFLIGHT, run, wait_for
from tests.support.up import dashboard_of, get, start_up

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def demo():
    with start_demo() as running:
        yield running


@pytest.fixture(scope="module", autouse=True)
def at_first(demo):
    """What the server held before any test changed a node."""
    fleet = demo.fleet
    with fleet.database.read() as connection:
        return SimpleNamespace(
            nodes={node.name: node for node in node_details(fleet, node_names(fleet))},
            alerts=load_straggler_analysis(fleet).alerts,
            audit=ask(demo, "GET", "audit", params={"limit": 1000})["audit"][::-1],
            jobs=jobs.load_page(connection, None, None, 10_000, None).jobs,
        )


def ask(demo, method, path, **options):
    headers = {"Authorization": f"Bearer {demo.token}"}
    url = f"{demo.address}/api/v1/{path}"
    answer = httpx.request(method, url, headers=headers, timeout=60, trust_env=False, **options)
    return answer.raise_for_status().json()


def blamed(node):
    found = {(each.check, each.component) for each in node.findings}
    found |= {(each.metric, each.component) for each in node.stragglers}
    found |= {(each.check, None) for each in node.problems if each.code == "blocked"}
    # A port that is down shows in nicctl too, under its card's address.
    return {part for part in found if part[0] != "ainic.port"}


def reports_of(demo, name):
    with demo.fleet.database.read() as connection:
        return [entry.report for entry in reports.load_page(connection, name, 1000, None).history][
            ::-1
        ]


def test_each_planted_fault_is_found_on_its_part_and_nothing_else_is_blamed(at_first):
    assert len(at_first.nodes) == 64
    assert at_first.alerts == []
    for name, node in at_first.nodes.items():
        faults = [each for each in PLANTED if each.node == name and each.state != "healthy"]
        assert node.state == (faults[0].state if faults else "healthy"), node.reasons
        assert blamed(node) == {(each.check, each.component) for each in faults if each.check}
        assert node.simulated


def test_only_the_planted_firmware_and_the_upgrade_have_drifted(demo):
    drifted = hostlist.fold(each.node for each in PLANTED if each.check == "nic_firmware")
    assert [(each.subject, each.nodes) for each in load_drift(demo.fleet)] == [
        ("amdgpu", hostlist.fold(FIRST_WAVE)),
        ("nic_firmware", drifted),
        ("rocm", hostlist.fold(FIRST_WAVE)),
    ]


def test_the_audit_log_spans_two_weeks_and_no_node_was_in_trouble_by_accident(at_first):
    changes = [(e["node"], e["message"].split()[2]) for e in at_first.audit if e["kind"] == "state"]
    troubles = Counter(change for change in changes if change[1] != "healthy")
    expected = {(each.node, each.state): 1 for each in PLANTED if each.state != "healthy"}
    expected[OLD_HOST, "blocked"] = 2
    expected |= {(name, "blocked"): 1 for name in FIRST_WAVE}
    assert troubles == expected | {(OFFENDER, "blocked"): 3, ("n012", "degraded"): 1}
    began = datetime.fromisoformat(at_first.audit[0]["time"].replace("Z", "+00:00"))
    assert (datetime.now(timezone.utc) - began).days == 14


def test_jobs_never_share_a_node_and_one_is_still_running(at_first):
    running = {}
    for each in sorted(at_first.jobs, key=lambda each: each.time):
        if each.event == "start":
            assert running.setdefault(each.node, each.job) == each.job
        else:
            assert running.pop(each.node) == each.job
    assert running == dict.fromkeys(RUNNING_ON, str(RUNNING_JOB))
    assert len({each.job for each in at_first.jobs}) > 50


def test_a_nodes_history_has_size_sweeps_and_a_change_of_version(demo):
    runs = [report for report in reports_of(demo, UPGRADED[0]) if report.measurements]
    assert runs[-1].time - runs[0].time > timedelta(days=13)
    assert len({report.inventory.software["rocm"] for report in runs}) == 2
    sweep = [each for each in runs[-1].measurements if each.metric == "allreduce.busbw"]
    moved = [(1.75 * each.params["bytes"], each.samples[0] * 1e9) for each in sweep]
    fit = fit_alpha_beta([(count, count / rate) for count, rate in moved])
    assert fit.bandwidth == pytest.approx(320e9, rel=0.05)
    assert fit.latency == pytest.approx(28e-6, rel=0.15)


def test_no_two_nodes_share_a_serial_number(demo):
    serials = []

    def read(node):
        serials.append(node.root.text(f"/sys/bus/pci/devices/{gpu_address(0)}/unique_id"))
        serials.append(node.root.text("/sys/class/infiniband/ionic_0/node_guid"))
        serials.extend(card.serial for card in node.cards)

    for name in ("n002", "n003"):
        demo.plant(name, read)
    assert len(set(serials)) == 20


@pytest.mark.parametrize("name", ["n007", "n012", "n052"], ids=["port", "slow GPU", "slow rail"])
def test_a_released_node_whose_fault_persists_is_blocked_again(demo, at_first, name):
    ask(demo, "POST", f"nodes/{name}/release", json={})
    for _ in range(2):
        demo.report(name)
    (node,) = node_details(demo.fleet, [name])
    assert (node.state, blamed(node)) == ("blocked", blamed(at_first.nodes[name]))


def test_a_retest_is_answered_unasked_and_clears_the_gpu_that_was_slow_once(demo):
    ask(demo, "POST", "nodes/n030/retest", json={})
    wait_for(lambda: node_detail(demo.fleet, "n030").state == "healthy", "the retest", timeout=120)


def test_one_more_fault_can_be_planted(demo):
    line = f"pcieport {gpu_address(1)}: PCIe Bus Error: severity=Uncorrected (Fatal), <b>x</b>"
    demo.plant("n062", lambda node: mishaps.log_line(node, line))
    demo.plant("n063", lambda node: mishaps.set_loss(node, "gemm.bf16", gpu_address(7), 0.2))
    demo.report("n063")
    logged, slow = node_details(demo.fleet, ["n062", "n063"])
    assert (logged.state, blamed(logged)) == ("blocked", {("kernel.pcie", gpu_address(1))})
    assert (slow.state, blamed(slow)) == ("blocked", {("gemm.bf16", gpu_address(7))})


def test_the_command_ignores_the_site_prints_commands_that_work_and_cleans_up(processes, tmp_path):
    scratch, site = tmp_path / "scratch", tmp_path / "site"
    scratch.mkdir()
    config = tmp_path / "site.toml"
    config.write_text(f'mode = "enforce"\ntoken = "the-sites"\ndb = "sqlite:///{site}/real.db"')
    env = {"PREFLIGHT_CONFIG": str(config), "PREFLIGHT_STATE_DIR": str(site)}
    started = start_up(processes, PREFLIGHT, "demo", "--port", 0, env=env | {"TMPDIR": scratch})
    address = dashboard_of(started)

    assert "simulated" in get(address).text.lower()
    assert get(f"{address}api/v1/nodes").json()["mode"] == "observe"
    export, *commands = re.findall(r"^  (.+)$", started.output, re.M)
    assert len(commands) > 3
    for command in commands:
        shell = ["sh", "-c", f"{export}\n{command}"]
        ran = subprocess.run(
            shell, env=os.environ | env, cwd=tmp_path, capture_output=True, timeout=120
        )
        assert (ran.returncode in (0, 1), b"preflight:" in ran.stderr) == (True, False), command
        assert re.search(rb"n\[?0\d\d", ran.stdout), command

    assert list(scratch.iterdir())
    started.process.send_signal(signal.SIGTERM)
    assert started.process.wait(60) == 0
    assert "Ctrl-C" in started.output.splitlines()[-1]
    assert not list(scratch.iterdir())
    assert not site.exists()


def test_a_port_that_cannot_be_had_is_refused_before_anything_is_simulated():
    def refusal(port):
        ran = CliRunner().invoke(demo_command, ["--port", str(port)], standalone_mode=False)
        assert ran.output == ""
        return str(ran.exception)

    assert mentions(refusal(70000), 0, 65535)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert mentions(refusal(port), port, "--port")


def test_a_blocked_nodes_fault_is_not_lost_among_its_passing_checks(demo):
    def shown(name):
        return run(PREFLIGHT, "node", name, "--server", demo.address).stdout

    blocked, healthy = shown("n028"), shown("n001")
    assert "pcie.width" in blocked
    assert "host.memory" not in blocked
    assert "host.memory" in healthy
    assert healthy.splitlines()[-1] == healthy.splitlines()[0]
