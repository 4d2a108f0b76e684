"""A member as one line of text, of which a database can join hundreds into one answer."""

import base64
import json
import sys
from collections.abc import Collection, Sequence
from functools import lru_cache
from weakref import WeakValueDictionary

import numpy as np

from preflight.analysis.stragglers.columns import Member, Software
from preflight.analysis.stragglers.relative_speed import gist_of

FLOAT = np.dtype("<f8")

_software_by_text: WeakValueDictionary[str, Software] = WeakValueDictionary()


def to_text(member: Member) -> str:
    software = member.software
    versions = [software.now, software.before, software.changed_speed, software.slowed]
    numbers = base64.b64encode(member.numbers.astype(FLOAT).tobytes()).decode()
    fields = json.dumps(member.components), json.dumps(versions, separators=(",", ":")), numbers
    return "\t".join([member.node, *fields, json.dumps(member.serials)])


def gist_text(node: str, rows: Collection[Sequence[float]]) -> str:
    """A member with one short row, so that a whole fleet's are quick to read and small to keep."""
    return to_text(Member(node, ("",), Software(), np.array([gist_of(rows)])))


def from_text(text: str) -> Member:
    node, listed, versions, encoded, serials = text.split("\t")
    if (software := _software_by_text.get(versions)) is None:
        software = _software_by_text[versions] = Software(*json.loads(versions))
    components = _texts(listed)
    numbers = np.frombuffer(base64.b64decode(encoded), FLOAT).reshape(len(components), -1)
    return Member(sys.intern(node), components, software, numbers, _texts(serials))


@lru_cache(maxsize=16_384)
def _texts(listed: str) -> tuple[str, ...]:
    """Parse a list. Nodes share their components' names, and a node's cohorts its serials."""
    return tuple(json.loads(listed))
