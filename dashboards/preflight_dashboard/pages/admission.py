"""The Admission page: whether a job may run on a set of nodes, and why not."""

from collections import defaultdict

from preflight.model import hostlist
from preflight.model.questions.admission import AdmissionQuestion
from preflight_dashboard.forms import MAX_AGE_IN_HOURS, QuestionPage
from preflight_dashboard.pages import NavigationEntry
from preflight_dashboard.pages.fleet import group_problems
from preflight_server.features.admission import admit
from preflight_server.features.nodes import load_verdicts
from preflight_server.features.selection import unmet_requirements
from preflight_server.http.auth import FleetDep

MAX_PROBLEMS_SHOWN = 100


def _explain_admission(fleet: FleetDep, question: AdmissionQuestion) -> dict[str, object]:
    """Return the admission decision, with the nodes' problems grouped by check."""
    admission = admit(fleet, question.with_changes(unknown="refuse", replace=True))
    names, replacements = list(admission.nodes), admission.replacements
    fit = [name for name, decision in admission.nodes.items() if decision.admit]
    unmet_by_reason = defaultdict[str, dict[str, str]](dict)
    for name, unmet in unmet_requirements(fleet, names, question).items():
        unmet_by_reason[unmet.reason][name] = unmet.message
    return {
        "node_count": len(names),
        "refused": len(names) - len(fit),
        "exclude": admission.exclude,
        "fit": hostlist.fold(fit),
        "problems": group_problems(load_verdicts(fleet, names))[:MAX_PROBLEMS_SHOWN],
        "unmet": [(messages, hostlist.fold(messages)) for messages in unmet_by_reason.values()],
        "replacements": replacements,
        "with_replacements": replacements and hostlist.fold([*fit, *replacements.nodes]),
    }


NAVIGATION = NavigationEntry(40, "Jobs", "Admission", path="admission")
router = QuestionPage(
    "admission",
    "admission.html",
    AdmissionQuestion,
    _explain_admission,
    {"max_hours": MAX_AGE_IN_HOURS},
).router()
