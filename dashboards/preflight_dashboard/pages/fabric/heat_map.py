"""Builds the heat map of one rail, with a cell for each pair that was tested.

If there are too many nodes to read, they are grouped by switch, and each row links to a map of its
own nodes.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from statistics import median
from typing import NamedTuple

import numpy as np

from preflight.analysis.fabric.findings import TOLERATED_STRAY_SHARE
from preflight.model.hostlist import short_names
from preflight.model.units import format_count, format_number
from preflight_server.features.fabric import Grade, GradedRun, Leaf, Tests

MAX_NODES, MAX_GROUPS = 64, 32  # rows of a map by node, and of a map by group
GRADE_LABELS = {Grade.SLOW: "slow", Grade.FAILED: "failed", Grade.WRONG: "with a wrong result"}
SEVERE_LOSS = 1 / 3


class Row(NamedTuple):
    """One node or group of nodes: a row of the map, and the column with the same number."""

    label: str
    short_label: str  # for the map's margin
    indexes: range


class Cell(NamedTuple):
    """The tests between one row and one column."""

    row: int
    column: int  # one past the last row for the nodes that are not on this map
    grade: str  # the worst of its tests
    # Between nodes: much of the speed was lost. Between groups: more bad tests than by chance.
    is_severe: bool
    tooltip: str


class HeatMap(NamedTuple):
    """A square grid of the tests on one rail."""

    rows: list[Row]
    is_by_node: bool
    leaves: list[Row]  # on a map by node; their indexes are its rows
    has_others: bool  # whether the run has nodes that are not on this map
    cells: list[Cell]


def build_heat_map(run: GradedRun, tests: Tests, span: range) -> HeatMap:
    """Build the map of the nodes in `span`, from the tests that involve at least one of them."""
    leaves, is_by_node = _leaves_within(run, span), len(span) <= MAX_NODES
    rows = _rows_by_node(run, span, 1) if is_by_node else _rows_by_switch(run, span, leaves)
    row_by_node = np.full(len(run.nodes), len(rows))
    for number, (*_, indexes) in enumerate(rows):
        row_by_node[indexes.start : indexes.stop] = number
    results_by_cell = defaultdict(list)
    ends = np.sort([row_by_node[tests["first"]], row_by_node[tests["second"]]], axis=0).T.tolist()
    for pair, result in zip(ends, tests[["grade", "gbs", "share"]].tolist(), strict=True):
        results_by_cell[tuple(pair)].append(result)
    labels, cells = [*(row.label for row in rows), "other nodes"], []
    for (row, column), results in sorted(results_by_cell.items()):
        title = f"Within {labels[row]}" if row == column else f"{labels[row]} with {labels[column]}"
        cells.append(_cell(row, column, title, results, is_by_node))
        if row < column < len(rows):
            cells.append(cells[-1]._replace(row=column, column=row))
    leaf_rows = _label_rows(
        (name, name, range(indexes.start - span.start, indexes.stop - span.start))
        for name, indexes in leaves
        if name and is_by_node
    )
    return HeatMap(rows, is_by_node, leaf_rows, len(span) < len(run.nodes), cells)


def _cell(
    row: int, column: int, title: str, results: list[tuple[int, float, float]], is_by_node: bool
) -> Cell:
    grades, speeds, shares = zip(*results, strict=True)
    phrases = [format_count(len(grades), "test")]
    phrases += [f"{grades.count(g)} {label}" for g, label in GRADE_LABELS.items() if g in grades]
    if measured := [gbs for gbs in speeds if gbs]:
        speed = f"{format_number(median(measured), 3)} GB/s"
        phrases.append(f"median {speed}" if len(measured) > 1 else speed)
    worst = Grade(max(grades))
    bad = len(grades) - grades.count(Grade.GOOD)
    if is_by_node:
        is_severe = bad > 0 and median(shares) < 1 - SEVERE_LOSS
    else:
        is_severe = bad > max(1, TOLERATED_STRAY_SHARE * len(grades))
    return Cell(row, column, worst.name.lower(), is_severe, f"{title}: {', '.join(phrases)}")


def _leaves_within(run: GradedRun, span: range) -> list[Leaf]:
    clipped = (
        Leaf(name, range(max(indexes.start, span.start), min(indexes.stop, span.stop)))
        for name, indexes in run.leaves
    )
    return [leaf for leaf in clipped if leaf.indexes]


def _rows_by_switch(run: GradedRun, span: range, leaves: list[Leaf]) -> list[Row]:
    size = math.ceil(len(leaves) / MAX_GROUPS)
    if len(leaves) == 1:
        return _rows_by_node(run, span, max(math.ceil(len(span) / MAX_GROUPS), MAX_GROUPS))
    bundles = (leaves[start : start + size] for start in range(0, len(leaves), size))
    return _label_rows(
        (
            bundle[0].name or "no switch",
            bundle[-1].name or "no switch",
            range(bundle[0].indexes.start, bundle[-1].indexes.stop),
        )
        for bundle in bundles
    )


def _rows_by_node(run: GradedRun, span: range, size: int) -> list[Row]:
    blocks = (span[start : start + size] for start in range(0, len(span), size))
    return _label_rows((run.nodes[block[0]], run.nodes[block[-1]], block) for block in blocks)


def _label_rows(groups: Iterable[tuple[str, str, range]]) -> list[Row]:
    """Return a row for each group, which is given by its first name, its last and its indexes."""
    listed = list(groups)
    short = short_names({name for first, last, _ in listed for name in (first, last)})
    return [
        Row(_range_label(first, last), _range_label(short[first], short[last]), indexes)
        for first, last, indexes in listed
    ]


def _range_label(first: str, last: str) -> str:
    return first if first == last else f"{first} to {last}"
