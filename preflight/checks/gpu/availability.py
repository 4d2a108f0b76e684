"""Whether every GPU is there, answers, and is divided as it should be."""

import errno
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import is_dataclass

from preflight.checks.base import Node, Outcome, Tested, check, fail, ok, unknown, warn
from preflight.checks.gpu.common import among_like, gpus_together, in_guest, offered, vitals
from preflight.checks.gpu.readings import Gpu, Gpus, Vitals
from preflight.checks.gpu.vendor import REBOOT_AND_REPORT
from preflight.checks.gpu.vendors import VENDORS, vendor_of
from preflight.checks.scopes import each_gpu, need_whole_bus, nothing_on_bus, whole
from preflight.checks.trends import seconds_true
from preflight.machine.readings import Gap, GapError, is_absent, known, need, optional
from preflight.model.hardware import pci_id
from preflight.model.units import duration

all_gpus = whole(lambda facts: facts.gpus)

# With these errors, the driver did not pass the question on to the GPU.
_NOT_ASKED = tuple(map(os.strerror, (errno.EPERM, errno.EBUSY, errno.EACCES)))
_FIND_IT = "Power-cycle the node; if the GPU is still missing, reseat or replace it."


@check("gpu.presence", all_gpus, reads="/sys/bus/pci/devices; the KFD topology")
def presence(gpus: Gpus, node: Node) -> Outcome:
    """A GPU that has dropped off the bus leaves a node that looks fine with one GPU fewer."""
    count, wanted = len(gpus.devices), node.profile.gpu
    if wanted.count is None and (cards := _nics_without_gpus(gpus, node)):
        return warn(
            f"{count} GPUs on the PCI bus beside {cards} AI NICs, expected one GPU per NIC",
            f"{_FIND_IT} If this is meant, set gpu.count in a profile.",
        )
    if not count and not wanted.count and not _only_in_driver(gpus):
        raise nothing_on_bus(node, "no GPU accelerator found")
    if isinstance(node.facts.bus.gap, Gap):
        raise GapError(node.facts.bus.gap)
    seen = f"{count} GPUs on the PCI bus"
    if wanted.count and count < wanted.count:
        return fail(f"{seen}, expected {wanted.count}", _FIND_IT)
    if gone := _only_in_driver(gpus):
        message = f"{seen}, expected also {', '.join(gone)}, which the driver brought up"
        return fail(message, _FIND_IT) if count else unknown(message, "Compare with `lspci`.")
    for gpu in gpus.devices:
        if wanted.model and wanted.model not in (gpu.model, pci_id(gpu.vendor, gpu.device_id)):
            return fail(
                f"{gpu.address} is {gpu.model}, expected {wanted.model}",
                "Give this node the profile of its own kind, or fit the right GPU.",
            )
    models = Counter(gpu.model for gpu in gpus.devices)
    for gpu in gpus.devices:
        if wanted.count is None and gpu.spec.on_board and models[gpu.model] in (3, 5, 6, 7):
            return (warn if in_guest(gpu, node) else fail)(
                f"{models[gpu.model]} x {gpu.model} on the PCI bus, expected a whole board",
                f"{_FIND_IT} If this is meant, set gpu.count in a profile.",
            )
    return ok(", ".join(f"{number} x {model}" for model, number in models.items()))


def _nics_without_gpus(gpus: Gpus, node: Node) -> int:
    """Half a board, or none, would be an ordinary count, were it not for the NICs left over."""
    cards = len(known(node.facts.ainics) or [])
    is_on_board = all(gpu.spec.full_mesh and not in_guest(gpu, node) for gpu in gpus.devices)
    is_sure = not isinstance(node.facts.bus.gap, Gap) and not _only_in_driver(gpus)
    return (
        cards if cards >= 8 and len(gpus.devices) in (0, 1, 2, 4) and is_on_board and is_sure else 0
    )


def _only_in_driver(gpus: Gpus) -> list[str]:
    found = (each for vendor in VENDORS.values() for each in vendor.only_in_driver(gpus))
    return sorted(function.address for function in found)


@check(
    "gpu.driver",
    each_gpu,
    reads="each GPU's driver link; the KFD topology; NVML",
    tested=Tested.CAPTURES,
)
def driver(gpu: Gpu, node: Node) -> Outcome:
    """A GPU that its driver did not bring up is on the bus, but no job can use it."""
    gpus, expected = need(node.facts.gpus), vendor_of(gpu).driver
    in_kfd = gpus.kfd.nodes_of(gpu.address)
    if in_kfd and all(is_absent(other.driver) for other in gpus.devices):
        need(gpu.driver)  # KFD shows that it has one, so this is a root without links
    bound = optional(gpu.driver)
    if bound != expected:
        return fail(
            f"bound to {bound or 'no driver'}, expected {expected}",
            f"Run `modprobe {expected}`; if it is loaded, the kernel log says why it gave up.",
        )
    status = vendor_of(gpu).driver_status(gpu, gpus, lambda: vitals(gpu, node.facts))
    return fail(status.message, status.remedy) if status.remedy else ok(status.message)


@check("gpu.responsive", gpus_together, reads="whether sysfs and amdsmi or NVML answer in time")
def responsive(gpus: list[Gpu], node: Node, *, reset_seconds: float = 120) -> Outcome:
    """A wedged driver hangs every job that touches it, and the tools that would say so."""
    for gap in _gaps_in([node.facts.gpus, node.facts.gpu_health]):
        if gap.kind == "hung" and gap.source.startswith("/sys/"):
            return fail(f"the driver hangs: {gap}, expected an answer at once", REBOOT_AND_REPORT)
    for library, seconds in need(node.facts.gpu_health).stuck_libraries.items():
        seen = f"the driver hangs: a call to {library} did not return within {seconds:g} s"
        return fail(f"{seen}, expected an answer at once", REBOOT_AND_REPORT)
    resetting = {
        gpu.address: _seconds_in_reset(gpu, node)
        for gpu in gpus
        if vitals(gpu, node.facts).in_reset
    }
    if resetting:
        seen, longest = f"{', '.join(resetting)} in reset", max(resetting.values())
        if longest >= reset_seconds:
            return fail(
                f"{seen} for {duration(longest)}, expected a few seconds", REBOOT_AND_REPORT
            )
        return warn(f"{seen}, expected to be running", "The kernel log says why it was reset.")
    physical = (gpu for gpu in gpus if not gpu.is_virtual)
    if silent := [gpu.address for gpu in physical if _is_silent(vitals(gpu, node.facts))]:
        return fail(
            f"no sensor of {', '.join(silent)} answers, expected readings", REBOOT_AND_REPORT
        )
    for gpu in gpus:
        need(vitals(gpu, node.facts).busy_pct)
        need(vitals(gpu, node.facts).vram_used)
    need_whole_bus(node)
    return ok("the driver answers for every GPU")


def _is_silent(found: Vitals) -> bool:
    """Whether the driver answers, but the GPU's firmware gives it no temperature and no power."""
    sensors = found.sensors
    readings = [s.celsius for s in sensors.values()] if isinstance(sensors, dict) else [sensors]
    return not isinstance(found.vram_total, Gap) and all(
        isinstance(reading, Gap) and reading.kind == "unreadable" and reading.why not in _NOT_ASKED
        for reading in (readings if found.watts is None else [*readings, found.watts])
    )


def _seconds_in_reset(gpu: Gpu, node: Node) -> float:
    return seconds_true(node, lambda facts: vitals(gpu, facts).in_reset)


def _gaps_in(value: object) -> Iterator[Gap]:
    if isinstance(value, Gap):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _gaps_in(item)
    elif isinstance(value, dict):
        yield from _gaps_in(list(value.values()))
    elif is_dataclass(value):
        yield from _gaps_in(vars(value))


@check("gpu.partition", each_gpu, reads="current_compute_partition and _memory_; MIG mode")
def partition(gpu: Gpu, node: Node) -> Outcome:
    """A GPU left divided gives the next job a fraction of its memory, and shifts every index."""
    found, wanted = vitals(gpu, node.facts), node.profile.gpu
    compute = offered(found.compute_partition, "a partition mode")
    remedy = f"Set the mode with {vendor_of(gpu).partition_tool} while the node is idle."
    if wanted.compute_partition not in (None, compute):
        return fail(f"in {compute} mode, expected {wanted.compute_partition}", remedy)
    memory = need(found.memory_partition)
    if wanted.memory_partition:
        memory = offered(memory, "a memory partition mode")
        if memory != wanted.memory_partition:
            return fail(f"memory in {memory} mode, expected {wanted.memory_partition}", remedy)
    computes = among_like(gpu, node, lambda each: each.compute_partition)
    memories = among_like(gpu, node, lambda each: each.memory_partition)
    for mode, modes in ((compute, computes), (memory, memories)):
        if mode and mode != (usual := max(modes, key=modes.count)):
            return warn(f"in {mode} mode, expected {usual} like the other GPUs", remedy)
    return ok(f"in {compute}/{memory} mode" if memory else f"in {compute} mode")
