"""Who holds each GPU's memory. Of a process, a snapshot keeps only its pid and its kind."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cache, partial

from preflight.machine import Machine
from preflight.machine.readings import Gap, Reading, is_absent, known

WORKER_MARK = "# preflight worker"  # ends the benchmark worker's command line
_MANAGED = r"slurm|pbs_jobs|/lsf/|htcondor|kubepods|docker|libpod|containerd|crio|lxc"
# Slurm names a job's cgroup by its id or, in newer releases under cgroup v2, by its SLUID.
_SLURM_JOB = r"slurm.*?/(?:job_(\d+)|(s[0-9A-Z]{13}))(?:/|$)"
_ENDED = "State: Z\nThreads: 1"
HIDDEN = Gap(
    "unreadable",
    "the processes that use the GPUs",
    "they are outside this PID namespace",
    "Run preflight on the host, or give its container the host's PID namespace.",
)


class Owner(Enum):
    JOB = "a job or container"
    OURS = "our benchmark"
    STRAY = "no running job or container"
    DEAD = "a process that has ended"


@dataclass(frozen=True)
class Holder:
    pid: int
    size: int
    owner: Reading[Owner]
    job: str = field(default="", compare=False)  # the Slurm job in whose cgroup it is, if any


@dataclass(frozen=True)
class Step:
    """A step of a Slurm job, which runs here for as long as its slurmstepd does."""

    job: str
    name: str  # a number, `batch` or `extern`
    cgroup: str  # the job's id or SLUID, as in the path of its cgroup


def probe_holders(
    machine: Machine, held: Mapping[str, Reading[dict[int, int]]]
) -> dict[str, Reading[list[Holder]]]:
    """Finds the owner of each process, given the bytes that each pid holds on each GPU."""
    steps = cache(partial(slurm_steps, machine))
    owner = cache(partial(_owner_and_job, machine, steps))
    return {
        address: sizes
        if isinstance(sizes, Gap)
        else [Holder(pid, size, *owner(pid)) for pid, size in sizes.items()]
        for address, sizes in held.items()
    }


def sees_every_process(machine: Machine) -> bool:
    """Kernel threads show only in the host's PID namespace, where the first is always pid 2."""
    return machine.excerpt("/proc/2/comm", lambda name: _first("^kthreadd$", name)) == "kthreadd"


def slurm_steps(machine: Machine) -> list[Step] | None:
    """The job steps that are running here, or None if we cannot see every process."""
    private = machine.unrecorded()
    pids = known(private.pids_named("slurmstepd")) if sees_every_process(private) else None
    if pids is None:
        return None
    steps = []
    for pid in pids:
        command = known(private.read(f"/proc/{pid}/cmdline", str)) or ""
        title, cgroup = re.match(r"slurmstepd: \[(\w+)\.?(\w*)", command), _job_cgroup(private, pid)
        if title or cgroup:
            steps.append(Step(title[1], title[2], cgroup) if title else Step(cgroup, "", cgroup))
    return steps


def _owner_and_job(
    machine: Machine, steps: Callable[[], list[Step] | None], pid: int
) -> tuple[Reading[Owner], str]:
    """A process that has outlived its job stays in the job's cgroup, but is a stray."""
    cgroup = _job_cgroup(machine.unrecorded(), pid)
    if not cgroup or (running := steps()) is None:
        return _owner(machine, pid, has_job_ended=False), cgroup
    job = next((step.job for step in running if cgroup in (step.job, step.cgroup)), None)
    return _owner(machine, pid, has_job_ended=job is None), job or cgroup


def _job_cgroup(machine: Machine, pid: int) -> str:
    match = re.search(_SLURM_JOB, known(machine.read(f"/proc/{pid}/cgroup", str)) or "", re.M)
    return (match[1] or match[2]) if match else ""


def _owner(machine: Machine, pid: int, has_job_ended: bool) -> Reading[Owner]:
    if is_absent(machine.resolve(f"/proc/{pid}")):
        return Owner.DEAD if sees_every_process(machine) else HIDDEN
    if machine.excerpt(f"/proc/{pid}/status", _only_if_ended) == _ENDED:
        return Owner.DEAD
    cgroup = machine.excerpt(f"/proc/{pid}/cgroup", partial(_manager, has_job_ended))
    if isinstance(cgroup, Gap):
        return Owner.DEAD if is_absent(machine.resolve(f"/proc/{pid}")) else cgroup
    if cgroup != "0::/":
        return Owner.JOB
    command = machine.excerpt(f"/proc/{pid}/cmdline", lambda text: _first(WORKER_MARK, text))
    return Owner.OURS if command == WORKER_MARK else Owner.STRAY


def _only_if_ended(status: str) -> str:
    """With more threads, only the first has ended. A live one's state changes all the time."""
    fields = " ".join(re.findall(r"^(?:State:\s+\w|Threads:\s+\d+)", status, re.M))
    return _ENDED if fields.split() == _ENDED.split() else ""


def _manager(has_job_ended: bool, cgroups: str) -> str:
    """A cgroup's path holds user and job ids, so only the word that names its manager is kept."""
    if not re.match(r"\d+:[^:]*:/", cgroups):
        raise ValueError(cgroups)
    return "0::/" if has_job_ended else f"0::/{_first(_MANAGED, cgroups)}"


def _first(pattern: str, text: str) -> str:
    return match[0] if (match := re.search(pattern, text)) else ""
