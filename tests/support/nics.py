"""Changes a simulated node's network, and runs only the network checks on it."""

from preflight.checks.base import Node
from preflight.simulate.node import Pollara, interface_name, set_nicctl
from tests.support.checking import make_inspector

AREAS = ("rdma", "ainic")
RAILS = [f"ionic_{index}" for index in range(8)]
ZERO_GID = ":".join(["0000"] * 8)


def inspect(node, **profile):
    """Return a report of the network checks, under a profile with these sections."""
    return make_inspector(node, **profile).inspect(AREAS)


def node_for_checks(node):
    """Return the `Node` that the network checks receive."""
    checker = make_inspector(node)
    checker.inspect(AREAS)
    return Node(checker.facts, checker.profile)


def set_port_files(node, nic, files):
    """Write sysfs files of an RDMA device's first port."""
    node.write(f"/sys/class/infiniband/{nic}/ports/1", files)


def set_interface(node, slot, **files):
    """Write sysfs files of the network interface of the NIC in a slot."""
    node.write(f"/sys/class/net/{interface_name(slot)}", files)


def set_site_nccl(node, **variables):
    """Set NCCL variables for the site, in /etc/rccl.conf."""
    node.write("/etc", {"rccl.conf": "\n".join(f"{k}={v}" for k, v in variables.items())})


def set_user_nccl(node, **variables):
    """Set NCCL variables for one user, in the environment."""
    node.answer("variables", variables)


def set_cards(node, slots, **state):
    """Give the cards in `slots` this nicctl state, and make the others healthy."""
    set_nicctl(node, [Pollara(slot, **(state if slot in slots else {})) for slot in range(8)])


def add_storage_ports(node):
    """Add two slow ports without an address, one of which is not cabled."""
    for name in ("mlx5_0", "mlx5_1"):
        node.write(f"/sys/class/infiniband/{name}", {"hca_type": "MT4125"})
        files = {"link_layer": "Ethernet", "rate": "100 Gb/sec (4X EDR)", "gids/0": "fe80::1"}
        set_port_files(node, name, files)
        node.set_port(name, up=name == "mlx5_0")
