"""Sends the load. Each request has a TLS connection of its own, as an agent's has."""

import socket
import ssl
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TIMEOUT_SECONDS = 15  # an agent's
MAX_CONNECTIONS = 1000


class Client:
    def __init__(self, port: int, ca: Path) -> None:
        self.port, self.ca, self._context = port, ca, ssl.create_default_context(cafile=ca)
        # An agent offers X25519 first. Generating those keys would take a whole core here.
        self._context.set_ecdh_curve("prime256v1")

    def post(self, path: str, token: str, body: bytes) -> int:
        """Return the status of the answer, or 0 if none came."""
        head = (
            f"POST /api/v1/{path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
            f"Authorization: Bearer {token}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        try:
            with self._context.wrap_socket(socket.socket(), server_hostname="127.0.0.1") as tls:
                tls.settimeout(TIMEOUT_SECONDS)
                tls.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                tls.connect(("127.0.0.1", self.port))
                tls.sendall(head.encode() + body)
                return int(b"".join(iter(lambda: tls.recv(1 << 16), b""))[9:12] or 0)
        except OSError:
            return 0


def on_schedule(schedule: Iterable[tuple[float, Callable[[], bool]]]) -> list[float]:
    """Start each request at its time, whether or not earlier ones have been answered.

    Return the seconds from then until its answer, or infinity if that was an error.
    """

    def timed(due: float, request: Callable[[], bool]) -> float:
        return time.monotonic() - due if request() else float("inf")

    start, answers = time.monotonic(), []
    with ThreadPoolExecutor(MAX_CONNECTIONS) as senders:
        for offset, request in schedule:
            time.sleep(max(start + offset - time.monotonic(), 0))
            answers.append(senders.submit(timed, start + offset, request))
    return [answer.result() for answer in answers]
