"""Parses `scontrol show node`, and decides whose drain a node is under.

The hooks load this file too, as `preflight-hook-node`, so that they and the server leave the same
nodes alone. It therefore imports only the standard library, of any Python 3 that a node may have.
"""

from __future__ import annotations

import re
from typing import NamedTuple

OURS = "pf:"
HELD = "pf:held "

# Slurm keeps our reason when it downs a node that we have drained, so these count whatever the
# reason says. UNDRAIN does not end DOWN, and is refused with INVALID_REG.
_OUT_OF_SERVICE = frozenset({"DOWN", "FUTURE", "INVALID_REG", "FAIL", "FAILING"})
# `Reason=...` ends with who set it and when. Later lines are more of a reason with a line break.
_REASON = re.compile(r"^ +Reason=(.*?)(?: \[[^\[\]@]*@[^\[\]]*\])? *$", re.M)
_STATE = re.compile(r"^ +State=(\S+)", re.M)
_BOOT_TIME = re.compile(r"^ +BootTime=(\d+)\b(?!-)", re.M)
_HOST_NAME = re.compile(r"^ +NodeAddr=\S* NodeHostName=(\S+)", re.M)
_PARTITIONS = re.compile(r"^ +Partitions=(\S+)", re.M)
_NEXT_NODE = re.compile(r"^NodeName=(?=\S)", re.M)


class SlurmNode(NamedTuple):
    """A node as `scontrol show node` prints it."""

    name: str
    flags: frozenset[str]  # such as IDLE and DRAIN
    reason: str = ""
    boot_time: float | None = None
    gpus: int = 0  # that Slurm hands out
    host_name: str = ""
    partitions: frozenset[str] = frozenset()

    @property
    def state(self) -> str:
        return "+".join(sorted(self.flags))

    @property
    def is_drained(self) -> bool:
        return not self.flags.isdisjoint(("DRAIN", "DRAINED", "DRAINING"))

    @property
    def is_busy(self) -> bool:
        return not self.flags.isdisjoint(("ALLOCATED", "MIXED", "COMPLETING", "DRAINING"))

    @property
    def is_out_of_service(self) -> bool:
        """Whether Slurm will start no job on it."""
        return self.is_drained or not self.flags.isdisjoint(_OUT_OF_SERVICE)

    @property
    def is_someone_elses(self) -> bool:
        """Whether somebody has taken it out of service, or is rebooting it or powering it down."""
        if any(f in _OUT_OF_SERVICE or f.startswith("REBOOT") for f in self.flags):
            return True
        if "POWER_DOWN" in self.flags:  # which UNDRAIN would undo
            return True
        if self.is_busy and self.flags & {"POWERING_UP", "POWERED_DOWN"}:
            return True  # a drain would end the job that it is being powered up for
        return (self.is_drained or bool(self.reason)) and not self.reason.startswith(OURS)

    @property
    def description(self) -> str:
        """Why it is somebody else's, in words."""
        if self.reason and not self.reason.startswith(OURS):
            return f"Slurm has it out for '{self.reason}'"
        if "DOWN" in self.flags and "REBOOT" not in self.state:
            return "Slurm has it DOWN: once it is up, resume it with `scontrol`"
        return f"Slurm has it as {self.state}"

    def accepts(self, reason: str) -> bool:
        """Whether to drain it with this reason, which would replace the one that it has.

        A hold ends by itself, so it must not replace a fault's reason.
        """
        if self.is_someone_elses or (self.is_drained and reason == self.reason):
            return False
        return not self.is_drained or self.reason.startswith(HELD) or not reason.startswith(HELD)


def parse_nodes(shown: str) -> dict[str, SlurmNode]:
    """Parses `scontrol show node`. A node with no readable state is left out, and so left alone."""
    found = {}
    for block in _NEXT_NODE.split(shown)[1:]:
        name, state = block.split(maxsplit=1)[0], _STATE.search(block)
        if state and name not in found:
            reason, boot = _REASON.search(block), _BOOT_TIME.search(block)
            host, partitions = _HOST_NAME.search(block), _PARTITIONS.search(block)
            found[name] = SlurmNode(
                name,
                parse_flags(state[1]),
                one_line(reason[1][:1000]) if reason else "",
                boot_time=float(boot[1]) if boot else None,
                gpus=_gpus(block),
                host_name=host[1] if host else "",
                partitions=frozenset(partitions[1].split(",") if partitions else ()),
            )
    return found


def parse_flags(state: str) -> frozenset[str]:
    """Parses a state such as `IDLE+DRAIN`. Older releases mark a pending reboot with a sign."""
    return frozenset(re.findall(r"[A-Z_]+", state) + ["REBOOT"] * bool(re.search("[@^]", state)))


def one_line(text: str) -> str:
    """Replaces whatever cannot be printed with a space."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _gpus(block: str) -> int:
    """Counts the GPUs in a line such as `Gres=gpu:mi300x:8(S:0-1),shard:64`."""
    line = re.search(r"^ +Gres=(\S+)", block, re.M)
    counts = re.findall(r"(?:^|,)gpu:(?:[^:,(]+:)*(\d+)(?=[(,]|$)", line[1]) if line else []
    return sum(map(int, counts))
