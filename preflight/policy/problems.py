"""Derives a node's problems from its evidence. Its state, drain and pages all read this list."""

from collections.abc import Iterator, Sequence

from preflight.model.base_record import Record
from preflight.model.benchmarks import spec_for_metric
from preflight.model.comparisons import Straggler, Suspect
from preflight.model.hardware import component_serial, identified_parts
from preflight.model.operator_overrides import Block, Overrides
from preflight.model.parts import NodeParts
from preflight.model.problems import (
    BENCHMARK_DRAIN_CHECK,
    CHECKSUM_CHECK,
    DRAIN_KINDS,
    NOT_REPORTING_CHECK,
    STATES,
    STRAGGLER_CHECK,
    DrainKind,
    Problem,
    ProblemCode,
    State,
)
from preflight.model.repairs import RESTART_ACTIONS
from preflight.model.report import Action, Finding, Status
from preflight.model.settings import Settings
from preflight.model.units import format_duration
from preflight.policy.latched_faults import LatchedFault, clearing_tests
from preflight.policy.node_evidence import CHECKSUMS, Evidence, has_name_conflict
from preflight.policy.part_attribution import attribute_to_parts
from preflight.policy.part_tracking import GPU_MISSING, NIC_MISSING, list_devices
from preflight.policy.problem_merging import merge_by_part

ANY_CHECKS = "(checks)"  # listed as a test where any passing report of the node's checks will do

_RUN_DOCTOR = "run `preflight doctor` there to test the agent, its token and this server."
_AFTER_REPAIR = "A drained node also needs `preflight release NODE`; `--force` skips the test."
_SLOW_COLLECTIVE_REMEDY = (
    "Look for one slow GPU or link in this node's measurements, since a collective is only as fast "
    "as its slowest part. If there is none, compare its software with its peers: `preflight drift`."
)
_CHECKSUM_REMEDY = (
    "Keep the node out of service, run the vendor's diagnostics on this part, and distrust the "
    "results of its recent jobs."
)
_REBOOTED_REMEDY = "The node has rebooted since. Wait for it to pass the test."
_REPLACED_REMEDY = "The part has been replaced. Wait for the new one to pass the test."

# A cause for a drain, but not one of the node's problems: the node is fit, and stays admitted.
BENCHMARKING = Problem(
    code="benchmarking",
    check=BENCHMARK_DRAIN_CHECK,
    severity="healthy",
    message="between two jobs, for about a minute",
    drain="benchmark",
)


class Assessment(Record):
    """A node's problems, before its drain and the age of its last report are considered."""

    node: str = ""
    problems: tuple[Problem, ...] = ()  # worst first
    is_silent: bool = True  # the node is not reporting
    is_switched_off: bool = False  # its kill switch is set
    simulated: bool = False
    boot_id: str | None = None
    can_benchmark: bool = True
    has_shared_reports: bool = False  # see `Evidence`
    wants_benchmark_drain: bool = False
    reported_at: float | None = None  # by the wall clock
    benchmarked_at: float | None = None  # likewise

    @property
    def causes(self) -> list[Problem]:
        """The problems for which the node could be drained, the most severe first.

        Of a part's symptoms, that which names it elsewhere comes first, and so names its drain.
        """
        causes = [problem for problem in self.problems if problem.drain]
        if self.wants_benchmark_drain:
            causes.append(BENCHMARKING)
        shown = {(problem.check, problem.component) for problem in merge_by_part(causes)}
        causes.sort(key=lambda problem: (problem.check, problem.component) not in shown)
        return sorted(causes, key=lambda problem: DRAIN_KINDS.index(problem.drain or "fault"))

    @property
    def stray_process(self) -> Problem | None:
        """The problem of a GPU test that cannot run until someone ends a process."""
        return next(
            (p for p in self.problems if p.drain == "liveness" and p.action != "none"), None
        )

    @property
    def faults(self) -> list[Problem]:
        """The drain causes that are faults, as opposed to blocks and temporary drains."""
        return [problem for problem in self.problems if problem.drain == "fault"]


def assess(
    evidence: Evidence,
    suspects: Sequence[Suspect],
    reported_at: float | None,
    now: float,
    settings: Settings,
    benchmarked_at: float | None = None,
) -> Assessment:
    """List a node's problems, worst first. `now` is on the same clock as the evidence."""
    is_silent = evidence.heard_at is None or now - evidence.heard_at > settings.silent_after
    is_booting = evidence.booted_at is not None and now - evidence.booted_at < settings.boot_grace
    failures = (finding for finding in evidence.conditions if finding.status is Status.FAIL)
    found = [
        *(_event_problem(entry, evidence) for entry in evidence.events.latched),
        *(_failure_problem(finding, evidence, is_booting) for finding in failures),
        *(_fabric_problem(fault.finding) for fault in evidence.fabric_faults),
        *_hang_problems(evidence),
        *_agent_problems(evidence, now, settings),
        *(_suspect_problem(suspect, evidence) for suspect in suspects),
        *_warning_problems(evidence),
    ]
    if found:
        found = attribute_to_parts(found, NodeParts(evidence.inventory, evidence.missing))
    problems = [_block_problem(block) for block in evidence.overrides.blocks]
    for problem in found:
        # Only the agent can end these drains, and a dead agent is our failure, not the node's.
        if is_silent and problem.drain in ("liveness", "retest"):
            problems.append(problem.with_changes(drain=None))
        else:
            problems.append(_apply_silence(problem, evidence.overrides))
    return Assessment(
        node=evidence.node,
        problems=tuple(worst_first(problems)),
        is_silent=is_silent,
        is_switched_off=evidence.agent.is_switched_off,
        simulated=evidence.has_simulated_results,
        boot_id=evidence.order.boot_id,
        can_benchmark=evidence.agent.can_benchmark,
        has_shared_reports=evidence.has_shared_reports,
        wants_benchmark_drain=evidence.agent.wants_benchmark_drain and not is_silent,
        reported_at=reported_at,
        benchmarked_at=benchmarked_at,
    )


def worst_first(problems: Sequence[Problem]) -> list[Problem]:
    """Sort problems by severity, and otherwise keep their order."""
    return sorted(problems, key=lambda problem: STATES.index(problem.severity))


def not_reporting_problem(
    now: float, heard_at: float | None, silent_after: float
) -> Problem | None:
    """Return the problem of a node that is not reporting, or None if it has reported lately."""
    if heard_at is None:
        message = "has never sent a live report"
        remedy = f"Check the name's spelling. If it is right, start its agent and {_RUN_DOCTOR}"
    elif now - heard_at > silent_after:
        age, limit = format_duration(now - heard_at), format_duration(silent_after)
        message = f"not reporting for {age}, expected a report within {limit}"
        remedy = f"Check that the node is up, then {_RUN_DOCTOR}"
    else:
        return None
    return Problem(
        code="silent",
        check=NOT_REPORTING_CHECK,
        severity="unknown",
        message=message,
        action="inspect",
        remedy=remedy,
    )


def metric_test_id(metric: str) -> str:
    """Return the id under which a metric is listed as a test. No check can have that id."""
    return f"bench.({metric})"


def _finding_problem(finding: Finding, code: ProblemCode, severity: State = "blocked") -> Problem:
    return Problem(
        code=code,
        check=finding.check,
        component=finding.component,
        severity=severity,
        message=finding.message or finding.status.value,
        action=finding.action or "inspect",
        remedy=finding.remedy or "The report gave no remedy. Run `preflight check` on the node.",
        drain="fault" if severity == "blocked" else None,
    )


def _failure_problem(finding: Finding, evidence: Evidence, is_booting: bool) -> Problem:
    if finding.check in (GPU_MISSING, NIC_MISSING):
        problem = _finding_problem(finding, "missing").with_changes(
            tests=(ANY_CHECKS,),
            cleared_by="It clears when the parts are back. If they were removed on purpose, lower "
            "the count in the node's profile, or run `preflight rebaseline --force NODE`.",
        )
    else:
        problem = _finding_problem(finding, "condition").with_changes(
            tests=(finding.check,),
            wants_retest=finding.area == "bench",
            cleared_by=f"It clears when {finding.check} passes on this part. {_AFTER_REPAIR}",
        )
        if evidence.predates_boot(finding.check):
            problem = _apply_reboot(problem)
    # Links take minutes to train after a boot, and that is no fault yet.
    return problem.with_changes(drain="boot") if is_booting and problem.may_be_brief else problem


def _event_problem(entry: LatchedFault, evidence: Evidence) -> Problem:
    tests = tuple(sorted(clearing_tests(entry.finding)))
    has_recurred = evidence.events.has_recurred(entry.finding)
    if has_recurred:
        cleared_by = (
            "It came back after a passing test. After the repair, run `preflight release NODE`, "
            f"and then {' or '.join(tests)} must pass on this part; `--force` skips the test."
        )
    else:
        cleared_by = (
            f"It clears when {' or '.join(tests)} passes on this part; a reboot alone is not "
            "enough. `preflight release NODE` has the agent run it, and `--force` skips it."
        )
    problem = _finding_problem(entry.finding, "event").with_changes(
        tests=tests, wants_retest=not has_recurred, cleared_by=cleared_by
    )
    if entry.serial and any(part.serial == entry.serial for part in list_devices(evidence.missing)):
        # A neighbour may have taken its name or address since.
        parts = NodeParts(evidence.inventory, evidence.missing)
        problem = problem.with_changes(part=parts.find_missing(problem.component))
    if has_recurred and problem.action in RESTART_ACTIONS:
        problem = problem.with_changes(action="inspect")
    elif entry.boot_id not in (None, evidence.order.boot_id):
        problem = _apply_reboot(problem)
    return _apply_replacement(problem, entry.serial, evidence)


def _fabric_problem(finding: Finding) -> Problem:
    return _finding_problem(finding, "fabric").with_changes(
        tests=(ANY_CHECKS,),  # the run that clears it has tested it with several partners already
        cleared_by="It clears when `preflight fabric` measures the part at normal speed, with the "
        f"same backend. {_AFTER_REPAIR}",
    )


def _hang_problems(evidence: Evidence) -> Iterator[Problem]:
    for check, attempts in evidence.attempts.items():
        if attempts.is_fault and (finding := attempts.finding):
            count = f"hung or crashed {attempts.unfinished} times in a row, but finishes on peers"
            problem = _finding_problem(finding, "unfinished").with_changes(
                message=f"{count}: {finding.message}".removesuffix(": "),
                tests=(check,),
                wants_retest=True,
                cleared_by=f"It clears when {check} finishes. {_AFTER_REPAIR}",
            )
            yield _apply_reboot(problem) if evidence.predates_boot(check) else problem


def _warning_problems(evidence: Evidence) -> Iterator[Problem]:
    """Yield the checks that warn, or that could not read their part."""
    hung = {check for check, attempts in evidence.attempts.items() if attempts.is_fault}
    for finding in evidence.conditions:
        if finding.status is Status.WARN:
            yield _finding_problem(finding, "warning", "degraded")
        elif finding.status is Status.UNKNOWN and finding.check not in hung:
            yield _finding_problem(finding, "unreadable", "degraded")


def _suspect_problem(suspect: Suspect, evidence: Evidence) -> Problem:
    """Describe a part that is slow, or whose checksum differs from its peers'."""
    if isinstance(suspect, Straggler):
        code: ProblemCode = "under-floor" if suspect.reference == "floor" else "slow"
        check, metric = STRAGGLER_CHECK, suspect.metric
        remedy, cleared_by = _straggler_remedy(suspect), _straggler_cleared_by(suspect)
    else:
        code, check, metric = "checksum", CHECKSUM_CHECK, CHECKSUMS
        remedy, cleared_by = _CHECKSUM_REMEDY, "It clears when its checksum matches its peers'."
    drain: DrainKind | None = None
    action: Action = (
        "configure" if isinstance(suspect, Straggler) and suspect.version else "inspect"
    )
    if suspect.blocks:
        drain = "fault"
        cleared_by += " `preflight release NODE` requests a benchmark; `--force` skips the test."
    elif not suspect.confirmed:
        drain, action = "retest" if evidence.agent.can_benchmark else None, "none"
        remedy = f"Wait for the retest, since one run may be chance. If it agrees: {remedy}"
    problem = Problem(
        code=code,
        check=check,
        component=suspect.component,
        severity="blocked" if suspect.blocks else "degraded",
        message=suspect.reason,
        action=action,
        remedy=remedy,
        cleared_by=cleared_by,
        drain=drain,
        tests=(metric_test_id(metric),),
        wants_retest=not (suspect.confirmed or suspect.blocks),
        metric=None if code == "checksum" else metric,
    )
    return _apply_replacement(problem, suspect.serial, evidence)


def _straggler_remedy(straggler: Straggler) -> str:
    if straggler.faster_version:
        return f"Install {straggler.faster_version}, which its faster peers have."
    if straggler.version:
        return f"Investigate {straggler.version} before more nodes get it, or roll it back."
    spec = spec_for_metric(straggler.metric)
    return spec.remedy if spec and spec.remedy else _SLOW_COLLECTIVE_REMEDY


def _straggler_cleared_by(straggler: Straggler) -> str:
    if straggler.reference == "floor":
        return "It clears when a benchmark of the floor's own workload reaches the floor."
    run = "`preflight bench --level sustained --send`" if straggler.sustained else "a benchmark"
    cleared_by = f"It clears after {run} at normal speed."
    if straggler.reference == "history":
        return f"{cleared_by} `preflight rebaseline NODE` accepts the present speed as normal."
    return cleared_by


def _agent_problems(evidence: Evidence, now: float, settings: Settings) -> Iterator[Problem]:
    has_passes = any(entry.passed for entry in evidence.sightings)
    if evidence.heard_at is not None and not (has_passes or evidence.measured or evidence.findings):
        yield Problem(
            code="unchecked",
            check="agent.unchecked",
            severity="unknown",
            message="has reported, but nothing was checked",
            action="inspect",
            remedy=f"Wait for the node's next report. If none comes, {_RUN_DOCTOR}",
        )
    if has_name_conflict(evidence.order.contested_at, now, settings.silent_after):
        yield Problem(
            code="name-conflict",
            check="agent.name",
            severity="degraded",
            message="two machines report under this name, so neither can clear a fault",
            action="configure",
            remedy="Find the second machine, often a cloned image, and rename it with `--node`.",
        )
    if evidence.agent.hold:
        remedy = "Wait for the GPU test, which runs once the GPU's memory is free."
        if pid := evidence.agent.hold_pid:
            remedy = (
                f"End process {pid}, which holds GPU memory; `ps -fp {pid}` shows its user. "
                "The GPU is then tested, and the node returns."
            )
        yield Problem(
            code="liveness",
            check="gate.liveness",
            severity="degraded",
            message=evidence.agent.hold,
            action="inspect" if pid else "none",
            remedy=remedy,
            cleared_by="It clears when the GPUs pass the agent's liveness test.",
            drain="liveness",
        )


def _block_problem(block: Block) -> Problem:
    if block.is_retirement:
        remedy = "Nothing to do, if the node is gone for good."
    else:
        remedy = f"Ask {block.by} whether the work on the node is done."
    return Problem(
        code="retired" if block.is_retirement else "blocked",
        check="gate.operator",
        severity="blocked",
        message=str(block),
        remedy=remedy,
        cleared_by="Only `preflight release NODE` lifts this block.",
        drain="operator",
    )


def _apply_reboot(problem: Problem) -> Problem:
    """Update a problem from an earlier boot. If a restart was its cure, only the test is left."""
    if problem.action not in RESTART_ACTIONS:
        return problem
    return problem.with_changes(action="none", remedy=_REBOOTED_REMEDY)


def _apply_replacement(problem: Problem, serial: str | None, evidence: Evidence) -> Problem:
    """Change the remedy, and ask for a retest, if the part that had the problem was replaced."""
    if serial is None or component_serial(problem.component, evidence.inventory) is None:
        return problem
    node_parts = (*identified_parts(evidence.inventory), *identified_parts(evidence.missing))
    if {part.serial for part in node_parts}.issuperset(serial.split("+")):
        return problem
    return problem.with_changes(action="none", remedy=_REPLACED_REMEDY, wants_retest=True)


def _apply_silence(problem: Problem, overrides: Overrides) -> Problem:
    """Keep a problem from blocking or draining the node, if an operator has silenced its check."""
    if not (problem.drain and (silence := overrides.find_silence(problem))):
        return problem
    if problem.severity != "blocked":
        return problem.with_changes(drain=None)
    return problem.with_changes(
        drain=None, severity="degraded", silence=str(silence), wants_retest=False
    )
