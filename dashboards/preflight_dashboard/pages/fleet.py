"""The Fleet page: how many nodes can take a job, which cannot, and why."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Annotated, Literal, NamedTuple
from urllib.parse import urlencode

from fastapi import Query, Response

from preflight.model import hostlist
from preflight.model.base_record import Label, Record
from preflight.model.errors import PreflightError
from preflight.model.hostlist import natural_sort_key
from preflight.model.problems import STATES, Problem, State
from preflight.model.report import Action
from preflight.model.units import format_duration
from preflight.policy.verdict import NodeVerdict
from preflight_dashboard.rendering import PageRouter, render
from preflight_dashboard.session import TheViewer
from preflight_server.features.comparisons import load_straggler_analysis
from preflight_server.features.nodes import load_switches, load_verdicts, node_names, overdue_nodes

MAX_PROBLEMS_SHOWN = 30
MAX_LABELLED_NODES = 256  # a larger map has room only for a mark for each node
SMALL_GROUP, LARGE_GROUP = 16, 128  # nodes in one group of a labelled map, and of a larger one
NO_SWITCH = "No switch known"

router = PageRouter("Health")


class FleetFilter(Record):
    """The page's query: which nodes to show, and how to group them."""

    nodes: str = ""
    state: Literal["", State] = ""
    check: Label = ""
    group: Literal["", "name"] = ""  # the default is by switch, if any switch is known

    def link(self, **changes: str) -> str:
        """Return the query string of this filter with some fields changed."""
        fields = dict(self) | changes
        return "?" + urlencode({name: value for name, value in fields.items() if value})

    def apply(self, verdicts: Mapping[str, NodeVerdict]) -> dict[str, NodeVerdict]:
        """Return the verdicts of the nodes that pass the filter."""
        names = set(hostlist.expand(self.nodes)) if self.nodes.strip() else verdicts
        return {name: v for name, v in verdicts.items() if name in names and self._matches(v)}

    def matches_check(self, check: str) -> bool:
        """Return whether a check passes the filter. `rdma` and `rdma.*` both match that area."""
        pattern = self.check.strip() or "*"
        return fnmatchcase(check, pattern) or check.startswith(f"{pattern}.")

    def _matches(self, verdict: NodeVerdict) -> bool:
        if self.state and self.state != verdict.state:
            return False
        return not self.check or any(self.matches_check(p.check) for p in verdict.unmerged)


@dataclass(frozen=True)
class ProblemGroup:
    """The nodes that one check leaves in one state. It is one row, however many they are."""

    check: str
    state: State
    problems: dict[str, Problem]  # each node's first problem with this check

    @cached_property
    def reasons(self) -> dict[str, str]:
        return {name: problem.reason for name, problem in self.problems.items()}

    @property
    def action(self) -> Action:
        return next(iter(self.problems.values())).action

    @property
    def remedy(self) -> str:
        return next(iter(self.problems.values())).remedy

    @property
    def hostlist(self) -> str:
        return hostlist.fold(self.problems)


class NodeGroup(NamedTuple):
    """One titled block of the map of nodes."""

    title: str
    nodes: list[str]


@router.page("/", "Fleet", order=10)
def fleet_page(viewer: TheViewer, query: Annotated[FleetFilter, Query()]) -> Response:
    """Show the count of each state, the open problems, and a map of the nodes."""
    fleet = viewer.fleet
    verdicts = load_verdicts(fleet, node_names(fleet))
    try:
        shown, error = query.apply(verdicts), ""
    except PreflightError as bad_hostlist:
        shown, error = verdicts, str(bad_hostlist)
    switches = load_switches(fleet)
    is_by_switch = bool(switches) and not query.group
    problems = group_problems(shown, query.matches_check if query.check else None)
    counts = Counter(verdict.state for verdict in verdicts.values())
    overdue = overdue_nodes(fleet)
    return render(
        viewer,
        "fleet.html",
        query=query,
        error=error,
        total=len(verdicts),
        unfit=sum(not verdict.admits() for verdict in verdicts.values()),
        counts={state: counts[state] for state in STATES},
        exclude=hostlist.fold(name for name, verdict in shown.items() if not verdict.admits()),
        overdue_count=len(overdue),
        overdue=hostlist.fold(overdue),
        overdue_after=format_duration(fleet.settings.overdue_after),
        alerts=load_straggler_analysis(fleet).alerts,
        problems=problems[:MAX_PROBLEMS_SHOWN],
        more_problems=len(problems[MAX_PROBLEMS_SHOWN:]),
        shown=shown,
        groups=group_by_switch(shown, switches) if is_by_switch else group_by_name(list(shown)),
        has_switches=bool(switches),
        has_labels=len(shown) <= MAX_LABELLED_NODES,
    )


def group_problems(
    verdicts: Mapping[str, NodeVerdict], only: Callable[[str], bool] | None = None
) -> list[ProblemGroup]:
    """Group the nodes' problems by check: the most severe first, then the most widespread.

    `only` picks checks, and then a check is listed even where it is another problem's symptom.
    """
    by_check = defaultdict[tuple[str, State], dict[str, Problem]](dict)
    for name, verdict in verdicts.items():
        for problem in [p for p in verdict.unmerged if only(p.check)] if only else verdict.problems:
            by_check[problem.check, problem.severity].setdefault(name, problem)
    groups = [ProblemGroup(check, state, problems) for (check, state), problems in by_check.items()]
    return sorted(groups, key=lambda g: (STATES.index(g.state), -len(g.problems), g.check))


def group_by_switch(names: Iterable[str], switches: Mapping[str, Sequence[str]]) -> list[NodeGroup]:
    """Group nodes by their leaf switch. Those with no known switch come last."""
    by_leaf = defaultdict(list)
    for name in sorted(names, key=natural_sort_key):
        by_leaf[next(iter(switches.get(name, ())), NO_SWITCH)].append(name)
    leaves = sorted(by_leaf, key=lambda leaf: (leaf == NO_SWITCH, natural_sort_key(leaf)))
    return [NodeGroup(leaf, by_leaf[leaf]) for leaf in leaves]


def group_by_name(names: Sequence[str]) -> list[NodeGroup]:
    """Group the nodes whose names differ only in their final number, in blocks of fixed size."""
    size = SMALL_GROUP if len(names) <= MAX_LABELLED_NODES else LARGE_GROUP
    by_prefix = defaultdict(list)
    for name in sorted(names, key=natural_sort_key):
        by_prefix[name.rstrip("0123456789")].append(name)
    groups, others = [], []
    for members in by_prefix.values():
        if len(members) == 1:
            others += members
        else:
            blocks = (members[start : start + size] for start in range(0, len(members), size))
            groups += [NodeGroup(hostlist.fold(block), block) for block in blocks]
    if others:
        groups.append(NodeGroup("Others" if groups else "Nodes", others))
    return groups
