"""The worker prints one JSON message per line, as results arrive."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from typing import Any

MARK = "@preflight "  # libraries print to standard output too
LONGEST_VALUE_BYTES = 1 << 21  # that one node may send another: every node's name fits
LONGEST_LINE_BYTES = 8 * LONGEST_VALUE_BYTES  # which leaves room to quote it


def send(kind: str, **fields: Any) -> None:
    """Prints one message, in one write, so that a library's output cannot split it."""
    os.write(1, f"\n{MARK}{json.dumps({'kind': kind, **fields})}\n".encode())


def commands() -> Iterator[dict[str, Any]]:
    """Yields the launcher's commands to this child, until its standard input closes."""
    with open(0, "rb", closefd=False) as lines:
        yield from map(json.loads, lines)
