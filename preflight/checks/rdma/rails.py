"""Works out which RDMA ports are rails, and which rail is nearest to each GPU.

A rail is a port that jobs depend on. A dead rail breaks a job, and a dead spare does not. GPUs and
rails are paired by their place in the PCIe tree, since device numbers say nothing about it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeVar

from preflight.checks.base import Node, Outcome, SkipError, fail, ok, once_per_node, warn
from preflight.checks.gpu.readings import Gpu
from preflight.checks.pcie.probe import Hop, Route
from preflight.checks.rdma.probe import Port
from preflight.checks.rdma.software_probe import DeviceList
from preflight.machine.missing_readings import known, need
from preflight.model.remedy import Remedy

NO_DEVICE = "no RDMA device found"
NOT_A_RAIL = ok("not checked, because jobs do not use it")
LIST_RAILS = "List the ports that jobs use as rdma.rails in a profile."

Part = TypeVar("Part")


class PortRole(Enum):
    """Whether jobs depend on a port. If that is unclear, a fault on it only warns."""

    RAIL = auto()
    SPARE = auto()
    UNCLEAR = auto()


@dataclass(frozen=True)
class Rail:
    """A port that jobs use, with the evidence for that."""

    port: Port
    peers: list[Port]  # the node's rails of the same model, including this one
    is_declared: bool  # by the profile or the site's NCCL_IB_HCA, rather than inferred
    gpus: int  # how many the node has
    is_paired_with_gpu: bool  # it is the only port on a GPU's PCIe switch

    @property
    def is_certain(self) -> bool:
        """Whether the evidence that jobs use this port is strong enough to fail a node."""
        return self.is_declared or self.is_paired_with_gpu or len(self.peers) == self.gpus

    def role_given_peers(self, better_peers: int) -> PortRole:
        """Return this port's role, given how many of its peers have something that it lacks."""
        if self.is_declared:
            return PortRole.RAIL
        if _is_full_set(better_peers, self.gpus) and not self.is_paired_with_gpu:
            return PortRole.SPARE
        is_rail = self.is_certain and better_peers > self.gpus / 2
        return PortRole.RAIL if is_rail else PortRole.UNCLEAR

    def deviation(self, better_peers: int, message: str, remedy: Remedy) -> Outcome:
        """Return the outcome for a port that is worse than some peers, according to its role."""
        match self.role_given_peers(better_peers):
            case PortRole.RAIL:
                return fail(message, remedy)
            case PortRole.SPARE:
                return NOT_A_RAIL
            case PortRole.UNCLEAR:
                return warn(message, remedy.plus(LIST_RAILS))


@dataclass(frozen=True)
class NearestRail:
    """The rail nearest to a GPU, and the PCIe bridges between the two."""

    port: Port
    route: Route
    switch_ports: list[Hop]  # where the GPU's and the NIC's traffic enters their shared switch
    lower_bridges: list[Hop]  # below those ports, such as the bridges inside an MI300X

    @property
    def shares(self) -> str:
        return "switch" if self.switch_ports else "root complex"


@once_per_node
def each_port(node: Node) -> dict[str, Rail | Outcome]:
    """Return every port by name. A spare passes, so that its earlier failures clear."""
    ports = need(node.facts.rdma).ports
    if not ports:
        raise SkipError(NO_DEVICE)
    used, paired, gpus = rails(node), _ports_paired_with_gpus(node), len(node.facts.known_gpus)
    by_name: dict[str, Rail | Outcome] = {port.name: NOT_A_RAIL for port in ports}
    for port in used:
        peers = [other for other in used if _port_model(other) == _port_model(port)]
        is_declared = node.profile.rdma.rails is not None or _is_named_by_site(port, node)
        by_name[port.name] = Rail(port, peers, is_declared, gpus, port.name in paired)
    return by_name


@once_per_node
def rails(node: Node) -> list[Port]:
    """Return the ports that jobs use, whether up or down."""
    if (listed := node.profile.rdma.rails) is not None:
        return [port for port in need(node.facts.rdma).ports if port.name in listed]
    ports = [
        port
        for port in _candidate_ports(node)
        if port.active or known(port.state) is None or down_port_role(port, node) is PortRole.RAIL
    ]
    fabric = {port.name for port in _compute_fabric(ports, len(node.facts.known_gpus))}
    fabric |= _ports_paired_with_gpus(node)
    fabric |= {port.name for port in ports if not port.active or _is_named_by_site(port, node)}
    return [port for port in ports if port.name in fabric]


def down_port_role(port: Port, node: Node) -> PortRole:
    """Return the role of a port that is down. The profile and NCCL_IB_HCA decide first."""
    if (listed := node.profile.rdma.rails) is not None:
        return PortRole.RAIL if port.name in listed else PortRole.SPARE
    if all(other.name != port.name for other in _selected_ports(node)):
        return PortRole.SPARE
    return _inferred_role(port, node)


def route_to(address: str, node: Node) -> Route:
    """Return the PCIe route from the root complex to a device."""
    return need(need(node.facts.routes)[address])


def nearest_gpu(port: Port, gpus: Iterable[Gpu], node: Node) -> Gpu | None:
    """Return the GPU nearest to a port, if any is under the same root complex."""
    if port.nic.address is None:
        return None
    found = _nearest(route_to(port.nic.address, node), ((gpu, gpu.address) for gpu in gpus), node)
    return found[0] if found else None


def nearest_rail(gpu: Gpu, node: Node) -> NearestRail | None:
    """Return the rail nearest to a GPU, if any is under the same root complex."""
    route = route_to(gpu.address, node)
    found = _nearest(route, ((port, port.nic.address) for port in rails(node)), node)
    if not found:
        return None
    port, nic_route = found
    shared = route.shared_hops(nic_route)
    # A shared switch takes two hops: a root port, and the switch's upstream port.
    sides = [side.hops[shared:-1] for side in (route, nic_route) if shared >= 2]
    switch_ports = [hop for side in sides for hop in side[:1]]
    return NearestRail(port, nic_route, switch_ports, [hop for side in sides for hop in side[1:]])


def _nearest(
    route: Route, parts: Iterable[tuple[Part, str | None]], node: Node
) -> tuple[Part, Route] | None:
    """Return the part under the same root complex that shares the most hops with `route`."""
    routes = [(part, route_to(address, node)) for part, address in parts if address]
    root = route.root_complex
    near = [(part, other) for part, other in routes if root and other.root_complex == root]
    return max(near, key=lambda pair: route.shared_hops(pair[1]), default=None)


def _inferred_role(port: Port, node: Node) -> PortRole:
    """Infer a down port's role from the node's layout. The first rule that applies decides."""
    ports, gpus = _candidate_ports(node), len(need(node.facts.gpus).devices)
    active = Counter(_port_model(other) for other in ports if other.active)
    active_peers, most_active = active[_port_model(port)], max(active.values(), default=0)
    same_model = sum(_port_model(other) == _port_model(port) for other in ports)

    serves_most_gpus = active_peers > gpus / 2
    is_surplus = most_active >= gpus > 0 or port not in ports
    is_named = _is_named_by_site(port, node)
    has_address = any(gid.routable for gid in known(port.gids) or [])
    was_up = bool(known(port.times_downed))
    rules = [
        # It is the only port on its GPU's PCIe switch.
        (port.name in _ports_paired_with_gpus(node) and serves_most_gpus, PortRole.RAIL),
        # Every GPU has a port without this one, though there may be signs that it was in use.
        (is_surplus and (is_named or has_address or was_up), PortRole.UNCLEAR),
        (is_surplus, PortRole.SPARE),
        # There is one port of its model for each GPU.
        (same_model >= gpus > 0 and serves_most_gpus, PortRole.RAIL),
        (is_named, PortRole.RAIL),
        # Another model has more active ports, so this may be a front-end card.
        (most_active > same_model, PortRole.UNCLEAR),
        (has_address, PortRole.RAIL),
        # The unused half of a dual-port card may well have come up once at boot.
        (was_up and active_peers > 1, PortRole.RAIL),
    ]
    return next((role for applies, role in rules if applies), PortRole.UNCLEAR)


@once_per_node
def _ports_paired_with_gpus(node: Node) -> set[str]:
    """Return the ports that are alone on a GPU's PCIe switch, if most GPUs have one like it."""
    gpus, switch_above = node.facts.known_gpus, node.facts.switch_above
    on_switch = defaultdict(list)
    for port in _candidate_ports(node):
        on_switch[switch_above(port.nic.address)].append(port)
    switches = filter(None, (switch_above(gpu.address) for gpu in gpus))
    sole_ports = [on_switch[switch][0] for switch in switches if len(on_switch[switch]) == 1]
    models = Counter(map(_port_model, sole_ports))
    return {port.name for port in sole_ports if models[_port_model(port)] > len(gpus) / 2}


def _compute_fabric(ports: list[Port], gpus: int) -> list[Port]:
    """Leave out storage and front-end ports, if the remaining ports are enough for every GPU."""
    bandwidth: dict[object, float] = defaultdict(float)
    for port in ports:
        bandwidth[_port_model(port)] += known(port.rate) or 0
    top_bandwidth = max(bandwidth.values(), default=0)
    main_ports = [port for port in ports if bandwidth[_port_model(port)] == top_bandwidth]
    if len(main_ports) < gpus or any(known(port.rate) is None for port in ports):
        return ports
    top_rate = max((need(port.rate) for port in main_ports), default=0)
    fastest = [port for port in main_ports if port.rate == top_rate]
    return fastest if _is_full_set(len(fastest), gpus) else main_ports


def _is_full_set(ports: int, gpus: int) -> bool:
    """Return whether every GPU can have the same number of these ports."""
    return ports >= gpus > 0 and ports % gpus == 0


@once_per_node
def _candidate_ports(node: Node) -> list[Port]:
    """Return the ports that may be rails, whether up or down.

    Where each GPU has a port on its PCIe switch, dual-port cards and ports on no switch are left
    out unless they are faster. On a DGX those are for storage. A switch without a GPU may have lost
    it, so its port stays.
    """
    ports, switch_above = _selected_ports(node), node.facts.switch_above
    gpus_on_switch = Counter(switch_above(gpu.address) for gpu in node.facts.known_gpus)
    ports_on_card = Counter(map(_card_address, ports))
    kept = {port.name for port in ports if not gpus_on_switch or _is_named_by_site(port, node)}
    for switch in {*gpus_on_switch, *(switch_above(port.nic.address) for port in ports)}:
        gpus = gpus_on_switch[switch]
        on_switch = [port for port in ports if switch and switch_above(port.nic.address) == switch]
        if len(on_switch) < gpus:
            return ports
        single = [port for port in on_switch if ports_on_card[_card_address(port)] == 1]
        kept.update(port.name for port in (single if len(single) >= gpus else on_switch))
    fastest = max(ports, key=lambda port: (known(port.rate) or 0, port.name in kept), default=None)
    if fastest and fastest.name in kept:
        return [port for port in ports if port.name in kept]
    return ports


def _card_address(port: Port) -> str:
    """Return the port's PCI address without the function, which all ports of a card share."""
    return str(port.nic.address)[:-1]


@once_per_node
def _selected_ports(node: Node) -> list[Port]:
    """Return the ports that the site's NCCL_IB_HCA selects, or all if it is not set."""
    rdma = need(node.facts.rdma)
    ports = [port for port in rdma.ports if port.name not in rdma.nvswitch_ports]
    site = _site_device_list(node)
    selected = [port for port in ports if site and site.selects(port.nic.name, port.number)]
    return selected or ports  # a list that selects nothing is a mistake, so it is ignored


@once_per_node
def _site_device_list(node: Node) -> DeviceList | None:
    """Return the site's NCCL_IB_HCA. A user's must neither drain a node nor hide a dead rail."""
    settings = need(node.facts.rdma).settings.readable("NCCL_IB_HCA")
    return next((DeviceList.parse(hca.value) for hca in settings if hca.is_site_wide), None)


def _is_named_by_site(port: Port, node: Node) -> bool:
    site = _site_device_list(node)
    return site is not None and site.names_explicitly(port.nic.name, port.number)


def _port_model(port: Port) -> tuple[str | None, ...]:
    return known(port.nic.driver), known(port.nic.model), known(port.link_layer)
