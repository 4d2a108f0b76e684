"""The help, and output that goes somewhere awkward."""

import json
import os
import re
import signal
import socket
import subprocess
import sys

import click
import pytest

from preflight_cli import main
from tests.support.processes import PREFLIGHT, preflight, run


def every_command(group=main.preflight):
    for command in group.commands.values():
        yield from every_command(command) if isinstance(command, click.Group) else [command]


@pytest.mark.parametrize("words", [[], ["help"], ["-h"], ["token"], ["help", "token"]])
def test_the_help_lists_commands_and_cuts_no_summary(words, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "70")
    assert main.run(words) == 0
    lines = capsys.readouterr().out.splitlines()[1:]
    group = main.preflight.commands["token"] if "token" in words else main.preflight
    assert {line.split()[0] for line in lines if line} >= group.commands.keys()
    assert [line for line in lines if line.endswith("...") or len(line) > 70] == []


def test_every_option_is_explained():
    options = [
        (c.name, p) for c in every_command() for p in c.params if isinstance(p, click.Option)
    ]
    assert [(name, p.name) for name, p in options if (p.help or "[").startswith("[")] == []


@pytest.mark.parametrize("words", ["--help", "checks"])
@pytest.mark.slow
def test_a_closed_pipe_is_not_taken_for_a_failed_check(words):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        done = subprocess.run(
            [PREFLIGHT, words],
            stdout=pipe,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONUNBUFFERED": ""},
            timeout=60,
        )
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.slow
def test_ctrl_c_while_waiting_for_the_server_gets_one_line(processes):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        mute.settimeout(60)
        address = f"http://127.0.0.1:{mute.getsockname()[1]}"
        status = processes.start("status", PREFLIGHT, "status", "--server", address)
        with mute.accept()[0] as connection:
            connection.recv(1)
            status.process.send_signal(signal.SIGINT)
            assert status.process.wait(60) == 130
    assert status.output.strip() == "preflight: interrupted"


@pytest.mark.slow
def test_a_full_disk_is_not_called_a_bug():
    done = run("sh", "-c", '"$0" checks --json >/dev/full', PREFLIGHT)
    (said,) = done.stderr.splitlines()
    assert done.returncode == 2
    assert "No space left on device" in said
    assert "PREFLIGHT_DEBUG" not in said


@pytest.mark.parametrize(
    ("raised", "code", "said"),
    [("KeyboardInterrupt", 130, "interrupted"), ("ImportError", 2, "install")],
)
def test_trouble_while_importing_gets_one_line(tmp_path, raised, code, said):
    (tmp_path / "click.py").write_text(f"raise {raised}")
    done = preflight("check", env={"PYTHONPATH": tmp_path})
    assert (done.returncode, done.stderr.count("\n")) == (code, 1)
    assert said in done.stderr


def test_a_narrow_terminal_keeps_names_whole(node, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    node.set_port("ionic_3", up=False)
    assert main.run(["check", "--only", "rdma", "--root", str(node.root)]) == 1
    assert re.search("fail +rdma.link +ionic_3 .*DOWN", capsys.readouterr().out)


@pytest.mark.slow
def test_json_is_utf_8_in_any_locale(server):
    server.post("n1", findings=[{"check": "site.fan", "status": "fail", "message": "90 °C ✗"}])
    settings = {"PREFLIGHT_TOKEN": server.token("reader"), "PYTHONIOENCODING": "latin-1"}
    done = preflight("node", "n1", "--json", "--server", server.url, env=settings, encoding="utf-8")
    assert json.loads(done.stdout)["findings"][0]["message"] == "90 °C ✗"


@pytest.mark.slow
def test_check_imports_nothing_heavy(node):
    program = (
        "import sys; from preflight_cli.main import run; run(sys.argv[1:]); print(*sys.modules)"
    )
    done = run(sys.executable, "-c", program, "check", "--json", "--root", node.root)
    loaded = set(done.stdout.splitlines()[-1].split())
    assert "preflight.checks.runner" in loaded
    assert loaded & {"fastapi", "httpx", "numpy", "rich", "sqlalchemy", "torch"} == set()
