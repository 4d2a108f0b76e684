"""Checks the software between a job and a port: libibverbs, NCCL_IB_HCA and GPU-direct RDMA.

When any of it is wrong, RCCL and NCCL usually carry on, but slowly.
"""

from preflight.checks.base import Node, Outcome, SkipError, check, fail, ok, warn
from preflight.checks.gpu.vendors import get_vendors
from preflight.checks.part_selection import each_gpu, whole_node
from preflight.checks.rdma.probe import Rdma
from preflight.checks.rdma.rails import NO_DEVICE, rails
from preflight.checks.rdma.software_probe import DeviceList, NcclSetting
from preflight.machine.missing_readings import GapError, Reading, is_absent, need
from preflight.model.remedy import Remedy
from preflight.model.report import WHOLE_NODE

DMA_BUF = "dma-buf"


def node_with_rdma(node: Node) -> dict[str, Rdma]:
    """Return the node as the only part to check, if it has an RDMA port."""
    rdma = need(node.facts.rdma)
    if not rdma.ports:
        raise SkipError(NO_DEVICE)
    return {WHOLE_NODE: rdma}


@check(
    "rdma.verbs",
    node_with_rdma,
    reads="libibverbs' list of devices, in a child process",
    before_job=False,
)
def verbs(rdma: Rdma, node: Node) -> Outcome:
    """Check that libibverbs lists every rail. RCCL falls back to TCP when the library leaves out
    devices that the kernel has.
    """
    library = need(rdma.verbs)
    wanted = list(dict.fromkeys(port.nic.name for port in rails(node)))
    unlisted = [name for name in wanted if name not in library.devices]
    if not unlisted:
        return ok(f"libibverbs lists all {len(wanted)} devices that jobs use")
    seen = f"libibverbs does not list {', '.join(unlisted)}, expected every rail that sysfs has"
    if not library.devices and not library.has_kernel_interface:
        verdict = fail if need(node.facts.gpus).devices else warn
        return verdict(
            f"{seen}; the kernel has no verbs interface",
            Remedy("configure", "Run `modprobe ib_uverbs`."),
        )
    # Another job may bring its own library, so the remaining cases only warn.
    if mismatch := next((line for line in library.warnings if "kernel ABI" in line), None):
        return warn(
            f"{seen}: {mismatch}",
            Remedy(
                "configure",
                "The software image is at fault, not the hardware. In the image where this check "
                "ran, install the verbs provider that matches the host's driver.",
            ),
        )
    return warn(
        f"{seen}: {library.warnings[0]}" if library.warnings else seen,
        Remedy(
            "configure",
            "Install the NIC's verbs provider. In a container, also pass in /dev/infiniband.",
        ),
    )


def each_tested_nic(node: Node) -> dict[str, Reading[str | None]]:
    """Return the result of each rail that was tested, on the live node, for logging an error."""
    tests = need(node.facts.nic_tests)
    used = {port.nic.name for port in rails(node)} if tests else set()
    results = {name: test for name, test in tests.items() if name in used and not is_absent(test)}
    if not results:
        raise SkipError("no rail has logged an error that calls for this test")
    return results


@check(
    "rdma.responsive",
    each_tested_nic,
    reads="ibv_create_cq, on a rail that logged an error",
    before_job=False,
)
def responsive(failure: Reading[str | None], node: Node) -> Outcome:
    """Check that a rail that logged an error can still create a completion queue. A card whose
    firmware has stopped keeps its port ACTIVE, but no job can open a connection.
    """
    if reason := need(failure):
        return fail(
            f"creating a completion queue failed ({reason}), expected it to succeed",
            Remedy(
                "reboot",
                "Save `dmesg` and reboot. If it recurs, update the firmware or replace the card.",
            ),
        )
    return ok("the NIC logged an error, but its firmware still responds")


@check(
    "rdma.selection",
    whole_node(lambda facts: facts.rdma),
    reads="NCCL_IB_HCA in /etc/rccl.conf, /etc/nccl.conf and the environment",
)
def selection(rdma: Rdma, node: Node) -> Outcome:
    """Check that NCCL_IB_HCA names devices that exist. RCCL ignores a name that matches nothing,
    and runs on the remaining devices.
    """
    if not rdma.ports and not rdma.settings.readable("NCCL_IB_HCA"):
        raise SkipError(NO_DEVICE)
    settings = rdma.settings.need_all("NCCL_IB_HCA")
    for setting in settings:
        if problem := _selection_problem(setting, rdma, node):
            return problem
    if not settings:
        return ok("NCCL_IB_HCA is not set, so jobs may use every active port")
    return ok(f"{settings[-1]} matches this node's devices")


@check(
    "rdma.gpu_direct",
    node_with_rdma,
    reads="memory_peers in /sys, /proc/kallsyms, the kernel's configuration",
)
def gpu_direct(_: Rdma, node: Node) -> Outcome:
    """Check that NICs can reach GPU memory directly. Without GPU-direct RDMA, traffic between nodes
    is slowed by copies through host memory.
    """
    methods, expected = gpu_direct_methods(node), node.profile.rdma.gpu_direct
    working = [name for name, works in methods.items() if works is True]
    if expected in working or (working and not expected):
        return ok(f"NICs reach GPU memory through {expected or working[0]}")
    if working:
        need(methods.get(expected or "", False))  # the expected method may only be unreadable
        return warn(
            f"NICs reach GPU memory through {working[0]}, expected {expected}",
            Remedy(
                "configure",
                "Older RCCL and NCCL releases may not find it. Run a benchmark across two nodes, "
                "then update the profile.",
            ),
        )
    for works in methods.values():
        need(works)
    return (fail if expected else warn)(
        f"found no way for NICs to reach GPU memory, expected {expected or ' or '.join(methods)}",
        Remedy(
            "configure",
            "Load the peer-memory module (ib_peer_mem before amdgpu, or nvidia-peermem); a kernel "
            "update may have left it unbuilt. If jobs use dma-buf (NCCL_DMABUF_ENABLE=1), put "
            'rdma.gpu_direct = "dma-buf" in a profile.',
        ),
    )


def gpu_direct_methods(node: Node) -> dict[str, Reading[bool]]:
    """Return the GPUs' GPU-direct methods, best first, and whether each is available."""
    vendor = get_vendors(each_gpu(node).values())[0]
    rdma = need(node.facts.rdma)
    support = need(rdma.gpu_direct).get(vendor.pci_id)
    if support is None:
        raise GapError(vendor.unsupported("the GPU-direct status"))
    values = [setting.number for setting in rdma.settings.readable("NCCL_DMABUF_ENABLE")]
    is_enabled = any(values) if values else vendor.uses_dma_buf_by_default
    is_wanted = is_enabled or node.profile.rdma.gpu_direct == DMA_BUF
    return support.peer_memory | {DMA_BUF: is_wanted and support.dma_buf}


def _selection_problem(setting: NcclSetting, rdma: Rdma, node: Node) -> Outcome | None:
    hca = DeviceList.parse(setting.value)
    ports = [(port.nic.name, port.number) for port in rdma.ports]
    ports += [(name, number) for name in rdma.ignored for number in (1, 2)]
    names = ", ".join(dict.fromkeys(name for name, _ in ports)) or "no RDMA device"
    remedy = Remedy(
        "configure",
        f"Correct NCCL_IB_HCA, or find out why a device is missing. This node has {names}.",
    )
    if not any(hca.selects(*port) for port in ports):
        is_certain = setting.is_site_wide and rdma.ports and need(node.facts.gpus).devices
        verdict = fail if is_certain else warn
        return verdict(f"{setting} selects no port, expected at least one", remedy)
    unmatched = ", ".join(
        entry for entry in hca.entries if not any(hca.matches(entry, *port) for port in ports)
    )
    if unmatched and not hca.excludes:
        return warn(f"{setting} names {unmatched}, expected only devices that exist", remedy)
    return None
