"""The report: what `check` and `bench` print, what agents send and what the server stores."""

from collections.abc import Iterable
from enum import Enum
from typing import Annotated, Any, Literal, get_args
from uuid import UUID

from pydantic import (
    AwareDatetime,
    ConfigDict,
    Field,
    StrictBool,
    StrictInt,
    computed_field,
    field_validator,
    model_validator,
)

from preflight.model.base_record import FailFast, Int64, Label, NodeName, Number, Record, Text

Area = Literal[
    "host", "numa", "pcie", "gpu", "xgmi", "rdma", "ainic", "kernel", "software", "site", "bench"
]
AREAS: tuple[str, ...] = get_args(Area)
WHOLE_NODE = "node"  # the component of a finding that is about no single part
CPU_BACKENDS = ("cpu", "gloo")
# A fault in the kernel log latches until a load test passes. No such test touches a disk, so these
# checks instead fail for as long as the log shows the fault.
UNLATCHED_KERNEL_CHECKS = ("kernel.storage",)
UNFINISHED, INCONCLUSIVE = "unfinished", "inconclusive"  # the values of `Finding.code`
LARGEST_VALUE = 1e30  # of a sample
MAX_MEASUREMENTS = 2000  # in one report

CheckId = Annotated[str, Field(pattern=rf"^({'|'.join(AREAS)})\.[A-Za-z0-9_.-]{{1,64}}$")]
Sample = Annotated[Number, Field(ge=0, le=LARGEST_VALUE)]
Better = Literal["higher", "lower"]
# What to do about a problem. Where problems call for different actions, the first listed is taken.
Action = Literal[
    "replace", "power-cycle", "reboot", "reset", "inspect", "configure", "restart-job", "none"
]
ACTIONS: tuple[Action, ...] = get_args(Action)


class Status(str, Enum):
    """The outcome of a check, worst first.

    `unknown` means that the check could not read the part, and `skip` that it does not apply.
    """

    FAIL = "fail"
    WARN = "warn"
    UNKNOWN = "unknown"
    PASS = "pass"
    SKIP = "skip"

    @property
    def rank(self) -> int:
        """A sort key that puts the worst status first."""
        return _RANKS[self]

    @property
    def is_problem(self) -> bool:
        return self in PROBLEM_STATUSES


PROBLEM_STATUSES = (Status.FAIL, Status.WARN, Status.UNKNOWN)
_RANKS = {status: rank for rank, status in enumerate(Status)}


def worst_status(statuses: Iterable[Status], default: Status) -> Status:
    """Return the worst of the statuses, or `default` if there are none."""
    return min(statuses, key=lambda status: status.rank, default=default)


class Finding(Record):
    """One check's conclusion about one part."""

    check: CheckId
    status: Status
    component: Label = WHOLE_NODE
    message: Text = ""
    remedy: Text | None = None
    action: Action | None = Field(
        default=None, description="What to do about a problem. Without one, that is `inspect`."
    )
    event: Label | None = Field(
        default=None,
        description="An id for the occurrence, if this is an event rather than a lasting "
        "condition. A failed event latches; once cleared, the same one never latches again.",
    )
    code: Label | None = Field(
        default=None,
        description=f"Why a benchmark is `unknown`: `{UNFINISHED}` if it hung or crashed, or "
        f"`{INCONCLUSIVE}` if that is no fault of the node, as when it could not start. "
        "A check that only root can run has `needs-root`.",
    )

    @property
    def area(self) -> str:
        """The first part of the check's id, such as `gpu`."""
        return self.check.partition(".")[0]


def checks_by_status(findings: Iterable[Finding]) -> dict[Status, set[str]]:
    """Group check ids by status. A check is listed under each status that one of its parts has."""
    checks: dict[Status, set[str]] = {status: set() for status in Status}
    for finding in findings:
        checks[finding.status].add(finding.check)
    return checks


class Measurement(Record):
    """Every sample of one benchmark run on one part."""

    metric: Annotated[Label, Field(min_length=1)]
    component: Label = WHOLE_NODE
    unit: Label = ""
    samples: FailFast[list[Sample]] = Field(min_length=1, max_length=10_000)
    params: FailFast[dict[Label, StrictBool | Int64 | Number | Label]] = Field({}, max_length=32)
    backend: Label | None = None
    engine: Label | None = None
    engine_version: Label | None = None
    better: Better = "higher"

    @property
    def check(self) -> str:
        """The check id of the benchmark that gives this metric."""
        return benchmark_check_id(self.metric)


def benchmark_check_id(metric: str) -> str:
    """Return the id of the benchmark that gives a metric: `bench.gemm` for `gemm.bf16`."""
    return f"bench.{metric.partition('.')[0]}"


class Checksum(Record):
    """The result of a seeded computation, which was the same in every repeat on this part."""

    component: Label = WHOLE_NODE
    computation: Label = Field(
        description="The name of the computation, and the library that ran it."
    )
    value: Label


class GpuInfo(Record):
    """One physical GPU in a node's inventory."""

    pci: Label
    model: Label | None = None
    device_id: Label | None = None
    partition: Label | None = None
    numa_node: int | None = None
    pcie_switch: Label | None = Field(
        default=None, description="The address of its PCIe switch's upstream port."
    )
    xgmi_peers: FailFast[list[int]] = Field(
        default=[],
        max_length=256,
        description="The GPUs that it is linked to, as indexes into `gpus`.",
    )
    serial: Label | None = Field(default=None, description="AMD's unique id, or NVIDIA's serial.")
    board_serial: Label | None = Field(default=None, description="The one on its label.")
    slot: Label | None = Field(default=None, description="Where it sits, such as `OAM 3`.")


class NicInfo(Record):
    """One RDMA NIC in a node's inventory."""

    name: Label
    pci: Label | None = None
    driver: Label | None = None
    firmware: Label | None = None
    numa_node: int | None = None
    pcie_switch: Label | None = Field(
        default=None, description="The address of its PCIe switch's upstream port."
    )
    rate_gbps: Sample | None = Field(default=None, description="The rate of its first active port.")
    mtu: int | None = Field(default=None, description="The MTU of that port's interface, for RoCE.")
    serial: Label | None = Field(default=None, description="Its node GUID.")
    board_serial: Label | None = Field(default=None, description="The one on its label.")
    slot: Label | None = Field(default=None, description="Where it sits, such as `slot 4`.")


class NumaNodeInfo(Record):
    """One NUMA node in a node's inventory."""

    id: int
    cpus: int | None = None
    memory_bytes: int | None = None


class Inventory(Record):
    """A node's hardware and software versions. `gpus` lists physical GPUs, not partitions."""

    cpu_model: Label | None = None
    gpus: list[GpuInfo] = Field([], max_length=256)
    nics: list[NicInfo] = Field([], max_length=1024)
    numa_nodes: list[NumaNodeInfo] = Field([], max_length=1024)
    software: FailFast[dict[Label, Label]] = Field({}, max_length=64)


class ExpectedParts(Record):
    """How many parts the node's profile expects. A node that has that many is missing none."""

    gpus: Int64 | None = None
    nics: Int64 | None = None
    ignored: FailFast[list[Label]] = Field(
        [], max_length=1024, description="NICs that are not read."
    )


_Count = Annotated[StrictInt, Field(ge=0, lt=2**63)]
_Column = Annotated[FailFast[list[_Count | None]], Field(max_length=256)]


class TelemetryTable(Record):
    """Readings in columns, each of which is empty or has a value or null for each of `names`.

    Counters are totals so far.
    """

    names: FailFast[list[Label]] = Field([], max_length=256)

    @model_validator(mode="after")
    def _validate_lengths(self) -> "TelemetryTable":
        if not set(map(len, vars(self).values())) <= {0, len(self.names)}:
            raise ValueError("each column must be empty, or as long as `names`")
        return self


class GpuTelemetry(TelemetryTable):
    """Readings of each GPU in `names`, in columns. Counters are totals so far."""

    mhz: _Column = Field([])
    watts: _Column = Field([])
    celsius: _Column = Field([], description="The temperature of the hottest sensor.")
    busy_pct: _Column = Field([])
    ecc_errors: _Column = Field([], description="Corrected memory errors.")
    xgmi_errors: _Column = Field([], description="Corrected XGMI errors.")
    pcie_replays: _Column = Field([])


class PortTelemetry(TelemetryTable):
    """Counters of each RDMA port in `names`, in columns. They are totals so far."""

    flaps: _Column = Field([])
    damaged: _Column = Field([], description="Packets that arrived damaged.")
    timeouts: _Column = Field([], description="Requests that went unanswered.")
    lost: _Column = Field([], description="Packets dropped or out of sequence.")
    rx_pauses: _Column = Field([], description="Pause frames received, PFC's included.")
    tx_pauses: _Column = Field([], description="Pause frames sent, PFC's included.")
    ecn_marks: _Column = Field([], description="Packets that arrived with an ECN mark.")
    cnps: _Column = Field([], description="Congestion notification packets received.")
    retransmits: _Column = Field([], description="As the driver counts them.")


# The columns of `PortTelemetry` that show congestion, and their labels.
CONGESTION_COUNTERS = {
    "rx_pauses": "pauses received",
    "tx_pauses": "pauses sent",
    "ecn_marks": "ECN marks",
    "cnps": "CNPs received",
    "retransmits": "retransmits",
}


class Telemetry(Record):
    """Readings by which the nodes of a slow job are compared. They change no node's state."""

    gpus: GpuTelemetry = GpuTelemetry()
    ports: PortTelemetry = PortTelemetry()


class JobEvent(Record):
    """A job's start, end or refusal, as a Slurm hook saw it.

    Every field but the time is as Slurm passed it to the hook, and is treated only as data.
    """

    job: Annotated[str, Field(pattern=r"^[0-9]{1,20}$")]
    event: Literal["start", "end", "refused"]
    time: AwareDatetime
    user: Label | None = None
    name: Label | None = None
    comment: Label | None = None
    gpus: Label | None = Field(None, description="Slurm's numbers for them.")


class AgentStatus(Record):
    """What a resident agent reports about itself."""

    hold: Text | None = Field(
        None, description="Why the GPUs must pass a liveness test before the next job."
    )
    hold_pid: int | None = Field(
        None, ge=1, lt=2**31, description="A process that must be ended before that test can run."
    )
    can_benchmark: bool = True
    wants_benchmark_drain: bool = Field(
        False, description="Whether it is benchmarking between two jobs, and the next should wait."
    )
    is_switched_off: bool = Field(
        False, description="Whether the node's kill switch is set, so that it is not drained."
    )


class Report(Record):
    """What one node checked or measured at one time."""

    model_config = ConfigDict(serialize_by_alias=True)

    schema_version: Literal[1] = Field(alias="schema")
    id: UUID
    node: NodeName
    time: AwareDatetime
    machine_id: Label | None = Field(None, description="Tells two machines with one name apart.")
    boot_id: Label | None = None
    seq: StrictInt | None = Field(
        None, ge=0, lt=2**63, description="A sequence number that grows within one boot."
    )
    uptime: Sample | None = Field(None, description="Seconds since the node booted.")
    simulated: bool = False
    imported: bool = Field(
        False,
        description="Whether it was read from a log. It is then stored, and changes no state.",
    )
    backlog: bool = Field(
        False,
        description="Whether it is sent late, from a spool. It then does not show that the node "
        "is alive, and replaces nothing newer.",
    )
    inventory: Inventory | None = None
    expected: ExpectedParts | None = None
    findings: FailFast[list[Finding]] = Field([], max_length=10_000)
    measurements: FailFast[list[Measurement]] = Field([], max_length=MAX_MEASUREMENTS)
    checksums: list[Checksum] = Field([], max_length=256)
    telemetry: Telemetry | None = None
    agent: AgentStatus | None = None
    jobs: list[JobEvent] | None = Field(
        None, max_length=1000, description="Job events since the last report."
    )

    @field_validator("schema_version", mode="before")
    @classmethod
    def _refuse_boolean(cls, value: Any) -> Any:
        if isinstance(value, bool):
            raise ValueError("must be the number 1")
        return value

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Status:
        """The worst status among the findings. A verdict in the input is ignored."""
        without_findings = Status.PASS if self.measurements else Status.UNKNOWN
        return worst_status({finding.status for finding in self.findings}, without_findings)

    def to_json(self, indent: int | None = None) -> str:
        """Return the report as JSON, without its null fields."""
        return self.model_dump_json(exclude_none=True, indent=indent)
