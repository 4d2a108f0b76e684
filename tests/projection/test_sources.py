"""Where a projection's hardware comes from, through the command, the route and the page."""

import json

import pytest
from click.testing import CliRunner

from preflight.analysis.gpu_names import find_gpu
from preflight.model.errors import PreflightError
from preflight.model.questions.projection import Projection
from preflight_cli.main import preflight
from tests.support.fabric_runs import run_json
from tests.support.messages import mentions
from tests.support.model_configs import CONFIGS
from tests.support.reports import busbw, report_json
from tests.support.server import Server

CONFIG = CONFIGS["Llama 3.1 8B"]
JOB = {"seq": 4096, "global_batch": 192, "shard": "full"}
FLAGS = "--seq", "4096", "--global-batch", "192", "--shard", "full"


def node(gemm=600, within=300, model="MI300X", gpus=8, gbps=400, partition="SPX"):
    """Return the fields of a node's report. `gemm` is the speed of its slowest GPU."""
    parts = [
        {"pci": f"0000:{n:02}:00.0", "model": model, "partition": partition} for n in range(gpus)
    ]
    nics = [{"name": f"ib{n}", "rate_gbps": rate} for n, rate in enumerate([25, *[gbps] * 8])]
    gemms = [
        busbw(gemm + n, metric="gemm.bf16", unit="TFLOP/s", component=part["pci"], params={})
        for n, part in enumerate(parts)
    ]
    return {"inventory": {"gpus": parts, "nics": nics}, "measurements": [busbw(within), *gemms]}


def inputs(answer):
    return {each["name"]: (round(each["value"]), each["source"]) for each in answer["inputs"]}


def post(server, **fields):
    return server.operator.post("/api/v1/projection", json={"config": CONFIG} | JOB | fields)


@pytest.fixture
def command(tmp_path):
    def run(*words, saved=json.dumps(CONFIG).encode()):  # noqa: B008
        (tmp_path / "config.json").write_bytes(saved)
        arguments = ["project", str(tmp_path / "config.json"), *FLAGS, *map(str, words)]
        done = CliRunner().invoke(
            preflight, arguments, standalone_mode=False, catch_exceptions=False
        )
        return json.loads(done.stdout) if "--json" in words else done.stdout

    return run


@pytest.mark.parametrize(
    ("typed", "gib", "gbs"),
    [
        ("mi300x", 192, 5300),
        ("AMD Instinct MI325X", 256, 6000),
        ("H100", 80, 3350),
        ("H100-SXM5", 80, 3350),
        ("NVIDIA H100 80GB HBM3", 80, 3350),
        ("H100 PCIe", 80, 2000),
        ("10de:2321", 94, 3900),
        ("A100-80GB", 80, 2039),
        ("NVIDIA A100-SXM4-40GB", 40, 1555),
    ],
)
def test_a_gpu_is_found_by_its_usual_names(typed, gib, gbs):
    assert (find_gpu(typed).memory_gib, find_gpu(typed).peaks.hbm_gbs) == (gib, gbs)


@pytest.mark.parametrize(
    ("typed", "offered"), [("A100", "A100-SXM-40GB"), ("", "MI300X"), ("V100", "B200")]
)
def test_an_unknown_or_ambiguous_gpu_gets_the_choices(typed, offered):
    with pytest.raises(PreflightError, match=offered):
        find_gpu(typed)


def test_the_command_the_route_and_the_page_agree_on_a_data_sheet(command, tmp_path):
    answer = command("--gpu", "MI300X", "--gpus", 16, "--json")
    assert (answer["parameters"], answer["fits"], answer["basis"]) == (8_030_261_248, True, None)
    assert {source for _, source in inputs(answer).values()} == {"assumed"}
    figures = f"{answer['tokens_per_gpu_second']:,.0f}", f"{answer['memory_gib']['total']:.1f}"
    assert mentions(command("--gpu", "MI300X", "--gpus", 16), *figures)
    with Server(tmp_path, anyone_may_read=True) as server:
        assert post(server, gpu="MI300X", gpus=16).json() == answer
        form = JOB | {"model": json.dumps(CONFIG), "gpu": "MI300X", "gpus": 16, "compiled": "no"}
        assert mentions(server.client().get("/projection", params=form).text, *figures)
        for mistake in ({"model": "{"}, {"tp": 3}, {"seq": "x"}, {"gpus": ""}, {"nodes": "n1"}):
            assert server.client().get("/projection", params=form | mistake).status_code == 422
        markup = form | {"model": json.dumps({"model_type": "</textarea><b>"})}
        assert "<b>" not in server.client().get("/projection", params=markup).text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_reads_the_same_as_windows_saves_it(command, encoding):
    saved = json.dumps(CONFIG, indent=2).replace("\n", "\r\n").encode(encoding)
    words = "--gpu", "B200", "--gpus", 8, "--json"
    assert command(*words, saved=saved) == command(*words)


@pytest.mark.parametrize(
    "saved", [b"", b"[]", b"{", b"\x80\0\xff", b"[" * 9999, b" " * 2**21], ids=len
)
def test_a_file_that_is_no_config_is_refused(command, saved):
    with pytest.raises(PreflightError):
        command("--gpu", "B200", "--gpus", 8, saved=saved)


def test_a_report_gives_what_it_measured_and_the_data_sheet_the_rest(command, tmp_path):
    (path := tmp_path / "n001.json").write_text(
        json.dumps(report_json(**node(gbps=100), simulated=True))
    )
    assert command("--report", path, "--json")["gpus"] == 8
    answer = command("--report", path, "--gpus", 32, "--json")
    assert inputs(answer) == {
        "Memory": (192, "assumed"),
        "BF16 GEMM": (600, "measured"),
        "Memory bandwidth": (4240, "assumed"),
        "All-reduce within a node": (300, "measured"),
        "All-reduce between nodes": (90, "assumed"),
    }
    assert answer["basis"]["simulated"]


@pytest.mark.usefixtures("db")
def test_the_slowest_node_sets_the_pace_and_leaving_it_out_gains_what_is_said(tmp_path):
    with Server(tmp_path) as server:
        for name, gemm in (("n001", 600), ("n002", 400), ("n003", 600), ("n004", 600)):
            server.post(name, **node(gemm))
        slow, even = (
            post(server, nodes=nodes).json() for nodes in ("n[001-003]", "n001,n003,n004")
        )
    assert (inputs(slow)["BF16 GEMM"], even["slowest"]) == ((400, "measured"), None)
    gain = 100 * (even["tokens_per_gpu_second"] / slow["tokens_per_gpu_second"] - 1)
    assert slow["slowest"] == {"node": "n002", "gain_pct": pytest.approx(gain)}
    assert gain > 30


def test_a_node_is_not_slow_for_being_the_only_one_measured_but_is_for_its_nics(tmp_path):
    with Server(tmp_path) as server:
        server.post("n1", **node(gemm=300))
        server.post("n2", inventory=node()["inventory"])
        server.post("n3", inventory=node(gbps=10)["inventory"])
        assert post(server, nodes="n[1-2]").json()["slowest"] is None
        assert post(server, nodes="n[1-3]").json()["slowest"]["node"] == "n3"


@pytest.mark.parametrize(
    "result",
    [
        busbw(48, params={"bytes": 2**30, "ranks": 2}),
        busbw(1, backend="gloo"),
        busbw(0.4, metric="gemm.bf16", unit="TFLOP/s", backend="cpu", params={}),
        busbw(6e5, metric="gemm.bf16", unit="GFLOP/s", params={}),
    ],
)
def test_a_result_that_is_not_of_the_nodes_gpus_is_not_used(command, tmp_path, result):
    fields = node() | {"measurements": [result]}
    (tmp_path / "n1.json").write_text(json.dumps(report_json(**fields)))
    with Server(tmp_path) as server:
        server.post("n1", **fields)
        answers = (
            post(server, nodes="n1").json(),
            command("--report", tmp_path / "n1.json", "--json"),
        )
    assert {source for answer in answers for _, source in inputs(answer).values()} == {"assumed"}


def test_the_network_and_the_failures_are_those_of_the_forecast(tmp_path):
    with Server(tmp_path) as server:
        for _ in range(2):
            for number in range(5, 9):
                server.post(f"n00{number}", **node())
            server.set_date_ahead(2 * 86400)
        closing = {"nodes": 7, "ranks": 56, "bytes": 2**30, "gbs": 110.0}
        server.operator.post(
            "/api/v1/fabric-runs", json=run_json(slow=["n008:ib1"], baseline=closing)
        )
        answer, forecast = (
            post(server, nodes="n[005-008]").json(),
            server.get("forecast", nodes="n[005-008]"),
        )
        faster = post(server, nodes="n[005-008]", network_gbps=200).json()
    busbw_gbs = round(forecast["allreduce"]["busbw_gbs"])
    assert inputs(answer)["All-reduce between nodes"] == (busbw_gbs, "measured") == (55, "measured")
    assert answer["slowest"]["node"] == "n008"
    assert answer["reliability"] == forecast["reliability"] is not None
    assert inputs(faster)["All-reduce between nodes"] == (180, "assumed")


def test_a_test_with_gloo_says_nothing_of_the_links_between_gpus(tmp_path):
    with Server(tmp_path) as server:
        server.post("n001", **node())
        server.operator.post("/api/v1/fabric-runs", json=run_json(backend="gloo", gbs=1.0))
        answer = post(server, nodes="n[001-002]").json()
    assert inputs(answer)["All-reduce between nodes"][1] == "assumed"
    assert any(mentions(gap, "n002") for gap in answer["basis"]["unseen"])


def test_an_answer_for_nodes_without_gpus_counts_nodes(tmp_path, ask):
    speeds = [busbw(1, metric="gemm.bf16", unit="TFLOP/s"), busbw(1, metric="hostmem.copy")]
    inventory = {"numa_nodes": [{"id": 0, "memory_bytes": 2**40}]}
    with Server(tmp_path) as server:
        server.post("n1", inventory=inventory, measurements=speeds)
        on_cpu = Projection.model_validate(post(server, nodes="n1").json())
    assert (on_cpu.rank_runs_on, ask().rank_runs_on) == ("node", "GPU")


def test_nodes_that_differ_are_named(tmp_path):
    with Server(tmp_path) as server:
        kinds = {}, {"gpus": 7}, {"model": "MI325X"}, {"partition": "CPX"}, {"model": "1002:ffff"}
        for number, fields in enumerate(kinds, start=1):
            server.post(f"n{number}", **node(**fields))
        speeds = [busbw(1, metric="gemm.bf16", unit="TFLOP/s"), busbw(1, metric="hostmem.copy")]
        server.post("n6", inventory={"cpu_model": "EPYC"}, measurements=speeds)
        answer = post(server, nodes="n[1-2]").json()
        assert (answer["gpus"], mentions(answer["cautions"][0], "n2")) == (16, True)
        for fields, status, named in (
            ({"nodes": "n1,n3"}, 422, "n3"),
            ({"nodes": "n1,n4"}, 422, "CPX"),
            ({"nodes": "n5"}, 422, "1002:ffff"),
            ({"nodes": "n1", "gpus": 16}, 422, 8),
            ({"nodes": "n6"}, 422, "memory"),
            ({"nodes": "n9"}, 404, "n9"),
            ({}, 422, "nodes"),
        ):
            reply = post(server, **fields)
            assert (reply.status_code, mentions(reply.text, named)) == (status, True), reply.text
