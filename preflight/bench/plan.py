"""Which benchmarks run on this node, on which parts, and how long that should take."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from preflight.bench.outcome import skipped, unknown
from preflight.bench.worker.sizes import sizes_down_from
from preflight.checks.facts import Facts
from preflight.checks.gpu.readings import Gpu
from preflight.checks.gpu.vendors import vendors_of
from preflight.checks.rdma.probe import Port
from preflight.machine.readings import Gap, known, need
from preflight.model.benchmarks import BENCHMARKS, QUICK, BenchmarkSpec, Level, bus_factor
from preflight.model.report import WHOLE_NODE, Finding

CPU_RANKS = ("cpu0", "cpu1")
# An estimate for importing torch, opening the GPUs, and checking the node before and after.
START_SECONDS = 10


@dataclass(frozen=True)
class Request:
    level: Level = QUICK
    only: Collection[str] = ()  # if empty, those that run by default


@dataclass(frozen=True)
class Step:
    """One benchmark as planned for this node. The worker gets these fields."""

    name: str
    parts: Sequence[str]
    size: int = 0
    warm_ups: int = 0
    samples: int = 0
    sample_seconds: float = 0
    seconds: float = 0  # planned, in all
    detail: Mapping[str, Any] = field(default_factory=dict)

    @property
    def spec(self) -> BenchmarkSpec:
        return BENCHMARKS[self.name]

    @property
    def check(self) -> str:
        return self.spec.check

    @property
    def results(self) -> str:
        """What a collective's results are called."""
        return "sums" if "reduce" in self.name else "values"


@dataclass(frozen=True)
class Plan:
    level: Level
    gpus: Sequence[Gpu]
    steps: Sequence[Step]
    left_out: Sequence[Finding]  # what will not run, and why

    @property
    def seconds(self) -> float:
        return START_SECONDS + sum(step.seconds for step in self.steps)


def make_plan(facts: Facts, request: Request) -> Plan:
    """Returns a step for each benchmark that can run here, and a finding for each that cannot."""
    level = request.level
    specs = [
        spec
        for spec in BENCHMARKS.values()
        if (spec.name in request.only if request.only else spec.by_default != "never")
    ]
    gap = facts.gpus if isinstance(facts.gpus, Gap) else facts.bus.gap
    if isinstance(gap, Gap) and (gap is facts.gpus or gap.kind != "absent"):
        why = f"cannot tell which GPUs there are: {gap}"
        return Plan(level, [], [], [unknown(s.check, why, "Run `preflight check`.") for s in specs])
    gpus = need(facts.gpus).devices
    steps, left_out = [], []
    for spec in specs:
        runs_on_cpus = spec.by_default == "always" or (spec.cpu_size and spec.name in request.only)
        step = _step(spec, facts, level) if gpus or runs_on_cpus else "no GPU found"
        if isinstance(step, str):
            left_out.append(skipped(spec.check, step))
        else:
            steps.append(step)
    return Plan(level, gpus, steps, left_out)


def ranks_of(gpus: Sequence[Gpu]) -> list[str]:
    return [gpu.address for gpu in gpus] or list(CPU_RANKS)


def whole_model(gpus: Sequence[Gpu]) -> str | None:
    """Their model, if they have one and none is partitioned. Floors are for such nodes only."""
    models = {gpu.model for gpu in gpus}
    are_whole = all(known(gpu.compute_partition) in ("SPX", None) for gpu in gpus)
    return models.pop() if are_whole and len(models) == 1 else None


def driver_order(facts: Facts) -> list[str]:
    """Returns each device's address in the GPU runtime's order, or nothing if that is unknown."""
    gpus = need(facts.gpus)
    return vendors_of(gpus.devices)[0].runtime_order(gpus) if gpus.devices else []


def choose_gpus(wanted: list[str], visible: list[str | None], driver_order: list[str]) -> list[int]:
    """Returns torch's index for each of the wanted GPUs that it can see."""
    if None in visible and len(visible) == len(driver_order):
        visible = [*driver_order]  # with no address to go by, it counts as the driver does
    # The partitions of a GPU share its address; the first stands for the GPU.
    return [visible.index(address) for address in wanted if address in visible]


def queues_of(ports: Iterable[Port]) -> list[list[Port]]:
    """Rails of one queue take turns, since they may share a PCIe link or host memory.

    Those of different NUMA nodes share neither, so the queues run side by side.
    """
    queues = defaultdict(list)
    for port in (ports := list(ports)):
        queues[known(port.nic.numa_node)].append(port)
    return [ports] if queues.keys() & {None, -1} else list(queues.values())


def _step(spec: BenchmarkSpec, facts: Facts, level: Level) -> Step | str:
    """Returns the step, or the reason why it has nothing to measure."""
    name, sample_seconds = spec.name, level.sample_seconds[spec.name]
    if spec.parts == "rail":
        rdma = known(facts.rdma)
        queues = queues_of(port for port in (rdma.ports if rdma else []) if port.active)
        seconds = max(map(len, queues), default=0) * (sample_seconds + spec.setup_seconds)
        return Step(name, [], sample_seconds=sample_seconds, seconds=seconds)
    gpus = need(facts.gpus).devices
    ranks, size = ranks_of(gpus), (level.on_gpus if gpus else level.on_cpus)[name]
    warm_ups = level.warm_ups if spec.metrics else 0
    step = Step(name, ranks, size, warm_ups, level.samples, sample_seconds)
    turns = 1.0  # how many series of samples run one after another
    match spec.parts:
        case "gpu":
            nodes = [n if (n := known(gpu.numa_node)) is None or n >= 0 else None for gpu in gpus]
            step = replace(step, detail={"numa_nodes": nodes})
        case "collective":
            if len(ranks) == 1:
                return "a collective needs two GPUs, and this node has one"
            sizes = _sweep(step, len(ranks))
            turns = sum(seconds for _, seconds in sizes) / sample_seconds
            detail = {"sizes": sizes, "bus_factor": bus_factor(name, len(ranks))}
            step = replace(step, parts=[WHOLE_NODE], detail=detail)
        case "xgmi_link":
            if not (links := _xgmi_links(facts, ranks)):
                return "no GPU is known to have an XGMI link"
            step = replace(step, parts=links)
        case "numa_node":
            step = _on_each_numa_node(step, facts)
    turns *= max(len(spec.metrics), 1) * (len(step.parts) if spec.one_at_a_time else 1)
    timed = turns * (warm_ups + step.samples) * sample_seconds
    return replace(step, seconds=spec.setup_seconds + timed)


def _sweep(step: Step, ranks: int) -> list[tuple[int, float]]:
    """Returns each size with its seconds per sample. Smaller sizes get a tenth of the time.

    The largest comes first, so that a sweep that is cut short still has the size that is compared.
    """
    whole = 4 * (1 if step.name == "allreduce" else ranks)  # float32, in equal chunks
    return [
        (size // whole * whole, step.sample_seconds / (1 if size == step.size else 10))
        for size in sizes_down_from(step.size)
    ]


def _xgmi_links(facts: Facts, addresses: Sequence[str]) -> list[str]:
    health = known(facts.gpu_health)
    peers = health.xgmi_peers if health else {}
    return [
        f"{start}>{end}"
        for start in addresses
        for end in addresses
        if end in (known(peers.get(start, frozenset())) or ())
    ]


def _on_each_numa_node(step: Step, facts: Facts) -> Step:
    """Nodes without CPUs or without memory are left out. A kernel without NUMA has one."""
    numa = known(facts.numa)
    memory = {
        node.id: size
        for node in (numa and known(numa.nodes)) or []
        if known(node.cpus) and (size := known(node.memory_bytes))
    }
    size = step.size if memory else step.size // 4
    while memory and size > min(memory.values()) / 16:
        size //= 2
    parts = [f"numa{number}" for number in memory or [0]]
    return replace(step, parts=parts, size=size, detail={"numa_nodes": [*memory] or [None]})
