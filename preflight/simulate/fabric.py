"""A made-up fabric with planted faults, and the runs that the real planner makes on it."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from uuid import UUID

from preflight.analysis.fabric.planner import next_round
from preflight.model.benchmarks import bus_factor
from preflight.model.fabric import USUAL_ROUNDS, Baseline, FabricRun, PairTest, Rail
from preflight.model.settings import MIN_LOSS_PCT
from preflight.model.units import MIB

RING_EFFICIENCY, LEVEL_SECONDS = 0.97, 25e-6


def node_names(count: int) -> list[str]:
    return [f"n{number:0{max(3, len(str(count)))}}" for number in range(1, count + 1)]


def leaves_of(nodes: Sequence[str], size: int) -> dict[str, list[str]]:
    """Leaves leaf0 and up, under one spine."""
    return {node: [f"leaf{place // size}", "spine"] for place, node in enumerate(nodes)}


@dataclass
class MadeUpFabric:
    """A loss is a share of the speed, and a loss of 1 makes the test fail."""

    nodes: list[str]
    rails: Sequence[str] = ("ionic_0",)
    switches: dict[str, list[str]] = field(default_factory=dict)
    # By node or by the switch whose uplink it is; with a rail, for that rail alone.
    losses: Mapping[str | tuple[str, str], float] = field(default_factory=dict)
    partner_share: float = 1.0  # with which a faulty node is slow
    stray_share: float = 0.0  # of pairs that are slow through nobody's fault
    stray_losses: tuple[float, float] = (0.2, 0.6)
    spread: float = 0.01
    gbs: float = 48.0
    seed: int = 0

    def measure(self, rail: str, first: str, second: str, number: int) -> PairTest:
        """As on real fabrics, a pair that was slow is slow again."""
        luck = random.Random(f"{self.seed} {rail} {sorted((first, second))}")
        stray = luck.uniform(*self.stray_losses) * (luck.random() < self.stray_share)
        parts = [node for node in sorted((first, second)) if luck.random() < self.partner_share]
        parts += set(self.switches.get(first, ())) ^ set(self.switches.get(second, ()))
        faults = (self.losses.get(key, 0) for part in parts for key in (part, (part, rail)))
        loss = max([stray, *faults])
        noise = [luck.gauss(1, self.spread) for _ in range(number)][-1]
        gbs = self.gbs * (1 - loss) * max(noise, 0.01)
        return PairTest(number, first, second, "ok" if gbs else "failed", gbs)

    def run(self, max_rounds: int = USUAL_ROUNDS, *, knows_switches: bool = True) -> FabricRun:
        run = FabricRun(
            schema=1,
            id=UUID(int=random.Random(repr(self)).getrandbits(128)),
            time=datetime.now(timezone.utc),
            simulated=True,
            backend="rccl",
            bytes=256 * MIB,
            nodes=self.nodes,
            switches=self.switches if knows_switches else {},
            rails=[Rail(name=name, link_gbps=400) for name in self.rails],
        )
        while plan := next_round(run, max_rounds, MIN_LOSS_PCT):
            number = run.rounds + 1
            for rail in run.rails:
                rail.tests.extend(
                    self.measure(rail.name, *pair, number) for pair in plan[rail.name]
                )
        return run

    def closing(self, nodes: int, ceiling_gbs: float) -> Baseline:
        """The all-reduce across so many sound nodes, whose own links allow `ceiling_gbs`."""
        ranks, luck = nodes * len(self.rails), random.Random(self.seed)
        factor = bus_factor("allreduce", ranks)
        bandwidth = RING_EFFICIENCY * min(self.gbs * len(self.rails), ceiling_gbs) * 1e9
        latency = LEVEL_SECONDS * (1 + math.log2(nodes))
        *smaller, (size, seconds) = (
            (size, (latency + size * factor / bandwidth) * luck.gauss(1, self.spread))
            for size in (2**power for power in range(11, 34, 2))
        )
        gbs = size * factor / seconds / 1e9
        return Baseline(nodes=nodes, ranks=ranks, bytes=size, gbs=gbs, smaller=smaller)
