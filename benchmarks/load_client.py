"""Sends the load over TLS. As an agent does, each sender keeps its connection if it may."""

import re
import select
import socket
import ssl
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TIMEOUT_SECONDS = 15  # an agent's
MAX_REQUESTS = 1000  # at once


class Client:
    def __init__(self, port: int, ca: Path) -> None:
        self.port, self.ca, self._context = port, ca, ssl.create_default_context(cafile=ca)
        # An agent offers X25519 first. Generating those keys would take a whole core here.
        self._context.set_ecdh_curve("prime256v1")
        self.kept: dict[str, ssl.SSLSocket] = {}  # by token

    def post(self, path: str, token: str, body: bytes, may_keep: bool = True) -> int:
        """Return the status of the answer, or 0 if none came."""
        request = (
            f"POST /api/v1/{path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        try:
            tls = self._connection(token)
            tls.sendall(request.encode() + body)
            answer = tls.makefile("rb")
            head = b"".join(iter(lambda: answer.readline().strip(), b""))
            length = re.search(rb"content-length: (\d+)", head)
            answer.read(int(length[1]) if length else 0)
        except OSError:
            return 0
        if may_keep and length and b"connection: close" not in head:
            self.kept[token] = tls
        return int(head[9:12] or 0)

    def _connection(self, token: str) -> ssl.SSLSocket:
        if tls := self.kept.pop(token, None):
            (has_closed := select.poll()).register(tls, select.POLLIN)
            if not has_closed.poll(0):
                return tls
        plain = socket.create_connection(("127.0.0.1", self.port), TIMEOUT_SECONDS)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return self._context.wrap_socket(plain, server_hostname="127.0.0.1")


def on_schedule(schedule: Iterable[tuple[float, Callable[[], bool]]]) -> list[float]:
    """Start each request at its time, whether or not earlier ones have been answered.

    Return the seconds from then until its answer, or infinity if that was an error.
    """

    def timed(due: float, request: Callable[[], bool]) -> float:
        return time.monotonic() - due if request() else float("inf")

    start, answers = time.monotonic(), []
    with ThreadPoolExecutor(MAX_REQUESTS) as senders:
        for offset, request in schedule:
            time.sleep(max(start + offset - time.monotonic(), 0))
            answers.append(senders.submit(timed, start + offset, request))
    return [answer.result() for answer in answers]
