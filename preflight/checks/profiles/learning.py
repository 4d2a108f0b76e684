"""What a good node's network has."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

from preflight.checks.ainic.checks import RailCard, each_rail_card
from preflight.checks.ainic.qos_checks import lossy_because, pfc_problem, without_dcqcn
from preflight.checks.base import Node, NotApplicableError
from preflight.checks.gpu.probe import GpuHealth
from preflight.checks.gpu.vendors import vendor_of
from preflight.checks.numa.checks import nodes_with_cpus
from preflight.checks.pcie.checks import Device, Measure, each_device, links_of, speeds, widths
from preflight.checks.profiles.loading import GROUP_NAME
from preflight.checks.rdma.checks import faster_than, has_usable_gid, with_the_usual_mtu
from preflight.checks.rdma.probe import USUAL_SLOTS, Port
from preflight.checks.rdma.rails import Rail, Role, each_port, route_to
from preflight.checks.rdma.software_checks import gpu_direct_ways
from preflight.machine.readings import GapError, Reading, known, need
from preflight.model.errors import PreflightError
from preflight.model.profile import (
    AinicProfile,
    GpuDirectKind,
    GpuProfile,
    HostProfile,
    PcieProfile,
    RdmaProfile,
)
from preflight.model.toml_files import Table
from preflight.model.units import GIB

# MERGED: What cannot be read, or differs between like parts, is left out of a profile, not
# guessed.


T = TypeVar("T")


def if_seen(look: Callable[[], T]) -> T | None:
    try:
        return look()
    except (GapError, NotApplicableError):
        return None


def shared(readings: Iterable[Reading[T]]) -> T | None:
    values = {known(reading) for reading in readings}
    return values.pop() if len(values) == 1 else None


# MERGED: What a good node's host, PCIe links and software are like.


# They follow from the others, or change for reasons that do not matter to a job.
NOT_PINNED = ("os",)


def learn_host(node: Node) -> HostProfile:
    host, numa = node.facts.host, node.facts.numa
    return HostProfile(
        memory_gib=if_seen(lambda: round(need(need(host).memory_bytes) / GIB, 1)) or None,
        cpus=if_seen(lambda: len(need(need(host).cpus_online))),
        numa_nodes=if_seen(lambda: len(nodes_with_cpus(need(numa)))),
        boot_flags=if_seen(lambda: need(need(host).boot_flags)) or None,
        mounts=node.profile.host.mounts,
    )


def learn_pcie(node: Node) -> PcieProfile:
    devices = (if_seen(lambda: each_device(node)) or {}).values()
    gpus, nics = [d for d in devices if d.gpu], [d for d in devices if not d.gpu]

    def least(chosen: Iterable[Device], measure: Measure, idles: bool = False) -> float | None:
        """An idle GPU's link may be saving power, so for its speed take what it can do."""

        def look() -> float | None:
            links = [x for d in chosen for x in links_of(route_to(d.address, node), measure, node)]
            return min((need(link.best) if idles else link.now for link in links), default=None)

        return if_seen(look)

    return PcieProfile(
        gpu_width=least(gpus, widths),
        gpu_speed_gts=least(gpus, speeds, idles=True),
        nic_width=least(nics, widths),
        nic_speed_gts=least(nics, speeds),
    )


def learn_software(node: Node) -> dict[str, list[str]]:
    found = known(node.facts.software) or {}
    return {k: v for k, v in found.items() if isinstance(v, list) and k not in NOT_PINNED}


# MERGED: What a good node's GPUs have.


def learn_gpu(node: Node) -> GpuProfile:
    gpus, health = known(node.facts.gpus), known(node.facts.gpu_health) or GpuHealth()
    if not gpus or not gpus.devices:
        return GpuProfile()
    vitals = [known(health.vitals[gpu.address]) for gpu in gpus.devices if health.vitals]
    has_nvlink = all(vendor_of(gpu).interconnect == "NVLink" for gpu in gpus.devices)

    def of_each(name: str) -> list[Any]:
        return [getattr(each, name, None) for each in vitals]

    peers = (known(peers) for peers in health.xgmi_peers.values())
    links = map(known, of_each("links")) if has_nvlink else ()
    return GpuProfile(
        count=len(gpus.devices),
        model=shared(gpu.model for gpu in gpus.devices),
        compute_partition=shared(of_each("compute_partition")),
        memory_partition=shared(of_each("memory_partition")),
        # A package's second die has no cap of its own.
        power_cap_watts=shared(cap for cap in of_each("cap_watts") if cap is not None) or None,
        xgmi_peers=shared(None if found is None else len(found) for found in peers),
        nvlinks=shared(states.count("U") if states else None for states in links),
    )


def learn_rdma(node: Node) -> RdmaProfile:
    found = (if_seen(lambda: each_port(node)) or {}).values()
    ports = [rail.port for rail in found if rail and not _is_for_something_else(rail)]
    if not ports:
        return RdmaProfile(ignore=node.profile.rdma.ignore)
    active = [port for port in ports if port.active]
    roce = [port for port in active if port.is_roce]
    ways = if_seen(lambda: gpu_direct_ways(node)) or {}
    return RdmaProfile(
        rails=[port.name for port in ports],
        ignore=node.profile.rdma.ignore,
        rate_gbps=shared(port.rate for port in active),
        mtu=shared(port.mtu for port in roce),
        # Rails without addresses are more often unfinished than meant, so false is never learnt.
        routed=shared(map(has_usable_gid, roce)) or None,
        gid_index=_gid_index(node, roce),
        gpu_direct=next((cast(GpuDirectKind, way) for way in ways if ways[way] is True), None),
    )


def learn_ainic(node: Node) -> AinicProfile:
    cards = [card for card in (if_seen(lambda: each_rail_card(node)) or {}).values() if card]
    return AinicProfile(
        count=len(known(node.facts.ainics) or []) or None,
        pfc=if_seen(lambda: shared(not pfc_problem(card.told) for card in cards)) or None,
        dcqcn=if_seen(lambda: shared(not without_dcqcn(card) for card in cards)) or None,
        traffic_class=if_seen(lambda: _traffic_class(node, cards)),
    )


def _is_for_something_else(rail: Rail) -> bool:
    """On a good node, a port that is set up unlike the others is for storage or the like."""
    if not rail.port.active:
        return False
    addressed = [] if has_usable_gid(rail.port) else list(filter(has_usable_gid, rail.alike))
    betters = (faster_than(rail), with_the_usual_mtu(rail), addressed if rail.port.is_roce else [])
    return any(better and rail.role_beside(len(better)) is not Role.RAIL for better in betters)


def _gid_index(node: Node, roce: list[Port]) -> int | None:
    """Only a pin that is in use. Otherwise a GID may move and no job is the worse for it."""
    pin = _setting(node, "NCCL_IB_GID_INDEX")
    if pin is None or pin >= USUAL_SLOTS:
        return None
    return pin if shared(has_usable_gid(port, pin) for port in roce) else None


def _traffic_class(node: Node, cards: list[RailCard]) -> int | None:
    """The one that is set, or else the only one that is lossless."""
    everyone = [need(card.told.qos) for card in cards]
    chosen = _setting(node, "NCCL_IB_TC")
    dscps = shared(qos.lossless_dscps for qos in everyone) or ()
    if chosen is None and len(dscps) == 1:
        chosen = dscps[0] << 2
    if chosen is None or not everyone or any(lossy_because(chosen, qos) for qos in everyone):
        return None
    return chosen if chosen <= 255 else None


def _setting(node: Node, name: str) -> int | None:
    return next((setting.number for setting in need(node.facts.rdma).settings.readable(name)), None)


# MERGED: Writes a learnt profile as commented TOML.


LEARNERS: dict[str, Callable[[Node], Table]] = {
    "host": learn_host,
    "pcie": learn_pcie,
    "gpu": learn_gpu,
    "rdma": learn_rdma,
    "ainic": learn_ainic,
}
FOOTER = """\
# To change a check (`preflight checks` lists them, with their thresholds):
# [{prefix}checks."host.memory"]
# severity = "warn"  # or "fail", or "off"
# tolerance_pct = 4"""


def learn_profile(node: Node, group: str | None = None) -> str:
    """As a `group`, it is ready to be added to the server's file of profiles."""
    if group is not None and not GROUP_NAME.fullmatch(group):
        raise PreflightError("a group's name is up to 64 letters, digits, _ and -")
    prefix = f"groups.{group}." if group else ""
    identity = node.facts.identity
    source = identity.name + (", a simulated node," if identity.simulated else "")
    heading = (
        f"# Learnt from {source} on {node.facts.time:%Y-%m-%d}. Review it, and keep it in git."
    )
    tables = ["\n".join(_table(prefix + name, learn, node)) for name, learn in LEARNERS.items()]
    versions = [f"{name} = {_toml(found)}" for name, found in learn_software(node).items()]
    software = [f"[{prefix}software]", "# Each list holds the accepted versions, and may use *."]
    if group:
        heading += f"\n[groups.{group}]\nnodes = {_toml(identity.name)}  # a host list: n[001-064]"
    footer = FOOTER.format(prefix=prefix)
    return "\n\n".join([heading, *filter(None, tables), "\n".join(software + versions), footer])


def _table(name: str, learn: Callable[[Node], Table], node: Node) -> Iterator[str]:
    try:
        table = learn(node)
    except GapError as error:
        yield f"# [{name}] is left out: {_toml(str(error))}"
        return
    if values := table.model_dump(mode="json", exclude_defaults=True):
        yield f"[{name}]"
    for key, value in values.items():
        yield f"# {type(table).model_fields[key].description}"
        yield f"{key} = {_toml(value)}"


def _toml(value: object) -> str:
    """JSON's strings, numbers and lists of them are also TOML's."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
