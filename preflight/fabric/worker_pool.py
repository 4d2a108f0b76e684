"""This node's measuring workers. Each is kept from round to round, and replaced if it fails."""

import re
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from statistics import median

from preflight.bench.fork_client import ForkServer, Message
from preflight.fabric.control_channel import TICK_SECONDS
from preflight.fabric.local_nics import Post
from preflight.fabric.messages import Result, Seat
from preflight.model.report import clip

# MERGED: What RCCL and NCCL say, with NCCL_DEBUG=INFO, about the way that they send.


# "IB" and "Socket" are built in. A plugin gives its own name: "RCCL-ANP", "AWS Libfabric".
_NETWORK = re.compile(r"NCCL INFO Using network (\S.*)")
_CHANNEL = re.compile(r"NCCL INFO .*\[(?:send|receive)\] via NET/([^/\s][^/]*)/\d+(\S*)")
_WARNING = re.compile(r"NCCL WARN (\S.*)")
# It warns of the host's settings as it starts, on good links and bad alike.
_ADVICE = re.compile(
    r"iommu=pt|NUMA auto balancing|HSA_(?!STATUS)|can lead to|recommend"
    r"|MSCCL|NET/Plugin|DMA_?BUF|kernel conf|LL cutoff|[Uu]nknown (?:GPU|arch)|deprecated"
)
_OF_THE_NETWORK = re.compile(r"NET/|ibv_|[Ss]ocket")


@dataclass
class RcclLog:
    network: str | None = None
    is_gpu_direct: bool = False
    warning: str = ""  # the network's first, or else the first; the rest follow from it

    def read(self, line: str) -> None:
        if found := _NETWORK.search(line) or _CHANNEL.search(line):
            self.network = clip(found[1], 64)
            self.is_gpu_direct |= "/GDRDMA" in found[0]
        elif (found := _WARNING.search(line)) and not _ADVICE.search(found[1]):
            is_network, was_network = map(_OF_THE_NETWORK.search, (found[1], self.warning))
            if not self.warning or (is_network and not was_network):
                self.warning = clip(found[1], 500)

    @property
    def is_tcp(self) -> bool:
        return self.network == "Socket"

    @property
    def transport(self) -> str:
        return (self.network or "unknown") + "/GDRDMA" * self.is_gpu_direct


MEASURE_SECONDS = 1.0
LEAVING_SHARE = 0.2  # of a deadline, for a worker to leave its last group


class Hand:
    """One worker. It is `starting`, `ready`, `joining`, `joined`, `measuring` or `leaving`."""

    def __init__(self, workers: ForkServer, post: Post, size: int, sweeps: bool) -> None:
        self.post, self.log, self.state = post, RcclLog(), "starting"
        self.child = workers.start(
            "between_nodes.reduce",
            post.environment,
            self.log.read,
            gpu=post.gpu,
            size=size,
            sweeps=sweeps,
        )

    def result(self, message: Message | None, seconds: float) -> Result:
        """Of the step that it was at, given what it said then, if anything."""
        if self.state == "starting":
            if message:
                return Result(state="ok", free_bytes=message["free_bytes"])
            cause = self.child.ending or f"not ready within {seconds:g} s"
            return Result(state="unfit", error=f"its worker did not start: {cause}")
        transport = "TCP" if self.post.gpu is None else self.log.transport
        if self.post.needs_rdma and self.log.is_tcp:
            return Result(state="fallback", transport=transport, error=self.log.warning)
        if not message:
            cause = self.child.ending or f"still {self.state} after {seconds:g} s"
            error = "; ".join(filter(None, [cause, self.log.warning]))
            return Result(state="failed", transport=transport, error=error)
        if message["wrong"]:
            error = f"{message['wrong']} of the sums were wrong"
            return Result(state="wrong", transport=transport, error=error)
        each = median(message["samples"]) if "samples" in message else None
        smaller = message.get("smaller", [])
        return Result(state="ok", transport=transport, seconds=each, smaller=smaller)


class Crew:
    """Every method returns by its deadline. `check` may raise to cut one short."""

    def __init__(
        self,
        workers: ForkServer,
        posts: Mapping[str, Post],
        size: int,
        check: Callable[[], None],
        sweeps: bool = False,
    ) -> None:
        """With `sweeps`, workers also time smaller sizes."""
        self._workers, self._posts, self._size, self._check = workers, posts, size, check
        self._sweeps = sweeps
        self._hands: dict[str, Hand] = {}

    def prepare(self, seconds: float) -> dict[str, Result]:
        return self._start(self._posts, time.monotonic() + seconds, seconds)

    def connect(self, seats: Mapping[str, Seat], seconds: float) -> dict[str, Result]:
        start, names = time.monotonic(), [name for name in seats if name in self._posts]
        for name in self._hands.keys() & names:
            hand = self._hands[name]
            if hand.state == "leaving" and self._hear(hand, start + LEAVING_SHARE * seconds):
                hand.state = "ready"
            if hand.state != "ready" or hand.child.ending:
                self.dismiss([name])
        results = self._start(set(names) - self._hands.keys(), start + seconds, seconds)
        joining = self._hands.keys() & names
        for name in joining:
            self._hands[name].state, self._hands[name].log.warning = "joining", ""
            self._hands[name].child.tell(join=seats[name].model_dump(mode="json"))
        return results | self._finish(joining, "joined", start + seconds, seconds)

    def measure(self, names: Iterable[str], seconds: float) -> dict[str, Result]:
        joined = {name for name, hand in self._hands.items() if hand.state == "joined"}
        measuring = joined.intersection(names)
        self.dismiss(joined - measuring)  # their partners failed
        for name in measuring:
            self._hands[name].state = "measuring"
            self._hands[name].child.tell(measure=MEASURE_SECONDS)
        return self._finish(measuring, "leaving", time.monotonic() + seconds, seconds)

    def dismiss(self, names: Iterable[str] | None = None) -> None:
        for name in list(self._hands if names is None else names):
            self._hands.pop(name).child.kill()

    def _start(self, names: Iterable[str], deadline: float, seconds: float) -> dict[str, Result]:
        fresh = {
            name: Hand(self._workers, self._posts[name], self._size, self._sweeps) for name in names
        }
        self._hands |= fresh
        return self._finish(fresh, "ready", deadline, seconds)

    def _finish(
        self, names: Iterable[str], next_state: str, deadline: float, seconds: float
    ) -> dict[str, Result]:
        results = {}
        for name in names:
            hand = self._hands[name]
            results[name] = hand.result(self._hear(hand, deadline), seconds)
            hand.state = next_state
            if results[name].state != "ok":
                self.dismiss([name])
        return results

    def _hear(self, hand: Hand, deadline: float) -> Message | None:
        while True:
            is_over = bool(hand.child.ending) or time.monotonic() > deadline
            message = hand.child.next(0 if is_over else 4 * TICK_SECONDS)
            if message or is_over:
                return message
            self._check()
