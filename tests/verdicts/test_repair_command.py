"""Resets, power cycles and tickets go to the site's command, which really runs here."""

import json
import sys
import tarfile
from pathlib import Path

import pytest

from preflight.model.errors import PreflightError
from preflight.model.settings import Settings
from preflight_server.draining.repairer import check_repair_settings
from tests.support.lifecycle import address
from tests.support.repairing import Crash
from tests.support.reports import finding
from tests.support.site import quoted, write_script

EVERYTHING = ["reboot", "reset", "power-cycle", "inspect", "replace"]
MESSAGE = "$(touch x); `id` \"quoted\" 'too' --flag"


@pytest.fixture
def calls(tmp_path):
    """Return a function that lists the arguments and the request of each call so far."""

    def read():
        lines = file.read_text().splitlines()
        return list(zip(map(str.split, lines[::2]), map(json.loads, lines[1::2]), strict=True))

    (file := tmp_path / "calls").touch()
    return read


@pytest.fixture
def start(start_repairing, tmp_path):
    def start_with(then="", **settings):
        record = f'{{ echo "$1 $2"; cat "$3"; echo; }} >>{quoted(tmp_path / "calls")}\n{then}'
        command = [str(write_script(tmp_path / "repair", record))]
        return start_repairing(**{"repair": EVERYTHING, "repair_command": command} | settings)

    return start_with


def report_gpu(site, action=None, **fields):
    """Send a report in which one GPU needs this action, or passes."""
    result = finding("fail" if action else "pass", "gpu.state", address(0), action=action, **fields)
    site.now += 1
    site.post("n002", **site["n002"].report(findings=[result | {"message": MESSAGE}]))


def test_a_ticket_is_opened_once_even_for_a_busy_node_and_holds_no_place(start, calls):
    site = start(max_repairs=1)
    site.slurm.occupy("n002")
    report_gpu(site, "replace")
    site.lose_gpu("n003")
    site.settle()
    site.restart(**site.settings)
    site.settle()

    ((arguments, request),) = calls()
    (attempt,) = site.detail("n002").drain.repairs
    assert (arguments, attempt.status) == (["replace", "n002"], "done")
    assert (request["id"], request["node"], request["action"]) == (attempt.id, "n002", "replace")
    assert (request["problem"]["component"], request["problem"]["message"]) == (address(0), MESSAGE)
    assert site.slurm.reboots == ["n003"]


def test_the_command_is_given_the_part_and_the_evidence(start, calls, tmp_path):
    kept = tmp_path / "kept.tar.gz"
    site = start(f'cp "$(dirname "$3")"/*.tar.gz {quoted(kept)}')
    report_gpu(site, "replace")
    site.upload_snapshot("n002", "gpu.state", address(0))
    site.wait()
    ((_, request),) = calls()
    gpu = site["n002"].gpus[address(0)]
    assert (request["part"]["pci"], request["part"]["serial"]) == (address(0), gpu.serial)
    assert not Path(request["evidence"]).exists()
    with tarfile.open(kept) as archive:
        assert gpu.serial.encode() in archive.extractfile("history.txt").read()


def test_two_failed_reboots_lead_to_a_ticket(start, calls):
    site = start()
    site.lose_gpu("n002")
    for _ in range(2):
        site.settle("n002")
        site.boot("n002", is_cured=False)
    site.settle("n002")
    assert site.tried("n002") == [("reboot", "failed"), ("reboot", "failed"), ("inspect", "done")]
    assert [arguments for arguments, _ in calls()] == [["inspect", "n002"]]


def test_only_the_listed_actions_reach_the_command(start, calls):
    site = start(repair=["reboot", "replace"])
    report_gpu(site, "power-cycle")
    assert (list(site.settle()), calls()) == (["n002"], [])


@pytest.mark.parametrize(("action", "status"), [("reset", "testing"), ("power-cycle", "started")])
def test_a_restart_waits_for_an_idle_node_and_is_followed_by_the_tests(
    start, calls, action, status
):
    site = start()
    site.slurm.occupy("n002")
    report_gpu(site, action)
    site.settle()
    assert calls() == []
    site.slurm.occupy("n002", is_busy=False)
    site.settle()
    assert site.tried("n002") == [(action, status)]

    if action == "power-cycle":
        site.boot("n002")
    for _ in range(3):
        report_gpu(site)
    assert list(site.wait()) == ["n002"]
    assert (site.pass_tests("n002"), len(calls())) == ({}, 1)


@pytest.mark.parametrize("event", [None, "1"])
def test_a_reset_that_does_not_help_is_tried_twice(start, calls, event):
    site = start()
    for _ in range(5):
        report_gpu(site, "reset", event=event)
        site.settle()
        if event:  # a benchmark that leaves the fault latched, as it has no finding for the part
            site.post("n002", **site["n002"].benchmark(lambda: 1) | {"findings": []})
    assert [arguments[0] for arguments, _ in calls()] == ["reset", "reset", "inspect"]


@pytest.mark.parametrize(
    ("then", "shown"),
    [("echo BMC unreachable >&2; exit 3", "BMC unreachable"), ("sleep 60", "0.2")],
)
def test_a_failure_or_a_missed_deadline_is_shown_and_not_retried(start, calls, then, shown):
    site = start(then, repair_command_timeout=0.2)
    report_gpu(site, "power-cycle")
    site.settle()
    assert list(site.settle()) == ["n002"]
    (attempt,) = site.detail("n002").drain.repairs
    assert (attempt.status, shown in attempt.message, len(calls())) == ("aborted", True, 1)
    assert shown in site.audit("repair")[-1][1]


def test_a_command_that_does_not_exist_is_shown(start, tmp_path):
    site = start(repair_command=[str(tmp_path / "absent")])
    report_gpu(site, "replace")
    site.settle()
    (attempt,) = site.detail("n002").drain.repairs
    assert (attempt.status, "absent" in attempt.message) == ("aborted", True)


def test_a_command_whose_server_dies_is_not_run_again(start, calls, monkeypatch):
    def crash(*_):
        raise Crash

    site = start()
    report_gpu(site, "reset")
    with monkeypatch.context() as patch, pytest.raises(Crash):  # noqa: PT012
        patch.setattr("preflight_server.draining.repairer.record_order", crash)
        site.settle()
    site.restart(**site.settings)
    site.settle()
    assert (site.tried("n002"), len(calls())) == ([("reset", "aborted")], 1)


def test_repair_set_to_true_is_refused_with_an_example():
    with pytest.raises(ValueError, match="reboot"):
        Settings(repair=True)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"repair": "reboot"}, "slurm"),
        ({"repair": "reboot, reset", "slurm": True}, "repair_command"),
        ({"repair": "replace", "repair_command": sys.executable}, "slurm"),
    ],
)
def test_settings_that_could_repair_nothing_are_refused(settings, named):
    with pytest.raises(PreflightError, match=named):
        check_repair_settings(Settings(**settings))
