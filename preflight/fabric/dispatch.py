"""The nodes as the leader sees them: it gives orders, and names whoever does not answer."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from preflight.fabric.control_channel import Hub
from preflight.fabric.messages import (
    Answer,
    Candidate,
    Connect,
    Hello,
    Measure,
    Prepare,
    Result,
    Seat,
)
from preflight.fabric.rank_info import MOST_LEADERS
from preflight.fabric.run_record import Ledger
from preflight.model.hostlist import fold

UNREADABLE = "its message could not be read; install the same version of preflight on every node"
NO_RESULT = Result(state="unfit", error="it has no such worker")

Worker = tuple[str, str]  # a node, and the name of one of its workers
Results = dict[str, dict[str, Result]]  # by node, and then by worker


def grace(timeout: float, nodes: int) -> float:
    """How long after its own deadline a node's answer may still come."""
    return 2 + timeout / 20 + nodes / 500


class Team:
    def __init__(
        self,
        hub: Hub,
        ledger: Ledger,
        hellos: Mapping[str, Hello],
        leader: int,
        say: Callable[[str], None],
    ) -> None:
        self._hub, self._say, self.ledger, self.hellos = hub, say, ledger, hellos
        self._index = {node: index for index, node in enumerate(ledger.heading.nodes)}
        self._serials, self._leader = itertools.count(1), leader
        self.silent: set[int] = set()

    def prepare(
        self, nodes: Collection[str], size: int, seconds: float, is_baseline: bool = False
    ) -> Results:
        """Every node that listens is told who leads next, even one that has nothing to test."""
        listening = [node for node in self.hellos if self._index[node] not in self.silent]
        later = [node for node in listening if self._index[node] > self._leader][: MOST_LEADERS - 1]
        heirs = [self._as_heir(node) for node in later]
        orders, workers = {}, {}
        for node in listening:
            devices = self.ledger.devices_of(node) if node in nodes else {}
            is_in_it = is_baseline and bool(devices)
            ranks = [str(gpu) for gpu in range(self.hellos[node].gpus or 1)]
            workers[node] = ranks if is_in_it else list(devices)
            names = self.ledger.heading.nodes if node in later else []
            interface = self.hellos[node].interface
            orders[node] = partial(
                Prepare,
                devices=devices,
                interface=interface and interface.name,
                bytes=size,
                is_baseline=is_in_it,
                heirs=heirs,
                names=names,
            )
        return self._ask(orders, workers, seconds, "while its workers started")

    def reduce(self, groups: Sequence[Sequence[Worker]], seconds: float, when: str) -> Results:
        """All groups connect first, and only then measure, so that they really overlap."""
        seats: dict[str, dict[str, Seat]] = {}
        for group in groups:
            host, name = self.hellos[group[0][0]], f"group/{self._leader}/{next(self._serials)}"
            for rank, (node, worker) in enumerate(group):
                seats.setdefault(node, {})[worker] = Seat(
                    host=host.address, port=host.port, group=name, rank=rank, ranks=len(group)
                )
        orders = {node: partial(Connect, seats=own) for node, own in seats.items()}
        joined = self._ask(orders, seats, seconds, when)

        going_on: dict[str, list[str]] = {node: [] for node in joined}
        for group in groups:
            if all(node in joined and joined[node][name].state == "ok" for node, name in group):
                for node, worker in group:
                    going_on[node].append(worker)
        measures = {node: partial(Measure, workers=names) for node, names in going_on.items()}
        measured = self._ask(measures, going_on, seconds, when)
        return {node: joined[node] | results for node, results in measured.items()}

    def _ask(
        self,
        orders: Mapping[str, Callable[..., Prepare | Connect | Measure]],
        workers: Mapping[str, Collection[str]],
        seconds: float,
        when: str,
    ) -> Results:
        serial = next(self._serials)
        sent = {self._index[n]: make(serial=serial, seconds=seconds) for n, make in orders.items()}
        self._hub.send(sent)
        patience = seconds + grace(seconds, len(self._index))
        answers = self._hub.collect(serial, sent, Answer, patience)
        results, lost = {}, []
        for node in orders:
            index = self._index[node]
            if answer := answers.get(index):
                results[node] = {w: answer.results.get(w, NO_RESULT) for w in workers[node]}
                continue
            gone = f"it stopped answering {when}; see whether it is up, and its kernel log"
            self.ledger.excuse(node, None, UNREADABLE if index in answers else gone)
            self.silent.add(index)
            lost.append(node)
        if lost:
            self._say(f"{fold(lost)} stopped answering")
        return results

    def _as_heir(self, node: str) -> Candidate:
        hello, index = self.hellos[node], self._index[node]
        address = str(hello.address)
        return Candidate(index=index, name=node, host=address, port=hello.port, is_served=True)
