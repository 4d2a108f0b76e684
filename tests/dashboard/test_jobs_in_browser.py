"""Admission, Pick, Forecast, Projection and Slow job in Chromium, beside their commands."""

import json

import pytest
from playwright.sync_api import expect

from preflight.model.units import to_datetime
from tests.support.browser import copy
from tests.support.messages import in_order, mentions
from tests.support.model_configs import CONFIGS
from tests.support.processes import preflight
from tests.support.reports import busbw, finding

pytestmark = pytest.mark.slow

MODEL = json.dumps(CONFIGS["Llama 3.1 70B"])
THROTTLING = finding("warn", "gpu.throttling", "0000:03:00.0", message="PROCHOT")


def add_nodes(server, names, model="MI300X", gbs=318):
    inventory = {"gpus": [{"pci": f"0000:0{slot}:00.0", "model": model} for slot in range(8)]}
    for name in names.split():
        server.post(name, findings=[finding("pass")], inventory=inventory)
        server.post(name, measurements=[busbw(gbs)], inventory=inventory)


def command(server, *arguments):
    done = preflight(
        *arguments, "--server", server.url, env={"PREFLIGHT_TOKEN": server.token("reader")}
    )
    return done.stdout + done.stderr


def ask(page, path, button, **fields):
    """Open a page if `path` is given, fill in these fields, and wait for the answer."""
    if path:
        page.goto(path)
    for name, text in fields.items():
        page.locator(f"[name={name}]").fill(text)
    with page.expect_navigation():
        page.get_by_role("button", name=button, exact=True).click()
    return page.locator("#answer")


def forget_errors(page, status):
    page.errors[:] = [error for error in page.errors if str(status) not in error]


def test_the_figures_under_a_mended_list_cover_all_of_it(operator, server):
    add_nodes(server, "n02 n03 n04 n05")
    add_nodes(server, "n01", gbs=309)
    server.post("n02", findings=[THROTTLING])
    server.post("n03", findings=[finding("fail")])
    card = ask(operator, "/admission", "Check", nodes="n[01-04]").locator("#replacements")
    assert copy(card.get_by_role("button")) == "--nodelist=n[01-02,04-05]"
    printed = command(server, "admit", "n[01-04]")
    for text in (card.inner_text(), printed[printed.index("n05") :]):
        assert in_order(text, "n01", "2.8%")
        assert in_order(text, "gpu.throttling", "n02")
        assert "--nodelist=n[01-02,04-05]" in text


def test_each_reason_has_its_own_nodes_so_a_typo_is_no_outage(operator, server):
    add_nodes(server, "n061")
    server.run_for(600)
    add_nodes(server, "n001 n002")
    server.post("n001", findings=[finding("fail", message="port 1 is DOWN")])
    server.post("n002", findings=[finding("fail", message="port 2 is DOWN")])
    typed = "N001,n002.example,n[061,065-070]"
    answer = ask(operator, "/admission", "Check", nodes=typed)
    rows = [row.split("\t") for row in answer.locator("#reasons tbody tr").all_inner_texts()]
    shown = {nodes.strip(): why.strip() for _, nodes, why in rows}
    assert shown.keys() == {"n001", "n002", "n061", "n[065-070]"}
    assert len(set(shown.values())) == 4
    printed = command(server, "admit", typed).splitlines()
    assert printed[0] == answer.locator("#decision h2").inner_text()
    for nodes, why in shown.items():
        assert any(nodes in line and why in line for line in printed), nodes


def test_an_open_forecast_and_projection_name_a_node_that_becomes_degraded(
    operator, server, tmp_path
):
    add_nodes(server, "n01 n02")
    job = {"model": MODEL, "nodes": "n[01-02]", "seq": "8192", "global_batch": "16"}
    for node, path, button, fields in (
        ("n01", "/forecast", "Forecast", {"nodes": "n[01-02]"}),
        ("n02", "/projection", "Project", job | {"network_gbps": "400"}),
    ):
        answer = ask(operator, path, button, **fields)
        expect(answer.get_by_role("heading").first).to_be_visible()
        server.post(node, findings=[THROTTLING | {"message": f"PROCHOT on {node}"}])
        expect(answer.locator("#health")).to_contain_text(f"PROCHOT on {node}")

    (tmp_path / "config.json").write_text(MODEL)
    flags = "--nodes", "n[01-02]", "--seq", 8192, "--global-batch", 16, "--network-gbps", 400
    notes = answer.locator("#health p").all_inner_texts()
    assert len(notes) == 2
    for arguments in (("forecast", "n[01-02]"), ("project", tmp_path, *flags)):
        assert command(server, *arguments).splitlines()[:2] == notes


def test_pick_keeps_gpu_models_apart_and_its_list_is_accepted_by_every_form(operator, server):
    add_nodes(server, "n01 n02")
    add_nodes(server, "h01 h02", model="H100 SXM", gbs=470)
    error = ask(operator, "/pick", "Pick", count="2", gpu="B200").get_by_role("alert").inner_text()
    assert mentions(error, "H100-SXM", "MI300X")
    assert error in command(server, "pick", 2, "--gpu", "B200")
    forget_errors(operator, 422)

    answer = ask(operator, None, "Pick", gpu="mi300x")
    copied = copy(answer.get_by_role("button"))
    assert copied == "--nodelist=n[01-02]"
    printed = command(server, "pick", 2, "--gpu", "mi300x")
    assert printed.startswith(f"n[01-02]\n{answer.locator('h2').inner_text()}")

    job = {"model": MODEL, "seq": "8192", "global_batch": "16", "network_gbps": "400"}
    for path, button, fields, expected in (
        ("/admission", "Check", {}, copied),
        ("/pick", "Pick", {"count": "2"}, copied),
        ("/forecast", "Forecast", {}, "2 nodes"),
        ("/projection", "Project", job, "16 x MI300X"),
    ):
        expect(ask(operator, path, button, nodes=copied, **fields)).to_contain_text(expected)


def test_an_error_that_no_longer_holds_gives_way_to_the_answer(operator, server):
    answer = ask(operator, "/pick", "Pick", count="1", gpu="MI300X")
    expect(answer.get_by_role("alert")).to_be_visible()
    add_nodes(server, "n01")
    expect(answer).to_contain_text("--nodelist=n01")
    expect(operator.get_by_role("alert")).to_have_count(0)
    forget_errors(operator, 422)


def test_changing_only_the_id_judges_that_jobs_own_nodes(operator, server):
    def minutes_later(minutes):
        server.set_date_ahead(60 * minutes)
        return f"{to_datetime(server.fleet.clock()):%Y-%m-%dT%H:%M}"

    start = minutes_later(0)
    event = {"job": "7", "event": "start", "time": f"{minutes_later(1)}Z"}
    for name in ("n01", "n02", "n03", "n04"):
        server.post(name, findings=[finding("pass")], jobs=[event] * (name > "n02"))
    before_the_faults = minutes_later(2)
    minutes_later(2)
    for name in ("n01", "n03"):
        server.post(name, findings=[finding("fail")])

    def excluded(**fields):
        answer = ask(operator, None, "Diagnose", **fields)
        return answer.locator(".copyable code").all_inner_texts()

    operator.goto("/slow-job")
    operator.locator("main summary").click()
    assert excluded(job="99", nodes="--nodelist=n[01-02]", start=start) == ["--exclude=n01"]
    assert excluded(end=before_the_faults) == []
    assert excluded(job="7") == ["--exclude=n03"]
    expect(operator.locator("[name=nodes]")).to_have_value("")

    operator.go_back()
    assert excluded(job="98", end="") == ["--exclude=n01"]  # more than the id has changed
    operator.goto(f"/slow-job?job=7&nodes=n04&start={start}:30Z")
    expect(operator.locator("[name=start]")).to_have_value(f"{start}:30")
    expect(operator.locator(".basis")).to_contain_text("n03")  # which the job also had
