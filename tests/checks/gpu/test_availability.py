"""GPU presence, drivers, resets, partitions and virtual functions, on a simulated MI300X node."""

import errno
import json
import os
import shutil

import pytest

from preflight.checks.base import Node
from preflight.checks.profile_learning import learn_gpu
from preflight.machine import root_folder
from preflight.machine.files import gap_from_error
from preflight.simulate.node import gpu_address, make_node, set_library_output, swap_in_h100s
from tests.support.checking import (
    advance_time,
    inspect,
    make_inspector,
    only_finding,
    problems,
    statuses,
)
from tests.support.messages import numbers

GPU = gpu_address(2)
DEVICE = f"/sys/bus/pci/devices/{GPU}"
KFD_NODE = "/sys/class/kfd/kfd/topology/nodes/4"


def write_to_each_gpu(node, files):
    for slot in range(8):
        node.write(f"/sys/bus/pci/devices/{gpu_address(slot)}", files)


def refuse_reads(monkeypatch, *endings, code=errno.EPERM):
    """Make every read of a path with one of these endings fail with this error code."""
    read, refusal = root_folder.read_file, OSError(code, os.strerror(code))
    monkeypatch.setattr(
        root_folder,
        "read_file",
        lambda location, path, *_: (
            gap_from_error(refusal, path) if path.endswith(endings) else read(location, path)
        ),
    )


def learn(node):
    checker = make_inspector(node)
    checker.inspect()
    return learn_gpu(Node(checker.facts, checker.profile)).model_dump(exclude_none=True)


def test_a_healthy_node_has_no_problem(node):
    report = inspect(node)
    assert problems(report) == {}
    assert only_finding(report, "gpu.presence").message == "8 x MI300X"
    assert report.simulated


def test_fewer_gpus_than_the_profile_fails(node):
    node.path(DEVICE).unlink()
    finding = only_finding(inspect(node, gpu={"count": 8}), "gpu.presence")
    assert (finding.status, numbers(finding.message)) == ("fail", [7, 8])


def test_an_unreadable_device_is_not_a_missing_gpu(node):
    node.write(DEVICE, {"vendor": ""})
    assert only_finding(inspect(node, gpu={"count": 8}), "gpu.presence").status == "unknown"


def test_a_partly_unreadable_bus_does_not_list_a_gpu_at_another_pci_function_twice(node):
    moved = GPU.removesuffix(".0") + ".1"  # KFD still lists it at function 0
    node.path(DEVICE).rename(node.path(f"/sys/bus/pci/devices/{moved}"))
    node.write(f"/sys/bus/pci/devices/{gpu_address(5)}", {"vendor": ""})

    report = inspect(node)
    assert only_finding(report, "gpu.presence").status == "unknown"
    # The unreadable GPU is added from KFD, and the moved one is not.
    expected = [moved if slot == 2 else gpu_address(slot) for slot in range(8)]
    assert [gpu.pci for gpu in report.inventory.gpus] == expected


def test_a_gpu_without_a_driver_fails(node):
    node.path(f"{DEVICE}/driver").unlink()
    assert only_finding(inspect(node), "gpu.driver", GPU).status == "fail"


def test_a_gpu_missing_from_kfd_fails(node):
    shutil.rmtree(node.path(KFD_NODE))
    assert only_finding(inspect(node), "gpu.driver", GPU).status == "fail"


def test_a_gpu_whose_kfd_node_is_unreadable_is_unknown(node):
    node.write(KFD_NODE, {"properties": ""})
    assert only_finding(inspect(node), "gpu.driver", GPU).status == "unknown"


@pytest.mark.parametrize(
    ("vendor", "device", "kind", "chassis", "is_accelerator"),
    [
        ("0x1002", "0x740f", "0x038000", 23, True),  # MI210
        ("0x1002", "0x7fff", "0x120000", 23, True),  # an Instinct newer than our table
        ("0x10de", "0x2330", "0x030200", 23, True),  # H100
        ("0x1002", "0x687f", "0x030000", 3, False),  # Radeon Vega
        ("0x1002", "0x150e", "0x038000", 3, False),  # integrated Radeon
        ("0x1a03", "0x2000", "0x030000", 23, False),  # a BMC's VGA
        ("0x10de", "0x1d10", "0x030200", 10, False),  # a notebook's GeForce
    ],
)
def test_display_gpus_are_not_accelerators(tmp_path, vendor, device, kind, chassis, is_accelerator):
    node = make_node(tmp_path, gpus=0, nics=0)
    node.write(DEVICE, {"vendor": vendor, "device": device, "class": kind})
    node.write("/sys/class/dmi/id", {"chassis_type": chassis})
    assert len(inspect(node).inventory.gpus) == is_accelerator


def test_a_gpu_that_only_the_driver_lists_fails_without_a_profile(node):
    node.path(DEVICE).unlink()
    finding = only_finding(inspect(node), "gpu.presence")
    assert (finding.status, GPU in finding.message) == ("fail", True)


@pytest.mark.parametrize(
    ("count", "profile", "status"),
    [(7, {}, "fail"), (7, {"count": 7}, "pass"), (4, {}, "pass"), (1, {}, "pass")],
)
def test_an_incomplete_board_fails_unless_the_profile_expects_it(tmp_path, count, profile, status):
    node = make_node(tmp_path, gpus=count, nics=0)
    assert only_finding(inspect(node, gpu=profile), "gpu.presence").status == status


def test_an_odd_count_warns_in_a_vm_and_passes_for_pcie_cards(tmp_path):
    node = make_node(tmp_path, gpus=7, nics=0)
    for device, status in (("0x74b5", "warn"), ("0x740f", "pass")):
        for slot in range(7):
            node.write(f"/sys/bus/pci/devices/{gpu_address(slot)}", {"device": device})
        assert only_finding(inspect(node), "gpu.presence").status == status


@pytest.mark.parametrize(
    ("model", "status"), [("MI325X", "fail"), ("MI300X", "pass"), ("1002:74a1", "pass")]
)
def test_the_model_is_compared_by_name_or_id(node, model, status):
    assert only_finding(inspect(node, gpu={"model": model}), "gpu.presence").status == status


def test_gpus_hidden_by_a_cgroup_are_present_and_keep_their_addresses(node, monkeypatch):
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "4,5,6,7")
    refuse_reads(monkeypatch, *(f"nodes/{number}/properties" for number in range(2, 6)))
    report = inspect(node, gpu={"count": 8, "xgmi_peers": 7})
    assert only_finding(report, "gpu.presence").message == "8 x MI300X"
    assert only_finding(report, "gpu.driver", gpu_address(0)).status == "unknown"
    assert only_finding(report, "gpu.driver", gpu_address(4)).status == "pass"
    assert set(problems(report).values()) == {"unknown"}


def test_a_copy_of_sysfs_without_driver_links_is_unknown(node):
    for slot in range(8):
        node.path(f"/sys/bus/pci/devices/{gpu_address(slot)}/driver").unlink()
    assert statuses(inspect(node), "gpu.driver") == {"unknown"}


def test_a_hung_read_fails_the_node(node, hang):
    hang(f"{DEVICE}/gpu_busy_percent")
    report = inspect(node)
    finding = only_finding(report, "gpu.responsive")
    assert (finding.status, GPU in finding.message) == ("fail", True)
    assert statuses(report, "gpu.ecc") == {"pass"}


@pytest.mark.parametrize(
    ("output", "status"), [(json.dumps({"stuck": 10}), "fail"), ("", "pass")], ids=["stuck", "slow"]
)
def test_a_hung_library_fails_but_a_slow_python_does_not(node, output, status):
    node.command("amdsmi", output, code=None)
    report = inspect(node)
    assert only_finding(report, "gpu.responsive").status == status
    assert statuses(report, "gpu.throttling") == {"unknown"}


@pytest.mark.parametrize("code", [errno.EPERM, errno.EBUSY], ids=["older", "newer"])
def test_a_reset_warns_and_fails_only_if_it_does_not_end(node, monkeypatch, code):
    refuse_reads(
        monkeypatch, f"{GPU}/gpu_busy_percent", f"{GPU}/hwmon/hwmon0/power1_cap", code=code
    )
    checker = make_inspector(node)
    report = checker.inspect()
    assert only_finding(report, "gpu.responsive").status == "warn"
    assert "reset" in only_finding(report, "gpu.power_cap", GPU).remedy
    advance_time(checker, 130)
    assert only_finding(checker.inspect(), "gpu.responsive").status == "fail"


@pytest.mark.parametrize("state", ["suspended", "resuming"])
def test_a_gpu_that_sleeps_to_save_power_is_not_in_reset(node, monkeypatch, state):
    refuse_reads(monkeypatch, f"{GPU}/gpu_busy_percent", f"{GPU}/hwmon/hwmon0/temp2_input")
    node.write(DEVICE, {"power/runtime_status": state})
    assert problems(inspect(node)) == {}


@pytest.mark.parametrize(("hidden", "status"), [("umc", "skip"), ("gfx", "pass")])
def test_ecc_passes_in_a_vm_only_if_memory_errors_are_reported(node, hidden, status):
    write_to_each_gpu(node, {"device": "0x74b5", "current_compute_partition": "UNKNOWN"})
    node.path(f"{DEVICE}/ras/{hidden}_err_count").unlink()
    assert only_finding(inspect(node), "gpu.ecc", GPU).status == status


def test_readings_hidden_from_a_vm_are_skipped(node):
    write_to_each_gpu(node, {"device": "0x74b5", "current_compute_partition": "UNKNOWN"})
    for slot in range(8):
        for folder in ("ras", "hwmon"):
            shutil.rmtree(node.path(f"/sys/bus/pci/devices/{gpu_address(slot)}/{folder}"))
    report = inspect(node)
    assert [key for key in problems(report) if key[0].startswith(("gpu", "xgmi"))] == []
    assert statuses(report, "gpu.ecc") == statuses(report, "gpu.temperature") == {"skip"}


def test_a_vm_is_checked_on_the_error_counts_that_its_host_shows(node):
    write_to_each_gpu(node, {"device": "0x74b5"})
    for block in ("umc", "xgmi_wafl"):
        node.path(f"{DEVICE}/ras/{block}_err_count").unlink()
    assert problems(inspect(node)) == {}
    node.write(DEVICE, {"ras/gfx_err_count": "ue: 1\nce: 0"})
    assert problems(inspect(node)) == {("gpu.ecc", GPU): "fail"}


@pytest.mark.parametrize(
    ("file", "mode", "profile", "status"),
    [
        ("compute", "CPX", {}, "warn"),
        ("memory", "NPS4", {}, "warn"),
        ("compute", "CPX", {"compute_partition": "SPX"}, "fail"),
        ("memory", "NPS4", {"memory_partition": "NPS1"}, "fail"),
        ("compute", "N/A", {"compute_partition": "SPX"}, "unknown"),
        ("compute", "4294967295", {"compute_partition": "SPX"}, "unknown"),
    ],
)
def test_a_different_or_invalid_partition_mode_is_a_problem(node, file, mode, profile, status):
    node.write(DEVICE, {f"current_{file}_partition": mode})
    assert problems(inspect(node, gpu=profile)) == {("gpu.partition", GPU): status}


def test_a_node_with_every_gpu_partitioned_alike_passes(node):
    write_to_each_gpu(
        node, {"current_compute_partition": "CPX", "current_memory_partition": "NPS4"}
    )
    assert problems(inspect(node)) == {}


def test_replays_are_a_rate_that_a_profile_can_change(node):
    node.write(DEVICE, {"pcie_replay_count": 50_000})  # over ten days
    checker = make_inspector(node)
    assert problems(checker.inspect()) == {}
    advance_time(checker, 60)
    node.write(DEVICE, {"pcie_replay_count": 51_000})
    assert problems(checker.inspect()) == {("gpu.pcie_replays", GPU): "warn"}
    strict = inspect(node, checks={"gpu.pcie_replays": {"warn_per_minute": 1}})
    assert problems(strict) == {("gpu.pcie_replays", GPU): "warn"}


def test_replays_come_from_amdsmi_where_sysfs_has_none(node):
    node.path(f"{DEVICE}/pcie_replay_count").unlink()
    set_library_output(node, "amdsmi", {GPU: {"pcie_replays": 10**8}})
    assert problems(inspect(node)) == {("gpu.pcie_replays", GPU): "warn"}


@pytest.mark.slow
def test_a_node_passes_the_profile_learnt_from_it(node):
    assert learn(node) == {
        "count": 8,
        "model": "MI300X",
        "compute_partition": "SPX",
        "memory_partition": "NPS1",
        "power_cap_watts": 750,
        "xgmi_peers": 7,
    }
    assert problems(inspect(node, gpu=learn(node))) == {}
    swap_in_h100s(node)
    assert (learn(node)["nvlinks"], learn(node)["compute_partition"]) == (18, "whole")
    assert problems(inspect(node, gpu=learn(node))) == {}


def test_what_differs_or_is_unreadable_is_not_learnt(node):
    node.write(DEVICE, {"hwmon/hwmon0/power1_cap": 5 * 10**8, "current_memory_partition": ""})
    assert learn(node).keys() == {"count", "model", "compute_partition", "xgmi_peers"}


@pytest.mark.parametrize("gpus_left", [0, 4])
def test_half_a_board_or_none_beside_eight_nics_warns(tmp_path, gpus_left):
    assert (
        only_finding(inspect(make_node(tmp_path, gpus=gpus_left)), "gpu.presence").status == "warn"
    )


@pytest.mark.parametrize(
    ("dead_sensors", "status"),
    [(("temp2", "temp3", "power1"), "fail"), (("temp2", "power1"), "pass")],
)
def test_a_gpu_whose_sensors_are_all_dead_is_not_responsive(node, dead_sensors, status):
    hwmon = f"/sys/bus/pci/devices/{gpu_address(3)}/hwmon/hwmon0"
    node.write(hwmon, {f"{sensor}_input": b"" for sensor in dead_sensors})
    assert only_finding(inspect(node), "gpu.responsive").status.value == status
    node.write(f"/sys/bus/pci/devices/{gpu_address(3)}", {"device": "0x74b5"})  # now a VF
    assert only_finding(inspect(node), "gpu.responsive").status.value == "pass"
