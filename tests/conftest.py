import gc
import os
import shutil
import signal
import subprocess
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import settings

from preflight.simulate.node import make_node
from tests.support.kubernetes import ControlPlane
from tests.support.postgres import Postgres
from tests.support.processes import Processes
from tests.support.server import Server, database_url

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A shell's background job ignores Ctrl-C, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


MEMORY_FOLDER = "/dev/shm"
LEFT_OUT = pytest.StashKey[Counter]()


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run slow tests too, and skip none")
    parser.addoption("--gpu", action="store_true", help="run the tests that need a real GPU too")


def pytest_configure(config):
    """Keeps the tests' files in memory, where writing and syncing them costs little."""
    config.stash[LEFT_OUT] = Counter()
    gc.set_threshold(20_000)  # imports and reports make many objects and little garbage
    if _has_room_for_tests(MEMORY_FOLDER, gib=4 if config.getoption("--all") else 1):
        tempfile.tempdir = MEMORY_FOLDER  # not TMPDIR, as some commands must do with no such folder


def _has_room_for_tests(folder, gib):
    """A container's /dev/shm is often small, or forbids running the scripts that tests write."""
    return (
        os.access(folder, os.W_OK)
        and shutil.disk_usage(folder).free > gib << 30
        and not os.statvfs(folder).f_flag & os.ST_NOEXEC
    )


@pytest.hookimpl(trylast=True)  # after -k and -m, so that only tests that were asked for count
def pytest_collection_modifyitems(config, items):
    # The longest files first, or one worker would still be at it when the others are done.
    items.sort(key=lambda item: item.path.parent.name not in ("system", "fabric", "dashboard"))
    if not config.getoption("--gpu"):
        _deselect("gpu", config, items)
    if config.getoption("--all"):
        return
    slow = _deselect("slow", config, items)
    config.stash[LEFT_OUT].update(map(_kind_of_slow_test, slow))
    if hasattr(config, "workeroutput"):  # pytest-xdist collects only in its workers
        config.workeroutput["left_out"] = dict(config.stash[LEFT_OUT])


def _deselect(marker, config, items):
    marked = [item for item in items if item.get_closest_marker(marker)]
    items[:] = [item for item in items if not item.get_closest_marker(marker)]
    config.hook.pytest_deselected(items=marked)
    return marked


def _kind_of_slow_test(item):
    if "postgresql" in item.name or "postgres" in item.fixturenames:
        return "on PostgreSQL"
    if item.path.parent.name == "system" or "control_plane" in item.fixturenames:
        return "on Slurm, Kubernetes, QEMU or other real services"
    return "with PyTorch, a browser, subprocesses or large inputs"


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    if left_out := getattr(node, "workeroutput", {}).get("left_out"):
        node.config.stash[LEFT_OUT] = Counter(left_out)


def pytest_collection_finish():
    """Stops the garbage collector from walking all the imported modules again and again."""
    gc.freeze()


def pytest_unconfigure(config):
    """Ends the output with one line on the tests that were left out."""
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    if terminal and (left_out := config.stash.get(LEFT_OUT, None)):
        kinds = "; ".join(f"{count} {kind}" for kind, count in left_out.most_common())
        line = f"Left out {left_out.total()} slow tests ({kinds}). To run them: scripts/test --all"
        if terminal.stats.get("skipped"):
            line += ". To see why others were skipped: scripts/test -rs"
        terminal.write_line(line)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Under --all, only git's history may be missing, or the captures, which we may not ship."""
    report = yield
    if report.skipped and item.config.getoption("--all"):
        reason = report.longrepr[2]
        if "PREFLIGHT_CAPTURES" not in reason and "--unshallow" not in reason:
            report.outcome, report.longrepr = "failed", f"--all allows no skip. {reason}"
    return report


@pytest.fixture(scope="session")
def _state_folders(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(autouse=True)
def _own_settings(monkeypatch, _state_folders):
    """No test sees the settings or the state of a real installation, or the terminal's width."""
    for variable in os.environ.keys() - {"PREFLIGHT_CAPTURES"}:
        if variable.startswith(("PREFLIGHT_", "NCCL_", "SLURM", "KUBE", "COLUMNS")):
            monkeypatch.delenv(variable)
    monkeypatch.setenv("PREFLIGHT_CONFIG", os.devnull)
    monkeypatch.setenv("PREFLIGHT_STATE_DIR", tempfile.mkdtemp(dir=_state_folders))


@pytest.fixture(scope="session")
def _node_template(tmp_path_factory):
    return make_node(tmp_path_factory.mktemp("template") / "n001")


@pytest.fixture
def node(tmp_path, _node_template):
    """A healthy, simulated node with eight MI300X GPUs and eight Pollara NICs."""
    root = tmp_path.resolve() / "n001"
    subprocess.run(["cp", "-RPT", _node_template.root, root], check=True)  # faster than Python
    return replace(_node_template, root=root)


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path / "logs") as started:
        yield started


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as running:
        yield running


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("kubernetes")) as running:
        yield running


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def db(request, tmp_path):
    """The URL of a new database of each kind. A `Server` in `tmp_path` uses it too."""
    if request.param == "sqlite":
        yield database_url(tmp_path)
        return
    postgres = request.getfixturevalue("postgres")
    (tmp_path / "database-url").write_text(url := postgres.new_database())
    yield url
    postgres.drop(url)


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path) as running:
        yield running


@pytest.fixture
def hang(node, monkeypatch):
    """Makes reading one of the node's files block, as a wedged driver does."""
    monkeypatch.setattr("preflight.machine.deadlines.READ_SECONDS", 0.5)
    monkeypatch.setattr("preflight.machine.deadlines.SECOND_READ_SECONDS", 0.3)
    holders = []

    def make_hang(path):
        node.path(path).unlink(missing_ok=True)
        os.mkfifo(node.path(path))
        holders.append(os.open(node.path(path), os.O_RDWR))

    yield make_hang
    for holder in holders:
        os.close(holder)  # the stuck readers now see the end of the file


@pytest.fixture(scope="session")
def captures():
    folder = os.environ.get("PREFLIGHT_CAPTURES")
    if not folder:
        pytest.skip("needs PREFLIGHT_CAPTURES, a folder of captures from real machines")
    return Path(folder)


@pytest.fixture
def disk_path():
    """Like `tmp_path`, but never under /dev/shm."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        yield Path(folder)
