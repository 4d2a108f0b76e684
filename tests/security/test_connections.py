"""No connection is kept for ever."""

import asyncio
import socket
from contextlib import contextmanager, suppress

import pytest
from fastapi import FastAPI

from preflight_server.http import serving

HEAD = b"GET /slow HTTP/1.1\r\nHost: x\r\n"


@contextmanager
def connection_to(app):
    listener = serving.listen("127.0.0.1", 0)
    with serving.serving(app, listener), socket.socket() as connection:
        connection.settimeout(30)
        connection.connect(listener.getsockname())
        yield connection


def read_until_closed(connection):
    received = b""
    with suppress(ConnectionError):
        while more := connection.recv(1000):
            received += more
    return received


@pytest.mark.parametrize("sent", [b"", HEAD], ids=["nothing", "half of the headers"])
def test_a_stalled_caller_is_disconnected(monkeypatch, sent):
    monkeypatch.setattr(serving, "BETWEEN_REQUESTS_SECONDS", 0.1)
    with connection_to(FastAPI()) as connection:
        connection.sendall(sent)
        assert read_until_closed(connection) == b""


@pytest.mark.parametrize(("open_files", "is_kept"), [(1024, True), (1, False)])
def test_a_connection_is_kept_only_while_descriptors_are_plentiful(
    monkeypatch, open_files, is_kept
):
    monkeypatch.setattr(serving.resource, "getrlimit", lambda _: (open_files, open_files))
    with connection_to(FastAPI()) as connection:
        connection.sendall(HEAD + b"\r\n")
        assert (b"connection: close" not in connection.recv(1000)) == is_kept


def test_a_slow_response_is_not_cut_off_and_the_idle_timer_then_restarts(monkeypatch):
    app = FastAPI()

    @app.get("/quick")
    async def quick():
        monkeypatch.setattr(serving, "BETWEEN_REQUESTS_SECONDS", 0.1)

    @app.get("/slow")
    async def slow():
        await asyncio.sleep(0.3)
        return "in the end"

    with connection_to(app) as connection:
        connection.sendall(HEAD.replace(b"slow", b"quick") + b"\r\n" + HEAD + b"\r\n")
        received = b""
        while b"in the end" not in received:
            received += (more := connection.recv(1000))
            assert more
        with suppress(ConnectionError):
            connection.sendall(HEAD)  # which ends uvicorn's own wait
        assert read_until_closed(connection) == b""
