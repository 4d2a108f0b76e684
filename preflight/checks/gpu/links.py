"""NVLink, and the GPU's own view of its PCIe link."""

from collections.abc import Callable

from preflight.checks.base import Node, NotApplicableError, Outcome, check, ok, warn
from preflight.checks.gpu.common import among_like, gpus_with, link_fault, offered, vitals
from preflight.checks.gpu.readings import Gpu, Offered, Vitals
from preflight.checks.scopes import each_gpu
from preflight.checks.trends import growth
from preflight.machine.readings import Gap, need

SMALLEST_BOARD = 4

each_nvlink_gpu = gpus_with("NVLink", "no NVIDIA GPU found")


@check("gpu.nvlink", each_nvlink_gpu, reads="NVML's state of each link")
def nvlink(gpu: Gpu, node: Node, *, boot_seconds: float = 600) -> Outcome:
    """With NVLinks down, collectives fail to start or fall back on PCIe.

    Links are down by design on a card without a bridge, and in a guest with one GPU of a board.
    """
    found = vitals(gpu, node.facts)
    if found.compute_partition == "MIG":
        raise NotApplicableError("MIG mode turns NVLink off")
    up = offered(found.links, "NVLinks").count("U")
    expected = node.profile.gpu.nvlinks
    if expected is None and len(need(node.facts.gpus).devices) >= SMALLEST_BOARD:
        expected = gpu.spec.nvlinks or None
    seen = f"{up} NVLinks up"
    remedy = "See that the fabric manager runs, then reboot; if they stay down, call the vendor."
    if expected and up < expected:
        return link_fault(gpu, node, f"{seen}, expected {expected}", remedy, boot_seconds)
    if not up:
        raise NotApplicableError("this GPU is not connected by NVLink")
    most = max(links.count("U") for links in among_like(gpu, node, lambda each: each.links))
    if expected is None and up < most:
        return warn(f"{seen}, expected {most} like the other GPUs", "Reseat the NVLink bridges.")
    return ok(seen)


@check("gpu.fabric", each_nvlink_gpu, reads="NVML's fabric state")
def fabric(gpu: Gpu, node: Node, *, boot_seconds: float = 600) -> Outcome:
    """From the H100 on, NVLinks train without Fabric Manager, but CUDA cannot start without it."""
    found = vitals(gpu, node.facts)
    if found.compute_partition == "MIG":
        raise NotApplicableError("MIG mode turns NVLink off")
    state = offered(found.fabric, "a fabric state")
    if state.is_complete and not state.error:
        return ok("registered with Fabric Manager")
    seen = f"failed with NVML error {state.error}" if state.is_complete else "has not finished"
    return link_fault(
        gpu,
        node,
        f"its registration with Fabric Manager {seen}, expected success",
        "Start nvidia-fabricmanager, of the driver's own version, and read its log.",
        boot_seconds,
    )


@check("gpu.nvlink_errors", each_nvlink_gpu, reads="NVML's error counters of each link")
def nvlink_errors(gpu: Gpu, node: Node, *, warn_per_minute: float = 100) -> Outcome:
    """A link that keeps sending packets again slows every collective, and may soon go down."""
    remedy = "Reset the GPU. If it goes on, call the vendor."
    return _rate_of("NVLink errors", lambda v: v.link_errors, gpu, node, warn_per_minute, remedy)


@check("gpu.pcie_replays", each_gpu, reads="pcie_replay_count; amdsmi or NVML")
def pcie_replays(gpu: Gpu, node: Node, *, warn_per_minute: float = 100) -> Outcome:
    """A link that keeps sending packets twice is marginal, and may soon drop its GPU.

    PCIe allows one bad bit in 10^12, which at Gen5 x16 is about 30 replays a minute.
    """
    remedy = "Reseat the GPU, and any riser or cable above it."
    return _rate_of("replays", lambda v: v.pcie_replays, gpu, node, warn_per_minute, remedy)


def _rate_of(
    what: str,
    counter: Callable[[Vitals], Offered[int]],
    gpu: Gpu,
    node: Node,
    limit: float,
    remedy: str,
) -> Outcome:
    offered(counter(vitals(gpu, node.facts)), what)
    lacking = Gap("absent", f"the count of {what}")
    rise = growth(node, lambda facts: lacking if (n := counter(vitals(gpu, facts))) is None else n)
    seen = f"{rise.count} {what} {rise.span}"
    if rise.count and rise.per_minute >= limit:
        return warn(f"{seen}, {rise.per_minute:.0f} a minute, expected under {limit:g}", remedy)
    return ok(seen)
