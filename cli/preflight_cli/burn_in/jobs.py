"""Runs a burn-in's tests as Slurm jobs in its reservation, and parses their output."""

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

from preflight.fabric.startup import TORCH_VARIABLES
from preflight.machine.commands import environment_without_secrets
from preflight.model.base_record import Record, clip
from preflight.model.fabric import FabricVerdict
from preflight.model.report import Report
from preflight.model.settings import Settings
from preflight.policy.drain_state import SchedulerNode
from preflight.scheduler.protocol import Reservations
from preflight_agent.hooks.admission import LOOPBACK
from preflight_cli.burn_in.reservations import shared_partitions

MAX_OUTPUT_BYTES = 32 << 20
# These are not passed on: they describe this machine, and would be wrong on a node.
LOCAL_VARIABLES = (
    *TORCH_VARIABLES,
    *(f"PREFLIGHT_{key}" for key in ("CA", "CONFIG", "NODE", "SERVER", "STATE_DIR")),
)

RecordT = TypeVar("RecordT", bound=Record)


@dataclass(frozen=True)
class _RunningJob:
    """A launched job, with the files that collect its output."""

    process: "subprocess.Popen[bytes]"
    output: IO[bytes]
    errors: IO[bytes]

    def result(self, model: type[RecordT], deadline: float) -> RecordT | str:
        """Wait for the job, and return its parsed JSON, or else why there is none."""
        try:
            self.process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            return "the time limit was reached; raise --minutes"
        output = _read(self.output)
        try:  # a site's TaskProlog may print first
            return model.model_validate_json(output[output.find("{\n") :])
        except ValidationError:
            errors = self.error_lines("preflight: ")[-1:] or self.error_lines("")[:2]
            exit_status = f"salloc exited with code {self.process.returncode}"
            return clip("; ".join(errors or [exit_status]), 500)

    def error_lines(self, prefix: str) -> list[str]:
        """Return the lines of standard error that start with `prefix`."""
        lines = _read(self.errors).splitlines()
        return [line.removeprefix("preflight: ") for line in lines if line.startswith(prefix)]


@dataclass(frozen=True)
class JobLauncher:
    """Starts `preflight` commands on reserved nodes."""

    reservations: Reservations
    reservation: str
    nodes: Mapping[str, SchedulerNode]
    deadline: float
    settings: Settings

    def run_benchmarks(self, names: Sequence[str]) -> Iterator[tuple[str, Report | str]]:
        """Yield each node's benchmark report, or why there is none.

        Each node has its own job, so that one that dies takes no other's results with it.
        """
        with ExitStack() as stack:
            jobs = {}
            for name in names:
                arguments = ("bench", "--level", "sustained", "--node", name)
                jobs[name] = stack.enter_context(self._start([name], arguments, {}))
            for name, job in jobs.items():
                yield name, job.result(Report, self.deadline)

    def run_fabric_test(self, names: Sequence[str]) -> tuple[FabricVerdict | str, str | None]:
        """Return the verdict or why there is none, and any error in storing the run."""
        token, server = self.settings.token, self.settings.server
        extra_env = {"PREFLIGHT_TOKEN": token.get_secret_value()} if token else {}
        # A node cannot reach this machine's loopback, and has the address in its own settings.
        if urlsplit(server).hostname not in LOOPBACK:
            extra_env["PREFLIGHT_SERVER"] = server
            if self.settings.ca:
                extra_env["PREFLIGHT_CA"] = str(self.settings.ca.absolute())
        with self._start(names, ("fabric",), extra_env) as job:
            verdict = job.result(FabricVerdict, self.deadline)
            if isinstance(verdict, str) or job.error_lines("preflight: stored as run"):
                return verdict, None
            errors = job.error_lines("preflight: the run was not stored")
            return verdict, clip(errors[0], 500) if errors else "the run was not stored"

    @contextmanager
    def _start(
        self, names: Sequence[str], arguments: Sequence[str], extra_env: Mapping[str, str]
    ) -> Iterator[_RunningJob]:
        minutes = max(1, math.floor((self.deadline - time.monotonic()) / 60))
        nodes = [self.nodes[name] for name in names]
        partitions = shared_partitions(nodes)
        launcher = self.reservations.launcher(self.reservation, nodes, partitions, minutes)
        env = {k: v for k, v in environment_without_secrets().items() if k not in LOCAL_VARIABLES}
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            process = subprocess.Popen(
                [*launcher, _preflight_command(), *arguments, "--json"],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                env={**env, **extra_env},
                start_new_session=True,  # Ctrl-C must reach only us, so that we clean up in order
            )
            try:
                yield _RunningJob(process, output, errors)
            finally:
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.1)


def _preflight_command() -> str:
    """Return the path of `preflight` on the nodes, which is usually the same as here."""
    program = sys.argv[0]
    own_path = os.path.abspath(program) if os.path.basename(program) == "preflight" else None
    return os.environ.get("PREFLIGHT_COMMAND") or own_path or "preflight"


def _read(file: IO[bytes]) -> str:
    return os.pread(file.fileno(), MAX_OUTPUT_BYTES, 0).decode(errors="replace")
