"""Logs of rccl-tests and nccl-tests."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from preflight.bench.logs.collective_table import Table, TableRow
from preflight.bench.logs.lines import NUMBER, bare
from preflight.bench.logs.run import LoggedRun, Row, RunStatus
from preflight.model.errors import PreflightError
from preflight.model.report import clip

USUAL_RANKS_PER_NODE = 8
ONE_RANK = "one rank has no bus bandwidth; run it on all GPUs, as with -g 8"

# A run prints these in this order, so one that comes out of turn begins the next run.
_PARTS = {
    "version": r"#\s*[nr]ccl-tests version (?P<number>\S+)",
    "start": r"Collective test starting: (?P<program>\S+)",
    "settings": r"#\s*nThreads?:? \d+",
    "devices": r"#\s*Using devices",
    "banner": r"#\s+(?:out-of-place|in-place)",
    "header": r"\b(?:size|bytes)\s.*\balgbw\s+busbw\b",
}
_ORDER = [*_PARTS, "rows", "end"]
_PART = re.compile("|".join(f"(?P<{name}>{pattern})" for name, pattern in _PARTS.items()))
_RANK = re.compile(r"#\s*Rank +(\d+) .*?\bon +(\S+) +device +\d+ +\[[^\]]*\](.*)")
_BOUNDS = re.compile(r"Out of bounds values\s*:\s*(\d{1,18})")
_AVERAGE = re.compile(rf"Avg bus bandwidth\s*:\s*({NUMBER})?")
_FAILURE = re.compile(r"Test (?:NCCL|RCCL|CUDA|HIP) failure|Test timeout|number of requested GPUs")
_DEATH = re.compile(
    r"Test failure|Segmentation fault|Memory access fault|core dumped|exited on signal"
    r"|exited with non-zero status|Exited with exit code|Invalid number of GPUs"
)
_AMD = re.compile(r"rccl-tests|RCCL version|Errors with asterisks|HIP failure|\] AMD |Instinct")
_NAMES = (
    "all.?reduce(?:.?bias)?|all.?gather|reduce.?scatter|all.?to.?allv?|send.?recv"
    "|broadcast|hypercube|reduce|gather|scatter"
)
_PROGRAM = re.compile(rf"(?<![a-z])({_NAMES})_perf")
_IN_FILE_NAME = re.compile(rf"(?<![a-z])({_NAMES})")


class InterleavedError(PreflightError):
    def __init__(self, line: int) -> None:
        super().__init__(
            f"line {line}: several runs printed into this log at once, as when a build without MPI "
            "is started on several nodes; build with MPI=1, or give each node its own file"
        )


@dataclass
class _Draft:
    collective: str | None = None
    part: int = -1
    table: Table = field(default_factory=Table)
    ranks: dict[int, tuple[str, str]] = field(default_factory=dict)  # host and GPU
    version: str | None = None
    in_place: bool = True
    wrong: int = 0
    summaries: int = 0
    average: float | None = None
    failure: str = ""

    @property
    def has_ended(self) -> bool:
        return self.part == _ORDER.index("end")


def read_collectives(lines: list[str], file_name: str = "") -> list[LoggedRun]:
    drafts = [draft for draft in _drafts(lines) if draft.part >= 0 or draft.failure]
    tool = "rccl-tests" if drafts and any(map(_AMD.search, lines)) else "nccl-tests"
    named = _IN_FILE_NAME.search(file_name.lower()) if len(drafts) == 1 else None
    return [_finish(draft, tool, spelt(named[1]) if named else None) for draft in drafts]


def _drafts(lines: Iterable[str]) -> list[_Draft]:
    drafts, mentioned = [_Draft()], None

    def enter(part: str, may_repeat: bool = False) -> _Draft:
        nonlocal mentioned
        if _ORDER.index(part) < drafts[-1].part + (not may_repeat):
            drafts.append(_Draft())
        draft = drafts[-1]
        if draft.part < 0:
            draft.collective, mentioned = mentioned, None
        draft.part = _ORDER.index(part)
        return draft

    for number, line in enumerate(lines, 1):
        draft = drafts[-1]
        if "NCCL INFO" in line and not draft.table.columns:
            continue
        if _FAILURE.search(line) or (_DEATH.search(line) and draft.part >= 0):
            if draft.has_ended and _FAILURE.search(line):  # the next one, before its first word
                drafts.append(draft := _Draft(mentioned))
            if not draft.has_ended:
                draft.failure = draft.failure or clip(line)
        elif part := _PART.search(line):
            _note(enter(str(part.lastgroup)), part, line)
        elif rank := _RANK.search(line):
            ranks = enter("devices", may_repeat=True).ranks
            if ranks.setdefault(int(rank[1]), (rank[2], rank[3].strip()))[0] != rank[2]:
                raise InterleavedError(number)
        elif not draft.has_ended and draft.table.take(line):
            enter("rows", may_repeat=True)
        elif bounds := _BOUNDS.search(line):
            draft = enter("end", may_repeat=True)
            draft.wrong, draft.summaries = draft.wrong + int(bounds[1]), draft.summaries + 1
            if draft.summaries > 1 and drafts[:-1] and not drafts[-2].has_ended:
                raise InterleavedError(number)
        elif average := _AVERAGE.search(line):
            enter("end", may_repeat=True).average = float(average[1]) if average[1] else None
        elif (program := _PROGRAM.search(line)) and "concluded" not in line:
            mentioned = spelt(program[1])  # a script's echo of the next command
        elif program:
            draft.collective = draft.collective or spelt(program[1])
    return drafts


def _note(draft: _Draft, part: re.Match[str], line: str) -> None:
    match part.lastgroup:
        case "version":
            draft.version = clip(part["number"])
        case "start":
            known = _PROGRAM.search(part["program"])
            draft.collective = spelt(known[1] if known else part["program"].removesuffix("_perf"))
        case "banner":
            draft.in_place = "in-place" in line
        case "header":
            draft.table.columns = bare(line).split()


def _finish(draft: _Draft, tool: str, named_by_file: str | None) -> LoggedRun:
    rows = draft.table.rows()
    largest = max(rows, key=lambda row: row.results[-1].algbw, default=None)
    collective = draft.collective or _by_shape(largest, len(draft.ranks)) or named_by_file
    hosts = tuple(dict.fromkeys(host for host, _ in draft.ranks.values()))
    ranks = len(draft.ranks) or _ranks_by_shape(largest, collective)
    params = {"ranks": ranks, "nodes": len(hosts)}
    is_wrong = draft.wrong > 0 or any(
        draft.table.is_wrong(result) for row in rows for result in row.results
    )
    status, cause = _status(draft, bool(rows), is_wrong)
    if status == "ok" and (ranks == 1 or _factor(largest) == 0):
        status, cause, rows = "incomplete", ONE_RANK, []
    return LoggedRun(
        tool=tool,
        metric=f"{collective}.busbw" if collective else None,
        status=status,
        cause=cause,
        rows=[_row(row, draft.in_place) for row in rows],
        params={name: count for name, count in params.items() if count},
        hosts=tuple(clip(host) for host in hosts if host != "localhost"),
        spans_nodes=len(hosts) > 1 if hosts else ranks > USUAL_RANKS_PER_NODE,
        gpu_model=clip(" + ".join(sorted({gpu for _, gpu in draft.ranks.values()}))) or None,
        version=draft.version,
        printed_average=draft.average,
        has_wrong_values=is_wrong,
    )


def _status(draft: _Draft, has_rows: bool, is_wrong: bool) -> tuple[RunStatus, str]:
    if is_wrong:
        return "failed", "it computed wrong values"
    if draft.failure:
        return "failed", draft.failure
    if not has_rows:
        return "incomplete", "the log has no result row"
    return ("ok", "") if draft.has_ended else ("incomplete", "the log ends before its summary")


def _row(row: TableRow, in_place: bool) -> Row:
    out_of_place = row.results[0].busbw if len(row.results) > 1 or not in_place else None
    return Row(
        row.size, row.results[-1].busbw, out_of_place, unusual_work(row.type, row.op, in_place)
    )


def unusual_work(kind: str, op: str, in_place: bool) -> tuple[tuple[str, str], ...]:
    """Only what is unusual becomes a parameter, since old logs do not print all of it."""
    work = {
        "type": kind != "float" and clip(kind),
        "op": op not in ("sum", "none") and clip(op),
        "placement": not in_place and "out-of-place",
    }
    return tuple((name, value) for name, value in work.items() if value)


def _factor(row: TableRow | None) -> float | None:
    """Bus over algorithm bandwidth, where two decimals are enough to tell it."""
    result = row.results[-1] if row else None
    return result.busbw / result.algbw if result and result.algbw > 1 else None


def _by_shape(row: TableRow | None, ranks: int) -> str | None:
    """Older builds do not name their collective, but its columns mostly do."""
    factor = _factor(row)
    if row is None or not factor:
        return None
    is_whole, reduces = abs(factor - 1) < 0.005, row.op != "none"
    first, last = (row.results[place].check != "N/A" for place in (0, -1))
    if factor > 1.1:
        return "allreduce"
    if row.root >= 0:
        return ("reduce" if reduces else "broadcast") if is_whole else None
    if first and not last:  # these two cannot check their in-place results
        return "sendrecv" if is_whole else "alltoall"
    if is_whole:
        return "allreduce" if reduces and last and ranks in (0, 2) else None
    return "reducescatter" if reduces else "allgather" if last else None


def _ranks_by_shape(row: TableRow | None, collective: str | None) -> int:
    """From the factor (n-1)/n, for a log whose list of ranks was cut off. 0 if unknown."""
    halves = {"allreduce": 2, "allgather": 1, "reducescatter": 1, "alltoall": 1}
    factor = _factor(row)
    if collective is None or collective not in halves or not factor:
        return 0
    rest = 1 - factor / halves[collective]
    return round(1 / rest) if rest > 0 else 0


def spelt(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())[:40]
