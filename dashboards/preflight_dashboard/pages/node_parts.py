"""A node's parts, and which of its problems is about which."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from preflight.model.report import WHOLE_NODE, GpuInfo, Inventory, NicInfo, Status
from preflight.model.units import counted, size
from preflight.policy.part_tracking import GPU_MISSING, NIC_MISSING
from preflight_dashboard.pages.node_problems import ShownProblem

Kind = Literal["gpu", "nic", "numa"]

GPU_COUNT, NIC_COUNT = "gpu.presence", "ainic.count"

_ADDRESS = re.compile(r"\b[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]\b")
# What a check's component is, by the check's id or else its area.
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("gpu", "xgmi", "kernel.gpu"), "gpu"),
    **dict.fromkeys(("rdma", "ainic", "kernel.nic", "bench.fabric"), "nic"),
}


@dataclass(eq=False)
class Part:
    kind: Kind
    name: str  # as findings name it
    detail: str = ""
    address: str | None = None
    numa_node: int | None = None
    switch: str | None = None
    absence: Literal["", "Missing", "Not listed"] = ""
    problems: list[ShownProblem] = field(default_factory=list)  # the gravest first


@dataclass(frozen=True)
class Parts:
    devices: list[Part]
    domains: dict[int | None, Part]
    links: set[frozenset[Part]]
    faulty_links: dict[frozenset[Part], ShownProblem]


def parts_of(inventory: Inventory, lost: Inventory, problems: Sequence[ShownProblem]) -> Parts:
    gpus = [_gpu(each) for each in inventory.gpus]
    missing = [*map(_gpu, lost.gpus), *map(_nic, lost.nics)]
    for part in missing:
        part.absence = "Missing"
    devices = [*gpus, *map(_nic, inventory.nics), *missing]
    domains = _domains(inventory, devices)
    by_name: dict[str | None, list[Part]] = {}
    for part in (*devices, *domains.values()):
        for name in {part.name, part.address} - {None}:
            by_name.setdefault(name, []).append(part)

    faulty_links: dict[frozenset[Part], ShownProblem] = {}
    for problem in sorted(problems, key=lambda each: each.status.rank):
        ends = [by_name[end][0] for end in problem.component.split(">") if end in by_name]
        if len(set(ends)) == 2 and all(end.kind == "gpu" for end in ends):
            faulty_links.setdefault(frozenset(ends), problem)
            continue
        for name in _names_in(problem):
            named = by_name.get(name) or by_name.get(name.rpartition(":")[0])  # a NIC's port
            if not named and (stranger := _stranger(name, problem)):
                named = by_name[name] = [stranger]
                devices.append(stranger)
            for part in named or ():
                part.problems.append(problem)
    for part in missing:
        part.problems += [each for each in problems if _counts(each, part)]
    faulty_links |= _links_down(gpus)
    return Parts(devices, domains, _links(inventory.gpus, gpus), faulty_links)


def _gpu(gpu: GpuInfo) -> Part:
    detail = " ".join(filter(None, (gpu.model, gpu.partition)))
    return Part("gpu", gpu.pci, detail, gpu.pci, gpu.numa_node, gpu.pcie_switch)


def _nic(nic: NicInfo) -> Part:
    detail = f"{nic.rate_gbps:g} Gb/s" if nic.rate_gbps else nic.driver or ""
    return Part("nic", nic.name, detail, nic.pci, nic.numa_node, nic.pcie_switch)


def _domains(inventory: Inventory, devices: Iterable[Part]) -> dict[int | None, Part]:
    ids = {d.numa_node for d in devices if d.numa_node is not None and d.numa_node >= 0}
    details = dict.fromkeys(ids, "")
    for each in inventory.numa_nodes:
        has = each.cpus and counted(each.cpus, "CPU"), each.memory_bytes and size(each.memory_bytes)
        details[each.id] = ", ".join(said for said in has if said)
    return {id: Part("numa", f"numa{id}", details[id], numa_node=id) for id in sorted(details)}


def _links(told: Sequence[GpuInfo], gpus: Sequence[Part]) -> set[frozenset[Part]]:
    return {
        frozenset((gpus[place], gpus[peer]))
        for place, gpu in enumerate(told)
        for peer in gpu.xgmi_peers
        if 0 <= peer < len(gpus) and peer != place
    }


def _links_down(gpus: Sequence[Part]) -> Iterator[tuple[frozenset[Part], ShownProblem]]:
    """A GPU does not say where a dead link leads. If just two have one, it is between them."""
    for check in ("xgmi.mesh", "xgmi.links"):
        ends = {
            gpu: problem
            for gpu in gpus
            for problem in gpu.problems
            if problem.check == check and problem.status is Status.FAIL
        }
        if len(ends) == 2:
            yield frozenset(ends), next(iter(ends.values()))


def _names_in(problem: ShownProblem) -> list[str]:
    if problem.component != WHOLE_NODE:
        return [problem.component]
    return _ADDRESS.findall(problem.message) if problem.check == GPU_COUNT else []


def _stranger(name: str, problem: ShownProblem) -> Part | None:
    """A GPU or NIC that a check speaks of, though the node does not list it."""
    kind = _KINDS.get(problem.check) or _KINDS.get(problem.check.partition(".")[0])
    if kind is None or (kind == "gpu" and not _ADDRESS.fullmatch(name)):
        return None
    return Part(kind, name, absence="Not listed")


def _counts(problem: ShownProblem, part: Part) -> bool:
    checks = (GPU_COUNT, GPU_MISSING) if part.kind == "gpu" else (NIC_COUNT, NIC_MISSING)
    return problem.check in checks and problem not in part.problems
