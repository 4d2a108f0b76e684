"""NUMA layout and policy, and how GPUs and NICs sit in it."""

from collections import Counter

from preflight.checks.base import Node, NotApplicableError, Outcome, Tested, check, ok, warn
from preflight.checks.gpu.common import in_guest
from preflight.checks.gpu.readings import Gpu
from preflight.checks.numa.probe import Numa, NumaNode
from preflight.checks.rdma.rails import partner_of, rails
from preflight.checks.scopes import each_gpu, need_whole_bus, tuning, whole
from preflight.machine.readings import is_absent, need
from preflight.model.units import GIB

any_layout = whole(lambda facts: facts.numa)
gpu_layout = tuning(lambda facts: facts.numa)


@check("numa.memory", any_layout, reads="/sys/devices/system/node", tested=Tested.LIVE)
def memory(numa: Numa, node: Node, *, tolerance_pct: float = 5) -> Outcome:
    """A socket that has lost a DIMM has less memory bandwidth, and its GPUs are fed slower."""
    sizes = {each.id: need(each.memory_bytes) / GIB for each in nodes_with_cpus(numa)}
    expected = node.profile.host.numa_nodes
    if expected and len(sizes) != expected:
        return warn(
            f"{len(sizes)} NUMA nodes, expected {expected}",
            "Check the BIOS's nodes-per-socket (NPS or SNC) setting.",
        )
    smallest, largest = min(sizes, key=sizes.__getitem__), max(sizes.values())
    # The kernel's own reservations, some 2 GiB, come out of one node.
    if largest - sizes[smallest] > max(largest * tolerance_pct / 100, 2):
        return warn(
            f"NUMA node {smallest} has {sizes[smallest]:.0f} GiB, expected about {largest:.0f} GiB "
            "like the largest",
            "Look for a missing or disabled DIMM on that socket.",
        )
    if len(sizes) == 1:
        return ok(f"one NUMA node, with {largest:.4g} GiB")
    return ok(f"{len(sizes)} NUMA nodes with about {largest:.4g} GiB each")


@check("numa.balancing", gpu_layout, reads="kernel.numa_balancing")
def balancing(numa: Numa, node: Node) -> Outcome:
    """Automatic balancing unmaps pages to sample them, which stalls GPUs for milliseconds."""
    if mode := need(numa.balancing):
        return warn(
            f"automatic NUMA balancing is on ({mode}), expected 0",
            "Set kernel.numa_balancing=0 with sysctl, and in /etc/sysctl.d.",
        )
    return ok("automatic NUMA balancing is off")


@check("numa.affinity", gpu_layout, reads="each GPU's and rail's numa_node")
def affinity(numa: Numa, node: Node) -> Outcome:
    """Slurm and RCCL place each rank near its GPU and NIC, if the firmware says where they are."""
    if len(nodes_with_cpus(numa)) == 1:
        raise NotApplicableError("there is only one NUMA node")
    gpus = {gpu.address: need(gpu.numa_node) for gpu in need(node.facts.gpus).devices}
    nics = {port.nic.name: need(port.nic.numa_node) for port in rails(node) if port.nic.address}
    if unplaced := [name for name, place in (gpus | nics).items() if place < 0]:
        if any(in_guest(gpu, node) for gpu in need(node.facts.gpus).devices):
            raise NotApplicableError(
                "the hypervisor does not tell this guest where its devices are"
            )
        return warn(
            f"no NUMA node is given for {', '.join(unplaced)}, expected one each",
            "Update the BIOS.",
        )
    gpus_on, nics_on = Counter(gpus.values()), Counter(nics.values())
    layout = ", ".join(
        f"node {place} has {gpus_on[place]} GPUs and {nics_on[place]} rails"
        for place in sorted(gpus_on | nics_on)
    )
    if len(nics) == len(gpus) and gpus_on != nics_on:
        return warn(
            f"{layout}, expected as many rails as GPUs on each",
            "Compare the cards' slots with the vendor's layout.",
        )
    need_whole_bus(node)
    return ok(layout)


@check("numa.pairing", each_gpu, reads="the PCIe bridges above each GPU and rail")
def pairing(gpu: Gpu, node: Node) -> Outcome:
    """A GPU whose NIC is under another root complex sends all of its traffic through the CPUs."""
    gpus = need(node.facts.gpus).devices
    if not rails(node):
        raise NotApplicableError("no RDMA port is in use")
    if partner := partner_of(gpu, node):
        return ok(f"shares its PCIe {partner.shares} with {partner.port.name}")
    paired = sum(partner_of(other, node) is not None for other in gpus)
    if paired <= len(gpus) / 2:
        raise NotApplicableError("this machine is not built with a NIC beside each GPU")
    return warn(
        f"no rail is under its PCIe root complex, expected one as for {paired} other GPUs",
        "Look for a NIC that is missing, or in the wrong slot.",
    )


def nodes_with_cpus(numa: Numa) -> list[NumaNode]:
    """The others are GPU, CXL or persistent memory, and may be any size."""
    found = [] if is_absent(numa.nodes) else [each for each in need(numa.nodes) if need(each.cpus)]
    if not found:
        raise NotApplicableError("the kernel shows no NUMA nodes")
    return found
