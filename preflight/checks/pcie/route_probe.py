"""The PCIe route from the root port down to each GPU and NIC."""

import re
import struct
from collections.abc import Callable
from dataclasses import dataclass

from preflight.checks.gpu.readings import Gpus
from preflight.checks.pcie.bus_probe import ADDRESS, DEVICES
from preflight.checks.rdma.probe import Rdma
from preflight.machine import Machine
from preflight.machine.pci_config_space import HEAD_BYTES, SIZE, capabilities
from preflight.machine.readings import Gap, Reading, need

ACS, ATS = 0x000D, 0x000F
NOT_READ = Gap("absent", "its config space", "was not read")


@dataclass(frozen=True)
class Hop:
    """One PCI function on a route. Speeds are in GT/s."""

    address: str
    speed: Reading[float]
    max_speed: Reading[float]
    width: Reading[int]
    max_width: Reading[int]
    correctable: Reading[int]
    nonfatal: Reading[int]
    fatal: Reading[int]
    controls: Reading[dict[int, int]]  # the control word of ACS and ATS, where it has them


@dataclass(frozen=True)
class Route:
    root_complex: str
    hops: list[Hop]  # the device itself comes last
    iommu_mode: Reading[str]

    @property
    def device(self) -> Hop:
        return self.hops[-1]

    @property
    def links(self) -> list[tuple[Hop, Hop]]:
        """Both ends of each link. The step inside a switch, between its two ports, is not one."""
        return list(zip(self.hops[-2::-2], self.hops[::-2], strict=False))[::-1]

    @property
    def switch(self) -> str | None:
        """The one next to the root port. Those below it may be inside the card."""
        return self.hops[1].address if len(self.hops) > 3 else None

    def shared_hops(self, other: "Route") -> int:
        """Two or more means a common switch, whose upstream port follows the root port."""
        return sum(a.address == b.address for a, b in zip(self.hops, other.hops, strict=False))


def probe_routes(
    machine: Machine, gpus: Gpus | None, rdma: Rdma | None
) -> dict[str, Reading[Route]]:
    addresses = [gpu.address for gpu in gpus.devices] if gpus else []
    addresses += [nic.address for nic in rdma.nics if nic.address] if rdma else []
    # Reading config space wakes a sleeping device, so only where ACS can matter.
    has_both = bool(gpus and gpus.devices and rdma and rdma.nics)
    untouched = {gpu.address for gpu in gpus.devices} if gpus else set()

    def route(address: str) -> Route:
        return probe_route(machine, address, lambda hop: has_both and hop not in untouched)

    return machine.memory.watch.each(dict.fromkeys(addresses), route)


def probe_route(
    machine: Machine, address: str, wants_config: Callable[[str], bool] = lambda _: True
) -> Route:
    *above, _ = need(machine.resolve(f"{DEVICES}/{address}")).split("/")
    return Route(
        root_complex=next((part for part in above if re.match(r"pci\w+:", part)), ""),
        hops=[
            _hop(machine, each, wants_config(each))
            for each in (*filter(ADDRESS.fullmatch, above), address)
        ],
        iommu_mode=machine.text(f"{DEVICES}/{address}/iommu_group/type"),
    )


def _hop(machine: Machine, address: str, with_config: bool) -> Hop:
    path = f"{DEVICES}/{address}"
    return Hop(
        address=address,
        speed=machine.read(f"{path}/current_link_speed", _speed),
        max_speed=machine.read(f"{path}/max_link_speed", _speed),
        width=machine.read(f"{path}/current_link_width", _width),
        max_width=machine.read(f"{path}/max_link_width", _width),
        correctable=machine.read(f"{path}/aer_dev_correctable", _total),
        nonfatal=machine.read(f"{path}/aer_dev_nonfatal", _total),
        fatal=machine.read(f"{path}/aer_dev_fatal", _total),
        controls=_controls(machine, f"{path}/config") if with_config else NOT_READ,
    )


def _speed(text: str) -> float:
    """`32.0 GT/s PCIe`, or `8 GT/s` from an older kernel."""
    return float(re.findall(r"^(\d{1,3}(?:\.\d)?) GT/s", text)[0])


def _width(text: str) -> int:
    """0, 63 and 255 are what a register reads as when there is nothing to say."""
    if int(text) not in (1, 2, 4, 8, 12, 16, 32):
        raise ValueError(text)
    return int(text)


def _total(counters: str) -> int:
    return int(re.findall(r"^TOTAL_ERR_\w+ (\d{1,20})$", counters, re.M)[0])


def _controls(machine: Machine, path: str) -> Reading[dict[int, int]]:
    config = machine.read_bytes(path)
    if isinstance(config, Gap):
        return config
    return controls_in(config, path)


def controls_in(config: bytes, path: str) -> Reading[dict[int, int]]:
    if len(config) != SIZE:
        fix = "Run it as root." if len(config) == 64 else None
        return Gap("unreadable", path, f"it gave {len(config)} of {SIZE} bytes", fix)
    try:
        heads = list(capabilities(lambda offset: config[offset : offset + HEAD_BYTES]))
    except ValueError:
        return Gap("unreadable", path, "its list of capabilities is damaged")
    found = (struct.unpack("<H4xH", head) for head in heads)
    return {kind: control for kind, control in found if kind in (ACS, ATS)}
