"""Queries a GPU vendor's library (amdsmi or NVML) in a child process, and parses its output."""

import json
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from preflight.checks.gpu.readings import OptionalReading
from preflight.machine import CommandOutput, Machine
from preflight.machine.missing_readings import Gap, Reading, parsed

T = TypeVar("T")

CALL_TIMEOUT_SECONDS = 10.0  # amdsmi waits 5 s on a stale lock and then recovers
TOTAL_TIMEOUT_SECONDS = 16.0

# Running the child by its path would put this folder on sys.path, ahead of the standard library.
_BOOTSTRAP = "import runpy,sys;runpy.run_path(sys.argv.pop(1),run_name='__main__')"
_CHILD_SCRIPT = os.path.join(os.path.dirname(__file__), "vendor_library_child.py")


@dataclass(frozen=True)
class Library:
    """A vendor's management library."""

    name: str  # also names its output in a snapshot
    script: str  # the path of the file that calls it
    remedy: str  # shown when the library does not work

    def query(self, machine: Machine, addresses: Sequence[str]) -> "LibraryOutput":
        """Query the library about these GPUs. A crash or a hang becomes a gap in the result."""
        # Without -B, root would leave bytecode in the site's ROCm.
        child = [sys.executable, "-B", "-c", _BOOTSTRAP, _CHILD_SCRIPT]
        command = [*child, self.script, str(CALL_TIMEOUT_SECONDS), *addresses]
        output = machine.run(self.name, command, TOTAL_TIMEOUT_SECONDS)
        result: Reading[LibraryOutput] = parsed(output, partial(_parse_output, self), self.name)
        return LibraryOutput(self, gap=result) if isinstance(result, Gap) else result

    def unreadable(self, why: str) -> Gap:
        """Return the gap for something that the library failed to report."""
        return Gap("unreadable", self.name, why, self.remedy)


@dataclass(frozen=True)
class LibraryOutput:
    """What a library reported, by the GPU's PCI address."""

    library: Library
    gpus: dict[str, dict[str, Any]] = field(default_factory=dict)
    gap: Gap | None = None  # why GPUs are missing
    hung_seconds: float | None = None  # set if the library loaded, and then a call did not return

    @property
    def hung_libraries(self) -> dict[str, float]:
        """The seconds for which a call hung, by the library's name. Empty if none did."""
        return {self.library.name: self.hung_seconds} if self.hung_seconds else {}

    def value(self, address: str, key: str, parse: Callable[[Any], T]) -> OptionalReading[T]:
        """Return one of a GPU's values, parsed. It is None if the GPU does not support it."""
        if address not in self.gpus:
            unlisted = self.library.unreadable(f"it does not list {address}")
            return self.gap if isinstance(self.gap, Gap) else unlisted
        values = self.gpus[address]
        value = values.get(key, {"error": values.get("error", "it gave no such value")})
        if isinstance(value, dict) and "error" in value:
            return self.library.unreadable(str(value["error"]))
        return None if value is None else parsed(value, parse, f"{key} from {self.library.name}")

    def optional(self, address: str, key: str, parse: Callable[[Any], T]) -> OptionalReading[T]:
        """Like `value`, but return None if the GPU's values omit the key without an error."""
        is_omitted = address in self.gpus and self.gpus[address].keys().isdisjoint({key, "error"})
        return None if is_omitted else self.value(address, key, parse)

    def slowdowns(self, address: str) -> OptionalReading[dict[str, float]]:
        """Return the percentage of time for each throttle reason."""
        return self.value(address, "slowdowns", _parse_percentages)

    def links(self, address: str) -> OptionalReading[str]:
        """Return one letter for the state of each link, as in `Vitals.links`."""
        return self.value(address, "links", _parse_link_states)


def parse_number(value: Any) -> float:
    """Return the value as a float. Reject one that is negative or implausibly large."""
    if not 0 <= value < 2**63:
        raise ValueError(value)
    return float(value)


def parse_count(value: Any) -> int:
    """Return the value as an int. Reject one that is negative or implausibly large."""
    return int(parse_number(value))


def _parse_percentages(value: Any) -> dict[str, float]:
    return {reason: parse_number(pct) for reason, pct in value.items()}


def _parse_link_states(value: Any) -> str:
    if value.strip("UDX?"):
        raise ValueError(value)
    return str(value)


def _parse_output(library: Library, output: CommandOutput) -> LibraryOutput:
    lines = [json.loads(line) for line in output.stdout.splitlines()]
    gpus = {line["gpu"]: dict(line["values"]) for line in lines if "gpu" in line}
    if hangs := [parse_number(line["stuck"]) for line in lines if "stuck" in line]:
        gap = Gap("hung", library.name, f"within {hangs[0]:g} s", "See the gpu.responsive check.")
        return LibraryOutput(library, gpus, gap, hangs[0])
    if errors := [str(line["error"]) for line in lines if "error" in line]:
        why = errors[0]
    elif output.hung:
        why = "it was too slow to start or to finish"
    elif output.code:
        why = f"it crashed with exit code {output.code}"
    else:
        return LibraryOutput(library, gpus)
    return LibraryOutput(library, gpus, library.unreadable(why))
