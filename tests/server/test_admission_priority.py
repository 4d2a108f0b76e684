"""Other work waits for admission requests, but not for ever."""

import asyncio
import threading

from preflight_server.ingest import admission_priority


def gives_way_during(path, waits):
    """Return whether work that gives way `waits` times is still waiting as a request ends."""
    first, worked = admission_priority.AdmissionPriority(), threading.Event()

    def work():
        for _ in range(waits):
            first.give_way()
        worked.set()

    async def app(*_):
        threading.Thread(target=work, daemon=True).start()
        return not worked.wait(0.2 if waits == 1 and "admission" in path else 30)

    was_held = asyncio.run(first.middleware(app)({"path": path}, None, None))
    assert worked.wait(30)
    return was_held


def test_work_waits_for_an_admission_and_for_nothing_else(monkeypatch):
    monkeypatch.setattr(admission_priority, "LONGEST_WAIT_SECONDS", 600)
    assert gives_way_during("/api/v1/admission", waits=1)
    assert not gives_way_during("/api/v1/nodes", waits=1)


def test_endless_admissions_cannot_stop_other_work():
    assert not gives_way_during("/api/v1/admission", waits=10_000)
