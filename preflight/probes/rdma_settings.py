"""The RCCL and NCCL variables that say how jobs use the network, and who set them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from preflight.machine import Machine
from preflight.readings import Gap, Reading, is_absent, known, need

ENVIRONMENT = "the environment"
_NAMES = (
    "NCCL_IB_HCA",
    "NCCL_IB_GID_INDEX",
    "NCCL_IB_ADDR_FAMILY",
    "NCCL_IB_TC",
    "NCCL_DMABUF_ENABLE",
    "NCCL_SOCKET_IFNAME",
)


@dataclass(frozen=True)
class Setting:
    name: str
    value: str
    source: str

    @property
    def is_site_wide(self) -> bool:
        """The environment is one user's, and says nothing about the next job."""
        return self.source != ENVIRONMENT

    @property
    def number(self) -> int | None:
        """None where the library would use its default: for a negative number, or for none."""
        if not re.fullmatch(r"[0-9]{1,9}|0x[0-9a-fA-F]{1,8}", self.value):
            return None
        return int(self.value, 16 if self.value.startswith("0x") else 10)

    def __str__(self) -> str:
        return f"{self.name}={self.value} in {self.source}"


@dataclass(frozen=True)
class Settings:
    sources: dict[str, Reading[dict[str, str]]]  # the site's first

    def readable(self, name: str) -> list[Setting]:
        values = {source: (known(found) or {}).get(name) for source, found in self.sources.items()}
        return [Setting(name, value, source) for source, value in values.items() if value]

    def every(self, name: str) -> list[Setting]:
        """Like `need`, for a conclusion that an unreadable source could overturn."""
        for found in self.sources.values():
            need(found)
        return self.readable(name)


@dataclass(frozen=True)
class DeviceList:
    """NCCL_IB_HCA: `^` excludes, `=` makes names exact rather than prefixes, `:N` picks a port."""

    entries: list[str]
    excludes: bool
    exact: bool

    @staticmethod
    def parse(value: str) -> "DeviceList":
        names = value.removeprefix("^")
        entries = [entry for entry in names.removeprefix("=").split(",") if entry]
        return DeviceList(entries, excludes=value.startswith("^"), exact=names.startswith("="))

    def matches(self, entry: str, device: str, port: int) -> bool:
        name, number, *_ = f"{entry}:".split(":")
        is_named = device == name if self.exact else device.startswith(name)
        return is_named and number in ("", str(port))

    def selects(self, device: str, port: int) -> bool:
        is_listed = any(self.matches(entry, device, port) for entry in self.entries)
        return (is_listed or not self.entries) != self.excludes

    def spells_out(self, device: str, port: int) -> bool:
        return not self.excludes and not {device, f"{device}:{port}"}.isdisjoint(self.entries)


def probe_settings(machine: Machine, site_files: Iterable[str]) -> Settings:
    sources: dict[str, Reading[dict[str, str]]] = {}
    for path in site_files:
        text = machine.excerpt(path, _our_lines)
        sources[path] = text if isinstance(text, Gap) else _assignments(text)
    sources[ENVIRONMENT] = machine.variables()
    return Settings({source: found for source, found in sources.items() if not is_absent(found)})


def _our_lines(text: str) -> str:
    if "\0" in text:
        raise ValueError("not text")
    return "\n".join(line for line in text.splitlines() if line.partition("=")[0] in _NAMES)


def _assignments(text: str) -> dict[str, str]:
    """The library never overwrites a variable, so the first line for each wins."""
    pairs = (line.partition("=") for line in reversed(text.splitlines()))
    return {name: value.strip() for name, _, value in pairs}
