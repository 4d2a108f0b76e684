"""The Stragglers page."""

import re

import pytest

from preflight.model.comparisons import Slowdown
from preflight_dashboard.pages import stragglers
from preflight_server.store.cohorts import results
from tests.support.messages import in_order, mentions
from tests.support.server import Server
from tests.support.speed_pages import (
    charts,
    get_page,
    measured,
    page_text,
    post_results,
    reference_lines,
    sweep,
)

MARKUP = "<b>%{x}</b>"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("stragglers"), anyone_may_read=True) as server:
        for number in range(12):
            is_upgraded = number >= 8
            post_results(
                server,
                f"n{number:02}",
                *sweep(250 if number == 3 else 330 + number / 10),
                measured("hbm.copy", 3500 if is_upgraded else 4000),
                measured("step", {5: 15, 6: 1e-9}.get(number, 10), unit="ms"),
                measured(MARKUP, 0, unit=MARKUP),
                rocm="6.4" if is_upgraded else "6.3",
            )
        post_results(server, "n03", *sweep(250))
        post_results(server, "n00", measured("lonely", 7))
        server.analyse()
        yield server


@pytest.fixture(scope="module")
def page(site):
    return site.client().get("/stragglers")


def cohort_result(site, metric):
    with site.database.read() as connection:
        return next(s for s in results.load_all_results(connection) if s.cohort.metric == metric)


def cohort_chart(site, page, metric):
    return charts(page)[f"spread-{cohort_result(site, metric).cohort.id}"]


def test_slow_nodes_come_first_with_their_references(site, page):
    text = page_text(page)
    assert re.search("<h1>6 nodes", page.text)
    twice = in_order(text, "n03", "twice", "allreduce.busbw", "24%", "11 peers", 250, 330.6)
    assert (
        twice.start() < in_order(text, "n05", "once", "step", "50% longer", 11, 15, "10 ms").start()
    )
    assert in_order(text, "hbm.copy", 4, "12 nodes", "12%", "rocm 6.3")
    assert f"nodes/n03?metric={cohort_result(site, 'allreduce.busbw').cohort.id}" in page.text


def test_a_distribution_has_every_part_its_threshold_its_floor_and_its_outlier(site, page):
    compared = cohort_result(site, "allreduce.busbw").comparison
    figure = cohort_chart(site, page, "allreduce.busbw")
    bars, marks = figure["data"]
    assert (sum(bars["y"]), bars["y"][0], marks["text"]) == (12, 1, ["n03: 250 GB/s"])
    threshold, floor = (shape["x0"] for shape in figure["layout"]["shapes"])
    assert threshold == pytest.approx(compared.typical * (1 - compared.margin_pct / 100), rel=1e-3)
    assert floor == 304
    assert in_order(page_text(page), f"below {threshold:.4g} GB/s", "floor", "304 GB/s")


def test_nodes_that_share_a_loss_are_shown_their_own_threshold(site, page):
    usual, excused = cohort_result(site, "hbm.copy").distribution.by_peers
    assert (usual.parts, excused.parts) == (8, 4)
    assert excused.value < 3500 < usual.value < 4000
    assert len(reference_lines(cohort_chart(site, page, "hbm.copy"))) == 2
    assert in_order(page_text(page), f"{usual.value:,.0f} GB/s", 8, f"{excused.value:,.0f} GB/s", 4)


def test_a_time_is_slow_above_its_threshold(site, page):
    spread = cohort_result(site, "step").distribution
    assert (spread.lowest, spread.highest, spread.beyond) == (1e-9, 15, 0)
    assert (spread.counts[0], spread.counts[-1], sum(spread.counts)) == (1, 1, 12)
    assert 10 < spread.by_peers[0].value < 15
    assert mentions(page_text(page), f"above {spread.by_peers[0].value:.4g} ms")


def test_the_typical_curve_leaves_out_the_slow_node_which_has_its_own(page):
    band, typical, slow = charts(page)["curve"]["data"]
    assert typical["x"] == slow["x"] == [2**20, 2**30, 2**33]
    assert typical["y"] == pytest.approx([33.06, 297.54, 330.6])
    assert (band["y"][2], band["y"][3]) == pytest.approx((331, 330.1))
    assert (slow["name"], slow["y"]) == ("n03", [25, 225, 250])


def test_a_benchmark_without_peers_is_listed_as_not_compared(site, page):
    assert in_order(page_text(page), "lonely MI300X 1 node 7 GB/s", "few peers")
    assert f"spread-{cohort_result(site, 'lonely').cohort.id}" not in charts(page)


def test_markup_from_nodes_is_escaped(site, page):
    assert "<b>" not in page.text
    assert MARKUP in page_text(page)
    title = cohort_chart(site, page, MARKUP)["layout"]["xaxis"]["title"]["text"]
    assert title == "&lt;b&gt;%&#123;x}&lt;/b&gt;"


def test_lists_are_paged_and_an_unchanged_page_is_identical(site, page, monkeypatch):
    browser = site.client()
    assert browser.get("/stragglers").text == page.text
    monkeypatch.setattr(stragglers, "NODES_PER_PAGE", 1)
    monkeypatch.setattr(stragglers, "COHORTS_PER_PAGE", 3)
    last = browser.get("/stragglers", params={"slow": 5, "metrics": 3, "curve": "gone"})
    assert mentions(page_text(last), "6 of 6")
    assert ["nodes/n03?" in response.text for response in (page, last)] == [True, False]
    assert sum(name.startswith("spread") for name in charts(last)) == 1
    assert browser.get("/stragglers", params={"slow": -1}).status_code == 422
    assert "nodes/n03?" in browser.get("/stragglers", params={"slow": 99, "metrics": 3}).text


def test_the_headline_tells_too_few_peers_from_no_slow_node(tmp_path):
    with Server(tmp_path, anyone_may_read=True) as server:
        browser = server.client()
        assert mentions(page_text(browser.get("/stragglers")), "no benchmark")
        for node, has_peers in (("n1", False), ("n2", False), ("n3", True)):
            post_results(server, node, *sweep(330))
            server.analyse()
            (headline,) = re.findall("<h1>(.*?)</h1>", browser.get("/stragglers").text)
            assert mentions(headline, "no node" if has_peers else "few peers")


@pytest.mark.parametrize(
    ("metric", "unit", "value", "expected", "phrase"),
    [
        ("gemm", "TFLOP/s", 50, 100, "50% slower than peers"),
        ("step", "ms", 200, 100, "takes twice as long as peers"),
        ("step", "ms", 112, 100, "takes 12% longer than peers"),
        ("step_time", "", 3000, 100, "takes 30 times as long as peers"),
        ("step", "ms", 5, 0, "takes longer than peers"),
        ("power", "W", 250, 100, "2.5 times as high as peers"),
    ],
)
def test_a_slowdown_is_worded_by_what_was_measured(metric, unit, value, expected, phrase):
    assert Slowdown.of(metric, unit, value, expected, 50).compared_with("peers") == phrase


@pytest.mark.parametrize("unit", ["GB/s", "ms"])
@pytest.mark.parametrize("zeros", [1, 2, 3, 4])
def test_samples_of_zero_are_shown_as_zero(tmp_path, unit, zeros):
    with Server(tmp_path, anyone_may_read=True) as server:
        for number in [*range(4)] * 2:
            value = 0 if number < zeros else 100
            halves = measured("half", 0, unit=unit) | {"samples": [value, 100]}
            post_results(server, f"n{number}", measured("rate", value, unit=unit), halves)
        server.analyse()
        results = server.get("nodes/n0")["results"]
        assert {each["metric"]: each["value"] for each in results} == {"rate": 0, "half": 50}
        for path in ("stragglers", "nodes/n0", "nodes/n3"):
            texts = page_text(server.client().get(f"/{path}")), str(server.get(path))
            assert re.findall(r"\b[\d.]+e[-+]\d\d\b(?!-)|(?:,\d{3}){4}", " ".join(texts)) == []


def test_only_a_node_that_is_just_below_its_baseline_is_offered_rebaseline(server):
    for run in range(5):
        for node, later in {"n1": 100, "n2": 100, "n3": 100, "own": 95, "behind": 60}.items():
            post_results(server, node, measured("rate", later if run > 2 else 100))
    server.analyse()
    page = get_page(server, "/stragglers")
    assert re.findall(r"nodes/(\w+)#act-rebaseline", page.text) == ["own"]
