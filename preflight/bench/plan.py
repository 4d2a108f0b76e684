"""Plans a node's benchmarks: which ones run, on which parts, and how long they should take."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from preflight.bench.other_processes import running_holders
from preflight.bench.outcome import RUN_CHECKS, skipped, unknown
from preflight.checks.facts import Facts
from preflight.checks.gpu.readings import Gpu
from preflight.checks.gpu.vendors import get_vendors
from preflight.checks.part_selection import need_full_bus_scan
from preflight.checks.rdma.probe import Port
from preflight.machine.missing_readings import GapError, known, need
from preflight.model.benchmarks import (
    BENCHMARKS,
    QUICK,
    SUSTAINED,
    BenchmarkSpec,
    Level,
    bus_factor,
)
from preflight.model.remedy import Remedy
from preflight.model.report import WHOLE_NODE, Finding
from preflight.model.units import GIB

CPU_RANKS = ("cpu0", "cpu1")
SWEEP_MIN_BYTES, SWEEP_FACTOR = 1024, 4
MAX_APU_BYTES = 16 * GIB  # its memory is the host's, and taking most of that wakes the OOM killer
MAX_CHECKSUMS = 256  # in one report
SECONDS_PER_DAY = 86400
SECONDS_PER_SEED = 0.8  # to make its matrices, and to hash their products


@dataclass(frozen=True)
class BenchRequest:
    """Which benchmarks the caller wants, and at which level."""

    level: Level = QUICK
    only: Collection[str] = ()  # benchmark names; if empty, the default ones run
    allocated_only: bool = False  # only the GPUs that torch sees, as in a job that shares its node
    is_retest: bool = False  # it must repeat whatever may have failed, at any level

    def wants_in_full(self, spec: BenchmarkSpec) -> bool:
        """Return whether a benchmark runs even if it is long, and with all of its seeds."""
        return self.is_retest or self.level.name == SUSTAINED.name or spec.name in self.only


@dataclass(frozen=True)
class Step:
    """One benchmark as planned for this node. The worker gets these fields."""

    name: str
    parts: Sequence[str]
    size: int = 0
    warm_ups: int = 0
    samples: int = 0
    sample_seconds: float = 0
    seconds: float = 0  # the planned duration of the whole step
    detail: Mapping[str, Any] = field(default_factory=dict)  # what only some benchmarks need

    @property
    def spec(self) -> BenchmarkSpec:
        return BENCHMARKS[self.name]

    @property
    def check(self) -> str:
        return self.spec.check

    @property
    def result_noun(self) -> str:
        """What messages call the results of a collective."""
        return "sums" if "reduce" in (self.spec.function or "") else "values"


@dataclass(frozen=True)
class Plan:
    """The benchmarks that will run on this node, in order."""

    level: Level
    gpus: Sequence[Gpu]
    steps: Sequence[Step]
    left_out: Sequence[Finding]  # what will not run, and why
    other_gpus: Sequence[Gpu] = ()  # those of the node that are not allocated to this job


def make_plan(facts: Facts, request: BenchRequest, allocated: Collection[str] = ()) -> Plan:
    """Return a step for each benchmark that can run here, and a finding for each that cannot.

    If `allocated` gives the addresses of some GPUs, the others are left alone.
    """
    try:
        devices = need(facts.gpus).devices
        need_full_bus_scan(facts)
    except GapError as error:
        return plan_nothing(request, f"cannot tell which GPUs this node has: {error}", RUN_CHECKS)
    gpus = [gpu for gpu in devices if gpu.address in allocated] or devices
    others = [gpu for gpu in devices if gpu not in gpus]
    steps, left_out = [], []
    for spec in _requested(request):
        reason = _why_left_out(spec, facts, request, gpus, others)
        step = reason or _plan_step(spec, facts, request, gpus)
        if isinstance(step, str):
            left_out.append(skipped(spec.check, step))
        else:
            steps.append(step)
            left_out += [skipped(spec.check, "not this job's GPU", gpu.address) for gpu in others]
    return Plan(request.level, gpus, steps, left_out, others)


def plan_nothing(request: BenchRequest, message: str, remedy: Remedy) -> Plan:
    """Return a plan in which every requested benchmark is `unknown`."""
    findings = [unknown(spec.check, message, remedy) for spec in _requested(request)]
    return Plan(request.level, [], [], findings)


def rank_parts(gpus: Sequence[Gpu]) -> list[str]:
    """Return the part that each rank stands for: a GPU's address, or a CPU rank's name."""
    return [gpu.address for gpu in gpus] or list(CPU_RANKS)


def unpartitioned_model(gpus: Sequence[Gpu]) -> str | None:
    """Return the model if the GPUs share one and are unpartitioned, as published floors need."""
    models = {gpu.model for gpu in gpus}
    are_unpartitioned = all(known(gpu.compute_partition) in ("SPX", None) for gpu in gpus)
    return models.pop() if are_unpartitioned and len(models) == 1 else None


def torch_indices(facts: Facts, visible: Sequence[str | None]) -> dict[str, int]:
    """Return torch's device index for each GPU that it sees, by PCI address.

    `visible` has the address of each of torch's devices, or None where it cannot tell.
    """
    gpus = facts.known_gpus
    order = get_vendors(gpus)[0].runtime_order(need(facts.gpus)) if gpus else []
    if None in visible and len(visible) == len(order):
        visible = order  # without addresses, assume that torch uses the GPU runtime's order
    # The partitions of a GPU share its address; the first stands for the GPU.
    return {gpu.address: visible.index(gpu.address) for gpu in gpus if gpu.address in visible}


def group_by_numa_node(ports: list[Port]) -> list[list[Port]]:
    """Group the ports by NUMA node, or put them all in one group if any port's is unknown.

    The ports of a group are measured in turn, since they may share a PCIe link or host memory.
    Different groups share neither, so they are measured at the same time.
    """
    groups = defaultdict(list)
    for port in ports:
        groups[known(port.nic.numa_node)].append(port)
    return [ports] if groups.keys() & {None, -1} else list(groups.values())


def sweep_sizes(largest: int) -> list[int]:
    """Return the message sizes of a sweep in bytes, largest first."""
    sizes = [largest]
    while sizes[-1] // SWEEP_FACTOR >= SWEEP_MIN_BYTES:
        sizes.append(sizes[-1] // SWEEP_FACTOR)
    return sizes


def _requested(request: BenchRequest) -> list[BenchmarkSpec]:
    defaults = [spec.name for spec in BENCHMARKS.values() if spec.by_default != "never"]
    return [spec for spec in BENCHMARKS.values() if spec.name in (request.only or defaults)]


def _why_left_out(
    spec: BenchmarkSpec, facts: Facts, request: BenchRequest, gpus: list[Gpu], others: list[Gpu]
) -> str | None:
    if not (gpus or spec.by_default == "always" or (spec.cpu_size and spec.name in request.only)):
        return "no GPU found"
    if spec.is_long and not request.wants_in_full(spec):
        return "it runs at the sustained level, in a retest, or by name"
    if spec.needs_whole_node and others:
        return "it would compete with this node's other jobs"
    if spec.name == "memtest" and running_holders(facts, gpus):
        return "it would take the memory of a GPU that is in use"
    return None


def _plan_step(
    spec: BenchmarkSpec, facts: Facts, request: BenchRequest, gpus: list[Gpu]
) -> Step | str:
    """Return the step, or the reason why it has nothing to measure."""
    level = request.level
    name, sample_seconds = spec.name, level.sample_seconds[spec.name]
    if spec.parts == "rail":
        groups = group_by_numa_node([port for port in facts.known_ports if port.active])
        seconds = max(map(len, groups), default=0) * (sample_seconds + spec.setup_seconds)
        return Step(name, [], sample_seconds=sample_seconds, seconds=seconds)
    ranks = rank_parts(gpus)
    size = (level.gpu_sizes if gpus else level.cpu_sizes)[name]
    if any(gpu.spec.is_apu for gpu in gpus):
        size = min(size, MAX_APU_BYTES)
    warm_ups = level.warm_ups if spec.metrics else 0
    step = Step(name, ranks, size, warm_ups, level.samples, sample_seconds)
    series = 1.0  # how many full-length series of samples run one after another
    setup_seconds = spec.setup_seconds
    match spec.parts:
        case "gpu" if spec.computations:
            seeds = _choose_seeds(spec, facts, request)
            setup_seconds += SECONDS_PER_SEED * (len(seeds) - 1)
            step = replace(step, detail={"computations": spec.computations, "seeds": seeds})
        case "gpu":
            step = replace(step, detail={"numa_nodes": [_numa_node(gpu) for gpu in gpus]})
        case "collective":
            if len(ranks) == 1:
                return "a collective needs two GPUs, and there is only one"
            sizes = _plan_sweep(step, len(ranks))
            series = sum(seconds for _, seconds in sizes) / sample_seconds
            detail = {"sizes": sizes, "bus_factor": bus_factor(name, len(ranks))}
            step = replace(step, parts=[WHOLE_NODE], detail=detail)
        case "xgmi_link":
            if not (links := _xgmi_links(facts, ranks)):
                return "no GPU is known to have an XGMI link"
            step = replace(step, parts=links)
        case "numa_node":
            step = _plan_numa_nodes(step, facts)
    series *= max(len(spec.metrics), 1)
    if spec.one_at_a_time:
        series *= len(step.parts)
    timed_seconds = series * (warm_ups + step.samples) * sample_seconds
    return replace(step, seconds=setup_seconds + timed_seconds)


def _choose_seeds(spec: BenchmarkSpec, facts: Facts, request: BenchRequest) -> list[int]:
    """Return the first seed and that of the day in UTC, or all of them for a full run.

    With the first, any two runs can be compared. The others come round again, so that nodes that
    ran on different days become peers, and a retest can repeat whichever one failed.
    """
    gpus = len(rank_parts(need(facts.gpus).devices))
    per_seed = gpus * sum(len(other.computations) for other in BENCHMARKS.values())
    others = range(2, min(spec.seeds, MAX_CHECKSUMS // per_seed) + 1)
    if request.wants_in_full(spec) or not others:
        return [1, *others]
    return [1, others[int(facts.time.timestamp()) // SECONDS_PER_DAY % len(others)]]


def _numa_node(gpu: Gpu) -> int | None:
    number = known(gpu.numa_node)
    return number if number is not None and number >= 0 else None


def _plan_sweep(step: Step, ranks: int) -> list[tuple[int, float]]:
    """Return each size with its seconds per sample. Smaller sizes get a tenth of the time.

    The largest comes first, so that a sweep that is cut short still has the size that is compared.
    """
    multiple = 4 * (1 if step.name == "allreduce" else ranks)  # float32, in equal chunks
    return [
        (size // multiple * multiple, step.sample_seconds / (1 if size == step.size else 10))
        for size in sweep_sizes(step.size)
    ]


def _xgmi_links(facts: Facts, addresses: Sequence[str]) -> list[str]:
    health = known(facts.gpu_health)
    peers = health.xgmi_peers if health else {}
    return [
        f"{source}>{target}"
        for source in addresses
        for target in addresses
        if target in (known(peers.get(source, frozenset())) or ())
    ]


def _plan_numa_nodes(step: Step, facts: Facts) -> Step:
    """Give the step a part for each NUMA node with CPUs and memory, and a size that fits them."""
    numa = known(facts.numa)
    memory = {
        node.id: size
        for node in (numa and known(numa.nodes)) or []
        if known(node.cpus) and (size := known(node.memory_bytes))
    }
    # The two buffers may take an eighth of the smallest node. If that is unknown, keep them small.
    size = step.size if memory else step.size // 4
    while memory and size > min(memory.values()) / 16:
        size //= 2
    parts = [f"numa{number}" for number in memory or [0]]  # without NUMA, there is one
    return replace(step, parts=parts, size=size, detail={"numa_nodes": [*memory] or [None]})
