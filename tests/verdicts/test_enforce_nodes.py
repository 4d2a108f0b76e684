"""`enforce_nodes` puts some nodes in enforce mode, while the rest are observed."""

import pytest

from preflight import PreflightError
from preflight.model.operator_overrides import Block
from preflight.model.settings import Settings
from preflight.policy.benchmark_slots import SlotRequest
from preflight_agent.reporting.backend import NodeDrain
from preflight_agent.reporting.local_backend import LocalBackend
from preflight_cli.commands.up import OBSERVE_ONLY
from preflight_cli.main import run
from preflight_cli.settings import load_settings
from preflight_server.draining import benchmark_slots
from preflight_server.ingest.server_context import Fleet
from preflight_server.tasks.leadership import Leadership
from tests.support.draining import PORT, DrainingCluster, MemorySlurm
from tests.support.reports import finding, report
from tests.support.server import Server, open_test_database

TRIAL = {"mode": "observe", "enforce_nodes": "n[001-002]"}


@pytest.fixture
def site(tmp_path):
    with DrainingCluster(tmp_path, drain_at_least=4, **TRIAL) as started:
        yield started


def load(tmp_path, monkeypatch, toml):
    (config := tmp_path / "preflight.toml").write_text(f"enforce_nodes = {toml}\n")
    monkeypatch.setenv("PREFLIGHT_CONFIG", str(config))
    return load_settings()


@pytest.mark.parametrize("toml", ['"n[1-2],g7"', '["n1", "n2", "g7"]', '["n[1-2]", "g7", "n1"]'])
def test_it_is_a_host_list_or_a_list_of_them(toml, tmp_path, monkeypatch):
    assert load(tmp_path, monkeypatch, toml).enforce_nodes == {"n1", "n2", "g7"}
    monkeypatch.setenv("PREFLIGHT_ENFORCE_NODES", "m[08-09]")
    assert load_settings().enforce_nodes == {"m08", "m09"}


@pytest.mark.parametrize("toml", ['"n[1-"', '"n*"', '["n1", "n[9-2]"]', "true", "[1]"])
def test_a_bad_list_is_an_error_that_names_the_file_and_the_key(toml, tmp_path, monkeypatch):
    with pytest.raises(PreflightError, match=r"preflight\.toml: enforce_nodes: "):
        load(tmp_path, monkeypatch, toml)


def test_only_listed_nodes_are_drained_and_use_the_budget(site):
    receipts = [site.post(name, "fail") for name in ("n002", "n003")]
    assert [receipt.mode for receipt in receipts] == ["enforce", "observe"]
    assert site.wait() == {"n002": PORT}
    assert site.audit("would have drained") == [("n003", PORT)]
    statuses = {drain.node: drain.status for drain in site.page.drains}
    assert (statuses, site.page.budget.in_all) == ({"n002": "drained", "n003": "undrained"}, 1)


def test_only_a_listed_nodes_prolog_may_refuse_a_job(site):
    assert [site.ask_permission(name).granted for name in ("n002", "n003")] == [True, False]


def test_patterns_apply_on_top_of_each_nodes_mode(site):
    site.restart(**TRIAL, observe=["rdma.*"], enforce=["gate.operator"])
    site.post("n002", "fail")
    site.operator("n003").block(Block(by="ada", reason="fans"))
    assert list(site.wait()) == ["n003"]


def test_only_a_listed_node_is_drained_for_a_benchmark(site):
    asking = {"wants_benchmark_drain": True}
    receipts = [site.post(name, "pass", agent=asking) for name in ("n002", "n003")]
    assert [receipt.may_drain_for_benchmark for receipt in receipts] == [True, False]
    assert list(site.wait(1)) == ["n002"]


def test_only_a_listed_node_gets_a_slot_that_needs_a_taint(site, monkeypatch):
    monkeypatch.setattr(benchmark_slots, "SETTLE_SECONDS", 0)
    site.wait()
    slots = benchmark_slots.DrainingSlots(site.fleet, site.slurm)
    granted = [slots.request(SlotRequest(name, 60, False)).granted for name in ("n002", "n003")]
    assert (granted, list(site.slurm.reasons)) == ([True, False], ["n002"])


def test_a_node_returns_by_itself_only_while_it_is_listed(site):
    for name in ("n001", "n002"):
        site.post(name, "fail")
    assert list(site.wait()) == ["n001", "n002"]
    site.restart(mode="observe", enforce_nodes="n001", auto_undrain=True)
    for name in ("n001", "n002"):
        site.post(name, "pass", "pass", "pass")
    assert list(site.wait()) == ["n002"]


def test_only_a_listed_node_is_repaired(start_repairing):
    site = start_repairing(**TRIAL)
    site.lose_gpu("n002", "n003")
    site.settle("n002", "n003")
    assert site.slurm.reboots == ["n002"]
    assert [node for node, _ in site.audit("would have repaired")] == ["n003"]


@pytest.mark.parametrize(("name", "reasons"), [("n002", {"n002": PORT}), ("n003", {})])
def test_a_local_agent_drains_its_node_if_that_is_listed(name, reasons, tmp_path):
    slurm = MemorySlurm([name])
    slurm.with_timeout, slurm.may_drain = lambda _: slurm, lambda *_: True
    settings = Settings(state_dir=tmp_path, debounce=0, auto_undrain=True, **TRIAL)
    backend = LocalBackend(settings, NodeDrain(slurm))

    def check(status):
        sent = report(name, findings=[finding(status)])
        backend.sync_drain(sent, backend.send(sent))
        return slurm.reasons

    assert [check(status) for status in ("fail", "pass", "pass", "pass")] == [reasons] * 3 + [{}]


def test_servers_must_list_the_same_nodes_however_they_write_them(tmp_path):
    with open_test_database(tmp_path) as first, open_test_database(tmp_path) as second:
        Leadership(Fleet(first, Settings(**TRIAL)))
        Leadership(Fleet(second, Settings(enforce_nodes=["n002", "n001"])))
        with pytest.raises(PreflightError, match="enforce_nodes"):
            Leadership(Fleet(second, Settings(enforce_nodes="n001")))


def test_up_enforces_on_no_node():
    assert Settings(**TRIAL).model_copy(update=OBSERVE_ONLY).mode_of("n001") == "observe"


def test_every_answer_names_the_enforced_nodes_and_those_that_do_not_exist(
    tmp_path, monkeypatch, capsys
):
    with Server(tmp_path, anyone_may_read=True, enforce_nodes="n[001-002],m7") as server:
        for name in ("n001", "n002", "n003"):
            server.post(name)
        for path in ("nodes", "drains"):
            page = server.get(path)
            assert (page["mode"], page["enforce_nodes"]) == ("observe", "m7,n[001-002]")
            assert page["unknown_enforce_nodes"] == "m7"
        modes = [server.get(f"nodes/{name}/standing")["mode"] for name in ("n002", "n003")]
        assert modes == ["enforce", "observe"]

        texts = [server.client().get("/").text]
        monkeypatch.setenv("PREFLIGHT_TOKEN", server.token("reader"))
        for command in ("status", "drains"):
            assert run([command, "--server", server.url]) == 0
            texts.append(capsys.readouterr().out)
    assert [(text.count("m7,n[001-002]"), text.count("m7")) for text in texts] == [(1, 2)] * 3
