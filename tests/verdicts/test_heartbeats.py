"""A heartbeat has the same effect on a node as the whole report that it replaces."""

import random
from collections import Counter

import pytest

from preflight.model.api import DrainPermissionRequest
from preflight.model.heartbeat import Heartbeat, digest_outline
from preflight.model.operator_overrides import Block, Silence
from preflight.model.units import to_datetime
from preflight_server.draining.decisions import decide_drain_request
from preflight_server.features.nodes import load_verdicts
from preflight_server.ingest import reports as ingest
from preflight_server.store import node_status, nodes
from preflight_server.store.reports import PreparedReport
from tests.support.draining import DrainingCluster
from tests.support.reports import finding, report

NODE = "n001"
GPUS = [{"pci": f"0000:0{slot}:00.0", "serial": f"5a0{slot}77aa"} for slot in range(3)]
SETTINGS = {"silent_after": 300, "auto_undrain": True, "drain_at_least": 99, "max_relapses": 99}


class Twins:
    """Two servers that hear the same from one node, of which one gets heartbeats."""

    def __init__(self, plain, brief):
        self.plain, self.brief, self.seq = plain, brief, 0
        self.link, self.ecc, self.boot, self.gpus, self.hold = "pass", None, 0, GPUS, None
        self._last_whole = None

    def check_run(self, **fields):
        self.seq += 2
        ecc = finding("fail" if self.ecc else "pass", "gpu.ecc", GPUS[0]["pci"], event=self.ecc)
        usual = {"findings": [finding(self.link), ecc], "inventory": {"gpus": self.gpus}}
        usual |= {"boot_id": str(self.boot), "seq": self.seq, "agent": {"hold": self.hold}}
        return report(NODE, **usual | fields)

    def send(self, sent, is_from_agent=True):
        brief, last = PreparedReport.from_report(sent), self._last_whole
        if is_from_agent and last and digest_outline(last) == digest_outline(sent):
            brief = Heartbeat.from_report(sent, last.id)
        elif is_from_agent and not sent.backlog:
            self._last_whole = sent
        outcomes = []
        for side, message in ((self.plain, PreparedReport.from_report(sent)), (self.brief, brief)):
            with side.database.write() as connection:
                outcomes += ingest.ingest_reports(side.fleet, connection, [message])
        assert outcomes[0] == outcomes[1]

    def on_both(self, action):
        assert action(self.plain) == action(self.brief)

    def operate(self, action, *arguments):
        self.on_both(lambda side: getattr(side.operator(NODE), action)(*arguments))


def everything_known(cluster):
    with cluster.database.read() as connection:
        stored, record = nodes.load(connection, [NODE])[NODE], node_status.load(connection, [NODE])
    passes = [(entry.passed, entry.skipped) for entry in stored.evidence.sightings]
    evidence = stored.evidence.with_changes(sightings=())  # they name different reports
    status = record[NODE].assessment, record[NODE].drain_state.drain
    logs = cluster.audit("state"), cluster.audit("drained"), cluster.audit("returned")
    verdicts = load_verdicts(cluster.fleet, [NODE])
    return evidence, passes, stored.last_report_at, status, logs, verdicts, cluster.slurm.reasons


def disturb(twins, rng):
    now, load_test = twins.plain.now, [finding("pass", "bench.gemm", "node")]
    hook = DrainPermissionRequest(report=twins.check_run(findings=[finding("fail")]))
    silence = Silence(check="rdma.link", owner="ada", reason="", until=to_datetime(now + 200))
    rng.choice(
        [
            lambda: setattr(twins, "link", rng.choice(["pass", "pass", "warn", "fail", "unknown"])),
            lambda: setattr(twins, "link", "fail" if twins.link == "pass" else "pass"),
            lambda: setattr(twins, "ecc", rng.choice([None, None, str(twins.seq)])),
            lambda: setattr(twins, "gpus", rng.choice([GPUS, GPUS, GPUS[:2]])),
            lambda: setattr(twins, "hold", rng.choice([None, None, "a GPU was reset"])),
            lambda: setattr(twins, "boot", twins.boot + 1),
            lambda: twins.send(twins.check_run(findings=load_test), is_from_agent=False),
            lambda: twins.send(twins.check_run(boot_id="clone"), is_from_agent=False),
            lambda: twins.send(twins.check_run(seq=max(twins.seq - 3, 0), backlog=True)),
            lambda: twins.send(hook.report.with_changes(seq=max(twins.seq - 3, 0)), False),
            lambda: twins.on_both(lambda side: decide_drain_request(side.fleet, hook)),
            lambda: twins.on_both(lambda side: side.wait(400)),
            lambda: twins.operate("block", Block(by="ada", reason="repair")),
            lambda: twins.operate("release", "repaired", rng.random() < 0.7),
            lambda: twins.operate("release", "repaired", True),
            lambda: twins.operate("retest"),
            lambda: twins.operate("silence", silence),
        ]
    )()


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["observe", "enforce"])
def test_heartbeats_and_whole_reports_leave_a_node_in_the_same_state(tmp_path, monkeypatch, mode):
    def counted(connection, beats, *times):
        steady = note_steady(connection, beats, *times)
        short_cuts[bool(steady)] += 1
        return steady

    short_cuts, note_steady, rng = Counter(), ingest._note_steady, random.Random(mode)
    monkeypatch.setattr(ingest, "_note_steady", counted)
    with (
        DrainingCluster(tmp_path / "plain", 1, mode=mode, **SETTINGS) as plain,
        DrainingCluster(tmp_path / "brief", 1, mode=mode, **SETTINGS) as brief,
    ):
        twins = Twins(plain, brief)
        for step in range(100):
            if step % 20 == 0:  # or it would soon be drained for good
                twins.link, twins.ecc, twins.gpus, twins.hold = "pass", None, GPUS, None
                twins.operate("release", "repaired", True)
            elif rng.random() < 0.4:
                disturb(twins, rng)
            twins.send(twins.check_run())
            twins.on_both(lambda side: side.wait(59))
            twins.on_both(everything_known)
    assert min(short_cuts[True], short_cuts[False]) > 5


def test_no_heartbeat_replaces_a_report_whose_action_has_changed():
    waiting, due = (report(findings=[finding("fail", action=a)]) for a in ("none", "reboot"))
    assert digest_outline(waiting) != digest_outline(due)
