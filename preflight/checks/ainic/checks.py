"""Checks AMD Pensando AI NICs (Pollara): count, drivers, firmware, links and lossless Ethernet.

No single PFC or DCQCN configuration is right for every site, so the checks want a consistent one.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from preflight.checks.ainic.probe import Ainic, LineErrors, NicctlCard, Qos
from preflight.checks.base import Node, Outcome, SkipError, Tested, check, fail, ok, warn
from preflight.checks.facts import Facts
from preflight.checks.part_selection import need_commands, no_device_error
from preflight.checks.rdma.counter_checks import CHECK_CABLE, growth_after_bring_up
from preflight.checks.rdma.rails import NOT_A_RAIL, Rail, each_port, rails
from preflight.machine.missing_readings import (
    Gap,
    GapError,
    Reading,
    is_absent,
    known,
    need,
    optional,
)
from preflight.model.remedy import Remedy
from preflight.model.report import WHOLE_NODE

_NO_RAIL = "jobs use none of the AMD AI NICs"
_FIND_CARD = Remedy(
    "reboot",
    "Reboot. If `lspci -d 1dd8:` still lacks the card, power-cycle the node, then reseat it.",
)
_UPDATE_COUNT = Remedy("configure", "Update ainic.count in the profile.")
_REAPPLY = Remedy(
    "configure",
    "Reapply the site's nicctl settings, and do so at every boot: a power cycle loses them.",
)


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

        Only then does a wrong setting fail, since one that most cards share may be by choice.
        """
        correct = 0
        for card in self.peers:
            with suppress(GapError):
                correct += is_correct(card)
        return self.is_certain and correct >= len(self.peers) / 2


def each_rail_card(node: Node) -> dict[str, RailCard | Outcome]:
    """Return every card by PCI address: a `RailCard` if jobs use it, and otherwise a pass."""
    cards = each_card(node)
    if all(card.is_virtual for card in cards.values()):
        raise SkipError("these are virtual functions, which the host configures")
    on_bus = defaultdict(list)  # a card's virtual functions share its PCI domain and bus
    for rail in each_port(node).values():
        if isinstance(rail, Rail):
            on_bus[str(rail.port.nic.address).rpartition(":")[0]].append(rail)
    rails_by_card = {address: on_bus[address.rpartition(":")[0]] for address in cards}
    used = [card for address, card in cards.items() if rails_by_card[address]]
    if not used:
        raise SkipError(_NO_RAIL)
    peers = [peer for card in used if (peer := known(card.nicctl))]
    if not peers:
        need(used[0].nicctl)  # one finding for the node, instead of one for each card
    return {
        address: RailCard(cards[address], card_rails, peers) if card_rails else NOT_A_RAIL
        for address, card_rails in rails_by_card.items()
    }


def each_card(node: Node) -> dict[str, Ainic]:
    """Return every card by PCI address."""
    cards = need(node.facts.ainics)
    if not cards:
        raise no_device_error(node, "no AMD AI NIC found")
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
        return warn(f"{seen}, expected {expected}", _UPDATE_COUNT)
    need(node.facts.bus.gap)
    if expected is not None:
        # Cards do not all drop off the bus at once, so a node with none has the wrong profile.
        return fail(f"{seen}, expected {expected}", _FIND_CARD if cards else _UPDATE_COUNT)
    gpus = len(need(node.facts.gpus).devices)
    if gpus / 2 < len(cards) < gpus:
        return warn(
            f"{seen}, expected one for each of {gpus} GPUs",
            _FIND_CARD.plus("If the node has fewer by design, set ainic.count in a profile."),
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
    if driver_name == "ionic":
        if card.address in rdma_devices:
            return ok(f"bound to ionic, with RDMA device {rdma_devices[card.address]}")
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
        remedy = Remedy(
            "configure",
            "Run `modprobe ionic`. If it is already loaded, look in the kernel log for errors.",
        )
        return verdict(f"bound to {driver_name or 'no driver'}, expected ionic", remedy)
    remedy = Remedy(
        "configure", "Run `modprobe ionic_rdma`, and check that the driver matches the firmware."
    )
    return verdict("the card has no RDMA device, expected one", remedy)


def firmware_by_card(node: Node) -> dict[str, Reading[str] | Outcome]:
    """Return each card's firmware version, or a pass for a spare, which may be an older model."""
    cards = each_card(node)
    firmware = {port.nic.address: port.nic.firmware for port in rails(node)}
    if firmware.keys().isdisjoint(cards):
        raise SkipError(_NO_RAIL)
    versions = {address: firmware.get(address, NOT_A_RAIL) for address in cards}
    for address, card in cards.items():
        if is_absent(versions[address]) and not isinstance(card.nicctl, Gap):
            versions[address] = card.nicctl.firmware
    return versions


@check(
    "ainic.firmware",
    firmware_by_card,
    reads="each card's fw_ver; `nicctl show version host-software`",
    tested=Tested.CAPTURES,
    before_job=False,
)
def firmware(version: Reading[str], node: Node) -> Outcome:
    """Check that all AI NICs run the same firmware, and that it matches the host software.
    Firmware, driver and tools come as one bundle, and AMD supports no mix of them.
    """
    seen = f"the card runs firmware {need(version)}"
    remedy = Remedy(
        "configure", "Install firmware, drivers and nicctl from one bundle, then reboot."
    )
    versions = Counter(other for other in firmware_by_card(node).values() if isinstance(other, str))
    ((usual, _),) = versions.most_common(1)
    if version != usual:
        return warn(f"{seen}, expected {usual} like the other cards", remedy)
    need_commands(node)
    # nicctl's version stands for the host software. The driver's is a date, with no published
    # mapping to firmware versions.
    outputs = (known(card.nicctl) for card in need(node.facts.ainics))
    tool_version = next((optional(card.tool_version) for card in outputs if card), None)
    if tool_version is None:
        return ok(f"{seen}, like the other cards (host software not compared: no nicctl)")
    if tool_version.partition("-")[0] != usual.partition("-")[0]:
        return warn(f"{seen}, expected the release of the host software, {tool_version}", remedy)
    return ok(f"{seen}, with host software {tool_version}")


@check(
    "ainic.port",
    each_rail_card,
    reads="`nicctl show port`",
    tested=Tested.CAPTURES,
    before_job=False,
)
def port(card: RailCard, node: Node) -> Outcome:
    """Check that every AI NIC's port is up, not in loopback and not overheating. Only the card
    knows why its port is down, or how hot its transceiver is.
    """
    uplinks = need(card.nicctl.uplinks)
    up = [uplink for uplink in uplinks if uplink.up]
    verdict = fail if card.is_certain else warn
    if not up:  # a card's other ports may be spares
        first = uplinks[0]
        if not first.enabled:
            remedy = Remedy("configure", "Enable it with nicctl.")
            return verdict(f"{first.name} is administratively down, expected UP", remedy)
        reason = f" ({first.down_reason})" if first.down_reason else ""
        return verdict(f"{first.name} is DOWN{reason}, expected UP", CHECK_CABLE)
    for uplink in up:
        if uplink.loopback:
            message = f"{uplink.name} is in loopback mode {uplink.loopback}, expected none"
            return warn(
                message,
                Remedy("configure", "Turn loopback off with nicctl. A test may have left it on."),
            )
        if 0 < uplink.warning_celsius <= uplink.celsius:
            return warn(
                f"the transceiver of {uplink.name} is at {uplink.celsius:g} C, "
                f"expected under {uplink.warning_celsius:g}",
                Remedy("inspect", "Check the airflow. Replace the transceiver if it stays hot."),
            )
    return ok(", ".join(f"{uplink.name} is UP at {uplink.speed}" for uplink in up))


@check(
    "ainic.fec",
    each_rail_card,
    reads="`nicctl show port statistics`",
    tested=Tested.CAPTURES,
    before_job=False,
)
def fec(card: RailCard, node: Node, *, errors_per_minute: float = 1) -> Outcome:
    """Check the rate of errors that forward error correction (FEC) could not correct. Each is a
    lost packet, whereas corrected errors are normal at 400G.
    """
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


@check("ainic.pfc", each_rail_card, reads="`nicctl show port`, `nicctl show qos`", before_job=False)
def pfc(card: RailCard, node: Node) -> Outcome:
    """Check that every AI NIC has priority flow control (PFC) on for a no-drop priority. Without
    it, a busy fabric drops packets and collectives crawl.
    """
    expected = node.profile.ainic.pfc
    if expected is False:
        return ok("not required: the profile sets ainic.pfc = false")
    problem = pfc_problem(card.nicctl)
    if problem is None:
        return ok(f"priority {_format_numbers(need(card.nicctl.qos).lossless)} is lossless")
    if expected or card.is_outlier(lambda peer: pfc_problem(peer) is None):
        return fail(problem, _REAPPLY)
    return warn(problem, _REAPPLY.plus("For a lossy fabric, set ainic.pfc = false in a profile."))


@check("ainic.dcqcn", each_rail_card, reads="`nicctl show dcqcn`", before_job=False)
def dcqcn(card: RailCard, node: Node) -> Outcome:
    """Check that DCQCN congestion control is enabled on every AI NIC. A NIC without it does not
    slow down, and gets its neighbours paused.
    """
    expected = node.profile.ainic.dcqcn
    if expected is False:
        return ok("not required: the profile sets ainic.dcqcn = false")
    if disabled := devices_without_dcqcn(card):
        message = f"DCQCN is disabled on {', '.join(disabled)}, expected enabled"
        if expected:
            return fail(message, _REAPPLY)
        advice = "If DCQCN is off by design, set ainic.dcqcn = false in a profile."
        return warn(message, _REAPPLY.plus(advice))
    cnp_dscp = need(card.nicctl.dcqcn).cnp_dscp
    peers = (known(peer.dcqcn) for peer in card.peers)
    dscps = Counter(peer.cnp_dscp for peer in peers if peer and peer.cnp_dscp is not None)
    if cnp_dscp is not None and cnp_dscp != (usual := dscps.most_common(1)[0][0]):
        message = f"CNPs are sent with DSCP {cnp_dscp}, expected {usual} like the other cards"
        return warn(message, _REAPPLY)
    return ok("DCQCN is enabled")


@check(
    "ainic.traffic_class",
    each_rail_card,
    reads="`nicctl show qos`, and its dscp-to-purpose; NCCL_IB_TC",
    before_job=False,
)
def traffic_class(card: RailCard, node: Node) -> Outcome:
    """Check that the jobs' traffic class maps to a lossless priority on every AI NIC. Otherwise PFC
    does not protect their traffic.
    """
    if node.profile.ainic.pfc is False:
        return ok("not required: the profile sets ainic.pfc = false")
    qos = need(card.nicctl.qos)
    if not qos.lossless:
        raise SkipError("the card has no lossless priority")
    if (forced := need(card.nicctl.data_dscp)) is not None:
        return _check_forced_dscp(forced, qos, card, node)
    if (expected := node.profile.ainic.traffic_class) is not None:
        if problem := traffic_class_problem(expected, qos):
            return fail(f"traffic class {expected} {problem}", _traffic_class_remedy(qos))
        return ok(f"traffic class {expected} is lossless")
    settings = need(node.facts.rdma).settings.need_all("NCCL_IB_TC")
    classes = [(setting, setting.number) for setting in settings if setting.number is not None]
    for setting, number in classes:
        if problem := traffic_class_problem(number, qos):
            is_certain = setting.is_site_wide and _is_lossless_on_most_cards(number, card)
            verdict = fail if is_certain else warn
            return verdict(f"{setting} {problem}", _traffic_class_remedy(qos))
    return ok(f"{classes[-1][0]} is lossless") if classes else _check_cards_agree(card, qos)


def pfc_problem(card: NicctlCard) -> str | None:
    """Describe what keeps PFC from working on a card, or return None if it works."""
    uplinks = need(card.uplinks)
    for uplink in [uplink for uplink in uplinks if uplink.up] or uplinks[:1]:
        if uplink.pause_type != "PFC":
            return f"{uplink.name} has pause type {uplink.pause_type}, expected PFC"
        if not uplink.pauses_both_ways:
            return f"{uplink.name} has TX or RX pause disabled, expected both enabled"
    qos = need(card.qos)
    if not qos.no_drop:
        return "the card has no lossless priority, expected one"
    if unpaused := qos.no_drop - qos.paused:
        return f"PFC is off for no-drop priority {_format_numbers(unpaused)}, expected on"
    return None


def devices_without_dcqcn(card: RailCard) -> list[str]:
    """Return the card's RDMA devices that have DCQCN off, except unused virtual functions."""
    enabled = need(card.nicctl.dcqcn).enabled
    used = [rail.port.nic.name for rail in card.rails if rail.port.nic.name in enabled]
    return [device for device in used or enabled if not enabled[device]]


def traffic_class_problem(traffic_class: int, qos: Qos) -> str | None:
    """Describe why a traffic class is not lossless on a card, or return None if it is."""
    dscp = traffic_class >> 2  # the two low bits are ECN
    if qos.classification != "DSCP":
        return f"is ignored: the card classifies by {qos.classification}, expected DSCP"
    priority = qos.priorities.get(dscp, 0)
    if priority in qos.lossless:
        return None
    expected = _format_numbers(qos.lossless)
    return f"is DSCP {dscp}, which maps to priority {priority}, expected {expected}"


def _check_forced_dscp(dscp: int, qos: Qos, card: RailCard, node: Node) -> Outcome:
    """Check the DSCP that the card forces on all data, which overrides a job's traffic class."""
    if not (problem := traffic_class_problem(dscp << 2, qos)):
        return ok(f"the card marks all data with DSCP {dscp}, which is lossless")
    is_required = node.profile.ainic.pfc or node.profile.ainic.traffic_class is not None
    lossless_class = min(qos.lossless_dscps, default=0) << 2
    is_certain = is_required or _is_lossless_on_most_cards(lossless_class, card)
    return (fail if is_certain else warn)(
        f"the traffic class that the card forces on all data {problem}",
        Remedy(
            "configure",
            "Give the purpose `data` a lossless DSCP with `nicctl update qos dscp-to-purpose`.",
        ),
    )


def _is_lossless_on_most_cards(traffic_class: int, card: RailCard) -> bool:
    def is_lossless(peer: NicctlCard) -> bool:
        forced = need(peer.data_dscp)
        used = traffic_class if forced is None else forced << 2
        return not traffic_class_problem(used, need(peer.qos))

    return card.is_outlier(is_lossless)


def _check_cards_agree(card: RailCard, qos: Qos) -> Outcome:
    """Check that the card shares a lossless DSCP with the others, as the jobs' class is unknown."""
    if qos.classification != "DSCP":
        return warn(f"the card classifies by {qos.classification}, expected DSCP", _REAPPLY)
    if not qos.lossless_dscps:
        return warn("no DSCP maps to the lossless priority, expected one", _REAPPLY)
    seen = f"DSCP {_format_numbers(qos.lossless_dscps)} is lossless"
    peers = (known(peer.qos) for peer in card.peers)
    choices = Counter(peer.lossless_dscps for peer in peers if peer and peer.lossless_dscps)
    ((usual, _),) = choices.most_common(1)
    if set(usual).isdisjoint(qos.lossless_dscps):
        verdict = fail if _is_lossless_on_most_cards(usual[0] << 2, card) else warn
        return verdict(f"{seen}, expected {_format_numbers(usual)} like the other cards", _REAPPLY)
    return ok(f"{seen}; set ainic.traffic_class in a profile to check the jobs' class against it")


def _traffic_class_remedy(qos: Qos) -> Remedy:
    if qos.classification != "DSCP" or not qos.lossless_dscps:
        return _REAPPLY
    text = f"Use NCCL_IB_TC={qos.lossless_dscps[0] << 2}, which is lossless here."
    return Remedy("configure", f"{text} Or: {_REAPPLY.text}")


def _format_numbers(numbers: Iterable[int]) -> str:
    ordered = [str(number) for number in sorted(numbers)]
    return ", ".join(ordered if len(ordered) <= 8 else [*ordered[:3], "...", ordered[-1]])
