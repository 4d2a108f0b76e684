"""Sends the leader's tasks to the nodes, and records their results and who is absent."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import mean, multimode

from preflight.fabric.control_channel import LeaderChannel
from preflight.fabric.membership import Membership
from preflight.fabric.messages import (
    Candidate,
    Collective,
    Connect,
    Hello,
    Measure,
    Prepare,
    Rendezvous,
    SelfTest,
    TaskReply,
    WorkerResult,
)
from preflight.fabric.startup import MAX_LEADERS
from preflight.model.base_record import MAX_TEXT, clip
from preflight.model.benchmarks import bus_factor
from preflight.model.fabric import Absence, FabricRun, Outcome, PairTest, Rail
from preflight.model.hostlist import fold
from preflight.model.verification import NodeResult

FALLBACK_MESSAGE = (
    "RCCL used TCP sockets instead of RDMA{}; run `preflight check` in the job's environment, and "
    "check NCCL_IB_DISABLE, NCCL_NET and the container's /dev/infiniband"
)
UNREADABLE_MESSAGE = (
    "its message could not be read; install the same version of preflight on every node"
)
NO_RESULT = WorkerResult(state="unfit", error="the node has no such worker")

WorkerId = tuple[str, str]  # a node, and the name of one of its workers
Results = dict[str, dict[str, WorkerResult]]  # by node, and then by worker
Tasks = Mapping[str, Callable[..., Prepare | Connect | Measure | SelfTest]]  # by node


def evaluate_group(
    results: Sequence[WorkerResult], collective: Collective, size: int
) -> tuple[Outcome, float]:
    """Return the outcome and bus bandwidth in GB/s of a collective, from its ranks' results."""
    if any(result.state == "wrong" for result in results):
        return "wrong", 0
    times = [result.seconds for result in results if result.state == "ok" and result.seconds]
    if len(times) < len(results):
        return "failed", 0
    return "ok", size * bus_factor(collective, len(results)) / mean(times) / 1e9


class RunRecord:
    """Collects results as they arrive, and turns them into a `FabricRun`."""

    def __init__(self, header: FabricRun, membership: Membership, is_storable: bool) -> None:
        self.header = header  # the run without its rails and absences
        self.membership = membership
        self.is_storable = is_storable  # it tests links, between nodes whose names are their own
        self.absences = {(absence.node, absence.rail): absence for absence in membership.absences}
        self._tests: dict[str, list[PairTest]] = defaultdict(list)
        self._transports: dict[str, dict[str, str]] = defaultdict(dict)
        self._errors: dict[str, dict[str, str]] = defaultdict(dict)

    def mark_absent(
        self,
        node: str,
        rail: str | None,
        reason: str,
        is_fault: bool = False,
        is_fallback: bool = False,
    ) -> None:
        """Take a node off one rail, or off all if `rail` is None. The first reason is kept."""
        reason = clip(reason, MAX_TEXT)
        absence = Absence(
            node=node, rail=rail, reason=reason, is_fault=is_fault, is_fallback=is_fallback
        )
        self.absences.setdefault((node, rail), absence)

    def is_present(self, node: str, rail: str | None = None) -> bool:
        """Return whether the node still takes part, and does so on `rail` if one is given."""
        return (node, None) not in self.absences and (node, rail) not in self.absences

    def devices_for(self, node: str) -> dict[str, str]:
        """Return the node's device on each rail on which it takes part."""
        rails = self.membership.rails.items()
        return {rail: devices[node].name for rail, devices in rails if self.is_present(node, rail)}

    def add_results(self, results: Mapping[str, Mapping[str, WorkerResult]]) -> None:
        """Record each worker's transport, and mark those absent that cannot test their rail."""
        for node, by_rail in results.items():
            for rail, result in by_rail.items():
                may_replace = result.transport != "unknown" or node not in self._transports[rail]
                if result.transport and may_replace:
                    self._transports[rail][node] = result.transport
                if result.state == "unfit":
                    self.mark_absent(node, rail, result.error)
                elif result.state == "fallback":
                    cause = f" ({result.error})" if result.error else ""
                    self.mark_absent(node, rail, FALLBACK_MESSAGE.format(cause), is_fallback=True)

    def add_test(
        self, round_number: int, rail: str, ends: Mapping[str, WorkerResult | None]
    ) -> PairTest | None:
        """Record and return a pair's test, or return None if one end dropped out of it."""
        present = {node: end for node, end in ends.items() if end and self.is_present(node, rail)}
        if len(present) < 2:
            return None
        first, second = present
        outcome, gbs = evaluate_group([*present.values()], "allreduce", self.header.bytes)
        self._errors[rail] |= {node: end.error for node, end in present.items() if end.error}
        test = PairTest(round_number, first, second, outcome, gbs)
        self._tests[rail].append(test)
        return test

    def to_run(self) -> FabricRun:
        """Return the run as it stands."""
        rails = [self._to_rail(name) for name in self.membership.rails]
        return self.header.with_changes(rails=rails, absences=list(self.absences.values()))

    def _to_rail(self, name: str) -> Rail:
        devices = self.membership.rails[name]
        rates = multimode(device.gbps for device in devices.values() if device.gbps)
        # TCP between CPUs does not fill an RDMA port, so its rate would be an unfair reference.
        is_comparable = rates and self.membership.backend != "gloo"
        return Rail(
            name=name,
            link_gbps=max(rates) if is_comparable else None,
            devices={node: device.name for node, device in devices.items() if device.name != name},
            transports=Counter(self._transports[name].values()),
            errors=self._errors[name],
            tests=self._tests[name],
        )


def grace_seconds(timeout: float, nodes: int) -> float:
    """Return how long after a task's deadline a node's reply may still arrive."""
    return 2 + timeout / 20 + nodes / 500


@dataclass
class Dispatcher:
    """Runs tasks on the nodes that said hello. A node that misses a reply is marked absent."""

    channel: LeaderChannel
    record: RunRecord
    hellos: Mapping[str, Hello]
    leader_rank: int
    progress: Callable[[str], None]

    def __post_init__(self) -> None:
        self._node_ranks = {node: rank for rank, node in enumerate(self.record.header.nodes)}
        self._serials = itertools.count(1)
        self.silent: set[int] = set()  # the ranks of nodes that stopped answering

    @property
    def listening(self) -> list[str]:
        """The nodes that still answer."""
        return [node for node in self.hellos if self._node_ranks[node] not in self.silent]

    def drop(self, node: str, reason: str, is_fault: bool) -> None:
        """Send a node no more tasks, and mark it absent for this reason in place of any other."""
        self.record.absences.pop((node, None), None)
        self.record.mark_absent(node, None, reason, is_fault=is_fault)
        self.silent.add(self._node_ranks[node])

    def prepare(
        self, nodes: Collection[str], size: int, seconds: float, is_baseline: bool = False
    ) -> Results:
        """Start the workers on these nodes, and return the results.

        Every node that still answers gets the task, even with nothing to test, because it also
        names the leader's successors.
        """
        listening = self.listening
        later = [node for node in listening if self._node_ranks[node] > self.leader_rank]
        next_leaders = later[: MAX_LEADERS - 1]
        successors = [self._as_successor(node) for node in next_leaders]
        tasks, workers = {}, {}
        for node in listening:
            devices = self.record.devices_for(node) if node in nodes else {}
            is_in_baseline = is_baseline and bool(devices)
            ranks = [str(gpu) for gpu in range(self.hellos[node].gpus or 1)]
            workers[node] = ranks if is_in_baseline else list(devices)
            names = self.record.header.nodes if node in next_leaders else []
            interface = self.hellos[node].interface
            tasks[node] = partial(
                Prepare,
                devices=devices,
                interface=interface.name if interface else None,
                bytes=size,
                is_baseline=is_in_baseline,
                successors=successors,
                names=names,
            )
        return self._run_tasks(tasks, workers, seconds, "while its workers started")

    def measure(
        self,
        groups: Sequence[Sequence[WorkerId]],
        collective: Collective,
        size: int,
        seconds: float,
        phase: str,
    ) -> Results:
        """Time a collective in each group of workers. `phase` goes into error messages.

        All groups connect before any of them is timed, so that the measurements overlap.
        """
        rendezvous: dict[str, dict[str, Rendezvous]] = {}
        for group in groups:
            first_node, _ = group[0]
            host = self.hellos[first_node]  # its store serves the group
            name = f"group/{self.leader_rank}/{next(self._serials)}"
            for rank, (node, worker) in enumerate(group):
                rendezvous.setdefault(node, {})[worker] = Rendezvous(
                    host=host.address,
                    port=host.port,
                    group=name,
                    rank=rank,
                    world_size=len(group),
                    collective=collective,
                    bytes=size,
                )
        tasks = {node: partial(Connect, rendezvous=own) for node, own in rendezvous.items()}
        joined = self._run_tasks(tasks, rendezvous, seconds, phase)

        connected: dict[str, list[str]] = {node: [] for node in joined}
        for group in groups:
            if all(node in joined and joined[node][name].state == "ok" for node, name in group):
                for node, worker in group:
                    connected[node].append(worker)
        measures = {node: partial(Measure, workers=names) for node, names in connected.items()}
        measured = self._run_tasks(measures, connected, seconds, phase)
        return {node: joined[node] | results for node, results in measured.items()}

    def test_nodes(self, nodes: Collection[str], run: int, seconds: float) -> dict[str, NodeResult]:
        """Ask these nodes for a run of their own tests, and return those that have finished."""
        tasks = dict.fromkeys(nodes, partial(SelfTest, run=run))
        replies = self._ask(tasks, seconds, "during its benchmarks")
        return {node: reply.self_test for node, reply in replies.items() if reply.self_test}

    def _run_tasks(
        self, tasks: Tasks, workers: Mapping[str, Collection[str]], seconds: float, phase: str
    ) -> Results:
        """Send each node its task, and return its workers' results if it replies in time."""
        return {
            node: {name: reply.results.get(name, NO_RESULT) for name in workers[node]}
            for node, reply in self._ask(tasks, seconds, phase).items()
        }

    def _ask(self, tasks: Tasks, seconds: float, phase: str) -> dict[str, TaskReply]:
        """Send each node its task, and return the replies that come in time."""
        serial = next(self._serials)
        sent = {
            self._node_ranks[node]: make_task(serial=serial, seconds=seconds)
            for node, make_task in tasks.items()
        }
        self.channel.send(sent)
        timeout = seconds + grace_seconds(seconds, len(self._node_ranks))
        received = self.channel.collect(serial, sent, TaskReply, timeout)
        replies = {}
        for node in tasks:
            node_rank = self._node_ranks[node]
            if reply := received.get(node_rank):
                replies[node] = reply
                continue
            no_reply = f"it stopped answering {phase}; check that it is up, and read its kernel log"
            is_lost = node_rank not in received
            self.drop(node, no_reply if is_lost else UNREADABLE_MESSAGE, is_fault=is_lost)
        if lost := tasks.keys() - replies.keys():
            self.progress(f"{fold(lost)} stopped answering")
        return replies

    def _as_successor(self, node: str) -> Candidate:
        hello, rank = self.hellos[node], self._node_ranks[node]
        host = str(hello.address)
        return Candidate(node_rank=rank, name=node, host=host, port=hello.port, has_store=True)
