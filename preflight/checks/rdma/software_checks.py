"""What stands between a job and a working port. When it is wrong, RCCL goes on, slowly."""

from preflight.checks.base import Node, NotApplicableError, Outcome, check, fail, ok, warn
from preflight.checks.gpu.vendors import vendors_of
from preflight.checks.rdma.probe import Rdma
from preflight.checks.rdma.rails import NO_DEVICE, rails
from preflight.checks.rdma.software_probe import DeviceList, Setting
from preflight.checks.scopes import each_gpu, whole
from preflight.machine.readings import Gap, GapError, Reading, is_absent, need
from preflight.model.report import WHOLE_NODE

DMA_BUF = "dma-buf"


def with_devices(node: Node) -> dict[str, Rdma]:
    rdma = need(node.facts.rdma)
    if not rdma.ports:
        raise NotApplicableError(NO_DEVICE)
    return {WHOLE_NODE: rdma}


@check("rdma.verbs", with_devices, reads="libibverbs' list of devices, in a child process")
def verbs(rdma: Rdma, node: Node) -> Outcome:
    """RCCL falls back to TCP when the verbs library drops devices that the kernel has."""
    library = need(rdma.verbs)
    wanted = list(dict.fromkeys(port.nic.name for port in rails(node)))
    hidden = [name for name in wanted if name not in library.devices]
    if not hidden:
        return ok(f"libibverbs lists all {len(wanted)} devices that jobs use")
    seen = f"libibverbs does not list {', '.join(hidden)}, expected every rail that sysfs has"
    if not library.devices and not library.kernel_offers_it:
        verdict = fail if need(node.facts.gpus).devices else warn
        return verdict(f"{seen}; the kernel offers no verbs interface", "Run `modprobe ib_uverbs`.")
    # Another job may bring another library, so none of this is held against the node.
    if mismatch := next((line for line in library.warnings if "kernel ABI" in line), None):
        return warn(
            f"{seen}: {mismatch}",
            "The image is at fault, not the node: install the verbs provider that matches the "
            "host's driver wherever this ran.",
        )
    return warn(
        seen + "".join(f": {line}" for line in library.warnings[:1]),
        "Install the NIC's verbs provider; in a container, also pass in /dev/infiniband.",
    )


def each_tested_nic(node: Node) -> dict[str, Reading[str | None]]:
    """A root has no answer to give unless it is a snapshot of a node that was asked."""
    tests = need(node.facts.nic_tests)
    used = {port.nic.name for port in rails(node)} if tests else set()
    if asked := {name: why for name, why in tests.items() if name in used and not is_absent(why)}:
        return asked
    raise NotApplicableError("the kernel log casts doubt on no rail")


@check("rdma.responsive", each_tested_nic, reads="ibv_create_cq, on a rail that logged an error")
def responsive(failure: Reading[str | None], node: Node) -> Outcome:
    """A card whose firmware has stopped keeps its port ACTIVE, but no job can open a connection."""
    if why := need(failure):
        return fail(
            f"cannot make a completion queue: {why}, expected one at once",
            "Save `dmesg` and reboot. If it recurs, update the firmware or replace the card.",
        )
    return ok("it logged an error, and its firmware still answers")


@check(
    "rdma.selection",
    whole(lambda facts: facts.rdma),
    reads="NCCL_IB_HCA in /etc/rccl.conf, /etc/nccl.conf and the environment",
)
def selection(rdma: Rdma, node: Node) -> Outcome:
    """RCCL passes over a name in NCCL_IB_HCA that matches nothing, and runs on what is left."""
    if not rdma.ports and not rdma.settings.readable("NCCL_IB_HCA"):
        raise NotApplicableError(NO_DEVICE)
    settings = rdma.settings.every("NCCL_IB_HCA")
    for setting in settings:
        if problem := _selection_problem(setting, rdma, node):
            return problem
    if not settings:
        return ok("NCCL_IB_HCA is not set, so every active port is offered")
    return ok(f"{settings[-1]} names real devices")


def _selection_problem(setting: Setting, rdma: Rdma, node: Node) -> Outcome | None:
    devices = DeviceList.parse(setting.value)
    ports = [(port.nic.name, port.number) for port in rdma.ports]
    ports += [(name, number) for name in rdma.ignored for number in (1, 2)]
    names = ", ".join(dict.fromkeys(name for name, _ in ports)) or "no RDMA device"
    remedy = f"Correct it there, or find out why a device is gone. This node has {names}."
    if not any(devices.selects(*port) for port in ports):
        is_sure = setting.is_site_wide and rdma.ports and need(node.facts.gpus).devices
        return (fail if is_sure else warn)(f"{setting} selects no port, expected some", remedy)
    strays = [e for e in devices.entries if not any(devices.matches(e, *port) for port in ports)]
    if strays and not devices.excludes:
        return warn(f"{setting} names {', '.join(strays)}, expected only what exists", remedy)
    return None


@check(
    "rdma.gpu_direct",
    with_devices,
    reads="memory_peers in /sys, /proc/kallsyms, the kernel's configuration",
)
def gpu_direct(_: Rdma, node: Node) -> Outcome:
    """Without GPU-direct RDMA, traffic between nodes crawls through host memory."""
    ways, expected = gpu_direct_ways(node), node.profile.rdma.gpu_direct
    working = [name for name, works in ways.items() if works is True]
    if expected in working or (working and not expected):
        return ok(f"NICs reach GPU memory through {expected or working[0]}")
    gaps = [works for works in ways.values() if isinstance(works, Gap)]
    if working:
        need(ways.get(expected or "", False))
        return warn(
            f"NICs reach GPU memory through {working[0]}, expected {expected}",
            "Older RCCL and NCCL releases may not find it. Run a benchmark across two nodes, "
            "then update the profile.",
        )
    if gaps:
        raise GapError(gaps[0])
    return (fail if expected else warn)(
        f"found no way for NICs to reach GPU memory, expected {expected or ' or '.join(ways)}",
        "Load the peer-memory module (ib_peer_mem before amdgpu, or nvidia-peermem); a kernel "
        "update may have left it unbuilt. If jobs use dma-buf (NCCL_DMABUF_ENABLE=1), put "
        'rdma.gpu_direct = "dma-buf" in a profile.',
    )


def gpu_direct_ways(node: Node) -> dict[str, Reading[bool]]:
    """Returns each way that this node's GPUs could use, best first, and whether it is there."""
    vendor = vendors_of(each_gpu(node).values())[0]
    rdma = need(node.facts.rdma)
    support = need(rdma.gpu_direct).get(vendor.pci_id)
    if support is None:
        raise GapError(vendor.unsupported("the GPU-direct status"))
    switches = [setting.number for setting in rdma.settings.readable("NCCL_DMABUF_ENABLE")]
    is_on = any(switches) if switches else vendor.uses_dma_buf_by_default
    is_wanted = is_on or node.profile.rdma.gpu_direct == DMA_BUF
    return support.peer_memory | {DMA_BUF: is_wanted and support.dma_buf}
