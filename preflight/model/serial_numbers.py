"""Identifies GPUs and NICs by serial number, whichever node or slot they are fitted to."""

import re
from typing import NamedTuple

from preflight.model.report import WHOLE_NODE, Inventory

_SERIAL = re.compile(r"[0-9A-Za-z][0-9A-Za-z:._-]{5,63}")
# What unprogrammed parts report: one digit repeated, 1234567890, or the GUID of a blank MAC.
_PLACEHOLDER = re.compile(r"(.)\1*|0?1234567890?(abcdef)?|0[02]0000fffe000000")


class IdentifiedPart(NamedTuple):
    """A GPU or NIC that has a serial number."""

    component: str  # as findings name it
    address: str  # on the PCI bus; unlike a NIC's name, it stays when another NIC goes missing
    serial: str


def valid_serial(text: object) -> str | None:
    """Return a serial number, or None if it is a placeholder such as zeros or `N/A`."""
    if not isinstance(text, str) or not _SERIAL.fullmatch(text):
        return None
    digits = re.sub(r"^0x|[:._-]", "", text.lower())
    return text if re.search(r"\d", digits) and not _PLACEHOLDER.fullmatch(digits) else None


def reported_serials(inventory: Inventory | None) -> list[tuple[str, str, str]]:
    """Return each part's name, address and serial number as the node reported them.

    It validates nothing, so it is quick enough to run on every report.
    """
    if inventory is None:
        return []
    gpus = [(gpu.pci, gpu.pci, gpu.serial) for gpu in inventory.gpus if gpu.serial]
    nics = [(nic.name, nic.pci or nic.name, nic.serial) for nic in inventory.nics if nic.serial]
    return gpus + nics


def identified_parts(inventory: Inventory | None) -> set[IdentifiedPart]:
    """Return the GPUs and NICs whose serial numbers are not placeholders."""
    parts = map(IdentifiedPart._make, reported_serials(inventory))
    return {part for part in parts if valid_serial(part.serial)}


def component_serial(component: str, inventory: Inventory | None) -> str | None:
    """Return the serial number of the hardware behind a finding or a measurement, if known.

    For an XGMI link it joins those of the GPUs at its ends with `+`, and for the whole node those
    of all its GPUs. The result therefore changes when any of them is replaced.
    """
    if inventory is None:
        return None
    serials = {gpu.pci: gpu.serial for gpu in inventory.gpus}
    names = list(serials) if component == WHOLE_NODE else component.split(">")
    serials |= {name: nic.serial for nic in inventory.nics for name in (nic.name, nic.pci) if name}
    # A NIC's second port is `mlx5_0:2`.
    found = [
        valid_serial(serials.get(name) or serials.get(name.rpartition(":")[0])) for name in names
    ]
    return "+".join(sorted(filter(None, found))) if found and all(found) else None


def endpoint_names(component: str) -> list[set[str]]:
    """Return the names that a device may have, for each end of a link or for a single part."""
    return [{end, end.rpartition(":")[0]} for end in component.split(">")]
