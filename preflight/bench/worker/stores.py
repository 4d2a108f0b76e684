"""Children that hold or use a TCPStore. Each blocks at will: the launcher keeps the time."""

from __future__ import annotations

import itertools
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .messages import LONGEST_VALUE_BYTES, commands, send

FOR_EVER = timedelta(days=7)


def connect(host: str, port: int, prefix: str) -> Any:
    return dist.PrefixStore(prefix, dist.TCPStore(host, port, timeout=FOR_EVER))


def serve(port: int) -> None:
    store = dist.TCPStore("127.0.0.1", port, None, True, FOR_EVER, wait_for_workers=False)
    send("serving", port=store.port)
    for _ in commands():
        pass


def clerk(**place: Any) -> None:
    """Puts values for a listener, leaves them for a clerk, and fetches those that were left.

    A counter tells whether one was, since a store has no `check` before torch 2.3.
    """
    store = _mailboxes(**place)
    for command in commands():
        for key, value in command.get("put", ()):
            store.set(key, value)
        for key, value in command.get("leave", ()):
            store.set(key, value)
            store.add(f"left/{key}", 1)
        if "fetch" in command:
            for key in command["fetch"]:
                if store.add(f"left/{key}", 0):
                    _deliver(store, key)
            send("fetched")


def listen(box: str, **place: Any) -> None:
    """The store wakes it for each value in turn, so nothing is polled."""
    store = _mailboxes(**place)
    for number in itertools.count():
        _deliver(store, f"{box}/{number}")


def _mailboxes(host: str, port: int, prefix: str, visitor: str) -> Any:
    """torchrun's store outlasts a run, so each visit to it gets mailboxes of its own."""
    store = connect(host, port, prefix)
    return dist.PrefixStore(str(store.add(f"visits/{visitor}", 1)), store)


def _deliver(store: Any, key: str) -> None:
    send("value", key=key, value=store.get(key)[:LONGEST_VALUE_BYTES].decode(errors="replace"))
