"""Collectives within one node, measured by rccl-tests or nccl-tests where a site has them."""

import os
import shutil
import time
from pathlib import Path
from statistics import median
from threading import Event

from preflight.bench.logs import read_log
from preflight.bench.logs.run import LoggedRun, Row
from preflight.bench.outcome import Outcome, corrupted, passed, skipped, unfinished, unknown
from preflight.bench.programs import help_of, run_program, why_it_ended
from preflight.bench.variables import WITHIN_ONE_NODE
from preflight.bench.worker.sizes import SIZE_STEP, sizes_down_from
from preflight.checks.facts import Facts
from preflight.checks.gpu.vendors import vendor_of
from preflight.machine.readings import Gap
from preflight.model.benchmarks import BENCHMARKS
from preflight.model.units import size

SAMPLES = 5
WARM_UPS, ITERATIONS = 5, 10  # at 8 GiB each takes 50 ms, in place and again out of place
CYCLE_FLAGS = ("--run_cycles", "--stress_cycles")
# A build with MPI that sees a launcher's variables aborts, or joins the launcher's other tasks.
# The program's own would pick other GPUs, or turn a slow result into a failed run.
WITHHELD = ("SLURM_", "PMI_", "PMIX_", "OMPI_", "NCCL_TESTS_")


def measure_collective(
    facts: Facts,
    collective: str,
    largest_bytes: int,
    timeout: float,
    cancel: Event,
    folder: Path | None = None,
) -> Outcome | None:
    """A measurement for each size of a sweep. None if the program is not in `folder`, or without
    one, on the PATH, or if the GPUs' vendor has no such program.
    """
    name = BENCHMARKS[collective].rccl_program
    program = name and shutil.which(name, path=folder)
    if not program:
        return None
    check, deadline = f"bench.{collective}", time.monotonic() + timeout
    if isinstance(facts.gpus, Gap):
        cause = f"cannot tell which GPUs there are: {facts.gpus}"
        return Outcome([unknown(check, cause, "Run `preflight check`.")])
    gpus = facts.gpus.devices
    if len(gpus) < 2:
        return Outcome([skipped(check, f"a collective needs two GPUs; this node has {len(gpus)}")])
    if not (tool := vendor_of(gpus[0]).collective_tests):
        return None
    # The program takes the first so many devices, and each partition is one.
    ranks = sum(len(facts.gpus.kfd.nodes_of(gpu.address)) or 1 for gpu in gpus)
    argv = _command(os.path.abspath(program), ranks, largest_bytes, timeout, cancel)

    rows: list[Row] = []
    for _ in range(SAMPLES):  # once is enough for a build that can repeat its sweep
        run, problem = _launch(argv, deadline - time.monotonic(), cancel)
        if run and run.has_wrong_values:
            message = f"{name} computed wrong values, expected none"
            return Outcome([corrupted(check, message, facts)])
        if problem or run is None:
            has_hung = time.monotonic() >= deadline
            remedy = f"Run `{' '.join(argv)}` by hand, and look at the kernel log."
            # With no header printed, it may only lack a library.
            ended = unfinished if (run or has_hung) and not cancel.is_set() else unknown
            return Outcome([ended(check, f"{name} {problem}", remedy)])
        rows += run.rows
        largest = max(row.size for row in rows)
        samples = [row.value for row in rows if row.size == largest]
        if len(samples) >= SAMPLES:
            break

    params, version = {"ranks": ranks, "nodes": 1}, run.version if run else None
    whole = LoggedRun(tool, f"{collective}.busbw", "ok", rows=rows, params=params, version=version)
    message = (
        f"{median(samples):.2f} GB/s bus bandwidth: {tool}, {ranks} GPUs, {size(largest)}, "
        "values correct"
    )
    return Outcome([passed(check, message)], whole.measurements())


def _command(program: str, ranks: int, largest: int, timeout: float, cancel: Event) -> list[str]:
    options = {"-b": sizes_down_from(largest)[-1], "-e": largest, "-f": SIZE_STEP, "-g": ranks}
    options |= {"-w": WARM_UPS, "-n": ITERATIONS, "-c": 1}
    usage = help_of(program, timeout / 2, cancel)
    options |= {flag: SAMPLES for flag in CYCLE_FLAGS if flag in usage}
    return [program, *(str(word) for option in options.items() for word in option)]


def _launch(argv: list[str], timeout: float, cancel: Event) -> tuple[LoggedRun | None, str]:
    """What it printed, and what went wrong, if anything did."""
    withheld = {name: None for name in os.environ if name.startswith(WITHHELD)}
    ending, lines = run_program(argv, timeout, cancel, {**withheld, **WITHIN_ONE_NODE})
    run = next(iter(read_log("\n".join(lines))), None)
    return run, why_it_ended(ending, run, lines)
