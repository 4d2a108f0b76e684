"""How often a set of nodes fails, and how often a job on it should checkpoint."""

import math
from typing import NamedTuple

from preflight.model.questions.forecast import Estimate, Reliability

TAIL = 0.025  # on each side of an interval
ENOUGH_FAULTS = 5  # with fewer, an interval spans a factor of nine or more
# With less, even the bound would say only how young the server is.
LEAST_NODE_SECONDS = 86400


class History(NamedTuple):
    faults: int
    node_seconds: float


def reliability_of(
    nodes: int, own: History, fleet: History, checkpoint_seconds: float
) -> Reliability | None:
    """Any node's fault ends a synchronous job, so the nodes' rates add up."""
    if not own.node_seconds:
        return None
    borrows = _may_borrow(own, fleet)
    record = fleet if borrows else own
    if record.node_seconds < LEAST_NODE_SECONDS:
        return None
    fewest, most = poisson_interval(record.faults)
    watched = record.node_seconds / nodes
    low = watched / most
    mtbf, high = (watched / record.faults, watched / fewest) if record.faults else (None, None)
    return Reliability(
        mtbf=Estimate(seconds=mtbf, low=low, high=high),
        source="fleet" if borrows else "set",
        faults=record.faults,
        node_days=record.node_seconds / 86400,
        own_faults=own.faults,
        checkpoint_seconds=checkpoint_seconds,
        checkpoint_every=Estimate(
            seconds=mtbf and young_daly(checkpoint_seconds, mtbf),
            low=young_daly(checkpoint_seconds, low),
            high=high and young_daly(checkpoint_seconds, high),
        ),
        overhead_pct=100 * overhead(checkpoint_seconds, mtbf or low),
    )


def young_daly(checkpoint: float, mtbf: float) -> float:
    return math.sqrt(2 * checkpoint * mtbf)


def overhead(checkpoint: float, mtbf: float) -> float:
    """The share of time that is lost at that interval, by Daly's exact expectation. The usual
    first-order form passes 100% where faults are frequent.
    """
    work = young_daly(checkpoint, mtbf)
    exposed = (work + checkpoint) / mtbf
    return 1 - work / mtbf * math.exp(-exposed) / -math.expm1(-exposed)


def poisson_interval(count: int) -> tuple[float, float]:
    """Garwood's exact interval for the mean."""
    return _mean_at(count - 1, 1 - TAIL) if count else 0, _mean_at(count, TAIL)


def _may_borrow(own: History, fleet: History) -> bool:
    """Never where the set's own record, however short, shows that it is unlike the fleet."""
    if own.faults >= ENOUGH_FAULTS or fleet.faults <= own.faults or not fleet.node_seconds:
        return False
    fewest, most = poisson_interval(own.faults)
    return fewest <= fleet.faults * own.node_seconds / fleet.node_seconds <= most


def _mean_at(count: int, chance: float) -> float:
    """The mean with which at most `count` events have that chance."""
    reach = 5 * math.sqrt(count) + 5
    low, high = max(count - reach, 0), count + reach
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if _at_most(count, middle) > chance else (low, middle)
    return (low + high) / 2


def _at_most(count: int, mean: float) -> float:
    first = max(0, int(mean - 10 * math.sqrt(mean) - 10))  # the terms before it vanish
    logs = (k * math.log(mean) - mean - math.lgamma(k + 1) for k in range(first, count + 1))
    return sum(map(math.exp, logs))
