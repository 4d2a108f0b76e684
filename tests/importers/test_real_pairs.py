"""Other people's pairwise logs, as they are and with faults planted in a copy."""

import re
import shutil
import subprocess

import pytest

from preflight.importers.commands import find_stragglers
from preflight.importers.files import read_results
from preflight.model.settings import MIN_LOSS_PCT
from tests.support.messages import in_order, mentions

NOISY, EVEN = "pairwise-17node-h100-G1-G8", "pairwise-10node-healthy"
SUMMARY = f"fleet/{EVEN}-summary.csv"


@pytest.fixture
def unpack(captures, tmp_path):
    def logs_of(name, pattern="*"):
        subprocess.run(["tar", "xf", captures / f"fleet/{name}.tar.gz", "-C", tmp_path], check=True)
        return sorted((tmp_path / "logs").glob(pattern))

    return logs_of


def judge(paths):
    return find_stragglers(read_results(paths), MIN_LOSS_PCT)


def named(found):
    return {straggler.node for straggler in found.stragglers}


def slow_down(logs, factor):
    def scaled(row):
        cells = row[0].split()
        for place in (6, 7, 10, 11):  # the bandwidths, out of place and in place
            cells[place] = f"{float(cells[place]) * factor:.2f}"
        return " ".join(cells)

    for log in logs:
        log.write_text(re.sub(r"(?m)^ *\d+ +\d+ +double( +\S+){10}", scaled, log.read_text()))


def of(node, logs):
    return [log for log in logs if node in log.name]


@pytest.mark.slow
def test_a_noisy_fabric_is_blamed_and_none_of_its_nodes(unpack):
    logs = unpack(NOISY)
    brought = read_results(logs)
    assert len({result.file for result in brought.results}) == 272
    assert len({result.file for result in brought.results if result.status != "ok"}) == 10
    found = find_stragglers(brought, MIN_LOSS_PCT)
    assert (found.stragglers, found.suspects, found.not_judged) == ([], [], [])
    assert [each.nodes for each in found.comparisons] == [17] * 4
    (alert,) = found.alerts
    assert mentions(alert.message, "fabric", "alltoall.busbw", "16 ranks")
    assert alert.loss_pct < 30  # at the largest size, the same pairs lose three quarters
    assert len({each.file for each in found.stray_pairs if each.outcome == "failed"}) == 10
    assert [named(judge(of(gpus, logs))) for gpus in ("_G1_", "_G8_")] == [set(), set()]


def test_two_healthy_speeds_blame_nobody_whichever_is_the_more_common(unpack):
    logs = unpack(EVEN, "*_G8_*")
    for left_out in ("cnode3-002", "cnode3-003"):  # these have most of the slower pairs
        found = judge([log for log in logs if left_out not in log.name])
        assert (found.stragglers, found.suspects, found.alerts) == ([], [], [])


@pytest.mark.slow
def test_an_even_fabric_is_clean_by_its_logs_or_by_its_summary(unpack, captures, tmp_path):
    logs = unpack(EVEN)
    shutil.copy(captures / SUMMARY, tmp_path / "summary.csv")
    (tmp_path / "summary.md").write_text((captures / SUMMARY).read_text().replace(",", " | "))
    beside, alone = judge([tmp_path]), judge([captures / SUMMARY])
    assert len(beside.not_judged) == 2
    for found in (beside, alone):
        assert (found.stragglers, found.suspects, found.alerts) == ([], [], [])
        assert [(each.nodes, each.parts) for each in found.comparisons] == [(10, 45)] * 8
    assert not any(named(judge(of(f"_G{gpus}_", logs))) for gpus in (1, 2, 4, 8))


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
    slow_down(of(node, logs), factor)
    found = judge(logs)
    assert named(found) == {node}
    assert found.stragglers[-1].loss_pct == pytest.approx(100 * (1 - factor), abs=4)


def test_a_node_slowed_with_most_partners_is_named_beside_one_slowed_with_all(unpack):
    logs = unpack(NOISY, "*_G1_*")
    slow_down(of("cnode2-003", logs)[3:] + of("cnode2-014", logs), 0.75)
    assert named(judge(logs)) == {"cnode2-003", "cnode2-014"}


@pytest.mark.parametrize("kept_lines", [0, 2, 6, 11])
def test_a_node_whose_runs_all_die_is_named_however_early_they_do(unpack, kept_lines):
    logs = unpack(NOISY, "*_G8_*")
    for log in of("cnode2-010", logs):
        log.write_text("".join(log.read_text().splitlines(keepends=True)[:kept_lines]))
    found = judge(logs)
    assert (named(found), found.not_judged) == ({"cnode2-010"}, [])
    assert in_order(found.stragglers[0].evidence, "failed", "16 partners")


def test_a_third_of_the_pairs_is_enough(unpack):
    logs = unpack(NOISY, "*_G1_*")[::3]
    assert named(judge(logs)) == set()
    slow_down(of("cnode2-006", logs), 0.5)
    assert named(judge(logs)) == {"cnode2-006"}
