"""Turns the bytes of a saved file, or a terminal's output, into plain text."""

import math
import re

MOST_LINES = 3_000_000  # in one file, since each takes memory however short it is
# Among all that it knows, it would take "µs" for Korean. Latin-1 takes a serial console's noise.
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def decode(data: bytes) -> str:
    """Returns the text of bytes whose encoding is not known."""
    from charset_normalizer import from_bytes  # slow to load, and `preflight check` never needs it

    found = from_bytes(data, cp_isolation=ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    return str(found.best())


def strip_colours(text: str) -> str:
    """Returns the text without a terminal's colour and cursor codes."""
    return _COLOUR_CODE.sub("", text) if "\x1b" in text else text
