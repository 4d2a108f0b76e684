"""Ranks a job's nodes by the clues against them, and says what could not be seen."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from math import exp, lgamma

from preflight.analysis.slow_job import changes, telemetry
from preflight.analysis.slow_job.evidence import Clue, Span, Watched, Weight
from preflight.model import hostlist
from preflight.model.questions.basis import basis_of, listed
from preflight.model.questions.slow_job import (
    Diagnosis,
    JobRun,
    JobSuspect,
    SharedSign,
    SharedSwitch,
    Sign,
)
from preflight.model.report import Status, clip
from preflight.model.units import counted

# MERGED: Whether the suspects are gathered under one switch more than luck would have them.


MOST_CHANCE = 0.01


def shared_switch(
    suspects: Collection[str], nodes: Collection[str], switches: Mapping[str, Sequence[str]]
) -> SharedSwitch | None:
    placed, below = {node for node in nodes if switches.get(node)}, defaultdict(set)
    for node in placed:
        for switch in switches[node]:
            below[switch].add(node)
    drawn = placed.intersection(suspects)
    tried = len({frozenset(theirs) for theirs in below.values() if 1 < len(theirs) < len(placed)})
    found = [
        SharedSwitch(
            name=switch,
            suspects=hostlist.fold(hits),
            node_count=len(theirs),
            chance=tried * _chance(len(hits), len(drawn), len(theirs), len(placed)),
        )
        for switch, theirs in below.items()
        if len(hits := theirs & drawn) > 1 and len(theirs) < len(placed)
    ]

    def height(switch: SharedSwitch) -> int:
        return list(switches[min(below[switch.name])]).index(switch.name)

    best = min(found, key=lambda each: (each.chance, height(each), each.name), default=None)
    return best if best and best.chance <= MOST_CHANCE else None


def _chance(hits: int, drawn: int, under: int, total: int) -> float:
    """The hypergeometric tail: that at least so many of those drawn are under the switch."""
    return sum(
        exp(_log_ways(under, k) + _log_ways(total - under, drawn - k) - _log_ways(total, drawn))
        for k in range(hits, min(drawn, under) + 1)
    )


def _log_ways(count: int, chosen: int) -> float:
    return lgamma(count + 1) - lgamma(chosen + 1) - lgamma(count - chosen + 1)


SHOWN_SUSPECTS, SHOWN_SIGNS = 100, 8
ALWAYS_ITS_OWN = (Weight.OLD_FAILURE, Weight.NEW_FAILURE, Weight.GONE)


def diagnose(
    job: JobRun,
    nodes: Sequence[Watched],
    span: Span,
    switches: Mapping[str, Sequence[str]],
    unseen: Sequence[str] = (),
) -> Diagnosis:
    load, heard = telemetry.load_of(nodes, span), [node for node in nodes if node.during]
    clues = sorted(_clues(nodes, span, load), key=lambda each: (-each.weight, -each.size, each))
    shared, own = _set_apart(clues, sum(bool(node.looks) for node in nodes))
    ranked = sorted(own, key=lambda name: _case_against(own[name]), reverse=True)
    excluded = [name for name in ranked if own[name][0].weight.excludes]
    have_worsened = any(clue.kind == "changed" and clue.weight.excludes for clue, *_ in shared)
    names, looks = [node.name for node in nodes], [look for node in nodes for look in node.looks]
    gaps = [*unseen, *_unseen(nodes, span, load)]
    if excluded[1:] and (unplaced := [name for name in excluded if not switches.get(name)]):
        gaps.append(f"The switches above {listed(unplaced)}, which no topology names.")
    return Diagnosis(
        job=job,
        summary=_summary(excluded, have_worsened, len(heard), len(nodes)),
        stands_out=bool(excluded) or have_worsened,
        exclude=hostlist.fold(excluded),
        suspects=[_suspect(own[name]) for name in ranked[:SHOWN_SUSPECTS]],
        suspect_count=len(ranked),
        shared=[
            SharedSign(**dict(_sign(alike[0])), nodes=hostlist.fold(clue.node for clue in alike))
            for alike in shared
        ],
        switch=shared_switch(excluded, names, switches),
        basis=basis_of((look.time for look in looks), gaps, any(e.simulated for e in looks)),
    )


def _clues(nodes: Sequence[Watched], span: Span, load: telemetry.Load) -> Iterator[Clue]:
    for node in nodes:
        yield from changes.of_findings(node, span)
        yield from changes.of_state(node, span)
        yield from changes.of_boots(node, span)
        yield from changes.of_upgrades(node, span)
    yield from changes.of_silence(nodes, span)
    yield from changes.of_drift(nodes)
    yield from telemetry.of_counters(nodes, span)
    yield from telemetry.of_load(load)


def _set_apart(
    clues: list[Clue], node_count: int
) -> tuple[list[list[Clue]], dict[str, list[Clue]]]:
    """What most nodes have in common, and what is left against each. Both stay in order."""
    alike = defaultdict(list)
    for clue in clues:
        if clue.weight not in ALWAYS_ITS_OWN and clue.kind != "peers":
            alike[clue.weight, clue.kind, clue.check].append(clue)
    most = max(node_count / 2, 1)
    shared = [each for each in alike.values() if len({clue.node for clue in each}) > most]
    common, own = {clue for each in shared for clue in each}, defaultdict(list)
    for clue in clues:
        if clue not in common:
            own[clue.node].append(clue)
    return shared, own


def _case_against(clues: list[Clue]) -> tuple[list[Weight], float]:
    """One check counts once, however many parts it names."""
    checks = dict.fromkeys((clue.weight, clue.check) for clue in clues)
    return [weight for weight, _ in checks], clues[0].size


def _suspect(clues: list[Clue]) -> JobSuspect:
    signs = [_sign(clue) for clue in clues[:SHOWN_SIGNS]]
    return JobSuspect(node=clues[0].node, excluded=clues[0].weight.excludes, signs=signs)


def _sign(clue: Clue) -> Sign:
    return Sign(kind=clue.kind, check=clue.check, message=clue.message)


def _summary(excluded: list[str], have_worsened: bool, heard: int, total: int) -> str:
    if excluded[1:]:
        return f"{len(excluded):,} of {total:,} nodes stand out, {excluded[0]} the most."
    if excluded:
        return f"{excluded[0]} stands out."
    if have_worsened:
        return "No one node stands out, but most have changed for the worse."
    if not heard:
        return "There is nothing to go by: no report from during the job is on record."
    among = counted(total, "node") if heard == total else f"the {heard} of {total} that reported"
    return f"Nothing stands out among {among}."


def _unseen(nodes: Sequence[Watched], span: Span, load: telemetry.Load) -> Iterator[str]:
    heard = [node for node in nodes if node.during]
    clocked = {gpu.node for gpus in load.groups for gpu in gpus if gpu.mhz}
    blind = {
        node.name: checks
        for node in heard
        if (checks := {f.check for f in node.during[-1].problems if f.status is Status.UNKNOWN})
    }
    gaps = {
        "Any report from {} during the job.": [node.name for node in nodes if not node.during],
        "The state of {} just before the start, so what is new there is less certain.": [
            node.name for node in heard if not span.is_fresh(node.before)
        ],
        "Error counters of {}, which need two reports with figures.": [
            node.name for node in heard if len(telemetry.comparable(node, span)) < 2
        ],
        f"Clocks of {{}}, which need {telemetry.LEAST_GPUS} like GPUs, each busy in "
        f"{telemetry.LEAST_SAMPLES} recent reports.": [
            n.name for n in heard if n.name not in clocked
        ],
    }
    yield from (text.format(listed(names)) for text, names in gaps.items() if names)
    if blind:
        which = clip(", ".join(sorted(set[str]().union(*blind.values()))))
        yield f"What these checks could not read on {listed(blind)}: {which}."
    yield "The job itself: its code, its data and its storage."
