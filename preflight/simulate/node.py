"""Writes a healthy, made-up MI300X node with Pollara NICs as a root folder.

The layout follows the kernel's source and published descriptions. It is not a capture, and every
report made from it says that it is simulated.
"""

import shutil
from pathlib import Path

from preflight.checks.facts import SIMULATED_MARKER
from preflight.checks.gpu.kfd import NODES
from preflight.checks.pcie.bus_probe import DEVICES
from preflight.checks.rdma.probe import CLASS, NET
from preflight.simulate.gpus import CPU_NODES, IDLE_ANSWERS, add_gpus, answer_as, swap_in_h100s
from preflight.simulate.host import add_host
from preflight.simulate.nics import add_nics, set_verbs
from preflight.simulate.pci import add_device, gpu_address, nic_address
from preflight.simulate.root_folder import MadeUpNode

__all__ = ["MadeUpNode", "gpu_address", "make_node", "nic_address"]


def make_node(root: Path, name: str = "n001", gpus: int = 8, nics: int = 8) -> MadeUpNode:
    root.mkdir(parents=True, exist_ok=True)
    node = MadeUpNode(root.resolve())
    node.write("", {SIMULATED_MARKER: "This node is made up."})
    add_host(node, name)
    add_gpus(node, gpus)
    add_nics(node, nics)
    return node


# MERGED: Other kinds of healthy, made-up node, each made by changing the MI300X node.


CASSINI = (0x17DB, 0x0501, 0x020000)
CONNECTX_7 = (0x15B3, 0x1021, 0x020700)


def make_mi300a_node(root: Path, name: str = "n001") -> MadeUpNode:
    """Four APUs and four Slingshot NICs. The host has the memory, and counts its errors."""
    node = make_node(root, name, gpus=4, nics=0)
    for slot in range(4):
        _set_gpu_id(node, slot, 0x74A0)
        _remove(node, gpu_address(slot), "mem_info_vram_*", "ras/umc_*", "ras/xgmi_*", "ras/gpu_*")
        interface = f"{add_device(node, slot, nic_address(slot), CASSINI, 'cxi_ss1')}/net/hsn{slot}"
        node.write(interface, {"operstate": "up", "speed": 200_000})
        node.link(f"{NET}/hsn{slot}", interface)
    answer_as(node, "amdsmi", {gpu_address(slot): {"links": "UUUUUUDX"} for slot in range(4)}, 4)
    return node


def make_virtual_machine(root: Path, name: str = "n001") -> MadeUpNode:
    """Virtual functions of eight MI300X and Pollaras, with no XGMI, sensors or NUMA affinity."""
    node = make_node(root, name)
    node.write("/proc", {"cpuinfo": "model name\t: AMD EPYC 9654\nflags\t\t: fpu hypervisor"})
    for slot in range(8):
        _set_gpu_id(node, slot, 0x74B5)
        _remove(node, gpu_address(slot), "hwmon", "ras", "pcie_replay_count", "aer_dev_*")
        node.write(f"{DEVICES}/{gpu_address(slot)}", {"numa_node": -1})
        node.write(f"{DEVICES}/{nic_address(slot)}", {"device": "0x1003", "numa_node": -1})
        for link in node.path(f"{NODES}/{CPU_NODES + slot}/io_links").glob("[1-9]"):
            shutil.rmtree(link)
    nothing = dict.fromkeys(IDLE_ANSWERS["amdsmi"]) | {"refusal": "NOT_SUPPORTED"}
    answer_as(node, "amdsmi", dict.fromkeys(map(gpu_address, range(8)), nothing))
    return node


def make_hgx_h100_node(root: Path, name: str = "n001") -> MadeUpNode:
    """Eight H100s, each beside a ConnectX-7 on InfiniBand."""
    node = make_node(root, name, nics=0)
    swap_in_h100s(node)
    node.write("/sys/class/infiniband_verbs", {"abi_version": 6})
    for slot in range(8):
        add_infiniband_port(
            node, f"mlx5_{slot}", add_device(node, slot, nic_address(slot), CONNECTX_7, "mlx5_core")
        )
    set_verbs(node, [f"mlx5_{slot}" for slot in range(8)])
    return node


def add_infiniband_port(node: MadeUpNode, name: str, function: str, gbps: int = 400) -> None:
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
    node.link(f"{CLASS}/{name}", path)
    node.set_port(name, up=True)


def _set_gpu_id(node: MadeUpNode, slot: int, device_id: int) -> None:
    node.write(f"{DEVICES}/{gpu_address(slot)}", {"device": f"{device_id:#06x}"})
    properties = node.path(f"{NODES}/{CPU_NODES + slot}/properties")
    properties.write_text(properties.read_text().replace(str(0x74A1), str(device_id)))


def _remove(node: MadeUpNode, address: str, *patterns: str) -> None:
    for path in [
        p for pattern in patterns for p in node.path(f"{DEVICES}/{address}").glob(pattern)
    ]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
