"""Matches a node's problems to its parts, and lays out the drawing of them.

It is one narrow column, so that a phone shows it at full size. Each NUMA domain is a band. GPUs are
on the left, each beside the NICs on its PCIe switch, and XGMI links are arcs in the margin.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Literal, NamedTuple

from preflight.model.problems import Problem
from preflight.model.report import WHOLE_NODE, GpuInfo, Inventory, NicInfo, Status
from preflight.model.units import format_count, format_size

Kind = Literal["gpu", "nic", "numa"]

PROBLEMS_PER_PAGE = 25

_PCI_ADDRESS = re.compile(r"\b[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]\b")
# The kind of part that a check's findings are about, by the check's id or else its area.
_KIND_BY_CHECK: dict[str, Kind] = {
    **dict.fromkeys(("gpu", "xgmi", "kernel.gpu"), "gpu"),
    **dict.fromkeys(("rdma", "ainic", "kernel.nic", "bench.fabric"), "nic"),
}
WIDTH, PADDING, MARGIN = 350, 8, 58
BOX_HEIGHT, FAULTY_HEIGHT, HEADING_HEIGHT, COLUMN_GAP, ROW_GAP = 38, 54, 28, 14, 6
MAX_PARTS_PER_KIND = 24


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


class DrawnParts(NamedTuple):
    """A node's GPUs and NICs, its NUMA domains, and the XGMI links between its GPUs."""

    devices: list[Part]
    domains: dict[int | None, Part]
    links: set[frozenset[Part]]
    faulty_links: dict[frozenset[Part], NumberedProblem]


def number_problems(problems: Iterable[Problem]) -> list[NumberedProblem]:
    """Number the problems from 1."""
    return [NumberedProblem(**dict(problem), number=n) for n, problem in enumerate(problems, 1)]


def find_parts(
    inventory: Inventory, lost: Inventory, problems: Sequence[NumberedProblem]
) -> DrawnParts:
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
        names = _part_names(problem)
        ends = [by_name[name][0] for name in names if name in by_name]
        if len(set(ends)) == 2 and all(end.kind == "gpu" for end in ends):
            faulty_links.setdefault(frozenset(ends), problem)
            if ">" in problem.component:  # otherwise the GPUs have reported it, and are marked too
                continue
        for name in names:
            matches = by_name.get(name) or by_name.get(name.rpartition(":")[0])  # a NIC's port
            if not matches and (unlisted := _unlisted_part(name, problem)):
                matches = by_name[name] = [unlisted]
                devices.append(unlisted)
            if matches:  # a missing part comes after a neighbour that has taken its name
                matches[-1 if problem.part and problem.part.is_missing else 0].problems.append(
                    problem
                )
    return DrawnParts(devices, domains, _xgmi_links(inventory.gpus, gpus), faulty_links)


def _gpu_part(gpu: GpuInfo) -> Part:
    detail = " ".join(filter(None, (gpu.model, gpu.partition)))
    return Part("gpu", gpu.pci, detail, gpu.pci, gpu.numa_node, gpu.pcie_switch)


def _nic_part(nic: NicInfo) -> Part:
    detail = f"{nic.rate_gbps:g} Gb/s" if nic.rate_gbps else nic.driver or ""
    return Part("nic", nic.name, detail, nic.pci, nic.numa_node, nic.pcie_switch)


def _numa_domains(inventory: Inventory, devices: Iterable[Part]) -> dict[int | None, Part]:
    ids = {part.numa_node for part in devices if part.numa_node is not None and part.numa_node >= 0}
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


def _part_names(problem: NumberedProblem) -> list[str]:
    """Return the name of the part that a problem is about, or those of a link's two ends."""
    if (part := problem.part) is None:
        return [] if problem.component == WHOLE_NODE else problem.component.split(">")
    return [name for end in (part, part.peer) if end and (name := end.name or end.pci)]


def _unlisted_part(name: str, problem: NumberedProblem) -> Part | None:
    """Return a GPU or NIC that a check names although the node's inventory does not list it."""
    kind = _KIND_BY_CHECK.get(problem.check) or _KIND_BY_CHECK.get(problem.check.partition(".")[0])
    if kind is None or (kind == "gpu" and not _PCI_ADDRESS.fullmatch(name)):
        return None
    return Part(kind, name, absence="Not listed")


class Box(NamedTuple):
    """The rectangle of one part, or of one NUMA domain's band."""

    part: Part | None  # None for the band of parts whose NUMA domain is unknown
    x: int
    y: int
    width: int
    height: int

    @property
    def middle(self) -> int:
        return self.y + self.height // 2


class FaultyLink(NamedTuple):
    """The arc of a faulty XGMI link."""

    problem: NumberedProblem
    ends: list[str]
    path: str
    x: int  # of its mark
    y: int


class Drawing(NamedTuple):
    """Everything that the template needs to draw a node as SVG."""

    width: int
    height: int
    margin: int  # the width left of the boxes, where the arcs are
    bands: list[Box]
    boxes: list[Box]
    wires: str  # an SVG path, like `links`
    links: str
    faulty_links: list[FaultyLink]
    left_out: int  # how many parts did not fit


def lay_out(parts: DrawnParts) -> Drawing | None:
    """Position a node's parts and links. Return None if it has no parts."""
    devices, domains = _limit_parts(parts.devices), _limit_parts([*parts.domains.values()])
    left = MARGIN if parts.links or parts.faulty_links else PADDING
    width = (WIDTH - left - PADDING - COLUMN_GAP) // 2
    columns = left, left + width + COLUMN_GAP
    bands, boxes, top = [], dict[Part, Box](), 0
    for domain, members in _by_domain(devices, domains):
        y = top + HEADING_HEIGHT
        for row in _rows(members):
            is_faulty = any(part and (part.problems or part.absence) for part in row)
            height = FAULTY_HEIGHT if is_faulty else BOX_HEIGHT
            for part, x in zip(row, columns, strict=True):
                if part:
                    boxes[part] = Box(part, x, y, width, height)
            y += height + ROW_GAP
        bands.append(Box(domain, 0, top, WIDTH, y - top + 2))
        top = y + 2 + PADDING
    if not bands:
        return None

    def link_ends(link: frozenset[Part]) -> list[Box]:
        return sorted((boxes[end] for end in link), key=lambda box: box.y)

    height, drawn = top - PADDING, boxes.keys()
    healthy_links = (link for link in parts.links - parts.faulty_links.keys() if link <= drawn)
    return Drawing(
        width=WIDTH,
        height=height,
        margin=left,
        bands=bands,
        boxes=list(boxes.values()),
        wires="".join(_switch_wires(list(boxes.values()))),
        links="".join(sorted(_arc(link_ends(link), height)[0] for link in healthy_links)),
        faulty_links=[
            _faulty_link(problem, link_ends(link), height)
            for link, problem in parts.faulty_links.items()
            if link <= drawn
        ],
        left_out=len(parts.devices) + len(parts.domains) - len(devices) - len(domains),
    )


def _limit_parts(parts: Sequence[Part]) -> list[Part]:
    """Keep a few parts of each kind, faulty ones first: there may be hundreds of virtual NICs."""
    kept: set[Part] = set()
    for kind in {part.kind for part in parts}:
        same_kind = (part for part in parts if part.kind == kind)
        kept.update(sorted(same_kind, key=lambda part: not part.problems)[:MAX_PARTS_PER_KIND])
    return [part for part in parts if part in kept]


def _by_domain(
    devices: Sequence[Part], domains: Sequence[Part]
) -> Iterator[tuple[Part | None, list[Part]]]:
    for domain in domains:
        yield domain, [device for device in devices if device.numa_node == domain.numa_node]
    placed = {domain.numa_node for domain in domains}
    if others := [device for device in devices if device.numa_node not in placed]:
        yield None, others


def _rows(devices: Sequence[Part]) -> Iterator[tuple[Part | None, Part | None]]:
    """Yield the rows of one band: each GPU with a NIC on its PCIe switch, then the other NICs."""
    by_switch: dict[object, list[Part]] = {}
    for part in sorted(devices, key=lambda device: (device.address is None, device.address or "")):
        by_switch.setdefault(part.switch or part, []).append(part)
    lone_nics = []
    for members in by_switch.values():
        nics = [part for part in members if part.kind == "nic"]
        if gpus := [part for part in members if part.kind == "gpu"]:
            yield from zip_longest(gpus, nics)
        else:
            lone_nics += nics
    # NICs without a GPU go side by side. Next to a GPU, they would look like its partners.
    yield from zip_longest(lone_nics[::2], lone_nics[1::2])


def _switch_wires(boxes: Sequence[Box]) -> Iterator[str]:
    """Yield SVG paths that join the GPUs and NICs on one PCIe switch to a bar between them."""
    by_switch: dict[str, list[tuple[Box, str]]] = {}
    for box in boxes:
        if box.part and box.part.switch:
            by_switch.setdefault(box.part.switch, []).append((box, box.part.kind))
    for members in by_switch.values():
        gpus = [box for box, kind in members if kind == "gpu"]
        if gpus and len(gpus) < len(members):
            bar = gpus[0].x + gpus[0].width + COLUMN_GAP // 2
            middles = [box.middle for box, _ in members]
            yield f"M{bar} {min(middles)}V{max(middles)}"
            for box, kind in members:
                edge = box.x + box.width if kind == "gpu" else box.x
                yield f"M{bar} {box.middle}H{edge}"


def _arc(ends: Sequence[Box], height: int) -> tuple[str, int]:
    """Return a link's half ellipse as an SVG path, and its leftmost x. Longer links are wider."""
    upper, lower = ends
    span = lower.middle - upper.middle
    reach = round(12 + (MARGIN - 18) * span / height)
    path = f"M{upper.x} {upper.middle}A{reach} {span / 2:g} 0 0 0 {lower.x} {lower.middle}"
    return path, upper.x - reach


def _faulty_link(problem: NumberedProblem, ends: Sequence[Box], height: int) -> FaultyLink:
    path, x = _arc(ends, height)
    names = [box.part.name for box in ends if box.part]
    return FaultyLink(problem, names, path, x, sum(box.middle for box in ends) // 2)
