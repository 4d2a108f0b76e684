"""The stored topology: which switches the server has on record above each node."""

import pytest

from preflight_server.store import topology
from preflight_server.store.database import open_database
from preflight_server.tasks import site_files
from preflight_server.tasks.site_files import TopologyPublisher
from tests.support.fabric_runs import run_json
from tests.support.messages import mentions
from tests.support.processes import wait_for
from tests.support.server import Server, database_url

pytestmark = pytest.mark.usefixtures("db")

CONF = "SwitchName=a Nodes=n[1-2]\nSwitchName=top Switches=a\n"
IN_CONF = {"n1": ["a", "top"], "n2": ["a", "top"]}
YAML = "- topology: t\n  block:\n    blocks:\n      - {block: b, nodes: n1}\n"


@pytest.fixture
def database(tmp_path):
    with open_database(database_url(tmp_path)) as database:
        yield database


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "topology.conf").write_text(CONF)
    return path


def stored_switches(database):
    with database.read() as connection:
        return topology.load(connection)


def post_run(server, nodes, **placed):
    run = run_json(nodes, rails="ib0", switches=placed)
    assert server.operator.post("/api/v1/fabric-runs", json=run).status_code == 201


def test_a_fabric_run_updates_only_the_nodes_whose_switches_it_gives(server):
    assert stored_switches(server.database) == {}
    post_run(server, "n[1-3]", n1=["a", "top"], n2=["a", "top"], n3=["b"])
    post_run(server, "n[2-4]", n1=["not in this run"], n2=["c"], n3=[])
    assert stored_switches(server.database) == {"n1": ["a", "top"], "n2": ["c"], "n3": ["b"]}


def test_the_longest_labels_fit_in_a_run_which_does_not_keep_them_once_they_are_gone(server):
    def publish(switches):
        with server.database.write() as connection:
            topology.save_from_scheduler(connection, switches)

    lower = "/".join(["x" * 63] * 7)
    publish({"n1": [f"a/{lower}", "a"], "n2": [f"b/{lower}", "b"]})
    served = server.get("topology", nodes="n[1-3]")["switches"]
    assert (list(served), served["n1"][0] != served["n2"][0]) == (["n1", "n2"], True)
    post_run(server, "n[1-3]", **served)
    publish({})
    assert stored_switches(server.database) == {}


def test_the_topology_file_overrides_fabric_runs_and_matches_short_names(tmp_path, file):
    with Server(tmp_path, topology=file) as server:
        server.post("n2.lab")
        post_run(server, "n1,n3", n1=["old"], n3=["b"])
        expected = IN_CONF | {"n2.lab": ["a", "top"], "n3": ["b"]}
        wait_for(lambda: stored_switches(server.database) == expected, "the file to be published")


def test_an_edit_applies_once_the_file_stops_changing_and_unsetting_removes_it(database, file):
    publisher = TopologyPublisher(database, file)
    publisher.publish()
    file.write_text(YAML)
    publisher.publish()
    assert stored_switches(database) == IN_CONF
    publisher.publish()
    assert stored_switches(database) == {"n1": ["b"]}
    TopologyPublisher(database, None).publish()
    assert stored_switches(database) == {}


def test_an_edit_of_an_included_file_is_picked_up(database, file, monkeypatch):
    monkeypatch.setattr(site_files, "REREAD_SECONDS", 0)
    (main := file.with_name("main.conf")).write_text(f"Include {file.name}\n")
    publisher = TopologyPublisher(database, main)
    publisher.publish()
    file.write_text("SwitchName=z Nodes=n9\n")
    publisher.publish()
    assert stored_switches(database) == {"n9": ["z"]}


def test_a_broken_file_is_logged_once_and_leaves_the_last_good_one_even_over_a_restart(
    database, file, caplog, monkeypatch
):
    monkeypatch.setattr(site_files, "REREAD_SECONDS", 0)
    TopologyPublisher(database, file).publish()
    file.write_text("SwitchName=top Switches=gone\n")
    restarted = TopologyPublisher(database, file)
    restarted.publish()
    restarted.publish()
    assert stored_switches(database) == IN_CONF
    (complaint,) = [line for line in caplog.messages if str(file) in line]
    assert mentions(complaint, "line 1", "top", "gone")
