"""Tests `preflight import` and `preflight stragglers` on files."""

import json
import os
import shutil
from pathlib import Path

import pytest

from preflight.importers.files import LARGEST_FILE_BYTES
from preflight.model.units import GIB
from tests.support.logs import collective_log, perftest_log
from tests.support.messages import in_order, mentions
from tests.support.processes import preflight
from tests.support.reports import report_json


@pytest.fixture
def logs(tmp_path):
    """Twelve healthy nodes."""
    folder = tmp_path / "logs"
    folder.mkdir()
    for number in range(12):
        (folder / f"job-{number}.out").write_text(collective_log(f"n{number:03}", 320 + number / 9))
    return folder


def run_json(*arguments, **options):
    done = preflight(*arguments, "--json", **options)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def slow_nodes(found):
    return [straggler["node"] for straggler in found["stragglers"]]


def server_env(server):
    return {"PREFLIGHT_SERVER": server.url, "PREFLIGHT_TOKEN": server.token("operator")}


@pytest.mark.slow
def test_the_slow_node_is_named_from_its_rank_lines(logs):
    (logs / "job-7.out").write_text(collective_log("n007", 280))
    code, found = run_json("stragglers", logs)
    assert (code, slow_nodes(found)) == (1, ["n007"])
    assert found["stragglers"][0]["loss_pct"] == pytest.approx(12.7, abs=0.2)
    assert in_order(preflight("stragglers", logs).stdout, "1 straggler", "n007")
    code, found = run_json("stragglers", logs, env={"PREFLIGHT_MIN_LOSS_PCT": 20})
    assert (code, slow_nodes(found)) == (0, [])


@pytest.mark.slow
def test_only_matching_runs_are_compared_and_every_other_file_is_listed(logs):
    different = {
        "ranks": collective_log("a1", 100, ranks=4),
        "size": collective_log("a2", 100, sizes=[2**20]),
        "gpu": collective_log("a3", 100, gpu="AMD Instinct MI210"),
        "collective": collective_log("a4", 100, program="all_gather_perf"),
    }
    invalid = {
        "pair": collective_log(busbw=40, hosts=["n001", "n002"]),
        "wrong": collective_log("b1", 100, wrong=1),
        "cut": collective_log("b2", 100).partition("# Out of")[0],
        "far": perftest_log(far_end=2),
        "empty": "",
        "notes": "Ran on Monday.",
        "huge": "",
    }
    for name, text in (different | invalid).items():
        (logs / name).write_text(text)
    os.truncate(logs / "huge", LARGEST_FILE_BYTES + 1)
    os.mkfifo(logs / "pipe")
    code, found = run_json("stragglers", logs)
    assert (code, slow_nodes(found)) == (1, [])  # for the wrong values
    assert sorted(item["nodes"] for item in found["comparisons"]) == [1, 1, 1, 1, 12]
    assert {Path(item["file"]).name for item in found["not_judged"]} == {*invalid, "pipe"}
    text = preflight("stragglers", logs).stdout
    assert mentions(text, "few peers", "attributed", "wrong values", "64 MiB")
    assert in_order(text, "1 run", "failed", "b1")


@pytest.mark.slow
def test_a_copy_of_a_log_confirms_nothing_but_a_second_run_does(logs):
    (logs / "job-7.out").write_text(collective_log("n007", 280))
    shutil.copy(logs / "job-7.out", logs / "copy")
    assert not run_json("stragglers", logs)[1]["stragglers"][0]["confirmed"]
    (logs / "again").write_text(collective_log("n007", 281))
    assert run_json("stragglers", logs)[1]["stragglers"][0]["confirmed"]


@pytest.mark.slow
def test_one_log_is_enough_to_miss_the_published_floor(tmp_path):
    (tmp_path / "log").write_text(collective_log(busbw=250, sizes=[8 * GIB]))
    (straggler,) = run_json("stragglers", tmp_path / "log")[1]["stragglers"]
    assert (straggler["reference"], straggler["expected"]) == ("floor", 304)


@pytest.mark.slow
def test_reports_are_read_alone_or_one_to_a_line(tmp_path):
    def report(number):
        step = {"metric": "step", "unit": "ms", "samples": [30.0 if number == 3 else 20.0]}
        return report_json(f"n{number:03}", measurements=[step], simulated=True)

    (tmp_path / "a.json").write_text(json.dumps(report(3), indent=2))
    (tmp_path / "b.jsonl").write_text("\n".join(json.dumps(report(n)) for n in range(4, 15)))
    found = run_json("stragglers", tmp_path)[1]
    assert (slow_nodes(found), found["simulated"]) == (["n003"], True)
    assert found["stragglers"][0]["simulated"]  # so it was compared with no real node


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (None, "no such file"),
        ("hello", "rccl-tests"),
        ('{"schema": 1, "node": "n1"}', ": id: "),
        (collective_log(hosts=["n1", "n2"]), "pair"),
    ],
    ids=["missing", "other text", "bad report", "two nodes"],
)
@pytest.mark.slow
def test_having_nothing_to_compare_is_an_error(tmp_path, text, said):
    if text:
        (tmp_path / "file").write_text(text)
    done = preflight("stragglers", tmp_path / "file")
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert said in done.stderr


@pytest.mark.slow
def test_import_gives_each_runs_status_and_peak(tmp_path):
    (tmp_path / "log").write_text(collective_log() + collective_log(wrong=1) + perftest_log())
    code, imported = run_json("import", tmp_path / "log")
    peaks = [(run["status"], run["peak_gbs"]) for run in imported["runs"]]
    assert (code, peaks) == (1, [("ok", 320), ("failed", 320), ("ok", 49)])


@pytest.mark.slow
def test_a_log_pasted_from_a_web_page_reads_the_same(tmp_path):
    (tmp_path / "log").write_text(perftest_log().replace(" ", "\N{NO-BREAK SPACE}"), "utf-8")
    (run,) = run_json("import", tmp_path / "log")[1]["runs"]
    assert (run["metrics"], run["peak_gbs"]) == (["rdma.write_bw"], 49)


@pytest.mark.slow
def test_sent_logs_are_stored_once_and_change_no_state(server, tmp_path):
    server.post("n001", findings=[{"check": "host.memory", "status": "pass"}])
    (tmp_path / "a").write_text(collective_log(busbw=9) + collective_log(wrong=1))
    shutil.copyfile(tmp_path / "a", tmp_path / "b")
    for name in "ab":
        runs = run_json("import", "--send", tmp_path / name, env=server_env(server))[1]["runs"]
        assert [run["sent"] for run in runs] == [True, True]
    history = server.get("nodes/n001/history")["history"]
    assert [entry["report"]["imported"] for entry in history] == [True, True, False]
    findings = [found for entry in history[:2] for found in entry["report"]["findings"]]
    assert [found["action"] for found in findings] == ["inspect"]
    assert server.state() == "healthy"


@pytest.mark.slow
def test_a_name_guessed_from_a_file_is_never_sent(server, tmp_path):
    (tmp_path / "n5.log").write_text(perftest_log())
    done = preflight("import", "--send", tmp_path / "n5.log", env=server_env(server))
    assert done.returncode == 2
    assert "--node" in done.stderr
    run_json("import", "--send", "--node", "n005", tmp_path / "n5.log", env=server_env(server))
    assert len(server.get("nodes/n005/history")["history"]) == 1


@pytest.mark.slow
def test_without_files_the_server_is_asked(server, logs):
    for number in range(12):
        copy = {"metric": "copy", "unit": "GB/s", "samples": [70.0 if number == 7 else 100.0]}
        server.post(f"n{number:03}", measurements=[copy])
    code, found = run_json("stragglers", env=server_env(server))
    assert (code, slow_nodes(found)) == (1, ["n007"])
    assert found.keys() == run_json("stragglers", logs)[1].keys()
