"""Sorts names as people do."""

import re

_DIGITS = re.compile("[0-9]+")


def natural(name: str) -> str:
    """A key that puts leaf2 before leaf10."""
    return _DIGITS.sub(lambda number: number[0].zfill(20), name)
