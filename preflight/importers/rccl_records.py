"""The CSV and JSON that rccl-tests writes with `-Z`, which have a record for each size."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from preflight.bench.logs.collectives import ONE_RANK, spelt, unusual_work
from preflight.bench.logs.run import BANDWIDTH, LoggedRun, Row
from preflight.importers.csv_table import MOST_ROWS, Cells, Table, written
from preflight.model.errors import PreflightError
from preflight.model.report import clip

Records = Iterable[tuple[int, Mapping[str, Any]]]  # each with its line

_HEADER = re.compile(r'"?collective"? *([,;\t|]).*inplace.*busbw', re.I)
_KEYS = {"collective": "name", "#wrong": "wrong"}


class _Entry(NamedTuple):
    row: Row
    is_in_place: bool
    is_wrong: bool


def is_record(value: object) -> bool:
    return isinstance(value, dict) and {"busBw", "inPlace"} <= value.keys()


def csv_records(text: str) -> Records | None:
    """None if the text has no such header near its top."""
    if not (header := _HEADER.search(text[:10_000])):
        return None
    return _rows(text.splitlines(), header[1])


def _rows(lines: list[str], delimiter: str) -> Iterator[tuple[int, dict[str, str]]]:
    names: list[str] = []
    for number, line in enumerate(lines, 1):
        row = next(csv.reader([line[:1000]], delimiter=delimiter, skipinitialspace=True), [])
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if _HEADER.search(line[:1000]):
            names = [_KEYS.get(cell.lower(), cell.lower()) for cell in cells]
        elif names and len(cells) > 1:
            own = names.copy()
            if len(cells) == len(names) + 1 and "ranks" in names:  # a column without a heading
                own.insert(names.index("ranks"), "nodes")
            if len(cells) != len(own):
                raise PreflightError(f"line {number}: {len(cells)} cells, expected {len(names)}")
            yield number, dict(zip(own, cells, strict=True))


def read_records(records: Records) -> list[LoggedRun]:
    """A run for each collective and set of ranks. Only a broken record shows a cut-off run."""
    runs: dict[tuple[str, int, int], list[_Entry]] = defaultdict(list)
    trouble = ""
    try:
        for line, record in records:
            run, entry = _entry(line, {key.lower(): str(value) for key, value in record.items()})
            runs[run].append(entry)
    except PreflightError as error:
        if not runs:
            raise
        trouble = str(error)
    return [_run(*run, entries, trouble) for run, entries in runs.items()]


def _entry(line: int, fields: dict[str, str]) -> tuple[tuple[str, int, int], _Entry]:
    try:
        per_rank = _number(fields.get("gpusperrank") or fields["gpus"])
        ranks = min(int(per_rank * _number(fields.get("ranks", "1"))), 2**50)
        run = spelt(fields["name"]), ranks, int(_number(fields.get("nodes", "1")))
        is_in_place = _number(fields["inplace"]) > 0
        work = unusual_work(fields["type"], fields["redop"] or "none", is_in_place)
        row = Row(int(_number(fields["size"])), _number(fields["busbw"], min), None, work)
        is_wrong = fields["wrong"].upper() != "N/A" and _number(fields["wrong"]) > 0
        return run, _Entry(row, is_in_place, is_wrong)
    except KeyError as error:
        raise PreflightError(f"line {line}: this record of rccl-tests has no {error}") from error
    except ValueError as error:
        raise PreflightError(f"line {line}: '{clip(str(error), 40)}' is not a number") from error


def _number(text: str, choose: Callable[[list[float]], float] = max) -> float:
    """Where 1,234 could be either, a count is the larger and a speed the smaller."""
    value = written(text)
    readings = (
        [each for each in (value.by_point, value.by_comma) if each is not None] if value else []
    )
    if not readings or choose(readings) >= 2**50:
        raise ValueError(text)
    return choose(readings)


def _run(collective: str, ranks: int, nodes: int, entries: list[_Entry], trouble: str) -> LoggedRun:
    rows = [each.row for each in entries if each.is_in_place] or [each.row for each in entries]
    is_wrong, trouble = any(each.is_wrong for each in entries), trouble or ONE_RANK * (ranks < 2)
    return LoggedRun(
        tool="rccl-tests",
        metric=f"{collective}.busbw",
        status="failed" if is_wrong else "incomplete" if trouble else "ok",
        cause="it computed wrong values" if is_wrong else trouble,
        rows=[] if ranks < 2 else rows,
        # Without a count of nodes, the file's name may tell which pair it was.
        params={"ranks": ranks} | ({} if nodes == 2 else {"nodes": nodes}),
        spans_nodes=nodes > 1,
        has_wrong_values=is_wrong,
    )


# MERGED: The summary.csv that nccl-tests-cluster writes beside its logs, with a row for each run.


PEAK = "peak_busbw_gbs"  # its average mixes message sizes


def is_summary(text: str) -> bool:
    return {"test", "g", "nodes", PEAK} <= set(re.findall(r"\w+", _header(text)))


def read_summary(text: str) -> Table:
    """A run without a peak has failed. One on more than two nodes is listed, and not used."""
    delimiter = max(",;\t", key=_header(text).count)
    lines = io.StringIO(text, newline="")
    reader = csv.DictReader(lines, delimiter=delimiter, restval="", skipinitialspace=True)
    table = Table(delimiter, [], [])
    try:
        reader.fieldnames = [name.strip().casefold() for name in reader.fieldnames or ()]
        for row in reader:
            line, hosts = reader.line_num, row["nodes"].replace(",", " ").split()
            if line > MOST_ROWS:
                raise PreflightError(f"more than {MOST_ROWS:,} rows; split it by test")
            if len(hosts) not in (1, 2):
                table.notes.append(line)
                continue
            collective = row["test"].strip().removesuffix("_perf").replace("_", "")
            metric = f"{collective}.busbw G={row['g'].strip()}"
            peak = row[PEAK].strip() or "failed"
            table.rows.append(Cells(line, hosts[0], "", metric, peak, BANDWIDTH, hosts[-1]))
    except (csv.Error, KeyError) as error:
        raise PreflightError(f"line {reader.line_num}: not a row of a summary ({error})") from error
    return table


def _header(text: str) -> str:
    return text[:1000].partition("\n")[0].casefold()
