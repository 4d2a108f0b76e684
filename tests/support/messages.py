"""Finds the values that a message must carry, so that no test depends on its wording."""

import re

_NUMBER = re.compile(r"(?<![\w.:,\[-])\d+(?:,\d{3})*(?:\.\d+)?(?!\w|[.:,-]\d)")


def _whole(value):
    """Returns a pattern that finds 8 but not 18 or 8.5, and n1 but not n10."""
    text = str(value)
    before = r"(?<!\w)(?<!\d[.,])" if text[0].isalnum() else ""
    after = r"(?!\w|[.,]\d)" if text[-1].isalnum() else ""
    return before + re.escape(text) + after


def mentions(text, *values):
    """Returns whether the text has each value as a whole word, in any order and any case."""
    return all(re.search(_whole(value), text, re.I) for value in values)


def in_order(text, *values):
    """Returns the first match of the values, in order and close together as in a row, or None."""
    return re.search(".{0,60}?".join(map(_whole, values)), text, re.I)


def numbers(text):
    """Returns the numbers in the text, in order, without those inside names and addresses."""
    return [float(found.replace(",", "")) for found in _NUMBER.findall(text)]
