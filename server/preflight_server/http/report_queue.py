"""Reports that arrive together share one transaction, and so one wait for the disk.

They wait as bytes, and are parsed on the same thread that stores them. The event loop then has
little to do for each, and is free to answer admission.
"""

import asyncio
import re
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from preflight.model.report import Report
from preflight_server.http.json_bodies import parse_body
from preflight_server.ingest.fleet import Fleet
from preflight_server.ingest.reports import Taken
from preflight_server.store.database import UnavailableError
from preflight_server.store.reports import Draft
from preflight_server.store.tokens import still_valid

BATCH_BYTES = 1 << 20  # about 30 reports of eight GPUs
WAITING_BYTES = 16 << 20
WAITING_BYTES_FOR_BACKLOG = 1 << 20  # what is happening now comes first
LEAST_BYTES = 8 << 10  # that any report counts for
# A transaction costs as much as several reports, so in a crowd they begin at least this far apart.
GATHER_SECONDS = 0.05
SAYS_BACKLOG = re.compile(rb'"backlog"\s*:\s*true')  # good enough to choose who waits


class RevokedError(Exception):
    pass


class BusyError(Exception):
    pass


@dataclass(eq=False)
class Waiting:
    body: bytes
    token: str  # its digest
    vet: Callable[[Report], None]
    outcome: "asyncio.Future[Taken]"

    @property
    def size(self) -> int:
        return max(len(self.body), LEAST_BYTES)


Outcomes = dict[Waiting, Taken | Exception]


class Intake:
    """For use on the event loop. A lone report waits for no other."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._thread = fleet, ThreadPoolExecutor(1, "intake")
        self._queue, self._bytes = deque[Waiting](), 0
        self._worker: asyncio.Task[None] | None = None

    async def submit(self, body: bytes, token: str, vet: Callable[[Report], None]) -> Taken:
        """Returns once it is on disk. `vet` refuses a report by raising, on another thread."""
        is_crowded = self._bytes > WAITING_BYTES_FOR_BACKLOG
        if self._bytes > WAITING_BYTES or (is_crowded and SAYS_BACKLOG.search(body)):
            raise BusyError("the server has too many reports waiting; send it again")
        waiting = Waiting(body, token, vet, asyncio.get_running_loop().create_future())
        self._queue.append(waiting)
        self._bytes += waiting.size
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await waiting.outcome

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    async def _work(self) -> None:
        loop = asyncio.get_running_loop()
        while batch := self._next_batch():
            began = loop.time()
            outcomes = await loop.run_in_executor(self._thread, self._take_in, batch)
            for waiting, outcome in outcomes.items():
                if waiting.outcome.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    waiting.outcome.set_exception(outcome)
                else:
                    waiting.outcome.set_result(outcome)
            if self._queue and self._bytes < BATCH_BYTES:
                await asyncio.sleep(began + GATHER_SECONDS - loop.time())

    def _next_batch(self) -> list[Waiting]:
        batch, size = list[Waiting](), 0
        while self._queue and size < BATCH_BYTES:
            batch.append(self._queue.popleft())
            size += batch[-1].size
        self._bytes -= size
        return batch

    def _take_in(self, batch: Sequence[Waiting]) -> Outcomes:
        drafts, refused = {}, Outcomes()
        for waiting in batch:
            try:
                drafts[waiting] = _read(waiting)
            except Exception as error:
                refused[waiting] = error
            self._fleet.priority.give_way()
        return refused | self._store(drafts) if drafts else refused

    def _store(self, drafts: dict[Waiting, Draft]) -> Outcomes:
        try:
            with self._fleet.database.write() as connection:
                valid = still_valid(connection, {waiting.token for waiting in drafts})
                sound = {each: draft for each, draft in drafts.items() if each.token in valid}
                taken = self._fleet.take_in(connection, list(sound.values()))
            revoked: Outcomes = {each: RevokedError() for each in drafts if each not in sound}
            return revoked | dict(zip(sound, taken, strict=True))
        except UnavailableError as error:
            return {waiting: UnavailableError(str(error)) for waiting in drafts}
        except Exception as error:
            if len(drafts) == 1:
                return dict.fromkeys(drafts, error)
            # A bug that one report sets off must not cost the others theirs.
            return {each: self._store({each: draft})[each] for each, draft in drafts.items()}


def _read(waiting: Waiting) -> Draft:
    report = parse_body(Report, waiting.body)
    waiting.vet(report)
    return Draft.of(report, as_sent=waiting.body)
