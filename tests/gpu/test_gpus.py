"""The checks, the liveness test and every benchmark, on real GPUs that nothing else is using."""

from statistics import median
from threading import Event

import pytest

from preflight.bench.gpu_liveness import check_gpu_liveness
from preflight.bench.torch_results import theoretical_peak
from preflight.model.benchmarks import BENCHMARKS
from tests.support.benchmarks import after_each_call
from tests.support.checking import is_bug, problems, statuses

pytestmark = pytest.mark.gpu

HOLD_MEMORY = """
import time, torch
held = torch.ones(2**28, device="cuda")
print("holding", flush=True)
time.sleep(600)
"""


def test_the_checks_can_read_the_gpus(checked, record, record_property):
    record_property("gpus", [(gpu.model, gpu.partition) for gpu in checked.inventory.gpus])
    record_property("nics", [(nic.driver, nic.firmware) for nic in checked.inventory.nics])
    record_property("software", checked.inventory.software)
    # The kernel log and the site's scripts may say anything.
    record(f for f in checked.findings if f.area in ("gpu", "xgmi", "pcie", "rdma", "ainic"))
    assert [finding.check for finding in checked.findings if is_bug(finding)] == []
    for check in ("gpu.presence", "gpu.driver", "gpu.temperature", "gpu.vram_leak"):
        assert "pass" in statuses(checked, check), check


def test_every_gpu_is_alive(checked, inspector, settings, record):
    addresses = [gpu.pci for gpu in checked.inventory.gpus]
    findings = check_gpu_liveness(inspector.facts, addresses, settings.bench_python, Event())
    record(findings)
    assert {finding.status.value for finding in findings} - {"skip"} == {"pass"}


def test_the_quick_level_finds_no_problem(bench):
    assert problems(bench()) == {}


@pytest.mark.parametrize("spec", BENCHMARKS.values(), ids=BENCHMARKS)
def test_each_benchmark_passes_with_figures_under_the_peak(spec, bench, inspector):
    report = bench(spec.name)
    findings = [finding for finding in report.findings if finding.check == spec.check]
    if statuses(report, spec.check) == {"skip"}:
        pytest.skip(findings[0].message)
    assert [finding.message for finding in findings if finding.status.is_problem] == []
    if not (spec.is_collective and "skip" in statuses(report, spec.check)):  # on part of the node
        assert {measurement.metric for measurement in report.measurements} == set(spec.metrics)
    for measurement in report.measurements:
        peak = theoretical_peak(measurement, inspector.facts.gpus.devices)
        assert 0 < median(measurement.samples) <= (peak or float("inf"))


def test_two_runs_give_the_same_checksums(bench, record_property):
    first, second = (bench("checksum", "fp8", "train").checksums for _ in range(2))
    record_property("checksums", sorted({(c.computation, c.value) for c in first}))
    assert first == second != []


def test_the_memory_test_finds_a_planted_flip(bench):
    report = bench("memtest", patch=after_each_call("torch.Tensor.bitwise_not_", "result[7] ^= 1"))
    assert statuses(report, "bench.memtest") - {"skip"} == {"fail"}


def test_another_process_makes_the_figures_invalid(bench, settings, processes):
    holder = processes.start("holder", *settings.bench_python, "-c", HOLD_MEMORY)
    holder.wait_for_output("holding\n", timeout=180)
    report = bench("gemm")
    invalid = [f for f in report.findings if f.check == "bench.gemm" and f.status != "skip"]
    assert {(f.code, "invalid" in f.message) for f in invalid} == {("inconclusive", True)}
    assert report.measurements == []
