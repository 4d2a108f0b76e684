"""May a job run on these nodes?"""

from collections import defaultdict

from preflight.model import hostlist
from preflight.model.questions.admission import AdmissionQuestion
from preflight_dashboard.causes import fold_by_cause
from preflight_dashboard.forms import MAX_HOURS, QuestionPage
from preflight_dashboard.navigation import Entry
from preflight_server.features.admission import admit
from preflight_server.features.nodes import verdicts_of
from preflight_server.features.selection import unmet_by
from preflight_server.ingest.fleet import Fleet

SHOWN_PROBLEMS = 100


def _explained(fleet: Fleet, question: AdmissionQuestion) -> dict[str, object]:
    """Returns the admission decision, with the nodes' problems grouped by cause."""
    admission = admit(fleet, question.but(unknown="refuse", replace=True))
    names, offer = list(admission.nodes), admission.replacements
    fit = [name for name, decision in admission.nodes.items() if decision.admit]
    short_of = defaultdict[str, dict[str, str]](dict)
    for name, unmet in unmet_by(fleet, names, question).items():
        short_of[unmet.why][name] = unmet.text
    return {
        "asked": len(names),
        "refused": len(names) - len(fit),
        "exclude": admission.exclude,
        "fit": hostlist.fold(fit),
        "problems": fold_by_cause(verdicts_of(fleet, names))[:SHOWN_PROBLEMS],
        "unmet": [(texts, hostlist.fold(texts)) for texts in short_of.values()],
        "offer": offer,
        "mended": offer and hostlist.fold([*fit, *offer.nodes]),
    }


NAVIGATION = Entry(40, "Jobs", "Admission", path="admission")
router = QuestionPage(
    "admission", "admission.html", AdmissionQuestion, _explained, {"max_hours": MAX_HOURS}
).router()
