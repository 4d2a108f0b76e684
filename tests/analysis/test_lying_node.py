"""Tests that one node's false figures neither block nor clear another node."""

import itertools

import numpy as np
import pytest

from preflight import Inventory, Measurement
from preflight.analysis.stragglers.checksums import checksum_row, evaluate_checksums
from preflight.analysis.stragglers.cohort_arrays import CohortTable, Member, Software
from preflight.analysis.stragglers.cohorts import build_cohort, summarise_samples
from preflight.analysis.stragglers.offline import InMemoryCohort
from preflight.model.report import Checksum
from preflight.simulate.benchmarks import draw_true_speeds
from tests.support.reports import busbw

GEMM = build_cohort(Measurement(metric="gemm.bf16", unit="TFLOP/s", samples=[1]), None)


class Fleet:
    """Honest nodes n0, n1..., at speeds around 1, and whatever the node `liar` says."""

    def __init__(self, honest, gpus=8):
        speeds = draw_true_speeds(np.random.default_rng(0), honest, 1, 0.01).reshape(honest, 8)
        self.speeds = speeds[:, :gpus]
        self.comparer, self.clock = InMemoryCohort(GEMM), itertools.count(1)

    def report(self, node, speeds, times=1, bios="usual"):
        for at in itertools.islice(self.clock, times):
            runs = {
                f"gpu{gpu}": summarise_samples(GEMM, [speed], at)
                for gpu, speed in enumerate(speeds)
            }
            self.comparer.add(node, runs, {"bios": bios})

    def run(self, nodes=None, factor=1, **options):
        for node in range(len(self.speeds)) if nodes is None else nodes:
            self.report(f"n{node}", self.speeds[node] * factor, **options)

    def suspects(self):
        """Return each honest straggler, and whether it is blocked."""
        stragglers = self.comparer.evaluate().stragglers
        return {s.node: s.blocks for s in stragglers if s.node != "liar"}


@pytest.mark.parametrize("gpus", [1, 8])
@pytest.mark.parametrize("speed", [0, 0.8, 1, 1.3, 1e30])
def test_invented_parts_do_not_outvote_the_fleet(speed, gpus):
    fleet = Fleet(4, gpus)
    fleet.speeds[0] *= 0.7
    fleet.run(times=3)
    fleet.report("liar", [speed] * 2000, times=3)
    assert fleet.suspects() == {"n0": True}


@pytest.mark.parametrize("change", [0.94, 1.5])
def test_an_invented_history_does_not_count_as_a_fleet_wide_change(change):
    fleet = Fleet(4)
    fleet.run(times=3)
    fleet.report("liar", [1 / change] * 200, times=3)
    fleet.run([0], 0.94, times=2)
    fleet.report("liar", [1] * 200, times=2)
    assert fleet.suspects() == {"n0": False}


@pytest.mark.parametrize(
    ("slow", "edge"), [(0.85, [0.9]), (0.87, [1.04, 1.05, 1.05, 1.06, 1.07, 1.08, 1.09, 1.09])]
)
def test_borderline_speeds_do_not_widen_the_margin_enough_to_hide_a_straggler(slow, edge):
    fleet = Fleet(4, gpus=len(edge))
    fleet.speeds[0] *= slow
    fleet.run(times=2)
    for nudge in np.linspace(0.97, 1.03, 25):
        fleet.report("liar", np.array(edge) * nudge)
        assert fleet.suspects() == {"n0": True}, nudge


def test_claiming_a_stragglers_version_and_loss_does_not_excuse_it():
    fleet = Fleet(8)
    fleet.run(range(1, 8))
    fleet.run([0], 0.8, times=2, bios="rare")
    fleet.report("liar", [0.8] * 8, bios="rare")
    assert fleet.suspects() == {"n0": True}


def test_claiming_to_be_fast_with_a_slow_version_blocks_no_node_that_has_it():
    fleet = Fleet(12)
    fleet.run(range(3, 12))
    fleet.run(range(3), 0.85, times=2, bios="slow")
    fleet.report("liar", [1] * 8, bios="slow")
    assert fleet.suspects() == {"n0": False, "n1": False, "n2": False}


def test_claiming_a_healthy_nodes_rare_version_does_not_raise_what_is_expected_of_it():
    fleet = Fleet(8)
    fleet.run(range(1, 8))
    fleet.run([0], times=2, bios="rare")
    fleet.report("liar", [2] * 8, bios="rare")
    assert fleet.suspects() == {}


def test_claiming_an_early_gain_does_not_make_a_busy_node_slow_for_missing_the_real_one():
    fleet = Fleet(6)
    fleet.report("liar", [1] * 8, times=3)
    fleet.report("liar", [1.2] * 8)
    fleet.run(times=3)
    fleet.run(range(5), 1.2)
    assert fleet.suspects() == {}


def test_the_first_node_to_report_does_not_choose_the_floor_of_the_others():
    def cohort(model):
        inventory = Inventory(gpus=[{"pci": "a", "device_id": "74a1", "model": model}])
        return build_cohort(Measurement(**busbw(1, params={"bytes": 2**33, "ranks": 8})), inventory)

    claims = [cohort(model) for model in ("MI300X", "MI355X", "unheard of")]
    assert [claim.floor for claim in claims] == [304, 304, None]
    assert claims[0].id != claims[2].id


def mismatched_nodes(**results):
    def member(node, values):
        checksums = (Checksum(computation="gemm", value=value) for value in values)
        rows = np.array([checksum_row(checksum, None, 0) for checksum in checksums])
        return Member(node, tuple(map(str, range(len(values)))), Software(), rows)

    suspects = evaluate_checksums(
        CohortTable([member(node, values) for node, values in results.items()])
    )
    return {result.suspect.node for result in suspects}


@pytest.mark.parametrize("flood", [["same"] * 256, [str(n) for n in range(256)]])
def test_a_flood_of_checksums_neither_outvotes_the_fleet_nor_denies_its_majority(flood):
    good = dict.fromkeys(("n1", "n2", "n3"), ["good"] * 8)
    assert mismatched_nodes(**good, corrupt=["bad"] * 8, liar=flood) == {"corrupt", "liar"}


def test_a_flood_of_checksums_makes_no_majority_where_results_always_differ():
    varied = {f"n{n}": [f"{n}.{gpu}" for gpu in range(8)] for n in range(4)}
    assert mismatched_nodes(**varied, liar=["0.0"] * 256) == set()
