"""Queues incoming reports and heartbeats, and hands them to `ingest.reports` in batches.

Reports that arrive together share one transaction, and so one wait for the disk. They are queued as
bytes and parsed where they are stored, which leaves this process free to answer admission requests.
"""

import asyncio
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from pydantic import ValidationError

from preflight.model.heartbeat import Heartbeat
from preflight.model.report import Report
from preflight_server.ingest.reports import Ingested, Message, ingest_reports
from preflight_server.ingest.server_context import Fleet
from preflight_server.store.database import UnavailableError
from preflight_server.store.reports import PreparedReport
from preflight_server.store.tokens import filter_valid

BATCH_BYTES = 1 << 20  # about 30 reports of eight GPUs
MAX_QUEUED_BYTES = 16 << 20
MAX_QUEUED_BYTES_FOR_BACKLOG = 1 << 20  # lower, so that current reports come first
MIN_REPORT_BYTES = 4 << 10  # a heartbeat or a smaller report counts as this much
# A transaction costs as much as several reports, so under load they start at least this far apart.
GATHER_SECONDS = 0.05


class InvalidError(Exception):
    """The body is not a valid report or heartbeat."""


class RevokedError(Exception):
    """The report's token was revoked before the report could be stored."""


class BusyError(Exception):
    """The queue is full. The sender should try again later."""


class Submission(NamedTuple):
    """A report or a heartbeat as it was sent, and the digest of its sender's token."""

    shape: type[Report | Heartbeat]
    body: bytes
    token_digest: str | None  # None if the token is not stored, and so cannot be revoked here
    is_from_tester: bool = False
    is_token_shared: bool = False

    @property
    def size(self) -> int:
        return max(len(self.body), MIN_REPORT_BYTES)


class ReportQueue:
    """The reports to be stored. A lone one is stored at once. Use it only from the event loop."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._thread = fleet, ThreadPoolExecutor(1, "ingest")
        self._queue, self._bytes = deque[tuple[Submission, asyncio.Future[Ingested]]](), 0
        self._worker: asyncio.Task[None] | None = None

    async def submit(self, submission: Submission, is_backlog: bool = False) -> Ingested:
        """Queue a report, and return its receipt once it is on disk."""
        if self._bytes > (MAX_QUEUED_BYTES_FOR_BACKLOG if is_backlog else MAX_QUEUED_BYTES):
            raise BusyError("the server has too many reports waiting; send this one again later")
        outcome = asyncio.Future[Ingested]()
        self._queue.append((submission, outcome))
        self._bytes += submission.size
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._process_queue())
        return await outcome

    def close(self) -> None:
        """Stop the thread that waits for reports to be stored."""
        self._thread.shutdown(wait=False)

    async def _process_queue(self) -> None:
        loop = asyncio.get_running_loop()
        while self._queue:
            began, batch, size = loop.time(), list[tuple[Submission, asyncio.Future[Ingested]]](), 0
            while self._queue and size < BATCH_BYTES:
                batch.append(self._queue.popleft())
                size += batch[-1][0].size
            self._bytes -= size
            submissions, futures = zip(*batch, strict=True)
            outcomes = await loop.run_in_executor(self._thread, self._ingest, submissions)
            for future, outcome in zip(futures, outcomes, strict=True):
                if future.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    future.set_exception(outcome)
                else:
                    future.set_result(outcome)
            if self._queue and self._bytes < BATCH_BYTES:
                await asyncio.sleep(began + GATHER_SECONDS - loop.time())

    def _ingest(self, batch: Sequence[Submission]) -> Sequence[Ingested | Exception]:
        try:
            return self._fleet.runners.ingest(_parse_and_store, batch)
        except UnavailableError as error:
            self._fleet.database.note_failed_write()  # a child's failure is the server's
            return [UnavailableError(str(error)) for _ in batch]
        except Exception as error:
            # Retry one at a time, so that a bug that one report triggers does not lose the others.
            return [error] if len(batch) == 1 else [self._ingest([each])[0] for each in batch]


def _parse_and_store(fleet: Fleet, batch: Sequence[Submission]) -> list[Ingested | Exception]:
    """Store the valid reports whose tokens have not been revoked, in one transaction."""
    parsed, shared = dict[int, Message](), set[str]()
    for index, (shape, body, _, is_from_tester, is_token_shared) in enumerate(batch):
        with suppress(ValidationError):
            sent = shape.model_validate_json(body)
            parsed[index] = (
                PreparedReport.from_report(sent, body, is_from_tester)
                if isinstance(sent, Report)
                else sent
            )
            if is_token_shared:
                shared.add(sent.node)
    with fleet.database.write() as connection:
        stored = {each.token_digest for each in batch if each.token_digest is not None}
        revoked = stored - filter_valid(connection, stored)
        allowed = [index for index in parsed if batch[index].token_digest not in revoked]
        results = ingest_reports(fleet, connection, [parsed[index] for index in allowed], shared)
    outcomes = dict(zip(allowed, results, strict=True))
    return [
        outcomes.get(index) or (RevokedError() if index in parsed else InvalidError())
        for index in range(len(batch))
    ]
