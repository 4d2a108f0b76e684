"""The fork server reports how each child ends, and leaves none behind."""

import time

import psutil
import pytest

from preflight.bench.fork_client import ForkServer, WorkerError
from tests.support.benchmarks import python_with
from tests.support.processes import survivors, wait_for

# A fake torch, which the server only imports, and an extra worker module with these functions.
CHILDREN = """
import os, pathlib, signal, time, types
cuda = types.SimpleNamespace(is_initialized=lambda: False)
version = types.SimpleNamespace(hip=None)
sys.modules["torch"] = types.SimpleNamespace(__version__="0", version=version, cuda=cuda)
def linger(mark):
    def tidy_up(*_):
        time.sleep(0.3)
        pathlib.Path(mark).touch()
    signal.signal(signal.SIGTERM, tidy_up)
    sys.modules["preflight_worker.pipes"].send("ready", pid=os.getpid())
    time.sleep(600)
def chatter():
    while True:
        print("still here", flush=True)
        time.sleep(0.01)
def end(how):
    exec(how)
sys.modules["preflight_worker.children"] = sys.modules["__main__"]
"""


@pytest.fixture
def server():
    return ForkServer(python_with(CHILDREN), {})


def test_each_childs_exit_code_comes_with_its_index(server):
    calls = [{"how": how} for how in ("pass", "1 / 0", "os.kill(os.getpid(), 9)")]
    with server:
        server.wait_until_started()
        messages = list(server.run_all("children.end", calls, time.monotonic() + 60))
    assert {index: m["code"] for index, m in messages if m["kind"] == "exited"} == {
        0: 0,
        1: 1,
        2: -9,
    }


def test_a_librarys_output_does_not_hide_a_hang(server):
    with server:
        server.wait_until_started()
        with pytest.raises(WorkerError) as raised:
            list(server.run_all("children.chatter", [{}], time.monotonic() + 60, 0.2))
    assert (raised.value.how, raised.value.waited) == ("timed out", 0.2)


@pytest.mark.slow
def test_a_child_gets_time_to_free_its_memory_and_is_then_killed(server, tmp_path):
    with server:
        server.wait_until_started()
        ready = server.start("children.linger", mark=f"{tmp_path}/x").next_message(60)
        child = psutil.Process(ready["pid"])
    assert (tmp_path / "x").exists()
    wait_for(lambda: not survivors([child]), "the SIGKILL to take effect", timeout=5)
