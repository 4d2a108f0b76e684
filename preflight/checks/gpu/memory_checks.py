"""Checks GPU memory: its errors, its bad pages, leaks, and the processes that hold it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress

from preflight.checks.base import Node, Outcome, SkipError, check, fail, ok, warn
from preflight.checks.facts import Facts
from preflight.checks.gpu.probe import PROCESSES_HIDDEN, ProcessOwner, VramHolder
from preflight.checks.gpu.readings import XGMI_BLOCK, ErrorCounts, Gpu
from preflight.checks.gpu.vendors import get_vendor
from preflight.checks.part_selection import all_gpus, each_gpu, need_full_bus_scan, need_supported
from preflight.machine.missing_readings import GapError, Reading, known, need
from preflight.model.remedy import Remedy
from preflight.model.report import Status
from preflight.model.units import GIB, MIB, format_duration, gib

PARTITION_OVERHEAD_BYTES = 512 * MIB  # that the driver may keep for each partition after the first
MAX_LISTED_PIDS = 8

_REBOOT = Remedy("reboot", "Reboot and test under load. If the errors come back, replace the GPU.")
_TEST_MEMORY = Remedy(
    "inspect", "Run `preflight bench --only memtest`. If the errors continue, replace the GPU."
)


@check("gpu.ecc", each_gpu, reads="ras/*_err_count; NVML's volatile ECC counts")
def ecc(
    gpu: Gpu, node: Node, *, warn_per_minute: float = 100, fail_per_minute: float = 10_000
) -> Outcome:
    """Check that the GPU has no uncorrectable ECC error, and few corrected ones.

    An uncorrectable error kills the job that it hits, and a flood of corrected ones stalls it.
    """
    reported_blocks = need_supported(node.facts.need_vitals(gpu).errors, "ECC errors")

    def read_blocks(facts: Facts) -> dict[str, Reading[ErrorCounts]]:
        blocks = need(facts.need_vitals(gpu).errors) or {}
        return {name: counts for name, counts in blocks.items() if name != XGMI_BLOCK}

    outcome = evaluate_error_counts(
        node,
        read_blocks,
        warn_per_minute,
        fail_per_minute,
        uncorrectable=_REBOOT,
        other=_TEST_MEMORY,
    )
    if get_vendor(gpu).memory_block not in reported_blocks and outcome.status is Status.PASS:
        raise SkipError("this GPU's memory errors are counted by its host")
    return outcome


@check("gpu.retired_pages", each_gpu, reads="ras/gpu_vram_bad_pages; NVML's remapped rows")
def retired_pages(gpu: Gpu, node: Node, *, warn_count: float = 128) -> Outcome:
    """Check that the GPU has retired its bad memory pages, and does not have too many.

    A bad page that could not be retired will be given to a job again.
    """
    pages = need_supported(node.facts.need_vitals(gpu).bad_pages, "retired pages")
    old_driver_remedy = get_vendor(gpu).unretired_pages_remedy
    if pages.failed and old_driver_remedy and not (pages.retired or pages.pending):
        message = f"all {pages.failed} bad pages are marked as not retired, expected retired"
        return warn(message, old_driver_remedy)
    if pages.failed:
        return fail(
            f"{pages.failed} bad pages could not be retired, expected 0",
            Remedy(
                "replace",
                "Save `preflight evidence` or a snapshot, and ask the vendor to replace the GPU.",
            ),
        )
    if pages.pending:
        return warn(
            f"{pages.pending} bad pages are waiting to be retired, expected 0",
            Remedy("reset", "Reset the GPU or reboot once the node is idle."),
        )
    if pages.retired and pages.retired >= warn_count:
        return warn(
            f"{pages.retired} pages retired, expected under {warn_count:g}",
            Remedy("replace", "The memory is wearing out. Plan to replace the GPU."),
        )
    return ok(f"{pages.retired} pages retired")


@check("gpu.vram_leak", each_gpu, reads="mem_info_vram_used and KFD's processes; NVML")
def vram_leak(gpu: Gpu, node: Node, *, idle_gib: float = 2, settle_seconds: float = 300) -> Outcome:
    """Check that GPU memory is not in use without a running process that holds it.

    VRAM that killed ranks have leaked makes the next job run out of memory.
    """
    vitals = node.facts.need_vitals(gpu)
    used = need_supported(vitals.vram_used, "memory use")
    total = need_supported(vitals.vram_total, "memory use")
    partitions = len(need(node.facts.gpus).kfd.nodes_of(gpu.address)) or 1
    allowed = idle_gib * GIB + (partitions - 1) * PARTITION_OVERHEAD_BYTES

    def is_leaking(facts: Facts) -> bool:
        if (need(facts.need_vitals(gpu).vram_used) or 0) <= allowed:
            return False
        if _has_running_holder(gpu, facts):
            return False
        if not (get_vendor(gpu).lists_every_process or need(facts.gpu_health).sees_every_process):
            raise GapError(PROCESSES_HIDDEN)
        return True

    seen = f"{gib(used)} of {gib(total)} in use"
    if not is_leaking(node.facts):
        return ok(seen)
    with suppress(GapError, LookupError):  # there may be no earlier reading
        if _has_running_holder(gpu, node.earlier[-1]):
            return ok(f"{seen}; its process has only just exited")
    seen += " by no running process"
    if exited := _need_holders(gpu, node.facts)[:MAX_LISTED_PIDS]:
        seen += f" (exited: pid {', '.join(str(holder.pid) for holder in exited)})"
    expected = f"expected under {gib(allowed)}"
    advice = "Killing the parent of a zombie process may free it."
    if (seconds := node.seconds_lasted(is_leaking)) >= settle_seconds:
        remedy = Remedy("reboot", f"Reboot to get the memory back. {advice}")
        return fail(f"{seen} for {format_duration(seconds)}, {expected}", remedy)
    remedy = Remedy("inspect", f"If a job has just ended, wait. {advice}")
    return warn(f"{seen}, {expected}", remedy)


@check(
    "gpu.processes",
    all_gpus,
    reads="KFD's or NVML's processes, and each one's cgroup",
    before_job=False,
)
def processes(gpus: list[Gpu], node: Node, *, ignore_mib: float = 64) -> Outcome:
    """Check that every process that holds GPU memory belongs to a running job or container.

    A process that the scheduler does not know of shares its GPU with the next job.
    """
    health = need(node.facts.gpu_health)
    holders = [
        (gpu.address, holder)
        for gpu in gpus
        for holder in known(health.holders[gpu.address]) or []
        if holder.size > ignore_mib * MIB
    ]
    strays = [
        f"pid {holder.pid} holds {gib(holder.size)} on {address}"
        for address, holder in holders
        if holder.owner is ProcessOwner.STRAY
    ]
    if strays:
        seen = ", ".join(strays[:MAX_LISTED_PIDS])
        if len(strays) > MAX_LISTED_PIDS:
            seen += f" and {len(strays) - MAX_LISTED_PIDS} more"
        return warn(
            f"{seen}, expected only processes of running jobs and containers",
            Remedy("inspect", "Find the process's user with `ps -fp PID`, and have it stopped."),
        )
    for gpu in gpus:
        need(health.holders[gpu.address])
    need_full_bus_scan(node.facts)
    running = {holder.pid for _, holder in holders if need(holder.owner) is not ProcessOwner.DEAD}
    return ok(f"{len(running)} processes hold GPU memory, all in running jobs or containers")


def evaluate_error_counts(
    node: Node,
    read_blocks: Callable[[Facts], Mapping[str, Reading[ErrorCounts]]],
    warn_per_minute: float,
    fail_per_minute: float,
    *,
    uncorrectable: Remedy,
    other: Remedy,
) -> Outcome:
    """Evaluate the uncorrectable, corrected and deferred errors of some of a GPU's blocks.

    A block that cannot be read makes the result `unknown` only if no other block has a problem.
    """
    blocks = read_blocks(node.facts)
    readable = {name: counts for name, counts in blocks.items() if isinstance(counts, ErrorCounts)}
    fatal = {name: block.uncorrectable for name, block in readable.items() if block.uncorrectable}
    if fatal:
        where = ", ".join(f"{count} in {name}" for name, count in fatal.items())
        message = f"uncorrectable errors: {where}, expected 0"
        return fail(message, uncorrectable, event=sum(fatal.values()))

    def total(kind: str) -> Callable[[Facts], int]:
        return lambda facts: sum(getattr(need(read_blocks(facts)[name]), kind) for name in readable)

    corrected = node.counter_growth(total("correctable"))
    seen = f"{corrected.count} corrected errors {corrected.span}"
    too_many = f"{seen}, {corrected.per_minute:.0f} a minute, expected under {warn_per_minute:g}"
    if corrected.count and corrected.per_minute >= fail_per_minute:
        # This latches, because the flood stops with the load while the part stays faulty.
        return fail(too_many, other, event=f"corrected {total('correctable')(node.facts)}")
    if corrected.count and corrected.per_minute >= warn_per_minute:
        return warn(too_many, other)
    if (deferred := node.counter_growth(total("deferred"))).count:
        return warn(f"{deferred.count} deferred errors {deferred.span}, expected 0", other)
    for counts in blocks.values():
        need(counts)
    return ok(f"no uncorrectable error in {', '.join(blocks)}; {seen}")


def _has_running_holder(gpu: Gpu, facts: Facts) -> bool:
    return any(holder.owner is not ProcessOwner.DEAD for holder in _need_holders(gpu, facts))


def _need_holders(gpu: Gpu, facts: Facts) -> list[VramHolder]:
    return need(need(facts.gpu_health).holders[gpu.address])
