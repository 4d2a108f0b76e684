"""AMD Pensando AI NICs (Pollara): that they are there, with the right software."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from preflight.checks.ainic.nicctl import Card, LineErrors
from preflight.checks.ainic.probe import Ainic
from preflight.checks.base import Node, NotApplicableError, Outcome, Tested, check, fail, ok, warn
from preflight.checks.facts import Facts
from preflight.checks.rdma.counter_checks import CHECK_CABLE, rise
from preflight.checks.rdma.rails import NOT_A_RAIL, Rail, each_port, rails
from preflight.checks.scopes import nothing_on_bus
from preflight.machine.readings import Gap, GapError, Reading, is_absent, known, need, optional
from preflight.model.report import WHOLE_NODE

# MERGED: The AI NICs that `nicctl` describes and jobs use.


@dataclass(frozen=True)
class RailCard:
    ainic: Ainic
    rails: list[Rail]
    everyone: list[Card]  # all that are rails, itself included

    @property
    def told(self) -> Card:
        return need(self.ainic.nicctl)

    @property
    def is_certain(self) -> bool:
        return any(rail.is_certain for rail in self.rails)

    def is_odd_one_out(self, is_right: Callable[[Card], bool]) -> bool:
        """What most cards have is the site's choice. What all lack may be so too."""
        right = 0
        for card in self.everyone:
            try:
                right += is_right(card)
            except GapError:
                continue
        return self.is_certain and right >= len(self.everyone) / 2


def each_rail_card(node: Node) -> dict[str, RailCard | None]:
    """None for a card that jobs do not use."""
    cards = each_card(node)
    if all(card.is_virtual for card in cards.values()):
        raise NotApplicableError("a guest's virtual functions are set up by its host")
    rails = [rail for rail in each_port(node).values() if rail]
    on_card = {at: [r for r in rails if _bus(r.port.nic.address) == _bus(at)] for at in cards}
    used = [cards[address] for address, found in on_card.items() if found]
    if not used:
        raise NotApplicableError("no AMD AI NIC is a rail")
    told = [answer for card in used if (answer := known(card.nicctl))]
    if not told and isinstance(used[0].nicctl, Gap):
        raise GapError(used[0].nicctl)  # said once, not for each card
    return {at: RailCard(cards[at], on, told) if on else None for at, on in on_card.items()}


def _bus(address: str | None) -> str | None:
    """A card's virtual functions are on its bus."""
    return address and address.rpartition(":")[0]


NO_CARD = "no AMD AI NIC found"
_FIND_CARD = "Look for the card in `lspci -d 1dd8:`; power-cycle the node, then reseat the card."


def each_card(node: Node) -> dict[str, Ainic]:
    cards = need(node.facts.ainics)
    if not cards:
        raise nothing_on_bus(node, NO_CARD)
    return {card.address: card for card in cards}


def all_cards(node: Node) -> dict[str, list[Ainic]]:
    if not node.profile.ainic.count:
        each_card(node)
    return {WHOLE_NODE: need(node.facts.ainics)}


@check("ainic.count", all_cards, reads="the PCI bus, for vendor 1dd8")
def count(cards: list[Ainic], node: Node) -> Outcome:
    """A card that has fallen off the bus leaves no port behind to be seen as down."""
    seen, expected = f"{len(cards)} on the PCI bus", node.profile.ainic.count
    if expected is not None and len(cards) > expected:
        return warn(f"{seen}, expected {expected}", "Update ainic.count in the profile.")
    if len(cards) != expected and isinstance(node.facts.bus.gap, Gap):
        raise GapError(node.facts.bus.gap)
    if expected is not None:
        return (
            ok(seen) if len(cards) == expected else fail(f"{seen}, expected {expected}", _FIND_CARD)
        )
    gpus = len(need(node.facts.gpus).devices)
    if gpus / 2 < len(cards) < gpus:
        return warn(
            f"{seen}, expected one for each of {gpus} GPUs",
            f"{_FIND_CARD} If the node was built so, set ainic.count in a profile.",
        )
    return ok(seen)


@check("ainic.driver", each_card, reads="each card's driver link; /sys/class/infiniband")
def driver(card: Ainic, node: Node) -> Outcome:
    """A card without its drivers has no RDMA device, and RCCL quietly falls back to TCP."""
    bound, rdma = optional(card.driver), need(node.facts.rdma)
    with_rdma = {nic.address: nic.name for nic in rdma.nics}
    with_rdma |= {address: name for name, address in rdma.ignored.items()}
    if bound == "ionic" and card.address in with_rdma:
        return ok(f"bound to ionic, with RDMA device {with_rdma[card.address]}")
    if bound == "ionic":
        for nic in rdma.nics:
            if nic.address is None and not is_absent(nic.driver):
                need(nic.driver)  # a device that could not be read may be this card's
    # Older Pensando cards share Pollara's PCI id and serve as plain front-end NICs. So without
    # a profile, a card is known to be a rail only when there is exactly one per GPU.
    cards, gpus = need(node.facts.ainics), len(need(node.facts.gpus).devices)
    listed = node.profile.rdma.rails
    full_set = len(listed) if listed is not None else gpus or len(cards)
    if bound == "ionic" and len(rails(node)) >= full_set:
        return ok("bound to ionic, as a plain NIC beside a full set of rails")
    is_rail = listed is None and len(cards) == gpus and any(c.address in with_rdma for c in cards)
    verdict = fail if is_rail else warn
    if bound != "ionic":
        return verdict(
            f"bound to {bound or 'no driver'}, expected ionic",
            "Run `modprobe ionic`; if it is loaded, the kernel log says why it gave up.",
        )
    return verdict(
        "has no RDMA device, expected one",
        "Run `modprobe ionic_rdma`, and check that the driver matches the firmware.",
    )


def each_cards_firmware(node: Node) -> dict[str, Reading[str] | None]:
    """None for a card that is no rail, and may be of another generation."""
    cards = each_card(node)
    firmware = {port.nic.address: port.nic.firmware for port in rails(node)}
    if firmware.keys().isdisjoint(cards):
        raise NotApplicableError("no AMD AI NIC is a rail")
    found = {address: firmware.get(address) for address in cards}
    for address, card in cards.items():
        if is_absent(found[address]) and not isinstance(card.nicctl, Gap):
            found[address] = card.nicctl.firmware
    return found


@check(
    "ainic.firmware",
    each_cards_firmware,
    reads="each card's fw_ver; `nicctl show version host-software`",
    tested=Tested.CAPTURES,
)
def firmware(version: Reading[str] | None, node: Node) -> Outcome:
    """Firmware, driver and tools come as one bundle, and AMD supports no mix of them."""
    if version is None:
        return NOT_A_RAIL
    seen = f"runs firmware {need(version)}"
    remedy = "Install firmware, drivers and nicctl from one bundle, then reboot."
    versions = Counter(v for v in each_cards_firmware(node).values() if isinstance(v, str))
    ((usual, _),) = versions.most_common(1)
    if version != usual:
        return warn(f"{seen}, expected {usual} like the other cards", remedy)
    # The driver is numbered by date, with no published map to firmware; its bundle's tool is not.
    told = (known(card.nicctl) for card in need(node.facts.ainics))
    tool = next((optional(card.tool_version) for card in told if card), None)
    if tool is None:
        return ok(f"{seen}, like the other cards; without nicctl, host software is not compared")
    if tool.partition("-")[0] != usual.partition("-")[0]:
        return warn(f"{seen}, expected the release of the host software, {tool}", remedy)
    return ok(f"{seen}, with host software {tool}")


# MERGED: An AI NIC's cable, as the card itself sees it.


@check("ainic.port", each_rail_card, reads="`nicctl show port`", tested=Tested.CAPTURES)
def port(card: RailCard | None, node: Node) -> Outcome:
    """Only the card knows why its port is down, or that its transceiver is overheating."""
    if card is None:
        return NOT_A_RAIL
    uplinks = need(card.told.uplinks)
    up = [uplink for uplink in uplinks if uplink.up]
    verdict = fail if card.is_certain else warn
    if not up:  # a card's other ports may be spares
        first = uplinks[0]
        if not first.enabled:
            return verdict(f"{first.name} is switched off, expected UP", "Enable it with nicctl.")
        why = f" ({first.down_reason})" if first.down_reason else ""
        return verdict(f"{first.name} is DOWN{why}, expected UP", CHECK_CABLE)
    for uplink in up:
        if uplink.loopback:
            return warn(
                f"{uplink.name} is in loopback mode {uplink.loopback}, expected none",
                "A test may have left it so; turn loopback off with nicctl.",
            )
        if 0 < uplink.warning_celsius <= uplink.celsius:
            return warn(
                f"the transceiver of {uplink.name} is at {uplink.celsius:g} C, "
                f"expected under {uplink.warning_celsius:g}",
                "Check the airflow; replace the transceiver if it stays hot.",
            )
    return ok(", ".join(f"{uplink.name} is UP at {uplink.speed}" for uplink in up))


@check("ainic.fec", each_rail_card, reads="`nicctl show port statistics`", tested=Tested.CAPTURES)
def fec(card: RailCard | None, node: Node, *, errors_per_minute: float = 1) -> Outcome:
    """Each error that FEC cannot correct is a lost packet. Corrected ones are normal at 400G."""
    if card is None:
        return NOT_A_RAIL
    address = card.ainic.address

    def errors(facts: Facts) -> LineErrors:
        cards = {ainic.address: ainic for ainic in need(facts.ainics)}
        return need(need(cards[address].nicctl).line_errors)

    harmless = errors_per_minute * 60
    words = rise(node, lambda facts: errors(facts).uncorrectable_words, harmless)
    frames = rise(node, lambda facts: errors(facts).bad_frames, harmless)
    seen = f"{words.count} uncorrectable FEC words and {frames.count} bad frames {words.span}"
    if max(words.per_minute, frames.per_minute) > errors_per_minute:
        return warn(f"{seen}, expected at most {errors_per_minute:g} a minute", CHECK_CABLE)
    return ok(seen)
