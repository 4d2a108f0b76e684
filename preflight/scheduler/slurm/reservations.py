"""Implements `Reservations` for Slurm, with `scontrol`, `salloc` and `srun`."""

import os
import pwd
import re
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

from preflight.model import hostlist
from preflight.policy.drain_state import SchedulerNode
from preflight.scheduler.protocol import Reservation, SchedulerError
from preflight.scheduler.slurm.scontrol import Scontrol

START_SECONDS = 120
CANCEL_SECONDS = 120
_RESERVATION = re.compile(
    r"^ReservationName=(.+?) StartTime=(\d+) EndTime=(\d+) .*?\sNodes=(\S*)", re.M | re.S
)


@dataclass(frozen=True)
class SlurmReservations:
    """Creates Slurm reservations, and starts and cancels the jobs in them."""

    scontrol: Scontrol

    def check_can_launch(self) -> None:
        if os.environ.get("SLURM_JOB_ID"):
            raise SchedulerError(
                "this command starts its own jobs, so run it outside any Slurm job"
            )
        for command in ("salloc", "srun", "squeue", "scancel"):
            self.scontrol.find_command(command)

    def by_name(self) -> dict[str, Reservation]:
        output = self.scontrol.run("show", "reservation")
        found = {
            name: Reservation(name, float(start), float(end), _parse_node_list(nodes))
            for name, start, end, nodes in _RESERVATION.findall(output)
        }
        # Overlooking a reservation could let a job onto a node that is being tested.
        if len(found) != len(re.findall("^ReservationName=", output, re.M)):
            raise SchedulerError("cannot parse the output of `scontrol show reservation`")
        return found

    def create(self, name: str, nodes: Collection[str], minutes: int | None) -> None:
        # MAINT lets it overlap others, never swaps a drained node for another, and stops the
        # agents' own benchmarks. Slurm refuses if a job is running on any of the nodes.
        self.scontrol.run(
            *("create", "reservation", f"ReservationName={name}", "StartTime=now", "Flags=MAINT"),
            f"Duration={minutes or 'UNLIMITED'}",
            f"Users={pwd.getpwuid(os.geteuid()).pw_name}",
            f"Nodes={hostlist.fold(nodes)}",
        )

    def set_nodes(self, name: str, nodes: Collection[str]) -> None:
        self.scontrol.run("update", f"ReservationName={name}", f"Nodes={hostlist.fold(nodes)}")

    def delete(self, name: str) -> None:
        if name in self.by_name():
            self.scontrol.run("delete", f"ReservationName={name}")

    def cancel_jobs(self, name: str) -> None:
        squeue, scancel = map(self.scontrol.sibling, ("squeue", "scancel"))
        options = "--all", "--noheader", "--format=%A", f"--reservation={name}"
        deadline = time.monotonic() + CANCEL_SECONDS
        while jobs := squeue.run(*options).split():
            if time.monotonic() > deadline:
                raise SchedulerError(f"job {jobs[0]} did not end within {CANCEL_SECONDS} s")
            with suppress(SchedulerError):  # it may have ended meanwhile
                scancel.run("--quiet", *jobs)
            time.sleep(0.5)

    def launcher(
        self, name: str, nodes: Sequence[SchedulerNode], partitions: Collection[str], minutes: int
    ) -> list[str]:
        # By itself, `srun --exclusive` gives its task one CPU. And though an exclusive job has
        # every GPU, its steps get only those that it asked for.
        salloc, srun = map(self.scontrol.find_command, ("salloc", "srun"))
        gpus = min(node.gpus for node in nodes)
        return [
            *(salloc, "--job-name=preflight-burn-in", f"--reservation={name}"),
            *(f"--nodelist={hostlist.fold(node.name for node in nodes)}", f"--nodes={len(nodes)}"),
            f"--partition={os.environ.get('SALLOC_PARTITION') or ','.join(sorted(partitions))}",
            *(f"--time={minutes}", f"--immediate={START_SECONDS}", "--no-kill", "--quiet"),
            *("--exclusive", "--mem=0", *([f"--gres=gpu:{gpus}"] if gpus else [])),
            *(srun, "--ntasks-per-node=1", "--cpu-bind=none", "--chdir=/", "--export=ALL"),
            "--propagate=NONE",  # this shell's limit on locked memory may be too low for RDMA
            # A node that dies must not end the step: the others go on, and name it.
            *("--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--quiet"),
        ]


def _parse_node_list(nodes: str) -> frozenset[str]:
    return frozenset(() if nodes in ("", "(null)") else hostlist.expand(nodes))
