"""Checks that every GPU is present, has its driver, responds, and is partitioned as expected."""

import errno
import os
from collections import Counter
from collections.abc import Iterator

from preflight.checks.base import NO_FAILURE, Node, Outcome, Tested, check, fail, ok, unknown, warn
from preflight.checks.gpu.readings import Gpu, Gpus, Vitals
from preflight.checks.gpu.vendor import REBOOT_AND_REPORT
from preflight.checks.gpu.vendors import VENDORS, get_vendor
from preflight.checks.part_selection import (
    all_gpus,
    each_gpu,
    need_commands,
    need_full_bus_scan,
    need_supported,
    no_device_error,
    whole_node,
)
from preflight.machine.missing_readings import Gap, is_absent, known, need, optional
from preflight.model.hardware import pci_id
from preflight.model.remedy import Remedy
from preflight.model.units import format_duration

FULL_BOARD = 8
# A board is built with, or handed out as, 1, 2, 4 or 8 GPUs. Other counts mean that one is missing.
INCOMPLETE_BOARD_COUNTS = (3, 5, 6, 7)
# With these errors the driver refused the read, and never asked the GPU.
DRIVER_REFUSALS = tuple(map(os.strerror, (errno.EPERM, errno.EBUSY, errno.EACCES)))

_MISSING_REMEDY = Remedy(
    "reboot",
    "Reboot. If the GPU is still missing, power-cycle the node, then reseat or replace it.",
)
_COUNT_REMEDY = _MISSING_REMEDY.plus("If this count is intended, set gpu.count in a profile.")
_PROFILE_REMEDY = Remedy(
    "configure", "Give this node a profile that matches its hardware, or install the right GPUs."
)

gpu_inventory = whole_node(lambda facts: facts.gpus)


@check("gpu.presence", gpu_inventory, reads="/sys/bus/pci/devices; the KFD topology")
def presence(gpus: Gpus, node: Node) -> Outcome:
    """Check that every GPU is on the PCI bus, and is of the expected model.

    A node whose GPU has dropped off the bus looks healthy, with one GPU fewer.
    """
    count, expected = len(gpus.devices), node.profile.gpu
    seen = f"{count} GPUs on the PCI bus"
    missing = sorted(gpu.address for v in VENDORS.values() for gpu in v.missing_from_bus(gpus))
    if expected.count is None and not missing and (nics := _nics_without_gpus(gpus, node)):
        return warn(f"{seen} but {nics} AI NICs, expected one GPU per NIC", _COUNT_REMEDY)
    if not count and not expected.count and not missing:
        raise no_device_error(node, "no GPU accelerator found")
    need(node.facts.bus.gap)
    for gpu in gpus.devices:
        if expected.model and expected.model not in (gpu.model, pci_id(gpu.vendor, gpu.device_id)):
            return fail(f"{gpu.address} is {gpu.model}, expected {expected.model}", _PROFILE_REMEDY)
    if expected.count and count < expected.count:
        # A reboot cannot add a GPU to a board that is full.
        is_full = count == FULL_BOARD and not missing and all(g.spec.on_board for g in gpus.devices)
        remedy = _PROFILE_REMEDY if is_full else _MISSING_REMEDY
        return fail(f"{seen}, expected {expected.count}", remedy)
    if missing:
        message = f"{seen}, expected also {', '.join(missing)}, which the driver still lists"
        if not count:
            remedy = Remedy("inspect", "Run `lspci` to see which GPUs are on the bus.")
            return unknown(message, remedy)
        return fail(message, _MISSING_REMEDY)
    models = Counter(gpu.model for gpu in gpus.devices)
    for gpu in gpus.devices:
        is_incomplete = gpu.spec.on_board and models[gpu.model] in INCOMPLETE_BOARD_COUNTS
        if expected.count is None and is_incomplete:
            message = f"{models[gpu.model]} x {gpu.model} on the PCI bus, expected a full board"
            verdict = warn if node.facts.is_in_vm(gpu) else fail
            return verdict(message, _COUNT_REMEDY)
    return ok(", ".join(f"{number} x {model}" for model, number in models.items()))


@check(
    "gpu.driver",
    each_gpu,
    reads="each GPU's driver link; the KFD topology; NVML",
    tested=Tested.CAPTURES,
)
def driver(gpu: Gpu, node: Node) -> Outcome:
    """Check that the right driver is bound to the GPU, and has initialised it.

    Otherwise the GPU is on the bus, but no job can use it.
    """
    gpus, vendor = need(node.facts.gpus), get_vendor(gpu)
    if gpus.kfd.nodes_of(gpu.address) and all(is_absent(other.driver) for other in gpus.devices):
        need(gpu.driver)  # KFD proves that it has a driver, so this copy of sysfs lacks its links
    bound = optional(gpu.driver)
    if bound != vendor.driver:
        message = f"bound to {bound or 'no driver'}, expected {vendor.driver}"
        if not bound and any(known(other.driver) == vendor.driver for other in gpus.devices):
            return fail(message, REBOOT_AND_REPORT)  # the driver is loaded, and rejected this GPU
        advice = "If it is already loaded, read the kernel log to see why it rejected this GPU."
        return fail(message, Remedy("configure", f"Run `modprobe {vendor.driver}`. {advice}"))
    status = vendor.driver_status(gpu, gpus, lambda: node.facts.need_vitals(gpu))
    return fail(status.message, status.remedy) if status.remedy else ok(status.message)


@check("gpu.responsive", all_gpus, reads="whether sysfs and amdsmi or NVML answer in time")
def responsive(gpus: list[Gpu], node: Node, *, reset_seconds: float = 120) -> Outcome:
    """Check that the driver and every GPU respond, and that no GPU is stuck in a reset.

    A hung driver hangs every job that uses it, and also the tools that would report it.
    """
    if hang := _describe_hang(node):
        return fail(f"the driver hangs: {hang}, expected an immediate answer", REBOOT_AND_REPORT)
    vitals = {gpu.address: node.facts.need_vitals(gpu) for gpu in gpus}
    if resetting := [gpu for gpu in gpus if vitals[gpu.address].in_reset]:
        seen = f"{', '.join(gpu.address for gpu in resetting)} in reset"
        longest = max(_seconds_in_reset(gpu, node) for gpu in resetting)
        if longest >= reset_seconds:
            message = f"{seen} for {format_duration(longest)}, expected a few seconds"
            return fail(message, REBOOT_AND_REPORT)
        remedy = Remedy("inspect", "Read the kernel log for the reset's cause.")
        return warn(f"{seen}, expected to be running", remedy)
    physical = (gpu.address for gpu in gpus if not gpu.is_virtual)
    if dead := [address for address in physical if _has_dead_sensors(vitals[address])]:
        message = f"no sensor of {', '.join(dead)} responds, expected temperature and power"
        return fail(message, REBOOT_AND_REPORT)
    for gpu_vitals in vitals.values():
        need(gpu_vitals.busy_pct)
        need(gpu_vitals.vram_used)
    need_full_bus_scan(node.facts)
    need_commands(node)
    return ok("the driver responds for every GPU")


@check(
    "gpu.partition",
    each_gpu,
    reads="current_compute_partition and current_memory_partition; MIG mode",
)
def partition(gpu: Gpu, node: Node) -> Outcome:
    """Check that the GPU's partition modes match the profile and the other GPUs.

    A GPU that was left partitioned gives the next job a fraction of its memory, and shifts the
    index of every device after it.
    """
    vitals, expected = node.facts.need_vitals(gpu), node.profile.gpu
    if node.failures_only and not (expected.compute_partition or expected.memory_partition):
        return NO_FAILURE
    compute = need_supported(vitals.compute_partition, "a partition mode")
    remedy = Remedy(
        "configure", f"Set the mode with {get_vendor(gpu).partition_tool} while the node is idle."
    )
    if expected.compute_partition not in (None, compute):
        return fail(f"in {compute} mode, expected {expected.compute_partition}", remedy)
    memory = need(vitals.memory_partition)
    if expected.memory_partition:
        memory = need_supported(memory, "a memory partition mode")
        if memory != expected.memory_partition:
            return fail(f"memory in {memory} mode, expected {expected.memory_partition}", remedy)
    compute_modes = node.facts.same_model(gpu, lambda other: other.compute_partition)
    memory_modes = node.facts.same_model(gpu, lambda other: other.memory_partition)
    for mode, modes in ((compute, compute_modes), (memory, memory_modes)):
        if mode and mode != (usual := max(modes, key=modes.count)):
            return warn(f"in {mode} mode, expected {usual} like the other GPUs", remedy)
    return ok(f"in {compute}/{memory} mode" if memory else f"in {compute} mode")


def _nics_without_gpus(gpus: Gpus, node: Node) -> int:
    """Return the number of AI NICs if it suggests that GPUs are missing, and otherwise 0.

    Half a board of GPUs, or none, is an ordinary count, except beside a full board's NICs.
    """
    nics = len(known(node.facts.ainics) or [])
    if nics < FULL_BOARD or len(gpus.devices) not in (0, 1, 2, 4):
        return 0
    is_bare_board = all(gpu.spec.full_mesh and not node.facts.is_in_vm(gpu) for gpu in gpus.devices)
    return nics if is_bare_board and not isinstance(node.facts.bus.gap, Gap) else 0


def _describe_hang(node: Node) -> str | None:
    """Return which read of sysfs, or call to a vendor's library, has hung, if any has."""
    for gap in _find_gaps([node.facts.gpus, node.facts.gpu_health]):
        if gap.kind == "hung" and gap.source.startswith("/sys/"):
            return str(gap)
    for library, seconds in need(node.facts.gpu_health).hung_libraries.items():
        return f"a call to {library} did not return within {seconds:g} s"
    return None


def _find_gaps(value: object) -> Iterator[Gap]:
    """Yield every gap in nested lists, dicts and dataclasses. It reads no `Lazy` field."""
    unseen = [value]
    while unseen:
        if isinstance(value := unseen.pop(), Gap):
            yield value
        elif isinstance(value, list):
            unseen += reversed(value)
        elif isinstance(value, dict):
            unseen += reversed(value.values())
        elif hasattr(value, "__dataclass_fields__"):
            unseen += reversed(vars(value).values())


def _seconds_in_reset(gpu: Gpu, node: Node) -> float:
    return node.seconds_lasted(lambda facts: facts.need_vitals(gpu).in_reset)


def _has_dead_sensors(vitals: Vitals) -> bool:
    """Return whether the driver responds, but the GPU's firmware gives no temperature or power."""
    readings: list[object] = [vitals.sensors]
    if isinstance(vitals.sensors, dict):
        readings = [sensor.celsius for sensor in vitals.sensors.values()]
    if vitals.watts is not None:
        readings.append(vitals.watts)
    return not isinstance(vitals.vram_total, Gap) and all(
        isinstance(gap, Gap) and gap.kind == "unreadable" and gap.why not in DRIVER_REFUSALS
        for gap in readings
    )
