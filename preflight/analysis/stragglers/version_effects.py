"""Works out how much faster or slower each node's software makes it than the commonest does."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from preflight.analysis.stragglers.columns import Flags, Software
from preflight.analysis.stragglers.peers import Runs
from preflight.analysis.stragglers.robust_statistics import (
    MAX_LOSS,
    Places,
    Speeds,
    middle_of,
    shortfall_of,
)

MIN_NODES = 3  # that must agree on what a version does, to overrule what one of them saw

Groups = dict[Hashable, Places]  # of nodes, the largest first


@dataclass(frozen=True)
class VersionEffects:
    """Each array has an entry per node."""

    offset: Speeds  # what its software adds to its speed
    excess_loss: Speeds  # what it lost at its last change, and others making that change did not
    subjects: Collection[str]  # whose versions are known to change speed


def version_effects(parts: Runs, is_peer: Flags, min_loss: float) -> VersionEffects:
    """Measure the effects by what nodes did before and after they changed version.

    So a version explains only a loss that came with it. Only if nobody saw the change are nodes
    with different software compared directly.
    """
    kinds, _ = parts.software
    subjects = sorted({subject for kind in kinds for subject in kind.changed_speed})
    offset: Speeds = np.zeros(parts.nodes)
    excess_loss = np.zeros(parts.nodes)
    if subjects:
        now = [tuple(map(kind.now.get, subjects)) for kind in kinds]
        before = [tuple(map(kind.before.get, subjects)) if kind.before else None for kind in kinds]
        changes = _groups(parts, zip(before, now, strict=True))
        offset = _offsets_from_steps(parts, _groups(parts, now), _groups(parts, before))
        steps = parts.last_step[parts.starts]
        for nodes in changes.values():
            if len(nodes := nodes[~np.isnan(steps[nodes])]) >= MIN_NODES:
                excess_loss[nodes] = np.maximum(_median(steps[nodes]) - steps[nodes], 0)
    offset += _offsets_from_speeds(parts, offset, is_peer, min_loss)
    return VersionEffects(offset, excess_loss, subjects)


def differences(ours: Software, theirs: Software, subjects: Collection[str]) -> tuple[str, str]:
    """Name each side's versions where two nodes differ; only of `subjects`, if any of those do."""
    differing = [
        name for name in {*ours.now, *theirs.now} if ours.now.get(name) != theirs.now.get(name)
    ]
    named = [name for name in differing if name in subjects] or differing
    our, their = (
        {name: each.now.get(name, "unknown") for name in named} for each in (ours, theirs)
    )
    return describe(our), describe(their)


def describe(versions: Mapping[str, str]) -> str:
    return ", ".join(f"{subject} {version}" for subject, version in sorted(versions.items()))


def _offsets_from_steps(parts: Runs, running: Groups, coming_from: Groups) -> Speeds:
    """Place each kind of software by the nodes that moved between it and a commoner kind."""
    last_step, all_steps = parts.last_step[parts.starts], parts.all_steps[parts.starts]
    offset, offset_before = np.full(parts.nodes, np.nan), np.full(parts.nodes, np.nan)
    commonest = next(iter(running.values()))
    # With no such nodes, go by all that upgrades have done to each. Nodes of different ages have
    # seen different upgrades, so this may lower what is expected but never raises it.
    by_totals = np.minimum(all_steps - _median(all_steps[commonest]), 0)
    for software, nodes in running.items():
        left = coming_from.get(software, nodes[:0])
        by_leavers = offset[left] - last_step[left]
        by_leavers = by_leavers[~np.isnan(by_leavers)]
        own = offset_before[nodes] + last_step[nodes]
        own = np.where(np.isnan(own), by_totals[nodes], own)
        has_changed = ~np.isnan(last_step[nodes])
        if nodes is commonest:
            level = 0.0
        elif len(by_leavers):
            level = _median(by_leavers)
        else:
            level = _median(own[has_changed] if has_changed.any() else own)
        offset[nodes], offset_before[left] = level, level
        if nodes is not commonest and not len(by_leavers) and has_changed.sum() < MIN_NODES:
            offset[nodes[has_changed]] = own[has_changed]
    return offset


def _offsets_from_speeds(parts: Runs, known: Speeds, is_peer: Flags, min_loss: float) -> Speeds:
    """Find software whose nodes have all been apart from the rest ever since they had it."""
    kinds, kind_of = parts.software
    offset, running = np.zeros(parts.nodes), _groups(parts, (_key(kind.now) for kind in kinds))
    if len(running) == 1:
        return offset
    speeds, counts = parts.by_node(parts.usual) - known, parts.by_node(is_peer.astype(float)) > 0
    groups = [(nodes, nodes[counts[nodes]]) for nodes in running.values()]
    groups = [(nodes, peers) for nodes, peers in groups if len(peers) >= MIN_NODES]
    # A node that came from software which is still in use has shown what the change does.
    was_seen = np.array([bool(each.before) and _key(each.before) in running for each in kinds])
    for nodes, peers in groups[1:]:
        gaps = speeds[peers] - _median(speeds[groups[0][1]])
        gap = _median(gaps)
        exceptions = np.count_nonzero(gaps * np.sign(gap) < abs(gap) / 2)
        if (
            shortfall_of(min_loss) < abs(gap) < shortfall_of(MAX_LOSS)
            and exceptions <= max(len(peers) // 10, len(peers) > MIN_NODES)
            and was_seen[kind_of[peers]].mean() < 0.5
        ):
            offset[nodes] = gap
    return offset


def _groups(parts: Runs, keys: Iterable[Hashable]) -> Groups:
    """Group the nodes, given a key for each kind of software."""
    _, kind_of = parts.software
    nodes_of = np.split(np.argsort(kind_of, kind="stable"), np.cumsum(np.bincount(kind_of))[:-1])
    found = defaultdict(list)
    for key, nodes in zip(keys, nodes_of, strict=True):
        found[key].append(nodes)
    groups = ((key, np.concatenate(each)) for key, each in found.items())
    return dict(sorted(groups, key=lambda group: (-len(group[1]), str(group[0]))))


def _key(versions: Mapping[str, str]) -> Hashable:
    return tuple(sorted(versions.items()))


def _median(values: Speeds) -> float:
    return middle_of(np.sort(values))
