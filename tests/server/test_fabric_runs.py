"""The routes that store and return fabric runs."""

import json
import re
import uuid

import pytest

from preflight.model.api import FabricRunDetail
from preflight.model.fabric import FabricRun
from preflight_server.ingest import fabric_runs
from tests.support.fabric_runs import run_json

RUNS = "/api/v1/fabric-runs"
BASELINE = {"nodes": 8, "ranks": 64, "bytes": 2**30, "gbs": 310.0, "gpu_model": "MI300X"}


def with_test(*test):
    return {"rails": [{"name": "ib0", "tests": [test]}]}


def test_the_server_attributes_a_run_and_returns_it_unchanged(server):
    run = run_json(slow=["n003:ib1"], job="77", verdict={"culprits": []})
    receipt = server.client(server.token("tester")).post(RUNS, json=run).json()
    assert (receipt["id"], receipt["blocked"]) == (run["id"], "n003")
    detail = FabricRunDetail.model_validate(server.get(f"fabric-runs/{run['id']}"))
    assert detail.run == FabricRun.model_validate(run)
    assert [(culprit.node, culprit.component) for culprit in detail.verdict.culprits] == [
        ("n003", "ib1")
    ]
    summary = detail.summary
    assert (summary.job, summary.nodes, summary.culprit_count) == ("77", "n[001-008]", 1)
    assert server.operator.get(f"{RUNS}/{uuid.uuid4()}").status_code == 404


def test_a_repeat_gets_the_same_answer_and_does_not_undo_a_release(server):
    run = run_json(slow=["n003"])
    first = server.operator.post(RUNS, json=run)
    server.operator.post("/api/v1/nodes/n003/release", json={"force": True})
    second = server.operator.post(RUNS, json=run)
    assert (first.status_code, second.status_code, second.json()) == (201, 200, first.json())
    assert (server.state("n003"), len(server.get("fabric-runs")["runs"])) == ("unknown", 1)
    assert server.operator.post(RUNS, json=run_json("m[1-4]", id=run["id"])).status_code == 409


def test_others_may_write_while_a_run_is_attributed_even_the_same_run(server, monkeypatch):
    run, attribute, codes = run_json(), fabric_runs.build_verdict, []

    def post_again_meanwhile(*arguments):
        monkeypatch.setattr(fabric_runs, "build_verdict", attribute)
        codes.append(server.client(token).post(RUNS, json=run).status_code)
        return attribute(*arguments)

    token = server.token("tester")
    monkeypatch.setattr(fabric_runs, "build_verdict", post_again_meanwhile)
    codes.append(server.operator.post(RUNS, json=run).status_code)
    assert codes == [201, 200]


@pytest.mark.usefixtures("db")
def test_runs_come_in_pages_by_when_they_were_measured(server):
    runs = [run_json(time=f"2026-01-0{day}T10:00:00Z") for day in (6, 6, 5)]
    ids = [server.operator.post(RUNS, json=run).json()["id"] for run in runs]
    first = server.get("fabric-runs", limit=2)
    second = server.get("fabric-runs", limit=2, cursor=first["next"])
    assert [run["id"] for run in first["runs"] + second["runs"]] == [ids[1], ids[0], ids[2]]
    assert second["next"] is None


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"schema": 2}, "schema"),
        ({"id": "7"}, "id"),
        ({"backend": "a\0b"}, "backend"),
        ({"nodes": []}, "nodes"),
        ({"nodes": ["n1; reboot"]}, "nodes.0"),
        ({"nodes": ["n001"]}, "nodes"),
        (with_test(1, "n001", "n001", "ok", 1), "rails"),
        (with_test(0, "n001", "n002", "ok", 1), "rails.0.tests.0.0"),
        (with_test(1, "n001", "n002", "fine", 1), "rails.0.tests.0.3"),
        (with_test(1, "n001", "n002", "ok", float("nan")), "rails.0.tests.0.4"),
        (with_test(1, "n001", "n002", "ok", -1), "rails.0.tests.0.4"),
        ({"baseline": BASELINE | {"nodes": 2**63}}, "baseline.nodes"),
    ],
)
@pytest.mark.usefixtures("db")
def test_a_malformed_run_is_refused_by_field_and_not_stored(server, change, field):
    answer = server.operator.post(RUNS, content=json.dumps(run_json(slow=["n003"]) | change))
    assert answer.status_code == 422
    assert answer.json()["detail"].removeprefix("body: ").startswith(f"{field}: ")
    assert (server.get("fabric-runs")["runs"], server.get("nodes")["nodes"]) == ([], [])


def test_a_body_that_is_not_json_is_refused(server):
    for body in (b"", b"{", b"\xff", b"[" * 100_000):
        answer = server.operator.post(RUNS, content=body)
        assert answer.status_code == 422
        assert re.match(r"body: .*\b(JSON|200)\b", answer.json()["detail"])


def test_checking_stops_at_the_first_bad_item_of_a_long_field(server):
    run = run_json(absences=[{"node": "n001"}] * 100)
    run["rails"][0]["tests"] = [[1, "n001", "n002", "fine", 1]] * 100
    detail = server.operator.post(RUNS, json=run).json()["detail"]
    assert (detail.count("rails.0.tests"), detail.count("absences")) == (1, 1)


@pytest.mark.slow
def test_only_this_route_and_only_its_roles_get_the_larger_limit(server):
    large, huge = json.dumps(run_json()).encode() + b" " * (5 << 20), b" " * (33 << 20)
    tester = server.client(server.token("tester"))
    assert tester.post(RUNS, content=large).status_code == 201
    assert " 4 MiB" in tester.post("/api/v1/admission", content=large).text
    answer = tester.post(RUNS, content=huge)
    assert (answer.status_code, " 32 MiB" in answer.text) == (413, True)
    # Not 413: their bodies were never read.
    assert server.client().post(RUNS, content=huge).status_code == 401
    assert server.client(server.token("reader")).post(RUNS, content=huge).status_code == 403


@pytest.mark.slow
def test_the_openapi_page_has_the_shape_of_a_run(server):
    page = server.operator.get("/openapi.json").json()
    body = page["paths"][RUNS]["post"]["requestBody"]["content"]["application/json"]
    name = body["schema"]["$ref"].rpartition("/")[2]
    assert "rails" in page["components"]["schemas"][name]["required"]


@pytest.mark.slow
@pytest.mark.usefixtures("db")
def test_a_run_of_4096_long_named_nodes_on_8_rails_fits(server):
    names = [f"gpu-{number:04}.hall-2.cluster.example.org" for number in range(4096)]

    def tests(rail):
        for number in range(1, 7):
            for first, second in zip(names[::2], (names[1::2] * 2)[number:], strict=False):
                is_slow = rail == 5 and names[7] in (first, second)
                yield [number, first, second, "ok", 24.0123456789 if is_slow else 48.0123456789]

    rails = [{"name": f"ionic_{rail}", "tests": list(tests(rail))} for rail in range(8)]
    run = run_json() | {"nodes": names, "rails": rails}
    assert server.operator.post(RUNS, json=run, timeout=120).json()["blocked"] == names[7]
