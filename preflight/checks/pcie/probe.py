"""Lists the devices on the PCI bus, and reads the bridges and links above each GPU and NIC."""

import re
import struct
from dataclasses import dataclass
from functools import cache, partial

from preflight.machine import Machine
from preflight.machine.files import CONFIG_SPACE_BYTES, HEADER_BYTES, capability_headers
from preflight.machine.missing_readings import Gap, GapError, Lazy, Reading, need

PCI_DEVICES = "/sys/bus/pci/devices"
ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
# The ids of two extended capabilities.
ACS = 0x000D  # Access Control Services
ATS = 0x000F  # Address Translation Services
UNPRIVILEGED_CONFIG_BYTES = 64  # all of config space that a user other than root may read
CARD_CLASSES = (0x02, 0x03, 0x12)  # network, display and accelerator
NOT_READ = Gap("absent", "the PCI config space", "was not read")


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


@dataclass(frozen=True, eq=False)
class Hop:
    """One PCI function on a route. Speeds are in GT/s."""

    address: str
    speed: Lazy[Reading[float]] = Lazy()
    max_speed: Lazy[Reading[float]] = Lazy()
    width: Lazy[Reading[int]] = Lazy()
    max_width: Lazy[Reading[int]] = Lazy()
    correctable: Lazy[Reading[int]] = Lazy()
    nonfatal: Lazy[Reading[int]] = Lazy()
    fatal: Lazy[Reading[int]] = Lazy()
    controls: Lazy[Reading[dict[int, int]]] = Lazy()  # of ACS and ATS, where it has them


@dataclass(frozen=True)
class Route:
    """The PCI functions from a root port down to one device."""

    root_complex: str
    hops: list[Hop]  # the device itself comes last
    iommu_mode: Lazy[Reading[str]] = Lazy()

    @property
    def device(self) -> Hop:
        return self.hops[-1]

    @property
    def links(self) -> list[tuple[Hop, Hop]]:
        """Both ends of each link, from the root port down. The inside of a switch is no link."""
        upper_ends, lower_ends = self.hops[-2::-2], self.hops[::-2]  # both from the device up
        return list(zip(upper_ends, lower_ends, strict=False))[::-1]

    @property
    def switch(self) -> str | None:
        """The address of the switch next to the root port. Lower ones may be inside the card."""
        return self.hops[1].address if len(self.hops) > 3 else None

    def shared_hops(self, other: "Route") -> int:
        """Return how many hops two routes share. Two or more means that they share a switch."""
        pairs = zip(self.hops, other.hops, strict=False)
        return sum(ours.address == theirs.address for ours, theirs in pairs)


def probe_pci(machine: Machine, last: PciBus | None = None) -> PciBus:
    """Read the identity of every function. It needs no driver, so other probes start from it.

    A server has hundreds that are no GPU or NIC. Those in `last` need only still be listed.
    """
    addresses = machine.list_dir(PCI_DEVICES)
    if isinstance(addresses, Gap):
        return PciBus({}, addresses)
    functions = {}
    gap = None
    for address in filter(ADDRESS.fullmatch, addresses):
        function = last.functions.get(address) if last else None
        if function and function.kind >> 8 not in CARD_CLASSES:
            functions[address] = function
            continue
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


def probe_routes(
    machine: Machine, gpus: list[str], nics: list[str | None]
) -> dict[str, Reading[Route]]:
    """Read the route to each of these addresses. A NIC that is not on the bus has None."""
    # A GPU and its NIC share bridges, which are read once.
    cached_hop = cache(partial(read_hop, machine))

    def read_route(address: str) -> Route:
        *above, _ = need(machine.resolve(f"{PCI_DEVICES}/{address}")).split("/")
        hops = (*filter(ADDRESS.fullmatch, above), address)
        return Route(
            root_complex=next((part for part in above if re.match(r"pci\w+:", part)), ""),
            # Reading config space wakes a sleeping device, so do it only where ACS can matter.
            hops=[cached_hop(hop, bool(gpus and nics) and hop not in gpus) for hop in hops],
            iommu_mode=machine.defer(machine.text, f"{PCI_DEVICES}/{address}/iommu_group/type"),
        )

    addresses = dict.fromkeys(filter(None, [*gpus, *nics]))
    return machine.probe_state.watchdog.probe_each(addresses, read_route)


def read_hop(machine: Machine, address: str, with_config: bool = True) -> Hop:
    """Read the link and error counters of one PCI function, and optionally its config space."""
    path, defer, read = f"{PCI_DEVICES}/{address}", machine.defer, machine.read
    return Hop(
        address=address,
        speed=defer(read, f"{path}/current_link_speed", _parse_speed),
        max_speed=defer(read, f"{path}/max_link_speed", _parse_speed),
        width=defer(read, f"{path}/current_link_width", _parse_width),
        max_width=defer(read, f"{path}/max_link_width", _parse_width),
        correctable=defer(read, f"{path}/aer_dev_correctable", _parse_aer_total),
        nonfatal=defer(read, f"{path}/aer_dev_nonfatal", _parse_aer_total),
        fatal=defer(read, f"{path}/aer_dev_fatal", _parse_aer_total),
        controls=defer(_read_controls, machine, f"{path}/config") if with_config else NOT_READ,
    )


def _read_controls(machine: Machine, path: str) -> Reading[dict[int, int]]:
    """Return the control words of ACS and ATS in a config space, by capability id."""
    if isinstance(config := machine.read_bytes(path), Gap):
        return config
    if len(config) != CONFIG_SPACE_BYTES:
        why = f"it gave {len(config)} of {CONFIG_SPACE_BYTES} bytes"
        needs_root = len(config) == UNPRIVILEGED_CONFIG_BYTES
        fix = "Run preflight as root." if needs_root else None
        return Gap("unreadable", path, why, fix, needs_root)
    try:
        heads = list(capability_headers(lambda offset: config[offset : offset + HEADER_BYTES]))
    except ValueError:
        return Gap("unreadable", path, "its list of capabilities is damaged")
    ids_and_controls = (struct.unpack("<H4xH", head) for head in heads)
    return {kind: control for kind, control in ids_and_controls if kind in (ACS, ATS)}


def _parse_id(text: str) -> int:
    if not re.fullmatch(r"0x([0-9a-f]{4}|[0-9a-f]{6})", text):
        raise ValueError(text)
    return int(text, 16)


def _parse_speed(text: str) -> float:
    """Parse `32.0 GT/s PCIe`, or `8 GT/s` from an older kernel."""
    return float(re.findall(r"^(\d{1,3}(?:\.\d)?) GT/s", text)[0])


def _parse_width(text: str) -> int:
    """Parse a number of lanes. Reject 0, 63 and 255, which a register without a link reads as."""
    if int(text) not in (1, 2, 4, 8, 12, 16, 32):
        raise ValueError(text)
    return int(text)


def _parse_aer_total(counters: str) -> int:
    return int(re.findall(r"^TOTAL_ERR_\w+ (\d{1,20})$", counters, re.M)[0])
