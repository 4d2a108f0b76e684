"""The `Machine` interface, through which probes read files and run commands.

Its methods do not raise: a value that cannot be read is returned as a `Gap`.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

from preflight.machine.commands import CommandOutput, CommandRunner
from preflight.machine.deadlines import Watchdog
from preflight.machine.manifest import Manifest
from preflight.machine.missing_readings import Gap, Reading, parsed

T = TypeVar("T")

# The environment variables that we read. Other NCCL variables may hold users' paths.
VARIABLE_PREFIXES = ("NCCL_IB_", "NCCL_DMABUF_", "NCCL_NET_GDR_", "SLURM_JOB_ID")
NOT_RUN = Gap("unreadable", "a command's output", "only a full check run starts commands")

# A filter that keeps the part of a file that a probe needs. A snapshot stores the filtered text and
# filters it again when it is read, so the filter must be idempotent.
ExcerptFilter = Callable[[str], str]


@dataclass
class ProbeState:
    """State kept between check runs, so that a hung read or command is waited for only once."""

    watchdog: Watchdog = field(default_factory=Watchdog)
    commands: CommandRunner = field(default_factory=CommandRunner)
    # By path, when to retry a counter that could not be read, and its error.
    failed_reads: dict[str, tuple[float, Gap]] = field(default_factory=dict)


class Machine(ABC):
    """A source of files, command output and time. Paths are absolute, as seen on the node."""

    probe_state: ProbeState
    runs_commands = True
    is_lazy = False  # whether `defer` waits until a value is used
    is_recording = False  # for a snapshot, so a probe must not skip what it has read before
    own_cgroups: str | None = None  # our /proc/self/cgroup, if we check a host from a container

    @abstractmethod
    def read_bytes(self, path: str) -> Reading[bytes]:
        """Return a file's content."""

    @abstractmethod
    def list_dir(self, path: str) -> Reading[list[str]]:
        """Return the names in a folder, in natural order."""

    @abstractmethod
    def resolve(self, path: str) -> Reading[str]:
        """Return the path with all symbolic links followed. The last link may dangle."""

    @abstractmethod
    def ask(self, name: str, query: Callable[[], Reading[T]]) -> Reading[T]:
        """Return the result of a query that is not a file read. It must be plain JSON data.

        Only a live machine calls `query`. The others return the result recorded under `name`.
        """

    @abstractmethod
    def now(self) -> datetime:
        """Return the current time, or the time at which a snapshot was taken."""

    @abstractmethod
    def sequence(self) -> int:
        """Return microseconds on a clock that all processes share, monotonic within one boot."""

    @abstractmethod
    def fallback_name(self) -> str:
        """Return the name to use if the host name cannot be read."""

    @property
    def manifest(self) -> Manifest | None:
        """The manifest, if this is a snapshot."""
        return None

    def recorded_name(self) -> str | None:
        """Return the node name stored in a snapshot, which may differ from the host name."""
        return None

    def unrecorded(self) -> "Machine":
        """Return a view of this machine whose reads are left out of snapshots."""
        return self

    def defer(self, read: Callable[..., T], *args: object) -> "T | partial[Any]":
        """Return `read(*args)` for a `Lazy` field. A lazy machine reads it only if it is used."""
        return partial(read, *args) if self.is_lazy else read(*args)

    def read(self, path: str, parse: Callable[[str], T]) -> Reading[T]:
        """Read a text file and parse it. Content that `parse` rejects becomes a gap."""
        data = self.read_bytes(path)
        if isinstance(data, Gap):
            return data
        return parsed(data.decode(errors="replace").strip(), parse, path)

    def text(self, path: str) -> Reading[str]:
        """Read a file that holds one line of printable text."""
        return self.read(path, _parse_line)

    def number(self, path: str) -> Reading[int]:
        """Read a file that holds a decimal integer, or a hexadecimal one that starts with `0x`."""
        return self.read(path, _parse_integer)

    def link_name(self, path: str) -> Reading[str]:
        """Return the base name of a link's target, which is how sysfs names a device's driver."""
        target = self.resolve(path)
        return target if isinstance(target, Gap) else target.rpartition("/")[2]

    def excerpt(self, path: str, keep: ExcerptFilter) -> Reading[str]:
        """Return only what `keep` selects of a file that may also hold users' data or secrets."""
        data = self.read_bytes(path)
        if isinstance(data, Gap):
            return data
        try:
            return keep(data.decode(errors="replace"))
        except (ValueError, LookupError):
            return Gap("unreadable", path, "unexpected content")

    def pids_named(self, name: str) -> Reading[list[int]]:
        """Return the ids of the processes with this command name."""
        entries = self.list_dir("/proc")
        if isinstance(entries, Gap):
            return entries
        comm = f"{name}\n".encode()
        pids = (int(entry) for entry in entries if entry.isdecimal())
        return [pid for pid in pids if self.read_bytes(f"/proc/{pid}/comm") in (comm, comm[:-1])]

    def run(self, name: str, command: Sequence[str], timeout: float) -> Reading[CommandOutput]:
        """Run a command and return its output, even if it fails or hangs, or a gap."""
        if not self.runs_commands:
            return NOT_RUN

        def query() -> Reading[dict[str, Any]]:
            output = self.unrecorded().execute(name, command, timeout)
            return output if isinstance(output, Gap) else asdict(output)

        return self.ask_and_parse(name, query, lambda fields: CommandOutput(**fields))

    def execute(self, name: str, command: Sequence[str], timeout: float) -> Reading[CommandOutput]:
        """Start a command on the live node. Call it only from a query that is given to `ask`."""
        return self.probe_state.commands.run(name, command, timeout)

    def ask_and_parse(
        self, name: str, query: Callable[[], Reading[Any]], parse: Callable[[Any], T]
    ) -> Reading[T]:
        """Run a query as `ask` does, and parse the result, since a recorded one may be damaged."""
        return parsed(self.ask(name, query), parse, name)

    def variables(self) -> Reading[dict[str, str]]:
        """Return this process's NCCL network variables and Slurm job id."""

        def query() -> dict[str, str]:
            return {key: os.environ[key] for key in os.environ if key.startswith(VARIABLE_PREFIXES)}

        return self.ask_and_parse("variables", query, _parse_variables)


def _parse_variables(answer: Any) -> dict[str, str]:
    return {key: value.strip() for key, value in answer.items()}


def _parse_line(text: str) -> str:
    if not text or not text.isprintable() or "\ufffd" in text:
        raise ValueError(text)
    return text


def _parse_integer(text: str) -> int:
    if len(text) > 20:  # the kernel has no number wider than 64 bits
        raise ValueError(text)
    return int(text, 16 if text.startswith("0x") else 10)
