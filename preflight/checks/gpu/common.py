"""What the checks of GPUs and their links share."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from preflight.checks.base import Node, NotApplicableError, Outcome, fail, ok, warn
from preflight.checks.facts import Facts
from preflight.checks.gpu.readings import ErrorCounts, Gpu, Offered, Vitals
from preflight.checks.gpu.vendor import Interconnect
from preflight.checks.gpu.vendors import vendor_of
from preflight.checks.scopes import each_gpu
from preflight.checks.trends import growth
from preflight.machine.readings import Reading, known, need
from preflight.model.report import WHOLE_NODE
from preflight.model.units import GIB, duration

T = TypeVar("T")

BUSY_PCT = 20


def gpus_together(node: Node) -> dict[str, list[Gpu]]:
    """One finding for the node, if it has GPUs."""
    return {WHOLE_NODE: list(each_gpu(node).values())}


def gpus_with(links: Interconnect, otherwise: str) -> Callable[[Node], dict[str, Gpu]]:
    """Returns the scope of the GPUs whose vendor joins them by this kind of link."""

    def scope(node: Node) -> dict[str, Gpu]:
        gpus = {a: gpu for a, gpu in each_gpu(node).items() if vendor_of(gpu).interconnect == links}
        if not gpus:
            raise NotApplicableError(otherwise)
        return gpus

    return scope


def vitals(gpu: Gpu, facts: Facts) -> Vitals:
    return need(need(facts.gpu_health).vitals[gpu.address])


def offered(reading: Offered[T], what: str) -> T:
    value = need(reading)
    if value is None:
        raise NotApplicableError(f"this GPU or its driver does not report {what}")
    return value


def among_like(gpu: Gpu, node: Node, look: Callable[[Vitals], Offered[T]]) -> list[T]:
    """What could be read of each GPU of the same model, this one included."""
    health = need(node.facts.gpu_health)
    like = (g for g in need(node.facts.gpus).devices if g.model == gpu.model)
    each = (known(health.vitals[g.address]) for g in like)
    return [value for found in each if found and (value := known(look(found))) is not None]


def is_busy(gpu: Gpu, node: Node) -> bool:
    return (known(vitals(gpu, node.facts).busy_pct) or 0) > BUSY_PCT


def in_guest(gpu: Gpu, node: Node) -> bool:
    """A virtual machine may be given any part of a board, with or without its links."""
    return gpu.is_virtual or node.facts.is_virtual


def link_fault(gpu: Gpu, node: Node, seen: str, remedy: str, boot_seconds: float) -> Outcome:
    """Links take minutes to train after a boot, and drop during a reset."""
    uptime = known(node.facts.uptime)
    if uptime is not None and uptime < boot_seconds:
        return warn(f"{seen}, {duration(uptime)} after boot", "Wait for the links to train.")
    if vitals(gpu, node.facts).in_reset:
        return warn(f"{seen}, during a reset", "Wait for the links to train.")
    return fail(seen, remedy)


def judge_errors(
    node: Node,
    blocks: Callable[[Facts], Mapping[str, Reading[ErrorCounts]]],
    remedy: str,
    warn_per_minute: float,
    fail_per_minute: float,
) -> Outcome:
    """A block that cannot be read does not hide another's errors."""
    now = blocks(node.facts)
    readable = {name: counts for name, counts in now.items() if isinstance(counts, ErrorCounts)}
    if fatal := {name: c.uncorrectable for name, c in readable.items() if c.uncorrectable}:
        where = ", ".join(f"{count} in {name}" for name, count in fatal.items())
        return fail(f"uncorrectable errors: {where}, expected 0", remedy, sum(fatal.values()))

    def total(kind: str) -> Callable[[Facts], int]:
        return lambda facts: sum(getattr(need(blocks(facts)[name]), kind) for name in readable)

    corrected = growth(node, total("correctable"))
    seen = f"{corrected.count} corrected errors {corrected.span}"
    too_many = f"{seen}, {corrected.per_minute:.0f} a minute, expected under {warn_per_minute:g}"
    if corrected.count and corrected.per_minute >= fail_per_minute:
        # It latches because the flood stops with the load, and the part is no better for that.
        return fail(too_many, remedy, f"corrected {total('correctable')(node.facts)}")
    if corrected.count and corrected.per_minute >= warn_per_minute:
        return warn(too_many, remedy)
    if (deferred := growth(node, total("deferred"))).count:
        return warn(f"{deferred.count} deferred errors {deferred.span}, expected 0", remedy)
    for counts in now.values():
        need(counts)
    return ok(f"no uncorrectable error in {', '.join(now)}; {seen}")


def gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"
