"""RDMA ports: state, rate and MTU."""

from preflight.checks.base import Node, NotApplicableError, Outcome, Tested, check, fail, ok, warn
from preflight.checks.rdma.probe import Gid, Port, rdma_mtu
from preflight.checks.rdma.rails import (
    LIST_RAILS,
    NO_DEVICE,
    NOT_A_RAIL,
    Rail,
    Role,
    each_port,
    role_of,
)
from preflight.machine.readings import known, need

# A port that is down shows either its last rate or a driver's stand-in, which is at most this.
STAND_IN_GBPS = 40


def each_port_or_missing_rail(node: Node) -> dict[str, Port | None]:
    rdma = need(node.facts.rdma)
    expected = (r for r in node.profile.rdma.rails or [] if r.split(":")[0] not in rdma.ignored)
    ports: dict[str, Port | None] = dict.fromkeys(expected)
    ports.update((port.name, port) for port in rdma.ports)
    if not ports:
        raise NotApplicableError(NO_DEVICE)
    return ports


@check(
    "rdma.link",
    each_port_or_missing_rail,
    reads="each port's state and phys_state",
    tested=Tested.LIVE,
)
def link(port: Port | None, node: Node) -> Outcome:
    """With one rail down, a collective hangs or squeezes through another GPU's NIC."""
    if port is None:
        return fail(
            "not among the RDMA devices, expected as a rail",
            "Check that the card is on the PCI bus and that its RDMA driver is loaded.",
        )
    state, physical = need(port.state), known(port.physical_state)
    if port.active:
        return ok(f"port {port.number} is {state}")
    seen = f"port {port.number} is {state}" + (f" ({physical})" if physical else "")
    match role_of(port, node):
        case Role.RAIL:
            return fail(f"{seen}, expected ACTIVE", _remedy(state, physical))
        case Role.SPARE:
            return ok(f"{seen}, and is a spare")
        case Role.UNCLEAR:
            return warn(
                f"{seen}, expected ACTIVE unless it is a spare",
                f"{LIST_RAILS} {_remedy(state, physical)}",
            )


def _remedy(state: str, physical: str | None) -> str:
    if physical == "Disabled":
        return "Bring the interface up; if it is up, check the cable."
    if state in ("INIT", "ARMED"):
        return "The link is up but not configured: check the subnet manager."
    return "Check the cable, the transceiver and the switch port."


@check("rdma.rate", each_port, reads="each port's rate", tested=Tested.LIVE)
def rate(rail: Rail | None, node: Node) -> Outcome:
    """A link that trained at a lower rate stays ACTIVE, and sets the pace of every collective."""
    if rail is None:
        return NOT_A_RAIL
    gbps = need(running(rail).rate)
    seen = f"runs at {gbps:g} Gb/s"
    remedy = "Reseat or replace the cable, and check the speed set on the switch port."
    if expected := node.profile.rdma.rate_gbps:
        return fail(f"{seen}, expected {expected:g}", remedy) if gbps < expected else ok(seen)
    if faster := faster_than(rail):
        message = f"{seen}, expected {need(faster[0].rate):g} like {faster[0].name}"
        return rail.falls_behind(len(faster), message, remedy)
    return ok(seen)


@check("rdma.mtu", each_port, reads="the MTU of each RoCE port's interface", tested=Tested.LIVE)
def mtu(rail: Rail | None, node: Node) -> Outcome:
    """Peers whose RDMA MTUs differ hang or fail, though each looks fine alone."""
    if rail is None:
        return NOT_A_RAIL
    port = running_roce(rail)
    size, interface = need(port.mtu), need(port.interface)
    seen = f"{interface} has MTU {size} ({rdma_mtu(size)} for RDMA)"

    def remedy(wanted: int) -> str:
        return f"Run `ip link set {interface} mtu {wanted}`, and fix the network configuration."

    if expected := node.profile.rdma.mtu:
        if rdma_mtu(size) != rdma_mtu(expected):
            return fail(f"{seen}, expected {expected}", remedy(expected))
    elif others := with_the_usual_mtu(rail):
        usual = need(others[0].mtu)
        message = f"{seen}, expected {usual} like {others[0].name}"
        return rail.falls_behind(len(others), message, remedy(usual))
    return ok(seen)


def faster_than(rail: Rail) -> list[Port]:
    """The like rails that are faster, fastest first."""

    def gbps(port: Port) -> float:
        shown = known(port.rate) or 0
        return shown if port.active or shown > STAND_IN_GBPS else 0

    faster = (other for other in rail.alike if gbps(other) > gbps(rail.port))
    return sorted(faster, key=gbps, reverse=True)


def with_the_usual_mtu(rail: Rail) -> list[Port]:
    """The like rails with the commonest RDMA MTU, unless this is one. The larger wins a tie."""
    by_mtu: dict[int, list[Port]] = {}
    for port in rail.alike:
        if size := known(port.mtu):
            by_mtu.setdefault(rdma_mtu(size), []).append(port)
    _, usual = max(by_mtu.items(), key=lambda item: (len(item[1]), item[0]), default=(0, []))
    return [] if rail.port in usual else usual


def running(rail: Rail) -> Port:
    need(rail.port.state)
    if not rail.port.active:
        raise NotApplicableError("the port is down")
    return rail.port


def running_roce(rail: Rail) -> Port:
    need(rail.port.link_layer)
    if not rail.port.is_roce:
        raise NotApplicableError("only for RoCE ports")
    return running(rail)


# MERGED: The addresses of RoCE ports.


_FLAT = "If the fabric is one flat network, set rdma.routed = false in a profile."


@check(
    "rdma.gid",
    each_port,
    reads="each RoCE port's gids and gid_attrs; NCCL_IB_GID_INDEX",
    tested=Tested.LIVE,
)
def gid(rail: Rail | None, node: Node) -> Outcome:
    """Without a routable RoCE v2 GID where the job looks for it, connections time out."""
    if rail is None:
        return NOT_A_RAIL
    gids = need(running_roce(rail).gids)
    best = next((entry for entry in gids if entry.usable), None)
    if best is None:
        for entry in gids:
            if entry.routable:
                need(entry.kind)
        if node.profile.rdma.routed is not False or not gids:
            return _unaddressed(rail, node)
        best = gids[0]

    pinned = node.profile.rdma.gid_index
    if pinned is not None and (wrong := _wrong_at(pinned, gids, node)):
        return fail(f"jobs pin GID index {pinned}, which {wrong}", _repin(best))
    for pin in need(node.facts.rdma).settings.every("NCCL_IB_GID_INDEX"):
        if pin.number is not None and (wrong := _wrong_at(pin.number, gids, node)):
            # A filled slot that is alike on every rail may be the site's working choice.
            is_empty = all(entry.index != pin.number for entry in gids)
            is_odd = any(has_usable_gid(other, pin.number) for other in rail.alike)
            is_sure = pin.is_site_wide and rail.is_certain and (is_empty or is_odd)
            return (fail if is_sure else warn)(f"{pin}, but that slot {wrong}", _repin(best))
    if pinned is None and (missed := _missed_unless_pinned(gids, node)):
        return missed
    return ok(f"GID {best.index} is {best} ({need(best.kind)})")


def _missed_unless_pinned(gids: list[Gid], node: Node) -> Outcome | None:
    """Left to choose, RCCL looks only at one address family, and else takes the link-local GID 0.

    A job may set either variable itself, so this only warns.
    """
    settings, usable = need(node.facts.rdma).settings, [entry for entry in gids if entry.usable]
    families = [setting.value for setting in settings.every("NCCL_IB_ADDR_FAMILY")] or ["AF_INET"]
    is_pinned = any(pin.number is not None for pin in settings.every("NCCL_IB_GID_INDEX"))
    if is_pinned or node.profile.rdma.routed is False or any(g.family in families for g in usable):
        return None
    return warn(
        f"its only address is {usable[0]}, and RCCL looks for {families[0]}, expected a match",
        f"Set NCCL_IB_ADDR_FAMILY={usable[0].family} or NCCL_IB_GID_INDEX={usable[0].index} for "
        "all jobs. If they pin it themselves, set rdma.gid_index in a profile.",
    )


def has_usable_gid(port: Port, index: int | None = None) -> bool:
    return any(entry.usable and index in (None, entry.index) for entry in known(port.gids) or [])


def _unaddressed(rail: Rail, node: Node) -> Outcome:
    message = "has no routable RoCE v2 GID, expected one"
    remedy = f"Give {known(rail.port.interface) or 'its interface'} an IP address."
    addressed = sum(map(has_usable_gid, rail.alike))
    if node.profile.rdma.routed and rail.role_beside(addressed) is not Role.SPARE:
        return fail(message, remedy)
    if addressed:
        return rail.falls_behind(addressed, message, remedy)
    return warn(message, f"{remedy} {_FLAT}")


def _wrong_at(index: int, gids: list[Gid], node: Node) -> str | None:
    entry = next((entry for entry in gids if entry.index == index), None)
    if entry is None:
        return "is empty, expected a routable RoCE v2 GID"
    if entry.usable or node.profile.rdma.routed is False:
        return None
    what = need(entry.kind) if entry.routable else "link-local"
    return f"holds {entry} ({what}), expected a routable RoCE v2 GID"


def _repin(best: Gid) -> str:
    family = "" if best.family == "AF_INET" else f" and set NCCL_IB_ADDR_FAMILY={best.family}"
    return (
        f"{best} is at index {best.index}. Remove the pin{family}, since NCCL 2.21 and later then "
        "find it; if a flap moved it, bring the interface down and up while no job runs."
    )
