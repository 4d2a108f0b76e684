"""The messages between the leader and the other nodes. None of them carries a command to run."""

from typing import Annotated, Literal

from pydantic import Field, IPvAnyAddress, StrictInt, TypeAdapter

from preflight.model.base_record import Label, NodeName, Number, Record, Text
from preflight.model.fabric import MAX_NODES, Count, Name, Timings
from preflight.model.verification import NodeResult

MAX_DEVICES = 256
MAX_ADDRESSES = 16
MAX_BYTES = 2**34

Backend = Literal["rccl", "nccl", "gloo"]
Collective = Literal["allreduce", "alltoall"]
ExitCode = Literal[0, 1, 2]
NodeRank = Annotated[StrictInt, Field(ge=0, lt=MAX_NODES)]
Bytes = Annotated[StrictInt, Field(ge=4, le=MAX_BYTES)]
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
    """A node's first message to the leader, which describes the node."""

    name: NodeName
    address: IPvAnyAddress = Field(description="This node's address on the route to the leader.")
    leader_address: IPvAnyAddress = Field(description="The address at which it reached the leader.")
    port: Port = Field(description="The port of its store, where its groups rendezvous.")
    devices: list[Device] = Field(max_length=MAX_DEVICES, description="RDMA ports in PCI order.")
    gpus: Annotated[StrictInt, Field(ge=0, le=MAX_DEVICES)] = Field(description="Seen by torch.")
    cpus: Count = Field(description="How many CPUs its task may run on.")
    is_rocm: bool = Field(False, description="Its torch is the ROCm build.")
    has_gpus: bool = Field(False, description="It has GPUs, whether or not torch sees them.")
    gpu_model: Label | None = None
    simulated: bool = False
    problem: Text | None = None

    @property
    def backend(self) -> Backend:
        """The collective library that this node would use."""
        if not self.gpus:
            return "gloo"
        return "rccl" if self.is_rocm else "nccl"

    @property
    def interface(self) -> Device | None:
        """The interface that has this node's address. `lo` has all of 127.0.0.0/8."""
        holders = [device for device in self.devices if self.address in device.addresses]
        loopback = [
            device for device in self.devices if device.name == "lo" and self.address.is_loopback
        ]
        return next(iter(holders or loopback), None)


class Candidate(Record):
    """A node that may lead, and the address of its store if it does."""

    node_rank: NodeRank
    name: Name
    host: Name
    port: Port
    has_store: bool = Field(False, description="The store exists whether or not it leads.")


class Rendezvous(Record):
    """The store at which one worker joins a process group, its rank, and what the group times."""

    host: IPvAnyAddress
    port: Port
    group: Name
    rank: Annotated[StrictInt, Field(ge=0)]
    world_size: Count
    collective: Collective
    bytes: Bytes


class Heartbeat(Record):
    """Shows that the sender is alive."""

    kind: Literal["heartbeat"] = "heartbeat"


class Finish(Record):
    """Ends the run, and gives every node its exit code."""

    kind: Literal["finish"] = "finish"
    exit_code: ExitCode
    summary: Text = Field(default="", description="The verdict or the error, in one line.")


class Task(Record):
    """Work that a node answers within `seconds`, whatever happens to its workers."""

    serial: Count
    seconds: Seconds


class Prepare(Task):
    """Start a worker for each rail, or for the baseline a worker for each GPU on all rails."""

    kind: Literal["prepare"] = "prepare"
    devices: dict[Name, Name] = Field(description="This node's device on each rail.")
    interface: Name | None = Field(description="The one on which the other nodes reach it.")
    bytes: Bytes
    is_baseline: bool
    successors: list[Candidate]
    names: list[NodeName] = Field(max_length=MAX_NODES, description="All nodes, for a successor.")


class Connect(Task):
    """Have workers join their process groups."""

    kind: Literal["connect"] = "connect"
    rendezvous: dict[Name, Rendezvous] = Field(description="By worker.")


class Measure(Task):
    """Have these workers time their groups' collectives, and then leave the groups."""

    kind: Literal["measure"] = "measure"
    workers: list[Name]


class SelfTest(Task):
    """Start the node's checks and benchmarks, or go on waiting for them."""

    kind: Literal["self-test"] = "self-test"
    run: Count


LeaderMessage = Heartbeat | Finish | Prepare | Connect | Measure | SelfTest
LEADER_MESSAGE: TypeAdapter[LeaderMessage] = TypeAdapter(
    Annotated[LeaderMessage, Field(discriminator="kind")]
)


class WorkerResult(Record):
    """How one worker's task went.

    `unfit` means that the worker did not start, and `fallback` that RCCL chose TCP sockets instead
    of RDMA. Neither counts as a test of the link.
    """

    state: Literal["ok", "failed", "wrong", "unfit", "fallback"]
    error: Text = ""
    seconds: Annotated[Number, Field(ge=1e-9)] | None = Field(None, description="Per operation.")
    smaller: Timings = Field([], description="Bytes and seconds of the smaller sizes.")
    transport: Name | None = None
    free_bytes: Annotated[StrictInt, Field(ge=0)] | None = None


class TaskReply(Record):
    """A node's reply to a task, with a result for each worker, or that of its own tests."""

    results: dict[Name, WorkerResult] = Field({}, max_length=MAX_DEVICES)
    self_test: NodeResult | None = Field(None, description="Null until it has finished.")
