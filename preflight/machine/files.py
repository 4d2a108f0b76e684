"""Opens real files: reads them within size limits, and creates those that must stay private.

An error in a read becomes a gap, and deadlines are the caller's job. `location` is where a file is
on this machine, and `path` is its name on the node that is being checked.
"""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from preflight.machine.missing_readings import Gap, Reading
from preflight.model.errors import PreflightError
from preflight.model.hostlist import natural_sort_key

MAX_FILE_BYTES = 4 << 20
MAX_LOG_BYTES = 64 << 20
PAGE_BYTES = 4096
KERNEL_LOG = "/dev/kmsg"
CPER_RING = "amdgpu_ring_cper"  # a file in debugfs
MAX_RING_BYTES = 64 << 20

CONFIG_SPACE_BYTES = 4096  # of a PCI function
FIRST_CAPABILITY = 0x100
HEADER_BYTES = 8  # a capability's id, next pointer, capability register and control register


def read_file(location: str, path: str, flags: int = 0) -> Reading[bytes]:
    """Return a file's content. Of PCI config space, only the capability headers are read."""
    try:
        descriptor = os.open(location, os.O_RDONLY | flags)
        try:
            if not path.startswith("/sys/"):
                return read_to_end(descriptor, path)
            if path.endswith(CPER_RING):
                return _read_ring(descriptor, path)
            if path.endswith("/config") and (config := _read_capabilities(descriptor)):
                return config
            page = os.read(descriptor, PAGE_BYTES)  # sysfs gives a shorter file in one read
            return page if len(page) < PAGE_BYTES else read_to_end(descriptor, path, page)
        finally:
            os.close(descriptor)
    except OSError as error:
        return gap_from_error(error, path)


def read_to_end(descriptor: int, path: str, start: bytes = b"") -> Reading[bytes]:
    """Read from a descriptor until it has no more data, up to the size limit for `path`."""
    data, limit = bytearray(start), _size_limit(path)
    try:
        while len(data) <= limit and (chunk := _next_chunk(descriptor)):
            data += chunk
    except OSError as error:
        return gap_from_error(error, path)
    return within_size_limit(bytes(data), path)


def within_size_limit(data: bytes, path: str) -> Reading[bytes]:
    """Return a file's content, or a gap if it is too large."""
    limit = _size_limit(path)
    return data if len(data) <= limit else Gap("unreadable", path, f"larger than {limit >> 20} MiB")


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


def _size_limit(path: str) -> int:
    return MAX_LOG_BYTES if path == KERNEL_LOG else MAX_FILE_BYTES


def gap_from_error(error: OSError, path: str) -> Gap:
    """Convert an OS error into a gap."""
    if error.errno == errno.ENOENT:
        return Gap("absent", path)
    needs_root = error.errno in (errno.EACCES, errno.EPERM)
    fix = "Run it as root." if needs_root else None
    return Gap("unreadable", path, error.strerror or str(error), fix, needs_root)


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


def _read_ring(descriptor: int, path: str) -> Reading[bytes]:
    """Read amdgpu's ring of error records as amdsmi does: once, with room for the whole ring.

    No other way is safe. Some drivers copy the whole ring whatever size is asked for, or a header
    more than that size, and on a second read release a lock that they have not taken.
    """
    if (size := os.fstat(descriptor).st_size) > MAX_RING_BYTES:
        return Gap("unreadable", path, f"larger than {MAX_RING_BYTES >> 20} MiB")
    buffer = memoryview(bytearray(size + PAGE_BYTES))
    return bytes(buffer[: os.readv(descriptor, [buffer[:size]])])


def _read_capabilities(descriptor: int) -> bytes | None:
    """Return config space with only the extended capabilities' headers, or None if not root.

    The whole file would take 1,024 bus transactions, and touch vendor-specific registers.
    """
    if os.fstat(descriptor).st_size != CONFIG_SPACE_BYTES:  # it has no extended config space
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


def make_private_folder(path: Path) -> None:
    """Create a folder and its missing parents with mode 0700. One that exists keeps its mode."""
    if not path.parent.exists():
        make_private_folder(path.parent)
    path.mkdir(mode=0o700, exist_ok=True)


def open_private(path: str | Path, flags: int = os.O_RDWR | os.O_CREAT) -> int:
    """Open a file, creating it with mode 0600, since anyone who can open it can also lock it."""
    return os.open(path, flags, 0o600)


@contextmanager
def draft_of(path: Path, content: bytes) -> Iterator[Path]:
    """Yield a complete file that nobody else can reach, for the caller to rename to `path`."""
    import tempfile  # slow to load, and no check needs it

    with tempfile.TemporaryDirectory(prefix=".preflight-", dir=path.parent) as private:
        with open(draft := Path(private, "draft"), "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        yield draft


def write_new_file(path: Path, content: bytes) -> None:
    """Write a private file, whole or not at all. One that exists is never overwritten."""
    is_created = False
    try:
        with open(path, "xb", opener=open_private) as file:
            is_created = True
            file.write(content)
    except OSError as error:
        if is_created:
            path.unlink()
        raise PreflightError(f"cannot write {path}: {error.strerror}") from error
