"""Encodes a cohort's member as one line of text, so that a query can join hundreds into one row."""

import base64
import json
import sys
from collections.abc import Collection, Sequence
from functools import lru_cache
from weakref import WeakValueDictionary

import numpy as np

from preflight.analysis.node_selection import summarise_series
from preflight.analysis.stragglers.cohort_arrays import Member, Software

FLOAT = np.dtype("<f8")

_software_by_text: WeakValueDictionary[str, Software] = WeakValueDictionary()


def encode_member(member: Member) -> str:
    """Encode a member as tab-separated fields."""
    software = member.software
    versions = [software.now, software.before, software.changed_speed, software.slowed]
    numbers = base64.b64encode(member.numbers.astype(FLOAT).tobytes()).decode()
    fields = json.dumps(member.components), json.dumps(versions, separators=(",", ":")), numbers
    return "\t".join([member.node, *fields, json.dumps(member.serials)])


def encode_summary(node: str, rows: Collection[Sequence[float]]) -> str:
    """Encode a node's parts as a member with one summary row, which is quick to read and small."""
    return encode_member(Member(node, ("",), Software(), np.array([summarise_series(rows)])))


def decode_member(text: str) -> Member:
    """Decode a member."""
    node, names_json, versions, encoded, serials = text.split("\t")
    if (software := _software_by_text.get(versions)) is None:
        software = _software_by_text[versions] = Software(*json.loads(versions))
    components = _parse_names(names_json)
    numbers = np.frombuffer(base64.b64decode(encoded), FLOAT).reshape(len(components), -1)
    return Member(sys.intern(node), components, software, numbers, _parse_names(serials))


@lru_cache(maxsize=16_384)
def _parse_names(names_json: str) -> tuple[str, ...]:
    """Parse a JSON list. It is cached, as component names and serial numbers repeat."""
    return tuple(json.loads(names_json))
