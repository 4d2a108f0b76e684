"""The GPUs that a node has. A GPU that only drives a display is not counted."""

from dataclasses import dataclass

from preflight.hardware import GpuModel, gpu_model
from preflight.probes.kfd import Kfd
from preflight.readings import Reading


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
