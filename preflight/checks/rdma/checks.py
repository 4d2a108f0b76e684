"""Checks the link state, rate, MTU and addresses of RDMA ports, and Slingshot links."""

from preflight.checks.base import Node, Outcome, SkipError, Tested, check, fail, ok, warn
from preflight.checks.rdma.probe import Gid, Port, SlingshotInterface, rdma_mtu
from preflight.checks.rdma.rails import (
    LIST_RAILS,
    NO_DEVICE,
    PortRole,
    Rail,
    down_port_role,
    each_port,
)
from preflight.machine.missing_readings import known, need
from preflight.model.remedy import Remedy

# A port that is down shows either its last rate or a driver's placeholder, which is at most this.
MAX_PLACEHOLDER_GBPS = 40


def ports_and_missing_rails(node: Node) -> dict[str, Port | None]:
    """Return every port by name, and None for each rail in the profile that does not exist."""
    rdma = need(node.facts.rdma)
    listed = node.profile.rdma.rails or []
    expected = (name for name in listed if name.split(":")[0] not in rdma.ignored)
    ports: dict[str, Port | None] = dict.fromkeys(expected)
    ports.update((port.name, port) for port in rdma.ports)
    if not ports:
        raise SkipError(NO_DEVICE)
    return ports


@check(
    "rdma.link",
    ports_and_missing_rails,
    reads="each port's state and phys_state",
    tested=Tested.LIVE,
)
def link(port: Port | None, node: Node) -> Outcome:
    """Check that every rail's port is ACTIVE. With one rail down, a collective hangs or squeezes
    through another GPU's NIC.
    """
    if port is None:
        remedy = Remedy(
            "inspect", "Check that the card is on the PCI bus and that its RDMA driver is loaded."
        )
        return fail("the RDMA device is missing, expected it because rdma.rails lists it", remedy)
    state = need(port.state)
    seen = f"port {port.number} is {state}"
    if port.active:
        return ok(seen)
    if physical_state := known(port.physical_state):
        seen += f" ({physical_state})"
    remedy = Remedy("inspect", "Check the cable, the transceiver and the switch port.")
    if physical_state == "Disabled":
        remedy = Remedy(
            "inspect", "Check whether the interface was taken down. If it is up, check the cable."
        )
    elif state in ("INIT", "ARMED"):
        remedy = Remedy("inspect", "The link is up but not configured: check the subnet manager.")
    match down_port_role(port, node):
        case PortRole.RAIL:
            return fail(f"{seen}, expected ACTIVE", remedy)
        case PortRole.SPARE:
            return ok(f"{seen}, but jobs do not use it")
        case PortRole.UNCLEAR:
            return warn(f"{seen}, expected ACTIVE unless it is a spare", remedy.plus(LIST_RAILS))


@check("rdma.rate", each_port, reads="each port's rate", tested=Tested.LIVE)
def rate(rail: Rail, node: Node) -> Outcome:
    """Check that every rail runs at the expected rate. A link that trained at a lower rate stays
    ACTIVE, and slows every collective.
    """
    gbps = need(_active_port(rail).rate)
    seen = f"the link runs at {gbps:g} Gb/s"
    remedy = Remedy(
        "inspect", "Reseat or replace the cable, and check the speed set on the switch port."
    )
    if expected := node.profile.rdma.rate_gbps:
        return fail(f"{seen}, expected {expected:g}", remedy) if gbps < expected else ok(seen)
    if faster := faster_peers(rail):
        message = f"{seen}, expected {need(faster[0].rate):g} like {faster[0].name}"
        return rail.deviation(len(faster), message, remedy)
    return ok(seen)


@check("rdma.mtu", each_port, reads="the MTU of each RoCE port's interface", tested=Tested.LIVE)
def mtu(rail: Rail, node: Node) -> Outcome:
    """Check that every RoCE rail has the expected MTU. Connections between ports with different
    RDMA MTUs hang or fail, though each port looks fine alone.
    """
    port = _active_roce_port(rail)
    size, interface = need(port.mtu), need(port.interface)
    seen = f"{interface} has MTU {size} ({rdma_mtu(size)} for RDMA)"

    def set_to(size: int) -> Remedy:
        text = f"Run `ip link set {interface} mtu {size}`, and fix the network configuration."
        return Remedy("configure", text)

    if expected := node.profile.rdma.mtu:
        if rdma_mtu(size) != rdma_mtu(expected):
            return fail(f"{seen}, expected {expected}", set_to(expected))
    elif majority := peers_with_majority_mtu(rail):
        usual = need(majority[0].mtu)
        message = f"{seen}, expected {usual} like {majority[0].name}"
        return rail.deviation(len(majority), message, set_to(usual))
    return ok(seen)


@check(
    "rdma.gid",
    each_port,
    reads="each RoCE port's gids and gid_attrs; NCCL_IB_GID_INDEX",
    tested=Tested.LIVE,
)
def gid(rail: Rail, node: Node) -> Outcome:
    """Check that every RoCE rail has a routable RoCE v2 GID at the index that jobs use. Without
    one, connections time out.
    """
    gids = need(_active_roce_port(rail).gids)
    best = next((entry for entry in gids if entry.usable), None)
    if best is None:
        for entry in gids:
            if entry.routable:
                need(entry.kind)  # a GID whose type is unreadable may be usable
        if node.profile.rdma.routed is not False or not gids:
            return _no_address(rail, node)
        best = gids[0]

    pinned = node.profile.rdma.gid_index
    if pinned is not None and (problem := _gid_index_problem(pinned, gids, node)):
        return fail(f"jobs use GID index {pinned}, which {problem}", _gid_index_remedy(best))
    for pin in need(node.facts.rdma).settings.need_all("NCCL_IB_GID_INDEX"):
        if pin.number is not None and (problem := _gid_index_problem(pin.number, gids, node)):
            # An entry that is equally unusable on every rail may be the site's working choice.
            is_empty = all(entry.index != pin.number for entry in gids)
            works_elsewhere = any(has_usable_gid(peer, pin.number) for peer in rail.peers)
            is_certain = pin.is_site_wide and rail.is_certain and (is_empty or works_elsewhere)
            verdict = fail if is_certain else warn
            return verdict(f"{pin}, but that index {problem}", _gid_index_remedy(best))
    if pinned is None and (mismatch := _address_family_mismatch(gids, node)):
        return mismatch
    return ok(f"GID {best.index} is {best} ({need(best.kind)})")


def each_slingshot_link(node: Node) -> dict[str, SlingshotInterface]:
    """Return the Slingshot interfaces that the profile does not ignore."""
    ignored = node.profile.rdma.ignore
    interfaces = {hsn.name: hsn for hsn in need(node.facts.slingshot) if hsn.name not in ignored}
    if not interfaces:
        raise SkipError("no Slingshot interface found")
    return interfaces


@check("rdma.slingshot", each_slingshot_link, reads="operstate and speed of each hsnN interface")
def slingshot(hsn: SlingshotInterface, node: Node) -> Outcome:
    """Check that every Slingshot link is up at full speed. libfabric gives each rank its nearest
    NIC, so a job needs all of them.
    """
    remedy = Remedy(
        "inspect",
        f"Check its cable and switch port. If it is a spare, add {hsn.name} to rdma.ignore.",
    )
    if (state := need(hsn.state)) not in ("up", "unknown"):
        return fail(f"the link is {state}, expected up", remedy)
    if expected := node.profile.rdma.rate_gbps:
        gbps = need(hsn.megabits) / 1000
    else:
        gbps = (known(hsn.megabits) or 0) / 1000
        peers = each_slingshot_link(node).values()
        expected = max(known(peer.megabits) or 0 for peer in peers) / 1000
    if 0 < gbps < expected:
        return fail(f"the link runs at {gbps:g} Gb/s, expected {expected:g}", remedy)
    return ok(f"the link is {state}")


def faster_peers(rail: Rail) -> list[Port]:
    """Return the rails of the same model that are faster than this one, fastest first."""

    def gbps(port: Port) -> float:
        shown = known(port.rate) or 0
        return shown if port.active or shown > MAX_PLACEHOLDER_GBPS else 0

    faster = (peer for peer in rail.peers if gbps(peer) > gbps(rail.port))
    return sorted(faster, key=gbps, reverse=True)


def peers_with_majority_mtu(rail: Rail) -> list[Port]:
    """Return the peers with the commonest RDMA MTU (the larger in a tie), if the rail lacks it."""
    by_mtu: dict[int, list[Port]] = {}
    for port in rail.peers:
        if size := known(port.mtu):
            by_mtu.setdefault(rdma_mtu(size), []).append(port)
    _, majority = max(by_mtu.items(), key=lambda item: (len(item[1]), item[0]), default=(0, []))
    return [] if rail.port in majority else majority


def has_usable_gid(port: Port, index: int | None = None) -> bool:
    """Return whether a port has a routable RoCE v2 GID, at `index` if one is given."""
    return any(entry.usable and index in (None, entry.index) for entry in known(port.gids) or [])


def _active_port(rail: Rail) -> Port:
    """Return the rail's port. Skip the check if it is down, since rdma.link reports that."""
    need(rail.port.state)
    if not rail.port.active:
        raise SkipError("the port is down")
    return rail.port


def _active_roce_port(rail: Rail) -> Port:
    need(rail.port.link_layer)
    if not rail.port.is_roce:
        raise SkipError("applies only to RoCE ports")
    return _active_port(rail)


def _no_address(rail: Rail, node: Node) -> Outcome:
    message = "the port has no routable RoCE v2 GID, expected one"
    remedy = Remedy(
        "configure", f"Give {known(rail.port.interface) or 'its interface'} an IP address."
    )
    addressed_peers = sum(map(has_usable_gid, rail.peers))
    if node.profile.rdma.routed and rail.role_given_peers(addressed_peers) is not PortRole.SPARE:
        return fail(message, remedy)
    if addressed_peers:
        return rail.deviation(addressed_peers, message, remedy)
    advice = "If the fabric is one flat network, set rdma.routed = false in a profile."
    return warn(message, remedy.plus(advice))


def _address_family_mismatch(gids: list[Gid], node: Node) -> Outcome | None:
    """Warn if RCCL, left to choose a GID, would find none of the port's usable ones.

    It searches only one address family, and otherwise takes the link-local GID 0. A job may set
    the family or the index itself, so this does not fail.
    """
    settings = need(node.facts.rdma).settings
    usable = [entry for entry in gids if entry.usable]
    families = [family.value for family in settings.need_all("NCCL_IB_ADDR_FAMILY")] or ["AF_INET"]
    is_pinned = any(pin.number is not None for pin in settings.need_all("NCCL_IB_GID_INDEX"))
    is_found = any(entry.family in families for entry in usable)
    if is_pinned or is_found or node.profile.rdma.routed is False:
        return None
    first = usable[0]
    return warn(
        f"the port's address {first} is {first.family}, expected {families[0]}, "
        "the family that RCCL looks for",
        Remedy(
            "configure",
            f"Set NCCL_IB_ADDR_FAMILY={first.family} or NCCL_IB_GID_INDEX={first.index} for all "
            "jobs. If jobs set the index themselves, set rdma.gid_index in a profile.",
        ),
    )


def _gid_index_problem(index: int, gids: list[Gid], node: Node) -> str | None:
    """Describe what is wrong with the GID at an index, or return None if jobs can use it."""
    entry = next((entry for entry in gids if entry.index == index), None)
    if entry is None:
        return "is empty, expected a routable RoCE v2 GID"
    if entry.usable or node.profile.rdma.routed is False:
        return None
    kind = need(entry.kind) if entry.routable else "link-local"
    return f"holds {entry} ({kind}), expected a routable RoCE v2 GID"


def _gid_index_remedy(best: Gid) -> Remedy:
    family = "" if best.family == "AF_INET" else f" and set NCCL_IB_ADDR_FAMILY={best.family}"
    return Remedy(
        "configure",
        f"{best} is at index {best.index}. Unset NCCL_IB_GID_INDEX{family}: NCCL 2.21 and later "
        "find the GID themselves. If a link flap moved it, bring the interface down and up while "
        "no job runs.",
    )
