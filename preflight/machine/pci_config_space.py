"""Reads the list of extended capabilities from a PCI function's config space.

The kernel makes one bus transaction for every four bytes, so reading the entire file would take
1,024 and touch vendor-specific registers. Following the list takes two for each capability.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress

CONFIG_SPACE_BYTES = 4096
FIRST_CAPABILITY = 0x100
HEADER_BYTES = 8  # a capability's id, next pointer, capability register and control register

_PATH = re.compile(r"/sys/bus/pci/devices/[^/]+/config")


def is_config_space(path: str) -> bool:
    """Return whether a path is a PCI function's `config` file."""
    return _PATH.fullmatch(path) is not None


def capability_headers(read_header: Callable[[int], bytes]) -> Iterator[bytes]:
    """Yield the header of each extended capability. Raise ValueError if the list is damaged."""
    offset, visited = FIRST_CAPABILITY, set()
    while offset:
        if offset in visited or not FIRST_CAPABILITY <= offset <= CONFIG_SPACE_BYTES - HEADER_BYTES:
            raise ValueError(offset)
        visited.add(offset)
        header = read_header(offset)
        yield header
        offset = int.from_bytes(header[:4], "little") >> 20 & 0xFFC


def read_capabilities(descriptor: int) -> bytes | None:
    """Return config space with only the capability headers filled in, and zeros elsewhere.

    Return None if the function has no extended config space, or if we are not root.
    """
    if os.fstat(descriptor).st_size != CONFIG_SPACE_BYTES:
        return None
    config = bytearray(CONFIG_SPACE_BYTES)

    def copy_header(offset: int) -> bytes:
        if len(header := os.pread(descriptor, HEADER_BYTES, offset)) < HEADER_BYTES:
            raise EOFError
        config[offset : offset + HEADER_BYTES] = header
        return header

    try:
        with suppress(ValueError):  # the probe finds the same damage in the copy
            list(capability_headers(copy_header))
    except EOFError:
        return None
    return bytes(config)
