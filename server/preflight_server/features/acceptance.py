"""Acceptance: whether a delivery of nodes has passed every test that signing for it needs."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median

from sqlalchemy import Connection

from preflight.analysis.acceptance import (
    KUBERNETES_REMEDIES,
    SLURM_REMEDIES,
    BenchmarkResults,
    DeliveredNode,
    DeliveredRun,
    Delivery,
    Remedies,
    evaluate_delivery,
)
from preflight.analysis.fabric.coverage import FabricCoverage
from preflight.analysis.stragglers.cohort_arrays import Member
from preflight.analysis.stragglers.cohorts import RunSummary
from preflight.model.problems import Problem
from preflight.model.questions.acceptance import (
    Acceptance,
    AcceptanceFault,
    AcceptanceQuestion,
    AcceptanceRemark,
    RemarkKind,
)
from preflight.model.units import to_datetime
from preflight.policy.node_evidence import Evidence
from preflight_server.features.nodes import resolve_names
from preflight_server.http.auth import FleetDep, readers_only
from preflight_server.http.openapi import BASIS, MESSAGE, TIME
from preflight_server.http.routing import FeatureRouter, Tag
from preflight_server.ingest.server_context import Fleet
from preflight_server.store import fabric, faults, node_status, nodes, uptime_clock
from preflight_server.store.cohorts import results as cohort_results
from preflight_server.store.cohorts.cache import to_wall_times

NODES_PER_BATCH = 50
MAX_OUTSIDE_NODES = 256  # nodes outside the delivery; more would not move their median
MAX_FABRIC_RUNS = 2000

router = FeatureRouter(Tag(70, "Acceptance", "Whether to sign for a delivery."), readers_only)


@router.question("/acceptance")
def evaluate_acceptance(fleet: FleetDep, question: AcceptanceQuestion) -> Acceptance:
    """Decide whether a delivery of nodes can be signed for. An untested node never passes."""
    return fleet.runners.question(_evaluate, question)


def _evaluate(fleet: Fleet, question: AcceptanceQuestion) -> Acceptance:
    names = question.with_changes(nodes=resolve_names(fleet, question.nodes)).names()
    delivery = _load_delivery(fleet, names, question.max_age)
    return evaluate_delivery(delivery, fleet.settings.min_loss_pct)


def _load_delivery(fleet: Fleet, names: Sequence[str], max_age: float) -> Delivery:
    """Read a delivery's evidence in one transaction, so that results match their analysis."""
    time, delivered = fleet.clock(), dict[str, DeliveredNode]()
    by_cohort = defaultdict[str, dict[str, DeliveredRun]](dict)
    past_faults = defaultdict(list)
    remedies = KUBERNETES_REMEDIES if fleet.settings.kubernetes else SLURM_REMEDIES
    with fleet.database.read() as connection:
        now = uptime_clock.seconds_up(connection, time)
        counted = faults.load_counted(connection, names, time - faults.RETENTION_SECONDS)
        for fault in reversed(counted):
            past_faults[fault.node].append(_acceptance_fault(fault))
        for start in range(0, len(names), NODES_PER_BATCH):
            batch = names[start : start + NODES_PER_BATCH]
            records = node_status.load(connection, batch)
            for name, stored in nodes.load(connection, batch).items():
                verdict = records[name].verdict(stored.evidence.heard_at, now, time, fleet.settings)
                delivered[name] = _delivered_node(
                    stored, verdict.problems, past_faults[name], remedies
                )
            for cohort_id, name, measured in _load_measurements(connection, batch, time):
                by_cohort[cohort_id][name] = measured
        benchmarks = _load_benchmarks(connection, names, by_cohort)
        coverage = FabricCoverage(names)
        for outcome in fabric.load_outcomes_since(connection, time - max_age, MAX_FABRIC_RUNS):
            coverage.add(*outcome)
        alerts = fabric.load_alerts(connection, time)
    return Delivery(delivered, benchmarks, coverage, alerts, time, max_age, remedies)


def _load_measurements(
    connection: Connection, names: Sequence[str], time: float
) -> Iterator[tuple[str, str, DeliveredRun]]:
    """Yield the nodes' latest benchmark results, each after its cohort's id and its node."""
    members = cohort_results.load_members(connection, names)
    dates = to_wall_times(connection, {_ran_at(member) for _, member, _ in members}, time)
    for cohort_id, member, is_analysed in members:
        speeds, best_speeds = _column_by_part(member, "speed"), _column_by_part(member, "at_best")
        measured = DeliveredRun(dates[_ran_at(member)], speeds, best_speeds, is_analysed)
        yield cohort_id, member.node, measured


def _load_benchmarks(
    connection: Connection, names: Sequence[str], by_cohort: dict[str, dict[str, DeliveredRun]]
) -> list[BenchmarkResults]:
    """Return the delivery's results in each cohort, with the rest of the fleet's to compare."""
    results = {result.cohort.id: result for result in cohort_results.load_all_results(connection)}
    benchmarks = []
    for cohort in (c for c in cohort_results.load_definitions(connection) if c.id in by_cohort):
        outsiders = cohort_results.load_other_members(
            connection, cohort.id, names, MAX_OUTSIDE_NODES
        )
        outside_speeds = [median(_column_by_part(member, "speed").values()) for member in outsiders]
        benchmark = BenchmarkResults(cohort, None, by_cohort[cohort.id], outside_speeds)
        if result := results.get(cohort.id):
            benchmark = replace(
                benchmark,
                comparison=result.comparison,
                stragglers=result.stragglers,
                alerts=result.alerts,
            )
        benchmarks.append(benchmark)
    return sorted(
        benchmarks, key=lambda benchmark: (benchmark.cohort.metric, benchmark.cohort.description)
    )


def _ran_at(member: Member) -> float:
    return min(_column_by_part(member, "at").values())


def _column_by_part(member: Member, field: str) -> dict[str, float]:
    column = member.numbers[:, RunSummary._fields.index(field)].tolist()
    return dict(zip(member.components, column, strict=True))


def _acceptance_fault(fault: faults.Fault) -> AcceptanceFault:
    began = to_datetime(fault.began_at)
    ended = to_datetime(fault.ended_at) if fault.ended_at else None
    return AcceptanceFault(check=fault.check, component=fault.component, began=began, ended=ended)


def _delivered_node(
    stored: nodes.StoredNode,
    problems: Sequence[Problem],
    past_faults: Sequence[AcceptanceFault],
    remedies: Remedies,
) -> DeliveredNode:
    evidence = stored.evidence
    passed = {check for last_pass in evidence.sightings for check in last_pass.passed}
    passed -= {finding.check for finding in evidence.findings}
    failures = [p for problem in problems for p in problem.unmerged if _remark_kind(p) == "failed"]
    return DeliveredNode(
        inventory=evidence.inventory,
        last_report_at=stored.last_report_at,
        simulated=evidence.has_simulated_results,
        checks_passed=sum(not check.startswith("bench.") for check in passed),
        remarks=list(_remarks(evidence, problems, remedies)),
        faults=past_faults,
        faulty_devices={
            name for p in failures for name in (p.component, p.part and p.part.name) if name
        },
    )


def _remarks(
    evidence: Evidence, problems: Sequence[Problem], remedies: Remedies
) -> Iterator[AcceptanceRemark]:
    """Yield a remark for each of a node's problems and silences, and for its retirement."""
    for problem in problems:
        by_kind = defaultdict[RemarkKind, list[Problem]](list)
        for symptom in problem.unmerged:
            # Floors are applied more strictly here, and a drain says nothing of the hardware.
            if symptom.code not in ("under-floor", "drained", "out-of-service"):
                by_kind[_remark_kind(symptom)].append(symptom)
        for first, *others in by_kind.values():
            remark = _problem_remark(first, remedies)
            messages = remark.message, *(other.reason for other in others)
            yield remark.with_changes(message="; also ".join(messages))
    for silence in evidence.overrides.silences:
        message = f"{silence}: {silence.reason}" if silence.reason else str(silence)
        yield AcceptanceRemark(kind="operator", check=silence.check, message=message)
    if evidence.overrides.is_retired:
        message, remedy = "the node is retired, so it is not monitored", "`preflight release LIST`"
        yield AcceptanceRemark(kind="untested", check="agent", message=message, remedy=remedy)


def _problem_remark(problem: Problem, remedies: Remedies) -> AcceptanceRemark:
    kind = _remark_kind(problem)
    check, remedy = re.sub(r"^agent\..*", "agent", problem.cause), problem.remedy
    if kind == "operator":
        check, remedy = "block", ""
    elif kind == "untested" and problem.code in ("slow", "checksum"):  # seen in only one run
        remedy = remedies.rerun
    message = f"{problem.message} ({problem.silence})" if problem.silence else problem.message
    return AcceptanceRemark(
        kind=kind, check=check, component=problem.component, message=message, remedy=remedy
    )


def _remark_kind(problem: Problem) -> RemarkKind:
    if problem.drain == "operator":
        return "operator"
    if problem.severity == "blocked" or problem.silence:
        return "failed"
    is_advice = problem.code in ("warning", "flapping", "slow") and not problem.wants_retest
    return "warning" if is_advice else "untested"


_REMARK = {"kind": "failed", "check": "rdma.link", "component": "ionic_3", "message": MESSAGE}
_NODE = {
    "name": "n007",
    "verdict": "failed",
    "result": "failed",
    "simulated": False,
    "last_report": TIME,
    "inventory": None,
    "checks_passed": 61,
    "rails_passed": [],
    "runs": [],
    "remarks": [_REMARK],
    "faults": [],
}
router.examples = {
    AcceptanceQuestion: {"nodes": "n[001-064]", "max_age": 604800},
    Acceptance: {
        "verdict": "failed",
        "result": "failed",
        "time": TIME,
        "version": "0.1.0",
        "hostlist": "n007",
        "max_age": 604800,
        "benchmarks": [],
        "nodes": [_NODE],
        "drift": [],
        "basis": BASIS,
    },
}
