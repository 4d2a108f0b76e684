"""Which GPU or NIC is which, wherever it is fitted."""

import re
from typing import NamedTuple

from preflight.model.report import WHOLE_NODE, Inventory

_SERIAL = re.compile(r"[0-9A-Za-z][0-9A-Za-z:._-]{5,63}")
# What unprogrammed parts say: one digit over and over, a count, or the GUID of a blank MAC.
_BLANK = re.compile(r"(.)\1*|0?1234567890?(abcdef)?|0[02]0000fffe000000")


class Part(NamedTuple):
    component: str  # as findings name it
    address: str  # which, unlike a NIC's name, does not change when another part goes missing
    serial: str


def real_serial(text: object) -> str | None:
    """None for a placeholder, such as zeros or `N/A`."""
    if not isinstance(text, str) or not _SERIAL.fullmatch(text):
        return None
    bare = re.sub(r"^0x|[:._-]", "", text.lower())
    return text if re.search(r"\d", bare) and not _BLANK.fullmatch(bare) else None


def claims_in(inventory: Inventory | None) -> list[tuple[str, str, str]]:
    """As the node gave them. Quick enough for every report."""
    if inventory is None:
        return []
    gpus = [(gpu.pci, gpu.pci, gpu.serial) for gpu in inventory.gpus if gpu.serial]
    return gpus + [(n.name, n.pci or n.name, n.serial) for n in inventory.nics if n.serial]


def parts_in(inventory: Inventory | None) -> set[Part]:
    claims = map(Part._make, claims_in(inventory))
    return {part for part in claims if real_serial(part.serial)}


def serial_of(component: str, inventory: Inventory | None) -> str | None:
    """Return the serial number of the hardware behind a finding or a measurement, if known.

    An XGMI link is the GPUs at its ends, and the node as a whole is all of its GPUs, so their
    numbers are joined. It changes when any of them is replaced.
    """
    if inventory is None:
        return None
    serials = {gpu.pci: gpu.serial for gpu in inventory.gpus}
    names = list(serials) if component == WHOLE_NODE else component.split(">")
    serials |= {name: nic.serial for nic in inventory.nics for name in (nic.name, nic.pci) if name}
    # A NIC's second port is `mlx5_0:2`.
    found = [real_serial(serials.get(n) or serials.get(n.rpartition(":")[0])) for n in names]
    return "+".join(sorted(filter(None, found))) if found and all(found) else None


def ends_of(component: str) -> list[set[str]]:
    """For each end of a link, or for a lone part, return the names that its device may have."""
    return [{end, end.rpartition(":")[0]} for end in component.split(">")]
