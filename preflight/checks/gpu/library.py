"""Runs library_child.py, which queries a vendor's library, and turns its output into readings."""

import json
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from preflight.checks.gpu.readings import Offered
from preflight.machine import Machine, Output
from preflight.machine.readings import Gap, Reading, parsed

T = TypeVar("T")

PATIENCE_SECONDS = 10.0  # for one call; amdsmi waits 5 s on a stale lock and then recovers
DEADLINE_SECONDS = 16.0

# Run by its path, the child would find our probes ahead of the standard library.
_RUN = "import runpy,sys;runpy.run_path(sys.argv.pop(1),run_name='__main__')"
_CHILD = os.path.join(os.path.dirname(__file__), "library_child.py")


@dataclass(frozen=True)
class Library:
    """A vendor's management library."""

    name: str  # also of its output in a snapshot
    script: str  # the path of the file that calls it
    remedy: str  # for when it does not work


@dataclass(frozen=True)
class Answers:
    """What a library reported, by the GPU's PCI address."""

    library: Library
    gpus: dict[str, dict[str, Any]] = field(default_factory=dict)
    gap: Gap | None = None  # why GPUs are missing
    stuck_seconds: float | None = None  # it had loaded, and then one call did not return

    @property
    def stuck_libraries(self) -> dict[str, float]:
        """The seconds for which a call hung, by the library's name. Empty if none did."""
        return {self.library.name: self.stuck_seconds} if self.stuck_seconds else {}

    def value(self, address: str, key: str, parse: Callable[[Any], T]) -> Offered[T]:
        if address not in self.gpus:
            unlisted = _gap(self.library, f"it does not list {address}")
            return self.gap if isinstance(self.gap, Gap) else unlisted
        values = self.gpus[address]
        value = values.get(key, {"error": values.get("error", "it was not given")})
        if isinstance(value, dict) and "error" in value:
            return _gap(self.library, str(value["error"]))
        return None if value is None else parsed(value, parse, f"{key} from {self.library.name}")

    def if_given(self, address: str, key: str, parse: Callable[[Any], T]) -> Offered[T]:
        """Like `value`, but None where an answer for this GPU simply lacks the key."""
        is_lacking = address in self.gpus and self.gpus[address].keys().isdisjoint({key, "error"})
        return None if is_lacking else self.value(address, key, parse)


def ask_library(machine: Machine, library: Library, addresses: Sequence[str]) -> Answers:
    # -B, or root would leave bytecode in the site's ROCm.
    command = [sys.executable, "-B", "-c", _RUN, _CHILD, library.script, str(PATIENCE_SECONDS)]
    output = machine.run(library.name, [*command, *addresses], DEADLINE_SECONDS)
    answers: Reading[Answers] = parsed(output, lambda given: _answers(library, given), library.name)
    return Answers(library, gap=answers) if isinstance(answers, Gap) else answers


def _answers(library: Library, output: Output) -> Answers:
    lines = [json.loads(line) for line in output.stdout.splitlines()]
    gpus = {line["gpu"]: dict(line["values"]) for line in lines if "gpu" in line}
    if stuck := [amount(line["stuck"]) for line in lines if "stuck" in line]:
        gap = Gap("hung", library.name, f"within {stuck[0]:g} s", "See gpu.responsive.")
        return Answers(library, gpus, gap, stuck[0])
    if errors := [str(line["error"]) for line in lines if "error" in line]:
        return Answers(library, gpus, _gap(library, errors[0]))
    if output.hung:
        return Answers(library, gpus, _gap(library, "it was too slow to start or to finish"))
    if output.code:
        return Answers(library, gpus, _gap(library, f"it crashed with exit code {output.code}"))
    return Answers(library, gpus)


def _gap(library: Library, why: str) -> Gap:
    return Gap("unreadable", library.name, why, library.remedy)


def amount(value: Any) -> float:
    if not 0 <= value < 2**63:
        raise ValueError(value)
    return float(value)


def count(value: Any) -> int:
    return int(amount(value))


def shares(value: Any) -> dict[str, float]:
    return {reason: amount(share) for reason, share in value.items()}


def link_states(value: Any) -> str:
    if value.strip("UDX?"):
        raise ValueError(value)
    return str(value)
