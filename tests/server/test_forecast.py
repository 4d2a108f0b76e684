"""The forecast's route and page."""

import pytest

from preflight.model.questions.forecast import Forecast
from preflight.model.units import to_datetime
from tests.support.fabric_runs import run_json
from tests.support.messages import mentions, numbers
from tests.support.reports import busbw, finding
from tests.support.server import Server

GIB, DAY = 2**30, 86400


def store_run(server, **fields):
    assert server.operator.post("/api/v1/fabric-runs", json=run_json(**fields)).status_code == 201


def test_the_slowest_rail_node_and_gpu_each_limit_the_job(server):
    for node, within, gemm in (("n001", 300, 600), ("n002", 300, 500), ("n003", 100, 600)):
        gpu = busbw(gemm, metric="gemm.bf16", unit="TFLOP/s", component="gpu0", params={})
        server.post(node, measurements=[busbw(within), gpu])
    closing = {"nodes": 7, "ranks": 21, "bytes": GIB, "gbs": 110.0, "smaller": [[1024, 1e-5]]}
    store_run(server, slow=["n008:ib1"], baseline=closing)

    def ask(nodes):
        answer = server.get("forecast", nodes=nodes)
        costs = {
            member["work"]: (member["node"], round(member["cost_pct"]))
            for member in answer["slowest"]
        }
        return answer, round(answer["allreduce"]["busbw_gbs"]), costs

    assert ask("n[004-007]")[1:] == (110, {})
    assert ask("n[001-003]")[1:] == (92, {"compute": ("n002", 20), "communication": ("n003", 20)})
    answer, *rest = ask("n[005-008]")
    assert (answer["allreduce"]["ranks"], rest) == (12, [55, {"communication": ("n008", 100)}])
    answer = ask("n[001-064]")[0]
    assert numbers(answer["allreduce"]["cautions"][0]) == [7, 64]
    assert any(mentions(gap, "links", "n[009-064]") for gap in answer["basis"]["unseen"])

    store_run(server, nodes="n[005-008]")  # repaired
    assert ask("n[005-008]")[1:] == (110, {})


def test_what_was_not_measured_is_not_forecast(server):
    answer = server.get("forecast", nodes="n[001-002]")
    assert (answer["allreduce"], answer["reliability"], answer["slowest"]) == (None, None, [])
    assert (answer["exclude"], answer["basis"]["oldest"]) == ("n[001-002]", None)

    store_run(server, backend="gloo")
    speed = server.get("forecast", nodes="n[001-004]", bytes=1024)["allreduce"]
    assert (speed["busbw_gbs"], speed["latency_seconds"]) == (pytest.approx(40), None)
    assert len(speed["cautions"]) == 2

    sweep = [busbw(175, params={"bytes": GIB, "ranks": 8})]
    server.post("n001", measurements=[*sweep, busbw(1, params={"bytes": 2**14, "ranks": 8})])
    answer = server.get("forecast", nodes="n001")
    speed = answer["allreduce"]
    assert answer["basis"]["oldest"].startswith("2027-01-15")  # the server's date
    assert (speed["seconds"], speed["ranks"]) == (pytest.approx(GIB / 1e11), 8)


def test_each_refused_or_degraded_node_is_named_however_many_there_are(server):
    everywhere = finding("warn", "host.governor", "node")
    for number in range(1, 13):
        server.post(f"n{number:02}", findings=[everywhere, finding("warn", message=f"#{number}")])
    server.post("n13", findings=[everywhere, finding("fail")])
    answer = Forecast.model_validate(server.get("forecast", nodes="n[01-15]"))
    assert [group.nodes for group in answer.refused] == ["n[14-15]", "n13"]
    assert [group.count for group in answer.degraded] == [1] * 12 + [12]
    assert len(answer.health_notes) == 11
    assert mentions(answer.health_notes[-1], "n[01-12]", 5)


def gemm_on(serial, tflops=None, **fields):
    """Return a report's fields for a node with one GPU, and its GEMM result if one is given."""
    gemm = {"metric": "gemm.bf16", "unit": "TFLOP/s", "component": "0000:05:00.0", "params": {}}
    gpu = {"pci": gemm["component"], "model": "MI300X", "serial": f"serial-{serial}"}
    results = [busbw(tflops, **gemm)] if tflops else []
    return {"inventory": {"gpus": [gpu]}, "measurements": results, **fields}


@pytest.mark.parametrize("is_simulated", [True, False], ids=["simulated", "replaced"])
def test_the_speed_of_a_simulated_or_a_replaced_gpu_is_left_out(server, is_simulated):
    server.post("n1", **gemm_on(1, 600))
    server.post("n2", **gemm_on(2, 590))
    server.post("n3", **gemm_on(3, 100, simulated=is_simulated))
    if not is_simulated:
        assert server.get("forecast", nodes="n[1-3]")["slowest"][0]["node"] == "n3"
        server.post("n3", **gemm_on(4, findings=[finding("pass")]))
    answer = server.get("forecast", nodes="n[1-3]")
    assert [each["node"] for each in answer["slowest"]] == ["n2"]
    assert any(mentions(gap, "gemm.bf16", "n3") for gap in answer["basis"]["unseen"])


def test_a_fabric_run_counts_from_when_it_was_measured(server):
    def run_of(days_ago, **fields):
        time = to_datetime(server.fleet.clock() - days_ago * DAY)
        store_run(server, time=time.isoformat(), **fields)
        return time

    measured_at = run_of(2, slow=["n008:ib1"])
    run_of(20)
    answer = Forecast.model_validate(server.get("forecast", nodes="n[001-008]"))
    assert ([each.node for each in answer.slowest], answer.basis.oldest) == (["n008"], measured_at)


def test_bad_input_is_refused_by_the_route_and_the_page(tmp_path):
    with Server(tmp_path, anyone_may_read=True) as server:
        ask = server.client().get
        assert ask("/forecast").status_code == ask("/forecast?nodes=n[1-2]").status_code == 200
        for query in ("nodes=n[1", "nodes=n1&size=big&bytes=0", "nodes=n1&minutes=nan&bytes=x"):
            assert ask(f"/forecast?{query}").status_code == 422
            assert ask(f"/api/v1/forecast?{query}").status_code == 422


@pytest.mark.usefixtures("db")
def test_evidence_ages_while_the_server_is_down(tmp_path):
    with Server(tmp_path) as server:
        server.post("n001", measurements=[busbw(175, params={"bytes": GIB, "ranks": 8})])
        server.set_date_ahead(10 * DAY)
        assert server.get("forecast", nodes="n001")["basis"]["newest"].startswith("2027-01-15")


def test_a_rate_has_a_date_and_is_labelled_if_it_is_borrowed_from_simulated_nodes(tmp_path):
    with Server(tmp_path) as server:
        for _ in range(2):
            server.post("real", findings=[finding("pass")])
            server.set_date_ahead(2 * DAY)
        answer = server.get("forecast", nodes="real")
        assert (answer["reliability"]["source"], answer["basis"]["simulated"]) == ("set", False)
        assert answer["basis"]["oldest"].startswith("2027-01-15")
        server.post("madeup", findings=[finding("fail")], simulated=True)
        answer = server.get("forecast", nodes="real")
        assert (answer["reliability"]["source"], answer["basis"]["simulated"]) == ("fleet", True)


def test_every_question_about_a_set_takes_its_names_as_an_array(tmp_path):
    with Server(tmp_path) as server:
        for route in ("admission", "selection", "forecast", "offenders", "acceptance"):
            more = {"count": 1} if route == "selection" else {}
            for names, status in ((["n1", "n[2-3]"], 200), (["n[1"], 422), ([], 422)):
                answer = server.operator.post(f"/api/v1/{route}", json={"nodes": names} | more)
                assert answer.status_code == status, (route, names)
