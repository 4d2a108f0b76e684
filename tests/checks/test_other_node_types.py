"""Nodes other than the usual MI300X with Pollara NICs: the MI300A, the HGX H100 and VMs."""

import shutil

import pytest

from preflight.checks.rdma.rails import rails
from preflight.checks.recorder import Recorder
from preflight.machine import open_machine
from preflight.simulate.node import (
    add_device,
    add_infiniband_port,
    gpu_address,
    make_node,
    nic_address,
    set_library_output,
)
from tests.support import nics
from tests.support.checking import inspect, make_inspector, only_finding, problems, statuses
from tests.support.node_types import (
    CONNECTX_7,
    make_hgx_h100_node,
    make_mi300a_node,
    make_virtual_machine,
)

GPU = gpu_address(2)
DEVICE = f"/sys/bus/pci/devices/{GPU}"


@pytest.mark.parametrize("make", [make_mi300a_node, make_virtual_machine, make_hgx_h100_node])
def test_each_preset_is_healthy_and_says_that_it_is_simulated(tmp_path, make):
    report = inspect(make(tmp_path))
    assert (problems(report), report.simulated) == ({}, True)
    assert statuses(report, "gpu.driver") == {"pass"}


def test_an_mi300a_is_never_asked_for_its_vram_and_its_own_errors_still_count(tmp_path):
    node = make_mi300a_node(tmp_path)
    node.write(DEVICE, {"mem_info_vram_used": 1, "ras/gfx_err_count": "ue: 1\nce: 0"})
    recorder = Recorder(open_machine(node.root))
    assert problems(make_inspector(node).inspect(machine=recorder)) == {("gpu.ecc", GPU): "fail"}
    assert [path for path in (*recorder.files, *recorder.gaps) if "mem_info" in path] == []


@pytest.mark.parametrize(("device", "status"), [("0x7408", "skip"), ("0x74a1", "unknown")])
def test_only_a_gpu_that_can_link_to_its_cpu_may_lack_memory_and_xgmi_counts(
    tmp_path, device, status
):
    node = make_node(tmp_path, gpus=4, nics=0)
    node.write(DEVICE, {"device": device})
    for block in ("umc", "xgmi_wafl"):
        node.path(f"{DEVICE}/ras/{block}_err_count").unlink()
    report = inspect(node)
    assert [only_finding(report, check, GPU).status for check in ("gpu.ecc", "xgmi.errors")] == [
        status
    ] * 2


def test_an_mi300a_with_fewer_links_up_than_the_others_warns(tmp_path):
    node = make_mi300a_node(tmp_path)
    links = {gpu_address(slot): {"links": "UUUUUUDX"} for slot in range(4)}
    set_library_output(node, "amdsmi", links | {GPU: {"links": "UUUUUDDX"}}, 4)
    assert problems(inspect(node)) == {("xgmi.links", GPU): "warn"}


@pytest.mark.parametrize("files", [{"operstate": "down", "speed": -1}, {"speed": 100_000}])
def test_a_slingshot_link_that_is_down_or_slow_fails(tmp_path, files):
    node = make_mi300a_node(tmp_path)
    node.write("/sys/class/net/hsn3", files)
    assert problems(inspect(node)) == {("rdma.slingshot", "hsn3"): "fail"}
    assert problems(inspect(node, rdma={"ignore": ["hsn3"]})) == {}


@pytest.mark.parametrize(
    ("change", "check", "status"),
    [
        ({"fabric": [2, 0]}, "gpu.fabric", "fail"),
        ({"fabric": [3, 10]}, "gpu.fabric", "fail"),
        ({"recovery": 1}, "gpu.driver", "fail"),
        ({"recovery": 99}, "gpu.driver", "unknown"),
        ({"recovery": {"error": "Unknown Error"}}, "gpu.driver", "unknown"),
        ({"link_errors": 10**8}, "gpu.nvlink_errors", "warn"),
    ],
)
def test_an_h100_whose_links_are_up_can_still_be_unfit(tmp_path, change, check, status):
    node = make_hgx_h100_node(tmp_path)
    set_library_output(node, "nvml", {GPU: change})
    assert problems(inspect(node)) == {(check, GPU): status}


def test_a_dgxs_storage_ports_and_a_b200s_switch_management_ports_are_no_rails(tmp_path):
    node = make_hgx_h100_node(tmp_path)
    for function in (0, 1):
        beside_a_gpu = add_device(node, 0, f"0000:0a:00.{function}", CONNECTX_7, "mlx5_core")
        add_infiniband_port(node, f"mlx5_1{function}", beside_a_gpu)
        add_infiniband_port(
            node, f"mlx5_2{function}", f"/sys/devices/pci0000:f0/0000:f1:00.{function}"
        )
        node.write(f"/sys/devices/pci0000:f0/0000:f1:00.{function}", {"vendor": "0x15b3"})
    assert [port.name for port in rails(nics.node_for_checks(node))] == [
        f"mlx5_{n}" for n in range(8)
    ]

    node.set_port("mlx5_10", up=False)
    node.set_port("mlx5_0", up=False)
    assert problems(nics.inspect(node)) == {("rdma.link", "mlx5_0"): "fail"}

    alone = make_node(tmp_path / "b200", nics=0)
    bridge = add_device(alone, 0, "0000:0a:00.0", CONNECTX_7, "mlx5_core")
    add_infiniband_port(alone, "mlx5_0", bridge, gbps=100)
    assert len(rails(nics.node_for_checks(alone))) == 1
    alone.write(bridge, {"vpd": b"\x82\x10\x00Bridge\x90VA\x0cMLX:SMDL=SW_MNG\x78"})
    assert rails(nics.node_for_checks(alone)) == []


def test_a_port_is_still_a_rail_after_its_gpu_leaves_the_bus(node):
    node.path(f"/sys/bus/pci/devices/{gpu_address(2)}").unlink()
    assert "ionic_2" in [port.name for port in rails(nics.node_for_checks(node))]


def test_ports_beside_the_gpus_do_not_displace_faster_ones_elsewhere(tmp_path):
    node = make_hgx_h100_node(tmp_path)
    for slot in range(8):
        nics.set_port_files(node, f"mlx5_{slot}", {"rate": "100 Gb/sec (4X EDR)"})
        add_infiniband_port(node, f"far_{slot}", f"/sys/devices/pci0000:f0/0000:f{slot + 1}:00.0")
    assert {f"far_{n}" for n in range(8)} <= {p.name for p in rails(nics.node_for_checks(node))}


def test_a_slingshot_speed_that_the_profile_states_must_be_read(tmp_path):
    node = make_mi300a_node(tmp_path)
    node.write("/sys/class/net/hsn3", {"speed": b""})
    assert problems(inspect(node)) == {}
    found = problems(inspect(node, rdma={"rate_gbps": 200}))
    assert found == {("rdma.slingshot", "hsn3"): "unknown"}


def test_a_slingshot_card_without_its_interface_fails(tmp_path):
    node = make_mi300a_node(tmp_path)
    shutil.rmtree(node.path("/sys/class/net/hsn3").resolve().parent)
    node.path("/sys/class/net/hsn3").unlink()
    assert problems(inspect(node)) == {("rdma.slingshot", nic_address(3)): "fail"}


def test_a_pollaras_rate_comes_from_its_interface_on_an_older_kernel(node):
    for slot, name in enumerate(nics.RAILS):
        nics.set_port_files(node, name, {"rate": "100 Gb/sec (4X EDR)"})
        nics.set_interface(node, slot, speed=400_000)
    assert problems(nics.inspect(node, rdma={"rate_gbps": 400})) == {}
    nics.set_interface(node, 3, speed=200_000)
    assert problems(nics.inspect(node)) == {("rdma.rate", "ionic_3"): "fail"}


def test_rails_with_only_ipv6_need_a_pin_or_the_address_family(node):
    for slot, name in enumerate(nics.RAILS):
        nics.set_port_files(node, name, {"gids/1": f"2001:db8::{slot + 1}"})
    assert problems(nics.inspect(node)) == {("rdma.gid", name): "warn" for name in nics.RAILS}
    assert problems(nics.inspect(node, rdma={"gid_index": 1})) == {}
    for setting in ({"NCCL_IB_GID_INDEX": 1}, {"NCCL_IB_ADDR_FAMILY": "AF_INET6"}):
        nics.set_site_nccl(node, **setting)
        assert problems(nics.inspect(node)) == {}
    moved = only_finding(nics.inspect(node, rdma={"gid_index": 2}), "rdma.gid", "ionic_0")
    assert "NCCL_IB_ADDR_FAMILY=AF_INET6" in moved.remedy


@pytest.mark.parametrize(
    ("forced", "slots", "jobs_class", "statuses_seen"),
    [(26, range(8), 0, []), (10, [3], 104, ["fail"]), (10, range(8), 104, ["warn"] * 8)],
)
def test_a_traffic_class_that_the_nic_forces_overrides_the_jobs_setting(
    node, forced, slots, jobs_class, statuses_seen
):
    nics.set_site_nccl(node, NCCL_IB_TC=jobs_class)
    nics.set_cards(node, slots, forced_dscp=forced)
    found = problems(nics.inspect(node))
    assert list(found.values()) == statuses_seen
    assert {check for check, _ in found} <= {"ainic.traffic_class"}


@pytest.mark.parametrize(("code", "expected"), [(1, []), (None, ["unknown"] * 8)])
def test_nicctl_may_refuse_to_report_a_forced_class_but_not_hang(node, code, expected):
    node.command("nicctl show qos dscp-to-purpose", "", code)
    found = problems(nics.inspect(node))
    assert list(found.values()) == expected
    assert {check for check, _ in found} <= {"ainic.traffic_class"}
