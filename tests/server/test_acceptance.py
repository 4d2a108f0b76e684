"""Acceptance: a delivery that passes, and each single reason why one does not."""

import pytest
from click.testing import CliRunner

from preflight.model import hostlist
from preflight.model.errors import PreflightError
from preflight.model.questions.acceptance import Acceptance
from preflight.model.units import GIB
from preflight_cli.commands.report import report as command
from preflight_cli.commands.report import write_atomically
from preflight_dashboard.acceptance_report import COLUMNS, render_csv, render_html
from tests.support.browser import chromium
from tests.support.deliveries import DAY, ON_GPUS, bench, csv_rows, fabric
from tests.support.fabric_runs import run_json
from tests.support.messages import in_order, mentions, numbers
from tests.support.reports import finding
from tests.support.server import Server
from tests.support.speed_pages import GPUS, measured, page_text


def evaluate(server, nodes, **params):
    server.analyse()
    return Acceptance.model_validate(server.get("acceptance", nodes=nodes, **params))


def outcomes(answer):
    return {
        node.name: (
            node.verdict,
            *(f"{remark.kind} {remark.check}: {remark.message}" for remark in node.remarks),
        )
        for node in answer.nodes
    }


def assert_outcome(outcome, verdict, *remarks):
    """Check a verdict and its remarks, each given as `kind check: values in its message`."""
    assert outcome[0] == verdict, outcome
    assert len(outcome[1:]) == len(remarks), outcome
    for actual, remark in zip(outcome[1:], remarks, strict=True):
        subject, _, values = remark.partition(": ")
        assert actual.startswith(f"{subject}: "), outcome
        assert mentions(actual.partition(": ")[2], *values.split()), outcome


@pytest.fixture
def site(tmp_path):
    with Server(tmp_path, anyone_may_read=True) as server:
        bench(server, "n[1-4]")
        fabric(server, "n[1-4]")
        yield server


@pytest.mark.slow
def test_each_single_fault_or_gap_keeps_a_node_from_passing(site):
    bench(site, "n[5-9],low,blind,muted,blocked,warned,nofabric,gloo,madeup")
    bench(site, "low", busbw=303.9)
    bench(site, "quick", level="quick")
    bench(site, "small", size=GIB)
    bench(site, "part", gpus=GPUS[:7], metrics=ON_GPUS[:1])
    bench(site, "unchecked", findings=[])
    for name in ("once", "twice", "twice"):
        bench(site, name, metrics=ON_GPUS[1:])
        bench(site, name, speed=400, metrics=ON_GPUS[:1], gpus=GPUS[:1])
        bench(site, name, metrics=ON_GPUS[:1], gpus=GPUS[1:])
    for name, status in {"blind": "unknown", "muted": "fail", "warned": "warn"}.items():
        site.post(name, findings=[finding(status, "gpu.ecc")])
    silence = {"owner": "me", "until": "2027-02-01T00:00:00Z"}
    site.operator.post("/api/v1/nodes/muted/silence", json=silence).raise_for_status()
    site.operator.post("/api/v1/nodes/blocked/block", json={"reason": "new"}).raise_for_status()
    tested = "low,blind,muted,blocked,warned,quick,small,part,unchecked,once,twice"
    fabric(site, tested)
    fabric(site, "gloo,n5", backend="gloo")
    fabric(site, "madeup,n5", simulated=True)

    answer = evaluate(site, f"n1,{tested},nofabric,gloo,madeup,absent")
    by_node = outcomes(answer)
    assert answer.verdict == "failed"
    assert_outcome(by_node["n1"], "passed")
    assert_outcome(by_node["warned"], "passed", "warning gpu.ecc")
    assert_outcome(by_node["blocked"], "passed", "operator block: blocked")
    assert_outcome(by_node["low"], "failed", "failed allreduce.busbw: 303.9 304 floor")
    assert_outcome(
        by_node["muted"], "failed", "failed gpu.ecc: silenced me", "operator *: silenced"
    )
    assert_outcome(by_node["twice"], "failed", "failed gemm.bf16: gemm.bf16 0000:05:00.0 33%")
    assert_outcome(by_node["once"], "incomplete", "untested gemm.bf16")
    assert_outcome(by_node["blind"], "incomplete", "untested gpu.ecc")
    assert_outcome(by_node["absent"], "incomplete", "untested agent: never")
    assert_outcome(by_node["unchecked"], "incomplete", "untested checks")
    assert_outcome(by_node["nofabric"], "incomplete", "untested bench.fabric: recent")
    assert_outcome(by_node["madeup"], "incomplete", "untested bench.fabric: recent")
    assert_outcome(by_node["gloo"], "incomplete", "untested bench.fabric: gloo")
    assert_outcome(by_node["quick"], "incomplete", "untested benchmarks: sustained")
    assert_outcome(
        by_node["small"],
        "incomplete",
        "untested allreduce.busbw: peers",
        "untested allreduce.busbw: floor all_reduce_perf",
    )
    missed = (f"untested {metric}: recent" for metric in sorted(ON_GPUS[1:]))
    assert_outcome(by_node["part"], "incomplete", "untested gemm.bf16: 7 8", *missed)
    assert "`preflight burn-in 'quick'`" in dict(answer.folded("untested"))["quick"].remedy


@pytest.mark.usefixtures("db")
def test_no_real_node_passes_against_simulated_peers(site):
    bench(site, "madeup[1-4]", size=GIB, simulated=True)
    bench(site, "n1", size=GIB)
    answer = evaluate(site, "n1")
    assert_outcome(outcomes(answer)["n1"], "incomplete", "untested allreduce.busbw: peers")
    assert mentions(render_html(evaluate(site, "n1,madeup1")).decode(), "1 node", "not sign")
    answer = evaluate(site, "n2")
    assert (answer.verdict, answer.basis.simulated) == ("passed", False)


def test_the_latest_result_on_each_rail_counts(site):
    fabric(site, "n[1-4]", slow=["n1:ib1"])
    fabric(site, "n[1-4]", rails="ib0 ib3")
    assert [node.rails_passed for node in evaluate(site, "n[1-2]").nodes] == [
        ["ib0", "ib3"],
        ["ib0", "ib1", "ib2", "ib3"],
    ]


def test_fabric_runs_count_by_when_they_were_measured(site):
    fabric(site, "n[1-4]", absences=[{"node": "n1", "reason": "it hung"}])
    fabric(site, "n[1-4]", days_ago=20)
    assert evaluate(site, "n[1-2]").named("incomplete") == ["n1"]
    bench(site, "n[5-6]")
    fabric(site, "n[5-6]", days_ago=20)
    answer = evaluate(site, "n5")
    assert (answer.verdict, (answer.time - answer.basis.oldest).days) == ("passed", 20)
    assert evaluate(site, "n5", max_age=7 * DAY).verdict == "incomplete"


def test_a_fabric_run_of_one_node_passes_no_rail(site):
    bench(site, "n5")
    fabric(site, "n5")
    (node,) = evaluate(site, "n5").nodes
    assert (node.verdict, node.rails_passed) == ("incomplete", [])


@pytest.mark.parametrize("device", ["ib1", "ib7"])
def test_a_rail_whose_port_is_down_has_not_passed(site, device):
    bench(site, "n[5-8]")
    run = run_json("n[5-8]", time="2030-01-01T00:00:00Z")
    run["rails"][1]["devices"] = {"n5": device}
    site.operator.post("/api/v1/fabric-runs", json=run).raise_for_status()
    assert device in evaluate(site, "n5").nodes[0].rails_passed
    site.post("n5", findings=[finding("fail", component=device)])
    answer = evaluate(site, "n5")
    rails = [row["part"] for row in csv_rows(render_csv(answer)) if row["kind"] == "rail"]
    assert (answer.verdict, rails, answer.nodes[0].rails_passed) == (
        "failed",
        ["ib0", "ib2"],
        rails,
    )


def test_a_dead_port_that_two_checks_see_is_one_remark(site):
    findings = [finding("fail"), finding("fail", "ainic.port", "0000:69:00.0")]
    inventory = {"nics": [{"name": "ionic_3", "pci": "0000:69:00.0"}]}
    site.post("n5", findings=findings, inventory=inventory)
    ((_, remark),) = evaluate(site, "n5").folded("failed")
    assert (remark.check, remark.component) == ("rdma.link", "ionic_3")
    assert mentions(remark.message, "ainic.port")


def test_a_warning_is_no_clean_pass_anywhere(site, tmp_path):
    site.post("n1", findings=[finding("warn", "gpu.throttling", GPUS[3], message="97 °C")])
    answer = evaluate(site, "n[1-4]")
    warned = "passed with warnings"
    assert (answer.verdict, site.get("acceptance", nodes="n[1-4]")["result"]) == ("passed", warned)
    assert [node.result for node in answer.nodes] == [warned, *["passed"] * 3]
    given = ["n[1-4]", "--server", site.url, "-o", str(tmp_path / "lot")]
    printed = CliRunner().invoke(command, given, standalone_mode=False).stdout
    page = page_text(site.client().get("/acceptance?nodes=n[1-4]"))
    for text in (printed, page, (tmp_path / "lot.html").read_text()):
        assert mentions(text, warned, "gpu.throttling", "97 °C")
    rows = csv_rows((tmp_path / "lot.csv").read_bytes())
    assert [row["result"] for row in rows if row["kind"] == "node"] == [warned, *["passed"] * 3]
    assert {row["node"] for row in rows if float(row["warnings"])} == {"n1"}


@pytest.mark.parametrize(("count", "partners"), [(1, 2), (2, 1)])
def test_too_few_nodes_are_told_how_many_partners_make_a_comparison(site, count, partners):
    nodes = f"new[1-{count}]"
    bench(site, nodes, size=GIB)
    remedies = [remark.remedy for _, remark in evaluate(site, nodes).folded("untested")]
    assert any(f"--partners {partners}`" in remedy for remedy in remedies)
    bench(site, f"n[1-{partners}]", size=GIB)
    assert not any("--partners" in r.remedy for _, r in evaluate(site, nodes).folded("untested"))


def test_a_burn_in_settles_a_quick_run_that_is_old_or_has_no_peers(site):
    bench(site, "n1", level="quick", gpus=GPUS[:1])
    assert evaluate(site, "n1").verdict == "incomplete"
    bench(site, "n1")
    assert evaluate(site, "n1").verdict == "passed"
    bench(site, "n[1-4]", level="quick")
    site.set_date_ahead(31 * DAY)
    bench(site, "n[1-4]")
    fabric(site, "n[1-4]")
    assert evaluate(site, "n[1-4]").verdict == "passed"


def test_drift_is_worded_as_on_its_own_page(site):
    for name, bios in (("n1", "1.0"), ("n2", "2.0")):
        site.post(name, inventory={"software": {"bios": bios}})
    answer = evaluate(site, "n[1-2]")
    assert [drift.is_tie for drift in answer.drift] == [True, True]
    for drift in answer.drift:
        for file in (render_html(answer), render_csv(answer)):
            assert drift.others_have in file.decode()


@pytest.mark.slow
def test_a_batch_that_is_slow_together_fails(site):
    bench(site, "new[1-9]", speed=540, busbw=303)
    fabric(site, "new[1-9]")
    answer = evaluate(site, "new[1-9]")
    failed = {(names, *numbers(remark.message)) for names, remark in answer.folded("failed")}
    assert failed == {("new[1-9]", 10, 4, 540, 600), ("new[1-9]", 303, 304)}
    assert evaluate(site, "n[1-4]").verdict == "passed"


@pytest.mark.parametrize("runs", [1, 2])
def test_a_loss_that_admission_excuses_does_not_pass_but_a_few_slow_samples_do(site, runs):
    inventory = {
        "gpus": [{"pci": gpu, "model": "MI300X"} for gpu in GPUS],
        "software": {"bios": "2"},
    }
    for _ in range(runs):
        bench(site, "new[1-3]", speed=500, inventory=inventory)
    bench(site, "n[5-8]")
    hiccup = {"samples": [600, 600, 500, 500, 500], "params": {"level": "sustained"}}
    site.post("n1", measurements=[measured("hbm.copy", 0, component=GPUS[0]) | hiccup])
    fabric(site, "new[1-3]")
    by_node = outcomes(evaluate(site, "n1,new1"))
    assert_outcome(by_node["n1"], "passed", "warning hbm.copy: 500 600 samples")
    assert by_node["new1"][0] == "incomplete"
    assert any(mentions(line, "untested", 500, 600, "admission") for line in by_node["new1"])


def test_evidence_ages_while_the_server_is_down_and_nodes_fall_silent(site):
    assert evaluate(site, "n[1-4]").verdict == "passed"
    site.set_date_ahead(31 * DAY)
    outcome = outcomes(evaluate(site, "n1"))["n1"]
    assert outcome[0] == "incomplete"
    assert any(mentions(line, "untested gemm.bf16:", "30 d") for line in outcome)
    assert any(line.startswith("untested bench.fabric:") for line in outcome)
    assert evaluate(site, "n1", max_age=40 * DAY).verdict == "passed"
    site.run_for(int(site.fleet.settings.silent_after) + 60)
    outcome = outcomes(evaluate(site, "n1", max_age=40 * DAY))["n1"]
    assert_outcome(outcome, "incomplete", "untested agent: not reporting")


def test_the_files_escape_text(site):
    text = '=1+1;"é"<script>'
    bench(site, "n5", findings=[finding("fail", message=text, component=" @a")], simulated=True)
    client = site.client()

    def get(**params):
        return client.get("/acceptance", params={"nodes": "n[2-5]"} | params)

    assert in_order(page_text(get()), "failed", "simulated", "4 nodes", "1 failed")
    page, table = get(download="html"), get(download="csv").content
    assert "acceptance-simulated-" in page.headers["content-disposition"]
    assert "<script" not in page.text
    assert text in page_text(page)
    assert "not sign" in page.text
    assert table.startswith("\ufeff".encode())
    rows = csv_rows(table)
    assert {tuple(row) for row in rows} == {COLUMNS}
    (failed,) = [row for row in rows if (row["kind"], row["result"]) == ("remark", "failed")]
    assert (failed["detail"], failed["part"], failed["simulated"]) == (f"'{text}", "' @a", "true")
    assert sum(row["kind"] == "benchmark" for row in rows) == 4 * 33
    assert sum(bool(row["serial"]) for row in rows) == 4 * 8
    for refusal in (get(nodes="n[1-2049]"), client.get("/api/v1/acceptance?nodes=n[1-2049]")):
        assert refusal.status_code == 422
        assert mentions(refusal.text, "2,048")


def test_the_command_exits_by_the_verdict_and_replaces_nothing_unasked(site, tmp_path):
    def run(*arguments):
        given = [*arguments, "--server", site.url, "-o", str(tmp_path / "lot.html")]
        return CliRunner().invoke(command, given, standalone_mode=False)

    site.analyse()
    assert run("n[1-4]").return_value == 0
    passed = (tmp_path / "lot.html").read_bytes()
    assert mentions(str(run("n[1-5]").exception), "lot.html", "--force")
    with pytest.raises(PreflightError, match="--force"):  # as if it had appeared meanwhile
        write_atomically(tmp_path / "lot.html", b"", may_replace=False)
    assert (tmp_path / "lot.html").read_bytes() == passed
    forced = run("n[1-5]", "--force", "--json")
    assert forced.return_value == 1
    assert mentions(forced.stderr, "replaced", "lot.html")
    assert Acceptance.model_validate_json(forced.stdout).named("incomplete") == ["n5"]
    assert in_order((tmp_path / "lot.csv").read_text(), "n5", "agent")
    assert not list(tmp_path.glob(".preflight-*"))


@pytest.mark.slow
def test_the_report_opens_offline_and_loads_nothing(site, tmp_path):
    site.analyse()
    path, asked = tmp_path / "report.html", []
    path.write_bytes(site.client().get("/acceptance?nodes=n[1-4]&download=html").content)
    with chromium() as browser, browser.new_context(offline=True) as context:
        page = context.new_page()
        page.on("request", lambda request: asked.append(request.url))
        page.on("console", lambda message: asked.append(message.text))
        page.goto(path.as_uri())
        assert page.locator(".verdict strong").inner_text() == "PASSED"
        assert page.locator("script").count() == 0
    assert asked == [path.as_uri()]


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.slow
def test_a_rack_that_was_accepted_and_released_is_the_standard_for_the_next(site, force):
    bench(site, "n[1-4]")
    for name in hostlist.expand("n[1-4]"):
        site.operator.post(f"/api/v1/nodes/{name}/release", json={"force": force})
    for _ in range(2):
        bench(site, "n[5-8]", speed=480)
    fabric(site, "n[5-8]")
    verdicts = [node.verdict for node in evaluate(site, "n[1-8]").nodes]
    assert verdicts == ["passed"] * 4 + ["failed"] * 4


@pytest.mark.parametrize("speed", [540, 500])
@pytest.mark.slow
def test_a_slow_half_of_a_delivery_fails_once_a_second_run_confirms_it(site, speed):
    fabric(site, "n[5-8]")
    for verdict in ("incomplete", "failed"):
        bench(site, "n[5-8]", speed=speed)
        verdicts = [node.verdict for node in evaluate(site, "n[1-8]").nodes]
        assert verdicts == ["passed"] * 4 + [verdict] * 4
    assert site.state("n5") == "degraded"


def test_a_time_of_zero_is_written_as_it_is(site):
    for number in range(1, 5):
        latency = measured("step.time", 0 if number == 1 else 100, unit="ms", better="lower")
        site.post(f"n{number}", measurements=[latency])
    answer = evaluate(site, "n[1-4]")
    rows = [row for row in csv_rows(render_csv(answer)) if row["subject"] == "step.time"]
    assert min(float(row["value"]) for row in rows if row["kind"] == "benchmark") == 0
    assert b"step.time" in render_html(answer)
