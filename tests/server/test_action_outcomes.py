"""What an operator is told of each action, and what the audit log keeps of it."""

from datetime import datetime, timezone

import pytest

from tests.support.messages import mentions
from tests.support.reports import busbw, finding

GPU = "0000:05:00.0"


def act(server, action, node="n001", **body):
    if action == "silence":
        until = datetime.fromtimestamp(server.fleet.clock() + 3600, timezone.utc)
        body |= {"owner": "ana", "until": until.isoformat()}
    return server.operator.post(f"/api/v1/nodes/{node}/{action}", json=body)


def logged(server):
    return [entry["message"] for entry in server.get("audit", kind="operator")["audit"]][::-1]


@pytest.mark.parametrize(
    ("check", "state"),
    [
        ("gemm.bf16", "degraded"),
        ("bench.gemm", "degraded"),
        ("bench.straggler", "degraded"),
        ("gemm.*", "degraded"),
        ("hbm.copy", "blocked"),
        ("gate.operator", "blocked"),
    ],
)
def test_a_slow_part_is_silenced_by_any_of_its_names(server, check, state):
    for name in ("n002", "n003", "n004", "n005", "n006", "n001", "n001"):
        speed = 300 if name == "n001" else 600
        server.post(name, measurements=[busbw(speed, metric="gemm.bf16", component=GPU)])
    result = act(server, "silence", check=check).json()
    assert (result["state"], result["has_effect"]) == (state, state == "degraded")
    assert mentions(result["outcome"], "gemm.bf16") == (state == "blocked" or check == "gemm.bf16")


def test_a_silence_of_a_warning_or_a_block_has_no_effect(server):
    server.post(findings=[finding("warn", check="host.clock")])
    act(server, "block")
    for check in ("host.clock", "gate.operator", "*"):
        assert act(server, "silence", check=check).json()["has_effect"] is False


def test_a_silence_names_the_checks_that_still_block_the_node(server):
    server.post(findings=[finding("fail"), finding("fail", check="gpu.ecc", component=GPU)])
    result = act(server, "silence", check="rdma.link").json()
    assert (result["has_effect"], mentions(result["outcome"], "gpu.ecc")) == (True, True)


def test_a_release_has_an_effect_only_on_a_block_or_a_fault(server):
    server.post(findings=[finding("pass")])
    assert act(server, "release").json()["has_effect"] is False
    act(server, "block")
    assert act(server, "release").json()["has_effect"] is True
    server.post(findings=[finding("fail")])
    result = act(server, "release").json()
    assert (result["state"], mentions(result["outcome"], "rdma.link")) == ("blocked", True)


@pytest.mark.parametrize("force", [False, True])
def test_the_log_and_the_reply_agree_on_whether_there_was_anything_to_release(server, force):
    server.post(findings=[finding("warn")])
    assert act(server, "release", force=force).json()["has_effect"] is False
    server.post(findings=[finding("fail")])
    act(server, "silence", check="rdma.link")
    assert act(server, "release", force=force).json()["has_effect"] is True
    needless, _, needed = logged(server)
    assert needless != needed


def test_lifting_no_silence_is_said_and_not_logged(server):
    server.post(findings=[finding("fail")])
    act(server, "silence", check="rdma.*")
    result = server.operator.delete("/api/v1/nodes/n001/silence?check=rdma.link").json()
    assert (result["has_effect"], result["state"], len(logged(server))) == (False, "degraded", 1)


@pytest.mark.usefixtures("db")
def test_only_an_immediate_repeat_is_left_out_of_the_log(server):
    server.post(findings=[finding("pass")])
    for action in ("block", "block", "release", "block"):
        act(server, action)
    assert len(logged(server)) == 3
    server.set_date_ahead(3600)
    act(server, "block")
    assert len(logged(server)) == 4


@pytest.mark.usefixtures("db")
def test_the_log_is_filtered_by_host_list_kind_and_time(server):
    for name in ("n001", "n002", "n003"):
        server.post(name, findings=[finding("pass")])
    act(server, "block")
    server.set_date_ahead(3600)
    since = datetime.fromtimestamp(server.fleet.clock(), timezone.utc).isoformat()
    for name in ("n002", "n003"):
        act(server, "block", name)
    for query, nodes in (({}, ["n002", "n001"]), ({"since": since}, ["n002"])):
        entries = server.get("audit", node="N001-N002", kind="operator", **query)["audit"]
        assert [entry["node"] for entry in entries] == nodes
