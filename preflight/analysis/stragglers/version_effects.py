"""Estimates how much faster or slower each node's software makes it than the commonest software.

The best evidence is a *step*: the change in a node's speed at the moment its versions changed. So
a version explains only a loss that came with it. Nodes with different software are compared
directly only where the change itself was not observed.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from preflight.analysis.stragglers.baselines import SeriesColumns
from preflight.analysis.stragglers.cohort_arrays import Software
from preflight.analysis.stragglers.robust_statistics import (
    HUGE_LOSS,
    Flags,
    Indices,
    Speeds,
    median_of_sorted,
    to_shortfall,
)

MIN_NODES = 3  # that must agree on a version's effect, to overrule what one of them measured

NodeGroups = dict[Hashable, Indices]  # the largest group first


class VersionEffects(NamedTuple):
    """What software does to the speed of a cohort's nodes. Each array has an entry per node."""

    offset: Speeds  # what the node's software adds to its speed
    excess_loss: Speeds  # what it lost at its last change beyond others that made the same change
    relevant_names: Collection[str]  # the software whose version is known to affect speed


def estimate_version_effects(
    parts: SeriesColumns, is_peer: Flags, min_loss: float
) -> VersionEffects:
    """Estimate each node's offset from the observed steps, and then from the gaps that remain."""
    setups, _ = parts.software_setups
    names = sorted({name for setup in setups for name in setup.changed_speed})
    offset: Speeds = np.zeros(parts.node_count)
    excess_loss: Speeds = np.zeros(parts.node_count)
    if names:
        now = [tuple(map(setup.now.get, names)) for setup in setups]
        before = [tuple(map(setup.before.get, names)) if setup.before else None for setup in setups]
        offset = _offsets_from_steps(parts, _group_nodes(parts, now), _group_nodes(parts, before))
        excess_loss = _excess_losses(parts, _group_nodes(parts, zip(before, now, strict=True)))
    offset += _offsets_from_gaps(parts, offset, is_peer, min_loss)
    return VersionEffects(offset, excess_loss, names)


def format_differences(
    ours: Software, theirs: Software, relevant_names: Collection[str]
) -> tuple[str, str]:
    """Format each side's versions where two nodes differ: only the relevant ones, if any differ."""
    differing = [n for n in {*ours.now, *theirs.now} if ours.now.get(n) != theirs.now.get(n)]
    names = [name for name in differing if name in relevant_names] or differing
    return (
        format_versions({name: ours.now.get(name, "unknown") for name in names}),
        format_versions({name: theirs.now.get(name, "unknown") for name in names}),
    )


def format_versions(versions: Mapping[str, str]) -> str:
    """Format versions as in "amdgpu 6.14, bios 2.1"."""
    return ", ".join(f"{name} {version}" for name, version in sorted(versions.items()))


def _excess_losses(parts: SeriesColumns, by_change: NodeGroups) -> Speeds:
    """Return how far each node's last step falls below the median step of the same change."""
    last_step = parts.last_step[parts.starts]
    excess_loss = np.zeros(parts.node_count)
    for nodes in by_change.values():
        measured = nodes[~np.isnan(last_step[nodes])]
        if len(measured) >= MIN_NODES:
            steps = last_step[measured]
            excess_loss[measured] = np.maximum(_median(steps) - steps, 0)
    return excess_loss


def _offsets_from_steps(
    parts: SeriesColumns, by_current: NodeGroups, by_previous: NodeGroups
) -> Speeds:
    """Return each node's offset, by following the steps from one set of versions to another.

    The commonest versions have offset zero. The others follow in order of size, and each takes the
    median of the first of these estimates that exists:

    1. From the nodes that left it for commoner versions: their offset now, less their step.
    2. From the nodes that came to it: the offset of the versions they left, plus their step.
    3. From the sum of all the steps of its nodes, against that of the commonest versions' nodes.
    """
    last_step, all_steps = parts.last_step[parts.starts], parts.all_steps[parts.starts]
    offset = np.full(parts.node_count, np.nan)
    previous_offset = np.full(parts.node_count, np.nan)
    commonest = next(iter(by_current.values()))
    # Nodes of different ages have seen different upgrades, so their sums may lower what is
    # expected of them, but never raise it.
    from_sums = np.minimum(all_steps - _median(all_steps[commonest]), 0)
    for versions, nodes in by_current.items():
        leavers = by_previous.get(versions, nodes[:0])
        from_leavers = offset[leavers] - last_step[leavers]
        from_leavers = from_leavers[~np.isnan(from_leavers)]
        if nodes is commonest:
            offset[nodes] = previous_offset[leavers] = 0
        elif len(from_leavers):
            offset[nodes] = previous_offset[leavers] = _median(from_leavers)
        else:
            from_arrivals = previous_offset[nodes] + last_step[nodes]
            estimates = np.where(np.isnan(from_arrivals), from_sums[nodes], from_arrivals)
            has_step = ~np.isnan(last_step[nodes])
            group_offset = _median(estimates[has_step] if has_step.any() else estimates)
            offset[nodes] = previous_offset[leavers] = group_offset
            if has_step.sum() < MIN_NODES:  # too few to overrule each other
                offset[nodes[has_step]] = estimates[has_step]
    return offset


def _offsets_from_gaps(
    parts: SeriesColumns, known_offset: Speeds, is_peer: Flags, min_loss: float
) -> Speeds:
    """Return a further offset for software whose nodes have always differed from the rest.

    The gap between their usual speed and the largest group's is put down to the software if it is
    between `min_loss` and 20%, nearly all of them show it, and no observed step says otherwise.
    """
    setups, node_setup = parts.software_setups
    offset = np.zeros(parts.node_count)
    by_current = _group_nodes(parts, (_versions_key(setup.now) for setup in setups))
    if len(by_current) == 1:
        return offset
    node_speeds = parts.median_by_node(parts.usual) - known_offset
    node_is_peer = parts.median_by_node(is_peer.astype(float)) > 0
    groups = [(nodes, nodes[node_is_peer[nodes]]) for nodes in by_current.values()]
    groups = [(nodes, peers) for nodes, peers in groups if len(peers) >= MIN_NODES]
    if not groups:
        return offset
    # A node that came from software which is still in use has shown what the change does.
    step_was_observed = np.array(
        [bool(setup.before) and _versions_key(setup.before) in by_current for setup in setups]
    )
    (_, reference_peers), *smaller_groups = groups
    reference_speed = _median(node_speeds[reference_peers])
    for nodes, peers in smaller_groups:
        gaps = node_speeds[peers] - reference_speed
        gap = _median(gaps)
        exceptions = np.count_nonzero(gaps * np.sign(gap) < abs(gap) / 2)  # under half of the gap
        max_exceptions = max(len(peers) // 10, 1) if len(peers) > MIN_NODES else 0
        if (
            to_shortfall(min_loss) < abs(gap) < HUGE_LOSS
            and exceptions <= max_exceptions
            and step_was_observed[node_setup[peers]].mean() < 0.5
        ):
            offset[nodes] = gap
    return offset


def _group_nodes(parts: SeriesColumns, setup_keys: Iterable[Hashable]) -> NodeGroups:
    """Group the nodes by a key, given one for each of the cohort's software setups."""
    _, node_setup = parts.software_setups
    boundaries = np.cumsum(np.bincount(node_setup))[:-1]
    nodes_by_setup = np.split(np.argsort(node_setup, kind="stable"), boundaries)
    arrays_by_key = defaultdict(list)
    for key, nodes in zip(setup_keys, nodes_by_setup, strict=True):
        arrays_by_key[key].append(nodes)
    groups = ((key, np.concatenate(arrays)) for key, arrays in arrays_by_key.items())
    return dict(sorted(groups, key=lambda group: (-len(group[1]), str(group[0]))))


def _versions_key(versions: Mapping[str, str]) -> Hashable:
    return tuple(sorted(versions.items()))


def _median(values: Speeds) -> float:
    return median_of_sorted(np.sort(values))
