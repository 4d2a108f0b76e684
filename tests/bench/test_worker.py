"""Real workers, real kernels on the CPU, and real gloo collectives."""

import re
import sys
import threading
from collections import Counter
from dataclasses import replace

import pytest

from preflight.analysis.stragglers.cohorts import select_measurements
from preflight.model.benchmarks import BENCHMARKS
from preflight.simulate.node import gpu_address, make_node
from tests.support.benchmarks import (
    RUNTIME_STARTED,
    TINY,
    after_each_call,
    bench,
    fake_gpus,
    python_with,
)
from tests.support.checking import only_finding, problems, statuses
from tests.support.messages import in_order, mentions, numbers

COLLECTIVES = [spec.name for spec in BENCHMARKS.values() if spec.rccl_program]
ON_RANK_1 = "if dist.get_rank() == 1 and args[0].numel() > 1: "
# Every operation that is timed takes exactly one second.
CLOCK = """
import time, torch, torch.distributed as dist
ticks = [0]
time.perf_counter = lambda: ticks[0]
dist.all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
dist.reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
"""
# Its devices have no PCI numbers, and its runtime numbers partitions as PCI functions.
OLDER_TORCH = """
import ctypes
def bus_id(text, length, index):
    text.value = b"0000:%02X:00.%d" % (buses[index], index % 2)
    return 0
torch.cuda.get_device_properties = lambda index: None
ctypes.CDLL.hipDeviceGetPCIBusId = staticmethod(bus_id)
"""
TIMED = [
    "torch.mm",
    "torch.Tensor.copy_",
    *(f"dist.{name}_single" for name in ("all_gather", "reduce_scatter", "all_to_all")),
    "dist.all_reduce",
]


@pytest.fixture
def with_gpus(tmp_path):
    return lambda count: make_node(tmp_path / "n001", gpus=count, nics=0)


@pytest.fixture
def cpu_node(with_gpus):
    return with_gpus(0)


@pytest.mark.slow
def test_without_gpus_only_gloo_and_host_memory_are_measured(cpu_node):
    report = bench(cpu_node)
    assert problems(report) == {}
    assert {(m.metric, m.backend) for m in report.measurements} == {
        ("allreduce.busbw", "gloo"),
        ("hostmem.copy", "cpu"),
    }
    sweep = [m for m in report.measurements if m.backend == "gloo"]
    assert [m.params["bytes"] for m in sweep] == [1024, 4096, 16384, 65536]
    assert {(len(m.samples), m.engine, bool(m.engine_version)) for m in sweep} == {
        (5, "torch", True)
    }
    assert select_measurements(sweep) == sweep[-1:]
    assert statuses(report, "bench.gemm") == {"skip"}


@pytest.mark.slow
def test_each_metric_counts_the_bytes_or_operations_of_its_definition(with_gpus):
    ticking = [after_each_call(function, "ticks[0] += 1") for function in TIMED]
    python = python_with(fake_gpus(2, 0, 1), CLOCK, *ticking)
    names = [*COLLECTIVES, "gemm", "checksum", "hbm", "hostcopy", "xgmi"]
    report = bench(with_gpus(3), python, only=names)

    assert problems(report) == {}
    size, in_thirds = 65536, 65532
    compared = select_measurements(report.measurements)
    per_second = {m.metric: m.samples[0] * (1e12 if m.unit == "TFLOP/s" else 1e9) for m in compared}
    assert per_second == pytest.approx(
        {
            "allreduce.busbw": size * 4 / 3,
            **{f"{name}.busbw": in_thirds * 2 / 3 for name in COLLECTIVES[1:]},
            "gemm.bf16": 2 * 32**3,
            "hbm.copy": 2 * size,
            **dict.fromkeys(["hostcopy.h2d", "hostcopy.d2h", "xgmi.copy"], size),
        }
    )
    assert Counter(m.metric for m in compared)["xgmi.copy"] == 6
    link = only_finding(report, "bench.xgmi", "0000:05:00.0>" + gpu_address(2))
    assert in_order(link.message, "peak", 64)
    assert Counter(c.component for c in report.checksums) == {gpu_address(n): 20 for n in range(3)}


@pytest.mark.slow
def test_work_that_is_only_queued_is_waited_for(with_gpus):
    queueing = [
        "queued = [0]",
        after_each_call("torch.mm", "queued[0] += 1"),
        after_each_call("torch.cuda.synchronize", "ticks[0] += queued.pop(); queued.append(0)"),
    ]
    report = bench(with_gpus(1), python_with(fake_gpus(0), CLOCK, *queueing), only=["gemm"])
    assert report.measurements[0].samples == pytest.approx([2 * 32**3 / 1e12] * 5)


@pytest.mark.slow
def test_a_single_gpu_runs_everything_but_the_collectives(with_gpus):
    report = bench(with_gpus(1), python_with(fake_gpus(0)))
    assert problems(report) == {}
    assert only_finding(report, "bench.allreduce").status == "skip"
    measured = {m.metric.partition(".")[0] for m in report.measurements}
    assert measured == {"gemm", "fp8", "train", "hbm", "hostcopy", "hostmem"}
    assert len(report.checksums) == 5 * 2 + 1  # two seeds in each precision, and training


@pytest.mark.slow
@pytest.mark.parametrize("torch_patch", ["", OLDER_TORCH], ids=["new", "old"])
def test_the_gpu_that_rounds_differently_is_named_whatever_torchs_order(with_gpus, torch_patch):
    fault = after_each_call(
        "torch.mm", "if current[0] == 0 and args[0].max() > 1: result[3, 5] += 4096"
    )
    python = python_with(fake_gpus(2, 2, 0, 0, 1, 1), torch_patch, fault)  # two partitions each
    report = bench(with_gpus(3), python, only=["checksum"])
    assert problems(report) == {("bench.checksum", gpu_address(2)): "fail"}
    assert only_finding(report, "bench.checksum", gpu_address(2)).event


@pytest.mark.slow
def test_exact_arithmetic_finds_corruption_on_a_single_gpu(with_gpus):
    fault = after_each_call("torch.mm", "if result.dtype == torch.bfloat16: result[3, 5] += 1")
    report = bench(with_gpus(1), python_with(fake_gpus(0), fault), only=["checksum"])
    assert only_finding(report, "bench.checksum").status == "fail"
    assert {c.computation.split()[0] for c in report.checksums} == {"fp16", "fp32", "fp64"}


@pytest.mark.slow
def test_two_runs_give_the_same_checksums_however_long_they_take(cpu_node):
    only, levels = ["checksum", "train"], (TINY, replace(TINY, samples=2))
    first, second = (bench(cpu_node, only=only, level=level).checksums for level in levels)
    assert first == second
    assert len({checksum.value for checksum in first}) == 4 * 5 + 1


@pytest.mark.slow
def test_one_flipped_bit_in_training_in_fp64_or_in_memory_names_its_gpu(with_gpus, tmp_path):
    planted = tmp_path / "address"
    faults = [
        after_each_call(
            "torch.autograd.grad", "if current[0] == 0: result[1].view(torch.int32)[3, 5] ^= 1"
        ),
        after_each_call(
            "torch.mm",
            "if current[0] == 1 and args[0].dtype == torch.float64 and args[0].frac().any(): "
            "result.view(torch.int64)[3, 5] ^= 1",
        ),
        after_each_call(
            "torch.Tensor.bitwise_not_",
            "if current[0] == 2: result[77] ^= 16; "
            f"open('{planted}', 'w').write(hex(result[77].data_ptr()))",
        ),
    ]
    python = python_with(fake_gpus(0, 1, 2), *faults, "os.sched_getaffinity = lambda _: {0, 1}")
    report = bench(with_gpus(3), python, only=["checksum", "train", "memtest"])
    checks = ["bench.train", "bench.checksum", "bench.memtest"]
    assert problems(report) == {(check, gpu_address(n)): "fail" for n, check in enumerate(checks)}
    assert report.measurements == []  # three GPUs had two CPUs
    train, product, memory = (only_finding(report, c, gpu_address(n)) for n, c in enumerate(checks))
    assert train.event.split("|")[1:] == ["training 1"]
    assert product.event.split("|")[1:] == [f"fp64 product {seed}" for seed in range(1, 6)]
    address, read, written = (int(word, 16) for word in re.findall(r"0x\w+", memory.message))
    assert (hex(address), read ^ written) == (planted.read_text(), 16)
    assert written == ~address % 2**64


@pytest.mark.slow
def test_a_lack_of_fp8_or_of_memory_is_not_the_nodes_fault(with_gpus):
    lacking = """
def fail(error):
    raise error
torch._scaled_mm = lambda *_, **__: fail(RuntimeError("only supported on ROCm MI300+"))
torch.empty = lambda *_, **__: fail(torch.cuda.OutOfMemoryError("HIP out of memory"))
torch.Tensor.copy_ = lambda *_: fail(RuntimeError("HIP error: out of memory\\nSome advice"))
"""
    report = bench(with_gpus(1), python_with(fake_gpus(0), lacking), only=["fp8", "memtest", "hbm"])
    assert [(f.status, f.code) for f in report.findings] == [
        ("skip", None),
        *[("unknown", "inconclusive")] * 2,
    ]
    assert (report.measurements, report.checksums) == ([], [])


@pytest.mark.slow
def test_one_wrong_sum_fails_and_latches(cpu_node):
    fault = after_each_call("dist.all_reduce", ON_RANK_1 + "args[0][123] += 1")
    report = bench(cpu_node, python_with(fault), only=["allreduce"])
    finding = only_finding(report, "bench.allreduce")
    assert (finding.status, bool(finding.event), report.measurements) == ("fail", True, [])
    assert numbers(finding.message)[:3] == [1, 16384, 1]
    assert finding.action == "inspect"


@pytest.mark.slow
def test_a_crash_keeps_earlier_sizes_and_costs_no_other_benchmark(cpu_node):
    crash = "if dist.get_rank() == 1 and args[0].numel() == 1024: os.kill(os.getpid(), 9)"
    report = bench(cpu_node, python_with(after_each_call("dist.all_reduce", crash)))
    assert problems(report) == {("bench.allreduce", "node"): "unknown"}
    assert re.search(r"rank \d", only_finding(report, "bench.allreduce").message)
    assert [m.params["bytes"] for m in report.measurements if m.backend == "gloo"] == [16384, 65536]
    assert only_finding(report, "bench.hostmem", "numa0").status == "pass"


@pytest.mark.slow
def test_a_fork_server_that_the_oom_killer_ends_asks_for_no_reboot(with_gpus):
    oom_kill = after_each_call("torch.mm", "os.kill(os.getppid(), 9); time.sleep(600)")
    report = bench(with_gpus(1), python_with(fake_gpus(0), oom_kill), only=["gemm"])
    finding = only_finding(report, "bench.gemm", "node")
    assert (finding.code, finding.action) == ("inconclusive", "inspect")


@pytest.mark.slow
def test_a_gpu_that_hangs_costs_neither_the_other_gpu_nor_later_benchmarks(with_gpus, monkeypatch):
    monkeypatch.setattr("preflight.bench.torch_engine.MAX_SILENCE_SECONDS", 8)
    hang = after_each_call("torch.mm", "if current[0] == 1: time.sleep(600)")
    report = bench(with_gpus(2), python_with(fake_gpus(0, 1), hang), only=["gemm", "hbm"])
    finding = only_finding(report, "bench.gemm", "node")
    assert (mentions(finding.message, "8 s"), finding.action) == (True, "reboot")
    assert Counter(m.metric for m in report.measurements) == {"gemm.bf16": 1, "hbm.copy": 2}


@pytest.mark.slow
def test_a_worker_that_ignores_every_request_to_stop_is_killed(cpu_node):
    ignores_sigterm = (
        "import os, signal, time\nsignal.signal(15, signal.SIG_IGN)\nos.fork()\ntime.sleep(600)"
    )
    finding = only_finding(
        bench(cpu_node, python_with(ignores_sigterm), bench_timeout=3), "bench.allreduce"
    )
    assert (finding.status, mentions(finding.message, "3 s")) == ("unknown", True)


@pytest.mark.slow
def test_a_run_can_be_cancelled(cpu_node):
    cancel = threading.Event()
    threading.Timer(0.5, cancel.set).start()
    endless = replace(TINY, samples=10_000)
    report = bench(cpu_node, level=endless, cancel=cancel)
    (message,) = {f.message for f in report.findings if f.status != "skip"}
    assert (mentions(message, "stopped"), numbers(message)) == (True, [])


@pytest.mark.slow
def test_gpus_that_torch_cannot_see_give_no_cpu_measurement_and_no_pass(node):
    report = bench(node, only=["allreduce", "gemm", "hostmem"])
    assert ({f.status.value for f in report.findings}, report.measurements) == ({"unknown"}, [])
    finding = only_finding(report, "bench.hostmem")
    assert in_order(finding.message, 0, "8 GPUs")
    assert "ROCm" in finding.remedy


@pytest.mark.slow
def test_without_pci_addresses_the_drivers_order_is_assumed(with_gpus):
    no_addresses = "torch.cuda.get_device_properties = lambda index: None"
    node = with_gpus(2)
    report = bench(node, python_with(fake_gpus(0, 1), no_addresses), only=["hbm"])
    assert {m.component for m in report.measurements} == {gpu_address(0), gpu_address(1)}
    report = bench(node, python_with(fake_gpus(0, 1, 2), no_addresses), only=["hbm"])
    finding = only_finding(report, "bench.hbm")
    assert (finding.status, report.measurements) == ("unknown", [])
    assert mentions(finding.message, "3 devices")


def test_a_python_without_torch_is_unknown_with_the_fix(cpu_node):
    finding = only_finding(bench(cpu_node, [sys.executable, "-S"]), "bench.allreduce")
    assert (finding.status, "bench_python" in finding.remedy) == ("unknown", True)


def test_a_missing_python_is_unknown(cpu_node):
    finding = only_finding(bench(cpu_node, ["/no/such/python"]), "bench.allreduce")
    assert (finding.status, "/no/such/python" in finding.message) == ("unknown", True)


def test_an_engine_that_was_asked_for_and_is_missing_is_unknown(node, tmp_path):
    report = bench(node, only=["allreduce"], bench_engine="rccl-tests", bench_tools=tmp_path)
    assert mentions(only_finding(report, "bench.allreduce").message, "all_reduce_perf", tmp_path)


@pytest.mark.slow
def test_ranks_get_a_new_interpreter_if_the_gpu_runtime_has_started(tmp_path):
    node = make_node(tmp_path / "cpus", gpus=0, nics=0)
    report = bench(node, python_with(*RUNTIME_STARTED), only=["allreduce"])
    assert {finding.status.value for finding in report.findings} == {"pass"}
