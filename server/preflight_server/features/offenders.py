"""Offenders: the nodes that keep failing, ranked from the record of faults."""

from collections.abc import Iterator, Mapping, Sequence

from sqlalchemy import Connection

from preflight.analysis.offenders import WINDOW_SECONDS, Fault, NodeRisk, PartHistory, explain_risk
from preflight.model.questions.common import Basis, build_basis, format_node_list
from preflight.model.questions.offenders import Offender, OffenderPage, OffenderQuestion, PastFault
from preflight.model.units import format_count, to_datetime
from preflight_server.features.comparisons import COMPARISONS
from preflight_server.features.nodes import load_verdicts, resolve_names
from preflight_server.http.auth import FleetDep, readers_only
from preflight_server.http.openapi import BASIS, REASON, TIME
from preflight_server.http.routing import FeatureRouter, PageCursor, PageLimit, paginate
from preflight_server.store import faults, node_status, nodes

MAX_FAULTS_SHOWN, MAX_EXCLUSIONS_SHOWN = 10, 5
EXCLUSION_REASONS = {
    "silenced": "an operator silenced the check",
    "widespread": "the check failed on many nodes at once",
}

router = FeatureRouter(COMPARISONS, readers_only)


@router.question("/offenders")
def rank_offenders(
    fleet: FleetDep, question: OffenderQuestion, limit: PageLimit = 100, cursor: PageCursor = None
) -> OffenderPage:
    """Rank nodes by their recent faults and relapses. Retired nodes are listed only if named."""
    names = None if question.nodes is None else resolve_names(fleet, question.nodes)
    now, wanted = fleet.clock(), None if names is None else set(names)
    with fleet.database.read() as connection:
        ranking, parts = faults.rank_offenders(connection, now)
        retired = nodes.retired_names(connection).difference(wanted or ())
        numbered = enumerate((entry for entry in ranking if entry.node not in retired), 1)
        rows = [(rank, entry) for rank, entry in numbered if wanted is None or entry.node in wanted]
        basis = _basis(connection, wanted, [entry for _, entry in rows], parts, now)
    page, next_cursor = paginate(rows, limit, cursor)
    verdicts = load_verdicts(fleet, [entry.node for _, entry in page])
    offenders = [
        Offender(
            node=entry.node,
            rank=rank,
            state=verdicts[entry.node].state,
            risk=round(entry.risk, 3),
            faults=len(entry.faults),
            relapses=entry.relapses,
            reasons=explain_risk(entry, parts),
            latest=[_past_fault(fault) for fault in reversed(entry.faults[-MAX_FAULTS_SHOWN:])],
        )
        for rank, entry in page
    ]
    return OffenderPage(offenders=offenders, total=len(rows), basis=basis, next=next_cursor)


def _past_fault(fault: Fault) -> PastFault:
    return PastFault(
        node=fault.node,
        check=fault.check,
        component=fault.component,
        serial=fault.serial,
        reason=fault.why,
        began=to_datetime(fault.began_at),
        ended=None if fault.ended_at is None else to_datetime(fault.ended_at),
    )


def _basis(
    connection: Connection,
    names: set[str] | None,
    ranked: Sequence[NodeRisk],
    parts: Mapping[str, PartHistory],
    now: float,
) -> Basis:
    """Describe the evidence behind a ranking: its age, and what it leaves out."""
    included = [fault for entry in ranked for fault in entry.faults]
    reported = faults.reporting_span(connection, names, now - WINDOW_SECONDS)
    times = [*reported, *(fault.began_at for fault in included)]
    gaps = []
    if unknown := node_status.find_unknown(connection, names):
        gaps.append(f"Faults on {format_node_list(unknown)} during the time without reports.")
    gaps += _serial_number_caveats(ranked, parts)
    excluded = faults.count_excused(connection, names, now - WINDOW_SECONDS)
    for reason, check, count in excluded[:MAX_EXCLUSIONS_SHOWN]:
        because = EXCLUSION_REASONS[reason]
        gaps.append(f"{format_count(count, 'fault')} of {check}, left out because {because}.")
    if rest := sum(count for _, _, count in excluded[MAX_EXCLUSIONS_SHOWN:]):
        gaps.append(f"{format_count(rest, 'more fault')} that were silenced or widespread.")
    simulated = node_status.is_any_simulated(connection, names)
    simulated |= any(fault.simulated for fault in included)
    return build_basis(times, gaps, simulated)


def _serial_number_caveats(
    ranked: Sequence[NodeRisk], parts: Mapping[str, PartHistory]
) -> Iterator[str]:
    """Yield the doubts about faults that were tracked by serial number.

    They cover the whole ranking, since a node that loses its faults sinks to the last page.
    """
    if former_hosts := [entry.node for entry in ranked if entry.departed_faults]:
        yield (
            f"Whether parts really left {format_node_list(former_hosts)}, taking their faults "
            "with them: serial numbers are as the nodes report them."
        )
    serials = {fault.serial for entry in ranked for fault in entry.faults if fault.serial in parts}
    if conflicts := {node for serial in serials if serial for node in parts[serial].conflicts}:
        claimants = format_node_list(conflicts)
        yield f"Which of {claimants} really has a part: they report the same serial number."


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
            "reason": REASON,
            "began": TIME,
            "ended": None,
        }
    ],
}
router.examples = {
    OffenderQuestion: {"nodes": "n[001-064]"},
    OffenderPage: {"offenders": [_OFFENDER], "total": 1, "basis": BASIS, "next": None},
}
