"""Tests the RDMA checks on sysfs trees captured from real machines."""

import tarfile

import pytest

from preflight.checks.profile_learning import learn_rdma
from preflight.simulate.node_files import SimulatedNode
from tests.support.checking import only_finding, problems, statuses
from tests.support.messages import in_order, mentions
from tests.support.nics import inspect, node_for_checks

# No capture records what libibverbs said.
UNRECORDED = {("rdma.verbs", "node"): "unknown"}


@pytest.fixture
def unpack(captures, tmp_path):
    def unpacked(name):
        root = tmp_path / name
        with tarfile.open(captures / f"{name}.tar.gz") as archive:
            archive.extraction_filter = getattr(tarfile, "tar_filter", None)
            archive.extractall(root)
        return SimulatedNode(root)

    return unpacked


def ports_by_name(node):
    return {port.name: port for port in node_for_checks(node).facts.rdma.ports}


def test_healthy_soft_roce_passes(unpack):
    report = inspect(unpack("soft-roce/root-healthy"))
    assert problems(report) == UNRECORDED
    for check in ("link", "rate", "mtu", "gid", "flaps", "errors"):
        assert statuses(report, f"rdma.{check}") == {"pass"}
    assert mentions(
        only_finding(report, "rdma.gid", "rxe0").message, "GID 1", "10.9.0.1", "RoCE v2"
    )
    assert [(nic.name, nic.pci, nic.rate_gbps, nic.mtu) for nic in report.inventory.nics] == [
        ("rxe0", "0000:43:00.0", 100, 9000),
        ("rxe1", "0000:81:00.0", 100, 9000),
    ]


@pytest.mark.slow
def test_faulty_soft_roce_shows_each_fault_and_fails_them_with_the_healthy_profile(unpack):
    faulty = unpack("soft-roce/root-faulty")
    down = UNRECORDED | {("rdma.link", "rxe1"): "fail"}
    slow = [("rdma.rate", "rxe0"), ("rdma.mtu", "rxe0")]
    report = inspect(faulty)
    assert problems(report) == down | dict.fromkeys(slow, "warn")
    assert in_order(only_finding(report, "rdma.rate", "rxe0").message, "25 Gb/s", 100)
    assert in_order(only_finding(report, "rdma.mtu", "rxe0").message, "nic0", 1500, 1024)
    learned = learn_rdma(node_for_checks(unpack("soft-roce/root-healthy")))
    report = inspect(faulty, rdma=learned.model_dump(exclude_none=True))
    assert problems(report) == down | dict.fromkeys(slow, "fail")


def test_an_h100_nodes_slower_ethernet_bond_is_no_fault(unpack):
    node = unpack("sysfs/infiniband-mlx5-h100")
    ports = ports_by_name(node)
    assert all(port.active for port in ports.values())
    kinds = sorted((port.link_layer, port.rate) for port in ports.values())
    assert kinds == [("Ethernet", 200), *[("InfiniBand", 400)] * 8]
    assert ports["mlx5_1"].times_downed == 255
    assert problems(inspect(node)) == UNRECORDED | {("rdma.flaps", "mlx5_1"): "unknown"}
    learned = learn_rdma(node_for_checks(node))
    assert (len(learned.rails), learned.rate_gbps, learned.mtu) == (8, 400, None)


@pytest.mark.slow
def test_an_old_mlx4_host_passes(unpack):
    report = inspect(unpack("sysfs/host-2socket-mlx4"))
    assert problems(report) == UNRECORDED
    assert mentions(only_finding(report, "rdma.rate").message, "56 Gb/s")


def test_a_counter_that_the_device_lacks_is_unknown(unpack):
    node = unpack("sysfs/edac-infiniband-pci-mixed")
    assert problems(inspect(node)) == UNRECORDED
    report = inspect(node, rdma={"rails": ["i40iw0", "mlx4_0", "mlx4_0:2"]})
    uncounted = [("rdma.flaps", "i40iw0"), ("rdma.errors", "i40iw0")]
    assert problems(report) == UNRECORDED | dict.fromkeys(uncounted, "unknown")
    assert "PMA" in only_finding(report, "rdma.flaps", "i40iw0").message
