"""The forecast's error: against real gloo runs in namespaces, and on other people's logs.

sudo python benchmarks/forecast.py lab
python benchmarks/forecast.py logs CAPTURES
"""

# The lab is the tests', which have no types.
# mypy: allow-untyped-calls

import json
import sys
import tarfile
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from preflight.analysis.allreduce_model import TimeCurve, fit_alpha_beta
from preflight.bench.logs import parse_log
from preflight.model.benchmarks import bus_factor
from preflight.model.units import MIB, format_size

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.fabric import ON_RAILS, RAILS, FabricJob, rail_network
from tests.support.processes import PREFLIGHT, Processes, free_port, preflight, run

MEGABITS, MEASURED_NODES = 30, 4
CASES = [(2, 3 * MIB), (3, 300 * 1024), (3, 2 * MIB), (5, 768 * 1024), (6, MIB), (6, 3 * MIB)]
RANGES = {"under 1 MiB": MIB, "1 to 64 MiB": 64 * MIB + 1, "over 64 MiB": float("inf")}
LEAST_GBS = 0.5  # logs have two decimals, so below this the rounding is over 1%

# It shares no code with the worker whose figures it verifies.
REAL_RUN = """
import json, sys, time, torch, torch.distributed as dist
torch.set_num_threads(1)
dist.init_process_group("gloo")
for nodes, size in json.loads(sys.argv[1]):
    group, values = dist.new_group(list(range(nodes))), torch.zeros(size // 4)
    if dist.get_rank() < nodes:
        repeats = 2 * max(1, 2**21 // size)
        dist.all_reduce(values, group=group)
        start = time.perf_counter()
        for _ in range(repeats):
            dist.all_reduce(values, group=group)
        print("took", (time.perf_counter() - start) / repeats, flush=True)
    dist.barrier()
"""


def lab() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        rail_network(max(nodes for nodes, _ in CASES)) as (head, hosts),
        Processes(Path(folder)) as processes,
    ):
        for host in hosts:
            for rail in RAILS:
                host.limit(rail, MEGABITS, burst_kb=32)  # small payloads must feel it too
        env = {"PREFLIGHT_DB": f"sqlite:///{folder}/db"}
        _, server = processes.start_server("--host", head.address, launcher=head.launcher, env=env)
        token = preflight("token", "create", "--role", "tester", env=env).stdout.strip()
        env = {"PREFLIGHT_SERVER": server, "PREFLIGHT_TOKEN": token}
        FabricJob.on_hosts(processes, hosts[:MEASURED_NODES], *ON_RAILS, env=env).wait()

        group = {"WORLD_SIZE": len(hosts), "MASTER_ADDR": hosts[0].address}
        group |= {"MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": ",".join(RAILS)}
        script = sys.executable, "-c", REAL_RUN, json.dumps(CASES)
        ranks = [
            processes.start(host.name, *host.launcher, *script, env=group | {"RANK": rank})
            for rank, host in enumerate(hosts)
        ]
        assert not any(rank.process.wait(300) for rank in ranks), ranks[0].output
        lines = ranks[0].output.splitlines()
        times = [float(line.split()[1]) for line in lines if line.startswith("took")]
        print("| Nodes | Payload | Forecast | Real | Error |\n|---|---|---|---|---|")
        for (nodes, count), real in zip(CASES, times, strict=True):
            ask = "forecast", f"n[001-{nodes:03}]", "--size", count, "--json"
            answer = json.loads(run(*head.launcher, PREFLIGHT, *ask, env=env).stdout)
            said = answer["allreduce"]["seconds"]
            cells = f"{said * 1e3:.0f} ms | {real * 1e3:.0f} ms | {said / real - 1:+.1%}"
            print(f"| {nodes} | {format_size(count)} | {cells} |")


def sweeps(captures: Path) -> Iterator[tuple[bool, list[tuple[int, float]]]]:
    """Yield whether each log spans nodes, and its points. Only one of ten similar nodes is used."""
    texts = {path.name: path.read_bytes() for path in (captures / "collectives").glob("*.log")}
    with tarfile.open(captures / "fleet/single-node-10node-healthy.tar.gz") as archive:
        chosen = (each for each in archive if each.name.endswith("-002.log"))
        texts |= {each.name: file.read() for each in chosen if (file := archive.extractfile(each))}
    for name, text in texts.items():
        for logged in parse_log(text.decode(errors="replace"), name):
            rows = [row for row in logged.rows if row.value >= LEAST_GBS]
            if logged.metric == "allreduce.busbw" and len(rows) > 1:
                factor = bus_factor("allreduce", int(logged.params["ranks"]))
                yield logged.spans_nodes, [(r.size, r.size * factor / r.value / 1e9) for r in rows]


def logs(captures: Path) -> None:
    """Every other size is fitted, which is the step of 4 that our own sweeps take. Both halves
    are fitted in turn, so the smallest and largest sizes are extrapolated.
    """
    errors = defaultdict(list)
    for spans_nodes, points in sweeps(captures):
        for first in (0, 1):
            fitted, predicted = points[first::2], points[1 - first :: 2]
            curve, line = TimeCurve(fitted), fit_alpha_beta(fitted)
            if not line:
                continue
            for count, real in predicted:
                said = curve.seconds(count), line.latency + count / line.bandwidth
                sizes = next(name for name, end in RANGES.items() if count < end)
                errors[spans_nodes, sizes].append([abs(each / real - 1) for each in said])
    print("| Nodes | Sizes | Predictions | Forecast: median, worst | One line: median, worst |")
    print("|---|---|---|---|---|")
    for spans_nodes, nodes in ((False, "One"), (True, "Several")):
        for sizes in RANGES:
            found = errors[spans_nodes, sizes]
            cells = (f"{median(each):.1%}, {max(each):.1%}" for each in zip(*found, strict=True))
            print(f"| {nodes} | {sizes} | {len(found)} | {' | '.join(cells)} |")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["lab"]:
            lab()
        case ["logs", captures]:
            logs(Path(captures))
        case _:
            sys.exit(__doc__)
