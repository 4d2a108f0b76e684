"""One GPU's condition, in terms that fit either vendor."""

from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from preflight.checks.gpu.kfd import Kfd
from preflight.machine.readings import Reading
from preflight.model.hardware import GpuModel, gpu_model

# MERGED: The GPUs that a node has. A GPU that only drives a display is not counted.


@dataclass(frozen=True)
class Gpu:
    """One physical GPU, however it is partitioned."""

    address: str
    vendor: int  # its PCI id, which `vendor_of` looks up
    device_id: int
    driver: Reading[str]
    numa_node: Reading[int]
    compute_partition: Reading[str]

    @property
    def spec(self) -> GpuModel:
        return gpu_model(self.vendor, self.device_id)

    @property
    def model(self) -> str:
        return self.spec.name

    @property
    def is_virtual(self) -> bool:
        """An SR-IOV function, whose host keeps most sensors and counters to itself."""
        return self.device_id in self.spec.virtual_ids


@dataclass(frozen=True)
class Gpus:
    devices: list[Gpu]
    kfd: Kfd


T = TypeVar("T")

# None means that a GPU of this kind, or in this state, has no such figure to give.
Offered: TypeAlias = Reading[T | None]

MEMORY_BLOCK = "umc"
XGMI_BLOCK = "xgmi_wafl"
POWER_CAP = "power cap"  # the one reason for a lower clock that is normal


@dataclass(frozen=True)
class ErrorCounts:
    """Since the driver was loaded."""

    correctable: int
    uncorrectable: int
    deferred: int = 0


@dataclass(frozen=True)
class BadPages:
    """Pages on AMD GPUs; rows on NVIDIA's since the A100."""

    retired: int
    pending: int
    failed: int


@dataclass(frozen=True)
class Sensor:
    celsius: Reading[float]
    slowdown_celsius: Offered[float]


@dataclass(frozen=True)
class Fabric:
    """A GPU's registration with NVIDIA's Fabric Manager."""

    is_complete: bool
    error: int  # NVML's code, once it is complete


@dataclass(frozen=True)
class Vitals:
    busy_pct: Offered[int]
    vram_used: Offered[int]
    vram_total: Offered[int]
    errors: Offered[dict[str, Reading[ErrorCounts]]]  # by hardware block
    bad_pages: Offered[BadPages]
    sensors: Offered[dict[str, Sensor]]
    watts: Offered[float]
    cap_watts: Offered[float]
    default_cap_watts: Offered[float]
    compute_partition: Offered[str]
    memory_partition: Offered[str]
    pcie_replays: Offered[int]
    mhz: Offered[float] = None  # the compute clock
    slowdowns: Offered[dict[str, float]] = None  # per cent of the time, by reason
    links: Offered[str] = None  # a letter for each: Up, Down, X for disabled, or ?
    link_errors: Offered[int] = None  # NVLink's replays, CRC errors and recoveries
    fabric: Offered[Fabric] = None
    recovery: Offered[str] = None  # what NVIDIA's driver says that it needs, if anything
    in_reset: bool = False
    lost: str | None = None  # the driver's words for having given up on it
    serial: str | None = None
