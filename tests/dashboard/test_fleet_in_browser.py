"""The Fleet, Node, Drains and Audit pages in Chromium, by the ways in which a page can mislead."""

import re

import pytest
from playwright.sync_api import expect

from preflight.model.placement import avoid_nodes
from preflight_server.store.tokens import revoke_token
from tests.support.browser import copy, watched_page
from tests.support.processes import preflight
from tests.support.reports import busbw, finding
from tests.support.server import Server
from tests.support.site import write_script

pytestmark = pytest.mark.slow

GPU = "0000:05:00.0"


@pytest.fixture(autouse=True)
def _fleet(server):
    """n001 to n005 are healthy, n006 has a dead port, and n007 has stopped reporting."""
    server.post("n007", findings=[finding("pass")])
    server.run_for(400)
    for number in range(1, 7):
        server.post(f"n00{number}", findings=[finding("fail" if number == 6 else "pass")])


def expect_refusals(page):
    """Chromium logs each answer with an error status, and each failed request."""
    assert page.errors
    page.errors[:] = [error for error in page.errors if "Failed to load resource" not in error]


def fill(page, action, **fields):
    """Open an action's form and fill it in. Return its button."""
    form = page.locator(f"#act-{action}")
    if form.get_attribute("open") is None:
        form.locator("summary").click()
    for name, value in fields.items():
        form.locator(f"[name={name}]").fill(value)
    return form.get_by_role("button")


def actions_on(server, node):
    return server.get("audit", node=node, kind="operator")["audit"]


def make_slow(server, node):
    for name in ("n001", "n002", "n003", "n004", "n005", node):
        speed = 300 if name == node else 600
        server.post(name, measurements=[busbw(speed, metric="gemm.bf16", component=GPU)])


# Stale shown as live


def test_a_node_stays_live_after_a_refused_form(operator, server):
    operator.goto("/nodes/n001")
    fill(operator, "silence", check="rdma", owner="ana").click()
    expect(operator.get_by_role("alert")).to_be_visible()
    server.post("n001", findings=[finding("fail")])
    expect(operator.locator("h1 .badge")).to_have_text("blocked")
    expect(operator.locator("#act-silence [name=owner]")).to_have_value("ana")
    expect(operator.get_by_role("alert")).to_be_visible()
    expect_refusals(operator)


def test_the_answer_to_a_list_too_long_for_a_url_stays_live(operator, server):
    operator.goto("/admission")
    others = " ".join(f"{number}x" for number in range(1500))
    operator.get_by_label("Nodes").fill(f"n001 {others}")
    operator.get_by_role("button", name="Check").click()
    lists = operator.locator(".copyable code")
    expect(lists.filter(has_text="--nodelist=n001")).to_have_count(1)
    assert operator.url.endswith("/admission")
    server.post("n001", findings=[finding("fail")])
    expect(lists.filter(has_text=re.compile("--exclude=.*n001"))).to_have_count(1)


def test_an_error_gives_way_to_the_answer_once_there_is_one(operator, server):
    assert operator.goto("/slow-job?job=77").status == 404
    start = {"job": "77", "event": "start", "time": "2027-01-15T08:00:00Z"}
    server.post("n001", findings=[finding("pass")], jobs=[start])
    expect(operator.locator("#answer")).to_contain_text("n001")
    expect(operator.get_by_role("alert")).to_be_hidden()
    expect_refusals(operator)


def test_a_selected_list_that_has_changed_is_marked_as_stale(operator, server):
    operator.locator("#exclude code").select_text()
    server.post("n001", findings=[finding("fail")])
    expect(operator.locator("#connection")).to_be_visible()
    operator.locator("h1").click()
    expect(operator.locator("#exclude code")).to_have_text("--exclude=n[001,006-007]")
    expect(operator.locator("#connection")).to_be_hidden()


def test_a_refresh_that_timed_out_is_retried_at_once(operator):
    operator.clock.install()
    operator.reload()
    waiting = []
    operator.route("**/*", lambda route: waiting.append(route), times=1)
    with operator.expect_request("**/*"):
        operator.clock.run_for(3000)
    operator.clock.run_for(10_000)
    expect(operator.locator("#connection")).to_be_visible()
    operator.clock.pause_at(operator.evaluate("Date.now()") / 1000 + 4)
    expect(operator.locator("#connection")).to_be_hidden()


def test_a_proxys_page_is_not_taken_for_an_answer(operator):
    operator.route("**/*", lambda route: route.fulfill(body="<h1>Single sign-on</h1>"))
    expect(operator.locator("#connection")).to_be_visible()


# A part shown as the whole


def test_a_filtered_fleet_is_described_by_the_nodes_in_the_filter(operator):
    operator.get_by_label("Nodes").fill("n[001-003],n099")
    operator.keyboard.press("Enter")
    expect(operator.locator("h1")).to_contain_text(re.compile(r"\b3\D+4\b"))
    expect(operator.locator("#map").get_by_role("link", name="n099, unknown")).to_be_visible()
    expect(operator.locator(".counts strong")).to_have_text(["0", "1", "0", "3"])
    expect(operator.locator("#coverage")).to_contain_text(re.compile(r"\b0\D+4\b"))
    assert copy(operator.locator("#exclude button")) == "--exclude=n099"


@pytest.mark.parametrize("link", ["#count-blocked", "#count-healthy", "#problems .cause >> nth=0"])
def test_the_exclude_list_keeps_every_unfit_node_when_the_view_is_narrowed(operator, link):
    operator.locator(link).click()
    expect(operator.locator("#map").get_by_role("link", name="n007")).to_have_count(0)
    assert copy(operator.locator("#exclude button")) == "--exclude=n[006-007]"


def test_a_mistyped_list_shows_no_fleet_in_its_place(operator):
    assert operator.goto("/?nodes=n[001-").status == 422
    assert operator.locator("#map a, .counts, .copyable").count() == 0
    expect_refusals(operator)


def test_a_node_that_never_reported_is_not_listed_under_anothers_outage(operator):
    operator.goto("/?nodes=n[007-009]")
    expect(operator.locator("#problems td.nodes")).to_have_text(["n008 n009", "n007"])


# Two views that disagree


def test_the_audit_log_is_filtered_alike_by_page_command_and_route(operator, server):
    server.operator.post("/api/v1/nodes/n001/block", json={"reason": "old"})
    server.set_date_ahead(3 * 86400)
    for name in ("n002", "n003", "n005"):
        server.operator.post(f"/api/v1/nodes/{name}/block", json={"reason": "new"})
    operator.get_by_role("link", name="Audit log").click()
    operator.get_by_label("Nodes").fill("n[001-004]")
    operator.get_by_label("Kind").select_option("operator")
    operator.get_by_role("button", name="Filter").click()
    expect(operator.locator("#audit .node")).to_have_text(["n003", "n002", "n001"])
    operator.get_by_label("Within").select_option("1")
    operator.get_by_role("button", name="Filter").click()
    expect(operator.locator("#audit .node")).to_have_text(["n003", "n002"])
    listed = server.get("audit", node="n[001-004]", kind="operator")["audit"]
    site = {"PREFLIGHT_SERVER": server.url, "PREFLIGHT_TOKEN": server.token("reader")}
    printed = preflight("audit", "n[001-004]", "--kind", "operator", env=site).stdout
    assert re.findall(r"n00\d", printed)[::-1] == [entry["node"] for entry in listed]


def test_a_slow_part_has_one_name_on_every_page_and_that_name_silences_it(operator, server):
    make_slow(server, "n008")
    make_slow(server, "n008")
    operator.goto("/?nodes=n008")
    expect(operator.locator("#problems .cause")).to_have_text("gemm.bf16")
    operator.goto("/drains")
    expect(operator.get_by_role("row", name="n008")).to_contain_text("gemm.bf16")
    operator.goto("/nodes/n008")
    expect(operator.locator("#problems .check")).to_have_text("gemm.bf16")
    fill(operator, "silence", owner="ana").click()
    expect(operator.locator("h1 .badge")).to_have_text("degraded")
    assert [silence["check"] for silence in server.get("nodes/n008")["silences"]] == ["gemm.bf16"]


def test_a_block_that_slurm_cannot_be_told_of_shows_the_error(browser, tmp_path):
    scontrol = write_script(tmp_path / "scontrol", "echo Unable to contact controller >&2; exit 1")
    settings = {"slurm": True, "mode": "enforce", "scontrol": str(scontrol)}
    (folder := tmp_path / "enforcing").mkdir()
    with Server(folder, **settings) as server, watched_page(browser, server.url) as page:
        server.post("n001", findings=[finding("pass")])
        page.goto(f"/signin?token={server.token('operator')}&next=nodes/n001")
        fill(page, "block").click()
        expect(page.locator("#drain")).to_contain_text("Unable to contact")
        error = server.get("nodes")["scheduler_error"]
        assert server.get("nodes/n001")["drain"]["note"] == error
        page.goto("/")
        expect(page.locator("#scheduler-error")).to_contain_text(error)


# An action that seems done


@pytest.mark.parametrize("anyone_may_read", [False, True])
def test_a_block_after_the_session_has_ended_leads_back_to_the_form(
    browser, tmp_path, anyone_may_read
):
    (folder := tmp_path / "own").mkdir()
    with Server(folder, anyone_may_read) as server, watched_page(browser, server.url) as page:
        server.post("n001", findings=[finding("pass")])
        page.goto(f"/signin?token={(token := server.token('operator'))}&next=nodes/n001")
        button = fill(page, "block", reason="fan & duct")
        with server.database.write() as connection:
            revoke_token(connection, token)
        button.click()
        expect(page.get_by_role("alert")).to_contain_text("nothing was done", ignore_case=True)
        page.get_by_label("Token").fill(server.token("operator"))
        page.keyboard.press("Enter")
        expect(page.locator("#outcome.degraded")).to_be_visible()
        assert server.state() == "healthy"
        page.get_by_role("button", name="Block n001").click()
        expect(page.locator("#problems")).to_contain_text("fan & duct")
        expect_refusals(page)


def test_a_form_from_an_earlier_session_leads_back_to_itself(operator, server):
    operator.goto("/nodes/n001")
    button = fill(operator, "block", reason="fan")
    operator.context.request.get(f"/signin?token={server.token('operator')}")
    button.click()
    operator.locator("main").get_by_role("link").click()
    assert server.state() == "healthy"
    expect(operator.locator("#act-block [name=reason]")).to_have_value("fan")
    expect_refusals(operator)


def test_a_double_click_back_and_reload_block_once(operator, server):
    operator.goto("/nodes/n001")
    fill(operator, "silence", check="rdma", owner="ana").click()
    fill(operator, "block", reason="fan").dblclick()
    expect(operator.locator("#outcome.healthy")).to_be_visible()
    for move in (operator.go_back, operator.reload, operator.go_forward, operator.reload):
        move()
        expect(operator.locator("h1 .badge")).to_have_text("blocked")
    expect(operator.locator("#outcome")).to_have_count(0)
    assert len(actions_on(server, "n001")) == 1
    expect_refusals(operator)


@pytest.mark.parametrize(
    ("node", "action", "fields", "has_effect"),
    [
        ("n006", "silence", {"check": "rdma.link", "owner": "ana"}, True),
        ("n006", "silence", {"check": "gate.operator", "owner": "ana"}, False),
        ("n001", "release", {}, False),
        ("n007", "retest", {}, False),
    ],
)
def test_an_action_says_whether_it_did_anything(operator, node, action, fields, has_effect):
    operator.goto(f"/nodes/{node}")
    fill(operator, action, **fields).click()
    expect(operator.locator("#outcome")).to_contain_class("healthy" if has_effect else "degraded")


def test_signing_in_keeps_the_address_and_an_unknown_one_is_a_page(browser, server):
    with watched_page(browser, server.url) as page:
        page.goto("/slow-job?job=4711")
        page.get_by_label("Token").fill(server.token("reader"))
        page.keyboard.press("Enter")
        expect(page).to_have_url(f"{server.url}/slow-job?job=4711")
        assert page.goto("/no/such/page").status == 404
        page.get_by_role("link", name="Drains").click()
        expect(page).to_have_url(f"{server.url}/drains")
        expect_refusals(page)
    assert server.operator.get("/api/v1/no-such").json()["detail"]


# Our own output refused


@pytest.mark.parametrize(
    "path", ["/", "/admission", "/forecast", "/acceptance", "/offenders", "/audit"]
)
def test_every_form_takes_a_copied_list(operator, path):
    copied = copy(operator.locator("#exclude button"))
    for text in (copied, "'n[006-007]'", avoid_nodes("n[006-007]", on_kubernetes=True)):
        operator.goto(path)
        field = operator.get_by_label("Nodes", exact=True)
        field.fill(text)
        with operator.expect_navigation() as navigation:
            field.evaluate("field => field.form.requestSubmit()")
        assert navigation.value.status == 200, text
        expect(operator.locator("main :is(.card, .notice)", has_text="006").first).to_be_visible()


@pytest.mark.parametrize("path", ["/", "/admission", "/acceptance"])
def test_back_shows_the_question_that_the_answer_is_for(operator, path):
    operator.goto(path)
    field = operator.locator("[name=nodes]:visible")
    for nodes in ("n001", "n006"):
        field.fill(nodes)
        with operator.expect_navigation():
            field.evaluate("field => field.form.requestSubmit()")
    operator.go_back()
    operator.wait_for_timeout(300)  # the browser restores a form after the page has loaded
    assert (operator.url.split("nodes=")[1][:4], field.input_value()) == ("n001", "n001")


def test_the_silence_form_offers_the_present_fault_unless_it_was_edited(operator, server):
    operator.goto("/nodes/n006")
    fill(operator, "silence", owner="ana")
    server.post("n006", findings=[finding("pass"), finding("fail", "gpu.ecc", GPU)])
    expect(operator.locator("#act-silence [name=check]")).to_have_value("gpu.ecc")
    expect(operator.locator("#act-silence [name=owner]")).to_have_value("ana")
    expect(operator.locator("#act-silence [name=owner]")).to_be_focused()
