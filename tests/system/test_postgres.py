"""What only PostgreSQL can show: frozen and cut-off processes, other clocks, and its set-up."""

import time
from contextlib import suppress
from types import SimpleNamespace

import httpx
import pytest

from preflight import PreflightError
from preflight_server.store.database import UnavailableError, open_database
from preflight_server.store.tokens import create_token, list_tokens
from tests.support.postgres import PASSWORD
from tests.support.processes import LISTENING, PREFLIGHT, preflight, wait_for
from tests.support.reports import finding, report_json
from tests.support.site import quoted, write_script

pytestmark = pytest.mark.slow


def test_two_processes_take_reports_and_only_one_acts_on_slurm(postgres, processes, tmp_path):
    def start(name):
        calls = tmp_path / f"{name}.calls"
        show = "printf 'NodeName=%s\\n   State=IDLE\\n\\n' ab cd"
        script = write_script(tmp_path / name, f'echo "$*" >>{quoted(calls)}\n{show}')
        flags = "--port", 0, "--db", url, "--slurm", "--mode", "enforce"
        env = {"PREFLIGHT_SCONTROL": script, "PREFLIGHT_DEBOUNCE": 0}
        server = processes.start(name, PREFLIGHT, "server", *flags, env=env)
        return server, server.wait_for_output(LISTENING)[1], calls

    def fail(node):
        report = report_json(node, findings=[finding("fail")])
        assert http.post(f"{second_url}/api/v1/reports", json=report).status_code == 201

    def wait_for_drain(calls, node):
        wait_for(lambda: calls.exists() and node in calls.read_text(), f"{node}'s drain")

    with open_database(url := postgres.new_database()) as database, database.write() as writing:
        headers = {"Authorization": f"Bearer {create_token(writing, 'operator')}"}
    http = processes.enter_context(httpx.Client(headers=headers, trust_env=False, timeout=30))
    (first, first_url, firsts), (_, second_url, seconds) = start("first"), start("second")
    fail("ab")
    assert http.get(f"{first_url}/api/v1/admission?nodes=ab").json()["admit"] is False
    wait_for_drain(firsts, "ab")
    assert not seconds.exists()

    first.process.kill()
    fail("cd")
    wait_for_drain(seconds, "cd")


def test_a_frozen_process_loses_the_lead_and_the_write_lock(postgres, monkeypatch):
    def write_and_freeze():
        with frozen.write() as connection:
            create_token(connection, "operator")
            wait_for(other.take_lead, "the lead to pass on")
            with other.write() as theirs:
                create_token(theirs, "reader")

    url = postgres.new_database()
    with open_database(url) as frozen, open_database(url) as other:
        with monkeypatch.context() as patch:
            patch.setattr("preflight_server.store.database.FROZEN_SECONDS", 2)
            frozen.begin_write = frozen.begin_write.replace("'15s'", "'2s'")
            assert (frozen.take_lead(), other.take_lead()) == (True, False)
        with pytest.raises(UnavailableError):
            write_and_freeze()
        with suppress(UnavailableError):
            assert not frozen.take_lead()
        with frozen.read() as connection:
            assert [each.role for each in list_tokens(connection)] == ["reader"]


def test_a_server_with_a_wrong_clock_uses_the_database_clock(postgres, monkeypatch):
    wrong = SimpleNamespace(time=lambda: time.time() - 86400)
    monkeypatch.setattr("preflight_server.store.database.time", wrong)
    with open_database(postgres.new_database()) as database:
        assert database.clock() == pytest.approx(time.time(), abs=600)


def test_commits_are_synchronous_whatever_the_site_has_set(postgres):
    url = postgres.new_database()
    postgres.execute(f"ALTER DATABASE {url.rpartition('/')[2]} SET synchronous_commit = off")
    with open_database(url) as database, database.write() as connection:
        assert connection.exec_driver_sql("SHOW synchronous_commit").scalar() == "on"


def test_a_setup_error_is_explained_without_showing_the_password(postgres):
    url = postgres.new_database()
    plain = "TEMPLATE template0 ENCODING SQL_ASCII LOCALE 'C' LOCALE_PROVIDER libc"
    postgres.execute(f"CREATE ROLE guest LOGIN PASSWORD '{PASSWORD}'")
    for mistake, cause in (
        (url.replace(PASSWORD, f"{PASSWORD}!"), "password authentication failed"),
        (url.replace(PASSWORD, f"x@{PASSWORD}"), "%40"),
        (url.replace(PASSWORD, f"x@127.0.0.1:{postgres.port}/{PASSWORD}"), "%40"),
        (url + "typo", "does not exist"),
        (url + "?sslmode=require", "SSL"),
        (url.replace("postgresql", "mysql"), "SQLite.*PostgreSQL"),
        (postgres.empty_database(options=plain), "SQL_ASCII"),
        (postgres.empty_database().replace("preflight:", "guest:"), "permission denied"),
    ):
        with pytest.raises(PreflightError, match=cause) as error, open_database(mistake):
            pass
        assert PASSWORD not in str(error.value)
    result = preflight("token", "list", "--db", url + "typo")
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
