"""Tests straggler detection on published results from real fleets, with the default settings."""

import csv
import subprocess

from preflight.importers.files import read_results
from preflight.importers.import_and_compare import find_stragglers
from preflight.model.settings import MIN_LOSS_PCT


def read_archive(archive, folder):
    subprocess.run(["tar", "xf", archive, "-C", folder], check=True)
    return read_results([folder])


def read_rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def compare(rows, folder):
    lines = (f"{row['cabinet']}-{row['node']},{row['uuid']},time,{row['perf']}" for row in rows)
    (folder / "fleet.csv").write_text("\n".join(["node,component,metric,value", *lines]))
    return find_stragglers(read_results([folder], lower_is_better=True), MIN_LOSS_PCT)


def test_an_even_fleet_of_gpus_has_no_straggler(captures, tmp_path):
    found = compare(read_rows(captures / "fleet/gpu-pagerank-longhorn.csv"), tmp_path)
    (comparison,) = found.comparisons
    assert (found.stragglers, found.alerts, comparison.parts) == ([], [], 172)
    assert comparison.margin_pct


def test_ten_even_nodes_have_no_straggler_in_any_collective(captures, tmp_path):
    loaded = read_archive(captures / "fleet/single-node-10node-healthy.tar.gz", tmp_path)
    found = find_stragglers(loaded, MIN_LOSS_PCT)
    assert (found.stragglers, found.alerts, found.not_judged) == ([], [], [])
    assert [(item.nodes, bool(item.margin_pct)) for item in found.comparisons] == [(10, True)] * 10


def test_the_six_lonestar6_gpus_at_twice_the_time_are_found(captures, tmp_path):
    rows = read_rows(captures / "fleet/gpu-resnet-ls6.csv")
    slow = {row["uuid"] for row in rows if float(row["norm_perf"]) > 1.1}
    assert len(slow) == 6
    found = compare(rows, tmp_path)
    margin = found.comparisons[0].margin_pct
    assert {item.component for item in found.stragglers if item.loss_pct > margin} == slow
