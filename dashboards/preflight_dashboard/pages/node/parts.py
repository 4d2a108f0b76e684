"""Numbers a node's problems, and matches each to the GPU, NIC, link or NUMA domain it is about."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from preflight.model.problems import Problem
from preflight.model.report import WHOLE_NODE, GpuInfo, Inventory, NicInfo, Status
from preflight.model.units import format_count, format_size
from preflight.policy.part_tracking import GPU_MISSING, NIC_MISSING

Kind = Literal["gpu", "nic", "numa"]

PROBLEMS_PER_PAGE = 25
GPU_COUNT, NIC_COUNT = "gpu.presence", "ainic.count"

_PCI_ADDRESS = re.compile(r"\b[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]\b")
# The kind of part that a check's findings are about, by the check's id or else its area.
_KIND_BY_CHECK: dict[str, Kind] = {
    **dict.fromkeys(("gpu", "xgmi", "kernel.gpu"), "gpu"),
    **dict.fromkeys(("rdma", "ainic", "kernel.nic", "bench.fabric"), "nic"),
}


class NumberedProblem(Problem):
    """A problem with its number on the page, by which the drawing links to it."""

    number: int = 0

    @property
    def page(self) -> int:
        return (self.number - 1) // PROBLEMS_PER_PAGE + 1

    @property
    def status(self) -> Status:
        """Return the status whose colour and mark show this problem."""
        if self.severity == "blocked" or self.silence:
            return Status.FAIL
        is_unknown = self.severity == "unknown" or self.code == "unreadable"
        return Status.UNKNOWN if is_unknown else Status.WARN

    @property
    def label(self) -> str:
        """Return the word that marks this problem in the drawing."""
        if self.metric:
            return "Slow once" if self.wants_retest and self.status is Status.WARN else "Slow"
        return {Status.FAIL: "Failed", Status.WARN: "Warning"}.get(self.status, "Unknown")


@dataclass(eq=False)
class Part:
    """A GPU, NIC or NUMA domain, with the problems that are about it."""

    kind: Kind
    name: str  # as findings name it
    detail: str = ""
    address: str | None = None
    numa_node: int | None = None
    switch: str | None = None
    absence: Literal["", "Missing", "Not listed"] = ""
    problems: list[NumberedProblem] = field(default_factory=list)  # the most severe first


@dataclass(frozen=True)
class NodeParts:
    """A node's GPUs and NICs, its NUMA domains, and the XGMI links between its GPUs."""

    devices: list[Part]
    domains: dict[int | None, Part]
    links: set[frozenset[Part]]
    faulty_links: dict[frozenset[Part], NumberedProblem]


def number_problems(problems: Iterable[Problem]) -> list[NumberedProblem]:
    """Number the problems from 1."""
    return [
        NumberedProblem(**dict(problem), number=number)
        for number, problem in enumerate(problems, 1)
    ]


def find_parts(
    inventory: Inventory, lost: Inventory, problems: Sequence[NumberedProblem]
) -> NodeParts:
    """Return a node's parts, including the `lost` ones, each with its problems."""
    gpus = [_gpu_part(gpu) for gpu in inventory.gpus]
    missing = [*map(_gpu_part, lost.gpus), *map(_nic_part, lost.nics)]
    for part in missing:
        part.absence = "Missing"
    devices = [*gpus, *map(_nic_part, inventory.nics), *missing]
    domains = _numa_domains(inventory, devices)
    by_name: dict[str | None, list[Part]] = {}
    for part in (*devices, *domains.values()):
        for name in {part.name, part.address} - {None}:
            by_name.setdefault(name, []).append(part)

    faulty_links: dict[frozenset[Part], NumberedProblem] = {}
    for problem in sorted(problems, key=lambda problem: problem.status.rank):
        ends = [by_name[end][0] for end in problem.component.split(">") if end in by_name]
        if len(set(ends)) == 2 and all(end.kind == "gpu" for end in ends):
            faulty_links.setdefault(frozenset(ends), problem)
            continue
        for name in _part_names(problem):
            matches = by_name.get(name) or by_name.get(name.rpartition(":")[0])  # a NIC's port
            if not matches and (unlisted := _unlisted_part(name, problem)):
                matches = by_name[name] = [unlisted]
                devices.append(unlisted)
            for part in matches or ():
                part.problems.append(problem)
    for part in missing:
        part.problems += [problem for problem in problems if _is_about_missing_part(problem, part)]
    faulty_links |= _dead_links(gpus)
    return NodeParts(devices, domains, _xgmi_links(inventory.gpus, gpus), faulty_links)


def _gpu_part(gpu: GpuInfo) -> Part:
    detail = " ".join(filter(None, (gpu.model, gpu.partition)))
    return Part("gpu", gpu.pci, detail, gpu.pci, gpu.numa_node, gpu.pcie_switch)


def _nic_part(nic: NicInfo) -> Part:
    detail = f"{nic.rate_gbps:g} Gb/s" if nic.rate_gbps else nic.driver or ""
    return Part("nic", nic.name, detail, nic.pci, nic.numa_node, nic.pcie_switch)


def _numa_domains(inventory: Inventory, devices: Iterable[Part]) -> dict[int | None, Part]:
    ids = {
        device.numa_node
        for device in devices
        if device.numa_node is not None and device.numa_node >= 0
    }
    details = dict.fromkeys(ids, "")
    for domain in inventory.numa_nodes:
        cpus = format_count(domain.cpus, "CPU") if domain.cpus else ""
        memory = format_size(domain.memory_bytes) if domain.memory_bytes else ""
        details[domain.id] = ", ".join(filter(None, (cpus, memory)))
    return {id: Part("numa", f"numa{id}", details[id], numa_node=id) for id in sorted(details)}


def _xgmi_links(infos: Sequence[GpuInfo], gpus: Sequence[Part]) -> set[frozenset[Part]]:
    return {
        frozenset((gpus[index], gpus[peer]))
        for index, gpu in enumerate(infos)
        for peer in gpu.xgmi_peers
        if 0 <= peer < len(gpus) and peer != index
    }


def _dead_links(gpus: Sequence[Part]) -> Iterator[tuple[frozenset[Part], NumberedProblem]]:
    """Yield the dead link between two GPUs, if exactly two report one.

    A GPU does not report where a dead link leads, so any other count is ambiguous.
    """
    for check in ("xgmi.mesh", "xgmi.links"):
        ends = {
            gpu: problem
            for gpu in gpus
            for problem in gpu.problems
            if problem.check == check and problem.status is Status.FAIL
        }
        if len(ends) == 2:
            yield frozenset(ends), next(iter(ends.values()))


def _part_names(problem: NumberedProblem) -> list[str]:
    """Return the names of the parts that a problem is about."""
    if problem.component != WHOLE_NODE:
        return [problem.component]
    return _PCI_ADDRESS.findall(problem.message) if problem.check == GPU_COUNT else []


def _unlisted_part(name: str, problem: NumberedProblem) -> Part | None:
    """Return a GPU or NIC that a check names although the node's inventory does not list it."""
    kind = _KIND_BY_CHECK.get(problem.check) or _KIND_BY_CHECK.get(problem.check.partition(".")[0])
    if kind is None or (kind == "gpu" and not _PCI_ADDRESS.fullmatch(name)):
        return None
    return Part(kind, name, absence="Not listed")


def _is_about_missing_part(problem: NumberedProblem, part: Part) -> bool:
    checks = (GPU_COUNT, GPU_MISSING) if part.kind == "gpu" else (NIC_COUNT, NIC_MISSING)
    return problem.check in checks and problem not in part.problems
