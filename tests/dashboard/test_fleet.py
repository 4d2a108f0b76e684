"""The Fleet, Admission and Pick pages."""

import html
import re

import pytest

from preflight_dashboard.pages.fleet import group_by_name, group_by_switch
from preflight_server.ingest.status_updates import update_due_statuses
from tests.support.messages import in_order, mentions
from tests.support.reports import busbw, finding
from tests.support.server import Server


def page_text(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page.text)).split())


def states_on_map(page):
    return dict(re.findall(r'aria-label="([\w-]+), (\w+)"', page.text))


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("fleet"), anyone_may_read=True, silent_after=60) as server:
        server.post("n009", findings=[finding("pass")])
        server.run_for(100)
        update_due_statuses(server.fleet)  # or its audit entry appears in the middle of a test
        down = finding("fail", check="rdma.link", message="<b>down</b>", remedy="Check the cable.")
        for name in ("n001", "n002", "n003", "n004"):
            server.post(name, findings=[down])
        server.post("n005", findings=[finding("warn", check="host.clock")], simulated=True)
        server.post("n006", findings=[finding("pass")])
        server.post("n001", measurements=[busbw(300)])
        yield server.client()


def test_the_fleet_page_says_which_nodes_have_no_recent_benchmark(browser):
    (coverage,) = re.findall(r'id="coverage".*?</p>', browser.get("/").text, re.S)
    assert mentions(coverage, "1 of 7", "n[002-006,009]")


def test_the_fleet_page_counts_fit_nodes_and_groups_problems_by_check(browser):
    page = browser.get("/")
    text = page_text(page)
    assert in_order(page_text(page), 2, "7 nodes")
    assert "blocked rdma.link n[001-004] (4)" in text
    assert (
        text.index("rdma.link n[") < text.index("agent.silent n009") < text.index("host.clock n005")
    )
    assert "Check the cable." in text
    assert "--exclude=n[001-004,009]" in text
    assert mentions(text, "simulated", "observe")
    assert "<b>" not in page.text


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({"nodes": "n[005-006],n999"}, {"n005": "degraded", "n006": "healthy", "n999": "unknown"}),
        ({"state": "unknown"}, {"n009": "unknown"}),
        ({"check": "host"}, {"n005": "degraded"}),
        ({"check": "rdma.*", "nodes": "n[004-009]", "state": "blocked"}, {"n004": "blocked"}),
        ({"check": "rdma.lin"}, {}),
    ],
)
def test_filters_narrow_the_map(browser, query, expected):
    assert states_on_map(browser.get("/", params=query)) == expected


def test_bad_input_is_named_on_the_page(browser):
    assert mentions(page_text(browser.get("/?nodes=n[1-999999999]")), "100,000")
    assert in_order(page_text(browser.get("/?state=sad")), "state:", "'healthy'")
    assert mentions(page_text(browser.post("/admission", data={"nodes": "n[1"})), "'n[1'")
    assert browser.get("/audit?node=%00").status_code == 422


def test_a_page_that_has_not_changed_is_not_sent_again(browser):
    tag = browser.get("/audit").headers["etag"]
    assert browser.get("/audit", headers={"If-None-Match": tag}).status_code == 304
    assert browser.get("/audit?node=n001", headers={"If-None-Match": tag}).status_code == 200


def test_a_pasted_list_gets_an_answer_with_an_address(browser):
    pasted = {"nodes": "n004\r\nn005 n006, n777\n"}
    page = browser.post("/admission", data=pasted, follow_redirects=True)
    assert page.url.params["nodes"] == "n[004-006,777]"
    for expected in ("Refused: 2 of 4", "--exclude=n[004,777]", "--nodelist=n[005-006]"):
        assert expected in page_text(page)
    too_long = {"nodes": " ".join(f"{number}x" for number in range(2000))}
    assert "Refused: 2,000 of" in page_text(browser.post("/admission", data=too_long))


def test_empty_pages_give_the_next_step(tmp_path):
    with Server(tmp_path, anyone_may_read=True) as server:
        text = {path: page_text(server.client().get(path)) for path in ("/", "/audit", "/drift")}
    assert "preflight agent --server URL" in text["/"]
    assert mentions(text["/audit"], "first", "report")
    assert mentions(text["/drift"], "nothing")


def test_groups_are_in_natural_order():
    names = ["n10", "n9", "login", *(f"g{number}" for number in range(1, 18))]
    assert [group.title for group in group_by_name(names)] == [
        "g[1-16]",
        "g17",
        "n[9-10]",
        "Others",
    ]
    switches = {"n10": ["leaf10", "spine"], "n9": ["leaf2", "spine"]}
    *known, (_, unplaced) = group_by_switch(names[:3], switches)
    assert (known, unplaced) == ([("leaf2", ["n9"]), ("leaf10", ["n10"])], ["login"])


def test_the_pick_page_answers_refuses_and_names_mistakes(browser):
    page = browser.post("/pick", data={"count": "1", "nodes": "n004 n005 n006"})
    assert page.headers["location"].endswith("pick?count=1&nodes=n%5B004-006%5D")
    assert "--nodelist=n006" in page_text(browser.get("/pick?count=1"))
    refusal = page_text(browser.get("/pick?count=3"))
    assert in_order(refusal, "3 nodes", 2, 7)
    assert in_order(refusal, 4, "blocked", "rdma.link", "n[001-004]")
    assert re.search(r'role="alert">[^<]*\bcount\b', browser.get("/pick?count=-1").text)
    assert re.search(r'role="alert">[^<]*\b0\b', browser.get("/pick?count=1&max_hours=nan").text)


def test_the_admission_page_takes_requirements_and_offers_replacements(browser):
    assert "--nodelist=n[005-006]" in page_text(browser.get("/admission?nodes=n[004-005]"))
    page = page_text(browser.get("/admission?nodes=n006&min_busbw=300"))
    assert in_order(page, "n006", "min_busbw:", "all-reduce")
    assert (mentions(page, "replacements"), "--nodelist" in page) == (True, False)
