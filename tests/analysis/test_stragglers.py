"""Tests the straggler rule on seeded fleets. benchmarks/detection.py measures its error rates."""

import itertools

import numpy as np
import pytest

from preflight import Inventory, Measurement
from preflight.analysis.stragglers.cohorts import build_cohort, summarise_samples
from preflight.analysis.stragglers.offline import InMemoryCohort, NodeRun, evaluate_runs
from preflight.model import hostlist
from preflight.simulate.benchmarks import draw_samples, draw_true_speeds
from tests.support.messages import in_order
from tests.support.reports import busbw

GEMM = build_cohort(Measurement(metric="gemm.bf16", unit="TFLOP/s", samples=[1]), None)


class Fleet:
    """Simulated nodes with eight GPUs each, whose true speeds and versions a test can change."""

    def __init__(self, nodes=64, spread=0.01, seed=0):
        self.random = np.random.default_rng(seed)
        self.speeds = draw_true_speeds(self.random, nodes, 650, spread).reshape(nodes, 8)
        self.versions = [{"amdgpu": "6.12", "bios": f"2.{node % 3}"} for node in range(nodes)]
        self.comparer, self.clock, self.ever_blocked = (
            InMemoryCohort(GEMM),
            itertools.count(1),
            set(),
        )

    def run(self, nodes=None, times=1):
        for _ in range(times):
            for node in range(len(self.speeds)) if nodes is None else nodes:
                at, samples = (
                    next(self.clock),
                    draw_samples(self.random, self.speeds[node]).tolist(),
                )
                runs = {
                    f"gpu{gpu}": summarise_samples(GEMM, row, at) for gpu, row in enumerate(samples)
                }
                self.comparer.add(f"n{node}", runs, dict(self.versions[node]))
            self.verdict = self.comparer.evaluate()
            self.ever_blocked |= self.blocked
        return self

    @property
    def blocked(self):
        return {(s.node, s.component) for s in self.verdict.stragglers if s.blocks}

    @property
    def confirmed(self):
        return {(s.node, s.component) for s in self.verdict.stragglers if s.confirmed}

    @property
    def alerts(self):
        return [alert.message for alert in self.verdict.alerts]


@pytest.mark.parametrize("spread", [0.001, 0.02])
def test_a_healthy_fleet_has_no_straggler_and_no_alert(spread):
    fleet = Fleet(spread=spread).run(times=8)
    assert (fleet.ever_blocked, fleet.alerts) == (set(), [])


def test_one_slow_gpu_is_named_and_confirmed_by_its_retest():
    fleet = Fleet()
    fleet.speeds[7, 3] = 650 * 0.89
    assert [s.confirmed for s in fleet.run().verdict.stragglers] == [False]
    (straggler,) = fleet.run([7]).verdict.stragglers
    assert in_order(straggler.reason, "gemm.bf16 gpu3", "11%", "511 peers", "TFLOP/s")
    assert straggler.confirmed


def test_a_third_of_the_fleet_being_slow_does_not_hide_it():
    fleet = Fleet()
    fleet.speeds[:19] *= 0.88
    assert fleet.run(times=2).blocked == {(f"n{n}", f"gpu{g}") for n in range(19) for g in range(8)}


def test_most_of_a_runs_samples_must_be_slow():
    fleet = [NodeRun(f"n{index}", [Measurement(**busbw(300))]) for index in range(20)]
    for samples, found in [([300, 299, 200, 210, 220], 0), ([300, 200, 200, 210, 220], 1)]:
        outlier = NodeRun("odd", [Measurement(**busbw(1, samples=samples))])
        assert len(evaluate_runs([*fleet, outlier]).stragglers) == found


@pytest.mark.parametrize("nodes", [1, 64])
def test_the_baseline_shows_a_loss_that_is_within_the_peers_margin(nodes):
    fleet = Fleet(nodes, spread=0.02).run(times=4)
    fastest = int(fleet.speeds[0].argmax())
    fleet.speeds[0, fastest] *= 0.95
    found = [s for s in fleet.run(times=2).verdict.stragglers if s.reference == "history"]
    assert [(s.node, s.component, s.confirmed) for s in found] == [("n0", f"gpu{fastest}", True)]
    assert fleet.blocked == set()


def test_slow_decay_does_not_become_the_new_normal():
    fleet = Fleet(16, spread=0.02)
    for _ in range(60):
        fleet.run().speeds[2, 5] *= 0.999
    assert fleet.confirmed == {("n2", "gpu5")}


def test_a_rolling_upgrade_is_one_alert_and_blocks_nobody():
    fleet = Fleet().run(times=3)
    for first in range(0, 64, 4):
        batch = range(first, first + 4)
        for node in batch:
            fleet.versions[node]["amdgpu"] = "6.14"
            fleet.speeds[node] *= 0.88
        (alert,) = fleet.run(batch, times=2).verdict.alerts
        assert (len(hostlist.expand(alert.nodes)), round(alert.loss_pct)) == (first + 4, 12)
        assert {item.version for item in fleet.verdict.stragglers} == {"amdgpu 6.14"}
    assert fleet.ever_blocked == set()


def test_a_slow_gpu_is_still_found_among_nodes_with_a_slow_version():
    fleet = Fleet()
    for node in range(16):
        fleet.versions[node]["amdgpu"] = "6.14"
    fleet.speeds[:16] *= 0.9
    fleet.speeds[3, 3] *= 0.85
    fleet.speeds[5] *= 0.85
    assert {node for node, _ in fleet.run(times=2).blocked} == {"n3", "n5"}


@pytest.mark.parametrize(("sharing", "slow"), [(1, 1), (2, 1), (8, 5), (30, 18)])
def test_a_version_excuses_slow_nodes_only_if_all_that_have_it_are_slow(sharing, slow):
    fleet = Fleet()
    for node in range(sharing):
        fleet.versions[node]["amdgpu"] = "6.14"
    fleet.speeds[:slow] *= 0.85
    assert {node for node, _ in fleet.run(times=2).blocked} == {f"n{n}" for n in range(slow)}


def test_a_version_that_is_faster_does_not_make_the_others_stragglers():
    fleet = Fleet().run(times=3)
    for node in range(48):
        fleet.versions[node]["amdgpu"] = "6.14"
    fleet.speeds[:48] *= 1.15
    assert fleet.run(times=2).ever_blocked == set()


def test_a_loss_of_the_whole_fleet_ends_as_one_alert_and_no_block():
    fleet = Fleet().run(times=3)
    fleet.speeds *= 0.85
    assert len(fleet.run(range(4), times=2).blocked) == 32  # nothing says yet that it is shared
    fleet.run(range(4, 64), times=2).run(range(4))
    (alert,) = fleet.verdict.alerts
    assert (fleet.blocked, alert.nodes, round(alert.loss_pct)) == (set(), "n[0-63]", 15)


@pytest.mark.parametrize("upgrade", [{}, {"amdgpu": "6.14"}])
def test_missing_a_fleet_wide_gain_neither_blocks_nor_clears_a_busy_node(upgrade):
    fleet = Fleet()
    fleet.speeds[62, 0] *= 0.85
    fleet.run(times=3)
    fleet.speeds *= 1.15
    for node in range(62):
        fleet.versions[node] |= upgrade
        assert fleet.run([node]).blocked == {("n62", "gpu0")}
    others = [item for item in fleet.run(range(62), times=3).verdict.stragglers if not item.blocks]
    assert fleet.blocked == {("n62", "gpu0")}
    assert {item.faster_version for item in others} == ({"amdgpu 6.14"} if upgrade else set())


def test_new_nodes_do_not_get_old_ones_blocked_for_an_earlier_shared_loss():
    fleet = Fleet().run(range(16), times=3)
    fleet.speeds *= 0.94
    fleet.run(range(16), times=2)
    fleet.clock = itertools.count(30 * 86400)
    assert fleet.run(times=5).ever_blocked == set()


@pytest.mark.parametrize("losses", [(0.09, 0.19), (0.04, 0.08)])
def test_a_loss_of_the_whole_fleet_need_not_fall_evenly(losses):
    fleet = Fleet(32).run(times=3)
    fleet.speeds *= 1 - fleet.random.uniform(*losses, fleet.speeds.shape)
    fleet.run(times=2)
    assert (fleet.ever_blocked, len(fleet.alerts)) == (set(), 1)


def test_a_versions_loss_need_not_fall_evenly():
    fleet = Fleet(32).run(times=3)
    for node in range(8):
        fleet.versions[node]["amdgpu"] = "6.14"
        fleet.speeds[node] *= 0.93 - 0.011 * node
    assert fleet.run(times=2).ever_blocked == set()


@pytest.mark.parametrize("earlier_change", [1.2, 0.9])
def test_a_second_change_of_the_whole_fleet_blocks_nobody_either(earlier_change):
    fleet = Fleet(32).run(times=3)
    fleet.speeds *= earlier_change
    fleet.run(times=3).speeds *= 0.86
    assert fleet.run(times=2).ever_blocked == set()


def test_a_version_that_nodes_ran_well_with_does_not_excuse_them():
    fleet = Fleet(32)
    for node in (0, 1):
        fleet.versions[node]["bios"] = "odd"
    fleet.run(times=3).speeds[:2] *= 0.5
    assert {node for node, _ in fleet.run(times=2).blocked} == {"n0", "n1"}


def test_a_part_that_keeps_being_slow_for_most_of_a_run_is_shown_but_not_blocked():
    fleet = [NodeRun(f"n{index}", [Measurement(**busbw(300))]) for index in range(20)]
    outlier = NodeRun("odd", [Measurement(**busbw(1, samples=[300, 299, 150, 150, 150]))])
    assert [s.blocks for s in evaluate_runs([*fleet, outlier, outlier]).stragglers] == [False]


@pytest.mark.parametrize("unit", ["ms", "ms per step", "time (ms)"])
def test_a_time_unit_means_that_lower_is_better(unit):
    times = {"quick": 80, "slow": 200} | {f"n{index}": 100 for index in range(8)}
    runs = (NodeRun(n, [Measurement(metric="m", unit=unit, samples=[t])]) for n, t in times.items())
    assert [straggler.node for straggler in evaluate_runs(runs).stragglers] == ["slow"]


def test_nics_are_compared_only_at_one_line_rate():
    def run(name, gbps):
        measurement = Measurement(metric="rdma.write_bw", component="nic", samples=[gbps / 8.4])
        return NodeRun(name, [measurement], Inventory(nics=[{"name": "nic", "rate_gbps": gbps}]))

    assert evaluate_runs(run(f"n{n}", 400 if n < 9 else 200) for n in range(12)).stragglers == []


MI300X = Inventory(gpus=[{"pci": f"0000:0{bus}:00.0", "model": "MI300X"} for bus in range(8)])
ACCEPTANCE = {"engine": "rccl-tests", "params": {"bytes": 8 * 2**30, "ranks": 8}}


def evaluate(*values, inventory=MI300X, **fields):
    measurements = (Measurement(**busbw(value, **ACCEPTANCE | fields)) for value in values)
    return evaluate_runs(NodeRun(f"n{n}", [m], inventory) for n, m in enumerate(measurements))


def test_a_lone_node_is_held_to_the_published_floor():
    result = evaluate(290)
    assert result.comparisons[0].margin_pct is None
    assert result.comparisons[0].workload == "MI300X, rccl-tests, 8 GiB, ranks=8"
    (straggler,) = result.stragglers
    assert (straggler.reference, straggler.expected) == ("floor", 304)


@pytest.mark.parametrize(
    "other",
    [
        {"engine": "torch"},
        {"params": {"bytes": 8 * 2**30, "ranks": 8, "type": "half"}},
        {"params": {"bytes": 2**30, "ranks": 8}},
        {"params": {"bytes": 8 * 2**30, "ranks": 4}},
        {"inventory": Inventory(gpus=[{"pci": "a", "model": "MI308X"}])},
        {"inventory": Inventory(gpus=[{"pci": "a", "model": "MI300X", "partition": "CPX"}])},
    ],
)
def test_a_floor_holds_for_its_exact_workload_only(other):
    assert evaluate(100, **other).stragglers == []


def test_a_floor_catches_a_loss_that_is_within_the_peers_margin():
    assert [s.reference for s in evaluate(*[316] * 20, 302).stragglers] == ["floor"]


def test_a_sweep_that_goes_past_the_floors_size_is_still_held_to_it():
    sizes = [{"bytes": gib * 2**30, "ranks": 8} for gib in (8, 16)]
    sweep = [Measurement(**busbw(200, engine="rccl-tests", params=params)) for params in sizes]
    assert evaluate_runs([NodeRun("n1", sweep, MI300X)]).stragglers[0].reference == "floor"


def test_a_fleet_under_the_floor_is_slow_and_raises_one_alert():
    result = evaluate(*[280] * 20)
    assert [item.reference for item in result.stragglers] == ["floor"] * 20
    assert [alert.nodes for alert in result.alerts] == ["n[0-19]"]


def test_only_the_largest_size_of_a_sweep_is_compared():
    def sweep(small, large):
        sizes = {1024: small, 2**30: large}
        return [Measurement(**busbw(v, params={"bytes": size})) for size, v in sizes.items()]

    fleet = [NodeRun(f"n{index}", sweep(1, 300)) for index in range(8)]
    outlier = [NodeRun("small", sweep(0.1, 300)), NodeRun("large", sweep(1, 200))]
    assert [straggler.node for straggler in evaluate_runs(fleet + outlier).stragglers] == ["large"]


@pytest.mark.parametrize("better", ["higher", "lower"])
@pytest.mark.parametrize("values", [[0] * 5, [0, 1, 1, 1, 1], [1e30, 1e-300, 0, 5, 5]])
def test_extreme_values_give_finite_figures(values, better):
    runs = [
        NodeRun(f"n{n}", [Measurement(metric="m", samples=[value], better=better)])
        for shift in range(6)
        for n, value in enumerate(values[shift // 4 :] + values[: shift // 4])
    ]
    result = evaluate_runs(runs)
    assert type(result).model_validate_json(result.model_dump_json()) == result
