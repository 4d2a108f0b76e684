"""`status`, `admit`, `pick` and the Fleet page give one answer, and it agrees with Slurm."""

import json
import re

import httpx
import pytest

from preflight.model import hostlist
from preflight_cli.main import run
from preflight_dashboard.app import add_dashboard
from preflight_server.app import create_app
from preflight_server.http.serving import listen, serving
from preflight_server.store.tokens import create_token
from tests.support.lifecycle import address


class Operator:
    """Runs commands and opens pages against a site's server, with an operator's token."""

    def __init__(self, site, monkeypatch, capsys):
        app = add_dashboard(create_app(site.fleet, anyone_may_read=True))
        self._url, self._capsys = site.enter_context(serving(app, listen("127.0.0.1", 0))), capsys
        monkeypatch.setenv("PREFLIGHT_SERVER", self._url)
        with site.database.write() as connection:
            monkeypatch.setenv("PREFLIGHT_TOKEN", create_token(connection, "operator"))

    def run(self, *arguments):
        code = run([*arguments, "--json"])
        output = self._capsys.readouterr()
        self.stderr = output.err
        return code, json.loads(output.out or "null")

    def states(self):
        return {node["name"]: node["state"] for node in self.run("status")[1]["nodes"]}

    def assert_all_refuse(self, refused, names):
        fit = sorted(set(names) - set(refused))
        listed = self.run("status")[1]["nodes"]
        assert {node["name"]: node["admit"] for node in listed} == {n: n in fit for n in names}
        code, admission = self.run("admit", hostlist.fold(names))
        assert (code, admission["exclude"]) == (bool(refused), hostlist.fold(refused))
        assert self.run("pick", str(len(fit)))[1]["nodes"] == fit
        assert self.run("pick", str(len(fit) + 1))[0] == 1
        page = httpx.get(self._url, trust_env=False).text
        heading = re.sub("<.*?>", "", re.search("<h1.*?>(.*?)</h1>", page, re.S)[1])
        assert int(re.search(r"\d+", heading)[0]) == len(fit)


@pytest.fixture
def operator(monkeypatch, capsys):
    return lambda site: Operator(site, monkeypatch, capsys)


@pytest.mark.slow
def test_a_repaired_node_that_is_still_drained_can_take_no_job(cluster, operator):
    site = cluster(8, runs=0)
    ada = operator(site)
    for is_up in (False, True):
        site["n002"].ports["ionic_0"] = is_up
        site.check("n002")
        assert site.wait().keys() == {"n002"}
        ada.assert_all_refuse(["n002"], site.names)
    assert (ada.states()["n002"], site.codes("n002")) == ("blocked", {"drained"})
    ada.run("release", "n002")
    assert site.wait() == {}
    ada.assert_all_refuse([], site.names)


@pytest.mark.slow
def test_a_node_that_someone_else_has_drained_can_take_no_job(cluster, operator):
    site = cluster(4, runs=0)
    site.slurm.set("n003", "fan swap")
    site.wait()
    operator(site).assert_all_refuse(["n003"], site.names)
    assert site.codes("n003") == {"out-of-service"}


def test_a_slurm_node_that_has_never_reported_is_unknown(cluster, operator):
    site = cluster(4, runs=0)
    site.slurm.state["n005"] = site.slurm.state["n001"]._replace(name="n005")
    site.wait()
    ada = operator(site)
    assert ada.states()["n005"] == "unknown"
    ada.assert_all_refuse(["n005"], [*site.names, "n005"])


@pytest.mark.slow
def test_a_clearly_slower_node_of_an_uneven_fleet_is_picked_last(cluster, operator):
    site = cluster(32, spread=0.02, runs=0)
    site["n001"].gpus[address(2)].speed = 0.915
    site.bench(times=2)
    assert site.unwell == {"n001": "degraded"}
    assert operator(site).run("pick", "31")[1]["nodes"] == site.names[1:]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (["n001-n003"], "n[001-003]"),
        (["n001-003"], "n[001-003]"),
        (["N002"], "n002"),
        (["n002.cluster.example"], "n002"),
        (["n001", "N[003-004].Cluster.Example"], "n[001,003-004]"),
        (["n001, n004"], "n[001,004]"),
    ],
)
def test_host_lists_are_accepted_as_people_type_them(cluster, operator, typed, meant):
    site = cluster(4, runs=0)
    ada = operator(site)
    assert ada.run("block", *typed)[0] == 0
    expected = {n: "blocked" if n in hostlist.expand(meant) else "healthy" for n in site.names}
    assert ada.states() == expected
    assert ada.run("admit", *typed[:1])[0] == 1
    assert ada.run("release", *typed)[0] == 0
    assert ada.states() == dict.fromkeys(site.names, "healthy")


@pytest.mark.parametrize("command", ["block", "release", "rebaseline", "retest", "retire"])
@pytest.mark.parametrize("typed", ["n2", "gpu7"])
def test_a_name_that_matches_no_node_is_an_error(cluster, operator, command, typed):
    site = cluster(4, runs=0)
    site.wait()
    ada = operator(site)
    assert ada.run(command, typed)[0] == 2
    assert typed in ada.stderr
    assert ada.states() == dict.fromkeys(site.names, "healthy")
