"""The systemd units and the example settings."""

import os
import re
import select
import shlex
import socket

import pytest

from preflight_cli.settings import load_settings
from tests.support.processes import PREFLIGHT, REPO, require, run

INSTALLED = "/opt/preflight/bin/preflight"
AGENT, SERVER = (REPO / f"deploy/systemd/preflight-{name}.service" for name in ("agent", "server"))


def directives(unit):
    return dict(re.findall(r"^(\w+)=(.*)", unit.read_text(), re.M))


def unit_command(unit):
    return shlex.split(directives(unit)["ExecStart"].replace(INSTALLED, shlex.quote(PREFLIGHT)))


@pytest.mark.parametrize("unit", [AGENT, SERVER], ids=["agent", "server"])
def test_systemd_verifies_each_unit_without_warnings(unit, tmp_path):
    require("systemd-analyze")
    copy = tmp_path / unit.name
    copy.write_text(unit.read_text().replace(f"={INSTALLED}", f'="{PREFLIGHT}"'))
    done = run("systemd-analyze", "verify", copy)
    assert done.returncode == 0, done.stderr
    assert unit.name not in done.stdout + done.stderr  # a misspelt key is only a warning


def test_slurmd_comes_after_the_agent_and_never_depends_on_it():
    assert [key for key, value in directives(AGENT).items() if "slurmd" in value] == ["Before"]


def test_the_agents_unit_is_not_sandboxed():
    confining = "Private|Protect|Restrict|Device|Proc|Capability|SystemCall|ReadOnly|Inaccessible"
    assert [key for key in directives(AGENT) if re.match(f"{confining}|User$", key)] == []


@pytest.mark.slow
def test_the_agents_command_tells_systemd_that_it_is_ready_with_no_server(
    node, processes, tmp_path
):
    address = f"preflight-test-{os.getpid()}"
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd,
        socket.socket() as closed_port,
    ):
        systemd.bind(f"\0{address}")
        closed_port.bind(("127.0.0.1", 0))
        settings = {
            "NOTIFY_SOCKET": f"@{address}",
            "PREFLIGHT_SERVER": f"http://127.0.0.1:{closed_port.getsockname()[1]}",
            "PREFLIGHT_TOKEN": "pf_any",
        }
        agent = processes.start("agent", *unit_command(AGENT), "--root", node.root, env=settings)
        assert select.select([systemd], [], [], 60)[0], agent.output
        assert systemd.recv(100) == b"READY=1"


@pytest.mark.parametrize("name", ["preflight", "server"])
@pytest.mark.parametrize("comment", ["#", ""], ids=["as shipped", "with every line"])
def test_an_example_of_the_settings_loads(name, comment, tmp_path, monkeypatch):
    text = (REPO / f"deploy/config/{name}.toml").read_text()
    copy = tmp_path / "settings.toml"
    copy.write_text(re.sub(r"^#(?=\w)", comment, text, flags=re.M))
    copy.chmod(0o600)
    monkeypatch.setenv("PREFLIGHT_CONFIG", str(copy))
    monkeypatch.delenv("PREFLIGHT_STATE_DIR")
    settings = load_settings()

    assert settings.mode == "observe"
    assert settings.model_fields_set == set(re.findall(r"^(\w+) =", copy.read_text(), re.M))
    if name == "server":  # the one folder that its unit lets it write
        assert str(settings.state_dir) == f"/var/lib/{directives(SERVER)['StateDirectory']}"
