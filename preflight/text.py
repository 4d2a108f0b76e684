"""Turns the bytes of a file that somebody saved into text."""

import math

from charset_normalizer import from_bytes

MOST_LINES = 3_000_000  # in one file, since each takes memory however short it is
# Among all that it knows, it would take "µs" for Korean. Latin-1 takes a serial console's noise.
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]


def decode(data: bytes) -> str:
    found = from_bytes(data, cp_isolation=ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    return str(found.best())
