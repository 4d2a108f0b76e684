"""The Fleet page: how many nodes can take a job, which cannot, and why."""

import fnmatch
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Literal, NamedTuple

from fastapi import Query, Response

from preflight.model import hostlist
from preflight.model.base_record import Label, Record
from preflight.model.hostlist import natural_sort_key, short_names
from preflight.model.problems import STATES, Problem, State
from preflight.model.questions.common import QuestionError
from preflight.policy.drain_state import REASON_PREFIX
from preflight.policy.enforcement import METRICS, STATUS_CHECKS, known_checks
from preflight.policy.verdict import NodeVerdict
from preflight_dashboard.rendering import PageRouter, query_string, render
from preflight_dashboard.session import TheViewer
from preflight_server.features.comparisons import load_straggler_analysis
from preflight_server.features.nodes import (
    load_switches,
    load_verdicts,
    node_names,
    overdue_nodes,
    resolve_names,
)
from preflight_server.http.auth import FleetDep

MAX_PROBLEMS_SHOWN = 30
MAX_LISTED_NODES = 20_000
MAX_LABELLED_NODES = 256  # a larger map has room only for a mark for each node
SMALL_GROUP, LARGE_GROUP = 16, 128  # nodes in one group of a labelled map, and of a larger one
FIT_STATES = "healthy", "degraded"
NO_SWITCH = "No switch known"

router = PageRouter("Health")


class FleetFilter(Record):
    """The page's query: which nodes to show, and how to group them."""

    nodes: str = ""
    state: Literal["", State] = ""
    check: Label = ""
    overdue: Literal["", "yes"] = ""  # for a benchmark
    group: Literal["", "name"] = ""  # the default is by switch, if any switch is known

    @property
    def is_set(self) -> bool:
        return bool(self.nodes.strip() or self.state or self.check or self.overdue)

    @cached_property
    def patterns(self) -> list[str]:
        """The words of `check`, as they may be pasted. `rdma` stands for `rdma.*` too."""
        words = re.findall(r"[\w.*-]+", self.check.replace(REASON_PREFIX, ""))
        return [*words, *(f"{word}.*" for word in words)]

    def link(self, **changes: str) -> str:
        """Return the query string of this filter with some fields changed."""
        return query_string(self.model_dump() | changes)

    def names_a_check(self) -> bool:
        """Return whether `check` could match anything, so that a typo is not taken for health."""
        ids = *known_checks(), *METRICS, *STATUS_CHECKS
        is_script = any(pattern.startswith("site.") for pattern in self.patterns)
        return is_script or any(fnmatch.filter(ids, pattern) for pattern in self.patterns)

    def problems_of(self, verdict: NodeVerdict) -> Sequence[Problem]:
        """Return a node's problems, or those of `check`, even where one is another's symptom."""
        if not self.patterns:
            return verdict.problems
        return [p for p in verdict.unmerged if any(map(p.matches, self.patterns))]


class ProblemGroup(NamedTuple):
    """The nodes that have one cause, state and remedy. It is one row, however many they are."""

    first: Problem  # the first node's
    nodes: list[str]
    is_alike: bool  # every node saw the same as the first


class NodeGroup(NamedTuple):
    """One titled block of the map of nodes."""

    title: str
    nodes: list[str]


@router.page("/", "Fleet", order=10)
def fleet_page(viewer: TheViewer, query: Annotated[FleetFilter, Query()]) -> Response:
    """Show the count of each state, the open problems, and a map of the nodes."""
    fleet, on_record, error = viewer.fleet, node_names(viewer.fleet), ""
    try:
        names = _listed_nodes(fleet, query.nodes) if query.nodes.strip() else on_record
    except QuestionError as bad_list:
        names, error = [], str(bad_list)
    listed = load_verdicts(fleet, names)
    benchmarked = set(on_record).difference(overdue_nodes(fleet))
    matching = {
        name: verdict
        for name, verdict in listed.items()
        if (not query.check or query.problems_of(verdict))
        and not (query.overdue and name in benchmarked)
    }
    if query.check and not (matching or error or query.names_a_check()):
        error = f"check: no check or metric matches '{query.check}'"
    counts = Counter(verdict.state for verdict in matching.values())
    shown = {name: v for name, v in matching.items() if query.state in ("", v.state)}
    # However the view is narrowed, a job must keep off every unfit node of the list.
    unfit = {name for name, verdict in listed.items() if not verdict.admits()}
    problems = group_problems({name: query.problems_of(v) for name, v in shown.items()})
    switches, alerts = load_switches(fleet), load_straggler_analysis(fleet).alerts
    is_by_switch = bool(switches) and not query.group
    return render(
        viewer,
        "fleet.html",
        422 if error else 200,
        query=query,
        error=error,
        is_empty=not (on_record or listed or error),
        listed_count=len(listed),
        shown=shown,
        fit_count=len(shown.keys() - unfit),
        counts={state: counts[state] for state in STATES},
        unfit=unfit,
        out_of_service={n for n in unfit & shown.keys() if shown[n].state in FIT_STATES},
        overdue=shown.keys() - benchmarked,
        overdue_after=fleet.settings.overdue_after,
        alerts=[a for a in alerts if not (query.nodes and listed.keys().isdisjoint(a.names))],
        problems=problems[:MAX_PROBLEMS_SHOWN],
        more_problems=len(problems[MAX_PROBLEMS_SHOWN:]),
        groups=group_by_switch(shown, switches) if is_by_switch else group_by_name(list(shown)),
        has_switches=bool(switches),
        labels=short_names(shown) if len(shown) <= MAX_LABELLED_NODES else None,
    )


def _listed_nodes(fleet: FleetDep, typed: str) -> list[str]:
    names = resolve_names(fleet, typed, "nodes")
    if len(names) > MAX_LISTED_NODES:
        raise QuestionError(f"nodes: list at most {MAX_LISTED_NODES:,}, or leave it empty for all")
    return names


def group_problems(problems: Mapping[str, Iterable[Problem]]) -> list[ProblemGroup]:
    """Group the nodes' problems: the most severe first, then the most widespread."""
    alike = defaultdict[object, dict[str, list[Problem]]](dict)
    for name, of_node in problems.items():
        for problem in of_node:
            key = problem.cause, problem.severity, problem.action, problem.remedy
            alike[key].setdefault(name, []).append(problem)
    groups = []
    for by_node in alike.values():
        nodes = sorted(by_node, key=natural_sort_key)
        seen = {problem.reason for of_node in by_node.values() for problem in of_node}
        groups.append(ProblemGroup(by_node[nodes[0]][0], nodes, len(seen) == 1))
    return sorted(
        groups, key=lambda g: (STATES.index(g.first.severity), -len(g.nodes), g.first.cause)
    )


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
