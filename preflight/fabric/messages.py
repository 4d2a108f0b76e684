"""What the leader and the other nodes tell each other. None of it is ever a command to run."""

from typing import Annotated, Literal

from pydantic import Field, IPvAnyAddress, StrictInt, TypeAdapter

from preflight.model.fabric import MAX_NODES, Count, Name, Timings
from preflight.model.report import Label, NodeName, Number, Record, Text

MAX_DEVICES = 256
MAX_ADDRESSES = 16
MAX_BYTES = 2**34

Backend = Literal["rccl", "nccl", "gloo"]
Index = Annotated[StrictInt, Field(ge=0, lt=MAX_NODES)]
Port = Annotated[StrictInt, Field(ge=1, le=65535)]
Seconds = Annotated[Number, Field(gt=0, le=1e6)]


class Device(Record):
    """An RDMA port or a network interface."""

    name: Name
    slot: Name | None = Field(None, description="Its PCI address and port number.")
    is_rdma: bool = False
    is_rail: bool = False
    gbps: Number | None = None
    addresses: list[IPvAnyAddress] = Field([], max_length=MAX_ADDRESSES)
    problem: Text | None = None


class Hello(Record):
    name: NodeName
    address: IPvAnyAddress = Field(description="Its own, on the way to the leader.")
    dialled: IPvAnyAddress = Field(description="The leader's, as this node knows it.")
    port: Port = Field(description="Of its store, where its groups meet.")
    devices: list[Device] = Field(max_length=MAX_DEVICES, description="RDMA ports in PCI order.")
    gpus: Annotated[StrictInt, Field(ge=0, le=MAX_DEVICES)] = Field(description="That torch sees.")
    cpus: Count = Field(description="That its task may run on.")
    is_rocm: bool = Field(False, description="Its torch is the ROCm build.")
    has_gpus: bool = False
    gpu_model: Label | None = None
    simulated: bool = False
    problem: Text | None = None

    @property
    def backend(self) -> Backend:
        return "gloo" if not self.gpus else "rccl" if self.is_rocm else "nccl"

    @property
    def interface(self) -> Device | None:
        """The one that has its address. The loopback interface has all of 127.0.0.0/8."""
        holders = [device for device in self.devices if self.address in device.addresses]
        loopback = [d for d in self.devices if d.name == "lo" and self.address.is_loopback]
        return next(iter(holders or loopback), None)


class Candidate(Record):
    """A node that may lead, and where its mailboxes then are."""

    index: Index
    name: Name
    host: Name
    port: Port
    is_served: bool = Field(False, description="The store is there whether it leads or not.")


class Seat(Record):
    """One worker's place in a group."""

    host: IPvAnyAddress
    port: Port
    group: Name
    rank: Annotated[StrictInt, Field(ge=0)]
    ranks: Count


class Beat(Record):
    kind: Literal["beat"] = "beat"


class Release(Record):
    kind: Literal["release"] = "release"
    exit_code: Literal[0, 1, 2]


class Task(Record):
    """An order that is answered within `seconds`, whatever becomes of the workers."""

    serial: Count
    seconds: Seconds


class Prepare(Task):
    """Start a worker for each rail, or for the baseline one for each GPU, over all rails."""

    kind: Literal["prepare"] = "prepare"
    devices: dict[Name, Name]
    interface: Name | None = Field(description="The leader cannot tell its own by itself.")
    bytes: Annotated[StrictInt, Field(ge=4, le=MAX_BYTES)]
    is_baseline: bool
    heirs: list[Candidate]
    names: list[NodeName] = Field(max_length=MAX_NODES, description="Of every node, for an heir.")


class Connect(Task):
    kind: Literal["connect"] = "connect"
    seats: dict[Name, Seat]


class Measure(Task):
    kind: Literal["measure"] = "measure"
    workers: list[Name]


Order = Beat | Release | Prepare | Connect | Measure
ORDER: TypeAdapter[Order] = TypeAdapter(Annotated[Order, Field(discriminator="kind")])


class Result(Record):
    """`unfit`: the worker did not start. `fallback`: RCCL chose TCP sockets. Neither is a test."""

    state: Literal["ok", "failed", "wrong", "unfit", "fallback"]
    error: Text = ""
    seconds: Annotated[Number, Field(ge=1e-9)] | None = Field(None, description="Per all-reduce.")
    smaller: Timings = Field([], description="Bytes and seconds, of smaller all-reduces.")
    transport: Name | None = None
    free_bytes: Annotated[StrictInt, Field(ge=0)] | None = None


class Answer(Record):
    results: dict[Name, Result] = Field({}, max_length=MAX_DEVICES)
