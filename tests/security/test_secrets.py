"""Plants a marked secret wherever one can go, and looks for the mark in all that comes out."""

import gzip
import json
import os
import traceback
from pathlib import Path
from threading import Event

import httpx
import pytest

from preflight.bench.process import run_process
from preflight.model.errors import PreflightError
from preflight.scheduler.slurm.scontrol import Scontrol
from preflight_cli.settings import load_settings
from preflight_server.store.database import open_database
from tests.support.processes import PREFLIGHT, preflight
from tests.support.site import write_script
from tests.support.tokens import operator_token

MARK = "hushhush"
PLANTED = {
    "PREFLIGHT_TOKEN": f"pf_{MARK}",
    "PREFLIGHT_DB": f"postgresql://preflight:{MARK}@127.0.0.1:0/preflight",
    "PREFLIGHT_WEBHOOK": f"http://127.0.0.1:0/hooks/{MARK}",
    "PGPASSWORD": MARK,
}


@pytest.fixture
def config(tmp_path, monkeypatch):
    path = tmp_path / "preflight.toml"
    path.touch(0o600)
    monkeypatch.setenv("PREFLIGHT_CONFIG", str(path))
    return path


@pytest.fixture
def planted(monkeypatch):
    for name, value in (PLANTED | {"HARMLESS": "inherited"}).items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    "line",
    [
        f'tokn = "{MARK}"',
        f"token = {MARK}",
        f'token = ["{MARK}"]',
        f'webhook = "chat.example.org/{MARK}"',
        f'server = "https://me:{MARK}@head:8420"',
        f'server = "https://head:8420/?token={MARK}"',
    ],
)
def test_a_mistake_in_the_settings_shows_no_value_even_in_a_traceback(config, line):
    config.write_text(line)
    with pytest.raises(PreflightError) as error:
        load_settings()
    assert MARK not in "".join(traceback.format_exception(error.value))


def test_printed_settings_show_no_secret(planted):
    settings = load_settings()
    assert MARK in settings.database_url
    assert MARK not in repr(settings) + settings.model_dump_json()


@pytest.mark.parametrize(
    "url",
    [
        f"postgresql://me:{MARK}@127.0.0.1:0/db",
        f"postgresql://me@127.0.0.1:0/db?password={MARK}",
        f"postgresql://me:{MARK}@127.0.0.1:port/db",
        f"mysql://me:{MARK}@127.0.0.1:0/db",
        f"host=127.0.0.1 port=0 password={MARK}",
    ],
)
def test_a_database_that_cannot_be_opened_is_named_without_its_password(url):
    with pytest.raises(PreflightError) as error, open_database(url):
        pass
    assert MARK not in "".join(traceback.format_exception(error.value))


def test_workers_and_scontrol_inherit_no_secret(planted):
    lines = []
    run_process(["env"], lines.append, 60, Event())
    for printed in ("\n".join(lines), Scontrol("env", 60).run()):
        assert "HARMLESS=inherited" in printed
        assert MARK not in printed


@pytest.mark.slow
def test_a_script_that_prints_its_environment_puts_no_secret_in_a_report_or_snapshot(
    config, planted, tmp_path
):
    write_script(tmp_path / "tell", f"echo $HARMLESS ${' $'.join(PLANTED)}")
    config.write_text(f'scripts.tell = "{tmp_path / "tell"} --password={MARK}"')
    archive = tmp_path / "snapshot.tar.gz"
    assert preflight("snapshot", archive).returncode == 0
    kept = gzip.decompress(archive.read_bytes()).decode(errors="replace")
    assert '"said": "inherited"' in kept
    assert MARK not in kept


@pytest.mark.slow
def test_a_failing_installation_writes_no_secret(processes, node):
    token = operator_token()
    debug = {"PREFLIGHT_DEBUG": 1}
    server, address = processes.start_server(env=PLANTED | debug | {"PREFLIGHT_DB": ""})
    stranger = PLANTED | debug | {"PREFLIGHT_SERVER": address}
    command = PREFLIGHT, "agent", "--root", node.root, "--no-bench"
    agent = processes.start("agent", *command, env=stranger)

    with httpx.Client(base_url=address, trust_env=False, timeout=30) as web:
        shown = [web.get("/signin", params={"token": each}).text for each in (token, MARK)]
        web.headers["Authorization"] = f"Bearer {token}"
        web.post("/api/v1/nodes/n002/block").raise_for_status()
        server.wait_for_output("webhook.*(Error|Timeout)")
        agent.wait_for_output("401")
        shown += [web.get(path).text for path in ("/api/v1/audit", "/metrics", "/")]
    doctor = preflight("doctor", "--json", env=stranger)
    assert ("token", "fail") in [
        (n["part"], n["status"]) for n in json.loads(doctor.stdout)["findings"]
    ]

    shown += [server.output, agent.output, doctor.stdout, doctor.stderr]
    state = Path(os.environ["PREFLIGHT_STATE_DIR"])
    agent.stop()
    shown += [f.read_text(errors="replace") for f in state.rglob("*") if f.is_file()]
    assert [text for text in shown if MARK in text or token in text] == []
