"""Finds the header and the rows of a CSV file, however a spreadsheet saved it."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from preflight.importers.result import NotResultsError
from preflight.model.errors import PreflightError
from preflight.model.report import clip

# MERGED: Numbers, as people and spreadsheets write them.


_GROUPING = re.compile(r"(?<=\d)[\s'\N{RIGHT SINGLE QUOTATION MARK}_](?=\d{3}(?!\d))")
_VALUE = re.compile(r"\+?([0-9.,]*[0-9][.,]?)(e[+-]?[0-9]{1,3})?\s*((?:[^\W\d]|%)\S*)?", re.I)
_WITH_POINT = re.compile(r"(?:[1-9]\d{0,2}(?:,\d{2,3})*,\d{3}|\d*)(?:\.\d*)?")
_SWAP_MARKS = str.maketrans(".,", ",.")


class Written(NamedTuple):
    """A cell's value if the decimal mark is a point, and if it is a comma."""

    by_point: float | None
    by_comma: float | None
    unit: str

    @property
    def is_ambiguous(self) -> bool:
        return None not in (self.by_point, self.by_comma) and self.by_point != self.by_comma


def written(cell: str) -> Written | None:
    """None if it is no number of zero or more."""
    match = _VALUE.fullmatch(_GROUPING.sub("", cell).removeprefix("'"))
    if match is None:
        return None
    by_point, by_comma = (
        float(digits.replace(",", "") + (match[2] or "")) if _WITH_POINT.fullmatch(digits) else None
        for digits in (match[1], match[1].translate(_SWAP_MARKS))
    )
    if by_point is None and by_comma is None:
        return None
    return Written(by_point, by_comma, match[3] or "")


def marks_shown(values: Iterable[Written]) -> set[str]:
    """The decimal marks of those values that can be read in only one way."""
    sure = (value for value in values if value.by_point is None or value.by_comma is None)
    return {"," if value.by_point is None else "." for value in sure}


COLUMNS = ("node", "component", "metric", "value")
OPTIONAL_COLUMNS = ("unit", "peer")
DELIMITERS = ",;\t|"
HEADER_WITHIN_LINES = 50
MOST_ROWS = 500_000
LONGEST_LINE = 100_000

_HEADING = re.compile(r"[\W_]*(.*?)[\s:*]*(?:[(\[](.*)[)\]])?")
_A_TOTAL = re.compile(r"(?:(?:grand )?total|sum|average|avg|mean|median):?$", re.I)
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
# Columns that tell one test from another, by what their names may be.
_SETTINGS = {
    "size": r"(?:message|msg|block|buffer|n)?(?:size|bytes|sizebytes)(?P<unit>[kmg]i?b)?",
    "dtype": r"(?:d|data)?type|precision",
    "batch": r"batchsize",
    "ranks": r"(?:n|num)?(?:ranks|gpus)",
    "op": r"(?:red)?op",
    "direction": r"direction",
    "algo": r"algo(?:rithm)?",
    "shape": r"shape",
}
_FAILURE = re.compile(
    r"(?!no |0 ).*?(?:fail|error|time.?d?.?out|crash|\bh[au]ng|oom|out.of.mem|kill|abort|cancel)",
    re.I,
)
# Columns that can say that a run failed, and how each says so.
_OUTCOMES = {
    r"value|\w*status|state|result|outcome|verdict": _FAILURE,
    r"pass(?:ed)?|ok|success": re.compile(r"(?:false|no?|0)$|fail", re.I),
    r"exitcode|returncode|rc|wrong": re.compile(r"-?[1-9]"),
}


class Cells(NamedTuple):
    line: int
    node: str
    component: str
    metric: str
    value: str
    unit: str
    peer: str
    has_failed: bool = False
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
    return [("unit" if name == "units" else name, unit) for name, unit in names]


def _missing(header: list[str]) -> list[str]:
    names = dict(_names(header))
    excused = "component" if "peer" in names else None
    return [column for column in COLUMNS if column not in names and column != excused]


class _Columns:
    """What a header says of the rows below it."""

    def __init__(self, header: list[str], line: int) -> None:
        headings = _names(header)
        self.names, self._unit = [name for name, _ in headings], dict(headings)["value"]
        known = (*COLUMNS, *OPTIONAL_COLUMNS)
        for name in known:
            if self.names.count(name) > 1:
                raise PreflightError(f"line {line}: two columns are named {name}; rename one")
        self._places = [self.names.index(name) if name in self.names else -1 for name in known]
        bare = list(enumerate(re.sub(r"[ _-]", "", name) for name in self.names))
        self._outcomes = [
            (place, says)
            for names, says in _OUTCOMES.items()
            for place, name in bare
            if re.fullmatch(names, name)
        ]
        self._settings = [
            (setting, place, found.groupdict().get("unit") or headings[place][1])
            for setting, names in _SETTINGS.items()
            for place, name in bare
            if (found := re.fullmatch(names, name))
        ]
        used = {*self._places, *(p for p, _ in self._outcomes), *(p for _, p, _ in self._settings)}
        self.ignored = tuple(n for place, n in enumerate(self.names) if n and place not in used)

    def row(self, line: int, cells: list[str]) -> Cells:
        cells = [*cells, *[""] * max(len(self.names) + 1 - len(cells), 1)]
        node, part, metric, value, unit, peer = (cells[place] for place in self._places)
        has_failed = any(says.match(cells[place]) for place, says in self._outcomes)
        settings = {name: clip(cells[p] + more) for name, p, more in self._settings if cells[p]}
        unit = unit or self._unit
        return Cells(line, node, part, metric, value, unit, peer, has_failed, (*settings.items(),))

    def is_row(self, cells: list[str]) -> bool:
        row = self.row(0, cells)
        return bool(row.node and row.metric and (row.has_failed or written(row.value)))


def _table(text: str, header_line: int, delimiter: str, header: list[str]) -> Table:
    columns, lines = _Columns(header, header_line), _lines(text)
    table = Table(delimiter, [], [], columns.ignored)
    for line, title in enumerate(islice(lines, header_line), 1):  # `sort` moves the header down
        if columns.is_row(cells := _stripped(next(csv.reader([title], delimiter=delimiter), []))):
            table.rows.append(columns.row(line, cells))
    for line, cells in _records(lines, header_line, delimiter):
        # A cell may have several lines, but not ones that are rows.
        inner = (more.split(delimiter) for cell in cells for more in cell.splitlines()[1:])
        if any(columns.is_row(_stripped(more)) for more in inner):
            raise PreflightError(f"line {line}: a quote is left open, and takes in the next rows")
        filled, row = [cell for cell in cells if cell], columns.row(line, cells)
        if "metric" in map(str.casefold, filled) and not _missing(cells):  # as `cat` leaves it
            columns = _Columns(cells, line)
        elif len(filled) == 1 or (filled and filled[0][0] == "#") or _A_TOTAL.match(row.node):
            table.notes.append(line)
        elif any(cells[len(columns.names) :]):
            raise PreflightError(
                f"line {line}: '{clip(delimiter.join(cells), 80)}' has more cells than the header; "
                f"put quotes around a value that holds '{clip(delimiter) or 'a tab'}'"
            )
        elif filled:
            table.rows.append(row)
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
            yield line, _stripped(cells)
            line = after + reader.line_num + 1
    except csv.Error as error:
        raise PreflightError(f"line {line}: {error}; look for a quote left open") from error


def _stripped(cells: list[str]) -> list[str]:
    return [cell.strip().strip("\ufeff\u200b") for cell in cells]
