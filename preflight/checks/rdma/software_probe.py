"""Reads the RDMA software stack: NCCL settings, GPU-direct support and libibverbs.

libibverbs loads vendors' code, which may crash or hang, so it is called in a child process.
"""

import errno
import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from preflight.machine import Machine
from preflight.machine.missing_readings import (
    Gap,
    GapError,
    Lazy,
    Reading,
    is_absent,
    known,
    need,
    parsed,
)

ENVIRONMENT = "the environment"
_NCCL_VARIABLES = (
    "NCCL_IB_HCA",
    "NCCL_IB_GID_INDEX",
    "NCCL_IB_ADDR_FAMILY",
    "NCCL_IB_TC",
    "NCCL_DMABUF_ENABLE",
    "NCCL_SOCKET_IFNAME",
)

# GPU-direct RDMA is looked for in the places where RCCL and NCCL look.
PEER_MEMORY_SYMBOL = "ib_register_peer_memory_client"
SYMBOL_QUERY = "peer memory symbol"
# The folder's location depends on the kernel and on whose RDMA stack is installed.
PEER_MEMORY_FOLDERS = [f"{top}/memory_peers" for top in ("/sys/kernel/mm", "/sys/kernel", "/sys")]
_DMA_BUF_OPTIONS = ("CONFIG_DMABUF_MOVE_NOTIFY=y", "CONFIG_PCI_P2PDMA=y")
# Some of the places where RCCL looks. A node without /boot may have the later ones.
_KERNEL_CONFIGS = ("/boot/config-{}", "/usr/lib/modules/{}/config", "/lib/modules/{}/build/.config")

VERBS_QUERY = "verbs devices"
VERBS_SECONDS = 12.0
VERBS_ABI_FILE = "/sys/class/infiniband_verbs/abi_version"
# Errors that point to the device. Others may come from permissions, limits or a wrong provider.
DEVICE_ERRORS = (errno.EIO, errno.ETIMEDOUT, errno.ENODEV, errno.ENXIO, errno.ENETDOWN)

# Lists the devices. Given a name, it also creates a completion queue, which needs working firmware.
_VERBS_SCRIPT = """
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
_VERBS_COMMAND = (sys.executable, "-I", "-S", "-c", _VERBS_SCRIPT)


@dataclass(frozen=True)
class NcclSetting:
    """One RCCL or NCCL variable, and the file or environment that sets it."""

    name: str
    value: str
    source: str

    @property
    def is_site_wide(self) -> bool:
        """Whether it applies to every job. The environment belongs to only one user."""
        return self.source != ENVIRONMENT

    @property
    def number(self) -> int | None:
        """The value as a number, or None if it is negative or invalid and so is ignored."""
        if not re.fullmatch(r"[0-9]{1,9}|0x[0-9a-fA-F]{1,8}", self.value):
            return None
        return int(self.value, 16 if self.value.startswith("0x") else 10)

    def __str__(self) -> str:
        return f"{self.name}={self.value} in {self.source}"


@dataclass(frozen=True)
class NcclSettings:
    """The RCCL and NCCL network variables, by source."""

    sources: dict[str, Reading[dict[str, str]]]  # the site's files, then the environment

    def readable(self, name: str) -> list[NcclSetting]:
        """Return a variable's settings in the sources that could be read."""
        values = ((key, (known(read) or {}).get(name)) for key, read in self.sources.items())
        return [NcclSetting(name, value, source) for source, value in values if value]

    def need_all(self, name: str) -> list[NcclSetting]:
        """Return a variable's settings, or raise GapError if any source could not be read."""
        for variables in self.sources.values():
            need(variables)
        return self.readable(name)


@dataclass(frozen=True)
class DeviceList:
    """A parsed NCCL_IB_HCA: `^` excludes, `=` makes prefixes exact, and `:N` picks a port."""

    entries: list[str]
    excludes: bool
    exact: bool

    @staticmethod
    def parse(value: str) -> "DeviceList":
        """Parse a value such as `^=mlx5_0:1,mlx5_1`."""
        names = value.removeprefix("^")
        entries = [entry for entry in names.removeprefix("=").split(",") if entry]
        return DeviceList(entries, excludes=value.startswith("^"), exact=names.startswith("="))

    def matches(self, entry: str, device: str, port: int) -> bool:
        """Return whether one entry of the list matches a port."""
        name, number, *_ = f"{entry}:".split(":")
        is_named = device == name if self.exact else device.startswith(name)
        return is_named and number in ("", str(port))

    def selects(self, device: str, port: int) -> bool:
        """Return whether the list lets jobs use a port."""
        is_listed = any(self.matches(entry, device, port) for entry in self.entries)
        return (is_listed or not self.entries) != self.excludes

    def names_explicitly(self, device: str, port: int) -> bool:
        """Return whether the list selects a port by its full name, not just by a prefix."""
        return not self.excludes and not {device, f"{device}:{port}"}.isdisjoint(self.entries)


@dataclass(frozen=True)
class GpuDirect:
    """The GPU-direct RDMA methods that are available for one vendor's GPUs."""

    peer_memory: dict[str, Reading[bool]]  # by client, best first
    dma_buf: Lazy[Reading[bool]] = Lazy()


@dataclass(frozen=True)
class Verbs:
    """The devices that libibverbs lists."""

    devices: list[str]
    warnings: list[str]  # the library's explanations for the devices that it left out
    has_kernel_interface: bool


def probe_nccl_settings(machine: Machine, site_files: Iterable[str]) -> NcclSettings:
    """Read the NCCL network variables from the site's files and from the environment."""
    sources = {
        path: parsed(machine.excerpt(path, _keep_nccl_lines), _parse_assignments, path)
        for path in site_files
    } | {ENVIRONMENT: machine.variables()}
    return NcclSettings({source: read for source, read in sources.items() if not is_absent(read)})


def any_exists(machine: Machine, paths: list[str]) -> Reading[bool]:
    """Return whether any of these files exists."""
    for path in paths:
        version = machine.text(path)
        if not is_absent(version):
            return version if isinstance(version, Gap) else True
    return False


def kernel_has_peer_memory(machine: Machine) -> Reading[bool]:
    """Return whether peer memory is built into the kernel. Ubuntu's leaves no trace in /sys."""
    # The symbol table is too large to read.
    output = machine.run(SYMBOL_QUERY, ["grep", "-qwF", PEER_MEMORY_SYMBOL, "/proc/kallsyms"], 10)
    if isinstance(output, Gap):
        return output
    if output.code not in (0, 1):
        return Gap("unreadable", "/proc/kallsyms", output.complaint)
    return output.code == 0


def kernel_has_dma_buf(machine: Machine) -> Reading[bool]:
    """Return whether the kernel was built with the options that dma-buf between devices needs."""

    def keep(config: str) -> str:
        return "\n".join(option for option in _DMA_BUF_OPTIONS if option in config)

    release = machine.text("/proc/sys/kernel/osrelease")
    if isinstance(release, Gap):
        return release
    for path in _KERNEL_CONFIGS:
        options = machine.excerpt(path.format(release), keep)
        if not isinstance(options, Gap):
            return tuple(options.split()) == _DMA_BUF_OPTIONS
        if not is_absent(options):
            return options
    return Gap("absent", _KERNEL_CONFIGS[0].format(release))


def probe_verbs(machine: Machine) -> Verbs:
    """List the devices that a program sees through libibverbs."""
    output = need(machine.run(VERBS_QUERY, _VERBS_COMMAND, VERBS_SECONDS))
    if output.hung:
        raise GapError(Gap("hung", "libibverbs", f"within {VERBS_SECONDS:g} s"))
    if output.code:
        raise GapError(Gap("unreadable", "libibverbs' devices", output.complaint))
    devices = need(parsed(output.stdout, _parse_devices, VERBS_QUERY))
    if devices is None:
        fix = "Install rdma-core, or turn this check off if every job uses a container image."
        raise GapError(Gap("absent", "libibverbs", "is not installed", fix))
    lines = (line.partition("Warning: ")[2] for line in output.stderr.splitlines())
    warnings = [line for line in lines if line]
    return Verbs(devices, warnings, not is_absent(machine.read_bytes(VERBS_ABI_FILE)))


def probe_nic_firmware(machine: Machine, names: Sequence[str]) -> dict[str, Reading[str | None]]:
    """Test each RDMA device's firmware. The result is None if it responds, or else the error."""
    return machine.probe_state.watchdog.probe_each(names, partial(_test_device, machine))


def _test_device(machine: Machine, name: str) -> Reading[str | None]:
    output = need(machine.run(f"verbs {name}", [*_VERBS_COMMAND, name], VERBS_SECONDS))
    if output.hung and "opening" in output.stdout:
        return f"no response within {VERBS_SECONDS:g} s"
    code = parsed(output.stdout, lambda stdout: int(_script_result(stdout)["errno"]), name)
    if isinstance(code, Gap):
        return Gap("unreadable", name, "libibverbs does not list it", "See the rdma.verbs check.")
    if code and code not in DEVICE_ERRORS:
        fix = f"Check that `ibv_devinfo -d {name}` works."
        return Gap("unreadable", name, os.strerror(code), fix)
    return os.strerror(code) if code else None


def _script_result(stdout: str) -> Any:
    """Parse the script's last line. A verbs provider may print lines before it."""
    return json.loads(stdout.splitlines()[-1])


def _parse_devices(stdout: str) -> list[str] | None:
    names = _script_result(stdout)["devices"]
    return None if names is None else [name.strip() for name in names]


def _keep_nccl_lines(text: str) -> str:
    if "\0" in text:
        raise ValueError("not text")
    return "\n".join(line for line in text.splitlines() if line.split("=")[0] in _NCCL_VARIABLES)


def _parse_assignments(text: str) -> dict[str, str]:
    """Parse NAME=value lines. As in the library, the first line for a variable wins."""
    pairs = (line.partition("=") for line in reversed(text.splitlines()))
    return {name: value.strip() for name, _, value in pairs}
