"""Stragglers, a node's measurements and Drift in Chromium, beside the commands and the API."""

import os
import re
from itertools import combinations

import pytest
from playwright.sync_api import expect

from preflight.model.units import to_datetime
from tests.support.browser import copy
from tests.support.fabric_runs import run_json
from tests.support.processes import preflight
from tests.support.speed_pages import GPUS, measured, post_results

pytestmark = pytest.mark.slow

PREFIX = "gpu-" + "x" * 52


def command(server, *arguments):
    env = {"PREFLIGHT_SERVER": server.url, "PREFLIGHT_TOKEN": server.token("operator")}
    return " ".join(preflight(*arguments, env=env).stdout.split())


def post_fleet(server, values, unit="GB/s", metric="rate"):
    for node, value in values.items():
        post_results(server, node, measured(metric, value, unit=unit))
    server.analyse()


def drawn(page, selector):
    """Wait for a chart, and return it with the traces that plotly.js has drawn."""
    chart = page.locator(selector).first
    expect(chart.locator(".xtick").first).to_be_attached()
    return chart, chart.evaluate("chart => chart.data")


def test_an_import_appears_on_open_pages_at_its_own_date_as_not_counted(server, operator, tmp_path):
    table = tmp_path / "burn-in.csv"
    table.write_text("node,component,metric,value,unit\nn1,,step,118,ms\nn2,,step,236,ms\n")
    measured_at = to_datetime(1_700_000_000)
    os.utime(table, (measured_at.timestamp(),) * 2)
    operator.goto("/stragglers")
    command(server, "import", "--send", table)
    rows = operator.locator("#uncounted tbody tr")
    expect(rows).to_have_count(2)
    expect(operator.locator(".empty")).to_have_count(0)

    for _ in ("the Stragglers page", "the node's"):
        expect(rows.last).to_contain_text(re.compile("236 ms.*not counted", re.S))
        expect(rows.last).to_contain_text("2023-11-14 22:13")
        rows.last.get_by_role("link").click()
        _, (line,) = drawn(operator, "#speed-uncounted")
    assert (line["x"], line["y"]) == (["2023-11-14 22:13:20"], [236])

    assert server.get("stragglers")["uncounted_nodes"] == "n[1-2]"
    assert "n[1-2]" in command(server, "stragglers")
    assert re.search("2023-11-14 22:13.* 236 ms imported", command(server, "node", "n2"))


def test_a_time_is_worded_alike_everywhere(server, operator):
    post_fleet(server, {"n1": 100, "n2": 100, "n3": 100, "n4": 200}, "ms")
    phrase = "takes twice as long"
    for path, section in (("/stragglers", "#slow"), ("/nodes/n4", "#measurements")):
        operator.goto(path)
        expect(operator.locator(section)).to_contain_text(phrase)
        expect(operator.locator("main")).not_to_contain_text(re.compile(r"50(\.0)?%"))
    assert phrase in server.get("nodes/n4")["problems"][0]["message"]
    assert phrase in command(server, "stragglers")
    assert phrase in command(server, "node", "n4")


def test_a_mark_is_at_its_value_or_beyond_an_axis_that_says_it_is_cut(server, operator):
    usual = {f"n{number}": 30_000 for number in range(6)}
    post_fleet(server, usual | {"slow": 1000, "dead": 0})
    post_fleet(server, usual | {"slow": 900_000}, "ms", "step")
    operator.goto("/stragglers")
    rate, (_, marks) = drawn(operator, "article:has(h3:has-text('rate')) .chart")
    assert sorted(marks["x"]) == [0, 1000]
    assert "cut" not in rate.locator(".xtitle").text_content()
    step, (bars, marks) = drawn(operator, "article:has(h3:has-text('step')) .chart")
    assert (marks["x"], sum(bars["y"])) == ([], 6)
    expect(step.locator(".xtitle")).to_contain_text("cut at 90,000")
    expect(step.locator(".annotation-text").first).to_contain_text("slow: 900,000")
    ticks = operator.locator(".xtick, .ytick").all_text_contents()
    assert [tick for tick in ticks if not re.fullmatch(r"[\d,.]+", tick)] == []


def test_a_chart_drops_the_runs_of_another_gpu_model_while_it_is_open(server, operator):
    post_results(server, "n1", measured("rate", 100))
    server.analyse()
    operator.goto("/nodes/n1")
    assert drawn(operator, "#speed-history")[1][0]["y"] == [100]
    inventory = {"gpus": [{"pci": address, "model": "MI355X"} for address in GPUS]}
    post_results(server, "n1", measured("rate", 200), inventory=inventory)
    server.analyse()
    chart = operator.locator("#speed-history")
    expect(chart).to_have_attribute("data-figure", re.compile(r'"y": \[200\.0\]'))


def test_long_names_stay_apart_and_on_a_narrow_page(server, operator):
    slow = {f"{PREFIX}-001": 20, f"{PREFIX}-002": 59, f"{PREFIX[:30]}y{PREFIX[31:]}-001": 61}
    post_fleet(server, {f"n{number}": 100 for number in range(12)} | slow)
    operator.set_viewport_size({"width": 360, "height": 800})
    operator.goto("/stragglers")
    chart, _ = drawn(operator, ".chart")
    labels, frame = chart.locator(".annotation-text"), chart.bounding_box()
    assert len(set(labels.all_text_contents())) == 3
    boxes = [label.bounding_box() for label in labels.all()]
    assert all(abs(a["y"] - b["y"]) >= a["height"] for a, b in combinations(boxes, 2))
    assert all(0 <= box["x"] - frame["x"] <= frame["width"] - box["width"] for box in boxes)
    assert operator.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_fabrics_alerts_and_culprits_are_on_the_page_as_in_the_api(server, operator):
    post_fleet(server, dict.fromkeys(("n1", "n2", "n3"), 100))
    hung = {"nodes": 8, "ranks": 8, "bytes": 2**30, "gbs": None, "error": "hung"}
    for run in (run_json("m[1-8]", baseline=hung), run_json(slow=["n003:ib1"])):
        server.operator.post("/api/v1/fabric-runs", json=run).raise_for_status()
    answer = server.get("stragglers")
    operator.goto("/stragglers")
    copied = [copy(button) for button in operator.locator("#slow [data-copy]").all()]
    assert copied == [answer["fabric_nodes"], answer["alerts"][0]["nodes"]] == ["n003", "m[1-8]"]


def test_drift_lists_both_sides_of_a_tie_and_its_lists_are_accepted(server, operator):
    for node, rocm in {"n1": "6.3", "n2": "6.3", "n3": "6.4", "n4": "6.4"}.items():
        post_results(server, node, measured("rate", 1), rocm=rocm)
    operator.goto("/drift")
    rows, printed = operator.locator("#drift tbody tr"), command(server, "drift")
    assert [copy(row.locator("[data-copy]")) for row in rows.all()] == ["n[1-2]", "n[3-4]"]
    for cell in rows.locator("[data-label='Compared with']").all_text_contents():
        assert "tie" in cell
        assert cell in printed
    rows.last.get_by_role("link").click()
    expect(operator.locator("[name=nodes]")).to_have_value("n[3-4]")
