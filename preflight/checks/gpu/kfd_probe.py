"""Reads KFD, amdgpu's compute interface: the GPUs that ROCm can use, their links and processes."""

from dataclasses import dataclass
from functools import partial

from preflight.machine import Machine
from preflight.machine.missing_readings import Gap, GapError, Reading, is_absent, need

KFD = "/sys/class/kfd/kfd"
KFD_NODES = f"{KFD}/topology/nodes"
XGMI_LINK = 11  # the type of an I/O link


@dataclass(frozen=True)
class KfdNode:
    """One GPU, or one partition of a GPU."""

    id: int
    address: str  # of the physical GPU
    device_id: int


@dataclass(frozen=True)
class Kfd:
    """The GPUs and partitions in the KFD topology."""

    nodes: list[KfdNode]
    # KFD refuses to describe GPUs outside the reader's device cgroup, so a gap can hide one.
    gap: Gap | None = None

    def nodes_of(self, address: str) -> list[KfdNode]:
        """Return the KFD nodes of the GPU at this address, one for each partition."""
        return [node for node in self.nodes if is_same_device(node.address, address)]


def is_same_device(first: str, second: str) -> bool:
    """Return whether two PCI addresses differ at most in their function, the last digit.

    KFD always gives function 0, but a GPU in a virtual machine may be at any function.
    """
    return first[:-1] == second[:-1]


def probe_kfd(machine: Machine) -> Kfd:
    """Read the GPUs in the KFD topology."""
    names = machine.list_dir(KFD_NODES)
    if isinstance(names, Gap):
        return Kfd([], names)
    nodes = []
    gap = None
    for number in (int(name) for name in names if name.isascii() and name.isdigit()):
        node = machine.read(f"{KFD_NODES}/{number}/properties", partial(_parse_node, number))
        if isinstance(node, Gap):
            gap = Gap("unreadable", f"KFD node {number}", str(node)) if is_absent(node) else node
        elif node:
            nodes.append(node)
    return Kfd(nodes, gap)


def read_xgmi_peers(machine: Machine, kfd: Kfd, address: str) -> frozenset[str]:
    """Return the other GPUs that this one reaches over XGMI. Its partitions all reach the same."""
    own_nodes = kfd.nodes_of(address)
    if not own_nodes:
        fix = "See the gpu.driver check."
        missing = Gap("absent", address, "is not in the KFD topology", fix, action="inspect")
        raise GapError(kfd.gap if isinstance(kfd.gap, Gap) else missing)
    links = f"{KFD_NODES}/{own_nodes[0].id}/io_links"
    names = need(machine.list_dir(links))
    ids = {need(machine.read(f"{links}/{name}/properties", _parse_xgmi_peer)) for name in names}
    return frozenset(node.address for node in kfd.nodes if node.id in ids) - {own_nodes[0].address}


def read_addresses_by_gpu_id(machine: Machine, kfd: Kfd) -> dict[str, str]:
    """Return each GPU's PCI address by its `gpu_id`, the hash that a process's files use."""
    ids = {node: machine.number(f"{KFD_NODES}/{node.id}/gpu_id") for node in kfd.nodes}
    return {str(gpu_id): node.address for node, gpu_id in ids.items() if isinstance(gpu_id, int)}


def read_vram_by_process(machine: Machine) -> Reading[dict[int, dict[str, int]]]:
    """Return the bytes of VRAM that each process holds, by pid and then by `gpu_id`.

    A monitoring tool opens KFD too, but holds no VRAM and is left out.
    """
    pids = machine.list_dir(f"{KFD}/proc")
    if isinstance(pids, Gap):
        return pids
    vram: dict[int, dict[str, int]] = {}
    for pid in filter(str.isdecimal, pids):
        files = machine.list_dir(f"{KFD}/proc/{pid}")
        if is_absent(files):  # it has just exited
            continue
        if isinstance(files, Gap):
            return files
        for name in (name for name in files if name.startswith("vram_")):
            size = machine.number(f"{KFD}/proc/{pid}/{name}")
            if isinstance(size, Gap) and not is_absent(size):
                return size
            if isinstance(size, int) and size > 0:
                vram.setdefault(int(pid), {})[name.removeprefix("vram_")] = size
    return vram


def _parse_node(number: int, text: str) -> KfdNode | None:
    """Parse one node of the topology. Return None if it is a CPU."""
    properties = _parse_properties(text)
    if properties["simd_count"] == 0:
        return None
    # The function bits hold the partition's number; the GPU itself is function 0.
    location = properties["location_id"]
    bus, device = location >> 8, (location >> 3) & 0x1F
    address = f"{properties.get('domain', 0):04x}:{bus:02x}:{device:02x}.0"
    return KfdNode(number, address, properties["device_id"])


def _parse_xgmi_peer(text: str) -> int | None:
    """Return the id of the node at the other end of an I/O link, or None if it is not XGMI."""
    properties = _parse_properties(text)
    peer = properties["node_to"]
    return peer if properties["type"] == XGMI_LINK else None


def _parse_properties(text: str) -> dict[str, int]:
    return {key: int(value) for key, value in map(str.split, text.splitlines())}
