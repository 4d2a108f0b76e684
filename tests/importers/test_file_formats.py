"""Tests result files in the forms that people and tools save them in. The samples are simulated."""

import io
import json
import tarfile
from contextlib import suppress
from itertools import combinations
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from preflight.importers.files import read_results
from preflight.importers.import_and_compare import find_stragglers, import_results
from preflight.machine import open_machine
from preflight.model.errors import PreflightError
from preflight.model.units import infer_direction
from preflight.scheduler.factory import read_topology
from tests.support.logs import collective_log, perftest_log
from tests.support.processes import preflight
from tests.support.reports import report_json

FILES = Path(__file__).with_name("files")
RCCL_CSV, RCCL_JSON = ((FILES / f"rccl-n001.{kind}").read_text() for kind in ("csv", "jsonl"))
INTERLEAVED = (FILES / "two-tables-interleaved.log").read_text()


@pytest.fixture
def saved(tmp_path):
    def save(text, name="n001.csv"):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / name

    return save


def compare(*paths):
    return find_stragglers(read_results(paths), 6)


def table(header, row, others=(1.0,) * 7, slow=0.5):
    """Return a table whose last node is slow. `row` turns a name and a speed into lines."""
    return header + "".join(
        row(f"n00{n}", f * (1 + n / 999)) for n, f in enumerate([*others, slow], 1)
    )


@pytest.mark.parametrize("name", ["windows-micro-sign", "unit-in-metric-name", "size-column"])
def test_the_slow_node_is_found(name):
    found = compare(FILES / f"{name}.csv")
    assert [item.node for item in found.stragglers] == ["n008"]


@pytest.mark.parametrize(
    ("better", "metrics"),
    [
        (
            "lower",
            "step_time_ms|latency (us)|lat[usec]|StepTime|ms/step|s per iter",
        ),
        ("lower", "p99_latency|elapsed|duration_s|time_per_token|allreduce_us|runtime"),
        ("higher", "tokens_per_sec|tokens/s|busbw_min|gemm_tflops|tokens per ms|ns_per_day"),
        ("higher", "low_latency_dispatch_GBs|iops_30sec|step_time_speedup"),
        ("lower", "bw_test_time_s|ib_write_bw_elapsed"),
    ],
)
def test_a_metrics_name_shows_whether_higher_is_better(better, metrics):
    for metric in metrics.split("|"):
        assert infer_direction("", False, metric) == infer_direction("", True, metric) == better, (
            metric
        )


@pytest.mark.parametrize(
    ("metric", "unit", "notes"), [("score", "", 1), ("steps_sec", "", 1), ("time", "tok/s/GPU", 0)]
)
def test_a_guessed_direction_adds_a_note(saved, metric, unit, notes):
    rows = table("node,component,metric,value,unit\n", f"{{}},,{metric},{{}},{unit}\n".format)
    found = compare(saved(rows))
    assert ([item.node for item in found.stragglers], len(found.notes)) == (["n008"], notes)


@pytest.mark.parametrize("column", ["type", "gpus", "size"])
def test_a_column_that_describes_the_node_does_not_split_its_peer_group(saved, column):
    rows = table(f"node,component,metric,value,{column}\n", lambda n, f: f"{n},,bw,{f},{n[-1]}\n")
    assert [item.node for item in compare(saved(rows)).stragglers] == ["n008"]


def test_each_of_two_joined_files_keeps_its_own_header(saved):
    joined = "node,component,metric,value (ms)\nn1,,t,5\nmetric,node,component,value (s)\nt,n2,,5\n"
    results = read_results([saved(joined)]).results
    assert [(r.node, r.measurements[0].samples) for r in results] == [("n1", [5]), ("n2", [5000])]


@pytest.mark.parametrize(
    ("column", "cells"),
    [("Message size (MB)", ("8", "1")), ("msg_bytes", ('"8,388,608"', "8")), ("dtype", ("a", "b"))],
)
def test_rows_of_other_sizes_or_types_are_not_samples_of_one_test(saved, column, cells):
    def rows(node, speed):
        return f"{node},,bw,{300 * speed} GB/s,{cells[0]}\n" + f"{node},,bw,20,{cells[1]}\n" * 2

    found = compare(saved(table(f"node,component,metric,value,{column}\n", rows)))
    assert [(item.node, round(item.loss_pct)) for item in found.stragglers] == [("n008", 50)]
    pooled = compare(saved(table("node,component,metric,value,flavour\n", rows)))
    assert ["flavour" in note for note in pooled.notes] == [True]


def test_an_unclosed_quote_is_rejected_and_a_two_line_cell_is_read(saved):
    text = (FILES / "unclosed-quote.csv").read_text()
    for broken in (text, text.replace("300,TFLOPS,", '300,TFLOPS,19" rack')):
        with pytest.raises(PreflightError, match="line 7: "):
            compare(saved(broken))
    found = compare(saved(text.replace("new fan", 'swapped:\nfan, PSU, DIMM, riser"')))
    assert [item.node for item in found.stragglers] == ["n008"]


def test_rows_that_sort_put_above_the_header_are_read(saved):
    lines = sorted((FILES / "unit-in-metric-name.csv").read_text().splitlines())
    assert [item.node for item in compare(saved("\n".join(lines))).stragglers] == ["n008"]
    lines = sorted((FILES / "failed-row.csv").read_text().splitlines())
    assert [item.node for item in compare(saved("\n".join(lines))).failed] == ["n008"]


@pytest.mark.slow
def test_a_failed_run_exits_1_and_names_its_node(saved, tmp_path):
    (tmp_path / "logs").mkdir()
    for n in range(1, 9):
        saved(collective_log(f"n00{n}", wrong=int(n == 8)), f"logs/{n}.out")
    for path in (FILES / "failed-row.csv", tmp_path / "logs"):
        done = preflight("stragglers", path)
        assert (done.returncode, "n008" in done.stdout.splitlines()[0]) == (1, True)
    runs = import_results(read_results([FILES / "failed-row.csv"]), None).runs
    assert [run.node for run in runs if run.status == "failed"] == ["n008"]


@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [
        ("status", "no errors", "Failed (OOM)"),
        ("State", "COMPLETED", "NODE_FAIL"),
        ("test_status", "ok", "timed_out"),
        ("passed", "true", "false"),
        ("exit code", "0", "137"),
        ("#wrong", "0", "12"),
    ],
)
def test_a_status_column_can_mark_a_run_as_failed(saved, column, good, bad):
    header = f"node,component,metric,value,{column}\n"
    rows = table(header, lambda node, speed: f"{node},,bw,9,{good if speed > 1 else bad}\n")
    assert [item.node for item in compare(saved(rows)).failed] == ["n008"]


def test_interleaved_runs_are_rejected(saved):
    one, other = (collective_log(node).splitlines(keepends=True) for node in ("n1", "n2"))
    table_starts = next(n for n, line in enumerate(one) if "float" in line)
    later = [*one[:table_starts], *other[:table_starts], *one[table_starts:], *other[table_starts:]]
    for text in (INTERLEAVED, "".join(later)):
        with pytest.raises(PreflightError, match=r"line \d+: .*MPI"):
            read_results([saved(text, "run.log")])
    in_turn = read_results([saved("".join(one[:table_starts] + other), "run.log")]).results
    assert [(run.node, run.status) for run in in_turn] == [("n1", "incomplete"), ("n2", "ok")]


def test_one_rank_has_no_speed():
    (run,) = import_results(read_results([FILES / "one-rank.log"]), None).runs
    assert (run.status, run.peak_gbs, run.measurements) == ("incomplete", None, [])


RCCL = {
    "CSV": RCCL_CSV,
    "JSON lines": RCCL_JSON,
    "JSON list": json.dumps([json.loads(line) for line in RCCL_JSON.splitlines()], indent=1),
    "thousands": RCCL_CSV.replace("1073741824", '"1,073,741,824"'),
    "older CSV": RCCL_CSV.replace(",", ", "),
    "without MPI": RCCL_CSV.replace("ranks,rankspernode,gpusperrank", "gpus").replace(
        "1,8,8,1,", "8,"
    ),
    "from a spreadsheet": RCCL_CSV.replace("g\n", "g,\n").replace(",", ";").replace(".", ","),
}


@pytest.mark.parametrize("form", RCCL)
def test_rccl_tests_own_formats(saved, form):
    (run,) = read_results([saved(RCCL[form], "rccl-n001.csv")]).results
    (measured,) = run.measurements
    assert (run.node, run.status, measured.metric) == ("n001", "ok", "allreduce.busbw")
    assert measured.params == {"bytes": 2**30, "ranks": 8, "nodes": 1}
    assert measured.samples == [pytest.approx(313.2, abs=0.05)]
    wrong = RCCL[form].replace('"0"', '"3"', 1)
    assert read_results([saved(wrong)]).results[0].status == "failed"


@pytest.mark.parametrize(("text", "line"), [(RCCL_CSV, 3), (RCCL_JSON, 2)], ids=["CSV", "JSON"])
def test_a_record_that_was_cut_off_is_named_and_hides_no_wrong_value(saved, text, line):
    (run,) = read_results([saved(text[:-30])]).results
    assert (run.status, run.cause.partition(":")[0]) == ("incomplete", f"line {line}")
    (run,) = read_results([saved(text[:-30].replace('"0"', '"3"'))]).results
    assert run.status == "failed"


@pytest.mark.parametrize(
    "content",
    [
        lambda: "node,component,metric,value" + ",x" * 9_000_000,
        lambda: "node,component,metric,value\nn1,,m,1" + ",abcdefghi" * 20_000,
        lambda: '[{"schema": 1}' + ",{}" * 1_000_000 + "]",
        lambda: "0\n" * 3_000_001,
    ],
)
def test_a_file_past_a_limit_is_refused(saved, content):
    with pytest.raises(PreflightError, match=r"limit of [\d,]+"):
        read_results([saved(content())])


@pytest.mark.parametrize("form", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_a_snapshot_with_an_endless_path_is_refused(tmp_path, form):
    with tarfile.open(tmp_path / "deep.tar.gz", "w:gz", format=form) as tar:
        tar.addfile(tarfile.TarInfo("a/" * 40_000 + "b"), io.BytesIO())
    with pytest.raises(PreflightError, match="4,096"):
        open_machine(tmp_path / "deep.tar.gz")


SAMPLES = [
    *(path.read_bytes().decode("latin-1") for path in sorted(FILES.iterdir())),
    collective_log(sizes=[2**20]),
    collective_log(hosts=["n1", "n2"], sizes=[2**20]),
    perftest_log(),
    json.dumps(report_json("n1", measurements=[{"metric": "m", "samples": [1.0]}])),
    "node,peer,metric,value,size\nn1,n2,bw,3,1M\nn1,n3,bw,failed,1M\nn2,n3,bw,4,1M\n",
    "test,G,nodes,peak_busbw_GBs\nall_reduce_perf,8,n1 n2,300\n",
    "SwitchName=a Nodes=n[1-2]\nSwitchName=top Switches=a\n",
    "- topology: t\n  tree:\n    switches:\n      - {switch: a, nodes: 'n[1-2]'}\n",
]
UNUSUAL_TEXT = [
    *'",;\t\n\r\0[]{}:-. 0',
    "9" * 400,
    "1e999",
    "nan",
    "null",
    "\x1b[",
    "\ufeff",
    "٣",
    "²",
    "N/A",
    "\\ud800",
]


@st.composite
def damaged(draw):
    text = draw(st.sampled_from(SAMPLES))
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(text)))
        new = draw(st.sampled_from([*UNUSUAL_TEXT, "", text[start // 2 : start]]))
        text = text[:start] + new + text[start + draw(st.integers(0, 12)) :]
    return text


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(damaged())
@pytest.mark.slow
def test_a_damaged_file_gives_results_or_our_own_error(saved, text):
    path = saved(text)
    with suppress(PreflightError):
        import_results(read_results([path]), lambda report: report.to_json()).model_dump_json()
        compare(path).model_dump_json()
    with suppress(PreflightError):
        read_topology(path)


def test_a_run_with_no_peak_in_a_summary_has_failed(saved):
    rows = "".join(
        f'all_reduce_perf,8,"n{first},n{second}",{"" if first == 1 else 40}\n'
        for first, second in combinations(range(1, 7), 2)
    )
    found = compare(saved("test,G,nodes,peak_busbw_GBs\n" + rows, "summary.csv"))
    assert [(each.node, each.loss_pct) for each in found.stragglers] == [("n1", 100)]
