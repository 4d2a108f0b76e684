"""The result of parsing a log: a benchmark run and its rows."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from preflight.model.report import WHOLE_NODE, Measurement

RunStatus = Literal["ok", "failed", "incomplete"]
Params = Mapping[str, bool | int | str]
BANDWIDTH_UNIT, LATENCY_UNIT = "GB/s", "us"
MAX_SAMPLES = 10_000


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
    printed_average: float | None = None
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
