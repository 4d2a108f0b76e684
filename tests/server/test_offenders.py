"""The record of faults, and the ranking that is made from it."""

import pytest
from sqlalchemy import event, func, select, update

from preflight.model.operator_overrides import Block, Silence
from preflight.model.questions.offenders import OffenderQuestion
from preflight.model.settings import Settings
from preflight.model.units import to_datetime
from preflight_server.features.offenders import rank_offenders
from preflight_server.ingest.operator_actions import OperatorActions
from preflight_server.ingest.reports import ingest_report, ingest_report_in
from preflight_server.ingest.server_context import Fleet
from preflight_server.ingest.status_updates import update_due_statuses
from preflight_server.store import audit, faults, tables
from preflight_server.store.database import open_database
from preflight_server.tasks.retention import prune
from tests.support.messages import in_order, mentions
from tests.support.reports import finding, report
from tests.support.server import Server

pytestmark = pytest.mark.usefixtures("db")

START, MINUTE, HOUR, DAY = 1_800_000_000, 60, 3600, 86400
GPU, OTHER_GPU = "0000:05:00.0", "0000:15:00.0"
BAD, SPARE, THIRD = "bad-0001", "spare-0002", "third-0003"


class Site:
    """A fleet with no HTTP, whose server is up all the time."""

    def __init__(self, database):
        self.now, self.database = START, database
        self.fleet = Fleet(database, Settings(), lambda: self.now)
        self.wait(0)

    def wait(self, seconds):
        self.now += seconds
        with self.database.write() as connection:
            clock = {"beat_at": self.now, "seconds_up": self.now - START}
            connection.execute(update(tables.uptime).values(clock))

    def send(self, node, *findings, after=MINUTE, gpus=None, **fields):
        self.wait(after)
        if gpus is not None:
            listed = [{"pci": address, "serial": serial} for address, serial in gpus.items()]
            fields["inventory"] = {"gpus": listed}
        ingest_report(self.fleet, report(node, findings=findings or [finding("pass")], **fields))

    def fail_once(self, node, *parts, **fields):
        for status in ("fail", "pass"):
            self.send(node, *(finding(status, "gpu.ecc", p) for p in parts), after=HOUR, **fields)

    def operator(self, node):
        return OperatorActions(self.fleet, node, "ada")

    def read(self, query, *arguments):
        with self.database.read() as connection:
            return query(connection, *arguments)

    def spans(self, node):
        found = self.read(faults.load_counted, [node], 0)
        return [(f.began_at - START, f.ended_at and f.ended_at - START) for f in found]

    def counts(self):
        return {entry.node: entry.faults for entry in self.answer().offenders}

    def answer(self, names=None):
        return rank_offenders(self.fleet, OffenderQuestion(nodes=names))


@pytest.fixture
def site(db):
    with open_database(db) as database:
        yield Site(database)


def risks(site):
    ranking, _ = site.read(faults.rank_offenders, site.now)
    return {entry.node: entry.risk for entry in ranking if entry.faults}


def test_many_checks_flaps_and_a_release_are_one_fault(site):
    down, up = ([finding(s), finding(s, "ainic.port", "0000:08:00.0")] for s in ("fail", "pass"))
    for findings in (down[:1], down, up, down):
        site.send("n1", *findings)
    site.operator("n1").release("tried again")
    site.send("n1", *down)
    site.send("n1", *up)
    site.send("n1", *down, after=11 * MINUTE)
    assert site.spans("n1") == [(60, 360), (1020, None)]
    (offender,) = site.answer().offenders
    assert (offender.state, offender.faults, offender.relapses) == ("blocked", 2, 1)
    assert risks(site) == {"n1": pytest.approx(2.5, abs=0.01)}


def test_blocks_pending_tests_missing_reports_and_boots_are_not_faults(site):
    site.operator("blocked").block(Block(by="ada", reason="recabling"))
    site.send("blocked", finding("fail"))
    site.send("held", finding("warn"), agent={"hold": "its job failed"})
    site.send("booted", finding("fail"), boot_id="a", seq=1, uptime=20)
    site.send("booted", boot_id="a", seq=2, uptime=80)
    site.send("imported", finding("fail"), imported=True)
    site.wait(DAY)
    update_due_statuses(site.fleet)
    assert site.counts() == {}
    assert "booted,held" in site.answer().basis.unseen[0]


def test_a_failure_that_outlasts_boots_is_one_fault(site):
    site.send("n1", finding("fail"), boot_id="a", seq=1, uptime=20)
    site.send("n1", finding("fail"), after=HOUR, boot_id="a", seq=2)
    site.send("n1", finding("fail"), boot_id="b", seq=1, uptime=20)
    site.send("n1", finding("fail"), after=HOUR, boot_id="b", seq=2)
    assert site.spans("n1") == [(3660, None)]


def test_silencing_withdraws_a_fault_until_the_silence_ends(site):
    site.send("n1", finding("fail"))
    site.operator("n1").silence(
        Silence(check="rdma.*", owner="ada", until=to_datetime(START + HOUR))
    )
    site.send("n1", finding("fail"))
    assert site.counts() == {}
    (unseen,) = site.answer().basis.unseen
    assert mentions(unseen, 1, "rdma.link", "silenced")
    site.send("n1", finding("fail"), after=HOUR)
    assert site.spans("n1") == [(3720, None)]


def test_a_check_that_fails_on_many_nodes_at_once_counts_against_none(site):
    site.send("own", finding("fail", "host.memory", "node"))
    for name in "abcd":
        site.send(name, finding("fail"))
    assert len(site.counts()) == 5
    site.send("e", finding("fail"))
    assert site.counts() == {"own": 1}
    assert mentions(site.answer().basis.unseen[-1], 5, "rdma.link", "many")
    site.send("a")
    site.send("a", finding("fail", "host.memory", "node"))
    assert site.counts() == {"own": 1, "a": 1}


def test_exposure_is_the_time_in_which_a_fault_could_have_begun(site):
    assert site.read(faults.load_exposure, None, site.now) == (0, 0)
    for status, after in (("pass", 0), ("fail", 100), ("pass", 1000), ("pass", 20)):
        site.send("n1", finding(status), after=after)
    site.wait(DAY)
    update_due_statuses(site.fleet)
    site.send("n1")
    site.send("n1", after=3)
    site.send("n2")
    site.send("n2", after=7)
    assert site.read(faults.load_exposure, ["n1"], site.now) == (1, 123)
    assert site.read(faults.load_exposure, None, site.now) == (1, 130)


def test_a_report_that_changes_nothing_touches_no_record(site):
    statements = []
    for node, status in (("well", "pass"), ("ill", "fail")):
        site.send(node, finding(status), gpus={GPU: f"{node}-0001"})
    with site.database.write() as connection:
        event.listen(connection, "before_cursor_execute", lambda *call: statements.append(call[2]))
        for node, status in (("well", "pass"), ("ill", "fail")):
            inventory = {"gpus": [{"pci": GPU, "serial": f"{node}-0001"}]}
            again = report(node, findings=[finding(status)], inventory=inventory)
            ingest_report_in(site.fleet, connection, again)
    assert statements
    assert [
        s for s in statements if any(f" {t}" in s for t in ("faults", "watches", "stays"))
    ] == []


def test_faults_leave_with_a_part_and_arrive_with_it(site):
    site.send("b", gpus={GPU: THIRD})
    site.fail_once("a", GPU, gpus={GPU: BAD, OTHER_GPU: "other-0004"})
    site.fail_once("a", GPU, OTHER_GPU)  # a fault of two parts follows neither
    site.send("a", gpus={GPU: "other-0004"})  # it fell off the bus, and its neighbour moved up
    assert site.counts() == {"a": 2}

    site.send("a", gpus={GPU: SPARE, OTHER_GPU: "other-0004"})
    answer = site.answer()
    assert mentions(answer.offenders[0].reasons[-1], 1, BAD, "replaced")
    assert mentions(answer.basis.unseen[-1], "a,", "serial")
    entry = site.read(audit.load_page, ["a"], 1, None).audit[0]
    assert entry.kind == "part"
    assert in_order(entry.message, GPU, SPARE, BAD)

    site.send("b", gpus={GPU: BAD})
    assert site.counts() == {"a": 1, "b": 1}
    (new_host,) = site.answer(["b"]).offenders
    (reason,) = new_host.reasons
    assert (new_host.rank, mentions(reason, 1, "from a", BAD)) == (2, True)
    assert risks(site).keys() == {"a", "b"}


def test_a_part_that_vanishes_as_it_fails_is_still_known(site):
    site.send("a", inventory={"nics": [{"name": "mlx5_0", "pci": GPU, "serial": BAD}]})
    site.send("a", finding("fail", component="mlx5_0:2"), inventory={})
    site.send("b", inventory={"nics": [{"name": "mlx5_7", "serial": BAD}]})
    assert site.counts() == {"b": 1, "a": 0}


def test_a_node_cannot_plant_or_lift_faults_with_anothers_serial(site):
    site.fail_once("owner", GPU, gpus={GPU: BAD})
    site.fail_once("liar", GPU, gpus={GPU: BAD})
    site.fail_once("liar", GPU)
    site.send("liar", gpus={})
    site.send("owner", gpus={GPU: None})  # as during a reset
    site.send("owner", gpus={GPU: BAD})
    assert site.counts() == {"liar": 2, "owner": 1}
    assert mentions(site.answer().basis.unseen[-1], "liar,owner", "serial")


def test_placeholder_serials_and_duplicate_node_names_move_no_faults(site):
    site.fail_once("a", GPU, gpus={GPU: "00000000"})
    site.send("a", gpus={GPU: SPARE})
    site.fail_once("twin", GPU, gpus={GPU: BAD}, machine_id="1", boot_id="1", seq=1)
    for seq in (2, 3):
        site.send("twin", gpus={GPU: THIRD}, machine_id="2", boot_id="2", seq=seq, after=1)
        site.send("twin", gpus={GPU: BAD}, machine_id="1", boot_id="1", seq=seq, after=1)
    kinds = [entry.kind for entry in site.read(audit.load_page, None, 99, None).audit]
    assert kinds.count("part") == 1  # before the first machine reported again
    site.send("twin", gpus={GPU: BAD}, machine_id="1", boot_id="1", seq=4, after=HOUR)
    assert site.counts() == {"a": 1, "twin": 1}


def test_what_has_ended_is_kept_for_a_year(site):
    def rows(connection):
        kept = tables.faults, tables.exposure_periods, tables.part_periods
        return [connection.scalar(select(func.count()).select_from(table)) for table in kept]

    site.fail_once("a", GPU, gpus={GPU: BAD})
    site.send("a", finding("fail"), gpus={GPU: SPARE}, after=HOUR)
    for days, left in ((364, [2, 1, 2]), (2, [1, 0, 1])):
        site.wait(days * DAY)
        prune(site.fleet)
        assert site.read(rows) == left


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path, anyone_may_read=True) as running:
        yield running


def test_the_route_and_the_page_rank_filter_and_paginate(server):
    assert mentions(server.operator.get("/offenders").text, "no fault")
    for name in ("n1", "n2", "n3"):
        server.post(name, findings=[finding("fail", component="<b>")])
    server.operator.post("/api/v1/nodes/n2/retire")
    first = server.get("offenders", limit=1)
    rest = server.get("offenders", cursor=first["next"])
    assert [entry["node"] for entry in first["offenders"] + rest["offenders"]] == ["n3", "n1"]
    assert (first["total"], rest["next"]) == (2, None)

    named = server.operator.post("/api/v1/offenders", json={"nodes": "n[2,9]"}).json()
    assert [entry["node"] for entry in named["offenders"]] == ["n2"]
    (unseen,) = named["basis"]["unseen"]
    assert mentions(unseen, "n9")
    for path in ("/api/v1/offenders", "/offenders"):
        refusal = server.operator.get(path, params={"nodes": "n[1"})
        assert (refusal.status_code, "n[001-064]" in refusal.text) == (422, True)
    assert "rdma.link &lt;b&gt;" in server.operator.get("/offenders").text
