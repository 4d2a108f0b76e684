"""Compares the figures of `preflight bench` on the first GPU with those of a plain torch loop.

The loop shares no code with the worker, and is timed by the GPU's events, not by the host's clock.
"""

import json
import multiprocessing
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from statistics import median

ROUNDS = 3
SIDE, HBM_BYTES, HOST_BYTES = 8192, 2**30, 2**28
BENCH = [sys.executable, "-m", "preflight_cli", "bench", "--only", "gemm,fp8,hbm,hostcopy"]


def preflight_figures() -> dict[str, float]:
    report = json.loads(subprocess.run([*BENCH, "--json"], check=True, capture_output=True).stdout)
    first = report["inventory"]["gpus"][0]["pci"]
    ours = (m for m in report["measurements"] if m["component"] == first)
    return {measurement["metric"]: median(measurement["samples"]) for measurement in ours}


def plain_figures() -> dict[str, float]:
    import torch

    def per_second(operation: Callable[[], object], repeats: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(repeats // 2):
            operation()
        start.record()
        for _ in range(repeats):
            operation()
        end.record()
        end.synchronize()
        return 1000 * repeats / float(start.elapsed_time(end))

    a, b = torch.randn(2, SIDE, SIDE, dtype=torch.bfloat16, device="cuda")
    fp8 = torch.float8_e4m3fnuz if torch.version.hip else torch.float8_e4m3fn
    a8, b8, one = a.to(fp8), b.to(fp8).t(), torch.ones((), device="cuda")
    source, target = torch.ones(2, HBM_BYTES // 4, device="cuda")
    host = torch.ones(HOST_BYTES // 4, pin_memory=True)
    device = host.cuda()
    tflop, gb = 2 * SIDE**3 / 1e12, HOST_BYTES / 1e9
    return {
        "gemm.bf16": tflop * per_second(lambda: a @ b.t(), 2000),
        "fp8.gemm": tflop
        * per_second(lambda: torch._scaled_mm(a8, b8, one, one, out_dtype=torch.bfloat16), 600),
        "hbm.copy": 2 * HBM_BYTES / 1e9 * per_second(lambda: target.copy_(source), 600),
        "hostcopy.h2d": gb * per_second(lambda: device.copy_(host, non_blocking=True), 30),
        "hostcopy.d2h": gb * per_second(lambda: host.copy_(device, non_blocking=True), 30),
    }


def in_a_process_that_ends(function: Callable[[], dict[str, float]]) -> dict[str, float]:
    """Call a function in a child, since Preflight drops its figures if a process holds the GPU."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function)


if __name__ == "__main__":
    pairs = defaultdict(list)
    for _ in range(ROUNDS):
        ours, plain = preflight_figures(), in_a_process_that_ends(plain_figures)
        for metric in plain:
            pairs[metric].append((ours[metric], plain[metric]))
    print(f"{'metric':14} {'preflight':>10} {'plain loop':>10}  ratio in each round")
    for metric, rounds in pairs.items():
        our_median, plain_median = map(median, zip(*rounds, strict=True))
        ratios = " ".join(f"{a / b:.3f}" for a, b in rounds)
        print(f"{metric:14} {our_median:10.1f} {plain_median:10.1f}  {ratios}")
