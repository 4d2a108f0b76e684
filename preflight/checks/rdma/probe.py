"""Reads RoCE and InfiniBand devices from sysfs, with their ports, GIDs and error counters.

Slingshot NICs have no RDMA device, so their network interfaces are read instead.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from ipaddress import IPv6Address

from preflight.checks.gpu.probe import find_vendors_on_bus, probe_gpu_direct
from preflight.checks.gpu.vendors import VENDORS
from preflight.checks.pcie.probe import PCI_DEVICES, PciBus, read_numa_node, read_pci_ancestry
from preflight.checks.rdma.counter_probe import (
    Counters,
    parse_count,
    read_congestion,
    read_counter,
)
from preflight.checks.rdma.software_probe import (
    GpuDirect,
    NcclSettings,
    Verbs,
    probe_nccl_settings,
    probe_verbs,
)
from preflight.machine import Machine
from preflight.machine.deadlines import DEVICE_SECONDS, Probe
from preflight.machine.missing_readings import (
    Gap,
    Lazy,
    Reading,
    is_absent,
    known,
    optional,
)
from preflight.model.hardware import pci_id, valid_serial

SYS_INFINIBAND = "/sys/class/infiniband"
SYS_NET = "/sys/class/net"
# Up to Linux 6.1, ib_get_eth_speed reports this for any link over 40 Gb/s. mlx5 does not use it.
CAPPED_ETHERNET_GBPS = 100
ROCE_HEADER_BYTES = 96  # as the kernel's iboe_get_mtu counts them
# A GID table fills from the front, and a link flap moves its entries only a little.
DEFAULT_GID_SLOTS = 16
MAX_GID_SLOTS = 256  # a queue pair's GID index is one byte
ROCE_V2 = "RoCE v2"
CASSINI_IDS = {(0x17DB, 0x0501), (0x1590, 0x0371)}  # Slingshot NICs
_LINK_LAYERS = ("Ethernet", "InfiniBand", "Unknown", "Unspecified")
_STATES = ("NOP", "DOWN", "INIT", "ARMED", "ACTIVE", "ACTIVE_DEFER")
_EMPTY_GIDS = (IPv6Address("::"), IPv6Address("fe80::"))
_GID_TYPES = {ROCE_V2: ROCE_V2, "IB/RoCE v1": "RoCE v1", "RoCE v1": "RoCE v1"}


class ErrorKind(Enum):
    """What an error counter counts. The value is the label used in findings."""

    DEVICE = "internal NIC errors"
    CABLE = "damaged packets"
    TIMEOUT = "request timeouts"
    LOSS = "lost packets"


# The error counters that are read. There are few, because each read may be a firmware command.
# Counters of congestion (ECN marks, CNPs, pauses, port_xmit_wait) and of a job's own mistakes
# (access errors, flushes, no receive buffer) are left out, since neither is a fault of the node.
ERROR_COUNTERS = {
    # InfiniBand's standard counters, which mlx5 also keeps for RoCE
    "symbol_error": ErrorKind.CABLE,
    "port_rcv_errors": ErrorKind.CABLE,
    "link_error_recovery": ErrorKind.CABLE,
    "local_link_integrity_errors": ErrorKind.CABLE,
    "port_xmit_discards": ErrorKind.LOSS,
    # mlx5; bnxt_re has the last one too
    "rx_icrc_encapsulated": ErrorKind.CABLE,
    "local_ack_timeout_err": ErrorKind.TIMEOUT,
    "packet_seq_err": ErrorKind.LOSS,
    # ionic
    "req_tx_retry_excd_err": ErrorKind.TIMEOUT,
    "tx_rdma_ack_timeout": ErrorKind.TIMEOUT,
    "req_rx_pkt_seq_err": ErrorKind.LOSS,
    "resp_rx_outouf_seq": ErrorKind.LOSS,  # sic
    "rx_rdma_mtu_discard_pkts": ErrorKind.LOSS,
    # bnxt_re
    "unrecoverable_err": ErrorKind.DEVICE,
    "res_tx_pci_err": ErrorKind.DEVICE,
    "res_rx_pci_err": ErrorKind.DEVICE,
    "res_mem_err": ErrorKind.DEVICE,
    "max_retry_exceeded": ErrorKind.TIMEOUT,
    "rx_roce_discards": ErrorKind.LOSS,
    # rxe
    "retry_exceeded_err": ErrorKind.TIMEOUT,
    "rcvd_seq_err": ErrorKind.LOSS,
}

# These counters saturate instead of wrapping. The widths are from the kernel's core/sysfs.c.
COUNTER_MAXIMUMS = {
    "link_downed": 2**8 - 1,
    "symbol_error": 2**16 - 1,
    "port_rcv_errors": 2**16 - 1,
    "link_error_recovery": 2**8 - 1,
    "local_link_integrity_errors": 2**4 - 1,
    "port_xmit_discards": 2**16 - 1,
}


@dataclass(frozen=True)
class Gid:
    """One entry of a port's GID table: an address that a queue pair can send from."""

    index: int
    address: IPv6Address
    kind: Reading[str]

    @property
    def routable(self) -> bool:
        return not (self.address.ipv4_mapped or self.address).is_link_local

    @property
    def usable(self) -> bool:
        """Whether its traffic can cross a router. RoCE v1 cannot, whatever its address."""
        return self.routable and self.kind == ROCE_V2

    @property
    def family(self) -> str:
        """The address family, as written in NCCL_IB_ADDR_FAMILY."""
        return "AF_INET" if self.address.ipv4_mapped else "AF_INET6"

    def __str__(self) -> str:
        return str(self.address.ipv4_mapped or self.address)


@dataclass(frozen=True, eq=False)
class Nic:
    """An RDMA device, such as mlx5_0."""

    name: str
    address: str | None  # on the PCI bus
    driver: Reading[str]
    model: Reading[str]
    is_iwarp: bool
    firmware: Lazy[Reading[str]] = Lazy()
    numa_node: Lazy[Reading[int]] = Lazy()
    serial: Lazy[str | None] = Lazy()


@dataclass(frozen=True, eq=False)
class Port:
    """One port of an RDMA device."""

    nic: Nic
    number: int
    link_layer: Reading[str]
    state: Reading[str]
    rate: Reading[float]  # Gb/s
    gids: Reading[list[Gid]]
    times_downed: Reading[int]
    # These three describe the network interface under a RoCE port.
    interface: Reading[str]
    mtu: Reading[int]
    carrier_losses: Reading[int]
    physical_state: Lazy[Reading[str]] = Lazy()
    errors: Lazy[Reading[Counters]] = Lazy()

    @property
    def name(self) -> str:
        """The port's name, as written in NCCL_IB_HCA."""
        return self.nic.name if self.number == 1 else f"{self.nic.name}:{self.number}"

    @property
    def active(self) -> bool:
        return self.state in ("ACTIVE", "ACTIVE_DEFER")

    @property
    def is_roce(self) -> bool:
        return self.link_layer == "Ethernet" and not self.nic.is_iwarp


@dataclass(frozen=True)
class Rdma:
    """A node's RDMA devices, and the software through which jobs use them."""

    nics: list[Nic]
    ports: list[Port]
    ignored: dict[str, str | None]  # the PCI address of each device that was not read
    settings: NcclSettings
    verbs: Reading[Verbs]
    gpu_direct: Reading[dict[int, GpuDirect]]  # by the PCI id of the GPUs' vendor
    nvswitch_ports: frozenset[str] = frozenset()  # they manage NVSwitches, as on a B200 board
    congestion: dict[str, Counters] = field(default_factory=dict)  # by port; none in a recheck


@dataclass(frozen=True)
class SlingshotInterface:
    """A Slingshot network interface, such as hsn0."""

    name: str
    state: Reading[str]
    megabits: Reading[int]


def rdma_mtu(interface_mtu: int) -> int:
    """Return RoCE's MTU, which sysfs does not show: 1024 for 1500, and 4096 for 9000."""
    fitting = (mtu for mtu in (4096, 2048, 1024, 512) if mtu + ROCE_HEADER_BYTES <= interface_mtu)
    return next(fitting, 256)


def probe_rdma(
    machine: Machine,
    bus: PciBus,
    ignored: Collection[str] = (),
    rails: Collection[str] = (),
    last: Rdma | None = None,
) -> Rdma:
    """Read all RDMA devices but `ignored`, and the host's virtual functions only if in `rails`.

    `last` saves reading a card's VPD, which is slow.
    """
    names = optional(machine.list_dir(SYS_INFINIBAND)) or []
    skipped = {
        name: _pci_address(machine, f"{SYS_INFINIBAND}/{name}")
        for name in names
        if (name not in rails and _is_host_vf(machine, name)) or name in ignored
    }
    names = [name for name in names if name not in skipped and _device_exists(machine, name)]
    # RCCL and NCCL each read only their own file. On a node without GPUs, jobs may use either.
    files = [vendor.collective_config for vendor in find_vendors_on_bus(bus) or VENDORS.values()]
    settings = probe_nccl_settings(machine, filter(None, files))
    if not names:
        no_device = Gap("absent", "an RDMA device")
        return Rdma([], [], skipped, settings, no_device, no_device)

    pinned = [pin.number or 0 for pin in settings.readable("NCCL_IB_GID_INDEX")]
    gid_slots = max(DEFAULT_GID_SLOTS, max(pinned, default=0) + 1)
    read_ports = partial(_read_ports, machine, bus, gid_slots=gid_slots)
    devices = [Probe(name, partial(read_ports, name), DEVICE_SECONDS) for name in names]
    verbs = Probe("libibverbs", lambda: probe_verbs(machine), DEVICE_SECONDS)
    gpu_direct = Probe("GPU-direct support", lambda: probe_gpu_direct(machine), DEVICE_SECONDS)
    # These are probes of their own, so that a slow ethtool uses up no device's deadline.
    counters = [
        Probe(name, partial(read_congestion, machine, f"{SYS_INFINIBAND}/{name}"), DEVICE_SECONDS)
        for name in (names if machine.runs_commands else ())
    ]
    machine.probe_state.watchdog.run(*devices, verbs, gpu_direct, *counters)
    nics, ports = [], []
    for device in devices:
        own = device.result
        if isinstance(own, Gap):  # a port of which nothing is known
            own = [
                Port(Nic(device.subject, None, own, own, False, own, own, None), 1, *(own,) * 10)
            ]
        nics.append(own[0].nic)
        ports += own
    marked = (port.name for port in ports if _manages_nvswitch(machine, port))
    nvswitch_ports = last.nvswitch_ports if last else frozenset(marked)
    congestion = {probe.subject: known(probe.result) or {} for probe in counters}
    return Rdma(
        nics, ports, skipped, settings, verbs.result, gpu_direct.result, nvswitch_ports, congestion
    )


def probe_slingshot(machine: Machine, bus: PciBus, rdma: Rdma | None) -> list[SlingshotInterface]:
    """Return the Slingshot interfaces, with a placeholder for each card that lacks one."""
    cards = [card for card in bus.functions.values() if (card.vendor, card.device) in CASSINI_IDS]
    # Other nodes' interfaces are not listed, since containers add and remove some with every job.
    if not cards and rdma and rdma.nics:
        return []
    interfaces = [
        SlingshotInterface(
            name,
            state=machine.text(f"{SYS_NET}/{name}/operstate"),
            megabits=machine.number(f"{SYS_NET}/{name}/speed"),
        )
        for name in optional(machine.list_dir(SYS_NET)) or ()
        if re.fullmatch(r"hsn\d+", name)
    ]
    missing = [
        SlingshotInterface(card.address, "missing its network interface", 0)
        for card in cards
        if not optional(machine.list_dir(f"{card.path}/net"))
    ]
    return interfaces + missing if len(interfaces) < len(cards) else interfaces


def _is_host_vf(machine: Machine, name: str) -> bool:
    """Return whether this is a virtual function of a listed device, whose link it shares."""
    return bool(known(machine.list_dir(f"{SYS_INFINIBAND}/{name}/device/physfn/infiniband")))


def _device_exists(machine: Machine, name: str) -> bool:
    """Return False for the dangling link that remains while a device is being removed."""
    return not is_absent(machine.list_dir(f"{SYS_INFINIBAND}/{name}"))


def _read_ports(machine: Machine, bus: PciBus, name: str, gid_slots: int) -> list[Port]:
    path = f"{SYS_INFINIBAND}/{name}"
    # Soft-RoCE has no device of its own, but names the network interface that it runs on.
    parent = known(machine.text(f"{path}/parent"))
    address = _pci_address(machine, f"{SYS_NET}/{parent}" if parent else f"{path}/device")
    not_on_pci = Gap("absent", f"{path}/device")
    card = bus.functions.get(address or "")
    nic = Nic(
        name=name,
        address=address,
        driver=machine.link_name(f"{PCI_DEVICES}/{address}/driver") if address else not_on_pci,
        # ionic's hca_type is the node description, which rdma-ndd makes different for every device.
        model=pci_id(card.vendor, card.device) if card else machine.text(f"{path}/hca_type"),
        firmware=machine.defer(machine.text, f"{path}/fw_ver"),
        numa_node=machine.defer(read_numa_node, machine, address) if address else not_on_pci,
        is_iwarp=machine.read(f"{path}/node_type", _parse_state_name) == "RNIC",
        serial=machine.defer(lambda: valid_serial(known(machine.text(f"{path}/node_guid")))),
    )
    # Every device has a port 1, so if the ports cannot be listed, reading it gives the gaps.
    listed = known(machine.list_dir(f"{path}/ports")) or []
    numbers = [int(entry) for entry in listed if entry.isdecimal()] or [1]
    return [_read_port(machine, nic, number, gid_slots) for number in numbers]


def _pci_address(machine: Machine, path: str) -> str | None:
    addresses = read_pci_ancestry(machine, path)
    return addresses[-1] if addresses else None


def _read_port(machine: Machine, nic: Nic, number: int, gid_slots: int) -> Port:
    path = f"{SYS_INFINIBAND}/{nic.name}/ports/{number}"
    link_layer = machine.read(f"{path}/link_layer", partial(_one_of, _LINK_LAYERS))
    state = machine.read(f"{path}/state", lambda text: _one_of(_STATES, _parse_state_name(text)))
    is_ethernet = link_layer == "Ethernet"
    slots = gid_slots if is_ethernet else 1
    gids = _read_gids(machine, path, slots, search=is_ethernet and state == "ACTIVE")
    interface = _find_interface(machine, nic, path, gids) if is_ethernet else Gap("absent", SYS_NET)

    def read_interface_file(name: str, parse: Callable[[str], int]) -> Reading[int]:
        if isinstance(interface, Gap):
            return interface
        return machine.read(f"{SYS_NET}/{interface}/{name}", parse)

    rate = machine.read(f"{path}/rate", _parse_rate)
    if rate == CAPPED_ETHERNET_GBPS and not str(nic.driver).startswith("mlx"):
        megabits = known(read_interface_file("speed", int)) or 0  # -1 while the link is down
        rate = megabits / 1000 if megabits > 0 else rate
    downed = read_counter(machine, f"{path}/counters/link_downed")
    if is_absent(downed):
        downed = read_counter(machine, f"{path}/hw_counters/link_downed")
    return Port(
        nic=nic,
        number=number,
        link_layer=link_layer,
        state=state,
        physical_state=machine.defer(machine.read, f"{path}/phys_state", _parse_state_name),
        rate=rate,
        gids=gids,
        times_downed=downed,
        errors=machine.defer(_read_error_counters, machine, path),
        interface=interface,
        mtu=read_interface_file("mtu", _parse_mtu),
        carrier_losses=read_interface_file("carrier_down_count", parse_count),
    )


def _manages_nvswitch(machine: Machine, port: Port) -> bool:
    """Look for the mark by which Fabric Manager finds its ports, on the few that may have it."""
    if (port.link_layer, port.rate) != ("InfiniBand", 100):
        return False
    vpd, mark = f"{SYS_INFINIBAND}/{port.nic.name}/device/vpd", "SW_MNG"
    return machine.excerpt(vpd, lambda text: mark if mark in text else "") == mark


def _find_interface(
    machine: Machine, nic: Nic, path: str, gids: Reading[list[Gid]]
) -> Reading[str]:
    """Return the network interface that has the port's address, which may be a VLAN or a bond."""
    best = max(known(gids) or [], key=lambda gid: gid.routable, default=None)
    gid_interface = machine.text(f"{path}/gid_attrs/ndevs/{best.index if best else 0}")
    if not isinstance(gid_interface, Gap):
        return gid_interface
    interfaces = known(machine.list_dir(f"{SYS_INFINIBAND}/{nic.name}/device/net")) or []
    return interfaces[0] if len(interfaces) == 1 else gid_interface


def _read_error_counters(machine: Machine, port_path: str) -> Reading[Counters]:
    counters = {}
    for folder in (f"{port_path}/counters", f"{port_path}/hw_counters"):
        names = machine.list_dir(folder)
        if isinstance(names, Gap) and not is_absent(names):
            return names
        for name in filter(ERROR_COUNTERS.__contains__, optional(names) or []):
            counters[name] = read_counter(machine, f"{folder}/{name}")
    return counters


def _read_gids(machine: Machine, port_path: str, slots: int, search: bool) -> Reading[list[Gid]]:
    """Read the GIDs in the first `slots` slots. With `search`, go on until one is routable."""
    gids: list[Gid] = []
    missing = None  # the last slot whose file did not exist
    hole = None  # the same, if a later slot does exist
    for index in range(MAX_GID_SLOTS):
        if index >= slots and (missing is not None or not search or _has_address(gids)):
            break
        address = machine.read(f"{port_path}/gids/{index}", _parse_gid)
        if isinstance(address, Gap):
            if not is_absent(address):
                return address
            if _has_address(gids):  # the table has ended
                break
            missing = address
            continue
        hole = missing
        # An empty slot's attributes give EINVAL. mlx4 shows an empty slot as the bare prefix.
        if address not in _EMPTY_GIDS:
            kind = machine.read(f"{port_path}/gid_attrs/types/{index}", _GID_TYPES.__getitem__)
            gids.append(Gid(index, address, kind))
    # The table may end early, but a slot that is missing from its middle may hold the address.
    if hole is not None and not _has_address(gids):
        return hole
    return missing if missing is not None and not gids else gids


def _has_address(gids: list[Gid]) -> bool:
    return any(gid.routable and gid.kind != "RoCE v1" for gid in gids)


def _parse_gid(text: str) -> IPv6Address:
    """Parse a GID. sysfs gives all 32 digits, for which the general parser is ten times slower."""
    return IPv6Address(bytes.fromhex(text.replace(":", "")) if len(text) == 39 else text)


def _parse_state_name(text: str) -> str:
    """Parse `5: LinkUp` as `LinkUp`."""
    return text.split(": ")[1]


def _one_of(allowed: Collection[str], text: str) -> str:
    if text not in allowed:
        raise ValueError(text)
    return text


def _parse_rate(text: str) -> float:
    """Parse `2.5 Gb/sec (1X SDR)` as 2.5."""
    return float(re.findall(r"^([1-9][0-9]{0,4}(?:\.5)?) Gb/sec", text)[0])


def _parse_mtu(text: str) -> int:
    if not 1280 <= int(text) <= 65536:  # 1280 is the minimum for IPv6
        raise ValueError(text)
    return int(text)
