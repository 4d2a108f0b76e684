"""`preflight up` on this machine."""

import os
import re
import signal
import socket

import pytest

from preflight.simulate.node import make_node
from preflight_cli.commands.up import choose_benchmark
from tests.support.checking import make_inspector
from tests.support.messages import mentions
from tests.support.processes import PREFLIGHT, survivors, wait_for
from tests.support.up import ADDRESS, FIGURE, dashboard_of, get, start_up

UP = (PREFLIGHT, "up", "--port", 0)


def press_ctrl_c(up):
    os.killpg(up.process.pid, signal.SIGINT)


def freeze_mid_benchmark(up):
    """The worker and its two ranks. One rank is stopped, so that none can end by finishing."""

    def with_ranks():
        family = up.process.children(recursive=True)
        return family if len(family) == 3 else None

    family = wait_for(with_ranks, "the benchmark's ranks", timeout=90)
    family[-1].suspend()
    return family


def assert_all_end(family):
    try:
        wait_for(lambda: not survivors(family), "the benchmark's processes to end", timeout=15)
    finally:
        for process in survivors(family):
            process.kill()


@pytest.mark.slow
def test_it_prints_the_verdict_then_the_figure_then_the_address_and_stops_on_ctrl_c(processes):
    up = start_up(processes, *UP, env={"PREFLIGHT_NODE": "desk"})
    address = dashboard_of(up)

    printed = re.match(rf"desk: (?:pass|warn) .*?{FIGURE}.*{ADDRESS}", up.output, re.S)
    assert printed, up.output
    (result,) = get(f"{address}api/v1/nodes/desk").json()["results"]
    assert f"{result['value']:.2f}" == printed[1]
    assert "desk" in get(address).text
    assert up.process.children() == []

    press_ctrl_c(up)
    assert up.process.wait(15) == 0
    assert "Ctrl-C" in up.output.splitlines()[-1]
    assert "Warning" not in up.output


@pytest.mark.slow
def test_it_takes_another_port_when_its_own_is_taken(processes):
    with socket.create_server(("127.0.0.1", 0)) as other_program:
        taken = other_program.getsockname()[1]
        up = start_up(processes, PREFLIGHT, "up", "--no-bench", env={"PREFLIGHT_PORT": taken})
        address = dashboard_of(up)

    assert mentions(up.output, taken)
    assert address != f"http://127.0.0.1:{taken}/"
    assert "Preflight" in get(address).text


@pytest.mark.parametrize("presses", [1, 2])
@pytest.mark.slow
def test_ctrl_c_in_mid_benchmark_leaves_no_process(processes, presses):
    up = start_up(processes, *UP)
    family = freeze_mid_benchmark(up)
    press_ctrl_c(up)
    if presses == 2:  # while it waits for the stopped rank
        wait_for(lambda: len(survivors(family)) < 3, "the first of them to end")
        press_ctrl_c(up)

    assert_all_end(family)
    assert up.process.wait(15) == 0
    assert "Traceback" not in up.output


@pytest.mark.slow
def test_sigkill_in_mid_benchmark_leaves_no_process(processes):
    up = start_up(processes, *UP)
    family = freeze_mid_benchmark(up)
    up.process.kill()
    assert_all_end(family)


@pytest.mark.parametrize(("gpus", "benchmark"), [(0, "allreduce"), (1, "gemm"), (8, "allreduce")])
def test_it_chooses_a_benchmark_that_gives_a_figure(tmp_path, gpus, benchmark):
    node = make_node(tmp_path / "desk", gpus=gpus, nics=0)
    assert choose_benchmark(make_inspector(node)).name == benchmark
