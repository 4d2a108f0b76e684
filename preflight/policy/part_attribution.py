"""Finds the part at fault for each of a node's problems.

That is usually the one that the finding names. But a lost part also fails checks of the whole
node, of its neighbours, and of the PCIe bridge above it.
"""

from collections.abc import Iterator, Sequence

from preflight.model.parts import NodeParts, Part, link_between
from preflight.model.problems import Problem
from preflight.model.report import WHOLE_NODE
from preflight.policy.part_tracking import GPU_MISSING, MAX_LISTED_PARTS, NIC_MISSING

LINK_CHECKS = ("xgmi.links", "xgmi.mesh")  # each GPU counts its links, but cannot name a dead one
# The checks that fail elsewhere on the node when it loses a part of each kind.
_FAILED_BY_LOSS = {
    "gpu": (GPU_MISSING, "gpu.presence", "gpu.responsive", *LINK_CHECKS),
    "nic": (NIC_MISSING, "ainic.count", "rdma.selection", "numa.pairing"),
}


def attribute_to_parts(problems: Sequence[Problem], parts: NodeParts) -> list[Problem]:
    """Set each problem's `part`. A problem about several missing parts is repeated for each."""
    named = [p if p.part else p.with_changes(part=parts.find(p.component)) for p in problems]
    lost = list(parts.missing)
    if all(part.kind != "gpu" for part in lost):
        lost += _infer_lost_gpu(named, parts)
    causes = {
        check: [part for part in lost if part.kind == kind][:MAX_LISTED_PARTS]
        for kind, checks in _FAILED_BY_LOSS.items()
        for check in checks
    }
    links = _dead_links(named)
    unlisted = {part.pci: part for part in lost}
    cut_off = {*lost, *(p.part for p in named if p.part and _is_failure(p, "pcie.aer"))}
    switches = {part: switch for part in cut_off if (switch := parts.switches.get(part))}

    def at_fault(problem: Problem) -> Sequence[Part | None]:
        part, address = problem.part or unlisted.get(problem.component), problem.component
        if suspects := causes.get(problem.check):
            if problem.code == "missing":
                return suspects
            return [part if part in suspects else suspects[0]]
        if part is None and problem.check == "kernel.pcie":
            # Buses are numbered depth first, so a bridge lies between its switch and its device.
            below = [p for p, switch in switches.items() if switch <= address < (p.pci or "")]
            return below if len(below) == 1 else [None]
        return [links.get(problem.check, part) if part and _was_read(problem) else part]

    return [problem.with_changes(part=part) for problem in named for part in at_fault(problem)]


def _infer_lost_gpu(problems: Sequence[Problem], parts: NodeParts) -> Iterator[Part]:
    """Yield a GPU that is dead but still listed, or that was gone before the first inventory."""
    gpus = {part for part in parts.switches if part.kind == "gpu"}
    unlinked = {p.part for p in problems if p.check in LINK_CHECKS and _was_read(p)}
    failures = [p for p in problems if _is_failure(p, "kernel.gpu", "gpu.driver")]
    failed = {p.part for p in failures if p.part in gpus}
    if any(_is_failure(problem, "gpu.presence") for problem in problems):
        unlisted = {p.component for p in failures if not p.part} - {WHOLE_NODE}
        if gpus and unlisted:
            yield from (Part(kind="gpu", pci=pci, is_missing=True) for pci in sorted(unlisted))
        elif gpus and gpus <= unlinked:
            yield Part(kind="gpu", is_missing=True)
    elif len(failed) == 1 and len(gpus) > 1 and gpus - failed <= unlinked:
        yield from filter(None, failed)


def _dead_links(problems: Sequence[Problem]) -> dict[str, Part]:
    """Return the dead link that each check has found, if exactly two GPUs report one."""
    links = {}
    for check in LINK_CHECKS:
        ends = {p.part for p in problems if p.check == check and p.part and _was_read(p)}
        if len(ends) == 2:
            links[check] = link_between(*ends)
    return links


def _is_failure(problem: Problem, *checks: str) -> bool:
    return problem.check in checks and problem.code in ("condition", "event")


def _was_read(problem: Problem) -> bool:
    """Return whether the check saw something wrong, rather than failed to read its part."""
    return problem.code != "unreadable"
