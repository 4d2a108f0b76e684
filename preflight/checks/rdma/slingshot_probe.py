"""HPE Slingshot's NICs. Jobs reach them through libfabric, and they have no RDMA device."""

import re
from dataclasses import dataclass

from preflight.checks.pcie.bus_probe import PciBus
from preflight.checks.rdma.probe import NET, Rdma
from preflight.machine import Machine
from preflight.machine.readings import Reading, optional

CASSINI = {(0x17DB, 0x0501), (0x1590, 0x0371)}


@dataclass(frozen=True)
class Interface:
    name: str
    state: Reading[str]
    megabits: Reading[int]


def probe_slingshot(machine: Machine, bus: PciBus, rdma: Rdma | None) -> list[Interface]:
    """Elsewhere the interfaces are not listed, since containers' come and go with every job."""
    cards = [each for each in bus.functions.values() if (each.vendor, each.device) in CASSINI]
    names = optional(machine.list_dir(NET)) if cards or not (rdma and rdma.nics) else None
    interfaces = [
        Interface(
            name, machine.text(f"{NET}/{name}/operstate"), machine.number(f"{NET}/{name}/speed")
        )
        for name in names or ()
        if re.fullmatch(r"hsn\d+", name)
    ]
    bare = (card for card in cards if not optional(machine.list_dir(f"{card.path}/net")))
    lacking = [Interface(card.address, "without an interface", 0) for card in bare]
    return interfaces + (lacking if len(interfaces) < len(cards) else [])
