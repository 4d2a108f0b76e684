"""AMD Pensando AI NICs (Pollara), found by PCI vendor since their device names vary."""

from dataclasses import dataclass

from preflight.checks.ainic.nicctl import Card, probe_nicctl
from preflight.checks.pcie.bus_probe import PciBus, bound_driver
from preflight.machine import Machine
from preflight.machine.readings import Gap, GapError, Reading
from preflight.model.hardware import PENSANDO

# A card also shows bridges and a management function, under other ids.
ETHERNET_FUNCTION = 0x1002
ETHERNET_VIRTUAL_FUNCTION = 0x1003


@dataclass(frozen=True)
class Ainic:
    address: str
    driver: Reading[str]
    is_virtual: bool
    nicctl: Reading[Card]


def probe_ainics(machine: Machine, bus: PciBus) -> list[Ainic]:
    pensando = [function for function in bus.functions.values() if function.vendor == PENSANDO]
    cards = [function for function in pensando if function.device == ETHERNET_FUNCTION]
    if not cards:  # a guest sees only virtual functions; on a host they are not cards of their own
        out_of_reach = Gap("absent", "nicctl", "cannot reach a card from inside a guest")
        functions = (f for f in pensando if f.device == ETHERNET_VIRTUAL_FUNCTION)
        return [Ainic(f.address, bound_driver(machine, f), True, out_of_reach) for f in functions]
    drivers = {card.address: bound_driver(machine, card) for card in cards}
    try:
        told = probe_nicctl(machine)
        gap = Gap("unreadable", "`nicctl show card`", "it leaves this card out")
    except GapError as error:
        told, gap = {}, error.gap
    return [Ainic(at, driver, False, told.get(at, gap)) for at, driver in drivers.items()]
