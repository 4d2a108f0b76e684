"""Other people's fleets, with the default settings."""

import csv
import subprocess

from preflight.importers.commands import find_stragglers
from preflight.importers.files import read_results
from preflight.model.settings import MIN_LOSS_PCT


def unpacked(archive, folder):
    subprocess.run(["tar", "xf", archive, "-C", folder], check=True)
    return read_results([folder])


def rows_of(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def judge(rows, folder):
    lines = (f"{row['cabinet']}-{row['node']},{row['uuid']},time,{row['perf']}" for row in rows)
    (folder / "fleet.csv").write_text("\n".join(["node,component,metric,value", *lines]))
    return find_stragglers(read_results([folder], lower_is_better=True), MIN_LOSS_PCT)


def test_an_even_fleet_of_gpus_has_no_straggler(captures, tmp_path):
    found = judge(rows_of(captures / "fleet/gpu-pagerank-longhorn.csv"), tmp_path)
    (comparison,) = found.comparisons
    assert (found.stragglers, found.alerts, comparison.parts) == ([], [], 172)
    assert comparison.margin_pct


def test_ten_even_nodes_have_no_straggler_in_any_collective(captures, tmp_path):
    brought = unpacked(captures / "fleet/single-node-10node-healthy.tar.gz", tmp_path)
    found = find_stragglers(brought, MIN_LOSS_PCT)
    assert (found.stragglers, found.alerts, found.not_judged) == ([], [], [])
    assert [(each.nodes, bool(each.margin_pct)) for each in found.comparisons] == [(10, True)] * 10


def test_the_six_lonestar6_gpus_at_twice_the_time_are_found(captures, tmp_path):
    rows = rows_of(captures / "fleet/gpu-resnet-ls6.csv")
    slow = {row["uuid"] for row in rows if float(row["norm_perf"]) > 1.1}
    assert len(slow) == 6
    found = judge(rows, tmp_path)
    margin = found.comparisons[0].margin_pct
    assert {each.component for each in found.stragglers if each.loss_pct > margin} == slow
