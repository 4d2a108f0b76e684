"""What every kind of machine offers. Nothing here raises: what cannot be had is a `Gap`."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from datetime import datetime
from typing import Any, TypeVar

from preflight.machine.commands import Commands, Output
from preflight.machine.deadlines import Watch
from preflight.machine.read_log import Trail
from preflight.machine.readings import Gap, Reading, parsed

T = TypeVar("T")

# Not all of NCCL_*: some hold users' paths.
VARIABLES = ("NCCL_IB_", "NCCL_DMABUF_", "NCCL_NET_GDR_", "SLURM_JOB_ID")
ENVIRONMENT = "variables"  # the question whose answer they are

# Picks out of a text the part that a probe needs. A snapshot holds only that part, so applying
# it twice must change nothing.
Excerpt = Callable[[str], str]


@dataclass
class Memory:
    """What is kept from one pass to the next, so that a hang is waited for only once."""

    watch: Watch = field(default_factory=Watch)
    commands: Commands = field(default_factory=Commands)
    answers: dict[str, Any] = field(default_factory=dict)


class Machine(ABC):
    """Paths are absolute, as the node itself would spell them."""

    memory: Memory
    trail: Trail | None = None

    @abstractmethod
    def read_bytes(self, path: str) -> Reading[bytes]: ...

    @abstractmethod
    def list_dir(self, path: str) -> Reading[list[str]]:
        """Names in natural order."""

    @abstractmethod
    def resolve(self, path: str) -> Reading[str]:
        """Where a path leads once links are followed. The last link may dangle."""

    @abstractmethod
    def ask(self, name: str, question: Callable[[], Reading[T]]) -> Reading[T]:
        """Anything that is not a file. The answer must be plain JSON data.

        Only a live machine calls `question`; any other gives the answer recorded under `name`.
        """

    @abstractmethod
    def now(self) -> datetime: ...

    @abstractmethod
    def sequence(self) -> int:
        """Microseconds on a clock that only runs forward within one boot, whoever asks."""

    @abstractmethod
    def fallback_name(self) -> str:
        """What to call a machine that does not give its host name."""

    def recorded_name(self) -> str | None:
        """The node's name when a snapshot was taken, which need not be its host name."""
        return None

    def unrecorded(self) -> "Machine":
        """This machine, for reading what a snapshot must not hold."""
        return self

    def leave_trail(self) -> None:
        """Note in `trail` all that is read from now on, if this is a machine that can change."""
        return

    def read(self, path: str, parse: Callable[[str], T]) -> Reading[T]:
        data = self.read_bytes(path)
        if isinstance(data, Gap):
            return data
        return parsed(data.decode(errors="replace").strip(), parse, path)

    def text(self, path: str) -> Reading[str]:
        """One line of printable text."""
        return self.read(path, _line)

    def number(self, path: str) -> Reading[int]:
        """A decimal integer, or a hexadecimal one written with `0x`."""
        return self.read(path, _integer)

    def link_name(self, path: str) -> Reading[str]:
        """The last part of a link's target, which is how sysfs names a device's driver."""
        target = self.resolve(path)
        return target if isinstance(target, Gap) else target.rpartition("/")[2]

    def excerpt(self, path: str, keep: Excerpt) -> Reading[str]:
        """For a file that may also hold users' data or secrets, the kernel log among them."""
        data = self.read_bytes(path)
        if trail := self.trail:
            trail.note_excerpt(path, keep)
        if isinstance(data, Gap):
            return data
        try:
            return keep(data.decode(errors="replace"))
        except (ValueError, LookupError):
            return Gap("unreadable", path, "unexpected content")

    def pids_named(self, name: str) -> Reading[list[int]]:
        entries = self.list_dir("/proc")
        if isinstance(entries, Gap):
            return entries
        comm = f"{name}\n".encode()
        pids = (int(entry) for entry in entries if entry.isdecimal())
        return [pid for pid in pids if self.read_bytes(f"/proc/{pid}/comm") in (comm, comm[:-1])]

    def run(self, name: str, command: Sequence[str], timeout: float) -> Reading[Output]:
        """A command's output, also if it fails or hangs. One that is not installed is absent."""

        def question() -> Reading[dict[str, Any]]:
            output = self.memory.commands.run(name, command, timeout)
            return output if isinstance(output, Gap) else asdict(output)

        return self.ask_for(name, question, lambda fields: Output(**fields))

    def ask_for(
        self, name: str, question: Callable[[], Reading[Any]], parse: Callable[[Any], T]
    ) -> Reading[T]:
        """`ask`, and make a typed value of the answer. A recorded one may be damaged."""
        return parsed(self.ask(name, question), parse, name)

    def variables(self) -> Reading[dict[str, str]]:
        """Ours that steer RCCL's network, or that say we are inside a Slurm job."""

        def question() -> dict[str, str]:
            return {key: value for key, value in os.environ.items() if key.startswith(VARIABLES)}

        return self.ask_for(ENVIRONMENT, question, _strings)


def _strings(answer: Any) -> dict[str, str]:
    return {key: value.strip() for key, value in answer.items()}


def _line(text: str) -> str:
    if not text or not text.isprintable() or "\ufffd" in text:
        raise ValueError(text)
    return text


def _integer(text: str) -> int:
    if len(text) > 20:  # the kernel has no number wider than 64 bits
        raise ValueError(text)
    return int(text, 16 if text.startswith("0x") else 10)
