"""Asks AMD's `nicctl` about all cards at once. It may print an error and still exit 0."""

import json
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from preflight.machine import Machine
from preflight.machine.commands import Output
from preflight.probes.nicctl_formats import (
    Dcqcn,
    LineErrors,
    Qos,
    Uplink,
    parse_data_dscp,
    parse_dcqcn,
    parse_line_errors,
    parse_qos,
    parse_tool_version,
    parse_uplinks,
)
from preflight.readings import Gap, GapError, Reading, is_absent, need, parsed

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
