"""Lists the devices on the PCI bus. This needs no driver, so other probes start from it."""

import re
from dataclasses import dataclass

from preflight.machine import Machine
from preflight.machine.readings import Gap, GapError, Reading, need

PCI_DEVICES = "/sys/bus/pci/devices"
ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


@dataclass(frozen=True)
class PciFunction:
    """One function on the PCI bus, with its vendor, device and class ids."""

    address: str
    vendor: int
    device: int
    kind: int  # class and subclass, such as 0x0200 for Ethernet

    @property
    def path(self) -> str:
        return f"{PCI_DEVICES}/{self.address}"


@dataclass(frozen=True)
class PciBus:
    """Every PCI function that could be identified, by address."""

    functions: dict[str, PciFunction]
    # If there is a gap, a device that is not listed may still be on the bus.
    gap: Gap | None = None


def probe_pci(machine: Machine) -> PciBus:
    """Read the identity of every function on the PCI bus."""
    addresses = machine.list_dir(PCI_DEVICES)
    if isinstance(addresses, Gap):
        return PciBus({}, addresses)
    functions = {}
    gap = None
    for address in filter(ADDRESS.fullmatch, addresses):
        try:
            vendor, device, class_code = (
                need(machine.read(f"{PCI_DEVICES}/{address}/{name}", _parse_id))
                for name in ("vendor", "device", "class")
            )
        except GapError as error:
            gap = Gap("unreadable", f"the identity of PCI device {address}", str(error))
        else:
            functions[address] = PciFunction(address, vendor, device, class_code >> 8)
    return PciBus(functions, gap)


def read_driver_name(machine: Machine, function: PciFunction) -> Reading[str]:
    """Return the name of the driver that is bound to a PCI function."""
    return machine.link_name(f"{function.path}/driver")


def read_numa_node(machine: Machine, address: str) -> Reading[int]:
    """Return a PCI function's NUMA node, which is -1 if the firmware does not give one."""
    return machine.number(f"{PCI_DEVICES}/{address}/numa_node")


def read_pci_ancestry(machine: Machine, path: str) -> list[str]:
    """Return the PCI addresses in a sysfs device's real path, from the root port down."""
    target = machine.resolve(path)
    return [] if isinstance(target, Gap) else list(filter(ADDRESS.fullmatch, target.split("/")))


def _parse_id(text: str) -> int:
    if not re.fullmatch(r"0x([0-9a-f]{4}|[0-9a-f]{6})", text):
        raise ValueError(text)
    return int(text, 16)
