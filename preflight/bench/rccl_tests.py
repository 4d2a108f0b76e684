"""The rccl-tests engine: measures collectives within one node with rccl-tests or nccl-tests."""

import os
import shutil
import time
from pathlib import Path
from statistics import median
from threading import Event

from preflight.bench.logs.common import LoggedRun, Row
from preflight.bench.outcome import (
    REBOOT_AND_RETEST,
    Outcome,
    corrupted,
    passed,
    skipped,
    unfinished,
    unknown,
)
from preflight.bench.plan import SWEEP_FACTOR, sweep_sizes
from preflight.bench.process import SINGLE_NODE_ENVIRONMENT, run_tool
from preflight.checks.facts import Facts
from preflight.checks.gpu.vendors import get_vendor
from preflight.machine.missing_readings import need
from preflight.model.benchmarks import BENCHMARKS
from preflight.model.remedy import Remedy
from preflight.model.units import format_size

SAMPLES = 5
WARM_UPS, ITERATIONS = 5, 10  # at 8 GiB, one takes 50 ms in place and 50 ms out of place
CYCLE_FLAGS = ("--run_cycles", "--stress_cycles")
# A build with MPI that sees a launcher's variables aborts, or joins the launcher's other tasks.
# NCCL_TESTS_* would pick other GPUs, or turn a slow result into a failed run.
REMOVED_PREFIXES = ("SLURM_", "PMI_", "PMIX_", "OMPI_", "NCCL_TESTS_")


def measure_collective(
    facts: Facts,
    collective: str,
    largest_bytes: int,
    timeout: float,
    cancel: Event,
    folder: Path | None = None,
) -> Outcome | None:
    """Run a collective's program over a sweep of sizes, and return a measurement for each size.

    Return None if the program is not in `folder` (by default, on the PATH), or if the GPUs' vendor
    has no such program.
    """
    name = BENCHMARKS[collective].rccl_program
    program = name and shutil.which(name, path=folder)
    if not program:
        return None
    check = BENCHMARKS[collective].check
    deadline = time.monotonic() + timeout
    gpus = facts.known_gpus
    if len(gpus) < 2:
        return Outcome([skipped(check, f"a collective needs two GPUs; this node has {len(gpus)}")])
    if not (tool := get_vendor(gpus[0]).collective_tests):
        return None
    # The program uses the first `ranks` devices, and each partition of a GPU is a device.
    ranks = sum(len(need(facts.gpus).kfd.nodes_of(gpu.address)) or 1 for gpu in gpus)
    program = os.path.abspath(program)
    usage = run_tool([program, "--help"], timeout / 2, cancel).output  # what this build supports
    options = {"-b": sweep_sizes(largest_bytes)[-1], "-e": largest_bytes, "-f": SWEEP_FACTOR}
    options |= {"-g": ranks, "-w": WARM_UPS, "-n": ITERATIONS, "-c": 1}
    options |= {flag: SAMPLES for flag in CYCLE_FLAGS if flag in usage}
    argv = [program, *(str(argument) for option in options.items() for argument in option)]
    removed = {variable: None for variable in os.environ if variable.startswith(REMOVED_PREFIXES)}

    rows: list[Row] = []
    for _ in range(SAMPLES):  # once is enough for a build that can repeat its sweep
        remaining = deadline - time.monotonic()
        attempt = run_tool(argv, remaining, cancel, {**removed, **SINGLE_NODE_ENVIRONMENT})
        run, problem = attempt.log, attempt.problem
        if run and run.has_wrong_values:
            message = f"{name} computed wrong values, expected none"
            return Outcome([corrupted(check, message, facts)])
        if problem or run is None:
            has_hung = time.monotonic() >= deadline
            message, command = f"{name} {problem}", " ".join(argv)
            # A program that printed no header may only lack a library, which is no hardware fault.
            if (run or has_hung) and not cancel.is_set():
                remedy = REBOOT_AND_RETEST.plus(f"The command was `{command}`.")
                return Outcome([unfinished(check, message, remedy)])
            remedy = Remedy("inspect", f"Run `{command}` by hand.")
            return Outcome([unknown(check, message, remedy)])
        rows += run.rows
        largest = max(row.size for row in rows)
        samples = [row.value for row in rows if row.size == largest]
        if len(samples) >= SAMPLES:
            break

    params = {"ranks": ranks, "nodes": 1}
    version = run.version if run else None
    merged = LoggedRun(tool, f"{collective}.busbw", "ok", rows=rows, params=params, version=version)
    message = (
        f"{median(samples):.2f} GB/s bus bandwidth: {tool}, {ranks} GPUs, {format_size(largest)}, "
        "values correct"
    )
    return Outcome([passed(check, message)], merged.measurements())
