"""A cohort as arrays: 80,000 parts are judged in milliseconds, and cost the collector nothing."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from preflight.analysis.stragglers.robust_statistics import Places, Speeds, middle_of

Flags = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Software:
    """A node's versions. Matching nodes share one object, so that each is examined once."""

    now: Mapping[str, str] = field(default_factory=dict)
    before: Mapping[str, str] = field(default_factory=dict)  # its last change, if it has had one
    # The versions with which its speed changed either way, and those that left it slower.
    changed_speed: Mapping[str, str] = field(default_factory=dict)
    slowed: Mapping[str, str] = field(default_factory=dict)


class Member(NamedTuple):
    """One node's parts in one cohort."""

    node: str
    components: tuple[str, ...]
    software: Software
    numbers: Speeds  # a row per part: when it last ran, then its figures, with NaN for none
    serials: tuple[str | None, ...] = ()  # by part; empty if none is known


class Table:
    """The members of one cohort. Each node's parts are next to each other."""

    def __init__(self, members: Collection[Member] = ()) -> None:
        self.nodes: list[str] = []
        self.components: list[tuple[str, ...]] = []
        self.software: list[Software] = []
        self.serials: list[tuple[str | None, ...]] = []
        self.columns: Speeds = np.empty((0, 0))
        self._index()
        self._append(members)

    def update(self, members: Iterable[Member]) -> None:
        resized = []
        for member in members:
            place = self._places.get(member.node)
            if place is None or len(member.components) != self.counts[place]:
                resized.append(member)
            else:
                start = self.starts[place]
                self.columns[:, start : start + len(member.components)] = member.numbers.T
                self.components[place], self.software[place] = member.components, member.software
                self.serials[place] = member.serials
        self.remove({member.node for member in resized if member.node in self._places})
        self._append(resized)

    def remove(self, nodes: Collection[str]) -> None:
        if not nodes:
            return
        stays = [node not in nodes for node in self.nodes]
        kept = np.flatnonzero(stays).tolist()
        self.columns = self.columns.compress(np.repeat(stays, self.counts), axis=1)
        self.nodes = [self.nodes[place] for place in kept]
        self.components = [self.components[place] for place in kept]
        self.software = [self.software[place] for place in kept]
        self.serials = [self.serials[place] for place in kept]
        self._index()

    def place_of(self, node: str, component: str) -> int | None:
        """Return the position of a part among all the parts, if it is here."""
        place = self._places.get(node)
        if place is None or component not in self.components[place]:
            return None
        return int(self.starts[place]) + self.components[place].index(component)

    def _append(self, members: Collection[Member]) -> None:
        if not members:
            return
        added = np.concatenate([member.numbers for member in members]).T
        self.columns = np.ascontiguousarray(
            np.hstack([self.columns, added]) if self.nodes else added
        )
        self.nodes += [member.node for member in members]
        self.components += [member.components for member in members]
        self.software += [member.software for member in members]
        self.serials += [member.serials for member in members]
        self._index()

    def _index(self) -> None:
        self._places = {node: place for place, node in enumerate(self.nodes)}
        self.counts: Places = np.fromiter(map(len, self.components), np.intp, len(self.nodes))
        self.starts: Places = np.cumsum(self.counts) - self.counts


class Parts:
    """A table's parts and their nodes, each known by its position."""

    def __init__(self, table: Table) -> None:
        self.table, self.counts, self.starts = table, table.counts, table.starts
        self.nodes = len(self.counts)
        self.node: Places = np.repeat(np.arange(self.nodes), self.counts)

    def __len__(self) -> int:
        return len(self.node)

    @cached_property
    def voters(self) -> Flags:
        """The parts that make a reference. All are judged by it, but a node with more parts than
        three quarters of the nodes have, real or not, has no more say than they.
        """
        most = np.sort(self.counts)[3 * (self.nodes - 1) // 4]
        is_voter: Flags = np.arange(len(self)) - self.starts[self.node] < most
        return is_voter

    def typical(self, values: Speeds, among: Flags | None = None) -> float:
        """Return the median over the voters, or over some of them; NaN if there are none."""
        chosen = values[self.voters if among is None else self.voters & among]
        return middle_of(np.sort(chosen)) if len(chosen) else math.nan

    def any_by_node(self, flags: Flags) -> Flags:
        found: Flags = np.logical_or.reduceat(flags, self.starts)
        return found

    def by_node(self, values: Speeds, quantile: float = 0.5) -> Speeds:
        """Return each node's median value, or another quantile. It is always one of the values."""
        found = np.empty(self.nodes)
        for count in np.flatnonzero(np.bincount(self.counts)).tolist():
            nodes = np.flatnonzero(self.counts == count)
            rows = np.sort(values[self.starts[nodes, None] + np.arange(count)])
            found[nodes] = rows[:, round(quantile * (count - 1))]
        return found

    def identify(self, place: int) -> tuple[str, str, str | None]:
        """Return a part's node, component and serial number."""
        table, node = self.table, self.node[place]
        index, serials = place - self.starts[node], table.serials[node]
        return table.nodes[node], table.components[node][index], serials[index] if serials else None

    @cached_property
    def software(self) -> tuple[list[Software], Places]:
        """Its kinds, and which of them each node has."""
        kinds = {kind: place for place, kind in enumerate(dict.fromkeys(self.table.software))}
        return list(kinds), np.fromiter(map(kinds.__getitem__, self.table.software), np.intp)


class Column:
    """An attribute of `Parts` that is one of its table's columns."""

    def __init__(self, position: int) -> None:
        self._position = position

    def __get__(self, parts: Parts, owner: type) -> Speeds:
        column: Speeds = parts.table.columns[self._position]
        return column
