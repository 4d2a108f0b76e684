"""The GPUs that ROCm can use, from the topology of amdgpu's compute interface (KFD)."""

from dataclasses import dataclass

from preflight.machine import Machine
from preflight.machine.readings import Gap, GapError, Reading, is_absent, need

KFD = "/sys/class/kfd/kfd"
NODES = f"{KFD}/topology/nodes"
XGMI_LINK = 11


@dataclass(frozen=True)
class KfdNode:
    """One GPU, or one partition of a GPU."""

    id: int
    address: str  # of the physical GPU
    device_id: int


@dataclass(frozen=True)
class Kfd:
    nodes: list[KfdNode]
    # KFD refuses to describe GPUs outside the reader's device cgroup, so a gap can hide one.
    gap: Gap | None = None

    def nodes_of(self, address: str) -> list[KfdNode]:
        """One for each partition of the GPU at that address."""
        return [node for node in self.nodes if node.address[:-1] == address[:-1]]


def probe_kfd(machine: Machine) -> Kfd:
    names = machine.list_dir(NODES)
    if isinstance(names, Gap):
        return Kfd([], names)
    nodes, gap = [], None
    for number in (int(name) for name in names if name.isascii() and name.isdigit()):
        node = _node(machine, number)
        if isinstance(node, Gap):
            gap = Gap("unreadable", f"KFD node {number}", str(node)) if is_absent(node) else node
        elif node:
            nodes.append(node)
    return Kfd(nodes, gap)


def xgmi_peers(machine: Machine, kfd: Kfd, address: str) -> frozenset[str]:
    """The other GPUs that this one reaches over XGMI. Its partitions all reach the same."""
    own = kfd.nodes_of(address)
    if not own:
        missing = Gap("absent", address, "is not in the KFD topology", "See gpu.driver.")
        raise GapError(kfd.gap if isinstance(kfd.gap, Gap) else missing)
    links = f"{NODES}/{own[0].id}/io_links"
    names = need(machine.list_dir(links))
    reached = {need(machine.read(f"{links}/{name}/properties", _xgmi_end)) for name in names}
    return frozenset(node.address for node in kfd.nodes if node.id in reached and node not in own)


def _xgmi_end(text: str) -> int | None:
    fields = properties(text)
    end = fields["node_to"]
    return end if fields["type"] == XGMI_LINK else None


def addresses_by_gpu_id(machine: Machine, kfd: Kfd) -> dict[str, str]:
    """A process's files name each GPU by a hash of KFD's own."""
    ids = ((machine.number(f"{NODES}/{node.id}/gpu_id"), node.address) for node in kfd.nodes)
    return {str(gpu_id): address for gpu_id, address in ids if isinstance(gpu_id, int)}


def vram_by_process(machine: Machine) -> Reading[dict[int, dict[str, int]]]:
    """Bytes by pid and GPU id. A monitor opens KFD too, but holds none and is left out."""
    pids = machine.list_dir(f"{KFD}/proc")
    if isinstance(pids, Gap):
        return pids
    held: dict[int, dict[str, int]] = {}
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
                held.setdefault(int(pid), {})[name.removeprefix("vram_")] = size
    return held


def _node(machine: Machine, number: int) -> Reading[KfdNode | None]:
    """None for a CPU."""

    def parse(text: str) -> KfdNode | None:
        fields = properties(text)
        if fields["simd_count"] == 0:
            return None
        # The function bits hold the partition's number; the GPU itself is function 0.
        bus, device = fields["location_id"] >> 8, fields["location_id"] >> 3 & 0x1F
        address = f"{fields.get('domain', 0):04x}:{bus:02x}:{device:02x}.0"
        return KfdNode(number, address, fields["device_id"])

    return machine.read(f"{NODES}/{number}/properties", parse)


def properties(text: str) -> dict[str, int]:
    return {key: int(value) for key, value in map(str.split, text.splitlines())}
