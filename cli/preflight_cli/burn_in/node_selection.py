"""Checks that the nodes are ready for a burn-in, and chooses partners for their fabric test."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice

from preflight.model import hostlist
from preflight.model.api import NodeDetail, NodeSummary
from preflight.model.errors import PreflightError
from preflight.model.record import clip
from preflight.model.toml_files import suggest
from preflight.model.units import format_count
from preflight.policy.drain_state import REASON_PREFIX
from preflight.policy.scheduler_node import SchedulerNode
from preflight.scheduler.protocol import Reservation
from preflight_cli.burn_in.reservations import Owner

DEFAULT_PARTNERS = 3
MIN_PARTNERS = 2  # with one, a slow pair does not show which end is slow
# Problems in these areas do not make a node a worse partner.
NON_FABRIC_AREAS = {"host", "numa", "software", "site"}


def require_ready(names: Sequence[str], slurm_nodes: Mapping[str, SchedulerNode]) -> None:
    """Raise PreflightError unless each node is up, has no job, and has no drain but ours."""
    if missing := [name for name in names if name not in slurm_nodes]:
        hint = clip(suggest(missing[0], slurm_nodes), 80)
        raise PreflightError(f"Slurm has no node {hostlist.fold(missing)}; {hint}")
    nodes = [slurm_nodes[name] for name in names]
    drained = [node for node in nodes if node.is_drained and node.reason]
    if foreign := [node for node in drained if not node.reason.startswith(REASON_PREFIX)]:
        listed = _fold(foreign)
        raise PreflightError(
            f"{listed}: drained by someone else for '{clip(foreign[0].reason, 60)}'. To hand it "
            f"over to Preflight, run `preflight block '{listed}'`, then `scontrol update "
            f"nodename='{listed}' state=drain reason={REASON_PREFIX}burn-in`"
        )
    if down := [node for node in nodes if node.is_someone_elses or not node.is_responding]:
        raise PreflightError(
            f"{_fold(down)}: {down[0].state} in Slurm; bring it up first. If that needs `scontrol "
            "update state=resume`, run `preflight block` first, so that it is drained again"
        )
    if busy := [node for node in nodes if node.is_busy]:
        raise PreflightError(
            f"{_fold(busy)}: a job is running; run `preflight block` to keep the next one off, "
            "and wait for the job to end"
        )


def require_unreserved(names: Sequence[str], reservations: Iterable[Reservation]) -> None:
    """Raise PreflightError if one of the nodes is in one of the reservations."""
    for reservation in reservations:
        if shared := hostlist.fold(reservation.nodes.intersection(names)):
            advice = "wait until it ends, or remove the node from it"
            if owner := Owner.from_reservation(reservation):
                advice = (
                    f"it belongs to a burn-in by process {owner.pid} on {owner.host}. If that has "
                    "died, run this command there"
                )
            raise PreflightError(f"{shared}: in the reservation {clip(reservation.name)}; {advice}")


def shared_partitions(nodes: Iterable[SchedulerNode]) -> frozenset[str]:
    """Return the partitions that hold all of the nodes. Raise PreflightError if there is none."""
    if shared := frozenset.intersection(*(node.partitions for node in nodes)):
        return shared
    raise PreflightError("a job needs all of these nodes in one partition; add them to one")


def choose_partners(
    names: Sequence[str],
    wanted: int | None,
    slurm_nodes: Mapping[str, SchedulerNode],
    reserved: frozenset[str],
    server_nodes: Mapping[str, NodeSummary],
    fetch_detail: Callable[[str], NodeDetail],
) -> list[str]:
    """Choose idle nodes with the same hardware as `names`.

    Healthy ones come before degraded ones, and then the nearest in Slurm's list, which are the
    likeliest to share a switch.
    """
    hardware = {server_nodes[name].hardware for name in names if name in server_nodes} - {""}
    position = {name: index for index, name in enumerate(slurm_nodes)}
    idle = [
        server_nodes[name]
        for name, node in slurm_nodes.items()
        if node.is_available and name in server_nodes and name not in reserved and name not in names
    ]
    idle = [node for node in idle if node.admit and (not hardware or node.hardware in hardware)]
    idle.sort(key=lambda n: (n.state != "healthy", abs(position[n.name] - position[names[0]])))
    # An even number in all, so that no node sits out a round.
    count = DEFAULT_PARTNERS + (len(names) + DEFAULT_PARTNERS) % 2 if wanted is None else wanted
    best: list[str] = []
    for partition in sorted(shared_partitions(slurm_nodes[name] for name in names)):
        if len(best) < count:
            candidates = (n.name for n in idle if partition in slurm_nodes[n.name].partitions)
            good = (name for name in candidates if _is_good_partner(fetch_detail(name)))
            best = max(best, list(islice(good, count)), key=len)
    if len(best) < (needed := MIN_PARTNERS if wanted is None else wanted):
        raise PreflightError(
            f"found {format_count(len(best), 'partner')} and need {needed}: idle, unreserved, "
            "healthy, with the same hardware and in the same partition; "
            f"try later, or give --partners {len(best)}"
        )
    return best


def _is_good_partner(node: NodeDetail) -> bool:
    areas = {finding.area for finding in node.findings if finding.status.is_problem}
    return areas <= NON_FABRIC_AREAS and not (node.stragglers or node.drain or node.silences)


def _fold(nodes: Iterable[SchedulerNode]) -> str:
    return hostlist.fold(node.name for node in nodes)
