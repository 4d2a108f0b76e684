"""Sends the leader's tasks to the nodes, collects the replies, and records who did not answer."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from preflight.fabric.control_channel import LeaderChannel
from preflight.fabric.messages import (
    Candidate,
    Connect,
    Hello,
    Measure,
    Prepare,
    Rendezvous,
    TaskReply,
    WorkerResult,
)
from preflight.fabric.rank_info import MAX_LEADERS
from preflight.fabric.run_record import RunRecord
from preflight.model.hostlist import fold

UNREADABLE_MESSAGE = (
    "its message could not be read; install the same version of preflight on every node"
)
NO_RESULT = WorkerResult(state="unfit", error="the node has no such worker")

WorkerId = tuple[str, str]  # a node, and the name of one of its workers
Results = dict[str, dict[str, WorkerResult]]  # by node, and then by worker


def grace_seconds(timeout: float, nodes: int) -> float:
    """Return how long after a task's deadline a node's reply may still arrive."""
    return 2 + timeout / 20 + nodes / 500


class Dispatcher:
    """Runs tasks on the nodes that said hello. A node that misses a reply is marked absent."""

    def __init__(
        self,
        channel: LeaderChannel,
        record: RunRecord,
        hellos: Mapping[str, Hello],
        leader_rank: int,
        progress: Callable[[str], None],
    ) -> None:
        self._channel = channel
        self._progress = progress
        self.record = record
        self.hellos = hellos
        self._node_ranks = {node: node_rank for node_rank, node in enumerate(record.header.nodes)}
        self._serials = itertools.count(1)
        self._leader_rank = leader_rank
        self.silent: set[int] = set()  # the ranks of nodes that stopped answering

    def prepare(
        self, nodes: Collection[str], size: int, seconds: float, is_baseline: bool = False
    ) -> Results:
        """Start the workers on these nodes, and return the results.

        Every node that still answers gets the task, even with nothing to test, because it also
        names the leader's successors.
        """
        listening = [node for node in self.hellos if self._node_ranks[node] not in self.silent]
        later = [node for node in listening if self._node_ranks[node] > self._leader_rank]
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

    def all_reduce(
        self, groups: Sequence[Sequence[WorkerId]], seconds: float, phase: str
    ) -> Results:
        """Time an all-reduce in each group of workers. `phase` goes into error messages.

        All groups connect before any of them is timed, so that the measurements overlap.
        """
        rendezvous: dict[str, dict[str, Rendezvous]] = {}
        for group in groups:
            first_node, _ = group[0]
            host = self.hellos[first_node]  # its store serves the group
            name = f"group/{self._leader_rank}/{next(self._serials)}"
            for rank, (node, worker) in enumerate(group):
                rendezvous.setdefault(node, {})[worker] = Rendezvous(
                    host=host.address, port=host.port, group=name, rank=rank, world_size=len(group)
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

    def _run_tasks(
        self,
        tasks: Mapping[str, Callable[..., Prepare | Connect | Measure]],
        workers: Mapping[str, Collection[str]],
        seconds: float,
        phase: str,
    ) -> Results:
        """Send each node its task, and return the results of those that reply in time."""
        serial = next(self._serials)
        sent = {
            self._node_ranks[node]: make_task(serial=serial, seconds=seconds)
            for node, make_task in tasks.items()
        }
        self._channel.send(sent)
        timeout = seconds + grace_seconds(seconds, len(self._node_ranks))
        replies = self._channel.collect(serial, sent, TaskReply, timeout)
        results: Results = {}
        lost = []
        for node in tasks:
            node_rank = self._node_ranks[node]
            if reply := replies.get(node_rank):
                results[node] = {
                    worker: reply.results.get(worker, NO_RESULT) for worker in workers[node]
                }
                continue
            no_reply = f"it stopped answering {phase}; check that it is up, and read its kernel log"
            reason = UNREADABLE_MESSAGE if node_rank in replies else no_reply
            self.record.mark_absent(node, None, reason)
            self.silent.add(node_rank)
            lost.append(node)
        if lost:
            self._progress(f"{fold(lost)} stopped answering")
        return results

    def _as_successor(self, node: str) -> Candidate:
        hello = self.hellos[node]
        return Candidate(
            node_rank=self._node_ranks[node],
            name=node,
            host=str(hello.address),
            port=hello.port,
            has_store=True,
        )
