"""Can the cluster take a job, which nodes cannot, and why?"""

from collections import Counter
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Literal
from urllib.parse import urlencode

from fastapi import Query, Response

from preflight.model import hostlist
from preflight.model.errors import PreflightError
from preflight.model.problems import STATES, State
from preflight.model.report import Label, Record
from preflight.policy.verdict import Verdict
from preflight_dashboard import node_map
from preflight_dashboard.causes import fold_by_cause
from preflight_dashboard.navigation import Entry
from preflight_dashboard.rendering import page_router, render
from preflight_dashboard.session import TheViewer
from preflight_server.features.comparisons import judgement_of
from preflight_server.features.nodes import node_names, switches_above, verdicts_of

SHOWN_PROBLEMS = 30

NAVIGATION = Entry(10, "Fleet", "Fleet", path="")
router = page_router()


class Filter(Record):
    nodes: str = ""
    state: Literal["", State] = ""
    check: Label = ""
    group: Literal["", "name"] = ""  # by switch, where any is known

    def link(self, **changes: str) -> str:
        return "?" + urlencode(
            {key: value for key, value in (dict(self) | changes).items() if value}
        )

    def apply(self, verdicts: Mapping[str, Verdict]) -> dict[str, Verdict]:
        named = set(hostlist.expand(self.nodes)) if self.nodes.strip() else verdicts
        return {
            name: verdict
            for name, verdict in verdicts.items()
            if name in named
            and self.state in ("", verdict.state)
            and (not self.check or any(self.wants(each.check) for each in verdict.problems))
        }

    def wants(self, cause: str) -> bool:
        """`rdma` and `rdma.*` both mean the whole area."""
        pattern = self.check.strip() or "*"
        return fnmatchcase(cause, pattern) or cause.startswith(f"{pattern}.")


@router.get("/")
def fleet_page(viewer: TheViewer, wanted: Annotated[Filter, Query()]) -> Response:
    fleet = viewer.fleet
    everyone = verdicts_of(fleet, node_names(fleet))
    try:
        shown, mistake = wanted.apply(everyone), ""
    except PreflightError as error:
        shown, mistake = everyone, str(error)
    above = switches_above(fleet)
    is_by_switch = bool(above) and not wanted.group
    problems = [each for each in fold_by_cause(shown) if wanted.wants(each.cause)]
    counts = Counter(verdict.state for verdict in everyone.values())
    return render(
        viewer,
        "fleet.html",
        wanted=wanted,
        mistake=mistake,
        total=len(everyone),
        unfit=sum(not verdict.admits() for verdict in everyone.values()),
        counts={state: counts[state] for state in STATES},
        exclude=hostlist.fold(name for name, each in shown.items() if not each.admits()),
        alerts=judgement_of(fleet).alerts,
        problems=problems[:SHOWN_PROBLEMS],
        more_problems=len(problems[SHOWN_PROBLEMS:]),
        shown=shown,
        groups=node_map.by_switch(shown, above) if is_by_switch else node_map.by_name(list(shown)),
        knows_switches=bool(above),
        has_names=len(shown) <= node_map.NAMED_UP_TO,
    )
