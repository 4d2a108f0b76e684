"""Estimates how often a set of nodes fails, and how often a job on it should checkpoint."""

import math
from typing import NamedTuple

from preflight.model.questions.forecast import Estimate, Reliability


class FaultCount(NamedTuple):
    """How many faults were seen, in how much observed time."""

    faults: int
    node_seconds: float


def estimate_reliability(
    nodes: int, own: FaultCount, fleet: FaultCount, checkpoint_seconds: float
) -> Reliability | None:
    """Estimate the set's mean time between failures (MTBF) and its best checkpoint interval.

    Any node's fault ends a synchronous job, so the nodes' rates add up. Return None if there is too
    little history.
    """
    if not own.node_seconds:
        return None
    uses_fleet = _can_use_fleet_rate(own, fleet)
    history = fleet if uses_fleet else own
    if history.node_seconds < MIN_NODE_SECONDS:
        return None
    fewest, most = poisson_interval(history.faults)
    observed_seconds = history.node_seconds / nodes
    low = observed_seconds / most
    mtbf = observed_seconds / history.faults if history.faults else None
    high = observed_seconds / fewest if history.faults else None
    return Reliability(
        mtbf=Estimate(seconds=mtbf, low=low, high=high),
        source="fleet" if uses_fleet else "set",
        faults=history.faults,
        node_days=history.node_seconds / 86400,
        own_faults=own.faults,
        checkpoint_seconds=checkpoint_seconds,
        checkpoint_every=Estimate(
            seconds=mtbf and young_daly_interval(checkpoint_seconds, mtbf),
            low=young_daly_interval(checkpoint_seconds, low),
            high=high and young_daly_interval(checkpoint_seconds, high),
        ),
        overhead_pct=100 * checkpoint_overhead(checkpoint_seconds, mtbf or low),
    )


def young_daly_interval(checkpoint: float, mtbf: float) -> float:
    """Return the time between checkpoints that loses the least work, by Young and Daly."""
    return math.sqrt(2 * checkpoint * mtbf)


def checkpoint_overhead(checkpoint: float, mtbf: float) -> float:
    """Return the share of time that checkpoints and lost work take at the Young-Daly interval.

    This is Daly's exact expectation. The usual first-order form passes 100% where faults are
    frequent.
    """
    work = young_daly_interval(checkpoint, mtbf)
    expected_faults = (work + checkpoint) / mtbf
    return 1 - work / mtbf * math.exp(-expected_faults) / -math.expm1(-expected_faults)


def poisson_interval(count: int) -> tuple[float, float]:
    """Return Garwood's exact confidence interval for a Poisson mean, given one count."""
    fewest = _solve_poisson_mean(count - 1, 1 - TAIL_PROBABILITY) if count else 0
    return fewest, _solve_poisson_mean(count, TAIL_PROBABILITY)


def _can_use_fleet_rate(own: FaultCount, fleet: FaultCount) -> bool:
    """Return whether the set has too few faults of its own, and they fit the fleet's rate."""
    if own.faults >= ENOUGH_FAULTS or fleet.faults <= own.faults or not fleet.node_seconds:
        return False
    fewest, most = poisson_interval(own.faults)
    return fewest <= fleet.faults * own.node_seconds / fleet.node_seconds <= most


def _solve_poisson_mean(count: int, probability: float) -> float:
    """Find, by bisection, the mean at which at most `count` events have this probability."""
    half_width = 5 * math.sqrt(count) + 5
    low, high = max(count - half_width, 0), count + half_width
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if _poisson_cdf(count, middle) > probability else (low, middle)
    return (low + high) / 2


def _poisson_cdf(count: int, mean: float) -> float:
    first = max(0, int(mean - 10 * math.sqrt(mean) - 10))  # the terms before it vanish
    logs = (k * math.log(mean) - mean - math.lgamma(k + 1) for k in range(first, count + 1))
    return sum(map(math.exp, logs))
