"""Where each part goes in the drawing.

It is one narrow column, so that a phone shows it at full size: a band for each NUMA domain, GPUs
on the left, each beside the NICs of its PCIe switch, and XGMI links as arcs in the margin.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from preflight_dashboard.pages.node_parts import Part, Parts
from preflight_dashboard.pages.node_problems import ShownProblem

WIDTH, PADDING, MARGIN = 350, 8, 58
BOX_HEIGHT, FAULTY_HEIGHT, HEADING, COLUMN_GAP, ROW_GAP = 38, 54, 28, 14, 6
MOST_OF_A_KIND = 24

Row = tuple[Part | None, Part | None]


@dataclass(frozen=True)
class Box:
    part: Part | None  # None for the band of parts whose domain is unknown
    x: int
    y: int
    width: int
    height: int

    @property
    def middle(self) -> int:
        return self.y + self.height // 2


@dataclass(frozen=True)
class FaultyLink:
    problem: ShownProblem
    ends: list[str]
    path: str
    x: int  # of its mark
    y: int


@dataclass(frozen=True)
class Drawing:
    width: int
    height: int
    margin: int  # where the arcs are
    bands: list[Box]
    boxes: list[Box]
    wires: str  # a path, like `links`
    links: str
    faulty_links: list[FaultyLink]
    left_out: int


def draw(parts: Parts) -> Drawing | None:
    devices, domains = _within_limits(parts.devices), _within_limits([*parts.domains.values()])
    left = MARGIN if parts.links or parts.faulty_links else PADDING
    width = (WIDTH - left - PADDING - COLUMN_GAP) // 2
    columns = left, left + width + COLUMN_GAP
    bands, boxes, top = [], dict[Part, Box](), 0
    for domain, members in _by_domain(devices, domains):
        y = top + HEADING
        for row in _rows(members):
            is_faulty = any(part and (part.problems or part.absence) for part in row)
            height = FAULTY_HEIGHT if is_faulty else BOX_HEIGHT
            boxes |= {
                p: Box(p, x, y, width, height) for p, x in zip(row, columns, strict=True) if p
            }
            y += height + ROW_GAP
        bands.append(Box(domain, 0, top, WIDTH, y - top + 2))
        top = y + 2 + PADDING
    if not bands:
        return None

    def ends_of(link: frozenset[Part]) -> list[Box]:
        return sorted((boxes[end] for end in link), key=lambda box: box.y)

    height, drawn = top - PADDING, boxes.keys()
    sound = (link for link in parts.links - parts.faulty_links.keys() if link <= drawn)
    return Drawing(
        width=WIDTH,
        height=height,
        margin=left,
        bands=bands,
        boxes=list(boxes.values()),
        wires="".join(_wires(list(boxes.values()))),
        links="".join(sorted(_arc(ends_of(link), height)[0] for link in sound)),
        faulty_links=[
            _faulty_link(problem, ends_of(link), height)
            for link, problem in parts.faulty_links.items()
            if link <= drawn
        ],
        left_out=len(parts.devices) + len(parts.domains) - len(devices) - len(domains),
    )


def _within_limits(parts: Sequence[Part]) -> list[Part]:
    """A node may have hundreds of virtual NICs. The faulty ones are the last to be left out."""
    kept: set[Part] = set()
    for kind in {part.kind for part in parts}:
        alike = (part for part in parts if part.kind == kind)
        kept.update(sorted(alike, key=lambda part: not part.problems)[:MOST_OF_A_KIND])
    return [part for part in parts if part in kept]


def _by_domain(
    devices: Sequence[Part], domains: Sequence[Part]
) -> Iterator[tuple[Part | None, list[Part]]]:
    for domain in domains:
        yield domain, [each for each in devices if each.numa_node == domain.numa_node]
    placed = {domain.numa_node for domain in domains}
    if others := [each for each in devices if each.numa_node not in placed]:
        yield None, others


def _rows(devices: Sequence[Part]) -> Iterator[Row]:
    by_switch: dict[object, list[Part]] = {}
    for part in sorted(devices, key=lambda each: (each.address is None, each.address or "")):
        by_switch.setdefault(part.switch or part, []).append(part)
    lone_nics = []
    for together in by_switch.values():
        nics = [part for part in together if part.kind == "nic"]
        if gpus := [part for part in together if part.kind == "gpu"]:
            yield from zip_longest(gpus, nics)
        else:
            lone_nics += nics
    # Beside each other, and not beside a GPU, whose partners they would seem to be.
    yield from zip_longest(lone_nics[::2], lone_nics[1::2])


def _wires(boxes: Sequence[Box]) -> Iterator[str]:
    """From each part to a bar that stands for the switch, where GPUs and NICs share one."""
    by_switch: dict[str, list[tuple[Box, str]]] = {}
    for box in boxes:
        if box.part and box.part.switch:
            by_switch.setdefault(box.part.switch, []).append((box, box.part.kind))
    for together in by_switch.values():
        gpus = [box for box, kind in together if kind == "gpu"]
        if gpus and len(gpus) < len(together):
            bar = gpus[0].x + gpus[0].width + COLUMN_GAP // 2
            middles = [box.middle for box, _ in together]
            yield f"M{bar} {min(middles)}V{max(middles)}"
            for box, kind in together:
                yield f"M{bar} {box.middle}H{box.x + box.width * (kind == 'gpu')}"


def _arc(ends: Sequence[Box], height: int) -> tuple[str, int]:
    """Half an ellipse, and how far left it reaches. Longer ones reach further."""
    upper, lower = ends
    span = lower.middle - upper.middle
    reach = round(12 + (MARGIN - 18) * span / height)
    path = f"M{upper.x} {upper.middle}A{reach} {span / 2:g} 0 0 0 {lower.x} {lower.middle}"
    return path, upper.x - reach


def _faulty_link(problem: ShownProblem, ends: Sequence[Box], height: int) -> FaultyLink:
    path, x = _arc(ends, height)
    names = [box.part.name for box in ends if box.part]
    return FaultyLink(problem, names, path, x, sum(box.middle for box in ends) // 2)
