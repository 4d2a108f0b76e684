"""Finds AMD Pensando AI NICs (Pollara), and parses what AMD's `nicctl` reports about each.

nicctl may print an error and still exit 0, and the numbers in its JSON are strings. QoS and DCQCN
are parsed from text, the only form of them that AMD's documents show.
"""

import json
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from preflight.checks.pcie.probe import PciBus, read_driver_name
from preflight.checks.rdma.counter_probe import parse_count
from preflight.machine import Machine
from preflight.machine.missing_readings import Gap, GapError, Reading, is_absent, need, parsed
from preflight.model.base_record import clip
from preflight.model.fru import Fru
from preflight.model.hardware import PENSANDO, valid_serial

T = TypeVar("T")

# Cards are found by PCI id, since RDMA device names vary. A card's other functions have other ids.
ETHERNET_FUNCTION, ETHERNET_VIRTUAL_FUNCTION = 0x1002, 0x1003
TOTAL_SECONDS = 17.0  # for all calls together
_INSTALL = "Install nicctl from the firmware's bundle, or turn this check off in a profile."
_RUN_BY_HAND = "Run it by hand as root. nicctl must come from the same bundle as the firmware."
_UP = {"UP": True, "DOWN": False}
_ENABLED = {"enabled": True, "disabled": False}


@dataclass(frozen=True)
class Uplink:
    """The settings and state of one of a card's Ethernet ports."""

    name: str
    enabled: bool
    up: bool
    speed: str
    down_reason: str | None
    pause_type: str
    pauses_both_ways: bool
    loopback: str | None
    celsius: float  # the transceiver's; this and its limit are 0 on copper
    warning_celsius: float


@dataclass(frozen=True)
class LineErrors:
    """A card's link error counters, summed over its ports."""

    uncorrectable_words: int
    bad_frames: int


@dataclass(frozen=True)
class Qos:
    """How a card maps traffic to priorities, and which of those are lossless."""

    classification: str
    priorities: dict[int, int]  # by DSCP
    no_drop: frozenset[int]  # the priorities that are marked no-drop
    paused: frozenset[int]  # the priorities for which PFC is on

    @property
    def lossless(self) -> frozenset[int]:
        return self.no_drop & self.paused

    @property
    def lossless_dscps(self) -> tuple[int, ...]:
        """The DSCP values that map to a lossless priority."""
        lossless = self.lossless
        return tuple(dscp for dscp in sorted(self.priorities) if self.priorities[dscp] in lossless)


@dataclass(frozen=True)
class Dcqcn:
    """A card's congestion control settings."""

    enabled: dict[str, bool]  # by RDMA device
    cnp_dscp: int | None


@dataclass(frozen=True)
class NicctlCard:
    """Everything that `nicctl` reports about one card."""

    firmware: Reading[str]
    tool_version: Reading[str]
    uplinks: Reading[list[Uplink]]
    line_errors: Reading[LineErrors]
    qos: Reading[Qos]
    dcqcn: Reading[Dcqcn]
    data_dscp: Reading[int | None]  # None if not set, or if this nicctl has no dscp-to-purpose
    fru: Fru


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
        shown = probe_nicctl(machine)
        gap = Gap("unreadable", "`nicctl show card`", "its output does not list this card")
    except GapError as error:
        shown, gap = {}, error.gap
    return [Ainic(pci, driver, False, shown.get(pci, gap)) for pci, driver in drivers.items()]


def probe_nicctl(machine: Machine) -> dict[str, NicctlCard]:
    """Query all cards, and return them by the PCI address of their Ethernet function."""
    nicctl = _Nicctl(machine)
    cards = need(nicctl.show("card -j", _json_by_card))
    uplinks = nicctl.per_card("port -j", lambda card: list(map(_parse_uplink, _ports(card))))
    qos = nicctl.per_card("qos", parse_qos)
    dcqcn = nicctl.per_card("dcqcn", parse_dcqcn)
    errors = nicctl.per_card("port statistics -j", parse_line_errors)
    version = nicctl.show("version host-software", _parse_tool_version)
    purposes = nicctl.per_card("qos dscp-to-purpose", parse_data_dscp)
    return {
        str(card.get("eth_bdf")): NicctlCard(
            firmware=parsed(card, lambda it: it["firmware_version"].strip(), "nicctl show card"),
            tool_version=version,
            uplinks=uplinks(card_id),
            line_errors=errors(card_id),
            qos=qos(card_id),
            dcqcn=dcqcn(card_id),
            data_dscp=_none_if_unsupported(purposes(card_id)),
            fru=Fru(
                board_serial=valid_serial(card.get("serial_number")),
                part_number=clip(str(card.get("sku") or "")) or None,
            ),
        )
        for card_id, card in cards.items()
    }


def parse_line_errors(card: Any) -> LineErrors:
    """Parse one card's entry in `nicctl show port statistics -j`."""

    def total(name: str) -> int:
        return sum(parse_count(str(port["statistics"][name])) for port in _ports(card))

    return LineErrors(total("rsfec_uncorrectable_word"), total("frames_rx_bad_fcs"))


def parse_qos(block: str) -> Qos:
    """Parse one card's block of `nicctl show qos`."""
    classification = _labelled_values("Classification type", block)[0].upper()
    priorities: dict[int, int] = {}
    for value in _labelled_values("DSCP", block):
        if "priority" in value:  # as in `0-25, 27 ==> priority : 0`
            dscps, _, priority = value.partition("==>")
            priorities |= {dscp: int(priority.split(":")[1]) for dscp in _parse_ranges(dscps)}
    if classification not in ("DSCP", "PCP") or (classification == "DSCP" and not priorities):
        raise ValueError(block)
    bitmap = int(_labelled_values("PFC priority bitmap", block)[0], 16)
    listed = _labelled_values("PFC no-drop priorities", block)
    no_drop = frozenset(_parse_ranges(listed[0]) if bitmap else ())
    paused = frozenset(priority for priority in range(8) if bitmap >> priority & 1)
    return Qos(classification, priorities, no_drop, paused)


def parse_data_dscp(block: str) -> int | None:
    """Return the DSCP that the card forces on all RDMA data, whatever a job asks for.

    No sample of `nicctl show qos dscp-to-purpose` is public, so any line with the word `data` and
    one DSCP counts.
    """
    for line in block.splitlines():
        numbers = re.findall(r"(?<![\w-])[0-9]{1,2}(?![\w-])", line)
        if re.search(r"(?<![\w-])data(?![\w-])", line, re.I) and len(numbers) == 1:
            return int(numbers[0])
    return None


def parse_dcqcn(block: str) -> Dcqcn:
    """Parse one card's block of `nicctl show dcqcn`. A device may also list unused profiles."""
    _, *parts = re.split(r"^\s*ROCE device\s*:[ \t]*(\S+)", block, flags=re.M)
    enabled: dict[str, bool] = {}
    cnp_dscps = []
    for device, text in zip(parts[::2], parts[1::2], strict=True):
        for profile in re.split(r"(?m)^(?=[ \t]*Status\s*:)", text)[1:]:
            is_enabled = _ENABLED[_labelled_values("Status", profile)[0].lower()]
            enabled[device] = enabled.get(device, False) or is_enabled
            if is_enabled:
                cnp_dscps += _labelled_values("DSCP value used for CNP", profile)
    if not enabled:
        raise ValueError(block)
    return Dcqcn(enabled, int(cnp_dscps[0]) if cnp_dscps else None)


def _parse_tool_version(text: str) -> str:
    return str(re.findall(r"^[0-9]+\.[0-9]+\.[0-9]+\S*", _labelled_values("nicctl", text)[0])[0])


def _none_if_unsupported(reading: Reading[int | None]) -> Reading[int | None]:
    """Treat an error as None, since an older nicctl lacks this command. A hang stays a gap."""
    return None if isinstance(reading, Gap) and reading.kind != "hung" else reading


class _Nicctl:
    """Runs nicctl commands one at a time, as they share the firmware, and none after a hang."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._deadline = time.monotonic() + TOTAL_SECONDS
        self._hang: Gap | None = None

    def show(self, subject: str, parse: Callable[[str], T]) -> Reading[T]:
        """Run `nicctl show SUBJECT` and parse its output."""
        name = f"nicctl show {subject}"
        if self._hang is not None:
            return self._hang
        output = self._machine.run(name, name.split(), max(self._deadline - time.monotonic(), 0.1))
        if isinstance(output, Gap):
            return replace(output, fix=output.fix or _INSTALL) if is_absent(output) else output
        if output.hung:
            self._hang = Gap("hung", f"`{name}`", "in time")
            return self._hang
        result = parsed(output.stdout, parse, name)
        if isinstance(result, Gap):
            needs_root = os.geteuid() != 0  # how nicctl refuses other users is not documented
            return Gap("unreadable", f"`{name}`", output.complaint[:200], _RUN_BY_HAND, needs_root)
        return result

    def per_card(self, subject: str, parse: Callable[[Any], T]) -> Callable[[str], Reading[T]]:
        """Run a command and return a parser by card id, so bad output affects only its card."""
        split = _json_by_card if subject.endswith("-j") else _text_by_card
        sections, source = self.show(subject, split), f"`nicctl show {subject}`"

        def parse_card(card_id: str) -> Reading[T]:
            if isinstance(sections, Gap):
                return sections
            left_out = Gap("unreadable", source, "its output does not list this card", _RUN_BY_HAND)
            return parsed(sections.get(card_id, left_out), parse, source)

        return parse_card


def _json_by_card(text: str) -> dict[str, Any]:
    """Split JSON output by card id. Errors about other cards may surround the JSON."""
    answer, _ = json.JSONDecoder().raw_decode(text, text.index("{"))
    return {card["id"]: card for card in answer["nic"]}


def _text_by_card(text: str) -> dict[str, Any]:
    _, *parts = re.split(r"^\s*NIC\s*:\s*(\S+).*$", text, flags=re.M)
    if not parts:
        raise ValueError(text)
    blocks: dict[str, str] = {}
    for card_id, block in zip(parts[::2], parts[1::2], strict=True):
        blocks[card_id] = blocks.get(card_id, "") + block
    return blocks


def _ports(card: Any) -> list[Any]:
    if not (ports := list(card["port"])):
        raise ValueError("the card has no port")
    return ports


def _parse_uplink(port: Any) -> Uplink:
    spec, status = port["spec"], port["status"]
    return Uplink(
        name=str(spec["name"]),
        enabled=_UP[spec["admin_state"].upper()],
        up=_UP[status["operational_status"].upper()],
        speed=str(status.get("port_speed", "an unknown speed")),
        down_reason=_optional_text(status.get("port_down_reason")),
        pause_type=spec["pause_type"].upper(),
        pauses_both_ways=all(_ENABLED[spec[key].lower()] for key in ("tx_pause", "rx_pause")),
        loopback=_optional_text(spec.get("loopback_mode")),
        celsius=_parse_celsius(status.get("transceiver_temperature")),
        warning_celsius=_parse_celsius(status.get("transceiver_warning_temperature")),
    )


def _optional_text(value: object) -> str | None:
    return None if str(value).lower() in ("", "none") else str(value)


def _parse_celsius(value: object) -> float:
    return float(str(value)) if re.fullmatch(r"[0-9]{1,3}(\.[0-9]+)?", str(value)) else 0


def _labelled_values(label: str, text: str) -> list[str]:
    """Return the value of every `label : value` line."""
    return [value.strip() for value in re.findall(rf"^[ \t]*{label}[ \t]*:(.*)$", text, re.M)]


def _parse_ranges(text: str) -> list[int]:
    """Parse `0-2, 5` as 0, 1, 2 and 5."""
    spans = [part.strip().split("-") for part in text.split(",") if part.strip()]
    return [n for span in spans for n in range(int(span[0]), min(int(span[-1]), 63) + 1)]
