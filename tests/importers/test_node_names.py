"""Tests how a node's name is guessed from the path of its log."""

from pathlib import Path

import pytest

from preflight.importers.logs_and_reports import guess_node_from_path


@pytest.mark.parametrize(
    ("files", "nodes"),
    [
        (["n001/run.log", "n002/run.log"], ["n001", "n002"]),
        (["n001/ib_write_bw_gpu0.log", "n002/ib_write_bw_gpu0.log"], ["n001", "n002"]),
        (["monday/n001.log", "tuesday/n001.log"], ["n001", "n001"]),
        (["rack4/castor.log", "rack4/pollux.log"], ["castor", "pollux"]),
    ],
)
def test_the_node_is_the_file_or_the_folder_whichever_tells_nodes_apart(tmp_path, files, nodes):
    for file in files:
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).touch()
    assert [guess_node_from_path(tmp_path / file) for file in files] == nodes


@pytest.mark.parametrize(
    ("path", "node"),
    [
        ("logs/n007.log", "n007"),
        ("logs/rccl-tests_all_reduce_perf_gpu-r2-07_20260105-1000.out", "gpu-r2-07"),
        ("logs/n007.ib_write_bw.mlx5_3.client.txt", "n007"),
        ("n007/allreduce.log", "n007"),
        ("logs/allreduce.log", None),
    ],
)
def test_the_node_is_guessed_from_the_file_name(path, node):
    assert guess_node_from_path(Path("/", path)) == node
