"""Turns the bytes of a saved file, or a terminal's output, into plain text."""

import math
import re

MAX_FILE_LINES = 3_000_000  # in one file, since each takes memory however short it is
# Given every encoding, the detector takes "µs" for Korean. Latin-1 accepts serial console noise.
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def decode(data: bytes) -> str:
    """Decode bytes whose encoding is not known."""
    from charset_normalizer import from_bytes  # slow to load, and `preflight check` never needs it

    guesses = from_bytes(
        data, cp_isolation=ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    return str(guesses.best())


def strip_colours(text: str) -> str:
    """Return the text without a terminal's colour and cursor codes."""
    return _COLOUR_CODE.sub("", text) if "\x1b" in text else text
