"""Finds the GPU vendors: every `GpuVendor` that a module in this folder creates."""

from collections.abc import Iterable

from preflight.checks.gpu.readings import Gpu
from preflight.checks.gpu.vendor import GpuVendor
from preflight.model.discovery import import_submodules


def _discover_vendors() -> dict[int, GpuVendor]:
    members = (member for module in import_submodules(__name__) for member in vars(module).values())
    return {member.pci_id: member for member in members if isinstance(member, GpuVendor)}


VENDORS = _discover_vendors()  # by PCI vendor id


def get_vendor(gpu: Gpu) -> GpuVendor:
    """Return the GPU's vendor. There is always one, since only a vendor can recognise a GPU."""
    return VENDORS[gpu.vendor]


def get_vendors(gpus: Iterable[Gpu]) -> list[GpuVendor]:
    """Return the vendors of these GPUs, each once, in the order of their PCI ids."""
    return [VENDORS[pci_id] for pci_id in sorted({gpu.vendor for gpu in gpus})]
