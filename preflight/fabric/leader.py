"""The leader of a run: it waits for the nodes, has them tested, and sends them the exit code."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from statistics import mode
from uuid import uuid4

from preflight.fabric.control_channel import GOODBYE, HELLO, LeaderChannel, LeaderLostError
from preflight.fabric.dispatch import UNREADABLE_MESSAGE, Dispatcher, RunRecord, grace_seconds
from preflight.fabric.membership import build_membership, name_nodes, placeholder_name
from preflight.fabric.messages import Finish, Heartbeat, Hello
from preflight.fabric.startup import FabricRequest, RankInfo
from preflight.model.base_record import MAX_TEXT, clip
from preflight.model.errors import PreflightError
from preflight.model.fabric import FabricRun
from preflight.model.hostlist import fold
from preflight.model.units import MIB, format_count, format_size
from preflight.scheduler.topology import Switches

DEFAULT_BYTES = {"rccl": 256 * MIB, "nccl": 256 * MIB, "gloo": 4 * MIB}

# What a command does on the leader once the nodes have arrived: test them, and print the result.
RunTests = Callable[[Dispatcher], Finish]
# Returns the switches above these nodes, and notes for the user.
FindSwitches = Callable[[Sequence[str]], tuple[Switches, list[str]]]


@dataclass
class Leader:
    """Coordinates one run from the start. A successor starts again with a new `Leader`."""

    channel: LeaderChannel
    rank_info: RankInfo
    request: FabricRequest
    find_switches: FindSwitches
    progress: Callable[[str], None]  # also gets the reason if the run fails

    def __post_init__(self) -> None:
        self._grace = grace_seconds(self.request.timeout, self.rank_info.node_count)
        # A successor waits only for nodes that were already running.
        self._arrival_timeout = self.request.timeout
        if not self.rank_info.node_rank:
            self._arrival_timeout = self.rank_info.start_timeout(self.request.timeout)
        self._listening: set[int] = set()  # the ranks of nodes that will say goodbye

    def lead(self, run_tests: RunTests) -> int:
        """Run the tests, and return the exit code, which every other node is sent too.

        No node finishes until the result is printed, since one task's exit can end the others.
        """
        try:
            dispatcher = self._make_dispatcher(self._wait_for_hellos())
            finish = run_tests(dispatcher)
        except LeaderLostError:
            raise
        except PreflightError as error:
            self.progress(str(error))
            return self._finish(Finish(exit_code=2, summary=clip(str(error), MAX_TEXT)))
        except Exception:
            self._finish(Finish(exit_code=2))  # or a successor would blame this node for our bug
            raise
        self._listening -= dispatcher.silent
        return self._finish(finish)

    def _finish(self, finish: Finish) -> int:
        self.channel.broadcast(finish)
        with suppress(LeaderLostError):
            self.channel.collect(GOODBYE, self._listening, Heartbeat, self._grace)
        return finish.exit_code

    def _wait_for_hellos(self) -> dict[int, Hello | None]:
        """Return each node's hello by node rank, or None if it is unreadable.

        Earlier candidates for leader have had their timeout, and are not waited for again.
        """
        rank_info = self.rank_info
        timeout = self._arrival_timeout + self._grace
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

    def _make_dispatcher(self, arrived: Mapping[int, Hello | None]) -> Dispatcher:
        """Return a dispatcher for the nodes that arrived, with the others marked absent."""
        rank_info, request, progress = self.rank_info, self.request, self.progress
        by_rank = {node_rank: hello for node_rank, hello in sorted(arrived.items()) if hello}
        # The leader knows only its loopback, so it gets the address at which most nodes reached it.
        own = rank_info.node_rank
        reached_at = [hello.leader_address for rank, hello in by_rank.items() if rank != own]
        if own in by_rank and reached_at:
            by_rank[own] = by_rank[own].with_changes(address=mode(reached_at))
        names, duplicates = name_nodes(by_rank, rank_info)
        hellos = {names[node_rank]: hello for node_rank, hello in by_rank.items()}
        membership = build_membership(hellos, request.rails)
        switches, notes = self.find_switches(names)
        header = FabricRun(
            schema=1,
            id=uuid4(),
            time=datetime.now(timezone.utc),
            job=rank_info.job,
            simulated=any(hello.simulated for hello in hellos.values()),
            backend=membership.backend,
            bytes=request.size or DEFAULT_BYTES[membership.backend],
            nodes=names,
            switches=switches,
            oversubscription=request.oversubscription,
            rails=[],
        )
        record = RunRecord(header, membership, is_storable=len(names) > 1 and not duplicates)
        for node_rank, name in enumerate(names):
            if node_rank not in by_rank:
                reason, is_fault = self._explain_absence(node_rank, name, node_rank in arrived)
                record.mark_absent(name, None, reason, is_fault=is_fault)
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
        membership.notes += notes
        return Dispatcher(self.channel, record, hellos, rank_info.node_rank, progress)

    def _explain_absence(self, node_rank: int, name: str, has_arrived: bool) -> tuple[str, bool]:
        """Return why a node takes no part, and whether that is its fault."""
        if has_arrived:
            return UNREADABLE_MESSAGE, False
        if self.rank_info.is_pod and name == placeholder_name(node_rank):  # it may have no node yet
            return (
                "its pod did not start in time; see its events and log, or raise --timeout",
                False,
            )
        if node_rank < self.rank_info.node_rank:
            cause = "it should have led the run, but never arrived or stopped answering"
        else:
            cause = f"it did not arrive within {self.request.timeout:g} s of the others"
        return f"{cause}; check that it is up, and read its task's output", True
