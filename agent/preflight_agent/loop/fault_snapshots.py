"""Takes a snapshot when a fault first appears, keeps it on disk, and uploads it to the server."""

import logging
import random
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from uuid import UUID, uuid4

from preflight.checks.runner import Inspector
from preflight.machine.files import make_private_folder
from preflight.model.api import Receipt
from preflight.model.base_record import Record
from preflight.model.errors import PreflightError
from preflight.model.report import Report
from preflight.model.snapshots import (
    MAX_SNAPSHOT_BYTES,
    SnapshotFault,
    SnapshotInfo,
    SnapshotUpload,
    StoredSnapshot,
)
from preflight.model.units import format_size
from preflight.policy.snapshots import surplus_snapshots
from preflight_agent.log_once import RecurringError
from preflight_agent.loop.fault_tracking import TrackedFaults
from preflight_agent.reporting.client import Client, RejectedError, ResponseError
from preflight_agent.state_file import StateFile, write_atomically

FIRST_RETRY_SECONDS = 4.0
MAX_RETRY_SECONDS = 3600.0
STOP_POLL_SECONDS = 60.0
OUR_FILES = "????????-????-????-????-????????????.tar.gz*"

log = logging.getLogger(__name__)


class _State(Record):
    """The contents of `snapshots.json`."""

    faults: TrackedFaults = TrackedFaults()
    snapshots: tuple[SnapshotInfo, ...] = ()  # oldest first
    unsent: tuple[UUID, ...] = ()


class _Backoff:
    """Runs a step that may fail, and after each failure skips it for twice as long."""

    def __init__(self, action: str) -> None:
        self._error = RecurringError(action)
        self._delay, self._not_before = FIRST_RETRY_SECONDS, 0.0

    def attempt(self, step: Callable[[], bool]) -> bool:
        """Return whether the step did something."""
        if time.monotonic() < self._not_before:
            return False
        try:
            did_something = step()
        except Exception as error:  # even a bug must not be repeated at every report
            self._error.log(error)
            asked = error.retry_after if isinstance(error, ResponseError) else 0
            self._not_before = time.monotonic() + max(asked, self._delay * random.uniform(0.5, 1))
            self._delay = min(2 * self._delay, MAX_RETRY_SECONDS)
            return False
        if did_something:
            self._error.clear()
            self._delay = FIRST_RETRY_SECONDS
        return did_something


class FaultSnapshots:
    """Takes and uploads snapshots in another thread, so that no report waits for them."""

    def __init__(self, inspector: Inspector, state_dir: Path, client: Client | None = None) -> None:
        self._inspector, self._client, self._folder = inspector, client, state_dir / "snapshots"
        self._file = StateFile(state_dir, "snapshots.json", _State())
        saved = self._file.load()
        self._faults = saved.faults  # only this is changed by several threads, under the lock
        self._snapshots, self._unsent = list(saved.snapshots), list(saved.unsent)
        self._lock, self._has_report = threading.Lock(), threading.Event()
        self._taking, self._uploading = _Backoff("take a snapshot"), _Backoff("upload a snapshot")
        self._last_report: Report | None = None
        self._was_answered = False

    def note(self, report: Report, receipt: Receipt | None) -> None:
        """Note the faults of a report that has been sent. This does no I/O."""
        with self._lock:
            self._faults = self._faults.after_report(report, receipt, time.time())
            self._last_report, self._was_answered = report, receipt is not None
        self._has_report.set()

    def run(self, stop: threading.Event) -> None:
        """Call `catch_up` after each report, until `stop` is set. Run it in its own thread."""
        while not stop.is_set():
            if self._has_report.wait(STOP_POLL_SECONDS):
                self._has_report.clear()
                self.catch_up()

    def catch_up(self) -> None:
        """Take the snapshot that is due, and upload those that wait. A failure is only logged."""
        while self._taking.attempt(self._take) or self._uploading.attempt(self._upload_oldest):
            self._save()
        self._save()

    def _take(self) -> bool:
        with self._lock:
            faults = self._faults.due(self._last_report.boot_id) if self._last_report else []
        if not faults:
            return False
        id = uuid4()
        report = self._write_snapshot(self._path(id), faults)
        log.info("saved %s, for %s", self._path(id), faults[0].why)
        fields = report.model_dump(include={"time", "boot_id", "uptime", "simulated"})
        self._snapshots.append(SnapshotInfo(id=id, faults=faults, **fields))
        self._unsent.append(id)
        with self._lock:
            self._faults = self._faults.after_snapshot(id, {fault.key for fault in faults})
        ids = [snapshot.id for snapshot in self._snapshots]
        surplus = surplus_snapshots(ids, self._faults.first_snapshots, self._unsent)
        self._snapshots = [snapshot for snapshot in self._snapshots if snapshot.id not in surplus]
        self._unsent = [id for id in self._unsent if id not in surplus]
        self._save()
        # This also removes what a crash left half done.
        for path in set(self._folder.glob(OUR_FILES)) - {self._path(s.id) for s in self._snapshots}:
            path.unlink()
        return True

    def _write_snapshot(self, path: Path, faults: Sequence[SnapshotFault]) -> Report:
        """Save a snapshot so that it is complete or absent, even if a power cut follows at once."""
        from preflight.checks.snapshot import save_snapshot  # a healthy node never loads tarfile

        make_private_folder(self._folder)
        draft = self._folder / "draft"
        draft.unlink(missing_ok=True)
        try:
            report = save_snapshot(self._inspector, draft, faults)
            if draft.stat().st_size > MAX_SNAPSHOT_BYTES:
                raise PreflightError(f"it exceeds the limit of {format_size(MAX_SNAPSHOT_BYTES)}")
            archive = draft.read_bytes()
        finally:
            draft.unlink(missing_ok=True)
        write_atomically(path, archive)
        return report

    def _upload_oldest(self) -> bool:
        # While reports get no answer, there is no point in trying, or in backing off further.
        if not (self._client and self._unsent and self._last_report and self._was_answered):
            return False
        snapshot = next(snapshot for snapshot in self._snapshots if snapshot.id == self._unsent[0])
        path, route = self._path(snapshot.id), f"nodes/{self._last_report.node}/snapshots"
        try:
            body = SnapshotUpload(**dict(snapshot), archive=path.read_bytes()).model_dump_json()
            self._client.ask(StoredSnapshot, "POST", route, content=body)
        except (RejectedError, FileNotFoundError, ValueError) as error:
            log.error("giving up on uploading %s: %s", path, error)
        del self._unsent[0]
        return True

    def _save(self) -> None:
        snapshots, unsent = tuple(self._snapshots), tuple(self._unsent)
        self._file.save(_State(faults=self._faults, snapshots=snapshots, unsent=unsent))

    def _path(self, id: UUID) -> Path:
        return self._folder / f"{id}.tar.gz"
