"""What is on the PCI bus. This works without any driver, so other probes start from it."""

import re
from dataclasses import dataclass

from preflight.machine import Machine
from preflight.machine.readings import Gap, GapError, Reading, need

DEVICES = "/sys/bus/pci/devices"
ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


@dataclass(frozen=True)
class PciFunction:
    address: str
    vendor: int
    device: int
    kind: int  # class and subclass, such as 0x0200 for Ethernet

    @property
    def path(self) -> str:
        return f"{DEVICES}/{self.address}"


@dataclass(frozen=True)
class PciBus:
    functions: dict[str, PciFunction]
    # While there is a gap, finding no such device does not show that there is none.
    gap: Gap | None = None


def probe_pci(machine: Machine) -> PciBus:
    addresses = machine.list_dir(DEVICES)
    if isinstance(addresses, Gap):
        return PciBus({}, addresses)
    functions, gap = {}, None
    for address in filter(ADDRESS.fullmatch, addresses):
        try:
            vendor, device, code = (
                need(machine.read(f"{DEVICES}/{address}/{name}", _hex))
                for name in ("vendor", "device", "class")
            )
        except GapError as error:
            gap = Gap("unreadable", f"the identity of PCI device {address}", str(error))
        else:
            functions[address] = PciFunction(address, vendor, device, code >> 8)
    return PciBus(functions, gap)


def bound_driver(machine: Machine, function: PciFunction) -> Reading[str]:
    return machine.link_name(f"{function.path}/driver")


def numa_node(machine: Machine, address: str) -> Reading[int]:
    """-1 where the firmware gives no affinity."""
    return machine.number(f"{DEVICES}/{address}/numa_node")


def addresses_along(machine: Machine, path: str) -> list[str]:
    """The PCI functions on the way to a sysfs device, from the root port down."""
    target = machine.resolve(path)
    return [] if isinstance(target, Gap) else list(filter(ADDRESS.fullmatch, target.split("/")))


def _hex(text: str) -> int:
    if not re.fullmatch(r"0x([0-9a-f]{4}|[0-9a-f]{6})", text):
        raise ValueError(text)
    return int(text, 16)
