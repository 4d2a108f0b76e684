"""Which RDMA ports jobs depend on. A dead rail breaks a job; a dead spare does not."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeVar

from preflight.checks.base import Node, NotApplicableError, Outcome, fail, ok, once_per_node, warn
from preflight.checks.gpu.readings import Gpu
from preflight.checks.pcie.route_probe import Hop, Route
from preflight.checks.rdma.probe import Port
from preflight.checks.rdma.software_probe import DeviceList
from preflight.machine.readings import known, need

NO_DEVICE = "no RDMA device found"
NOT_A_RAIL = ok("jobs do not use it")
LIST_RAILS = "List the ports that jobs use as rdma.rails in a profile."


class Role(Enum):
    RAIL = auto()
    SPARE = auto()
    UNCLEAR = auto()


@dataclass(frozen=True)
class Rail:
    port: Port
    alike: list[Port]  # the rails of its kind, itself included
    is_declared: bool  # by the profile or the site's NCCL_IB_HCA, and not merely inferred
    gpus: int
    is_a_gpus_own: bool

    @property
    def is_certain(self) -> bool:
        return self.is_declared or self.is_a_gpus_own or len(self.alike) == self.gpus

    def role_beside(self, better: int) -> Role:
        """What to take it for, given that so many like rails have something that it lacks."""
        if self.is_declared:
            return Role.RAIL
        if _is_full_set(better, self.gpus) and not self.is_a_gpus_own:
            return Role.SPARE
        return Role.RAIL if self.is_certain and better > self.gpus / 2 else Role.UNCLEAR

    def falls_behind(self, better: int, message: str, remedy: str) -> Outcome:
        match self.role_beside(better):
            case Role.RAIL:
                return fail(message, remedy)
            case Role.SPARE:
                return NOT_A_RAIL
            case Role.UNCLEAR:
                return warn(message, f"{remedy} {LIST_RAILS}")


@once_per_node
def each_port(node: Node) -> dict[str, Rail | None]:
    """None for a spare. It is still reported, so that calling a port one clears its failures."""
    ports = need(node.facts.rdma).ports
    if not ports:
        raise NotApplicableError(NO_DEVICE)
    used, gpus, site = rails(node), _gpu_count(node), _site_list(node)
    own = _gpus_own_ports(node)
    found: dict[str, Rail | None] = dict.fromkeys(port.name for port in ports)
    for port in used:
        alike = [other for other in used if _family(other) == _family(port)]
        is_declared = node.profile.rdma.rails is not None or _is_spelt_out(port, site)
        found[port.name] = Rail(port, alike, is_declared, gpus, port.name in own)
    return found


@once_per_node
def rails(node: Node) -> list[Port]:
    """The ports that jobs use, up or down."""
    if (listed := node.profile.rdma.rails) is not None:
        return [port for port in need(node.facts.rdma).ports if port.name in listed]
    site = _site_list(node)
    ports = [
        port
        for port in _candidates(node)
        if port.active or known(port.state) is None or role_of(port, node) is Role.RAIL
    ]
    fabric = {port.name for port in _fabric(ports, _gpu_count(node))} | _gpus_own_ports(node)
    return [p for p in ports if p.name in fabric or not p.active or _is_spelt_out(p, site)]


def role_of(port: Port, node: Node) -> Role:
    """Returns whether a port that is down is a rail. The profile and NCCL_IB_HCA decide first."""
    if (listed := node.profile.rdma.rails) is not None:
        return Role.RAIL if port.name in listed else Role.SPARE
    if all(other.name != port.name for other in _selected(node)):
        return Role.SPARE
    return _inferred_role(port, node)


def _inferred_role(port: Port, node: Node) -> Role:
    """Infers a down port's role from the node's layout. The first rule that applies decides."""
    ports, gpus = _candidates(node), len(need(node.facts.gpus).devices)
    active = Counter(_family(other) for other in ports if other.active)
    active_peers, most_active = active[_family(port)], max(active.values(), default=0)
    same_kind = sum(_family(other) == _family(port) for other in ports)

    serves_most_gpus = active_peers > gpus / 2
    is_surplus = most_active >= gpus > 0 or port not in ports
    is_named = _is_spelt_out(port, _site_list(node))
    has_address = any(gid.routable for gid in known(port.gids) or [])
    was_up = bool(known(port.times_downed))
    rules = [
        # It is the only port on its GPU's PCIe switch.
        (port.name in _gpus_own_ports(node) and serves_most_gpus, Role.RAIL),
        # Every GPU has a port without this one, which someone may still have used.
        (is_surplus and (is_named or has_address or was_up), Role.UNCLEAR),
        (is_surplus, Role.SPARE),
        # There is one port of its kind for each GPU.
        (same_kind >= gpus > 0 and serves_most_gpus, Role.RAIL),
        (is_named, Role.RAIL),
        # Another kind outnumbers it, as the fabric's ports do a front-end card's.
        (most_active > same_kind, Role.UNCLEAR),
        (has_address, Role.RAIL),
        # The unused half of a dual-port card may well have come up once at boot.
        (was_up and active_peers > 1, Role.RAIL),
    ]
    return next((role for applies, role in rules if applies), Role.UNCLEAR)


@once_per_node
def _gpus_own_ports(node: Node) -> set[str]:
    """Where most GPUs share a PCIe switch with exactly one port of one kind: those ports."""
    gpus, switch_above = known(node.facts.gpus), node.facts.switch_above
    beside = defaultdict(list)
    for port in _candidates(node):
        beside[switch_above(port.nic.address)].append(port)
    switches = filter(None, (switch_above(gpu.address) for gpu in (gpus.devices if gpus else [])))
    alone = [beside[switch][0] for switch in switches if len(beside[switch]) == 1]
    families = Counter(map(_family, alone))
    return {port.name for port in alone if families[_family(port)] > _gpu_count(node) / 2}


def _fabric(ports: list[Port], gpus: int) -> list[Port]:
    """Leaves out storage and front-end ports, where the others are enough for every GPU."""
    bandwidth: dict[object, float] = {}
    for port in ports:
        bandwidth[_family(port)] = bandwidth.get(_family(port), 0) + (known(port.rate) or 0)
    most = max(bandwidth.values(), default=0)
    widest = [port for port in ports if bandwidth[_family(port)] == most]
    if len(widest) < gpus or any(known(port.rate) is None for port in ports):
        return ports
    top_rate = max((need(port.rate) for port in widest), default=0)
    fastest = [port for port in widest if port.rate == top_rate]
    return fastest if _is_full_set(len(fastest), gpus) else widest


def _is_full_set(ports: int, gpus: int) -> bool:
    return ports >= gpus > 0 and ports % gpus == 0


def _gpu_count(node: Node) -> int:
    gpus = known(node.facts.gpus)
    return len(gpus.devices) if gpus else 0


@once_per_node
def _candidates(node: Node) -> list[Port]:
    """The ports that may be rails, up or down.

    Where each GPU has a port on its PCIe switch, ports on no switch are left out unless they are
    faster, and so are dual-port cards on one. On a DGX those are for storage. A switch with no GPU
    may have lost it, so its port stays.
    """
    ports, gpus, switch_above = _selected(node), known(node.facts.gpus), node.facts.switch_above
    switches = Counter(switch_above(gpu.address) for gpu in (gpus.devices if gpus else []))
    on_card = Counter(str(port.nic.address)[:-1] for port in ports)
    kept = {p.name for p in ports if not switches or _is_spelt_out(p, _site_list(node))}
    for switch in {*switches, *(switch_above(port.nic.address) for port in ports)}:
        count = switches[switch]
        beside = [port for port in ports if switch and switch_above(port.nic.address) == switch]
        if len(beside) < count:
            return ports
        single = [port for port in beside if on_card[str(port.nic.address)[:-1]] == 1]
        kept.update(port.name for port in (single if len(single) >= count else beside))
    fastest = max(ports, key=lambda p: (known(p.rate) or 0, p.name in kept), default=None)
    return [p for p in ports if p.name in kept] if fastest and fastest.name in kept else ports


@once_per_node
def _selected(node: Node) -> list[Port]:
    ports = [port for port in need(node.facts.rdma).ports if not port.manages_nvswitch]
    site = _site_list(node)
    selected = [port for port in ports if site and site.selects(port.nic.name, port.number)]
    return selected or ports  # a list that selects nothing is a mistake, and no evidence


@once_per_node
def _site_list(node: Node) -> DeviceList | None:
    """A user's own NCCL_IB_HCA may neither drain a node nor hide a dead rail."""
    settings = need(node.facts.rdma).settings.readable("NCCL_IB_HCA")
    return next((DeviceList.parse(s.value) for s in settings if s.is_site_wide), None)


def _is_spelt_out(port: Port, site: DeviceList | None) -> bool:
    return site is not None and site.spells_out(port.nic.name, port.number)


def _family(port: Port) -> tuple[str | None, ...]:
    return known(port.nic.driver), known(port.nic.model), known(port.link_layer)


# MERGED: Which rail each GPU uses. Device numbers say nothing about it; PCIe ancestry does.


Part = TypeVar("Part")


@dataclass(frozen=True)
class Partner:
    port: Port
    route: Route
    switch_ports: list[Hop]  # by which traffic between the two enters the switch that they share
    lower_bridges: list[Hop]  # between those and the two, such as the ones inside an MI300X

    @property
    def shares(self) -> str:
        return "switch" if self.switch_ports else "root complex"


def route_to(address: str, node: Node) -> Route:
    return need(need(node.facts.routes)[address])


def nearest(
    ours: Route, parts: Iterable[tuple[Part, str | None]], node: Node
) -> tuple[Part, Route] | None:
    """Of the parts at these addresses, the nearest under the same root complex; first of equals."""
    routes = [(part, route_to(address, node)) for part, address in parts if address]
    near = [pair for pair in routes if ours.root_complex == pair[1].root_complex != ""]
    return max(near, key=lambda pair: ours.shared_hops(pair[1]), default=None)


def nearest_gpu(port: Port, gpus: Iterable[Gpu], node: Node) -> Gpu | None:
    if port.nic.address is None:
        return None
    found = nearest(route_to(port.nic.address, node), ((gpu, gpu.address) for gpu in gpus), node)
    return found[0] if found else None


def partner_of(gpu: Gpu, node: Node) -> Partner | None:
    """The nearest rail."""
    ours = route_to(gpu.address, node)
    found = nearest(ours, ((port, port.nic.address) for port in rails(node)), node)
    if not found:
        return None
    port, theirs = found
    shared = ours.shared_hops(theirs)
    sides = [route.hops[shared:-1] for route in (ours, theirs) if shared >= 2]
    ports, lower = [hop for s in sides for hop in s[:1]], [hop for s in sides for hop in s[1:]]
    return Partner(port, theirs, ports, lower)
