"""What `nicctl` says about one card. In its JSON, numbers are strings.

QoS and DCQCN are read as text, the only form of them that AMD's documents show.
"""

import json
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from preflight.checks.rdma.probe import count
from preflight.machine import Machine
from preflight.machine.commands import Output
from preflight.machine.readings import Gap, GapError, Reading, is_absent, need, parsed

_UP = {"UP": True, "DOWN": False}
_ENABLED = {"enabled": True, "disabled": False}


@dataclass(frozen=True)
class Uplink:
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
    uncorrectable_words: int
    bad_frames: int


@dataclass(frozen=True)
class Qos:
    classification: str
    priorities: dict[int, int]  # by DSCP
    no_drop: frozenset[int]
    paused: frozenset[int]

    @property
    def lossless(self) -> frozenset[int]:
        return self.no_drop & self.paused

    @property
    def lossless_dscps(self) -> tuple[int, ...]:
        lossless = self.lossless
        return tuple(sorted(dscp for dscp, to in self.priorities.items() if to in lossless))


@dataclass(frozen=True)
class Dcqcn:
    enabled: dict[str, bool]  # by RDMA device
    cnp_dscp: int | None


def parse_uplinks(card: Any) -> list[Uplink]:
    first, *others = (_uplink(port["spec"], port["status"]) for port in card["port"])
    return [first, *others]


def _uplink(spec: Any, status: Any) -> Uplink:
    return Uplink(
        name=str(spec["name"]),
        enabled=_UP[spec["admin_state"].upper()],
        up=_UP[status["operational_status"].upper()],
        speed=str(status.get("port_speed", "an unknown speed")),
        down_reason=_unless_none(status.get("port_down_reason")),
        pause_type=spec["pause_type"].upper(),
        pauses_both_ways=all(_ENABLED[spec[key].lower()] for key in ("tx_pause", "rx_pause")),
        loopback=_unless_none(spec.get("loopback_mode")),
        celsius=_celsius(status.get("transceiver_temperature")),
        warning_celsius=_celsius(status.get("transceiver_warning_temperature")),
    )


def _unless_none(value: object) -> str | None:
    return None if str(value).lower() in ("", "none") else str(value)


def _celsius(value: object) -> float:
    return float(str(value)) if re.fullmatch(r"[0-9]{1,3}(\.[0-9]+)?", str(value)) else 0


def parse_line_errors(card: Any) -> LineErrors:
    first, *others = (port["statistics"] for port in card["port"])

    def total(name: str) -> int:
        return sum(count(str(statistics[name])) for statistics in (first, *others))

    return LineErrors(total("rsfec_uncorrectable_word"), total("frames_rx_bad_fcs"))


def parse_qos(block: str) -> Qos:
    classification = _values("Classification type", block)[0].upper()
    mappings = (value.partition("==>") for value in _values("DSCP", block) if "priority" in value)
    priorities = {d: int(to.split(":")[1]) for dscps, _, to in mappings for d in _numbers(dscps)}
    if classification not in ("DSCP", "PCP") or (classification == "DSCP" and not priorities):
        raise ValueError(block)
    bitmap = int(_values("PFC priority bitmap", block)[0], 16)
    no_drop = _values("PFC no-drop priorities", block)
    return Qos(
        classification=classification,
        priorities=priorities,
        no_drop=frozenset(_numbers(no_drop[0]) if bitmap else ()),
        paused=frozenset(priority for priority in range(8) if bitmap >> priority & 1),
    )


def parse_data_dscp(block: str) -> int | None:
    """The DSCP whose purpose is `data`, which the card gives all RDMA data whatever a job asks.

    No sample of this output is public, so any line with that word and one DSCP counts.
    """
    for line in block.splitlines():
        numbers = re.findall(r"(?<![\w-])[0-9]{1,2}(?![\w-])", line)
        if re.search(r"(?<![\w-])data(?![\w-])", line, re.I) and len(numbers) == 1:
            return int(numbers[0])
    return None


def parse_dcqcn(block: str) -> Dcqcn:
    """A device may list several profiles, of which it uses only some."""
    _, *parts = re.split(r"^\s*ROCE device\s*:[ \t]*(\S+)", block, flags=re.M)
    enabled: dict[str, bool] = {}
    cnp_dscps = []
    for device, text in zip(parts[::2], parts[1::2], strict=True):
        for profile in re.split(r"(?m)^(?=[ \t]*Status\s*:)", text)[1:]:
            is_on = _ENABLED[_values("Status", profile)[0].lower()]
            enabled[device] = enabled.get(device, False) or is_on
            cnp_dscps += _values("DSCP value used for CNP", profile) if is_on else []
    if not enabled:
        raise ValueError(block)
    return Dcqcn(enabled, int(cnp_dscps[0]) if cnp_dscps else None)


def parse_tool_version(text: str) -> str:
    version: str = re.findall(r"^[0-9]+\.[0-9]+\.[0-9]+\S*", _values("nicctl", text)[0])[0]
    return version


def _values(label: str, text: str) -> list[str]:
    return [value.strip() for value in re.findall(rf"^[ \t]*{label}[ \t]*:(.*)$", text, re.M)]


def _numbers(text: str) -> list[int]:
    """`0-2, 5` gives 0, 1, 2 and 5."""
    spans = [part.strip().split("-") for part in text.split(",") if part.strip()]
    return [n for span in spans for n in range(int(span[0]), min(int(span[-1]), 63) + 1)]


# MERGED: Asks AMD's `nicctl` about all cards at once. It may print an error and still exit 0.


T = TypeVar("T")

SECONDS = 17.0  # for all calls together
_INSTALL = "Install nicctl from the firmware's bundle, or turn this check off in a profile."
_TRY = "Run it by hand, as root. It has to come from the same bundle as the firmware."


@dataclass(frozen=True)
class Card:
    firmware: Reading[str]
    tool_version: Reading[str]
    uplinks: Reading[list[Uplink]]
    line_errors: Reading[LineErrors]
    qos: Reading[Qos]
    dcqcn: Reading[Dcqcn]
    data_dscp: Reading[int | None]  # None also from a nicctl that has no purposes


def probe_nicctl(machine: Machine) -> dict[str, Card]:
    """By the address of each card's Ethernet function, which is the one that sysfs knows."""
    tool = _Tool(machine)
    cards = need(tool.show("card -j", _json_by_card))
    uplinks = tool.per_card("port -j", _json_by_card, parse_uplinks)
    qos = tool.per_card("qos", _text_by_card, parse_qos)
    dcqcn = tool.per_card("dcqcn", _text_by_card, parse_dcqcn)
    errors = tool.per_card("port statistics -j", _json_by_card, parse_line_errors)
    version = tool.show("version host-software", parse_tool_version)
    purposes = tool.per_card("qos dscp-to-purpose", _text_by_card, parse_data_dscp)
    return {
        str(card.get("eth_bdf")): Card(
            firmware=parsed(card, lambda c: c["firmware_version"].strip(), "nicctl show card"),
            tool_version=version,
            uplinks=uplinks(card_id),
            line_errors=errors(card_id),
            qos=qos(card_id),
            dcqcn=dcqcn(card_id),
            data_dscp=_unless_refused(purposes(card_id)),
        )
        for card_id, card in cards.items()
    }


def _unless_refused(reading: Reading[int | None]) -> Reading[int | None]:
    """An older nicctl refuses what it does not know. One that hangs has told nothing."""
    return None if isinstance(reading, Gap) and reading.kind != "hung" else reading


class _Tool:
    """One call at a time, since they share the cards' firmware, and none after one has hung."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._deadline = time.monotonic() + SECONDS
        self._hang: Gap | None = None

    def show(self, subject: str, parse: Callable[[str], T]) -> Reading[T]:
        name = f"nicctl show {subject}"
        try:
            output = self._run(name)
        except GapError as error:
            return error.gap
        found = parsed(output.stdout, parse, name)
        if isinstance(found, Gap):
            return Gap("unreadable", f"`{name}`", output.complaint[:200], _TRY)
        return found

    def per_card(
        self, subject: str, split: Callable[[str], dict[str, Any]], parse: Callable[[Any], T]
    ) -> Callable[[str], Reading[T]]:
        """One card's odd answer costs only that card."""
        answers, source = self.show(subject, split), f"`nicctl show {subject}`"

        def answer_for(card_id: str) -> Reading[T]:
            if isinstance(answers, Gap):
                return answers
            left_out = Gap("unreadable", source, "it leaves this card out", _TRY)
            return parsed(answers.get(card_id, left_out), parse, source)

        return answer_for

    def _run(self, name: str) -> Output:
        if self._hang is None:
            seconds = max(self._deadline - time.monotonic(), 0.1)
            output = self._machine.run(name, name.split(), seconds)
            if isinstance(output, Gap) and is_absent(output):
                raise GapError(Gap("absent", output.source, output.why, output.fix or _INSTALL))
            if not need(output).hung:
                return need(output)
            self._hang = Gap("hung", f"`{name}`", "in time")
        raise GapError(self._hang)


def _json_by_card(text: str) -> dict[str, Any]:
    """Complaints about one card may stand before or after the JSON for the others."""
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
