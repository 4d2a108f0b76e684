"""Reads one real file or folder, with no deadline of its own."""

import errno
import os

from preflight.machine.pci_config_space import is_config_space, read_capabilities
from preflight.machine.readings import Gap, Reading
from preflight.model.hostlist import natural

MAX_FILE_BYTES = 4 << 20
MAX_LOG_BYTES = 64 << 20
KERNEL_LOG = "/dev/kmsg"


def read_file(location: str, path: str, flags: int = 0) -> Reading[bytes]:
    """Read the file at `location`, which the node knows as `path`."""
    try:
        descriptor = os.open(location, os.O_RDONLY | flags)
        try:
            config = read_capabilities(descriptor) if is_config_space(path) else None
            return config or read_to_end(descriptor, path)
        finally:
            os.close(descriptor)
    except OSError as error:
        return gap_from(error, path)


def read_to_end(descriptor: int, path: str) -> Reading[bytes]:
    data, limit = bytearray(), size_limit(path)
    try:
        while len(data) <= limit and (chunk := _next_chunk(descriptor)):
            data += chunk
    except OSError as error:
        return gap_from(error, path)
    if len(data) > limit:
        return Gap("unreadable", path, f"larger than {limit >> 20} MiB")
    return bytes(data)


def _next_chunk(descriptor: int) -> bytes:
    """The kernel log has no end of file, and says so when a record is overwritten under us."""
    try:
        return os.read(descriptor, 1 << 16)
    except BrokenPipeError:
        return b"\n"
    except BlockingIOError:
        if os.get_blocking(descriptor):  # a driver's own "try again"
            raise
        return b""


def list_folder(location: str, path: str) -> Reading[list[str]]:
    try:
        return sorted(os.listdir(location), key=natural)
    except OSError as error:
        return gap_from(error, path)


def size_limit(path: str) -> int:
    return MAX_LOG_BYTES if path == KERNEL_LOG else MAX_FILE_BYTES


def gap_from(error: OSError, path: str) -> Gap:
    if error.errno == errno.ENOENT:
        return Gap("absent", path)
    fix = "Run it as root." if error.errno in (errno.EACCES, errno.EPERM) else None
    return Gap("unreadable", path, error.strerror or str(error), fix)
