"""Holds a cohort as numpy arrays: 80,000 parts take milliseconds, and no garbage collection."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from preflight.analysis.stragglers.robust_statistics import Flags, Indices, Speeds, median_of_sorted


@dataclass(frozen=True, eq=False)
class Software:
    """A node's versions, by name. Nodes with equal ones share an object, which is examined once."""

    now: Mapping[str, str] = field(default_factory=dict)
    before: Mapping[str, str] = field(default_factory=dict)  # until its last change, if any
    # The versions that came with a change of speed either way, and those that left it slower.
    changed_speed: Mapping[str, str] = field(default_factory=dict)
    slowed: Mapping[str, str] = field(default_factory=dict)


class Member(NamedTuple):
    """One node's parts in one cohort."""

    node: str
    components: tuple[str, ...]
    software: Software
    numbers: Speeds  # a row per part: the time of its run, then its values or NaN
    serials: tuple[str | None, ...] = ()  # by part; empty if none is known


class CohortTable:
    """The members of one cohort, with each node's parts next to each other."""

    def __init__(self, members: Collection[Member] = ()) -> None:
        self.nodes: list[str] = []
        self.components: list[tuple[str, ...]] = []
        self.software: list[Software] = []
        self.serials: list[tuple[str | None, ...]] = []
        self.columns: Speeds = np.empty((0, 0))  # indexed by field, then by part
        self._reindex()
        self._append(members)

    def update(self, members: Iterable[Member]) -> None:
        """Add these members, or replace their nodes' present values."""
        resized = []
        for member in members:
            index = self._node_indices.get(member.node)
            if index is None or len(member.components) != self.counts[index]:
                resized.append(member)
            else:
                start = self.starts[index]
                self.columns[:, start : start + len(member.components)] = member.numbers.T
                self.components[index], self.software[index] = member.components, member.software
                self.serials[index] = member.serials
        self.remove({member.node for member in resized if member.node in self._node_indices})
        self._append(resized)

    def remove(self, nodes: Collection[str]) -> None:
        """Remove these nodes and their parts."""
        if not nodes:
            return
        is_kept = [node not in nodes for node in self.nodes]
        kept = np.flatnonzero(is_kept).tolist()
        self.columns = self.columns.compress(np.repeat(is_kept, self.counts), axis=1)
        self.nodes = [self.nodes[index] for index in kept]
        self.components = [self.components[index] for index in kept]
        self.software = [self.software[index] for index in kept]
        self.serials = [self.serials[index] for index in kept]
        self._reindex()

    def find_part(self, node: str, component: str) -> int | None:
        """Return the index of a part among all the parts, or None if it is not here."""
        index = self._node_indices.get(node)
        if index is None or component not in self.components[index]:
            return None
        return int(self.starts[index]) + self.components[index].index(component)

    def _append(self, members: Collection[Member]) -> None:
        if not members:
            return
        added = np.concatenate([member.numbers for member in members]).T
        columns = np.hstack([self.columns, added]) if self.nodes else added
        self.columns = np.ascontiguousarray(columns)
        self.nodes += [member.node for member in members]
        self.components += [member.components for member in members]
        self.software += [member.software for member in members]
        self.serials += [member.serials for member in members]
        self._reindex()

    def _reindex(self) -> None:
        self._node_indices = {node: index for index, node in enumerate(self.nodes)}
        # By node: how many parts it has, and the index of its first.
        self.counts: Indices = np.fromiter(map(len, self.components), np.intp, len(self.nodes))
        self.starts: Indices = np.cumsum(self.counts) - self.counts


class Parts:
    """Statistics over a table. Parts and nodes are each identified by their index."""

    def __init__(self, table: CohortTable) -> None:
        self.table = table
        self.counts, self.starts = table.counts, table.starts
        self.node_count = len(self.counts)
        self.node: Indices = np.repeat(np.arange(self.node_count), self.counts)  # by part

    def __len__(self) -> int:
        return len(self.node)

    @cached_property
    def is_voter(self) -> Flags:
        """Whether each part counts toward the cohort's statistics. All are evaluated either way.

        A node gets no more votes than the node at the upper quartile has parts, so that it cannot
        outvote the others by inventing parts.
        """
        max_votes = np.sort(self.counts)[3 * (self.node_count - 1) // 4]
        is_voter: Flags = np.arange(len(self)) - self.starts[self.node] < max_votes
        return is_voter

    def median(self, values: Speeds, among: Flags | None = None) -> float:
        """Return the median over the voters, or over some of them; NaN if there are none."""
        sample = values[self.is_voter if among is None else self.is_voter & among]
        return median_of_sorted(np.sort(sample)) if len(sample) else math.nan

    def any_by_node(self, flags: Flags) -> Flags:
        """Return, for each node, whether any of its parts is flagged."""
        result: Flags = np.logical_or.reduceat(flags, self.starts)
        return result

    def median_by_node(self, values: Speeds) -> Speeds:
        """Return each node's median value. It is always one of the values."""
        return self.quantile_by_node(values, 0.5)

    def quantile_by_node(self, values: Speeds, quantile: float) -> Speeds:
        """Return that quantile of each node's values. It is always one of the values."""
        result = np.empty(self.node_count)
        for count in np.flatnonzero(np.bincount(self.counts)).tolist():
            nodes = np.flatnonzero(self.counts == count)
            rows = np.sort(values[self.starts[nodes, None] + np.arange(count)])
            result[nodes] = rows[:, round(quantile * (count - 1))]
        return result

    def identify(self, part: int) -> tuple[str, str, str | None]:
        """Return a part's node, component and serial number."""
        table, node = self.table, self.node[part]
        index, serials = part - self.starts[node], table.serials[node]
        return table.nodes[node], table.components[node][index], serials[index] if serials else None

    @cached_property
    def software_setups(self) -> tuple[list[Software], Indices]:
        """The distinct software setups, and for each node the index of its own among them."""
        indices = {setup: index for index, setup in enumerate(dict.fromkeys(self.table.software))}
        return list(indices), np.fromiter(map(indices.__getitem__, self.table.software), np.intp)


class Column:
    """A descriptor that exposes one column of the table as an attribute of `Parts`."""

    def __init__(self, field_index: int) -> None:
        self._field_index = field_index

    def __get__(self, parts: Parts, owner: type) -> Speeds:
        column: Speeds = parts.table.columns[self._field_index]
        return column
