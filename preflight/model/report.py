"""The report: what `check` and `bench` print, what agents post and what the server stores."""

import re
import unicodedata
from collections.abc import Iterable
from enum import Enum
from typing import Annotated, Any, Literal, TypeVar, get_args
from uuid import UUID

from pydantic import (
    AfterValidator,
    AwareDatetime,
    BaseModel,
    ConfigDict,
    Field,
    GetPydanticSchema,
    StrictBool,
    StrictInt,
    computed_field,
    field_validator,
    model_validator,
)

Area = Literal[
    "host", "numa", "pcie", "gpu", "xgmi", "rdma", "ainic", "kernel", "software", "site", "bench"
]
AREAS: tuple[str, ...] = get_args(Area)
WHOLE_NODE = "node"
NODE_NAME = r"^[A-Za-z0-9_][A-Za-z0-9._-]{0,252}$"
MAX_LABEL = 256
MAX_TEXT = 2000
CPU_BACKENDS = ("cpu", "gloo")
# A fault in the kernel log latches until a load test passes. No such test touches a disk, so these
# checks fail for as long as the log shows the fault, and no longer.
UNLATCHED_KERNEL_CHECKS = ("kernel.storage",)
UNFINISHED, INCONCLUSIVE = "unfinished", "inconclusive"

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")
_JOINERS = "\N{ZERO WIDTH JOINER}\N{ZERO WIDTH NON-JOINER}"


def visible(text: str) -> str:
    """Replace bidi overrides, line separators and other invisible format characters with spaces.

    They can make a line read as something else. A joiner between two visible characters beyond
    ASCII stays, since Persian, Indic scripts and emoji are written with them.
    """

    def replace(found: re.Match[str]) -> str:
        if unicodedata.category(found[0]) not in ("Cc", "Cf", "Cs", "Zl", "Zp"):
            return found[0]
        around = text[found.start() - 1 : found.end() + 1 : 2]
        is_joining = found[0] in _JOINERS and len(_NOT_ASCII.findall(around)) == 2
        return found[0] if is_joining and around.isprintable() else " "

    return text if text.isascii() else _NOT_ASCII.sub(replace, text)


def _plain(text: str) -> str:
    if text.isprintable():
        return text
    if "\0" in text:
        raise ValueError("must not contain a NUL byte")
    return visible(_CONTROL.sub(" ", text))


def clip(text: str, limit: int = MAX_LABEL) -> str:
    """Fit whatever a machine said into a report: one line, no control characters, bounded."""
    line = " ".join(visible(_CONTROL.sub(" ", text)).split())
    return line if len(line) <= limit else line[: limit - 3] + "..."


# Control characters go at the door, so that no terminal, log or Slurm reason ever meets one.
Label = Annotated[str, Field(max_length=MAX_LABEL), AfterValidator(_plain)]
Text = Annotated[str, Field(max_length=MAX_TEXT), AfterValidator(_plain)]
NodeName = Annotated[str, Field(pattern=NODE_NAME)]
CheckId = Annotated[str, Field(pattern=rf"^({'|'.join(AREAS)})\.[A-Za-z0-9_.-]{{1,64}}$")]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Whole = Annotated[StrictInt, Field(gt=-(2**63), lt=2**63)]
Sample = Annotated[Number, Field(ge=0, le=1e30)]
Better = Literal["higher", "lower"]

# Checking stops at the first bad item, as a million errors take gigabytes. Field's own
# `fail_fast` is refused on a dict by older pydantic.
_T = TypeVar("_T")
Bulk = Annotated[_T, GetPydanticSchema(lambda shape, build: {**build(shape), "fail_fast": True})]


class Status(str, Enum):
    """Worst first. `unknown` could not look; `skip` had nothing to look at."""

    FAIL = "fail"
    WARN = "warn"
    UNKNOWN = "unknown"
    PASS = "pass"
    SKIP = "skip"

    @property
    def rank(self) -> int:
        return _RANKS[self]

    @property
    def is_problem(self) -> bool:
        return self in PROBLEMS


PROBLEMS = (Status.FAIL, Status.WARN, Status.UNKNOWN)
_RANKS = {status: rank for rank, status in enumerate(Status)}


def worst(statuses: Iterable[Status], default: Status) -> Status:
    return min(statuses, key=lambda status: status.rank, default=default)


_Record = TypeVar("_Record", bound="Record")


class Record(BaseModel):
    # Unknown fields are ignored, so that a newer agent can report to an older server.
    model_config = ConfigDict(frozen=True)

    def but(self: _Record, **changes: Any) -> _Record:
        """Return a copy with these fields changed."""
        return self.model_copy(update=changes)


class Finding(Record):
    """One check's conclusion about one part."""

    check: CheckId
    status: Status
    component: Label = WHOLE_NODE
    message: Text = ""
    remedy: Text | None = None
    event: Label | None = Field(
        default=None,
        description="Identifies the occurrence when this is something that happened, not a "
        "condition. A failed event latches; once released, the same one never latches again.",
    )
    code: Label | None = Field(
        default=None,
        description=f"Why a benchmark is `unknown`: `{UNFINISHED}` if it hung or crashed, or "
        f"`{INCONCLUSIVE}` if that is no fault of the node, as when it could not start.",
    )

    @property
    def area(self) -> str:
        return self.check.partition(".")[0]


def checks_by_status(findings: Iterable[Finding]) -> dict[Status, set[str]]:
    """A check is under each status that one of its parts has."""
    checks: dict[Status, set[str]] = {status: set() for status in Status}
    for finding in findings:
        checks[finding.status].add(finding.check)
    return checks


class Measurement(Record):
    """Every sample of one benchmark run on one part."""

    metric: Annotated[Label, Field(min_length=1)]
    component: Label = WHOLE_NODE
    unit: Label = ""
    samples: Bulk[list[Sample]] = Field(min_length=1, max_length=10_000)
    params: Bulk[dict[Label, StrictBool | Whole | Number | Label]] = Field({}, max_length=32)
    backend: Label | None = None
    engine: Label | None = None
    engine_version: Label | None = None
    better: Better = "higher"

    @property
    def check(self) -> str:
        return benchmark_of(self.metric)


def benchmark_of(metric: str) -> str:
    """Return the id of the benchmark that gives a metric: `bench.gemm` for `gemm.bf16`."""
    return f"bench.{metric.partition('.')[0]}"


class Checksum(Record):
    """The result of a seeded computation that came out the same each time on this part."""

    component: Label = WHOLE_NODE
    computation: Label = Field(description="Names the work, and the library that did it.")
    value: Label


class GpuInfo(Record):
    pci: Label
    model: Label | None = None
    device_id: Label | None = None
    partition: Label | None = None
    numa_node: int | None = None
    pcie_switch: Label | None = Field(default=None, description="Its upstream port's address.")
    xgmi_peers: Bulk[list[int]] = Field(default=[], max_length=256, description="Places in `gpus`.")
    serial: Label | None = Field(default=None, description="AMD's unique id, or NVIDIA's serial.")


class NicInfo(Record):
    name: Label
    pci: Label | None = None
    driver: Label | None = None
    firmware: Label | None = None
    numa_node: int | None = None
    pcie_switch: Label | None = Field(default=None, description="Its upstream port's address.")
    rate_gbps: Sample | None = Field(default=None, description="Of its first active port.")
    mtu: int | None = Field(default=None, description="Of that port's interface, for RoCE.")
    serial: Label | None = Field(default=None, description="Its node GUID.")


class NumaNodeInfo(Record):
    id: int
    cpus: int | None = None
    memory_bytes: int | None = None


class Inventory(Record):
    """What the node has. `gpus` lists physical GPUs, not partitions."""

    cpu_model: Label | None = None
    gpus: list[GpuInfo] = Field([], max_length=256)
    nics: list[NicInfo] = Field([], max_length=1024)
    numa_nodes: list[NumaNodeInfo] = Field([], max_length=1024)
    software: Bulk[dict[Label, Label]] = Field({}, max_length=64)


class ExpectedParts(Record):
    """What the node's profile says that it should have. No other part is then missed."""

    gpus: Whole | None = None
    nics: Whole | None = None
    ignored: Bulk[list[Label]] = Field([], max_length=1024, description="NICs that are not read.")


_Figure = Annotated[StrictInt, Field(ge=0, lt=2**63)]
Column = Annotated[Bulk[list[_Figure | None]], Field(max_length=256)]


class Figures(Record):
    """A column has a figure or null for each of `names`, or is empty. Counts are totals so far."""

    names: Bulk[list[Label]] = Field([], max_length=256)

    @model_validator(mode="after")
    def _refuse_ragged(self) -> "Figures":
        if not set(map(len, vars(self).values())) <= {0, len(self.names)}:
            raise ValueError("each column must be empty, or as long as `names`")
        return self


class GpuFigures(Figures):
    mhz: Column = []
    watts: Column = []
    celsius: Column = Field([], description="Of the hottest sensor.")
    busy_pct: Column = []
    ecc_errors: Column = Field([], description="Those that were corrected.")
    xgmi_errors: Column = Field([], description="Those that were corrected.")
    pcie_replays: Column = []


class PortFigures(Figures):
    flaps: Column = []
    damaged: Column = Field([], description="Packets that arrived damaged.")
    timeouts: Column = Field([], description="Requests that went unanswered.")
    lost: Column = Field([], description="Packets dropped or out of sequence.")


class Telemetry(Record):
    """Figures by which a job's nodes are compared. They change no state."""

    gpus: GpuFigures = GpuFigures()
    ports: PortFigures = PortFigures()


class JobEvent(Record):
    """What a Slurm hook saw. All but the time is whatever Slurm passed it, and only ever data."""

    job: Annotated[str, Field(pattern=r"^[0-9]{1,20}$")]
    event: Literal["start", "end", "refused"]
    time: AwareDatetime
    user: Label | None = None
    name: Label | None = None
    comment: Label | None = None
    gpus: Label | None = Field(None, description="Slurm's numbers for them.")


class AgentStatus(Record):
    """What a resident agent says of itself."""

    hold: Text | None = Field(None, description="Why the node must pass a liveness test first.")
    can_benchmark: bool = True
    is_switched_off: bool = Field(False, description="The node's kill switch: drain nothing here.")


class Report(Record):
    """What one node saw or measured at one time."""

    model_config = ConfigDict(serialize_by_alias=True)

    schema_version: Literal[1] = Field(alias="schema")
    id: UUID
    node: NodeName
    time: AwareDatetime
    machine_id: Label | None = Field(None, description="Tells two machines with one name apart.")
    boot_id: Label | None = None
    seq: StrictInt | None = Field(None, ge=0, lt=2**63, description="Grows within one boot.")
    uptime: Sample | None = Field(None, description="Seconds since the node booted.")
    simulated: bool = False
    imported: bool = Field(
        False, description="Read from a log: it is history, and changes no state."
    )
    backlog: bool = Field(
        False,
        description="Sent after the fact: it is no sign of life, and replaces nothing newer.",
    )
    inventory: Inventory | None = None
    expected: ExpectedParts | None = None
    findings: Bulk[list[Finding]] = Field([], max_length=10_000)
    measurements: Bulk[list[Measurement]] = Field([], max_length=2_000)
    checksums: list[Checksum] = Field([], max_length=256)
    telemetry: Telemetry | None = None
    agent: AgentStatus | None = None
    jobs: list[JobEvent] | None = Field(None, max_length=1000, description="Since the last report.")

    @field_validator("schema_version", mode="before")
    @classmethod
    def _refuse_true(cls, value: Any) -> Any:
        if isinstance(value, bool):
            raise ValueError("must be the number 1")
        return value

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Status:
        """The worst finding. Always derived: a verdict in the input is ignored."""
        without_findings = Status.PASS if self.measurements else Status.UNKNOWN
        return worst({finding.status for finding in self.findings}, without_findings)

    def to_json(self, indent: int | None = None) -> str:
        return self.model_dump_json(exclude_none=True, indent=indent)
