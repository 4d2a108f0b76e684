"""Reads the host's memory, CPUs, kernel settings, limits, clock and file systems."""

import ctypes
import json
import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from preflight.machine import Machine
from preflight.machine.missing_readings import Gap, Lazy, Reading, is_absent, known, parsed

CPUS = "/sys/devices/system/cpu"
EDAC = "/sys/devices/system/edac/mc"
HUGE_PAGES = "/sys/kernel/mm/transparent_hugepage/enabled"
HOST_ROOT_STATUS = "Uid: 0\n"
# The boot flags that are always read. The rest of the command line may hold a provisioning secret.
HARDWARE_FLAGS = ("pci=", "iommu", "intel_iommu=", "amd_iommu=")
LOCAL_PATHS = ("/", "/tmp", "/dev/shm")
STAT_TIMEOUT_SECONDS = 10
EXCERPT_HEADER = "# type and read-only flag of the mounts that were asked about\n"
NOT_IN_SNAPSHOT = Gap(
    "absent", "this mount", "is not in the snapshot", "Take a new snapshot with this profile."
)


@dataclass(frozen=True)
class MemoryController:
    """The ECC error counts of one memory controller, since boot."""

    corrected: Reading[int]
    uncorrected: Reading[int]


@dataclass(frozen=True)
class Limit:
    """A process's limit on locked memory, in bytes. Unlimited is infinity."""

    soft: float
    hard: float


@dataclass(frozen=True)
class Host:
    """The readings of the host, apart from its file systems."""

    uptime: Reading[float]
    memory_bytes: Reading[int]
    available_bytes: Reading[int]
    memory_controllers: Reading[dict[str, MemoryController]]
    first_cpu: Reading[str]  # its model and flags in /proc/cpuinfo, whose entries are all alike
    cpus_online: Reading[list[int]]
    slurmd_pid: Reading[int | None]  # None if no slurmd runs
    slurmd_memlock: Reading[Limit | None]
    job_memlock: Reading[Limit | None]  # None unless we are inside a Slurm job
    huge_pages: Lazy[Reading[str]] = Lazy()
    governors: Lazy[dict[int, Reading[str]]] = Lazy()
    boot_flags: Lazy[Reading[list[str]]] = Lazy()
    iommus: Lazy[Reading[list[str]]] = Lazy()
    clock_error: Lazy[Reading[float]] = Lazy()  # the kernel's upper bound, in seconds

    @property
    def cpu_model(self) -> Reading[str]:
        return parsed(self.first_cpu, _parse_cpu_model, "/proc/cpuinfo")

    @property
    def is_virtual(self) -> bool:
        return " hypervisor" in (known(self.first_cpu) or "")


@dataclass(frozen=True)
class Space:
    """The size of a file system, and how much of it is free."""

    total_bytes: int
    free_bytes: int
    free_files: int | None  # None where the file system has no fixed number


@dataclass(frozen=True)
class Mount:
    """A mount's file system type, and whether it is read-only."""

    kind: str
    read_only: bool


@dataclass(frozen=True)
class Filesystem:
    """The file system at one path."""

    mount: Reading[Mount | None]  # None if the path is not itself a mount point
    space: Reading[Space]
    error: str | None = None  # the kernel's error, such as "Stale file handle"


def probe_host(
    machine: Machine, expected_flags: Collection[str] = (), last: Host | None = None
) -> Host:
    """Read the host. Of its boot flags, keep only the hardware's and the `expected_flags`.

    `last` saves reading /proc/cpuinfo, which wakes every CPU, and searching /proc for slurmd.
    """
    online, defer = machine.read(f"{CPUS}/online", _parse_online_cpus), machine.defer
    slurmd = _find_slurmd(machine, known(last.slurmd_pid) if last else None)
    return Host(
        uptime=machine.read("/proc/uptime", lambda text: _parse_non_negative(text.split()[0])),
        memory_bytes=machine.read("/proc/meminfo", parse_total_memory),
        available_bytes=machine.read("/proc/meminfo", partial(_parse_meminfo, "MemAvailable")),
        memory_controllers=_read_memory_controllers(machine),
        first_cpu=last.first_cpu if last else machine.excerpt("/proc/cpuinfo", _keep_first_cpu),
        cpus_online=online,
        slurmd_pid=slurmd,
        slurmd_memlock=_read_memlock(machine, slurmd) if isinstance(slurmd, int) else slurmd,
        job_memlock=_read_job_memlock(machine),
        huge_pages=defer(machine.read, HUGE_PAGES, _parse_selected),
        governors=defer(_read_governors, machine, known(online) or []),
        boot_flags=defer(_read_boot_flags, machine, expected_flags),
        iommus=defer(machine.list_dir, "/sys/class/iommu"),
        clock_error=defer(
            machine.ask_and_parse, "clock error", _read_clock_error, _parse_non_negative
        ),
    )


def parse_total_memory(meminfo: str) -> int:
    """Return MemTotal from a meminfo file, in bytes."""
    return _parse_meminfo("MemTotal", meminfo)


def parse_cpu_list(cpu_list: str) -> list[int]:
    """Expand a kernel CPU list such as `0-15,88-103`."""
    if not re.fullmatch(r"(\d{1,4}(-\d{1,4})?(,|$))*", cpu_list):
        raise ValueError(cpu_list)
    spans = [span.split("-") for span in cpu_list.split(",") if span]
    return [cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)]


def split_boot_flag(word: str) -> list[str]:
    """Split a word such as `pci=realloc=off,bfsort` into one flag for each option."""
    if word.startswith("pci="):
        return [f"pci={option}" for option in word.removeprefix("pci=").split(",")]
    return [word]


def probe_filesystems(machine: Machine, required: list[str]) -> dict[str, Reading[Filesystem]]:
    """Read the local file systems and the `required` mounts, by path."""
    paths = list(dict.fromkeys([*LOCAL_PATHS, *required]))
    results = machine.probe_state.watchdog.probe_each(paths, partial(_stat_filesystem, machine))
    # Read the mounts afterwards, because stat is what makes an automounter mount.
    mounts = _read_mounts(machine, paths)
    return {
        path: result if isinstance(result, Gap) else Filesystem(mounts[path], *result)
        for path, result in results.items()
    }


def _parse_online_cpus(cpu_list: str) -> list[int]:
    if not (cpus := parse_cpu_list(cpu_list)):
        raise ValueError("a running machine has a CPU")
    return cpus


def _parse_meminfo(field: str, meminfo: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d{{1,15}}) kB", meminfo)[0]) * 1024


def _parse_non_negative(text: str) -> float:
    if not math.isfinite(number := float(text)) or number < 0:
        raise ValueError(text)
    return number


def _parse_selected(choices: str) -> str:
    """Return the choice in brackets, as in `always [madvise] never`."""
    return str(re.findall(r"\[(\w+)\]", choices)[0])


def _keep_first_cpu(cpuinfo: str) -> str:
    """Reduce /proc/cpuinfo to the first CPU's model and flags."""
    model = re.findall(r"^(?:model name|cpu|CPU part)\s*: .+", cpuinfo[:20_000], re.M)[0]
    flags = re.search(r"^flags\s*:.*", cpuinfo, re.M)
    return f"{model}\n{flags[0] if flags else ''}\n"


def _parse_cpu_model(cpuinfo: str) -> str:
    return cpuinfo.partition("\n")[0].partition(": ")[2]


def _read_memory_controllers(machine: Machine) -> Reading[dict[str, MemoryController]]:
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


def _read_governors(machine: Machine, cpus: list[int]) -> dict[int, Reading[str]]:
    return {cpu: machine.text(f"{CPUS}/cpu{cpu}/cpufreq/scaling_governor") for cpu in cpus}


def _read_boot_flags(machine: Machine, expected: Collection[str]) -> Reading[list[str]]:
    def keep(cmdline: str) -> str:
        if not cmdline.strip() or not cmdline.strip().isprintable():
            raise ValueError(cmdline)
        words = (w for w in cmdline.split() if w.startswith(HARDWARE_FLAGS) or w in expected)
        return " ".join([*words, "..."])

    kept = machine.excerpt("/proc/cmdline", keep)
    if isinstance(kept, Gap):
        return kept
    return [flag for word in kept.split()[:-1] for flag in split_boot_flag(word)]


def _find_slurmd(machine: Machine, last_pid: int | None) -> Reading[int | None]:
    if last_pid and machine.text(f"/proc/{last_pid}/comm") == "slurmd":
        return last_pid
    pids = machine.pids_named("slurmd")
    if isinstance(pids, Gap):
        return pids
    for pid in pids:
        # Anybody can give a process that name, or run a Slurm of their own in a container.
        owner = machine.excerpt(f"/proc/{pid}/status", _keep_whether_host_root)
        if is_absent(owner) or owner == HOST_ROOT_STATUS:
            return pid
        if isinstance(owner, Gap):
            return owner
    return None


def _read_job_memlock(machine: Machine) -> Reading[Limit | None]:
    """Read our own limit if we are inside a Slurm job. Anywhere else it proves nothing."""
    if "SLURM_JOB_ID" not in (known(machine.variables()) or {}):
        return None
    return _read_memlock(machine, "self")


def _read_memlock(machine: Machine, pid: int | str) -> Reading[Limit]:
    return machine.read(f"/proc/{pid}/limits", _parse_memlock)


def _keep_whether_host_root(status: str) -> str:
    """Reduce a process's status to whether it runs as root, and outside any container."""
    is_nested = re.search(r"^NSpid:\s+\d+[ \t]+\d", status, re.M)
    is_root = re.findall(r"^Uid:\s+(\w+)", status, re.M)[0] == "0"
    return HOST_ROOT_STATUS if is_root and not is_nested else "Uid: other\n"


def _parse_memlock(limits: str) -> Limit:
    words = re.findall(r"^Max locked memory +(\S+) +(\S+) +bytes", limits, re.M)[0]
    return Limit(*(math.inf if word == "unlimited" else int(word) for word in words))


def _read_clock_error() -> Reading[float]:
    """Ask the kernel for the clock's maximum error, which works with any time daemon."""
    timex = (ctypes.c_long * 64)()  # struct timex begins: modes, offset, freq, maxerror
    # With `modes` at zero, adjtimex only reads.
    if ctypes.CDLL(None).adjtimex(timex) < 0:
        return Gap("unreadable", "the clock's state", "adjtimex was refused")
    return float(timex[3]) / 1e6


def _stat_filesystem(machine: Machine, path: str) -> tuple[Reading[Space], str | None]:
    """Return the space at a path, and the kernel's error if it refused to tell."""
    # In a child process, because a dead network mount never answers.
    command = ["stat", "-f", "-c", "%S %b %a %c %d", path.rstrip("/") + "/."]
    output = machine.run(f"stat {path}", command, STAT_TIMEOUT_SECONDS)
    if isinstance(output, Gap):
        return output, None
    if output.hung:
        return Gap("hung", path, f"within {STAT_TIMEOUT_SECONDS} s"), None
    if output.code:
        error = output.complaint.rpartition(": ")[2]
        return Gap("unreadable", path, error), error
    return parsed(output.stdout, _parse_space, path), None


def _parse_space(numbers: str) -> Space:
    block_size, blocks, free_blocks, files, free_files = map(int, numbers.split())
    return Space(block_size * blocks, block_size * free_blocks, free_files if files else None)


def _read_mounts(machine: Machine, paths: Collection[str]) -> dict[str, Reading[Mount | None]]:
    def keep(table: str) -> str:
        """Keep only our paths. Others may be users' homes, and options may hold secrets."""
        if table.startswith(EXCERPT_HEADER):
            return table
        rows = [line.split() for line in table.strip().split("\n")]
        if any(len(row) != 6 or not row[5].isdecimal() for row in rows):
            raise ValueError(table)
        # The last mount on a path hides the others. An autofs entry is not yet a mount.
        mounted = {
            _unescape(mount_point): [kind, options.startswith("ro")]
            for _, mount_point, kind, options, _, _ in rows
            if kind != "autofs"
        }
        return EXCERPT_HEADER + json.dumps({path: mounted.get(path) for path in paths})

    def parse_mount(path: str, excerpt: str) -> Reading[Mount | None]:
        row = json.loads(excerpt.removeprefix(EXCERPT_HEADER)).get(path, NOT_IN_SNAPSHOT)
        return row if row is None or row is NOT_IN_SNAPSHOT else Mount(*row)

    table = machine.excerpt("/proc/mounts", keep)
    return {path: parsed(table, partial(parse_mount, path), "/proc/mounts") for path in paths}


def _unescape(field: str) -> str:
    """Decode the octal escapes in a path from /proc/mounts."""
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)
