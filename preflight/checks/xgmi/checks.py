"""The links between AMD GPUs."""

from preflight.checks.base import (
    Node,
    NotApplicableError,
    Outcome,
    Tested,
    check,
    fail,
    ok,
    unknown,
    warn,
)
from preflight.checks.facts import Facts
from preflight.checks.gpu.common import (
    among_like,
    gpus_with,
    in_guest,
    judge_errors,
    link_fault,
    offered,
    vitals,
)
from preflight.checks.gpu.readings import MEMORY_BLOCK, XGMI_BLOCK, ErrorCounts, Gpu
from preflight.machine.readings import Gap, GapError, Reading, known, need

each_xgmi_gpu = gpus_with("XGMI", "no AMD GPU found")

PORTS = 8  # amdsmi lists only the first so many as it sees GPUs

_RETRAIN = "Power-cycle the node; if that does not mend it, have the GPU or its board serviced."


@check("xgmi.mesh", each_xgmi_gpu, reads="io_links in the KFD topology", tested=Tested.CAPTURES)
def mesh(gpu: Gpu, node: Node) -> Outcome:
    """Two GPUs without an XGMI link talk over PCIe, which slows every collective on the node."""
    gpus, expected = need(node.facts.gpus), node.profile.gpu.xgmi_peers
    peers = need(_peers(gpu, node))
    like = {g.address: known(_peers(g, node)) for g in gpus.devices if g.model == gpu.model}
    others = {a: found for a, found in like.items() if a != gpu.address and found is not None}
    seen = f"reaches {len(peers)} other GPUs over XGMI"
    if expected is not None:
        if len(peers) < expected:
            if isinstance(gpus.kfd.gap, Gap):
                raise GapError(gpus.kfd.gap)
            return fail(f"{seen}, expected {expected}", _RETRAIN)
    elif gpu.is_virtual and not peers and not any(others.values()):
        raise NotApplicableError("the host gives these virtual functions no XGMI")
    elif gpu.spec.full_mesh:
        # A GPU with no link at all takes the blame alone.
        owed = [address for address, theirs in others.items() if theirs or not peers]
        if missing := [a for a in owed if a[:-1] not in {peer[:-1] for peer in peers}]:
            return (warn if in_guest(gpu, node) else fail)(
                f"{seen}, expected also {', '.join(missing)}",
                f"{_RETRAIN} If this is meant, set gpu.xgmi_peers in a profile.",
            )
    elif len(peers) < (most := max(map(len, others.values()), default=0)):
        return warn(
            f"{seen}, expected {most} like the other GPUs",
            "Reseat the bridge. If this is meant, set gpu.xgmi_peers in a profile.",
        )
    _linked_peers(gpu, node)
    return ok(seen)


@check("xgmi.links", each_xgmi_gpu, reads="amdsmi's link status, from ROCm 6.4")
def links(gpu: Gpu, node: Node, *, boot_seconds: float = 600) -> Outcome:
    """The topology is fixed when the driver loads, so it still shows a link that has gone down."""
    peers = _linked_peers(gpu, node)
    states = offered(vitals(gpu, node.facts).links, "the state of its XGMI links")
    up, down = states.count("U"), states.count("D")
    seen = f"{up} links up and {down} down ({states})"
    # A GPU has a port more than its mesh needs, so enough links up is what counts.
    needed = len(peers) if gpu.spec.full_mesh and peers else None
    if needed and up >= needed:
        return ok(f"{up} links up")
    # Some firmware shows a working mesh as all down, and a short list may leave out what is up.
    says_little = not up or (gpu.spec.full_mesh and len(states) < PORTS)
    if says_little and (in_guest(gpu, node) or not states.strip("X")):
        raise NotApplicableError("this GPU or its driver does not report its XGMI links' state")
    if says_little or ("?" in states and not down):
        why = "some firmware shows a working mesh so" if down and not up else "it cannot tell more"
        return unknown(f"amdsmi shows {seen}; {why}", "Test the links with `preflight bench`.")
    if down and gpu.spec.full_mesh:
        expected = f"{needed} up" if needed else "none down"
        return link_fault(gpu, node, f"{seen}, expected {expected}", _RETRAIN, boot_seconds)
    # Where the mesh is not known, neither is how many ports are down by design.
    most = max(each.count("U") for each in among_like(gpu, node, lambda each: each.links))
    if needed or up < most:
        return warn(f"{seen}, expected {needed or most} up", _RETRAIN)
    return ok(f"{up} links up")


@check("xgmi.errors", each_xgmi_gpu, reads="ras/xgmi_wafl_err_count")
def errors(
    gpu: Gpu, node: Node, *, warn_per_minute: float = 100, fail_per_minute: float = 10_000
) -> Outcome:
    """An uncorrectable error on a link resets every GPU of the hive, and ends their jobs."""
    if XGMI_BLOCK not in (counted := offered(vitals(gpu, node.facts).errors, "ECC errors")):
        if gpu.is_virtual or gpu.spec.is_apu or MEMORY_BLOCK not in counted:
            raise NotApplicableError("the host counts this GPU's XGMI errors")
        _linked_peers(gpu, node)

    def blocks(facts: Facts) -> dict[str, Reading[ErrorCounts]]:
        lacking = Gap("absent", f"ras/{XGMI_BLOCK}_err_count")
        return {XGMI_BLOCK: (need(vitals(gpu, facts).errors) or {}).get(XGMI_BLOCK, lacking)}

    return judge_errors(node, blocks, _RETRAIN, warn_per_minute, fail_per_minute)


def _peers(gpu: Gpu, node: Node) -> Reading[frozenset[str]]:
    return need(node.facts.gpu_health).xgmi_peers[gpu.address]


def _linked_peers(gpu: Gpu, node: Node) -> frozenset[str] | None:
    """None if the topology does not say."""
    peers = known(_peers(gpu, node))
    if peers is not None and not peers:
        if isinstance(gap := need(node.facts.gpus).kfd.gap, Gap):  # it may hide them
            raise GapError(gap)
        raise NotApplicableError("this GPU is not connected by XGMI")
    return peers
