"""The engines, against stand-ins for programs that need hardware."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import psutil
import pytest

from preflight.bench.perftest import measure_loopback
from preflight.bench.rccl_tests import measure_collective
from preflight.checks.base import Node
from preflight.checks.facts import gather_facts
from preflight.checks.gpu.kfd import NODES
from preflight.machine import open_machine
from preflight.model.profile import Profile
from preflight.model.units import GIB
from preflight.simulate.gpus import swap_in_h100s
from preflight.simulate.nics import PEER_MEMORY
from preflight.simulate.node import make_node
from tests.support.logs import collective_log, perftest_log
from tests.support.processes import wait_for

STAND_IN = """#!{python} -S
import json, os, socket, sys, time
argv = sys.argv[1:]
if argv == ["--help"]:
    sys.exit(print({usage!r}))
with open({calls!r}, "a") as calls:
    print(json.dumps([os.getpid(), argv]), file=calls)
{body}
"""
PERFTEST = """
address = "127.0.0.1", int(argv[argv.index("-p") + 1])
is_client = argv[-1] == "127.0.0.1"
{before}
if is_client:
    socket.create_connection(address)
else:
    socket.create_server(address).accept()
print({log!r})
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a program on the PATH. Gives a function that lists its calls, once all have ended."""
    folder, calls = tmp_path / "bin", tmp_path / "calls"
    folder.mkdir()
    monkeypatch.setenv("PATH", str(folder))

    def arguments():
        made = [json.loads(line) for line in calls.read_text().splitlines()]
        assert not [pid for pid, _ in made if psutil.pid_exists(pid)]
        return [" ".join(argv) for _, argv in made]

    def write(name, body, usage=""):
        script = STAND_IN.format(python=sys.executable, usage=usage, calls=str(calls), body=body)
        (folder / name).write_text(script)
        (folder / name).chmod(0o755)
        return arguments

    return write


@pytest.fixture
def small(tmp_path):
    return make_node(tmp_path / "small", gpus=2, nics=2)


def facts_of(node):
    return gather_facts(open_machine(node.root))


def collective(node, name="allreduce", timeout=60):
    return measure_collective(facts_of(node), name, GIB, timeout, Event())


def loopback(node, timeout=60, cancel=None, seconds=1):
    return measure_loopback(Node(facts_of(node), Profile()), seconds, timeout, cancel or Event())


def install_perftest(install, before="", usage="", log=None):
    return install("ib_write_bw", PERFTEST.format(before=before, log=log or perftest_log()), usage)


def statuses(outcome):
    return {finding.component: finding.status.value for finding in outcome.findings}


def test_without_the_program_another_engine_must_do(node, install):
    assert collective(node) is None


def test_a_build_that_can_repeat_its_sweep_is_started_once(node, install):
    log = collective_log(sizes=(2**20, GIB) * 5)
    calls = install("all_reduce_perf", f"print({log!r})", usage="[-N,--run_cycles <count>]")
    outcome = collective(node)
    assert calls() == [f"-b 1024 -e {GIB} -f 4 -g 8 -w 5 -n 10 -c 1 --run_cycles 5"]
    assert statuses(outcome) == {"node": "pass"}
    largest = outcome.measurements[-1]
    assert (largest.metric, largest.engine) == ("allreduce.busbw", "rccl-tests")
    assert (largest.params, largest.samples) == ({"bytes": GIB, "ranks": 8, "nodes": 1}, [320] * 5)


def test_any_other_build_is_started_once_for_each_sample(node, install):
    calls = install("all_gather_perf", f"print({collective_log(program='all_gather_perf')!r})")
    outcome = collective(node, "allgather")
    assert len(calls()) == len(outcome.measurements[-1].samples) == 5
    assert outcome.findings[0].check == "bench.allgather"


def test_the_program_depends_on_no_launcher_network_or_setting_of_a_job(
    node, install, tmp_path, monkeypatch
):
    withheld = {"SLURM_STEP_ID": "0", "PMIX_RANK": "3", "NCCL_TESTS_MIN_BW": "999"}
    for name, value in {**withheld, "NCCL_NET": "IB", "NCCL_ALGO": "Ring"}.items():
        monkeypatch.setenv(name, value)
    log, notes = collective_log(sizes=(GIB,) * 5), tmp_path / "notes"
    install("all_reduce_perf", f"json.dump({{**os.environ}}, open('{notes}', 'w')); print({log!r})")
    assert statuses(collective(node)) == {"node": "pass"}
    given = json.loads(notes.read_text())
    assert not given.keys() & withheld
    expected = {"NCCL_NET": "Socket", "HSA_NO_SCRATCH_RECLAIM": "1", "NCCL_ALGO": "Ring"}
    assert expected.items() <= given.items()


def test_wrong_values_are_an_event_that_fails_the_node(node, install):
    install("all_reduce_perf", f"print({collective_log(wrong=3)!r}); sys.exit(1)")
    outcome = collective(node)
    assert (statuses(outcome), outcome.measurements) == ({"node": "fail"}, ())
    assert outcome.findings[0].event


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("sys.exit('librccl.so.1: cannot open shared object file')", r"\b1\b.*librccl"),
        ("os.kill(os.getpid(), 9)", "signal 9"),
        ("print('n1: Test HIP failure common.cu:9 out of memory')", "out of memory"),
        (f"print({collective_log().partition('# Out of')[0]!r})", "code 0"),
        ("time.sleep(60)", r"\btime"),
    ],
    ids=["no library", "killed", "error", "cut short", "hang"],
)
def test_a_run_that_does_not_finish_is_unknown_and_never_slow(node, install, body, said):
    calls = install("all_reduce_perf", body)
    outcome = collective(node, timeout=2 if "sleep" in body else 60)
    assert (statuses(outcome), outcome.measurements) == ({"node": "unknown"}, ())
    assert re.search(said, outcome.findings[0].message)
    assert len(calls()) == 1


def test_loopback_skips_a_node_without_rails_or_without_perftest(small, install, tmp_path):
    for node, reason in (small, "perftest"), (make_node(tmp_path / "n", nics=0), "RDMA"):
        (finding,) = loopback(node).findings
        assert finding.status.value == "skip"
        assert reason in finding.message


def test_each_active_rail_runs_at_its_routable_gid(small, install):
    small.set_port("ionic_0", up=False)
    calls = install_perftest(install)
    outcome = loopback(small)
    assert statuses(outcome) == {"ionic_1": "pass"}
    assert [call.startswith("-d ionic_1 -i 1 -x 1 ") for call in calls()] == [True, True]
    (measurement,) = outcome.measurements
    assert (measurement.component, measurement.samples) == ("ionic_1", [49.152])
    assert measurement.params["memory"] == "host"


def test_rocm_numbers_gpus_in_the_drivers_order_and_not_by_address(small, install):
    small.path(f"{NODES}/2").rename(small.path(f"{NODES}/10"))
    calls = install_perftest(install, usage="--use_rocm=<id>")
    outcome = loopback(small)
    assert [re.findall(r"rocm=(\d)", call) for call in calls()] == [["1"], ["1"], ["0"], ["0"]]
    assert [each.params["memory"] for each in outcome.measurements] == ["gpu", "gpu"]


def test_cuda_is_given_the_gpus_address(small, install):
    swap_in_h100s(small, 2)
    calls = install_perftest(install, usage="--use_cuda_bus_id=<id>")
    loopback(small)
    assert f"--use_cuda_bus_id={facts_of(small).gpus.devices[0].address}" in calls()[0]


def test_a_node_without_gpu_direct_is_measured_from_host_memory(small, install):
    small.path(PEER_MEMORY).unlink()
    calls = install_perftest(install, usage="--use_rocm=<id>")
    assert {each.params["memory"] for each in loopback(small).measurements} == {"host"}
    assert "rocm" not in "".join(calls())


def test_a_run_that_landed_on_another_gpu_is_repeated_from_host_memory(small, install):
    lands = "if '--use_rocm=0' in argv: print('Using ROCm Device with ID: 0, PCI Bus ID: 0xfe,')"
    install_perftest(install, lands, usage="--use_rocm=<id>")
    assert [each.params["memory"] for each in loopback(small).measurements] == ["host", "gpu"]


@pytest.mark.parametrize("side", ["is_client", "not is_client"])
def test_one_side_that_fails_leaves_no_process_and_spares_the_next_rail(small, install, side):
    calls = install_perftest(install, f"if {side} and 'ionic_0' in argv: sys.exit('no memory')")
    outcome = loopback(small)
    assert statuses(outcome) == {"ionic_0": "unknown", "ionic_1": "pass"}
    assert "no memory" in outcome.findings[0].message
    assert calls()


def test_rails_of_different_numa_nodes_are_measured_together(small, install, tmp_path):
    second = facts_of(small).rdma.ports[1]
    small.write(f"/sys/bus/pci/devices/{second.nic.address}", {"numa_node": 1})
    all_four_started = f"open('{tmp_path}/calls').read().count('ionic_') == 4"
    install_perftest(install, f"while is_client and not {all_four_started}: time.sleep(0.01)")
    assert statuses(loopback(small, timeout=20)) == {"ionic_0": "pass", "ionic_1": "pass"}


@pytest.mark.slow
def test_a_rail_that_hangs_leaves_time_for_the_next(small, install):
    calls = install_perftest(install, "if is_client and 'ionic_0' in argv: time.sleep(60)")
    assert statuses(loopback(small, timeout=6)) == {"ionic_0": "unknown", "ionic_1": "pass"}
    assert len(calls()) == 4


def test_a_rail_that_moves_nothing_does_not_pass(small, install):
    install_perftest(install, log=perftest_log(0, messages=0))
    assert set(statuses(loopback(small)).values()) == {"unknown"}


@pytest.mark.parametrize("printed", [196.6, 180, 0], ids=["right", "misjudged", "unknown"])
def test_loopback_speed_does_not_rest_on_perftests_idea_of_the_cpus_clock(small, install, printed):
    calls = install_perftest(install, log=perftest_log(printed))
    outcome = loopback(small, seconds=4)
    assert " -D 4 -f 1 " in calls()[0]
    assert [each.samples for each in outcome.measurements] == [[24.576], [24.576]]


def test_a_perftest_that_prints_in_colour_is_read(small, install):
    coloured = "".join(f"\x1b[32m{line}\x1b[0m\n" for line in perftest_log().splitlines())
    install_perftest(install, log=coloured)
    assert [each.samples for each in loopback(small).measurements] == [[49.152], [49.152]]


def test_a_job_that_arrives_stops_the_loopback(small, install, tmp_path):
    calls, cancel = install_perftest(install, "if is_client: time.sleep(600)"), Event()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(loopback, small, 600, cancel)
        made = tmp_path / "calls"
        wait_for(lambda: made.exists() and made.read_text().count("\n") == 2, "the client")
        cancel.set()
    assert set(statuses(running.result()).values()) == {"unknown"}
    assert len(calls()) == 2
