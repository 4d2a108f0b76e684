"""Finds AMD Pensando AI NICs (Pollara) by PCI id, since their RDMA device names vary."""

from dataclasses import dataclass

from preflight.checks.ainic.nicctl import NicctlCard, probe_nicctl
from preflight.checks.pcie.bus_probe import PciBus, read_driver_name
from preflight.machine import Machine
from preflight.machine.readings import Gap, GapError, Reading
from preflight.model.hardware import PENSANDO

# A card also shows bridges and a management function, under other ids.
ETHERNET_FUNCTION = 0x1002
ETHERNET_VIRTUAL_FUNCTION = 0x1003


@dataclass(frozen=True)
class Ainic:
    """One AI NIC, identified by the PCI address of its Ethernet function."""

    address: str
    driver: Reading[str]
    is_virtual: bool
    nicctl: Reading[NicctlCard]


def probe_ainics(machine: Machine, bus: PciBus) -> list[Ainic]:
    """Return the AI NICs on the PCI bus, each with its driver and what `nicctl` reports."""
    pensando = [function for function in bus.functions.values() if function.vendor == PENSANDO]
    cards = [function for function in pensando if function.device == ETHERNET_FUNCTION]
    if not cards:  # a guest sees only virtual functions, which on a host do not count as cards
        no_nicctl = Gap("absent", "nicctl", "cannot reach a card from inside a virtual machine")
        return [
            Ainic(function.address, read_driver_name(machine, function), True, no_nicctl)
            for function in pensando
            if function.device == ETHERNET_VIRTUAL_FUNCTION
        ]
    drivers = {card.address: read_driver_name(machine, card) for card in cards}
    try:
        nicctl_cards = probe_nicctl(machine)
        gap = Gap("unreadable", "`nicctl show card`", "its output does not list this card")
    except GapError as error:
        nicctl_cards, gap = {}, error.gap
    return [
        Ainic(address, driver, False, nicctl_cards.get(address, gap))
        for address, driver in drivers.items()
    ]
