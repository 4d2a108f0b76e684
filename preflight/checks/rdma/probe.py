"""RDMA devices and their ports, for RoCE and InfiniBand alike."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import Enum
from functools import partial
from ipaddress import IPv6Address

from preflight.checks.gpu.probe import probe_gpu_direct, vendors_on
from preflight.checks.gpu.vendors import VENDORS
from preflight.checks.pcie.bus_probe import DEVICES, PciBus, addresses_along, numa_node
from preflight.checks.rdma.software_probe import (
    GpuDirect,
    Settings,
    Verbs,
    probe_settings,
    probe_verbs,
)
from preflight.machine import Machine
from preflight.machine.deadlines import DEVICE_SECONDS, Probe
from preflight.machine.readings import Gap, Reading, is_absent, known, optional, parsed
from preflight.model.hardware import pci_id
from preflight.model.serial_numbers import real_serial

# MERGED: A port's error counters. Each read may be a firmware command, so only these few are read.
# Those that count congestion (ECN marks, CNPs, pauses, port_xmit_wait) or a job's own mistakes
# (access errors, flushes, no receive buffer) are left out: neither is a fault of the node.


Counters = dict[str, Reading[int]]

RETRY_MICROSECONDS = 600e6


class Trouble(Enum):
    DEVICE = "faults inside the NIC"
    CABLE = "damaged packets"
    TIMEOUT = "unanswered requests"
    LOSS = "lost packets"


TROUBLES = {
    # InfiniBand's own, which mlx5 also keeps for RoCE
    "symbol_error": Trouble.CABLE,
    "port_rcv_errors": Trouble.CABLE,
    "link_error_recovery": Trouble.CABLE,
    "local_link_integrity_errors": Trouble.CABLE,
    "port_xmit_discards": Trouble.LOSS,
    # mlx5; bnxt_re has the last one too
    "rx_icrc_encapsulated": Trouble.CABLE,
    "local_ack_timeout_err": Trouble.TIMEOUT,
    "packet_seq_err": Trouble.LOSS,
    # ionic
    "req_tx_retry_excd_err": Trouble.TIMEOUT,
    "tx_rdma_ack_timeout": Trouble.TIMEOUT,
    "req_rx_pkt_seq_err": Trouble.LOSS,
    "resp_rx_outouf_seq": Trouble.LOSS,  # sic
    "rx_rdma_mtu_discard_pkts": Trouble.LOSS,
    # bnxt_re
    "unrecoverable_err": Trouble.DEVICE,
    "res_tx_pci_err": Trouble.DEVICE,
    "res_rx_pci_err": Trouble.DEVICE,
    "res_mem_err": Trouble.DEVICE,
    "max_retry_exceeded": Trouble.TIMEOUT,
    "rx_roce_discards": Trouble.LOSS,
    # rxe
    "retry_exceeded_err": Trouble.TIMEOUT,
    "rcvd_seq_err": Trouble.LOSS,
}

# These stop at their ceiling rather than wrap. The widths are from the kernel's core/sysfs.c.
CEILINGS = {
    "link_downed": 2**8 - 1,
    "symbol_error": 2**16 - 1,
    "port_rcv_errors": 2**16 - 1,
    "link_error_recovery": 2**8 - 1,
    "local_link_integrity_errors": 2**4 - 1,
    "port_xmit_discards": 2**16 - 1,
}


def read_error_counters(machine: Machine, port_path: str) -> Reading[Counters]:
    counters = {}
    for folder in (f"{port_path}/counters", f"{port_path}/hw_counters"):
        names = machine.list_dir(folder)
        if isinstance(names, Gap) and not is_absent(names):
            return names
        for name in filter(TROUBLES.__contains__, optional(names) or []):
            counters[name] = _counter(machine, f"{folder}/{name}")
    return counters


def read_times_downed(machine: Machine, port_path: str) -> Reading[int]:
    downed = _counter(machine, f"{port_path}/counters/link_downed")
    if is_absent(downed):
        return _counter(machine, f"{port_path}/hw_counters/link_downed")
    return downed


def _counter(machine: Machine, path: str) -> Reading[int]:
    """One that the driver refuses is left alone for a while: each try may log a kernel error."""
    key, now = f"refused {path}", machine.sequence()
    until, refusal = machine.memory.answers.get(key, (now, None))
    data: Reading[bytes] = refusal if now < until else machine.read_bytes(path)
    if isinstance(data, Gap):
        if data.kind == "unreadable" and now >= until:
            machine.memory.answers[key] = now + RETRY_MICROSECONDS, data
        return data
    if data.startswith(b"N/A"):
        fix = "List this device in rdma.ignore, or turn the check off in a profile."
        return Gap("unreadable", path, "the device does not keep it (no PMA)", fix)
    return parsed(data.decode(errors="replace").strip(), count, path)


def count(text: str) -> int:
    if not (text.isdecimal() and len(text) <= 20):
        raise ValueError(text)
    return int(text)


# MERGED: A port's GID table: the addresses that a queue pair can send from.


# Tables fill from the front, and a port flap moves entries a little.
USUAL_SLOTS = 16
MOST_SLOTS = 256  # a queue pair's index is one byte
ROCE_V2 = "RoCE v2"


@dataclass(frozen=True)
class Gid:
    index: int
    address: IPv6Address
    kind: Reading[str]

    @property
    def routable(self) -> bool:
        return not (self.address.ipv4_mapped or self.address).is_link_local

    @property
    def usable(self) -> bool:
        """Whether it crosses a router. RoCE v1 does not, whatever its address."""
        return self.routable and self.kind == ROCE_V2

    @property
    def family(self) -> str:
        """As NCCL_IB_ADDR_FAMILY spells it."""
        return "AF_INET" if self.address.ipv4_mapped else "AF_INET6"

    def __str__(self) -> str:
        return str(self.address.ipv4_mapped or self.address)


def read_gids(machine: Machine, port_path: str, slots: int, search: bool) -> Reading[list[Gid]]:
    """The filled ones of the first `slots`. With `search`, go on until one is routable."""
    gids: list[Gid] = []
    missing = hole = None
    for index in range(MOST_SLOTS):
        if index >= slots and (missing is not None or not search or _has_address(gids)):
            break
        address = machine.read(f"{port_path}/gids/{index}", IPv6Address)
        if isinstance(address, Gap):
            if not is_absent(address):
                return address
            missing = address
            continue
        hole = missing
        # An empty slot's attributes give EINVAL. mlx4 spells an empty slot as the bare prefix.
        if not address.is_unspecified and address != IPv6Address("fe80::"):
            kind = machine.read(f"{port_path}/gid_attrs/types/{index}", _kind)
            gids.append(Gid(index, address, kind))
    # The table may end early, but a slot that is missing from its middle may be the one.
    if hole is not None and not _has_address(gids):
        return hole
    return missing if missing is not None and not gids else gids


def _has_address(gids: list[Gid]) -> bool:
    return any(gid.routable and gid.kind != "RoCE v1" for gid in gids)


def _kind(text: str) -> str:
    return {ROCE_V2: ROCE_V2, "IB/RoCE v1": "RoCE v1", "RoCE v1": "RoCE v1"}[text]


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
