"""The pipes between the launcher and the worker: JSON lines that never block the parent."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from threading import Lock
from typing import Any

MESSAGE_PREFIX = "@preflight "  # libraries print to standard output too
MAX_VALUE_BYTES = 1 << 21  # of a value in a store; the names of all nodes must fit
MAX_LINE_BYTES = 8 * MAX_VALUE_BYTES  # leaves room to escape such a value
PIPE_BYTES = 1 << 16
GRACE_SECONDS = 3  # between SIGTERM and SIGKILL, which can leave a process's VRAM allocated


def send(kind: str, **fields: Any) -> None:
    """Print one message for the launcher, in one write, so that no other output can split it."""
    os.write(1, f"\n{MESSAGE_PREFIX}{json.dumps({'kind': kind, **fields})}\n".encode())


def read_commands() -> Iterator[dict[str, Any]]:
    """Yield the launcher's commands to this child, until its standard input closes."""
    with open(0, "rb", closefd=False) as lines:
        yield from map(json.loads, lines)


class InputBuffer:
    """Buffers a child's standard input until the pipe has room. It is thread-safe."""

    def __init__(self, data: bytes = b"") -> None:
        self.unsent, self._lock = bytearray(data), Lock()
        self._pipe: int | None = None

    def connect(self, pipe: int | None) -> None:
        """Set the file descriptor to write to, or stop writing if it is None."""
        with self._lock:
            self._pipe = pipe
            if pipe is not None:
                os.set_blocking(pipe, False)

    def write(self, data: bytes = b"") -> None:
        """Append `data`, and send as much of the buffer as the pipe accepts now."""
        with self._lock:
            self.unsent += data
            try:
                if self._pipe is not None and self.unsent:
                    del self.unsent[: os.write(self._pipe, self.unsent[:PIPE_BYTES])]
            except BlockingIOError:
                pass
            except BrokenPipeError:
                self.unsent.clear()


class LineSplitter:
    """Splits a stream into lines. A line far over `max_bytes` keeps only its end."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._partial_line = max_bytes, b""

    def add(self, chunk: bytes) -> list[str]:
        """Return the lines that `chunk` completes. An empty chunk ends the stream."""
        if not chunk and self._partial_line:
            chunk = b"\n"
        *lines, self._partial_line = (self._partial_line[-self._max_bytes :] + chunk).split(b"\n")
        return [line.decode(errors="replace") for line in lines]
