"""Each common mistake gets one line, with the cause and the fix, from every command it can meet."""

import http.server
import os
import re
import shlex
import socket
import sys
import threading

import pytest

from preflight_cli import main
from preflight_cli.main import FIXES
from tests.support.messages import mentions
from tests.support.server import Server
from tests.support.site import idle_slurm, quoted

READING = [
    "status",
    "node n1",
    "admit n1",
    "pick 1",
    "job 7",
    "forecast n1",
    "drift",
    "offenders",
    "stragglers",
    "report n1",
    "drains",
    "audit",
]
ACTING = ["block n1", "release n1", "retest n1", "retire n1", "silence n1 --for 1h"]
WITH_LISTS = [f"{line.replace('n1', 'n[1-')}" for line in READING + ACTING if "n1" in line] + [
    "audit n[1-",
    "offenders n[1-",
    "pick 1 --from n[1-",
    "job 7 --start 1h --nodes n[1-",
    "burn-in n[1-",
    "token create --role agent --nodes n[1-",
    "token list --nodes n[1-",
]

NO_PATH = FIXES["no such file|not a directory"]


@pytest.fixture
def complaint(capsys, monkeypatch, tmp_path):
    """Runs a command line in an empty folder, and gives the one line with which it gives up."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PREFLIGHT_SCONTROL", str(idle_slurm(tmp_path)["PREFLIGHT_SCONTROL"]))

    def complain(line, **variables):
        for key, value in variables.items():
            monkeypatch.setenv(f"PREFLIGHT_{key}", str(value))
        code = main.run(shlex.split(line))
        out, err = capsys.readouterr()
        assert (code, out, err.count("\n")) == (2, "", 1), f"{line}: {out}{err}"
        return err.rstrip("\n")

    return complain


class Stranger(http.server.BaseHTTPRequestHandler):
    """Another program's web server. The first part of the path says how it answers."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        _, status, *_ = self.path.split("/")
        body = b'{"detail": "Not Found"}' if status == "404" else b"<html>Hello</html>"
        self.send_response(int(status))
        self.send_header("Content-Length", len(body))
        self.send_header("Location", "https://localhost/")
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET  # noqa: N815

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with (
        Server(tmp_path_factory.mktemp("site")) as ours,
        http.server.HTTPServer(("127.0.0.1", 0), Stranger) as stranger,
        socket.socket() as deaf,
    ):
        deaf.bind(("127.0.0.1", 0))
        threading.Thread(target=stranger.serve_forever, args=(0.01,), daemon=True).start()
        yield {
            "ours": ours.url,
            "port": ours.url.rpartition(":")[2],
            "stranger": f"http://127.0.0.1:{stranger.server_port}",
            "nobody": f"http://127.0.0.1:{deaf.getsockname()[1]}",
            "agent": ours.token("agent", "n9"),
            "reader": ours.token("reader"),
            "operator": ours.token("operator"),
        }
        stranger.shutdown()


@pytest.mark.parametrize(
    ("server", "token", "words"),
    [
        ("{ours}", "", "required.*PREFLIGHT_TOKEN"),
        ("{ours}", "pf_wrong", "know.*PREFLIGHT_TOKEN"),
        ("{ours}", "{agent}", "answered 403: .*; set PREFLIGHT_TOKEN"),
        ("{ours}/api/v1", "{operator}", "404.*--server"),
        ("{nobody}", "", "--server.*PREFLIGHT_SERVER"),
        ("{stranger}/200", "", "Preflight server.*--server"),
        ("{stranger}/401", "", "Preflight server.*--server"),
        ("{stranger}/404", "", "Preflight server.*--server"),
        ("{stranger}/301", "", "https://"),
        ("{stranger}/502", "", "Bad Gateway.* log"),
        ("127.0.0.1:{port}", "", "http://head:8420"),
        ("http://", "", "http://head:8420"),
        ("http://127.0.0.1:84200", "", "http://head:8420"),
        ("http://127.0.0..1", "", "http://head:8420"),
        ("http://[::1", "", "http://head:8420"),
    ],
)
def test_a_wrong_server_or_token(complaint, site, server, token, words):
    settings = {"SERVER": server.format(**site), "TOKEN": token.format(**site)}
    for line in READING + ACTING:
        assert re.search(words, complaint(line, **settings)), line


def test_https_to_a_plain_server(complaint, site):
    assert "http://" in complaint(f"status --server https://127.0.0.1:{site['port']}")


def test_a_server_that_says_nothing(complaint, monkeypatch):
    monkeypatch.setattr("preflight_agent.reporting.client.TIMEOUT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        said = complaint(f"status --server http://127.0.0.1:{mute.getsockname()[1]}")
    assert mentions(said, "127.0.0.1", "log")
    assert "start the server" not in said  # it is running, so starting one would not help


def test_a_reader_may_not_act(complaint, site):
    for line in [*ACTING, "drains --reset"]:
        said = complaint(line, SERVER=site["ours"], TOKEN=site["reader"])
        assert mentions(said, "operator", "PREFLIGHT_TOKEN")


def test_a_bad_host_list(complaint, site):
    for line in WITH_LISTS:
        said = complaint(line, SERVER=site["ours"], TOKEN=site["operator"])
        assert mentions(said, "'n[1-'", "n[001-064]"), line


@pytest.mark.parametrize("command", ["up --no-bench", "demo", "server"])
def test_a_taken_port(complaint, site, command):
    assert mentions(complaint(f"{command} --port {site['port']}"), site["port"], "--port")


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("check --profile absent.toml", NO_PATH),
        ("check --profile .", FIXES["is a directory"]),
        ("snapshot absent/n1.tar.gz", NO_PATH),
        ("report n1 -o absent/report", "folder absent"),
        ("restore absent.db", NO_PATH),
        ("check --kernel-log absent.log", NO_PATH),
        ("check --kernel-log .", FIXES["is a directory"]),
        ("import absent.log", NO_PATH),
        ("snapshot scontrol", FIXES["file exists"]),
        ("restore scontrol", FIXES["file is not a database"]),
        ("token list", "--db"),
        ("backup b.db", "--db"),
    ],
)
def test_a_bad_path(complaint, site, line, fix):
    assert fix in complaint(line, SERVER=site["nobody"])


@pytest.mark.parametrize(
    "line",
    [
        "up --no-bench --port 0",
        "server --port 0",
        "token create --role reader",
        "pause",
        "resume",
    ],
)
def test_a_state_folder_that_cannot_be_made(complaint, line):
    assert "PREFLIGHT_STATE_DIR" in complaint(line, STATE_DIR=f"{os.devnull}/state")


@pytest.mark.parametrize(
    ("line", "variables", "words"),
    [
        ("chek", {}, "Did you mean .*'check'"),
        ("token creat", {}, "Did you mean 'create'"),
        ("status --sever x", {}, "Did you mean .*--server"),
        ("check --node n[1-2]", {}, "node: .*n001"),
        ("node n[1-2]", {}, r"n\[1-2\].*one node"),
        ("check", {"INTERVAL": "1m"}, "PREFLIGHT_INTERVAL: .* number"),
    ],
)
def test_a_misspelling(complaint, line, variables, words):
    assert re.search(words, complaint(line, **variables))


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("intervall = 5", "'interval'"),
        ("# mine\r\ntoken = pf_secret\r\n", "quotes"),
        ("token: pf_secret", "quotes"),
        ("token =\N{NO-BREAK SPACE}'pf_secret'", "no-break space"),
        ("token = \u201cpf_secret\u201d", "left double quotation mark"),
    ],
)
def test_a_slip_in_the_settings_is_named_and_shows_no_token(complaint, tmp_path, text, hint):
    (tmp_path / "mine.toml").write_bytes(text.encode())
    said = complaint("check", CONFIG="mine.toml")
    assert mentions(said, "mine.toml", hint)
    assert "pf_secret" not in said


def test_a_user_with_no_home_and_no_account(complaint, monkeypatch):
    for variable in ("HOME", "XDG_STATE_HOME", "PREFLIGHT_STATE_DIR"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr("os.geteuid", lambda: 4242)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert mentions(complaint("check"), "HOME", "PREFLIGHT_STATE_DIR")


def test_the_demo_with_no_temporary_folder(capsys, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", None)
    monkeypatch.setattr("tempfile._candidate_tempdir_list", lambda: [os.devnull])
    assert main.run(["demo", "--port", "0"]) == 2
    assert "TMPDIR" in capsys.readouterr().err


def test_a_benchmark_that_measures_nothing_exits_2(capsys, monkeypatch):
    monkeypatch.setenv("PREFLIGHT_BENCH_PYTHON", quoted(sys.executable, "-S"))
    assert main.run(["bench", "--only", "hostmem"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert mentions(line, "import", "torch", "bench_python")


def test_the_first_token_names_its_database(capsys):
    for is_first in (True, False):
        assert main.run(["token", "create", "--role", "reader"]) == 0
        assert (os.environ["PREFLIGHT_STATE_DIR"] in capsys.readouterr().err) == is_first


def test_other_programs_variables_are_left_alone(monkeypatch, capsys):
    for key in ("VENV", "CAPTURES", "TOKEN_FILE", "SERVICE_HOST", "SERVER_PORT", "PORT_8420_TCP"):
        monkeypatch.setenv(f"PREFLIGHT_{key}", "x")
    assert (main.run(["on"]), capsys.readouterr().err) == (0, "")


@pytest.mark.parametrize(
    ("given", "meant"), [("SEVER", "SERVER"), ("SERVER_URL", "SERVER"), ("toekn", "TOKEN")]
)
def test_a_misspelt_variable_is_named_and_stops_nothing(monkeypatch, capsys, given, meant):
    monkeypatch.setenv(f"PREFLIGHT_{given}", "x")
    assert main.run(["off"]) == 0
    (said,) = capsys.readouterr().err.splitlines()
    assert re.findall(r"PREFLIGHT_(\w+)", said) == [given, meant]
    assert os.listdir(os.environ["PREFLIGHT_STATE_DIR"]) == ["off"]


def test_what_cannot_be_looked_at_is_not_taken_for_absent(complaint, monkeypatch, tmp_path):
    def refuse(path):
        raise PermissionError(13, "Permission denied")

    (tmp_path / "closed").mkdir()
    monkeypatch.setattr("os.access", lambda path, mode: False)
    assert "closed: Permission denied" in complaint("check --root closed")
    monkeypatch.setattr("pathlib.Path.lstat", refuse)
    assert "off: Permission denied" in complaint("on")
