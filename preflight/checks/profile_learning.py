"""Writes a profile from what a known-good node has, for `preflight profile learn`.

A value that cannot be read, or that differs between parts of one kind, is left out, not guessed.
"""

import json
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from preflight.checks.ainic.checks import (
    RailCard,
    devices_without_dcqcn,
    each_rail_card,
    pfc_problem,
    traffic_class_problem,
)
from preflight.checks.base import Node, SkipError
from preflight.checks.gpu.probe import GpuHealth
from preflight.checks.gpu.vendors import get_vendor
from preflight.checks.numa.checks import nodes_with_cpus
from preflight.checks.pcie.checks import Device, Measure, each_device, measure_links, speeds, widths
from preflight.checks.profile_loading import GROUP_NAME, GROUP_NAME_RULE
from preflight.checks.rdma.checks import faster_peers, has_usable_gid, peers_with_majority_mtu
from preflight.checks.rdma.probe import DEFAULT_GID_SLOTS, Port
from preflight.checks.rdma.rails import PortRole, Rail, each_port, route_to
from preflight.checks.rdma.software_checks import gpu_direct_methods
from preflight.machine.missing_readings import GapError, Reading, known, need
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

T = TypeVar("T")

FOOTER = """\
# To change a check (`preflight checks` lists them, with their thresholds):
# [{prefix}checks."host.memory"]
# severity = "warn"  # or "fail", or "off"
# tolerance_pct = 4"""


def learn_profile(node: Node, group: str | None = None) -> str:
    """Return the node's profile as commented TOML.

    With a `group`, the text is ready to be added to the server's profiles file.
    """
    if group is not None and not GROUP_NAME.fullmatch(group):
        raise PreflightError(GROUP_NAME_RULE)
    prefix = f"groups.{group}." if group else ""
    sections = [
        _format_heading(node, group),
        _format_table(f"{prefix}host", learn_host, node),
        _format_table(f"{prefix}pcie", learn_pcie, node),
        _format_table(f"{prefix}gpu", learn_gpu, node),
        _format_table(f"{prefix}rdma", learn_rdma, node),
        _format_table(f"{prefix}ainic", learn_ainic, node),
        _format_software(f"{prefix}software", node),
        FOOTER.format(prefix=prefix),
    ]
    return "\n\n".join(filter(None, sections))


def learn_host(node: Node) -> HostProfile:
    """Learn the host's memory, CPUs, NUMA nodes and boot flags. Keep the profile's mounts."""
    host, numa = node.facts.host, node.facts.numa
    return HostProfile(
        memory_gib=_if_readable(lambda: round(need(need(host).memory_bytes) / GIB, 1)) or None,
        cpus=_if_readable(lambda: len(need(need(host).cpus_online))),
        numa_nodes=_if_readable(lambda: len(nodes_with_cpus(need(numa)))),
        boot_flags=_if_readable(lambda: need(need(host).boot_flags)) or None,
        mounts=node.profile.host.mounts,
    )


def learn_pcie(node: Node) -> PcieProfile:
    """Learn the width and speed of the weakest PCIe link to any GPU, and to any NIC."""
    devices = (_if_readable(lambda: each_device(node)) or {}).values()
    gpus = [device for device in devices if device.gpu]
    nics = [device for device in devices if not device.gpu]

    def lowest(devices: list[Device], measure: Measure, use_max: bool = False) -> float | None:
        routes = (route_to(device.address, node) for device in devices)
        links = [link for route in routes for link in measure_links(route, measure, node)]
        values = [need(link.maximum) if use_max else link.current for link in links]
        return min(values, default=None)

    return PcieProfile(
        gpu_width=_if_readable(lambda: lowest(gpus, widths)),
        # An idle GPU may slow its link to save power, so take the link's maximum speed.
        gpu_speed_gts=_if_readable(lambda: lowest(gpus, speeds, use_max=True)),
        nic_width=_if_readable(lambda: lowest(nics, widths)),
        nic_speed_gts=_if_readable(lambda: lowest(nics, speeds)),
    )


def learn_gpu(node: Node) -> GpuProfile:
    """Learn the number of GPUs, and their model, partition modes, power cap and links."""
    if not (gpus := node.facts.known_gpus):
        return GpuProfile()
    health = known(node.facts.gpu_health) or GpuHealth()
    all_vitals = [node.facts.known_vitals(gpu.address) for gpu in gpus]

    def readings(field: str) -> list[Any]:
        return [getattr(vitals, field, None) for vitals in all_vitals]

    peer_sets = map(known, health.xgmi_peers.values())
    has_nvlink = all(get_vendor(gpu).interconnect == "NVLink" for gpu in gpus)
    nvlink_states = map(known, readings("links")) if has_nvlink else ()
    # The second die of a package has no power cap of its own.
    power_caps = [cap for cap in readings("cap_watts") if cap is not None]
    return GpuProfile(
        count=len(gpus),
        model=_common_value(gpu.model for gpu in gpus),
        compute_partition=_common_value(readings("compute_partition")),
        memory_partition=_common_value(readings("memory_partition")),
        power_cap_watts=_common_value(power_caps) or None,
        xgmi_peers=_common_value(None if peers is None else len(peers) for peers in peer_sets),
        nvlinks=_common_value(states.count("U") if states else None for states in nvlink_states),
    )


def learn_rdma(node: Node) -> RdmaProfile:
    """Learn which RDMA ports are rails, and their rate, MTU and addressing."""
    rails = (_if_readable(lambda: each_port(node)) or {}).values()
    ports = [rail.port for rail in rails if isinstance(rail, Rail) and not _is_not_for_jobs(rail)]
    if not ports:
        return RdmaProfile(ignore=node.profile.rdma.ignore)
    active = [port for port in ports if port.active]
    roce_ports = [port for port in active if port.is_roce]
    methods = _if_readable(lambda: gpu_direct_methods(node)) or {}
    working = [cast(GpuDirectKind, name) for name, works in methods.items() if works is True]
    return RdmaProfile(
        rails=[port.name for port in ports],
        ignore=node.profile.rdma.ignore,
        rate_gbps=_common_value(port.rate for port in active),
        mtu=_common_value(port.mtu for port in roce_ports),
        # Rails without addresses are more often a mistake than a choice, so never learn false.
        routed=_common_value(map(has_usable_gid, roce_ports)) or None,
        gid_index=_learn_gid_index(node, roce_ports),
        gpu_direct=working[0] if working else None,
    )


def learn_ainic(node: Node) -> AinicProfile:
    """Learn the number of AI NICs, and their flow control and congestion control."""
    found = _if_readable(lambda: each_rail_card(node)) or {}
    cards = [card for card in found.values() if isinstance(card, RailCard)]
    has_pfc = _if_readable(lambda: _common_value(not pfc_problem(card.nicctl) for card in cards))
    has_dcqcn = _if_readable(lambda: _common_value(not devices_without_dcqcn(c) for c in cards))
    return AinicProfile(
        count=len(known(node.facts.ainics) or []) or None,
        pfc=has_pfc or None,
        dcqcn=has_dcqcn or None,
        traffic_class=_if_readable(lambda: _learn_traffic_class(node, cards)),
    )


def _is_not_for_jobs(rail: Rail) -> bool:
    """Return whether a port is set up unlike the rails, as a good node's storage port is."""
    if not rail.port.active:
        return False
    better = [faster_peers(rail), peers_with_majority_mtu(rail)]
    if rail.port.is_roce and not has_usable_gid(rail.port):
        better.append(list(filter(has_usable_gid, rail.peers)))
    return any(ports and rail.role_given_peers(len(ports)) is not PortRole.RAIL for ports in better)


def _learn_gid_index(node: Node, roce_ports: list[Port]) -> int | None:
    """Return the GID index that the site pins, if it works. Unpinned, a GID may move harmlessly."""
    index = _nccl_setting(node, "NCCL_IB_GID_INDEX")
    if index is None or index >= DEFAULT_GID_SLOTS:
        return None
    return index if _common_value(has_usable_gid(port, index) for port in roce_ports) else None


def _learn_traffic_class(node: Node, cards: list[RailCard]) -> int | None:
    """Return the traffic class that the site sets, or else the only one that is lossless."""
    all_qos = [need(card.nicctl.qos) for card in cards]
    traffic_class = _nccl_setting(node, "NCCL_IB_TC")
    dscps = _common_value(qos.lossless_dscps for qos in all_qos) or ()
    if traffic_class is None and len(dscps) == 1:
        traffic_class = dscps[0] << 2  # the DSCP is the upper six bits
    if traffic_class is None or traffic_class > 255 or not all_qos:
        return None
    is_lossy = any(traffic_class_problem(traffic_class, qos) for qos in all_qos)
    return None if is_lossy else traffic_class


def _nccl_setting(node: Node, name: str) -> int | None:
    settings = need(node.facts.rdma).settings.readable(name)
    return next((setting.number for setting in settings), None)


def _if_readable(read: Callable[[], T]) -> T | None:
    """Return what `read` returns, or None if it is unreadable or does not apply to this node."""
    try:
        return read()
    except (GapError, SkipError):
        return None


def _common_value(readings: Iterable[Reading[T]]) -> T | None:
    """Return the value that all the readings have, or None if they differ or one is missing."""
    values = {known(reading) for reading in readings}
    return values.pop() if len(values) == 1 else None


def _format_heading(node: Node, group: str | None) -> str:
    identity, time = node.facts.identity, node.facts.time
    source = f"{identity.name}, a simulated node," if identity.simulated else identity.name
    lines = [f"# Learnt from {source} on {time:%Y-%m-%d}. Review it, and keep it in git."]
    if group:
        lines.append(f"[groups.{group}]")
        lines.append(f"nodes = {_format_value(identity.name)}  # a host list: n[001-064]")
    return "\n".join(lines)


def _format_table(name: str, learn: Callable[[Node], Table], node: Node) -> str:
    """Return one table, with each key's description above it. An empty table gives no text."""
    try:
        table = learn(node)
    except GapError as error:
        return f"# [{name}] is left out: {_format_value(str(error))}"
    values = table.model_dump(mode="json", exclude_defaults=True)
    lines = [f"[{name}]"] if values else []
    for key, value in values.items():
        lines.append(f"# {type(table).model_fields[key].description}")
        lines.append(f"{key} = {_format_value(value)}")
    return "\n".join(lines)


def _format_software(name: str, node: Node) -> str:
    lines = [f"[{name}]", "# Each list holds the accepted versions, and may use *."]
    for component, versions in (known(node.facts.software) or {}).items():
        if isinstance(versions, list) and component != "os":  # its name changes harmlessly
            lines.append(f"{component} = {_format_value(versions)}")
    return "\n".join(lines)


def _format_value(value: object) -> str:
    """Format a string, a number or a list of them, which TOML writes as JSON does."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
