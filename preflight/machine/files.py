"""Reads real files and folders, with size limits, and turns errors into gaps.

Deadlines are the caller's job. In this module, `location` is where a file is on this machine, and
`path` is its name on the node that is being checked.
"""

import errno
import os

from preflight.machine.pci_config_space import is_config_space, read_capabilities
from preflight.machine.readings import Gap, Reading
from preflight.model.hostlist import natural_sort_key

MAX_FILE_BYTES = 4 << 20
MAX_LOG_BYTES = 64 << 20
KERNEL_LOG = "/dev/kmsg"


def read_file(location: str, path: str, flags: int = 0) -> Reading[bytes]:
    """Return a file's content. Of PCI config space, only the capability headers are read."""
    try:
        descriptor = os.open(location, os.O_RDONLY | flags)
        try:
            config = read_capabilities(descriptor) if is_config_space(path) else None
            return config or read_to_end(descriptor, path)
        finally:
            os.close(descriptor)
    except OSError as error:
        return gap_from_error(error, path)


def read_to_end(descriptor: int, path: str) -> Reading[bytes]:
    """Read from a descriptor until it has no more data, up to the size limit for `path`."""
    data, limit = bytearray(), size_limit(path)
    try:
        while len(data) <= limit and (chunk := _next_chunk(descriptor)):
            data += chunk
    except OSError as error:
        return gap_from_error(error, path)
    if len(data) > limit:
        return Gap("unreadable", path, f"larger than {limit >> 20} MiB")
    return bytes(data)


def _next_chunk(descriptor: int) -> bytes:
    """Read one chunk. /dev/kmsg gives EAGAIN at its end, and EPIPE for an overwritten record."""
    try:
        return os.read(descriptor, 1 << 16)
    except BrokenPipeError:
        return b"\n"
    except BlockingIOError:
        if os.get_blocking(descriptor):  # then EAGAIN is a driver's error, not the end
            raise
        return b""


def list_folder(location: str, path: str) -> Reading[list[str]]:
    """Return the names in a folder, in natural order."""
    try:
        return sorted(os.listdir(location), key=natural_sort_key)
    except OSError as error:
        return gap_from_error(error, path)


def size_limit(path: str) -> int:
    """Return the most bytes that are read from this path."""
    return MAX_LOG_BYTES if path == KERNEL_LOG else MAX_FILE_BYTES


def gap_from_error(error: OSError, path: str) -> Gap:
    """Convert an OS error into a gap."""
    if error.errno == errno.ENOENT:
        return Gap("absent", path)
    fix = "Run it as root." if error.errno in (errno.EACCES, errno.EPERM) else None
    return Gap("unreadable", path, error.strerror or str(error), fix)
