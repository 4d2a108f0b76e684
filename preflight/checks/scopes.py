"""Which parts a check applies to, for the scopes that several areas share."""

from collections.abc import Callable
from typing import TypeVar

from preflight.checks.base import Node, NotApplicableError, Scope
from preflight.checks.facts import Facts
from preflight.checks.gpu.readings import Gpu
from preflight.machine.readings import Gap, GapError, Reading, need
from preflight.model.report import WHOLE_NODE

T = TypeVar("T")


def whole(subject: Callable[[Facts], Reading[T]]) -> Scope[T]:
    """One finding for the node."""
    return lambda node: {WHOLE_NODE: need(subject(node.facts))}


def tuning(subject: Callable[[Facts], Reading[T]]) -> Scope[T]:
    """Like `whole`, for advice that makes sense only on a GPU node."""

    def scope(node: Node) -> dict[str, T]:
        if not need(node.facts.gpus).devices:
            raise NotApplicableError("cluster tuning advice, and this machine has no GPU")
        return {WHOLE_NODE: need(subject(node.facts))}

    return scope


def each_gpu(node: Node) -> dict[str, Gpu]:
    gpus = need(node.facts.gpus).devices
    if not gpus:
        raise nothing_on_bus(node, "no GPU accelerator found")
    return {gpu.address: gpu for gpu in gpus}


def need_whole_bus(node: Node) -> None:
    """For a finding about all devices: one that could not be identified may be among them."""
    gap = node.facts.bus.gap
    if isinstance(gap, Gap) and gap.kind != "absent":
        raise GapError(gap)


def nothing_on_bus(node: Node, reason: str) -> Exception:
    """Finding no device is `skip` only if the bus could be searched, or there is no bus."""
    need_whole_bus(node)
    return NotApplicableError(reason)
