"""Lays the fleet out in groups, by switch or by name."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from preflight.model import hostlist
from preflight.model.hostlist import natural

NAMED_UP_TO = 256  # nodes. Beyond that there is room only for a mark.
SMALL_BLOCK, LARGE_BLOCK = 16, 128
NO_SWITCH = "No switch known"


class Group(NamedTuple):
    title: str
    nodes: list[str]


def by_switch(names: Iterable[str], switches: Mapping[str, Sequence[str]]) -> list[Group]:
    under = defaultdict(list)
    for name in sorted(names, key=natural):
        under[next(iter(switches.get(name, ())), NO_SWITCH)].append(name)
    leaves = sorted(under, key=lambda leaf: (leaf == NO_SWITCH, natural(leaf)))
    return [Group(leaf, under[leaf]) for leaf in leaves]


def by_name(names: Sequence[str]) -> list[Group]:
    """Names that differ only in their last number go together, in blocks."""
    alike, size = defaultdict(list), SMALL_BLOCK if len(names) <= NAMED_UP_TO else LARGE_BLOCK
    for name in sorted(names, key=natural):
        alike[name.rstrip("0123456789")].append(name)
    loners = [theirs[0] for theirs in alike.values() if len(theirs) == 1]
    groups = [
        Group(hostlist.fold(block), block)
        for theirs in alike.values()
        if len(theirs) > 1
        for block in (theirs[start : start + size] for start in range(0, len(theirs), size))
    ]
    return groups + [Group("Others" if groups else "Nodes", loners)] * bool(loners)
