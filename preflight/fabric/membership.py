"""From what the nodes say of themselves: their names, and which of their NICs form each rail."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from preflight.fabric.messages import Backend, Device, Hello
from preflight.fabric.rank_info import Place
from preflight.model.errors import PreflightError
from preflight.model.fabric import MAX_RAILS, Absence
from preflight.model.hostlist import fold
from preflight.model.report import clip
from preflight.model.toml_files import suggest
from preflight.model.units import counted

CPUS_PER_GPU = 2  # a rank spins while it waits for its GPU, and so does RCCL's thread for the NIC
_BY_REGISTRATION = re.compile(r"[a-z0-9]+_\d+|bnxt_re\d+")  # and not by udev

Slots = dict[str, str | None]  # by rail, where most nodes have it on the PCI bus


@dataclass
class Roster:
    backend: Backend
    rails: dict[str, dict[str, Device]] = field(default_factory=dict)  # by rail, and then by node
    absences: list[Absence] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def name_nodes(hellos: Mapping[int, Hello], place: Place) -> tuple[list[str], list[str]]:
    """A name for each node, absent or not, and the names that several of them claimed."""
    said = {index: hello.name for index, hello in hellos.items()}
    missing = [index for index in range(place.count) if index not in said]
    heard = set(said.values())
    unheard = [name for name in place.step_names if name not in heard]
    if len(place.names) == place.count:
        said |= {index: place.names[index] for index in missing}
    elif len(unheard) == len(missing):
        said |= dict(zip(missing, unheard, strict=True))
    names = [said.get(index, f"rank{index}") for index in range(place.count)]
    shared = {name for name, count in Counter(names).items() if count > 1}
    unique = [f"{n[:200]}-rank{index}" if n in shared else n for index, n in enumerate(names)]
    return unique, sorted(shared)


def draw_up(hellos: Mapping[str, Hello], wanted: Sequence[str]) -> Roster:
    """`wanted` names the rails. Without it, they are those that most nodes have."""
    on_gpus = [hello.gpus for hello in hellos.values() if hello.gpus]
    backends = Counter(hello.backend for hello in hellos.values() if not hello.problem)
    roster = Roster(max(backends, key=lambda b: (backends[b], b != "gloo"), default="gloo"))
    fit = {n: h for n, h in hellos.items() if not h.problem and h.backend == roster.backend}
    own = {} if wanted else {node: _own_rails(hello) for node, hello in fit.items()}
    if wanted and fit:
        _refuse_unknown(wanted, hellos)
    rails = _named(wanted, fit) if wanted else _usual(own)
    roster.rails = {rail: {} for rail in rails}
    usual_gpus = Counter(sorted(on_gpus, reverse=True)).most_common(1)[0][0] if on_gpus else 0
    rdma = {device.name for hello in fit.values() for device in hello.devices if device.is_rdma}
    layout = _layout(rails, fit.values())
    for node, hello in hellos.items():
        if reason := _why_unfit(hello, roster.backend, usual_gpus, len(rails)):
            roster.absences.append(Absence(node=node, reason=reason))
            continue
        theirs = [each for each in own.get(node, []) if each.is_rdma != rdma.isdisjoint(rails)]
        for rail, device in _match(rails, theirs, hello, layout).items():
            if device:
                roster.rails[rail][node] = device
            if reason := device.problem if device else _why_lacking(rail, rails[rail]):
                roster.absences.append(Absence(node=node, rail=rail, reason=reason))
    roster.notes = _notes(roster, fit, own, usual_gpus)
    return roster


def _own_rails(hello: Hello) -> list[Device]:
    rdma = [device for device in hello.devices if device.is_rail and hello.gpus]
    return rdma or ([hello.interface] if hello.interface else [])


def _usual(own: Mapping[str, list[Device]]) -> Slots:
    """Where any node has RDMA rails, one without has lost them, however many are like it."""
    with_rdma = [devices for devices in own.values() if devices and devices[0].is_rdma]
    return _commonest([devices[:MAX_RAILS] for devices in with_rdma or own.values()])


def _named(wanted: Sequence[str], hellos: Mapping[str, Hello]) -> Slots:
    named = ([d for d in hello.devices if d.name in wanted] for hello in hellos.values())
    usual = _commonest(list(named))
    return {rail: usual.get(rail) for rail in wanted}


def _commonest(nodes: Sequence[list[Device]]) -> Slots:
    """Of the sets of devices that the nodes have. The larger wins a tie."""
    places = Counter(frozenset(d.slot or d.name for d in devices) for devices in nodes)
    usual = max(places, key=lambda each: (places[each], len(each)), default=frozenset())
    alike = (devices for devices in nodes if {d.slot or d.name for d in devices} == usual)
    namings = Counter(tuple((d.name, d.slot) for d in devices) for devices in alike)
    return dict(max(namings, key=namings.__getitem__, default=()))


def _why_lacking(rail: str, slot: str | None) -> str:
    what = f"NIC at {slot.partition('/')[0]}, where others have {rail}" if slot else rail
    return f"it has no {what}; run `preflight check`"


def _refuse_unknown(wanted: Sequence[str], hellos: Mapping[str, Hello]) -> None:
    names = dict.fromkeys(device.name for hello in hellos.values() for device in hello.devices)
    for rail in wanted:
        if rail not in names:
            hint = clip(suggest(rail, names))
            raise PreflightError(f"--rails: no node has a device or interface '{rail}'; {hint}")


def _why_unfit(hello: Hello, backend: Backend, usual_gpus: int, rails: int) -> str | None:
    if hello.problem:
        return hello.problem
    if not rails:
        return "no interface that reaches the leader was found; name one with --rails"
    if hello.gpus and hello.backend != backend:
        return f"it would use {hello.backend}, and most nodes {backend}; test like nodes together"
    # With fewer GPUs its rails would share them, and look slow.
    if backend != "gloo" and hello.gpus < min(usual_gpus, rails):
        return (
            f"torch sees {counted(hello.gpus, 'GPU')} there, and {usual_gpus} on most nodes; "
            "run `preflight check`, and look at its PyTorch build and *_VISIBLE_DEVICES"
        )
    return None


def _layout(rails: Slots, hellos: Iterable[Hello]) -> set[str]:
    """Where the usual node has its NICs, rails or not."""
    each = [{device.slot for device in hello.devices if device.slot} for hello in hellos]
    usual = [slots for slots in each if slots.issuperset(filter(None, rails.values()))]
    counts = Counter(slot for slots in usual for slot in slots)
    return {slot for slot, count in counts.items() if 2 * count > len(usual)}


def _match(
    rails: Slots, own: Sequence[Device], hello: Hello, layout: set[str]
) -> dict[str, Device | None]:
    """By PCI address, since a name such as ionic_3 is only the order in which cards registered.

    What is left goes by PCI order if it is as many, and by name only where names can be trusted.
    """
    by_slot = {d.slot: d for d in hello.devices if d.slot and (d in own or d.problem or not own)}
    found = {rail: by_slot.get(slot or "") for rail, slot in rails.items()}
    left = [rail for rail, device in found.items() if not device]
    by_name = {
        device.name: device
        for device in reversed(hello.devices)
        if device.slot not in layout and device not in found.values()
    }
    others = [device for device in own if by_name.get(device.name) == device]
    trusted = {r for r in left if not (own and rails[r] and _BY_REGISTRATION.fullmatch(r))}
    if len(others) == len(left) and {device.name for device in others} != trusted:
        return found | dict(zip(left, others, strict=True))
    return found | {rail: by_name.get(rail) for rail in trusted}


def _notes(
    roster: Roster, fit: Mapping[str, Hello], own: Mapping[str, list[Device]], gpus: int
) -> list[str]:
    notes = []
    tested = {(node, d.name) for rail in roster.rails.values() for node, d in rail.items()}
    uses_rdma = any(d.is_rdma for rail in roster.rails.values() for d in rail.values())
    if roster.backend == "gloo" and (blind := [n for n, hello in fit.items() if hello.has_gpus]):
        notes.append(
            f"GPUS AND RDMA WERE NOT TESTED: torch sees none of the GPUs of {fold(blind)}, so "
            "this ran on CPUs over TCP. Ask the scheduler for the GPUs, and set bench_python to "
            "a Python with the ROCm or CUDA build of PyTorch."
        )
    elif roster.backend == "gloo" and uses_rdma:
        notes.append("Without GPUs, RDMA devices are tested with TCP over their interfaces.")
    elif roster.backend != "gloo" and own and not uses_rdma:
        notes.append("RDMA WAS NOT TESTED: no node shows an RDMA rail, so this ran over TCP.")
    if roster.backend != "gloo" and gpus < len(roster.rails):
        notes.append(
            f"{len(roster.rails)} rails share {counted(gpus, 'GPU')}, whose PCIe links may limit "
            "them. Ask for every GPU of each node, or name fewer --rails."
        )
    if starved := [node for node, hello in fit.items() if hello.cpus < CPUS_PER_GPU * hello.gpus]:
        notes.append(
            f"On {fold(starved)} the task has fewer than {CPUS_PER_GPU} CPUs for each GPU, so "
            "healthy links may look slow. Give srun --cpu-bind=none and more --cpus-per-task."
        )
    spare = {(n, d.name) for n, devices in own.items() for d in devices if d.is_rdma} - tested
    if spare := {(n, name) for n, name in spare if any(n in on for on in roster.rails.values())}:
        names, nodes = ", ".join(sorted({name for _, name in spare})), fold(n for n, _ in spare)
        notes.append(f"Not tested, since most nodes have no such rail: {names} of {nodes}.")
    return notes
