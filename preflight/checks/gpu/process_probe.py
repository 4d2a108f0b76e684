"""Finds out whether each process that holds GPU memory belongs to a running job.

A snapshot keeps only a process's pid and its kind of owner. The rest is users' data.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cache, partial

from preflight.machine import Machine
from preflight.machine.readings import Gap, Reading, is_absent, known

WORKER_MARKER = "# preflight worker"  # ends the benchmark worker's command line
_CGROUP_MANAGERS = r"slurm|pbs_jobs|/lsf/|htcondor|kubepods|docker|libpod|containerd|crio|lxc"
# Slurm names a job's cgroup by its id or, in newer releases under cgroup v2, by its SLUID.
_SLURM_JOB = r"slurm.*?/(?:job_(\d+)|(s[0-9A-Z]{13}))(?:/|$)"
_UNMANAGED = "0::/"  # what is kept of a cgroup that no scheduler or container runtime manages
_ZOMBIE_STATUS = "State: Z\nThreads: 1"
PROCESSES_HIDDEN = Gap(
    "unreadable",
    "the processes that use the GPUs",
    "they are outside this PID namespace",
    "Run preflight on the host, or give its container the host's PID namespace.",
)


class ProcessOwner(Enum):
    """What a process that holds GPU memory belongs to."""

    JOB = "a job or container"
    OURS = "our benchmark"
    STRAY = "no running job or container"
    DEAD = "a process that has ended"


@dataclass(frozen=True)
class VramHolder:
    """A process that holds memory on one GPU."""

    pid: int
    size: int  # in bytes
    owner: Reading[ProcessOwner]
    job: str = field(default="", compare=False)  # the Slurm job in whose cgroup it is, if any


@dataclass(frozen=True)
class SlurmStep:
    """A step of a Slurm job, which runs here for as long as its slurmstepd does."""

    job: str
    name: str  # a number, `batch` or `extern`
    cgroup: str  # the job's id or SLUID, as in the path of its cgroup


def probe_holders(
    machine: Machine, vram: Mapping[str, Reading[dict[int, int]]]
) -> dict[str, Reading[list[VramHolder]]]:
    """Find the owner of each process, given the bytes that each pid holds on each GPU."""
    list_steps = cache(partial(list_slurm_steps, machine))
    find_owner_and_job = cache(partial(_find_owner_and_job, machine, list_steps))

    def list_holders(sizes: Reading[dict[int, int]]) -> Reading[list[VramHolder]]:
        if isinstance(sizes, Gap):
            return sizes
        return [VramHolder(pid, size, *find_owner_and_job(pid)) for pid, size in sizes.items()]

    return {address: list_holders(sizes) for address, sizes in vram.items()}


def sees_every_process(machine: Machine) -> bool:
    """Return whether we are in the host's PID namespace. Only there is pid 2 `kthreadd`."""
    return machine.excerpt("/proc/2/comm", partial(_first_match, "^kthreadd$")) == "kthreadd"


def list_slurm_steps(machine: Machine) -> list[SlurmStep] | None:
    """Return the Slurm job steps that are running here, or None if some processes are hidden."""
    unrecorded = machine.unrecorded()
    pids = known(unrecorded.pids_named("slurmstepd")) if sees_every_process(unrecorded) else None
    if pids is None:
        return None
    steps = []
    for pid in pids:
        command = known(unrecorded.read(f"/proc/{pid}/cmdline", str)) or ""
        cgroup = _read_job_cgroup(unrecorded, pid)
        if title := re.match(r"slurmstepd: \[(\w+)\.?(\w*)", command):
            steps.append(SlurmStep(job=title[1], name=title[2], cgroup=cgroup))
        elif cgroup:
            steps.append(SlurmStep(job=cgroup, name="", cgroup=cgroup))
    return steps


def _find_owner_and_job(
    machine: Machine, list_steps: Callable[[], list[SlurmStep] | None], pid: int
) -> tuple[Reading[ProcessOwner], str]:
    """Return a process's owner, and its Slurm job if it is in a job's cgroup.

    A process that has outlived its job stays in the job's cgroup, but is a stray.
    """
    cgroup = _read_job_cgroup(machine.unrecorded(), pid)
    if not cgroup or (steps := list_steps()) is None:
        return _find_owner(machine, pid, has_job_ended=False), cgroup
    job = next((step.job for step in steps if cgroup in (step.job, step.cgroup)), None)
    return _find_owner(machine, pid, has_job_ended=job is None), job or cgroup


def _read_job_cgroup(machine: Machine, pid: int) -> str:
    """Return the Slurm job's id or SLUID in a process's cgroup path, or "" if there is none."""
    match = re.search(_SLURM_JOB, known(machine.read(f"/proc/{pid}/cgroup", str)) or "", re.M)
    return (match[1] or match[2]) if match else ""


def _find_owner(machine: Machine, pid: int, has_job_ended: bool) -> Reading[ProcessOwner]:
    if is_absent(machine.resolve(f"/proc/{pid}")):
        return ProcessOwner.DEAD if sees_every_process(machine) else PROCESSES_HIDDEN
    if machine.excerpt(f"/proc/{pid}/status", _keep_zombie_status) == _ZOMBIE_STATUS:
        return ProcessOwner.DEAD
    cgroup = machine.excerpt(f"/proc/{pid}/cgroup", partial(_keep_cgroup_manager, has_job_ended))
    if isinstance(cgroup, Gap):
        return ProcessOwner.DEAD if is_absent(machine.resolve(f"/proc/{pid}")) else cgroup
    if cgroup != _UNMANAGED:
        return ProcessOwner.JOB
    command = machine.excerpt(f"/proc/{pid}/cmdline", partial(_first_match, WORKER_MARKER))
    return ProcessOwner.OURS if command == WORKER_MARKER else ProcessOwner.STRAY


def _keep_zombie_status(status: str) -> str:
    """Reduce a process's status to whether it has exited.

    A zombie with more threads is still running: only its first thread has ended. A running
    process's state is not kept, as it changes all the time.
    """
    fields = " ".join(re.findall(r"^(?:State:\s+\w|Threads:\s+\d+)", status, re.M))
    return _ZOMBIE_STATUS if fields.split() == _ZOMBIE_STATUS.split() else ""


def _keep_cgroup_manager(has_job_ended: bool, cgroups: str) -> str:
    """Reduce a cgroup's path to the name of its manager. The rest holds user and job ids."""
    if not re.match(r"\d+:[^:]*:/", cgroups):
        raise ValueError(cgroups)
    return _UNMANAGED if has_job_ended else _UNMANAGED + _first_match(_CGROUP_MANAGERS, cgroups)


def _first_match(pattern: str, text: str) -> str:
    return match[0] if (match := re.search(pattern, text)) else ""
