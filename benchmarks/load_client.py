"""Sends the load over TLS, on bare sockets, since it shares the machine with the server."""

import asyncio
import gc
import re
import resource
import select
import socket
import ssl
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import TypeVar

import uvloop

TIMEOUT_SECONDS = 15  # an agent's
MAX_KEPT = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - 3000

T = TypeVar("T")


class Client:
    """As an agent does, each token keeps its connection, until the limit on open files is near.

    From then on, a token takes over the connection that has been idle for longest.
    """

    def __init__(self, port: int, ca: Path) -> None:
        self.port, self.ca, self._context = port, ca, ssl.create_default_context(cafile=ca)
        # An agent offers X25519 first. Generating those keys would take a whole core here.
        self._context.set_ecdh_curve("prime256v1")
        self.kept = OrderedDict[str, ssl.SSLSocket]()

    async def post(self, path: str, token: str, body: bytes, may_keep: bool = True) -> int:
        """Return the status of the answer, or 0 if none came."""
        request = (
            f"POST /api/v1/{path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        answer, deadline = b"", time.monotonic() + TIMEOUT_SECONDS
        try:
            tls = self._connection(token)
            await _retry(tls, lambda: tls.write(request.encode() + body), deadline)
            while not _is_complete(answer):
                if not (chunk := await _retry(tls, lambda: tls.read(1 << 16), deadline)):
                    return 0
                answer += chunk
        except OSError:
            return 0
        if may_keep and b"connection: close" not in answer:
            self.kept[token] = tls
        return int(answer[9:12])

    def _connection(self, token: str) -> ssl.SSLSocket:
        if token not in self.kept and len(self.kept) >= MAX_KEPT:
            token = next(iter(self.kept))
        if tls := self.kept.pop(token, None):
            (has_closed := select.poll()).register(tls, select.POLLIN)
            if not has_closed.poll(0):
                return tls
        plain = socket.create_connection(("127.0.0.1", self.port), timeout=0.1)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        plain.setblocking(False)
        return self._context.wrap_socket(plain, False, False, server_hostname="127.0.0.1")


def _is_complete(answer: bytes) -> bool:
    length = re.search(rb"content-length: (\d+)\r\n(?:.+\r\n)*?\r\n", answer)
    return length is not None and len(answer) >= length.end() + int(length[1])


async def _retry(tls: ssl.SSLSocket, operation: Callable[[], T], deadline: float) -> T:
    """Repeat a read or a write, which includes any handshake, until the socket is ready for it."""
    loop = asyncio.get_running_loop()
    while time.monotonic() < deadline:
        try:
            return operation()
        except ssl.SSLWantWriteError:
            await asyncio.sleep(0.001)
        except ssl.SSLWantReadError:
            loop.add_reader(tls.fileno(), (ready := asyncio.Event()).set)
            timer = loop.call_later(deadline - time.monotonic(), ready.set)
            await ready.wait()
            loop.remove_reader(tls.fileno())
            timer.cancel()
    raise TimeoutError


def on_schedule(schedule: Iterable[tuple[float, Callable[[], Awaitable[bool]]]]) -> list[float]:
    """Start each request at its time, whether or not earlier ones have been answered.

    Return the seconds from then until its answer, or infinity if that was an error.
    """

    async def timed(due: float, request: Callable[[], Awaitable[bool]]) -> float:
        is_answered = await request()
        return time.monotonic() - due if is_answered else float("inf")

    async def send_all() -> list[float]:
        start, answers = time.monotonic(), []
        for offset, request in schedule:
            await asyncio.sleep(start + offset - time.monotonic())
            answers.append(asyncio.create_task(timed(start + offset, request)))
        return [await answer for answer in answers]

    gc.disable()  # a pause here would be counted as the server's, and then release a burst
    return uvloop.run(send_all())
