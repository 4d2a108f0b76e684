"""Tests attribution on published pairwise logs, as they are and with faults planted in a copy."""

import re
import shutil
import subprocess

import pytest

from preflight.importers.files import read_results
from preflight.importers.import_and_compare import find_stragglers
from preflight.model.settings import MIN_LOSS_PCT
from tests.support.messages import in_order, mentions

NOISY, EVEN = "pairwise-17node-h100-G1-G8", "pairwise-10node-healthy"
SUMMARY = f"fleet/{EVEN}-summary.csv"


@pytest.fixture
def unpack(captures, tmp_path):
    def unpack_logs(name, pattern="*"):
        subprocess.run(["tar", "xf", captures / f"fleet/{name}.tar.gz", "-C", tmp_path], check=True)
        return sorted((tmp_path / "logs").glob(pattern))

    return unpack_logs


def compare(paths):
    return find_stragglers(read_results(paths), MIN_LOSS_PCT)


def slow_nodes(found):
    return {straggler.node for straggler in found.stragglers}


def slow_down(logs, factor):
    def scaled(row):
        cells = row[0].split()
        for column in (6, 7, 10, 11):  # the bandwidths, out of place and in place
            cells[column] = f"{float(cells[column]) * factor:.2f}"
        return " ".join(cells)

    for log in logs:
        log.write_text(re.sub(r"(?m)^ *\d+ +\d+ +double( +\S+){10}", scaled, log.read_text()))


def logs_with(node, logs):
    return [log for log in logs if node in log.name]


@pytest.mark.slow
def test_a_noisy_fabric_is_blamed_and_none_of_its_nodes(unpack):
    logs = unpack(NOISY)
    loaded = read_results(logs)
    assert len({result.file for result in loaded.results}) == 272
    assert len({result.file for result in loaded.results if result.status != "ok"}) == 10
    found = find_stragglers(loaded, MIN_LOSS_PCT)
    assert (found.stragglers, found.suspects, found.not_judged) == ([], [], [])
    assert [item.nodes for item in found.comparisons] == [17] * 4
    (alert,) = found.alerts
    assert mentions(alert.message, "fabric", "alltoall.busbw", "16 ranks")
    assert alert.loss_pct < 30  # at the largest size, the same pairs lose three quarters
    assert len({item.file for item in found.stray_pairs if item.outcome == "failed"}) == 10
    assert [slow_nodes(compare(logs_with(gpus, logs))) for gpus in ("_G1_", "_G8_")] == [
        set(),
        set(),
    ]


def test_two_healthy_speeds_blame_nobody_whichever_is_the_more_common(unpack):
    logs = unpack(EVEN, "*_G8_*")
    for left_out in ("cnode3-002", "cnode3-003"):  # these have most of the slower pairs
        found = compare([log for log in logs if left_out not in log.name])
        assert (found.stragglers, found.suspects, found.alerts) == ([], [], [])


@pytest.mark.slow
def test_an_even_fabric_is_clean_by_its_logs_or_by_its_summary(unpack, captures, tmp_path):
    logs = unpack(EVEN)
    shutil.copy(captures / SUMMARY, tmp_path / "summary.csv")
    (tmp_path / "summary.md").write_text((captures / SUMMARY).read_text().replace(",", " | "))
    beside, alone = compare([tmp_path]), compare([captures / SUMMARY])
    assert len(beside.not_judged) == 2
    for found in (beside, alone):
        assert (found.stragglers, found.suspects, found.alerts) == ([], [], [])
        assert [(item.nodes, item.parts) for item in found.comparisons] == [(10, 45)] * 8
    assert not any(slow_nodes(compare(logs_with(f"_G{gpus}_", logs))) for gpus in (1, 2, 4, 8))


@pytest.mark.parametrize(
    ("name", "pattern", "node", "factor"),
    [
        (NOISY, "*_G1_*", "cnode2-004", 0.88),
        (NOISY, "*_G8_*", "cnode2-016", 0.75),
        (EVEN, "*_G1_*", "cnode3-007", 0.5),
        (EVEN, "*_G8_*", "cnode3-002", 0.88),
    ],
)
def test_a_node_slowed_with_all_its_partners_is_named(unpack, name, pattern, node, factor):
    logs = unpack(name, pattern)
    slow_down(logs_with(node, logs), factor)
    found = compare(logs)
    assert slow_nodes(found) == {node}
    assert found.stragglers[-1].loss_pct == pytest.approx(100 * (1 - factor), abs=4)


def test_a_node_slowed_with_most_partners_is_named_beside_one_slowed_with_all(unpack):
    logs = unpack(NOISY, "*_G1_*")
    slow_down(logs_with("cnode2-003", logs)[3:] + logs_with("cnode2-014", logs), 0.75)
    assert slow_nodes(compare(logs)) == {"cnode2-003", "cnode2-014"}


@pytest.mark.parametrize("kept_lines", [0, 2, 6, 11])
def test_a_node_whose_runs_all_die_is_named_however_early_they_do(unpack, kept_lines):
    logs = unpack(NOISY, "*_G8_*")
    for log in logs_with("cnode2-010", logs):
        log.write_text("".join(log.read_text().splitlines(keepends=True)[:kept_lines]))
    found = compare(logs)
    assert (slow_nodes(found), found.not_judged) == ({"cnode2-010"}, [])
    assert in_order(found.stragglers[0].evidence, "failed", "16 partners")


def test_a_third_of_the_pairs_is_enough(unpack):
    logs = unpack(NOISY, "*_G1_*")[::3]
    assert slow_nodes(compare(logs)) == set()
    slow_down(logs_with("cnode2-006", logs), 0.5)
    assert slow_nodes(compare(logs)) == {"cnode2-006"}
