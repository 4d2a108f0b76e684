"""The projection against real runs: published ones, and small ones on this machine's CPU."""

from statistics import median

import pytest

from preflight.analysis.projection.cluster import cluster_from_reports
from tests.support.processes import require
from tests.support.real_projection import compare_memory, compare_step_time
from tests.support.reports import busbw, report
from tests.support.training_runs import calibration_pairs, published_runs


@pytest.mark.slow
def test_published_runs_fit_and_their_speed_and_memory_are_within_a_tenth(captures):
    runs = published_runs(captures)
    assert [str(run) for run in runs if not run.project().fits] == []
    for source in ("llm-foundry", "torchtitan", "Primus"):
        assert median(abs(run.error()) for run in runs if run.source == source) <= 0.1
    given = [run for run in runs if run.gib]
    said = [run.project().memory_gib.total for run in given]
    assert given
    assert said == pytest.approx([run.gib for run in given], rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("changed", ["GPU count", "sequence length"])
def test_calibrated_on_one_run_others_are_within_a_twentieth(captures, changed):
    pairs = [pair for kind, *pair in calibration_pairs(published_runs(captures)) if kind == changed]
    assert median(abs(other.error(measured=known.as_measured())) for known, other in pairs) <= 0.05


@pytest.mark.slow
def test_tensor_memory_is_within_a_twentieth_of_real_training():
    speeds = [busbw(1, metric="gemm.bf16", unit="TFLOP/s"), busbw(1, metric="hostmem.copy")]
    inventory = {"numa_nodes": [{"id": 0, "memory_bytes": 2**34}]}
    cluster = cluster_from_reports([report(measurements=speeds, inventory=inventory)])
    cases = [("GPT-2", "none"), ("Llama", "full"), ("Mixtral", "none")]
    said, real = zip(*compare_memory(cluster, cases), strict=True)
    assert said == pytest.approx(real, rel=0.05)


@pytest.mark.slow
@pytest.mark.alone
def test_the_step_of_two_gloo_ranks_over_a_rate_limited_link_is_within_15_percent(tmp_path):
    require("tc", root=True)
    ((said, real),) = compare_step_time(tmp_path, ["Llama"], megabits=200)
    assert said.step_seconds == pytest.approx(real, rel=0.15)
