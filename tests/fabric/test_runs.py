"""Small real fabric runs on loopback. Faults are injected into the worker's Python."""

import json
import shlex
import signal
import socket
import sys

import pytest

from preflight.simulate.node import make_node
from tests.support.benchmarks import RUNTIME_STARTED, after_each_call, fake_gpus, python_with
from tests.support.fabric import FabricJob, culprits, on_simulated_node
from tests.support.messages import in_order, mentions
from tests.support.processes import BIN, PREFLIGHT, free_port, wait_for

pytestmark = pytest.mark.slow

# Loopback is as fast as the CPUs are idle, and these tests are not about speed.
ANY_SPEED = {"PREFLIGHT_MIN_LOSS_PCT": 99.9}
SMALL = ("--size", "64KiB", "--json")

# Logs as RCCL would, to NCCL_DEBUG_FILE, and records each worker's environment.
FAKE_RCCL = """
import json, os, resource, torch, torch.distributed as dist
resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]))
del dist.Store.check  # as in torch 2.1
torch.cuda.mem_get_info = lambda gpu: (5 << 20, 1 << 30)
def join_and_log(backend, real=dist.init_process_group, **options):
    with open(notes, "a") as file:
        own = {"gpu": current[0], "pid": os.getpid()}
        own["memlock"] = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        print(json.dumps({**os.environ, **own}), file=file)
    network = "Socket" if os.environ["NCCL_IB_HCA"] == broken else "IB"
    if (backend, os.environ["NCCL_DEBUG"]) == ("nccl", "INFO"):
        with open(os.environ["NCCL_DEBUG_FILE"], "w") as log:
            print("n:1:1 [0] NCCL INFO Using network", network, file=log)
    real(backend, **options)
dist.init_process_group = join_and_log
"""


def patched_worker(*patches):
    return {"PREFLIGHT_BENCH_PYTHON": shlex.join(python_with(*patches))}


def start(processes, count, *flags, env_by_rank=None, absent=()):
    """Start nodes n0 and up. `env_by_rank` has more variables for some ranks."""
    job = FabricJob(processes, count)
    for rank in set(range(count)) - set(absent):
        env = ANY_SPEED | (env_by_rank or {}).get(rank, {})
        job.start(rank, "--node", f"n{rank}", *SMALL, *flags, env=env)
    return job


def test_a_killed_leader_and_then_a_hung_one_are_replaced_and_named(processes):
    job = start(processes, 4, "--timeout", 6, "--rounds", 2)
    job.ranks[0].wait_for_output("round 1")
    job.ranks[0].process.kill()
    job.ranks[1].wait_for_output("round 1")
    job.ranks[1].process.send_signal(signal.SIGSTOP)
    job.ranks[2].wait_for_output("2 of 4 nodes")
    job.ranks[1].process.send_signal(signal.SIGCONT)  # it must not print a second result
    assert job.wait(except_ranks=[0]) == 1
    verdict = job.verdict(2)
    assert (verdict["untested"], verdict["passing"]) == (["n0", "n1"], "n[2-3]")
    assert "two nodes" in verdict["notes"][0]


def test_without_slurm_there_is_no_failover_if_rank_0_never_starts(processes):
    job = start(processes, 2, "--timeout", 3, absent=[0])
    assert job.wait() == 2
    (line,) = job.ranks[1].output.splitlines()
    assert mentions(line, "3 s", "MASTER_ADDR", "--timeout")


def test_a_port_in_use_is_a_one_line_error(processes):
    job = FabricJob(processes, 2)
    with socket.create_server(("", job.variables["MASTER_PORT"])):
        job.start(0)
        assert job.wait() == 2
    (line,) = job.ranks[0].output.splitlines()
    assert mentions(line, "listen", job.variables["MASTER_PORT"])


def test_a_rail_that_no_node_has_ends_every_rank_with_2(processes):
    job = start(processes, 2, "--rails", "ionic_9")
    assert (job.wait(), job.printed(), job.ranks[1].output) == (2, "", "")
    (line,) = job.ranks[0].output.splitlines()
    assert mentions(line, "--rails", "'ionic_9'")


@pytest.mark.parametrize(
    ("python", "expected"),
    [(f"{sys.executable} -S", "No module named 'torch'"), ("/no/such/python", "/no/such/python")],
)
def test_an_unusable_python_is_a_one_line_error(processes, python, expected):
    job = start(processes, 2, env_by_rank={1: {"PREFLIGHT_BENCH_PYTHON": python}}, absent=[0])
    assert job.wait() == 2
    (line,) = job.ranks[1].output.splitlines()
    assert (line.startswith("preflight: n1: "), expected in line) == (True, True)


def test_a_launcher_that_is_killed_while_torch_loads_leaves_nothing(processes, tmp_path):
    (tmp_path / "torch.py").write_text(
        f"open('{tmp_path}/loading', 'w'); __import__('time').sleep(99)"
    )
    job = start(processes, 2, env_by_rank={1: {"PYTHONPATH": tmp_path}}, absent=[0])
    wait_for((tmp_path / "loading").exists, "the import to begin")
    job.ranks[1].process.kill()
    wait_for(lambda: not job.processes(), "the worker to end", timeout=10)


def test_under_torchrun_its_store_is_shared_and_ranks_of_one_name_are_not_stored(processes, server):
    """Twice in one job, since the store outlasts the first run."""
    settings = {"PREFLIGHT_SERVER": server.url, "PREFLIGHT_TOKEN": server.token("tester")}
    settings["PREFLIGHT_NODE"] = "twin"
    job, twice = FabricJob(processes, 2), ("sh", "-c", '"$@" >/dev/null && "$@"', "-", PREFLIGHT)
    for rank in range(2):
        torchrun = (
            *(BIN / "torchrun", "--nnodes=2", f"--node-rank={rank}", "--nproc-per-node=2"),
            *("--master-addr=127.0.0.1", f"--master-port={job.variables['MASTER_PORT']}"),
        )
        flags = "--rounds", 1, *SMALL
        job.start(
            rank, *flags, command=(*torchrun, "--no-python", *twice), env=ANY_SPEED | settings
        )
    assert job.wait() == 0
    verdict = job.verdict()
    assert (verdict["passing"], job.ranks[0].output.count("round 1")) == ("twin-rank[0-1]", 2)
    assert "--node" in verdict["notes"][0]
    assert server.get("fabric-runs")["runs"] == []


def test_wrong_sums_a_hung_worker_and_a_crash_in_the_baseline_are_each_handled(processes, tmp_path):
    is_large = "args[0].numel() > 1"
    once = f"not os.path.exists('{tmp_path}/hung'): open('{tmp_path}/hung', 'w'); time.sleep(600)"
    die = "if dist.get_world_size() > 2: os.kill(os.getppid(), 9)"
    env_by_rank = {
        1: patched_worker(after_each_call("dist.all_reduce", f"if {is_large}: args[0][-1] += 1")),
        2: patched_worker(after_each_call("dist.destroy_process_group", f"if {once}")),
        3: patched_worker(after_each_call("dist.all_reduce", die)),
    }
    job = start(processes, 4, "--timeout", 4, "--rounds", 4, env_by_rank=env_by_rank)
    assert (job.wait(except_ranks=[3]), job.ranks[3].process.wait(10)) == (1, 2)
    verdict = job.verdict()
    assert ([node for _, node, _ in culprits(verdict)], verdict["passing"]) == (["n1"], "n[0,2]")
    assert (tmp_path / "hung").exists()
    assert "baseline" in verdict["why_untested"]["n3"]
    assert verdict["baseline"]["nodes"] == 2


def test_on_gpus_each_rail_has_a_worker_and_tcp_fallback_is_not_a_slow_node(processes, tmp_path):
    job, dead_server = FabricJob(processes, 4), f"http://127.0.0.1:{free_port()}"
    no_memory = "if current[0] == 1: raise RuntimeError('HIP out of memory')"
    for rank in range(4):
        node = make_node(tmp_path / f"n{rank}", f"n{rank}", gpus=2, nics=2)
        notes, broken = str(tmp_path / f"notes{rank}"), "=ionic_1:1" if rank == 2 else None
        fault = after_each_call("torch.zeros", no_memory) if rank == 3 else ""
        env = patched_worker(fake_gpus(1, 0), f"{notes = }; {broken = }", FAKE_RCCL, fault)
        env |= {"PREFLIGHT_TOKEN": "pf_secret", "GLOO_SOCKET_IFNAME": "lo", **ANY_SPEED}
        flags = *SMALL, "--server", dead_server, "--timeout", 20
        job.start(rank, *flags, command=on_simulated_node(node), env=env)
    assert job.wait() == 1
    verdict = job.verdict()
    assert (verdict["culprits"], verdict["untested"]) == ([], ["n2", "n3"])
    assert verdict["fallbacks"] == [{"node": "n2", "component": "ionic_1"}]
    assert mentions(verdict["why_untested"]["n3"], "HIP out of memory")
    assert [(r["transports"], r["link_gbps"]) for r in verdict["rails"]] == [
        ({"IB": 3}, 400),
        ({"IB": 3, "Socket": 1}, 400),
    ]
    baseline = verdict["baseline"]
    assert (baseline["ranks"], baseline["bytes"], baseline["gpu_model"]) == (4, 2 << 20, "MI300X")
    assert in_order(job.ranks[0].output, "not stored", dead_server)

    joins = [json.loads(line) for line in (tmp_path / "notes0").read_text().splitlines()]
    workers = {join["pid"]: join for join in joins}.values()
    # A worker is replaced if the draw pairs it with the one that falls back, so there may be five.
    assert {(w["NCCL_IB_HCA"], w["gpu"], w.get("NCCL_MNNVL_ENABLE")) for w in workers} == {
        ("=ionic_0:1", 1, "0"),
        ("=ionic_0:1,ionic_1:1", 0, None),
        ("=ionic_0:1,ionic_1:1", 1, None),
        ("=ionic_1:1", 0, "0"),
    }
    assert {(w["NCCL_SOCKET_IFNAME"], w["HSA_NO_SCRATCH_RECLAIM"]) for w in workers} == {
        ("=lo", "1")
    }
    assert all(soft == hard != 0 for soft, hard in (w["memlock"] for w in workers))
    assert len(joins) > len(workers)
    assert "pf_secret" not in str(joins)


def test_workers_get_a_new_interpreter_if_the_gpu_runtime_has_started(processes):
    job = start(processes, 2, "--rounds", 1, env_by_rank={1: patched_worker(*RUNTIME_STARTED)})
    assert (job.wait(), job.verdict()["passing"]) == (0, "n[0-1]")


def test_an_all_to_all_that_hangs_blames_nothing_and_keeps_the_all_reduce(processes):
    hang = patched_worker(after_each_call("dist.all_to_all_single", "time.sleep(600)"))
    job = start(processes, 2, "--rounds", 1, "--timeout", 4, env_by_rank={1: hang})
    assert job.wait() == 0
    verdict = job.verdict()
    assert (verdict["passing"], verdict["baseline"]["gbs"] > 0) == ("n[0-1]", True)
    assert verdict["baseline"]["all_to_all"]["gbs"] is None


def test_an_all_to_all_that_swaps_two_chunks_is_a_fault_of_no_single_node(processes):
    swap = after_each_call("dist.all_to_all_single", "args[0][:] = args[0].roll(len(args[0]) // 2)")
    job = start(processes, 2, "--rounds", 1, env_by_rank={1: patched_worker(swap)})
    assert job.wait() == 1
    verdict = job.verdict()
    assert (culprits(verdict), verdict["failing"]) == ([("fabric", None, "fabric")], "")
    assert verdict["baseline"]["all_to_all"]["is_wrong"]


def test_one_node_tests_its_gpus_but_no_link_and_stores_nothing(processes, server, tmp_path):
    job, node = FabricJob(processes, 1), make_node(tmp_path / "n0", "n0", gpus=2, nics=2)
    notes, broken = str(tmp_path / "notes"), None
    env = patched_worker(fake_gpus(0, 1), f"{notes = }; {broken = }", FAKE_RCCL)
    env |= {"PREFLIGHT_SERVER": server.url, "PREFLIGHT_TOKEN": server.token("tester")}
    job.start(0, *SMALL, command=on_simulated_node(node), env=env | {"GLOO_SOCKET_IFNAME": "lo"})
    assert job.wait() == 0
    verdict = job.verdict()
    assert [(rail["tests"], rail["typical_gbs"]) for rail in verdict["rails"]] == [(0, None)] * 2
    assert (verdict["baseline"]["ranks"], verdict["baseline"]["all_to_all"]) == (2, None)
    assert mentions(verdict["notes"][-1], "link", "tested")
    assert server.get("fabric-runs")["runs"] == []
