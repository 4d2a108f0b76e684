"""Writes healthy simulated nodes of other kinds: the MI300A, the HGX H100 and a virtual machine."""

import shutil
from pathlib import Path

from preflight.checks.gpu.kfd_probe import KFD_NODES
from preflight.checks.pcie.probe import PCI_DEVICES
from preflight.checks.rdma.probe import SYS_NET
from preflight.simulate.node import (
    CPU_NODES,
    IDLE_LIBRARY_OUTPUT,
    SimulatedNode,
    add_device,
    add_infiniband_port,
    gpu_address,
    make_node,
    nic_address,
    set_library_output,
    set_verbs,
    swap_in_h100s,
)

CASSINI = (0x17DB, 0x0501, 0x020000)
CONNECTX_7 = (0x15B3, 0x1021, 0x020700)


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
