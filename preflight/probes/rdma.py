"""RDMA devices and their ports, for RoCE and InfiniBand alike."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from preflight.checks.gpu.probe import probe_gpu_direct, vendors_on
from preflight.checks.gpu.vendors import VENDORS
from preflight.hardware import pci_id
from preflight.machine import Machine
from preflight.machine.watch import DEVICE_SECONDS, Probe
from preflight.probes.pci import DEVICES, PciBus, addresses_along, numa_node
from preflight.probes.rdma_counters import Counters, count, read_error_counters, read_times_downed
from preflight.probes.rdma_gids import USUAL_SLOTS, Gid, read_gids
from preflight.probes.rdma_gpu_direct import GpuDirect
from preflight.probes.rdma_settings import Settings, probe_settings
from preflight.probes.verbs import Verbs, probe_verbs
from preflight.readings import Gap, Reading, is_absent, known, optional
from preflight.serials import real_serial

CLASS = "/sys/class/infiniband"
NET = "/sys/class/net"
# Up to Linux 6.1, ib_get_eth_speed gives this rate for any link over 40 Gb/s. mlx5 has its own way.
ANY_FAST_ETHERNET = 100
ROCE_HEADER_BYTES = 96  # as the kernel's iboe_get_mtu counts them


@dataclass(frozen=True)
class Nic:
    name: str
    address: str | None  # on the PCI bus
    driver: Reading[str]
    model: Reading[str]
    firmware: Reading[str]
    numa_node: Reading[int]
    is_iwarp: bool = False
    serial: str | None = None


@dataclass(frozen=True)
class Port:
    nic: Nic
    number: int
    link_layer: Reading[str]
    state: Reading[str]
    physical_state: Reading[str]
    rate: Reading[float]  # Gb/s
    gids: Reading[list[Gid]]
    times_downed: Reading[int]
    errors: Reading[Counters]
    # These three are of the network interface under a RoCE port.
    interface: Reading[str]
    mtu: Reading[int]
    carrier_losses: Reading[int]
    manages_nvswitch: bool = False  # as a ConnectX-7 does on a B200 board

    @property
    def name(self) -> str:
        """As NCCL_IB_HCA spells it."""
        return self.nic.name if self.number == 1 else f"{self.nic.name}:{self.number}"

    @property
    def active(self) -> bool:
        return self.state in ("ACTIVE", "ACTIVE_DEFER")

    @property
    def is_roce(self) -> bool:
        return self.link_layer == "Ethernet" and not self.nic.is_iwarp


@dataclass(frozen=True)
class Rdma:
    nics: list[Nic]
    ports: list[Port]
    ignored: dict[str, str | None]  # devices that are there but were not read, and their addresses
    settings: Settings
    verbs: Reading[Verbs]
    gpu_direct: Reading[dict[int, GpuDirect]]  # by the PCI id of the GPUs' vendor


def rdma_mtu(interface_mtu: int) -> int:
    """The packet size that RoCE gets, which sysfs does not show: 1024 from 1500, 4096 from 9000."""
    fitting = (mtu for mtu in (4096, 2048, 1024, 512) if mtu + ROCE_HEADER_BYTES <= interface_mtu)
    return next(fitting, 256)


def probe_rdma(
    machine: Machine, bus: PciBus, ignored: Collection[str] = (), rails: Collection[str] = ()
) -> Rdma:
    names = optional(machine.list_dir(CLASS)) or []
    ignored = {*ignored, *(n for n in names if n not in rails and _is_hosts_vf(machine, n))}
    unread = {name: _address(machine, f"{CLASS}/{name}") for name in names if name in ignored}
    names = [name for name in names if name not in ignored and _is_there(machine, name)]
    # No collective library reads another's file. Without GPUs, jobs may use any of them.
    files = [vendor.collective_config for vendor in vendors_on(bus) or VENDORS.values()]
    settings = probe_settings(machine, filter(None, files))
    if not names:
        nothing = Gap("absent", "an RDMA device")
        return Rdma([], [], unread, settings, nothing, nothing)

    pins = (pin.number or 0 for pin in settings.readable("NCCL_IB_GID_INDEX"))
    read = partial(_ports, machine, bus, gid_slots=max([USUAL_SLOTS, *(pin + 1 for pin in pins)]))
    devices = [Probe(name, partial(read, name), DEVICE_SECONDS) for name in names]
    verbs = Probe("libibverbs", lambda: probe_verbs(machine), DEVICE_SECONDS)
    direct = Probe("GPU-direct support", lambda: probe_gpu_direct(machine), DEVICE_SECONDS)
    machine.memory.watch.run(*devices, verbs, direct)
    found = [
        [_unread_port(d.subject, d.result)] if isinstance(d.result, Gap) else d.result
        for d in devices
    ]
    nics, ports = [ports[0].nic for ports in found], [port for ports in found for port in ports]
    return Rdma(nics, ports, unread, settings, verbs.result, direct.result)


def _is_hosts_vf(machine: Machine, name: str) -> bool:
    """A virtual function whose card is listed too. It has no link or faults of its own."""
    return bool(known(machine.list_dir(f"{CLASS}/{name}/device/physfn/infiniband")))


def _is_there(machine: Machine, name: str) -> bool:
    """A link that leads nowhere is what is left of a device that is going away."""
    return not is_absent(machine.list_dir(f"{CLASS}/{name}"))


def _ports(machine: Machine, bus: PciBus, name: str, gid_slots: int) -> list[Port]:
    path = f"{CLASS}/{name}"
    # Soft-RoCE has no device of its own, but names the network interface that it runs on.
    parent = known(machine.text(f"{path}/parent"))
    address = _address(machine, f"{NET}/{parent}" if parent else f"{path}/device")
    nic = _nic(machine, bus, name, address)
    # Every device has a port 1, so if none can be listed its readings become the gaps.
    listed = known(machine.list_dir(f"{path}/ports")) or []
    numbers = [int(entry) for entry in listed if entry.isdecimal()] or [1]
    return [_port(machine, nic, number, gid_slots) for number in numbers]


def _address(machine: Machine, path: str) -> str | None:
    along = addresses_along(machine, path)
    return along[-1] if along else None


def _nic(machine: Machine, bus: PciBus, name: str, address: str | None) -> Nic:
    path = f"{CLASS}/{name}"
    not_on_pci = Gap("absent", f"{path}/device")
    # ionic's hca_type is the node description, which rdma-ndd makes different for every device.
    card = bus.functions.get(address or "")
    return Nic(
        name=name,
        address=address,
        driver=machine.link_name(f"{DEVICES}/{address}/driver") if address else not_on_pci,
        model=pci_id(card.vendor, card.device) if card else machine.text(f"{path}/hca_type"),
        firmware=machine.text(f"{path}/fw_ver"),
        numa_node=numa_node(machine, address) if address else not_on_pci,
        is_iwarp=machine.read(f"{path}/node_type", _state_name) == "RNIC",
        serial=real_serial(known(machine.text(f"{path}/node_guid"))),
    )


def _port(machine: Machine, nic: Nic, number: int, gid_slots: int) -> Port:
    path = f"{CLASS}/{nic.name}/ports/{number}"
    link_layer = machine.read(f"{path}/link_layer", _link_layer)
    state = machine.read(f"{path}/state", _logical_state)
    is_ethernet = link_layer == "Ethernet"
    gids = read_gids(
        machine, path, gid_slots if is_ethernet else 1, search=is_ethernet and state == "ACTIVE"
    )
    interface = _interface(machine, nic, path, gids) if is_ethernet else Gap("absent", NET)

    def of_interface(name: str, parse: Callable[[str], int]) -> Reading[int]:
        if isinstance(interface, Gap):
            return interface
        return machine.read(f"{NET}/{interface}/{name}", parse)

    rate = machine.read(f"{path}/rate", _rate)
    if rate == ANY_FAST_ETHERNET and not str(nic.driver).startswith("mlx"):
        megabits = known(of_interface("speed", int)) or 0  # -1 while the link is down
        rate = megabits / 1000 if megabits > 0 else rate
    return Port(
        nic=nic,
        number=number,
        link_layer=link_layer,
        state=state,
        physical_state=machine.read(f"{path}/phys_state", _state_name),
        rate=rate,
        gids=gids,
        times_downed=read_times_downed(machine, path),
        errors=read_error_counters(machine, path),
        interface=interface,
        mtu=of_interface("mtu", _mtu),
        carrier_losses=of_interface("carrier_down_count", count),
        manages_nvswitch=(link_layer, rate) == ("InfiniBand", 100)
        and _is_for_switches(machine, nic),
    )


def _is_for_switches(machine: Machine, nic: Nic) -> bool:
    """Fabric Manager finds its ports by this mark too. Product data is slow to read."""
    mark = "SW_MNG"
    kept = machine.excerpt(f"{CLASS}/{nic.name}/device/vpd", lambda vpd: mark * (mark in vpd))
    return kept == mark


def _unread_port(name: str, gap: Gap) -> Port:
    return Port(Nic(name, None, gap, gap, gap, gap), 1, *(gap,) * 10)


def _interface(machine: Machine, nic: Nic, path: str, gids: Reading[list[Gid]]) -> Reading[str]:
    """The one that carries the port's address, which may be a VLAN or a bond."""
    best_first = sorted(known(gids) or [], key=lambda gid: not gid.routable)
    named = machine.text(f"{path}/gid_attrs/ndevs/{best_first[0].index if best_first else 0}")
    if not isinstance(named, Gap):
        return named
    of_device = known(machine.list_dir(f"{CLASS}/{nic.name}/device/net")) or []
    return of_device[0] if len(of_device) == 1 else named


def _state_name(text: str) -> str:
    """`5: LinkUp` gives `LinkUp`."""
    return text.split(": ")[1]


def _logical_state(text: str) -> str:
    name = _state_name(text)
    if name not in ("NOP", "DOWN", "INIT", "ARMED", "ACTIVE", "ACTIVE_DEFER"):
        raise ValueError(text)
    return name


def _link_layer(text: str) -> str:
    if text not in ("Ethernet", "InfiniBand", "Unknown", "Unspecified"):
        raise ValueError(text)
    return text


def _rate(text: str) -> float:
    """`2.5 Gb/sec (1X SDR)` gives 2.5."""
    return float(re.findall(r"^([1-9][0-9]{0,4}(?:\.5)?) Gb/sec", text)[0])


def _mtu(text: str) -> int:
    if not 1280 <= int(text) <= 65536:  # from the least that IPv6 allows
        raise ValueError(text)
    return int(text)
