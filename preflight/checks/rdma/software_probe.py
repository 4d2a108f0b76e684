"""What a program gets from libibverbs. It loads vendors' code, so a child asks."""

import errno
import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from preflight.machine import Machine
from preflight.machine.readings import Gap, GapError, Reading, is_absent, known, need, parsed

# MERGED: The RCCL and NCCL variables that say how jobs use the network, and who set them.


ENVIRONMENT = "the environment"
_NAMES = (
    "NCCL_IB_HCA",
    "NCCL_IB_GID_INDEX",
    "NCCL_IB_ADDR_FAMILY",
    "NCCL_IB_TC",
    "NCCL_DMABUF_ENABLE",
    "NCCL_SOCKET_IFNAME",
)


@dataclass(frozen=True)
class Setting:
    name: str
    value: str
    source: str

    @property
    def is_site_wide(self) -> bool:
        """The environment is one user's, and says nothing about the next job."""
        return self.source != ENVIRONMENT

    @property
    def number(self) -> int | None:
        """None where the library would use its default: for a negative number, or for none."""
        if not re.fullmatch(r"[0-9]{1,9}|0x[0-9a-fA-F]{1,8}", self.value):
            return None
        return int(self.value, 16 if self.value.startswith("0x") else 10)

    def __str__(self) -> str:
        return f"{self.name}={self.value} in {self.source}"


@dataclass(frozen=True)
class Settings:
    sources: dict[str, Reading[dict[str, str]]]  # the site's first

    def readable(self, name: str) -> list[Setting]:
        values = {source: (known(found) or {}).get(name) for source, found in self.sources.items()}
        return [Setting(name, value, source) for source, value in values.items() if value]

    def every(self, name: str) -> list[Setting]:
        """Like `need`, for a conclusion that an unreadable source could overturn."""
        for found in self.sources.values():
            need(found)
        return self.readable(name)


@dataclass(frozen=True)
class DeviceList:
    """NCCL_IB_HCA: `^` excludes, `=` makes names exact rather than prefixes, `:N` picks a port."""

    entries: list[str]
    excludes: bool
    exact: bool

    @staticmethod
    def parse(value: str) -> "DeviceList":
        names = value.removeprefix("^")
        entries = [entry for entry in names.removeprefix("=").split(",") if entry]
        return DeviceList(entries, excludes=value.startswith("^"), exact=names.startswith("="))

    def matches(self, entry: str, device: str, port: int) -> bool:
        name, number, *_ = f"{entry}:".split(":")
        is_named = device == name if self.exact else device.startswith(name)
        return is_named and number in ("", str(port))

    def selects(self, device: str, port: int) -> bool:
        is_listed = any(self.matches(entry, device, port) for entry in self.entries)
        return (is_listed or not self.entries) != self.excludes

    def spells_out(self, device: str, port: int) -> bool:
        return not self.excludes and not {device, f"{device}:{port}"}.isdisjoint(self.entries)


def probe_settings(machine: Machine, site_files: Iterable[str]) -> Settings:
    sources: dict[str, Reading[dict[str, str]]] = {}
    for path in site_files:
        text = machine.excerpt(path, _our_lines)
        sources[path] = text if isinstance(text, Gap) else _assignments(text)
    sources[ENVIRONMENT] = machine.variables()
    return Settings({source: found for source, found in sources.items() if not is_absent(found)})


def _our_lines(text: str) -> str:
    if "\0" in text:
        raise ValueError("not text")
    return "\n".join(line for line in text.splitlines() if line.partition("=")[0] in _NAMES)


def _assignments(text: str) -> dict[str, str]:
    """The library never overwrites a variable, so the first line for each wins."""
    pairs = (line.partition("=") for line in reversed(text.splitlines()))
    return {name: value.strip() for name, _, value in pairs}


# MERGED: The ways in which a NIC can reach GPU memory, looked for where RCCL and NCCL look.


SYMBOL = "ib_register_peer_memory_client"
SYMBOL_COMMAND = "peer memory symbol"
# Where the folder is depends on the kernel and on whose RDMA stack it runs.
PEER_FOLDERS = ("/sys/kernel/mm/memory_peers", "/sys/kernel/memory_peers", "/sys/memory_peers")
_DMA_BUF_OPTIONS = ("CONFIG_DMABUF_MOVE_NOTIFY=y", "CONFIG_PCI_P2PDMA=y")
# Of the places where RCCL looks, those that a node without /boot may have too.
_CONFIGS = ("/boot/config-{}", "/usr/lib/modules/{}/config", "/lib/modules/{}/build/.config")


@dataclass(frozen=True)
class GpuDirect:
    """Which ways are there for one vendor's GPUs."""

    peer_memory: dict[str, Reading[bool]]  # by client, best first
    dma_buf: Reading[bool]


def any_exists(machine: Machine, paths: list[str]) -> Reading[bool]:
    """Returns whether any of these files exists."""
    for path in paths:
        version = machine.text(path)
        if not is_absent(version):
            return version if isinstance(version, Gap) else True
    return False


def kernel_has_peer_memory(machine: Machine) -> Reading[bool]:
    """Returns whether peer memory is built into the kernel.

    Ubuntu's own peer memory leaves no trace in /sys. The symbol table is too large to read.
    """
    output = machine.run(SYMBOL_COMMAND, ["grep", "-qwF", SYMBOL, "/proc/kallsyms"], 10)
    if isinstance(output, Gap):
        return output
    if output.code not in (0, 1):
        return Gap("unreadable", "/proc/kallsyms", output.complaint)
    return output.code == 0


def kernel_has_dma_buf(machine: Machine) -> Reading[bool]:
    """Returns whether the kernel was built with the options that dma-buf between devices needs."""

    def keep(config: str) -> str:
        return "\n".join(option for option in _DMA_BUF_OPTIONS if option in config)

    release = machine.text("/proc/sys/kernel/osrelease")
    if isinstance(release, Gap):
        return release
    for path in _CONFIGS:
        options = machine.excerpt(path.format(release), keep)
        if not isinstance(options, Gap):
            return tuple(options.split()) == _DMA_BUF_OPTIONS
        if not is_absent(options):
            return options
    return Gap("absent", _CONFIGS[0].format(release))


COMMAND = "verbs devices"
SECONDS = 12.0
KERNEL_INTERFACE = "/sys/class/infiniband_verbs/abi_version"
# Any other error may be ours: no permission, no locked memory, or a provider that does not fit.
DEVICE_ERRORS = (errno.EIO, errno.ETIMEDOUT, errno.ENODEV, errno.ENXIO, errno.ENETDOWN)

# It lists the devices. Given a name, it makes a completion queue there, which takes firmware.
_CHILD = """
import ctypes, json, sys
try:
    verbs = ctypes.CDLL("libibverbs.so.1", use_errno=True)
except OSError:
    sys.exit(print(json.dumps({"devices": None})))
pointer, count = ctypes.c_void_p, ctypes.c_int(0)
verbs.ibv_get_device_list.restype = ctypes.POINTER(pointer)
verbs.ibv_get_device_name.restype = ctypes.c_char_p
listed = verbs.ibv_get_device_list(ctypes.byref(count))
devices = [pointer(listed[index]) for index in range(count.value)]
names = [verbs.ibv_get_device_name(device).decode() for device in devices]
answer = {"devices": names}
for name in set(sys.argv[1:]) & set(names):
    print("opening", flush=True)
    verbs.ibv_open_device.restype = verbs.ibv_create_cq.restype = pointer
    context = verbs.ibv_open_device(devices[names.index(name)])
    queue = context and verbs.ibv_create_cq(pointer(context), 1, None, None, 0)
    answer["errno"] = 0 if queue else ctypes.get_errno() or -1
print(json.dumps(answer))
"""
_ASK = (sys.executable, "-I", "-S", "-c", _CHILD)


@dataclass(frozen=True)
class Verbs:
    devices: list[str]
    warnings: list[str]  # the library's own words on why it left a device out
    kernel_offers_it: bool


def probe_verbs(machine: Machine) -> Verbs:
    output = need(machine.run(COMMAND, _ASK, SECONDS))
    if output.hung:
        raise GapError(Gap("hung", "libibverbs", f"within {SECONDS:g} s"))
    if output.code:
        raise GapError(Gap("unreadable", "libibverbs' devices", output.complaint))
    devices = need(parsed(output.stdout, _devices, COMMAND))
    if devices is None:
        fix = "Install rdma-core, or turn this check off if every job brings its own in an image."
        raise GapError(Gap("absent", "libibverbs", "is not installed", fix))
    lines = (line.partition("Warning: ")[2] for line in output.stderr.splitlines())
    warnings = [line for line in lines if line]
    return Verbs(devices, warnings, not is_absent(machine.read_bytes(KERNEL_INTERFACE)))


def try_devices(machine: Machine, names: Sequence[str]) -> dict[str, Reading[str | None]]:
    """Return for each RDMA device None if its firmware answers, or else what went wrong."""
    return machine.memory.watch.each(names, partial(_try_device, machine))


def _try_device(machine: Machine, name: str) -> Reading[str | None]:
    output = need(machine.run(f"verbs {name}", [*_ASK, name], SECONDS))
    if output.hung and "opening" in output.stdout:
        return f"no answer within {SECONDS:g} s"
    number = parsed(
        output.stdout, lambda text: int(json.loads(text.splitlines()[-1])["errno"]), name
    )
    if isinstance(number, Gap):
        return Gap("unreadable", name, "libibverbs does not offer it", "See rdma.verbs.")
    if number and number not in DEVICE_ERRORS:
        return Gap(
            "unreadable", name, os.strerror(number), f"See that `ibv_devinfo -d {name}` works."
        )
    return os.strerror(number) if number else None


def _devices(stdout: str) -> list[str] | None:
    names = json.loads(stdout.splitlines()[-1])["devices"]  # a provider may print too
    return None if names is None else [name.strip() for name in names]
