"""The audit log and its webhook: delivery, limits, pruning and invisible characters."""

import json
import os
import re
import socketserver
import threading
import unicodedata
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from sqlalchemy import func, insert, select, update

from preflight.model.base_record import clip
from preflight.model.report import Finding
from preflight.model.settings import Settings
from preflight.scheduler.slurm.node import parse_nodes
from preflight_server.ingest.reports import ingest_report
from preflight_server.ingest.server_context import Fleet
from preflight_server.store import audit, part_history, tables
from preflight_server.store.database import open_database
from preflight_server.tasks import webhook
from preflight_server.tasks.retention import DAY, prune
from tests.support.processes import preflight
from tests.support.reports import finding, report
from tests.support.server import database_url

on_both_databases = pytest.mark.usefixtures("db")


@pytest.fixture
def fleet(tmp_path):
    """Return a fleet with no background tasks, whose clock reads `fleet.now`."""
    with open_database(database_url(tmp_path)) as database:
        created = Fleet(database, Settings(), lambda: created.now)
        created.now = 1_800_000_000.0
        yield created


def log(fleet, *messages, kind="drained"):
    with fleet.database.write() as connection:
        for number, message in enumerate(messages):
            audit.append(connection, fleet.now, kind, f"n{number:03}", message)


def audit_entries(fleet):
    with fleet.database.read() as connection:
        return audit.load_page(connection, None, 10_000, None).audit[::-1]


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
        self.server.received += [json.loads(raw)] * (status == 200)
        self.send_response(status)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver(fleet, monkeypatch):
    """Start a webhook receiver. Its `flush` delivers entries, and returns the ids received."""
    monkeypatch.setattr(webhook, "RATE_LIMIT_WAITS", (0, 0))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)

    def flush(turns=40):
        for _ in range(turns):
            server.hook.deliver()
            fleet.now += webhook.LONGEST_PAUSE_SECONDS
        return [entry["id"] for body in server.received for entry in body.get("audit", ())]

    def set_url(url):
        fleet.settings = Settings(webhook=url)
        server.hook = webhook.Webhook(fleet)

    with running(HTTPServer(("127.0.0.1", 0), Receiver)) as server:
        server.received, server.answer, server.flush, server.set_url = (
            [],
            lambda _: 200,
            flush,
            set_url,
        )
        set_url(f"http://127.0.0.1:{server.server_port}/hook")
        yield server


@on_both_databases
@pytest.mark.slow
def test_a_mass_drain_fits_the_receivers_and_its_alert_goes_first(fleet, receiver):
    log(fleet, *["pf:rdma.link ionic_3: port 1 is DOWN (Polling), expected ACTIVE"] * 200)
    log(fleet, "\N{FIRE}" * 2000, "&" * 2000)
    log(fleet, "the budget has tripped", kind="alert")
    assert 203 in receiver.flush(1)
    assert sorted(receiver.flush()) == list(range(1, 204))
    for body in receiver.received:
        assert len(json.dumps(body, ensure_ascii=False).encode("utf-16")) < 28_000
        assert len(body["text"]) <= 4000
        assert len(body["text"].splitlines()) == len(body["audit"])


def test_the_webhook_is_told_the_action(fleet, receiver):
    ingest_report(fleet, report(findings=[finding("fail", "gpu.ecc", action="replace")]))
    receiver.flush(1)
    (body,) = receiver.received
    assert ([entry["action"] for entry in body["audit"]], "replace" in body["text"]) == (
        ["replace"],
        True,
    )


@pytest.mark.parametrize("status", [400, 403, 413, 500])
@pytest.mark.slow
def test_one_refused_entry_does_not_delay_the_others(fleet, receiver, status):
    receiver.answer = lambda raw: status if b"poison" in raw else 200
    log(fleet, "one", "two", "poison", "four", "five")
    assert receiver.flush() == [1, 2, 4, 5]


@pytest.mark.slow
def test_a_receiver_that_refuses_unknown_fields_gets_every_entry_as_text(fleet, receiver):
    receiver.answer = lambda raw: 200 if json.loads(raw).keys() == {"text"} else 400
    log(fleet, *(f"fault-{number}" for number in range(50)))
    receiver.flush()
    text = " ".join(body["text"] for body in receiver.received)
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
    """A SOCKS proxy that answers as the receiver, whatever host is asked for."""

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
        receiver.set_url("http://chat.invalid/hook")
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
@pytest.mark.slow
def test_ever_changing_serial_numbers_fill_no_table(fleet):
    for turn in range(6):
        nics = [{"name": f"nic{n}", "serial": f"SN{turn}-{n:05}"} for n in range(200)]
        ingest_report(fleet, report(findings=[finding("pass")], inventory={"nics": nics}))
    assert count(fleet, tables.audit) <= audit.MAX_PER_HOUR + 1
    assert count(fleet, tables.part_periods) == 200 + part_history.MAX_ENDED_PERIODS


def test_a_flapping_node_has_only_its_own_entries_dropped_for_an_hour(fleet):
    for status in ("pass", "fail") * audit.MAX_PER_HOUR:
        ingest_report(fleet, report("n000", findings=[finding(status)]))
    assert len(audit_entries(fleet)) == audit.MAX_PER_HOUR
    ingest_report(fleet, report("n001", findings=[finding("fail")]))
    for _ in range(audit.MAX_PER_HOUR + 1):
        log(fleet, "released", kind="operator")
    fleet.now += audit.HOUR
    ingest_report(fleet, report("n000", findings=[finding("pass")]))
    assert len(audit_entries(fleet)) == 2 * audit.MAX_PER_HOUR + 3


def prune_after(fleet, days, is_running=True):
    fleet.now += days * DAY
    with fleet.database.write() as connection:
        longer = tables.uptime.c.seconds_up + days * DAY * is_running
        connection.execute(update(tables.uptime).values(seconds_up=longer))
    while prune(fleet):
        pass
    return [entry.id for entry in audit_entries(fleet)]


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
        ingest_report(fleet, report(findings=[finding(status)]))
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
    assert invisible_in(json.dumps(receiver.received, ensure_ascii=False)) == []


@pytest.mark.slow
def test_invisible_characters_already_stored_reach_no_page_or_terminal(server):
    server.post(findings=[finding("fail", message="Größe MARK")])
    with server.database.write() as connection:
        for column in (
            tables.faults.c.why,
            tables.node_statuses.c.assessment,
            tables.nodes.c.evidence,
        ):
            planted = func.replace(column, "MARK", INVISIBLE)
            connection.execute(update(column.table).values({column: planted}))
    env = {"PREFLIGHT_SERVER": server.url, "PREFLIGHT_TOKEN": server.token("reader")}
    (browser := server.client()).post("/signin", data={"token": env["PREFLIGHT_TOKEN"]})
    shown = [browser.get(path).text for path in ("/admission?nodes=n001", "/nodes/n001")]
    shown += [preflight("admit", "n001", *flags, env=env).stdout for flags in ([], ["--json"])]
    assert [("Größe" in text, invisible_in(text)) for text in shown] == [(True, [])] * 4
