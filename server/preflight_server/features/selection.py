"""Which nodes should a job have? Applies the job's requirements, picks, and explains the choice."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from statistics import median
from typing import NamedTuple

from preflight.analysis.drift import find_drift
from preflight.analysis.node_selection import Candidate, best_set
from preflight.analysis.stragglers.relative_speed import NEVER_RAN, Pace
from preflight.model import hostlist
from preflight.model.questions.basis import Basis, basis_of
from preflight.model.questions.selection import (
    NodeGroup,
    Requirements,
    Selection,
    SelectionQuestion,
    SlowestNode,
)
from preflight.model.report import Inventory
from preflight.model.units import counted, duration
from preflight.policy.verdict import Verdict
from preflight_server.features.nodes import verdicts_of
from preflight_server.http.auth import TheFleet, readers_only
from preflight_server.http.examples import BASIS
from preflight_server.http.routing import FeatureRouter, Tag
from preflight_server.ingest.fleet import Fleet
from preflight_server.store import faults, node_status, nodes, topology
from preflight_server.store.cohorts.cache import dates_of

REPEAT_FAULTS, REPEAT_DAYS = 2, 30
OFFENDER = f"{REPEAT_FAULTS} or more faults in {REPEAT_DAYS} days"
UNCOMPARED = "no benchmark to compare with peers"
UNKNOWN_HARDWARE = "unknown hardware"
SLURM_UNSEEN = "Which nodes Slurm has free. Pick from those that `sinfo -t idle` lists."
NO_GPU = -1.0  # its strength, below that of GPUs which have run no all-reduce

ADMISSION = Tag(10, "Admission", "Whether a job may run, and where best.")
router = FeatureRouter(ADMISSION, readers_only)


class Unmet(NamedTuple):
    """A requirement that a node fails. That refuses the job, and changes no node's state."""

    why: str  # the same for all the nodes that fail in this way
    text: str  # with the node's own figure


NO_ALLREDUCE = Unmet("no all-reduce on record", "min_busbw: no all-reduce on record")
NO_BENCHMARK = Unmet("never benchmarked", "max_age: never benchmarked")


@router.question("/selection")
def selection_of(fleet: TheFleet, question: SelectionQuestion) -> Selection:
    """The best `count` of these nodes for one job. If too few are good, none, and a `refusal`."""
    return _Survey(fleet, question.names(), question).select(question.count)


def replacements_for(
    fleet: Fleet,
    names: Sequence[str],
    refused: Collection[str],
    spares: Sequence[str] | None,
    asked: Requirements,
) -> Selection:
    """The best nodes to join those of `names` that were not refused."""
    survey, out = _Survey(fleet, spares, asked, taken=set(names)), set(refused)
    kept = [name for name in names if name not in out]
    known = (Counter(filter(None, map(survey.hardware.get, each))) for each in (kept, names))
    if kinds := next(filter(None, known), None):
        survey.keep_only(kinds.most_common(1)[0][0])
    return survey.select(len(out), kept)


def unmet_by(
    fleet: Fleet,
    names: Collection[str],
    asked: Requirements,
    paces: Mapping[str, Pace] | None = None,
) -> dict[str, Unmet]:
    """Returns the first requirement that each node fails, for those that fail one."""
    if not asked.are_any:
        return {}
    paces, now = fleet.paces.by_node() if paces is None else paces, fleet.clock()
    unmet, ran_at = dict[str, Unmet](), dict[str, float]()
    for name in names:
        pace = paces.get(name, NEVER_RAN)
        time = pace.busbw_at if asked.min_busbw else pace.ran_at
        if math.isnan(time):
            unmet[name] = NO_ALLREDUCE if asked.min_busbw else NO_BENCHMARK
        elif asked.min_busbw and pace.busbw < asked.min_busbw:
            least = f"{asked.min_busbw:g} GB/s"
            text = f"min_busbw: all-reduce at {pace.busbw:.5g} GB/s, expected at least {least}"
            unmet[name] = Unmet(f"all-reduce under {least}", text)
        else:
            ran_at[name] = time
    if asked.max_age:
        with fleet.database.read() as connection:
            dates = dates_of(connection, set(ran_at.values()), now)
        run, most = "all-reduce" if asked.min_busbw else "benchmark", duration(asked.max_age)
        for name, time in ran_at.items():
            if (age := now - dates[time]) > asked.max_age:
                text = f"max_age: last {run} {duration(age)} ago, expected within {most}"
                unmet[name] = Unmet(f"no {run} within {most}", text)
    return unmet


class _Survey:
    """The fleet at one moment: the nodes that could be picked, and why the others could not."""

    def __init__(
        self,
        fleet: Fleet,
        names: Sequence[str] | None,
        asked: Requirements,
        taken: Collection[str] = (),
    ) -> None:
        self._fleet, self._paces, now = fleet, fleet.paces.by_node(), fleet.clock()
        with fleet.database.read() as connection:
            listed = nodes.all_names(connection)
            self._configurations = list(nodes.by_configuration(connection))
            self._switches = topology.load(connection)
            ranking, _ = faults.ranked(connection, now)
        self._risks = {each.node: each.risk for each in ranking}
        since = now - REPEAT_DAYS * 86400
        counts = Counter(
            each.node for each in ranking for f in each.faults if (f.ended_at or now) >= since
        )
        self._offenders = {name for name, count in counts.items() if count >= REPEAT_FAULTS}
        self.hardware, self._has_no_gpu = dict[str, str](), set[str]()
        self._rarity = dict[str, int]()
        largest = max((len(alike) for alike, _ in self._configurations), default=0)
        for alike, inventory in self._configurations:
            self._rarity |= dict.fromkeys(alike, largest - len(alike))
            self.hardware |= dict.fromkeys(alike, _hardware_of(inventory))
            self._has_no_gpu |= set() if inventory.gpus else {_hardware_of(inventory)}

        offered = [name for name in names or sorted(listed) if name not in taken]
        self._verdicts = verdicts_of(fleet, offered)
        unmet, self._left_out = unmet_by(fleet, offered, asked, self._paces), defaultdict(list)
        good = []
        for name, verdict in self._verdicts.items():
            if name not in listed:
                self._left_out["never reported, or retired"].append(name)
            elif not verdict.admits():
                self._left_out[_why_refused(verdict)].append(name)
            elif name in unmet:
                self._left_out[unmet[name].why].append(name)
            else:
                good.append(name)
        self._good = self._candidates(good)

    def keep_only(self, hardware: str) -> None:
        for each in self._good:
            if each.hardware != hardware:
                self._left_out[f"other hardware: {each.hardware}"].append(each.name)
        self._good = [each for each in self._good if each.hardware == hardware]

    def select(self, count: int, kept: Sequence[str] = ()) -> Selection:
        kinds = Counter(each.hardware for each in self._good)
        strength = self._strength(kinds)
        chosen = best_set(self._good, count, strength, self._candidates(kept))
        most = max(sorted(kinds), key=kinds.__getitem__, default=None)
        if hardware := chosen[0].hardware if chosen else most:
            self.keep_only(hardware)
        names = sorted(each.name for each in chosen)
        return Selection(
            nodes=names,
            hostlist=hostlist.fold(names),
            refusal=None if chosen else self._too_few(count),
            available=len(self._good),
            hardware=hardware,
            slowest=self._slowest(names),
            switches=sorted({each.switches[0] for each in chosen if each.switches}),
            differ_in=self._differences({*names, *kept}) if chosen else [],
            doubts=_groups(self._doubts_about(names)),
            left_out=_groups(self._left_out),
            basis=self._basis(names),
        )

    def _candidates(self, names: Sequence[str]) -> list[Candidate]:
        """A column at a time, since there may be ten thousand."""
        paces = list(map(self._paces.get, names, repeat(NEVER_RAN)))
        # Unknown is not pass, but neither is it known to be a straggler.
        assumed = self._fleet.settings.min_loss_pct / 100
        degraded = {name for name, each in self._verdicts.items() if each.state == "degraded"}
        doubts = Counter([*degraded, *self._offenders])
        doubts.update(name for name, pace in zip(names, paces, strict=True) if not pace.is_compared)
        columns = (
            map(self._risks.get, names, repeat(0)),
            map(self._rarity.get, names, repeat(0)),
            [pace.shortfall if pace.is_compared else assumed for pace in paces],
            names,
            [pace.loss if pace.is_compared else assumed for pace in paces],
            map(doubts.get, names, repeat(0)),
            map(self.hardware.get, names, repeat(UNKNOWN_HARDWARE)),
            map(tuple, map(self._switches.get, names, repeat(()))),
        )
        return list(map(Candidate._make, zip(*columns, strict=True)))

    def _strength(self, kinds: Collection[str]) -> dict[str, float]:
        """By their peers' figure, so that kinds which run alike tie exactly."""
        figures: dict[str, list[float]] = {kind: [] for kind in kinds}
        for each in self._good if len(kinds) > 1 else ():
            if (typical := self._paces.get(each.name, NEVER_RAN).typical_busbw) > 0:
                figures[each.hardware].append(typical)
        return {
            kind: NO_GPU if kind in self._has_no_gpu else median(theirs or [0])
            for kind, theirs in figures.items()
        }

    def _too_few(self, count: int) -> str:
        good = len(self._good)
        offered = good + sum(map(len, self._left_out.values()))
        found = f"{good:,} of the {offered:,} on offer {'is' if good == 1 else 'are'} good"
        is_mixed = any(why.startswith("other hardware") for why in self._left_out)
        found = found + " and alike" * is_mixed if offered else "none is on offer"
        return f"{counted(count, 'node')} wanted, but {found}"

    def _slowest(self, names: Iterable[str]) -> SlowestNode | None:
        paces = ((self._paces.get(name, NEVER_RAN), name) for name in names)
        compared = [(p.shortfall, name, p.metric) for p, name in paces if p.is_compared]
        if not compared:
            return None
        shortfall, name, metric = max(compared)
        return SlowestNode(node=name, metric=metric, loss_pct=round(100 * shortfall, 1) or 0)

    def _differences(self, names: set[str]) -> list[str]:
        theirs = ((list(names.intersection(alike)), each) for alike, each in self._configurations)
        drift = find_drift((alike, inventory) for alike, inventory in theirs if alike)
        return sorted({each.subject for each in drift})

    def _doubts_about(self, names: Iterable[str]) -> dict[str, list[str]]:
        doubts = defaultdict(list)
        for name in names:
            if problems := self._verdicts[name].problems:
                doubts[f"degraded: {problems[0].check}"].append(name)
            if not self._paces.get(name, NEVER_RAN).is_compared:
                doubts[UNCOMPARED].append(name)
            if name in self._offenders:
                doubts[OFFENDER].append(name)
        return doubts

    def _basis(self, chosen: Sequence[str]) -> Basis:
        """Of their latest benchmarks and reports. A refusal rests on all that were on offer."""
        names = chosen or list(self._verdicts)
        ran_at = {self._paces[name].ran_at for name in names if name in self._paces}
        with self._fleet.database.read() as connection:
            dates = dates_of(connection, ran_at, self._fleet.clock())
            heard = nodes.span_of_last_reports(connection, names)
            simulated = node_status.is_any_simulated(connection, names)
        return basis_of([*dates.values(), *heard], self._unseen(chosen), simulated)

    def _unseen(self, names: Sequence[str]) -> Iterator[str]:
        yield SLURM_UNSEEN
        if unmeasured := sum(name not in self._paces for name in names):
            yield f"The speed of {counted(unmeasured, 'node')}, never benchmarked."
        if unplaced := sum(name not in self._switches for name in names):
            yield (
                f"The switches of {counted(unplaced, 'node')}. "
                "Set `topology`, or run `preflight fabric` on them."
            )


def _why_refused(verdict: Verdict) -> str:
    if verdict.state in ("healthy", "degraded"):
        return "out of service in Slurm"
    first = verdict.problems[0]
    return (
        "drained, and not yet returned"
        if first.code == "drained"
        else f"{verdict.state}: {first.check}"
    )


def _hardware_of(inventory: Inventory) -> str:
    """No more than `configuration_id` tells apart, since one inventory stands for many."""
    models = sorted({gpu.model or "GPU" for gpu in inventory.gpus})
    modes = sorted({gpu.partition for gpu in inventory.gpus if gpu.partition})
    gpus = " ".join([f"{len(inventory.gpus)} x", "/".join(models), *modes]) if models else "no GPU"
    return f"{gpus}, {counted(len(inventory.nics), 'NIC')}"


def _groups(by_why: Mapping[str, Collection[str]]) -> list[NodeGroup]:
    groups = (NodeGroup(reason=w, count=len(n), nodes=hostlist.fold(n)) for w, n in by_why.items())
    return sorted(groups, key=lambda group: (-group.count, group.reason))


router.examples = {
    SelectionQuestion: {"count": 16, "nodes": "n[001-064]", "min_busbw": 310},
    Selection: {
        "nodes": ["n005", "n006"],
        "hostlist": "n[005-006]",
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
