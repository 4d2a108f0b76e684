"""The parsers of rccl-tests, nccl-tests and perftest logs, on generated logs."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from preflight.bench.logs import parse_log
from tests.support.logs import RULE, collective_log, perftest_log

PREFIXES = [
    "0: ",
    " 12: ",
    "[1,0]<stdout>:",
    "n001: ",
    "[rank0]:",
    "2026-01-05T10:00:00.123456789Z ",
    "2026-01-05T10:00:00Z stdout F ",
    "[2026-01-05 10:00:00] [1,0]<stdout>: ",
    "Jan  5 10:00:00 ",
    "[pod/bench-0/main] ",
    "bench-1  | ",
    "\x1b[32m",
    "    ",
]


def prefixed(log, prefix):
    return [prefix + line for line in log.splitlines()]


def summary(log, name=""):
    return [(run.metric, run.status, run.peak_gbs) for run in parse_log(log, name)]


def without(log, pattern):
    return "\n".join(line for line in log.splitlines() if not re.search(pattern, line))


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize("log", [collective_log(), perftest_log()], ids=["rccl", "perftest"])
def test_a_launchers_prefix_changes_nothing(log, prefix):
    (plain,), (run,) = parse_log(log), parse_log("\r\n".join(prefixed(log, prefix)))
    assert run.measurements() == plain.measurements() != []


def test_runs_of_several_nodes_that_pdsh_interleaved_are_told_apart():
    for make in (
        lambda rate: collective_log("localhost", rate),
        lambda rate: perftest_log(8 * rate),
    ):
        pairs = zip(prefixed(make(40), "n1: "), prefixed(make(30), "n2: "), strict=True)
        runs = parse_log("\n".join(line for pair in pairs for line in pair))
        assert [(run.hosts, run.peak_gbs) for run in runs] == [(("n1",), 40), (("n2",), 30)]


def test_another_ranks_error_fails_the_run():
    table = prefixed(without(collective_log(), "Out of|Avg"), "0: ")
    (run,) = parse_log("\n".join([*table, "5: n001: Test NCCL failure common.cu:1 'internal'"]))
    assert (run.status, run.peak_gbs, run.measurements()) == ("failed", 320, [])


@pytest.mark.parametrize("host", ["n001", "3fa2c9"])
@pytest.mark.parametrize("after", [r"sum +-1", r"319\.00 +0", r"320\.00 +0"])
def test_debug_output_in_the_middle_of_a_row(after, host):
    noise = f"{host}:77:78 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/IPC\n"
    log = re.sub(after, lambda cell: cell[0] + noise * 2, collective_log())
    assert summary(log) == [("allreduce.busbw", "ok", 320)]


def test_an_aborted_run_does_not_spoil_the_next():
    aborted = collective_log(busbw=9).partition("9.00")[0] + "\n"
    assert summary(aborted + collective_log(program="all_gather_perf")) == [
        ("allreduce.busbw", "incomplete", 2.25),
        ("allgather.busbw", "ok", 320),
    ]


@pytest.mark.parametrize("kept", ["only the rows", "only the summary"])
def test_wrong_values_fail_a_run(kept):
    log = collective_log(wrong=2)
    log = without(log, "Out of") if kept == "only the rows" else re.sub(" 2\\b", " 0", log)
    (run,) = parse_log(log)
    assert (run.status, run.has_wrong_values) == ("failed", True)


def test_a_run_below_the_sites_own_minimum_is_valid_and_slow():
    log = collective_log().rstrip() + " FAILED\n .. n001 pid 77: Test failure common.cu:9"
    assert summary(log) == [("allreduce.busbw", "ok", 320)]


@pytest.mark.parametrize("name", ["all_reduce", "all_gather", "reduce_scatter"])
@pytest.mark.parametrize("ranks", [4, 8])
def test_the_collective_and_its_ranks_are_inferred_from_the_table(name, ranks):
    (run,) = parse_log(without(collective_log(program=f"{name}_perf", ranks=ranks), "^# [Cn]|Rank"))
    assert (run.metric, run.params) == (name.replace("_", "") + ".busbw", {"ranks": ranks})


def test_an_unchecked_table_is_named_by_its_command_or_its_file_and_never_guessed():
    log = without(collective_log(program="alltoall_perf", wrong=0), "starting")
    log = re.sub(r"(\.\d\d) +0\b(?!\.)", r"\1 N/A", log)
    assert summary(log)[0][0] is None
    assert summary(log, "n1-all-to-all.log")[0][0] == "alltoall.busbw"
    assert summary("+ ./build/alltoall_perf -g 8\n" + log)[0][0] == "alltoall.busbw"


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("time algbw busbw error " * 2, "9 1.0 2.0 0e+00 9 3.0 4.0 0e+00"),
        ("root " + "time algbw busbw error " * 2, "0 9 1.0 2.0 1e-07 9 3.0 4.0 1e-07"),
        ("redop root time algbw busbw #wrong", "sum -1 9 3.0 4.0 0"),
        (
            "redop root " + "cputime algbw busbw #wrong i_min i_max i_p99 i_cv% " * 2 + "timestamp",
            "sum -1 1.2e+07 1.0 2.0 0 7 8 8 1 9 3.0 4.0 0 7 8 8 1 2026-01-05 10:00:00",
        ),
        (
            "redop root " + "time algbw busbw #wrong " * 2 + "algo proto nchannels",
            "sum -1 9 1.0 2.0 0 9 3.0 4.0 N/A RING SIMPLE 56",
        ),
    ],
    ids=["no operation", "root alone", "in place only", "per iteration", "algorithm"],
)
def test_columns_are_found_by_their_names(header, cells):
    (run,) = parse_log(f"# size count type {header}\n 64 16 float {cells}\n# Avg bus bandwidth : 1")
    assert (run.status, run.peak_gbs) == ("ok", 4)


@pytest.mark.parametrize("unit", ["MB/sec", "MiB/sec"])
def test_perftests_megabyte_is_binary(unit):
    assert summary(perftest_log(1000, unit)) == [("rdma.write_bw", "ok", 1.048576)]


def test_a_server_and_its_client_on_one_terminal_are_one_run():
    lines = perftest_log().splitlines()
    interleaved = "\n".join(line for line in lines for _ in range(2))
    for log in (interleaved, perftest_log() * 2):
        assert summary(log) == [("rdma.write_bw", "ok", 49)]


def test_a_missing_device_between_two_runs_is_a_failed_run():
    log = perftest_log() + "IB device ionic_1 not found\n" + perftest_log(device="ionic_2", psn=5)
    assert [run.status for run in parse_log(log)] == ["ok", "failed", "ok"]


def test_a_sweep_that_stops_is_incomplete():
    log = perftest_log(sizes=(2, 4, 8)).removesuffix(RULE + "\n")
    assert summary(log) == [("rdma.write_bw", "incomplete", 49)]


def test_a_run_that_perftest_could_not_time_is_incomplete():
    log = "Correlation coefficient r^2: 0.803996 < 0.9\n" + perftest_log(0) + perftest_log(psn=5)
    untimed, timed = parse_log(log)
    assert (untimed.status, untimed.measurements(), timed.status) == ("incomplete", [], "ok")
    assert "clock" in untimed.cause


def test_the_run_after_an_untimed_one_keeps_its_gpu():
    log = perftest_log(0) + "Using ROCm Device with ID: 1\n" + perftest_log(psn=5)
    assert [run.params["memory"] for run in parse_log(log)] == ["host", "gpu"]


def test_no_message_at_all_is_a_speed_of_zero():
    assert summary(perftest_log(0, messages=0)) == [("rdma.write_bw", "ok", 0)]


def test_per_direction_rows_after_the_total_are_ignored():
    *_, header, row, _ = perftest_log(100).splitlines()
    halves = "".join(f"\n {side} results:\n{header}\n{row}\n" for side in ("Local", "Remote"))
    (run,) = parse_log(perftest_log(200).removesuffix(RULE + "\n") + halves + RULE)
    assert (run.status, [row.value for row in run.rows]) == ("ok", [25])


@given(st.data(), st.sampled_from([collective_log(), perftest_log()]))
def test_a_log_cut_anywhere_never_gives_a_slower_result(data, log):
    (complete,) = parse_log(log)
    for run in parse_log(log[: data.draw(st.integers(0, len(log)))]):
        assert run.measurements() in ([], complete.measurements())
