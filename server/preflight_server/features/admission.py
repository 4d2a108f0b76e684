"""Admission: whether a job may run on a set of nodes.

The answer is read from one short row for each node, so a long history does not slow it down.
"""

from collections import defaultdict
from collections.abc import Sequence

from preflight.model import hostlist
from preflight.model.api import AdmissionDecision
from preflight.model.questions.admission import Admission, AdmissionQuestion, UnknownPolicy
from preflight.model.questions.forecast import SetHealth
from preflight.model.questions.selection import Requirements, group_nodes
from preflight.policy.verdict import NodeVerdict
from preflight_server.draining.overview import nodes_being_drained
from preflight_server.features.nodes import map_verdicts, resolve_names
from preflight_server.features.selection import ADMISSION, select_replacements, unmet_requirements
from preflight_server.http.auth import FleetDep, readers_only
from preflight_server.http.openapi import BLOCKED
from preflight_server.http.routing import FeatureRouter
from preflight_server.ingest.server_context import Fleet
from preflight_server.store import fabric, nodes

NO_REQUIREMENTS = Requirements()

router = FeatureRouter(ADMISSION, readers_only)


@router.question("/admission")
def admit(
    fleet: FleetDep, question: AdmissionQuestion, unknown: UnknownPolicy = "refuse"
) -> Admission:
    """Decide whether a job may run on all of these nodes, and offer replacements if asked."""
    names = question.names()  # as the scheduler has them; matching would slow every prolog
    spares = None if question.spares is None else resolve_names(fleet, question.spares, "spares")
    answer = decide_admission(fleet, names, (question.unknown or unknown) == "admit", question)
    if answer.admit or not (question.replace or spares):
        return answer
    refused = [name for name, decision in answer.nodes.items() if not decision.admit]
    replacements = select_replacements(fleet, names, refused, spares, question)
    return answer.with_changes(replacements=replacements)


def decide_admission(
    fleet: Fleet,
    names: Sequence[str],
    admit_unknown: bool,
    requirements: Requirements = NO_REQUIREMENTS,
) -> Admission:
    """Decide for each node whether it is fit and meets the job's requirements."""

    def decide(verdict: NodeVerdict) -> AdmissionDecision:
        return AdmissionDecision(
            state=verdict.state,
            admit=verdict.admits(admit_unknown),
            reasons=verdict.reasons,
            simulated=verdict.simulated,
        )

    decisions = map_verdicts(fleet, names, decide)
    with_problems = [name for name, decision in decisions.items() if decision.reasons]
    for name, unmet in unmet_requirements(fleet, names, requirements).items():
        decision = decisions[name]
        # The first reason is the one that refuses the node.
        reasons = list(decision.reasons)
        reasons.insert(0 if decision.admit else len(reasons), unmet.message)
        decisions[name] = decision.model_copy(update={"admit": False, "reasons": reasons})
    refused = [name for name, decision in decisions.items() if not decision.admit]
    with fleet.database.read() as connection:
        alerts = fabric.load_alerts(connection, fleet.clock())
        draining = nodes_being_drained(fleet, connection, with_problems)
        # `sbatch --exclude` refuses a whole list for one name that Slurm does not have.
        may_be_misspelt = refused and fleet.settings.slurm
        absent = nodes.find_not_in_scheduler(connection, refused) if may_be_misspelt else ()
    return Admission(
        admit=not refused,
        exclude=hostlist.fold(name for name in refused if name not in absent),
        draining=draining,
        nodes=decisions,
        alerts=[alert for alert in alerts if not decisions.keys().isdisjoint(alert.names)],
        scheduler=fleet.settings.scheduler,
    )


def summarize_health(admission: Admission) -> SetHealth:
    """Return the refused nodes with their main reasons, and each warning on the others."""
    refused, degraded = defaultdict(list), defaultdict(list)
    for name, decision in admission.nodes.items():
        if not decision.admit:
            # A node that is out of service keeps its state, and that reason comes last.
            is_fit = decision.state in ("healthy", "degraded")
            refused[decision.reasons[-1 if is_fit else 0]].append(name)
        for reason in decision.reasons if decision.admit else ():
            degraded[reason].append(name)
    # A warning that few nodes have says more than one that all have.
    rarest_first = sorted(group_nodes(degraded), key=lambda group: group.count)
    return SetHealth(
        exclude=admission.exclude,
        refused=group_nodes(refused),
        degraded=rarest_first,
        alerts=admission.alerts,
    )


router.examples = {
    AdmissionQuestion: {"nodes": "n[001-064]", "unknown": "admit"},
    Admission: {"admit": False, "exclude": "n007", "draining": "", "nodes": {"n007": BLOCKED}},
}
