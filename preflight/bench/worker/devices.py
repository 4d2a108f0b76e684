"""The GPUs that torch sees."""

from __future__ import annotations

import ctypes

import torch

from .messages import send


def survey() -> None:
    """Reports the PCI address of each of torch's devices, or None where it cannot be told."""
    send("surveyed", gpus=_addresses(), is_rocm=bool(torch.version.hip))


def _addresses() -> list[str | None]:
    if not torch.cuda.is_available():
        return []
    torch.cuda.init()  # until then torch counts by amdsmi or NVML, which may see other GPUs or none
    return [
        "{:04x}:{:02x}:{:02x}.0".format(*numbers) if numbers else None
        for numbers in map(_pci_numbers, range(torch.cuda.device_count()))
    ]


def _pci_numbers(index: int) -> list[int] | None:
    """Domain, bus and device. A *_VISIBLE_DEVICES variable can put the GPUs in any order."""
    gpu = torch.cuda.get_device_properties(index)
    if hasattr(gpu, "pci_bus_id"):
        return [gpu.pci_domain_id, gpu.pci_bus_id, gpu.pci_device_id]
    # An older torch does not tell, but the runtime does. A library's handle also finds the
    # functions of those that it needs, so this is the very runtime that torch uses.
    name = "hipDeviceGetPCIBusId" if torch.version.hip else "cudaDeviceGetPCIBusId"
    ask, text = getattr(ctypes.CDLL(torch._C.__file__), name, None), ctypes.create_string_buffer(32)
    if ask is None or ask(text, len(text), index) != 0:
        return None
    return [int(number, 16) for number in text.value.partition(b".")[0].split(b":")]
