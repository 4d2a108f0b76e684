"""The leader of a fabric run: it waits for the nodes, runs the tests, and reports the verdict.

The tests are rounds of all-reduces between pairs of nodes, and then the baseline: one all-reduce
across all the nodes that passed, as a job would run it.
"""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import partial
from statistics import median, mode
from typing import Any, Literal
from uuid import uuid4

from preflight.analysis.fabric.attribution import attribute_faults
from preflight.analysis.fabric.planner import plan_next_round
from preflight.fabric.control_channel import GOODBYE, HELLO, LeaderChannel, LeaderLostError
from preflight.fabric.dispatch import (
    UNREADABLE_MESSAGE,
    Dispatcher,
    Results,
    RunRecord,
    evaluate_group,
    grace_seconds,
)
from preflight.fabric.membership import build_membership, name_nodes
from preflight.fabric.messages import Finish, Heartbeat, Hello
from preflight.fabric.startup import FabricRequest, RankInfo, RunOutput
from preflight.model.base_record import MAX_TEXT, clip
from preflight.model.benchmarks import FLOOR_BYTES
from preflight.model.errors import PreflightError
from preflight.model.fabric import FabricRun, FinalAllReduce, PairTest
from preflight.model.hostlist import expand, fold
from preflight.model.settings import Settings
from preflight.model.units import MIB, format_count, format_size
from preflight.scheduler.factory import scheduler_for

DEFAULT_BYTES = {"rccl": 256 * MIB, "nccl": 256 * MIB, "gloo": 4 * MIB}


def new_run(rank_info: RankInfo, **fields: Any) -> FabricRun:
    """Return a run that starts now, with these fields and no results yet."""
    now = datetime.now(timezone.utc)
    return FabricRun(schema=1, id=uuid4(), time=now, job=rank_info.job, rails=[], **fields)


@dataclass
class Leader:
    """Coordinates one run from the start. A successor starts again with a new `Leader`."""

    channel: LeaderChannel
    rank_info: RankInfo
    request: FabricRequest
    settings: Settings
    output: RunOutput

    def __post_init__(self) -> None:
        self._grace = grace_seconds(self.request.timeout, self.rank_info.node_count)
        self._listening: set[int] = set()  # the ranks of nodes that will say goodbye

    def lead(self) -> int:
        """Run the tests, and return the exit code, which every other node is sent too.

        No node finishes until the result is printed, since one task's exit can end the others.
        """
        code: Literal[0, 1, 2]
        try:
            code = 0 if self._run_tests(self._wait_for_hellos()) else 1
        except PreflightError as error:
            self.output.progress(str(error))
            code = 2
        self.channel.broadcast(Finish(exit_code=code))
        with suppress(LeaderLostError):
            self.channel.collect(GOODBYE, self._listening, Heartbeat, self._grace)
        return code

    def _wait_for_hellos(self) -> dict[int, Hello | None]:
        """Return each node's hello by node rank, or None if it is unreadable.

        Earlier candidates for leader have had their timeout, and are not waited for again.
        """
        rank_info = self.rank_info
        timeout = self.request.timeout + self._grace
        arrived: dict[int, Hello | None] = {}
        awaited = set(range(rank_info.node_rank, rank_info.node_count))
        last_arrival_at = time.monotonic()
        while awaited and time.monotonic() - last_arrival_at < timeout:
            missing = [rank for rank in range(rank_info.node_count) if rank not in arrived]
            if found := self.channel.fetch(HELLO, missing, Hello):
                arrived |= found
                awaited -= found.keys()
                last_arrival_at = time.monotonic()
        self._listening = set(arrived)
        # A successor needs a majority, or a node that is itself cut off would also lead.
        if rank_info.node_rank and 2 * len(arrived) <= rank_info.node_count - rank_info.node_rank:
            raise PreflightError(
                f"the leader is gone, and only {len(arrived)} of {rank_info.node_count} nodes "
                "reached its successor; check this node's network, and run again"
            )
        return arrived

    def _run_tests(self, arrived: Mapping[int, Hello | None]) -> bool:
        """Run the rounds and the baseline, report the verdict, and return whether it is clean."""
        request, min_loss_pct = self.request, self.settings.min_loss_pct
        dispatcher, notes, is_storable = self._make_dispatcher(arrived)
        record = dispatcher.record
        ready = dispatcher.prepare(dispatcher.hellos, record.header.bytes, request.timeout)
        record.add_results(ready)
        while pairs := plan_next_round(run := record.to_run(), request.rounds, min_loss_pct):
            self._run_round(dispatcher, run.rounds + 1, pairs)
        verdict = attribute_faults(run, min_loss_pct)
        passing = expand(verdict.passing) if verdict.passing else []
        if len(passing) > 1:
            results = [result for node in passing for result in ready[node].values()]
            free = [result.free_bytes for result in results if result.free_bytes]
            size = _baseline_size(dispatcher, passing, min(free, default=None))
            self.output.progress(f"baseline: {format_size(size)} across {len(passing)} nodes")
            # If a node drops out, try once more without it.
            attempt = partial(_measure_baseline, dispatcher, passing, size, request.timeout)
            baseline = attempt() or attempt()
            run = record.to_run().with_changes(baseline=baseline)
            verdict = attribute_faults(run, min_loss_pct)
        self._listening -= dispatcher.silent
        self.channel.check_still_leader()
        self.output.show(verdict.with_changes(notes=[*notes, *verdict.notes]))
        if is_storable:
            self.output.store(run)
        return verdict.is_clean

    def _make_dispatcher(
        self, arrived: Mapping[int, Hello | None]
    ) -> tuple[Dispatcher, list[str], bool]:
        """Return a dispatcher, notes for the verdict, and whether the run may be stored."""
        rank_info, request, progress = self.rank_info, self.request, self.output.progress
        by_rank = {node_rank: hello for node_rank, hello in sorted(arrived.items()) if hello}
        # The leader knows only its loopback, so it gets the address at which most nodes reached it.
        own = rank_info.node_rank
        reached_at = [hello.leader_address for rank, hello in by_rank.items() if rank != own]
        if own in by_rank and reached_at:
            by_rank[own] = by_rank[own].with_changes(address=mode(reached_at))
        names, duplicates = name_nodes(by_rank, rank_info)
        hellos = {names[node_rank]: hello for node_rank, hello in by_rank.items()}
        membership = build_membership(hellos, request.rails)
        switches, notes = scheduler_for(self.settings).find_switches(names, request.topology)
        header = new_run(
            rank_info,
            simulated=any(hello.simulated for hello in hellos.values()),
            backend=membership.backend,
            bytes=request.size or DEFAULT_BYTES[membership.backend],
            nodes=names,
            switches=switches,
            oversubscription=request.oversubscription,
        )
        record = RunRecord(header, membership)
        for node_rank, name in enumerate(names):
            if node_rank not in by_rank:
                reason = self._absence_reason(node_rank, has_arrived=node_rank in arrived)
                record.mark_absent(name, None, reason)
        if duplicates:
            notes.append(
                f"Several ranks have the name {fold(duplicates)}, so each has its rank added, and "
                "the run is not stored. Start one task per node, or give each its own --node."
            )
        rails = f"{format_count(len(membership.rails), 'rail')} ({', '.join(membership.rails)})"
        progress(
            f"{len(by_rank)} of {rank_info.node_count} nodes, {rails}, "
            f"{format_size(header.bytes)} over {membership.backend}"
        )
        dispatcher = Dispatcher(self.channel, record, hellos, rank_info.node_rank, progress)
        return dispatcher, [*membership.notes, *notes], not duplicates

    def _absence_reason(self, node_rank: int, has_arrived: bool) -> str:
        if has_arrived:
            return UNREADABLE_MESSAGE
        if node_rank < self.rank_info.node_rank:
            cause = "it should have led the run, but never arrived or stopped answering"
        else:
            cause = f"it did not arrive within {self.request.timeout:g} s of the others"
        return f"{cause}; check that it is up, and read its task's output"

    def _run_round(
        self, dispatcher: Dispatcher, number: int, pairs: Mapping[str, list[tuple[str, str]]]
    ) -> None:
        """Test the pairs of one round, which are given by rail."""
        start = time.monotonic()
        record = dispatcher.record
        # With gloo the CPUs move the data, so rails run one at a time and do not compete for them.
        batches = [[rail] for rail in pairs] if record.header.backend == "gloo" else [[*pairs]]
        tests = []
        for rails in batches:
            planned = [(rail, pair) for rail in rails for pair in pairs[rail]]
            planned = [(rail, pair) for rail, pair in planned if all(map(record.is_present, pair))]
            groups = [[(node, rail) for node in pair] for rail, pair in planned]
            results = dispatcher.all_reduce(groups, self.request.timeout, f"in round {number}")
            record.add_results(results)
            for rail, pair in planned:
                ends = {node: results.get(node, {}).get(rail) for node in pair}
                if test := record.add_test(number, rail, ends):
                    tests.append((rail, test))
        seconds = time.monotonic() - start
        self.output.progress(f"round {number}: {_summarise_round(tests)} ({seconds:.1f} s)")


def _summarise_round(tests: list[tuple[str, PairTest]]) -> str:
    parts = [format_count(len(tests), "test")]
    if passed := [(rail, test) for rail, test in tests if test.outcome == "ok"]:
        rail, slowest = min(passed, key=lambda rail_test: rail_test[1].gbs)
        parts.append(f"median {median(test.gbs for _, test in passed):.3g} GB/s")
        parts.append(f"slowest {slowest.gbs:.3g} ({slowest.first} with {slowest.second}, {rail})")
    if len(passed) < len(tests):
        parts.append(f"{len(tests) - len(passed)} failed")
    return ", ".join(parts)


def _baseline_size(dispatcher: Dispatcher, nodes: Sequence[str], free_bytes: int | None) -> int:
    """Return the floor's 8 GiB, halved until it fits in GPU memory.

    Over TCP that would take minutes, so there the size of the pair tests is used.
    """
    rails = dispatcher.record.membership.rails.values()
    if free_bytes is None or not any(rail[nodes[0]].is_rdma for rail in rails):
        return dispatcher.record.header.bytes
    size = FLOOR_BYTES
    while size > max(free_bytes / 2, MIB):
        size //= 2
    return size


def _measure_baseline(
    dispatcher: Dispatcher, nodes: Sequence[str], size: int, timeout: float
) -> FinalAllReduce | None:
    """Time one all-reduce across those nodes that are present, or return None if one drops out."""
    nodes = [node for node in nodes if dispatcher.record.is_present(node)]
    if len(nodes) < 2:
        return None
    ready = dispatcher.prepare(set(nodes), size, timeout, is_baseline=True)
    for node, by_worker in ready.items():
        for result in by_worker.values():
            if result.state != "ok":
                dispatcher.record.mark_absent(node, None, f"for the baseline, {result.error}")
    nodes = [node for node in nodes if dispatcher.record.is_present(node)]
    if len(nodes) < 2:
        return None
    group = [(node, worker) for node in nodes for worker in ready[node]]
    seconds = timeout * (1 + math.log2(len(group)) / 4)  # a larger group is slower to connect
    results = dispatcher.all_reduce([group], seconds, "during the baseline")
    if results.keys() != set(nodes):
        return None
    ranks = [results[node][worker] for node, worker in group]
    outcome, gbs = evaluate_group(ranks, size)
    error = _likeliest_error(results)
    models = {dispatcher.hellos[node].gpu_model for node in nodes}
    return FinalAllReduce(
        nodes=len(nodes),
        ranks=len(group),
        bytes=size,
        gbs=gbs if outcome == "ok" else None,
        smaller=ranks[0].smaller if outcome == "ok" else [],  # the same on every rank
        error=clip(error, MAX_TEXT) if error else None,
        is_wrong=outcome == "wrong",
        gpu_model=models.pop() if len(models) == 1 and dispatcher.hellos[nodes[0]].gpus else None,
    )


def _likeliest_error(results: Results) -> str | None:
    """Return the rarest error with its nodes, since most ranks only suffer from another's fault."""
    nodes_by_error: dict[str, set[str]] = {}
    for node, by_worker in results.items():
        for result in by_worker.values():
            if result.state != "ok":
                error = "RCCL used TCP sockets" if result.state == "fallback" else result.error
                nodes_by_error.setdefault(error, set()).add(node)
    if not nodes_by_error:
        return None
    error, nodes = min(nodes_by_error.items(), key=lambda item: len(item[1]))
    return f"{error} (on {fold(nodes)})"
