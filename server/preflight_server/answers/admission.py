"""May a job run on these nodes? Answered from one short row for each, whatever their history."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from preflight import hostlist
from preflight.api import Admission, Decision
from preflight.policy.verdict import Verdict
from preflight.questions.selection import Requirements
from preflight_server.answers.requirements import unmet_by
from preflight_server.draining.overview import being_drained
from preflight_server.fleet import Fleet
from preflight_server.store import services, uptime

T = TypeVar("T")

NOTHING_MORE = Requirements()


def admission_of(
    fleet: Fleet, names: Sequence[str], admit_unknown: bool, asked: Requirements = NOTHING_MORE
) -> Admission:
    def decide(verdict: Verdict) -> Decision:
        return Decision(
            state=verdict.state,
            admit=verdict.admits(admit_unknown),
            reasons=verdict.reasons,
            simulated=verdict.simulated,
        )

    decisions = _for_each(fleet, names, decide)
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


def verdicts_of(fleet: Fleet, names: Sequence[str]) -> dict[str, Verdict]:
    return _for_each(fleet, names, lambda verdict: verdict)


def _for_each(fleet: Fleet, names: Sequence[str], conclude: Callable[[Verdict], T]) -> dict[str, T]:
    silent_after = fleet.settings.silent_after
    with fleet.database.read() as connection:
        now = uptime.seconds_up(connection, fleet.clock())
        groups = services.verdicts(connection, names, since := now - silent_after)
    found = dict.fromkeys(names, conclude(Verdict().at(now, None, silent_after)))
    for verdict, heard_at, theirs in groups:
        current = verdict.at(now, now if heard_at == since else heard_at, silent_after)
        found |= dict.fromkeys(theirs, conclude(current))
    return found
