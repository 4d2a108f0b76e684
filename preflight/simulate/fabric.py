"""Simulates a fabric with planted faults, and runs the real test planner on it."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from uuid import UUID

from preflight.analysis.fabric.planner import plan_next_round
from preflight.model.benchmarks import bus_factor
from preflight.model.fabric import DEFAULT_ROUNDS, FabricRun, FinalAllReduce, PairTest, Rail
from preflight.model.settings import MIN_LOSS_PCT
from preflight.model.units import MIB

RING_EFFICIENCY, LEVEL_SECONDS = 0.97, 25e-6


def node_names(count: int) -> list[str]:
    """Return the names n001, n002 and so on."""
    digits = max(3, len(str(count)))
    return [f"n{number:0{digits}}" for number in range(1, count + 1)]


def leaf_switches(nodes: Sequence[str], size: int) -> dict[str, list[str]]:
    """Return the switches above each node: `size` nodes to a leaf, and all under one spine."""
    return {node: [f"leaf{index // size}", "spine"] for index, node in enumerate(nodes)}


@dataclass
class SimulatedFabric:
    """A simulated fabric. A loss is a fraction of the speed, and a loss of 1 fails the test."""

    nodes: list[str]
    rails: Sequence[str] = ("ionic_0",)
    switches: dict[str, list[str]] = field(default_factory=dict)
    # Keyed by node, or by switch for its uplink. A (name, rail) key affects only that rail.
    losses: Mapping[str | tuple[str, str], float] = field(default_factory=dict)
    partner_share: float = 1.0  # the fraction of partners with which a faulty node is slow
    stray_share: float = 0.0  # the fraction of pairs that are slow without any faulty part
    stray_losses: tuple[float, float] = (0.2, 0.6)
    spread: float = 0.01
    gbs: float = 48.0
    seed: int = 0

    def measure(self, rail: str, first: str, second: str, round_number: int) -> PairTest:
        """Simulate one pair's test. As on a real fabric, a slow pair is slow in every round."""
        rng = random.Random(f"{self.seed} {rail} {sorted((first, second))}")
        stray = rng.uniform(*self.stray_losses)
        if rng.random() >= self.stray_share:
            stray = 0
        parts = [node for node in sorted((first, second)) if rng.random() < self.partner_share]
        parts += set(self.switches.get(first, ())) ^ set(self.switches.get(second, ()))
        faults = (self.losses.get(key, 0) for part in parts for key in (part, (part, rail)))
        loss = max([stray, *faults])
        noise = [rng.gauss(1, self.spread) for _ in range(round_number)][-1]
        gbs = self.gbs * (1 - loss) * max(noise, 0.01)
        return PairTest(round_number, first, second, "ok" if gbs else "failed", gbs)

    def run(self, max_rounds: int = DEFAULT_ROUNDS, *, knows_switches: bool = True) -> FabricRun:
        """Simulate a fabric run, with the rounds that the real planner asks for."""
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
        while plan := plan_next_round(run, max_rounds, MIN_LOSS_PCT):
            round_number = run.rounds + 1
            for rail in run.rails:
                rail.tests.extend(
                    self.measure(rail.name, *pair, round_number) for pair in plan[rail.name]
                )
        return run

    def final_allreduce(self, nodes: int, ceiling_gbs: float) -> FinalAllReduce:
        """Simulate the final all-reduce, which the links inside a node limit to `ceiling_gbs`."""
        rng = random.Random(self.seed)
        ranks = nodes * len(self.rails)
        factor = bus_factor("allreduce", ranks)
        bandwidth = RING_EFFICIENCY * min(self.gbs * len(self.rails), ceiling_gbs) * 1e9
        latency = LEVEL_SECONDS * (1 + math.log2(nodes))
        *smaller, (size, seconds) = (
            (size, (latency + size * factor / bandwidth) * rng.gauss(1, self.spread))
            for size in (2**power for power in range(11, 34, 2))
        )
        gbs = size * factor / seconds / 1e9
        return FinalAllReduce(nodes=nodes, ranks=ranks, bytes=size, gbs=gbs, smaller=smaller)
