"""Says what an operator's action did to a node, from its problems before and after."""

from collections.abc import Sequence
from typing import NamedTuple

from preflight.model.operator_overrides import Silence
from preflight.model.problems import Problem
from preflight.policy.problem_merging import merge_by_part
from preflight.policy.problems import Assessment

MAX_NAMED = 4


class Outcome(NamedTuple):
    """What an action did. The message names no node, so that a command can fold equal ones."""

    message: str
    has_effect: bool = True


def of_release(after: Assessment, force: bool) -> Outcome:
    """Describe a release, which may have to wait for a test."""
    if after.faults and force:
        return Outcome(f"released, but {_causes(after.faults)} still fails, and blocks it")
    if after.faults:
        return Outcome(f"the release is recorded, and waits for {_causes(after.faults)} to clear")
    return Outcome("released by force, untested" if force else "released")


def of_rebaseline(before: Assessment, after: Assessment) -> Outcome:
    """Describe a rebaseline, which ends no block against peers or a floor."""
    is_unmeasured = before.benchmarked_at is None and before.problems == after.problems
    clauses = ["it has no baseline to reset" if is_unmeasured else "its baselines are reset"]
    if slow := [problem for problem in after.faults if problem.metric]:
        clauses.append(f"{_causes(slow)} is still slow against its peers or a floor")
    if any(problem.code == "missing" for problem in after.problems):
        clauses.append("its missing parts are accepted only by force")
    return Outcome("; ".join(clauses), not is_unmeasured)


def of_retest(node: Assessment) -> Outcome:
    """Describe the request for a benchmark, which only a live agent can run."""
    if node.is_silent:
        return Outcome("a retest is recorded, but cannot run until its agent reports", False)
    if not node.can_benchmark:
        return Outcome("a retest is recorded, but its agent runs no benchmarks", False)
    return Outcome("it will be benchmarked when it is next idle")


def of_silence(
    silence: Silence, before: Assessment, after: Assessment, is_drained: bool
) -> Outcome:
    """Describe a silence, and what still keeps jobs off the node."""
    failures = (p for p in before.problems if p.silence or p.drain not in (None, "operator"))
    has_effect = any(problem.matches(silence.check) for problem in failures)
    clauses = [f"{silence.check} is {silence}"]
    if not has_effect:
        clauses.append("that changes nothing for now, since no such failure blocks it")
    if after.faults:
        clauses.append(f"it is still blocked by {_causes(after.faults)}")
    if any(problem.drain == "operator" for problem in after.problems):
        clauses.append("only a release lifts an operator's block")
    elif is_drained and has_effect and not after.faults:
        clauses.append("a release ends its drain")
    return Outcome("; ".join(clauses), has_effect)


def of_lift(lifted: Sequence[str], active: Sequence[Silence]) -> Outcome:
    """Describe the end of some of a node's silences."""
    if lifted:
        return Outcome(f"the silence of {', '.join(lifted)} is lifted")
    others = ", ".join(silence.check for silence in active) or "none"
    return Outcome(f"it has no such silence to lift; it has {others}", False)


def _causes(problems: Sequence[Problem]) -> str:
    causes = list(dict.fromkeys(problem.cause for problem in merge_by_part(problems)))
    more = f" and {len(causes) - MAX_NAMED} more" if causes[MAX_NAMED:] else ""
    return ", ".join(causes[:MAX_NAMED]) + more
