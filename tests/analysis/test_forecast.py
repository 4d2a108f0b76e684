"""Tests the all-reduce model and the reliability estimates."""

import math

import pytest

from preflight.analysis.allreduce_model import AllReduceModel, TimeCurve
from preflight.analysis.fabric.attribution import attribute_faults
from preflight.analysis.forecast import (
    FaultCount,
    PastFabricRun,
    checkpoint_overhead,
    estimate_reliability,
    forecast_between_nodes,
    poisson_interval,
)
from preflight.model import units
from preflight.model.questions.forecast import failures_detail
from preflight.simulate.fabric import SimulatedFabric, leaf_switches, node_names
from tests.support.messages import mentions

DAY = 86400
SIZES = [4**power for power in range(5, 14)]


def ring_seconds(size, ranks):
    return 2 * (ranks - 1) * (5e-5 + size / ranks / 1e9)


@pytest.mark.parametrize("nodes", [2, 3, 64])
@pytest.mark.parametrize("size", [8, 300_000, 2**33])
def test_an_ideal_ring_is_forecast_exactly_at_any_size_and_group(size, nodes):
    measured = AllReduceModel(
        TimeCurve((point, ring_seconds(point, 8)) for point in SIZES), 8, 8, "gloo"
    )
    assert measured.seconds(size, nodes) == pytest.approx(ring_seconds(size, nodes))


def test_rccls_latency_grows_with_the_depth_of_a_tree_and_its_bandwidth_stays():
    measured = AllReduceModel(
        TimeCurve((point, 1e-4 + point / 1e11) for point in SIZES), 2, 16, "rccl"
    )
    assert measured.seconds(0, 128) == pytest.approx(4e-4)
    assert measured.seconds(1e12, 128) == pytest.approx(10 * 1023 / 1024 * 16 / 15, rel=1e-3)


def test_a_faulty_switch_is_left_to_its_alert_and_only_marks_the_measurement():
    def forecast(losses):
        nodes = node_names(16)
        fabric = SimulatedFabric(nodes, switches=leaf_switches(nodes, 4), losses=losses)
        run = fabric.run().with_changes(baseline=fabric.final_allreduce(16, 300))
        past = PastFabricRun(run.backend, run.bytes, attribute_faults(run, 6), nodes)
        return forecast_between_nodes(16, 2**30, [past], None).allreduce

    healthy, faulty = forecast({}), forecast({"leaf1": 0.5})
    assert healthy.cautions == faulty.cautions == []
    assert healthy.source != faulty.source


def test_a_curve_interpolates_and_ignores_a_slow_outlier():
    curve = TimeCurve([(10, 9.0), (20, 2.0), (40, 6.0), (80, 8.0)])
    assert [curve.seconds(size) for size in (1, 10, 30, 60, 120)] == [2, 2, 4, 7, 10]


@pytest.mark.parametrize(
    ("count", "interval"),
    [(0, (0, 3.6889)), (1, (0.025318, 5.5716)), (10, (4.7954, 18.390)), (100, (81.364, 121.63))],
)
def test_poisson_intervals_match_published_tables(count, interval):
    assert poisson_interval(count) == pytest.approx(interval, rel=1e-4)


def test_rates_add_up_over_nodes_and_give_the_young_daly_interval():
    result = estimate_reliability(100, FaultCount(10, 1000 * DAY), FaultCount(500, 9000 * DAY), 300)
    assert (result.source, result.mtbf.seconds, result.checkpoint_every.seconds) == (
        "set",
        DAY,
        7200,
    )
    assert result.mtbf.low == pytest.approx(10 * DAY / 18.39, rel=1e-3)
    assert result.overhead_pct == pytest.approx(100 * (1 - 1 / 12 / math.expm1(7500 / DAY)))
    assert 0.99 < checkpoint_overhead(DAY, 1) <= 1


@pytest.mark.parametrize(
    ("faults", "days", "source"), [(0, 100, "fleet"), (3, 10, "set"), (0, 5000, "set")]
)
def test_the_fleets_rate_is_used_only_if_it_fits_the_sets_own_history(faults, days, source):
    result = estimate_reliability(
        4, FaultCount(faults, days * DAY), FaultCount(100, 10_000 * DAY), 300
    )
    assert result.source == source


def test_no_faults_give_a_lower_bound_and_no_history_gives_no_estimate():
    clean = FaultCount(0, 40 * DAY)
    mtbf = estimate_reliability(4, clean, clean, 300).mtbf
    assert (mtbf.seconds, mtbf.high) == (None, None)
    assert mtbf.low == pytest.approx(10 * DAY / -math.log(0.025))
    assert estimate_reliability(4, FaultCount(0, 0), FaultCount(100, 10_000 * DAY), 300) is None
    assert estimate_reliability(4, FaultCount(0, 60), FaultCount(0, 60), 300) is None


def test_node_days_and_sizes_are_rounded_at_unit_boundaries():
    history = FaultCount(5, 99.7 * DAY)
    assert mentions(
        failures_detail(estimate_reliability(4, history, history, 300)), "100 node-days"
    )
    assert [units.format_size(point) for point in (8, 1024)] == ["8 B", "1 KiB"]
