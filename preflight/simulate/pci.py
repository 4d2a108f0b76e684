"""Writes a simulated node's PCIe tree. Each GPU shares a root port and a switch with one NIC."""

import struct

from preflight.checks.pcie.route_probe import ACS
from preflight.machine.pci_config_space import CONFIG_SPACE_BYTES, FIRST_CAPABILITY
from preflight.simulate.node_files import SimulatedNode

GPU_BUSES = (0x05, 0x27, 0x47, 0x65, 0x85, 0xA7, 0xC7, 0xE5)
BRIDGE = (0x1000, 0xC030, 0x060400)
KERNEL_DEFAULT_ACS = 0x001D

PciIds = tuple[int, int, int]  # vendor, device, class


def gpu_address(slot: int) -> str:
    """Return the PCI address of the GPU in a slot."""
    return f"0000:{GPU_BUSES[slot]:02x}:00.0"


def nic_address(slot: int) -> str:
    """Return the PCI address of the NIC in a slot."""
    return f"0000:{GPU_BUSES[slot] + 4:02x}:00.0"


def bridges_above(slot: int, address: str) -> list[str]:
    """Return the addresses of the root port and the two switch ports above a device."""
    bus, port = GPU_BUSES[slot], int(address != gpu_address(slot))
    return [f"0000:{bus - 5:02x}:01.1", f"0000:{bus - 4:02x}:00.0", f"0000:{bus - 3:02x}:0{port}.0"]


def config_space(ids: PciIds = BRIDGE, capability: int = ACS, control: int = 0) -> bytes:
    """Return PCI config space that has one extended capability."""
    config = bytearray(CONFIG_SPACE_BYTES)
    struct.pack_into("<HH", config, 0, *ids[:2])
    struct.pack_into("<IHH", config, FIRST_CAPABILITY, 1 << 16 | capability, 0x1F, control)
    return bytes(config)


def add_device(node: SimulatedNode, slot: int, address: str, ids: PciIds, driver: str) -> str:
    """Add a PCI device and the bridges above it, and return the device's folder."""
    path = f"/sys/devices/pci0000:{GPU_BUSES[slot] - 5:02x}"
    for depth, bridge in enumerate(bridges_above(slot, address)):
        path += f"/{bridge}"
        if not node.path(path).exists():
            _add_function(node, path, BRIDGE, slot, acs=0 if depth else KERNEL_DEFAULT_ACS)
    path += f"/{address}"
    _add_function(node, path, ids, slot, acs=0)
    node.link(f"{path}/driver", f"/sys/bus/pci/drivers/{driver}")
    node.write(f"/sys/kernel/iommu_groups/{slot}", {"type": "identity"})
    node.link(f"{path}/iommu_group", f"/sys/kernel/iommu_groups/{slot}")
    return path


def _add_function(node: SimulatedNode, path: str, ids: PciIds, slot: int, acs: int) -> None:
    vendor, device, device_class = ids
    node.write(
        path,
        {
            "vendor": f"0x{vendor:04x}",
            "device": f"0x{device:04x}",
            "class": f"0x{device_class:06x}",
            "numa_node": slot // 4,
            "config": config_space(ids, control=acs),
            "current_link_speed": "32.0 GT/s PCIe",
            "max_link_speed": "32.0 GT/s PCIe",
            "current_link_width": 16,
            "max_link_width": 16,
            "aer_dev_correctable": "BadTLP 0\nTOTAL_ERR_COR 0",
            "aer_dev_nonfatal": "UnsupReq 0\nTOTAL_ERR_NONFATAL 0",
            "aer_dev_fatal": "MalfTLP 0\nTOTAL_ERR_FATAL 0",
        },
    )
    node.link(f"/sys/bus/pci/devices/{path.rpartition('/')[2]}", path)
