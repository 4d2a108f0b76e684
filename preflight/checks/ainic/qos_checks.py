"""Checks lossless Ethernet on AI NICs: PFC, DCQCN and the traffic class.

No single configuration is right for every site, so these checks look for a consistent one.
"""

from collections import Counter
from collections.abc import Iterable

from preflight.checks.ainic.checks import RailCard, each_rail_card
from preflight.checks.ainic.nicctl import NicctlCard, Qos
from preflight.checks.base import Node, NotApplicableError, Outcome, check, fail, ok, warn
from preflight.checks.rdma.rails import NOT_A_RAIL
from preflight.machine.readings import known, need

_REAPPLY = "Reapply the site's nicctl settings, and do so at every boot: a power cycle loses them."


@check("ainic.pfc", each_rail_card, reads="`nicctl show port`, `nicctl show qos`")
def pfc(card: RailCard | None, node: Node) -> Outcome:
    """Check that every AI NIC has priority flow control (PFC) on for a no-drop priority. Without
    it, a busy fabric drops packets and collectives crawl.
    """
    if card is None:
        return NOT_A_RAIL
    expected = node.profile.ainic.pfc
    if expected is False:
        return ok("not required: the profile sets ainic.pfc = false")
    problem = pfc_problem(card.nicctl)
    if problem is None:
        return ok(f"priority {_format_numbers(need(card.nicctl.qos).lossless)} is lossless")
    if expected or card.is_outlier(lambda peer: pfc_problem(peer) is None):
        return fail(problem, _REAPPLY)
    return warn(problem, f"{_REAPPLY} For a lossy fabric, set ainic.pfc = false in a profile.")


@check("ainic.dcqcn", each_rail_card, reads="`nicctl show dcqcn`")
def dcqcn(card: RailCard | None, node: Node) -> Outcome:
    """Check that DCQCN congestion control is enabled on every AI NIC. A NIC without it does not
    slow down, and gets its neighbours paused.
    """
    if card is None:
        return NOT_A_RAIL
    expected = node.profile.ainic.dcqcn
    if expected is False:
        return ok("not required: the profile sets ainic.dcqcn = false")
    if disabled := devices_without_dcqcn(card):
        message = f"DCQCN is disabled on {', '.join(disabled)}, expected enabled"
        if expected:
            return fail(message, _REAPPLY)
        return warn(
            message, f"{_REAPPLY} If DCQCN is off by design, set ainic.dcqcn = false in a profile."
        )
    cnp_dscp = need(card.nicctl.dcqcn).cnp_dscp
    peers = (known(peer.dcqcn) for peer in card.peers)
    dscps = Counter(peer.cnp_dscp for peer in peers if peer and peer.cnp_dscp is not None)
    if cnp_dscp is not None and cnp_dscp != (usual := dscps.most_common(1)[0][0]):
        return warn(
            f"CNPs are sent with DSCP {cnp_dscp}, expected {usual} like the other cards", _REAPPLY
        )
    return ok("DCQCN is enabled")


@check(
    "ainic.traffic_class",
    each_rail_card,
    reads="`nicctl show qos`, and its dscp-to-purpose; NCCL_IB_TC",
)
def traffic_class(card: RailCard | None, node: Node) -> Outcome:
    """Check that the jobs' traffic class maps to a lossless priority on every AI NIC. Otherwise PFC
    does not protect their traffic.
    """
    if card is None:
        return NOT_A_RAIL
    if node.profile.ainic.pfc is False:
        return ok("not required: the profile sets ainic.pfc = false")
    qos = need(card.nicctl.qos)
    if not qos.lossless:
        raise NotApplicableError("the card has no lossless priority")
    if (forced := need(card.nicctl.data_dscp)) is not None:
        return _check_forced_dscp(forced, qos, card, node)
    if (expected := node.profile.ainic.traffic_class) is not None:
        if problem := traffic_class_problem(expected, qos):
            return fail(f"traffic class {expected} {problem}", _traffic_class_remedy(qos))
        return ok(f"traffic class {expected} is lossless")
    settings = need(node.facts.rdma).settings.need_all("NCCL_IB_TC")
    classes = [(setting, setting.number) for setting in settings if setting.number is not None]
    for setting, number in classes:
        if problem := traffic_class_problem(number, qos):
            is_certain = setting.is_site_wide and _is_lossless_on_most_cards(number, card)
            return (fail if is_certain else warn)(
                f"{setting} {problem}", _traffic_class_remedy(qos)
            )
    return ok(f"{classes[-1][0]} is lossless") if classes else _check_cards_agree(card, qos)


def pfc_problem(card: NicctlCard) -> str | None:
    """Describe what keeps PFC from working on a card, or return None if it works."""
    uplinks = need(card.uplinks)
    for uplink in [uplink for uplink in uplinks if uplink.up] or uplinks[:1]:
        if uplink.pause_type != "PFC":
            return f"{uplink.name} has pause type {uplink.pause_type}, expected PFC"
        if not uplink.pauses_both_ways:
            return f"{uplink.name} has TX or RX pause disabled, expected both enabled"
    qos = need(card.qos)
    if not qos.no_drop:
        return "the card has no lossless priority, expected one"
    if unpaused := qos.no_drop - qos.paused:
        return f"PFC is off for no-drop priority {_format_numbers(unpaused)}, expected on"
    return None


def devices_without_dcqcn(card: RailCard) -> list[str]:
    """Return the card's RDMA devices that have DCQCN off, except unused virtual functions."""
    enabled = need(card.nicctl.dcqcn).enabled
    used = [rail.port.nic.name for rail in card.rails if rail.port.nic.name in enabled]
    return [device for device in used or enabled if not enabled[device]]


def traffic_class_problem(traffic_class: int, qos: Qos) -> str | None:
    """Describe why a traffic class is not lossless on a card, or return None if it is."""
    dscp = traffic_class >> 2  # the two low bits are ECN
    if qos.classification != "DSCP":
        return f"is ignored: the card classifies by {qos.classification}, expected DSCP"
    priority = qos.priorities.get(dscp, 0)
    if priority in qos.lossless:
        return None
    expected = _format_numbers(qos.lossless)
    return f"is DSCP {dscp}, which maps to priority {priority}, expected {expected}"


def _check_forced_dscp(dscp: int, qos: Qos, card: RailCard, node: Node) -> Outcome:
    """Check the DSCP that the card forces on all data, which overrides a job's traffic class."""
    if not (problem := traffic_class_problem(dscp << 2, qos)):
        return ok(f"the card marks all data with DSCP {dscp}, which is lossless")
    is_required = node.profile.ainic.pfc or node.profile.ainic.traffic_class is not None
    lossless_class = min(qos.lossless_dscps, default=0) << 2
    is_certain = is_required or _is_lossless_on_most_cards(lossless_class, card)
    return (fail if is_certain else warn)(
        f"the traffic class that the card forces on all data {problem}",
        "Give the purpose `data` a lossless DSCP with `nicctl update qos dscp-to-purpose`.",
    )


def _is_lossless_on_most_cards(traffic_class: int, card: RailCard) -> bool:
    def is_lossless(peer: NicctlCard) -> bool:
        forced = need(peer.data_dscp)
        used = traffic_class if forced is None else forced << 2
        return not traffic_class_problem(used, need(peer.qos))

    return card.is_outlier(is_lossless)


def _check_cards_agree(card: RailCard, qos: Qos) -> Outcome:
    """Check that the card shares a lossless DSCP with the others, as the jobs' class is unknown."""
    if qos.classification != "DSCP":
        return warn(f"the card classifies by {qos.classification}, expected DSCP", _REAPPLY)
    if not qos.lossless_dscps:
        return warn("no DSCP maps to the lossless priority, expected one", _REAPPLY)
    seen = f"DSCP {_format_numbers(qos.lossless_dscps)} is lossless"
    peers = (known(peer.qos) for peer in card.peers)
    choices = Counter(peer.lossless_dscps for peer in peers if peer and peer.lossless_dscps)
    ((usual, _),) = choices.most_common(1)
    if set(usual).isdisjoint(qos.lossless_dscps):
        verdict = fail if _is_lossless_on_most_cards(usual[0] << 2, card) else warn
        return verdict(f"{seen}, expected {_format_numbers(usual)} like the other cards", _REAPPLY)
    return ok(f"{seen}; set ainic.traffic_class in a profile to check the jobs' class against it")


def _traffic_class_remedy(qos: Qos) -> str:
    if qos.classification != "DSCP" or not qos.lossless_dscps:
        return _REAPPLY
    return f"Use NCCL_IB_TC={qos.lossless_dscps[0] << 2}, which is lossless here. Or: {_REAPPLY}"


def _format_numbers(numbers: Iterable[int]) -> str:
    ordered = [str(number) for number in sorted(numbers)]
    return ", ".join(ordered if len(ordered) <= 8 else [*ordered[:3], "...", ordered[-1]])
