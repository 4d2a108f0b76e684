"""Ranks a job's nodes by their symptoms, and lists what the diagnosis does not cover."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from math import exp, lgamma

from preflight.analysis.slow_job.evidence import JobNode, JobSpan, Severity, Symptom
from preflight.analysis.slow_job.symptoms import (
    MIN_GPUS,
    MIN_SAMPLES,
    GpuLoad,
    find_symptoms,
    reports_with_counters,
    summarise_load,
)
from preflight.model import hostlist
from preflight.model.base_record import clip
from preflight.model.questions.common import build_basis, format_node_list
from preflight.model.questions.slow_job import (
    Diagnosis,
    JobEvidence,
    JobRun,
    JobSuspect,
    RailCongestion,
    SharedJobEvidence,
    SharedSwitch,
)
from preflight.model.report import Status
from preflight.model.units import format_count

MAX_P_VALUE = 0.01

SHOWN_SUSPECTS, SHOWN_SIGNS = 100, 8
NEVER_SHARED = (Severity.OLD_FAILURE, Severity.NEW_FAILURE, Severity.GONE)


def shared_switch(
    suspects: Collection[str], nodes: Collection[str], switches: Mapping[str, Sequence[str]]
) -> SharedSwitch | None:
    """Return the switch with more suspects below it than chance would explain, if there is one.

    Each p-value is multiplied by the number of switches compared (Bonferroni's correction).
    """
    placed, nodes_below = {node for node in nodes if switches.get(node)}, defaultdict(set)
    for node in placed:
        for switch in switches[node]:
            nodes_below[switch].add(node)
    placed_suspects = placed.intersection(suspects)
    total, drawn = len(placed), len(placed_suspects)
    groups = {frozenset(members) for members in nodes_below.values() if 1 < len(members) < total}
    candidates = [
        SharedSwitch(
            name=switch,
            suspects=hostlist.fold(hits),
            node_count=len(members),
            chance=len(groups) * _hypergeometric_tail(len(hits), drawn, len(members), total),
        )
        for switch, members in nodes_below.items()
        if len(hits := members & placed_suspects) > 1 and len(members) < total
    ]

    def height(switch: SharedSwitch) -> int:
        return list(switches[min(nodes_below[switch.name])]).index(switch.name)

    best = min(candidates, key=lambda c: (c.chance, height(c), c.name), default=None)
    return best if best and best.chance <= MAX_P_VALUE else None


def diagnose(
    job: JobRun,
    nodes: Sequence[JobNode],
    span: JobSpan,
    switches: Mapping[str, Sequence[str]],
    unseen: Sequence[str] = (),
    congestion: Sequence[RailCongestion] = (),
) -> Diagnosis:
    """Rank the job's nodes by the evidence that they are slowing it.

    `unseen` lists what the caller already knows that the evidence does not cover. `congestion` is
    only passed on.
    """
    load = summarise_load(nodes, span)
    reporting_count = sum(bool(node.during) for node in nodes)
    symptoms = list(find_symptoms(nodes, span, load))
    symptoms.sort(key=lambda symptom: (-symptom.severity, -symptom.magnitude, symptom))
    shared, own = _split_shared(symptoms, sum(bool(node.reports) for node in nodes))
    ranked = sorted(own, key=lambda name: _ranking_key(own[name]), reverse=True)
    excluded = [name for name in ranked if own[name][0].severity.excludes]
    have_worsened = any(first.kind == "changed" and first.severity.excludes for first, *_ in shared)
    reports = [report for node in nodes for report in node.reports]
    is_simulated = any(report.simulated for report in reports)
    gaps = [*unseen, *_not_covered(nodes, span, load)]
    if len(excluded) > 1 and (unplaced := [name for name in excluded if not switches.get(name)]):
        listed = format_node_list(unplaced)
        gaps.append(f"The switches above {listed}, as the topology does not list them.")
    return Diagnosis(
        job=job,
        summary=_summary(excluded, have_worsened, reporting_count, len(nodes)),
        stands_out=bool(excluded) or have_worsened,
        exclude=hostlist.fold(excluded),
        suspects=[_suspect(own[name]) for name in ranked[:SHOWN_SUSPECTS]],
        suspect_count=len(ranked),
        shared=[
            SharedJobEvidence(**dict(_sign(group[0])), nodes=hostlist.fold(s.node for s in group))
            for group in shared
        ],
        switch=shared_switch(excluded, [node.name for node in nodes], switches),
        congestion=list(congestion),
        basis=build_basis((report.time for report in reports), gaps, is_simulated),
    )


def _hypergeometric_tail(hits: int, drawn: int, under: int, total: int) -> float:
    """Return the chance that at least `hits` of `drawn` random nodes are under the switch."""
    log_total = _log_binomial(total, drawn)
    return sum(
        exp(_log_binomial(under, k) + _log_binomial(total - under, drawn - k) - log_total)
        for k in range(hits, min(drawn, under) + 1)
    )


def _log_binomial(count: int, chosen: int) -> float:
    return lgamma(count + 1) - lgamma(chosen + 1) - lgamma(count - chosen + 1)


def _split_shared(
    symptoms: list[Symptom], node_count: int
) -> tuple[list[list[Symptom]], dict[str, list[Symptom]]]:
    """Split symptoms into those that most nodes share and each node's own, keeping their order."""
    groups = defaultdict(list)
    for symptom in symptoms:
        if symptom.severity not in NEVER_SHARED and symptom.kind != "peers":
            groups[symptom.severity, symptom.kind, symptom.check].append(symptom)
    half = max(node_count / 2, 1)
    shared = [group for group in groups.values() if len({symptom.node for symptom in group}) > half]
    common, own = {symptom for group in shared for symptom in group}, defaultdict(list)
    for symptom in symptoms:
        if symptom not in common:
            own[symptom.node].append(symptom)
    return shared, own


def _ranking_key(symptoms: list[Symptom]) -> tuple[list[Severity], float]:
    """Return the key that ranks a node. A check counts once, however many parts it names."""
    checks = dict.fromkeys((symptom.severity, symptom.check) for symptom in symptoms)
    return [severity for severity, _ in checks], symptoms[0].magnitude


def _suspect(symptoms: list[Symptom]) -> JobSuspect:
    signs = [_sign(symptom) for symptom in symptoms[:SHOWN_SIGNS]]
    return JobSuspect(node=symptoms[0].node, excluded=symptoms[0].severity.excludes, signs=signs)


def _sign(symptom: Symptom) -> JobEvidence:
    return JobEvidence(kind=symptom.kind, check=symptom.check, message=symptom.message)


def _summary(excluded: list[str], have_worsened: bool, reporting: int, total: int) -> str:
    if len(excluded) > 1:
        return f"{len(excluded):,} of {total:,} nodes stand out, {excluded[0]} the most."
    if excluded:
        return f"{excluded[0]} stands out."
    if have_worsened:
        return "No single node stands out, but most have become worse during the job."
    if not reporting:
        return "The job cannot be diagnosed: no report from while it ran is stored."
    if reporting < total:
        return f"Nothing stands out among the {reporting} of {total} nodes that reported."
    return f"Nothing stands out among {format_count(total, 'node')}."


def _not_covered(nodes: Sequence[JobNode], span: JobSpan, load: GpuLoad) -> Iterator[str]:
    reporting = [node for node in nodes if node.during]
    if names := [node.name for node in nodes if not node.during]:
        yield f"{format_node_list(names)}, which sent no report during the job."
    if names := [node.name for node in reporting if not span.is_fresh(node.before)]:
        listed = format_node_list(names)
        yield f"The state of {listed} just before the job, which would show what is new."
    if names := [n.name for n in reporting if len(reports_with_counters(n, span)) < 2]:
        yield f"Error counters of {format_node_list(names)}, which need two reports with telemetry."
    with_clocks = {gpu.node for gpus in load.groups for gpu in gpus if gpu.mhz}
    if names := [node.name for node in reporting if node.name not in with_clocks]:
        yield (
            f"Clocks of {format_node_list(names)}, which need {MIN_GPUS} GPUs of one "
            f"model, each busy in {MIN_SAMPLES} recent reports."
        )
    last_findings = ((node.name, f) for node in reporting for f in node.during[-1].problems)
    if unknown := [(name, f.check) for name, f in last_findings if f.status is Status.UNKNOWN]:
        listed = format_node_list(dict(unknown))
        checks = clip(", ".join(sorted({check for _, check in unknown})))
        yield f"Checks that had no result on {listed}: {checks}."
    yield "The job itself: its code, its data and its storage."
