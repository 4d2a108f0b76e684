"""NUMA memory, balancing, device affinity and the pairing of GPUs with NICs."""

import pytest

from preflight.simulate.node import gpu_address, make_node, nic_address
from tests.support.checking import inspect, only_finding, problems, statuses
from tests.support.messages import mentions

NODES = "/sys/devices/system/node"
DEVICES = "/sys/bus/pci/devices"


@pytest.mark.parametrize("mode", [1, 2, 3])
def test_any_kind_of_balancing_warns(node, mode):
    node.write("/proc/sys/kernel", {"numa_balancing": mode})
    assert problems(inspect(node)) == {("numa.balancing", "node"): "warn"}


def test_a_socket_short_of_one_dimm_in_twelve_warns(node):
    node.write(f"{NODES}/node1", {"meminfo": "Node 1 MemTotal: 1089000000 kB"})
    assert problems(inspect(node)) == {("numa.memory", "node"): "warn"}


def test_a_node_without_cpus_may_be_any_size(node):
    node.write(f"{NODES}/node2", {"cpulist": "", "meminfo": "Node 2 MemTotal: 1000 kB"})
    assert problems(inspect(node, host={"numa_nodes": 2})) == {}


def test_a_number_of_numa_nodes_other_than_the_profiles_warns(node):
    assert problems(inspect(node, host={"numa_nodes": 8})) == {("numa.memory", "node"): "warn"}


@pytest.mark.parametrize(("address", "numa_node"), [(gpu_address(1), -1), (nic_address(1), 1)])
def test_a_device_with_no_affinity_or_on_the_wrong_socket_warns(node, address, numa_node):
    node.write(f"{DEVICES}/{address}", {"numa_node": numa_node})
    assert problems(inspect(node)) == {("numa.affinity", "node"): "warn"}


def test_gpus_pair_with_nics_by_pcie_topology_and_not_by_name(node):
    first, last = (node.path(f"/sys/class/infiniband/ionic_{n}") for n in (0, 7))
    first.rename(first.with_name("swap"))
    last.rename(first)
    first.with_name("swap").rename(last)
    assert mentions(only_finding(inspect(node), "numa.pairing", gpu_address(0)).message, "ionic_7")


def test_the_one_gpu_without_a_nic_beside_it_warns(tmp_path):
    report = inspect(make_node(tmp_path, nics=7))
    assert problems(report)["numa.pairing", gpu_address(7)] == "warn"


def test_a_machine_built_with_few_nics_is_not_at_fault(tmp_path):
    assert statuses(inspect(make_node(tmp_path, nics=2)), "numa.pairing") == {"pass", "skip"}
