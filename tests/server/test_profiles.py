"""The site's one file of profiles: how it is read, published and served."""

import pytest
from sqlalchemy import event

from preflight.checks.profile_loading import parse_profile, read_profile_groups
from preflight.model.errors import PreflightError
from preflight.model.settings import Settings
from preflight_server.app import create_app
from preflight_server.ingest.server_context import Fleet
from preflight_server.store import audit, profiles
from preflight_server.store.database import open_database
from preflight_server.store.profiles import ProfileCache
from preflight_server.tasks.site_files import ProfilePublisher
from tests.support.messages import in_order
from tests.support.processes import preflight, wait_for
from tests.support.server import Server

SITE = """
[common]
host = { mounts = ["/home"], cpus = 64 }
checks.pcie.aer = { correctable_per_minute = 600, severity = "warn" }

[groups.big]
nodes = ["n[001-004]", "gpu7"]
gpu.count = 8
host.mounts = ["/data"]
checks."pcie.aer".severity = "fail"
"""


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "profiles.toml").write_text(SITE)
    return path


def test_a_group_overrides_the_common_values_and_other_nodes_get_only_those(file):
    big, rest = read_profile_groups(file)
    assert big.nodes == ["n001", "n002", "n003", "n004", "gpu7"]
    assert big.profile == {
        "host": {"mounts": ["/data"], "cpus": 64},
        "gpu": {"count": 8},
        "checks": {"pcie.aer": {"correctable_per_minute": 600, "severity": "fail"}},
    }
    assert (rest.name, rest.nodes, rest.profile["host"]["mounts"]) == (None, None, ["/home"])
    file.write_text(f'# a comment\n[groups.cpu]\nnodes = "*"\n{SITE.replace("gpu7", "gpu8")}')
    cpu, same = read_profile_groups(file)
    assert (cpu.nodes, cpu.profile, same.digest) == (None, rest.profile, big.digest)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "profile learn"),
        (SITE + "[gpu]\ncount = 8", r"gpu: .*\[groups.NAME.gpu\]"),
        ("[group.a]", "group: .*'groups'"),
        ("[[groups]]", r"groups: .*\[groups.NAME\]"),
        ("[groups.a.gpu]", r"groups.a.nodes: .*\*"),
        ("[groups.a]\nnode = 'n1'", "groups.a.node: .*'nodes'"),
        ("[groups.a]\nnodes = []", "groups.a.nodes: .*empty"),
        ("[groups.a]\nnodes = 'n[1-999999999]'", "groups.a.nodes: .*100,000"),
        ("[groups.'a b']\nnodes = 'n1'", "groups.a b: .*64"),
        (SITE + "[groups.b]\nnodes = 'n[003-009]'", r"b.nodes: .*n\[003-004\].*groups.big"),
        ("groups.a.nodes = '*'\ngroups.b.nodes = '*'", r"groups.b.nodes: .*\*.*groups.a"),
        (SITE + "gpu.cuont = 8", "groups.big.gpu.cuont: .*'count'"),
        (SITE + "scripts.fans = 'true'", "groups.big.scripts: "),
        ("[common.checks.gpu.ec]", "common.checks.gpu.ec: .*'gpu.ecc'"),
    ],
)
def test_a_mistake_is_named_with_its_file_its_key_and_the_fix(file, text, complaint):
    file.write_text(text)
    with pytest.raises(PreflightError, match=f"^{file}: .*{complaint}"):
        read_profile_groups(file)


@pytest.mark.slow
def test_a_learnt_group_can_be_added_to_the_file_as_it_is(node, file):
    file.write_text("[groups.cpu]\nnodes = 'c1'\n")
    learnt = preflight("profile", "learn", "--root", node.root, "--group", "mi300x").stdout
    file.write_text(file.read_text() + learnt)
    group = read_profile_groups(file)[1]
    profile = parse_profile(group.profile, "")
    assert (group.name, group.nodes, profile.gpu.count) == ("mi300x", ["n001"], 8)
    assert profile.software


def test_a_broken_file_stops_the_server_from_starting(file, database):
    file.write_text("[gpu]\ncount = 8")
    with pytest.raises(PreflightError, match="toml: gpu: write"):
        create_app(Fleet(database, Settings(profiles=file)))


def test_an_edit_is_served_without_a_restart_and_only_to_allowed_nodes(file, tmp_path):
    with Server(tmp_path, profiles=file) as server:
        agent = server.client(server.token("agent", "n001"))
        served = agent.get("/api/v1/nodes/n001/profile").json()
        assert (served["group"], served["digest"]) == ("big", server.post("n001")["profile"])
        assert agent.get("/api/v1/nodes/n002/profile").status_code == 403
        file.write_text(SITE.replace("count = 8", "count = 16"))
        wait_for(lambda: server.post("n001")["profile"] != served["digest"], "a new digest")
        assert server.get("nodes/n001/profile")["profile"]["gpu"] == {"count": 16}


@pytest.fixture
def database(db):
    with open_database(db) as opened:
        yield opened


def settle(publisher):
    for _ in range(3):
        publisher.publish()


def served(database, node="n001"):
    with database.read() as connection:
        return ProfileCache().profile_for(connection, node)


def audited(database):
    with database.read() as connection:
        return [
            (e.kind, e.message) for e in audit.load_page(connection, None, 100, None).audit[::-1]
        ]


def test_a_broken_edit_keeps_the_last_good_one_and_every_change_is_audited_once(database, file):
    leader, follower = (ProfilePublisher(database, file, lambda: 0) for _ in range(2))
    good = served(database)
    file.write_text(SITE + "gpu.cuont = 8")
    settle(leader)
    settle(follower)  # which has taken over, and need not say it again
    file.unlink()
    settle(follower)
    assert served(database) == good
    file.write_text(SITE.replace("count = 8", "count = 4").replace("004", "005"))
    follower.publish()
    assert served(database) == good  # it may be only half written
    settle(follower)
    settle(leader)
    assert served(database, "n005").profile["gpu"] == {"count": 4}
    settle(ProfilePublisher(database, None, lambda: 0))
    assert served(database).digest is None
    first, misspelt, missing, edited, withdrawn = audited(database)
    assert in_order(first[1], "big", "added", "gpu7,n[001-004]", "common", "added")
    assert (misspelt[0], missing[0]) == ("alert", "alert")
    assert "gpu.cuont" in misspelt[1]
    assert in_order(edited[1], "big", "gpu.count", 8, 4, "gpu7,n[001-004]", "gpu7,n[001-005]")
    assert "withdrawn" in withdrawn[1]


def test_a_server_restarts_with_a_broken_file_only_if_it_has_earlier_profiles(database, file):
    file.write_text(broken := SITE + "gpu.cuont = 8")
    with pytest.raises(PreflightError, match="cuont"):
        ProfilePublisher(database, file, lambda: 0)
    file.write_text(SITE)
    ProfilePublisher(database, file, lambda: 0)
    good = served(database)
    file.write_text(broken)
    settle(ProfilePublisher(database, file, lambda: 0))
    assert served(database) == good
    assert [kind for kind, _ in audited(database)] == ["operator", "alert"]


def test_receipts_cost_no_query_between_refreshes(database, file, monkeypatch):
    monkeypatch.setattr(profiles, "REFRESH_SECONDS", 3600)
    ProfilePublisher(database, file, lambda: 0)
    directory, queries = ProfileCache(), []
    with database.read() as connection:
        big = directory.digest_for(connection, "n001")
        event.listen(connection, "before_cursor_execute", lambda *_: queries.append(1))
        assert directory.digest_for(connection, "gpu7") == big
        assert directory.digest_for(connection, "other") not in (big, None)
        assert queries == []
        directory.profile_for(connection, "n001")
        assert queries == [1]
