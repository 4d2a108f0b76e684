"""scripts/run on a machine that has nothing set up."""

import os
import re
import sys
import zipfile
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from tests.support.messages import mentions
from tests.support.network import must, require_namespaces
from tests.support.processes import REPO, run
from tests.support.site import quoted, write_script
from tests.support.up import FIGURE, dashboard_of, start_up

RUN = REPO / "scripts/run"


def complaint(tmp_path, **settings):
    """The one line with which it gives up, having set nothing up."""
    done = run(RUN, "check", env={"PREFLIGHT_VENV": tmp_path / "venv", **settings})
    assert (done.returncode, done.stdout) == (2, "")
    assert not (tmp_path / "venv").exists()
    (line,) = done.stderr.splitlines()
    return line


def test_a_missing_venv_module_gets_one_line_with_the_fix(tmp_path):
    (tmp_path / "ensurepip.py").write_text("raise ImportError")  # the part that Debian splits off
    line = complaint(tmp_path, PYTHON=sys.executable, PYTHONPATH=tmp_path)
    assert "apt install python3-venv" in line


def test_a_missing_python_gets_one_line_with_the_fix(tmp_path):
    assert "3.10" in complaint(tmp_path, PYTHON=tmp_path / "python3")


def test_a_system_that_is_not_linux_gets_one_line_with_the_fix(tmp_path):
    write_script(tmp_path / "bin/uname", "echo Darwin")
    line = complaint(tmp_path, PATH=f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    assert mentions(line, "Darwin", "Linux")


def test_a_folder_that_cannot_be_made_gets_one_line_with_the_fix(tmp_path):
    line = complaint(tmp_path, PYTHON=sys.executable, PREFLIGHT_VENV=f"{os.devnull}/venv")
    assert "set PREFLIGHT_VENV" in line


def test_no_pinned_version_needs_a_newer_python_than_we_do():
    """As far as can be told with no index: of those that are installed here."""
    installed = {canonicalize_name(each.name): each for each in metadata.distributions()}
    _, *lines = (REPO / "constraints.txt").read_text().splitlines()
    needs = {
        pin.name: SpecifierSet(found.metadata.get("Requires-Python", ""))
        for pin in map(Requirement, lines)
        if not pin.marker or pin.marker.evaluate({"python_version": "3.10"})
        if (found := installed.get(canonicalize_name(pin.name))) and found.version in pin.specifier
    }
    assert needs
    assert [name for name, pythons in needs.items() if "3.10.12" not in pythons] == []


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """Made by the script, from a package index. It has no torch."""
    folder = tmp_path_factory.mktemp("run") / "venv"
    settings = {"PREFLIGHT_VENV": folder, "PYTHON": sys.executable, "PIP_COMPILE": "false"}
    assert must(RUN, "--version", env=settings, timeout=600).startswith("preflight")
    return folder


def has_torch(venv):
    return any(venv.glob("lib/*/site-packages/torch-*"))


@pytest.fixture
def no_torch(venv, tmp_path):
    """Settings for a machine without torch, on which pip finds only an empty stand-in for it."""
    version = re.search(r"^torch==(.+)", (REPO / "constraints.txt").read_text(), re.M)[1]
    about = f"torch-{version}.dist-info"
    with zipfile.ZipFile(tmp_path / f"torch-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr("torch/__init__.py", "raise ImportError('a stand-in')")
        wheel.writestr(
            f"{about}/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {version}"
        )
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{about}/RECORD", "")
    yield {
        "PREFLIGHT_VENV": venv,
        "PYTHON": write_script(tmp_path / "python", f'exec {quoted(sys.executable)} -S "$@"'),
        "PIP_NO_INDEX": 1,
        "PIP_FIND_LINKS": tmp_path,
    }
    if has_torch(venv):
        must(venv / "bin/pip", "uninstall", "--yes", "torch")


@pytest.mark.slow
def test_it_runs_up_with_the_machines_own_torch(venv, no_torch, processes, tmp_path):
    with_torch = no_torch | {"PYTHON": sys.executable, "PREFLIGHT_PORT": 0}
    created = (venv / "pyvenv.cfg").stat().st_mtime_ns
    up = start_up(processes, RUN, env=with_torch, cwd=tmp_path)
    dashboard_of(up)
    assert re.search(FIGURE, up.output), up.output
    assert (venv / "pyvenv.cfg").stat().st_mtime_ns == created
    assert not has_torch(venv)


@pytest.mark.slow
def test_without_torch_it_shows_the_checks_and_warns_before_the_download(venv, no_torch):
    done = run(RUN, "bench", env=no_torch)
    assert re.search(r"host\.memory.*\bdownload", done.stderr, re.S), done.stderr
    assert (done.returncode, mentions(done.stderr, "measured")) == (2, True)
    assert has_torch(venv)


@pytest.mark.slow
def test_a_command_that_runs_no_benchmark_downloads_nothing(venv, no_torch):
    assert "host.memory" in must(RUN, "check", env=no_torch)
    assert not has_torch(venv)


@pytest.mark.slow
def test_on_an_amd_node_it_names_the_rocm_build_and_downloads_nothing(venv, no_torch, node):
    require_namespaces("--mount")
    on_node = ("unshare", "--mount", "sh", "-c", 'mount --bind "$0" /sys && exec "$@"')
    done = run(*on_node, node.path("/sys"), RUN, "bench", env=no_torch)
    assert "ROCm" in done.stderr
    assert re.search(r"unknown +bench\.allreduce", done.stdout), done.stdout
    assert not has_torch(venv)
