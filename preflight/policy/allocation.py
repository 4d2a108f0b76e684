"""Decides whether a job's nodes are fit for it, from what `preflight verify` measured on them.

docs/reference/verify.md gives the rules. There is no history here and no second chance for the
job, so a node is excluded only for harm that is its own, and that a second run has confirmed.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from preflight.analysis.stragglers.offline import NodeRun, compare_checksums, evaluate_runs
from preflight.model.benchmarks import spec_for_metric
from preflight.model.comparisons import Straggler, StragglerAnalysis
from preflight.model.fabric import FABRIC_CHECK, FabricRun, FabricVerdict, FaultyPart
from preflight.model.hostlist import expand, fold
from preflight.model.problems import CHECKSUM_CHECK, STRAGGLER_CHECK, Problem, ProblemCode, State
from preflight.model.report import CPU_BACKENDS, UNFINISHED, Finding, Status
from preflight.model.verification import VERIFY_CHECK, NodeResult, NodeVerdict, Verification
from preflight.policy.fabric_faults import is_most
from preflight.policy.latched_faults import clearing_tests
from preflight.policy.problems import worst_first

CPU_MIN_LOSS_PCT = 40  # what CPUs compute or send varies by a third on healthy nodes
MIN_NODES_TO_SHARE = 3
ASK_FOR_DIAGNOSTICS = "Ask an administrator to run `preflight bench` and the vendor's diagnostics."

Run = Mapping[str, NodeResult]  # one run of every node's tests, by node
NodeProblem = tuple[str, Problem]


@dataclass(frozen=True)
class NodeComparison:
    """What the nodes' own tests show."""

    results: Run  # each node's latest
    problems: Sequence[NodeProblem]
    notes: Sequence[str]

    @property
    def suspects(self) -> str:
        """A host list of the nodes that a second run could exclude."""
        blocked = {node for node, problem in self.problems if problem.severity == "blocked"}
        return fold({node for node, problem in self.problems if problem.wants_retest} - blocked)


def min_loss_for(backend: str | None, min_loss_pct: float) -> float:
    """Return the least loss, in percent, that counts as slow with this backend."""
    return max(min_loss_pct, CPU_MIN_LOSS_PCT) if backend in CPU_BACKENDS else min_loss_pct


def compare_nodes(runs: Sequence[Run], min_loss_pct: float) -> NodeComparison:
    """Return the nodes' problems after one run of their tests, or two."""
    latest = {node: result for run in runs for node, result in run.items()}
    analyses = _compare_speeds(runs, min_loss_pct)
    every = (straggler for analysis in analyses for straggler in analysis.stragglers)
    stragglers = [s for s in every if s.reference != "history"]  # two runs make no baseline
    problems = [*_findings(runs, latest), *_slow_parts(stragglers, latest), *_mismatches(runs)]
    notes = [alert.message for analysis in analyses for alert in analysis.alerts]
    comparisons = (comparison for analysis in analyses for comparison in analysis.comparisons)
    if alone := sorted({c.metric for c in comparisons if c.nodes == 1 and c.margin_pct is None}):
        notes.append(f"With no peer to compare with, any speed passes in {', '.join(alone)}.")
    if shared := fold(node for node, result in latest.items() if result.is_shared):
        notes.append(f"On {shared}, torch does not see every GPU, and the others were not tested.")
    if starved := fold(node for node, result in latest.items() if result.is_starved):
        notes.append(f"SPEED WAS NOT VERIFIED on {starved}: give the task a CPU for each GPU.")
    return NodeComparison(latest, problems, notes)


def decide_allocation(nodes: NodeComparison, run: FabricRun, fabric: FabricVerdict) -> Verification:
    """Return the verdict on an allocation, from its nodes' tests and its fabric run."""
    by_node: dict[str | None, list[Problem]] = defaultdict(list)  # None is the whole allocation
    links = _fabric_faults(run, fabric, _limited_nodes(nodes.results))
    for node, problem in (
        *_separate_shared(nodes.problems, run.nodes),
        *links,
        *_untested(run, fabric),
    ):
        by_node[node].append(problem)
    verdicts = []
    for name in run.nodes:
        problems, result = worst_first(by_node[name]), nodes.results.get(name)
        state = problems[0].severity if problems else "healthy"
        not_run = result.not_run if result else {}
        verdicts.append(NodeVerdict(name=name, state=state, problems=problems, not_run=not_run))
    verification = Verification(
        fit=False,
        exclude=fold(node.name for node in verdicts if node.state == "blocked"),
        unknown=fold(node.name for node in verdicts if node.state == "unknown"),
        nodes=verdicts,
        problems=worst_first(by_node[None]),
        notes=[*nodes.notes, *fabric.notes],
        fabric=fabric,
        simulated=run.simulated,
    )
    has_measured = any(result.passed for result in nodes.results.values())
    return verification.with_changes(fit=has_measured and not verification.has_fault)


def _findings(runs: Sequence[Run], latest: Run) -> Iterator[NodeProblem]:
    """Yield the problems of each node's latest run, and the failures of its earlier one."""
    hangs = Counter(
        hang
        for run in runs
        for hang in {(n, f.check) for n in run for f in run[n].findings if f.code == UNFINISHED}
    )
    hung_nodes = Counter(check for (_, check), count in hangs.items() if count > 1)
    passing_nodes = Counter(check for result in latest.values() for check in result.passed)
    for node, result in latest.items():
        every = (finding for run in runs if node in run for finding in run[node].findings)
        failures = [finding for finding in every if finding.status is Status.FAIL]
        findings = {(f.check, f.component): f for f in (*result.findings, *failures)}
        for (check, component), finding in findings.items():
            is_own_hang = hangs[node, check] > 1 and passing_nodes[check] >= hung_nodes[check]
            code, severity = _classify(finding, result.passed, is_own_hang)
            problem = Problem(
                code=code,
                check=check,
                component=component,
                severity=severity,
                message=finding.message,
                action=finding.action or "inspect",
                remedy=finding.remedy or "",
                wants_retest=code == "unfinished" and len(runs) == 1,
            )
            yield node, problem


def _separate_shared(
    problems: Sequence[NodeProblem], nodes: Collection[str]
) -> Iterator[tuple[str | None, Problem]]:
    """Yield the problems, and under None each check that fails on every one of several nodes.

    Other nodes would fail it too, as when the job lacks the site's profile.
    """
    failing: dict[str, dict[str, Problem]] = defaultdict(dict)
    for node, problem in problems:
        if problem.code == "condition":
            failing[problem.check].setdefault(node, problem)
    shared = {c for c, found in failing.items() if len(found) == len(nodes) >= MIN_NODES_TO_SHARE}
    yield from ((None, next(iter(failing[check].values()))) for check in sorted(shared))
    yield from ((n, p) for n, p in problems if p.code != "condition" or p.check not in shared)


def _classify(
    finding: Finding, passed: Collection[str], is_own_hang: bool
) -> tuple[ProblemCode, State]:
    if finding.status is Status.WARN:
        return "warning", "degraded"
    if finding.code == UNFINISHED:
        return "unfinished", "blocked" if is_own_hang else "unknown"
    if finding.status is Status.UNKNOWN:
        return "unreadable", "unknown"
    if finding.event is None:
        return "condition", "blocked"
    # A node reports an event until it reboots, so a test under load clears it, as on the server.
    is_cleared = finding.area != "bench" and not clearing_tests(finding).isdisjoint(passed)
    return "event", "degraded" if is_cleared else "blocked"


def _compare_speeds(runs: Sequence[Run], min_loss_pct: float) -> list[StragglerAnalysis]:
    by_min_loss = defaultdict(list)
    for node, result in (item for run in runs for item in run.items()):
        measurements = defaultdict(list)
        for measurement in result.measurements:
            measurements[min_loss_for(measurement.backend, min_loss_pct)].append(measurement)
        for min_loss, own in measurements.items():
            by_min_loss[min_loss].append(NodeRun(node, own, result.inventory, result.simulated))
    return [evaluate_runs(node_runs, min_loss) for min_loss, node_runs in by_min_loss.items()]


def _limited_nodes(results: Run) -> set[str]:
    """Return the nodes that may be slow only because the job has too little of them."""
    most_cpus = max((result.cpus for result in results.values()), default=0)
    return {n for n, r in results.items() if r.is_shared or r.is_starved or r.cpus < most_cpus}


def _slow_parts(stragglers: Sequence[Straggler], results: Run) -> Iterator[NodeProblem]:
    """Yield a problem for each straggler. One that the job's own limits may explain only warns."""
    limited = _limited_nodes(results)
    most_miss_floor = is_most({s.node for s in stragglers if s.reference == "floor"}, results)
    for straggler in stragglers:
        node, spec = straggler.node, spec_for_metric(straggler.metric)
        is_floor = straggler.reference == "floor"
        # Parts take turns where they share a link or memory, as other jobs do too.
        is_isolated = spec is not None and spec.parts == "gpu" and not spec.one_at_a_time
        is_limited = results[node].is_starved if is_isolated else node in limited
        is_excused = is_limited or (is_floor and most_miss_floor)
        problem = Problem(
            code="under-floor" if is_floor else "slow",
            check=STRAGGLER_CHECK,
            component=straggler.component,
            severity="blocked" if straggler.blocks and not is_excused else "degraded",
            message=straggler.reason,
            action="inspect",
            remedy=(spec and spec.remedy) or ASK_FOR_DIAGNOSTICS,
            wants_retest=not (straggler.confirmed or is_excused),
            metric=straggler.metric,
        )
        yield node, problem


def _mismatches(runs: Sequence[Run]) -> Iterator[NodeProblem]:
    """Yield each part that was outvoted. Each run has its own vote, as its seed may differ."""
    found = defaultdict(list)
    for run in runs:
        node_runs = (NodeRun(n, (), r.inventory, r.simulated, r.checksums) for n, r in run.items())
        for mismatch in compare_checksums(node_runs):
            found[mismatch.node, mismatch.component].append(mismatch)
    for (node, component), mismatches in found.items():
        mismatch = mismatches[-1].with_changes(confirmed=len(mismatches) > 1)
        problem = Problem(
            code="checksum",
            check=CHECKSUM_CHECK,
            component=component,
            severity="blocked" if mismatch.blocks else "degraded",
            message=mismatch.reason,
            action="inspect",
            remedy=ASK_FOR_DIAGNOSTICS,
            wants_retest=not mismatch.confirmed,
        )
        yield node, problem


def _fabric_faults(
    run: FabricRun, fabric: FabricVerdict, limited: Collection[str]
) -> Iterator[tuple[str | None, Problem]]:
    """Yield each faulty or suspect part for the nodes that it affects, or else for None.

    Where most nodes are affected there are none to move to, so only a failure refuses the job.
    """
    for part in fabric.inconclusive:
        yield part.node, _fabric_problem(part, "degraded")
    for part in fabric.culprits:
        nodes, has_failed = expand(part.nodes) if part.nodes else [], part.gbs == 0
        if part.kind == "fabric" or is_most(nodes, run.nodes):
            yield None, _fabric_problem(part, "blocked" if has_failed else "degraded")
            continue
        for node in nodes:
            is_excused = node in limited and not has_failed
            yield node, _fabric_problem(part, "degraded" if is_excused else "blocked")


def _fabric_problem(part: FaultyPart, severity: State) -> Problem:
    return Problem(
        code="fabric",
        check=FABRIC_CHECK,
        component=part.component,
        severity=severity,
        message=part.message,
        action="inspect",
        remedy=part.remedy,
    )


def _untested(run: FabricRun, fabric: FabricVerdict) -> Iterator[tuple[str | None, Problem]]:
    """Yield a problem for each node that the fabric test missed. It blocks if the node failed.

    If most nodes did, the cause is likelier a firewall or the job's container, and none is blamed.
    """
    failed = {absence.node for absence in run.absences if absence.is_fault or absence.is_fallback}
    if is_most(failed, run.nodes):
        message = f"{len(failed)} of {len(run.nodes)} nodes failed, too many to blame any one"
        remedy = "Look for a shared cause: a switch, a firewall or the job's container."
        shared = Problem(
            code="fabric",
            check=FABRIC_CHECK,
            severity="blocked",
            message=message,
            action="inspect",
            remedy=remedy,
        )
        yield None, shared
        failed = set()
    for node, reason in fabric.why_untested.items():
        severity: State = "blocked" if node in failed else "unknown"
        problem = Problem(
            code="unchecked",
            check=VERIFY_CHECK,
            severity=severity,
            message=reason,
            action="inspect",
        )
        yield node, problem
