"""One rail's heat map. Few pairs ever meet, so only those have a cell.

Too many nodes to read are shown by switch, and each row leads to a map of its own nodes.
"""

import math
from collections import defaultdict
from statistics import median
from typing import NamedTuple

import numpy as np

from preflight.analysis.fabric.fabric_wide_faults import TOLERATED_SHARE
from preflight.model.units import counted
from preflight_server.features.fabric.graded_runs import Grade, GradedRun, Leaf, Tests

MAX_NODES, MAX_GROUPS = 64, 32  # on a side
WORDS = {Grade.SLOW: "slow", Grade.FAILED: "failed", Grade.WRONG: "with a wrong sum"}
HEAVY_LOSS = 1 / 3


class Line(NamedTuple):
    """A row, and the column of the same number."""

    label: str
    places: range


class Cell(NamedTuple):
    row: int
    column: int  # one past the last line, for the nodes that are not on this map
    grade: str  # the worst of its tests
    is_deep: (
        bool  # between nodes, much was lost; between groups, more tests were bad than by chance
    )
    words: str


class HeatMap(NamedTuple):
    lines: list[Line]
    is_by_node: bool
    leaves: list[Leaf]  # on a map by node; their places are its rows
    has_others: bool
    cells: list[Cell]


def heat_map(run: GradedRun, tests: Tests, span: range) -> HeatMap:
    """Of the `tests` that have an end in the `span`."""
    leaves, is_by_node = _leaves_in(run, span), len(span) <= MAX_NODES
    lines = _nodes(run, span, 1) if is_by_node else _groups(run, span, leaves)
    line_of = np.full(len(run.nodes), len(lines))
    for number, line in enumerate(lines):
        line_of[line.places.start : line.places.stop] = number
    between = defaultdict(list)
    ends = np.sort([line_of[tests["first"]], line_of[tests["second"]]], axis=0).T.tolist()
    for pair, result in zip(ends, tests[["grade", "gbs", "share"]].tolist(), strict=True):
        between[tuple(pair)].append(result)
    labels, cells = [*(line.label for line in lines), "other nodes"], []
    for (row, column), results in sorted(between.items()):
        who = f"Within {labels[row]}" if row == column else f"{labels[row]} with {labels[column]}"
        cells.append(_cell(row, column, who, results, is_by_node))
        if row < column < len(lines):
            cells.append(cells[-1]._replace(row=column, column=row))
    rows = [
        Leaf(name, range(places.start - span.start, places.stop - span.start))
        for name, places in leaves
        if name and is_by_node
    ]
    return HeatMap(lines, is_by_node, rows, len(span) < len(run.nodes), cells)


def _cell(
    row: int, column: int, who: str, results: list[tuple[int, float, float]], is_by_node: bool
) -> Cell:
    grades, speeds, shares = zip(*results, strict=True)
    said = [counted(len(grades), "test")]
    said += [f"{grades.count(grade)} {word}" for grade, word in WORDS.items() if grade in grades]
    if measured := [gbs for gbs in speeds if gbs]:
        said.append(f"{'median ' * (len(measured) > 1)}{median(measured):.3g} GB/s")
    worst = Grade(max(grades))
    bad = len(grades) - grades.count(Grade.GOOD)
    if is_by_node:
        is_deep = bad > 0 and median(shares) < 1 - HEAVY_LOSS
    else:
        is_deep = bad > max(1, TOLERATED_SHARE * len(grades))
    return Cell(row, column, worst.name.lower(), is_deep, f"{who}: {', '.join(said)}")


def _leaves_in(run: GradedRun, span: range) -> list[Leaf]:
    cut = (
        Leaf(name, range(max(places.start, span.start), min(places.stop, span.stop)))
        for name, places in run.leaves
    )
    return [leaf for leaf in cut if leaf.places]


def _groups(run: GradedRun, span: range, leaves: list[Leaf]) -> list[Line]:
    size = math.ceil(len(leaves) / MAX_GROUPS)
    if len(leaves) == 1:
        return _nodes(run, span, max(math.ceil(len(span) / MAX_GROUPS), MAX_GROUPS))
    bundles = (leaves[start : start + size] for start in range(0, len(leaves), size))
    return [
        Line(
            _from_to(bundle[0].name or "no switch", bundle[-1].name or "no switch"),
            range(bundle[0].places.start, bundle[-1].places.stop),
        )
        for bundle in bundles
    ]


def _nodes(run: GradedRun, span: range, size: int) -> list[Line]:
    parts = (span[start : start + size] for start in range(0, len(span), size))
    return [Line(_from_to(run.nodes[part[0]], run.nodes[part[-1]]), part) for part in parts]


def _from_to(first: str, last: str) -> str:
    return first if first == last else f"{first} to {last}"
