"""How often `preflight fabric` names the right nodes on simulated fabrics, beside other rules.

It drives the command's own planner and attribution, with the shipped defaults. Seeded, so every run
prints the same figures, apart from the times.

    python benchmarks/localisation.py [--scale 0.1]
"""

import argparse
import math
import random
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

from pairing_rules import RULES, Blame

from preflight.analysis.fabric.attribution import attribute_faults
from preflight.model.fabric import DEFAULT_ROUNDS, PairTest
from preflight.model.settings import MIN_LOSS_PCT
from preflight.simulate.fabric import SimulatedFabric, leaf_switches, node_names

OURS = "Preflight"
SIZES = (16, 64, 256, 1024, 4096)
LOSSES = (0.2, 0.6)  # of faulty nodes and of unlucky pairs alike
NODES_PER_SIZE = 100_000
LEAF = 4


@dataclass(frozen=True)
class Scenario:
    name: str
    sizes: tuple[int, ...] = SIZES
    effort: float = 0.2
    bad_share: float = 0.02
    stray_share: float = 0.1
    partner_share: float = 1
    rounds: int = DEFAULT_ROUNDS
    rails: int = 1
    uplink: str = ""  # "known" or "hidden": one leaf's is slow


BY_SIZE = Scenario("2% bad nodes, 10% slow pairs", effort=2)
SCENARIOS = (
    Scenario("Nothing slow", bad_share=0, stray_share=0),
    Scenario("2% bad nodes, no slow pairs", stray_share=0),
    Scenario("Slow with 80% of partners", partner_share=0.8),
    Scenario("The same, with 2% slow pairs", partner_share=0.8, stray_share=0.02),
    Scenario("The same, with 10% and `--rounds 12`", partner_share=0.8, rounds=12),
    Scenario("30% slow pairs", stray_share=0.3),
    Scenario("One bad rail of 8", sizes=SIZES[:3], rails=8),
    Scenario("17 nodes", sizes=(17,), effort=1),
    Scenario("4 nodes", sizes=(4,)),
    Scenario("8 nodes", sizes=(8,)),
    Scenario("A slow uplink, with topology", sizes=SIZES[:2], bad_share=0, uplink="known"),
    Scenario("A slow uplink, without", sizes=SIZES[:2], bad_share=0, uplink="hidden"),
)


def simulate(scenario: Scenario, size: int, seed: int) -> tuple[SimulatedFabric, set[str]]:
    chance, nodes = random.Random(f"{size} {seed}"), node_names(size)
    rails = [f"ionic_{number}" for number in range(scenario.rails)]
    bad = [node for node in nodes if chance.random() < scenario.bad_share]
    losses: dict[str | tuple[str, str], float] = {
        (node, chance.choice(rails)): chance.uniform(*LOSSES) for node in bad
    }
    fabric = SimulatedFabric(
        nodes,
        rails,
        switches=leaf_switches(nodes, LEAF) if scenario.uplink else {},
        losses=losses | ({"leaf1": chance.uniform(*LOSSES)} if scenario.uplink else {}),
        partner_share=scenario.partner_share,
        stray_share=scenario.stray_share,
        stray_losses=LOSSES,
        seed=seed,
    )
    return fabric, set(bad)


def trial(scenario: Scenario, size: int, seed: int) -> dict[str, Counter[str]]:
    fabric, bad = simulate(scenario, size, seed)
    run = fabric.run(scenario.rounds, knows_switches=scenario.uplink != "hidden")
    verdict = attribute_faults(run, MIN_LOSS_PCT)
    blames: dict[str, Blame] = {OURS: ({c.node for c in verdict.culprits if c.node}, run.rounds)}
    if scenario.rails == 1 and size % 2 == 0:
        blames |= {name: rule(fabric) for name, rule in RULES.items()}
    tallies = {
        name: Counter(
            {"bad": len(bad), "found": len(blamed & bad), f"rounds {rounds}": 1}
            | {"healthy": size - len(bad), "false": len(blamed - bad)}
        )
        for name, (blamed, rounds) in blames.items()
    }
    tallies[OURS]["suspected"] = len({suspect.node for suspect in verdict.inconclusive} & bad)
    wider = {culprit.component for culprit in verdict.culprits if not culprit.node}
    if scenario.uplink:
        for tally in tallies.values():
            tally["bad"] = 1
        tallies[OURS]["found"] = bool(wider) if scenario.uplink == "hidden" else wider == {"leaf1"}
    else:
        tallies[OURS].update(runs=1, wider=bool(wider))
    return tallies


def tally(
    pool: ProcessPoolExecutor, scenario: Scenario, sizes: Iterable[int], scale: float
) -> dict[str, Counter[str]]:
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for size in sizes:
        count = math.ceil(NODES_PER_SIZE * scale * scenario.effort / size)
        arguments = [scenario] * count, [size] * count, range(count)
        for tallies in pool.map(trial, *arguments, chunksize=math.ceil(count / 16)):
            for name, each in tallies.items():
                totals[name].update(each)
    return totals


def print_row(label: str, totals: dict[str, Counter[str]]) -> None:
    ours = totals[OURS]
    rounds = sorted(int(key.split()[1]) for key in ours if key.startswith("rounds"))
    span = f"{rounds[0]} to {rounds[-1]}" if len(rounds) > 1 else str(rounds[0])
    wider = f"{100 * ours['wider'] / ours['runs']:.1f}%" if ours["runs"] else ""
    cells = [figures(totals[name]) if name in totals else "" for name in (OURS, *RULES)]
    suspected = f"{100 * ours['suspected'] / ours['bad']:.1f}%" if ours["suspected"] else ""
    print("|", " | ".join([label, cells[0], suspected, span, wider, *cells[1:]]), "|", flush=True)


def figures(total: Counter[str]) -> str:
    found = f"{100 * total['found'] / total['bad']:.1f}%" if total["bad"] else "-"
    return f"{found}, {1e4 * total['false'] / total['healthy']:.{1 if total['false'] else 0}f}"


def print_time(size: int, rails: int) -> None:
    """Time the planner and the analysis, and compare that with simulating the measurements."""
    fabric, _ = simulate(Scenario("", rails=rails), size, seed=0)
    fabric.switches = leaf_switches(fabric.nodes, 32)
    start = time.process_time()
    run = fabric.run()
    planned = time.process_time()
    attribute_faults(run, MIN_LOSS_PCT)
    attributed = time.process_time()
    tests: list[PairTest] = [
        fabric.measure(rail.name, test.first, test.second, test.round)
        for rail in run.rails
        for test in rail.tests
    ]
    making = time.process_time() - attributed
    print(
        f"{size} nodes, {rails} rails, {len(tests)} tests: {planned - start - making:.1f} s to "
        f"plan {run.rounds} rounds, {attributed - planned:.1f} s to attribute, "
        f"{making:.1f} s to simulate"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="of the number of runs")
    scale = parser.parse_args().scale
    print("Each cell: faults found, healthy nodes blamed per 10,000\n")
    headings = ["", OURS, "Only suspected", "Rounds", "Runs that blame the fabric", *RULES]
    print("|", " | ".join(headings), "|\n|" + "---|" * len(headings))
    with ProcessPoolExecutor() as pool:
        for size in SIZES:
            print_row(f"{size:,} nodes", tally(pool, BY_SIZE, [size], scale))
        for scenario in SCENARIOS:
            print_row(scenario.name, tally(pool, scenario, scenario.sizes, scale))
    print()
    for rails in (1, 8):
        print_time(4096, rails)


if __name__ == "__main__":
    main()
