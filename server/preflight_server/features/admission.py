"""May a job run on these nodes? Answered from one short row for each, whatever their history."""

from collections.abc import Sequence

from preflight.model import hostlist
from preflight.model.api import Decision
from preflight.model.questions.admission import Admission, AdmissionQuestion, UnknownPolicy
from preflight.model.questions.selection import Requirements
from preflight.policy.verdict import Verdict
from preflight_server.draining.overview import being_drained
from preflight_server.features.nodes import for_each_verdict
from preflight_server.features.selection import ADMISSION, replacements_for, unmet_by
from preflight_server.http.auth import TheFleet, readers_only
from preflight_server.http.examples import BLOCKED
from preflight_server.http.routing import FeatureRouter
from preflight_server.ingest.fleet import Fleet

NOTHING_MORE = Requirements()

router = FeatureRouter(ADMISSION, readers_only)


@router.question("/admission")
def admit(
    fleet: TheFleet, question: AdmissionQuestion, unknown: UnknownPolicy = "refuse"
) -> Admission:
    """May a job run on all of these nodes?"""
    names, spares = question.names(), question.spare_names()
    answer = admission_of(fleet, names, (question.unknown or unknown) == "admit", question)
    if answer.admit or not (question.replace or spares):
        return answer
    refused = [name for name, decision in answer.nodes.items() if not decision.admit]
    return answer.but(replacements=replacements_for(fleet, names, refused, spares, question))


def admission_of(
    fleet: Fleet, names: Sequence[str], admit_unknown: bool, asked: Requirements = NOTHING_MORE
) -> Admission:
    """Decides for each node whether it is fit, and meets the job's requirements."""

    def decide(verdict: Verdict) -> Decision:
        return Decision(
            state=verdict.state,
            admit=verdict.admits(admit_unknown),
            reasons=verdict.reasons,
            simulated=verdict.simulated,
        )

    decisions = for_each_verdict(fleet, names, decide)
    in_doubt = [name for name, decision in decisions.items() if decision.reasons]
    for name, unmet in unmet_by(fleet, names, asked).items():
        fit = decisions[name]
        reasons = [unmet.text, *fit.reasons] if fit.admit else [*fit.reasons, unmet.text]
        decisions[name] = fit.model_copy(update={"admit": False, "reasons": reasons})
    refused = [name for name, decision in decisions.items() if not decision.admit]
    return Admission(
        admit=not refused,
        exclude=hostlist.fold(refused),
        draining=being_drained(fleet, in_doubt),
        nodes=decisions,
    )


router.examples = {
    AdmissionQuestion: {"nodes": "n[001-064]", "unknown": "admit"},
    Admission: {"admit": False, "exclude": "n007", "draining": "", "nodes": {"n007": BLOCKED}},
}
