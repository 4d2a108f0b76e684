"""Queues incoming reports and heartbeats, and hands them to `ingest.reports` in batches.

Reports that arrive together share one transaction, and so one wait for the disk. They are queued as
bytes and parsed on the thread that stores them, which leaves the event loop free to answer
admission requests.
"""

import asyncio
import re
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from preflight.model.heartbeat import Heartbeat
from preflight.model.report import Report
from preflight_server.http.routing import parse_body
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
BACKLOG_FLAG = re.compile(rb'"backlog"\s*:\s*true')  # a guess that spares parsing the body


class RevokedError(Exception):
    """The report's token was revoked before the report could be stored."""


class BusyError(Exception):
    """The queue is full. The sender should try again later."""


@dataclass(eq=False)
class _QueuedReport:
    shape: type[Report | Heartbeat]
    body: bytes
    token_digest: str
    authorize: Callable[[str], None]
    outcome: "asyncio.Future[Ingested]"

    @property
    def size(self) -> int:
        return max(len(self.body), MIN_REPORT_BYTES)


_Outcomes = dict[_QueuedReport, Ingested | Exception]


class ReportQueue:
    """The reports to be stored. A lone one is stored at once. Use it only from the event loop."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._thread = fleet, ThreadPoolExecutor(1, "intake")
        self._queue, self._bytes = deque[_QueuedReport](), 0
        self._worker: asyncio.Task[None] | None = None

    async def submit(
        self,
        shape: type[Report | Heartbeat],
        body: bytes,
        token_digest: str,
        authorize: Callable[[str], None],
    ) -> Ingested:
        """Queue a report, and return its receipt once it is on disk.

        `authorize` is called on another thread with the node's name, and rejects it by raising.
        """
        is_crowded = self._bytes > MAX_QUEUED_BYTES_FOR_BACKLOG
        if self._bytes > MAX_QUEUED_BYTES or (is_crowded and BACKLOG_FLAG.search(body)):
            raise BusyError("the server has too many reports waiting; send this one again later")
        queued = _QueuedReport(shape, body, token_digest, authorize, asyncio.Future())
        self._queue.append(queued)
        self._bytes += queued.size
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._process_queue())
        return await queued.outcome

    def close(self) -> None:
        """Stop the thread that stores reports."""
        self._thread.shutdown(wait=False)

    async def _process_queue(self) -> None:
        loop = asyncio.get_running_loop()
        while batch := self._next_batch():
            began = loop.time()
            outcomes = await loop.run_in_executor(self._thread, self._ingest_batch, batch)
            for queued, outcome in outcomes.items():
                if queued.outcome.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    queued.outcome.set_exception(outcome)
                else:
                    queued.outcome.set_result(outcome)
            if self._queue and self._bytes < BATCH_BYTES:
                await asyncio.sleep(began + GATHER_SECONDS - loop.time())

    def _next_batch(self) -> list[_QueuedReport]:
        batch, size = list[_QueuedReport](), 0
        while self._queue and size < BATCH_BYTES:
            batch.append(self._queue.popleft())
            size += batch[-1].size
        self._bytes -= size
        return batch

    def _ingest_batch(self, batch: Sequence[_QueuedReport]) -> _Outcomes:
        parsed, rejected = dict[_QueuedReport, Message](), _Outcomes()
        for queued in batch:
            try:
                message = parse_body(queued.shape, queued.body)
                queued.authorize(message.node)
                if isinstance(message, Heartbeat):
                    parsed[queued] = message
                else:
                    parsed[queued] = PreparedReport.from_report(message, as_sent=queued.body)
            except Exception as error:
                rejected[queued] = error
        return rejected | self._store(parsed) if parsed else rejected

    def _store(self, parsed: dict[_QueuedReport, Message]) -> _Outcomes:
        """Store the reports whose tokens are still valid, in one transaction."""
        try:
            with self._fleet.database.write() as connection:
                valid = filter_valid(connection, {queued.token_digest for queued in parsed})
                allowed = [queued for queued in parsed if queued.token_digest in valid]
                results = ingest_reports(self._fleet, connection, [parsed[q] for q in allowed])
            outcomes: _Outcomes = dict(zip(allowed, results, strict=True))
            return {queued: outcomes.get(queued) or RevokedError() for queued in parsed}
        except UnavailableError as error:
            return {queued: UnavailableError(str(error)) for queued in parsed}
        except Exception as error:
            if len(parsed) == 1:
                return dict.fromkeys(parsed, error)
            # Retry one at a time, so that a bug that one report triggers does not lose the others.
            return {queued: self._store({queued: parsed[queued]})[queued] for queued in parsed}
