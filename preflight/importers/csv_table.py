"""Parses the header, the rows and the numbers of a CSV file, however a spreadsheet saved it."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from preflight.importers.result import NotResultsError
from preflight.model.base_record import clip
from preflight.model.errors import PreflightError

# Numbers as people and spreadsheets write them.
_DIGIT_GROUPING = re.compile(r"(?<=\d)[\s'\N{RIGHT SINGLE QUOTATION MARK}_](?=\d{3}(?!\d))")
_VALUE = re.compile(r"\+?([0-9.,]*[0-9][.,]?)(e[+-]?[0-9]{1,3})?\s*((?:[^\W\d]|%)\S*)?", re.I)
_WITH_POINT = re.compile(r"(?:[1-9]\d{0,2}(?:,\d{2,3})*,\d{3}|\d*)(?:\.\d*)?")
_SWAP_MARKS = str.maketrans(".,", ",.")

COLUMNS = ("node", "component", "metric", "value")
OPTIONAL_COLUMNS = ("unit", "peer")
DELIMITERS = ",;\t|"
HEADER_WITHIN_LINES = 50
MAX_ROWS = 500_000
MAX_LINE_LENGTH = 100_000

_HEADING = re.compile(r"[\W_]*(.*?)[\s:*]*(?:[(\[](.*)[)\]])?")
_TOTAL_ROW = re.compile(r"(?:(?:grand )?total|sum|average|avg|mean|median):?$", re.I)
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
# The columns that distinguish one test from another, each with a pattern for its heading.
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
# The headings of columns that can mark a run as failed, each with the values that do.
_OUTCOMES = {
    r"value|\w*status|state|result|outcome|verdict": _FAILURE,
    r"pass(?:ed)?|ok|success": re.compile(r"(?:false|no?|0)$|fail", re.I),
    r"exitcode|returncode|rc|wrong": re.compile(r"-?[1-9]"),
}


class ParsedNumber(NamedTuple):
    """A cell's value if the decimal mark is a point, and if it is a comma. None if impossible."""

    with_point: float | None
    with_comma: float | None
    unit: str

    @property
    def is_ambiguous(self) -> bool:
        return None not in (self.with_point, self.with_comma) and self.with_point != self.with_comma


def parse_number(cell: str) -> ParsedNumber | None:
    """Parse a number of zero or more, with an optional unit. Return None for anything else."""
    match = _VALUE.fullmatch(_DIGIT_GROUPING.sub("", cell).removeprefix("'"))
    if match is None:
        return None
    with_point, with_comma = (
        float(digits.replace(",", "") + (match[2] or "")) if _WITH_POINT.fullmatch(digits) else None
        for digits in (match[1], match[1].translate(_SWAP_MARKS))
    )
    if with_point is None and with_comma is None:
        return None
    return ParsedNumber(with_point, with_comma, match[3] or "")


class TableRow(NamedTuple):
    """The cells of one row, as text."""

    line: int
    node: str
    component: str
    metric: str
    value: str
    unit: str
    peer: str
    has_failed: bool = False
    settings: tuple[tuple[str, str], ...] = ()


class Table(NamedTuple):
    """A parsed CSV file."""

    delimiter: str
    rows: list[TableRow]
    other_lines: list[int]  # the numbers of the lines that are not rows, such as footnotes
    ignored_columns: tuple[str, ...] = ()


def read_table(text: str, is_named_csv: bool) -> Table | None:
    """Find the header near the top of the text, and parse the table.

    With no header, return None, or raise `NotResultsError` if the file is named as a CSV file.
    """
    top = list(islice(_LINE.findall(text[:100_000]), HEADER_WITHIN_LINES))
    candidates = [
        (index, delimiter, next(csv.reader([line[:10_000]], delimiter=delimiter), []))
        for index, line in enumerate(line.replace("\0", "") for line in top)
        if is_named_csv or "metric" in line.casefold()
        for delimiter in DELIMITERS
    ]
    if not candidates:
        return None
    index, delimiter, header = min(candidates, key=lambda c: len(_missing_columns(c[2])))
    if not (missing := _missing_columns(header)):
        if max(text.count("\n"), text.count("\r")) > MAX_ROWS + HEADER_WITHIN_LINES:
            raise PreflightError(f"more than {MAX_ROWS:,} rows; split it by metric")
        return _parse_table(text, index + 1, delimiter, header)
    if is_named_csv:
        raise NotResultsError(
            f"no column named {' or '.join(missing)}; a table needs a header row with "
            f"{','.join(COLUMNS)}, and may have unit and peer"
        )
    return None


class _Columns:
    """The columns that a header names, and where they are in the rows below it."""

    def __init__(self, header: list[str], line: int) -> None:
        headings = _parse_headings(header)
        self.names, self._unit = [name for name, _ in headings], dict(headings)["value"]
        known = (*COLUMNS, *OPTIONAL_COLUMNS)
        for name in known:
            if self.names.count(name) > 1:
                raise PreflightError(f"line {line}: two columns are named {name}; rename one")
        self._indices = [self.names.index(name) if name in self.names else -1 for name in known]
        bare_names = list(enumerate(re.sub(r"[ _-]", "", name) for name in self.names))
        self._outcomes = [
            (index, pattern)
            for names, pattern in _OUTCOMES.items()
            for index, name in bare_names
            if re.fullmatch(names, name)
        ]
        self._settings = [
            (setting, index, match.groupdict().get("unit") or headings[index][1])
            for setting, names in _SETTINGS.items()
            for index, name in bare_names
            if (match := re.fullmatch(names, name))
        ]
        used = {*self._indices, *(i for i, _ in self._outcomes), *(i for _, i, _ in self._settings)}
        self.ignored_columns = tuple(n for i, n in enumerate(self.names) if n and i not in used)

    def parse_row(self, line: int, cells: list[str]) -> TableRow:
        """Pick a row's fields out of its cells. Missing cells and columns are empty."""
        cells = [*cells, *[""] * max(len(self.names) + 1 - len(cells), 1)]
        node, part, metric, value, unit, peer = (cells[index] for index in self._indices)
        has_failed = any(pattern.match(cells[index]) for index, pattern in self._outcomes)
        settings = {name: clip(cells[i] + suffix) for name, i, suffix in self._settings if cells[i]}
        fields = node, part, metric, value, unit or self._unit, peer
        return TableRow(line, *fields, has_failed, tuple(settings.items()))

    def is_row(self, cells: list[str]) -> bool:
        """Return whether the cells hold a node, a metric, and a value or a failure."""
        row = self.parse_row(0, cells)
        return bool(row.node and row.metric and (row.has_failed or parse_number(row.value)))


def _parse_headings(header: list[str]) -> list[tuple[str, str]]:
    """Return each column's name, and the unit in its brackets."""
    headings = (_HEADING.fullmatch(clip(cell, 60)) for cell in header)
    names = ((match[1].casefold(), match[2] or "") if match else ("", "") for match in headings)
    return [("unit" if name == "units" else name, unit) for name, unit in names]


def _missing_columns(header: list[str]) -> list[str]:
    names = dict(_parse_headings(header))
    optional = "component" if "peer" in names else None
    return [column for column in COLUMNS if column not in names and column != optional]


def _parse_table(text: str, header_line: int, delimiter: str, header: list[str]) -> Table:
    columns, lines = _Columns(header, header_line), _lines(text)
    table = Table(delimiter, [], [], columns.ignored_columns)
    # There can be rows above the header, since `sort` moves it down.
    for line, preamble in enumerate(islice(lines, header_line), 1):
        cells = _strip_cells(next(csv.reader([preamble], delimiter=delimiter), []))
        if columns.is_row(cells):
            table.rows.append(columns.parse_row(line, cells))
    for line, cells in _records(lines, header_line, delimiter):
        # A cell may have several lines, but not ones that are rows.
        inner_lines = (inner for cell in cells for inner in cell.splitlines()[1:])
        if any(columns.is_row(_strip_cells(inner.split(delimiter))) for inner in inner_lines):
            raise PreflightError(f"line {line}: a quote is not closed, and swallows the next rows")
        filled, row = [cell for cell in cells if cell], columns.parse_row(line, cells)
        if "metric" in map(str.casefold, filled) and not _missing_columns(cells):
            columns = _Columns(cells, line)  # another header, as in files joined by `cat`
        elif len(filled) == 1 or (filled and filled[0][0] == "#") or _TOTAL_ROW.match(row.node):
            table.other_lines.append(line)
        elif any(cells[len(columns.names) :]):
            raise PreflightError(
                f"line {line}: '{clip(delimiter.join(cells), 80)}' has more cells than the header; "
                f"put quotes around a value that holds '{clip(delimiter) or 'a tab'}'"
            )
        elif filled:
            table.rows.append(row)
    return table


def _lines(text: str) -> Iterator[str]:
    for n, line in enumerate(_LINE.finditer(text), 1):
        if line.end() - line.start() > MAX_LINE_LENGTH:
            raise PreflightError(f"line {n}: exceeds the limit of {MAX_LINE_LENGTH:,} characters")
        yield line[0].replace("\0", "")


def _records(lines: Iterator[str], after: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each CSV record with the number of its first line. `after` lines precede them."""
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), after + 1
    try:
        for cells in reader:
            yield line, _strip_cells(cells)
            line = after + reader.line_num + 1
    except csv.Error as error:
        message = f"line {line}: {error}; look for a quote that is not closed"
        raise PreflightError(message) from error


def _strip_cells(cells: list[str]) -> list[str]:
    return [cell.strip().strip("\ufeff\u200b") for cell in cells]
