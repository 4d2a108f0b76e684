"""How an agent follows the profile that the server has for its node."""

from contextlib import contextmanager

import pytest

from preflight.checks.profile_loading import CENTRAL_COPY, load_node_profile
from preflight.model.api import NodeProfile
from preflight.model.errors import PreflightError
from preflight_agent.reporting.client import Client
from preflight_cli.doctor.context import Config
from preflight_cli.doctor.node import check_config
from preflight_cli.settings import load_settings
from preflight_server.store.profiles import ProfileCache
from tests.support.messages import in_order
from tests.support.processes import wait_for
from tests.support.server import Server

SPARE_PORT = "[groups.a]\nnodes = 'n001'\nrdma.ignore = ['ionic_3']"
NINE_GPUS = "[groups.a]\nnodes = 'n001'\ngpu.count = 9"


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr("preflight_server.store.profiles.REFRESH_SECONDS", 0)
    return tmp_path / "profiles.toml"


@contextmanager
def server_away():
    def no_answer(*_, **__):
        raise PreflightError("no answer")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Client, "ask", no_answer)
        yield


def failures_received(server):
    history = server.get("nodes/n001/history")["history"]
    return [f for entry in history for f in entry["report"]["findings"] if f["status"] == "fail"]


@pytest.mark.slow
def test_a_new_agent_reports_no_failure_that_its_profile_allows(rig, node, file, tmp_path):
    file.write_text(SPARE_PORT)
    node.set_port("ionic_3", up=False)
    rig.server = rig.enter_context(Server(tmp_path, mode="enforce", profiles=file))
    with server_away():
        rig.start(server=rig.server.url, token=rig.server.token("agent", "n001"))
    assert rig.prolog().action == "admit"
    rig.check().agent.backlog.send(lambda: True)
    assert (rig.server.state(), failures_received(rig.server)) == (
        "degraded",
        [],
    )  # a GPU has no rail
    assert rig.agent.backlog._spool.waiting() == []


@pytest.mark.slow
def test_an_edit_reaches_the_prolog_the_next_start_and_a_check_by_hand(rig, file):
    file.write_text(SPARE_PORT)
    rig.with_server(profiles=file)
    assert [rig.prolog().action for _ in range(2)] == ["admit"] * 2  # the second by the first
    file.write_text(NINE_GPUS)
    wait_for(lambda: "gpu" in rig.server.get("nodes/n001/profile")["profile"], "the edit")
    assert in_order(rig.check().prolog().reason, "gpu.presence", 8, 9)
    with server_away():
        assert rig.start().agent.checks.last_full_run.failures
    assert load_node_profile(load_settings()).gpu.count == 9


@pytest.mark.slow
def test_a_profile_that_it_cannot_read_leaves_the_last_in_force(rig, file, monkeypatch, caplog):
    file.write_text(NINE_GPUS)
    rig.with_server(profiles=file)
    newer = NodeProfile(digest="new", profile={"scripts": {"fans": "true"}})
    monkeypatch.setattr(ProfileCache, "digest_for", lambda *_: newer.digest)
    monkeypatch.setattr(ProfileCache, "profile_for", lambda *_: newer)
    assert rig.check(2).agent.checks.inspector.profile.gpu.count == 9
    assert caplog.text.count("scripts: ") == 1
    _, note = check_config(Config(file, load_settings()))
    assert (note.status, "scripts: " in note.message) == ("warn", True)
    newer = NodeProfile()  # withdrawn
    assert not rig.check(2).agent.checks.last_full_run.failures
    assert load_node_profile(load_settings()).gpu.count is None


def test_the_nodes_own_profile_wins(rig, file, tmp_path):
    file.write_text(NINE_GPUS)
    (own := tmp_path / "own.toml").write_text("gpu.count = 8")
    assert (
        rig.with_server(profiles=file, node_settings={"profile": own}).server.state() == "healthy"
    )


def test_a_damaged_cached_profile_is_ignored_and_fetched_again(rig, file, capsys):
    file.write_text(NINE_GPUS)
    (load_settings().state_dir / CENTRAL_COPY).write_text('{"digest": "a", "pro')
    assert load_node_profile(load_settings()).gpu.count is None
    assert "damaged" in capsys.readouterr().err
    assert rig.with_server(profiles=file).server.state() == "blocked"
    assert load_node_profile(load_settings()).gpu.count == 9
