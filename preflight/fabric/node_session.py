"""One node's part in a run: it finds the leader, runs its tasks, and leads if it must."""

import os
import signal
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from ipaddress import ip_address
from threading import Thread

from preflight.bench.fork_client import ForkServer
from preflight.bench.plan import sweep_sizes, unpartitioned_model
from preflight.bench.process import GPU_ENVIRONMENT
from preflight.checks.base import Node
from preflight.checks.facts import gather_facts
from preflight.fabric.control_channel import (
    HELLO,
    LOOPBACK,
    LeaderChannel,
    LeaderContact,
    LeaderLostError,
    MemberChannel,
    find_leader,
    open_store,
)
from preflight.fabric.leader import FindSwitches, Leader, RunTests
from preflight.fabric.local_nics import LocalNics
from preflight.fabric.messages import (
    Candidate,
    Connect,
    Finish,
    Heartbeat,
    Hello,
    Measure,
    Prepare,
    SelfTest,
    TaskReply,
)
from preflight.fabric.node_tests import NodeTests
from preflight.fabric.startup import MAX_LEADERS, FabricRequest, RankInfo
from preflight.fabric.worker_pool import Results, WorkerPool
from preflight.machine import open_machine
from preflight.model.errors import PreflightError
from preflight.model.profile import Profile
from preflight.model.settings import Settings
from preflight.scheduler.factory import batch_scheduler_for


def join_run(
    rank_info: RankInfo,
    request: FabricRequest,
    settings: Settings,
    profile: Profile,
    progress: Callable[[str], None],
    find_switches: FindSwitches,
    run_tests: RunTests,
) -> int:
    """Take part in the run until it ends, and return this node's exit code.

    Only the leader calls `find_switches` and `run_tests`.
    """
    node = Node(gather_facts(open_machine(None, quick=True), profile), profile)
    name = settings.node or node.facts.identity.name
    try:
        with ForkServer(settings.bench_python, GPU_ENVIRONMENT) as fork_server:
            fork_server.wait_until_started()
            member = Member(fork_server, node, name, rank_info, settings, request.timeout)
            with closing(member.tests):
                code = _lead_or_follow(
                    member, request, settings, progress, find_switches, run_tests
                )
            # Once one task exits with 1, the launcher may end the rest, and hide their exit codes.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            return code
    except PreflightError as error:  # name the node, since the output of many may be mixed
        raise PreflightError(f"{name}: {error}") from error


class Member:
    """Runs the leader's tasks on this node. The leader's own node has one too."""

    def __init__(
        self,
        fork_server: ForkServer,
        node: Node,
        name: str,
        rank_info: RankInfo,
        settings: Settings,
        timeout: float,
    ) -> None:
        self.fork_server = fork_server
        self._name = name
        self._timeout = timeout
        self.rank_info = rank_info  # without Slurm, the leader tells us its successors
        # This node's groups rendezvous here, so the leader's store need not serve every worker.
        store, port = open_store(fork_server, 0, timeout)
        if port is None:
            raise PreflightError(f"torch cannot open a TCP port: {store.exit_reason or 'it hangs'}")
        self._port = port
        if rank_info.node_count == 1:  # it leads from that store, and needs no agreed port
            own = Candidate(node_rank=0, name=name, host=LOOPBACK, port=port, has_store=True)
            self.rank_info = replace(rank_info, candidates=[own], from_slurm=False)
        self._problem = None
        lister = fork_server.start("devices.list_gpus")
        if not (listed := lister.next_message(timeout)):
            cause = lister.exit_reason or f"no answer within {timeout:g} s"
            self._problem = f"torch cannot list its GPUs ({cause}); run `preflight check` there"
        lister.kill()
        self._nics = LocalNics(node, listed["gpus"] if listed else [])
        self._is_rocm = bool(listed and listed["is_rocm"])
        self.tests = NodeTests(self._nics, settings)

    def follow(self, leader: LeaderContact) -> Finish:
        """Say hello to the leader, run its tasks, and return the outcome that it sends."""
        channel = MemberChannel(self.fork_server, leader, self.rank_info, self._timeout)
        with closing(channel):
            channel.send(HELLO, self._hello(leader))
            try:
                finish = self._run_tasks(channel)
            except LeaderLostError:
                # A node that was marked absent may wake up after the run has ended.
                for message in channel.unread():
                    if isinstance(message, Finish):
                        return message
                raise
            channel.say_goodbye()
            return finish

    def _run_tasks(self, channel: MemberChannel) -> Finish:
        """Answer each task until the leader ends the run. No worker is left afterwards."""
        pool = WorkerPool(self.fork_server, channel.check_leader)
        try:
            while not isinstance(message := channel.receive(), Finish):
                if not isinstance(message, Heartbeat):
                    channel.send(message.serial, self._answer(pool, message))
        finally:
            pool.kill()
        return message

    def _answer(self, pool: WorkerPool, task: Prepare | Connect | Measure | SelfTest) -> TaskReply:
        match task:
            case Prepare():
                return TaskReply(results=self._prepare(pool, task))
            case Connect():
                return TaskReply(results=pool.connect(task.rendezvous, task.seconds))
            case Measure():
                return TaskReply(results=pool.measure(task.workers, task.seconds))
            case SelfTest():  # half of the time, since a busy node may be late with its reply
                return TaskReply(self_test=self.tests.result(task.run, task.seconds / 2))

    def _prepare(self, pool: WorkerPool, task: Prepare) -> Results:
        if not self.rank_info.from_slurm:
            self.rank_info = replace(self.rank_info, candidates=task.successors, names=task.names)
        nics = replace(self._nics, interface=task.interface)
        configure = nics.baseline_workers if task.is_baseline else nics.rail_workers
        sizes = sweep_sizes(task.bytes) if task.is_baseline else [task.bytes]
        return pool.prepare(configure(task.devices), sizes, task.seconds)

    def _hello(self, leader: LeaderContact) -> Hello:
        nics, facts = self._nics, self._nics.node.facts
        return Hello(
            name=self._name,
            address=ip_address(leader.own_address),
            leader_address=ip_address(leader.address),
            port=self._port,
            devices=nics.devices(),
            gpus=len(nics.visible),
            cpus=len(os.sched_getaffinity(0)),
            is_rocm=self._is_rocm,
            has_gpus=bool(facts.known_gpus),
            gpu_model=unpartitioned_model(facts.known_gpus),
            simulated=facts.identity.simulated,
            problem=self._problem,
        )


def _lead_or_follow(
    member: Member,
    request: FabricRequest,
    settings: Settings,
    progress: Callable[[str], None],
    find_switches: FindSwitches,
    run_tests: RunTests,
) -> int:
    """Lead or follow under one leader after another, until one finishes the run."""
    fork_server, rank_info, timeout = member.fork_server, member.rank_info, request.timeout
    candidates, wait = rank_info.candidates, rank_info.start_timeout(timeout)
    failure = f"{_describe(candidates[0])} did not answer within {wait:g} s"
    for _ in range(MAX_LEADERS):
        if not (contact := find_leader(candidates, rank_info, wait, batch_scheduler_for(settings))):
            break
        leader, wait = contact.candidate, timeout
        try:
            if leader.node_rank != rank_info.node_rank:
                finish = member.follow(contact)
                # A Job that fails deletes the pods that still run, with the leader's log perhaps.
                if rank_info.is_pod and finish.summary:
                    progress(finish.summary)
                return finish.exit_code
            with closing(LeaderChannel(fork_server, contact, rank_info, timeout)) as channel:
                if leader.node_rank:
                    progress(f"{failure}, so {leader.name} takes over, and starts again")
                Thread(target=_follow_own_leader, args=(member, contact), daemon=True).start()
                return Leader(channel, rank_info, request, find_switches, progress).lead(run_tests)
        except LeaderLostError as error:
            fork_server.raise_if_ended()
            failure = f"{_describe(leader)} {error}"
        rank_info = member.rank_info
        candidates = [later for later in rank_info.candidates if later.node_rank > leader.node_rank]
    suspects = "that node" if rank_info.from_slurm else "that node, MASTER_ADDR and MASTER_PORT"
    if rank_info.is_pod:  # a pod is not ready while its init containers run
        suspects = "that pod, and that its headless Service has publishNotReadyAddresses: true"
    raise PreflightError(
        f"{failure}, and no other node could take over; check {suspects}, or raise --timeout"
    )


def _follow_own_leader(member: Member, contact: LeaderContact) -> None:
    with suppress(LeaderLostError, PreflightError):  # the leader notices these itself
        member.follow(contact)


def _describe(leader: Candidate) -> str:
    return f"the leader ({leader.name}, at {leader.host}:{leader.port})"
