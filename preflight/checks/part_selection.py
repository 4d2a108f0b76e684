"""Selects the parts that a check runs on, and skips it where the node has no such thing.

The selectors are scopes, the second argument of `@check`, that several areas share.
"""

from collections.abc import Callable
from typing import TypeVar

from preflight.checks.base import Node, Scope, SkipError
from preflight.checks.facts import Facts
from preflight.checks.gpu.readings import Gpu, OptionalReading
from preflight.checks.gpu.vendor import Interconnect
from preflight.checks.gpu.vendors import get_vendor
from preflight.machine.base import NOT_RUN
from preflight.machine.missing_readings import GapError, Reading, need, optional
from preflight.model.report import WHOLE_NODE

T = TypeVar("T")


def whole_node(read: Callable[[Facts], Reading[T]]) -> Scope[T]:
    """Return a scope that runs a check once for the node, on what `read` takes from its facts."""
    return lambda node: {WHOLE_NODE: need(read(node.facts))}


def whole_gpu_node(read: Callable[[Facts], Reading[T]]) -> Scope[T]:
    """Return a scope that runs a check once for a node with GPUs, and skips it on any other."""

    def scope(node: Node) -> dict[str, T]:
        if not need(node.facts.gpus).devices:
            raise SkipError("applies only to GPU nodes")
        return {WHOLE_NODE: need(read(node.facts))}

    return scope


def each_gpu(node: Node) -> dict[str, Gpu]:
    """Select each GPU, by its PCI address."""
    gpus = need(node.facts.gpus).devices
    if not gpus:
        raise no_device_error(node, "no GPU accelerator found")
    return {gpu.address: gpu for gpu in gpus}


def all_gpus(node: Node) -> dict[str, list[Gpu]]:
    """Select all GPUs together, for one finding about the node."""
    return {WHOLE_NODE: list(each_gpu(node).values())}


def each_gpu_with(interconnect: Interconnect, skip_reason: str) -> Scope[Gpu]:
    """Return a scope of the GPUs whose vendor connects them by this kind of link."""

    def scope(node: Node) -> dict[str, Gpu]:
        gpus = [g for g in each_gpu(node).values() if get_vendor(g).interconnect == interconnect]
        if not gpus:
            raise SkipError(skip_reason)
        return {gpu.address: gpu for gpu in gpus}

    return scope


def need_full_bus_scan(facts: Facts) -> None:
    """Raise GapError if a PCI device could not be identified, as it may be one of those checked."""
    optional(facts.bus.gap)  # a machine may have no PCI bus


def need_commands(node: Node) -> None:
    """Raise GapError if no command was run, since one may show a fault that no file does."""
    if not node.facts.ran_commands:
        raise GapError(NOT_RUN)


def no_device_error(node: Node, reason: str) -> SkipError:
    """Return the error that skips a check. Raise GapError if an unread device may be the one."""
    need_full_bus_scan(node.facts)
    return SkipError(reason)


def need_supported(reading: OptionalReading[T], what: str) -> T:
    """Return the reading as `need` does, but skip the check if this GPU does not report it."""
    if (value := need(reading)) is None:
        raise SkipError(f"this GPU or its driver does not report {what}")
    return value
