"""Whether the nodes may be burnt in, and which good ones to test them against."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice

from preflight.model import hostlist
from preflight.model.api import NodeDetail, NodeSummary
from preflight.model.errors import PreflightError
from preflight.model.report import clip
from preflight.model.toml_files import suggest
from preflight.model.units import counted
from preflight.policy.drain_state import OURS
from preflight.policy.scheduler_node import SchedulerNode
from preflight.scheduler.protocol import Reservation
from preflight_cli.burn_in.reservations import Owner

USUAL_PARTNERS = 3
LEAST_PARTNERS = 2  # with one, a slow pair does not say which end is slow
# Advice about these does not make a node a worse partner.
OFF_THE_FABRIC = {"host", "numa", "software", "site"}


def refuse_unless_ready(names: Sequence[str], in_slurm: Mapping[str, SchedulerNode]) -> None:
    if strangers := [name for name in names if name not in in_slurm]:
        hint = clip(suggest(strangers[0], in_slurm), 80)
        raise PreflightError(f"Slurm has no node {hostlist.fold(strangers)}; {hint}")
    nodes = [in_slurm[name] for name in names]
    if out := [n for n in nodes if n.is_drained and n.reason and not n.reason.startswith(OURS)]:
        listed = _fold(out)
        raise PreflightError(
            f"{listed}: drained for '{clip(out[0].reason, 60)}', which is not ours to lift. To "
            f"hand it over, run `preflight block '{listed}'`, then `scontrol update "
            f"nodename='{listed}' state=drain reason={OURS}burn-in`"
        )
    if down := [n for n in nodes if n.is_someone_elses or not n.is_responding]:
        raise PreflightError(
            f"{_fold(down)}: {down[0].state} in Slurm; bring it up first. If that takes `scontrol "
            "update state=resume`, `preflight block` it beforehand, so that it is drained again"
        )
    if busy := [node for node in nodes if node.is_busy]:
        raise PreflightError(
            f"{_fold(busy)}: a job is running; `preflight block` keeps the next one off, so run "
            "that and wait for the job to end"
        )


def refuse_if_reserved(names: Sequence[str], reservations: Iterable[Reservation]) -> None:
    for reservation in reservations:
        if shared := hostlist.fold(reservation.nodes.intersection(names)):
            fix = "wait for its end, or take the node out of it"
            if owner := Owner.of(reservation):
                fix = (
                    f"it belongs to a burn-in by process {owner.pid} on {owner.host}. If that has "
                    "died, run this command there"
                )
            raise PreflightError(f"{shared}: in the reservation {clip(reservation.name)}; {fix}")


def shared_partitions(nodes: Iterable[SchedulerNode]) -> frozenset[str]:
    if shared := frozenset.intersection(*(node.partitions for node in nodes)):
        return shared
    raise PreflightError("no partition holds all of these nodes, so no job can; add them to one")


def choose_partners(
    names: Sequence[str],
    wanted: int | None,
    in_slurm: Mapping[str, SchedulerNode],
    reserved: frozenset[str],
    known: Mapping[str, NodeSummary],
    detail_of: Callable[[str], NodeDetail],
) -> list[str]:
    """Idle nodes of the same hardware: healthy before degraded, then the nearest in Slurm's list,
    which are the likeliest to share a switch.
    """
    hardware = {known[name].hardware for name in names if name in known} - {""}
    place = {name: index for index, name in enumerate(in_slurm)}
    idle = [
        node
        for node in in_slurm.values()
        if node.is_available
        and node.name not in reserved
        and node.name not in names
        and node.name in known
        and known[node.name].admit
        and (not hardware or known[node.name].hardware in hardware)
    ]
    idle.sort(
        key=lambda n: (known[n.name].state != "healthy", abs(place[n.name] - place[names[0]]))
    )
    # An even number in all, so that nobody sits out a round.
    count = USUAL_PARTNERS + (len(names) + USUAL_PARTNERS) % 2 if wanted is None else wanted

    def from_partition(partition: str) -> list[str]:
        there = (node.name for node in idle if partition in node.partitions)
        return list(islice((name for name in there if _is_good(detail_of(name))), count))

    best: list[str] = []
    for partition in sorted(shared_partitions(in_slurm[name] for name in names)):
        if len(best) < count:
            best = max(best, from_partition(partition), key=len)
    if len(best) < (needed := LEAST_PARTNERS if wanted is None else wanted):
        raise PreflightError(
            f"found {counted(len(best), 'partner')} and need {needed}: idle, unreserved, healthy, "
            f"of like hardware and in the same partition; try later, or give --partners {len(best)}"
        )
    return best


def _is_good(node: NodeDetail) -> bool:
    doubts = {finding.area for finding in node.findings if finding.status.is_problem}
    return doubts <= OFF_THE_FABRIC and not (node.stragglers or node.drain or node.silences)


def _fold(nodes: Iterable[SchedulerNode]) -> str:
    return hostlist.fold(node.name for node in nodes)
