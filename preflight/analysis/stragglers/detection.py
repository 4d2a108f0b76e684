"""Judges one cohort: names the parts that are under a limit, and keeps the blocks that stand."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from statistics import median

import numpy as np

from preflight.analysis.stragglers.cohorts import Cohort
from preflight.analysis.stragglers.columns import Flags, Table
from preflight.analysis.stragglers.peers import MIN_NODES, Runs
from preflight.analysis.stragglers.robust_statistics import Places, loss_pct
from preflight.analysis.stragglers.thresholds import HUGE_LOSS, Limit, Limits
from preflight.analysis.stragglers.version_effects import describe, differences
from preflight.model import hostlist
from preflight.model.comparisons import Alert, Comparison, Judged, Straggler
from preflight.model.settings import MIN_LOSS_PCT

# MERGED: Tells of a loss that several nodes share once, since it probably has one cause.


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


NOT_SLOW = -1


@dataclass(frozen=True)
class Verdict:
    judged: list[Judged]  # to be handed to the next judgement
    alerts: list[Alert]
    comparison: Comparison
    limits: Limits = field(compare=False)

    @property
    def stragglers(self) -> list[Straggler]:
        """The slowest first."""
        found = (each.suspect for each in self.judged if isinstance(each.suspect, Straggler))
        return sorted(found, key=lambda straggler: -straggler.loss_pct)


def judge_cohort(
    cohort: Cohort, table: Table, before: Iterable[Judged] = (), min_loss_pct: float = MIN_LOSS_PCT
) -> Verdict:
    """Judge every part by its last two runs. `before` is what the last judgement found."""
    parts, blocks = Runs(table), dict[int, tuple[Straggler, float]]()
    for suspect, run_at in before:
        if suspect.blocks and isinstance(suspect, Straggler):
            place = table.place_of(suspect.node, suspect.component)
            blocks |= {} if place is None else {place: (suspect, run_at)}
    is_blocked = np.zeros(len(parts), bool)
    is_blocked[list(blocks)] = True
    limits = Limits(cohort, parts, is_blocked, min_loss_pct / 100)
    slow = _Slow(cohort, limits)
    found = {place: slow.judged(place) for place in slow.worth_naming().tolist()}

    for place, (was, run_at) in blocks.items():
        if slow.is_grave[place]:
            found[place] = slow.judged(place, was)
            continue
        can_compare = _has_peers(limits, is_blocked, place)
        if parts.at[place] <= run_at or not _has_recovered(cohort, limits, place, was, can_compare):
            # A run that had no peers to be judged by can still clear it, once it has some.
            found[place] = Judged(was, float(parts.at[place]) if can_compare else run_at)
    stragglers = {
        p: each.suspect for p, each in found.items() if isinstance(each.suspect, Straggler)
    }
    alerts = alerts_of(cohort, limits, stragglers, slow.is_grave)
    return Verdict(list(found.values()), alerts, _comparison(cohort, limits), limits)


class _Slow:
    """Which row of the rule each part falls under, and whether it did so twice."""

    def __init__(self, cohort: Cohort, limits: Limits) -> None:
        self._cohort, self._limits, parts = cohort, limits, limits.parts
        # Nearly all of a run's samples must be slow, or else the median ones of two runs.
        medians = np.maximum(parts.speed, parts.previous_speed)
        latest = np.fmin(parts.at_best, medians)
        twice = np.maximum(parts.at_best, parts.previous_at_best)
        self._row = np.full(len(parts), NOT_SLOW)
        self._is_confirmed, self._blocks = np.zeros((2, len(parts)), bool)
        self.is_grave = np.zeros(len(parts), bool)  # under a limit that blocks, if only once
        for number, row in enumerate(limits.rows):
            blocks = (twice < row.speed) & row.blocks
            applies = (latest < row.speed) & (self._row == NOT_SLOW) | (blocks & ~self._blocks)
            if not applies.any():
                continue
            # A retest is wanted only where it could decide something.
            is_settled = medians < row.speed
            if row.blocks:
                is_settled &= blocks | (parts.at_best >= row.speed)
            self._row[applies], self._is_confirmed[applies] = number, is_settled[applies]
            self._blocks |= blocks
            self.is_grave |= applies & row.blocks

    def worth_naming(self) -> Places:
        """List the slow parts. Where a whole node has only changed, its slowest speaks for all."""
        parts, rows = self._limits.parts, self._limits.rows
        changes = [n for n, row in enumerate(rows) if row.by_version or row.reference == "history"]
        is_mild = np.isin(self._row, changes) & ~self.is_grave
        mild = np.add.reduceat(is_mild, parts.starts, dtype=np.intp)
        is_merged = is_mild & (mild > parts.counts / 2)[parts.node]
        merged = np.flatnonzero(is_merged)
        merged = merged[np.lexsort((parts.speed[merged], ~self._is_confirmed[merged]))]
        _, first = np.unique(parts.node[merged], return_index=True)
        return np.union1d(np.flatnonzero((self._row != NOT_SLOW) & ~is_merged), merged[first])

    def judged(self, place: int, block: Straggler | None = None) -> Judged:
        """Describe a slow part. One that has a `block` needs no second run to keep it."""
        cohort, parts = self._cohort, self._limits.parts
        row: Limit = self._limits.rows[self._row[place]]
        node, component, serial = parts.identify(place)
        speed, expected = float(parts.speed[place]), float(row.expected[place])
        version, faster_version = self._versions(place, row) if row.by_version else (None, None)
        straggler = Straggler(
            node=node,
            component=component,
            metric=cohort.metric,
            loss_pct=loss_pct(expected - speed),
            value=cohort.value(speed),
            expected=cohort.value(expected),
            unit=cohort.unit,
            reference=row.reference,
            peers=len(parts) - 1,
            confirmed=bool(block or self._is_confirmed[place]),
            blocks=bool(block or self._blocks[place]),
            simulated=cohort.simulated,
            serial=serial,
            sustained=cohort.is_sustained,
            version=version or None,
            faster_version=faster_version or None,
        )
        # `rebaseline` ends a block against a part's own past, so no other may turn into one.
        if block and block.reference != "history" and row.reference == "history":
            straggler = block
        return Judged(straggler, float(parts.at[place]))

    def _versions(self, place: int, row: Limit) -> tuple[str, str | None]:
        limits, parts = self._limits, self._limits.parts
        ours, theirs = (parts.table.software[n] for n in (parts.node[place], limits.typical_node))
        if row.reference == "history":
            return describe(ours.slowed), None
        return differences(ours, theirs, limits.versions.subjects)


def _has_peers(limits: Limits, is_blocked: Flags, place: int) -> bool:
    """Say whether there is enough in the cohort to show that a blocked part is good."""
    parts = limits.parts
    is_enough = limits.peers.is_measured or (parts.nodes > 1 and parts.has_baseline[place])
    return bool(is_enough and not is_blocked.all())


def _has_recovered(
    cohort: Cohort, limits: Limits, place: int, block: Straggler, has_peers: bool
) -> bool:
    """Say whether the latest run of a blocked part is good, given that it is under no limit.

    Margins widen as peers leave, so the part must also have made up half of what it lacked. With
    no peers it is held to the speed that was expected of it, in two runs if the workload is new.
    """
    parts = limits.parts
    is_replaced = parts.identify(place)[2] not in (block.serial, None) and block.serial is not None
    if has_peers and is_replaced:
        return True
    was_expected = cohort.speed(block.expected)
    allowed = max(limits.min_loss, min(was_expected - cohort.speed(block.value), HUGE_LOSS) / 2)
    if has_peers:
        return bool(limits.expected[place] - parts.speed[place] < allowed)
    is_first_run = np.isnan(parts.previous_speed[place]) and not is_replaced
    is_comparable = block.unit == cohort.unit and not is_first_run
    return bool(is_comparable and was_expected - parts.speed[place] < allowed)


def _comparison(cohort: Cohort, limits: Limits) -> Comparison:
    parts, peers = limits.parts, limits.peers
    return Comparison(
        metric=cohort.metric,
        workload=cohort.description,
        unit=cohort.unit,
        nodes=parts.nodes,
        parts=len(parts),
        typical=cohort.value(limits.typical),
        spread_pct=round(100 * peers.sigma, 2) if peers.is_measured else None,
        margin_pct=loss_pct(peers.margin) if peers.is_measured else None,
    )
