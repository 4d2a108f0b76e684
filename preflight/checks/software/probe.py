"""Reads the versions of the kernel, drivers, libraries and firmware."""

import re

from preflight.checks.gpu.readings import Gpus
from preflight.checks.gpu.vendors import VENDORS
from preflight.checks.pcie.probe import PCI_DEVICES
from preflight.checks.rdma.probe import Rdma
from preflight.machine import Machine
from preflight.machine.missing_readings import Gap, Reading, is_absent

_VERSION_FILES = {
    "kernel": "/proc/sys/kernel/osrelease",
    "bios": "/sys/class/dmi/id/bios_version",
    **{name: path for vendor in VENDORS.values() for name, path in vendor.version_files.items()},
    "ionic": "/sys/module/ionic/version",
    "bnxt_re": "/sys/module/bnxt_re/version",
    "mlx5": "/sys/module/mlx5_core/version",
}
_LIBRARY_LINKS = {name: path for v in VENDORS.values() for name, path in v.library_links.items()}
COMPONENTS = ("os", *_VERSION_FILES, *_LIBRARY_LINKS, "gpu_vbios", "nic_firmware")

# The versions of each component. There may be several, as when NICs differ in firmware.
Versions = dict[str, Reading[list[str]]]


def probe_software(machine: Machine, gpus: Gpus | None, rdma: Rdma | None) -> Versions:
    """Read the versions of every component in `COMPONENTS`."""
    devices = gpus.devices if gpus else []
    by_component = {
        "os": [machine.read("/etc/os-release", _parse_os_name)],
        **{name: [machine.text(path)] for name, path in _VERSION_FILES.items()},
        **{name: [_read_library_version(machine, link)] for name, link in _LIBRARY_LINKS.items()},
        "gpu_vbios": [machine.text(f"{PCI_DEVICES}/{g.address}/vbios_version") for g in devices],
        "nic_firmware": [nic.firmware for nic in (rdma.nics if rdma else [])],
    }
    return {name: _distinct_versions(name, readings) for name, readings in by_component.items()}


def _distinct_versions(name: str, readings: list[Reading[str]]) -> Reading[list[str]]:
    if not readings:
        return Gap("absent", name, "is not on this node")
    if gaps := [reading for reading in readings if isinstance(reading, Gap)]:
        return min(gaps, key=is_absent)  # an unreadable file matters more than an absent one
    return sorted({reading for reading in readings if isinstance(reading, str)})


def _parse_os_name(os_release: str) -> str:
    return str(re.findall(r'^PRETTY_NAME="?([^"\n]+)', os_release, re.M)[0])


def _read_library_version(machine: Machine, link: str) -> Reading[str]:
    """Return the version in the name of the link's target, as in librccl.so.1.0.60400."""
    name = machine.link_name(link)
    return name if isinstance(name, Gap) else name.rpartition(".so.")[2]
