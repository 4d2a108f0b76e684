"""Plays two weeks of jobs, upgrades and faults on the demo's simulated fleet."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Literal

from preflight.model import hostlist
from preflight.model.operator_overrides import Block
from preflight.model.report import JobEvent
from preflight.model.units import to_datetime
from preflight.simulate import mishaps
from preflight.simulate.node import gpu_address
from preflight.simulate.running_node import RunningNode
from preflight_cli.demo.cluster import NODES, SEED, Cluster
from preflight_server.ingest.operator_actions import OperatorActions
from preflight_server.ingest.status_updates import update_status

MINUTE, HOUR, DAY = 60, 3600, 86400
LENGTH = 14 * DAY
OPERATOR = "simulated operator"

# Every time here is in seconds before the present.
ROUNDS = (LENGTH, *(days * DAY for days in (12, 10, 8, 6, 4, 2)), 6 * HOUR)
WHOLE_SUITE_AT = (ROUNDS[0], ROUNDS[-1])
SHORT_SUITE = ("allreduce", "gemm", "hbm")

UPGRADED, UPGRADED_AT = hostlist.expand("n[001-016]"), 8 * DAY + 5 * MINUTE
OLD_ROCM, NEW_ROCM = ("6.3.3-74", "6.10.5"), ("6.4.1-83", "6.12.12")
# A rolling upgrade is under way: some nodes have it, and one is blocked while it gets it.
NEXT_ROCM, FIRST_WAVE, UPGRADING = ("7.0.1-42", "6.14.14"), hostlist.expand("n[062-064]"), "n060"
IN_REPAIR, OVERDUE, SLOWED = "n059", "n050", "n021"
GPU_HANG = f"amdgpu {gpu_address(7)}: amdgpu: GPU reset(1) failed"
OLD_FIRMWARE = "1.117.1-a-63"
OFFENDER = "n033"
OUTAGES = ((10.6 * DAY, 3 * HOUR), (6.9 * DAY, 5 * HOUR), (2.7 * DAY, 2 * HOUR))  # and how long
# A NIC fails twice between two jobs, and is then exchanged with another node's.
OLD_HOST, NEW_HOST, SWAPPED_SLOT, SWAPPED_AT = "n026", "n054", 5, 4 * DAY + 5 * MINUTE
RUNNING_JOB = 4711
RUNNING_ON, RUNNING_FOR = hostlist.expand("n[041-048]"), 4 * HOUR
PAUSING, PAUSING_SLOT = "n043", 2  # one of its ports sends far more pause frames than the rest

# The jobs that fill the time between two rounds of benchmarks.
USERS = ("pretrain", "finetune", "evals", "research")
NAMES = ("dense-70b", "moe-8x22b", "sft-8b", "ablation", "long-context", "reward-model")
SIZES = (4, 8, 8, 16)
MIN_JOB_SECONDS, MAX_JOB_SECONDS = 3 * 3600, 30 * 3600
PAUSE_SECONDS = 600, 3 * 3600

Span = tuple[float, float]


@dataclass(frozen=True)
class Job:
    """A simulated Slurm job."""

    nodes: Sequence[str]
    start: float
    end: float | None
    user: str
    name: str

    def event(self, number: int, kind: Literal["start", "end"]) -> JobEvent:
        """Return the event that the prolog or epilog would report."""
        time = to_datetime(self.end if kind == "end" and self.end else self.start)
        gpus = "0,1,2,3,4,5,6,7"
        return JobEvent(
            job=str(number), event=kind, time=time, user=self.user, name=self.name, gpus=gpus
        )


def jobs_within(
    span: Span, nodes: Sequence[str], outages: Sequence[tuple[str, Span]], rng: random.Random
) -> Iterator[Job]:
    """Yield random jobs that fill a span of time.

    An outage ends the job on its node, and no job starts there until it is over.
    """
    while nodes:
        size = rng.choice(SIZES)
        group, nodes = nodes[:size], nodes[size:]
        own_outages = sorted(outage for node, outage in outages if node in group)
        start = span[0] + rng.uniform(*PAUSE_SECONDS)
        while start + MIN_JOB_SECONDS < span[1]:
            end = free_at = min(start + rng.uniform(MIN_JOB_SECONDS, MAX_JOB_SECONDS), span[1])
            if hit := next((o for o in own_outages if o[0] < end and start < o[1]), None):
                end, free_at = hit
            if start < end:
                yield Job(group, start, end, rng.choice(USERS), rng.choice(NAMES))
            start = free_at + rng.uniform(*PAUSE_SECONDS)


@dataclass(frozen=True)
class Planted:
    """A planted fault and the state that it should cause."""

    node: str
    component: str | None
    check: str | None  # or the metric, or what has drifted
    state: str
    what: str


PLANTED = (
    Planted("n007", "ionic_3", "rdma.link", "blocked", "a NIC's port is down"),
    Planted("n019", "ionic_3", "rdma.link", "blocked", "a NIC's port is down"),
    Planted("n012", gpu_address(5), "gemm.bf16", "blocked", "a GPU was slow twice"),
    Planted("n023", gpu_address(2), "gpu.ecc", "blocked", "a GPU has uncorrectable errors"),
    Planted("n028", gpu_address(6), "pcie.width", "blocked", "a PCIe link is at half width"),
    Planted("n038", gpu_address(1), "xgmi.links", "blocked", "an XGMI link is down"),
    Planted("n038", gpu_address(4), "xgmi.links", "blocked", "an XGMI link is down"),
    Planted("n052", "ionic_6", "bench.fabric", "blocked", "a rail is slow with every partner"),
    Planted("n030", gpu_address(0), "hbm.copy", "degraded", "a GPU was slow once"),
    Planted("n045", gpu_address(3), "gpu.throttling", "degraded", "a GPU throttles under a job"),
    Planted(IN_REPAIR, gpu_address(7), "kernel.gpu", "blocked", "it is being repaired"),
    Planted(UPGRADING, None, "gate.operator", "blocked", "it is being upgraded"),
    Planted(SLOWED, gpu_address(4), "gemm.bf16", "degraded", "a GPU is slower than it was"),
    Planted("n061", None, None, "unknown", "it has stopped reporting"),
    Planted("n057", None, "nic_firmware", "healthy", "its NICs have older firmware"),
    Planted("n058", None, "nic_firmware", "healthy", "its NICs have older firmware"),
    Planted(OFFENDER, "ionic_1", "rdma.link", "healthy", "one port has failed three times"),
)


def _install_and_reboot(node: RunningNode, rocm: str, amdgpu: str) -> None:
    mishaps.install_rocm(node, rocm, amdgpu)
    node.boot(seconds_ago=20 * MINUTE)


class Scenario:
    """The schedule of what happens to which node, and when."""

    def __init__(self, cluster: Cluster, present: float) -> None:
        self._cluster, self._present = cluster, present
        self._steps: list[tuple[float, Callable[[], object]]] = []
        self._job_events: list[tuple[JobEvent, Sequence[str]]] = []  # the next one last

    def play(self) -> None:
        """Play every event in order, and leave the clock at the present."""
        self._routine()
        self._jobs()
        self._upgrade()
        self._repeat_offender()
        self._swap_nics()
        self._todays_faults()
        self._rolling_upgrade()
        self._repair()
        for ago, step in sorted(self._steps, key=lambda each: -each[0]):
            self._move_to(self._present - ago)
            step()
            self._cluster.drain_and_repair()
        self._move_to(None)
        self._cluster.check(NODES)

    def _routine(self) -> None:
        cluster = self._cluster
        for name in ("n057", "n058"):
            mishaps.install_nic_firmware(cluster.nodes[name], OLD_FIRMWARE)
        for ago in ROUNDS:
            only = () if ago in WHOLE_SUITE_AT else SHORT_SUITE
            self._at(ago, cluster.check, NODES)
            names = [name for name in NODES if name != OVERDUE or ago >= 8 * DAY]
            self._at(ago - MINUTE, cluster.benchmark, names, only)
        was_faster = cluster.nodes[SLOWED], "gemm.bf16", gpu_address(4)
        self._at(LENGTH, mishaps.set_loss, *was_faster, -0.07)
        self._at(ROUNDS[-2], mishaps.set_loss, *was_faster, 0)
        self._at(ROUNDS[0] - 3 * MINUTE, cluster.test_fabric)

    def _jobs(self) -> None:
        present, rng = self._present, random.Random(SEED)
        outages = [(OFFENDER, (present - ago, present - ago + span)) for ago, span in OUTAGES]
        jobs = [
            job
            for first, last in pairwise(ROUNDS)
            for job in jobs_within((present - first, present - last - HOUR), NODES, outages, rng)
        ]
        running = Job(RUNNING_ON, present - RUNNING_FOR, None, "pretrain", "dense-70b")
        events = [(running.event(RUNNING_JOB, "start"), running.nodes)]
        jobs.sort(key=lambda job: job.start)
        for number, job in enumerate(jobs, RUNNING_JOB - len(jobs)):
            events += [(job.event(number, kind), job.nodes) for kind in ("start", "end")]
        self._job_events = sorted(events, key=lambda each: each[0].time, reverse=True)
        self._inject(RUNNING_FOR - MINUTE, RUNNING_ON, mishaps.load_gpus, str(RUNNING_JOB))
        others = [name for name in NODES if name not in RUNNING_ON]
        self._at(RUNNING_FOR - MINUTE, self._cluster.check, others)  # to compare its congestion
        self._cluster.nodes[PAUSING].congestion.per_second["tx_pauses"][PAUSING_SLOT] *= 1000

    def _upgrade(self) -> None:
        for name in UPGRADED:
            mishaps.install_rocm(self._cluster.nodes[name], *OLD_ROCM)
            # The round that follows reports it.
            self._at(UPGRADED_AT, _install_and_reboot, self._cluster.nodes[name], *NEW_ROCM)

    def _rolling_upgrade(self) -> None:
        block = Block(by=OPERATOR, reason="rolling upgrade to ROCm 7.0.1")
        operators = [OperatorActions(self._cluster.fleet, name, OPERATOR) for name in FIRST_WAVE]
        self._at(2.2 * HOUR, self._cluster.check, FIRST_WAVE)
        self._at(15 * MINUTE, self._cluster.check, [UPGRADING])
        for operator in operators:
            self._at(3 * HOUR, operator.block, block)
            self._at(2.2 * HOUR, operator.release, "upgraded")
        self._inject(2.5 * HOUR, FIRST_WAVE, _install_and_reboot, *NEXT_ROCM)
        self._at(2.4 * HOUR, self._cluster.benchmark, FIRST_WAVE)
        self._at(
            15 * MINUTE, OperatorActions(self._cluster.fleet, UPGRADING, OPERATOR).block, block
        )

    def _repair(self) -> None:
        """Have a GPU hang, so that the server drains its node and reboots it."""
        self._inject(14 * MINUTE, [IN_REPAIR], mishaps.log_line, GPU_HANG)
        self._at(13 * MINUTE, self._cluster.upload_snapshot, IN_REPAIR)
        self._at(12.5 * MINUTE, self._cluster.check, [IN_REPAIR])
        self._at(MINUTE, self._cluster.check, [IN_REPAIR])

    def _repeat_offender(self) -> None:
        for ago, span in OUTAGES:
            self._inject(ago, [OFFENDER], partial(mishaps.set_port, up=False), 1)
            self._inject(ago - span, [OFFENDER], partial(mishaps.set_port, up=True), 1)
        ago, span = OUTAGES[-1]
        operator = OperatorActions(self._cluster.fleet, OFFENDER, OPERATOR)
        block = Block(by=OPERATOR, reason="third time for ionic_1, so its cable is being replaced")
        self._at(ago - 4 * MINUTE, operator.block, block)
        self._at(ago - span - MINUTE, operator.release, "cable replaced")

    def _swap_nics(self) -> None:
        for minutes, up in ((50, False), (40, True), (20, False), (10, True)):
            set_port = partial(mishaps.set_port, up=up)
            self._inject(SWAPPED_AT + minutes * MINUTE, [OLD_HOST], set_port, SWAPPED_SLOT)
        nodes = self._cluster.nodes  # the round that follows reports it
        self._at(SWAPPED_AT, mishaps.swap_nics, nodes[OLD_HOST], nodes[NEW_HOST], SWAPPED_SLOT)

    def _todays_faults(self) -> None:
        cluster, last_round = self._cluster, ROUNDS[-1]
        slow_gpu = cluster.nodes["n012"], "gemm.bf16", gpu_address(5), 0.12
        self._at(last_round, mishaps.set_loss, *slow_gpu)
        self._at(last_round - 6 * MINUTE, cluster.benchmark, ["n012"])
        self._at(last_round, cluster.rail_losses.update, {("n052", "ionic_6"): 0.45})
        self._at(last_round - 4 * MINUTE, cluster.test_fabric)

        self._inject(5 * HOUR, ["n028"], mishaps.narrow_pcie_link, 6)
        self._inject(3.4 * HOUR, ["n038"], mishaps.drop_xgmi_link, 1, 4)
        self._stop_reporting(2 * HOUR, "n061")
        self._inject(95 * MINUTE, ["n023"], mishaps.corrupt_memory, 2)
        self._at(95 * MINUTE, cluster.upload_snapshot, "n023")
        self._inject(47 * MINUTE, ["n045"], mishaps.overheat, 3)
        self._inject(22 * MINUTE, ["n007", "n019"], partial(mishaps.set_port, up=False), 3)

        brief_loss = cluster.nodes["n030"], "hbm.copy", gpu_address(0)
        self._inject(3 * MINUTE, ["n030"], mishaps.set_loss, *brief_loss[1:], 0.09)
        self._at(2 * MINUTE, cluster.benchmark, ["n030"])
        self._at(MINUTE, mishaps.set_loss, *brief_loss, 0)

    def _stop_reporting(self, ago: float, name: str) -> None:
        fleet = self._cluster.fleet

        def notice() -> None:
            # Not `review_due`: the other nodes' reports between two steps are not simulated.
            with fleet.database.write() as connection:
                update_status(connection, [name], fleet.settings, fleet.clock())

        self._at(ago, self._cluster.check, [name])
        self._at(ago, setattr, self._cluster.nodes[name], "is_silent", True)
        self._at(ago - fleet.settings.silent_after - MINUTE, notice)

    def _inject(
        self, ago: float, names: Sequence[str], change: Callable[..., None], *details: object
    ) -> None:
        """Schedule a fault or repair on these nodes, and the report that shows it."""
        for name in names:
            self._at(ago, change, self._cluster.nodes[name], *details)
        self._at(ago, self._cluster.check, names)

    def _at(self, ago: float, step: Callable[..., object], *arguments: object) -> None:
        self._steps.append((ago, partial(step, *arguments)))

    def _move_to(self, when: float | None) -> None:
        cluster, events = self._cluster, self._job_events
        if when != cluster.clock():
            cluster.move_to(when)
        while events and events[-1][0].time.timestamp() <= cluster.clock():
            event, names = events.pop()
            for name in names:
                cluster.nodes[name].unsent_job_events.append(event)
