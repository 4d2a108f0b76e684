"""Defines `GpuVendor`, which holds everything that differs between the makers of GPUs.

No other code asks who made a GPU. It asks the GPU's vendor what to do. The defaults here assume
nothing: whatever a vendor leaves out is skipped or unknown, and never falls back on another vendor.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Literal

from preflight.checks.gpu.readings import Gpu, Gpus, Vitals
from preflight.checks.pcie.probe import PciFunction
from preflight.checks.rdma.software_probe import GpuDirect
from preflight.machine import Machine
from preflight.machine.missing_readings import Gap, GapError, Reading
from preflight.model.remedy import Remedy

Interconnect = Literal["XGMI", "NVLink"]
# By the GPU's PCI address, the bytes that each pid holds.
VramByProcess = dict[str, Reading[dict[int, int]]]

REBOOT_AND_REPORT = Remedy(
    "reboot", "Save the kernel log and reboot. If it happens again, send the log to the vendor."
)


@dataclass(frozen=True)
class VendorHealth:
    """What a vendor has read from its GPUs. Each table of GPUs is by PCI address."""

    vitals: dict[str, Reading[Vitals]]
    list_processes: Callable[[], VramByProcess]  # called later, under a deadline of its own
    xgmi_peers: dict[str, Reading[frozenset[str]]] = field(default_factory=dict)
    hung_libraries: dict[str, float] = field(default_factory=dict)  # seconds, by library


@dataclass(frozen=True)
class DriverStatus:
    """Whether jobs can use a GPU that is bound to the right driver."""

    message: str
    remedy: Remedy | None = None  # None if jobs can use it


class GpuVendor(ABC):
    """A maker of GPUs. A subclass must give `name`, `pci_id`, `driver` and `is_gpu`."""

    name: str
    pci_id: int
    driver: str  # the kernel module

    # Checks
    interconnect: Interconnect | None = None  # selects the checks of the links between GPUs
    partition_tool = "the vendor's tool"
    memory_block = "memory"  # the key of the memory's own counts in `Vitals.errors`
    lists_every_process = False  # whether it lists those of other PID namespaces too
    slows_idle_pcie_link = False
    boot_flags: tuple[str, ...] = ()  # expected on the kernel's command line, on bare metal
    needs_iommu_passthrough = False
    # Set if an old driver wrongly marks every bad page as not retired. That then only warns.
    unretired_pages_remedy: Remedy | None = None

    # Software, by the component's name in a profile
    version_files: Mapping[str, str] = MappingProxyType({})
    library_links: Mapping[str, str] = MappingProxyType({})  # to a file with a version in its name

    # Jobs and benchmarks
    runtime: str | None = None  # the name of PyTorch's build for these GPUs
    environment: Mapping[str, str] = MappingProxyType({})  # for every benchmark process
    collective_config: str | None = None  # the site's settings for the collective library
    collective_tests: str | None = None  # the package that has all_reduce_perf
    uses_dma_buf_by_default = False
    reads_vram_by_library = False  # whether only a child process can tell how much is in use

    @abstractmethod
    def is_gpu(self, function: PciFunction) -> bool:
        """Return whether a PCI function of this vendor is a GPU for computing."""

    def addresses(self, gpus: Gpus) -> list[str]:
        """Return the PCI addresses of the node's GPUs that this vendor made."""
        return [gpu.address for gpu in gpus.devices if gpu.vendor == self.pci_id]

    def missing_from_bus(self, gpus: Gpus) -> list[PciFunction]:
        """Return the GPUs that the driver brought up, but that were not found on the PCI bus."""
        return []

    def read_health(self, machine: Machine, gpus: Gpus) -> VendorHealth:
        """Read the sensors, counters and processes of this vendor's GPUs."""
        gap, addresses = self.unsupported("the health"), self.addresses(gpus)
        return VendorHealth(dict.fromkeys(addresses, gap), lambda: dict.fromkeys(addresses, gap))

    def driver_status(self, gpu: Gpu, gpus: Gpus, read: Callable[[], Vitals]) -> DriverStatus:
        """Return whether the driver has brought the GPU up. Raise GapError if that is unknown."""
        raise GapError(self.unsupported("the driver's status"))

    def describe_gpu_use(self, machine: Machine, gpus: Gpus) -> str | None:
        """Return what is using one of the GPUs now, or None. Raise GapError if unknown."""
        raise GapError(self.unsupported("the processes"))

    def read_gpu_direct(self, machine: Machine) -> GpuDirect | None:
        """Read the ways in which a NIC can reach GPU memory. None makes that check unknown."""
        return None

    def read_firmware(self, machine: Machine, gpu: Gpu) -> dict[str, str]:
        """Read the versions of the GPU's firmware other than its VBIOS, for a snapshot."""
        return {}

    def find_cper_ring(self, machine: Machine, gpu: Gpu) -> Reading[str] | None:
        """Return the path of the file that has the GPU's error records, or None if it has none."""
        return None

    def runtime_order(self, gpus: Gpus) -> list[str]:
        """Return each device's PCI address in the runtime's order, or nothing if unknown."""
        return []

    def device_file_number(self, machine: Machine, gpu: Gpu, gpus: Gpus) -> int | None:
        """Return a number that sorts GPUs as their device files do, if one is known."""
        return None

    def perftest_options(self, gpu: Gpu, gpus: Gpus, use_dma_buf: bool) -> list[str]:
        """Return the options that make perftest use this GPU's memory, if there are any."""
        return []

    def unsupported(self, what: str) -> Gap:
        """Return the gap for something that Preflight cannot read from this vendor's GPUs."""
        why = "Preflight does not support it"
        return Gap("unreadable", f"{what} of {self.name} GPUs", why, "Use the vendor's tools.")
