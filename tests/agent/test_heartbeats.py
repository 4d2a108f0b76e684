"""When the agent sends a heartbeat, and when a whole report."""

import pytest
from sqlalchemy import delete

from preflight_agent.reporting import backend
from preflight_server.store import tables

pytestmark = pytest.mark.slow


def sent(rig):
    """Check once more, and return the kinds of everything that the server has, oldest first."""
    history = rig.check().server.get("nodes/n001/history")["history"][::-1]
    return ["heartbeat" if "same_as" in entry else "whole" for entry in history]


def test_only_a_change_or_a_job_is_sent_whole(rig, node):
    node.write("/proc", {"uptime": "900000 1"})
    assert sent(rig.with_server("observe")) == ["whole", "heartbeat"]
    changes = [
        lambda: node.set_port("ionic_3", up=False),
        lambda: node.set_port("ionic_3", up=True),
        lambda: node.write("/sys/class/dmi/id", {"bios_version": "9.9"}),
        lambda: node.write("/proc/sys/kernel/random", {"boot_id": "another"}),
        rig.prolog,
    ]
    for change in changes:
        change()
        assert sent(rig.check())[-2:] == ["whole", "heartbeat"]


def test_a_report_goes_whole_if_the_server_has_lost_the_last_one(rig):
    with rig.with_server().server.database.write() as connection:
        connection.execute(delete(tables.reports))
    assert sent(rig.check()) == ["whole", "heartbeat"]


def test_an_unchanged_report_goes_whole_now_and_then(rig, monkeypatch):
    monkeypatch.setattr(backend, "WHOLE_REPORT_SECONDS", (0, 0))
    assert sent(rig.with_server()) == ["whole", "whole"]
