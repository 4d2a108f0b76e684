"""Derives a node's problems from its evidence. Its state, drain and pages all read this list."""

from collections.abc import Iterator, Sequence

from preflight.model.benchmarks import spec_of
from preflight.model.comparisons import Straggler, Suspect
from preflight.model.overrides import Block, Overrides
from preflight.model.problems import (
    CHECKSUM,
    DRAIN_KINDS,
    SILENT,
    STATES,
    STRAGGLER,
    Code,
    DrainKind,
    Problem,
    State,
)
from preflight.model.report import Finding, Record, Status
from preflight.model.serial_numbers import parts_in, serial_of
from preflight.model.settings import Settings
from preflight.model.units import duration
from preflight.policy.evidence import CHECKSUMS, Evidence
from preflight.policy.latched_faults import Latch, tests_for
from preflight.policy.part_tracking import GPU_MISSING, NIC_MISSING
from preflight.policy.report_order import is_contested

ANY_CHECKS = "(checks)"  # stands among the tests for a passing report of a node's checks

_RUN_DOCTOR = "run `preflight doctor` there: it tests the agent, its token and this server."
_OR_FORCE = "`preflight release --force` clears it untested."
_SLOW_COLLECTIVE = (
    "Look for one slow GPU or link among this node's measurements, since a collective runs at the "
    "pace of its slowest part. If there is none, compare its software with its peers' under Drift."
)
_WRONG_CHECKSUM = (
    "Keep it out of service, run the vendor's diagnostics on this part, and distrust the results "
    "of its recent jobs."
)
_REPLACED = "Nothing: the part has been replaced, and the new one has yet to pass the test."


class Assessment(Record):
    """What a node's evidence amounts to, apart from its drain."""

    problems: tuple[Problem, ...] = ()  # without its silence, which only the clock changes
    is_silent: bool = True
    is_switched_off: bool = False
    simulated: bool = False
    reported_at: float | None = None  # by the wall clock

    @property
    def causes(self) -> list[Problem]:
        """The problems for which it could be drained, the gravest first."""
        causes = (problem for problem in self.problems if problem.drain)
        return sorted(causes, key=lambda problem: DRAIN_KINDS.index(problem.drain or "fault"))

    @property
    def faults(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.drain == "fault"]


def assess(
    evidence: Evidence,
    suspects: Sequence[Suspect],
    reported_at: float | None,
    now: float,
    settings: Settings,
) -> Assessment:
    """List a node's problems, worst first. `now` is on the same clock as the evidence."""
    is_silent = evidence.heard_at is None or now - evidence.heard_at > settings.silent_after
    is_booting = evidence.booted_at is not None and now - evidence.booted_at < settings.boot_grace
    found = [
        *(_of_event(entry, evidence) for entry in evidence.events.latched),
        *(_of_failure(f, is_booting) for f in evidence.conditions if f.status is Status.FAIL),
        *(_of_fabric(fault.finding) for fault in evidence.fabric_faults),
        *_of_hangs(evidence),
        *_of_agent(evidence, now, settings),
        *(_of_suspect(suspect, evidence) for suspect in suspects),
        *_of_doubts(evidence),
    ]
    problems = [*map(_of_block, evidence.overrides.blocks)]
    for problem in found:
        # Only its agent can end these holds, and a dead agent is our failure, not the node's.
        is_orphaned = is_silent and problem.drain in ("liveness", "retest")
        problems.append(
            _silenced(problem.but(drain=None) if is_orphaned else problem, evidence.overrides)
        )
    return Assessment(
        problems=tuple(worst_first(problems)),
        is_silent=is_silent,
        is_switched_off=evidence.agent.is_switched_off,
        simulated=evidence.has_simulated_part,
        reported_at=reported_at,
    )


def worst_first(problems: Sequence[Problem]) -> list[Problem]:
    return sorted(problems, key=lambda problem: STATES.index(problem.severity))


def silence_problem(now: float, heard_at: float | None, silent_after: float) -> Problem | None:
    """Return the problem of a node that has not reported lately, or None if it has."""
    if heard_at is None:
        message = "has never reported"
        remedy = f"Check the name's spelling. If it is right, start its agent and {_RUN_DOCTOR}"
    elif now - heard_at > silent_after:
        silence, limit = duration(now - heard_at), duration(silent_after)
        message = f"silent for {silence}, expected a report within {limit}"
        remedy = f"See that the node is up, then {_RUN_DOCTOR}"
    else:
        return None
    return Problem(code="silent", check=SILENT, severity="unknown", message=message, remedy=remedy)


def measuring(metric: str) -> str:
    """Return a metric's name among the tests, which no check can have."""
    return f"bench.({metric})"


def _of_finding(finding: Finding, code: Code, severity: State) -> Problem:
    return Problem(
        code=code,
        check=finding.check,
        component=finding.component,
        severity=severity,
        message=finding.message or finding.status.value,
        remedy=finding.remedy or "The report gave no remedy. Run `preflight check` on the node.",
        drain="fault" if severity == "blocked" else None,
    )


def _of_failure(finding: Finding, is_booting: bool) -> Problem:
    if finding.check in (GPU_MISSING, NIC_MISSING):
        problem = _of_finding(finding, "missing", "blocked").but(
            tests=(ANY_CHECKS,),
            cleared_by="It clears when the parts are back. If they were removed on purpose, say so "
            "in a profile, or run `preflight rebaseline --force`.",
        )
    else:
        problem = _of_finding(finding, "condition", "blocked").but(
            tests=(finding.check,),
            wants_retest=finding.area == "bench",
            cleared_by=f"It clears when {finding.check} passes on this part. {_OR_FORCE}",
        )
    # Links take minutes to train after a boot, and that is no fault yet.
    return problem.but(drain="boot") if is_booting and problem.may_be_brief else problem


def _of_event(entry: Latch, evidence: Evidence) -> Problem:
    finding = entry.finding
    tests, has_recurred = sorted(tests_for(finding)), evidence.events.has_recurred(finding)
    passing = f"{' or '.join(tests)} passes on this part"
    cleared_by = f"It stands, through reboots, until {passing}."
    if has_recurred:
        cleared_by = f"It has recurred, so it needs `preflight release`, and then that {passing}."
    problem = _of_finding(finding, "event", "blocked").but(
        tests=tuple(tests), wants_retest=not has_recurred, cleared_by=f"{cleared_by} {_OR_FORCE}"
    )
    return _unless_replaced(problem, entry.serial, evidence)


def _of_fabric(finding: Finding) -> Problem:
    return _of_finding(finding, "fabric", "blocked").but(
        tests=(ANY_CHECKS,),  # the run that clears it has tested it with several partners already
        cleared_by="It stands until `preflight fabric` or `preflight burn-in`, with the same "
        f"backend, shows the part at speed. {_OR_FORCE}",
    )


def _of_hangs(evidence: Evidence) -> Iterator[Problem]:
    for check, each in evidence.attempts.items():
        if each.is_fault and each.finding:
            seen = f"did not finish {each.unfinished} times in a row, though its peers do"
            yield _of_finding(each.finding, "unfinished", "blocked").but(
                message=f"{seen}: {each.finding.message}".removesuffix(": "),
                tests=(check,),
                wants_retest=True,
                cleared_by=f"It clears when {check} finishes. {_OR_FORCE}",
            )


def _of_doubts(evidence: Evidence) -> Iterator[Problem]:
    hung = {check for check, each in evidence.attempts.items() if each.is_fault}
    for finding in evidence.conditions:
        if finding.status is Status.WARN:
            yield _of_finding(finding, "warning", "degraded")
        elif finding.status is Status.UNKNOWN and finding.check not in hung:
            yield _of_finding(finding, "unreadable", "degraded")


def _of_suspect(suspect: Suspect, evidence: Evidence) -> Problem:
    if isinstance(suspect, Straggler):
        code: Code = "under-floor" if suspect.reference == "floor" else "slow"
        check, metric = STRAGGLER, suspect.metric
        remedy = _remedy_for_slowness(suspect)
        run = "A sustained run (`preflight burn-in`)" if suspect.sustained else "A run"
        cleared_by = f"{run} at normal speed clears it."
        if suspect.reference == "floor":
            cleared_by = "A run of the floor's own workload that reaches the floor clears it."
        elif suspect.reference == "history":
            cleared_by += " `preflight rebaseline` accepts this speed as normal."
    else:
        code, check, metric = "checksum", CHECKSUM, CHECKSUMS
        remedy, cleared_by = _WRONG_CHECKSUM, "A run that agrees with its peers clears it."
    drain: DrainKind | None = None
    if suspect.blocks:
        drain, cleared_by = "fault", f"{cleared_by} `preflight release` asks for one. {_OR_FORCE}"
    elif not suspect.confirmed:
        drain = "retest" if evidence.agent.can_benchmark else None
        remedy = f"Nothing yet: one run may be chance. If the retest agrees: {remedy}"
    problem = Problem(
        code=code,
        check=check,
        component=suspect.component,
        severity="blocked" if suspect.blocks else "degraded",
        message=suspect.reason,
        remedy=remedy,
        cleared_by=cleared_by,
        drain=drain,
        tests=(measuring(metric),),
        wants_retest=not (suspect.confirmed or suspect.blocks),
        metric=None if code == "checksum" else metric,
    )
    return _unless_replaced(problem, suspect.serial, evidence)


def _remedy_for_slowness(straggler: Straggler) -> str:
    if straggler.faster_version:
        return f"Give it {straggler.faster_version}, as its peers have."
    if straggler.version:
        return f"Look into {straggler.version} before more nodes get it, or roll it back."
    spec = spec_of(straggler.metric)
    return spec.remedy if spec and spec.remedy else _SLOW_COLLECTIVE


def _unless_replaced(problem: Problem, serial: str | None, evidence: Evidence) -> Problem:
    """Change the remedy if the part that had the problem is no longer the one that is fitted."""
    if serial is None or serial_of(problem.component, evidence.inventory) is None:
        return problem
    held = (*parts_in(evidence.inventory), *parts_in(evidence.missing))
    if {part.serial for part in held}.issuperset(serial.split("+")):
        return problem
    return problem.but(remedy=_REPLACED, wants_retest=True)


def _of_agent(evidence: Evidence, now: float, settings: Settings) -> Iterator[Problem]:
    has_passes = any(sighting.passed for sighting in evidence.sightings)
    if evidence.heard_at is not None and not (has_passes or evidence.measured or evidence.findings):
        yield Problem(
            code="unchecked",
            check="agent.unchecked",
            severity="unknown",
            message="has reported, but nothing was checked",
            remedy=f"Wait for its agent's next report. If none comes, {_RUN_DOCTOR}",
        )
    if is_contested(evidence.order.contested_at, now, settings.silent_after):
        yield Problem(
            code="name-conflict",
            check="agent.name",
            severity="degraded",
            message="two machines report under this name, so neither can clear anything",
            remedy="Find the second, often a cloned image, and give it its own `--node` name.",
        )
    if hold := evidence.agent.hold:
        yield Problem(
            code="liveness",
            check="gate.liveness",
            severity="degraded",
            message=hold,
            remedy="Nothing yet. If it lasts, look for a process left on the GPUs.",
            cleared_by="Its agent ends the hold once the GPUs pass a liveness test.",
            drain="liveness",
        )


def _of_block(block: Block) -> Problem:
    return Problem(
        code="retired" if block.is_retirement else "blocked",
        check="gate.operator",
        severity="blocked",
        message=str(block),
        remedy="Nothing, if it is gone for good."
        if block.is_retirement
        else f"Ask {block.by} whether the work is done.",
        cleared_by="`preflight release` lifts it. No test does.",
        drain="operator",
    )


def _silenced(problem: Problem, overrides: Overrides) -> Problem:
    if not (problem.drain and (silence := overrides.silence_of(problem.check))):
        return problem
    if problem.severity != "blocked":
        return problem.but(drain=None)
    return problem.but(drain=None, severity="degraded", silence=str(silence), wants_retest=False)
