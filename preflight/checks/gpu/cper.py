"""Finds the hardware error records in a GPU's ring buffer. UEFI calls their format CPER."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass

MAX_RECORDS, MAX_BYTES = 64, 64 << 10  # that are kept of each GPU
MAX_RECORD_BYTES = 16 << 10  # amdgpu's have a few hundred bytes for each error
HEADER_BYTES = 128
FATAL, UNCORRECTED, CORRECTED = "fatal", "uncorrected", "corrected"
_SEVERITIES = {0: UNCORRECTED, 1: FATAL, 2: CORRECTED}
_SIGNATURE = re.compile(rb"CPER..\xff{4}", re.S)
_SEVERITY_AND_LENGTH = struct.Struct("<12xI4xI")


@dataclass(frozen=True)
class Cper:
    """One record, as the driver wrote it."""

    severity: str
    data: bytes

    @property
    def time(self) -> str:
        """When it was written. amdgpu gives UTC in plain binary, where UEFI has BCD."""
        second, minute, hour, _, day, month, year, century = self.data[24:32]
        return f"{century:02}{year:02}-{month:02}-{day:02}T{hour:02}:{minute:02}:{second:02}Z"


def find_records(ring: bytes) -> Iterator[Cper]:
    """Yield each whole record, oldest first. As amdsmi does, search for their signatures."""
    for match in _SIGNATURE.finditer(ring, 0, max(len(ring) - HEADER_BYTES + 10, 0)):
        severity, length = _SEVERITY_AND_LENGTH.unpack_from(ring, start := match.start())
        if HEADER_BYTES <= length <= min(len(ring) - start, MAX_RECORD_BYTES):
            yield Cper(_SEVERITIES.get(severity, "unknown"), ring[start : start + length])


def select_records(records: list[Cper]) -> list[Cper]:
    """Return those that are worth keeping, in the same order.

    A vendor asks for the first failure, so the first fatal and uncorrected records come before the
    latest corrected ones.
    """

    def priority(index: int) -> tuple[bool, bool, int]:
        is_corrected = records[index].severity == CORRECTED
        return records[index].severity != FATAL, is_corrected, -index if is_corrected else index

    kept, size = [], 0
    for index in sorted(range(len(records)), key=priority)[:MAX_RECORDS]:
        if (size := size + len(records[index].data)) <= MAX_BYTES:
            kept.append(index)
    return [records[index] for index in sorted(kept)]
