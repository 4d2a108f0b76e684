"""What must hold with no setting changed: on a full disk, an open network, or with a noisy node."""

import fcntl
import json
import os
import re
import socket
import socketserver
import sqlite3
import ssl
import threading
import time
import unicodedata
from contextlib import ExitStack, closing, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import httpx
import pytest
from sqlalchemy import event, func, insert, select, update

from preflight import PreflightError
from preflight.model.report import Finding, clip
from preflight.model.settings import Settings
from preflight.scheduler.slurm.node import parse_nodes
from preflight_agent import healthcheck, switches
from preflight_agent.hooks.listener import serve_hooks
from preflight_cli.main import run as run_command
from preflight_server.http.serving import require_loopback
from preflight_server.ingest.fleet import Fleet
from preflight_server.store import audit, part_history, tables, uptime
from preflight_server.store.database import open_database
from preflight_server.tasks import runner, webhook
from preflight_server.tasks.retention import DAY, prune
from tests.support.certificates import make_certificates
from tests.support.disks import small_disk
from tests.support.postgres import UNPRIVILEGED
from tests.support.processes import REPO, preflight, run, wait_for
from tests.support.reports import finding, report, report_json
from tests.support.server import Server, database_url

STATES = (
    "/healthz",
    "/api/v1/admission?nodes=n001",
    "/api/v1/nodes",
    "/api/v1/selection?count=1",
    "/",
)
SILENT_AFTER = 60
SETTINGS = {"silent_after": SILENT_AFTER, "rate_limit": 0, "anyone_may_read": True}
on_both_databases = pytest.mark.usefixtures("db")


@pytest.fixture
def fleet(tmp_path):
    """With no background tasks, and a clock that stands at `fleet.now`."""
    with open_database(database_url(tmp_path)) as database:
        made = Fleet(database, Settings(), lambda: made.now)
        made.now = 1_800_000_000.0
        yield made


def log(fleet, *messages, kind="drained"):
    with fleet.database.write() as connection:
        for number, message in enumerate(messages):
            audit.append(connection, fleet.now, kind, f"n{number:03}", message)


def logged(fleet):
    with fleet.database.read() as connection:
        return audit.page(connection, None, 10_000, None).audit[::-1]


# A server that cannot write


@pytest.fixture
def hurry(monkeypatch):
    monkeypatch.setattr(runner, "CHORE_SECONDS", 0.05)
    monkeypatch.setattr("preflight_server.tasks.heartbeat.LONGEST_GRACE_SECONDS", 0.2)


def post_noise(server):
    noise = [finding("pass", component=str(n), message=os.urandom(900).hex()) for n in range(200)]
    return server.operator.post("/api/v1/reports", json=report_json(findings=noise)).status_code


def answers(*servers):
    return {server.operator.get(path).status_code for server in servers for path in STATES}


def assert_outage_and_recovery(servers, repair):
    wait_for(lambda: answers(*servers) == {503}, "every answer to be refused")
    for server in servers:
        assert "preflight_database_writable 0" in server.operator.get("/metrics").text
        for _ in range(SILENT_AFTER // 5 + 1):  # in steps that a running clock would count
            server.set_date_ahead(5)
            time.sleep(0.05)
    assert answers(*servers) == {503}
    repair()
    wait_for(lambda: answers(*servers) == {200}, "recovery, with no report to prompt it")
    assert {server.state() for server in servers} == {"healthy"}


@pytest.mark.parametrize("pragma", ["query_only = 1", "max_page_count = 1"])
@pytest.mark.slow
def test_a_server_that_cannot_store_reports_stops_vouching_until_it_can(tmp_path, hurry, pragma):
    """The second lets small writes through. Only the follower is sent reports."""
    setting = "query_only = 0"
    with (
        Server(tmp_path, **SETTINGS) as leader,
        Server(tmp_path, **SETTINGS) as follower,
    ):
        follower.post(findings=[finding("pass")])

        def configure(connection, *_):
            connection.executescript(f"PRAGMA {setting}")

        def repair():
            nonlocal setting
            setting = "query_only = 0; PRAGMA max_page_count = 1000000"

        setting = pragma
        for server in (leader, follower):
            event.listen(server.database._backend.engine, "checkout", configure)
        assert post_noise(follower) == 503
        assert_outage_and_recovery([leader, follower], repair)


def test_a_write_lock_that_is_never_free_is_an_outage(tmp_path, hurry, monkeypatch):
    monkeypatch.setattr(uptime, "LONGEST_COUNTED_GAP", 0.5)
    with (
        Server(tmp_path, **SETTINGS) as server,
        closing(sqlite3.connect(tmp_path / "server.db", timeout=10)) as other,
    ):
        server.post(findings=[finding("pass")])
        other.execute("BEGIN IMMEDIATE")
        assert_outage_and_recovery([server], other.rollback)


@pytest.mark.slow
def test_a_full_disk_is_an_outage(tmp_path, db, hurry, request):
    with ExitStack() as stack:
        postgres = request.getfixturevalue("postgres") if db.startswith("postgres") else None
        (disk := (postgres.folder if postgres else tmp_path) / "full-disk").mkdir()
        fill = stack.enter_context(small_disk(disk, mib=16))
        url = f"sqlite:///{disk}/server.db"
        if postgres:
            os.chown(disk, UNPRIVILEGED["user"], UNPRIVILEGED["group"])
            postgres.execute(f"CREATE TABLESPACE full_disk LOCATION '{disk}'")
            stack.callback(postgres.execute, "DROP TABLESPACE full_disk")
            url = postgres.empty_database(options="TEMPLATE migrated TABLESPACE full_disk")
            stack.callback(postgres.drop, url)
        (tmp_path / "database-url").write_text(url)
        leader, follower = (stack.enter_context(Server(tmp_path, **SETTINGS)) for _ in range(2))
        follower.post(findings=[finding("pass")])
        filler = fill()
        wait_for(lambda: post_noise(follower) == 503, "the disk to take no more")
        assert_outage_and_recovery([leader, follower], filler.unlink)


# Plain HTTP


@pytest.mark.parametrize("host", ["0.0.0.0", "0", "::", "192.0.2.1"])
def test_plain_http_beyond_loopback_is_refused_before_a_database_is_made(host, tmp_path, capsys):
    assert run_command(["server", "--host", host, "--db", f"sqlite:///{tmp_path}/new.db"]) == 2
    assert {"tls_cert", "insecure_http"} <= set(capsys.readouterr().err.split())
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "localhost", "::1"])
def test_loopback_needs_no_tls(host):
    require_loopback(host)


@pytest.mark.slow
def test_the_manuals_steps_turn_the_shipped_settings_into_a_tls_server(tmp_path, processes):
    etc = make_certificates(tmp_path / "etc")
    shipped = (REPO / "deploy/config/server.toml").read_text().replace("0.0.0.0", "127.0.0.1")
    (etc / "server.toml").write_text(shipped.replace("/etc/preflight", str(etc)))
    guide = (REPO / "docs/guides/install-on-slurm.md").read_text()
    step = re.search("^sed .*", guide, re.M)[0]
    assert run("sh", "-c", step.replace("/etc/preflight", str(etc))).returncode == 0
    assert re.search("^host =", (etc / "server.toml").read_text(), re.M)
    env = {"PREFLIGHT_CONFIG": etc / "server.toml", "PREFLIGHT_SLURM": "false"}
    port = processes.start_server(env=env)[1].rpartition(":")[2]
    trust = ssl.create_default_context(cafile=etc / "ca.pem")
    assert httpx.get(f"https://localhost:{port}/healthz", verify=trust, trust_env=False).is_success


# Folders and locks


def start_agent(folder):
    return serve_hooks(folder, SimpleNamespace())


def lead(folder):
    with open_database(f"sqlite:///{folder}/server.db") as database:
        assert database.take_lead()


def enter(context):
    with context as value:
        return value


FIRST_COMMANDS = {
    "token": lambda folder: run_command(["token", "create", "--role", "reader"]),
    "server": lead,
    "agent": lambda folder: enter(start_agent(folder)),
    "healthcheck": lambda folder: enter(healthcheck.exclusive_run(folder)),
    "pause": lambda folder: switches.pause(folder, 1),
    "off": lambda folder: switches.switch_off(folder, ""),
}


@pytest.mark.parametrize("command", FIRST_COMMANDS)
def test_folders_and_locks_are_private_whichever_command_is_first(command, tmp_path, monkeypatch):
    monkeypatch.setenv("PREFLIGHT_STATE_DIR", str(folder := tmp_path / "new/state"))
    FIRST_COMMANDS[command](folder)
    made = folder.parent, folder, *folder.glob("*.lock"), *folder.glob("*.db")
    assert [path for path in made if path.stat().st_mode & 0o077] == []


def test_a_lock_on_what_anyone_can_open_stops_nothing(tmp_path):
    tmp_path.chmod(0o755)
    with ExitStack() as stack:
        for path in (tmp_path, healthcheck.__file__):
            stack.callback(os.close, held := os.open(path, os.O_RDONLY))
            fcntl.flock(held, fcntl.LOCK_SH)
        lead(tmp_path)
        assert enter(healthcheck.exclusive_run(tmp_path / "server.db/unwritable")) is None
        with start_agent(tmp_path), pytest.raises(PreflightError):
            enter(start_agent(tmp_path))


def test_an_agent_of_the_first_release_keeps_its_socket(tmp_path):
    with socket.socket(socket.AF_UNIX) as old:
        old.bind(str(tmp_path / "agent.sock"))
        old.listen()
        with pytest.raises(PreflightError):
            enter(start_agent(tmp_path))


# The webhook


@contextmanager
def running(server):
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        raw = self.rfile.read(int(self.headers["Content-Length"]))
        status = self.server.answer(raw)
        self.server.taken += [json.loads(raw)] * (status == 200)
        self.send_response(status)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver(fleet, monkeypatch):
    """`flush` runs the webhook, skipping its pauses, and gives the ids that have arrived."""
    monkeypatch.setattr(webhook, "RATE_LIMIT_WAITS", (0, 0))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)

    def flush(turns=40):
        for _ in range(turns):
            server.hook.deliver()
            fleet.now += webhook.LONGEST_PAUSE_SECONDS
        return [entry["id"] for body in server.taken for entry in body.get("audit", ())]

    def aim(url):
        fleet.settings = Settings(webhook=url)
        server.hook = webhook.Webhook(fleet)

    with running(HTTPServer(("127.0.0.1", 0), Receiver)) as server:
        server.taken, server.answer, server.flush, server.aim = [], lambda _: 200, flush, aim
        aim(f"http://127.0.0.1:{server.server_port}/hook")
        yield server


@on_both_databases
def test_a_mass_drain_fits_the_receivers_and_its_alert_goes_first(fleet, receiver):
    log(fleet, *["pf:rdma.link ionic_3: port 1 is DOWN (Polling), expected ACTIVE"] * 200)
    log(fleet, "\N{FIRE}" * 2000, "&" * 2000)
    log(fleet, "the budget has tripped", kind="alert")
    assert 203 in receiver.flush(1)
    assert sorted(receiver.flush()) == list(range(1, 204))
    for body in receiver.taken:
        assert len(json.dumps(body, ensure_ascii=False).encode("utf-16")) < 28_000
        assert len(body["text"]) <= 4000
        assert len(body["text"].splitlines()) == len(body["audit"])


@pytest.mark.parametrize("status", [400, 403, 413, 500])
def test_one_refused_entry_holds_back_no_other(fleet, receiver, status):
    receiver.answer = lambda raw: status if b"poison" in raw else 200
    log(fleet, "one", "two", "poison", "four", "five")
    assert receiver.flush() == [1, 2, 4, 5]


@pytest.mark.slow
def test_a_receiver_that_refuses_unknown_fields_gets_every_entry_as_text(fleet, receiver):
    receiver.answer = lambda raw: 200 if json.loads(raw).keys() == {"text"} else 400
    log(fleet, *(f"fault-{number}" for number in range(50)))
    receiver.flush()
    text = " ".join(body["text"] for body in receiver.taken)
    assert re.findall(r"fault-(\d+)", text) == [str(number) for number in range(50)]


@pytest.mark.parametrize("status", [400, 404, 429, 500, 503])
@pytest.mark.slow
def test_an_outage_of_the_receiver_loses_nothing(fleet, receiver, status):
    for failures in (1, 2, 3, 4, 9):  # so that it ends at each step of a retry
        statuses = iter([status] * failures)
        receiver.answer = lambda _, statuses=statuses: next(statuses, 200)
        log(fleet, "one", "two")
        receiver.flush(failures + 2)
    assert receiver.flush(1) == list(range(1, 11))


class Socks5(socketserver.StreamRequestHandler):
    """Whatever name is asked for, it answers as the receiver."""

    def handle(self):
        self.rfile.read(self.rfile.read(2)[1])
        self.wfile.write(b"\5\0")
        self.rfile.read(self.rfile.read(5)[4] + 2)
        self.wfile.write(b"\5\0\0\1" + bytes(6))
        Receiver(self.request, self.client_address, self.server.receiver)


def test_the_webhook_goes_through_a_socks_proxy_despite_ipv6_ranges(fleet, receiver, monkeypatch):
    with running(socketserver.TCPServer(("127.0.0.1", 0), Socks5)) as proxy:
        proxy.receiver, address = receiver, f"127.0.0.1:{proxy.server_address[1]}"
        monkeypatch.setenv("no_proxy", "fd00::/8, 10.0.0.0/8,.site.invalid")
        receiver.aim("http://chat.invalid/hook")
        log(fleet, "one")
        monkeypatch.setenv("all_proxy", f"socks4://{address}")
        assert receiver.flush(1) == []
        monkeypatch.setenv("all_proxy", f"socks5h://{address}")
        assert receiver.flush(1) == [1]
    direct = "[fd00::1]:80", "10.1.2.3", "chat.site.invalid", "localhost"
    assert {webhook._proxy_for(f"http://{host}/") for host in direct} == {None}


# The audit log


def count(fleet, table):
    with fleet.database.read() as connection:
        return connection.scalar(select(func.count()).select_from(table))


@on_both_databases
def test_churning_serial_numbers_fill_no_table(fleet):
    for turn in range(6):
        nics = [{"name": f"nic{n}", "serial": f"SN{turn}-{n:05}"} for n in range(200)]
        fleet.ingest(report(findings=[finding("pass")], inventory={"nics": nics}))
    assert count(fleet, tables.audit) <= audit.MAX_PER_HOUR + 1
    assert count(fleet, tables.stays) == 200 + part_history.MAX_ENDED


def test_a_flapping_node_silences_only_its_own_entries_for_an_hour(fleet):
    for status in ("pass", "fail") * audit.MAX_PER_HOUR:
        fleet.ingest(report("n000", findings=[finding(status)]))
    assert len(logged(fleet)) == audit.MAX_PER_HOUR
    fleet.ingest(report("n001", findings=[finding("fail")]))
    for _ in range(audit.MAX_PER_HOUR + 1):
        log(fleet, "released", kind="operator")
    fleet.now += audit.HOUR
    fleet.ingest(report("n000", findings=[finding("pass")]))
    assert len(logged(fleet)) == 2 * audit.MAX_PER_HOUR + 3


def prune_after(fleet, days, is_running=True):
    fleet.now += days * DAY
    with fleet.database.write() as connection:
        longer = tables.uptime.c.seconds_up + days * DAY * is_running
        connection.execute(update(tables.uptime).values(seconds_up=longer))
    while prune(fleet):
        pass
    return [entry.id for entry in logged(fleet)]


@on_both_databases
def test_the_audit_log_is_pruned_once_sent_or_long_overdue(fleet, receiver):
    log(fleet, "sent")
    receiver.flush(1)
    log(fleet, "unsent", "the last")
    assert prune_after(fleet, 364) == [1, 2, 3]
    assert prune_after(fleet, 2) == [2, 3]
    assert prune_after(fleet, 30) == [3]


@on_both_databases
def test_a_wrong_date_prunes_no_audit_entry(fleet):
    prune_after(fleet, 400)
    for status in ("pass", "fail"):
        fleet.ingest(report(findings=[finding(status)]))
    assert prune_after(fleet, 4000, is_running=False) == [1, 2]
    assert prune_after(fleet, 366) == [2]


# Invisible characters

INVISIBLE = "\u202e\u2066\u200b\u200d\u2028\u2029\ufeff\u00ad\u061c\U000e0041"
ORDINARY = "45 °C, 3 µs, Größe, 节点, שלום, می\u200cخواهم, 👩\u200d💻"  # noqa: RUF001


def invisible_in(text):
    return [c for c in text if unicodedata.category(c) in ("Cf", "Zl", "Zp")]


def test_invisible_characters_are_removed_and_ordinary_text_is_kept():
    text = f"a{INVISIBLE}b" + "c".join(INVISIBLE)
    reason = parse_nodes(f"NodeName=n1\n   State=DRAIN\n   Reason={text}\n")["n1"].reason
    message = Finding(**finding("fail", message=text)).message
    assert invisible_in(clip(text) + message + reason) == []
    assert clip(ORDINARY) == Finding(**finding("fail", message=ORDINARY)).message == ORDINARY


def test_invisible_characters_already_stored_reach_no_webhook(fleet, receiver):
    row = {"time": 0, "kind": "state", "actor": INVISIBLE, "message": f"@all {INVISIBLE}"}
    with fleet.database.write() as connection:
        connection.execute(insert(tables.audit), row)
    assert receiver.flush(1) == [1]
    assert invisible_in(json.dumps(receiver.taken, ensure_ascii=False)) == []


@pytest.mark.slow
def test_invisible_characters_already_stored_reach_no_page_or_terminal(server):
    server.post(findings=[finding("fail", message="Größe MARK")])
    with server.database.write() as connection:
        for column in (tables.faults.c.why, tables.services.c.assessment, tables.nodes.c.evidence):
            planted = func.replace(column, "MARK", INVISIBLE)
            connection.execute(update(column.table).values({column: planted}))
    env = {"PREFLIGHT_SERVER": server.url, "PREFLIGHT_TOKEN": server.token("reader")}
    (browser := server.client()).post("/signin", data={"token": env["PREFLIGHT_TOKEN"]})
    shown = [browser.get(path).text for path in ("/admission?nodes=n001", "/nodes/n001")]
    shown += [preflight("admit", "n001", *flags, env=env).stdout for flags in ([], ["--json"])]
    assert [("Größe" in text, invisible_in(text)) for text in shown] == [(True, [])] * 4
