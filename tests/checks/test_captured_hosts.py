"""Runs the checks on captures of real machines, read straight from their archives."""

import pytest

from preflight import check_node
from preflight.checks.facts import gather_facts
from preflight.checks.pcie.probe import ACS, read_hop
from preflight.checks.runner import Inspector
from preflight.checks.snapshot import save_snapshot
from preflight.machine import open_machine
from preflight.model.profile import Profile
from tests.support.checking import is_bug, only_finding, problems, statuses
from tests.support.messages import mentions

HEALTHY = [
    "sysfs/amdgpu-device-vega56",
    "sysfs/host-2socket-8accel-pcie-links",
    "sysfs/host-2socket-mlx4",
    "sysfs/host-offline-cpu0-node0",
    "sysfs/host-power9-gpu-numa-nodes",
    "sysfs/infiniband-mlx5-h100",
    "sysfs/kfd-mi210-8gpu-2hives",
    "sysfs/kfd-mi300x-cpx",
    "sysfs/kfd-vega10-old-kernel",
    "soft-roce/root-healthy",
]
MIXED, FAULTY = "sysfs/edac-infiniband-pci-mixed", "soft-roce/root-faulty"


@pytest.fixture
def machine(captures):
    return lambda name: open_machine(captures / f"{name}.tar.gz")


@pytest.fixture
def report(captures):
    return lambda name: check_node(root=captures / f"{name}.tar.gz")


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_machine_has_no_failure_and_triggers_no_bug(report, name):
    findings = report(name).findings
    assert [f for f in findings if f.status == "fail" or is_bug(f)] == []


@pytest.mark.parametrize("name", [*HEALTHY, MIXED, FAULTY])
def test_a_snapshot_of_a_capture_gives_the_same_findings(captures, tmp_path, name):
    inspector = Inspector(captures / f"{name}.tar.gz", Profile())
    taken = save_snapshot(inspector, tmp_path / "snapshot")
    assert check_node(root=tmp_path / "snapshot").findings == taken.findings


@pytest.mark.parametrize(
    ("name", "numa_nodes", "cpus", "functions"),
    [
        ("sysfs/host-2socket-mlx4", [0, 1], 16, 137),
        ("sysfs/host-2socket-8accel-pcie-links", [0, 1], 32, 28),
        ("sysfs/host-power9-gpu-numa-nodes", [0, 8, *range(250, 256)], 32, None),
        ("sysfs/host-offline-cpu0-node0", [1], 17, None),
    ],
)
def test_numa_nodes_cpus_and_pci_functions_are_counted(
    machine, report, name, numa_nodes, cpus, functions
):
    facts = gather_facts(machine(name))
    assert [node.id for node in facts.numa.nodes] == numa_nodes
    assert len(facts.host.cpus_online) == cpus
    assert functions in (None, len(facts.bus.functions))
    assert statuses(report(name), "numa.memory") == {"pass"}


def test_gpus_that_appear_as_numa_nodes_keep_their_memory_size(report):
    nodes = report("sysfs/host-power9-gpu-numa-nodes").inventory.numa_nodes
    assert {node.memory_bytes for node in nodes[2:]} == {15728640 * 1024}


def test_links_are_read_in_an_older_kernels_format(machine):
    host = machine("sysfs/host-2socket-8accel-pcie-links")
    hops = [read_hop(host, address) for address in host.list_dir("/sys/bus/pci/devices")]
    assert sum(hop.width == 16 for hop in hops) == 24
    assert 8 in {hop.speed for hop in hops}


def test_memory_errors_and_a_link_below_its_limit_are_read(machine, report):
    assert gather_facts(machine(MIXED)).host.memory_controllers["mc0"].corrected == 1
    assert mentions(only_finding(report(MIXED), "host.ecc", "mc0").message, 5, "uncorrected")
    hop = read_hop(machine(MIXED), "0000:01:00.0")
    assert (hop.speed, hop.max_speed) == (8, 16)


def test_root_ports_below_their_own_limit_are_no_fault(report):
    healthy = report("soft-roce/root-healthy")
    for check in ("pcie.width", "pcie.speed", "pcie.aer"):
        assert statuses(healthy, check) == {"pass"}


def test_injected_pcie_errors_and_cleared_acs_are_read(machine, report):
    faulty = report(FAULTY)
    assert problems(faulty)["pcie.aer", "0000:81:00.0"] == "warn"
    assert mentions(only_finding(faulty, "pcie.aer", "0000:43:00.0").message, "correctable")
    assert read_hop(machine(FAULTY), "0000:80:02.0").fatal > 0
    controls = [read_hop(machine(FAULTY), f"0000:{bus}:00.0").controls for bus in (40, 80)]
    assert [control[ACS] for control in controls] == [0x001D, 0]
