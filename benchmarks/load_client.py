"""Sends the load. Each request has a TLS connection of its own, as an agent's has."""

import asyncio
import ssl
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

TIMEOUT_SECONDS = 15  # an agent's


@dataclass
class Client:
    port: int
    ca: Path

    def __post_init__(self) -> None:
        self._context = ssl.create_default_context(cafile=self.ca)
        # An agent offers X25519 first. Generating those keys would take a whole core here.
        self._context.set_ecdh_curve("prime256v1")

    async def post(self, path: str, token: str, body: bytes) -> tuple[int, bytes]:
        """Return the status and the body of the answer. With no answer, the status is 0."""
        head = (
            f"POST /api/v1/{path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
            f"Authorization: Bearer {token}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        try:
            answer = await asyncio.wait_for(self._send(head.encode() + body), TIMEOUT_SECONDS)
        except (OSError, asyncio.TimeoutError):
            return 0, b""
        return int(answer[9:12] or 0), answer.partition(b"\r\n\r\n")[2]

    async def _send(self, request: bytes) -> bytes:
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port, ssl=self._context)
        try:
            writer.write(request)
            return await reader.read()
        finally:
            writer.close()


async def on_schedule(
    schedule: Iterable[tuple[float, Callable[[], Awaitable[bool]]]],
) -> list[float]:
    """Start each request at its time, whether or not earlier ones have been answered.

    Return the seconds from then until its answer, or infinity if that was an error.
    """
    seconds, running = [], set[asyncio.Task[None]]()

    async def timed(due: float, request: Callable[[], Awaitable[bool]]) -> None:
        seconds.append(time.monotonic() - due if await request() else float("inf"))

    start = time.monotonic()
    for offset, request in schedule:
        await asyncio.sleep(start + offset - time.monotonic())
        running.add(task := asyncio.create_task(timed(start + offset, request)))
        task.add_done_callback(running.discard)
    await asyncio.gather(*running)
    return seconds
