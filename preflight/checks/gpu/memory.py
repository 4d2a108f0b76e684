"""Each GPU's memory: its errors, and who holds it."""

from contextlib import suppress

from preflight.checks.base import Node, NotApplicableError, Outcome, check, fail, ok, warn
from preflight.checks.facts import Facts
from preflight.checks.gpu.common import gib, gpus_together, judge_errors, offered, vitals
from preflight.checks.gpu.processes import HIDDEN, Holder, Owner
from preflight.checks.gpu.readings import XGMI_BLOCK, ErrorCounts, Gpu
from preflight.checks.gpu.vendors import vendor_of
from preflight.checks.scopes import each_gpu, need_whole_bus
from preflight.checks.trends import seconds_true
from preflight.machine.readings import GapError, Reading, need
from preflight.model.report import Status
from preflight.model.units import GIB, MIB, duration

PARTITION_BYTES = 512 * MIB  # room for what the driver keeps for each further partition
LISTED_PIDS = 8


@check("gpu.ecc", each_gpu, reads="ras/*_err_count; NVML's volatile ECC counts")
def ecc(
    gpu: Gpu, node: Node, *, warn_per_minute: float = 100, fail_per_minute: float = 10_000
) -> Outcome:
    """An uncorrectable error kills the job it hits, and a flood of corrected ones stalls it."""
    shown = offered(vitals(gpu, node.facts).errors, "ECC errors")

    def blocks(facts: Facts) -> dict[str, Reading[ErrorCounts]]:
        counts = need(vitals(gpu, facts).errors) or {}
        return {block: counts[block] for block in counts if block != XGMI_BLOCK}

    remedy = "Reboot and test under load; if the errors come back, have the GPU replaced."
    outcome = judge_errors(node, blocks, remedy, warn_per_minute, fail_per_minute)
    if vendor_of(gpu).memory_block not in shown and outcome.status is Status.PASS:
        raise NotApplicableError("the host counts this GPU's memory errors")
    return outcome


@check("gpu.retired_pages", each_gpu, reads="ras/gpu_vram_bad_pages; NVML's remapped rows")
def retired_pages(gpu: Gpu, node: Node, *, warn_count: float = 128) -> Outcome:
    """Bad memory that could not be taken out of use will be handed to a job again."""
    pages = offered(vitals(gpu, node.facts).bad_pages, "retired pages")
    old_driver_remedy = vendor_of(gpu).unretired_pages_remedy
    if pages.failed and old_driver_remedy and not (pages.retired or pages.pending):
        seen = f"all {pages.failed} bad pages are marked as not retired, expected retired"
        return warn(seen, old_driver_remedy)
    if pages.failed:
        return fail(
            f"{pages.failed} bad pages could not be retired, expected 0",
            "Reboot; if they are still not retired, have the GPU replaced.",
        )
    if pages.pending:
        return warn(
            f"{pages.pending} bad pages are waiting to be retired, expected 0",
            "Reset the GPU or reboot once the node is idle.",
        )
    if pages.retired and pages.retired >= warn_count:
        return warn(
            f"{pages.retired} pages retired, expected under {warn_count:g}",
            "The memory is wearing out: plan to have the GPU replaced.",
        )
    return ok(f"{pages.retired} pages retired")


@check("gpu.vram_leak", each_gpu, reads="mem_info_vram_used and KFD's processes; NVML")
def vram_leak(gpu: Gpu, node: Node, *, idle_gib: float = 2, settle_seconds: float = 300) -> Outcome:
    """Memory that killed ranks left behind makes the next job run out of it."""
    found = vitals(gpu, node.facts)
    used, total = offered(found.vram_used, "memory use"), offered(found.vram_total, "memory use")
    partitions = len(need(node.facts.gpus).kfd.nodes_of(gpu.address)) or 1
    allowed = idle_gib * GIB + (partitions - 1) * PARTITION_BYTES

    def is_leaking(facts: Facts) -> bool:
        if (need(vitals(gpu, facts).vram_used) or 0) <= allowed:
            return False
        if _has_live_owner(gpu, facts):
            return False
        if not (vendor_of(gpu).lists_every_process or need(facts.gpu_health).sees_every_process):
            raise GapError(HIDDEN)
        return True

    seen = f"{gib(used)} of {gib(total)} in use"
    if not is_leaking(node.facts):
        return ok(seen)
    with suppress(GapError, LookupError):  # there may be no earlier reading
        if _has_live_owner(gpu, node.earlier[-1]):
            return ok(f"{seen}; its owner has only just ended")
    dead = ", ".join(str(holder.pid) for holder in _holders(gpu, node.facts)[:LISTED_PIDS])
    seen += " with no live owner" + (f" (ended: pid {dead})" if dead else "")
    expected = f"expected under {gib(allowed)}"
    remedy = "End the parent of any zombie process; failing that, reset the GPU or reboot."
    if (seconds := seconds_true(node, is_leaking)) >= settle_seconds:
        return fail(f"{seen} for {duration(seconds)}, {expected}", remedy)
    return warn(f"{seen}, {expected}", f"If a job has just ended, wait. {remedy}")


@check("gpu.processes", gpus_together, reads="KFD's or NVML's processes, and each one's cgroup")
def processes(gpus: list[Gpu], node: Node, *, ignore_mib: float = 64) -> Outcome:
    """A process that no scheduler knows of shares its GPU with whichever job comes next."""
    health = need(node.facts.gpu_health)
    listed = [health.holders[gpu.address] for gpu in gpus]
    holders = [
        (gpu, holder)
        for gpu, found in zip(gpus, listed, strict=True)
        if isinstance(found, list)
        for holder in found
        if holder.size > ignore_mib * MIB
    ]
    if strays := [(gpu, holder) for gpu, holder in holders if holder.owner is Owner.STRAY]:
        named = [f"pid {h.pid} holds {gib(h.size)} on {gpu.address}" for gpu, h in strays]
        more = f" and {len(named) - LISTED_PIDS} more" if len(named) > LISTED_PIDS else ""
        return warn(
            f"{', '.join(named[:LISTED_PIDS])}{more}, expected only running jobs and containers",
            "See whose it is with `ps -fp PID`, and have it ended.",
        )
    for found in listed:
        need(found)
    need_whole_bus(node)
    live = {holder.pid for _, holder in holders if need(holder.owner) is not Owner.DEAD}
    return ok(f"{len(live)} processes hold GPU memory, all in running jobs or containers")


def _has_live_owner(gpu: Gpu, facts: Facts) -> bool:
    return any(holder.owner is not Owner.DEAD for holder in _holders(gpu, facts))


def _holders(gpu: Gpu, facts: Facts) -> list[Holder]:
    return need(need(facts.gpu_health).holders[gpu.address])
