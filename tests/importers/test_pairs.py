"""Tests how imported runs between two nodes are paired, grouped and attributed."""

import json
import re
from itertools import combinations
from pathlib import Path

import pytest

from preflight.importers.files import read_results
from preflight.importers.import_and_compare import find_stragglers
from preflight.importers.pair_workloads import KnownHosts, guess_hosts_from_path
from preflight.model.settings import MIN_LOSS_PCT
from tests.support.logs import collective_log, perftest_log
from tests.support.messages import in_order, mentions
from tests.support.processes import preflight

NODES = [f"n{number}" for number in range(1, 9)]
PAIRS = list(combinations(NODES, 2))
DIED = "n1: Test NCCL failure common.cu:9 'unhandled system error'\n"


@pytest.fixture
def write(tmp_path):
    """Return a function that writes a file for each pair."""

    def write_pairs(make_text, name="{}_{}.log", pairs=PAIRS):
        for pair in pairs:
            file = tmp_path / "logs" / name.format(*pair)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(make_text(pair))

    return write_pairs


@pytest.fixture
def compare(tmp_path):
    return lambda: find_stragglers(read_results([tmp_path / "logs"]), MIN_LOSS_PCT)


def log(pair, slow="", busbw=40, **options):
    return collective_log(hosts=pair, busbw=busbw / (2 if slow in pair else 1), **options)


def slow_parts(stragglers):
    return [(item.node, item.component, item.metric) for item in stragglers]


@pytest.mark.slow
def test_the_node_that_slow_pairs_share_is_named_with_its_evidence(write, tmp_path):
    write(lambda pair: log(pair, "n3", busbw=30 if pair == ("n1", "n2") else 40))
    done = preflight("stragglers", tmp_path, "--json")
    found = json.loads(done.stdout)
    (straggler,) = found["stragglers"]
    assert (done.returncode, found["not_judged"], len(found["comparisons"])) == (1, [], 1)
    expected = {"node": "n3", "loss_pct": 50, "value": 20, "expected": 40, "reference": "partners"}
    assert expected.items() <= straggler.items()
    assert [stray["nodes"] for stray in found["stray_pairs"]] == [["n1", "n2"]]
    text = preflight("stragglers", tmp_path).stdout
    assert in_order(text, "7 partners", "n[1-2,4-8]")
    assert in_order(text, "n1", "n2", "25%")


@pytest.mark.slow
def test_a_topology_puts_the_blame_on_an_uplink(write, tmp_path):
    write(lambda pair: log(pair, busbw=20 if pair[0] in ("n1", "n2") and pair[1] != "n2" else 40))
    leaves = {"a": "n[1-2]", "b": "n[3-5]", "c": "n[6-8]"}
    file = tmp_path / "topology.conf"
    file.write_text("".join(f"BlockName={name} Nodes={nodes}\n" for name, nodes in leaves.items()))
    done = preflight("stragglers", tmp_path / "logs", "--topology", file)
    assert done.returncode == 0
    assert in_order(done.stdout, "n[1-2]", "switch a", "50%")
    assert in_order(preflight("stragglers", tmp_path / "logs").stdout, "n[1-2]", "50%")


def test_pairs_across_leaves_are_held_to_their_own_speed(write, tmp_path):
    write(lambda pair: log(pair, busbw=40 if (pair[0] < "n5") == (pair[1] < "n5") else 34))
    (tmp_path / "blocks").write_text("BlockName=a Nodes=n[1-4]\nBlockName=b Nodes=n[5-8]")
    found = find_stragglers(read_results([tmp_path / "logs"]), MIN_LOSS_PCT, tmp_path / "blocks")
    assert (found.stragglers, found.alerts, found.stray_pairs) == ([], [], [])


def test_copies_of_a_few_slow_logs_prove_no_fault(write, compare):
    write(log, pairs=[pair for pair in PAIRS if "n1" not in pair])
    for name, ending in (("a", "\n"), ("b", "\n"), ("c", "\r\n"), ("d", " \n")):
        write(lambda p, end=ending: log(p, "n1").replace("\n", end), name + "/{}_{}", PAIRS[:2])
    found = compare()
    assert (found.stragglers, [item.node for item in found.suspects]) == ([], ["n1"])
    assert [mentions(item.reason, "copy") for item in found.not_judged] == [True] * 6


def test_only_matching_pairs_are_compared_and_at_a_size_that_most_ran(write, compare):
    write(lambda pair: log(pair, sizes=[2**20] if "n8" in pair else [2**20, 2**30]))
    write(lambda pair: log(pair, busbw=9, ranks=2), "two_{}_{}", PAIRS[:7])
    write(lambda pair: log(pair, busbw=9, gpu="AMD Instinct MI210"), "old_{}_{}", PAIRS[:7])
    found = compare()
    assert (found.stragglers, found.suspects, found.stray_pairs) == ([], [], [])
    assert sorted(item.parts for item in found.comparisons) == [7, 7, 21]
    assert [mentions(item.reason, "1 GiB") for item in found.not_judged] == [True] * 7


@pytest.mark.parametrize(
    ("broken", "name", "said"),
    [
        (lambda pair: log(pair, wrong=1), "{}_{}.log", "wrong"),
        (lambda pair: log(pair).partition("# Out of")[0], "{}_{}.log", "failed"),
        (lambda pair: DIED, "{}-{}.log", "failed"),
        (lambda pair: "", "{}_{}/run.log", "failed"),
        (lambda pair: "", "{}/{}.log", "failed"),
    ],
)
def test_a_node_whose_runs_all_end_badly_is_named(write, compare, broken, name, said):
    write(lambda pair: broken(pair) if "n5" in pair else log(pair), name)
    found = compare()
    assert (slow_parts(found.stragglers), found.not_judged) == (
        [("n5", "node", "allreduce.busbw")],
        [],
    )
    assert in_order(found.stragglers[0].evidence, said, "7 partners")


def test_a_run_that_died_at_once_belongs_to_the_pair_of_its_files_other_run(write, compare):
    def make_text(pair):
        return log(pair) + (DIED if "n5" in pair else log(pair, program="all_gather_perf"))

    write(make_text, "job{0[1]}{1[1]}.out")
    assert slow_parts(compare().stragglers) == [("n5", "node", "allgather.busbw")]


@pytest.mark.parametrize("program", ["all_reduce_perf", "unheard_of"])
def test_logs_that_do_not_name_their_collective_are_compared(write, compare, program):
    def make_text(pair):
        text = log(pair, busbw=1.5 if "n2" in pair else 40, program=program).partition("\n")[2]
        return text.replace("  -1", "   0") if program == "unheard_of" else text

    write(make_text)
    found = compare()
    assert ([item.node for item in found.stragglers], len(found.comparisons)) == (["n2"], 1)


def test_no_host_is_lost_or_split_by_how_its_name_is_written(write, compare):
    hosts = ["gpu+1", "gpu_1", "gpü:1", "a.east", "a.west", "b.lab", "10.0.0.1", "10.0.0.2"]
    pairs = list(combinations(hosts, 2))
    write(lambda pair: log(pair, "gpu+1"), pairs=pairs[:-4])
    write(lambda pair: log(pair).replace("b.lab", "b"), pairs=pairs[-4:])
    found = compare()
    assert ([item.node for item in found.stragglers], found.comparisons[0].nodes) == (["gpu+1"], 8)


def test_perftest_is_paired_by_file_name_and_compared_by_device(write, compare):
    for device in ("ionic_0", "ionic_1", "ionic_2"):

        def make_text(pair, device=device):
            is_slow = "n4" in pair and device == "ionic_1"
            if pair == ("n1", "n2") and device == "ionic_2":
                return "Couldn't connect to 192.0.2.1:18515\n"
            psn = 100 * int(device[-1]) + 2 * PAIRS.index(pair)
            return perftest_log(200 if is_slow else 400, device=device, far_end=2, psn=psn)

        for end in ("server", "client"):
            write(make_text, f"{{}}_to_{{}}/ib_write_bw_{device}_{end}.log")
    found = compare()
    assert (slow_parts(found.stragglers), found.not_judged) == (
        [("n4", "ionic_1", "rdma.write_bw")],
        [],
    )
    (stray,) = found.stray_pairs
    assert (stray.nodes, mentions(stray.test, "rdma.write_bw", "ionic_2")) == (("n1", "n2"), True)


@pytest.mark.parametrize(
    ("path", "hosts"),
    [
        ("logs/ib_write_bw_n001_n002_mlx5_0.log", ("n001", "n002")),
        ("logs/gpu-r2-07-gpu-r10-01.client.txt", ("gpu-r2-07", "gpu-r10-01")),
        ("logs/n1_mlx5_0_n2_mlx5_1_20260105.log", ("n1", "n2")),
        ("logs/10.0.0.1-10.0.0.2.log", ("10.0.0.1", "10.0.0.2")),
        ("castor_to_pollux/write_bw.log", ("castor", "pollux")),
        ("logs/n001_gpu0_gpu1.log", ()),
        ("logs/n1_n2_n3.log", ()),
        ("logs/slurm-1234_5678.out", ()),
    ],
)
def test_two_hosts_are_guessed_only_from_an_unambiguous_path(path, hosts):
    assert guess_hosts_from_path(Path("/", path)) == hosts


def test_known_hosts_are_found_whole_and_by_their_short_names():
    hosts = KnownHosts(["n1.lab", "n10.lab", "n1-b", "n2"])
    assert hosts.pair_in_path(Path("/logs/nccl_N2_n10_n1-b.log")) == ("n1-b", "n10.lab")
    assert hosts.pair_in_path(Path("/n1_n2/n10.log")) is None


def write_table(tmp_path, header, rows):
    (tmp_path / "logs").mkdir(exist_ok=True)
    (tmp_path / "logs/pairs.csv").write_text("\n".join([header, *map(",".join, rows)]))


@pytest.mark.parametrize(
    ("unit", "good", "bad", "value"),
    [("Gb/s", "400", "200", 200), ("ms", "5", "10", 10), ("GB/s", "40", "FAILED", 0)],
)
def test_a_table_with_a_peer_column_holds_pairs(tmp_path, compare, unit, good, bad, value):
    rows = [
        (node, peer.upper(), "eth1", "m", bad if node == "n6" else good, unit)
        for node in NODES
        for peer in NODES
        if peer != node
    ]
    write_table(tmp_path, "node,Peer,component,metric,value,unit", rows)
    found = compare()
    (straggler,) = found.stragglers
    assert (straggler.node.lower(), straggler.component, straggler.unit) == ("n6", "eth1", unit)
    assert (straggler.value, straggler.expected) == pytest.approx((value, float(good)))
    assert found.not_judged == []


def test_rows_without_a_peer_are_the_nodes_own_and_pairs_are_never_sent(tmp_path, compare):
    rows = [(*pair, "net", "40") for pair in PAIRS] + [(node, "", "gemm", "9") for node in NODES]
    write_table(tmp_path, "node,peer,metric,value", rows)
    assert {item.metric: item.parts for item in compare().comparisons} == {"net": 28, "gemm": 8}
    results = read_results([tmp_path]).results
    assert [result.node for result in results if not result.why_not_sendable] == NODES


def test_an_alert_names_real_hosts_and_workloads_and_no_aliases(tmp_path, compare):
    def value(pair):
        return "9" if (int(pair[0][1]) + int(pair[1][1])) % 4 < 2 else "3"

    rows = [(*pair, f"m{number}", value(pair), "us") for pair in PAIRS for number in range(66)]
    write_table(tmp_path, "node,peer,metric,value,unit", rows)
    found = compare()
    assert (found.stragglers, len(found.comparisons)) == ([], 66)
    assert (found.alerts[-1].nodes, found.alerts[-1].metric) == ("n[1-8]", "m64, m65")
    assert not any(re.search("host_|workload_|GB/s", item.message) for item in found.alerts)
