"""Nothing that was acknowledged is lost, whatever happens to the server, its database or disk."""

import os
import random
import re
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import pytest

from preflight.simulate.node import make_node
from preflight_server.store import reports
from preflight_server.store.database import open_database
from preflight_server.store.tokens import create_token
from tests.support.disks import database_on_small_disk
from tests.support.processes import PREFLIGHT, free_port, wait_for
from tests.support.reports import finding, report_json
from tests.support.server import Server
from tests.support.site import write_script

pytestmark = pytest.mark.slow

KILLS, SENDERS = 20, ("s1", "s2", "s3", "s4")
# Starts the real command again whenever it dies, sparing it only the imports.
SUPERVISOR = """
import os, psycopg, preflight_dashboard.app, preflight_server.app
from preflight_cli.main import main
while server := os.fork():
    os.waitpid(server, 0)
main()
"""


def ids_stored(db, node):
    with open_database(db) as database, database.read() as connection:
        entries = reports.load_page(connection, node, 10**6, None).history
    return [entry.report.id.hex for entry in entries]


class Load(ExitStack):
    """Senders that repeat each report until it is acknowledged."""

    def __init__(self, url, token):
        super().__init__()
        self.acknowledged, self._stop = {node: [] for node in SENDERS}, threading.Event()
        self.unanswered = 0
        headers = {"Authorization": f"Bearer {token}"}
        client = httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=60)
        self.http = self.enter_context(client)
        pool = self.enter_context(ThreadPoolExecutor(len(SENDERS)))
        for node in SENDERS:
            self.callback(pool.submit(self._send, node).result)
        self.callback(self._stop.set)

    def wait_for_more(self):
        def count():
            return sum(map(len, self.acknowledged.values()))

        before = count()
        wait_for(lambda: count() > before + 2 * len(SENDERS), "reports to be taken", timeout=60)

    def _send(self, node):
        while not self._stop.is_set():
            status = "fail" if len(self.acknowledged[node]) % 5 == 0 else "pass"
            report = report_json(node, findings=[finding(status, message=str(time.time()))])
            while not self._is_acknowledged(report):
                self.unanswered += 1
                if self._stop.wait(0.05):
                    return
            self.acknowledged[node].append(report["id"].replace("-", ""))

    def _is_acknowledged(self, report):
        with suppress(httpx.TransportError):
            status = self.http.post("/api/v1/reports", json=report).status_code
            assert status in (200, 201, 503)
            return status != 503


def test_kills_under_load_lose_nothing_and_an_agent_catches_up(db, processes, tmp_path, request):
    def spooled():
        names = os.listdir(spool) if spool.exists() else ()
        return {found[1] for name in names if (found := re.search(r"-(\w{32})-.*\.z$", name))}

    with open_database(db) as database, database.write() as connection:
        token = create_token(connection, "agent", "n001,s[1-4]")
    url, spool = f"http://127.0.0.1:{(port := free_port())}", tmp_path / "state/spool"
    flags = "server", "--port", port, "--db", db
    env = {"PREFLIGHT_RATE_LIMIT": 0}
    supervisor = processes.start("server", sys.executable, "-c", SUPERVISOR, *flags, env=env)
    processes.callback(os.killpg, supervisor.process.pid, signal.SIGKILL)
    node = make_node(tmp_path / "n001", gpus=1, nics=1)
    env = {"PREFLIGHT_TOKEN": token, "PREFLIGHT_STATE_DIR": spool.parent}
    env["PREFLIGHT_SCONTROL"] = write_script(tmp_path / "scontrol", "exit 1")
    flags = "--server", url, "--root", node.root, "--interval", 0.3
    agent = processes.start("agent", PREFLIGHT, "agent", *flags, env=env)
    agent.wait_for_output("INFO .*healthy")

    rng, missed = random.Random(0), set()
    with Load(url, token) as load:
        for _ in range(KILLS):
            load.wait_for_more()
            time.sleep(rng.uniform(0, 0.05))
            (server,) = supervisor.process.children()
            server.kill()
            missed |= spooled()
        load.wait_for_more()

        with ExitStack() as outage:
            if db.startswith("postgresql"):
                postgres = request.getfixturevalue("postgres")
                postgres.stop()
                outage.callback(postgres.start)
                assert load.http.get("/healthz").status_code == 503
            else:
                supervisor.process.suspend()
                outage.callback(supervisor.process.resume)
                supervisor.process.children()[0].kill()
            node.set_port("ionic_0", up=False)
            wait_for(lambda: len(spooled() - missed) >= 3, "the agent to spool")
            missed |= spooled()
        load.wait_for_more()
    agent.wait_for_output("INFO .*blocked")
    wait_for(lambda: not spooled(), "the agent to catch up", timeout=90)

    assert load.unanswered > KILLS
    for sender, acknowledged in load.acknowledged.items():
        # The last may have been stored while its answer was lost.
        assert ids_stored(db, sender)[::-1][: len(acknowledged)] == acknowledged
    times_stored = Counter(ids_stored(db, "n001"))
    assert {times_stored[each] for each in missed} == set(times_stored.values()) == {1}


def test_a_full_disk_acknowledges_no_report_that_it_did_not_store(db, tmp_path, request):
    def post():
        noise = [
            finding("warn", component=f"c{n}", message=os.urandom(900).hex()) for n in range(9)
        ]
        report = report_json(findings=noise, measurements=[{"metric": "m", "samples": [1]}])
        return server.operator.post("/api/v1/reports", json=report), report["id"].replace("-", "")

    with ExitStack() as stack:
        url, fill = stack.enter_context(database_on_small_disk(tmp_path, db, request))
        server = stack.enter_context(Server(tmp_path))

        answers = [post() for _ in range(3)]
        filler = fill()
        answers += [post() for _ in range(10)]
        refusal = answers[-1][0]
        assert (refusal.status_code, "Retry-After" in refusal.headers) == (503, True)
        assert re.search("disk is full|No space left", refusal.text)
        assert server.get("admission", nodes="n001")["admit"]
        filler.unlink()
        answers.append(post())

        assert {answer.status_code for answer, _ in answers} == {201, 503}
        assert answers[-1][0].status_code == 201
        assert ids_stored(url, "n001")[::-1] == [id for answer, id in answers if answer.is_success]
