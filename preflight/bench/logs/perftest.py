"""Parses the logs of perftest: ib_write_bw, ib_read_lat and the like."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from preflight.bench.logs.common import (
    BANDWIDTH_UNIT,
    LATENCY_UNIT,
    NUMBER,
    LoggedRun,
    Row,
    RunStatus,
    strip_prefixes,
)
from preflight.model.base_record import clip
from preflight.model.report import WHOLE_NODE
from preflight.model.units import MIB

# perftest's MB is 2^20 bytes, which newer releases spell MiB.
GBS_PER_UNIT = {"Gb/sec": 1 / 8, "MB/sec": MIB / 1e9, "MiB/sec": MIB / 1e9}
SWEEP_MIN_BYTES, SWEEP_MAX_BYTES = 2, 8 * MIB

_TITLE = re.compile(r"(?:RDMA_)?(Write(?:_imm)?|Read|Send|Atomic) .*?(BW|Latency) .*?Test$", re.I)
_SETTING = re.compile(r"(Device|Number of qps|Connection type|Dual-port)\s+: (\S+)")
_ADDRESS = re.compile(r"(local|remote) address: LID (\w+),? QPN (\w+),? PSN (\w+)")
_GID = re.compile(r"GID: ((?:\w+:){15}\w+)")
_COLUMN = re.compile(r"#\w+|tps average|\S[^\[]*\[[^\]]*\]")
_ROW = re.compile(rf"\d{{1,18}}(?:\s+{NUMBER}){{2,}}$")
_GPU_MEMORY = re.compile(r"Using ROCm Device|allocated .*GPU buffer")
# Only perftest prints these errors, so they mark a run even where it printed nothing else.
_PERFTEST_FAILURE = re.compile(
    r"IB device \S+ not found|Unable to find the Infiniband|Port number \d+ state is"
    r"|Couldn't (?:connect to \S+:\d|listen to port|get context for|allocate MR|create IB res)"
    r"|Unable to (?:init the socket|Connect the HCA|create QP|perform rdma_)|Unexpected CM event"
    r"|Failed to (?:modify QP|complete run_iter)|Completion with error|Parser function exited"
    r"|ib_\w+: (?:unrecognized|invalid) option|Did not detect devices"
)
_ANY_FAILURE = re.compile(r"Couldn't |Unable to |Failed (?:to|status) | failed: |Segmentation f")


@dataclass
class _PartialRun:
    """What has been read of one run so far."""

    title: re.Match[str] | None = None
    settings: dict[str, str] = field(default_factory=dict)
    queue_pairs: set[str] = field(default_factory=set)
    endpoints: list[str] = field(default_factory=list)  # each address line's LID and any GID
    columns: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    has_untimed_row: bool = False  # it counted messages, but printed a speed of 0
    from_gpu: bool = False
    has_begun: bool = False
    has_ended: bool = False
    failure: str = ""
    early_failure: str = ""  # printed before the title

    @property
    def is_latency(self) -> bool:
        """Whether the title or the columns show a latency test."""
        kind = self.title[2] if self.title else ""
        return kind == "Latency" or any("usec" in name for name in self.columns)

    @property
    def has_results(self) -> bool:
        return bool(self.rows) or self.has_untimed_row


def parse_perftest_log(lines: Iterable[str], counted_seconds: int | None) -> list[LoggedRun]:
    """Return the perftest runs in these lines.

    With `counted_seconds`, bandwidth is computed from the count of messages. perftest's own value
    rests on an estimate of the CPU's clock rate, and is off by several percent, or zero, if the
    process was interrupted during that estimate.
    """
    results = []
    for run in _merge_server_and_client(_split_runs(lines, counted_seconds)):
        # Errors are unbuffered and other output is not, so an error may precede its run's title.
        if run.early_failure and run.has_ended:
            results.append(_to_logged_run(_PartialRun(failure=run.early_failure)))
        else:
            run.failure = run.early_failure or run.failure
        if run.has_begun or run.failure:
            results.append(_to_logged_run(run))
    return results


def _split_runs(lines: Iterable[str], counted_seconds: int | None) -> list[_PartialRun]:
    """Read the lines, and start a new run wherever the last one is clearly over."""
    runs, is_one_direction = [_PartialRun()], False
    for line in lines:
        if "NCCL" in line:
            continue
        run, text = runs[-1], strip_prefixes(line)
        title, is_header = _TITLE.match(text), text.startswith("#bytes")
        is_start = title or "Waiting for client" in text
        is_past_start = run.columns or run.queue_pairs or run.failure
        begins_next = run.has_ended and (is_header or _PERFTEST_FAILURE.search(line))
        opens_next_gpu = run.has_results and _GPU_MEMORY.search(text)
        if (is_start and is_past_start) or begins_next or opens_next_gpu:
            runs.append(run := _PartialRun())
            is_one_direction = False
        run.has_begun |= bool(is_start or is_header)
        if title:
            run.title = title
        elif is_header:
            run.columns = _COLUMN.findall(text)
        elif text.startswith(("Local results", "Remote results")):  # these follow the total
            is_one_direction = True
        elif _ROW.match(text):
            if not is_one_direction:
                _add_row(run, text.split(), counted_seconds)
        elif text.startswith("-----"):
            run.has_ended = run.has_results and not is_one_direction
        elif _PERFTEST_FAILURE.search(line) and not run.has_begun:
            run.early_failure = run.early_failure or clip(text)
        elif _PERFTEST_FAILURE.search(line) or _ANY_FAILURE.search(line):
            if run.has_begun and not run.has_ended:
                run.failure = run.failure or clip(text)
        else:
            _read_settings(run, line)
    return runs


def _read_settings(run: _PartialRun, line: str) -> None:
    """Take the settings, addresses and memory type from a line outside the table."""
    run.settings.update(_SETTING.findall(line))
    run.from_gpu |= bool(_GPU_MEMORY.search(line))
    if address := _ADDRESS.search(line):
        run.queue_pairs.add(f"{address[3]}/{address[4]}")
        run.endpoints.append(address[2])
    elif run.endpoints and (gid := _GID.search(line)):
        run.endpoints[-1] += gid[1]


def _add_row(run: _PartialRun, cells: list[str], counted_seconds: int | None) -> None:
    if len(cells) < len(run.columns):
        return
    size = int(cells[0])
    by_column = dict(zip(run.columns, map(float, cells), strict=False))
    value, messages = _printed_value(by_column), by_column.get("#iterations")
    if value is None:
        return
    if counted_seconds and messages is not None:
        run.rows.append(Row(size, size * messages / counted_seconds / 1e9))
    elif messages and value == by_column.get("MsgRate[Mpps]") == 0:
        run.has_untimed_row = True
    else:
        run.rows.append(Row(size, value))


def _printed_value(by_column: dict[str, float]) -> float | None:
    """Return a row's average bandwidth in GB/s, or else its latency in microseconds."""
    for unit, factor in GBS_PER_UNIT.items():
        if (average := by_column.get(f"BW average[{unit}]")) is not None:
            return round(average * factor, 9)
    return by_column.get("t_typical[usec]", by_column.get("t_avg[usec]"))


def _merge_server_and_client(runs: list[_PartialRun]) -> list[_PartialRun]:
    """Merge the runs that share their queue pairs: a server and its client in one log."""
    by_connection: dict[object, _PartialRun] = {}
    for run in runs:
        first = by_connection.setdefault(frozenset(run.queue_pairs) or id(run), run)
        if first is not run:
            first.rows += run.rows
            first.columns = first.columns or run.columns
            first.has_ended |= run.has_ended
            first.has_untimed_row |= run.has_untimed_row
            first.from_gpu |= run.from_gpu
            first.failure = first.failure or run.failure or run.early_failure
    return list(by_connection.values())


def _to_logged_run(run: _PartialRun) -> LoggedRun:
    verb = f"{run.title[1].lower()}_" if run.title else ""
    queue_pairs = run.settings.get("Number of qps", "1")
    status, cause = _status(run)
    is_test_known = run.title or run.columns
    return LoggedRun(
        tool="perftest",
        metric=f"rdma.{verb}{'lat' if run.is_latency else 'bw'}" if is_test_known else None,
        status=status,
        cause=cause,
        rows=run.rows,
        unit=LATENCY_UNIT if run.is_latency else BANDWIDTH_UNIT,
        params={
            "queue_pairs": int(queue_pairs) if queue_pairs.isdecimal() else 1,
            "transport": clip(run.settings.get("Connection type", "RC")),
            "bidirectional": bool(run.title and "Bidirectional" in run.title[0]),
            "dual_port": run.settings.get("Dual-port") == "ON",
            "memory": "gpu" if run.from_gpu else "host",
        },
        component=clip(run.settings.get("Device", WHOLE_NODE)),
        spans_nodes=len(set(run.endpoints)) > 1,
        connection=frozenset(run.queue_pairs),
    )


def _status(run: _PartialRun) -> tuple[RunStatus, str]:
    if run.failure:
        return "failed", run.failure
    if run.has_untimed_row:
        return "incomplete", "perftest printed a speed of 0, as it could not time the CPU's clock"
    if not run.rows:
        return "incomplete", "the log has no result row"
    sizes = {row.size for row in run.rows}
    is_sweep = len(sizes) > 1 or (sizes == {SWEEP_MIN_BYTES} and not run.is_latency)
    if is_sweep and not run.has_ended and max(sizes) < SWEEP_MAX_BYTES:
        return "incomplete", "the log ends before the largest message size"
    return "ok", ""
