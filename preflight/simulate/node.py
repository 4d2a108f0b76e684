"""Writes healthy simulated nodes of several kinds, as folders that `--root` can read.

The layout follows the kernel's source and published descriptions. It is not a capture, and every
report made from it is labelled as simulated.
"""

import shutil
from pathlib import Path

from preflight.checks.facts import SIMULATED_MARKER
from preflight.checks.gpu.kfd_probe import KFD_NODES
from preflight.checks.pcie.bus_probe import PCI_DEVICES
from preflight.checks.rdma.probe import SYS_INFINIBAND, SYS_NET
from preflight.simulate.gpus import (
    CPU_NODES,
    IDLE_LIBRARY_OUTPUT,
    add_gpus,
    set_library_output,
    swap_in_h100s,
)
from preflight.simulate.host import add_host
from preflight.simulate.nics import add_nics, set_verbs
from preflight.simulate.node_files import SimulatedNode
from preflight.simulate.pci import add_device, gpu_address, nic_address

__all__ = ["SimulatedNode", "gpu_address", "make_node", "nic_address"]

CASSINI = (0x17DB, 0x0501, 0x020000)
CONNECTX_7 = (0x15B3, 0x1021, 0x020700)


def make_node(root: Path, name: str = "n001", gpus: int = 8, nics: int = 8) -> SimulatedNode:
    """Write a node with MI300X GPUs and Pollara NICs. The other kinds start from this one."""
    root.mkdir(parents=True, exist_ok=True)
    node = SimulatedNode(root.resolve())
    node.write("", {SIMULATED_MARKER: "This node is simulated."})
    add_host(node, name)
    add_gpus(node, gpus)
    add_nics(node, nics)
    return node


def make_mi300a_node(root: Path, name: str = "n001") -> SimulatedNode:
    """Write a node with four APUs and four Slingshot NICs. Its GPUs use the host's memory."""
    node = make_node(root, name, gpus=4, nics=0)
    for slot in range(4):
        _set_device_id(node, slot, 0x74A0)
        _remove_files(
            node, gpu_address(slot), "mem_info_vram_*", "ras/umc_*", "ras/xgmi_*", "ras/gpu_*"
        )
        interface = f"{add_device(node, slot, nic_address(slot), CASSINI, 'cxi_ss1')}/net/hsn{slot}"
        node.write(interface, {"operstate": "up", "speed": 200_000})
        node.link(f"{SYS_NET}/hsn{slot}", interface)
    set_library_output(
        node, "amdsmi", {gpu_address(slot): {"links": "UUUUUUDX"} for slot in range(4)}, 4
    )
    return node


def make_virtual_machine(root: Path, name: str = "n001") -> SimulatedNode:
    """Write a guest with virtual functions of eight MI300X and eight Pollaras.

    It has no XGMI links, sensors or NUMA affinity.
    """
    node = make_node(root, name)
    node.write("/proc", {"cpuinfo": "model name\t: AMD EPYC 9654\nflags\t\t: fpu hypervisor"})
    for slot in range(8):
        _set_device_id(node, slot, 0x74B5)
        _remove_files(node, gpu_address(slot), "hwmon", "ras", "pcie_replay_count", "aer_dev_*")
        node.write(f"{PCI_DEVICES}/{gpu_address(slot)}", {"numa_node": -1})
        node.write(f"{PCI_DEVICES}/{nic_address(slot)}", {"device": "0x1003", "numa_node": -1})
        for link in node.path(f"{KFD_NODES}/{CPU_NODES + slot}/io_links").glob("[1-9]"):
            shutil.rmtree(link)
    unsupported = dict.fromkeys(IDLE_LIBRARY_OUTPUT["amdsmi"]) | {"refusal": "NOT_SUPPORTED"}
    set_library_output(node, "amdsmi", dict.fromkeys(map(gpu_address, range(8)), unsupported))
    return node


def make_hgx_h100_node(root: Path, name: str = "n001") -> SimulatedNode:
    """Write a node with eight H100s, each beside a ConnectX-7 on InfiniBand."""
    node = make_node(root, name, nics=0)
    swap_in_h100s(node)
    node.write("/sys/class/infiniband_verbs", {"abi_version": 6})
    for slot in range(8):
        function = add_device(node, slot, nic_address(slot), CONNECTX_7, "mlx5_core")
        add_infiniband_port(node, f"mlx5_{slot}", function)
    set_verbs(node, [f"mlx5_{slot}" for slot in range(8)])
    return node


def add_infiniband_port(node: SimulatedNode, name: str, function: str, gbps: int = 400) -> None:
    """Add an active InfiniBand device under the folder of a PCI function."""
    path = f"{function}/infiniband/{name}"
    node.write(path, {"hca_type": "MT4129", "fw_ver": "28.41.1000", "node_type": "1: CA"})
    port = {
        "link_layer": "InfiniBand",
        "rate": f"{gbps} Gb/sec (4X NDR)",
        "gids/0": "fe80:0000:0000:0000:a088:c203:0000:0001",
        "gid_attrs/types/0": "IB/RoCE v1",
        "counters/link_downed": 0,
        "counters/symbol_error": 0,
    }
    node.write(f"{path}/ports/1", port)
    node.link(f"{path}/device", function)
    node.link(f"{SYS_INFINIBAND}/{name}", path)
    node.set_port(name, up=True)


def _set_device_id(node: SimulatedNode, slot: int, device_id: int) -> None:
    node.write(f"{PCI_DEVICES}/{gpu_address(slot)}", {"device": f"{device_id:#06x}"})
    properties = node.path(f"{KFD_NODES}/{CPU_NODES + slot}/properties")
    properties.write_text(properties.read_text().replace(str(0x74A1), str(device_id)))


def _remove_files(node: SimulatedNode, address: str, *patterns: str) -> None:
    device = node.path(f"{PCI_DEVICES}/{address}")
    for pattern in patterns:
        for path in list(device.glob(pattern)):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
