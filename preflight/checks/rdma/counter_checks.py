"""Checks how fast link flaps and errors accumulate on RDMA ports, by rule-of-thumb limits."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from statistics import median

from preflight.checks.base import (
    NO_FAILURE,
    CounterGrowth,
    Node,
    Outcome,
    SkipError,
    Tested,
    check,
    fail,
    ok,
    unknown,
    warn,
)
from preflight.checks.facts import Facts
from preflight.checks.kernel.rules import LINK_DOWN
from preflight.checks.rdma.probe import COUNTER_MAXIMUMS, ERROR_COUNTERS, ErrorKind, Port
from preflight.checks.rdma.rails import Rail, each_port
from preflight.machine.missing_readings import GapError, Reading, is_absent, known, need
from preflight.model.remedy import Remedy

# Links bounce, and count errors, while a node boots and its network is set up.
BRING_UP_SECONDS = 300
BRING_UP_FLAPS = 5
HOUR = 3600
RECENT_SECONDS = 600
MIN_HISTORY_SECONDS = 300  # a running agent always has a reading this old
# A dead remote node or a congested fabric affects all rails alike, and is not this node's fault. So
# timeouts and losses count only at this many times the median of the node's other rails.
OUTLIER_FACTOR = 10

CHECK_CABLE = Remedy(
    "inspect", "Clean or replace the cable and transceiver, and read the switch port's counters."
)
_CHECK_PATH = Remedy(
    "inspect", "Test this rail against several other nodes, and check PFC on its switch port."
)
_CHECK_NIC = Remedy(
    "inspect", "Look for the NIC's errors in the kernel log, then reseat or replace it."
)


@check(
    "rdma.flaps",
    each_port,
    reads="each port's link_downed, and its interface's carrier_down_count",
    tested=Tested.LIVE,
)
def flaps(rail: Rail, node: Node, *, warn_flaps: float = 1, fail_flaps: float = 3) -> Outcome:
    """Check that no rail keeps going down and up. A flapping link is up when it is checked, and
    kills the job a minute later.
    """
    port = rail.port
    if is_absent(port.times_downed) and is_absent(port.carrier_losses):
        raise SkipError("the driver does not count link flaps")
    recent = _recent_flaps(port, node)
    if recent and recent.count and recent.count >= min(warn_flaps, fail_flaps):
        verdict = fail if recent.count >= fail_flaps and rail.is_certain else warn
        return verdict(f"{_format_flaps(recent)}, expected it to stay up", CHECK_CABLE)
    if node.failures_only:
        return NO_FAILURE
    if port.times_downed == COUNTER_MAXIMUMS["link_downed"] and known(port.carrier_losses) is None:
        return _saturated(["link_downed"])
    if recent and recent.seconds >= MIN_HISTORY_SECONDS:
        return ok(_format_flaps(recent))
    return _check_flaps_since_boot(rail, node, warn_flaps)


@check(
    "rdma.errors",
    each_port,
    reads="each port's counters and hw_counters",
    tested=Tested.LIVE,
    before_job=False,
)
def errors(
    rail: Rail,
    node: Node,
    *,
    damaged_per_minute: float = 10,
    timeouts_per_minute: float = 10,
    lost_per_minute: float = 1000,
) -> Outcome:
    """Check that no rail's error counters are rising fast. A rail that damages or loses packets
    spends its time sending them again.
    """
    counters = need(rail.port.errors)
    if not counters:
        raise SkipError("the driver has no error counter that Preflight knows")
    limits_and_remedies = {
        ErrorKind.DEVICE: (0, _CHECK_NIC),
        ErrorKind.CABLE: (damaged_per_minute, CHECK_CABLE),
        ErrorKind.TIMEOUT: (timeouts_per_minute, _CHECK_PATH),
        ErrorKind.LOSS: (lost_per_minute, _CHECK_PATH),
    }
    saturated = [name for name, value in counters.items() if value == COUNTER_MAXIMUMS.get(name)]
    gaps = []
    for name in counters:
        kind = ERROR_COUNTERS[name]
        limit, remedy = limits_and_remedies[kind]
        try:
            increase = _counter_growth(name, rail.port, node, limit)
        except GapError as error:
            if name not in saturated:
                gaps.append(error)
            continue
        if increase.per_minute <= limit or (name in saturated and increase.since_boot):
            continue
        if kind in (ErrorKind.DEVICE, ErrorKind.CABLE) or _is_outlier(name, increase, rail, node):
            expected = f"at most {limit:g} a minute" if limit else "none"
            seen = f"{kind.value}: {name} rose by {increase.count} {increase.span}"
            return warn(f"{seen}, expected {expected}", remedy)
    if gaps:
        raise gaps[0]
    if saturated:
        return _saturated(saturated)
    return ok(f"none of {len(counters)} error counters points to a fault")


def growth_after_bring_up(
    node: Node, counter: Callable[[Facts], Reading[int]], harmless: float
) -> CounterGrowth:
    """Return a counter's recent growth, ignoring readings taken while the node was booting.

    A total since boot is spread over at least an hour, so that errors during bring-up give no high
    rate. A total of at most `harmless` can thus be evaluated even if the uptime is unreadable.
    """
    try:
        increase = replace(node, earlier=_after_bring_up(node)).counter_growth(counter)
    except GapError:
        total = need(counter(node.facts))
        if total > harmless:
            raise
        increase = CounterGrowth(total, HOUR, since_boot=True)
    if increase.since_boot:
        return replace(increase, seconds=max(increase.seconds, HOUR))
    return increase


def _check_flaps_since_boot(rail: Rail, node: Node, warn_flaps: float) -> Outcome:
    """Evaluate the total without history. This only warns, as the flapping may be long over."""
    only_now = replace(node, earlier=())
    total = growth_after_bring_up(only_now, lambda _: _flap_count(rail.port), BRING_UP_FLAPS)
    seen = _format_flaps(total)
    if total.count > BRING_UP_FLAPS and total.count * HOUR / total.seconds >= warn_flaps:
        return warn(f"{seen}, expected under {warn_flaps:g} an hour", CHECK_CABLE)
    undated = _undated_flaps(rail, node)
    if undated > BRING_UP_FLAPS and undated >= warn_flaps:
        return warn(
            f"{seen}, and {undated} of those may be recent, expected it to stay up",
            CHECK_CABLE.plus("There is no need if `journalctl -k` shows that the flaps are old."),
        )
    return ok(seen)


def _flap_count(port: Port) -> Reading[int]:
    """Return the higher of a port's two flap counters. A RoCE driver may leave link_downed at 0."""
    downed, losses = port.times_downed, port.carrier_losses
    if downed == COUNTER_MAXIMUMS["link_downed"] and isinstance(losses, int):
        return losses
    if counts := [count for count in (downed, losses) if isinstance(count, int)]:
        return max(counts)
    return downed if is_absent(losses) else losses


def _recent_flaps(port: Port, node: Node) -> CounterGrowth | None:
    """Count the flaps across the recent check runs, using the counter that rose most."""
    history = []
    for facts in (*_after_bring_up(node), node.facts):
        with suppress(GapError, LookupError):
            history.append((node.seconds_since(facts), _same_port(facts, port)))
    increases = []
    for readings in (
        [(age, past.times_downed) for age, past in history],
        [(age, past.carrier_losses) for age, past in history if past.interface == port.interface],
    ):
        ages = [age for age, count in readings if isinstance(count, int)]
        counts = [count for _, count in readings if isinstance(count, int)]
        if len(counts) > 1 and ages[-1] == 0:
            # A counter that fell was cleared, and has risen from zero.
            steps = (new - old if new >= old else new for old, new in pairwise(counts))
            increases.append(CounterGrowth(sum(steps), ages[0], since_boot=False))
    return max(increases, key=lambda increase: (increase.count, increase.seconds), default=None)


def _undated_flaps(rail: Rail, node: Node) -> int:
    """Count the flaps since boot, less those logged a while ago or shared by all rails."""
    log, port = known(node.facts.kernel_log), rail.port
    old = 0
    if log:
        old = sum(
            event.count
            for event in log.events
            if (event.latest.part, event.latest.meaning) == (port.nic.address, LINK_DOWN)
            and (log.age(event.latest.record) or 0) > RECENT_SECONDS
        )
    peer_counts = [known(_flap_count(peer)) for peer in rail.peers if peer is not port]
    # Bring-up and switch reboots hit every rail.
    shared = min((count for count in peer_counts if count is not None), default=0)
    return need(_flap_count(port)) - max(old, shared)


def _format_flaps(increase: CounterGrowth) -> str:
    if not increase.count:
        return f"the link did not go down {increase.span}"
    times = "once" if increase.count == 1 else f"{increase.count} times"
    return f"the link went down {times} {increase.span}"


def _after_bring_up(node: Node) -> list[Facts]:
    uptimes = ((facts, known(facts.uptime)) for facts in node.earlier)
    return [facts for facts, uptime in uptimes if uptime is None or uptime >= BRING_UP_SECONDS]


def _counter_growth(name: str, port: Port, node: Node, limit_per_minute: float) -> CounterGrowth:
    def counter(facts: Facts) -> Reading[int]:
        return need(_same_port(facts, port).errors)[name]

    return growth_after_bring_up(node, counter, harmless=limit_per_minute * 60)


def _is_outlier(name: str, increase: CounterGrowth, rail: Rail, node: Node) -> bool:
    """Return whether a counter rises much faster on this rail than on the node's other rails."""
    peer_rates = [
        _counter_growth(name, peer, node, float("inf")).per_minute
        for peer in rail.peers
        if peer is not rail.port and isinstance((known(peer.errors) or {}).get(name), int)
    ]
    return increase.per_minute > OUTLIER_FACTOR * median(peer_rates or [0])


def _same_port(facts: Facts, port: Port) -> Port:
    """Return the port of this name in another check run. Raise KeyError if there was none."""
    return {other.name: other for other in need(facts.rdma).ports}[port.name]


def _saturated(names: list[str]) -> Outcome:
    stuck = (f"{name} is stuck at its maximum of {COUNTER_MAXIMUMS[name]}" for name in names)
    remedy = Remedy(
        "inspect", "Clear the port's counters with `perfquery -R`, and see whether they rise again."
    )
    return unknown(f"{', '.join(stuck)}, so new errors are not counted", remedy)
