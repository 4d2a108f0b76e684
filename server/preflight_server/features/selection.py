"""Selection: picks the best nodes for a job, applies its requirements, and explains the choice."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from statistics import median
from typing import NamedTuple

from preflight.analysis.drift import find_drift
from preflight.analysis.gpu_names import find_reported_models
from preflight.analysis.node_selection import NEVER_RAN, Candidate, RelativeSpeed, choose_best_nodes
from preflight.model import hostlist
from preflight.model.questions.common import Basis, build_basis
from preflight.model.questions.selection import (
    Requirements,
    Selection,
    SelectionQuestion,
    SlowestNode,
    group_nodes,
)
from preflight.model.report import GpuInfo, Inventory
from preflight.model.settings import Settings
from preflight.model.units import format_count, format_duration, format_number
from preflight.policy.verdict import NodeVerdict
from preflight_server.features.nodes import load_verdicts, resolve_names
from preflight_server.http.auth import FleetDep, readers_only
from preflight_server.http.openapi import BASIS
from preflight_server.http.routing import FeatureRouter, Tag
from preflight_server.ingest.server_context import Fleet
from preflight_server.store import fabric, faults, node_status, nodes, part_history, topology
from preflight_server.store.cohorts.cache import to_wall_times

REPEAT_FAULTS, REPEAT_DAYS = 2, 30
REPEAT_OFFENDER = f"{REPEAT_FAULTS} or more faults in {REPEAT_DAYS} days"
NOT_COMPARED = "no benchmark to compare with peers"
UNKNOWN_HARDWARE = "unknown hardware"
SLURM_CAVEAT = "Which nodes Slurm has free. Pick from those that `sinfo -t idle` lists."
KUBERNETES_CAVEAT = "Which nodes have free GPUs. A pod waits if those that were picked are busy."
LAST_CHOICE_BUSBW = -1.0  # for nodes that are simulated or have no GPU; untested GPUs count as 0

ADMISSION = Tag(10, "Admission", "Whether a job may run, and on which nodes.")
router = FeatureRouter(ADMISSION, readers_only)


class UnmetRequirement(NamedTuple):
    """A job's requirement that a node fails. It refuses the job, but changes no node's state."""

    reason: str  # the same for all the nodes that fail in this way
    message: str  # with this node's own value


NO_ALLREDUCE = UnmetRequirement("no all-reduce on record", "min_busbw: no all-reduce on record")
NO_BENCHMARK = UnmetRequirement("never benchmarked", "max_age: never benchmarked")


@router.question("/selection")
def select_nodes(fleet: FleetDep, question: SelectionQuestion) -> Selection:
    """Pick the best `count` of these nodes for one job.

    If too few are fit, none is picked and `refusal` says why.
    """
    names = None if question.nodes is None else resolve_names(fleet, question.nodes)
    return _Selector(fleet, names, question, gpu=question.gpu).select(question.count)


def select_replacements(
    fleet: Fleet,
    names: Sequence[str],
    refused: Collection[str],
    spares: Sequence[str] | None,
    requirements: Requirements,
) -> Selection:
    """Pick the best spare nodes to replace the refused ones among `names`."""
    selector, refused = _Selector(fleet, spares, requirements, in_use=set(names)), set(refused)
    kept = [name for name in names if name not in refused]
    if hardware := selector.commonest_hardware(kept) or selector.commonest_hardware(names):
        selector.keep_only(hardware)
    return selector.select(len(refused), kept)


def unmet_requirements(
    fleet: Fleet,
    names: Collection[str],
    requirements: Requirements,
    speeds: Mapping[str, RelativeSpeed] | None = None,
) -> dict[str, UnmetRequirement]:
    """Return the first requirement that each node fails, for the nodes that fail one."""
    if not requirements.has_any:
        return {}
    speeds, now = fleet.relative_speeds.by_node() if speeds is None else speeds, fleet.clock()
    unmet, ran_at = dict[str, UnmetRequirement](), dict[str, float]()
    for name in names:
        speed = speeds.get(name, NEVER_RAN)
        time = speed.busbw_at if requirements.min_busbw else speed.ran_at
        if math.isnan(time):
            unmet[name] = NO_ALLREDUCE if requirements.min_busbw else NO_BENCHMARK
        elif requirements.min_busbw and speed.busbw < requirements.min_busbw:
            minimum = f"{requirements.min_busbw:g} GB/s"
            measured = f"{format_number(speed.busbw, 5)} GB/s"
            message = f"min_busbw: all-reduce at {measured}, expected at least {minimum}"
            unmet[name] = UnmetRequirement(f"all-reduce under {minimum}", message)
        else:
            ran_at[name] = time
    if requirements.max_age:
        with fleet.database.read() as connection:
            dates = to_wall_times(connection, set(ran_at.values()), now)
        run = "all-reduce" if requirements.min_busbw else "benchmark"
        limit = format_duration(requirements.max_age)
        for name, time in ran_at.items():
            if (age := now - dates[time]) > requirements.max_age:
                message = f"max_age: last {run} {format_duration(age)} ago, expected within {limit}"
                unmet[name] = UnmetRequirement(f"no {run} within {limit}", message)
    return unmet


class _Selector:
    """The fleet at one moment: the nodes that can be picked, and why the others cannot."""

    def __init__(
        self,
        fleet: Fleet,
        names: Sequence[str] | None,
        requirements: Requirements,
        in_use: Collection[str] = (),
        gpu: str | None = None,
    ) -> None:
        self._fleet, self._speeds, now = fleet, dict(fleet.relative_speeds.by_node()), fleet.clock()
        with fleet.database.read() as connection:
            known = nodes.all_names(connection)
            self._configurations = list(nodes.group_by_configuration(connection))
            self._switches = topology.load(connection)
            ranking, _ = faults.rank_offenders(connection, now)
            simulated = node_status.load_simulated_among_real(connection)
            alerts = fabric.load_alerts(connection, now)
            replaced_at = part_history.load_replacement_times(connection)
        for name, time in replaced_at.items():  # the old part's speed says nothing of the new one
            if (speed := self._speeds.get(name, NEVER_RAN)).ran_at < time:
                self._speeds[name] = speed._replace(is_compared=False)
        self._alerted = {name: alert for alert in alerts for name in alert.names}
        self._risks = {entry.node: entry.risk for entry in ranking}
        since = now - REPEAT_DAYS * 86400
        self._offenders = {
            entry.node
            for entry in ranking
            if sum((fault.ended_at or now) >= since for fault in entry.faults) >= REPEAT_FAULTS
        }
        self._hardware, self._last_choices = dict[str, str](), set[str]()
        self._rarity = dict[str, int]()  # 0 for the commonest configuration
        largest = max((len(members) for members, _ in self._configurations), default=0)
        for members, inventory in self._configurations:
            self._rarity |= dict.fromkeys(members, largest - len(members))
            hardware = _describe_hardware(inventory)
            self._hardware |= dict.fromkeys(members, hardware)
            if not inventory.gpus:
                self._last_choices.add(hardware)
        for name in simulated & self._hardware.keys():
            self._hardware[name] += ", simulated"
            self._last_choices.add(self._hardware[name])

        offered = [name for name in names or sorted(known) if name not in in_use]
        self._verdicts = load_verdicts(fleet, offered)
        has_wanted_gpu = known if gpu is None else self._nodes_with_gpu(gpu)
        unmet = unmet_requirements(fleet, offered, requirements, self._speeds)
        self._left_out = defaultdict[str, list[str]](list)  # by reason
        eligible = []
        for name, verdict in self._verdicts.items():
            if name not in known:
                self._left_out["never reported, or retired"].append(name)
            elif name not in has_wanted_gpu:
                hardware = self._hardware.get(name, UNKNOWN_HARDWARE)
                self._left_out[f"other hardware: {hardware}"].append(name)
            elif not verdict.admits():
                self._left_out[_refusal_reason(verdict, fleet.settings)].append(name)
            elif name in unmet:
                self._left_out[unmet[name].reason].append(name)
            else:
                eligible.append(name)
        self._eligible, self._is_mixed, self._gpu = self._candidates(eligible), False, gpu

    def commonest_hardware(self, names: Iterable[str]) -> str | None:
        """Return the hardware that most of these nodes have, or None if none has reported any."""
        counts = Counter(self._hardware[name] for name in names if name in self._hardware)
        return counts.most_common(1)[0][0] if counts else None

    def keep_only(self, hardware: str) -> None:
        """Leave out the nodes that have other hardware."""
        for node in self._eligible:
            if node.hardware != hardware:
                self._left_out[f"other hardware: {node.hardware}"].append(node.name)
                self._is_mixed = True
        self._eligible = [node for node in self._eligible if node.hardware == hardware]

    def select(self, count: int, kept: Sequence[str] = ()) -> Selection:
        """Pick `count` nodes with the same hardware to join `kept`, and describe the whole set."""
        hardware_counts = Counter(candidate.hardware for candidate in self._eligible)
        busbw = self._busbw_by_hardware(hardware_counts)
        chosen = choose_best_nodes(self._eligible, count, busbw, self._candidates(kept))
        commonest = max(sorted(hardware_counts), key=hardware_counts.__getitem__, default=None)
        hardware = chosen[0].hardware if chosen else commonest
        if hardware:
            self.keep_only(hardware)
        names = sorted(candidate.name for candidate in chosen)
        whole_set = [*names, *kept] if chosen else []
        return Selection(
            nodes=names,
            hostlist=hostlist.fold(names),
            job_hostlist=hostlist.fold(whole_set),
            refusal=None if chosen else self._shortage_message(count),
            available=len(self._eligible),
            hardware=hardware,
            slowest=self._slowest(whole_set),
            switches=sorted({path[0] for path in map(self._switches.get, whole_set) if path}),
            differ_in=self._differences(set(whole_set)),
            doubts=group_nodes(self._doubts(whole_set)),
            left_out=group_nodes(self._left_out),
            basis=self._basis(whole_set),
        )

    def _nodes_with_gpu(self, name: str) -> set[str]:
        """Return the nodes all of whose GPUs are of this model, in any partition mode it names."""
        gpus = [gpu for _, inventory in self._configurations for gpu in inventory.gpus]
        model, _, mode = name.strip().rpartition(" ")
        if mode.lower() not in {gpu.partition.lower() for gpu in gpus if gpu.partition}:
            model, mode = name, ""
        models = find_reported_models(model, {gpu.model for gpu in gpus if gpu.model})

        def is_wanted(gpu: GpuInfo) -> bool:
            return gpu.model in models and mode.lower() in ("", (gpu.partition or "").lower())

        return {
            node
            for members, inventory in self._configurations
            if inventory.gpus and all(map(is_wanted, inventory.gpus))
            for node in members
        }

    def _candidates(self, names: Sequence[str]) -> list[Candidate]:
        """Build the nodes' candidates a column at a time, which is faster for ten thousand."""
        speeds = list(map(self._speeds.get, names, repeat(NEVER_RAN)))
        # Rank a node that was never compared as if it were on the threshold of slow.
        assumed_loss = self._fleet.settings.min_loss_pct / 100
        degraded = {name for name, verdict in self._verdicts.items() if verdict.state == "degraded"}
        doubts = Counter([*degraded, *self._offenders, *self._alerted])
        doubts.update(
            name for name, speed in zip(names, speeds, strict=True) if not speed.is_compared
        )
        columns = (  # in the order of `Candidate`'s fields
            map(self._risks.get, names, repeat(0)),
            map(self._rarity.get, names, repeat(0)),
            [speed.shortfall if speed.is_compared else assumed_loss for speed in speeds],
            names,
            [speed.loss if speed.is_compared else assumed_loss for speed in speeds],
            map(doubts.get, names, repeat(0)),
            map(self._hardware.get, names, repeat(UNKNOWN_HARDWARE)),
            map(tuple, map(self._switches.get, names, repeat(()))),
        )
        return list(map(Candidate._make, zip(*columns, strict=True)))

    def _busbw_by_hardware(self, hardware_kinds: Collection[str]) -> dict[str, float]:
        """Return the typical bus bandwidth of each kind of hardware.

        It is the peers' typical value, so that kinds which run alike tie exactly.
        """
        speeds: dict[str, list[float]] = {hardware: [] for hardware in hardware_kinds}
        if len(hardware_kinds) > 1:  # otherwise there is nothing to rank
            for candidate in self._eligible:
                if (typical := self._speeds.get(candidate.name, NEVER_RAN).typical_busbw) > 0:
                    speeds[candidate.hardware].append(typical)
        busbw = {hardware: median(values or [0]) for hardware, values in speeds.items()}
        return busbw | dict.fromkeys(busbw.keys() & self._last_choices, LAST_CHOICE_BUSBW)

    def _shortage_message(self, count: int) -> str:
        wanted, eligible = f"{format_count(count, 'node')} wanted", len(self._eligible)
        offered = eligible + sum(map(len, self._left_out.values()))
        if not offered:
            return f"{wanted}, but there is none to pick from"
        verb = "is" if eligible == 1 else "are"
        message = f"{wanted}, but {eligible:,} of the {offered:,} candidates {verb} fit"
        message += " and of the same hardware" if self._is_mixed else ""
        return f"{message}, with {self._gpu} GPUs" if self._gpu else message

    def _slowest(self, names: Iterable[str]) -> SlowestNode | None:
        speeds = {name: self._speeds.get(name, NEVER_RAN) for name in names}
        compared = [(s.shortfall, name, s.metric) for name, s in speeds.items() if s.is_compared]
        if not compared:
            return None
        shortfall, name, metric = max(compared)
        return SlowestNode(node=name, metric=metric, loss_pct=round(100 * shortfall, 1) or 0)

    def _differences(self, names: set[str]) -> list[str]:
        """Return the hardware, versions and settings in which these nodes differ."""
        drift = find_drift(
            (list(chosen), inventory)
            for members, inventory in self._configurations
            if (chosen := names.intersection(members))
        )
        kinds = {self._hardware[name] for name in names if name in self._hardware}
        return ["hardware"] * (len(kinds) > 1) + sorted({each.subject for each in drift})

    def _doubts(self, names: Sequence[str]) -> dict[str, list[str]]:
        """Return those of the nodes that are less than ideal, by reason."""
        doubts = defaultdict(list)
        kept = load_verdicts(self._fleet, [name for name in names if name not in self._verdicts])
        for name in names:
            problems = (kept.get(name) or self._verdicts[name]).problems
            for reason in dict.fromkeys(f"{each.severity}: {each.cause}" for each in problems):
                doubts[reason].append(name)
            if not self._speeds.get(name, NEVER_RAN).is_compared:
                doubts[NOT_COMPARED].append(name)
            if name in self._offenders:
                doubts[REPEAT_OFFENDER].append(name)
            if alert := self._alerted.get(name):
                doubts[alert.message].append(name)
        return doubts

    def _basis(self, chosen: Sequence[str]) -> Basis:
        """Describe the evidence for the chosen nodes or, if none was chosen, for all candidates."""
        names = chosen or list(self._verdicts)
        ran_at = {self._speeds[name].ran_at for name in names if name in self._speeds}
        with self._fleet.database.read() as connection:
            dates = to_wall_times(connection, ran_at, self._fleet.clock())
            report_times = nodes.last_report_span(connection, names)
            simulated = node_status.is_any_simulated(connection, names)
        return build_basis([*dates.values(), *report_times], self._evidence_gaps(chosen), simulated)

    def _evidence_gaps(self, names: Sequence[str]) -> Iterator[str]:
        is_kubernetes = self._fleet.settings.kubernetes
        yield KUBERNETES_CAVEAT if is_kubernetes else SLURM_CAVEAT
        if unmeasured := sum(name not in self._speeds for name in names):
            yield f"The speed of {format_count(unmeasured, 'node')}, which never ran a benchmark."
        if unplaced := sum(name not in self._switches for name in names):
            advice = "Set `topology`, or run `preflight fabric` on them."
            if is_kubernetes:
                advice = "Set `topology_labels`, and give each node all of those labels."
            yield f"The switches of {format_count(unplaced, 'node')}. {advice}"


def _refusal_reason(verdict: NodeVerdict, settings: Settings) -> str:
    if verdict.state in ("healthy", "degraded"):
        return f"out of service in {'Kubernetes' if settings.kubernetes else 'Slurm'}"
    problem = verdict.problems[0]
    if problem.code == "drained":
        return "drained, and not yet returned to service"
    return f"{verdict.state}: {problem.cause}"


def _describe_hardware(inventory: Inventory) -> str:
    """Describe a node's GPUs and NICs.

    One inventory stands for all nodes with its `configuration_id`, so use only what that id covers.
    """
    models = sorted({gpu.model or "GPU" for gpu in inventory.gpus})
    modes = sorted({gpu.partition for gpu in inventory.gpus if gpu.partition})
    gpus = " ".join([f"{len(inventory.gpus)} x", "/".join(models), *modes]) if models else "no GPU"
    return f"{gpus}, {format_count(len(inventory.nics), 'NIC')}"


router.examples = {
    SelectionQuestion: {"count": 16, "nodes": "n[001-064]", "min_busbw": 310},
    Selection: {
        "nodes": ["n005", "n006"],
        "hostlist": "n[005-006]",
        "job_hostlist": "n[005-006]",
        "refusal": None,
        "available": 63,
        "hardware": "8 x MI300X SPX, 8 NICs",
        "slowest": {"node": "n006", "metric": "gemm.bf16", "loss_pct": 0.2},
        "switches": ["leaf1"],
        "differ_in": [],
        "doubts": [],
        "left_out": [{"reason": "blocked: rdma.link", "count": 1, "nodes": "n007"}],
        "basis": BASIS,
    },
}
