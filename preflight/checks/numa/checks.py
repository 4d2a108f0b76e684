"""Checks the NUMA layout and policy, and where the GPUs and NICs are in it."""

from collections import Counter

from preflight.checks.base import Node, Outcome, SkipError, Tested, check, ok, warn
from preflight.checks.gpu.readings import Gpu
from preflight.checks.numa.probe import Numa, NumaNode
from preflight.checks.part_selection import each_gpu, need_full_bus_scan, whole_gpu_node, whole_node
from preflight.checks.rdma.rails import nearest_rail, rails
from preflight.machine.missing_readings import need, optional
from preflight.model.remedy import Remedy
from preflight.model.units import GIB

any_node = whole_node(lambda facts: facts.numa)
gpu_node = whole_gpu_node(lambda facts: facts.numa)


@check(
    "numa.memory", any_node, reads="/sys/devices/system/node", tested=Tested.LIVE, before_job=False
)
def memory(numa: Numa, node: Node, *, tolerance_pct: float = 5) -> Outcome:
    """Check that the NUMA nodes have equal memory, and are as many as the profile expects.

    A socket that has lost a DIMM has less memory bandwidth, and feeds its GPUs more slowly.
    """
    sizes = {each.id: need(each.memory_bytes) / GIB for each in nodes_with_cpus(numa)}
    expected = node.profile.host.numa_nodes
    if expected and len(sizes) != expected:
        return warn(
            f"{len(sizes)} NUMA nodes, expected {expected}",
            Remedy("configure", "Check the nodes-per-socket setting (NPS or SNC) in the BIOS."),
        )
    smallest_id = min(sizes, key=lambda numa_id: sizes[numa_id])
    smallest, largest = sizes[smallest_id], max(sizes.values())
    # The kernel's own reservations, about 2 GiB, come out of one node.
    if largest - smallest > max(largest * tolerance_pct / 100, 2):
        return warn(
            f"NUMA node {smallest_id} has {smallest:.0f} GiB, expected about {largest:.0f} GiB "
            "like the largest",
            Remedy("inspect", "Look for a missing or disabled DIMM on that socket."),
        )
    if len(sizes) == 1:
        return ok(f"one NUMA node, with {largest:.4g} GiB")
    return ok(f"{len(sizes)} NUMA nodes with about {largest:.4g} GiB each")


@check("numa.balancing", gpu_node, reads="kernel.numa_balancing", before_job=False)
def balancing(numa: Numa, node: Node) -> Outcome:
    """Check that automatic NUMA balancing is off.

    It unmaps pages to sample them, which stalls GPUs for milliseconds.
    """
    if mode := need(numa.balancing):
        return warn(
            f"automatic NUMA balancing is on ({mode}), expected 0",
            Remedy("configure", "Set kernel.numa_balancing=0 with sysctl, and in /etc/sysctl.d."),
        )
    return ok("automatic NUMA balancing is off")


@check("numa.affinity", gpu_node, reads="each GPU's and rail's numa_node", before_job=False)
def affinity(numa: Numa, node: Node) -> Outcome:
    """Check that every GPU and rail NIC has a NUMA node, and that they are spread alike.

    Slurm and RCCL can place a rank near its GPU and NIC only if the firmware says where they are.
    """
    if len(nodes_with_cpus(numa)) == 1:
        raise SkipError("there is only one NUMA node")
    gpus = {gpu.address: need(gpu.numa_node) for gpu in need(node.facts.gpus).devices}
    nics = {port.nic.name: need(port.nic.numa_node) for port in rails(node) if port.nic.address}
    if without_affinity := [name for name, numa_id in (gpus | nics).items() if numa_id < 0]:
        if any(node.facts.is_in_vm(gpu) for gpu in need(node.facts.gpus).devices):
            raise SkipError("the hypervisor hides the NUMA nodes of this VM's devices")
        return warn(
            f"the firmware gives no NUMA node for {', '.join(without_affinity)}, expected one each",
            Remedy("configure", "Update the BIOS."),
        )
    gpu_counts, nic_counts = Counter(gpus.values()), Counter(nics.values())
    layout = ", ".join(
        f"NUMA node {numa_id} has {gpu_counts[numa_id]} GPUs and {nic_counts[numa_id]} rails"
        for numa_id in sorted(gpu_counts | nic_counts)
    )
    if len(nics) == len(gpus) and gpu_counts != nic_counts:
        return warn(
            f"{layout}, expected as many rails as GPUs on each",
            Remedy(
                "inspect", "Check that each card is in the slot that the vendor's layout shows."
            ),
        )
    need_full_bus_scan(node.facts)
    return ok(layout)


@check("numa.pairing", each_gpu, reads="the PCIe bridges above each GPU and rail", before_job=False)
def pairing(gpu: Gpu, node: Node) -> Outcome:
    """Check that the GPU has a NIC under the same PCIe root complex.

    Otherwise all of its network traffic passes through the CPUs.
    """
    gpus = need(node.facts.gpus).devices
    if not rails(node):
        raise SkipError("no RDMA port is in use")
    if partner := nearest_rail(gpu, node):
        return ok(f"shares its PCIe {partner.shares} with {partner.port.name}")
    paired = sum(nearest_rail(other, node) is not None for other in gpus)
    if paired <= len(gpus) / 2:
        raise SkipError("this node is not built with a NIC beside each GPU")
    return warn(
        f"no rail NIC shares its PCIe root complex, expected one like {paired} other GPUs",
        Remedy("inspect", "Look for a NIC that is missing, or in the wrong slot."),
    )


def nodes_with_cpus(numa: Numa) -> list[NumaNode]:
    """Return the NUMA nodes that have CPUs. The others are GPU, CXL or persistent memory."""
    numa_nodes = [numa_node for numa_node in optional(numa.nodes) or [] if need(numa_node.cpus)]
    if not numa_nodes:
        raise SkipError("the kernel shows no NUMA nodes")
    return numa_nodes
