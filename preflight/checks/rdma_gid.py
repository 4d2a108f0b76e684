"""The addresses of RoCE ports."""

from preflight.checks.base import Node, Outcome, Tested, check, fail, ok, warn
from preflight.checks.rails import NOT_A_RAIL, Rail, Role, each_port
from preflight.checks.rdma import running_roce
from preflight.probes.rdma import Port
from preflight.probes.rdma_gids import Gid
from preflight.readings import known, need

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
