"""Reads the tabular output of rccl-tests, and the summaries of nccl-tests-cluster.

With `-Z`, rccl-tests writes CSV or JSON with a record for each message size. nccl-tests-cluster
writes a summary.csv beside its logs, with a row for each run.
"""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from preflight.bench.logs.collectives import (
    ONE_RANK_MESSAGE,
    non_default_params,
    normalise_collective,
)
from preflight.bench.logs.common import BANDWIDTH_UNIT, LoggedRun, Row, RunStatus
from preflight.importers.csv_table import MAX_ROWS, Table, TableRow, parse_number
from preflight.model.base_record import clip
from preflight.model.errors import PreflightError

Records = Iterable[tuple[int, Mapping[str, Any]]]  # each with its line number

_HEADER = re.compile(r'"?collective"? *([,;\t|]).*inplace.*busbw', re.I)
_JSON_KEYS = {"collective": "name", "#wrong": "wrong"}  # for the CSV headings that differ

PEAK_COLUMN = "peak_busbw_gbs"  # of a summary, whose average mixes message sizes


class _Entry(NamedTuple):
    row: Row
    is_in_place: bool
    is_wrong: bool


def is_record(value: Mapping[str, object]) -> bool:
    """Return whether a JSON object is a record of rccl-tests."""
    return {"busBw", "inPlace"} <= value.keys()


def csv_records(text: str) -> Records | None:
    """Return the records in rccl-tests' CSV, or None if its header is not near the top."""
    header = _HEADER.search(text[:10_000])
    return _parse_csv(text.splitlines(), header[1]) if header else None


def read_records(records: Records) -> list[LoggedRun]:
    """Group records into a run for each collective and set of ranks.

    Only a broken record shows that the file was cut off. It makes all its runs incomplete.
    """
    runs: dict[tuple[str, int, int], list[_Entry]] = defaultdict(list)
    error_text = ""
    try:
        for line, record in records:
            fields = {key.lower(): str(value) for key, value in record.items()}
            run_key, entry = _parse_record(line, fields)
            runs[run_key].append(entry)
    except PreflightError as error:
        if not runs:
            raise
        error_text = str(error)
    return [_build_run(*run_key, entries, error_text) for run_key, entries in runs.items()]


def is_summary(text: str) -> bool:
    """Return whether the text begins with the header of an nccl-tests-cluster summary."""
    return {"test", "g", "nodes", PEAK_COLUMN} <= set(re.findall(r"\w+", _first_line(text)))


def read_summary(text: str) -> Table:
    """Parse a summary. A run without a peak has failed; one on over two nodes is not used."""
    delimiter = max(",;\t", key=_first_line(text).count)
    lines = io.StringIO(text, newline="")
    reader = csv.DictReader(lines, delimiter=delimiter, restval="", skipinitialspace=True)
    table = Table(delimiter, [], [])
    try:
        reader.fieldnames = [name.strip().casefold() for name in reader.fieldnames or ()]
        for row in reader:
            line, hosts = reader.line_num, row["nodes"].replace(",", " ").split()
            if line > MAX_ROWS:
                raise PreflightError(f"more than {MAX_ROWS:,} rows; split it by test")
            if len(hosts) not in (1, 2):
                table.other_lines.append(line)
                continue
            collective = row["test"].strip().removesuffix("_perf").replace("_", "")
            metric = f"{collective}.busbw G={row['g'].strip()}"
            peak = row[PEAK_COLUMN].strip()
            cells = hosts[0], "", metric, peak, BANDWIDTH_UNIT, hosts[-1]
            table.rows.append(TableRow(line, *cells, has_failed=not peak))
    except (csv.Error, KeyError) as error:
        raise PreflightError(f"line {reader.line_num}: not a row of a summary ({error})") from error
    return table


def _parse_csv(lines: list[str], delimiter: str) -> Iterator[tuple[int, dict[str, str]]]:
    names: list[str] = []
    for number, line in enumerate(lines, 1):
        row = next(csv.reader([line[:1000]], delimiter=delimiter, skipinitialspace=True), [])
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if _HEADER.search(line[:1000]):
            names = [_JSON_KEYS.get(cell.lower(), cell.lower()) for cell in cells]
        elif names and len(cells) > 1:
            row_names = names.copy()
            if len(cells) == len(names) + 1 and "ranks" in names:  # a column without a heading
                row_names.insert(names.index("ranks"), "nodes")
            if len(cells) != len(row_names):
                raise PreflightError(f"line {number}: {len(cells)} cells, expected {len(names)}")
            yield number, dict(zip(row_names, cells, strict=True))


def _parse_record(line: int, fields: dict[str, str]) -> tuple[tuple[str, int, int], _Entry]:
    try:
        per_rank = _parse_field(fields.get("gpusperrank") or fields["gpus"])
        ranks = min(int(per_rank * _parse_field(fields.get("ranks", "1"))), 2**50)
        collective, nodes = normalise_collective(fields["name"]), fields.get("nodes", "1")
        run_key = collective, ranks, int(_parse_field(nodes))
        is_in_place = _parse_field(fields["inplace"]) > 0
        work = non_default_params(fields["type"], fields["redop"] or "none", is_in_place)
        row = Row(int(_parse_field(fields["size"])), _parse_field(fields["busbw"], min), None, work)
        is_wrong = fields["wrong"].upper() != "N/A" and _parse_field(fields["wrong"]) > 0
        return run_key, _Entry(row, is_in_place, is_wrong)
    except KeyError as error:
        raise PreflightError(f"line {line}: this record of rccl-tests has no {error}") from error
    except ValueError as error:
        raise PreflightError(f"line {line}: '{clip(str(error), 40)}' is not a number") from error


def _parse_field(text: str, choose: Callable[[list[float]], float] = max) -> float:
    """Parse a number. `choose` decides 1,234: the larger for a count, the smaller for a speed."""
    value = parse_number(text)
    readings = [number for number in value[:2] if number is not None] if value else []
    if not readings or choose(readings) >= 2**50:
        raise ValueError(text)
    return choose(readings)


def _build_run(
    collective: str, ranks: int, nodes: int, entries: list[_Entry], error_text: str
) -> LoggedRun:
    rows = [entry.row for entry in entries if entry.is_in_place] or [entry.row for entry in entries]
    is_wrong = any(entry.is_wrong for entry in entries)
    status: RunStatus = "ok"
    cause = ""
    if is_wrong:
        status, cause = "failed", "it computed wrong values"
    elif error_text or ranks < 2:
        status, cause = "incomplete", error_text or ONE_RANK_MESSAGE
    return LoggedRun(
        tool="rccl-tests",
        metric=f"{collective}.busbw",
        status=status,
        cause=cause,
        rows=[] if ranks < 2 else rows,
        # Without a count of nodes, the file's name may show which pair it was.
        params={"ranks": ranks} | ({} if nodes == 2 else {"nodes": nodes}),
        spans_nodes=nodes > 1,
        has_wrong_values=is_wrong,
    )


def _first_line(text: str) -> str:
    return text[:1000].partition("\n")[0].casefold()
