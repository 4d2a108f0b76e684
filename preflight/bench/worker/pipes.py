"""Writes to a child process and splits its output into lines, without ever waiting for it.

It needs no torch, so the launcher uses it too.
"""

from __future__ import annotations

import os
from threading import Lock

PIPE_BYTES = 1 << 16
GRACE_SECONDS = 3  # between SIGTERM and SIGKILL, which can leave a process's VRAM allocated


class InputBuffer:
    """Keeps what goes to a child's standard input until the pipe has room. Thread-safe."""

    def __init__(self, data: bytes = b"") -> None:
        self.unsent, self._lock = bytearray(data), Lock()
        self._pipe: int | None = None

    def connect(self, pipe: int | None) -> None:
        with self._lock:
            self._pipe = pipe
            if pipe is not None:
                os.set_blocking(pipe, False)

    def write(self, data: bytes = b"") -> None:
        """Adds `data`, and sends as much as the pipe takes now."""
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
    """Splits a stream into lines. Of a line far longer than `longest`, only the end is kept."""

    def __init__(self, longest: int) -> None:
        self._longest, self._unfinished = longest, b""

    def add(self, chunk: bytes) -> list[str]:
        """Returns the lines that `chunk` completes. An empty chunk ends the stream."""
        if not chunk and self._unfinished:
            chunk = b"\n"
        *lines, self._unfinished = (self._unfinished[-self._longest :] + chunk).split(b"\n")
        return [line.decode(errors="replace") for line in lines]
