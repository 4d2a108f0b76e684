"""Checks NVLink, and the replays that a GPU counts on its PCIe link."""

from collections.abc import Callable

from preflight.checks.base import Node, Outcome, SkipError, check, fail, ok, warn
from preflight.checks.facts import Facts
from preflight.checks.gpu.readings import Gpu, OptionalReading, Vitals
from preflight.checks.part_selection import each_gpu, each_gpu_with, need_supported
from preflight.machine.missing_readings import Gap, Reading, known, need
from preflight.model.remedy import Remedy
from preflight.model.units import format_duration

SMALLEST_BOARD = 4  # GPUs
ReadCounter = Callable[[Vitals], OptionalReading[int]]

each_nvlink_gpu = each_gpu_with("NVLink", "no NVIDIA GPU found")


@check("gpu.nvlink", each_nvlink_gpu, reads="NVML's state of each link", before_job=False)
def nvlink(gpu: Gpu, node: Node, *, boot_seconds: float = 600) -> Outcome:
    """Check that the GPU's NVLinks are up.

    With links down, collectives fail to start or fall back to PCIe.
    """
    vitals = _need_vitals_without_mig(gpu, node)
    up = need_supported(vitals.links, "NVLinks").count("U")
    expected = node.profile.gpu.nvlinks
    # Links are down by design on a card without a bridge, and in a VM with one GPU of a board.
    if expected is None and len(need(node.facts.gpus).devices) >= SMALLEST_BOARD:
        expected = gpu.spec.nvlinks or None
    seen = f"{up} NVLinks up"
    if expected and up < expected:
        remedy = Remedy(
            "inspect",
            "Check that Fabric Manager is running, and read its log. If the links stay down after "
            "a reboot, contact the vendor.",
        )
        return links_down(gpu, node, f"{seen}, expected {expected}", remedy, boot_seconds)
    if not up:
        raise SkipError("this GPU is not connected by NVLink")
    most_up = most_links_up(gpu, node)
    if expected is None and up < most_up:
        return warn(
            f"{seen}, expected {most_up} like the other GPUs",
            Remedy("inspect", "Reseat the NVLink bridges."),
        )
    return ok(seen)


@check("gpu.fabric", each_nvlink_gpu, reads="NVML's fabric state", before_job=False)
def fabric(gpu: Gpu, node: Node, *, boot_seconds: float = 600) -> Outcome:
    """Check that the GPU has registered with NVIDIA's Fabric Manager.

    From the H100 on, NVLinks come up without Fabric Manager, but CUDA cannot start without it.
    """
    state = need_supported(_need_vitals_without_mig(gpu, node).fabric, "a fabric state")
    if state.is_complete and not state.error:
        return ok("registered with Fabric Manager")
    result = f"failed with NVML error {state.error}" if state.is_complete else "has not finished"
    message = f"registration with Fabric Manager {result}, expected success"
    remedy = Remedy(
        "configure",
        "Start nvidia-fabricmanager, in the same version as the driver, and read its log.",
    )
    return links_down(gpu, node, message, remedy, boot_seconds)


@check(
    "gpu.nvlink_errors",
    each_nvlink_gpu,
    reads="NVML's error counters of each link",
    before_job=False,
)
def nvlink_errors(gpu: Gpu, node: Node, *, warn_per_minute: float = 100) -> Outcome:
    """Check the rate of errors on the GPU's NVLinks.

    A link that keeps resending packets slows every collective, and may soon go down.
    """
    remedy = Remedy("reset", "Reset the GPU. If the errors continue, contact the vendor.")
    return _check_rate(gpu, node, "NVLink errors", lambda v: v.link_errors, warn_per_minute, remedy)


@check("gpu.pcie_replays", each_gpu, reads="pcie_replay_count; amdsmi or NVML", before_job=False)
def pcie_replays(gpu: Gpu, node: Node, *, warn_per_minute: float = 100) -> Outcome:
    """Check the rate of replays on the GPU's PCIe link.

    A link that keeps resending packets is marginal, and may soon drop its GPU.
    """
    # PCIe allows one bad bit in 10^12, which at Gen5 x16 is about 30 replays a minute.
    remedy = Remedy("inspect", "Reseat the GPU, and any riser or cable that leads to it.")
    return _check_rate(gpu, node, "PCIe replays", lambda v: v.pcie_replays, warn_per_minute, remedy)


def links_down(gpu: Gpu, node: Node, message: str, remedy: Remedy, boot_seconds: float) -> Outcome:
    """Return a failure for links that are down, or a warning if they may still come up.

    Links between GPUs take minutes to train after a boot, and drop during a reset.
    """
    wait = Remedy("none", "Wait for the links to come up.")
    uptime = known(node.facts.uptime)
    if uptime is not None and uptime < boot_seconds:
        return warn(f"{message}, {format_duration(uptime)} after boot", wait)
    if node.facts.need_vitals(gpu).in_reset:
        return warn(f"{message}, during a GPU reset", wait)
    return fail(message, remedy)


def most_links_up(gpu: Gpu, node: Node) -> int:
    """Return the most links that are up on any GPU of this model."""
    return max(links.count("U") for links in node.facts.same_model(gpu, lambda other: other.links))


def _need_vitals_without_mig(gpu: Gpu, node: Node) -> Vitals:
    vitals = node.facts.need_vitals(gpu)
    if vitals.compute_partition == "MIG":
        raise SkipError("MIG mode turns NVLink off")
    return vitals


def _check_rate(
    gpu: Gpu, node: Node, what: str, counter: ReadCounter, warn_per_minute: float, remedy: Remedy
) -> Outcome:
    """Warn if one of the GPU's error counters grows too fast."""
    need_supported(counter(node.facts.need_vitals(gpu)), what)

    def read_count(facts: Facts) -> Reading[int]:
        count = counter(facts.need_vitals(gpu))
        return Gap("absent", f"the count of {what}") if count is None else count

    errors = node.counter_growth(read_count)
    seen = f"{errors.count} {what} {errors.span}"
    if errors.count and errors.per_minute >= warn_per_minute:
        rate = f"{errors.per_minute:.0f} a minute, expected under {warn_per_minute:g}"
        return warn(f"{seen}, {rate}", remedy)
    return ok(seen)
