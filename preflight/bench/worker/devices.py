"""Lists the GPUs that torch sees, and tests whether one of them works at all."""

from __future__ import annotations

import ctypes

import torch

from .pipes import send

MATRIX_SIDE = 1024


def list_gpus() -> None:
    """Send the PCI address of each of torch's devices, or None where it is unknown."""
    send("gpus", gpus=_addresses(), is_rocm=bool(torch.version.hip))


def check_liveness(index: int) -> None:
    """Multiply two small matrices on one GPU, and send `alive`, `wrong` or `raised`."""
    try:
        torch.set_num_threads(1)
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
        ones = torch.ones(MATRIX_SIDE, MATRIX_SIDE, device=device)
        # Every element is a small integer, so anything else, a NaN included, is wrong.
        is_right = bool((torch.mm(ones, ones).cpu() == MATRIX_SIDE).all())
    except Exception as error:
        send("raised", error=f"{type(error).__name__}: {error}"[:300])
    else:
        send("alive" if is_right else "wrong")


def _addresses() -> list[str | None]:
    if not torch.cuda.is_available():
        return []
    torch.cuda.init()  # until then torch counts by amdsmi or NVML, which may see other GPUs or none
    return [
        "{:04x}:{:02x}:{:02x}.0".format(*numbers) if numbers else None
        for numbers in map(_pci_numbers, range(torch.cuda.device_count()))
    ]


def _pci_numbers(index: int) -> list[int] | None:
    """Return a GPU's PCI domain, bus and device. *_VISIBLE_DEVICES can reorder the GPUs."""
    gpu = torch.cuda.get_device_properties(index)
    if hasattr(gpu, "pci_bus_id"):
        return [gpu.pci_domain_id, gpu.pci_bus_id, gpu.pci_device_id]
    # An older torch has no such fields, so ask the GPU runtime. A library's handle also finds the
    # symbols of its dependencies, so this is the same runtime that torch uses.
    name = "hipDeviceGetPCIBusId" if torch.version.hip else "cudaDeviceGetPCIBusId"
    get_bus_id = getattr(ctypes.CDLL(torch._C.__file__), name, None)
    text = ctypes.create_string_buffer(32)
    if get_bus_id is None or get_bus_id(text, len(text), index) != 0:
        return None
    return [int(number, 16) for number in text.value.partition(b".")[0].split(b":")]
