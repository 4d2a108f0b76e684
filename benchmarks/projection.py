"""The projection's error and speed.

python benchmarks/projection.py runs CAPTURES     published runs, on which the constants were fitted
python benchmarks/projection.py a100 README.md    llm-foundry's A100 runs, on which they were not
sudo python benchmarks/projection.py cpu          small models, really trained here
python benchmarks/projection.py gpu               larger ones, really trained on one 80 GB GPU
python benchmarks/projection.py speed
"""

# The runs and the lab are the tests', which have no types.
# mypy: allow-untyped-calls

import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from statistics import median

from preflight.analysis.projection.cluster import cluster_from_reports
from preflight.model.report import Report

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.model_configs import CONFIGS, SMALL_CONFIGS
from tests.support.processes import PREFLIGHT, preflight
from tests.support.real_projection import compare_memory, compare_on_gpu, compare_step_time
from tests.support.training_runs import Run, calibration_pairs, llm_foundry_run, published_runs

MEGABITS = 200, 500, 2000
REPEATS = 9
GPU_CASES = [
    ("Qwen3 0.6B", {"seq": 2048, "micro_batch": 4, "recompute": "none"}),
    ("Llama 3.2 1B", {"seq": 4096, "micro_batch": 2, "recompute": "none"}),
    ("Llama 3.2 1B", {"seq": 8192, "micro_batch": 2, "recompute": "full"}),
    ("Qwen2.5 7B", {"seq": 4096, "micro_batch": 1, "recompute": "full"}),
    ("Llama 3.1 8B", {"seq": 4096, "micro_batch": 1, "recompute": "full"}),
]
# The width, heads and layers of llm-foundry's models, from its scripts/train/yamls/pretrain.
SHAPES = {
    "125m": (768, 12, 12),
    "350m": (1024, 16, 24),
    "760m": (1536, 12, 24),
    "1b": (2048, 16, 24),
    "3b": (2560, 20, 32),
    "7b": (4096, 32, 32),
    "13b": (5120, 40, 40),
    "30b": (7168, 56, 48),
    "70b": (8192, 64, 80),
}


def print_errors(errors: Mapping[str, Sequence[tuple[float, str]]]) -> None:
    print("| Runs | Count | Median error | Worst error | Which |\n|---|---|---|---|---|")
    for name, found in errors.items():
        worst, which = max(found, key=lambda each: abs(each[0]))
        typical = median(abs(error) for error, _ in found)
        print(f"| {name} | {len(found)} | {typical:.1%} | {worst:+.1%} | {which} |")


def compare(runs: Sequence[Run]) -> None:
    errors = defaultdict(list)
    for run in runs:
        for group in ("All", f"{run.source}, {run.question.gpu}"):
            errors[group].append((run.error(), str(run)))
    for kind, known, other in calibration_pairs(runs):
        error = other.error(measured=known.as_measured())
        errors[f"Calibrated, to another {kind}"].append((error, f"{other}, from {known}"))
    answers = [run.project() for run in runs]
    for run, answer in zip(runs, answers, strict=True):
        if run.gib:
            errors["Memory"].append((answer.memory_gib.total / run.gib - 1, str(run)))
    print_errors(errors)
    fit = [answer for answer in answers if answer.fits]
    fused = sum(answer.memory_gib.total > answer.capacity_gib for answer in fit)
    print(f"{len(fit)} of {len(runs)} are said to fit, {fused} of them only with a fused loss.")


def a100_runs(readme: Path) -> list[Run]:
    """Read the A100 tables of llm-foundry's scripts/train/benchmarking/README.md."""
    runs = []
    for line in readme.read_text().splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if len(cells) > 3 and cells[3].startswith("a100"):
            row = dict(zip(("hidden", "heads", "layers"), map(str, SHAPES[cells[0]]), strict=True))
            row |= {"model": cells[0], "seq": cells[1], "gpus": cells[2], "micro_batch": cells[7]}
            row |= {
                "global_batch": cells[9],
                "tokens_per_gpu_second": cells[12],
                "shard": cells[16],
            }
            row |= {"recompute": "full" if cells[17] == "True" else "none", "precision": "mixed"}
            runs.append(llm_foundry_run(row, cells[3].upper().replace("_", "-"), network_gbps=200))
    return runs


def cpu() -> None:
    report = Report.model_validate_json(
        preflight("bench", "--only", "gemm,hostmem", "--json").stdout
    )
    cases = list(product(SMALL_CONFIGS, ("none", "full")))
    print("| Model | Recompute | Real tensors | Error |\n|---|---|---|---|")
    for case, (said, real) in zip(
        cases, compare_memory(cluster_from_reports([report]), cases), strict=True
    ):
        print(f"| {' | '.join(case)} | {real / 2**20:.0f} MiB | {said / real - 1:+.1%} |")
    print("| Link | Model | Real step | Error |\n|---|---|---|---|")
    for megabits in MEGABITS:
        with tempfile.TemporaryDirectory() as folder:
            results = compare_step_time(Path(folder), SMALL_CONFIGS, megabits)
        for name, (said, real) in zip(SMALL_CONFIGS, results, strict=True):
            print(
                f"| {megabits} Mb/s | {name} | {real:.2f} s | {said.step_seconds / real - 1:+.1%} |"
            )


def gpu() -> None:
    report = Report.model_validate_json(preflight("bench", "--only", "gemm,hbm", "--json").stdout)
    results = compare_on_gpu(cluster_from_reports([report]), GPU_CASES)
    print("| Model | Job | Real step | Error | Real tensors | Error |\n|---|---|---|---|---|---|")
    for (name, job), (said, seconds, size) in zip(GPU_CASES, results, strict=True):
        gib, tensors = size / 2**30, said.memory_gib.total - said.memory_gib.overhead
        step = f"{seconds:.2f} s | {said.step_seconds / seconds - 1:+.1%}"
        print(f"| {name} | {job} | {step} | {gib:.1f} GiB | {tensors / gib - 1:+.1%} |")


def speed() -> None:
    """Time whole commands, beside one that only starts."""
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(CONFIGS["Llama 3.1 405B"], file)
        file.flush()
        search = f"project {file.name} --gpu H100-SXM --gpus 1024 --seq 8192 --global-batch 2048"
        commands = {"Starting": "project --help", "Search": search}
        commands["One layout"] = f"{search} --tp 8 --shard full --recompute full"
        times = defaultdict(list)
        for _, (name, words) in product(range(REPEATS), commands.items()):
            start = time.perf_counter()
            subprocess.run([PREFLIGHT, *words.split()], check=True, capture_output=True, timeout=60)
            times[name].append(time.perf_counter() - start)
    for name, each in times.items():
        print(f"{name}: {median(each):.2f} s, {median(each) / median(times['Starting']):.2f} times")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["runs", captures]:
            compare(published_runs(Path(captures)))
        case ["a100", readme]:
            compare(a100_runs(Path(readme)))
        case ["cpu"]:
            cpu()
        case ["gpu"]:
            gpu()
        case ["speed"]:
            speed()
        case _:
            sys.exit(__doc__)
