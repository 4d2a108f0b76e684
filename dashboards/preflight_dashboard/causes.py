"""Open problems, folded by cause: one line for a fault, however many nodes have it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from preflight.model import hostlist
from preflight.model.problems import STATES, Problem, State
from preflight.policy.verdict import Verdict


@dataclass(frozen=True)
class SharedProblem:
    cause: str
    state: State  # that it leaves its nodes in
    problems: dict[str, Problem]  # by node, the first that it has

    @cached_property
    def said(self) -> dict[str, str]:
        return {name: problem.reason for name, problem in self.problems.items()}

    @property
    def remedy(self) -> str:
        return next(iter(self.problems.values())).remedy

    @property
    def hostlist(self) -> str:
        return hostlist.fold(self.problems)


def fold_by_cause(verdicts: Mapping[str, Verdict]) -> list[SharedProblem]:
    """Group the problems by check: the gravest first, and then the most widespread."""
    found = defaultdict[tuple[str, State], dict[str, Problem]](dict)
    for name, verdict in verdicts.items():
        for problem in verdict.problems:
            found[problem.check, problem.severity].setdefault(name, problem)
    shared = [SharedProblem(check, state, theirs) for (check, state), theirs in found.items()]
    return sorted(shared, key=lambda p: (STATES.index(p.state), -len(p.problems), p.cause))
