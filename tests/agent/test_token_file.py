"""The `token_file` setting."""

import os
from contextlib import closing

import pytest

from preflight.model.errors import PreflightError
from preflight.model.settings import Settings
from preflight_agent.reporting.client import Client, ResponseError, read_token
from preflight_cli.settings import load_settings
from tests.support.reports import finding, report

SECRET = "pf_" + "s" * 43


def test_the_file_is_read_for_each_request(server, tmp_path):
    (file := tmp_path / "token").write_text(server.token("agent", "n002"))
    with closing(Client.of(Settings(server=server.url, token_file=file))) as client:
        with pytest.raises(ResponseError) as refusal:
            client.send(report("n001"))
        assert refusal.value.status == 403
        file.unlink()
        with pytest.raises(PreflightError, match=str(file)):
            client.send(report("n001"))
        file.write_text(server.token("agent", "n001"))
        assert client.send(report("n001", findings=[finding("pass")])).state == "healthy"


def test_a_token_is_used_before_a_file():
    assert read_token(Settings(token=SECRET, token_file="/absent").token_source) == SECRET


@pytest.mark.parametrize("form", ["{}", "{}\n", "\ufeff{}\r\n", "\n {} \n\n"])
def test_what_editors_add_is_ignored(tmp_path, form):
    (file := tmp_path / "token").write_bytes(form.format(SECRET).encode())
    assert read_token(file) == SECRET


@pytest.mark.parametrize(
    "content",
    [b"\n", f"n001 {SECRET}".encode(), SECRET.encode("utf-16"), SECRET.encode() * 1000],
    ids=["empty", "two words", "UTF-16", "huge"],
)
def test_an_error_names_the_file_and_hides_its_content(tmp_path, content):
    (file := tmp_path / "token").write_bytes(content)
    with pytest.raises(PreflightError, match=str(file)) as error:
        read_token(file)
    assert SECRET not in str(error.value)


def test_a_pipe_is_refused_unread(tmp_path):
    os.mkfifo(pipe := tmp_path / "token")
    with pytest.raises(PreflightError, match=str(pipe)):
        read_token(pipe)


def test_a_token_in_place_of_the_path_is_not_shown(monkeypatch):
    monkeypatch.setenv("PREFLIGHT_TOKEN_FILE", SECRET)
    with pytest.raises(PreflightError, match="token_file") as error:
        load_settings()
    assert SECRET[:20] not in str(error.value)
