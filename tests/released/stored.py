"""Writes a small example of everything that this release stores, from simulated nodes."""

import json
import lzma
import re
import shutil
from contextlib import closing
from copy import deepcopy
from pathlib import Path

from sqlalchemy import func, select

from preflight import Report, check_node
from preflight.model.profile import Profile
from preflight.model.settings import Settings
from preflight.model.snapshots import SnapshotFault, SnapshotUpload
from preflight.model.units import to_datetime
from preflight.scheduler.factory import agent_scheduler_for
from preflight.simulate.fabric import node_names
from preflight.simulate.node import make_node
from preflight_agent.loop.liveness import PendingTest, PendingTestsState
from preflight_agent.reporting.backend import NodeDrain
from preflight_agent.reporting.central_profile import CentralProfile
from preflight_agent.reporting.client import Client
from preflight_agent.reporting.local_backend import LocalBackend
from preflight_agent.reporting.spool import Priority, Spool
from preflight_agent.state_file import StateFile
from preflight_server.store.backup import back_up, restore
from preflight_server.store.tables import metadata
from tests.support.draining import DrainingCluster
from tests.support.fabric_runs import run_json
from tests.support.postgres import Postgres, program
from tests.support.processes import REPO, preflight, run, wait_for
from tests.support.reports import busbw, finding
from tests.support.server import Server, database_url
from tests.support.site import idle_slurm

STORED = Path(__file__).with_name("stored")
NODES = node_names(8)
RUN_ID = "0d9c7a52-3b1e-4f60-8a47-6c2e5b9f1d30"
PAGES = (
    *(f"nodes/{name}" for name in NODES),
    *(f"nodes/{name}/history" for name in NODES[:3]),
    *("nodes/n001/profile", "stragglers", "drift", "offenders", "drains", "audit", "jobs"),
    *("fabric-runs", f"fabric-runs/{RUN_ID}", "admission?nodes=n[001-008]"),
    "nodes/n003/snapshots",
)


def record(target, scratch):
    target.mkdir(parents=True)
    node = make_node(scratch / "node", gpus=2, nics=2)
    healthy = check_node(root=node.root)
    record_files(target, node)
    with DrainingCluster(scratch, len(NODES), simulated=True, silent_after=3600) as gated:
        live_a_little(gated, healthy)
    with Server(scratch, now=gated.now, profiles=target / "profiles.toml") as server:
        operate(server)
        upload_snapshot(server, target / "snapshot.tar.gz")
        token = server.token("operator")
        server.client().post("/signin", data={"token": token})
        record_agent(target / "agent", server, token)
        assert not empty_tables(server), empty_tables(server)
    record_database(target, scratch, gated.now + 60, token)


def record_files(target, node):
    for name, flags in (("profile.toml", ()), ("profiles.toml", ("--group", "mi300x"))):
        (target / name).write_text(printed("profile", "learn", "--root", node.root, *flags))
    for config in (REPO / "deploy/config").iterdir():
        lines = re.findall(r"^#?(\w+ = .*\n)", config.read_text(), re.M)
        (target / config.name).write_text("".join(lines))
    for words in (["pause"], ["off", "--reason", "a test"]):
        printed(*words, env={"PREFLIGHT_STATE_DIR": target / "switched-off"})
    printed("setup", "server", "--name", "head", "--nodes", "n001", "--prefix", "site")
    shutil.copyfile("site/etc/preflight/bundle.json", target / "bundle.json")
    node.set_port("ionic_1", up=False)
    snapshot = target / "snapshot.tar.gz"
    printed("snapshot", snapshot, "--root", node.root, "--profile", target / "profile.toml")
    report = json.loads(printed("check", "--root", snapshot, "--json"))
    (target / "report.json").write_text(json.dumps(report) + "\n")


def printed(*arguments, env=None):
    done = preflight(*arguments, env=env)
    assert done.returncode in (0, 1), done.stderr
    return done.stdout


def live_a_little(gated, healthy):
    """n001 is well, n002 failed and was repaired, n003 is drained, and n004 is slow."""
    full = json.loads(healthy.to_json())
    checks = {key: full[key] for key in ("findings", "inventory", "telemetry", "simulated")}
    for name in NODES:
        own = deepcopy(checks)
        for slot, gpu in enumerate(own["inventory"]["gpus"]):
            gpu["serial"] = f"5a17{name}{slot}"
        own["inventory"]["software"]["rocm"] = "6.3.3" if name == "n008" else "6.4.1"
        for event in ("start", "end"):  # the second is stored as a difference
            job = {"job": "7", "event": event, "time": to_datetime(gated.now), "user": "zoë"}
            gated.post(name, **own, jobs=[job], boot_id="first")
    for _ in range(2):
        for number, name in enumerate(NODES):
            speeds = [busbw(250 if name == "n004" else 318 + number / 10)]
            sums = [{"computation": "gemm", "value": "5a"}]
            gated.post(name, measurements=speeds, checksums=sums, simulated=True)
        gated.wait()
    own["inventory"]["gpus"][0]["serial"] = "5a17spare"  # so that a baseline is kept apart
    gated.post(name, **own, measurements=[busbw(318)], boot_id="first")
    gated.post("n002", "fail", simulated=True)
    gated.wait()
    gated.post("n002", "pass", simulated=True)
    gated.operator("n002").release("cable replaced")
    gated.post("n002", "pass", simulated=True)
    gated.wait(700)
    for name in NODES:
        gated.post(name, "pass", simulated=True)
    gated.post(
        "n003", findings=[finding("fail", "gpu.ecc", "0000:05:00.0", event="ue 2")], simulated=True
    )
    gated.wait()


def operate(server):
    def send(method, path, **body):
        server.operator.request(method, f"/api/v1/{path}", json=body or None).raise_for_status()

    def across_leaves(first, second):
        return 0.4 if (first < "n105") != (second < "n105") else 1

    until = to_datetime(server.fleet.clock() + 86400).isoformat()
    send("POST", "nodes/n005/block", by="an operator", reason="a new cable")
    send("POST", "nodes/n006/silence", owner="an operator", until=until, check="gpu.*")
    send("POST", "fabric-runs", **run_json(slow=["n007:ib1"], id=RUN_ID, simulated=True))
    send("POST", "fabric-runs", **run_json("n[101-108]", speed=across_leaves, simulated=True))
    send("PUT", "nodes/n001/bench-slot?seconds=3600")
    wait_for(lambda: server.get("nodes/n001/profile")["digest"], "the profiles to be read")


def upload_snapshot(server, file):
    upload = SnapshotUpload(
        id=RUN_ID,
        time=to_datetime(server.fleet.clock()),
        simulated=True,
        faults=[SnapshotFault(check="gpu.ecc", component="0000:05:00.0", why="ue 2")],
        archive=file.read_bytes(),
    )
    path = "/api/v1/nodes/n003/snapshots"
    server.operator.post(path, content=upload.model_dump_json()).raise_for_status()


def empty_tables(server):
    with server.database.read() as connection:
        return [
            name
            for name, table in metadata.tables.items()
            if not connection.scalar(select(func.count()).select_from(table))
        ]


def record_agent(folder, server, token):
    settings = Settings(state_dir=folder, server=server.url, token=token, mode="enforce")
    report = Report.model_validate_json((folder.parent / "report.json").read_bytes())
    folder.mkdir()
    Spool(folder / "spool", 1).put(report, Priority.NEWS)
    held = PendingTestsState(
        boot_id=report.boot_id, causes={"0000:05:00.0": PendingTest(why="was reset")}
    )
    StateFile(folder, "hold.json", PendingTestsState()).save(held)
    with closing(Client.of(settings)) as client:
        CentralProfile(client, folder, Profile()).confirm("n001", use=lambda profile: None)
    scontrol = idle_slurm(Path(server.database.name).parent)["PREFLIGHT_SCONTROL"]
    decider = LocalBackend(
        settings.model_copy(update={"debounce": 0}),
        NodeDrain(agent_scheduler_for(Settings(scontrol=str(scontrol)))),
    )
    decider.sync_drain(report, decider.send(report))


def record_database(target, scratch, now, token):
    (scratch / "copy").mkdir()
    back_up(database_url(scratch), copy := scratch / "copy/server.db")
    (target / "server.db.xz").write_bytes(lzma.compress(copy.read_bytes()))
    with Postgres() as postgres:
        restore(copy, url := postgres.empty_database())
        dump = run(program("pg_dump"), "--no-owner", url, check=True).stdout
    portable = re.sub(r"^\\(un)?restrict .*\n", "", dump, flags=re.M)  # older psql lacks these
    (target / "postgres.sql.xz").write_bytes(lzma.compress(portable.encode()))
    with Server(copy.parent, now=now, profiles=target / "profiles.toml") as server:
        memory = {"now": now, "token": token, "answers": answers(server.client(token))}
    (target / "answers.json.xz").write_bytes(lzma.compress(json.dumps(memory).encode()))


def answers(client):
    return {page: client.get(f"/api/v1/{page}").raise_for_status().json() for page in PAGES}
