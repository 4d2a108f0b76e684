"""Lays out the drawing of a node's parts.

It is one narrow column, so that a phone shows it at full size. Each NUMA domain is a band. GPUs are
on the left, each beside the NICs on its PCIe switch, and XGMI links are arcs in the margin.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from preflight_dashboard.pages.node.parts import NodeParts, NumberedProblem, Part

WIDTH, PADDING, MARGIN = 350, 8, 58
BOX_HEIGHT, FAULTY_HEIGHT, HEADING_HEIGHT, COLUMN_GAP, ROW_GAP = 38, 54, 28, 14, 6
MAX_PARTS_PER_KIND = 24

Row = tuple[Part | None, Part | None]


@dataclass(frozen=True)
class Box:
    """The rectangle of one part, or of one NUMA domain's band."""

    part: Part | None  # None for the band of parts whose NUMA domain is unknown
    x: int
    y: int
    width: int
    height: int

    @property
    def middle(self) -> int:
        return self.y + self.height // 2


@dataclass(frozen=True)
class FaultyLink:
    """The arc of a faulty XGMI link."""

    problem: NumberedProblem
    ends: list[str]
    path: str
    x: int  # of its mark
    y: int


@dataclass(frozen=True)
class Drawing:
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


def lay_out(parts: NodeParts) -> Drawing | None:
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
            boxes |= {
                part: Box(part, x, y, width, height)
                for part, x in zip(row, columns, strict=True)
                if part
            }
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


def _rows(devices: Sequence[Part]) -> Iterator[Row]:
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
