"""Logs of perftest: ib_write_bw, ib_read_lat and their kin."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from preflight.bench.logs.lines import NUMBER, bare
from preflight.bench.logs.run import BANDWIDTH, LATENCY, LoggedRun, Row, RunStatus
from preflight.model.report import WHOLE_NODE, clip
from preflight.model.units import MIB

# Its MB is 2^20 bytes, which newer releases spell MiB.
GBS_PER_UNIT = {"Gb/sec": 1 / 8, "MB/sec": MIB / 1e9, "MiB/sec": MIB / 1e9}
SWEEP_FIRST, SWEEP_LAST = 2, 8 * MIB

_TITLE = re.compile(r"(?:RDMA_)?(Write(?:_imm)?|Read|Send|Atomic) .*?(BW|Latency) .*?Test$", re.I)
_SETTING = re.compile(r"(Device|Number of qps|Connection type|Dual-port)\s+: (\S+)")
_ADDRESS = re.compile(r"(local|remote) address: LID (\w+),? QPN (\w+),? PSN (\w+)")
_GID = re.compile(r"GID: ((?:\w+:){15}\w+)")
_COLUMN = re.compile(r"#\w+|tps average|\S[^\[]*\[[^\]]*\]")
_CELLS = re.compile(rf"\d{{1,18}}(?:\s+{NUMBER}){{2,}}$")
_GPU_MEMORY = re.compile(r"Using ROCm Device|allocated .*GPU buffer")
# Only perftest says these, so they mark a run even where it printed nothing else.
_OWN_FAILURE = re.compile(
    r"IB device \S+ not found|Unable to find the Infiniband|Port number \d+ state is"
    r"|Couldn't (?:connect to \S+:\d|listen to port|get context for|allocate MR|create IB res)"
    r"|Unable to (?:init the socket|Connect the HCA|create QP|perform rdma_)|Unexpected CM event"
    r"|Failed to (?:modify QP|complete run_iter)|Completion with error|Parser function exited"
    r"|ib_\w+: (?:unrecognized|invalid) option|Did not detect devices"
)
_ANY_FAILURE = re.compile(r"Couldn't |Unable to |Failed (?:to|status) | failed: |Segmentation f")


@dataclass
class _Draft:
    title: re.Match[str] | None = None
    settings: dict[str, str] = field(default_factory=dict)
    queue_pairs: set[str] = field(default_factory=set)
    ends: list[str] = field(default_factory=list)  # each address line's LID, and its GID if any
    columns: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    has_untimed_row: bool = False
    from_gpu: bool = False
    has_begun: bool = False
    has_ended: bool = False
    failure: str = ""
    early_failure: str = ""  # printed before the title

    @property
    def is_latency(self) -> bool:
        said = self.title[2] if self.title else ""
        return said == "Latency" or any("usec" in name for name in self.columns)

    @property
    def has_results(self) -> bool:
        return bool(self.rows) or self.has_untimed_row


def read_perftest(lines: Iterable[str], counted_seconds: int | None) -> list[LoggedRun]:
    """Given for how long it counted messages, bandwidth comes from that count.

    perftest's own figure rests on a guess at the CPU's clock rate. If it is interrupted while it
    guesses, the figure is off by several percent, or zero.
    """
    runs = []
    for draft in _joined(_drafts(lines, counted_seconds)):
        # Errors are not buffered and the rest is, so an error may come before its own run's title.
        if draft.early_failure and draft.has_ended:
            runs.append(_finish(_Draft(failure=draft.early_failure)))
        else:
            draft.failure = draft.early_failure or draft.failure
        if draft.has_begun or draft.failure:
            runs.append(_finish(draft))
    return runs


def _drafts(lines: Iterable[str], counted_seconds: int | None) -> list[_Draft]:
    drafts, is_one_direction = [_Draft()], False
    for line in lines:
        if "NCCL" in line:
            continue
        draft, text = drafts[-1], bare(line)
        title, is_header = _TITLE.match(text), text.startswith("#bytes")
        is_start = title or "Waiting for client" in text
        is_over = draft.columns or draft.queue_pairs or draft.failure
        begins_next = draft.has_ended and (is_header or _OWN_FAILURE.search(line))
        takes_next_gpu = draft.has_results and _GPU_MEMORY.search(text)
        if (is_start and is_over) or begins_next or takes_next_gpu:
            drafts.append(draft := _Draft())
            is_one_direction = False
        draft.has_begun |= bool(is_start or is_header)
        if title:
            draft.title = title
        elif is_header:
            draft.columns = _COLUMN.findall(text)
        elif text.startswith(("Local results", "Remote results")):  # after their sum
            is_one_direction = True
        elif _CELLS.match(text):
            if not is_one_direction:
                _add_row(draft, text.split(), counted_seconds)
        elif text.startswith("-----"):
            draft.has_ended = draft.has_results and not is_one_direction
        elif _OWN_FAILURE.search(line) and not draft.has_begun:
            draft.early_failure = draft.early_failure or clip(text)
        elif _OWN_FAILURE.search(line) or _ANY_FAILURE.search(line):
            if draft.has_begun and not draft.has_ended:
                draft.failure = draft.failure or clip(text)
        else:
            _note(draft, line)
    return drafts


def _note(draft: _Draft, line: str) -> None:
    draft.settings.update(_SETTING.findall(line))
    draft.from_gpu |= bool(_GPU_MEMORY.search(line))
    if address := _ADDRESS.search(line):
        draft.queue_pairs.add(f"{address[3]}/{address[4]}")
        draft.ends.append(address[2])
    elif draft.ends and (gid := _GID.search(line)):
        draft.ends[-1] += gid[1]


def _add_row(draft: _Draft, cells: list[str], counted_seconds: int | None) -> None:
    if len(cells) < len(draft.columns):
        return
    size, by_name = int(cells[0]), dict(zip(draft.columns, map(float, cells), strict=False))
    value, messages = _printed_value(by_name), by_name.get("#iterations")
    if value is None:
        return
    if counted_seconds and messages is not None:
        draft.rows.append(Row(size, size * messages / counted_seconds / 1e9))
    elif messages and value == by_name.get("MsgRate[Mpps]") == 0:
        draft.has_untimed_row = True
    else:
        draft.rows.append(Row(size, value))


def _printed_value(by_name: dict[str, float]) -> float | None:
    for unit, factor in GBS_PER_UNIT.items():
        if (average := by_name.get(f"BW average[{unit}]")) is not None:
            return round(average * factor, 9)
    return by_name.get("t_typical[usec]", by_name.get("t_avg[usec]"))


def _joined(drafts: list[_Draft]) -> list[_Draft]:
    """A server and its client in one log are one run."""
    by_connection: dict[object, _Draft] = {}
    for draft in drafts:
        first = by_connection.setdefault(frozenset(draft.queue_pairs) or id(draft), draft)
        if first is not draft:
            first.rows += draft.rows
            first.columns = first.columns or draft.columns
            first.has_ended |= draft.has_ended
            first.has_untimed_row |= draft.has_untimed_row
            first.from_gpu |= draft.from_gpu
            first.failure = first.failure or draft.failure or draft.early_failure
    return list(by_connection.values())


def _finish(draft: _Draft) -> LoggedRun:
    verb = f"{draft.title[1].lower()}_" if draft.title else ""
    queue_pairs = draft.settings.get("Number of qps", "1")
    status, cause = _status(draft)
    is_told = draft.title or draft.columns
    return LoggedRun(
        tool="perftest",
        metric=f"rdma.{verb}{'lat' if draft.is_latency else 'bw'}" if is_told else None,
        status=status,
        cause=cause,
        rows=draft.rows,
        unit=LATENCY if draft.is_latency else BANDWIDTH,
        params={
            "queue_pairs": int(queue_pairs) if queue_pairs.isdecimal() else 1,
            "transport": clip(draft.settings.get("Connection type", "RC")),
            "bidirectional": bool(draft.title and "Bidirectional" in draft.title[0]),
            "dual_port": draft.settings.get("Dual-port") == "ON",
            "memory": "gpu" if draft.from_gpu else "host",
        },
        component=clip(draft.settings.get("Device", WHOLE_NODE)),
        spans_nodes=len(set(draft.ends)) > 1,
        connection=frozenset(draft.queue_pairs),
    )


def _status(draft: _Draft) -> tuple[RunStatus, str]:
    if draft.failure:
        return "failed", draft.failure
    if draft.has_untimed_row:
        return "incomplete", "perftest could not measure the CPU's clock, and printed 0 as a speed"
    if not draft.rows:
        return "incomplete", "the log has no result row"
    sizes = {row.size for row in draft.rows}
    is_sweep = len(sizes) > 1 or (sizes == {SWEEP_FIRST} and not draft.is_latency)
    if is_sweep and not draft.has_ended and max(sizes) < SWEEP_LAST:
        return "incomplete", "the log ends in the middle of its sizes"
    return "ok", ""
