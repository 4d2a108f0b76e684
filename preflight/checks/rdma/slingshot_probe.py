"""Reads HPE Slingshot NICs. Jobs use them through libfabric, and they have no RDMA device."""

import re
from dataclasses import dataclass

from preflight.checks.pcie.bus_probe import PciBus
from preflight.checks.rdma.probe import SYS_NET, Rdma
from preflight.machine import Machine
from preflight.machine.readings import Reading, optional

CASSINI_IDS = {(0x17DB, 0x0501), (0x1590, 0x0371)}


@dataclass(frozen=True)
class SlingshotInterface:
    """A Slingshot network interface, such as hsn0."""

    name: str
    state: Reading[str]
    megabits: Reading[int]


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
