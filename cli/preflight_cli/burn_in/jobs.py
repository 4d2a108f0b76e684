"""Runs the tests as Slurm jobs in the reservation, and reads what they print."""

import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import IO, TypeVar
from urllib.parse import urlsplit

from pydantic import ValidationError

from preflight.fabric.rank_info import TORCH_VARIABLES
from preflight.machine.commands import without_secrets
from preflight.model.fabric import Verdict
from preflight.model.report import Record, Report, clip
from preflight.model.settings import Settings
from preflight.policy.scheduler_node import SchedulerNode
from preflight.scheduler.protocol import Reservations
from preflight_cli.burn_in.choice import shared_partitions

MAX_OUTPUT_BYTES = 32 << 20
# These describe this machine, and would be wrong on a node.
KEPT_BACK = (
    *TORCH_VARIABLES,
    *(f"PREFLIGHT_{key}" for key in ("CA", "CONFIG", "NODE", "SERVER", "STATE_DIR")),
)

Answer = TypeVar("Answer", bound=Record)


@dataclass(frozen=True)
class Started:
    process: "subprocess.Popen[bytes]"
    output: IO[bytes]
    errors: IO[bytes]

    def answer(self, shape: type[Answer], deadline: float) -> Answer | str:
        """Its JSON, or why there is none."""
        try:
            self.process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            return "the time was up; raise --minutes"
        printed = _read(self.output)
        try:  # a site's TaskProlog may print first
            return shape.model_validate_json(printed[printed.find("{\n") :])
        except ValidationError:
            ours = self.complaints("preflight: ")[-1:]
            said = ours or self.complaints("")[:2] or [f"salloc exited {self.process.returncode}"]
            return clip("; ".join(said), 500)

    def complaints(self, start: str) -> list[str]:
        lines = _read(self.errors).splitlines()
        return [line.removeprefix("preflight: ") for line in lines if line.startswith(start)]


@dataclass(frozen=True)
class Jobs:
    reservations: Reservations
    reservation: str
    nodes: Mapping[str, SchedulerNode]
    deadline: float
    settings: Settings

    def bench(self, names: Sequence[str]) -> Iterator[tuple[str, Report | str]]:
        """A job for each node, so that one that dies takes no other's results with it."""
        with ExitStack() as stack:
            started = {
                name: stack.enter_context(
                    self._start([name], ("bench", "--level", "sustained", "--node", name), {})
                )
                for name in names
            }
            for name, job in started.items():
                yield name, job.answer(Report, self.deadline)

    def fabric(self, names: Sequence[str]) -> tuple[Verdict | str, str | None]:
        """The verdict, and why the server did not get the run, if it did not."""
        token, server = self.settings.token, self.settings.server
        extra = {"PREFLIGHT_TOKEN": token.get_secret_value()} if token else {}
        # A node cannot reach this machine's loopback, and has the address in its own settings.
        if urlsplit(server).hostname not in ("127.0.0.1", "localhost", "::1"):
            extra["PREFLIGHT_SERVER"] = server
            if self.settings.ca:
                extra["PREFLIGHT_CA"] = str(self.settings.ca.absolute())
        with self._start(names, ("fabric",), extra) as job:
            verdict = job.answer(Verdict, self.deadline)
            if isinstance(verdict, str) or job.complaints("preflight: stored as run"):
                return verdict, None
            why = job.complaints("preflight: the run was not stored") or ["the run was not stored"]
            return verdict, clip(why[0], 500)

    @contextmanager
    def _start(
        self, names: Sequence[str], arguments: Sequence[str], extra: Mapping[str, str]
    ) -> Iterator[Started]:
        command = [*self._launcher(names), _preflight(), *arguments, "--json"]
        kept = {name: value for name, value in without_secrets().items() if name not in KEPT_BACK}
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                env={**kept, **extra},
                start_new_session=True,  # Ctrl-C is for us, and we end the jobs in order
            )
            try:
                yield Started(process, output, errors)
            finally:
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.1)

    def _launcher(self, names: Sequence[str]) -> list[str]:
        minutes = max(1, math.floor((self.deadline - time.monotonic()) / 60))
        nodes = [self.nodes[name] for name in names]
        return self.reservations.launcher(
            self.reservation, nodes, shared_partitions(nodes), minutes
        )


def _preflight() -> str:
    """The command on the nodes, which usually have it where this machine does."""
    own = os.path.abspath(sys.argv[0]) if os.path.basename(sys.argv[0]) == "preflight" else None
    return os.environ.get("PREFLIGHT_COMMAND") or own or "preflight"


def _read(file: IO[bytes]) -> str:
    return os.pread(file.fileno(), MAX_OUTPUT_BYTES, 0).decode(errors="replace")
