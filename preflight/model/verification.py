"""What each node sends to `preflight verify`, and the verdict on the job's allocation."""

from pydantic import Field

from preflight.model.base_record import Record
from preflight.model.fabric import Count, FabricVerdict
from preflight.model.problems import Problem, State
from preflight.model.report import CheckId, Checksum, Finding, Inventory, Measurement

VERIFY_CHECK = "bench.verify"  # the check id of a node that could not be tested
MAX_FINDINGS = 200  # so that even the longest fit in one message to the leader


class NodeResult(Record):
    """One run of a node's checks and benchmarks, cut down to what the verdict needs."""

    findings: list[Finding] = Field([], max_length=MAX_FINDINGS, description="Its problems.")
    not_run: dict[CheckId, str] = Field({}, description="The reason, for each such check.")
    passed: list[CheckId] = Field([], description="The benchmarks that passed on every part.")
    measurements: list[Measurement] = Field([])
    checksums: list[Checksum] = Field([])
    inventory: Inventory | None = None
    simulated: bool = False
    cpus: Count = Field(description="How many CPUs the job's task may run on.")
    gpus: int = Field(default=0, description="How many of the node's GPUs torch sees.")

    @property
    def is_shared(self) -> bool:
        """Whether the job has only some of the node's GPUs."""
        return self.inventory is not None and self.gpus < len(self.inventory.gpus)

    @property
    def is_starved(self) -> bool:
        """Whether its ranks wait for each other's CPUs, so that no speed can be trusted."""
        return self.cpus < self.gpus


class NodeVerdict(Record):
    """Whether one node is fit for the job. It is excluded if it is `blocked`."""

    name: str
    state: State
    problems: list[Problem] = Field(description="The worst first.")
    not_run: dict[str, str] = Field(description="The reason, for each check that needs root.")


class Verification(Record):
    """Whether an allocation is fit for its job, and if not, which nodes to leave out."""

    fit: bool = Field(description="Nothing is blocked, and some benchmark passed.")
    exclude: str = Field(description="A host list of the blocked nodes, for `--exclude`.")
    unknown: str = Field(description="A host list of the nodes on which a test gave no result.")
    nodes: list[NodeVerdict]
    problems: list[Problem] = Field(description="Those that no list of nodes would avoid.")
    notes: list[str]
    fabric: FabricVerdict
    simulated: bool

    @property
    def has_fault(self) -> bool:
        """Whether a job would crash or crawl here, as opposed to nothing having been measured."""
        return bool(self.exclude) or any(p.severity == "blocked" for p in self.problems)
