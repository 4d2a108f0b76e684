"""Checks the XGMI links between AMD GPUs: their topology, their state and their errors."""

from __future__ import annotations

from preflight.checks.base import Node, Outcome, SkipError, Tested, check, fail, ok, unknown, warn
from preflight.checks.facts import Facts
from preflight.checks.gpu.kfd_probe import is_same_device
from preflight.checks.gpu.link_checks import links_down, most_links_up
from preflight.checks.gpu.memory_checks import evaluate_error_counts
from preflight.checks.gpu.readings import MEMORY_BLOCK, XGMI_BLOCK, ErrorCounts, Gpu
from preflight.checks.part_selection import each_gpu_with, need_supported
from preflight.machine.missing_readings import Gap, Reading, known, need
from preflight.model.remedy import Remedy

PORTS_PER_GPU = 8  # amdsmi lists only as many of them as it sees GPUs

_REMEDY = Remedy(
    "inspect",
    "Check that every GPU module is seated and its screws are tight. If the fault outlasts that "
    "and a power cycle, have the GPU or its board serviced.",
)
_IF_INTENDED = "If this is intended, set gpu.xgmi_peers in a profile."

each_xgmi_gpu = each_gpu_with("XGMI", "no AMD GPU found")


@check("xgmi.mesh", each_xgmi_gpu, reads="io_links in the KFD topology", tested=Tested.CAPTURES)
def mesh(gpu: Gpu, node: Node) -> Outcome:
    """Check that the GPU has an XGMI link to each GPU that it should reach.

    Two GPUs without a link communicate over PCIe, which slows every collective on the node.
    """
    gpus, expected = need(node.facts.gpus), node.profile.gpu.xgmi_peers
    peers = need(_read_peers(gpu, node))
    others = _peers_of_other_gpus(gpu, node)
    seen = f"reaches {len(peers)} other GPUs over XGMI"
    if expected is not None:
        if len(peers) < expected:
            need(gpus.kfd.gap)
            return fail(f"{seen}, expected {expected}", _REMEDY)
    elif gpu.is_virtual and not peers and not any(others.values()):
        raise SkipError("the host gives these virtual functions no XGMI links")
    elif gpu.spec.full_mesh:
        if missing := _unreached_gpus(peers, others):
            verdict = warn if node.facts.is_in_vm(gpu) else fail
            message = f"{seen}, expected also {', '.join(missing)}"
            return verdict(message, _REMEDY.plus(_IF_INTENDED))
    elif len(peers) < (most := max(map(len, others.values()), default=0)):
        message = f"{seen}, expected {most} like the other GPUs"
        return warn(message, Remedy("inspect", f"Reseat the XGMI bridge. {_IF_INTENDED}"))
    _skip_if_unlinked(gpu, node)
    return ok(seen)


@check("xgmi.links", each_xgmi_gpu, reads="amdsmi's link status, from ROCm 6.4", before_job=False)
def links(gpu: Gpu, node: Node, *, boot_seconds: float = 600) -> Outcome:
    """Check that the GPU's XGMI links are up now.

    The topology is fixed when the driver loads, so it still shows a link that has since gone down.
    """
    _skip_if_unlinked(gpu, node)
    peers = known(_read_peers(gpu, node))
    states = need_supported(node.facts.need_vitals(gpu).links, "the state of its XGMI links")
    up, down = states.count("U"), states.count("D")
    seen = f"{up} links up and {down} down ({states}: U up, D down, X disabled)"
    # A GPU has one port more than its mesh needs, so count the links that are up, not those down.
    needed = len(peers) if gpu.spec.full_mesh and peers else None
    if needed and up >= needed:
        return ok(f"{up} links up")
    # Some firmware shows a working mesh as all down, and a short list may omit links that are up.
    is_unreliable = not up or (gpu.spec.full_mesh and len(states) < PORTS_PER_GPU)
    if is_unreliable and (node.facts.is_in_vm(gpu) or not states.strip("X")):
        raise SkipError("this GPU or its driver does not report its XGMI links' state")
    if is_unreliable or ("?" in states and not down):
        why = "the state of the other links is unknown"
        if down and not up:
            why = "some firmware reports a working mesh as all down"
        return unknown(
            f"amdsmi shows {seen}; {why}",
            Remedy("inspect", "Test the links with `preflight bench`."),
        )
    if down and gpu.spec.full_mesh:
        expected = f"{needed} up" if needed else "none down"
        return links_down(gpu, node, f"{seen}, expected {expected}", _REMEDY, boot_seconds)
    # Without a known mesh, some ports may be down by design, so compare with the other GPUs.
    most_up = most_links_up(gpu, node)
    if needed or up < most_up:
        return warn(f"{seen}, expected {needed or most_up} up", _REMEDY)
    return ok(f"{up} links up")


@check("xgmi.errors", each_xgmi_gpu, reads="ras/xgmi_wafl_err_count")
def errors(
    gpu: Gpu, node: Node, *, warn_per_minute: float = 100, fail_per_minute: float = 10_000
) -> Outcome:
    """Check that the GPU's XGMI links have no uncorrectable error, and few corrected ones.

    An uncorrectable error resets every GPU that is linked to this one, and ends their jobs.
    """
    reported_blocks = need_supported(node.facts.need_vitals(gpu).errors, "ECC errors")
    if XGMI_BLOCK not in reported_blocks:
        if gpu.is_virtual or gpu.spec.is_apu or MEMORY_BLOCK not in reported_blocks:
            raise SkipError("this GPU's XGMI errors are counted by its host")
        _skip_if_unlinked(gpu, node)

    def read_blocks(facts: Facts) -> dict[str, Reading[ErrorCounts]]:
        blocks = need(facts.need_vitals(gpu).errors) or {}
        return {XGMI_BLOCK: blocks.get(XGMI_BLOCK, Gap("absent", f"ras/{XGMI_BLOCK}_err_count"))}

    return evaluate_error_counts(
        node, read_blocks, warn_per_minute, fail_per_minute, uncorrectable=_REMEDY, other=_REMEDY
    )


def _read_peers(gpu: Gpu, node: Node) -> Reading[frozenset[str]]:
    return need(node.facts.gpu_health).xgmi_peers[gpu.address]


def _peers_of_other_gpus(gpu: Gpu, node: Node) -> dict[str, frozenset[str]]:
    """Return the XGMI peers of each other GPU of this model whose links could be read."""
    others = (g for g in need(node.facts.gpus).devices if g.model == gpu.model and g is not gpu)
    readings = {other.address: _read_peers(other, node) for other in others}
    return {address: peers for address, peers in readings.items() if not isinstance(peers, Gap)}


def _unreached_gpus(peers: frozenset[str], others: dict[str, frozenset[str]]) -> list[str]:
    """Return the GPUs of a full mesh that are not among `peers`.

    A GPU with no link at all is the only one at fault, so the others are not expected to reach it.
    """
    expected = [address for address, their_peers in others.items() if their_peers or not peers]
    return [other for other in expected if not any(is_same_device(other, peer) for peer in peers)]


def _skip_if_unlinked(gpu: Gpu, node: Node) -> None:
    """Skip the check if the topology shows that the GPU has no XGMI peer."""
    if known(_read_peers(gpu, node)) == frozenset():
        need(need(node.facts.gpus).kfd.gap)  # its peers may be among the nodes that were not read
        raise SkipError("this GPU is not connected by XGMI")
