"""Looks up a GPU's readings in a node's facts, for the checks of GPUs and their links."""

from collections.abc import Callable
from typing import TypeVar

from preflight.checks.base import Node, NotApplicableError
from preflight.checks.facts import Facts
from preflight.checks.gpu.readings import Gpu, OptionalReading, Vitals
from preflight.machine.readings import known, need

T = TypeVar("T")


def need_vitals(gpu: Gpu, facts: Facts) -> Vitals:
    """Return the GPU's sensors and counters, or raise GapError if they could not be read."""
    return need(need(facts.gpu_health).vitals[gpu.address])


def need_supported(reading: OptionalReading[T], what: str) -> T:
    """Return the reading as `need` does, but skip the check if this GPU does not report it."""
    value = need(reading)
    if value is None:
        raise NotApplicableError(f"this GPU or its driver does not report {what}")
    return value


def same_model_readings(
    gpu: Gpu, node: Node, read: Callable[[Vitals], OptionalReading[T]]
) -> list[T]:
    """Return one reading from each GPU of this model that has it, this GPU included."""
    health = need(node.facts.gpu_health)
    values = []
    for other in need(node.facts.gpus).devices:
        vitals = known(health.vitals[other.address]) if other.model == gpu.model else None
        if vitals and (value := known(read(vitals))) is not None:
            values.append(value)
    return values


def is_in_vm(gpu: Gpu, node: Node) -> bool:
    """Return whether the GPU is in a virtual machine.

    A virtual machine may be given any part of a board, with or without its links.
    """
    return gpu.is_virtual or node.facts.is_virtual
