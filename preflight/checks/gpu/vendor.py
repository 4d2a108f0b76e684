"""`GpuVendor`: everything that differs between the makers of GPUs.

No other code asks who made a GPU. It asks the GPU's vendor what to do. The defaults here assume
nothing, so whatever a vendor leaves out is skipped or unknown, and is never another's behaviour.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Literal

from preflight.checks.gpu.readings import Gpu, Gpus, Vitals
from preflight.checks.pcie.bus_probe import PciFunction
from preflight.checks.rdma.software_probe import GpuDirect
from preflight.machine import Machine
from preflight.machine.readings import Gap, GapError, Reading

Interconnect = Literal["XGMI", "NVLink"]
# By the GPU's PCI address, the bytes that each pid holds.
VramByProcess = dict[str, Reading[dict[int, int]]]

REBOOT_AND_REPORT = (
    "Save the kernel log and reboot; if it happens again, send the log to the vendor."
)


@dataclass(frozen=True)
class VendorHealth:
    """What a vendor has read from its GPUs. Each table but the last is by PCI address."""

    vitals: dict[str, Reading[Vitals]]
    list_processes: Callable[[], VramByProcess]  # called later, under a deadline of its own
    xgmi_peers: dict[str, Reading[frozenset[str]]] = field(default_factory=dict)
    stuck_libraries: dict[str, float] = field(default_factory=dict)  # seconds, by name


@dataclass(frozen=True)
class DriverStatus:
    """Whether jobs can use a GPU that is bound to the right driver."""

    message: str
    remedy: str | None = None  # None if they can


class GpuVendor(ABC):
    """A maker of GPUs. A subclass must give `name`, `pci_id`, `driver` and `is_gpu`."""

    name: str
    pci_id: int
    driver: str  # the kernel module

    # Checks
    interconnect: Interconnect | None = None  # selects the checks of the links between GPUs
    partition_tool = "the vendor's tool"
    memory_block = "memory"  # the key of the memory's own counts in `Vitals.errors`
    lists_every_process = False  # even those of other PID namespaces
    slows_idle_pcie_link = False
    boot_flags: tuple[str, ...] = ()  # expected on the kernel's command line, on bare metal
    needs_iommu_passthrough = False
    # Set if an old driver wrongly marks every bad page as not retired. That then only warns.
    unretired_pages_remedy: str | None = None

    # Software, by the component's name in a profile
    version_files: Mapping[str, str] = MappingProxyType({})
    library_links: Mapping[str, str] = MappingProxyType({})  # to a file named for its version

    # Jobs and benchmarks
    runtime: str | None = None  # the name of PyTorch's build for these GPUs
    environment: Mapping[str, str] = MappingProxyType({})  # for every benchmark process
    collective_config: str | None = None  # the site's settings for the collective library
    collective_tests: str | None = None  # the package that has all_reduce_perf
    uses_dma_buf_by_default = False
    # Whether only a library in a child process knows how much VRAM is in use.
    reads_vram_by_library = False

    @abstractmethod
    def is_gpu(self, function: PciFunction) -> bool:
        """Returns whether a PCI function of this vendor is a GPU for computing."""

    def own(self, gpus: Gpus) -> list[Gpu]:
        """Returns the node's GPUs that this vendor made."""
        return [gpu for gpu in gpus.devices if gpu.vendor == self.pci_id]

    def only_in_driver(self, gpus: Gpus) -> list[PciFunction]:
        """Returns the GPUs that the driver brought up, but that were not found on the PCI bus."""
        return []

    def read_health(self, machine: Machine, gpus: Gpus) -> VendorHealth:
        """Reads the sensors, counters and processes of this vendor's GPUs."""
        gap = self.unsupported("the health")
        addresses = [gpu.address for gpu in self.own(gpus)]
        return VendorHealth(dict.fromkeys(addresses, gap), lambda: dict.fromkeys(addresses, gap))

    def driver_status(self, gpu: Gpu, gpus: Gpus, vitals: Callable[[], Vitals]) -> DriverStatus:
        """Returns whether the driver has brought the GPU up. Raises GapError if that is unknown."""
        raise GapError(self.unsupported("the driver's status"))

    def why_in_use(self, machine: Machine, gpus: Gpus) -> str | None:
        """Returns what is using one of the GPUs now, or None. Raises GapError if unknown."""
        raise GapError(self.unsupported("the processes"))

    def read_gpu_direct(self, machine: Machine) -> GpuDirect | None:
        """Reads the ways in which a NIC can reach GPU memory. None makes that check unknown."""
        return None

    def runtime_order(self, gpus: Gpus) -> list[str]:
        """Returns each device's PCI address in the runtime's order, or nothing if unknown."""
        return []

    def device_file_number(self, machine: Machine, gpu: Gpu, gpus: Gpus) -> int | None:
        """Returns a number that sorts GPUs as their device files do, if one is known."""
        return None

    def perftest_options(self, gpu: Gpu, gpus: Gpus, use_dma_buf: bool) -> list[str]:
        """Returns the options that make perftest use this GPU's memory, if there are any."""
        return []

    def unsupported(self, what: str) -> Gap:
        """Returns the gap for something that Preflight cannot read from this vendor's GPUs."""
        why = "Preflight does not support that"
        return Gap("unreadable", f"{what} of {self.name} GPUs", why, "Use the vendor's tools.")
