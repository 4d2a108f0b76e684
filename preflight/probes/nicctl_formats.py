"""What `nicctl` says about one card. In its JSON, numbers are strings.

QoS and DCQCN are read as text, the only form of them that AMD's documents show.
"""

import re
from dataclasses import dataclass
from typing import Any

from preflight.probes.rdma_counters import count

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
