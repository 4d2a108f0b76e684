"""The CSV and JSON that rccl-tests writes with `-Z`, which have a record for each size."""

import csv
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from preflight.bench.logs.collectives import ONE_RANK, spelt, unusual_work
from preflight.bench.logs.run import LoggedRun, Row
from preflight.errors import PreflightError
from preflight.model import clip
from preflight.results.quantities import written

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
