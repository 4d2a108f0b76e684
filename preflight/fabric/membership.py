"""Works out from the nodes' hellos who takes part in a run, and with which NIC on each rail."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import mode, multimode

from preflight.fabric.messages import Backend, Device, Hello
from preflight.fabric.startup import RankInfo
from preflight.model.base_record import clip
from preflight.model.errors import PreflightError
from preflight.model.fabric import MAX_RAILS, Absence
from preflight.model.hostlist import fold
from preflight.model.toml_files import suggest
from preflight.model.units import format_count

CPUS_PER_GPU = 2  # a rank spins while it waits for its GPU, and so does RCCL's thread for the NIC
_UNSTABLE_NAME = re.compile(r"[a-z0-9]+_\d+|bnxt_re\d+")  # numbered in order of registration

RailSlots = dict[str, str | None]  # each rail's PCI address and port on most nodes


@dataclass
class Membership:
    """The backend and rails of a run, and the nodes that are absent from the start."""

    backend: Backend
    rails: dict[str, dict[str, Device]] = field(default_factory=dict)  # by rail, and then by node
    absences: list[Absence] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def name_nodes(hellos: Mapping[int, Hello], rank_info: RankInfo) -> tuple[list[str], list[str]]:
    """Return a unique name for each node, present or not, and the names that several claimed."""
    by_rank = {rank: hello.name for rank, hello in hellos.items()}
    missing = [rank for rank in range(rank_info.node_count) if rank not in by_rank]
    claimed = set(by_rank.values())
    unclaimed = [name for name in rank_info.step_names if name not in claimed]
    if len(rank_info.names) == rank_info.node_count:
        by_rank |= {rank: rank_info.names[rank] for rank in missing}
    elif len(unclaimed) == len(missing):
        by_rank |= dict(zip(missing, unclaimed, strict=True))
    names = [by_rank.get(rank, placeholder_name(rank)) for rank in range(rank_info.node_count)]
    duplicates = {name for name, count in Counter(names).items() if count > 1}
    unique = [
        f"{name[:200]}-rank{rank}" if name in duplicates else name
        for rank, name in enumerate(names)
    ]
    return unique, sorted(duplicates)


def placeholder_name(node_rank: int) -> str:
    """Return what stands for the name of a node that never arrived, if no launcher gave it."""
    return f"rank{node_rank}"


def build_membership(hellos: Mapping[str, Hello], requested: Sequence[str]) -> Membership:
    """Choose the backend and the rails (`requested`, or most nodes'), and each node's devices."""
    # The majority decides. A GPU backend wins a tie with gloo, and more GPUs a tie with fewer.
    backends = Counter(hello.backend for hello in hellos.values() if not hello.problem)
    backend: Backend = max(backends, key=lambda b: (backends[b], b != "gloo"), default="gloo")
    common_gpus = max(multimode(hello.gpus for hello in hellos.values() if hello.gpus), default=0)
    usable = {node: h for node, h in hellos.items() if not h.problem and h.backend == backend}
    if requested:
        if usable:
            _require_known_rails(requested, hellos)
        own_rails = {}
        named = [[d for d in hello.devices if d.name in requested] for hello in usable.values()]
        slots = _most_common_rails(named)
        rails = {rail: slots.get(rail) for rail in requested}
    else:
        own_rails = {node: _own_rails(hello) for node, hello in usable.items()}
        # If any node has RDMA rails, only such nodes count.
        with_rdma = [own for own in own_rails.values() if own and own[0].is_rdma]
        rails = _most_common_rails([own[:MAX_RAILS] for own in with_rdma or own_rails.values()])
    devices = [device for hello in usable.values() for device in hello.devices]
    uses_rdma = any(device.is_rdma and device.name in rails for device in devices)
    common_slots = _common_slots(rails, usable.values())

    membership = Membership(backend, rails={rail: {} for rail in rails})
    for node, hello in hellos.items():
        if reason := _exclusion_reason(hello, backend, common_gpus, len(rails)):
            membership.absences.append(
                Absence(node=node, reason=reason, is_fault=bool(hello.problem))
            )
            continue
        # A plain interface never stands in for an RDMA rail, nor the other way round.
        own = [device for device in own_rails.get(node, []) if device.is_rdma == uses_rdma]
        for rail, device in _match_devices(rails, own, hello, common_slots).items():
            if device:
                membership.rails[rail][node] = device
            reason = device.problem if device else _missing_rail_reason(rail, rails[rail])
            if reason:
                absence = Absence(node=node, rail=rail, reason=reason, is_fault=True)
                membership.absences.append(absence)
    membership.notes = _notes(membership, usable, own_rails, common_gpus)
    return membership


def _own_rails(hello: Hello) -> list[Device]:
    """Return a GPU node's RDMA rails, or else the interface that reaches the leader."""
    rdma = [device for device in hello.devices if device.is_rail and hello.gpus]
    return rdma or ([hello.interface] if hello.interface else [])


def _most_common_rails(nodes: Sequence[list[Device]]) -> RailSlots:
    """Return the most common set of devices, by its most common names. A larger set wins a tie."""
    layouts = [frozenset(device.slot or device.name for device in devices) for devices in nodes]
    common = max(multimode(layouts), key=len, default=frozenset())
    namings = [
        tuple((device.name, device.slot) for device in devices)
        for devices, layout in zip(nodes, layouts, strict=True)
        if layout == common
    ]
    return dict(mode(namings)) if namings else {}


def _missing_rail_reason(rail: str, slot: str | None) -> str:
    missing = f"NIC at {slot.partition('/')[0]}, where others have {rail}" if slot else rail
    return f"it has no {missing}; run `preflight check`"


def _require_known_rails(requested: Sequence[str], hellos: Mapping[str, Hello]) -> None:
    names = dict.fromkeys(device.name for hello in hellos.values() for device in hello.devices)
    for rail in requested:
        if rail not in names:
            hint = clip(suggest(rail, names))
            raise PreflightError(f"--rails: no node has a device or interface '{rail}'; {hint}")


def _exclusion_reason(hello: Hello, backend: Backend, common_gpus: int, rails: int) -> str | None:
    """Return why a node cannot take part at all, or None if it can."""
    if hello.problem:
        return hello.problem
    if not rails:
        return "no interface that reaches the leader was found; name one with --rails"
    if hello.gpus and hello.backend != backend:
        return (
            f"its PyTorch uses {hello.backend}, and most nodes use {backend}; "
            "test each kind of node in a run of its own"
        )
    # With fewer GPUs its rails would share them, and look slow.
    if backend != "gloo" and hello.gpus < min(common_gpus, rails):
        return (
            f"torch sees {format_count(hello.gpus, 'GPU')} there, and {common_gpus} on most nodes; "
            "run `preflight check`, and check its PyTorch build and *_VISIBLE_DEVICES"
        )
    return None


def _common_slots(rails: RailSlots, hellos: Iterable[Hello]) -> set[str]:
    """Return the slots in which most nodes with all the rails have a NIC, whether a rail or not."""
    by_node = [{device.slot for device in hello.devices if device.slot} for hello in hellos]
    complete = [slots for slots in by_node if slots.issuperset(filter(None, rails.values()))]
    counts = Counter(slot for slots in complete for slot in slots)
    return {slot for slot, count in counts.items() if 2 * count > len(complete)}


def _match_devices(
    rails: RailSlots, own: Sequence[Device], hello: Hello, common_slots: set[str]
) -> dict[str, Device | None]:
    """Return one node's device on each rail, or None where it has none.

    Devices match by PCI address first, since a name such as ionic_3 gives only the order in which
    the cards registered. The rest match in PCI order if their number is right, and by name only
    where names can be trusted.
    """
    by_slot = {
        device.slot: device
        for device in hello.devices
        if device.slot and (device in own or device.problem or not own)
    }
    matched = {rail: by_slot.get(slot or "") for rail, slot in rails.items()}
    unmatched = [rail for rail, device in matched.items() if not device]
    spare_by_name = {
        device.name: device
        for device in reversed(hello.devices)
        if device.slot not in common_slots and device not in matched.values()
    }
    spare = [device for device in own if spare_by_name.get(device.name) == device]
    trusted = {
        rail for rail in unmatched if not (own and rails[rail] and _UNSTABLE_NAME.fullmatch(rail))
    }
    if len(spare) == len(unmatched) and {device.name for device in spare} != trusted:
        return matched | dict(zip(unmatched, spare, strict=True))
    return matched | {rail: spare_by_name.get(rail) for rail in trusted}


def _notes(
    membership: Membership,
    usable: Mapping[str, Hello],
    own_rails: Mapping[str, list[Device]],
    gpus: int,
) -> list[str]:
    """Return warnings about what this run does not test, or may measure too low."""
    notes = []
    on_gpus = membership.backend != "gloo"
    tested = [(node, device) for rail in membership.rails.values() for node, device in rail.items()]
    uses_rdma = any(device.is_rdma for _, device in tested)
    with_gpus = [node for node, hello in usable.items() if hello.has_gpus]
    if not on_gpus and with_gpus:
        notes.append(
            f"GPUS AND RDMA WERE NOT TESTED: torch sees none of the GPUs of {fold(with_gpus)}, so "
            "this ran on CPUs over TCP. Ask the scheduler for the GPUs, and set bench_python to "
            "a Python with the ROCm or CUDA build of PyTorch."
        )
    elif not on_gpus and uses_rdma:
        notes.append("Without GPUs, RDMA devices are tested with TCP over their interfaces.")
    elif on_gpus and own_rails and not uses_rdma:
        notes.append("RDMA WAS NOT TESTED: no node shows an RDMA rail, so this ran over TCP.")
    if on_gpus and gpus < len(membership.rails):
        notes.append(
            f"{len(membership.rails)} rails share {format_count(gpus, 'GPU')}, whose PCIe links "
            "may limit them. Ask for every GPU of each node, or name fewer --rails."
        )
    starved = [node for node, hello in usable.items() if hello.cpus < CPUS_PER_GPU * hello.gpus]
    if starved:
        notes.append(
            f"On {fold(starved)} the task has fewer than {CPUS_PER_GPU} CPUs for each GPU, so "
            "healthy links may look slow. Give it more: in Slurm, with --cpu-bind=none and "
            "--cpus-per-task, and in Kubernetes with the container's CPU request."
        )
    members = {node for node, _ in tested}
    present = {(node, d.name) for node in members for d in own_rails.get(node, []) if d.is_rdma}
    if extra := present - {(node, device.name) for node, device in tested}:
        names = ", ".join(sorted({name for _, name in extra}))
        nodes = fold(node for node, _ in extra)
        notes.append(f"Not tested, since most nodes have no such rail: {names} of {nodes}.")
    return notes
