"""PCIe link width and speed, ACS, and error counters."""

import os
import struct

import pytest

from preflight.checks.pcie.probe import ACS, ATS, read_hop
from preflight.machine import open_machine
from preflight.simulate.node import (
    KERNEL_DEFAULT_ACS,
    bridges_above,
    config_space,
    gpu_address,
    nic_address,
)
from tests.support.checking import (
    advance_time,
    inspect,
    make_inspector,
    only_finding,
    problems,
    statuses,
)
from tests.support.messages import in_order, mentions

GPU, NIC = gpu_address(2), nic_address(2)
ROOT_PORT, UPSTREAM, GPU_PORT = bridges_above(2, GPU)
NIC_PORT = bridges_above(2, NIC)[-1]


def write_files(node, *addresses, **files):
    for address in addresses:
        node.write(f"/sys/bus/pci/devices/{address}", files)


def make_virtual(node):
    node.write("/proc", {"cpuinfo": "model name : EPYC\nflags : fpu hypervisor avx2"})


def test_a_gpu_at_half_width_fails(node):
    write_files(node, GPU_PORT, GPU, current_link_width=8)
    report = inspect(node)
    assert problems(report) == {("pcie.width", GPU): "fail"}
    assert in_order(only_finding(report, "pcie.width", GPU).message, "x8", "x16")


def test_a_narrow_link_upstream_is_found_behind_a_perfect_endpoint(node):
    write_files(node, ROOT_PORT, UPSTREAM, current_link_width=8)
    report = inspect(node)
    assert problems(report) == {("pcie.width", GPU): "fail", ("pcie.width", NIC): "fail"}
    assert f"{ROOT_PORT} to {UPSTREAM}" in only_finding(report, "pcie.width", GPU).message


def test_a_slot_that_is_narrow_by_design_warns_until_a_profile_accepts_it(node):
    write_files(node, GPU_PORT, max_link_width=8, current_link_width=8)
    write_files(node, GPU, current_link_width=8)
    assert problems(inspect(node)) == {("pcie.width", GPU): "warn"}
    assert problems(inspect(node, pcie={"gpu_width": 8})) == {}
    assert problems(inspect(node, pcie={"gpu_width": 16})) == {("pcie.width", GPU): "fail"}


def test_a_port_that_runs_at_its_slower_cards_limit_is_not_downgraded(node):
    write_files(node, NIC_PORT, current_link_speed="16.0 GT/s PCIe", current_link_width=8)
    write_files(node, NIC, current_link_speed="16 GT/s", max_link_speed="16 GT/s")
    write_files(node, NIC, current_link_width=8, max_link_width=8)
    assert problems(inspect(node)) == {}


def test_a_link_below_one_ends_limit_is_unknown_if_the_other_limit_is_unreadable(node):
    write_files(node, GPU_PORT, max_link_width=0)
    assert problems(inspect(node)) == {}
    write_files(node, GPU_PORT, GPU, current_link_width=8)
    assert problems(inspect(node)) == {("pcie.width", GPU): "unknown"}


def test_a_slow_link_at_idle_never_fails(node):
    write_files(node, GPU_PORT, GPU, current_link_speed="2.5 GT/s PCIe")
    checker = make_inspector(node, pcie={"gpu_speed_gts": 32})
    checker.inspect()
    advance_time(checker, 300)
    assert problems(checker.inspect()) == {("pcie.speed", GPU): "warn"}


def test_a_link_that_stays_slow_under_load_fails(node):
    write_files(node, GPU, current_link_speed="5.0 GT/s PCIe", gpu_busy_percent=100)
    checker = make_inspector(node)
    assert only_finding(checker.inspect(), "pcie.speed", GPU).status == "warn"
    advance_time(checker, 60)
    finding = only_finding(checker.inspect(), "pcie.speed", GPU)
    assert (finding.status, bool(finding.event)) == ("fail", True)
    assert in_order(finding.message, "5 GT/s", "32 GT/s")


def test_a_slow_nic_link_fails_with_a_profile(node):
    write_files(node, NIC, current_link_speed="16.0 GT/s PCIe")
    assert problems(inspect(node)) == {("pcie.speed", NIC): "warn"}
    assert problems(inspect(node, pcie={"nic_speed_gts": 32})) == {("pcie.speed", NIC): "fail"}


@pytest.mark.parametrize("port", [GPU_PORT, NIC_PORT])
def test_acs_between_a_gpu_and_its_nic_fails(node, port):
    write_files(node, port, config=config_space(control=KERNEL_DEFAULT_ACS))
    report = inspect(node)
    assert problems(report) == {("pcie.acs", GPU): "fail"}
    assert port in only_finding(report, "pcie.acs", GPU).message
    write_files(node, NIC, config=config_space(capability=ATS, control=0x8000))
    assert problems(inspect(node)) == {("pcie.acs", GPU): "warn"}


def test_acs_on_a_bridge_inside_the_gpu_only_warns(node):
    gpu = node.path(f"/sys/bus/pci/devices/{GPU}").resolve()
    inner = gpu.with_name("0000:45:00.0") / "0000:46:00.0"
    inner.mkdir(parents=True)
    for bridge in (inner.parent, inner):
        node.link(f"/sys/bus/pci/devices/{bridge.name}", str(bridge.relative_to(node.root)))
        write_files(node, bridge.name, config=config_space())
    node.link(f"/sys/bus/pci/devices/{GPU}", str(gpu.rename(inner / GPU).relative_to(node.root)))
    assert only_finding(inspect(node), "pcie.acs", GPU).status == "pass"
    write_files(node, inner.name, config=config_space(control=KERNEL_DEFAULT_ACS))
    assert only_finding(inspect(node), "pcie.acs", GPU).status == "warn"


def test_only_the_heads_of_capabilities_are_read_from_config_space(node, monkeypatch):
    config = bytearray(b"\xaa" * 4096)
    struct.pack_into("<I", config, 0x100, 0x2A0 << 20 | 0x0001)
    struct.pack_into("<IHH", config, 0x2A0, ACS, 0x1F, KERNEL_DEFAULT_ACS)
    write_files(node, GPU_PORT, config=bytes(config))
    machine = open_machine(node.root)
    assert read_hop(machine, GPU_PORT).controls == {ACS: KERNEL_DEFAULT_ACS}
    path = f"/sys/bus/pci/devices/{GPU_PORT}/config"
    assert machine.read_bytes(path).count(0xAA) == 4

    # To an ordinary user, the file has its full size but ends after 64 bytes.
    monkeypatch.setattr(os, "pread", lambda *_: b"")
    assert machine.read_bytes(path) == config


def test_acs_on_the_root_port_or_without_redirection_is_harmless(node):
    write_files(node, ROOT_PORT, config=config_space(control=KERNEL_DEFAULT_ACS))
    write_files(node, GPU_PORT, config=config_space(control=0x0001))
    assert problems(inspect(node)) == {}


def test_config_space_as_an_ordinary_user_sees_it_is_unknown(node):
    write_files(node, GPU_PORT, config=config_space()[:64])
    finding = only_finding(inspect(node), "pcie.acs", GPU)
    assert (finding.status, mentions(finding.remedy, "root")) == ("unknown", True)


def test_a_virtual_machine_is_not_failed_for_its_hypervisors_bridges(node):
    make_virtual(node)
    write_files(
        node, GPU_PORT, config=config_space(control=KERNEL_DEFAULT_ACS), current_link_width=1
    )
    report = inspect(node)
    assert (report.verdict, statuses(report, "pcie.acs")) == ("warn", {"skip"})


def test_a_fatal_error_on_any_hop_latches(node):
    write_files(node, GPU_PORT, aer_dev_fatal="MalfTLP 1\nTOTAL_ERR_FATAL 1")
    finding = only_finding(inspect(node), "pcie.aer", GPU)
    assert (finding.status, bool(finding.event)) == ("fail", True)
    assert GPU_PORT in finding.message


def test_a_nonfatal_error_warns_while_it_is_recent(node):
    write_files(node, NIC, aer_dev_nonfatal="TOTAL_ERR_NONFATAL 1")
    checker = make_inspector(node)
    assert problems(checker.inspect()) == {("pcie.aer", NIC): "warn"}
    advance_time(checker, 600)
    assert problems(checker.inspect()) == {}


def test_correctable_errors_are_a_rate_that_a_profile_can_change(node):
    write_files(node, NIC, aer_dev_correctable="TOTAL_ERR_COR 9000")
    checkers = (
        make_inspector(node),
        make_inspector(node, checks={"pcie.aer": {"correctable_per_minute": 500}}),
    )
    for checker in checkers:
        assert problems(checker.inspect()) == {}
        advance_time(checker, 60)
    write_files(node, NIC, aer_dev_correctable="TOTAL_ERR_COR 9400")
    assert [problems(checker.inspect()) for checker in checkers] == [
        {("pcie.aer", NIC): "warn"},
        {},
    ]
