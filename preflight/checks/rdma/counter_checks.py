"""Flaps and errors on RDMA ports, as rates. The default thresholds are rules of thumb."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from statistics import median

from preflight.checks.base import (
    Node,
    NotApplicableError,
    Outcome,
    Tested,
    check,
    fail,
    ok,
    unknown,
    warn,
)
from preflight.checks.facts import Facts
from preflight.checks.kernel.rules import LINK_DOWN
from preflight.checks.rdma.probe import CEILINGS, TROUBLES, Port, Trouble
from preflight.checks.rdma.rails import NOT_A_RAIL, Rail, each_port
from preflight.checks.trends import Growth, growth
from preflight.machine.readings import GapError, Reading, is_absent, known, need

# Links bounce, and count errors, while a node boots and its network is set up.
BRING_UP_SECONDS = 300
BRING_UP_FLAPS = 5
HOUR = 3600
RECENT_SECONDS = 600
WATCHED_SECONDS = 300  # an agent that has been running always has a reading this old
# A dead peer or a crowded fabric troubles all rails alike, and is no fault of this node.
TIMES_THE_OTHER_RAILS = 10

CHECK_CABLE = "Clean or replace the cable and transceiver, and read the switch port's counters."
_CHECK_PATH = "Test this rail against several other nodes, and check PFC on its switch port."
_REMEDIES = {
    Trouble.DEVICE: "Look for the NIC's errors in the kernel log; reseat or replace it.",
    Trouble.CABLE: CHECK_CABLE,
    Trouble.TIMEOUT: _CHECK_PATH,
    Trouble.LOSS: _CHECK_PATH,
}


@check(
    "rdma.flaps",
    each_port,
    reads="each port's link_downed, and its interface's carrier_down_count",
    tested=Tested.LIVE,
)
def flaps(
    rail: Rail | None, node: Node, *, warn_flaps: float = 1, fail_flaps: float = 3
) -> Outcome:
    """A link that keeps dropping is up when looked at, and kills the job a minute later."""
    if rail is None:
        return NOT_A_RAIL
    port = rail.port
    if is_absent(port.times_downed) and is_absent(port.carrier_losses):
        raise NotApplicableError("the driver does not count link flaps")
    is_blind = port.times_downed == CEILINGS["link_downed"] and known(port.carrier_losses) is None
    drops = _drops_while_watched(port, node)
    if drops and drops.count and drops.count >= min(warn_flaps, fail_flaps):
        verdict = fail if drops.count >= fail_flaps and rail.is_certain else warn
        return verdict(f"{_went_down(drops)}, expected to stay up", CHECK_CABLE)
    if is_blind:
        return _blind(["link_downed"])
    if drops and drops.seconds >= WATCHED_SECONDS:
        return ok(_went_down(drops))
    # The total is all that there is to go by, so this only warns: it may be long over.
    total = rise(replace(node, earlier=()), lambda _: _times_down(port), harmless=BRING_UP_FLAPS)
    if total.count > BRING_UP_FLAPS and total.count * HOUR / total.seconds >= warn_flaps:
        return warn(f"{_went_down(total)}, expected under {warn_flaps:g} an hour", CHECK_CABLE)
    undated = _drops_of_unknown_age(rail, node)
    if undated > BRING_UP_FLAPS and undated >= warn_flaps:
        return warn(
            f"{_went_down(total)}, {undated} of them perhaps just now, expected to stay up",
            f"See when in `journalctl -k` or the switch's log. If it was lately: {CHECK_CABLE}",
        )
    return ok(_went_down(total))


def _times_down(port: Port) -> Reading[int]:
    """The higher of a port's two counts. A RoCE driver may show link_downed and never raise it."""
    downed, losses = port.times_downed, port.carrier_losses
    counts = [count for count in (downed, losses) if isinstance(count, int)]
    if downed == CEILINGS["link_downed"] and isinstance(losses, int):
        return losses
    return max(counts) if counts else downed if is_absent(losses) else losses


def _drops_while_watched(port: Port, node: Node) -> Growth | None:
    """How often the port went down between the recent passes, by the counter that saw most."""
    seen = []
    for facts in (*(facts for facts in node.earlier if not _is_booting(facts)), node.facts):
        with suppress(GapError, LookupError):
            seen.append((node.seconds_since(facts), _same_port(facts, port)))
    found = []
    for readings in (
        [(age, then.times_downed) for age, then in seen],
        [(age, then.carrier_losses) for age, then in seen if then.interface == port.interface],
    ):
        counts = [(age, count) for age, count in readings if isinstance(count, int)]
        if len(counts) > 1 and counts[-1][0] == 0:
            # A count that fell was cleared, and has risen from zero.
            rises = (b - a if b >= a else b for (_, a), (_, b) in pairwise(counts))
            found.append(Growth(sum(rises), counts[0][0], since_boot=False))
    return max(found, key=lambda grown: (grown.count, grown.seconds), default=None)


def _drops_of_unknown_age(rail: Rail, node: Node) -> int:
    """The drops since boot that may be recent.

    That leaves out those that the kernel logged a while ago, and as many as every other rail has
    had, as from bring-up and switch reboots.
    """
    log, port = known(node.facts.kernel_log), rail.port
    old = sum(
        event.count
        for event in (log.events if log else ())
        if (event.latest.part, event.latest.meaning) == (port.nic.address, LINK_DOWN)
        and log
        and (log.age(event.latest.record) or 0) > RECENT_SECONDS
    )
    others = [known(_times_down(other)) for other in rail.alike if other is not port]
    shared = min((count for count in others if count is not None), default=0)
    return need(_times_down(port)) - max(old, shared)


def _went_down(drops: Growth) -> str:
    if not drops.count:
        return f"did not go down {drops.span}"
    return f"went down {'once' if drops.count == 1 else f'{drops.count} times'} {drops.span}"


@check("rdma.errors", each_port, reads="each port's counters and hw_counters", tested=Tested.LIVE)
def errors(
    rail: Rail | None,
    node: Node,
    *,
    damaged_per_minute: float = 10,
    timeouts_per_minute: float = 10,
    lost_per_minute: float = 1000,
) -> Outcome:
    """A rail that damages or loses packets spends its time sending them again."""
    if rail is None:
        return NOT_A_RAIL
    counters = need(rail.port.errors)
    if not counters:
        raise NotApplicableError("the driver keeps no error counter that we know")
    limits = {
        Trouble.DEVICE: 0,
        Trouble.CABLE: damaged_per_minute,
        Trouble.TIMEOUT: timeouts_per_minute,
        Trouble.LOSS: lost_per_minute,
    }
    full = [name for name, value in counters.items() if value == CEILINGS.get(name)]
    gaps = []
    for name in counters:
        trouble = TROUBLES[name]
        try:
            grown = _rise_of(name, rail.port, node, limits[trouble])
        except GapError as error:
            gaps += [] if name in full else [error]
            continue
        if grown.per_minute <= limits[trouble] or (name in full and grown.since_boot):
            continue
        if trouble in (Trouble.DEVICE, Trouble.CABLE) or _stands_out(name, grown, rail, node):
            expected = f"at most {limits[trouble]:g} a minute" if limits[trouble] else "none"
            seen = f"{trouble.value}: {name} rose by {grown.count} {grown.span}"
            return warn(f"{seen}, expected {expected}", _REMEDIES[trouble])
    if gaps:
        raise gaps[0]
    return _blind(full) if full else ok(f"none of {len(counters)} error counters points to a fault")


def rise(node: Node, counter: Callable[[Facts], Reading[int]], harmless: float) -> Growth:
    """`growth`, with what happened during bring-up spread over at least an hour.

    A total up to `harmless` needs no uptime to be judged.
    """
    settled = replace(node, earlier=[facts for facts in node.earlier if not _is_booting(facts)])
    try:
        grown = growth(settled, counter)
    except GapError:
        total = need(counter(node.facts))
        if total > harmless:
            raise
        grown = Growth(total, HOUR, since_boot=True)
    return replace(grown, seconds=max(grown.seconds, HOUR)) if grown.since_boot else grown


def _is_booting(facts: Facts) -> bool:
    uptime = known(facts.uptime)
    return uptime is not None and uptime < BRING_UP_SECONDS


def _rise_of(name: str, port: Port, node: Node, per_minute: float) -> Growth:
    return rise(node, lambda facts: need(_same_port(facts, port).errors)[name], per_minute * 60)


def _stands_out(name: str, grown: Growth, rail: Rail, node: Node) -> bool:
    others = []
    for port in rail.alike:
        if port is not rail.port and isinstance((known(port.errors) or {}).get(name), int):
            others.append(_rise_of(name, port, node, float("inf")).per_minute)
    return grown.per_minute > TIMES_THE_OTHER_RAILS * median(others or [0])


def _same_port(facts: Facts, port: Port) -> Port:
    return {other.name: other for other in need(facts.rdma).ports}[port.name]


def _blind(names: list[str]) -> Outcome:
    stuck = ", ".join(f"{name} is stuck at its ceiling of {CEILINGS[name]}" for name in names)
    return unknown(
        f"{stuck}, and is blind to anything new",
        "Clear the port's counters with `perfquery -R`, and see whether they rise again.",
    )
