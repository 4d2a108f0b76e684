"""Parses the logs of rccl-tests and nccl-tests, whose layout has changed over the years."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from preflight.bench.logs.common import NUMBER, LoggedRun, Row, RunStatus, strip_prefixes
from preflight.model.base_record import clip
from preflight.model.errors import PreflightError

TYPICAL_RANKS_PER_NODE = 8
ONE_RANK_MESSAGE = "a run with one rank has no bus bandwidth; run it on all GPUs, as with -g 8"

# A run prints its sections in this order, so a section out of order starts the next run.
_SECTIONS = {
    "version": r"#\s*[nr]ccl-tests version (?P<number>\S+)",
    "start": r"Collective test starting: (?P<program>\S+)",
    "settings": r"#\s*nThreads?:? \d+",
    "devices": r"#\s*Using devices",
    "banner": r"#\s+(?:out-of-place|in-place)",
    "header": r"\b(?:size|bytes)\s.*\balgbw\s+busbw\b",
}
_SECTION_ORDER = [*_SECTIONS, "rows", "end"]
_SECTION = re.compile("|".join(f"(?P<{name}>{pattern})" for name, pattern in _SECTIONS.items()))
_RANK = re.compile(r"#\s*Rank +(\d+) .*?\bon +(\S+) +device +\d+ +\[[^\]]*\](.*)")
_BOUNDS = re.compile(r"Out of bounds values\s*:\s*(\d{1,18})")
_AVERAGE = re.compile(r"Avg bus bandwidth\s*:")
_FAILURE = re.compile(r"Test (?:NCCL|RCCL|CUDA|HIP) failure|Test timeout|number of requested GPUs")
_CRASH = re.compile(
    r"Test failure|Segmentation fault|Memory access fault|core dumped|exited on signal"
    r"|exited with non-zero status|Exited with exit code|Invalid number of GPUs"
)
_AMD = re.compile(r"rccl-tests|RCCL version|Errors with asterisks|HIP failure|\] AMD |Instinct")
_COLLECTIVE_NAMES = (
    "all.?reduce(?:.?bias)?|all.?gather|reduce.?scatter|all.?to.?allv?|send.?recv"
    "|broadcast|hypercube|reduce|gather|scatter"
)
_PROGRAM = re.compile(rf"(?<![a-z])({_COLLECTIVE_NAMES})_perf")
_IN_FILE_NAME = re.compile(rf"(?<![a-z])({_COLLECTIVE_NAMES})")

_LOST_CELL = "?"  # stands for a cell that a debug line was printed onto
_NUMBER = re.compile(NUMBER)
_ROW = re.compile(r"(\d{1,18})\s+\d+\s+([a-z]\w{1,15})(?:\s+(.*))?$", re.A)
_MORE_CELLS = re.compile(rf"{NUMBER}\s+{NUMBER}\s+{NUMBER}\s")
_DEBUG = re.compile(r"(?<!\S)(\S*):\d+:\d+ \[-?\d+\] .*")
_CELL = re.compile(r"-1|N/A|\d|sum|none")
# Assumed if the header was cut off. The number of cells then shows whether there is a root column.
_DEFAULT_COLUMNS = "time algbw busbw #wrong time algbw busbw #wrong"


class InterleavedError(PreflightError):
    """Several runs printed into one log at once, so their rows cannot be told apart."""

    def __init__(self, line: int) -> None:
        super().__init__(
            f"line {line}: several runs printed into this log at once, as when a build without MPI "
            "is started on several nodes; build with MPI=1, or give each node its own file"
        )


class _Result(NamedTuple):
    """The in-place or the out-of-place cells of a row."""

    algbw: float
    busbw: float
    check: str  # the cell of the "#wrong" or "error" column


class _TableRow(NamedTuple):
    size: int
    type: str
    op: str
    root: int
    results: list[_Result]  # out of place, then in place; some builds can leave one out


class _Table:
    """The result table of one run. Its columns are found by their names in the header."""

    def __init__(self) -> None:
        self.columns: list[str] = []
        self._cells: list[list[str]] = []

    def add_line(self, line: str) -> bool:
        """Add a row, or the rest of one that debug output split. Return False for other lines."""
        if "NCCL" in line:
            line = _DEBUG.sub(lambda debug: _LOST_CELL if _CELL.match(debug[1]) else "", line)
        text = strip_prefixes(line)
        if row := _ROW.match(text):
            cells = [row[1], row[2], *(row[3] or "").split()]
            if self.columns or self._parse(cells):
                self._cells.append(cells)
                return True
        elif self._cells and _MORE_CELLS.match(text) and not self._parse(self._cells[-1]):
            self._cells[-1] += text.split()
            return True
        return False

    def rows(self) -> list[_TableRow]:
        """Return the rows that are complete."""
        return [row for cells in self._cells if (row := self._parse(cells))]

    def is_wrong(self, result: _Result) -> bool:
        """Return whether the result reports wrong values."""
        # Newer builds count them. Old ones print the largest error, with an asterisk if it is bad.
        has_count_column = "#wrong" in self.columns or not self.columns
        is_count = has_count_column and re.fullmatch(r"[\d.]+(e\+\d+)?", result.check, re.A)
        return result.check.endswith("*") or bool(is_count and result.check[0] != "0")

    def _parse(self, cells: list[str]) -> _TableRow | None:
        size, data_type, *rest = cells
        op = rest.pop(0) if rest and rest[0].isalpha() else "none"
        columns = self.columns or _DEFAULT_COLUMNS.split()
        has_root = "root" in columns if self.columns else len(rest) == len(columns) + 1
        root = rest.pop(0) if rest and (has_root or rest[0] == _LOST_CELL) else "-1"
        positions = [position for position, name in enumerate(columns) if name == "algbw"]
        results = []
        for position in positions:
            start = position - positions[0]
            group = rest[start : start + 4]
            if len(group) < 4 or not all(map(_NUMBER.fullmatch, group[:3])):
                return None
            results.append(_Result(float(group[1]), float(group[2]), group[3]))
        return _TableRow(int(size), data_type, op, int(root) if root.isdecimal() else -1, results)


@dataclass
class _PartialRun:
    """What has been read of one run so far."""

    collective: str | None = None
    section: int = -1  # the index of the last section that was seen
    table: _Table = field(default_factory=_Table)
    ranks: dict[int, tuple[str, str]] = field(default_factory=dict)  # host and GPU
    version: str | None = None
    in_place: bool = True
    wrong: int = 0
    summaries: int = 0
    failure: str = ""

    @property
    def has_ended(self) -> bool:
        return self.section == _SECTION_ORDER.index("end")


def parse_collective_log(lines: list[str], file_name: str = "") -> list[LoggedRun]:
    """Return the runs in these lines. If there is only one, `file_name` may name its collective."""
    runs = [run for run in _split_runs(lines) if run.section >= 0 or run.failure]
    tool = "rccl-tests" if runs and any(map(_AMD.search, lines)) else "nccl-tests"
    named = _IN_FILE_NAME.search(file_name.lower()) if len(runs) == 1 else None
    collective = normalise_collective(named[1]) if named else None
    return [_to_logged_run(run, tool, collective) for run in runs]


def non_default_params(data_type: str, op: str, in_place: bool) -> tuple[tuple[str, str], ...]:
    """Return the type, operation and placement, but no default, since old logs omit some."""
    work = {
        "type": "" if data_type == "float" else clip(data_type),
        "op": "" if op in ("sum", "none") else clip(op),
        "placement": "" if in_place else "out-of-place",
    }
    return tuple((name, value) for name, value in work.items() if value)


def normalise_collective(name: str) -> str:
    """Return a collective's name as metrics spell it: `All_Reduce` becomes `allreduce`."""
    return re.sub(r"[^a-z0-9]", "", name.lower())[:40]


def _split_runs(lines: Iterable[str]) -> list[_PartialRun]:
    """Read the lines, and start a new run wherever a section comes out of order."""
    runs = [_PartialRun()]
    announced = None  # the collective that a script said it would run next

    def enter(section: str, may_repeat: bool = False) -> _PartialRun:
        nonlocal announced
        index, current = _SECTION_ORDER.index(section), runs[-1].section
        if index < current or (index == current and not may_repeat):
            runs.append(_PartialRun())
        run = runs[-1]
        if run.section < 0:
            run.collective, announced = announced, None
        run.section = index
        return run

    for number, line in enumerate(lines, 1):
        run = runs[-1]
        if "NCCL INFO" in line and not run.table.columns:
            continue
        if _FAILURE.search(line) or (_CRASH.search(line) and run.section >= 0):
            if run.has_ended and _FAILURE.search(line):  # the next run failed at once
                runs.append(run := _PartialRun(announced))
            if not run.has_ended:
                run.failure = run.failure or clip(line)
        elif section := _SECTION.search(line):
            _read_section(enter(str(section.lastgroup)), section, line)
        elif rank := _RANK.search(line):
            ranks = enter("devices", may_repeat=True).ranks
            if ranks.setdefault(int(rank[1]), (rank[2], rank[3].strip()))[0] != rank[2]:
                raise InterleavedError(number)
        elif not run.has_ended and run.table.add_line(line):
            enter("rows", may_repeat=True)
        elif bounds := _BOUNDS.search(line):
            run = enter("end", may_repeat=True)
            run.wrong += int(bounds[1])
            run.summaries += 1
            if run.summaries > 1 and runs[:-1] and not runs[-2].has_ended:
                raise InterleavedError(number)
        elif _AVERAGE.search(line):
            enter("end", may_repeat=True)
        elif (program := _PROGRAM.search(line)) and "concluded" not in line:
            announced = normalise_collective(program[1])  # a script's echo of the next command
        elif program:
            run.collective = run.collective or normalise_collective(program[1])
    return runs


def _read_section(run: _PartialRun, section: re.Match[str], line: str) -> None:
    match section.lastgroup:
        case "version":
            run.version = clip(section["number"])
        case "start":
            program = _PROGRAM.search(section["program"])
            name = program[1] if program else section["program"].removesuffix("_perf")
            run.collective = normalise_collective(name)
        case "banner":
            run.in_place = "in-place" in line
        case "header":
            run.table.columns = strip_prefixes(line).split()


def _to_logged_run(run: _PartialRun, tool: str, named_by_file: str | None) -> LoggedRun:
    rows = run.table.rows()
    largest = max(rows, key=lambda row: row.results[-1].algbw, default=None)
    collective = run.collective or _infer_collective(largest, len(run.ranks)) or named_by_file
    hosts = tuple(dict.fromkeys(host for host, _ in run.ranks.values()))
    ranks = len(run.ranks) or _infer_ranks(largest, collective)
    params = {"ranks": ranks, "nodes": len(hosts)}
    results = [result for row in rows for result in row.results]
    is_wrong = run.wrong > 0 or any(map(run.table.is_wrong, results))
    status, cause = _status(run, bool(rows), is_wrong)
    if status == "ok" and (ranks == 1 or _bus_factor(largest) == 0):
        status, cause, rows = "incomplete", ONE_RANK_MESSAGE, []
    return LoggedRun(
        tool=tool,
        metric=f"{collective}.busbw" if collective else None,
        status=status,
        cause=cause,
        rows=[_to_row(row, run.in_place) for row in rows],
        params={name: count for name, count in params.items() if count},
        hosts=tuple(clip(host) for host in hosts if host != "localhost"),
        spans_nodes=len(hosts) > 1 if hosts else ranks > TYPICAL_RANKS_PER_NODE,
        gpu_model=clip(" + ".join(sorted({gpu for _, gpu in run.ranks.values()}))) or None,
        version=run.version,
        has_wrong_values=is_wrong,
    )


def _status(run: _PartialRun, has_rows: bool, is_wrong: bool) -> tuple[RunStatus, str]:
    if is_wrong:
        return "failed", "it computed wrong values"
    if run.failure:
        return "failed", run.failure
    if not has_rows:
        return "incomplete", "the log has no result row"
    return ("ok", "") if run.has_ended else ("incomplete", "the log ends before its summary")


def _to_row(row: _TableRow, in_place: bool) -> Row:
    out_of_place = row.results[0].busbw if len(row.results) > 1 or not in_place else None
    work = non_default_params(row.type, row.op, in_place)
    return Row(row.size, row.results[-1].busbw, out_of_place, work)


def _bus_factor(row: _TableRow | None) -> float | None:
    """Return bus over algorithm bandwidth, if the two printed decimals are enough to tell it."""
    result = row.results[-1] if row else None
    return result.busbw / result.algbw if result and result.algbw > 1 else None


def _infer_collective(row: _TableRow | None, ranks: int) -> str | None:
    """Infer the collective from a row, since older builds do not print its name."""
    factor = _bus_factor(row)
    if row is None or not factor:
        return None
    is_factor_one = abs(factor - 1) < 0.005
    reduces = row.op != "none"
    checks_out_of_place = row.results[0].check != "N/A"
    checks_in_place = row.results[-1].check != "N/A"
    if factor > 1.1:
        return "allreduce"
    if row.root >= 0:
        return ("reduce" if reduces else "broadcast") if is_factor_one else None
    if checks_out_of_place and not checks_in_place:  # only these two cannot check in place
        return "sendrecv" if is_factor_one else "alltoall"
    if is_factor_one:
        return "allreduce" if reduces and checks_in_place and ranks in (0, 2) else None
    if reduces:
        return "reducescatter"
    return "allgather" if checks_in_place else None


def _infer_ranks(row: _TableRow | None, collective: str | None) -> int:
    """Infer the number of ranks from the bus factor (n-1)/n, or return 0 if it is unknown."""
    multipliers = {"allreduce": 2, "allgather": 1, "reducescatter": 1, "alltoall": 1}
    factor = _bus_factor(row)
    if collective is None or collective not in multipliers or not factor:
        return 0
    one_over_n = 1 - factor / multipliers[collective]
    return round(1 / one_over_n) if one_over_n > 0 else 0
