"""What counts as one fault in a node's record. Times are by the wall clock."""

from collections.abc import Mapping, Sequence
from typing import Literal

from preflight.model.problems import Problem
from preflight.model.report import WHOLE_NODE

SAME_FAULT_SECONDS = 600  # one that is back this soon never went away
WIDESPREAD_NODES, WIDESPREAD_SHARE = 5, 0.1

# Why a recorded fault is not held against its node.
Excuse = Literal["silenced", "widespread"]


def is_faulty(was_faulty: bool, causes: Sequence[Problem]) -> bool:
    """One fault lasts for as long as any check fails, however many take part."""
    kinds = {cause.drain for cause in causes}
    if was_faulty:  # a reboot's grace mends nothing
        return "fault" in kinds or "boot" in kinds
    # On a node that an operator has taken out, somebody may be pulling cables.
    return "fault" in kinds and "operator" not in kinds


def is_widespread(nodes: int, fleet: int) -> bool:
    """Whether one check, failing on that many nodes at once, points to a cause outside them."""
    return nodes >= max(WIDESPREAD_NODES, WIDESPREAD_SHARE * fleet)


def serial_at_fault(failing: Sequence[Problem], serials: Mapping[str, str]) -> str | None:
    """None unless the checks agree on one part: what fails several at once is the node's."""
    named = {fault.component for fault in failing} - {WHOLE_NODE}
    # A NIC's second port is `mlx5_0:2`.
    found = {serials.get(name) or serials.get(name.rpartition(":")[0]) for name in named}
    return found.pop() if len(found) == 1 else None
