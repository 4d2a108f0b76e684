"""The Admission page says whether a job may run on some nodes, and the Pick page chooses some."""

from collections import defaultdict

from preflight.model.problems import STATES
from preflight.model.questions.admission import Admission, AdmissionQuestion
from preflight.model.questions.selection import SelectionQuestion
from preflight_dashboard.forms import ConvertedInput, add_question_page
from preflight_dashboard.rendering import PageRouter, Tab
from preflight_server.features.admission import admit
from preflight_server.features.nodes import match_known_nodes
from preflight_server.features.selection import select_nodes
from preflight_server.http.auth import FleetDep

MAX_AGE_INPUT = {
    "max_hours": ConvertedInput(
        "max_age", lambda hours: 3600 * float(hours), "enter a number above 0, such as 24"
    )
}

router = PageRouter("Jobs")


def _explain_admission(fleet: FleetDep, question: AdmissionQuestion) -> dict[str, object]:
    """Return the decision on the nodes that the typed names match, as `preflight admit` does."""
    matched = match_known_nodes(fleet, question.names(), "nodes")
    names = matched.names
    admission = admit(fleet, question.with_changes(nodes=names, unknown="refuse", replace=True))
    return {
        "admission": admission,
        "guesses": {typed: guess for typed, guess in matched.unknown.items() if guess},
        "groups": _group_by_reasons(admission),
    }


def _group_by_reasons(admission: Admission) -> list[list[str]]:
    """Group the nodes that have any reason: the refused first, and then the worst state."""
    rows = defaultdict[tuple[object, ...], list[str]](list)
    for name, each in admission.nodes.items():
        if each.reasons:
            rows[each.admit, STATES.index(each.state), tuple(each.reasons)].append(name)
    return [names for _, names in sorted(rows.items())]


add_question_page(
    router, Tab(80, "Admission", "admission"), AdmissionQuestion, _explain_admission, MAX_AGE_INPUT
)
add_question_page(router, Tab(90, "Pick", "pick"), SelectionQuestion, select_nodes, MAX_AGE_INPUT)
