"""Runs a burn-in's tests as Slurm jobs in its reservation, and parses their output."""

import math
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import IO, TypeVar

from pydantic import ValidationError

from preflight.model.base_record import Record, clip
from preflight.model.fabric import FabricVerdict
from preflight.model.report import Report
from preflight.model.settings import Settings
from preflight.policy.drain_state import SchedulerNode
from preflight.scheduler.protocol import Reservations
from preflight_cli.burn_in.reservations import shared_partitions
from preflight_cli.job_environment import job_environment, preflight_command, server_variables

MAX_OUTPUT_BYTES = 32 << 20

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
            first_lines = "; ".join(_read(self.errors).splitlines()[:2])
            exit_status = f"salloc exited with code {self.process.returncode}"
            return self.last_message() or clip(first_lines, 500) or exit_status

    def last_message(self) -> str:
        """Return the last line on standard error that is ours, and not Slurm's or PyTorch's."""
        lines = re.findall(r"^preflight: (.*)", _read(self.errors), re.M)
        return clip(lines[-1], 500) if lines else ""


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

    def run_fabric_test(self, names: Sequence[str]) -> tuple[FabricVerdict | str, str]:
        """Return the verdict or why there is none, and the job's last message."""
        with self._start(names, ("fabric",), server_variables(self.settings)) as job:
            return job.result(FabricVerdict, self.deadline), job.last_message()

    @contextmanager
    def _start(
        self, names: Sequence[str], arguments: Sequence[str], extra_env: Mapping[str, str]
    ) -> Iterator[_RunningJob]:
        minutes = max(1, math.floor((self.deadline - time.monotonic()) / 60))
        nodes = [self.nodes[name] for name in names]
        partitions = shared_partitions(nodes)
        launcher = self.reservations.launcher(self.reservation, nodes, partitions, minutes)
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            process = subprocess.Popen(
                [*launcher, preflight_command(), *arguments, "--json"],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                env={**job_environment(), **extra_env},
                start_new_session=True,  # Ctrl-C must reach only us, so that we clean up in order
            )
            try:
                yield _RunningJob(process, output, errors)
            finally:
                # salloc outlives SIGTERM. If its job is revoked just as its command ends, it even
                # spins on a CPU until it gets SIGHUP.
                process.send_signal(signal.SIGHUP)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(1)


def _read(file: IO[bytes]) -> str:
    return os.pread(file.fileno(), MAX_OUTPUT_BYTES, 0).decode(errors="replace")
