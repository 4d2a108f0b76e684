"""With no setting changed, the server refuses plain HTTP and state files are private."""

import fcntl
import os
import socket
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from preflight import PreflightError
from preflight_agent import kill_switch
from preflight_agent.hook_listener import serve_hooks
from preflight_cli.commands import healthcheck
from preflight_cli.main import run as run_command
from preflight_server.http.serving import require_loopback
from preflight_server.store.database import open_database

# Plain HTTP


@pytest.mark.parametrize("host", ["0.0.0.0", "0", "::", "192.0.2.1"])
def test_plain_http_beyond_loopback_is_refused_before_a_database_is_made(host, tmp_path, capsys):
    assert run_command(["server", "--host", host, "--db", f"sqlite:///{tmp_path}/new.db"]) == 2
    assert {"tls_cert", "insecure_http"} <= set(capsys.readouterr().err.split())
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "localhost", "::1"])
def test_loopback_needs_no_tls(host):
    require_loopback(host)


# Folders and locks


def start_agent(folder):
    return serve_hooks(folder, SimpleNamespace())


def become_leader(folder):
    with open_database(f"sqlite:///{folder}/server.db") as database:
        assert database.take_lead()


def enter(context):
    with context as value:
        return value


FIRST_COMMANDS = {
    "token": lambda folder: run_command(["token", "create", "--role", "reader"]),
    "server": become_leader,
    "agent": lambda folder: enter(start_agent(folder)),
    "healthcheck": lambda folder: enter(healthcheck.exclusive_run(folder)),
    "pause": lambda folder: kill_switch.pause(folder, 1),
    "off": lambda folder: kill_switch.switch_off(folder, ""),
}


@pytest.mark.parametrize("command", FIRST_COMMANDS)
def test_folders_and_locks_are_private_whichever_command_is_first(command, tmp_path, monkeypatch):
    monkeypatch.setenv("PREFLIGHT_STATE_DIR", str(folder := tmp_path / "new/state"))
    FIRST_COMMANDS[command](folder)
    created = folder.parent, folder, *folder.glob("*.lock"), *folder.glob("*.db")
    assert [path for path in created if path.stat().st_mode & 0o077] == []


def test_a_lock_on_a_world_readable_file_stops_nothing(tmp_path):
    tmp_path.chmod(0o755)
    with ExitStack() as stack:
        for path in (tmp_path, healthcheck.__file__):
            stack.callback(os.close, held := os.open(path, os.O_RDONLY))
            fcntl.flock(held, fcntl.LOCK_SH)
        become_leader(tmp_path)
        assert enter(healthcheck.exclusive_run(tmp_path / "server.db/unwritable")) is None
        with start_agent(tmp_path), pytest.raises(PreflightError):
            enter(start_agent(tmp_path))


def test_an_agent_of_the_first_release_keeps_its_socket(tmp_path):
    with socket.socket(socket.AF_UNIX) as old:
        old.bind(str(tmp_path / "agent.sock"))
        old.listen()
        with pytest.raises(PreflightError):
            enter(start_agent(tmp_path))
