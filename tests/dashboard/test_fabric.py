"""The Fabric page, with runs that the real planner made on simulated fabrics."""

import html
import json
import re
import uuid

import pytest
from sqlalchemy import delete, update

from preflight.model import hostlist
from preflight.model.fabric import FabricVerdict
from preflight.model.units import to_datetime
from preflight.simulate.fabric import SimulatedFabric, leaf_switches, node_names
from preflight_cli.views.fabric import show_verdict
from preflight_dashboard.pages import fabric as fabric_view
from preflight_dashboard.pages.fabric import heat_map
from preflight_server.features import fabric as fabric_feature
from preflight_server.store import tables
from tests.support.fabric_runs import run_json
from tests.support.messages import in_order, mentions, numbers
from tests.support.server import Server

NOW = 1_800_000_000.0  # the server's clock
MARKUP = '<b x="1">'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("fabric"), anyone_may_read=True, rate_limit=0) as server:
        yield server


@pytest.fixture(autouse=True)
def _no_runs(server):
    with server.database.write() as connection:
        connection.execute(delete(tables.fabric_runs))
        connection.execute(delete(tables.fabric_alerts))


def post(server, run):
    assert server.operator.post("/api/v1/fabric-runs", json=run).status_code == 201
    return f"/fabric/{run['id']}"


def simulated_run(count, losses, leaf=8):
    nodes = node_names(count)
    fabric = SimulatedFabric(nodes[::-1], ("ib0", "ib1", "ib2"), leaf_switches(nodes, leaf), losses)
    return fabric.run().model_dump(mode="json")


def section(server, name, address="/fabric"):
    answer = server.operator.get(address)
    assert answer.status_code == 200, answer.text
    return re.search(rf'<(\w+) id="{name}" data-live>(.*?)\n</\1>\n', answer.text, re.S)[2]


def page_text(markup):
    return " ".join(html.unescape(re.sub("<[^>]*>", "", markup.replace("</td>", " "))).split())


def link(markup, label):
    found = re.search(rf'href="[./]*([^"]*)">(<title>)?{label}<', markup)
    return "/" + html.unescape(found[1])


def cells(markup):
    return re.findall(r'<use href="#pair-(\w+)"[^>]*><title>(.*?)</title>', markup)


def rows(markup):
    return re.findall(r"<a href=[^>]*><title>(.*?)</title>", markup)


def test_the_empty_page_shows_the_command_for_a_run(server):
    assert "preflight fabric" in section(server, "verdict")


def test_a_slow_nic_is_shown_with_its_remedy_and_healthy_pairs_to_compare(server):
    post(server, simulated_run(16, {("n003", "ib1"): 0.5}))
    verdict, case = page_text(section(server, "verdict")), page_text(section(server, "cases"))
    assert in_order(verdict, "fail", "n003", "ib1", "simulated")
    assert mentions(case, "NIC's", "cable")
    pair = r"(\w+) with (\w+) ([\d.]+) GB/s"
    evidence = re.findall(rf"ib1, round \d {pair}, slow {pair}", case)
    assert len(evidence) == 4
    for *bad, slow_gbs, one, other, good_gbs in evidence:
        (partner,) = set(bad) - {"n003"}
        assert partner in {one, other}
        assert "n003" not in {one, other}
        assert (float(slow_gbs), float(good_gbs)) == pytest.approx((24, 48), rel=0.05)
    lists = page_text(section(server, "host-lists"))
    assert "--nodelist=n[001-002,004-016]" in lists
    assert "--exclude=n003" in lists
    assert mentions(section(server, "map"), "on ib1")


def test_the_map_has_a_shape_for_each_outcome_and_no_cell_for_an_untested_pair(server):
    run = run_json("n[1-6]", rails="ib0", speed=lambda *pair: 0.5 if {*pair} == {"n2", "n5"} else 1)
    tests = run["rails"][0]["tests"]
    tests[0][3:], tests[2][3:] = ("failed", 0), ("wrong", 0)
    untested_pair = tests.pop()[1:3]
    post(server, run)
    found = cells(section(server, "map"))
    bad = {
        (grade, *re.findall(r"\bn\d", title), *numbers(title))
        for grade, title in found
        if grade != "good"
    }
    assert bad == {
        ("failed", "n1", "n6", 1, 1),
        ("slow", "n2", "n5", 1, 1, 20),
        ("wrong", "n3", "n4", 1, 1),
    }
    assert len(found) == 2 * 14
    assert not any(mentions(title, *untested_pair) for _, title in found)


def test_nodes_are_in_the_order_of_their_switches(server):
    switches = {"n1": ["leaf10", "a"], "n2": ["leaf1", "b"], "n3": ["leaf9", "a"]}
    post(server, run_json("n[1-4],n10", switches=switches | {"n10": switches["n3"]}))
    assert rows(section(server, "map")) == ["n3", "n10", "n1", "n2", "n4"]


def test_a_large_run_is_shown_by_switch_and_leads_down_to_the_faulty_node(server, monkeypatch):
    monkeypatch.setattr(heat_map, "MAX_GROUPS", 6)
    run = post(server, simulated_run(96, {("n050", "ib2"): 1}))
    overview = section(server, "map")
    assert rows(overview) == [f"leaf{number} to leaf{number + 1}" for number in range(0, 12, 2)]
    assert all("leaf6" in title for grade, title in cells(overview) if grade == "failed")
    inside = section(server, "map", link(overview, "leaf6 to leaf7"))
    assert rows(inside) == node_names(96)[48:64]
    assert any(g == "failed" and t.startswith("n050 ") for g, t in cells(inside))
    own = section(server, "map", link(inside, "n050"))
    listed = re.findall(r"(\w+ with \w+) round \d (\w+)", page_text(own))
    assert listed
    assert all("n050" in pair and result == "failed" for pair, result in listed)
    assert rows(section(server, "map", f"{run}?at=leaf1")) == node_names(96)[8:16]
    assert mentions(page_text(section(server, "map", f"{run}?at=n999")), "no", "n999")


def test_by_switch_a_slow_uplink_stands_out_from_a_slow_node(server):
    post(server, simulated_run(96, {"leaf2": 0.2, "n003": 0.5}, leaf=16))
    solid = re.findall(r'slow severe"[^>]*><title>(\w+ with \w+):', section(server, "map"))
    assert len(solid) == 2 * 5
    assert all("leaf2" in pair for pair in solid)


def test_a_large_run_without_a_topology_is_shown_by_ranges_of_nodes(server):
    post(server, SimulatedFabric(node_names(70)).run().model_dump(mode="json"))
    assert rows(section(server, "map")) == ["n001 to n032", "n033 to n064", "n065 to n070"]


def test_a_switchs_alert_stays_in_view_after_a_clean_run_elsewhere(server):
    earlier = post(server, simulated_run(32, {"leaf1": 0.5}))
    post(server, run_json("m[1-4]"))
    assert re.match(r"pass .*\b4 nodes", page_text(section(server, "verdict")))
    assert re.search(r"\b1 .*alert .* leaf1: .* n\[009-016]", page_text(section(server, "alerts")))
    assert in_order(page_text(section(server, "verdict", earlier)), "fail", "leaf1")
    behind, case = set(node_names(32)[8:16]), page_text(section(server, "cases", earlier))
    slow = re.findall(r"(\w+) with (\w+) [\d.]+ GB/s, slow", case)
    assert [len(behind & set(pair)) for pair in slow] == [1] * 4


def test_a_rail_that_is_slow_for_every_pair_does_not_pass_for_healthy(server):
    run = run_json(slow=[f"{node}:ib2" for node in node_names(8)])
    post(server, run | {"rails": [rail | {"link_gbps": 400} for rail in run["rails"]]})
    assert re.findall(r"(ib\d) slow\b", page_text(section(server, "rails"))) == ["ib2"]
    assert re.search("on ib2 .* rail .*slower", page_text(section(server, "map")))


def dated(run, days_ago):
    return run | {"time": to_datetime(NOW - days_ago * 86400).isoformat()}


def test_the_latest_run_is_the_real_one_that_was_measured_last(server):
    bad = dated(run_json("t[1-8]", slow=["t3"]), 0.1)
    late, simulated = dated(run_json("t[1-8]"), 20), dated(run_json(simulated=True), 0)
    for run in (bad, late, simulated):
        post(server, run)
    assert link(section(server, "verdict"), "Link to this run") == f"/fabric/{bad['id']}"
    ids = [run["id"] for run in (simulated, bad, late)]
    assert re.findall(r'fabric/([\w-]+)"', section(server, "runs")) == ids
    assert [run["id"] for run in server.get("fabric-runs")["runs"]] == ids


def test_a_clock_that_is_ahead_does_not_make_a_run_the_latest_for_ever(server):
    post(server, dated(run_json(), -365))
    latest = post(server, dated(run_json(), -1))
    assert link(section(server, "verdict"), "Link to this run") == latest


def test_a_clean_run_does_not_hide_a_fault_that_it_could_not_clear(server):
    post(server, run_json("g[1-8]", slow=["g3"]))
    post(server, run_json("g[1-8]", backend="gloo"))
    for name in ("verdict", "host-lists"):
        assert mentions(page_text(section(server, name)), "g3")


def wrong_sum():
    run = run_json()
    run["rails"][0]["tests"][0][3:] = "wrong", 0
    return run


def with_losses(losses, rounds=6, count=8):
    nodes = node_names(count)
    fabric = SimulatedFabric(nodes, ("ib0", "ib1"), leaf_switches(nodes, 8), losses)
    return fabric.run(rounds).model_dump(mode="json")


def whole_rail(loss):
    return with_losses({(node, "ib1"): loss for node in node_names(8)})


FAULTY_RUNS = {
    "a suspect": (lambda: with_losses({("n003", "ib1"): 0.5}, rounds=2), "warn", "n003"),
    "a dead NIC": (lambda: with_losses({("n003", "ib1"): 1}), "fail", "n003"),
    "a dead rail": (lambda: whole_rail(1), "fail", "n[001-008]"),
    "a slow rail": (lambda: whole_rail(0.5), "fail", "n[001-008]"),
    "a bad switch": (lambda: with_losses({"leaf1": 0.5}, count=32), "fail", "n[009-016]"),
    "a suspect switch": (lambda: with_losses({"leaf1": 0.5}, 2, 32), "warn", "n[009-016]"),
    "a wrong sum": (wrong_sum, "fail", "n[001,008]"),
}


@pytest.mark.parametrize(("build", "status", "exclude"), FAULTY_RUNS.values(), ids=FAULTY_RUNS)
def test_the_page_the_command_and_the_api_agree(server, capsys, build, status, exclude):
    post(server, run := build())
    detail = server.get(f"fabric-runs/{run['id']}")
    passing = hostlist.fold(set(run["nodes"]) - set(hostlist.expand(exclude)))
    assert (detail["verdict"]["passing"], detail["verdict"]["exclude"]) == (passing, exclude)
    assert detail["summary"]["suspect_count"] == (status == "warn")
    verdict = FabricVerdict.model_validate(detail["verdict"])
    for name in ("verdict", "runs"):
        assert f"{status} {verdict.headline}" in page_text(section(server, name))
    show_verdict(verdict)
    printed = capsys.readouterr().out
    assert printed.startswith(verdict.headline)
    flags = [f"--nodelist={passing}"] * bool(passing) + [f"--exclude={exclude}"]
    for text in (printed, section(server, "host-lists")):
        assert re.findall(r"--(?:nodelist|exclude)=[^\s<]+", text) == flags


def test_a_verdict_that_was_stored_with_wider_lists_offers_no_affected_node(server):
    post(server, run := wrong_sum())
    stored = server.get(f"fabric-runs/{run['id']}")["verdict"] | {"passing": "n[001-008]"}
    del stored["exclude"]
    with server.database.write() as connection:
        connection.execute(update(tables.fabric_runs).values(verdict=json.dumps(stored)))
    verdict = server.get(f"fabric-runs/{run['id']}")["verdict"]
    assert (verdict["passing"], verdict["exclude"]) == ("n[002-007]", "n[001,008]")


def test_a_run_of_one_node_is_not_shown_as_clean(server):
    post(server, run_json("n1"))
    assert page_text(section(server, "verdict")).startswith("warn")


def test_a_run_that_could_test_nothing_is_not_shown_as_clean(server):
    post(server, run_json("n[1-3]", rails=""))
    assert re.match("warn .*3 nodes", page_text(section(server, "verdict")))
    assert re.search(r"n\[1-3].* rail", page_text(section(server, "untested")))


def test_a_changed_threshold_is_pointed_out(server, monkeypatch):
    same, other = (post(server, run_json(rails="ib0")) for _ in range(2))
    assert "min_loss_pct" not in section(server, "rails", same)
    settings = server.fleet.settings.model_copy(update={"min_loss_pct": 40})
    monkeypatch.setattr(server.fleet, "settings", settings)
    assert "min_loss_pct" in section(server, "rails", other)


def test_markup_in_a_run_is_escaped(server):
    run = run_json(slow=["n003"], rails="ib0", job=MARKUP, backend=MARKUP)
    run["rails"][0]["name"] = MARKUP
    run["switches"] = {node: [MARKUP] for node in run["nodes"]}
    run["absences"] = [{"node": "n008", "reason": MARKUP}]
    page = server.operator.get(post(server, run), params={"rail": MARKUP, "at": MARKUP}).text
    assert MARKUP not in page
    assert "<b " not in page
    assert MARKUP in page_text(page)


def test_lists_come_in_pages(server):
    runs = [post(server, run_json("n[1-2]", rails="ib0")) for _ in range(fabric_view.PAGE_SIZE)]
    post(server, run_json("n[1-6]"))
    older = section(server, "runs", link(section(server, "runs"), "Next"))
    assert [run for run in runs if run in older] == runs[:1]
    assert in_order(
        page_text(section(server, "map", link(section(server, "map"), "Next"))), 11, 15, 15
    )


def test_a_run_is_graded_once_and_is_gone_once_pruned(server, monkeypatch):
    grade, calls = fabric_feature._grade, []
    monkeypatch.setattr(fabric_feature, "_grade", lambda *args: calls.append(1) or grade(*args))
    run = post(server, run_json())
    tags = [server.operator.get(run + q).headers["etag"] for q in ("", "?rail=ib2", "")]
    assert (len(calls), tags[0] == tags[2] != tags[1]) == (1, True)
    with server.database.write() as connection:
        connection.execute(delete(tables.fabric_runs))
    assert server.operator.get(run).status_code == 404


@pytest.mark.parametrize(
    ("address", "status", "cause"),
    [
        (f"/fabric/{uuid.UUID(int=1)}", 404, ["fabric run", "id"]),
        ("/fabric?rail=eth0", 404, ["eth0", "ib0", "ib1", "ib2"]),
        ("/fabric?span=5-9", 422, ["span:", "1-8"]),
        ("/fabric?pairs=-1", 422, ["pairs:"]),
    ],
)
def test_a_wrong_address_is_explained(server, address, status, cause):
    post(server, run_json())
    answer = server.operator.get(address)
    assert answer.status_code == status
    assert mentions(page_text(answer.text), *cause)


def test_a_run_whose_closing_all_reduce_swept_sizes_has_a_page(server):
    closing = {"nodes": 8, "ranks": 64, "bytes": 2**30, "gbs": 310.0, "smaller": [[1024, 1e-5]]}
    page = server.operator.get(post(server, run_json(baseline=closing)))
    assert (page.status_code, "310" in page.text) == (200, True)


@pytest.mark.parametrize(
    ("result", "shown"),
    [({"gbs": 47.5}, "47.5"), ({"gbs": None, "error": "errno 113"}, "errno 113")],
)
def test_the_all_to_all_is_shown_beside_the_all_reduce(server, result, shown):
    work = {"nodes": 8, "ranks": 64, "bytes": 2**30}
    baseline = work | {"gbs": 310.0, "all_to_all": work | result}
    page = server.operator.get(post(server, run_json(baseline=baseline)))
    assert mentions(page_text(page.text), "310", shown)
