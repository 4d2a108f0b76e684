"""What a user installs works with no checkout in reach. These tests need a package index."""

import json
import os
import re
import sys
from urllib.parse import urljoin

import pytest

from tests.support.network import must, require_namespaces
from tests.support.processes import LISTENING, REPO, require, run
from tests.support.site import (
    divert_syslog,
    idle_slurm,
    install_hook,
    quoted,
    wait_for_first_receipt,
)
from tests.support.up import FIGURE, dashboard_of, get, start_up

PIP_SECONDS = 600
# A diskless node: no network, nothing to write on but a tmpfs for the state, and no HOME.
DISKLESS = """
ip link set lo up
mount -t tmpfs tmpfs "$PREFLIGHT_STATE_DIR"
mount --bind "$0" "$0"
for folder in "$0" /; do mount -o remount,bind,ro "$folder"; done
! touch "$0/written" 2>/dev/null && exec env -u HOME "$@"
"""
FETCH = """
import sys, urllib.request as web
browser = web.build_opener(web.ProxyHandler({}), web.HTTPCookieProcessor())
for address in sys.argv[1:]:
    print(browser.open(address, timeout=30).read().decode()[:100_000])
"""


def new_environment(folder):
    must(sys.executable, "-m", "venv", folder / "venv")
    return folder / "venv/bin"


@pytest.mark.slow
def test_a_folder_of_wheels_makes_a_read_only_image_that_works_with_no_network(
    tmp_path, processes, node
):
    require_namespaces("--net", "--mount")
    require("ip", "nsenter")
    wheels, bin_folder = tmp_path / "wheels", new_environment(tmp_path)
    pip, preflight = bin_folder / "pip", bin_folder / "preflight"
    must(pip, "wheel", "-c", REPO / "constraints.txt", "-w", wheels, REPO, timeout=PIP_SECONDS)
    offline = ("--no-compile", "--no-index", "--find-links", wheels, "cluster-preflight")
    must("unshare", "--net", pip, "install", *offline, timeout=PIP_SECONDS)

    syslog = divert_syslog(tmp_path / "bin")
    env = idle_slurm(syslog.parent) | {"PYTHONPATH": ""}
    diskless = ("unshare", "--net", "--mount", "sh", "-ec", DISKLESS, bin_folder.parent)
    server = processes.start("server", *diskless, preflight, "server", "--port", 0, env=env)
    address = env["PREFLIGHT_SERVER"] = server.wait_for_output(LISTENING)[1]
    inside = ("nsenter", "--net", "--mount", "--target", server.process.pid, "env", "-u", "HOME")

    assert "host.memory" in must(*inside, preflight, "check", "--root", node.root, env=env)
    token = must(*inside, preflight, "token", "create", "--role", "operator", env=env).strip()
    env["PREFLIGHT_TOKEN"] = token
    agent = processes.start("agent", *inside, preflight, "agent", "--root", node.root, env=env)
    assert wait_for_first_receipt(agent) == "healthy"
    for hook in ("prolog", "epilog", "prolog-slurmctld"):
        job = {"PATH": f"{syslog.parent}:{os.environ['PATH']}", "SLURM_JOB_NODELIST": "n001"}
        done = run(*inside, bin_folder / f"preflight-{hook}", env=env | job | {"SLURM_JOB_ID": 1})
        assert (done.returncode, done.stderr) == (0, "")
    pages = (f"{address}/signin?token={token}&next=/nodes/n001", f"{address}/static/plotly.js")
    fetched = must(*inside, bin_folder / "python", "-c", FETCH, *pages)
    assert re.search("rdma.link.*plotly.js v", fetched, re.S)
    assert "ERROR" not in server.output + agent.output


@pytest.mark.slow
def test_a_copy_from_git_checks_benchmarks_and_serves(tmp_path, processes, node):
    require("git")
    if not (REPO / ".git").exists():
        pytest.skip("needs a git checkout")
    bin_folder = new_environment(tmp_path)
    install = (bin_folder / "pip", "install", "--no-compile", "-c", REPO / "constraints.txt")
    must(*install, f"git+{REPO.as_uri()}", cwd=tmp_path, timeout=PIP_SECONDS)
    preflight, outside = bin_folder / "preflight", {"PYTHONPATH": ""}

    assert "host.memory" in must(preflight, "check", cwd=tmp_path, env=outside)
    report = must(preflight, "check", "--json", "--root", node.root, cwd=tmp_path, env=outside)
    assert len(json.loads(report)["inventory"]["gpus"]) == 8

    site = ("--prefix", tmp_path / "site")
    must(preflight, "setup", "server", "--name", "head", "--nodes", "n001", *site, env=outside)
    bundle = tmp_path / "site/etc/preflight/bundle.json"
    must(preflight, "setup", "node", bundle, "--node", "n001", *site, env=outside)
    prolog = tmp_path / "site/usr/local/libexec/preflight/preflight-prolog"
    assert prolog.read_bytes() == (REPO / "deploy/bin/preflight-prolog").read_bytes()

    with_torch = outside | {"PREFLIGHT_BENCH_PYTHON": quoted(sys.executable)}
    up = start_up(processes, preflight, "up", "--port", 0, cwd=tmp_path, env=with_torch)
    address = dashboard_of(up)
    assert re.search(FIGURE, up.output), up.output
    stylesheet = re.search(r'rel="stylesheet" href="(.+?)"', get(address).text)[1]
    assert get(urljoin(address, stylesheet)).headers["content-type"].startswith("text/css")

    syslog = divert_syslog(tmp_path / "bin")
    hook = sorted(bin_folder.glob("preflight-*"))
    assert [file.name for file in hook] == sorted(os.listdir(install_hook(tmp_path / "own").parent))
    must("install", "-D", "-m", "755", "-t", tmp_path / "libexec", *hook)  # as in the guide
    for folder in (bin_folder, tmp_path / "libexec"):
        for name, saying in (
            ("prolog", "agent"),
            ("epilog", "agent"),
            ("prolog-slurmctld", "no node"),
        ):
            done = run(folder / f"preflight-{name}", cwd=tmp_path, env={"PATH": syslog.parent})
            assert done.returncode == 0
            assert saying in done.stderr  # so the client was found, and ran
