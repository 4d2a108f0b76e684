"""Runs the GPU checks on captures of real machines."""

import pytest

from preflight.checks.gpu.readings import Gpu
from preflight.checks.gpu.vendors.amd import read_amdgpu
from preflight.checks.runner import Inspector
from preflight.machine import open_machine
from preflight.machine.missing_readings import Gap
from preflight.model.hardware import AMD
from preflight.model.profile import Profile
from tests.support.checking import problems, statuses


def inspect_capture(captures, name):
    inspector = Inspector(captures / "sysfs" / f"{name}.tar.gz", Profile())
    return inspector.inspect(["gpu", "xgmi"]), inspector.facts


@pytest.mark.parametrize(
    ("name", "model", "gpus", "kfd_nodes", "peers", "mesh"),
    [
        ("kfd-mi210-8gpu-2hives", "MI210", 8, 8, 3, "pass"),
        ("kfd-mi300x-cpx", "MI300X", 8, 63, 7, "pass"),
        ("kfd-vega10-old-kernel", "MI25", 1, 2, 0, "skip"),
    ],
)
def test_a_real_topology_is_counted_by_package_and_by_partition(
    captures, name, model, gpus, kfd_nodes, peers, mesh
):
    report, facts = inspect_capture(captures, name)
    assert [gpu.model for gpu in report.inventory.gpus] == [model] * gpus
    assert len(facts.gpus.kfd.nodes) == kfd_nodes
    assert [len(found) for found in facts.gpu_health.xgmi_peers.values()] == [peers] * gpus
    assert (statuses(report, "gpu.driver"), statuses(report, "xgmi.mesh")) == ({"pass"}, {mesh})
    assert set(problems(report).values()) == {"unknown"}  # the captures hold nothing but KFD


def test_eight_mi210s_form_two_hives(captures):
    _, facts = inspect_capture(captures, "kfd-mi210-8gpu-2hives")
    assert len({peers | {gpu} for gpu, peers in facts.gpu_health.xgmi_peers.items()}) == 2


def test_a_real_amdgpu_device_folder_is_read(captures):
    machine = open_machine(captures / "sysfs" / "amdgpu-device-vega56.tar.gz")
    gpu = Gpu("0000:0b:00.0", AMD, 0x687F, "amdgpu", Gap("absent", "a partition mode"), -1)
    vitals = read_amdgpu(machine, gpu, "/sys/class/drm/card0/device")
    assert vitals.vram_total == 8573157376
    assert vars(vitals.sensors["junction"]) == {"celsius": 38, "slowdown_celsius": 105}
    assert (vitals.watts, vitals.cap_watts, vitals.default_cap_watts) == (8, 260, 260)
    assert (vitals.pcie_replays, vitals.compute_partition) == (0, None)


def test_a_desktop_radeon_is_no_problem(captures):
    report, _ = inspect_capture(captures, "amdgpu-device-vega56")
    assert problems(report) == {}
