"""How often the straggler rule is wrong, on simulated fleets, beside other tools' rules.

It drives the server's own analysis with the shipped defaults. A GPU is named when it is still
slow after its retest, whether its node is then blocked or degraded. Seeded, so every run prints
the same tables.

    python benchmarks/detection.py [--scale 0.1]
"""

import argparse
import gc
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import numpy as np
from peer_rules import RULES, Flags

from preflight.analysis.stragglers.cohorts import build_cohort, summarise_samples
from preflight.analysis.stragglers.offline import InMemoryCohort
from preflight.model.report import Measurement
from preflight.simulate.benchmarks import GPUS_PER_NODE, Values, draw_samples, draw_true_speeds

NAMED, BLOCKED = "Preflight names", "Preflight blocks"
TFLOPS = 680  # so that node_smoke's fixed floor of 600 is 12% below a typical GPU
GEMM = build_cohort(Measurement(metric="gemm.bf16", unit="TFLOP/s", samples=[TFLOPS]), None)
SIZES = (8, 16, 64, 512, 4096)
SPREADS = (0.001, 0.006, 0.012, 0.02)
BAD_SHARES = (0.02, 0.1, 0.3)

# What the slow GPUs have lost, run by run.
TRIALS = {
    "peers": [0.10],
    "steady": [0.0] * 30,
    "sudden": [0.0] * 5 + [0.05],
    "decay": [0.0] * 5 + [0.002 * day for day in range(1, 26)],
}


@dataclass(frozen=True)
class Case:
    trial: str
    nodes: int
    spread: float
    bad_share: float
    fleets: int


class Fleet:
    """Simulated nodes, and what each rule has concluded about them."""

    def __init__(self, random: np.random.Generator, case: Case, variant: int) -> None:
        self.random = random
        # In turn: a bad node has one slow GPU or eight; a node's GPUs are independent or alike.
        slow_gpus, shared = (1, GPUS_PER_NODE)[variant % 2], (0, 0.5)[variant // 2 % 2]
        self.healthy = draw_true_speeds(random, case.nodes, TFLOPS, case.spread, shared)
        slow = np.zeros((case.nodes, GPUS_PER_NODE), bool)
        bad_nodes = max(int(case.bad_share * case.nodes), case.bad_share > 0)
        slow[random.permutation(case.nodes)[:bad_nodes], :slow_gpus] = True
        self.slow: Flags = slow.ravel()
        self.comparer = InMemoryCohort(GEMM)
        self.ticks = itertools.count(1)
        self.ever = {rule: np.zeros(slow.size, bool) for rule in (NAMED, BLOCKED, *RULES)}

    def run(self, loss: float) -> None:
        """Every node is measured, and those that a rule suspects are measured again."""
        speeds = self.healthy * (1 - loss * self.slow)
        first, second = draw_samples(self.random, speeds), draw_samples(self.random, speeds)
        everyone = self.random.permutation(len(speeds) // GPUS_PER_NODE).tolist()
        suspects = self._measure(first, everyone)
        if suspects:
            self._measure(second, {gpu // GPUS_PER_NODE for gpu in suspects})
        medians, retests = np.median(first, axis=1), np.median(second, axis=1)
        for name, rule in RULES.items():
            flagged = rule(medians)
            self.ever[name] |= flagged & rule(np.where(flagged, retests, medians))

    def _measure(self, samples: Values, nodes: Iterable[int]) -> list[int]:
        """Gives the GPUs for which a retest is wanted."""
        rows = samples.tolist()
        for node in nodes:
            gpus, at = range(node * GPUS_PER_NODE, (node + 1) * GPUS_PER_NODE), next(self.ticks)
            self.comparer.add(
                f"n{node}", {str(g): summarise_samples(GEMM, rows[g], at) for g in gpus}, {}
            )
        found = self.comparer.evaluate().stragglers
        self.ever[NAMED][[int(each.component) for each in found if each.confirmed]] = True
        self.ever[BLOCKED][[int(each.component) for each in found if each.blocks]] = True
        return [int(each.component) for each in found if not each.confirmed]

    def score(self) -> Counter[str]:
        is_healthy_node = ~self.slow.reshape(-1, GPUS_PER_NODE).any(axis=1)
        counts = Counter(GPUs=int(self.slow.sum()), healthy=int(is_healthy_node.sum()))
        counts["nodes"] = int((~is_healthy_node).sum())
        for rule, flags in self.ever.items():
            blamed = flags.reshape(-1, GPUS_PER_NODE).any(axis=1)
            found = (flags & self.slow).reshape(-1, GPUS_PER_NODE)
            counts[f"{rule} GPUs"] = int(found.sum())
            counts[f"{rule} nodes"] = int(found.any(axis=1).sum())
            counts[f"{rule} false"] = int((blamed & is_healthy_node).sum())
        return counts


def simulate(seed: int, case: Case) -> Counter[str]:
    gc.disable()  # millions of small records, and no cycles
    random, counts = np.random.default_rng(seed), Counter[str]()
    for number in range(case.fleets):
        fleet = Fleet(random, case, seed + number)
        for loss in TRIALS[case.trial]:
            fleet.run(loss)
        counts.update(fleet.score())
    return counts


def cases(scale: float) -> Iterator[Case]:
    def grid(trial: str, nodes_per_size: int, shares: tuple[float, ...]) -> Iterator[Case]:
        for nodes, spread, share in itertools.product(SIZES, SPREADS, shares):
            fleets = scale * nodes_per_size / nodes / len(SPREADS) / len(shares)
            yield Case(trial, nodes, spread, share, math.ceil(fleets))

    yield from grid("steady", 19_000, (0,))
    yield from grid("decay", 1_000, (0.3,))
    yield from grid("sudden", 2_000, (0.3,))
    yield from grid("peers", 125_000, BAD_SHARES)


def show_found(title: str, unit: str, rows: dict[str, Counter[str]]) -> None:
    rules = (NAMED, BLOCKED, *RULES)
    _heading(title, f"Slow {unit}", *rules)
    for label, counts in rows.items():
        shares = (f"{counts[f'{rule} {unit}'] / counts[unit]:.1%}" for rule in rules)
        _row(label, f"{counts[unit]:,}", *shares)


def show_false(title: str, rows: dict[str, Counter[str]]) -> None:
    rules = (NAMED, BLOCKED, *RULES)
    _heading(title, "Healthy nodes", *rules)
    for label, counts in rows.items():
        _row(label, f"{counts['healthy']:,}", *(f"{counts[f'{rule} false']:,}" for rule in rules))


def _heading(*cells: str) -> None:
    print()
    _row(*cells)
    print("|---" * len(cells) + "|")


def _row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="simulate this share of the fleets")
    chosen = list(cases(parser.parse_args().scale))
    with ProcessPoolExecutor() as pool:
        results = dict(zip(chosen, pool.map(simulate, range(len(chosen)), chosen), strict=True))

    def total(trial: str, sizes: tuple[int, ...] = SIZES, **wanted: float) -> Counter[str]:
        matching = (
            counts
            for case, counts in results.items()
            if case.trial == trial
            and case.nodes in sizes
            and all(getattr(case, key) == value for key, value in wanted.items())
        )
        return sum(matching, Counter())

    large, small = SIZES[2:], SIZES[:2]
    found = {f"64 to 4,096 nodes, spread {s:.1%}": total("peers", large, spread=s) for s in SPREADS}
    found["64 nodes, 30% bad, spread 1.2%"] = total("peers", (64,), spread=0.012, bad_share=0.3)
    found["8 and 16 nodes, spread 1.2%"] = total("peers", small, spread=0.012)
    show_found("10% slow, no history", "GPUs", found)
    show_found("Lost 5%", "nodes", {"At once": total("sudden"), "At 0.2% a run": total("decay")})
    false = {f"{nodes:,} nodes, one run": total("peers", (nodes,)) for nodes in SIZES}
    false["64 to 4,096 nodes, spread 2%, one run"] = total("peers", large, spread=0.02)
    false["All sizes, 30 runs"] = total("steady")
    false["Beside GPUs that lose 5%"] = total("sudden") + total("decay")
    show_false("In error", false)


if __name__ == "__main__":
    main()
