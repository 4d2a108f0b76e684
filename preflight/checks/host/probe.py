"""The host: memory, processors, kernel settings, limits and the clock."""

import ctypes
import math
import re
from collections.abc import Collection
from dataclasses import dataclass

from preflight.machine import Machine
from preflight.machine.readings import Gap, Reading, is_absent, known

CPUS = "/sys/devices/system/cpu"
EDAC = "/sys/devices/system/edac/mc"
HOSTS_ROOT = "Uid: 0\n"
# The rest of the command line may hold a provisioning secret.
HARDWARE_FLAGS = ("pci=", "iommu", "intel_iommu=", "amd_iommu=")


@dataclass(frozen=True)
class MemoryController:
    corrected: Reading[int]
    uncorrected: Reading[int]


@dataclass(frozen=True)
class Limit:
    """In bytes. Unlimited is infinity."""

    soft: float
    hard: float


@dataclass(frozen=True)
class Host:
    uptime: Reading[float]
    memory_bytes: Reading[int]
    available_bytes: Reading[int]
    memory_controllers: Reading[dict[str, MemoryController]]
    huge_pages: Reading[str]
    cpu_model: Reading[str]
    is_virtual: bool
    cpus_online: Reading[list[int]]
    governors: dict[int, Reading[str]]
    boot_flags: Reading[list[str]]
    iommus: Reading[list[str]]
    slurmd_memlock: Reading[Limit | None]  # None if no slurmd runs
    job_memlock: Reading[Limit | None]  # None unless we are inside a Slurm job
    clock_error: Reading[float]  # the kernel's bound on it, in seconds


def probe_host(machine: Machine, expected_flags: Collection[str] = ()) -> Host:
    online = machine.read(f"{CPUS}/online", _some_cpus)
    # Every CPU's entry repeats the first, and reading the file wakes them all; so, once.
    first_cpu = machine.excerpt("/proc/cpuinfo", _first_cpu)
    return Host(
        uptime=machine.read("/proc/uptime", lambda text: _finite(text.split()[0])),
        memory_bytes=machine.read("/proc/meminfo", total_memory),
        available_bytes=machine.read("/proc/meminfo", lambda t: _bytes_of("MemAvailable", t)),
        memory_controllers=_memory_controllers(machine),
        huge_pages=machine.read("/sys/kernel/mm/transparent_hugepage/enabled", _selected),
        cpu_model=first_cpu if isinstance(first_cpu, Gap) else _field(first_cpu),
        is_virtual=" hypervisor" in (known(first_cpu) or ""),
        cpus_online=online,
        governors={
            cpu: machine.text(f"{CPUS}/cpu{cpu}/cpufreq/scaling_governor")
            for cpu in known(online) or []
        },
        boot_flags=_boot_flags(machine, expected_flags),
        iommus=machine.list_dir("/sys/class/iommu"),
        slurmd_memlock=_slurmd_memlock(machine),
        job_memlock=machine.read("/proc/self/limits", _memlock)
        if "SLURM_JOB_ID" in (known(machine.variables()) or {})
        else None,
        clock_error=machine.ask_for("clock error", _clock_error, _finite),
    )


def total_memory(meminfo: str) -> int:
    return _bytes_of("MemTotal", meminfo)


def cpu_numbers(cpu_list: str) -> list[int]:
    """Expands a kernel CPU list such as `0-15,88-103`."""
    if not re.fullmatch(r"(\d{1,4}(-\d{1,4})?(,|$))*", cpu_list):
        raise ValueError(cpu_list)
    spans = [span.split("-") for span in cpu_list.split(",") if span]
    return [cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)]


def _some_cpus(cpu_list: str) -> list[int]:
    if not (cpus := cpu_numbers(cpu_list)):
        raise ValueError("a running machine has a CPU")
    return cpus


def _bytes_of(field: str, meminfo: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d{{1,15}}) kB", meminfo)[0]) * 1024


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)) or number < 0:
        raise ValueError(text)
    return number


def _selected(choices: str) -> str:
    """`always [madvise] never` gives `madvise`."""
    selected: str = re.findall(r"\[(\w+)\]", choices)[0]
    return selected


def _first_cpu(cpuinfo: str) -> str:
    model = re.findall(r"^(?:model name|cpu|CPU part)\s*: .+", cpuinfo[:20_000], re.M)[0]
    flags = re.search(r"^flags\s*:.*", cpuinfo, re.M)
    return f"{model}\n{flags[0] if flags else ''}\n"


def _field(line: str) -> str:
    return line.partition("\n")[0].partition(": ")[2]


def _memory_controllers(machine: Machine) -> Reading[dict[str, MemoryController]]:
    names = machine.list_dir(EDAC)
    if isinstance(names, Gap):
        return names
    return {
        name: MemoryController(
            machine.number(f"{EDAC}/{name}/ce_count"), machine.number(f"{EDAC}/{name}/ue_count")
        )
        for name in names
        if re.fullmatch(r"mc\d+", name)
    }


def _boot_flags(machine: Machine, expected: Collection[str]) -> Reading[list[str]]:
    def keep(cmdline: str) -> str:
        if not cmdline.strip() or not cmdline.strip().isprintable():
            raise ValueError(cmdline)
        words = (w for w in cmdline.split() if w.startswith(HARDWARE_FLAGS) or w in expected)
        return " ".join([*words, "..."])

    kept = machine.excerpt("/proc/cmdline", keep)
    if isinstance(kept, Gap):
        return kept
    return [flag for word in kept.split()[:-1] for flag in single_flags(word)]


def single_flags(word: str) -> list[str]:
    """`pci=realloc=off,bfsort` is two flags."""
    if word.startswith("pci="):
        return [f"pci={option}" for option in word.removeprefix("pci=").split(",")]
    return [word]


def _slurmd_memlock(machine: Machine) -> Reading[Limit | None]:
    pids = machine.pids_named("slurmd")
    if isinstance(pids, Gap):
        return pids
    for pid in pids:
        # Anybody can give a process that name, or run a Slurm of their own in a container.
        owner = machine.excerpt(f"/proc/{pid}/status", _only_if_the_hosts_root)
        if is_absent(owner) or owner == HOSTS_ROOT:
            return machine.read(f"/proc/{pid}/limits", _memlock)
        if isinstance(owner, Gap):
            return owner
    return None


def _only_if_the_hosts_root(status: str) -> str:
    is_nested = re.search(r"^NSpid:\s+\d+[ \t]+\d", status, re.M)
    is_root = re.findall(r"^Uid:\s+(\w+)", status, re.M)[0] == "0"
    return HOSTS_ROOT if is_root and not is_nested else "Uid: other\n"


def _memlock(limits: str) -> Limit:
    words = re.findall(r"^Max locked memory +(\S+) +(\S+) +bytes", limits, re.M)[0]
    return Limit(*(math.inf if word == "unlimited" else int(word) for word in words))


def _clock_error() -> Reading[float]:
    """Asks the kernel, which knows whichever daemon keeps the time. Zeroed modes only read."""
    timex = (ctypes.c_long * 64)()  # struct timex begins: modes, offset, freq, maxerror
    if ctypes.CDLL(None).adjtimex(timex) < 0:
        return Gap("unreadable", "the clock's state", "adjtimex was refused")
    return float(timex[3]) / 1e6
