"""Parses `scontrol show node`, and decides whose drain a node is under.

The hooks load this file too, as `preflight-hook-node`, so that they and the server leave the same
nodes alone. It therefore imports only the standard library, of any Python 3 that a node may have.
"""

from __future__ import annotations

import re
from typing import NamedTuple

# A drain reason that starts with the first prefix is Preflight's. With the second, it is temporary.
REASON_PREFIX = "pf:"
TEMPORARY_PREFIX = "pf:held "

# Slurm keeps our reason when it sets a drained node DOWN, so these count whatever the reason
# says. UNDRAIN does not end DOWN, and is refused with INVALID_REG.
_OUT_OF_SERVICE = frozenset({"DOWN", "FUTURE", "INVALID_REG", "FAIL", "FAILING"})
# `Reason=...` ends with who set it and when. Of a reason with line breaks, only the first line
# is read.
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
    gpus: int = 0  # how many Slurm can allocate
    host_name: str = ""
    partitions: frozenset[str] = frozenset()

    @property
    def state(self) -> str:
        """The flags as Slurm writes them, such as `DRAIN+IDLE`."""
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
        """Whether someone else has taken it out of service, or is rebooting or powering it off."""
        if any(flag in _OUT_OF_SERVICE or flag.startswith("REBOOT") for flag in self.flags):
            return True
        if "POWER_DOWN" in self.flags:  # which UNDRAIN would undo
            return True
        if self.is_busy and self.flags & {"POWERING_UP", "POWERED_DOWN"}:
            return True  # a drain would end the job that it is being powered up for
        # A reason alone means nothing: Slurm 24.11 keeps it after a resume, until the next job.
        return self.is_drained and not self.reason.startswith(REASON_PREFIX)

    @property
    def description(self) -> str:
        """What someone else has done with it, in words."""
        if self.reason and not self.reason.startswith(REASON_PREFIX):
            return f"someone else took it out of service in Slurm, for '{self.reason}'"
        if "DOWN" in self.flags and "REBOOT" not in self.state:
            return "it is DOWN in Slurm: once it is up, resume it with `scontrol`"
        return f"its state in Slurm is {self.state}"

    def accepts(self, reason: str) -> bool:
        """Return whether to drain it with this reason, which would replace the one that it has.

        A temporary drain ends by itself, so its reason must not replace a fault's.
        """
        if self.is_someone_elses or (self.is_drained and reason == self.reason):
            return False
        return (
            not self.is_drained
            or self.reason.startswith(TEMPORARY_PREFIX)
            or not reason.startswith(TEMPORARY_PREFIX)
        )


def parse_nodes(output: str) -> dict[str, SlurmNode]:
    """Parse `scontrol show node`. A node with no readable state is left out, and so left alone."""
    nodes = {}
    for block in _NEXT_NODE.split(output)[1:]:
        name, state = block.split(maxsplit=1)[0], _STATE.search(block)
        if state and name not in nodes:
            reason, boot = _REASON.search(block), _BOOT_TIME.search(block)
            host, partitions = _HOST_NAME.search(block), _PARTITIONS.search(block)
            nodes[name] = SlurmNode(
                name,
                parse_flags(state[1]),
                one_line(reason[1][:1000]) if reason else "",
                boot_time=float(boot[1]) if boot else None,
                gpus=_count_gpus(block),
                host_name=host[1] if host else "",
                partitions=frozenset(partitions[1].split(",") if partitions else ()),
            )
    return nodes


def parse_flags(state: str) -> frozenset[str]:
    """Parse a state such as `IDLE+DRAIN`. Older releases mark a pending reboot with @ or ^."""
    flags = frozenset(re.findall(r"[A-Z_]+", state))
    return flags | {"REBOOT"} if "@" in state or "^" in state else flags


def one_line(text: str) -> str:
    """Replace each character that cannot be printed with a space."""
    return "".join(character if character.isprintable() else " " for character in text)


def _count_gpus(block: str) -> int:
    """Count the GPUs in a line such as `Gres=gpu:mi300x:8(S:0-1),shard:64`."""
    line = re.search(r"^ +Gres=(\S+)", block, re.M)
    counts = re.findall(r"(?:^|,)gpu:(?:[^:,(]+:)*(\d+)(?=[(,]|$)", line[1]) if line else []
    return sum(map(int, counts))
