"""The types that describe a GPU and its readings, whichever vendor made it."""

from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from preflight.checks.gpu.kfd_probe import Kfd
from preflight.machine.missing_readings import Lazy, Reading, known
from preflight.model.fru import Fru
from preflight.model.hardware import GpuModel, gpu_model

T = TypeVar("T")

# A reading that a GPU may not support. It is None if this model, or a GPU in this state, has none.
OptionalReading: TypeAlias = Reading[T | None]

# The names of two of amdgpu's hardware blocks that count errors.
MEMORY_BLOCK = "umc"
XGMI_BLOCK = "xgmi_wafl"

POWER_CAP = "power cap"  # the only throttle reason that is normal


@dataclass(frozen=True)
class Gpu:
    """One physical GPU, however it is partitioned."""

    address: str
    vendor: int  # the vendor's PCI id
    device_id: int
    driver: Reading[str]
    compute_partition: Reading[str]
    numa_node: Lazy[Reading[int]] = Lazy()

    @property
    def spec(self) -> GpuModel:
        return gpu_model(self.vendor, self.device_id)

    @property
    def model(self) -> str:
        return self.spec.name

    @property
    def is_virtual(self) -> bool:
        """Whether it is an SR-IOV virtual function, whose host hides most sensors and counters."""
        return self.device_id in self.spec.virtual_ids


@dataclass(frozen=True)
class Gpus:
    """The node's GPUs. One that only drives a display is not counted."""

    devices: list[Gpu]
    kfd: Kfd


@dataclass(frozen=True)
class ErrorCounts:
    """The errors in one hardware block since the driver was loaded."""

    correctable: int
    uncorrectable: int
    deferred: int = 0


@dataclass(frozen=True)
class BadPages:
    """Counts of bad memory: pages on AMD GPUs, and rows on NVIDIA's since the A100."""

    retired: int
    pending: int
    failed: int


@dataclass(frozen=True)
class Sensor:
    """One temperature sensor, and the temperature at which the GPU starts to throttle."""

    celsius: Reading[float]
    slowdown_celsius: OptionalReading[float]


@dataclass(frozen=True)
class FabricState:
    """A GPU's registration with NVIDIA's Fabric Manager."""

    is_complete: bool
    error: int  # NVML's error code, once registration is complete


@dataclass(frozen=True)
class Vitals:
    """One GPU's sensors, counters and modes."""

    busy_pct: OptionalReading[int]
    vram_used: OptionalReading[int]
    vram_total: OptionalReading[int]
    errors: OptionalReading[dict[str, Reading[ErrorCounts]]]  # by hardware block
    bad_pages: OptionalReading[BadPages]
    sensors: OptionalReading[dict[str, Sensor]]
    watts: OptionalReading[float]
    cap_watts: OptionalReading[float]
    compute_partition: OptionalReading[str]
    memory_partition: OptionalReading[str]
    pcie_replays: OptionalReading[int]
    default_cap_watts: Lazy[OptionalReading[float]] = Lazy()
    mhz: Lazy[OptionalReading[float]] = Lazy()  # the compute clock
    serial: Lazy[str | None] = Lazy()
    fru: Lazy[Fru] = Lazy()  # its slot is the module's position on the baseboard
    slowdowns: OptionalReading[dict[str, float]] = None  # per cent of the time throttled, by reason
    links: OptionalReading[str] = None  # a letter a link: U up, D down, X disabled, ? unknown
    link_errors: OptionalReading[int] = None  # NVLink's replays, CRC errors and recoveries
    fabric: OptionalReading[FabricState] = None
    recovery: OptionalReading[str] = None  # the action that NVIDIA's driver asks for, if any
    in_reset: bool = False
    lost: str | None = None  # the driver's error, if it has lost the GPU

    @property
    def max_celsius(self) -> float | None:
        """The reading of the hottest sensor, if any could be read."""
        readings = (known(sensor.celsius) for sensor in (known(self.sensors) or {}).values())
        return max((celsius for celsius in readings if celsius is not None), default=None)
