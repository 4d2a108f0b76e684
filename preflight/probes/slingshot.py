"""HPE Slingshot's NICs. Jobs reach them through libfabric, and they have no RDMA device."""

import re
from dataclasses import dataclass

from preflight.machine import Machine
from preflight.probes.pci import PciBus
from preflight.probes.rdma import NET, Rdma
from preflight.readings import Reading, optional

CASSINI = {(0x17DB, 0x0501), (0x1590, 0x0371), (0x1590, 0x0372)}


@dataclass(frozen=True)
class Interface:
    name: str
    state: Reading[str]
    megabits: Reading[int]


def probe_slingshot(machine: Machine, bus: PciBus, rdma: Rdma | None) -> list[Interface]:
    """Elsewhere the interfaces are not listed, since containers' come and go with every job."""
    has_cassini = any((each.vendor, each.device) in CASSINI for each in bus.functions.values())
    names = optional(machine.list_dir(NET)) if has_cassini or not (rdma and rdma.nics) else None
    return [
        Interface(
            name, machine.text(f"{NET}/{name}/operstate"), machine.number(f"{NET}/{name}/speed")
        )
        for name in names or ()
        if re.fullmatch(r"hsn\d+", name)
    ]
