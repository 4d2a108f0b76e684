"""Decides what counts as one fault in a node's history, and which part is to blame for it."""

from collections.abc import Mapping, Sequence
from typing import Literal

from preflight.model.problems import Problem
from preflight.model.report import WHOLE_NODE

SAME_FAULT_SECONDS = 600  # a fault that is back this soon counts as the same one
WIDESPREAD_NODES = 5
WIDESPREAD_SHARE = 0.1  # of the fleet

# Why a recorded fault does not count against its node.
Exemption = Literal["silenced", "widespread"]


def is_faulty(was_faulty: bool, causes: Sequence[Problem]) -> bool:
    """Return whether a node has a fault now. One fault lasts for as long as any check fails."""
    kinds = {cause.drain for cause in causes}
    if was_faulty:  # a failure within `boot_grace` continues the fault
        return "fault" in kinds or "boot" in kinds
    # On a node that an operator has taken out, somebody may be pulling cables.
    return "fault" in kinds and "operator" not in kinds


def is_widespread(nodes: int, fleet: int) -> bool:
    """Return whether one check fails on so many nodes at once that the cause is outside them."""
    return nodes >= max(WIDESPREAD_NODES, WIDESPREAD_SHARE * fleet)


def serial_at_fault(failing: Sequence[Problem], serials: Mapping[str, str]) -> str | None:
    """Return the serial of the one part that failed. A fault of several parts is the node's."""
    components = {fault.component for fault in failing} - {WHOLE_NODE}
    # A NIC's second port is `mlx5_0:2`.
    suspects = {serials.get(name) or serials.get(name.rpartition(":")[0]) for name in components}
    return suspects.pop() if len(suspects) == 1 else None
