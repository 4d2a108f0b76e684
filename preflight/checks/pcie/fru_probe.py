"""Reads the physical slot that a PCI device is in, and the numbers in its Vital Product Data."""

import re
import struct
from collections.abc import Iterator

from preflight.checks.pcie.probe import PCI_DEVICES, read_pci_ancestry
from preflight.machine import Machine
from preflight.machine.missing_readings import known, parsed
from preflight.model.base_record import clip
from preflight.model.fru import Fru
from preflight.model.hardware import valid_serial

PCI_SLOTS = "/sys/bus/pci/slots"
VPD_NAME, VPD_READ_ONLY = b"\x82", b"\x90"  # the tags of the first two resources


def read_slot_names(machine: Machine) -> dict[str, str]:
    """Return each slot's name, by the PCI address of what is in it, without the function.

    A port whose slot has no number gives 0, and the kernel adds `-1` to a number that is given
    twice. Neither tells one slot from another.
    """
    names = known(machine.list_dir(PCI_SLOTS)) or []
    ambiguous = {"0", *(name.partition("-")[0] for name in names if re.fullmatch(r"\d+-\d+", name))}
    unique = (name for name in names if name.partition("-")[0] not in ambiguous)
    addresses = {name: known(machine.text(f"{PCI_SLOTS}/{name}/address")) for name in unique}
    return {address: name for name, address in addresses.items() if address}


def read_slot(machine: Machine, address: str, slot_names: dict[str, str]) -> str | None:
    """Return the slot of a device, or else of the nearest bridge above it that has one.

    A card may have a switch of its own, and some firmware names the port and not what is below it.
    """
    for hop in reversed(read_pci_ancestry(machine, f"{PCI_DEVICES}/{address}")):
        if name := slot_names.get(hop.rpartition(".")[0]):
            return clip(name if "slot" in name.lower() else f"slot {name}")
        label = known(machine.text(f"{PCI_DEVICES}/{hop}/label"))  # from ACPI or SMBIOS
        if label and "slot" in label.lower():
            return clip(label)
    return None


def read_vpd(machine: Machine, address: str) -> Fru:
    """Read a card's serial and part numbers. This is slow: its firmware gives 4 bytes at a time."""
    path = f"{PCI_DEVICES}/{address}/vpd"
    fields = known(parsed(machine.read_bytes(path), _parse_vpd, path)) or {}
    return Fru(board_serial=valid_serial(fields.get(b"SN")), part_number=fields.get(b"PN") or None)


def _parse_vpd(vpd: bytes) -> dict[bytes, str]:
    """Return the read-only fields, by keyword."""
    resources = dict(_split(vpd if vpd.startswith(VPD_NAME) else b"", "<cH"))
    fields = _split(resources[VPD_READ_ONLY], "<2sB")
    return {key: clip(value.decode("ascii", errors="replace")) for key, value in fields}


def _split(data: bytes, header: str) -> Iterator[tuple[bytes, bytes]]:
    """Yield the key and value of each whole item. An item's header has its key and its length."""
    size = struct.calcsize(header)
    while len(data) >= size:
        key, length = struct.unpack_from(header, data)
        if len(data) < size + length:
            return
        yield key, data[size : size + length]
        data = data[size + length :]
