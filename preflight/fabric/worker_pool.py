"""This node's fabric workers. Each is kept from round to round, and replaced if it fails."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping
from statistics import median
from typing import Literal

from preflight.bench.fork_client import ForkServer, Message
from preflight.bench.logs.transport import RcclLog
from preflight.fabric.control_channel import POLL_SECONDS
from preflight.fabric.local_nics import WorkerConfig
from preflight.fabric.messages import Rendezvous, WorkerResult

MEASURE_SECONDS = 1.0
LEAVE_SHARE = 0.2  # the share of a timeout that a worker gets to leave its last group

Results = dict[str, WorkerResult]  # by worker
WorkerState = Literal["starting", "ready", "joining", "joined", "measuring", "leaving"]


class Worker:
    """One worker process, and how far it has got."""

    def __init__(self, fork_server: ForkServer, config: WorkerConfig, sizes: list[int]) -> None:
        self.config = config
        self.log = RcclLog()
        self.state: WorkerState = "starting"
        self.child = fork_server.start(
            "between_nodes.worker", config.environment, self.log.read, gpu=config.gpu, sizes=sizes
        )

    def result(self, message: Message | None, seconds: float) -> WorkerResult:
        """Return the result of its current step. `message` is None if it did not answer."""
        if self.state == "starting":
            if message:
                return WorkerResult(state="ok", free_bytes=message["free_bytes"])
            cause = self.child.exit_reason or f"not ready within {seconds:g} s"
            return WorkerResult(state="unfit", error=f"its worker did not start: {cause}")
        transport = "TCP" if self.config.gpu is None else self.log.transport
        if self.config.needs_rdma and self.log.is_tcp:
            return WorkerResult(state="fallback", transport=transport, error=self.log.warning)
        if not message:
            cause = self.child.exit_reason or f"still {self.state} after {seconds:g} s"
            error = "; ".join(filter(None, [cause, self.log.warning]))
            return WorkerResult(state="failed", transport=transport, error=error)
        if message["wrong"]:
            error = f"{message['wrong']} of the values were wrong"
            return WorkerResult(state="wrong", transport=transport, error=error)
        seconds_each = median(message["samples"]) if "samples" in message else None
        smaller = message.get("smaller", [])
        return WorkerResult(state="ok", transport=transport, seconds=seconds_each, smaller=smaller)


class WorkerPool:
    """Runs tasks on this node's workers. Each returns a result for each worker within `seconds`.

    `check_leader` is called while a task waits, and may raise to cut it short.
    """

    def __init__(self, fork_server: ForkServer, check_leader: Callable[[], None]) -> None:
        self._fork_server = fork_server
        self._check_leader = check_leader
        self._configs: Mapping[str, WorkerConfig] = {}
        self._sizes: list[int] = []
        self._workers: dict[str, Worker] = {}

    def prepare(
        self, configs: Mapping[str, WorkerConfig], sizes: list[int], seconds: float
    ) -> Results:
        """Replace all the workers with these, which will time these sizes, the largest first."""
        self.kill()
        self._configs, self._sizes = configs, sizes
        return self._start(configs, time.monotonic() + seconds, seconds)

    def connect(self, rendezvous: Mapping[str, Rendezvous], seconds: float) -> Results:
        """Have workers join their groups. First replace any that died or is still leaving one."""
        start = time.monotonic()
        names = [name for name in rendezvous if name in self._configs]
        for name in self._workers.keys() & names:
            worker = self._workers[name]
            if worker.state == "leaving" and self._wait_for(worker, start + LEAVE_SHARE * seconds):
                worker.state = "ready"
            if worker.state != "ready" or worker.child.exit_reason:
                self.kill([name])
        results = self._start(set(names) - self._workers.keys(), start + seconds, seconds)
        joining = self._workers.keys() & names
        for name in joining:
            worker = self._workers[name]
            worker.state = "joining"
            worker.log.warning = ""
            worker.child.send(join=rendezvous[name].model_dump(mode="json"))
        return results | self._collect(joining, "joined", start + seconds, seconds)

    def measure(self, names: Iterable[str], seconds: float) -> Results:
        """Have these workers time their collectives, and kill any others that are in a group."""
        joined = {name for name, worker in self._workers.items() if worker.state == "joined"}
        measuring = joined.intersection(names)
        self.kill(joined - measuring)  # their partners failed
        for name in measuring:
            self._workers[name].state = "measuring"
            self._workers[name].child.send(measure=MEASURE_SECONDS)
        return self._collect(measuring, "leaving", time.monotonic() + seconds, seconds)

    def kill(self, names: Iterable[str] | None = None) -> None:
        """Kill these workers, or all of them."""
        for name in list(self._workers if names is None else names):
            self._workers.pop(name).child.kill()

    def _start(self, names: Collection[str], deadline: float, seconds: float) -> Results:
        for name in names:
            self._workers[name] = Worker(self._fork_server, self._configs[name], self._sizes)
        return self._collect(names, "ready", deadline, seconds)

    def _collect(
        self, names: Iterable[str], next_state: WorkerState, deadline: float, seconds: float
    ) -> Results:
        """Wait for each worker's result, move it to `next_state`, and kill it if it failed."""
        results = {}
        for name in names:
            worker = self._workers[name]
            results[name] = worker.result(self._wait_for(worker, deadline), seconds)
            worker.state = next_state
            if results[name].state != "ok":
                self.kill([name])
        return results

    def _wait_for(self, worker: Worker, deadline: float) -> Message | None:
        while True:
            is_over = bool(worker.child.exit_reason) or time.monotonic() > deadline
            message = worker.child.next_message(0 if is_over else 4 * POLL_SECONDS)
            if message or is_over:
                return message
            self._check_leader()
