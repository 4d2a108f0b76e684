"""The Acceptance page in Chromium."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import copy
from tests.support.deliveries import bench, csv_rows, fabric
from tests.support.reports import finding
from tests.support.speed_pages import GPUS

pytestmark = pytest.mark.slow


@pytest.fixture
def page(operator, server):
    """The page of a delivery that has passed."""
    bench(server, "n[1-4]")
    fabric(server, "n[1-4]")
    server.analyse()
    operator.goto("/acceptance")
    evaluate(operator, "n[1-4]")
    assert verdict(operator, "healthy").is_visible()
    return operator


def evaluate(page, nodes):
    page.get_by_label("Nodes").fill(nodes)
    with page.expect_navigation():
        page.get_by_role("button", name="Evaluate").click()


def verdict(page, state):
    return page.locator(f"#answer > .card.{state}")


def download(page, value):
    with page.expect_download() as started:
        page.locator(f"button[value={value}]").click()
    return started.value.path().read_bytes()


def test_the_button_evaluates_afresh_and_the_csv_agrees(page, server):
    server.post("n2", findings=[finding("fail", component="ib1")])
    evaluate(page, "n[1-4]")
    assert verdict(page, "blocked").is_visible()
    rows = [row for row in csv_rows(download(page, "csv")) if row["node"] == "n2"]
    assert {row["verdict"] for row in rows} == {"failed"}
    assert [row["part"] for row in rows if row["kind"] == "rail"] == ["ib0", "ib2"]


def test_the_open_page_follows_a_warning_and_its_end(page, server):
    server.post("n3", findings=[finding("warn", "gpu.throttling", GPUS[0], message="97 °C")])
    expect(page.locator("#warning")).to_contain_text("97 °C", timeout=20_000)
    assert copy(verdict(page, "degraded").locator("[data-copy]")) == "n3"
    server.post("n3", findings=[finding("pass", "gpu.throttling", GPUS[0])])
    expect(verdict(page, "healthy")).to_be_visible(timeout=20_000)


def test_a_copied_list_is_accepted_and_gets_a_verdict_of_its_own(page):
    evaluate(page, "n[1-6]")
    incomplete = copy(verdict(page, "degraded").locator("[data-copy]"))
    evaluate(page, f"--nodelist={incomplete}")
    assert {row["node"] for row in csv_rows(download(page, "csv"))} == {"n5", "n6"}


def test_a_simulated_fabric_run_passes_no_real_node(page, server):
    bench(server, "n[5-8]")
    fabric(server, "n[5-8]", simulated=True)
    server.analyse()
    evaluate(page, "n[1-8]")
    assert copy(verdict(page, "degraded").locator("[data-copy]")) == "n[5-8]"
