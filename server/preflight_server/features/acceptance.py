"""Can I sign for this delivery? Reads its evidence in short steps, so that admission goes first."""

import re
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median
from weakref import WeakKeyDictionary

from preflight.analysis.acceptance.coverage import FabricCoverage
from preflight.analysis.acceptance.speeds import RERUN, Measured, Trial
from preflight.analysis.acceptance.verdict import Delivered, Delivery, judge_delivery
from preflight.analysis.stragglers.cohorts import Run
from preflight.analysis.stragglers.columns import Member
from preflight.model.problems import Problem
from preflight.model.questions.acceptance import (
    Acceptance,
    AcceptanceFault,
    AcceptanceQuestion,
    AcceptanceRemark,
    RemarkKind,
)
from preflight.model.units import moment
from preflight.policy.evidence import Evidence
from preflight_server.http.auth import TheFleet, readers_only
from preflight_server.http.examples import BASIS, SEEN, TIME
from preflight_server.http.routing import FeatureRouter, Tag
from preflight_server.ingest.fleet import Fleet
from preflight_server.store import fabric as fabric_alerts
from preflight_server.store import fabric as fabric_runs
from preflight_server.store import faults, node_status, nodes, uptime
from preflight_server.store.cohorts import queries
from preflight_server.store.cohorts.cache import dates_of
from preflight_server.store.database import holding

NODES_AT_ONCE = 50
REST_NODES = 256  # the latest to run; more would not move their median
FABRIC_RUNS = 2000
LONGEST_WAIT_SECONDS = 30
KEPT_SECONDS, KEPT_ANSWERS = 60, 4

_turn = threading.Lock()  # several at once would only take more of the interpreter from admission
_kept: WeakKeyDictionary[Fleet, dict[object, Acceptance]] = WeakKeyDictionary()

router = FeatureRouter(Tag(70, "Acceptance", "Whether to sign for a delivery."), readers_only)


@router.question("/acceptance")
def acceptance_of(fleet: TheFleet, question: AcceptanceQuestion) -> Acceptance:
    """Can I sign for this delivery? What was not tested is never passed."""
    return _answer(fleet, question, may_reuse=False)


def recent_acceptance_of(fleet: Fleet, question: AcceptanceQuestion) -> Acceptance:
    """Returns an answer that may be a minute old, for a page that asks every few seconds."""
    return _answer(fleet, question, may_reuse=True)


def _answer(fleet: Fleet, question: AcceptanceQuestion, may_reuse: bool) -> Acceptance:
    names, max_age = question.names(), question.max_age
    key = tuple(names), max_age

    def reusable() -> Acceptance | None:
        last = _kept.get(fleet, {}).get(key) if may_reuse else None
        return last if last and 0 <= fleet.clock() - last.time.timestamp() < KEPT_SECONDS else None

    if answer := reusable():
        return answer
    with holding(_turn, "the server is busy with other acceptance reports", LONGEST_WAIT_SECONDS):
        answer = reusable() or judge_delivery(
            _read(fleet, names, max_age), fleet.settings.min_loss_pct, fleet.priority.give_way
        )
        if may_reuse:
            others = [each for each in _kept.get(fleet, {}).items() if each[0] != key]
            _kept[fleet] = dict([*others, (key, answer)][-KEPT_ANSWERS:])
        return answer


def _read(fleet: Fleet, names: Sequence[str], max_age: float) -> Delivery:
    time, delivered = fleet.clock(), dict[str, Delivered]()
    ours, recorded = defaultdict[str, dict[str, Measured]](dict), defaultdict(list)
    # One transaction, so that a figure and the judgement of it are of the same moment.
    with fleet.database.read() as connection:
        now = uptime.seconds_up(connection, time)
        for fault in reversed(faults.of_nodes(connection, names, time - faults.KEPT_SECONDS)):
            recorded[fault.node].append(_fault(fault))
        for start in range(0, len(names), NODES_AT_ONCE):
            fleet.priority.give_way()
            some = names[start : start + NODES_AT_ONCE]
            records = node_status.load(connection, some)
            for name, stored in nodes.load(connection, some).items():
                verdict = records[name].verdict(stored.evidence.heard_at, now, time, fleet.settings)
                delivered[name] = _delivered(stored, verdict.problems, recorded[name])
            fleet.priority.give_way()
            filed = queries.members_among(connection, some)
            dates = dates_of(connection, {_ran_at(member) for _, member, _ in filed}, time)
            for cohort_id, member, is_judged in filed:
                speeds, at_best = _by_part(member, "speed"), _by_part(member, "at_best")
                at = dates[_ran_at(member)]
                ours[cohort_id][member.node] = Measured(at, speeds, at_best, is_judged)
        judged, trials = {each.cohort.id: each for each in queries.of_fleet(connection)}, []
        for cohort in queries.cohorts_among(connection, ours):
            fleet.priority.give_way()
            others = queries.latest_outside(connection, cohort.id, names, REST_NODES)
            rest = [median(_by_part(member, "speed").values()) for member in others]
            trial = Trial(cohort, None, ours[cohort.id], rest)
            if it := judged.get(cohort.id):
                trial = replace(
                    trial, comparison=it.comparison, stragglers=it.stragglers, alerts=it.alerts
                )
            trials.append(trial)
        fabric = FabricCoverage(names)
        for outcome in fabric_runs.outcomes_since(connection, time - max_age, FABRIC_RUNS):
            fleet.priority.give_way()
            fabric.add(*outcome)
        alerts = [each.alert for each in fabric_alerts.load(connection, time)]
    trials.sort(key=lambda trial: (trial.cohort.metric, trial.cohort.description))
    return Delivery(delivered, trials, fabric, alerts, time, max_age)


def _ran_at(member: Member) -> float:
    return min(_by_part(member, "at").values())


def _by_part(member: Member, field: str) -> dict[str, float]:
    column = member.numbers[:, Run._fields.index(field)].tolist()
    return dict(zip(member.components, column, strict=True))


def _fault(fault: faults.Fault) -> AcceptanceFault:
    began, ended = moment(fault.began_at), moment(fault.ended_at) if fault.ended_at else None
    return AcceptanceFault(check=fault.check, component=fault.component, began=began, ended=ended)


def _delivered(
    stored: nodes.StoredNode, problems: Sequence[Problem], recorded: Sequence[AcceptanceFault]
) -> Delivered:
    evidence = stored.evidence
    passed = {check for each in evidence.sightings for check in each.passed}
    passed -= {finding.check for finding in evidence.findings}
    return Delivered(
        inventory=evidence.inventory,
        last_report_at=stored.last_report_at,
        simulated=evidence.has_simulated_part,
        checks_passed=sum(not check.startswith("bench.") for check in passed),
        remarks=list(_remarks(evidence, problems)),
        faults=recorded,
    )


def _remarks(evidence: Evidence, problems: Sequence[Problem]) -> Iterator[AcceptanceRemark]:
    for problem in problems:
        # A floor is judged more strictly elsewhere, and a drain says nothing of the hardware.
        if problem.code in ("under-floor", "drained", "out-of-service"):
            continue
        kind = _kind(problem)
        is_once = problem.code in ("slow", "checksum") and kind == "untested"
        yield AcceptanceRemark(
            kind=kind,
            check="block" if kind == "operator" else re.sub(r"^agent\..*", "agent", problem.check),
            component=problem.component,
            message=problem.message + (f" ({problem.silence})" if problem.silence else ""),
            remedy=RERUN if is_once else "" if kind == "operator" else problem.remedy,
        )
    for each in evidence.overrides.silences:
        said = f"{each}: {each.reason}" if each.reason else str(each)
        yield AcceptanceRemark(kind="operator", check=each.check, message=said)
    if evidence.overrides.is_retired:
        said, remedy = "it is retired, and so not watched", "`preflight release LIST`"
        yield AcceptanceRemark(kind="untested", check="agent", message=said, remedy=remedy)


def _kind(problem: Problem) -> RemarkKind:
    if problem.drain == "operator":
        return "operator"
    if problem.severity == "blocked" or problem.silence:
        return "failed"
    is_advice = problem.code in ("warning", "flapping", "slow") and not problem.wants_retest
    return "warning" if is_advice else "untested"


router.examples = {
    AcceptanceQuestion: {"nodes": "n[001-064]", "max_age": 604800},
    Acceptance: {
        "verdict": "failed",
        "time": TIME,
        "version": "0.1.0",
        "hostlist": "n007",
        "max_age": 604800,
        "benchmarks": [],
        "nodes": [
            {
                "name": "n007",
                "verdict": "failed",
                "simulated": False,
                "last_report": TIME,
                "inventory": None,
                "checks_passed": 61,
                "rails_passed": [],
                "runs": [],
                "remarks": [
                    {
                        "kind": "failed",
                        "check": "rdma.link",
                        "component": "ionic_3",
                        "message": SEEN,
                    }
                ],
                "faults": [],
            }
        ],
        "drift": [],
        "basis": BASIS,
    },
}
