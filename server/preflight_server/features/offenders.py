"""Which nodes keep failing? Answered from the record of faults, and never from reports."""

from collections.abc import Iterator, Mapping, Sequence

from sqlalchemy import Connection

from preflight.analysis.offenders import WINDOW, Charges, Fault, Whereabouts, reasons_for
from preflight.model.questions.basis import Basis, basis_of, listed
from preflight.model.questions.offenders import Offender, OffenderPage, OffenderQuestion, PastFault
from preflight.model.units import counted, moment
from preflight_server.features.comparisons import COMPARISONS
from preflight_server.features.nodes import verdicts_of
from preflight_server.http.auth import TheFleet, readers_only
from preflight_server.http.examples import BASIS, TIME, WHY
from preflight_server.http.routing import FeatureRouter, Limit, Position
from preflight_server.store import faults, node_status, nodes

SHOWN_FAULTS, SHOWN_EXCUSES = 10, 5
EXCUSES = {
    "silenced": "an operator silenced the check",
    "widespread": "it failed on many nodes at once",
}

router = FeatureRouter(COMPARISONS, readers_only)


@router.question("/offenders")
def offenders_of(
    fleet: TheFleet, question: OffenderQuestion, limit: Limit = 100, cursor: Position = None
) -> OffenderPage:
    """Nodes ranked by their recent faults and relapses. Retired ones are listed only if named."""
    names, start = question.names(), cursor or 0
    now, wanted = fleet.clock(), None if names is None else set(names)
    with fleet.database.read() as connection:
        ranking, parts = faults.ranked(connection, now)
        retired = nodes.retired(connection).difference(wanted or ())
        places = enumerate((each for each in ranking if each.node not in retired), 1)
        rows = [(rank, each) for rank, each in places if wanted is None or each.node in wanted]
        basis = _basis(connection, wanted, [each for _, each in rows], parts, now)
    shown = rows[start : start + limit]
    verdicts = verdicts_of(fleet, [each.node for _, each in shown])
    offenders = [
        Offender(
            node=each.node,
            rank=rank,
            state=verdicts[each.node].state,
            risk=round(each.risk, 3),
            faults=len(each.faults),
            relapses=each.relapses,
            reasons=reasons_for(each, parts),
            latest=[_past(fault) for fault in reversed(each.faults[-SHOWN_FAULTS:])],
        )
        for rank, each in shown
    ]
    following = start + limit if start + limit < len(rows) else None
    return OffenderPage(offenders=offenders, total=len(rows), basis=basis, next=following)


def _past(fault: Fault) -> PastFault:
    return PastFault(
        node=fault.node,
        check=fault.check,
        component=fault.component,
        serial=fault.serial,
        reason=fault.why,
        began=moment(fault.began_at),
        ended=None if fault.ended_at is None else moment(fault.ended_at),
    )


def _basis(
    connection: Connection,
    names: set[str] | None,
    ranked: Sequence[Charges],
    parts: Mapping[str, Whereabouts],
    now: float,
) -> Basis:
    held = [fault for each in ranked for fault in each.faults]
    times = [*faults.span(connection, names, now - WINDOW), *(fault.began_at for fault in held)]
    unseen = [*_unheard(connection, names), *_doubts(ranked, parts)]
    excused = faults.count_excused(connection, names, now - WINDOW)
    for excuse, check, count in excused[:SHOWN_EXCUSES]:
        unseen.append(f"{counted(count, 'fault')} of {check}, left out as {EXCUSES[excuse]}.")
    if rest := sum(count for _, _, count in excused[SHOWN_EXCUSES:]):
        unseen.append(f"{counted(rest, 'more fault')} that were silenced or widespread.")
    simulated = node_status.is_any_simulated(connection, names) or any(f.simulated for f in held)
    return basis_of(times, unseen, simulated)


def _unheard(connection: Connection, names: set[str] | None) -> Iterator[str]:
    if unknown := node_status.unknown(connection, names):
        yield f"Whether {listed(unknown)} failed while silent or never heard from."


def _doubts(ranked: Sequence[Charges], parts: Mapping[str, Whereabouts]) -> Iterator[str]:
    """Said here too, since a node that sheds its faults sinks to the last page."""
    if shedders := [each.node for each in ranked if each.shed]:
        yield (
            f"Whether parts really left {listed(shedders)}, taking faults with them: "
            "a serial number is a node's own word."
        )
    serials = {fault.serial for each in ranked for fault in each.faults if fault.serial in parts}
    if claimants := {node for serial in serials if serial for node in parts[serial].claimants}:
        yield f"Which of {listed(claimants)} has a part whose serial number they listed at once."


_OFFENDER = {
    "node": "n007",
    "rank": 1,
    "state": "blocked",
    "risk": 1.0,
    "faults": 1,
    "relapses": 0,
    "reasons": ["rdma.link ionic_3 failed once, and has not cleared"],
    "latest": [
        {
            "node": "n007",
            "check": "rdma.link",
            "component": "ionic_3",
            "serial": "0690:81ff:fe36:a1b0",
            "reason": WHY,
            "began": TIME,
            "ended": None,
        }
    ],
}
router.examples = {
    OffenderQuestion: {"nodes": "n[001-064]"},
    OffenderPage: {
        "offenders": [_OFFENDER],
        "total": 1,
        "basis": BASIS,
        "next": None,
    },
}
