"""The list of drains as a work list, and what the API, commands, pages and metrics show of it."""

import json
import re

import pytest

from preflight.model.repairs import RepairAttempt
from preflight.policy.drain_state import Drain
from preflight_cli import main
from preflight_dashboard.pages import drains as drains_page
from preflight_server.draining.overview import load_drain_page
from preflight_server.features import drains
from preflight_server.store import node_status
from tests.server.test_metrics import scrape, values
from tests.support.draining import LOAD_TEST
from tests.support.messages import mentions
from tests.support.reports import finding

GPU = "0000:05:00.0"


def fail(server, name, action="inspect"):
    """Report a dead port a minute after the last report, as two checks see it."""
    server.set_date_ahead(60)
    nic = {"name": "ionic_3", "pci": "0000:69:00.0", "slot": "slot 4", "board_serial": f"S-{name}"}
    found = [
        finding("fail", action=action),
        finding("fail", "ainic.port", nic["pci"], action=action),
    ]
    server.post(name, findings=found, inventory={"nics": [nic]})


def set_repairs(server, name, *attempts, since=0):
    """Record a drain, with attempts given as an action and a status."""
    repairs = tuple(
        RepairAttempt(id="a", action=action, status=status, message="<b>BMC</b>", started_at=1)
        for action, status in attempts
    )
    drain = Drain(kind="fault", check="rdma.link", reason="pf:rdma.link", since=since)
    with server.database.write() as connection:
        record = node_status.load(connection, [name])[name]
        state = record.drain_state.with_changes(drain=drain, repairs=repairs)
        node_status.save(connection, name, record.with_changes(drain_state=state))


@pytest.fixture
def command(server, capsys, monkeypatch):
    monkeypatch.setenv("PREFLIGHT_SERVER", server.url)
    monkeypatch.setenv("PREFLIGHT_TOKEN", server.token("reader"))

    def run(*words):
        main.run(words)
        return capsys.readouterr().out

    return run


def page(server, path):
    browser = server.client()
    browser.post("/signin", data={"token": server.token("reader")})
    return browser.get(path).raise_for_status().text


@pytest.mark.usefixtures("db")
def test_nodes_are_listed_by_action_and_oldest_first_across_pages(server, command, monkeypatch):
    for name, action in (("n4", "inspect"), ("n3", "reboot"), ("n2", "inspect"), ("n1", "reboot")):
        fail(server, name, action)
    fail(server, "n4")  # a fault is as old as its first report
    monkeypatch.setattr(drains, "load_drain_page", lambda f, after, _: load_drain_page(f, after, 1))
    listed = json.loads(command("drains", "--json"))["drains"]
    monkeypatch.setattr(drains, "load_drain_page", load_drain_page)
    assert [drain["node"] for drain in listed] == ["n3", "n1", "n4", "n2"]
    assert all(drain["status"] == "undrained" and drain["first_seen"] for drain in listed)
    assert [part["serial"] for part in listed[0]["parts"]] == ["S-n3"]

    monkeypatch.setattr(drains_page, "ROWS", 3)
    first = page(server, "/drains")
    second = page(server, "/drains" + re.search(r'href="(\?cursor=\d+)"', first)[1])
    assert re.findall(r'nodes/(n\d)"', first + second) == ["n3", "n1", "n4", "n2"]
    assert re.findall(r'data-action="(\w+)"', first) == ["reboot", "inspect"]


@pytest.mark.usefixtures("db")
def test_the_part_the_action_and_what_was_tried_are_shown_as_text(server, command):
    fail(server, "n1", "power-cycle")
    set_repairs(server, "n1", ("reboot", "timed-out"))
    facts = "power-cycle", "slot 4", "S-n1", "timed-out"
    for words in (["drains"], ["node", "n1"]):
        assert mentions(command(*words), *facts, "<b>BMC</b>")
    for path in ("/drains", "/nodes/n1"):
        assert mentions(page(server, path), *facts, "&lt;b&gt;BMC")
    assert mentions(command("status"), "power-cycle")


def test_many_nodes_with_one_entry_fold_and_a_few_keep_their_serials(server, command):
    for number in range(1, 4):
        fail(server, f"n{number}")
    assert re.findall(r"S-n\d", command("drains")) == ["S-n1", "S-n2", "S-n3"]
    fail(server, "n4")
    folded = command("drains")
    assert (mentions(folded, "n[1-4]", "slot 4"), "S-n" in folded) == (True, False)


def test_the_fleet_page_lists_a_part_once_and_finds_it_by_any_check(server):
    fail(server, "n1")
    for query, listed in (("", "rdma.link"), ("?check=ainic", "ainic.port")):
        assert re.findall(r'class="cause".*?>(.*?)<', page(server, f"/{query}")) == [listed]


def test_metrics_count_actions_and_repairs(server):
    server.post("healthy", findings=[finding("pass")])
    attempts = {
        "testing": [("reboot", "timed-out"), ("reboot", "testing")],
        "ticket": [("inspect", "started")],
        "lost": [("reboot", "timed-out"), ("inspect", "done")],
        "earlier": [("reboot", "aborted")],
    }
    for name, tried in attempts.items():
        fail(server, name, tried[-1][0])
        set_repairs(server, name, *tried, since=2 * (name == "earlier"))
    found = scrape(server)
    needed = {action: count for action, count in values(found, "node_actions").items() if count}
    assert needed == {"reboot": 2, "inspect": 2, "none": 1}
    assert values(found, "nodes_in_repair") == {"": 1}
    assert values(found, "unfinished_repairs") == {"timed-out": 1, "aborted": 0}


def test_a_cleared_fault_that_is_still_reported_is_listed_as_a_pass(server):
    found = [finding("fail", "gpu.ecc", GPU, event="1"), finding("pass", "gpu.ecc", "0000:06:00.0")]
    for fields in ({"findings": found}, LOAD_TEST, {"findings": found}):
        server.post(**fields)
    listed = [f["status"] for f in server.get("nodes/n001")["findings"] if f["check"] == "gpu.ecc"]
    assert (server.state(), listed) == ("healthy", ["pass", "pass"])


def test_check_names_the_part_and_the_action(node, command):
    node.set_port("ionic_3", up=False)
    printed = command("check", "--root", str(node.root), "--only", "rdma")
    assert mentions(printed, "NIC ionic_3", "0000:69:00.0", "[inspect]")
