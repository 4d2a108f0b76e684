"""Lossless Ethernet on AI NICs. No one set-up is right, so these look for a consistent one."""

from collections import Counter
from collections.abc import Iterable

from preflight.checks.ainic.checks import RailCard, each_rail_card
from preflight.checks.ainic.nicctl import Card, Qos
from preflight.checks.base import Node, NotApplicableError, Outcome, check, fail, ok, warn
from preflight.checks.rdma.rails import NOT_A_RAIL
from preflight.machine.readings import known, need

_REAPPLY = "Apply the site's nicctl settings again, and at every boot: a power cycle loses them."


@check("ainic.pfc", each_rail_card, reads="`nicctl show port`, `nicctl show qos`")
def pfc(card: RailCard | None, node: Node) -> Outcome:
    """Without priority flow control, a busy fabric drops packets and collectives crawl."""
    if card is None:
        return NOT_A_RAIL
    expected = node.profile.ainic.pfc
    if expected is False:
        return ok("the profile asks for no lossless priority")
    problem = pfc_problem(card.told)
    if problem is None:
        return ok(f"priority {_listed(need(card.told.qos).lossless)} is lossless")
    if expected or card.is_odd_one_out(lambda other: pfc_problem(other) is None):
        return fail(problem, _REAPPLY)
    return warn(problem, f"{_REAPPLY} For a lossy fabric, set ainic.pfc = false in a profile.")


def pfc_problem(card: Card) -> str | None:
    uplinks = need(card.uplinks)
    for uplink in [uplink for uplink in uplinks if uplink.up] or uplinks[:1]:
        if uplink.pause_type != "PFC":
            return f"{uplink.name} has pause type {uplink.pause_type}, expected PFC"
        if not uplink.pauses_both_ways:
            return f"{uplink.name} has TX or RX pause disabled, expected both enabled"
    qos = need(card.qos)
    if not qos.no_drop:
        return "has no lossless priority, expected one"
    if unpaused := qos.no_drop - qos.paused:
        return f"PFC is off for no-drop priority {_listed(unpaused)}, expected on"
    return None


@check("ainic.dcqcn", each_rail_card, reads="`nicctl show dcqcn`")
def dcqcn(card: RailCard | None, node: Node) -> Outcome:
    """A NIC without congestion control does not slow down, and gets its neighbours paused."""
    if card is None:
        return NOT_A_RAIL
    expected = node.profile.ainic.dcqcn
    if expected is False:
        return ok("the profile asks for no DCQCN")
    if off := without_dcqcn(card):
        message = f"DCQCN is disabled on {', '.join(off)}, expected enabled"
        if expected:
            return fail(message, _REAPPLY)
        return warn(message, f"{_REAPPLY} If that is meant, set ainic.dcqcn = false in a profile.")
    own = need(card.told.dcqcn).cnp_dscp
    others = (known(other.dcqcn) for other in card.everyone)
    dscps = Counter(other.cnp_dscp for other in others if other and other.cnp_dscp is not None)
    if own is not None and own != (usual := dscps.most_common(1)[0][0]):
        return warn(f"sends CNPs with DSCP {own}, expected {usual} like the other cards", _REAPPLY)
    return ok("DCQCN is enabled")


def without_dcqcn(card: RailCard) -> list[str]:
    """Its RDMA devices that lack it, leaving out virtual functions that are no rails."""
    enabled = need(card.told.dcqcn).enabled
    used = [rail.port.nic.name for rail in card.rails if rail.port.nic.name in enabled]
    return [device for device in used or enabled if not enabled[device]]


@check(
    "ainic.traffic_class",
    each_rail_card,
    reads="`nicctl show qos`, and its dscp-to-purpose; NCCL_IB_TC",
)
def traffic_class(card: RailCard | None, node: Node) -> Outcome:
    """PFC protects a job only if its traffic class lands in the lossless priority on every NIC."""
    if card is None:
        return NOT_A_RAIL
    if node.profile.ainic.pfc is False:
        return ok("the profile asks for no lossless priority")
    qos = need(card.told.qos)
    if not qos.lossless:
        raise NotApplicableError("the card has no lossless priority")
    if (forced := need(card.told.data_dscp)) is not None:
        return _forced(forced, qos, card, node)
    if (stated := node.profile.ainic.traffic_class) is not None:
        if problem := lossy_because(stated, qos):
            return fail(f"traffic class {stated} {problem}", _remedy(qos))
        return ok(f"traffic class {stated} is lossless")
    settings = need(node.facts.rdma).settings.every("NCCL_IB_TC")
    classes = [(setting, setting.number) for setting in settings if setting.number is not None]
    for setting, number in classes:
        if problem := lossy_because(number, qos):
            is_sure = setting.is_site_wide and _works_on_most(number, card)
            return (fail if is_sure else warn)(f"{setting} {problem}", _remedy(qos))
    return ok(f"{classes[-1][0]} is lossless") if classes else _agreement(card, qos)


def _forced(dscp: int, qos: Qos, card: RailCard, node: Node) -> Outcome:
    """The card's own class for data replaces whichever a job asks for."""
    if not (problem := lossy_because(dscp << 2, qos)):
        return ok(f"the card gives all data DSCP {dscp}, which is lossless")
    wanted, lossless = node.profile.ainic, min(qos.lossless_dscps, default=0) << 2
    is_sure = wanted.pfc or wanted.traffic_class is not None or _works_on_most(lossless, card)
    return (fail if is_sure else warn)(
        f"the class that the card forces on all data {problem}",
        "Give the purpose `data` a lossless DSCP with `nicctl update qos dscp-to-purpose`.",
    )


def lossy_because(traffic_class: int, qos: Qos) -> str | None:
    dscp = traffic_class >> 2  # the low bits are ECN's
    if qos.classification != "DSCP":
        return f"is not looked at: the card classifies by {qos.classification}, expected DSCP"
    priority = qos.priorities.get(dscp, 0)
    if priority in qos.lossless:
        return None
    return f"is DSCP {dscp}, which lands in priority {priority}, expected {_listed(qos.lossless)}"


def _works_on_most(traffic_class: int, card: RailCard) -> bool:
    def works(other: Card) -> bool:
        forced = need(other.data_dscp)
        used = traffic_class if forced is None else forced << 2
        return not lossy_because(used, need(other.qos))

    return card.is_odd_one_out(works)


def _agreement(card: RailCard, qos: Qos) -> Outcome:
    """With the jobs' class unknown, one class at least has to suit every card."""
    if qos.classification != "DSCP":
        return warn(f"classifies by {qos.classification}, expected DSCP", _REAPPLY)
    if not qos.lossless_dscps:
        return warn("no DSCP lands in the lossless priority, expected one", _REAPPLY)
    seen = f"DSCP {_listed(qos.lossless_dscps)} is lossless"
    everyone = (known(other.qos) for other in card.everyone)
    choices = Counter(other.lossless_dscps for other in everyone if other and other.lossless_dscps)
    ((usual, _),) = choices.most_common(1)
    if set(usual).isdisjoint(qos.lossless_dscps):
        verdict = fail if _works_on_most(usual[0] << 2, card) else warn
        return verdict(f"{seen}, expected {_listed(usual)} like the other cards", _REAPPLY)
    return ok(f"{seen}; set ainic.traffic_class in a profile to check the jobs' class against it")


def _remedy(qos: Qos) -> str:
    if qos.classification != "DSCP" or not qos.lossless_dscps:
        return _REAPPLY
    return (
        f"On this card NCCL_IB_TC={qos.lossless_dscps[0] << 2} is lossless. Use it, or: {_REAPPLY}"
    )


def _listed(numbers: Iterable[int]) -> str:
    ordered = [str(number) for number in sorted(numbers)]
    return ", ".join(ordered if len(ordered) <= 8 else [*ordered[:3], "...", ordered[-1]])
