"""The rccl-tests and perftest engines, run against fakes of those programs."""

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
from preflight.checks.gpu.kfd_probe import KFD_NODES
from preflight.machine import open_machine
from preflight.model.profile import Profile
from preflight.model.units import GIB
from preflight.simulate.node import PEER_MEMORY, make_node, swap_in_h100s
from tests.support.logs import collective_log, perftest_log
from tests.support.processes import wait_for

FAKE_PROGRAM = """#!{python} -S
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
    """Return a function that puts a fake program on the PATH.

    That returns another, which lists the program's calls and asserts that all have ended.
    """
    folder, calls = tmp_path / "bin", tmp_path / "calls"
    folder.mkdir()
    monkeypatch.setenv("PATH", str(folder))

    def arguments():
        recorded = [json.loads(line) for line in calls.read_text().splitlines()]
        assert not [pid for pid, _ in recorded if psutil.pid_exists(pid)]
        return [" ".join(argv) for _, argv in recorded]

    def write(name, body, usage=""):
        script = FAKE_PROGRAM.format(
            python=sys.executable, usage=usage, calls=str(calls), body=body
        )
        (folder / name).write_text(script)
        (folder / name).chmod(0o755)
        return arguments

    return write


@pytest.fixture
def small_node(tmp_path):
    return make_node(tmp_path / "small", gpus=2, nics=2)


def gather(node):
    return gather_facts(open_machine(node.root))


def collective(node, name="allreduce", timeout=60):
    return measure_collective(gather(node), name, GIB, timeout, Event())


def loopback(node, timeout=60, cancel=None, seconds=1):
    return measure_loopback(Node(gather(node), Profile()), seconds, timeout, cancel or Event())


def install_perftest(install, before="", usage="", log=None):
    return install("ib_write_bw", PERFTEST.format(before=before, log=log or perftest_log()), usage)


def statuses(outcome):
    return {finding.component: finding.status.value for finding in outcome.findings}


def test_without_rccl_tests_the_collective_is_left_to_torch(node, install):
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


def test_rccl_tests_gets_no_launcher_variables_and_no_network(node, install, tmp_path, monkeypatch):
    withheld = {"SLURM_STEP_ID": "0", "PMIX_RANK": "3", "NCCL_TESTS_MIN_BW": "999"}
    for name, value in {**withheld, "NCCL_NET": "IB", "NCCL_ALGO": "Ring"}.items():
        monkeypatch.setenv(name, value)
    log, environment_file = collective_log(sizes=(GIB,) * 5), tmp_path / "notes"
    install(
        "all_reduce_perf",
        f"json.dump({{**os.environ}}, open('{environment_file}', 'w')); print({log!r})",
    )
    assert statuses(collective(node)) == {"node": "pass"}
    given = json.loads(environment_file.read_text())
    assert not given.keys() & withheld
    expected = {"NCCL_NET": "Socket", "HSA_NO_SCRATCH_RECLAIM": "1", "NCCL_ALGO": "Ring"}
    assert expected.items() <= given.items()


def test_wrong_values_are_an_event_that_fails_the_node(node, install):
    install("all_reduce_perf", f"print({collective_log(wrong=3)!r}); sys.exit(1)")
    outcome = collective(node)
    assert (statuses(outcome), outcome.measurements) == ({"node": "fail"}, ())
    assert outcome.findings[0].event
    assert outcome.findings[0].action == "inspect"


@pytest.mark.parametrize(
    ("body", "pattern"),
    [
        ("sys.exit('librccl.so.1: cannot open shared object file')", r"\b1\b.*librccl"),
        ("os.kill(os.getpid(), 9)", "SIGKILL"),
        ("print('n1: Test HIP failure common.cu:9 out of memory')", "out of memory"),
        (f"print({collective_log().partition('# Out of')[0]!r})", "code 0"),
        ("time.sleep(60)", r"\btime"),
    ],
    ids=["no library", "killed", "error", "cut short", "hang"],
)
def test_a_run_that_does_not_finish_is_unknown_and_never_slow(node, install, body, pattern):
    calls = install("all_reduce_perf", body)
    outcome = collective(node, timeout=2 if "sleep" in body else 60)
    assert (statuses(outcome), outcome.measurements) == ({"node": "unknown"}, ())
    (finding,) = outcome.findings
    assert re.search(pattern, finding.message)
    assert finding.action == {"unfinished": "reboot", "inconclusive": "inspect"}[finding.code]
    assert len(calls()) == 1


def test_loopback_skips_a_node_without_rails_or_without_perftest(small_node, install, tmp_path):
    for node, reason in (small_node, "perftest"), (make_node(tmp_path / "n", nics=0), "RDMA"):
        (finding,) = loopback(node).findings
        assert finding.status.value == "skip"
        assert reason in finding.message


def test_each_active_rail_uses_its_routable_gid(small_node, install):
    small_node.set_port("ionic_0", up=False)
    calls = install_perftest(install)
    outcome = loopback(small_node)
    assert statuses(outcome) == {"ionic_1": "pass"}
    assert [call.startswith("-d ionic_1 -i 1 -x 1 ") for call in calls()] == [True, True]
    (measurement,) = outcome.measurements
    assert (measurement.component, measurement.samples) == ("ionic_1", [49.152])
    assert measurement.params["memory"] == "host"


def test_rocm_numbers_gpus_in_the_drivers_order_and_not_by_address(small_node, install):
    small_node.path(f"{KFD_NODES}/2").rename(small_node.path(f"{KFD_NODES}/10"))
    calls = install_perftest(install, usage="--use_rocm=<id>")
    outcome = loopback(small_node)
    assert [re.findall(r"rocm=(\d)", call) for call in calls()] == [["1"], ["1"], ["0"], ["0"]]
    assert [measurement.params["memory"] for measurement in outcome.measurements] == ["gpu", "gpu"]


def test_cuda_is_given_the_gpus_address(small_node, install):
    swap_in_h100s(small_node, 2)
    calls = install_perftest(install, usage="--use_cuda_bus_id=<id>")
    loopback(small_node)
    assert f"--use_cuda_bus_id={gather(small_node).gpus.devices[0].address}" in calls()[0]


def test_a_node_without_gpu_direct_is_measured_from_host_memory(small_node, install):
    small_node.path(PEER_MEMORY).unlink()
    calls = install_perftest(install, usage="--use_rocm=<id>")
    assert {measurement.params["memory"] for measurement in loopback(small_node).measurements} == {
        "host"
    }
    assert "rocm" not in "".join(calls())


def test_a_run_that_landed_on_another_gpu_is_repeated_from_host_memory(small_node, install):
    wrong_gpu = (
        "if '--use_rocm=0' in argv: print('Using ROCm Device with ID: 0, PCI Bus ID: 0xfe,')"
    )
    install_perftest(install, wrong_gpu, usage="--use_rocm=<id>")
    assert [measurement.params["memory"] for measurement in loopback(small_node).measurements] == [
        "host",
        "gpu",
    ]


@pytest.mark.parametrize("side", ["is_client", "not is_client"])
def test_a_failed_server_or_client_leaves_no_process_and_the_next_rail_runs(
    small_node, install, side
):
    calls = install_perftest(install, f"if {side} and 'ionic_0' in argv: sys.exit('no memory')")
    outcome = loopback(small_node)
    assert statuses(outcome) == {"ionic_0": "unknown", "ionic_1": "pass"}
    assert "no memory" in outcome.findings[0].message
    assert calls()


def test_rails_of_different_numa_nodes_are_measured_together(small_node, install, tmp_path):
    second = gather(small_node).rdma.ports[1]
    small_node.write(f"/sys/bus/pci/devices/{second.nic.address}", {"numa_node": 1})
    all_four_started = f"open('{tmp_path}/calls').read().count('ionic_') == 4"
    install_perftest(install, f"while is_client and not {all_four_started}: time.sleep(0.01)")
    assert statuses(loopback(small_node, timeout=20)) == {"ionic_0": "pass", "ionic_1": "pass"}


@pytest.mark.slow
def test_a_rail_that_hangs_leaves_time_for_the_next(small_node, install):
    calls = install_perftest(install, "if is_client and 'ionic_0' in argv: time.sleep(60)")
    assert statuses(loopback(small_node, timeout=6)) == {"ionic_0": "unknown", "ionic_1": "pass"}
    assert len(calls()) == 4


def test_a_rail_that_moves_nothing_does_not_pass(small_node, install):
    install_perftest(install, log=perftest_log(0, messages=0))
    assert set(statuses(loopback(small_node)).values()) == {"unknown"}


@pytest.mark.parametrize("printed", [196.6, 180, 0], ids=["right", "misjudged", "unknown"])
def test_loopback_speed_does_not_depend_on_perftests_clock_estimate(small_node, install, printed):
    calls = install_perftest(install, log=perftest_log(printed))
    outcome = loopback(small_node, seconds=4)
    assert " -D 4 -f 1 " in calls()[0]
    assert [measurement.samples for measurement in outcome.measurements] == [[24.576], [24.576]]


def test_a_perftest_that_prints_in_colour_is_read(small_node, install):
    coloured = "".join(f"\x1b[32m{line}\x1b[0m\n" for line in perftest_log().splitlines())
    install_perftest(install, log=coloured)
    assert [measurement.samples for measurement in loopback(small_node).measurements] == [
        [49.152],
        [49.152],
    ]


def test_cancelling_stops_the_loopback(small_node, install, tmp_path):
    calls, cancel = install_perftest(install, "if is_client: time.sleep(600)"), Event()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(loopback, small_node, 600, cancel)
        recorded = tmp_path / "calls"
        wait_for(lambda: recorded.exists() and recorded.read_text().count("\n") == 2, "the client")
        cancel.set()
    assert set(statuses(running.result()).values()) == {"unknown"}
    assert len(calls()) == 2
