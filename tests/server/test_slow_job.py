"""A job's diagnosis, from stored reports: by the route, the page and the command."""

import json
import re
import uuid

import pytest
from click.testing import CliRunner

from preflight.model.errors import PreflightError
from preflight.model.units import to_datetime
from preflight_cli.commands.job import job as command
from preflight_server.features import slow_job
from preflight_server.ingest.reports import ingest_report
from tests.support.messages import mentions, numbers
from tests.support.reports import finding, report, report_json
from tests.support.site import write_script

pytestmark = pytest.mark.usefixtures("db")

NODES = ["n001", "n002", "n003"]
PASSING = finding("pass", "gpu.temperature")


def now(server):
    return to_datetime(server.fleet.clock()).isoformat()


def send_job_event(server, event, job="7", nodes=NODES, **fields):
    for name in nodes:
        job_event = {"job": job, "event": event, "time": now(server)} | fields
        server.post(name, findings=[PASSING], jobs=[job_event])


def report_a_minute_later(server, **overrides):
    server.set_date_ahead(60)
    for name in NODES:
        gpus = {"names": ["a", "b"], "busy_pct": [99, 99], "mhz": [1900, 1910]}
        server.post(
            name, **{"findings": [PASSING], "telemetry": {"gpus": gpus}} | overrides.get(name, {})
        )


def page(server, address):
    browser = server.client()
    browser.get("/signin", params={"token": server.token("reader")})
    return browser.get(address).text


def signs(server, **params):
    found = server.get("jobs/7/diagnosis", **params)["suspects"]
    return [(each["node"], sign["kind"], sign["check"]) for each in found for sign in each["signs"]]


@pytest.mark.slow
def test_a_diagnosis_uses_only_the_reports_from_the_jobs_own_run(server, monkeypatch):
    monkeypatch.setattr(slow_job, "MAX_SAMPLES", 5)
    down = {"findings": [PASSING, finding("fail", "rdma.link")]}
    hot = {"findings": [finding("fail", "gpu.temperature")]}
    slow = {"telemetry": {"gpus": {"names": ["a"], "busy_pct": [99], "mhz": [1200]}}}
    report_a_minute_later(server, n003=hot)
    report_a_minute_later(server)
    server.post("n001", findings=[finding("pass", "bench.liveness")])
    send_job_event(server, "start")
    report_a_minute_later(server, n001=down)
    for _ in range(5):
        report_a_minute_later(server, n002=slow)
    server.post("n003", imported=True, **hot)
    during = [("n001", "changed", "rdma.link"), ("n002", "peers", "gpu.clock")]
    assert signs(server) == during

    send_job_event(server, "end")
    report_a_minute_later(server, n003=hot)
    assert signs(server) == [*during, ("n003", "later", "gpu.temperature")]
    assert server.get("jobs/7/diagnosis")["exclude"] == "n[001-002]"

    send_job_event(server, "start", nodes=["n002"], name="<b>again")
    report_a_minute_later(server)
    diagnosis = server.get("jobs/7/diagnosis")
    assert (diagnosis["suspects"], numbers(diagnosis["summary"])) == ([], [1])
    assert signs(server, run=1)[:2] == during
    for address in ("/slow-job", "/slow-job?job=7"):
        assert "&lt;b&gt;again" in page(server, address)


@pytest.mark.slow
def test_bad_input_is_named_and_recent_jobs_are_paged(server, monkeypatch):
    assert mentions(page(server, "/slow-job"), "no job")
    send_job_event(server, "start")
    for address, status, cause in (
        ("8/diagnosis", 404, "nodes"),
        ("8_1/diagnosis", 404, "SLURM_JOB_ID"),
        ("seven/diagnosis", 422, "job"),
        ("7/diagnosis?run=2", 422, "1 run"),
        ("7/diagnosis?nodes=n[1-", 422, "n[001-064]"),
        ("7/diagnosis?nodes=n[1-20000]", 422, "16,384"),
        ("7/diagnosis?start=2999-01-01T00:00:00Z", 422, "start: "),
        ("7/diagnosis?end=2001-01-01T00:00:00Z", 422, "end: "),
    ):
        answer = server.operator.get(f"/api/v1/jobs/{address}")
        assert (answer.status_code, cause in answer.json()["detail"]) == (status, True), address
    assert re.search(r"start: .*\d{4}-\d\d-\d\d", page(server, "/slow-job?job=7&start=noon"))
    ragged = report_json(telemetry={"gpus": {"names": ["a"], "mhz": [1, 2]}})
    assert "names" in server.operator.post("/api/v1/reports", json=ragged).json()["detail"]

    monkeypatch.setattr(slow_job, "JOBS_PER_PAGE", 2)
    for number, event in (("8", "start"), ("9", "start"), ("7", "end")):
        send_job_event(server, event, number, nodes=["n001"])
    first, cursor = slow_job.recent_jobs(server.fleet, None)
    second, cursor = slow_job.recent_jobs(server.fleet, cursor)
    assert [job.id for job in (*first, *second)] == ["7", "9", "8"]
    assert slow_job.recent_jobs(server.fleet, cursor) == ([], None)


def test_congestion_is_compared_with_a_sample_of_other_nodes_over_the_run(server, monkeypatch):
    monkeypatch.setattr(slow_job, "OTHER_NODES", 2)
    rates = {"n001": 100, "n002": 300, "n003": 900_000} | {f"o{i}": i for i in range(1, 5)}

    def report_totals(minutes, extra=0):
        for name, rate in rates.items():
            ports = {"names": ["<b>0"], "tx_pauses": [extra + rate * minutes]}
            server.post(name, findings=[PASSING], telemetry={"ports": ports})

    report_totals(0)
    server.set_date_ahead(60)
    send_job_event(server, "start")
    report_totals(0, extra=10**9)  # the job before this one was congested
    server.set_date_ahead(6000)
    report_totals(100, extra=10**9)
    send_job_event(server, "end")
    server.set_date_ahead(60)
    report_totals(0, extra=10**10)  # and so was the next

    diagnosis = server.get("jobs/7/diagnosis")
    (row,) = diagnosis["congestion"]
    assert (row["job"].pop("worst_node"), row["others"].pop("worst_node")) == ("n003", "o3")
    assert row["job"] == pytest.approx({"median": 300, "worst": 9e5, "node_count": 3}, rel=0.01)
    assert row["others"] == pytest.approx({"median": 2, "worst": 3, "node_count": 2}, rel=0.01)
    assert (row["outliers"], diagnosis["suspects"], diagnosis["stands_out"]) == ("n003", [], False)
    assert server.state("n003") == "healthy"
    shown = page(server, "/slow-job?job=7")
    assert ("&lt;b&gt;0" in shown, "<b>0" in shown) == (True, False)


def test_one_heartbeat_in_ten_minutes_keeps_its_congestion_counters(server):
    server.set_date_ahead(630 - server.fleet.clock() % 600)
    start = now(server)
    first = server.post(findings=[PASSING], boot_id="b1", seq=0, agent={}, inventory={})["id"]
    for minute in range(4, 25, 4):
        server.set_date_ahead(240)
        ports = {"names": ["a"], "lost": [0], "cnps": [500 * minute]}
        beat = {"id": str(uuid.uuid4()), "node": "n001", "time": now(server), "seq": minute}
        beat |= {"same_as": first, "telemetry": {"ports": ports}}
        server.operator.post("/api/v1/heartbeats", json=beat)
    history = server.get("nodes/n001/history", limit=6)["history"]
    stored = [entry["report"]["telemetry"]["ports"] for entry in history]
    assert [ports["cnps"] for ports in stored if ports["cnps"]] == [[10_000], [6000]]
    assert [ports["lost"] for ports in stored] == [[0]] * 6
    (row,) = server.get("jobs/7/diagnosis", nodes="n001", start=start)["congestion"]
    assert (row["job"]["median"], row["others"]) == (pytest.approx(500, rel=0.01), None)


@pytest.mark.parametrize("simulated", [True, False])
def test_slurm_is_not_asked_about_a_simulated_fleets_job(server, tmp_path, monkeypatch, simulated):
    ingest_report(server.fleet, report("n001", simulated=simulated))
    write_script(tmp_path / "scontrol", "echo was asked >&2; exit 1")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("PREFLIGHT_TOKEN", server.token("reader"))
    done = CliRunner().invoke(command, ["4", "--server", server.url])
    assert "`scontrol`" in str(done.exception) or not simulated
    assert ("was asked" in str(done.exception)) == (not simulated)


@pytest.mark.slow
def test_the_command_asks_slurm_about_a_job_that_no_hook_reported(server, tmp_path, monkeypatch):
    report_a_minute_later(server)
    start = int(server.fleet.clock()) + 1
    report_a_minute_later(server, n002={"findings": [PASSING, finding("warn", "gpu.throttling")]})
    scontrol = f"""case $3 in
        5_2) echo JobId=12 ArrayJobId=5; state=RUNNING;;
        6) echo JobId=6 JobName=x; state=PENDING;;
        *) echo Invalid job id >&2; exit 1;; esac
        echo "  JobState=$state Reason=None"; echo "  StartTime={start} EndTime={start + 1} D=N/A"
        echo "  ReqNodeList=n009"; echo "  NodeList=n[001-003]" """
    monkeypatch.setenv("PREFLIGHT_SCONTROL", str(write_script(tmp_path / "scontrol", scontrol)))
    monkeypatch.setenv("PREFLIGHT_SERVER", server.url)
    monkeypatch.setenv("PREFLIGHT_TOKEN", server.token("reader"))

    def ask(*words):
        return CliRunner().invoke(command, words, standalone_mode=False, catch_exceptions=False)

    done = ask("5_2", "--json")
    found = json.loads(done.stdout)
    assert (done.return_value, found["job"]["id"], found["exclude"]) == (1, "12", "n002")
    given = "--start", to_datetime(start).isoformat(), "--nodes"
    assert "--exclude=n002\n" in ask("4", *given, "n[001-003]").stdout
    assert ask("4", *given, "n001").return_value == 0
    for words, cause in (
        (["4"], "Invalid job id.*--nodes.*--start"),
        (["6"], "PENDING"),
        (["4", *given, "typo"], "report.*job 4"),
    ):
        with pytest.raises(PreflightError, match=cause):
            ask(*words)
