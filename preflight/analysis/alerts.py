"""Tells of a loss that several nodes share once, since it probably has one cause."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from statistics import median

import numpy as np

from preflight import hostlist
from preflight.analysis.columns import Flags
from preflight.analysis.conclusions import Alert, Straggler
from preflight.analysis.limits import Limits
from preflight.analysis.peers import MIN_NODES
from preflight.analysis.robust import loss_pct
from preflight.analysis.series import Cohort


def alerts_of(
    cohort: Cohort, limits: Limits, stragglers: Mapping[int, Straggler], is_grave: Flags
) -> list[Alert]:
    """Group the stragglers, which are given by position, by what they are slower than."""
    alerts = [
        *_shared_losses(cohort, limits, stragglers, is_grave),
        *_lone_fast_node(cohort, limits),
    ]
    return list({alert.nodes: alert for alert in reversed(alerts)}.values())


def _shared_losses(
    cohort: Cohort, limits: Limits, stragglers: Mapping[int, Straggler], is_grave: Flags
) -> Iterator[Alert]:
    parts, groups = limits.parts, defaultdict[str, list[int]](list)
    # A node counts if most of its parts are slow: single GPUs that are have nothing in common.
    typical_speed = parts.by_node(parts.speed)
    has_lost = parts.by_node(parts.baseline - parts.speed) > parts.own_margin / 2
    is_behind = parts.by_node(limits.expected - parts.speed) > limits.peers.warning_margin
    for place, each in stragglers.items():
        node = parts.node[place]
        if each.reference == "floor" or each.version:
            groups[each.against].append(place)
        elif each.reference == "history" and has_lost[node] and not is_grave[place]:
            groups["their baselines, and no version explains it"].append(place)
        elif each.reference == "peers" and is_behind[node]:
            groups["the other nodes"].append(place)
    for than, places in groups.items():
        nodes, first = np.unique(parts.node[places]), stragglers[places[0]]
        is_shared = len(nodes) > 1
        if first.reference == "floor":
            is_shared = len(nodes) >= max(MIN_NODES, parts.nodes / 2)
            than = f"the published floor of {first.expected:g} {cohort.unit}"
        elif first.faster_version:
            than = f"peers with {first.faster_version}, as they have {first.version}"
        elif first.reference == "peers":
            is_shared = parts.nodes > 1 and len(nodes) >= parts.nodes / 2
        if is_shared:
            expected = median(cohort.speed(stragglers[place].expected) for place in places)
            shortfall = expected - float(np.median(typical_speed[nodes]))
            if first.reference == "history":
                shortfall = float(np.median(parts.by_node(parts.baseline - parts.speed)[nodes]))
            yield _alert(cohort, limits, nodes.tolist(), shortfall, than)


def _lone_fast_node(cohort: Cohort, limits: Limits) -> Iterator[Alert]:
    """Tell of a node far ahead of all others. It may be the only sound one, or may be lying."""
    parts, node = limits.parts, limits.peers.lone_fast_node
    if node is not None:
        ahead = parts.by_node(parts.speed - limits.expected, 0.75)
        others = np.flatnonzero(ahead < ahead[node] / 2).tolist()
        than = f"{parts.table.nodes[node]}, which is too little evidence to block them"
        yield _alert(cohort, limits, others, float(ahead[node]), than)


def _alert(
    cohort: Cohort, limits: Limits, nodes: Sequence[int], shortfall: float, than: str
) -> Alert:
    names, loss = limits.parts.table.nodes, loss_pct(shortfall)
    who = "the whole fleet" if len(nodes) == len(names) else f"{len(nodes)} of {len(names)} nodes"
    verb = "are" if 1 < len(nodes) < len(names) else "is"
    message = f"{cohort.metric}: {who} {verb} {loss:.0f}% slower than {than}"
    message += " (simulated)" * cohort.simulated
    folded = _fold(*sorted(names[node] for node in nodes))
    return Alert(metric=cohort.metric, nodes=folded, loss_pct=loss, message=message)


@lru_cache(maxsize=32)
def _fold(*nodes: str) -> str:
    """Folding 10,000 names takes longer than judging them, and an alert's nodes seldom change."""
    return hostlist.fold(nodes)
