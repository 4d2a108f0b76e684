import pytest

from preflight.importers.log_results import node_in_name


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
    assert [node_in_name(tmp_path / file) for file in files] == nodes
