"""The demo, in a real browser, as an operator uses it."""

import re
import tarfile
from functools import partial

import pytest
from playwright.sync_api import expect

from preflight.simulate import mishaps
from preflight_cli.demo import scenario
from preflight_cli.demo.scenario import PLANTED
from preflight_dashboard.app import SECTIONS
from tests.support.browser import watched_page
from tests.support.reports import finding
from tests.support.server import Server

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"


@pytest.fixture
def page(browser, demo):
    with watched_page(browser, demo.address) as opened:
        opened.goto(f"/signin?token={demo.token}")
        yield opened


def map_link(page, node):
    return page.locator("#map").get_by_role("link", name=node)


def test_each_planted_fault_is_one_click_from_the_fleet(page):
    for fault in (fault for fault in PLANTED if fault.state != "healthy"):
        page.goto("/")
        expect(map_link(page, fault.node)).to_have_accessible_name(f"{fault.node}, {fault.state}")
        page.locator("#problems").get_by_role("link", name=fault.node).first.click()
        expect(page.locator("h1")).to_have_text(f"{fault.node} {fault.state}")
        problems = page.locator("#problems h2").filter(has_text=fault.component or "The node")
        problem = problems.locator("..").filter(has_text=fault.check or "agent.silent")
        expect(problem.locator(".remedy")).to_contain_text(re.compile(r"(\w+\W+){5}"))
        if fault.component:
            expect(page.locator(f"#drawing a[data-part='{fault.component}']").first).to_be_visible()


def test_faults_that_block_nothing_are_found_too(page):
    page.get_by_role("link", name="Drift").click()
    expect(page.get_by_role("row", name="nic_firmware")).to_contain_text("n[057-058]")
    page.goto("/")
    map_link(page, "n033").click()
    expect(page.locator("#timeline")).to_contain_text("ionic_1")


def test_the_demo_shows_a_repair_an_upgrade_evidence_and_coverage(page):
    expect(page.locator("#coverage")).to_contain_text(scenario.OVERDUE)
    page.get_by_role("link", name="Drift").click()
    expect(page.get_by_role("row", name="rocm")).to_contain_text("n[062-064]")
    page.get_by_role("link", name="Drains").click()
    row = page.get_by_role("row", name=scenario.IN_REPAIR)
    expect(row.locator(".repairs")).to_contain_text(re.compile("reboot.*testing", re.S))
    row.get_by_role("link", name="Evidence").click()
    with page.expect_download() as download:
        page.locator("#evidence a").click()
    with tarfile.open(download.value.path()) as archive:
        assert "history.txt" in archive.getnames()


@pytest.mark.parametrize(
    ("node", "action"), [(scenario.IN_REPAIR, "retest"), (scenario.SLOWED, "rebaseline")]
)
def test_the_demos_repair_and_its_slowed_gpu_can_be_seen_through(page, demo, node, action):
    page.goto(f"/nodes/{node}")
    page.locator(f"#act-{action} summary").click()
    page.locator(f"#act-{action} button").click()
    expect(page.locator("h1")).to_have_text(f"{node} healthy")


def test_a_dead_port_is_one_problem_with_one_name(page):
    expect(page.get_by_role("row", name="n007").locator(".cause")).to_have_text("rdma.link")
    page.goto("/drains")
    expect(page.get_by_role("row", name="n019")).to_contain_text("rdma.link ionic_3")
    page.goto("/nodes/n019")
    expect(page.locator(".problem")).to_have_count(1)
    page.locator("#act-silence summary").click()
    page.locator("#act-silence [name=owner]").fill("ana")
    page.locator("#act-silence button").click()
    expect(page.locator("h1")).to_have_text("n019 degraded")


def test_an_operator_blocks_and_releases_a_node(page):
    map_link(page, "n002").click()
    for action, state in (("block", "blocked"), ("release", "healthy")):
        form = page.locator(f"#act-{action}")
        form.locator("summary").click()
        form.get_by_label("Reason").fill(f"to {action} {MARKUP}")
        form.get_by_role("button").click()
        expect(page.locator("h1")).to_have_text(f"n002 {state}")
    page.goto("/audit?node=n002")
    expect(page.locator("#audit")).to_contain_text(f"released: to release {MARKUP}")


def test_a_new_fault_appears_while_the_operator_types(page, demo):
    page.evaluate("window.isSameLoad = true")
    page.get_by_label("Nodes").fill("n[0")
    demo.plant("n003", partial(mishaps.narrow_pcie_link, slot=1))
    expect(map_link(page, "n003")).to_have_accessible_name("n003, blocked")
    expect(page.get_by_role("row", name="pcie.width")).to_contain_text("n003")
    expect(page.get_by_label("Nodes")).to_have_value("n[0")
    expect(page.get_by_label("Nodes")).to_be_focused()
    assert page.evaluate("window.isSameLoad")


def test_a_lost_connection_is_shown_until_it_is_back(page):
    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("connection", ignore_case=True)
    expect(page.locator("main")).to_have_css("filter", "grayscale(1)")
    page.context.set_offline(False)
    expect(page.get_by_role("alert")).to_be_hidden()
    page.errors[:] = [error for error in page.errors if "ERR_INTERNET_DISCONNECTED" not in error]


def test_the_exclude_list_is_reached_and_copied_by_keyboard(page):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto("/admission")
    for key in ("Tab", "Enter", "Tab"):  # by the link that skips to the content
        page.keyboard.press(key)
    page.keyboard.type("n[005-013]")
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    page.get_by_role("button", name="Copy").first.press("Enter")
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == "--exclude=n[007,012]"


def test_every_page_fits_a_phone_and_is_labelled_simulated(browser, demo):
    phone = {"viewport": {"width": 360, "height": 700}, "color_scheme": "dark"}
    with watched_page(browser, demo.address, **phone) as page:
        paths = [f"/{path}" for section in SECTIONS for path in section.pages]
        charts = 0
        for path in (*paths, "/nodes/n012"):
            page.goto(path)
            expect(page.locator("#notices")).to_contain_text("simulated", ignore_case=True)
            for chart in page.locator("[data-figure]").all():
                expect(chart.locator("svg").first).to_be_attached()
                charts += 1
            assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
        assert charts


def test_a_nodes_markup_shows_as_text(browser, tmp_path):
    with Server(tmp_path) as server, watched_page(browser, server.url) as page:
        page.goto("/signin?next=audit")
        page.get_by_label("Token").fill(server.token("reader"))
        page.keyboard.press("Enter")
        expect(page).to_have_url(re.compile(r"//[^/]+/audit$"))
        server.post(
            findings=[finding("fail", component=MARKUP, message=MARKUP, remedy=MARKUP)],
            measurements=[{"metric": MARKUP, "unit": MARKUP, "samples": [1.0]}],
        )
        expect(page.locator("main")).to_contain_text(MARKUP)  # as it arrives, with no reload
        for path in ("/", "/nodes/n001", "/stragglers", "/admission?nodes=n001", "/drains"):
            page.goto(path)
            expect(page.locator("main")).to_contain_text(MARKUP)
            for chart in page.locator("[data-figure]").all():
                expect(chart.locator("svg").first).to_be_attached()
            assert page.locator("main img, main b, main tspan[style*=bold]").count() == 0, path
