"""What both log parsers share: the run that they return, and the prefixes that they strip."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from preflight.model.report import WHOLE_NODE, Measurement
from preflight.model.text_decoding import strip_colours

RunStatus = Literal["ok", "failed", "incomplete"]
Params = Mapping[str, bool | int | str]
BANDWIDTH_UNIT, LATENCY_UNIT = "GB/s", "us"
MAX_SAMPLES = 10_000
MAX_LINE_LENGTH = 1000  # no line of these tools comes near it
NUMBER = r"\d{1,18}(?:\.\d+)?(?:e-\d\d|e\+0\d)?"

_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?"
_DATE = r"\d{4}[-/]\d\d[-/]\d\d[T ]|(?:[A-Z][a-z]{2} +){1,2}\d\d? "
_TIMESTAMP = rf"\[?(?:{_DATE})?{_CLOCK}(?: \d{{4}})?\]?:?(?: std(?:out|err) [FP])?(?![\d:])"
# What terminals, launchers and log collectors put before a program's lines.
_PREFIX = re.compile(
    rf"""\s*(?:(?-x:{_TIMESTAMP})
    | \[\ *\d+\.\d+\]                            # seconds since the start
    | \[(?P<tag>[^\]]*)\](?:<std\w+>)?:?         # mpirun, torchrun, kubectl
    | (?P<name>[\w.-]+)(?::|\ +\|)(?=[\s\#]|$)   # srun, pdsh, clush, compose
    | >                                          # quoted in a ticket
    )""",
    re.X | re.A,
)
_TABLE_OR_START = re.compile(r"busbw|nThread|#bytes|Dual-port")


class Row(NamedTuple):
    """One row of a log's result table."""

    size: int
    value: float  # in-place bus bandwidth, or perftest's average bandwidth or typical latency
    out_of_place: float | None = None
    work: tuple[tuple[str, str], ...] = ()  # parameters that may differ from row to row


@dataclass(frozen=True)
class LoggedRun:
    """One run of rccl-tests, nccl-tests or perftest, as its log shows it."""

    tool: str
    metric: str | None  # None if the log does not show which test it was
    status: RunStatus
    cause: str = ""  # why the status is not ok
    rows: Sequence[Row] = ()
    unit: str = BANDWIDTH_UNIT
    params: Params = field(default_factory=dict)
    component: str = WHOLE_NODE
    hosts: tuple[str, ...] = ()
    spans_nodes: bool = False  # for perftest, only that its two ends have different addresses
    gpu_model: str | None = None
    version: str | None = None
    has_wrong_values: bool = False
    connection: frozenset[str] = frozenset()  # the same in the logs of a server and its client

    @property
    def peak_gbs(self) -> float | None:
        """The highest bandwidth of any row, or None if the run measured none."""
        rates = (row.value for row in self.rows if self.unit == BANDWIDTH_UNIT)
        return max(rates, default=None)

    def measurements(self) -> list[Measurement]:
        """Return a measurement for each size, or none if the run failed or is incomplete."""
        if self.status != "ok" or self.metric is None:
            return []
        samples = defaultdict(list)
        for row in self.rows:
            samples[row.size, row.work].append(row.value)
        return [
            Measurement(
                metric=self.metric,
                component=self.component,
                unit=self.unit,
                samples=values[-MAX_SAMPLES:],
                params={"bytes": size, **self.params, **dict(work)},
                engine=self.tool,
                engine_version=self.version,
                better="lower" if self.unit == LATENCY_UNIT else "higher",
            )
            for (size, work), values in samples.items()
        ]


def strip_prefixes(line: str) -> str:
    """Return the line as the program printed it, without indentation."""
    position = 0
    while prefix := _PREFIX.match(line, position):
        position = prefix.end()
    return line[position:].strip()


def split_by_source(text: str) -> dict[str, list[str]]:
    """Group the lines by their prefix, if several hosts each ran a test, as under pdsh.

    Otherwise they stay together, since one rank prints the table and any rank may print the error.
    """
    lines = [line[:MAX_LINE_LENGTH] for line in strip_colours(text).replace("\0", "").splitlines()]
    sources = {_source_label(line) for line in lines if _TABLE_OR_START.search(line)}
    if len(sources) <= 1:
        return {next(iter(sources), ""): lines}
    by_label = defaultdict(list)
    for line in lines:
        by_label[_source_label(line)].append(line)
    if "" in sources:  # with an unlabelled run, a word before a colon may be the program's own
        by_label[""] = [line for line in lines if _source_label(line) not in sources - {""}]
        return {label: by_label[label] for label in sorted(sources)}
    return by_label


def host_from_label(label: str) -> str | None:
    """Return the label if it is a host name, and None if it is a rank's number or a tag."""
    is_name = re.fullmatch(r"[A-Za-z][\w.-]*", label, re.A)
    return label if is_name and label.lower() not in ("info", "debug", "stdout") else None


def _source_label(line: str) -> str:
    """Return the host name or rank tag in a line's prefixes, or an empty string."""
    position = 0
    while prefix := _PREFIX.match(line, position):
        if prefix["name"] or prefix["tag"]:
            return prefix["name"] or f"[{prefix['tag']}]"
        position = prefix.end()
    return ""
