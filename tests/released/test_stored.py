"""What each release stored opens, whole, in this one."""

import json
import lzma
import shutil

import pytest

from preflight import Report, __version__, check_node
from preflight.checks.profile_loading import load_profile, parse_profile, read_profile_groups
from preflight.model.profile import Profile
from preflight.model.settings import Settings
from preflight.model.toml_files import read_toml
from preflight.scheduler.factory import agent_scheduler_for
from preflight_agent.kill_switch import why_off, why_paused
from preflight_agent.loop.liveness import PendingTests
from preflight_agent.reporting.backend import NodeDrain
from preflight_agent.reporting.central_profile import CentralProfile
from preflight_agent.reporting.local_backend import LocalBackend
from preflight_agent.reporting.spool import Spool
from preflight_cli.settings import load_settings
from preflight_cli.setup.bundle import read_bundle
from preflight_server.store.backup import restore
from tests.released.stored import STORED
from tests.support.messages import numbers
from tests.support.postgres import program
from tests.support.processes import run, wait_for
from tests.support.reports import busbw, finding, report
from tests.support.server import Server, database_url

# These are worked out for each answer, by the clock or by rules that a release may improve.
NOT_STORED = {"note", "unseen", "risk", "slurm_trouble"}


@pytest.fixture(params=sorted(STORED.iterdir()), ids=lambda folder: folder.name)
def release(request, tmp_path):
    """A copy, unpacked."""
    folder = shutil.copytree(request.param, tmp_path / "release")
    for packed in folder.glob("*.xz"):
        packed.with_suffix("").write_bytes(lzma.decompress(packed.read_bytes()))
    return folder


def cut_to(then, now):
    """`now` without what a later release has added."""
    if isinstance(then, dict) and isinstance(now, dict):
        shared = then.keys() & now.keys()
        return {k: then[k] if k in NOT_STORED else cut_to(then[k], now[k]) for k in shared}
    if isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        return list(map(cut_to, then, now))
    if isinstance(then, str) and isinstance(now, str) and "% slower than" in then:
        return then if straggler_values(then) == straggler_values(now) else now
    return now


def straggler_values(reason):
    """Return the metric, part and figures in a straggler's reason, which is worded afresh."""
    return reason.partition(": ")[0], numbers(reason)


def holds(then, model):
    return cut_to(then, model.model_dump(mode="json")) == then


def test_this_version_has_left_its_examples():
    assert (STORED / __version__).is_dir(), "run: python -m tests.released --stored"


def goes_on_as_before(folder):
    memory = json.loads((folder / "answers.json").read_text())
    with Server(folder, now=memory["now"], profiles=folder / "profiles.toml") as server:
        client = server.client(memory["token"])
        for page, then in memory["answers"].items():
            now = client.get(f"/api/v1/{page}").raise_for_status().json()
            now |= {"time": then["time"]} if "time" in then else {}
            assert cut_to(then, now) == then, page
        assert server.state("n003") == server.state("n004") == server.state("n007") == "blocked"

        assert not server.get("nodes/n004")["benchmark_overdue"]

        # New evidence meets the old: an event stays latched.
        passing = finding("pass", "gpu.ecc", "0000:05:00.0")
        assert server.post("n003", findings=[passing], simulated=True)["state"] == "blocked"
        assert server.state("n001") == "healthy"

        # Two stored runs and a third make a baseline, a stored block waits for its test, and
        # a new run is compared with old peers.
        for value in (318, 304, 304):
            server.post("n006", measurements=[busbw(value)], simulated=True)
        assert [each["reference"] for each in server.get("nodes/n006")["stragglers"]] == ["history"]
        assert server.operator.post("/api/v1/nodes/n004/release").json()["state"] == "blocked"
        server.post("n004", measurements=[busbw(318)], simulated=True)
        assert server.get("nodes/n004")["stragglers"] == []
        assert server.post("n001", measurements=[busbw(250)], simulated=True)["state"] == "degraded"


def test_a_sqlite_database(release):
    goes_on_as_before(release)


def test_a_backup_restored_into_sqlite(release):
    backup = (release / "server.db").rename(release / "backup.db")
    restore(backup, database_url(release))
    goes_on_as_before(release)


@pytest.mark.slow
def test_a_postgresql_database(release, postgres):
    (release / "database-url").write_text(url := postgres.empty_database())
    run(program("psql"), "-v", "ON_ERROR_STOP=1", "-f", release / "postgres.sql", url, check=True)
    goes_on_as_before(release)


@pytest.mark.slow
def test_a_backup_restored_into_postgresql(release, postgres):
    (release / "database-url").write_text(url := postgres.empty_database())
    restore(release / "server.db", url)
    goes_on_as_before(release)


@pytest.mark.parametrize("release", [STORED / "0.1.0"], indirect=True, ids=["0.1.0"])
def test_an_old_agent_gets_the_replies_that_its_own_server_gave(release):
    """Replays what a real agent and its hooks sent while a port of their node went down.

    They fetch the profile, report, take a benchmark slot, and ask for drain permission.
    """
    calls = json.loads((release / "agent-requests.json").read_text())
    settings = {"mode": "enforce", "boot_grace": 0, "debounce": 0}
    (release / "server.db").unlink()
    with Server(
        release, now=calls[0]["at"], profiles=release / "profiles.toml", **settings
    ) as server:
        wait_for(lambda: server.get("nodes/n001/profile")["digest"], "the profiles to be read")
        agent, reader = (
            server.client(server.token("agent", "n001")),
            server.client(server.token("reader")),
        )
        for call in calls:
            client = reader if call["path"].endswith("admission") else agent
            json_type = {"Content-Type": "application/json"}
            reply = client.request(
                call["method"], call["path"], content=call["body"], headers=json_type
            )
            assert reply.status_code == call["status"], reply.text
            then, now = map(without_wording, (call["answer"], reply.json()))
            assert cut_to(then, now) == then, call["path"]


def without_wording(reply):
    """Returns a reply with each sentence replaced by its type, and a drain reason by its prefix."""
    if isinstance(reply, list):
        return list(map(without_wording, reply))
    if not isinstance(reply, dict):
        return reply
    plain = {key: without_wording(value) for key, value in reply.items()}
    plain |= {key: type(reply[key]) for key in reply.keys() & {"why", "why_not"}}
    plain |= {key: set(map(type, reply[key])) for key in reply.keys() & {"reasons"}}
    return plain | {key: reply[key].split(" ")[0] for key in reply.keys() & {"reason"}}


def test_a_report(release, server):
    text = (release / "report.json").read_text()
    then = json.loads(text)
    assert holds(then, Report.model_validate_json(text))
    assert server.operator.post("/api/v1/reports", content=text).json()["state"] == "blocked"


def test_a_snapshot(release):
    """A later release may have more checks, and other words."""
    then = json.loads((release / "report.json").read_text())
    now = check_node(root=release / "snapshot.tar.gz")
    statuses = {(f.check, f.component): f.status for f in now.findings}
    for each in then["findings"]:
        assert statuses[each["check"], each["component"]] == each["status"], each
    assert holds({key: then[key] for key in ("node", "time", "inventory", "telemetry")}, now)


def test_profiles(release):
    then, profile = read_toml(release / "profile.toml"), load_profile(release / "profile.toml")
    assert then["gpu"]["count"] == 2
    assert holds(then, profile)
    group, *_ = read_profile_groups(release / "profiles.toml")
    assert parse_profile(group.profile, "the group") == profile


@pytest.mark.parametrize("name", ["preflight.toml", "server.toml"])
def test_settings(release, name, monkeypatch):
    (release / name).chmod(0o600)
    monkeypatch.setenv("PREFLIGHT_CONFIG", str(release / name))
    assert load_settings().model_fields_set >= read_toml(release / name).keys()


@pytest.mark.parametrize("file", sorted(STORED.glob("*/bundle.json")), ids=lambda f: f.parent.name)
def test_a_bundle(file):
    assert holds(json.loads(file.read_text()), read_bundle(file))


def test_a_spooled_report_is_accepted(release, server):
    spool = Spool(release / "agent/spool", 1)
    (spooled,) = map(spool.read, spool.waiting())
    assert server.operator.post("/api/v1/reports", content=spooled.to_json()).status_code == 201
    (entry,) = server.get(f"nodes/{spooled.node}/history")["history"]
    assert entry["report"]["id"] == str(spooled.id)


def test_a_pause_and_a_kill_switch(release):
    assert why_paused(release / "switched-off")
    assert "a test" in why_off(release / "switched-off")


def test_an_agents_state_folder(release, caplog):
    folder = release / "agent"
    spool = Spool(folder / "spool", 1)
    (spooled,) = map(spool.read, spool.waiting())
    assert holds(json.loads((release / "report.json").read_text()), spooled)
    assert PendingTests(folder).reason == "GPU 0000:05:00.0 was reset"
    assert CentralProfile(None, folder, Profile()).profile.gpu.count == 2
    alone = LocalBackend(
        Settings(state_dir=folder), NodeDrain(agent_scheduler_for(Settings(scontrol="false")))
    )
    assert alone.send(report(spooled.node, machine_id=spooled.machine_id)).state == "blocked"
    assert caplog.records == []
