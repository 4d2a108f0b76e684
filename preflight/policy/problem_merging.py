"""Merges the problems of one broken part into one, for people to read.

The rules that drain, silence and repair go by check, so they read the problems unmerged.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from preflight.model.hardware import endpoint_names
from preflight.model.problems import DRAIN_KINDS, Problem, Symptom, main_problem
from preflight.model.report import WHOLE_NODE, Action

# The other actions that each one makes unnecessary. No restart reseats a card, and no new card
# corrects a setting.
_ALSO_DOES: dict[Action, tuple[Action, ...]] = {
    "replace": ("power-cycle", "reboot", "reset", "inspect", "restart-job"),
    "power-cycle": ("reboot", "reset", "restart-job"),
    "reboot": ("reset", "restart-job"),
    "reset": ("restart-job",),
}


def merge_by_part(problems: Sequence[Problem]) -> Iterator[Problem]:
    """Yield one problem for each broken part, and another if it needs a second action.

    What is silenced stays apart from what is not.
    """
    groups = defaultdict[object, list[Problem]](list)
    for number, problem in enumerate(problems):
        groups[problem.part or number, problem.silence].append(problem)
    for group in groups.values():
        if len(group) == 1:
            yield group[0]
            continue
        is_lost = any(p.part and (p.part.is_missing or _is_about_neighbour(p)) for p in group)
        # Of equal symptoms the first is shown, and a NIC's name says more than its address.
        group.sort(
            key=lambda p: (_is_about_neighbour(p), not (p.part and p.part.name == p.component))
        )
        while main := main_problem(group):
            yield _merge(main, [p for p in group if _is_covered(p, main, is_lost)])
            group = [p for p in group if not _is_covered(p, main, is_lost)]


def _is_about_neighbour(problem: Problem) -> bool:
    """Return whether the finding is about a neighbour of the part at fault."""
    if (part := problem.part) is None or problem.component == WHOLE_NODE:
        return False
    names = {part.name, part.pci, part.peer and part.peer.pci}
    return all(map(names.isdisjoint, endpoint_names(problem.component)))


def _is_covered(problem: Problem, main: Problem, is_lost: bool) -> bool:
    """Return whether the main problem's action leaves nothing to do for this one.

    Every check of a lost part fails, and its advice means nothing until the part is back.
    """
    if problem.code == "unreadable" or (is_lost and problem.action != "replace"):
        return True
    return problem.action in (main.action, "none", *_ALSO_DOES.get(main.action, ()))


def _merge(main: Problem, problems: Sequence[Problem]) -> Problem:
    if len(problems) == 1:
        return main
    worst = [problem for problem in problems if problem.severity == main.severity]
    first = worst[0] if _is_about_neighbour(main) else main
    symptoms = (first, *(problem for problem in problems if problem is not first))
    drains = {problem.drain for problem in problems}
    return first.with_changes(
        action=main.action,
        remedy=main.remedy,
        cleared_by=_cleared_by(first, worst),
        drain=next((kind for kind in DRAIN_KINDS if kind in drains), None),
        wants_retest=any(problem.wants_retest for problem in problems),
        symptoms=tuple(Symptom(**dict(symptom)) for symptom in symptoms),
    )


def _cleared_by(first: Problem, problems: Sequence[Problem]) -> str:
    """Say what clears the symptom that is hardest to clear, and name the others."""

    def difficulty(problem: Problem) -> tuple[bool, ...]:
        is_latched = problem.code == "event"
        has_recurred = is_latched and not problem.wants_retest
        needs_test = bool(problem.cleared_by) and not problem.may_be_brief
        return has_recurred, is_latched, needs_test, problem is first

    hardest = max(problems, key=difficulty)
    others = dict.fromkeys(p.check for p in problems if p.cleared_by != hardest.cleared_by)
    if not others:
        return hardest.cleared_by
    return f"{hardest.cleared_by} It also needs {', '.join(others)} to pass."
