"""Tests how `nicctl` is run and its output parsed."""

import pytest

from preflight.checks.ainic.probe import Dcqcn, LineErrors, parse_dcqcn, probe_nicctl
from preflight.machine import open_machine
from preflight.machine.missing_readings import Gap
from preflight.simulate.node import POLLARA, add_device, make_node
from tests.support.checking import only_finding, problems, statuses
from tests.support.messages import mentions
from tests.support.nics import inspect

ONE_CARD = """echo '{"nic": [{"id": "a", "eth_bdf": "0000:09:00.0", "firmware_version": "1"}]}'"""


@pytest.fixture
def install_nicctl(tmp_path, monkeypatch):
    def install(script):
        (tmp_path / "nicctl").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nicctl").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))

    return install


def test_an_error_with_exit_code_zero_gives_one_unknown_finding_per_check(node):
    node.command("nicctl show card -j", "ERROR: Failed to get NIC list\n", code=0)
    report = inspect(node)
    checks = ("port", "fec", "pfc", "dcqcn", "traffic_class")
    assert problems(report) == {(f"ainic.{check}", "node"): "unknown" for check in checks}
    assert "Failed to get NIC list" in only_finding(report, "ainic.port").message


def test_one_failed_command_affects_only_its_own_check(node):
    node.command("nicctl show dcqcn", "ERROR: Invalid card handle\n", code=0)
    report = inspect(node)
    assert {check for check, _ in problems(report)} == {"ainic.dcqcn"}
    assert statuses(report, "ainic.dcqcn") == {"unknown"}


def test_no_more_commands_run_after_nicctl_hangs(install_nicctl, tmp_path, monkeypatch):
    monkeypatch.setattr("preflight.checks.ainic.probe.TOTAL_SECONDS", 2)
    calls = tmp_path / "calls"
    install_nicctl(f'echo "$2" >> {calls}; [ "$2" = card ] || exec sleep 60; {ONE_CARD}')
    card = probe_nicctl(open_machine(None))["0000:09:00.0"]
    assert card.uplinks.kind == card.qos.kind == "hung"
    assert calls.read_text().split() == ["card", "port"]


def test_a_decimal_comma_locale_does_not_reach_the_tool(install_nicctl, monkeypatch):
    monkeypatch.setenv("LC_ALL", "de_DE.UTF-8")
    version = '[ "$LC_ALL" = C ] && echo "nicctl : 1.117.5" || echo "nicctl : 1,117,5"'
    install_nicctl(f'if [ "$2" = version ]; then {version}; else {ONE_CARD}; fi')
    assert probe_nicctl(open_machine(None))["0000:09:00.0"].tool_version == "1.117.5"


def test_unused_dcqcn_profiles_are_ignored():
    def profile(status, dscp):
        return f"  Status : {status}\n  DSCP value used for CNP : {dscp}\n"

    first = "ROCE device : rdma0\n" + profile("Disabled", 0) + profile("Enabled", 46)
    second = "ROCE device : rdma1\n" + profile("Disabled", 0)
    assert parse_dcqcn(first + second) == Dcqcn({"rdma0": True, "rdma1": False}, 46)


def test_real_output_is_joined_to_sysfs_by_the_ethernet_function(captures, tmp_path):
    node = make_node(tmp_path, gpus=1, nics=0)
    first, second = "0000:44:00.0", "0000:84:00.0"
    node.link(
        "/sys/class/infiniband/rocep68s0/device", add_device(node, 0, first, POLLARA, "ionic")
    )
    node.set_port("rocep68s0", up=True)
    for subject, file in [
        ("card", "card"),
        ("port", "port-card1"),
        ("port statistics", "port-statistics"),
    ]:
        text = (captures / f"nic-tools/nicctl-show-{file}.json").read_text()
        node.command(f"nicctl show {subject} -j", f"a complaint about something else\n{text}")

    cards = probe_nicctl(open_machine(node.root))
    assert {at: card.firmware for at, card in cards.items()} == dict.fromkeys(
        (first, second), "1.117.1-a-7"
    )
    assert [(port.pause_type, port.pauses_both_ways) for port in cards[first].uplinks] == [
        ("PFC", True)
    ]
    assert cards[first].line_errors == LineErrors(uncorrectable_words=0, bad_frames=0)
    assert isinstance(cards[second].uplinks, Gap)

    report = inspect(node)
    assert mentions(only_finding(report, "ainic.port", first).message, "eth1/1", "UP", "100G")
    assert statuses(report, "ainic.fec") == statuses(report, "ainic.firmware") == {"pass"}
    assert "fail" not in problems(report).values()
