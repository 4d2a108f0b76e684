"""The extended capabilities in a PCI function's config space, which are all that we want of it.

The kernel makes a bus transaction of every four bytes, so reading the whole file would take 1,024
and touch vendors' own registers. Following the list takes two for each capability.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress

SIZE = 4096
FIRST_CAPABILITY = 0x100
HEAD_BYTES = 8  # a capability's id and link, what it can do, and its control word

_PATH = re.compile(r"/sys/bus/pci/devices/[^/]+/config")


def is_config_space(path: str) -> bool:
    return _PATH.fullmatch(path) is not None


def capabilities(head_at: Callable[[int], bytes]) -> Iterator[bytes]:
    """The head of each. Raises ValueError where the list is damaged."""
    offset, visited = FIRST_CAPABILITY, set()
    while offset:
        if offset in visited or not FIRST_CAPABILITY <= offset <= SIZE - HEAD_BYTES:
            raise ValueError(offset)
        visited.add(offset)
        yield (head := head_at(offset))
        offset = int.from_bytes(head[:4], "little") >> 20 & 0xFFC


def read_capabilities(descriptor: int) -> bytes | None:
    """Config space with zeros for all else. None if it has no extended part, or we are not root."""
    if os.fstat(descriptor).st_size != SIZE:
        return None
    config = bytearray(SIZE)

    def copy(offset: int) -> bytes:
        if len(head := os.pread(descriptor, HEAD_BYTES, offset)) < HEAD_BYTES:
            raise EOFError
        config[offset : offset + HEAD_BYTES] = head
        return head

    try:
        with suppress(ValueError):  # whoever follows the copy meets the same damage
            list(capabilities(copy))
    except EOFError:
        return None
    return bytes(config)
