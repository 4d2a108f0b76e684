"""Finds the node's GPUs, has each vendor read their health, and finds whose processes use them."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cache, partial

from preflight.checks.gpu.kfd_probe import probe_kfd
from preflight.checks.gpu.readings import Gpu, Gpus, Vitals
from preflight.checks.gpu.vendor import GpuVendor, VramByProcess
from preflight.checks.gpu.vendors import VENDORS, get_vendors
from preflight.checks.pcie.probe import PciBus, PciFunction, read_driver_name, read_numa_node
from preflight.checks.rdma.software_probe import GpuDirect
from preflight.machine import Machine
from preflight.machine.deadlines import Probe
from preflight.machine.missing_readings import Gap, Reading, is_absent, known, need

WORKER_MARKER = "# preflight worker"  # ends the benchmark worker's command line
_CGROUP_MANAGERS = r"slurm|pbs_jobs|/lsf/|htcondor|kubepods|docker|libpod|containerd|crio|lxc"
# From inside a cgroup namespace, a pod's path may lack the "kubepods" at its top.
_POD = r"/pod[0-9a-f-]{32}"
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
PORTABLE_CHASSIS = {8, 9, 10, 14, 30, 31, 32}  # SMBIOS chassis types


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


@dataclass(frozen=True)
class GpuHealth:
    """The readings and processes of all GPUs, each by PCI address."""

    vitals: dict[str, Reading[Vitals]] = field(default_factory=dict)
    holders: dict[str, Reading[list[VramHolder]]] = field(default_factory=dict)
    xgmi_peers: dict[str, Reading[frozenset[str]]] = field(default_factory=dict)
    hung_libraries: dict[str, float] = field(default_factory=dict)  # seconds, by library
    sees_every_process: bool = False  # read only if a vendor's list of processes may be partial


def probe_gpus(machine: Machine, bus: PciBus) -> Gpus:
    """Return the GPUs that some vendor recognises, in the order of their addresses."""
    kfd = probe_kfd(machine)
    # A laptop's second graphics chip has the same PCI class as a data-centre GPU.
    is_portable = machine.number("/sys/class/dmi/id/chassis_type") in PORTABLE_CHASSIS
    gpus = [
        _read_gpu(machine, function, read_driver_name(machine, function))
        for function in bus.functions.values()
        if _is_gpu(function) and not is_portable
    ]
    if isinstance(bus.gap, Gap):
        # Part of the bus is unreadable, so add the GPUs that only the driver lists.
        for vendor in VENDORS.values():
            missing = vendor.missing_from_bus(Gpus(gpus, kfd))
            gpus += [_read_gpu(machine, function, vendor.driver) for function in missing]
    return Gpus(sorted(gpus, key=lambda gpu: gpu.address), kfd)


def find_vendors_on_bus(bus: PciBus) -> list[GpuVendor]:
    """Return the vendors that have a GPU on the bus."""
    ids = {function.vendor for function in bus.functions.values() if _is_gpu(function)}
    return [VENDORS[pci_id] for pci_id in sorted(ids)]


def probe_gpu_health(machine: Machine, gpus: Gpus) -> GpuHealth:
    """Read every GPU's sensors and counters, and then the processes that use it."""
    if not gpus.devices:
        return GpuHealth()
    vendors = get_vendors(gpus.devices)
    probes = [Probe("the GPUs' health", partial(v.read_health, machine, gpus)) for v in vendors]
    machine.probe_state.watchdog.run(*probes)
    results = [need(probe.result) for probe in probes]
    health = GpuHealth()
    for result in results:
        health.vitals.update(result.vitals)
        health.xgmi_peers.update(result.xgmi_peers)
        health.hung_libraries.update(result.hung_libraries)

    def read_holders() -> dict[str, Reading[list[VramHolder]]]:
        vram = {address: pids for r in results for address, pids in r.list_processes().items()}
        return _find_holders(machine, vram)

    # If a library has hung, wait less, so that the hang is reported before our own deadline.
    seconds = 2 if health.hung_libraries else 8
    holders = Probe("the processes that use the GPUs", read_holders, seconds=seconds)
    machine.probe_state.watchdog.run(holders)
    found = holders.result
    health.holders.update(dict.fromkeys(health.vitals, found) if isinstance(found, Gap) else found)
    may_hide_processes = not all(vendor.lists_every_process for vendor in vendors)
    return replace(health, sees_every_process=may_hide_processes and sees_every_process(machine))


def probe_gpu_direct(machine: Machine) -> dict[int, GpuDirect]:
    """Return the ways in which a NIC can reach GPU memory, by the PCI id of the GPUs' vendor."""
    by_vendor = {pci_id: vendor.read_gpu_direct(machine) for pci_id, vendor in VENDORS.items()}
    return {pci_id: support for pci_id, support in by_vendor.items() if support}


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


def _is_gpu(function: PciFunction) -> bool:
    return function.vendor in VENDORS and VENDORS[function.vendor].is_gpu(function)


def _read_gpu(machine: Machine, function: PciFunction, driver: Reading[str]) -> Gpu:
    return Gpu(
        address=function.address,
        vendor=function.vendor,
        device_id=function.device,
        driver=driver,
        numa_node=machine.defer(read_numa_node, machine, function.address),
        compute_partition=machine.read(f"{function.path}/current_compute_partition", _parse_mode),
    )


def _parse_mode(text: str) -> str:
    """Parse a partition mode such as SPX. The driver's UNKNOWN is rejected."""
    return str(re.findall(r"\A[SDTQC]PX\Z", text)[0])


def _find_holders(machine: Machine, vram: VramByProcess) -> dict[str, Reading[list[VramHolder]]]:
    """Find each process's owner. A snapshot keeps only its kind, as the rest is users' data."""
    list_steps = cache(partial(list_slurm_steps, machine))
    find_owner_and_job = cache(partial(_find_owner_and_job, machine, list_steps))

    def list_holders(sizes: Reading[dict[int, int]]) -> Reading[list[VramHolder]]:
        if isinstance(sizes, Gap):
            return sizes
        return [VramHolder(pid, size, *find_owner_and_job(pid)) for pid, size in sizes.items()]

    return {address: list_holders(sizes) for address, sizes in vram.items()}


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
    keep = partial(_keep_cgroup_manager, has_job_ended, machine.unrecorded().own_cgroups)
    cgroup = machine.excerpt(f"/proc/{pid}/cgroup", keep)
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


def _keep_cgroup_manager(has_job_ended: bool, own_cgroups: str | None, cgroups: str) -> str:
    """Reduce a cgroup's path to the name of its manager. The rest holds user and job ids.

    The agent's own pod is no job, just as its systemd unit is none.
    """
    if not re.match(r"\d+:[^:]*:/", cgroups):
        raise ValueError(cgroups)
    if has_job_ended or cgroups == own_cgroups:
        return _UNMANAGED
    return _UNMANAGED + _first_match(_CGROUP_MANAGERS, re.sub(_POD, "/kubepods", cgroups))


def _first_match(pattern: str, text: str) -> str:
    return match[0] if (match := re.search(pattern, text)) else ""
