"""Checks the count, drivers, firmware and links of AMD Pensando AI NICs (Pollara)."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from preflight.checks.ainic.nicctl import LineErrors, NicctlCard
from preflight.checks.ainic.probe import Ainic
from preflight.checks.base import Node, NotApplicableError, Outcome, Tested, check, fail, ok, warn
from preflight.checks.facts import Facts
from preflight.checks.part_selection import no_device_error
from preflight.checks.rdma.counter_checks import CHECK_CABLE, growth_after_bring_up
from preflight.checks.rdma.rails import NOT_A_RAIL, Rail, each_port, rails
from preflight.machine.readings import Gap, GapError, Reading, is_absent, known, need, optional
from preflight.model.report import WHOLE_NODE

_NO_CARD = "no AMD AI NIC found"
_NO_RAIL = "jobs use none of the AMD AI NICs"
_FIND_CARD = "Find the missing card with `lspci -d 1dd8:`. Power-cycle the node, then reseat it."


@dataclass(frozen=True)
class RailCard:
    """An AI NIC that jobs use, with its rails and the other such cards."""

    ainic: Ainic
    rails: list[Rail]
    peers: list[NicctlCard]  # all cards that jobs use, including this one

    @property
    def nicctl(self) -> NicctlCard:
        """What `nicctl` reports about this card. Raises GapError if it reports nothing."""
        return need(self.ainic.nicctl)

    @property
    def is_certain(self) -> bool:
        return any(rail.is_certain for rail in self.rails)

    def is_outlier(self, is_correct: Callable[[NicctlCard], bool]) -> bool:
        """Return whether this card is certainly a rail, and at least half of the cards are correct.

        Only then does a wrong setting fail. A setting that most cards share may be the site's
        choice.
        """
        correct = 0
        for card in self.peers:
            try:
                correct += is_correct(card)
            except GapError:
                continue
        return self.is_certain and correct >= len(self.peers) / 2


def each_rail_card(node: Node) -> dict[str, RailCard | None]:
    """Return every card by PCI address: a `RailCard` if jobs use it, and otherwise None."""
    cards = each_card(node)
    if all(card.is_virtual for card in cards.values()):
        raise NotApplicableError("these are virtual functions, which the host configures")
    in_use = [rail for rail in each_port(node).values() if rail]
    rails_by_card = {
        address: [rail for rail in in_use if _pci_bus(rail.port.nic.address) == _pci_bus(address)]
        for address in cards
    }
    used = [card for address, card in cards.items() if rails_by_card[address]]
    if not used:
        raise NotApplicableError(_NO_RAIL)
    peers = [peer for card in used if (peer := known(card.nicctl))]
    if not peers:
        need(used[0].nicctl)  # one finding for the node, instead of one for each card
    return {
        address: RailCard(cards[address], card_rails, peers) if card_rails else None
        for address, card_rails in rails_by_card.items()
    }


def each_card(node: Node) -> dict[str, Ainic]:
    """Return every card by PCI address."""
    cards = need(node.facts.ainics)
    if not cards:
        raise no_device_error(node, _NO_CARD)
    return {card.address: card for card in cards}


def node_with_cards(node: Node) -> dict[str, list[Ainic]]:
    """Return the node as the only part to check, if it has or should have AI NICs."""
    if not node.profile.ainic.count:
        each_card(node)  # skips the check if there is no card
    return {WHOLE_NODE: need(node.facts.ainics)}


@check("ainic.count", node_with_cards, reads="the PCI bus, for vendor 1dd8")
def count(cards: list[Ainic], node: Node) -> Outcome:
    """Check that all AI NICs are on the PCI bus. A card that has fallen off the bus leaves no port
    behind that could show as down.
    """
    seen = f"AI NICs on the PCI bus: {len(cards)}"
    expected = node.profile.ainic.count
    if len(cards) == expected:
        return ok(seen)
    if expected is not None and len(cards) > expected:
        return warn(f"{seen}, expected {expected}", "Update ainic.count in the profile.")
    if isinstance(node.facts.bus.gap, Gap):
        raise GapError(node.facts.bus.gap)
    if expected is not None:
        return fail(f"{seen}, expected {expected}", _FIND_CARD)
    gpus = len(need(node.facts.gpus).devices)
    if gpus / 2 < len(cards) < gpus:
        return warn(
            f"{seen}, expected one for each of {gpus} GPUs",
            f"{_FIND_CARD} If the node has fewer by design, set ainic.count in a profile.",
        )
    return ok(seen)


@check("ainic.driver", each_card, reads="each card's driver link; /sys/class/infiniband")
def driver(card: Ainic, node: Node) -> Outcome:
    """Check that every AI NIC is bound to ionic and has an RDMA device. Without one, RCCL silently
    falls back to TCP.
    """
    driver_name, rdma = optional(card.driver), need(node.facts.rdma)
    rdma_devices = {nic.address: nic.name for nic in rdma.nics}
    rdma_devices |= {address: name for name, address in rdma.ignored.items()}
    if driver_name == "ionic" and card.address in rdma_devices:
        return ok(f"bound to ionic, with RDMA device {rdma_devices[card.address]}")
    if driver_name == "ionic":
        for nic in rdma.nics:
            if nic.address is None and not is_absent(nic.driver):
                need(nic.driver)  # a device that could not be read may be this card's
    # Older Pensando cards share Pollara's PCI id and serve as plain front-end NICs. So without
    # a profile, a card is known to be a rail only when there is exactly one per GPU.
    cards, gpus = need(node.facts.ainics), len(need(node.facts.gpus).devices)
    listed = node.profile.rdma.rails
    expected_rails = len(listed) if listed is not None else gpus or len(cards)
    if driver_name == "ionic" and len(rails(node)) >= expected_rails:
        return ok("bound to ionic; it needs no RDMA device, as all rails are present")
    has_rdma = any(other.address in rdma_devices for other in cards)
    is_rail = listed is None and len(cards) == gpus and has_rdma
    verdict = fail if is_rail else warn
    if driver_name != "ionic":
        return verdict(
            f"bound to {driver_name or 'no driver'}, expected ionic",
            "Run `modprobe ionic`. If it is already loaded, look in the kernel log for errors.",
        )
    return verdict(
        "the card has no RDMA device, expected one",
        "Run `modprobe ionic_rdma`, and check that the driver matches the firmware.",
    )


def firmware_by_card(node: Node) -> dict[str, Reading[str] | None]:
    """Return each card's firmware version.

    It is None for a card that jobs do not use, since that may be of another generation.
    """
    cards = each_card(node)
    firmware = {port.nic.address: port.nic.firmware for port in rails(node)}
    if firmware.keys().isdisjoint(cards):
        raise NotApplicableError(_NO_RAIL)
    versions = {address: firmware.get(address) for address in cards}
    for address, card in cards.items():
        if is_absent(versions[address]) and not isinstance(card.nicctl, Gap):
            versions[address] = card.nicctl.firmware
    return versions


@check(
    "ainic.firmware",
    firmware_by_card,
    reads="each card's fw_ver; `nicctl show version host-software`",
    tested=Tested.CAPTURES,
)
def firmware(version: Reading[str] | None, node: Node) -> Outcome:
    """Check that all AI NICs run the same firmware, and that it matches the host software.
    Firmware, driver and tools come as one bundle, and AMD supports no mix of them.
    """
    if version is None:
        return NOT_A_RAIL
    seen = f"the card runs firmware {need(version)}"
    remedy = "Install firmware, drivers and nicctl from one bundle, then reboot."
    versions = Counter(other for other in firmware_by_card(node).values() if isinstance(other, str))
    ((usual, _),) = versions.most_common(1)
    if version != usual:
        return warn(f"{seen}, expected {usual} like the other cards", remedy)
    # nicctl's version stands for the host software. The driver's is a date, with no published
    # mapping to firmware versions.
    outputs = (known(card.nicctl) for card in need(node.facts.ainics))
    tool_version = next((optional(card.tool_version) for card in outputs if card), None)
    if tool_version is None:
        return ok(f"{seen}, like the other cards (host software not compared: no nicctl)")
    if tool_version.partition("-")[0] != usual.partition("-")[0]:
        return warn(f"{seen}, expected the release of the host software, {tool_version}", remedy)
    return ok(f"{seen}, with host software {tool_version}")


@check("ainic.port", each_rail_card, reads="`nicctl show port`", tested=Tested.CAPTURES)
def port(card: RailCard | None, node: Node) -> Outcome:
    """Check that every AI NIC's port is up, not in loopback and not overheating. Only the card
    knows why its port is down, or how hot its transceiver is.
    """
    if card is None:
        return NOT_A_RAIL
    uplinks = need(card.nicctl.uplinks)
    up = [uplink for uplink in uplinks if uplink.up]
    verdict = fail if card.is_certain else warn
    if not up:  # a card's other ports may be spares
        first = uplinks[0]
        if not first.enabled:
            return verdict(
                f"{first.name} is administratively down, expected UP", "Enable it with nicctl."
            )
        reason = f" ({first.down_reason})" if first.down_reason else ""
        return verdict(f"{first.name} is DOWN{reason}, expected UP", CHECK_CABLE)
    for uplink in up:
        if uplink.loopback:
            return warn(
                f"{uplink.name} is in loopback mode {uplink.loopback}, expected none",
                "Turn loopback off with nicctl. A test may have left it on.",
            )
        if 0 < uplink.warning_celsius <= uplink.celsius:
            return warn(
                f"the transceiver of {uplink.name} is at {uplink.celsius:g} C, "
                f"expected under {uplink.warning_celsius:g}",
                "Check the airflow. Replace the transceiver if it stays hot.",
            )
    return ok(", ".join(f"{uplink.name} is UP at {uplink.speed}" for uplink in up))


@check("ainic.fec", each_rail_card, reads="`nicctl show port statistics`", tested=Tested.CAPTURES)
def fec(card: RailCard | None, node: Node, *, errors_per_minute: float = 1) -> Outcome:
    """Check the rate of errors that forward error correction (FEC) could not correct. Each is a
    lost packet, whereas corrected errors are normal at 400G.
    """
    if card is None:
        return NOT_A_RAIL
    address = card.ainic.address

    def errors(facts: Facts) -> LineErrors:
        cards = {ainic.address: ainic for ainic in need(facts.ainics)}
        return need(need(cards[address].nicctl).line_errors)

    harmless = errors_per_minute * 60
    words = growth_after_bring_up(node, lambda facts: errors(facts).uncorrectable_words, harmless)
    frames = growth_after_bring_up(node, lambda facts: errors(facts).bad_frames, harmless)
    seen = f"{words.count} uncorrectable FEC words and {frames.count} bad frames {words.span}"
    if max(words.per_minute, frames.per_minute) > errors_per_minute:
        return warn(f"{seen}, expected at most {errors_per_minute:g} a minute", CHECK_CABLE)
    return ok(seen)


def _pci_bus(address: str | None) -> str | None:
    """Return the domain and bus of a PCI address, which a card's virtual functions share."""
    return address and address.rpartition(":")[0]
