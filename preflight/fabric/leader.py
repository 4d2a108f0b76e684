"""What the leader does: wait for the nodes, run the rounds and the baseline, and say the result."""

import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timezone
from statistics import median
from typing import Any, Literal
from uuid import uuid4

from preflight.analysis.fabric.attribution import attribute
from preflight.analysis.fabric.planner import next_round
from preflight.fabric.control_channel import GOODBYE, HELLO, Hub
from preflight.fabric.dispatch import UNREADABLE, Results, Team, grace
from preflight.fabric.failover import LeaderLostError
from preflight.fabric.membership import draw_up, name_nodes
from preflight.fabric.messages import Beat, Hello, Release
from preflight.fabric.rank_info import Place
from preflight.fabric.request import Audience, Request
from preflight.fabric.run_record import Ledger, judge_group
from preflight.model.benchmarks import FLOOR_BYTES
from preflight.model.errors import PreflightError
from preflight.model.fabric import Baseline, FabricRun, PairTest
from preflight.model.hostlist import expand, fold
from preflight.model.report import MAX_TEXT, clip
from preflight.model.settings import Settings
from preflight.model.units import MIB, counted, size
from preflight.scheduler.factory import scheduler_for

# MERGED: One all-reduce across all the nodes that passed, as a job would run it.


ATTEMPTS = 2


def baseline_size(team: Team, nodes: Sequence[str], free_bytes: int | None) -> int:
    """Over TCP, 8 GiB would take minutes."""
    rails = team.ledger.roster.rails.values()
    if free_bytes is None or not any(rail[nodes[0]].is_rdma for rail in rails):
        return team.ledger.heading.bytes
    size = FLOOR_BYTES
    while size > max(free_bytes / 2, MIB):
        size //= 2
    return size


def measure_baseline(
    team: Team, nodes: Sequence[str], size: int, timeout: float
) -> Baseline | None:
    """One that a node drops out of says nothing about the fabric, and is done again without it."""
    for _ in range(ATTEMPTS):
        nodes = [node for node in nodes if team.ledger.is_present(node)]
        if len(nodes) > 1 and (baseline := _attempt(team, nodes, size, timeout)):
            return baseline
    return None


def _attempt(team: Team, nodes: Sequence[str], size: int, timeout: float) -> Baseline | None:
    ready = team.prepare(set(nodes), size, timeout, is_baseline=True)
    for node, results in ready.items():
        for result in results.values():
            if result.state != "ok":
                team.ledger.excuse(node, None, f"for the baseline, {result.error}")
    nodes = [node for node in nodes if team.ledger.is_present(node)]
    if len(nodes) < 2:
        return None
    group = [(node, worker) for node in nodes for worker in ready[node]]
    said = team.reduce([group], timeout * (1 + math.log2(len(group)) / 4), "during the baseline")
    if said.keys() != set(nodes):
        return None
    ranks = [said[node][worker] for node, worker in group]
    outcome, gbs = judge_group(ranks, size)
    error = _what_went_wrong(said)
    models = {team.hellos[node].gpu_model for node in nodes}
    return Baseline(
        nodes=len(nodes),
        ranks=len(group),
        bytes=size,
        gbs=gbs if outcome == "ok" else None,
        smaller=ranks[0].smaller if outcome == "ok" else [],  # the ranks agree on each time
        error=error and clip(error, MAX_TEXT),
        is_wrong=outcome == "wrong",
        gpu_model=models.pop() if len(models) == 1 and team.hellos[nodes[0]].gpus else None,
    )


def _what_went_wrong(said: Results) -> str | None:
    """The rarest complaint, since most ranks only suffer from another's fault."""
    nodes_by_error: dict[str, set[str]] = {}
    for node, results in said.items():
        for result in results.values():
            if result.state != "ok":
                error = "RCCL used TCP sockets" if result.state == "fallback" else result.error
                nodes_by_error.setdefault(error, set()).add(node)
    if not nodes_by_error:
        return None
    error, nodes = min(nodes_by_error.items(), key=lambda item: len(item[1]))
    return f"{error} (on {fold(nodes)})"


USUAL_BYTES = {"rccl": 256 * MIB, "nccl": 256 * MIB, "gloo": 4 * MIB}
LOOK_THERE = "see whether it is up, and what its own task printed"


def new_run(place: Place, **fields: Any) -> FabricRun:
    now = datetime.now(timezone.utc)
    return FabricRun(schema=1, id=uuid4(), time=now, job=place.job, rails=[], **fields)


class Leader:
    def __init__(
        self, hub: Hub, place: Place, request: Request, settings: Settings, audience: Audience
    ) -> None:
        self._hub, self._place, self._request = hub, place, request
        self._settings, self._audience, self._say = settings, audience, audience.say
        self._grace = grace(request.timeout, place.count)
        self._listening: set[int] = set()

    def lead(self) -> int:
        """Nobody is released until all is said: one task's exit may end all the others."""
        code: Literal[0, 1, 2]
        try:
            code = 0 if self._test(self._wait_for_arrivals()) else 1
        except PreflightError as error:
            self._say(str(error))
            code = 2
        self._hub.tell_all(Release(exit_code=code))
        with suppress(LeaderLostError):
            self._hub.collect(GOODBYE, self._listening, Beat, self._grace)
        return code

    def _wait_for_arrivals(self) -> dict[int, Hello | None]:
        """Those before us in line have had their deadline, and are not waited for again."""
        place, patience = self._place, self._request.timeout + self._grace
        arrived: dict[int, Hello | None] = {}
        awaited, latest = set(range(place.index, place.count)), time.monotonic()
        while awaited and time.monotonic() - latest < patience:
            missing = [index for index in range(place.count) if index not in arrived]
            if found := self._hub.fetch(HELLO, missing, Hello):
                arrived |= found
                awaited, latest = awaited - found.keys(), time.monotonic()
        self._listening = set(arrived)
        # Or a node that is itself cut off would print a second result.
        if place.index and 2 * len(arrived) <= place.count - place.index:
            raise PreflightError(
                f"the leader is gone, and only {len(arrived)} of {place.count} nodes found the "
                "next; check this node's network, and run again"
            )
        return arrived

    def _test(self, arrived: Mapping[int, Hello | None]) -> bool:
        """Whether all is well."""
        request, min_loss_pct = self._request, self._settings.min_loss_pct
        team, notes, is_storable = self._form_team(arrived)
        ledger = team.ledger
        ready = team.prepare(team.hellos, ledger.heading.bytes, request.timeout)
        ledger.note(ready)
        while pairs := next_round(run := ledger.run(), request.rounds, min_loss_pct):
            self._run_round(team, run.rounds + 1, pairs)
        verdict = attribute(run, min_loss_pct)
        if len(passing := expand(verdict.passing) if verdict.passing else []) > 1:
            free = [r.free_bytes for node in passing for r in ready[node].values() if r.free_bytes]
            count = baseline_size(team, passing, min(free, default=None))
            self._say(f"baseline: {size(count)} across {len(passing)} nodes")
            baseline = measure_baseline(team, passing, count, request.timeout)
            run = ledger.run().model_copy(update={"baseline": baseline})
            verdict = attribute(run, min_loss_pct)
        self._listening -= team.silent
        self._hub.check()
        self._audience.show(verdict.model_copy(update={"notes": [*notes, *verdict.notes]}))
        if is_storable:
            self._audience.store(run)
        return verdict.is_clean

    def _form_team(self, arrived: Mapping[int, Hello | None]) -> tuple[Team, list[str], bool]:
        place, request = self._place, self._request
        heard = _with_leaders_address({i: h for i, h in sorted(arrived.items()) if h}, place.index)
        names, shared = name_nodes(heard, place)
        hellos = {names[index]: hello for index, hello in heard.items()}
        roster = draw_up(hellos, request.rails)
        switches, notes = scheduler_for(self._settings).find_switches(names, request.topology)
        heading = new_run(
            place,
            simulated=any(hello.simulated for hello in hellos.values()),
            backend=roster.backend,
            bytes=request.size or USUAL_BYTES[roster.backend],
            nodes=names,
            switches=switches,
            oversubscription=request.oversubscription,
        )
        ledger = Ledger(heading, roster)
        for index, name in enumerate(names):
            if index not in heard:
                ledger.excuse(name, None, self._why_unheard(index, index in arrived))
        if shared:
            notes.append(
                f"Several ranks call themselves {fold(shared)}, so each has its rank added, and "
                "the run is not stored. Start one task per node, or give each its own --node."
            )
        self._say(
            f"{len(heard)} of {place.count} nodes, {counted(len(roster.rails), 'rail')} "
            f"({', '.join(roster.rails)}), {size(heading.bytes)} over {roster.backend}"
        )
        team = Team(self._hub, ledger, hellos, place.index, self._say)
        return team, [*roster.notes, *notes], not shared

    def _why_unheard(self, index: int, has_arrived: bool) -> str:
        if has_arrived:
            return UNREADABLE
        if index < self._place.index:
            return f"it was to lead the run, but never arrived or stopped answering; {LOOK_THERE}"
        return f"it did not arrive within {self._request.timeout:g} s of the others; {LOOK_THERE}"

    def _run_round(
        self, team: Team, number: int, pairs: Mapping[str, list[tuple[str, str]]]
    ) -> None:
        start, ledger = time.monotonic(), team.ledger
        # With gloo the CPUs move the data, and rails that shared them would measure the CPUs.
        batches = [[rail] for rail in pairs] if ledger.heading.backend == "gloo" else [[*pairs]]
        tests = []
        for rails in batches:
            planned = [(rail, pair) for rail in rails for pair in pairs[rail]]
            planned = [(rail, pair) for rail, pair in planned if all(map(ledger.is_present, pair))]
            groups = [[(node, rail) for node in pair] for rail, pair in planned]
            said = team.reduce(groups, self._request.timeout, f"in round {number}")
            ledger.note(said)
            for rail, pair in planned:
                ends = {node: said.get(node, {}).get(rail) for node in pair}
                if test := ledger.record(number, rail, ends):
                    tests.append((rail, test))
        self._say(f"round {number}: {_summary(tests)} ({time.monotonic() - start:.1f} s)")


def _with_leaders_address(hellos: dict[int, Hello], leader: int) -> dict[int, Hello]:
    """The leader reaches itself by loopback, so only the others know its useful address."""
    dialled = Counter(hello.dialled for index, hello in hellos.items() if index != leader)
    if leader in hellos and dialled:
        address = dialled.most_common(1)[0][0]
        return hellos | {leader: hellos[leader].model_copy(update={"address": address})}
    return hellos


def _summary(tests: list[tuple[str, PairTest]]) -> str:
    parts = [counted(len(tests), "test")]
    if good := [(rail, test) for rail, test in tests if test.outcome == "ok"]:
        rail, slowest = min(good, key=lambda each: each[1].gbs)
        parts.append(f"median {median(test.gbs for _, test in good):.3g} GB/s")
        parts.append(f"slowest {slowest.gbs:.3g} ({slowest.first} with {slowest.second}, {rail})")
    if len(good) < len(tests):
        parts.append(f"{len(tests) - len(good)} failed")
    return ", ".join(parts)
