"""Benchmark planning, the evaluation of results, and the checks under load."""

import random
from dataclasses import replace
from datetime import timedelta
from importlib import resources

import pytest

from preflight.analysis.allreduce_model import fit_alpha_beta
from preflight.analysis.published_floors import published_floor
from preflight.analysis.stragglers.offline import NodeRun, evaluate_runs
from preflight.bench import worker
from preflight.bench.memory_results import add_ecc_counts, evaluate_memory
from preflight.bench.plan import BenchRequest, Step, group_by_numa_node, make_plan
from preflight.bench.runner import LoadMonitor
from preflight.bench.torch_results import (
    WorkerRun,
    evaluate_checksums,
    evaluate_speeds,
    theoretical_peak,
)
from preflight.checks.facts import gather_facts
from preflight.checks.report_builder import make_report
from preflight.machine import open_machine
from preflight.machine.missing_readings import Gap
from preflight.model.benchmarks import BENCHMARKS, QUICK, SUSTAINED, spec_for_metric
from preflight.model.hardware import AMD, NVIDIA
from preflight.model.report import Measurement
from preflight.model.settings import Settings
from preflight.model.units import GIB
from preflight.policy.enforcement import validate_check_pattern
from preflight.simulate.benchmarks import SimulatedBench
from preflight.simulate.node import gpu_address, make_node, set_library_output
from tests.support.benchmarks import bench
from tests.support.checking import make_inspector, only_finding
from tests.support.logs import collective_log
from tests.support.messages import in_order, numbers
from tests.support.site import write_script

GPU = gpu_address(2)
DEVICE = f"/sys/bus/pci/devices/{GPU}"


@pytest.fixture
def facts(node):
    return gather_facts(open_machine(node.root))


def test_on_eight_gpus_quick_is_planned_for_a_minute_and_sustained_fits_the_deadline(facts):
    quick, sustained = (make_plan(facts, BenchRequest(level)) for level in (QUICK, SUSTAINED))
    steps = {step.name: step for step in quick.steps}
    assert (len(steps), [f.check for f in quick.left_out]) == (
        10,
        ["bench.memtest", "bench.nicloop"],
    )
    assert (len(sustained.steps), sustained.left_out) == (12, [])
    assert steps["xgmi"].seconds == pytest.approx(2 + 56 * 7 * 0.015)
    assert steps["rdma"].seconds == 4 * 2
    assert steps["checksum"].seconds == pytest.approx(2 + 0.8 + 5 * 0.2)
    assert steps["hostcopy"].detail["numa_nodes"] == [0] * 4 + [1] * 4
    start = 10  # importing torch, opening the GPUs, and checking the node before and after
    short, long = (start + sum(step.seconds for step in plan.steps) for plan in (quick, sustained))
    assert short < 60  # rccl-tests needs 7 s more than torch
    assert 5 * 60 < long < 0.8 * Settings().bench_timeout


def seeds(facts, **request):
    (step,) = (s for s in make_plan(facts, BenchRequest(**request)).steps if s.name == "checksum")
    return step.detail["seeds"]


def test_every_run_has_the_first_seed_and_the_days_and_a_retest_has_them_all(facts):
    daily = [seeds(replace(facts, time=facts.time + timedelta(days=day))) for day in range(4)]
    assert sorted(daily) == [[1, 2], [1, 3], [1, 4], [1, 5]]
    assert seeds(facts, is_retest=True) == seeds(facts, level=SUSTAINED) == [1, 2, 3, 4, 5]
    assert make_plan(facts, BenchRequest(is_retest=True)).left_out == []


@pytest.mark.parametrize("count", [8, 16, 32])
def test_all_the_checksums_of_a_node_fit_in_one_report(facts, count):
    devices = [replace(facts.gpus.devices[0], address=f"0000:{n:02x}:00.0") for n in range(count)]
    facts = replace(facts, gpus=replace(facts.gpus, devices=devices))
    checksums = SimulatedBench(random.Random(0)).run(facts, ["checksum", "fp8", "train"]).checksums
    assert len(make_report(facts, None, [], [], checksums).checksums) >= 6 * count


def test_the_memory_test_takes_little_of_an_apus_memory(facts):
    apus = [replace(gpu, device_id=0x74A0) for gpu in facts.gpus.devices]
    facts = replace(facts, gpus=replace(facts.gpus, devices=apus))
    assert make_plan(facts, BenchRequest(only=["memtest"])).steps[0].size == 16 * GIB


def test_the_memory_test_warns_if_ecc_corrected_a_flip(node, facts):
    result = {"part": GPU, "tested": GIB, "wanted": GIB, "passes": 4, "flip": None}
    finding = evaluate_memory(result, facts)
    assert add_ecc_counts(finding, facts, facts).status == "pass"
    node.write(DEVICE, {"ras/umc_err_count": "ue: 0\nce: 37"})
    grown = add_ecc_counts(finding, facts, gather_facts(open_machine(node.root)))
    assert (grown.status, numbers(grown.message)[-4:]) == ("warn", [0, 37, 0, 0])


@pytest.mark.parametrize("spec", BENCHMARKS.values(), ids=BENCHMARKS)
def test_each_spec_names_its_metrics_after_itself_and_a_function_that_the_worker_has(spec):
    assert all(spec_for_metric(metric) is spec for metric in spec.metrics)
    if spec.function:
        module, function = spec.function.split(".")
        assert f"def {function}(" in (resources.files(worker) / f"{module}.py").read_text()


def test_rccl_tests_is_used_where_installed_at_the_floors_size(node, tmp_path):
    log = tmp_path / "log"
    log.write_text(collective_log(sizes=(2**20, 8 * GIB)))
    write_script(tmp_path / "all_reduce_perf", f'case "$*" in *"-e {8 * GIB} "*) cat {log}; esac')
    report = bench(node, only=["allreduce"], bench_engine=None, bench_tools=tmp_path)
    assert in_order(only_finding(report, "bench.allreduce").message, "71%", 448, "latency")
    assert published_floor(report.measurements[-1], report.inventory.gpus) == 304


@pytest.mark.parametrize(("gpus", "name"), [(4, "allreduce"), (8, "alltoall")])
def test_rccl_tests_stops_at_a_gibibyte_where_no_floor_asks_for_more(tmp_path, gpus, name):
    node, log = make_node(tmp_path / "n", gpus=gpus, nics=0), tmp_path / "log"
    program = BENCHMARKS[name].rccl_program
    log.write_text(collective_log(sizes=(GIB,) * 5, ranks=gpus, program=program))
    write_script(tmp_path / program, f'case "$*" in *"-e {GIB} "*) cat {log}; esac')
    report = bench(node, only=[name], level=QUICK, bench_engine=None, bench_tools=tmp_path)
    assert only_finding(report, f"bench.{name}").status == "pass"


def test_all_rails_take_turns_if_the_numa_node_of_one_is_not_known(facts):
    *ports, last = facts.rdma.ports
    assert [len(queue) for queue in group_by_numa_node([*ports, last])] == [4, 4]
    ports.append(replace(last, nic=replace(last.nic, numa_node=-1)))
    assert group_by_numa_node(ports) == [ports]


def test_mi250x_links_are_compared_only_with_the_same_link_on_other_nodes(facts):
    plan = make_plan(facts, BenchRequest(only=["xgmi"]))
    plan = replace(plan, gpus=[replace(gpu, device_id=0x740C) for gpu in plan.gpus])
    (step,) = plan.steps
    healthy = {link: 50e9 if n % 4 else 37e9 for n, link in enumerate(step.parts[:8])}

    def node_run(node, rates):
        message = {"kind": "sample", "step": "xgmi", "metric": "xgmi.copy", "params": {}}
        samples = [message | {"part": link, "rate": rate} for link, rate in rates.items()] * 5
        run = WorkerRun(messages=[{"kind": "started", "torch": "2.9", "is_rocm": True}, *samples])
        return NodeRun(node, evaluate_speeds(step, run, plan).measurements)

    runs = [node_run(f"n{number}", healthy) for number in range(7)]
    found = evaluate_runs([*runs, node_run("odd", healthy | {step.parts[1]: 37e9})]).stragglers
    assert [(straggler.node, straggler.component) for straggler in found] == [
        ("odd", step.parts[1])
    ]


def test_the_fit_finds_the_latency_despite_noise_at_the_largest_size():
    points = [(size, 20e-6 + size / 300e9) for size in (4**n for n in range(5, 16))]
    assert fit_alpha_beta(points) == pytest.approx((20e-6, 300e9))
    points[-1] = (points[-1][0], points[-1][1] * 1.05)
    assert fit_alpha_beta(points) == pytest.approx((20e-6, 300e9), rel=0.03)


@pytest.mark.parametrize("points", [[], [(8, 1), (8, 2)], [(8, 2), (16, 1)], [(8, 0), (16, 1)]])
def test_degenerate_points_give_no_fit(points):
    assert fit_alpha_beta(points) is None


@pytest.mark.parametrize(
    ("device_id", "mode", "metric", "peak"),
    [
        (0x74A1, "SPX", "gemm.bf16", 1307.4),
        (0x74A1, "SPX", "allreduce.busbw", 7 * 64),
        (0x74A1, "CPX", "gemm.bf16", 1307.4 / 8),
        (0x74A1, "CPX", "hbm.copy", None),
        (0x74A1, "SPX", "fp8.gemm", 2614.9),
        (0x740C, "SPX", "fp8.gemm", None),
        (0x740C, "SPX", "gemm.bf16", 191.5),  # one die of an MI250X
        (0x740C, "SPX", "hbm.copy", 1600),
        (0x74A2, "SPX", "gemm.bf16", None),
        (0x2330, None, "gemm.bf16", 989),  # an H100 SXM
        (0x2331, None, "hbm.copy", 2000),  # an H100 PCIe
    ],
)
def test_peaks_account_for_dies_and_partitions(facts, device_id, mode, metric, peak):
    changes = {"device_id": device_id, "compute_partition": mode or Gap("absent", "a mode")}
    gpus = [replace(g, vendor=AMD if mode else NVIDIA, **changes) for g in facts.gpus.devices]
    assert theoretical_peak(Measurement(metric=metric, component=GPU, samples=[1]), gpus) == peak


@pytest.mark.parametrize(
    ("digests", "verdicts"),
    [
        ("a", "pass"),
        ("aaab", "pass pass pass fail"),
        ("aaa~", "pass pass pass fail"),
        ("ab", "unknown unknown"),
        ("aabb", "unknown unknown unknown unknown"),
        ("a~", "pass unknown"),
        ("~~~", "unknown unknown unknown"),
    ],
)
def test_a_checksum_fails_only_against_a_clear_majority(facts, digests, verdicts):
    """A ~ is a GPU whose repeats differ."""
    results = [
        {"kind": "computed", "part": gpu_address(slot), "digest": digest, "repeats": 9}
        | {"step": "checksum", "name": "fp32 product 1", "wrong": 0}
        | {"differing": int(digest == "~")}
        for slot, digest in enumerate(digests)
    ]
    run = WorkerRun(messages=[{"kind": "started", "torch": "2.9"}, *results])
    outcome = evaluate_checksums(Step("checksum", []), run, facts, facts.gpus.devices)
    assert " ".join(finding.status.value for finding in outcome.findings) == verdicts
    assert "".join(checksum.value for checksum in outcome.checksums) == digests.replace("~", "")


def make_monitor(node):
    node_inspector = make_inspector(node)
    return LoadMonitor(node_inspector, node_inspector.inspect(), lambda facts: None)


def gpu_statuses(monitor, was_loaded=True):
    return {f.check: f.status.value for f in monitor.findings(was_loaded) if f.component == GPU}


def test_throttling_that_ends_with_the_load_is_reported_and_heat_after_it_is_not(node):
    monitor = make_monitor(node)
    set_library_output(node, "amdsmi", {GPU: {"slowdowns": {"PROCHOT": 100}}})
    node.write(DEVICE, {"gpu_busy_percent": 100})
    monitor.poll()
    set_library_output(node, "amdsmi")
    node.write(DEVICE, {"gpu_busy_percent": 0, "hwmon/hwmon0/temp2_input": 92_000})
    monitor.poll()
    found = gpu_statuses(monitor)
    assert (found["bench.gpu.throttling"], found["bench.gpu.temperature"]) == ("fail", "pass")
    assert [validate_check_pattern(check) for check in found] == list(found)  # settings take them
    assert {finding.area for finding in monitor.findings(True)} == {"bench"}


def test_a_gpu_that_passes_is_shown_at_its_hottest(node):
    monitor = make_monitor(node)
    for celsius in (61, 74, 58):
        node.write(DEVICE, {"gpu_busy_percent": 100, "hwmon/hwmon0/temp2_input": 1000 * celsius})
        monitor.poll()
    shown = {(f.check, f.component): f for f in monitor.findings(True)}
    assert "74 C" in shown["bench.gpu.temperature", GPU].message


def test_a_link_that_is_slow_only_under_load_is_reported(node):
    monitor = make_monitor(node)
    node.write(DEVICE, {"gpu_busy_percent": 100, "current_link_speed": "5.0 GT/s PCIe"})
    monitor.poll()
    assert gpu_statuses(monitor)["bench.pcie.speed"] == "warn"


def test_only_a_new_ecc_error_fails_under_load(node):
    node.write(DEVICE, {"ras/umc_err_count": "ue: 1\nce: 0"})
    monitor = make_monitor(node)
    monitor.poll()
    found = gpu_statuses(monitor)
    assert (found["bench.gpu.ecc"], found["bench.gpu.throttling"]) == ("pass", "skip")
    assert gpu_statuses(monitor, was_loaded=False) == {}
    node.write(DEVICE, {"ras/umc_err_count": "ue: 2\nce: 0"})
    monitor.poll()
    assert gpu_statuses(monitor, was_loaded=False) == {"bench.gpu.ecc": "fail"}
