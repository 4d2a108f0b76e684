"""The processes that serve or use a TCPStore during a fabric run.

A store's calls can block for ever, so each runs in a child that the launcher can kill.
"""

from __future__ import annotations

import itertools
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .pipes import MAX_VALUE_BYTES, read_commands, send

NO_TIMEOUT = timedelta(days=7)  # the launcher enforces the deadlines


def connect(host: str, port: int, prefix: str) -> Any:
    """Return a client of the store at this address, which puts `prefix` before every key."""
    return dist.PrefixStore(prefix, dist.TCPStore(host, port, timeout=NO_TIMEOUT))


def serve(port: int) -> None:
    """Serve a store, and send its port. Port 0 picks a free one."""
    store = dist.TCPStore("127.0.0.1", port, None, True, NO_TIMEOUT, wait_for_workers=False)
    send("serving", port=store.port)
    for _ in read_commands():
        pass


def run_client(**connection: Any) -> None:
    """Write and read a store's keys on the launcher's commands.

    `set` writes values for `listen`. `publish` writes values for `fetch`, which sends those that
    are there and does not wait for the rest. A counter marks a published key, because a store has
    no `check` before torch 2.3.
    """
    store = _connect_for_run(**connection)
    for command in read_commands():
        for key, value in command.get("set", ()):
            store.set(key, value)
        for key, value in command.get("publish", ()):
            store.set(key, value)
            store.add(f"published/{key}", 1)
        if "fetch" in command:
            for key in command["fetch"]:
                if store.add(f"published/{key}", 0):
                    _send_value(store, key)
            send("fetched")


def listen(queue: str, **connection: Any) -> None:
    """Send the values of `queue/0`, `queue/1` and so on. Each read blocks, so nothing is polled."""
    store = _connect_for_run(**connection)
    for number in itertools.count():
        _send_value(store, f"{queue}/{number}")


def _connect_for_run(host: str, port: int, prefix: str, client: str) -> Any:
    """Connect under a prefix that counts this client's runs: torchrun's store outlasts a run."""
    store = connect(host, port, prefix)
    return dist.PrefixStore(str(store.add(f"runs/{client}", 1)), store)


def _send_value(store: Any, key: str) -> None:
    send("value", key=key, value=store.get(key)[:MAX_VALUE_BYTES].decode(errors="replace"))
