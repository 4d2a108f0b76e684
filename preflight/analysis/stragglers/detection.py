"""Evaluates one cohort: its stragglers and their blocks, its alerts, and its histogram.

A loss that several nodes share probably has one cause, so it also gets one alert.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from statistics import median

import numpy as np

from preflight.analysis.stragglers.baselines import SeriesColumns
from preflight.analysis.stragglers.cohort_arrays import CohortTable
from preflight.analysis.stragglers.cohorts import Cohort
from preflight.analysis.stragglers.robust_statistics import (
    HUGE_LOSS,
    Flags,
    Indices,
    Speeds,
    to_loss_pct,
)
from preflight.analysis.stragglers.thresholds import MIN_NODES, Rule, Thresholds
from preflight.analysis.stragglers.version_effects import format_differences, format_versions
from preflight.model import hostlist
from preflight.model.base_record import Record
from preflight.model.comparisons import Alert, Comparison, DatedSuspect, Slowdown, Straggler
from preflight.model.settings import MIN_LOSS_PCT
from preflight.model.units import format_number

NO_RULE = -1

BINS = 60  # of the histogram
MIN_AXIS_REACH = 0.01  # on each side of the typical speed
# The axis is cut at this many times the typical value, or one absurd value would squeeze all the
# others into one bin. Below the typical value, zero bounds it.
MAX_AXIS_RATIO = 3
MAX_THRESHOLDS = 4


@dataclass(frozen=True)
class CohortVerdict:
    """The result of evaluating one cohort."""

    suspects_found: list[DatedSuspect]  # the slow parts, which the next evaluation must be given
    alerts: list[Alert]
    comparison: Comparison
    thresholds: Thresholds = field(compare=False)

    @property
    def stragglers(self) -> list[Straggler]:
        """The stragglers, the slowest first."""
        stragglers = (found for found, _ in self.suspects_found if isinstance(found, Straggler))
        return sorted(stragglers, key=lambda straggler: -straggler.loss_pct)


def evaluate_cohort(
    cohort: Cohort,
    table: CohortTable,
    previous: Iterable[DatedSuspect] = (),
    min_loss_pct: float = MIN_LOSS_PCT,
) -> CohortVerdict:
    """Evaluate every part by its last two runs.

    `previous` is what the last evaluation found. A part that it blocked stays blocked until a later
    run shows that it has recovered.
    """
    parts = SeriesColumns(table)
    blocks: dict[int, tuple[Straggler, float]] = {}
    for suspect, run_at in previous:
        part = table.find_part(suspect.node, suspect.component) if suspect.blocks else None
        if part is not None and isinstance(suspect, Straggler):
            blocks[part] = suspect, run_at
    is_blocked = np.zeros(len(parts), bool)
    is_blocked[list(blocks)] = True

    thresholds = Thresholds(cohort, parts, is_blocked, min_loss_pct / 100)
    slow = _SlowParts(cohort, thresholds)
    results = {part: slow.describe(part) for part in slow.to_report().tolist()}
    for part, (block, run_at) in blocks.items():
        if slow.is_severe[part]:
            results[part] = slow.describe(part, block)
            continue
        has_peers = _has_peers(thresholds, is_blocked, part)
        has_no_new_run = parts.at[part] <= run_at
        if has_no_new_run or not _has_recovered(cohort, thresholds, part, block, has_peers):
            # A run without peers stays new, so that it can clear the part once there are some.
            results[part] = DatedSuspect(block, float(parts.at[part]) if has_peers else run_at)

    stragglers = {part: s for part, (s, _) in results.items() if isinstance(s, Straggler)}
    alerts = list(_shared_loss_alerts(cohort, thresholds, stragglers, slow.is_severe))
    alerts += _fast_node_alerts(cohort, thresholds)
    # Of several alerts about the same nodes, the first is kept.
    alerts = list({alert.nodes: alert for alert in reversed(alerts)}.values())
    comparison = _comparison(cohort, thresholds)
    return CohortVerdict(list(results.values()), alerts, comparison, thresholds)


class _SlowParts:
    """Which rule each part falls under, and whether a second run has confirmed it."""

    def __init__(self, cohort: Cohort, thresholds: Thresholds) -> None:
        self._cohort, self._thresholds = cohort, thresholds
        parts = thresholds.parts
        self._rule_index = np.full(len(parts), NO_RULE)
        self._is_confirmed = np.zeros(len(parts), bool)
        self._blocks = np.zeros(len(parts), bool)
        self.is_severe = np.zeros(len(parts), bool)  # under a rule that blocks, if only in one run

        # A part is slow if nearly all samples of its last run are, or the medians of its last two
        # runs. It is blocked only if nearly all samples of both runs are.
        better_median = np.maximum(parts.speed, parts.previous_speed)
        speed_for_reporting = np.fmin(parts.at_best, better_median)
        speed_for_blocking = np.maximum(parts.at_best, parts.previous_at_best)
        for index, rule in enumerate(thresholds.rules):
            blocks = (speed_for_blocking < rule.threshold) & rule.blocks
            is_first_match = (speed_for_reporting < rule.threshold) & (self._rule_index == NO_RULE)
            applies = is_first_match | (blocks & ~self._blocks)
            if not applies.any():
                continue
            is_confirmed = better_median < rule.threshold
            if rule.blocks:
                # An unconfirmed part is retested, which is of use only if that could block it.
                is_confirmed &= blocks | (parts.at_best >= rule.threshold)
            self._rule_index[applies] = index
            self._is_confirmed[applies] = is_confirmed[applies]
            self._blocks |= blocks
            self.is_severe |= applies & rule.blocks

    def to_report(self) -> Indices:
        """List the slow parts. Where most of a node has mildly changed, one part stands for all.

        That is its slowest part, or its slowest confirmed one.
        """
        parts = self._thresholds.parts
        rules = enumerate(self._thresholds.rules)
        change_rules = [i for i, r in rules if r.blames_version or r.reference == "history"]
        is_mild = np.isin(self._rule_index, change_rules) & ~self.is_severe
        mild_counts = np.add.reduceat(is_mild, parts.starts, dtype=np.intp)
        is_merged = is_mild & (mild_counts > parts.counts / 2)[parts.node]
        merged = np.flatnonzero(is_merged)
        merged = merged[np.lexsort((parts.speed[merged], ~self._is_confirmed[merged]))]
        _, first_of_each_node = np.unique(parts.node[merged], return_index=True)
        separate = np.flatnonzero((self._rule_index != NO_RULE) & ~is_merged)
        return np.union1d(separate, merged[first_of_each_node])

    def describe(self, part: int, block: Straggler | None = None) -> DatedSuspect:
        """Build the record of a slow part. An existing `block` needs no second run to continue."""
        cohort, parts = self._cohort, self._thresholds.parts
        rule: Rule = self._thresholds.rules[self._rule_index[part]]
        # `rebaseline` ends a block against the baseline, so no other block may turn into one.
        if block and block.reference != "history" and rule.reference == "history":
            return DatedSuspect(block, float(parts.at[part]))
        node, component, serial = parts.identify(part)
        speed, expected = float(parts.speed[part]), float(rule.expected[part])
        version, faster_version = self._blamed_versions(part, rule)
        straggler = Straggler(
            node=node,
            component=component,
            metric=cohort.metric,
            loss_pct=to_loss_pct(expected - speed),
            value=cohort.value(speed),
            expected=cohort.value(expected),
            unit=cohort.unit,
            reference=rule.reference,
            peers=len(parts) - 1,
            confirmed=bool(block or self._is_confirmed[part]),
            blocks=bool(block or self._blocks[part]),
            simulated=cohort.simulated,
            serial=serial,
            sustained=cohort.is_sustained,
            version=version or None,
            faster_version=faster_version or None,
        )
        return DatedSuspect(straggler, float(parts.at[part]))

    def _blamed_versions(self, part: int, rule: Rule) -> tuple[str, str]:
        """Return the versions that explain the loss, and the faster ones. Either may be empty."""
        if not rule.blames_version:
            return "", ""
        thresholds, parts = self._thresholds, self._thresholds.parts
        software = parts.table.software[parts.node[part]]
        if rule.reference == "history":
            return format_versions(software.slowed), ""
        typical_software = parts.table.software[thresholds.typical_node]
        return format_differences(software, typical_software, thresholds.versions.relevant_names)


def _has_peers(thresholds: Thresholds, is_blocked: Flags, part: int) -> bool:
    """Return whether the cohort has enough other parts to show that a blocked part is good."""
    parts = thresholds.parts
    is_enough = thresholds.peers.is_measured or (parts.node_count > 1 and parts.has_baseline[part])
    return bool(is_enough and not is_blocked.all())


def _has_recovered(
    cohort: Cohort, thresholds: Thresholds, part: int, block: Straggler, has_peers: bool
) -> bool:
    """Return whether the latest run of a blocked part, which no rule would block, is good.

    Margins widen as peers leave, so the part must also have made up half of its shortfall. With no
    peers it is held to the speed that was expected of it, and needs two runs of a new workload.
    """
    parts = thresholds.parts
    _, _, serial = parts.identify(part)
    is_replaced = None not in (serial, block.serial) and serial != block.serial
    if has_peers and is_replaced:
        return True
    old_expected = cohort.speed(block.expected)
    old_shortfall = old_expected - cohort.speed(block.value)
    margin = max(thresholds.min_shortfall, min(old_shortfall, HUGE_LOSS) / 2)
    if has_peers:
        return bool(thresholds.peer_speed[part] - parts.speed[part] < margin)
    is_first_run = np.isnan(parts.previous_speed[part]) and not is_replaced
    is_comparable = block.unit == cohort.unit and not is_first_run
    return bool(is_comparable and old_expected - parts.speed[part] < margin)


def _comparison(cohort: Cohort, thresholds: Thresholds) -> Comparison:
    parts, peers = thresholds.parts, thresholds.peers
    return Comparison(
        metric=cohort.metric,
        workload=cohort.description,
        unit=cohort.unit,
        nodes=parts.node_count,
        parts=len(parts),
        typical=cohort.value(thresholds.typical_speed),
        spread_pct=round(100 * peers.sigma, 2) if peers.is_measured else None,
        margin_pct=to_loss_pct(peers.margin) if peers.is_measured else None,
    )


def _shared_loss_alerts(
    cohort: Cohort, thresholds: Thresholds, stragglers: Mapping[int, Straggler], is_severe: Flags
) -> Iterator[Alert]:
    """Yield an alert for each reference that enough nodes are slower than."""
    parts = thresholds.parts
    # A node counts if most of its parts are slow. Single slow GPUs have nothing in common.
    node_speeds = parts.median_by_node(parts.speed)
    node_losses = parts.median_by_node(parts.baseline - parts.speed)
    node_shortfalls = parts.median_by_node(thresholds.peer_speed - parts.speed)
    has_slowed = node_losses > parts.baseline_margin / 2
    is_behind = node_shortfalls > thresholds.peers.warning_margin

    parts_by_reference = defaultdict[str, list[int]](list)
    for part, straggler in stragglers.items():
        node = parts.node[part]
        if straggler.reference == "floor" or straggler.version:
            parts_by_reference[straggler.against].append(part)
        elif straggler.reference == "history" and has_slowed[node] and not is_severe[part]:
            parts_by_reference["their baselines, and no version change explains it"].append(part)
        elif straggler.reference == "peers" and is_behind[node]:
            parts_by_reference["the other nodes"].append(part)

    for reference, slow_parts in parts_by_reference.items():
        nodes, example = np.unique(parts.node[slow_parts]), stragglers[slow_parts[0]]
        is_shared = len(nodes) > 1
        if example.reference == "floor":
            is_shared = len(nodes) >= max(MIN_NODES, parts.node_count / 2)
            reference = f"the published floor of {format_number(example.expected)} {cohort.unit}"
        elif example.faster_version:
            reference = f"peers with {example.faster_version}; they have {example.version}"
        elif example.reference == "peers":
            is_shared = parts.node_count > 1 and len(nodes) >= parts.node_count / 2
        if not is_shared:
            continue
        if example.reference == "history":
            shortfall = float(np.median(node_losses[nodes]))
        else:
            expected = median(cohort.speed(stragglers[part].expected) for part in slow_parts)
            shortfall = expected - float(np.median(node_speeds[nodes]))
        yield _alert(cohort, parts.table, nodes.tolist(), shortfall, reference)


def _fast_node_alerts(cohort: Cohort, thresholds: Thresholds) -> Iterator[Alert]:
    """Yield an alert if one node is far ahead. It may be the only healthy one, or may be lying."""
    parts, fast_node = thresholds.parts, thresholds.peers.lone_fast_node
    if fast_node is not None:
        leads = parts.quantile_by_node(parts.speed - thresholds.peer_speed, 0.75)
        others = np.flatnonzero(leads < leads[fast_node] / 2).tolist()
        reference = f"{parts.table.nodes[fast_node]}; one fast node is not enough to block them"
        yield _alert(cohort, parts.table, others, float(leads[fast_node]), reference)


def _alert(
    cohort: Cohort, table: CohortTable, nodes: Sequence[int], shortfall: float, reference: str
) -> Alert:
    is_everyone, loss_pct = len(nodes) == len(table.nodes), to_loss_pct(shortfall)
    subject = "the whole fleet" if is_everyone else f"{len(nodes)} of {len(table.nodes)} nodes"
    relative_value = math.exp(-shortfall if cohort.better == "higher" else shortfall)
    slowdown = Slowdown.of(cohort.metric, cohort.unit, relative_value, 1, loss_pct)
    is_plural = len(nodes) > 1 and not is_everyone
    message = f"{cohort.metric}: {subject} {slowdown.predicate(reference, is_plural)}"
    if cohort.simulated:
        message += " (simulated)"
    folded = _fold_cached(*sorted(table.nodes[node] for node in nodes))
    return Alert(metric=cohort.metric, nodes=folded, loss_pct=loss_pct, message=message)


@lru_cache(maxsize=32)
def _fold_cached(*nodes: str) -> str:
    """Fold names into a host list, which for 10,000 nodes takes longer than evaluating them."""
    return hostlist.fold(nodes)


class Threshold(Record):
    """A value beyond which a part is slow compared with its peers."""

    value: float
    parts: int  # how many are held to it


class Distribution(Record):
    """A histogram of the parts' latest values."""

    lowest: float
    highest: float
    counts: list[int]
    beyond: int = 0  # how many parts are above `highest`, where the axis is cut
    by_peers: list[Threshold]  # the commonest first; several if versions differ in speed
    own_margin_pct: float | None  # the margin below a baseline; None until a part has one


def build_distribution(cohort: Cohort, thresholds: Thresholds) -> Distribution:
    """Build a cohort's histogram, so that a page can draw it without reading every node."""
    parts, peers, centre = thresholds.parts, thresholds.peers, thresholds.typical_speed
    speeds = parts.speed
    peer_thresholds = thresholds.peer_speed - peers.margin
    by_peers = _commonest_thresholds(cohort, peer_thresholds) if peers.is_measured else []
    shown = [speeds.min(), speeds.max(), centre - MIN_AXIS_REACH, centre + MIN_AXIS_REACH]
    ends = [*map(cohort.value, shown), *(threshold.value for threshold in by_peers)]
    lowest, highest = min(ends), max(ends) or 1
    values = np.exp(speeds if cohort.better == "higher" else -speeds)
    if 0 < (cut := MAX_AXIS_RATIO * cohort.value(centre)) < highest:
        highest, values = cut, values[values <= cut]
    bins = ((values - lowest) * (BINS / (highest - lowest))).clip(0, BINS - 1).astype(np.intp)
    return Distribution(
        lowest=lowest,
        highest=highest,
        counts=np.bincount(bins, minlength=BINS).tolist(),
        beyond=len(speeds) - len(values),
        by_peers=by_peers,
        own_margin_pct=to_loss_pct(parts.baseline_margin) if parts.has_baseline.any() else None,
    )


def _commonest_thresholds(cohort: Cohort, speeds: Speeds) -> list[Threshold]:
    distinct, counts = np.unique(speeds, return_counts=True)
    return [
        Threshold(value=cohort.value(distinct[index]), parts=int(counts[index]))
        for index in np.argsort(-counts, kind="stable")[:MAX_THRESHOLDS]
    ]
