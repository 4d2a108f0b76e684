"""Finds the header and the rows of a CSV file, however a spreadsheet saved it."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from preflight.errors import PreflightError
from preflight.model import clip
from preflight.results.quantities import written
from preflight.results.result import NotResultsError

COLUMNS = ("node", "component", "metric", "value")
OPTIONAL_COLUMNS = ("unit", "peer", "status", "bytes")
# Rows that differ in one of these are not samples of one test.
SETTINGS = ("dtype", "precision", "batch", "ranks", "gpus", "op", "direction", "algo", "shape")
DELIMITERS = ",;\t|"
HEADER_WITHIN_LINES = 50
MOST_ROWS = 500_000
LONGEST_LINE = 100_000

_HEADING = re.compile(r"[\W_]*(.*?)[\s:*]*(?:[(\[](.*)[)\]])?")
_A_TOTAL = re.compile(r"(?:(?:grand )?total|sum|average|avg|mean|median):?$", re.I)
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_SPELLINGS = {
    "units": "unit",
    **dict.fromkeys(("result", "outcome"), "status"),
    **dict.fromkeys(("size", "sizebytes", "nbytes", "messagesize", "msgsize"), "bytes"),
    **dict.fromkeys(("datatype", "type"), "dtype"),
    **dict.fromkeys(("ngpus", "numgpus"), "gpus"),
    "batchsize": "batch",
    "nranks": "ranks",
    "redop": "op",
    "algorithm": "algo",
}


class Cells(NamedTuple):
    line: int
    node: str
    component: str
    metric: str
    value: str
    unit: str
    peer: str
    status: str = ""
    size: str = ""
    settings: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Table:
    delimiter: str
    rows: list[Cells]
    notes: list[int]  # lines with one cell, such as a footnote
    ignored: tuple[str, ...] = ()  # its other columns


def read_table(text: str, is_named_csv: bool) -> Table | None:
    """None if it has no header, and its name does not promise one."""
    top = list(islice(_LINE.findall(text[:100_000]), HEADER_WITHIN_LINES))
    tries = [
        (place, delimiter, next(csv.reader([line[:10_000]], delimiter=delimiter), []))
        for place, line in enumerate(line.replace("\0", "") for line in top)
        if is_named_csv or "metric" in line.casefold()
        for delimiter in DELIMITERS
    ]
    if not tries:
        return None
    place, delimiter, header = min(tries, key=lambda each: len(_missing(each[2])))
    if not (missing := _missing(header)):
        if max(text.count("\n"), text.count("\r")) > MOST_ROWS + HEADER_WITHIN_LINES:
            raise PreflightError(f"more than {MOST_ROWS:,} rows; split it by metric")
        return _table(text, place + 1, delimiter, header)
    if is_named_csv:
        raise NotResultsError(
            f"no column named {' or '.join(missing)}; a table needs a header row with "
            f"{','.join(COLUMNS)}, and may have unit and peer"
        )
    return None


def _names(header: list[str]) -> list[tuple[str, str]]:
    """Each column's name, and the unit in its brackets."""
    headings = (_HEADING.fullmatch(clip(cell, 60)) for cell in header)
    names = ((each[1].casefold(), each[2] or "") if each else ("", "") for each in headings)
    return [(_SPELLINGS.get(re.sub(r"[ _-]", "", name), name), unit) for name, unit in names]


def _missing(header: list[str]) -> list[str]:
    names = dict(_names(header))
    excused = "component" if "peer" in names else None
    return [column for column in COLUMNS if column not in names and column != excused]


def _table(text: str, header_line: int, delimiter: str, header: list[str]) -> Table:
    headings = _names(header)
    names, units = [name for name, _ in headings], dict(headings)
    known = (*COLUMNS, *OPTIONAL_COLUMNS)
    for name in (*COLUMNS, "unit", "peer"):
        if names.count(name) > 1:
            raise PreflightError(f"line {header_line}: two columns are named {name}; rename one")
    places = [names.index(name) if name in names else len(names) for name in known]
    settings = [(name, names.index(name)) for name in SETTINGS if name in names]
    others = tuple(name for name in names if name and name not in (*known, *SETTINGS))
    table = Table(delimiter, [], [], others)

    def row_of(line: int, cells: list[str]) -> Cells:
        cells = [*cells[: len(names)], *[""] * max(len(names) + 1 - len(cells), 1)]
        node, part, metric, value, unit, peer, status, size = (cells[place] for place in places)
        size = size and size + units["bytes"]
        chosen = tuple((name, clip(cells[place])) for name, place in settings if cells[place])
        return Cells(
            line, node, part, metric, value, unit or units["value"], peer, status, size, chosen
        )

    lines = _lines(text)
    for line, title in enumerate(islice(lines, header_line), 1):  # `sort` moves the header down
        row = row_of(line, _stripped(next(csv.reader([title], delimiter=delimiter), [])))
        if row.node and row.metric and written(row.value):
            table.rows.append(row)
    for line, cells in _records(lines, header_line, delimiter):
        filled, row = [cell for cell in cells if cell], row_of(line, cells)
        if len(filled) == 1 or (filled and filled[0].startswith("#")) or _A_TOTAL.match(row.node):
            table.notes.append(line)
        elif any(cells[len(names) :]):
            raise PreflightError(
                f"line {line}: '{clip(delimiter.join(cells), 80)}' has more cells than the header; "
                f"put quotes around a value that holds '{clip(delimiter) or 'a tab'}'"
            )
        elif filled and (row.node.casefold(), row.metric.casefold()) != ("node", "metric"):
            table.rows.append(row)  # and not a second header, as `cat` leaves
    return table


def _lines(text: str) -> Iterator[str]:
    for number, line in enumerate(_LINE.finditer(text), 1):
        if line.end() - line.start() > LONGEST_LINE:
            raise PreflightError(f"line {number}: past the limit of {LONGEST_LINE:,} characters")
        yield line[0].replace("\0", "")


def _records(lines: Iterator[str], after: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), after + 1
    try:
        for cells in reader:
            # A cell may have several lines, but not ones that look like rows.
            swallowed = (more for cell in cells for more in cell.splitlines()[1:])
            if after + reader.line_num > line and any(s.count(delimiter) >= 3 for s in swallowed):
                raise csv.Error("the rows after it are inside one cell")
            yield line, _stripped(cells)
            line = after + reader.line_num + 1
    except csv.Error as error:
        raise PreflightError(f"line {line}: {error}; look for a quote left open") from error


def _stripped(cells: list[str]) -> list[str]:
    return [cell.strip().strip("\ufeff\u200b") for cell in cells]
